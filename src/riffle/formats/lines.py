"""Read the lines of a JSONL piece in batches, without parsing them."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.errors import DataError

BATCH_BYTES = 4 << 20
MAX_RECORD_BYTES = 256 << 20

_NEWLINE = ord("\n")
_SCAN_BYTES = 1 << 16


@dataclass(frozen=True)
class Lines:
    """Lines that are not blank, each trimmed and ended by one line feed."""

    data: bytes | memoryview
    offsets: NDArray[np.int64]
    """Line `i` is `data[offsets[i]:offsets[i + 1]]`."""
    error: Callable[[int, str], DataError]
    """Builds the error for a line of this batch, with its place in the file."""
    starts: NDArray[np.int64] | None = None
    """Where each line begins in the stream, if it stands there as it does here."""

    @classmethod
    def joined(
        cls, lines: list[bytes], error: Callable[[int, str], DataError], starts: NDArray[np.int64] | None = None
    ) -> "Lines":
        offsets = np.cumsum([0, *(len(line) + 1 for line in lines)], dtype=np.int64)
        return cls(b"\n".join([*lines, b""]), offsets, error, starts)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[memoryview]:
        view, offsets = memoryview(self.data), self.offsets.tolist()
        return (view[offsets[i] : offsets[i + 1]] for i in range(len(self)))

    def part(self, start: int, end: int) -> "Lines":
        offsets = self.offsets[start : end + 1]
        data = memoryview(self.data)[offsets[0] : offsets[-1]]
        return Lines(data, offsets - offsets[0], lambda row, problem: self.error(start + row, problem))

    def are_braced(self) -> bool:
        """Whether each line opens with `{` and closes with `}`.

        If so, no JSON value can span two lines, since `}` is followed by `{` only at the top level. So
        if the batch parses to as many values as it has lines, each line is one object.
        """
        data = np.frombuffer(self.data, np.uint8)
        return bool((data[self.offsets[:-1]] == ord("{")).all() and (data[self.offsets[1:] - 2] == ord("}")).all())

    def are_utf8(self) -> bool:
        bounds = pa.py_buffer(np.array([0, len(self.data)], np.int64))
        try:
            pa.Array.from_buffers(pa.large_string(), 1, [None, bounds, pa.py_buffer(self.data)]).validate(full=True)
        except pa.ArrowInvalid:
            return False
        return True


class LineReader:
    """Yields the lines that begin in `[start, end)` of a stream; with no `end`, up to its last."""

    def __init__(self, stream: IO[bytes], path: Path, start: int = 0, end: int | None = None) -> None:
        self._stream, self._path, self._start, self._end = stream, path, start, end
        self._first_offset = start
        self._lines_read = 0

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[Lines]:
        if self._start:
            self._first_offset = self._skip_to_line()
        offset = self._first_offset
        while self._end is None or offset < self._end:
            block = self._read_block(batch_bytes if self._end is None else min(batch_bytes, self._end - offset))
            if not block:
                return
            mark = 3 if offset == 0 and bytes(block[:3]) == codecs.BOM_UTF8 else 0
            start, offset = offset + mark, offset + len(block)
            if block[-1] != _NEWLINE:
                block = memoryview(bytes(block) + b"\n")
            lines = self._split(block[mark:], start)
            if len(lines):
                yield lines

    def next_line_number(self) -> int:
        return self._line_number(self._lines_read)

    def _skip_to_line(self) -> int:
        """Pass the line that began in the piece before, and return where the next one begins."""
        assert self._end is not None
        offset = self._stream.seek(self._start - 1)
        while offset < self._end and (passed := self._stream.readline(_SCAN_BYTES)):
            offset += len(passed)
            if passed.endswith(b"\n"):
                break
        return offset

    def _read_block(self, size: int) -> memoryview:
        """`size` bytes and the rest of their last line."""
        # Arrow's pool reuses its pages, where a new `bytes` of this size would fault them in again.
        block = memoryview(pa.allocate_buffer(size + _SCAN_BYTES)).cast("B")
        size = self._stream.readinto(block[:size])  # type: ignore[attr-defined]
        if size == 0 or block[size - 1] == _NEWLINE:
            return block[:size]
        rest = self._stream.readline(MAX_RECORD_BYTES)
        if len(rest) == MAX_RECORD_BYTES:
            line = self._lines_read + bytes(block[:size]).count(b"\n")
            limit = MAX_RECORD_BYTES >> 20
            raise self._error(line, f"the line is longer than {limit} MB. JSONL has one object a line; split it")
        if len(rest) > _SCAN_BYTES:
            return memoryview(b"".join((block[:size], rest)))
        block[size : size + len(rest)] = rest
        return block[: size + len(rest)]

    def _split(self, block: memoryview, start: int) -> Lines:
        first = self._lines_read
        data = np.frombuffer(block, np.uint8)
        # In slices, whose masks stay in the processor's cache.
        ends = (
            np.flatnonzero(data[at : at + _SCAN_BYTES] == _NEWLINE) + (at + 1)
            for at in range(0, len(data), _SCAN_BYTES)
        )
        offsets = np.concatenate(([0], *ends))
        self._lines_read += len(offsets) - 1
        lines = Lines(block, offsets, lambda row, problem: self._error(first + row, problem), start + offsets[:-1])
        if lines.are_braced():
            return lines
        whole = bytes(block).split(b"\n")
        trimmed = [line.strip(b" \t\r") for line in whole]
        numbers = [number for number, line in enumerate(trimmed) if line]
        indents = np.array([whole[number].index(trimmed[number][0]) for number in numbers], np.int64)
        kept, starts = [trimmed[number] for number in numbers], start + offsets[numbers] + indents
        return Lines.joined(kept, lambda row, problem: self._error(first + numbers[row], problem), starts)

    def _error(self, line_in_piece: int, problem: str) -> DataError:
        return line_error(self._path, self._line_number(line_in_piece), problem)

    def _line_number(self, line_in_piece: int) -> int:
        # The lines of earlier pieces are counted only when an error needs them.
        before, left = 0, self._first_offset
        with open(self._path, "rb") as file:
            while left and (chunk := file.read(min(left, BATCH_BYTES))):
                before += chunk.count(b"\n")
                left -= len(chunk)
        return before + line_in_piece + 1


class BadRecordError(Exception):
    """Its arguments are a line number and the problem there."""


class RecordReader:
    """Batches records that were converted to JSON from another layout, each given with its line number."""

    def __init__(self, records: Iterator[tuple[int, bytes]], path: Path) -> None:
        self._records, self._path = records, path
        self._last_line = 0

    def batches(self, batch_bytes: int = BATCH_BYTES) -> Iterator[Lines]:
        batch, size = [], 0
        try:
            for line, record in self._records:
                self._last_line = line
                batch.append((line, record))
                size += len(record)
                if size >= batch_bytes:
                    yield self._lines(batch)
                    batch, size = [], 0
        except BadRecordError as error:
            raise line_error(self._path, *error.args) from None
        if batch:
            yield self._lines(batch)

    def next_line_number(self) -> int:
        return self._last_line + 1

    def _lines(self, batch: list[tuple[int, bytes]]) -> Lines:
        numbers, records = zip(*batch, strict=True)
        return Lines.joined(list(records), lambda row, problem: line_error(self._path, numbers[row], problem))


def line_error(path: Path, line: int, problem: str) -> DataError:
    return DataError(f"{path}, line {line}: {problem}.", str(path))
