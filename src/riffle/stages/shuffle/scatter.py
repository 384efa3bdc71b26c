"""Turn rows into JSON lines, once, and spill them as runs sorted by their final position."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.engine.workspace import Workspace
from riffle.formats.pieces import Piece
from riffle.formats.reader import PieceReader
from riffle.permutation import Permutation
from riffle.stages.shuffle.layout import FRAME_HEADER_BYTES, MAGIC, Blocks, scratch, spans_within
from riffle.storage.atomic import PendingFile

# Its position, address and size, and the temporaries of the permutation and the sort.
_BYTES_PER_ROW = 80


@dataclass(frozen=True, kw_only=True)
class Scatter:
    pieces: list[tuple[Piece, int]]
    """Consecutive pieces of the input, each with its number of rows."""
    first_row: int
    total_rows: int
    seed: int
    spill: str

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        file = workspace.create(self.spill)
        permutation = Permutation(self.total_rows, self.seed)
        runs = RunWriter(file, permutation, self.first_row, run_bytes(workspace.memory))
        for piece, counted in self.pieces:
            rows, reader = 0, PieceReader(piece, workspace.advance)
            for data, offsets in reader.json_lines():
                rows += len(offsets) - 1
                if rows <= counted:
                    runs.add(data, offsets)
            if rows != counted:
                raise piece.changed_since_counted()
            runs.non_finite += reader.repairs["non_finite_numbers"]
        runs.finish()
        workspace.keep(file, sum(rows for _, rows in self.pieces))
        return {}


def run_bytes(memory: int) -> int:
    return memory // 2


class RunWriter:
    def __init__(self, file: PendingFile, permutation: Permutation, first_row: int, run_bytes: int) -> None:
        self._file, self._permutation, self._next_row, self._run_bytes = (file, permutation, first_row, run_bytes)
        self._batches: list[tuple[NDArray[np.uint8], NDArray[np.int64]]] = []
        self._held = 0
        self._directories: list[int] = []
        self.non_finite = 0

    def add(self, data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> None:
        self._batches.append((data, offsets))
        self._held += len(data) + _BYTES_PER_ROW * len(offsets)
        if self._held >= self._run_bytes:
            self._write_run()

    def finish(self) -> None:
        if self._batches:
            self._write_run()
        self._file.write(np.array([*self._directories, self.non_finite, len(self._directories), MAGIC], np.int64).data)

    def _write_run(self) -> None:
        from riffle.stages.shuffle import frames  # Loads numba, which a run with nothing to do is spared.

        addresses = np.concatenate([data.ctypes.data + offsets[:-1] for data, offsets in self._batches])
        sizes = np.concatenate([np.diff(offsets) for _, offsets in self._batches])
        positions = self._permutation.positions(np.arange(self._next_row, self._next_row + len(sizes)))
        order = np.argsort(positions)
        positions, addresses, sizes = positions[order], addresses[order], sizes[order]
        framed = sizes + FRAME_HEADER_BYTES
        offsets = np.concatenate(([0], np.cumsum(framed))) + self._file.size
        for start, end, size in spans_within(framed):
            chunk = scratch(size)
            frames.write_frames(positions[start:end], addresses[start:end], sizes[start:end], chunk)
            self._file.write(chunk.data)

        blocks = Blocks(self._permutation.size)
        self._directories.append(self._file.size)
        self._file.write(offsets[np.searchsorted(positions, np.arange(blocks.count + 1) * blocks.rows)].data)
        self._next_row += len(sizes)
        self._batches, self._held = [], 0
