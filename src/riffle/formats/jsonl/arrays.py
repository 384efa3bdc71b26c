"""Read a JSON array, or objects that span lines, without holding more than one record."""

import codecs
import contextlib
import json
import re
from collections import deque
from collections.abc import Iterator

import msgspec

from riffle.formats.columns.chats import is_chat
from riffle.formats.columns.names import loose_name
from riffle.formats.files.options import WHOLE_OBJECT, Reading
from riffle.formats.jsonl.converted import Conversion, ConvertedRow, RefusedRecordError
from riffle.formats.jsonl.lines import is_one_value
from riffle.formats.jsonl.nesting import MAX_DEPTH, TOO_DEEP, Nesting
from riffle.formats.jsonl.scanning import count_line_ends
from riffle.formats.streams.text import Content

_READ_BYTES = 1 << 18
# A lost bracket or quote hides a record's end. This much of a record is checked before more is read.
_UNCHECKED_BYTES = 1 << 20
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
# A string cannot hold a raw line break, so each of these lies between two tokens.
_LINE_BREAK = re.compile(rb"[\r\n][ \t\r\n]*")
_SCALAR = re.compile(rb'"(?:[^"\\\r\n]|\\.){0,65536}"|[^\s,\[\]{}"]+')
_ONLY_IN_PYTHON = re.compile(rb"NaN|Infinity|(?<=\\u)[dD]")
_FIX = "Fix the file, or copy it again"


class _Broken(Exception):
    """The text at the cursor is not a record. Its argument is the problem."""


def json_records(file: Conversion) -> Iterator[ConvertedRow]:
    """Each record's own text, on one line."""
    stream, reading = file.stream, file.reading
    text = _Text(stream, reading)
    records = (text.record() for _ in iter(text.peek, b""))
    for record in {"array": _array(text), "keyed": _keyed(text, str(reading.rows_key))}.get(file.layout, records):
        yield record
        if record.is_cut:
            return
    if stream.cut:
        yield ConvertedRow(text.line, b"", stream.cut, is_cut=True)


def rows_within(line: bytes | memoryview) -> str | None:
    """If a file's only object seems to hold its rows, the problem."""
    with contextlib.suppress(ValueError, RecursionError):
        return _rows_within(line)
    with contextlib.suppress(ValueError, RecursionError):  # Only the shape counts, so a zero can stand for these.
        return _rows_within(_ONLY_IN_PYTHON.sub(b"0", line))
    return None  # The parser will name the fault.


def _rows_within(line: bytes | memoryview) -> str | None:
    members = msgspec.json.decode(line, type=dict[str, msgspec.Raw])
    whole = f"If the file is one row, pass --rows-key {WHOLE_OBJECT}"
    heads = {key: b"".join(bytes(memoryview(value)[:200]).split())[:2] for key, value in members.items()}
    if any(head[:1] == b'"' for key, head in heads.items() if loose_name(key) == "text"):
        return None
    lists = dict(_lists_within(members))
    if 3 * sum(map(len, (members[key] for key in {path[0] for path in lists}))) > len(line):
        path, items = max(lists.items(), key=lambda pair: sum(map(len, pair[1])))
        is_readable = len(path) == 1 and bytes(items[0])[:1] == b"{"
        remedy = f"Read them with --rows-key {path[0]}" if is_readable else "Save them as JSONL"
        return f"has {len(items):,} rows under the key {'.'.join(path)!r}. {remedy}. {whole}"
    kinds = {head[:1] for head in heads.values()}
    if (kinds == {b"{"} and len(heads) > 1) or (kinds <= {b"[", b"{"} and "text" in heads):
        return f"is one object that seems to hold a table, by keys or by columns. Save it as JSONL. {whole}"
    return None


