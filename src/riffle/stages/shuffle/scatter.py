"""Turn rows into JSON lines, once, and spill them as runs sorted by their final position."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.engine.workspace import Workspace
from riffle.formats.reader import PieceReader
from riffle.stages.shuffle.blend import Share, permutation_of
from riffle.stages.shuffle.holdout import marked_lines
from riffle.stages.shuffle.layout import FRAME_HEADER_BYTES, NON_FINITE, Blocks, footer, scratch, spans_within
from riffle.stages.shuffle.settings import ShuffleSettings
from riffle.storage.atomic import PendingFile
from riffle.storage.identity import derived_seed

# Its position, address and size, and the temporaries of the permutation and the sort.
_BYTES_PER_ROW = 80
# The reader's buffer has room for the rest of a line, which for a small file is many times its size.
_SMALL_BATCH_BYTES = 1 << 19

_Integers = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Scatter:
    """Rows that are held out take the positions after all the others."""

    shares: list[Share]
    total_rows: int
    total_held: int
    settings: ShuffleSettings
    spill: str

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        file = workspace.create(self.spill)
        runs = RunWriter(file, self.total_rows + self.total_held, self._positions, run_bytes(workspace.memory))
        for share in self.shares:
            self._scatter(share, runs, PieceReader(share.piece, workspace.advance))
        runs.finish()
        workspace.keep(file, runs.rows)
        return {}

    def _positions(self, numbers: _Integers) -> _Integers:
        seed, first_held = self.settings.seed, self.total_rows
        is_held = numbers >= first_held
        held = permutation_of(self.total_held, derived_seed("holdout", seed)).positions(numbers[is_held] - first_held)
        numbers[~is_held] = permutation_of(self.total_rows, seed).positions(numbers[~is_held])
        numbers[is_held] = first_held + held
        return numbers

    def _scatter(self, share: Share, runs: "RunWriter", reader: PieceReader) -> None:
        seed, row, held_row = self.settings.seed, share.first_row, share.first_held
        for data, offsets, is_held in marked_lines(reader, self.settings):
            data = data.copy() if len(data) < _SMALL_BATCH_BYTES else data
            starts, sizes = offsets[:-1], np.diff(offsets)
            kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
            rows, held_rows = np.arange(row, row + len(kept)), np.arange(held_row, held_row + len(held))
            row, held_row = row + len(kept), held_row + len(held)
            if row > share.first_row + share.rows or held_row > share.first_held + share.held:
                break
            for chosen, numbers in share.source.copies(rows, seed):
                lines = kept[chosen]
                runs.add(data, starts[lines], sizes[lines], numbers)
                if self.settings.repeat:
                    runs.notes[f"/{share.source.name}"] += int(sizes[lines].sum())
            if len(held):
                runs.add(data, starts[held], sizes[held], self.total_rows + held_rows)
        if (row, held_row) != (share.first_row + share.rows, share.first_held + share.held):
            raise share.piece.changed_since_counted()
        runs.notes[NON_FINITE] += reader.repairs[NON_FINITE] * reader.is_columnar


def run_bytes(memory: int) -> int:
    return memory // 2


class RunWriter:
    def __init__(
        self, file: PendingFile, total_rows: int, place: Callable[[_Integers], _Integers], run_bytes: int
    ) -> None:
        """`place` turns the numbers of rows into their positions."""
        self._place = place
        self._file, self._blocks, self._run_bytes = file, Blocks(total_rows), run_bytes
        self._data: list[NDArray[np.uint8]] = []
        self._lines: list[tuple[_Integers, _Integers, _Integers]] = []
        self._held = 0
        self._directories: list[int] = []
        self.rows = 0
        self.notes: Counter[str] = Counter()
        """Counts for the summary. The scatter's records go with its spills, so the gather carries these on."""

    def add(self, data: NDArray[np.uint8], starts: _Integers, sizes: _Integers, numbers: _Integers) -> None:
        if not self._data or self._data[-1] is not data:
            self._data.append(data)
            self._held += len(data)
        self._lines.append((numbers, data.ctypes.data + starts, sizes))
        self._held += _BYTES_PER_ROW * len(sizes)
        self.rows += len(sizes)
        if self._held >= self._run_bytes:
            self._write_run()

    def finish(self) -> None:
        if self._lines:
            self._write_run()
        self._file.write(footer(self._directories, +self.notes))

    def _write_run(self) -> None:
        from riffle.stages.shuffle import frames  # Loads numba, which a run with nothing to do is spared.

        numbers, addresses, sizes = map(np.concatenate, zip(*self._lines, strict=True))
        self._lines = []
        positions = self._place(numbers)
        order = np.argsort(positions)
        positions, addresses, sizes = positions[order], addresses[order], sizes[order]
        framed = sizes + FRAME_HEADER_BYTES
        offsets = np.concatenate(([0], np.cumsum(framed))) + self._file.size
        for start, end, size in spans_within(framed):
            chunk = scratch(size)
            frames.write_frames(positions[start:end], addresses[start:end], sizes[start:end], chunk)
            self._file.write(chunk.data)

        blocks = self._blocks
        self._directories.append(self._file.size)
        self._file.write(offsets[np.searchsorted(positions, np.arange(blocks.count + 1) * blocks.rows)].data)
        self._data, self._held = [], 0
