"""Take a stored HTTP response apart, and undo the codings of its body.

Crawlers store bodies as they came or decoded, often under the same header. So the body has the last word.
"""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
from zlib_ng import zlib_ng

from riffle.formats.streams.compression import DECOMPRESSION_ERRORS, container_of, decompressed
from riffle.formats.streams.text import is_wide

_STATUS = re.compile(rb"\s*HTTP/[\d.]+ +(\d{3})", re.IGNORECASE)
_FIELD = re.compile(rb"\n([\w-]+)[ \t]*:(.*)")
_BLANK_LINE = re.compile(rb"\n\r?\n|\Z")
_CHUNK = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;[^\r\n]*)?\r?\n")
_AFTER_CHUNK = re.compile(rb"\r?\n|\r?\Z")
_CUT_CHUNK = re.compile(rb"[0-9a-fA-F]*\s*\Z")
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a]")
_SNIFFED_BYTES = 1024
_STEP_BYTES = 1 << 14


class BrokenBodyError(Exception):
    """The server sent what no browser could show."""


class BombError(Exception):
    """The body unpacks to more than the limit."""


@dataclass(frozen=True)
class Response:
    status: int
    fields: dict[bytes, bytes]
    """By their names in lower case."""
    stored_body: bytes

    @classmethod
    def parse(cls, block: bytes) -> "Response | None":
        """None for another protocol, such as DNS."""
        at = 0
        while (status := _STATUS.match(block, at)) and (blank := _BLANK_LINE.search(block, status.end())):
            if int(status[1]) >= 200 or not _STATUS.match(block, blank.end()):  # As after "100 Continue".
                fields = {name.lower(): value for name, value in _FIELD.findall(block, status.end(), blank.start())}
                return cls(int(status[1]), fields, block[blank.end() :])
            at = blank.end()
        return None

    def body(self, limit: int) -> bytes:
        """Of one that the crawler cut short, as much as there is."""
        named = b",".join(self.fields.get(name, b"") for name in (b"content-encoding", b"transfer-encoding"))
        codings, body = named.decode("latin-1").lower().replace(",", " ").split(), self.stored_body
        for coding in reversed(codings):
            body = _joined_chunks(body) if coding == "chunked" else _unpacked(body, coding, limit)
        return _unpacked(body, "", limit)  # Some servers compress without saying so.


def is_binary(body: bytes) -> bool:
    head = body[:_SNIFFED_BYTES]
    # In UTF-16 without a mark, a zero stands beside each ASCII letter.
    controls = len(_CONTROL.findall(head.replace(b"\0", b"") if b"<\0" in head[:64] else head))
    return head.startswith(b"%PDF-") or (controls > 1 + len(head) // 100 and not is_wide(head))


def _joined_chunks(body: bytes) -> bytes:
    chunks, at = list[bytes](), 0
    while header := _CHUNK.match(body, at):
        if not (size := int(header[1], 16)):
            return b"".join(chunks) if chunks or not body[header.end() :].strip() else body
        end = min(header.end() + size, len(body))
        # A first line such as "cafe" reads as a size too.
        is_whole_page = not chunks and end == len(body) and body.rstrip().endswith(b"</html>")
        if (is_whole_page and end < header.end() + size) or not (after := _AFTER_CHUNK.match(body, end)):
            break
        chunks.append(body[header.end() : end])
        at = after.end()
    if chunks and not _CUT_CHUNK.match(body, at):
        raise BrokenBodyError
    return b"".join(chunks) if chunks else body


def _unpacked(body: bytes, coding: str, limit: int) -> bytes:
    container, member_ends = container_of(body), list[int]()
    if has_magic := container in ("gzip", "zstd"):
        parts = decompressed(io.BytesIO(body), container, None, member_ends.append)
    elif coding in ("deflate", "br"):
        parts = _inflated(body) if coding == "deflate" else _from_brotli(body)
    else:
        return body
    unpacked = bytearray()
    try:
        for part in parts:
            unpacked += part
            if len(unpacked) > limit:
                raise BombError
    except (EOFError, *DECOMPRESSION_ERRORS) as error:
        is_cut = isinstance(error, EOFError) and bool(unpacked) and not is_binary(bytes(unpacked[:_SNIFFED_BYTES]))
        if not has_magic and not is_binary(body) and not (is_cut and len(unpacked) > len(body)):
            return body
        if not is_cut and not member_ends:  # Browsers ignore what follows the compressed data.
            raise BrokenBodyError from None
    return bytes(unpacked)


def _inflated(body: bytes) -> Iterator[bytes]:
    """Servers send deflate with zlib's header or without."""
    has_header = len(body) > 1 and body[0] & 15 == 8 and int.from_bytes(body[:2], "big") % 31 == 0
    inflater = zlib_ng.decompressobj(15 if has_header else -15)
    for at in range(0, len(body), _STEP_BYTES):
        yield inflater.decompress(body[at : at + _STEP_BYTES])
        if inflater.eof:
            # Text can pass for a short stream that has no header.
            if not has_header and inflater.unused_data.strip():
                break
            return
    raise EOFError


def _from_brotli(body: bytes) -> Iterator[bytes]:
    stream = pa.CompressedInputStream(pa.BufferReader(body), "brotli")
    try:
        # A read that meets the cut gives nothing, so they are small.
        while part := stream.read(_SNIFFED_BYTES):
            yield part
    except OSError as error:
        raise EOFError from error