def _lists_within(
    members: dict[str, msgspec.Raw], depth: int = 2
) -> Iterator[tuple[tuple[str, ...], list[msgspec.Raw]]]:
    """Those that could be rows."""
    for key, value in members.items():
        if (opening := bytes(memoryview(value)[:1])) == b"{" and depth:
            inner = _lists_within(msgspec.json.decode(value, type=dict[str, msgspec.Raw]), depth - 1)
            yield from (((key, *path), items) for path, items in inner)
        elif opening == b"[" and (items := msgspec.json.decode(value, type=list[msgspec.Raw])):
            first = json.loads(bytes(items[0]), parse_int=float)
            if (isinstance(first, dict) and not is_chat([first])) or (isinstance(first, list | str) and len(items) > 1):
                yield (key,), items


def _keyed(text: "_Text", key: str) -> Iterator[ConvertedRow]:
    """It must not be resumed after a cut."""
    text.take(b"{")
    keys = []
    while text.peek() == b'"' and not (name := text.record()).problem and text.take(b":"):
        keys.append(json.loads(name.data.decode(errors="replace")))
        text.begin_records()
        if keys[-1] == key and text.peek() == b"[":
            yield from _items(text)
        elif keys[-1] == key or text.record().problem:
            yield text.rest(f"the value of {keys[-1]!r} is not {'a list' if keys[-1] == key else 'valid'}. {_FIX}")
        text.take(b",")
    if not text.take(b"}") or text.peek():
        yield text.rest(f"not one whole JSON object, which --rows-key needs. {_FIX}")
    if key not in keys:
        raise RefusedRecordError(1, f"there is no key {key!r}, only {', '.join(map(repr, keys[:30]))}. Mend --rows-key")


def _array(text: "_Text") -> Iterator[ConvertedRow]:
    yield from _items(text)
    if text.peek():
        yield text.rest("more after the end of the JSON array. Give one array, or one object a line")


def _items(text: "_Text") -> Iterator[ConvertedRow]:
    """It must not be resumed after a cut."""
    text.take(b"[")
    text.begin_records()
    due = False  # Whether a comma must come next.
    while (found := text.peek()) != b"]":
        if not found:
            yield text.rest("the JSON array is cut short. Copy or download the file again")
        if due and not text.take(b","):
            yield text.rest(f"not a valid JSON array (expected , or ] here). {_FIX}")
        due = False
        if text.peek() not in (b"]", b""):
            yield (record := text.record())
            due = not record.problem
    text.take(b"]")


