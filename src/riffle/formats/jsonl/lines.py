"""Read the lines of a JSONL piece in batches, without parsing them."""

import codecs
import io
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.bad_input import BadInputError, Reject, bad_input
from riffle.formats.files.discovery import InputFile
from riffle.formats.jsonl.scanning import count_line_ends, lines_before, rest_of_line, seek_line, text_start
from riffle.formats.streams.text import Content
from riffle.kernels.buffers import as_binaries, as_texts, value_bytes

BATCH_BYTES = 4 << 20

_LF, _CR = b"\n\r"
_SCAN_BYTES = 1 << 16
# Numbering a bad line means reading all before it. Every piece of a huge file cannot do that.
_MOST_BYTES_COUNTED = 1 << 30

PLACE = np.dtype([("file", "<i8"), ("line", "<i8"), ("record", "<i8"), ("index", "<i8")])
"""Of a row: which of the files that are read together holds it; the line on which it begins, from 1; its number,
from 0, bad records included; and its number among the sound rows of all those files.

Lines and records are counted within the piece. For a row of Parquet, both count the rows of its file.
"""
Places = NDArray[np.void]

Scan = Callable[[NDArray[np.uint8]], NDArray[np.int64]]
"""Does the work of `control_bytes`. A stage that loads numba anyway can bring a faster one."""


