"""Read a file that is one JSON array of objects, without holding all of it."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO

from riffle.formats.lines import MAX_RECORD_BYTES, BadRecordError

_READ_CHARACTERS = 1 << 20
_NOT_SPACE = re.compile(r"[^ \t\r\n]")
# A string cannot hold a raw line break, so each of these lies between two tokens.
_LINE_BREAK = re.compile(r"[\r\n][ \t\r\n]*")


def array_records(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each item's own text on one line, with the line on which it begins."""
    text = _Text(stream)
    text.take("[")
    if text.peek() != "]":
        yield text.item()
    while text.take(",]") == ",":
        yield text.item()
    if text.peek():
        raise BadRecordError(
            text.line, "there is more after the file's JSON array. Give one array, or one object a line"
        )


class _Text:
    def __init__(self, stream: IO[bytes]) -> None:
        self._file = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
        self._decode = json.JSONDecoder(parse_int=str).raw_decode
        self._buffer, self._at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        more = self._file.read(max(_READ_CHARACTERS, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move_to(self, end: int) -> None:
        self.line += self._buffer.count("\n", self._at, end)
        self._at = end

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._at)):
            self._move_to(len(self._buffer))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, allowed: str) -> str:
        found = self.peek()
        if not found or found not in allowed:
            problem = f"expected {' or '.join(allowed)}, found {found!r}" if found else "it is cut short"
            raise BadRecordError(self.line, f"not a valid JSON array ({problem}). Fix the file, or copy it again")
        self._at += 1
        return found

    def item(self) -> tuple[int, bytes]:
        self.peek()
        while True:
            try:
                _, end = self._decode(self._buffer, self._at)
                break
            except RecursionError:
                raise BadRecordError(self.line, "this item is nested too deeply. Fix or remove it") from None
            except json.JSONDecodeError as error:
                line = self.line + self._buffer.count("\n", self._at, error.pos)
                may_go_on = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (may_go_on and len(self._buffer) < MAX_RECORD_BYTES and self._read_more()):
                    cause = error.msg.removesuffix(" at")
                    raise BadRecordError(line, f"not valid JSON ({cause}). Fix the file, or copy it again") from None
        line, item = self.line, _LINE_BREAK.sub("", self._buffer[self._at : end])
        self._move_to(end)
        return line, item.encode(errors="surrogateescape")
