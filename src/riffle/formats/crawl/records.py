"""Walk the records of a web archive, and account for every byte between them.

fastwarc is no faster at this, and ends without a word at many cuts.
"""

import re
from collections.abc import Iterator

import msgspec

from riffle.formats.streams.text import UnreadableError

_LONGEST_HEADER = 1 << 20
_READ_AHEAD = 1 << 18
_VERSION = rb"WARC/\d\.\d{1,2}(\r?\n)"
# It takes whatever lines there are and cannot fail after the first, so it never backtracks.
_HEADER = re.compile(
    _VERSION
    + rb"""(?: warc-(?: type:(.*) | target-uri:(.*) | record-id:(.*) | date:(.*) | identified-payload-type:(.*) | .* )\n
             | content-(?: type:(.*) | length:[ \t]*(\d{1,18})[ \t\r]* )\n
             | [^\r\n].*\n
           )* (\r?\n)?""",
    re.IGNORECASE | re.VERBOSE,
)
_START = re.compile(_VERSION + rb"[\w-]{1,64}:")
_URL_LINE = re.compile(rb"(?i)target-uri:.*")
_LONGEST_START = 128
_AFTER_RECORD = re.compile(rb"\n\r?\n" + _START.pattern)
_LINE_ENDS = re.compile(rb"(?:\xef\xbb\xbf)?[\r\n]*")
_AGAIN = "Copy or download the file again"
_CUT = "the web archive is cut short"
_NO_RECORD = "bytes that are no WARC record"
_BAD_HEADER = "a WARC record with a damaged header"
_BAD_LENGTH = "a WARC record that does not end where its Content-Length says"


class CrawlRecord(msgspec.Struct, gc=False):
    """Its fields have the white space that stood around them, and are empty where they are absent."""

    type: bytes
    url: bytes
    id: bytes
    date: bytes
    payload_type: bytes
    content_type: bytes
    header: bytes
    block: bytes
    """Of one that is over the limit, only the start."""
    is_whole: bool = True


class Damage(msgspec.Struct):
    """All up to the next record."""

    problem: str
    original: bytes
    is_cut: bool


class RecordWalker:
    """It holds at most about `limit` bytes, however long a record is or claims to be."""

    def __init__(self, chunks: Iterator[bytes], limit: int) -> None:
        self._chunks, self._limit = chunks, limit
        self._data, self._at, self._dropped = b"", 0, 0
        self._has_ended = False
        self._cut: str | None = None

    def __iter__(self) -> Iterator[CrawlRecord | Damage]:
        while True:
            header = _HEADER.match(self._data, self._at)
            if (header and header[9]) or (header := self._header_ahead()):
                yield self._record(header)
            elif self._at < len(self._data):
                opens_record = b"WARC/".startswith(self._data[self._at : self._at + 5])
                yield self._damage(_BAD_HEADER if opens_record else _NO_RECORD, is_begun=opens_record)
            else:
                if self._cut:
                    yield Damage(self._cut, b"", True)
                return

    def _header_ahead(self) -> re.Match[bytes] | None:
        """A whole one, after any blank lines, and with enough read to be sure."""
        while self._fill(_LONGEST_START) and (blank := _LINE_ENDS.match(self._data, self._at)) and blank[0]:
            self._at = blank.end()
        for size in (_LONGEST_START, _LONGEST_HEADER):
            self._fill(size)
            if (header := _HEADER.match(self._data, self._at)) and header[9]:
                return header
        return None

    def _record(self, found: re.Match[bytes]) -> CrawlRecord | Damage:
        line_end, kind, url, record_id, date, payload_type, content_type, length, _ = found.groups(b"")
        header, ending = found[0], 2 * line_end
        if not length or not kind or _is_two_headers(header):
            return self._damage(_BAD_HEADER)
        if (size := int(length)) > self._limit:
            record = CrawlRecord(kind, url, record_id, date, payload_type, content_type, header, b"", False)
            return self._long_record(record, size, ending)
        if found.end() + size + len(ending) > len(self._data):
            self._fill(len(header) + size + len(ending))
        data, start = self._data, self._at + len(header)
        if data.startswith(ending, end := start + size):
            self._at = end + len(ending)
        elif end <= len(data) < end + len(ending) and ending.startswith(data[end:]):
            self._at, self._cut = len(data), self._cut or _problem(_CUT, self._dropped + len(data))
        else:
            return self._damage(_BAD_LENGTH, is_begun=end > len(data) or data.endswith(b"\0"))
        return CrawlRecord(kind, url, record_id, date, payload_type, content_type, header, data[start:end])

    def _long_record(self, record: CrawlRecord, size: int, ending: bytes) -> CrawlRecord | Damage:
        """Such as a video, which is passed without being held."""
        if self._fill(self._limit) < self._limit or _AFTER_RECORD.search(self._data, self._at, self._at + self._limit):
            return self._damage(_BAD_LENGTH, is_begun=self._has_ended)
        start, offset, left = self._at + len(record.header), self._dropped + self._at, len(record.header) + size
        record.block = self._data[start : start + _LONGEST_HEADER]
        while left and (step := min(left, self._fill(1))):
            self._at, left = self._at + step, left - step
        self._fill(len(ending))
        if self._data.startswith(ending, self._at):
            return record
        damage = self._damage(_BAD_LENGTH, is_begun=bool(left), offset=offset)
        return Damage(damage.problem, record.header + record.block, True)

    def _damage(self, what: str, *, is_begun: bool = False, offset: int | None = None) -> Damage:
        """Go to the next record. If there is none, one that `is_begun` was cut."""
        offset = self._dropped + self._at if offset is None else offset
        original, first = bytearray(), self._at + 1
        while not (found := _START.search(self._data, first)) and not self._has_ended:
            end = max(self._at, len(self._data) - _LONGEST_START)
            original += self._data[self._at : end] if len(original) < self._limit else b""
            self._at = end
            self._fill(2 * _LONGEST_START)
            first = self._at + (not original)
        end = found.start() if found else len(self._data)
        original += self._data[self._at : end]
        self._at = end
        if found:
            return Damage(_problem(what, offset), bytes(original), False)
        cut, self._cut = self._cut, None
        return Damage(cut or _problem(_CUT if is_begun else what, offset), bytes(original), True)

    def _fill(self, size: int) -> int:
        """Have that many bytes ahead, if there are. Gives how many there are."""
        ahead = len(self._data) - self._at
        if ahead >= size or self._has_ended:
            return ahead
        parts = [self._data[self._at :]]
        try:
            while ahead < size + _READ_AHEAD:
                parts.append(next(self._chunks))
                ahead += len(parts[-1])
        except StopIteration:
            self._has_ended = True
        except UnreadableError as error:
            self._has_ended, self._cut = True, error.args[0]
        self._data, self._at, self._dropped = b"".join(parts), 0, self._dropped + self._at
        return ahead


def _is_two_headers(header: bytes) -> bool:
    """One runs on into a later one if it was cut with another file joined to it, or if a stretch became zeros."""
    if 0 in header and b"\0\0" in header:
        return True
    if header.rfind(b"WARC/") <= 0:
        return False
    # A URL may end as a record begins.
    return header.lower().count(b"\nwarc-type:") > 1 or bool(_START.search(_URL_LINE.sub(b"", header), 1))


def _problem(what: str, offset: int) -> str:
    return f"{what} (from byte {offset:,} of the uncompressed data). {_AGAIN}"