def control_bytes(data: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Where a byte is CR or lower. Masks are made in slices that stay in the cache, and searched as bits."""
    step = 4 * _SCAN_BYTES
    bits = np.concatenate([np.packbits(data[at : at + step] <= _CR) for at in range(0, len(data), step)])
    groups = np.flatnonzero(bits != 0)
    within = np.flatnonzero(np.unpackbits(bits[groups]).view(bool))
    return groups[within >> 3] * 8 + (within & 7)


def places_of(lines: NDArray[np.int64] | Sequence[int], records: NDArray[np.int64] | Sequence[int]) -> Places:
    places = np.zeros(len(lines), PLACE)
    places["line"], places["record"] = lines, records
    return places


@dataclass(frozen=True)
class Lines:
    """Lines that are not blank, each trimmed and ended by one line feed."""

    data: bytes | memoryview
    offsets: NDArray[np.int64]
    """Line `i` is `data[offsets[i]:offsets[i + 1]]`."""
    error: Callable[[int, str], BadInputError]
    """Builds the error for a line of this batch, with its place in the file."""
    places: Places
    starts: NDArray[np.int64] | None = None
    """Where each line begins in the stream, if it stands there as it does here."""

    @classmethod
    def joined(
        cls,
        lines: list[bytes],
        error: Callable[[int, str], BadInputError],
        places: Places | None = None,
        starts: NDArray[np.int64] | None = None,
    ) -> "Lines":
        offsets = np.cumsum([0, *(len(line) + 1 for line in lines)], dtype=np.int64)
        places = np.zeros(len(lines), PLACE) if places is None else places
        return cls(b"\n".join([*lines, b""]), offsets, error, places, starts)

    @classmethod
    def concatenated(cls, parts: list["Lines"]) -> "Lines":
        if len(parts) == 1:
            return parts[0]
        firsts, errors = np.cumsum([0, *map(len, parts)]), [part.error for part in parts]
        sizes = np.cumsum([0, *(len(part.data) for part in parts)])
        ends = np.concatenate([part.offsets[1:] for part in parts]) + np.repeat(sizes[:-1], np.diff(firsts))

        def error(row: int, problem: str) -> BadInputError:
            part = int(firsts.searchsorted(row, "right")) - 1
            return errors[part](row - int(firsts[part]), problem)

        places = np.frombuffer(bytearray().join(part.places.tobytes() for part in parts), PLACE)
        return cls(b"".join(part.data for part in parts), np.concatenate(([0], ends)), error, places)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[memoryview]:
        view, offsets = memoryview(self.data), self.offsets.tolist()
        return (view[offsets[i] : offsets[i + 1]] for i in range(len(self)))

    def part(self, start: int, end: int) -> "Lines":
        offsets = self.offsets[start : end + 1]
        data = memoryview(self.data)[offsets[0] : offsets[-1]]
        return Lines(data, offsets - offsets[0], lambda row, why: self.error(start + row, why), self.places[start:end])

    def as_array(self) -> pa.Array:
        return as_binaries(self.data, self.offsets)

    def take(self, rows: NDArray[np.int64]) -> "Lines":
        data, offsets = value_bytes(self.as_array().take(rows))
        return Lines(data.data, offsets, lambda row, why: self.error(int(rows[row]), why), self.places[rows])

    def without(self, rows: set[int]) -> "Lines":
        return self.take(np.delete(np.arange(len(self)), list(rows)))

    def are_braced(self) -> bool:
        """Whether each line opens with `{` and closes with `}`.

        If so, no JSON value can span two lines, since `}` is followed by `{` only at the top level. So
        if the batch parses to as many values as it has lines, each line is one object.
        """
        data = np.frombuffer(self.data, np.uint8)
        return bool((data[self.offsets[:-1]] == ord("{")).all() and (data[self.offsets[1:] - 2] == ord("}")).all())

    def are_utf8(self) -> bool:
        try:
            as_texts(self.data, np.array([0, len(self.data)], np.int64)).validate(full=True)
        except pa.ArrowInvalid:
            return False
        return True


class LineReader:
    """Yields the lines that begin in `[start, end)` of a stream; with no `end`, up to its last."""

    def __init__(
        self, stream: io.BufferedReader, file: InputFile, reject: Reject, start: int = 0, end: int | None = None
    ) -> None:
        self._stream, self._file, self._reject, self._start, self._end = stream, file, reject, start, end
        self.first_offset = start
        self.lines_read = self.records_read = 0
        self._lines_before: int | None = None

    @property
    def has_counted_earlier_lines(self) -> bool:
        return self._lines_before is not None

    def batches(self, batch_bytes: int = BATCH_BYTES, scan: Scan = control_bytes) -> Iterator[Lines]:
        if self._start and self._end is not None:
            self.first_offset = seek_line(self._stream, self._start, self._end)
        offset, torn = self.first_offset, b""
        while self._end is None or offset < self._end:
            block = self._read_block(batch_bytes if self._end is None else min(batch_bytes, self._end - offset))
            if not block:
                break
            mark = 3 if offset == 0 and bytes(block[:3]) == codecs.BOM_UTF8 else 0
            start, offset = offset + mark, offset + len(block)
            if block[-1] not in (_LF, _CR):
                whole = bytes(block)
                if self._cut() and not is_one_value(whole[(last := max(whole.rfind(b"\n"), whole.rfind(b"\r")) + 1) :]):
                    whole, torn = whole[:last], whole[last:]
                block = memoryview(whole if torn else whole + b"\n")
            if len(block) > mark and len(lines := self._split(block[mark:], start, scan)):
                yield lines
        if cut := self._cut():
            self._reject(bad_input(self._file.path, self._place(self.lines_read, offset), cut, torn, is_cut=True))

    def _cut(self) -> str | None:
        return self._stream.cut if isinstance(self._stream, Content) else None

    def _read_block(self, size: int) -> memoryview:
        """`size` bytes and the rest of their last line."""
        # Arrow's pool reuses its pages, where a new `bytes` of this size would fault them in again.
        block = memoryview(pa.allocate_buffer(size + _SCAN_BYTES)).cast("B")
        size = self._stream.readinto(block[: size - 1])
        parts, rest = [], 0
        for part in rest_of_line(self._stream):
            parts.append(part)
            if (rest := rest + len(part)) > self._file.reading.max_record + 2:
                before = bytes(block[:size])
                last = max(before.rfind(b"\n"), before.rfind(b"\r")) + 1
                raise self._too_long(self.lines_read + count_line_ends(before), self.first_offset + last)
        if rest > _SCAN_BYTES:
            return memoryview(b"".join((block[:size], *parts)))
        block[size : size + rest] = b"".join(parts)
        return block[: size + rest]

    def _split(self, block: memoryview, start: int, scan: Scan) -> Lines:
        if len(block) < _SCAN_BYTES and (few := self._split_few(bytes(block), start)):
            return few
        data = np.frombuffer(block, np.uint8)
        ends = scan(data)
        if not (is_plain := bool((data[ends] == _LF).all())):
            before_lf = data[np.minimum(ends + 1, len(data) - 1)] == _LF
            ends = ends[(data[ends] == _LF) | (data[ends] == _CR) & ~before_lf]
        offsets, first = np.concatenate(([0], ends + 1)), self.lines_read
        self.lines_read += len(ends)
        sizes = np.diff(offsets)
        if sizes[longest := int(sizes.argmax())] > self._file.reading.max_record + 2:
            raise self._too_long(first + longest, start + int(offsets[longest]))

        def error(line: int, problem: str) -> BadInputError:
            original = bytes(block[offsets[line] : offsets[line + 1]]).rstrip(b"\r\n")
            return bad_input(self._file.path, self._place(first + line, start + offsets[line]), problem, original)

        every = np.arange(len(ends))
        lines = Lines(
            block, offsets, error, places_of(every + first + 1, every + self.records_read), start + offsets[:-1]
        )
        if is_plain and lines.are_braced():
            self.records_read += len(lines)
            return lines
        numbers, kept, starts = [], [], []
        filled = np.flatnonzero(sizes > 1 + (data[offsets[:-1]] == _CR))
        for number, at, end in zip(filled.tolist(), offsets[filled].tolist(), ends[filled].tolist(), strict=True):
            if line := bytes(block[at + text_start(block[at:end]) : end]):
                numbers.append(number)
                kept.append(line.rstrip(b" \t\r"))
                starts.append(start + end - len(line))
        places = places_of(np.array(numbers, np.int64) + first + 1, every[: len(kept)] + self.records_read)
        self.records_read += len(kept)
        return Lines.joined(kept, lambda row, why: error(numbers[row], why), places, np.array(starts, np.int64))

    def _split_few(self, block: bytes, start: int) -> Lines | None:
        """Of a small file, on which numpy's calls would take most of the time. None unless the lines are plain."""
        *lines, _ = block.split(b"\n")
        if b"\r" in block or not all(line[:1] == b"{" and line[-1:] == b"}" for line in lines):
            return None
        offsets = np.array([0, *accumulate(len(line) + 1 for line in lines)], np.int64)
        first, record = self.lines_read, self.records_read
        self.lines_read, self.records_read = first + len(lines), record + len(lines)

        def error(line: int, problem: str) -> BadInputError:
            return bad_input(self._file.path, self._place(first + line, start + offsets[line]), problem, lines[line])

        places = np.array([(0, first + at + 1, record + at, 0) for at in range(len(lines))], PLACE)
        return Lines(block, offsets, error, places, start + offsets[:-1])

    def _too_long(self, line_in_piece: int, offset: int) -> BadInputError:
        return bad_input(self._file.path, self._place(line_in_piece, offset), self._file.reading.too_long())

    def _place(self, line_in_piece: int, offset: int) -> str:
        if self._file.reading.skip and self.first_offset > _MOST_BYTES_COUNTED:
            return f"byte {offset}"
        if self._lines_before is None:  # The lines of earlier pieces are counted only when an error needs them.
            self._lines_before = lines_before(self._file.path, self.first_offset)
        return f"line {self._lines_before + line_in_piece + 1}"


def is_one_value(text: bytes | bytearray) -> bool:
    """Whether it is one value, as strict JSON or as Python writes it. Its encoding is not judged."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        try:
            json.loads(text.decode(errors="replace"), parse_int=str)
        except (ValueError, RecursionError):
            return False
    return True