class _Text:
    def __init__(self, stream: Content, reading: Reading) -> None:
        self._stream, self._reading = stream, reading
        self._buffer = bytearray(stream.read(len(codecs.BOM_UTF8)).removeprefix(codecs.BOM_UTF8))
        self._at, self.line = 0, 1
        self._indent: bytes | None = b""
        """The white space before the cursor, if nothing else is on its line."""
        self.begin_records()

    def begin_records(self) -> None:
        self._nesting, self._scanned = Nesting(), self._at
        self._ends: deque[int] = deque()
        """Of records. One that is too deep has its place negated."""

    def _read_more(self) -> bool:
        if len(self._buffer) - self._at > self._reading.max_record:
            raise RefusedRecordError(self.line, self._reading.too_long())
        more = self._stream.read(_READ_BYTES)
        if not self._ends:  # Otherwise they would have to move too.
            del self._buffer[: (passed := min(self._at, self._scanned))]
            self._at, self._scanned = self._at - passed, self._scanned - passed
        self._buffer += more
        return bool(more)

    def _advance(self, size: int) -> bytes:
        passed = bytes(memoryview(self._buffer)[self._at : self._at + size])
        self._at += size
        self.line += count_line_ends(passed)
        return passed

    def peek(self) -> bytes:
        """Move to the next byte that is not white space, and give it; nothing at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            if (left := len(self._buffer) - self._at) > _READ_BYTES:
                self._advance(left - self._buffer.endswith(b"\r"))
                self.begin_records()
            if not self._read_more():
                return b""
        if found.start() > self._at:
            spaces = self._advance(found.start() - self._at)
            last_break = max(spaces.rfind(b"\n"), spaces.rfind(b"\r"))
            self._indent = None if last_break < 0 else spaces[last_break + 1 :]
        return bytes(found[0])

    def take(self, byte: bytes) -> bool:
        if is_next := self.peek() == byte:
            self._at, self._indent = self._at + 1, None
        return is_next

    def record(self) -> ConvertedRow:
        first, line = self.peek(), self.line
        try:
            size = self._size_of_bracketed() if first in b"{[" else self._size_of_scalar()
            if size > self._reading.max_record:
                raise RefusedRecordError(line, self._reading.too_long())
            if not is_one_value(self._buffer[self._at : self._at + size]):
                raise _Broken(self._syntax_error(size) or f"not valid JSON. {_FIX}")
        except _Broken as broken:
            return self._up_to_next_record(broken.args[0])
        data, self._indent = self._advance(size), None
        return ConvertedRow(line, _LINE_BREAK.sub(b"", data) if self.line > line else data)

    def _size_of_scalar(self) -> int:
        while len(self._buffer) - self._at < _READ_BYTES and self._read_more():
            pass
        found = _SCALAR.match(self._buffer, self._at)
        return len(found[0]) if found else 1

    def _size_of_bracketed(self) -> int:
        is_checked = False
        while not self._ends:
            if self._scanned == len(self._buffer) and not self._read_more():
                raise _Broken(self._syntax_error() or "the JSON is cut short. Copy or download the file again")
            ends, depths = self._nesting.scan(bytes(self._buffer[self._scanned : self._scanned + _READ_BYTES]))
            marks = (depths == 0) | (depths == MAX_DEPTH + 2)
            self._ends += ((ends[marks] + self._scanned) * (1 - 2 * (depths[marks] > 0))).tolist()
            self._scanned = min(self._scanned + _READ_BYTES, len(self._buffer))
            if not self._ends and not is_checked and self._scanned - self._at > _UNCHECKED_BYTES:
                is_checked = True
                if problem := self._syntax_error():
                    raise _Broken(problem)
        if (end := self._ends.popleft()) < 0:
            raise _Broken(self._syntax_error(-end - self._at) or f"{TOO_DEEP}. {_FIX}")
        return end - self._at

    def _syntax_error(self, size: int = _UNCHECKED_BYTES) -> str | None:
        """In the first bytes of the record, unless they only stop early."""
        text = self._buffer[self._at : self._at + min(size, _UNCHECKED_BYTES)].decode(errors="replace")
        try:
            json.JSONDecoder(parse_int=str).raw_decode(text)
        except json.JSONDecodeError as error:
            if not error.msg.startswith("Unterminated") and error.pos < len(text) - 16:
                line = self.line + count_line_ends(text[: error.pos].encode())
                return f"not valid JSON ({error.msg.removesuffix(' at')} on line {line}). {_FIX}"
        except RecursionError:
            pass
        return None

    def _up_to_next_record(self, problem: str) -> ConvertedRow:
        """That is the next brace that opens a line with the same indent. Without one, the rest is lost."""
        line = self.line
        if self._indent is None or not self._reading.skip:
            return self.rest(problem)
        opening, searched = re.compile(rb"[\r\n]" + self._indent + rb"(?=\{)|[\r\n](?=\]\s*\Z)"), 0
        self.begin_records()
        while not (found := opening.search(self._buffer, self._at + searched)):
            searched = max(len(self._buffer) - self._at - len(self._indent) - 2, 0)
            if not self._read_more():
                return self.rest(problem)
        original = self._advance(found.end() - self._at).rstrip()
        self.begin_records()
        return ConvertedRow(line, original, problem)

    def rest(self, problem: str) -> ConvertedRow:
        """All that is left, as one bad record; its start, if it is very long."""
        while self._reading.skip and len(self._buffer) - self._at < self._reading.max_record and self._read_more():
            pass
        return ConvertedRow(self.line, bytes(self._buffer[self._at :]), self._stream.cut or problem, is_cut=True)
