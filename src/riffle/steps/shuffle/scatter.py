"""Spill rows, each as its bytes, in runs that are sorted by their final position."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from riffle.engine.spills import footer
from riffle.permutation import Permutation
from riffle.steps.shuffle.layout import FRAME_HEADER_BYTES, MAGIC, Blocks, scratch, spans_within
from riffle.storage.atomic import PendingFile

# Its position, address and size, and the temporaries of the permutation and the sort.
_BYTES_PER_ROW = 80
_NUMBERS_AT_ONCE = 1 << 18

_Integers = NDArray[np.int64]


permutation_of = lru_cache(maxsize=4)(Permutation)


def positions_in(sections: Sequence[tuple[range, int]], numbers: _Integers) -> _Integers:
    """Each section is a range of numbers, which are shuffled among themselves with its seed."""
    ends = [section.stop for section, _ in sections]
    for some in np.array_split(numbers, len(numbers) // _NUMBERS_AT_ONCE + 1):
        order = np.argsort(own := np.searchsorted(ends, some, "right"), kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(own[order])) + 1) if len(some) else ():
            section, seed = sections[own[rows[0]]]
            some[rows] = section.start + permutation_of(len(section), seed).positions(some[rows] - section.start)
    return numbers


def run_bytes(memory: int) -> int:
    return memory // 2


class FrameWriter:
    def __init__(
        self,
        file: PendingFile,
        total_rows: int,
        place: Callable[[_Integers], _Integers],
        run_bytes: int,
        blocks: range | None = None,
    ) -> None:
        """`place` turns the numbers of rows into their positions. `blocks` are those that they lie in, if not all."""
        self._place = place
        self._file, self._blocks, self._run_bytes = file, Blocks(total_rows), run_bytes
        self._listed = blocks or range(self._blocks.count)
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
        self._file.write(footer([self._directories, +self.notes], MAGIC))

    def _write_run(self) -> None:
        from riffle.steps.shuffle import frames  # Loads numba, which a run with nothing to do is spared.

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

        firsts = np.arange(self._listed.start, self._listed.stop + 1) * self._blocks.rows
        self._directories.append(self._file.size)
        self._file.write(offsets[np.searchsorted(positions, firsts)].data)
        self._data, self._held = [], 0
