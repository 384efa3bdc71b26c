"""A mixture in stages. Each source is an endless stream of shuffled passes, and a stage takes its next rows."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.mixed import Mixture
from riffle.dataset.rows import Rows, grouped
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed

# The shares hold within this many rows, which a stored state's order rests on.
_BLOCK_ROWS = 256

_Array = NDArray[np.int64]


class Staged(Mixture):
    def __init__(self, sources: dict[str, Rows], seed: int, counts: list[list[int]]) -> None:
        """`counts` has the rows that each stage takes from each source."""
        super().__init__(sources, seed)
        self._counts, self._firsts = counts, list(accumulate(map(sum, counts), initial=0))
        self._taken = np.cumsum([[0] * len(sources), *counts], axis=0)
        self._phases = [derived_seed("phase", seed, name) for name in sources]

    def __len__(self) -> int:
        return self._firsts[-1]

    def stage_ends(self) -> list[int]:
        return self._firsts[1:]

    def _taken_before(self, stage: int, place: int) -> list[int]:
        """From each source, by the stage's first so many rows. Each takes its share of what those before it leave."""
        left, taken = self._firsts[stage + 1] - self._firsts[stage], []
        for count, phase in zip(self._counts[stage], self._phases, strict=True):
            taken.append((place * count + phase % left) // left if count else 0)
            place, left = place - taken[-1], left - count
        return taken

    def _block(self, stage: int, start: int) -> _Array:
        """For each row, its source and its place in that one's stream. Each source's rows keep their order."""
        end = min(start + _BLOCK_ROWS, self._firsts[stage + 1] - self._firsts[stage])
        before = np.array(self._taken_before(stage, start))
        counts = self._taken_before(stage, end) - before
        rising = np.repeat(np.arange(len(counts)), counts)
        order = Permutation(end - start, derived_seed("stage", self._seed, stage, start))
        sources, places = rising[order.positions(np.arange(end - start))], np.zeros(end - start, np.int64)
        firsts = self._taken[stage] + before - (counts.cumsum() - counts)
        places[np.argsort(sources, kind="stable")] = firsts[rising] + np.arange(end - start)
        return np.stack([sources, places])

    def _locate(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        sources, own = self._located(np.asarray(indices, np.int64))
        return list(zip(sources.tolist(), own.tolist(), strict=True))

    def _located(self, indices: _Array) -> tuple[_Array, _Array]:
        firsts = np.array(self._firsts)
        starts = indices - (indices - firsts[firsts.searchsorted(indices, "right") - 1]) % _BLOCK_ROWS
        found = np.zeros((2, len(indices)), np.int64)
        for start, own in grouped(starts):
            stage = bisect_right(self._firsts, start) - 1
            found[:, own] = self._block(stage, start - self._firsts[stage])[:, indices[own] - start]
        sources, places = found
        for source, own in grouped(sources):
            passes, within = np.divmod(places[own], size := len(self._parents[source]))
            for number, some in grouped(passes):
                order = _order_of_pass(size, self._seed, self._names[source], number)
                places[own[some]] = order.position_list(within[some].tolist())
        return sources, places

    def order_identity(self) -> object:
        return ["stages", self._seed, self._names, self._counts]

    def _tables(self) -> list[tuple[str, dict[int, tuple[int, int]]]]:
        return [
            (
                f"Stage {stage + 1}: rows {self._firsts[stage]:,} to {self._firsts[stage + 1] - 1:,}",
                {n: (count, int(self._taken[stage + 1, n])) for n, count in enumerate(counts) if count},
            )
            for stage, counts in enumerate(self._counts)
        ]

    def over(self, parents: Sequence[Rows]) -> "Staged":
        return Staged(dict(zip(self._names, parents, strict=True)), self._seed, self._counts)


@lru_cache(maxsize=64)
def _order_of_pass(size: int, seed: int, name: str, number: int) -> Permutation:
    return Permutation(size, derived_seed("pass", seed, name, number))
