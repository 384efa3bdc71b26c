"""The third phase: write a piece's first rows as parts, and its repeats to `_dropped/`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.engine.workspace import Workspace
from riffle.formats.batch import Batch
from riffle.formats.lines import Lines
from riffle.formats.parquet_write import PartWriter
from riffle.formats.pieces import Piece, largest_piece
from riffle.formats.reader import PieceReader
from riffle.formats.stored_rows import Rows, numbers_of, read_documents, read_lines
from riffle.stages.dedup.matching import REPEAT
from riffle.stages.dedup.places import Places, spell_place
from riffle.stages.dedup.runs import Entries, by_key, read_keys
from riffle.storage.atomic import PendingFile

# A repeat in three copies, while those of a window are sorted.
_BYTES_PER_ROW = 100

_Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Matches:
    """The spills of the second phase, without a list of them in each of many thousand units."""

    prefix: str
    partitions: int
    places: Places

    def spill(self, partition: int) -> str:
        return f"{self.prefix}-{partition}.runs"


@dataclass(frozen=True, kw_only=True)
class Write:
    piece: Piece
    rows: range
    """Their indices in the whole input."""
    lines_before: int
    has_bad_rows: bool
    text_field: str
    matches: Matches

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        reader = PieceReader(self.piece if self.has_bad_rows else _unchecked(self.piece), workspace.advance)
        parts = _ParquetPart(workspace, self.piece) if reader.is_columnar else _JsonlParts(workspace, reader)
        dropped = _Dropped(workspace, self, reader.is_columnar)
        repeats = _Repeats(workspace.output, self.matches, self.rows, workspace.memory // _BYTES_PER_ROW)
        first = self.rows.start
        for rows in self._read(reader):
            if first + len(rows) > self.rows.stop:
                raise self.piece.changed_since_counted()
            found = repeats.before(first + len(rows))
            indices = found["key"].astype(np.int64) - first
            if len(found) < len(rows):
                parts.write(rows, np.delete(np.arange(len(rows)), indices))
            if len(found):
                dropped.write(rows, indices, found)
            first += len(rows)
        if first != self.rows.stop:
            raise self.piece.changed_since_counted()
        parts.finish()
        return dropped.finish()

    def _read(self, reader: PieceReader) -> Iterator[Rows]:
        if self.has_bad_rows:  # The first phase has set them aside, but only parsing finds them again.
            return (rows for rows, _ in read_documents(reader, self.text_field, lambda error: None))
        return reader.batches() if reader.is_columnar else read_lines(reader)


def _unchecked(piece: Piece) -> Piece:
    """Lines are parsed on reading only where bad ones are to be skipped."""
    return replace(piece, file=replace(piece.file, reading=replace(piece.file.reading, skip=False)))


class _Repeats:
    """Those among `rows`, in order. They are read for `window` rows at a time."""

    def __init__(self, output: Path, matches: Matches, rows: range, window: int) -> None:
        self._spills = [output / matches.spill(partition) for partition in range(matches.partitions)]
        self._unread, self._window = rows, window
        self._held = np.empty(0, REPEAT)

    def before(self, row: int) -> Entries:
        """Each is given once."""
        if row > self._unread.start:
            size = max(self._window, row - self._unread.start)
            window, self._unread = self._unread[:size], self._unread[size:]
            # Copied, so that the rest of their blocks is freed.
            read = (run.copy() for spill in self._spills for run in read_keys(spill, REPEAT, window))
            self._held = by_key(np.concatenate([self._held, *read]))
        given, self._held = np.split(self._held, [self._held["key"].searchsorted(np.uint64(row))])
        return given


class _JsonlParts:
    def __init__(self, workspace: Workspace, reader: PieceReader) -> None:
        self._workspace, self._reader = workspace, reader
        self._file: PendingFile | None = None
        self._part, self._rows = reader.piece.index, 0

    def write(self, rows: Rows, kept: _Indices) -> None:
        assert isinstance(rows, Lines)
        name = f"{self._reader.piece.file.folder}/part-{self._part:06}.jsonl"
        self._file = self._file or self._workspace.create(name)
        self._file.write(rows.data if len(kept) == len(rows) else _joined(_as_array(rows).take(kept)))
        self._rows += len(kept)
        if self._reader.is_sequential and self._file.size >= largest_piece():
            self.finish()

    def finish(self) -> None:
        if self._file:
            self._workspace.keep(self._file, self._rows)
            self._file, self._part, self._rows = None, self._part + 1, 0


class _ParquetPart:
    def __init__(self, workspace: Workspace, piece: Piece) -> None:
        name = f"{piece.file.folder}/part-{piece.index:06}.parquet"
        self._workspace = workspace
        self._writer = PartWriter(partial(workspace.create, name), PieceReader(piece).peek().notes)

    def write(self, rows: Rows, kept: _Indices) -> None:
        assert isinstance(rows, Batch)
        self._writer.write(rows.rows if len(kept) == len(rows) else rows.rows.take(kept))

    def finish(self) -> None:
        if self._writer.rows:
            self._workspace.keep(self._writer.finish(), self._writer.rows)


class _Dropped:
    def __init__(self, workspace: Workspace, unit: Write, is_parquet: bool) -> None:
        self._workspace, self._unit = workspace, unit
        self._opening = b"{" + spell_place("", unit.piece.file.name, is_parquet)
        self._file: PendingFile | None = None
        self._rows = 0
        self._repairs: Counter[str] = Counter()

    def write(self, rows: Rows, indices: _Indices, repeats: Entries) -> None:
        piece, places = self._unit.piece, self._unit.matches.places
        name = f"_dropped/{piece.file.folder}/part-{piece.index:06}.jsonl"
        self._file = self._file or self._workspace.create_aside(name)
        cells = [
            *(self._opening, _digits(numbers_of(rows)[indices] + self._unit.lines_before), b'",'),
            *(places.read(self._workspace.output, repeats["file"]), _digits(repeats["number"]), b'","row":'),
            *(pc.binary_slice(self._as_lines(rows, indices), 0, -1), b"}\n"),
        ]
        typed = (pa.scalar(cell, pa.large_binary()) if isinstance(cell, bytes) else cell for cell in (*cells, b""))
        self._file.write(_joined(pc.binary_join_element_wise(*typed)))
        self._rows += len(indices)

    def _as_lines(self, rows: Rows, indices: _Indices) -> pa.Array:
        if isinstance(rows, Lines):
            return _as_array(rows).take(indices)
        from riffle.formats.json_encode import count_non_finite, encode_rows  # Loads numba.

        taken = rows.rows.take(indices)
        self._repairs += Counter(non_finite_numbers=sum(map(count_non_finite, taken.columns)))
        return encode_rows(taken).view(pa.large_binary())

    def finish(self) -> dict[str, Any]:
        if self._file:
            self._workspace.keep(self._file, self._rows)
        return {"dropped": self._rows, "repairs": dict(self._repairs)}


def _as_array(lines: Lines) -> pa.Array:
    buffers = [None, pa.py_buffer(lines.offsets), pa.py_buffer(lines.data)]
    return pa.Array.from_buffers(pa.large_binary(), len(lines), buffers)


def _joined(values: pa.Array) -> memoryview:
    """Of an array that is not a slice."""
    _, offsets, data = values.buffers()
    return memoryview(data)[: np.frombuffer(offsets, np.int64)[len(values)]]


def _digits(numbers: NDArray[Any]) -> pa.Array:
    return pa.array(numbers.astype(np.int64)).cast(pa.large_string()).view(pa.large_binary())
