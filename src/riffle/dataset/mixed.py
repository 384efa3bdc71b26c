"""Named sources as one, with an exact number of rows from each: permuted, or in stages."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.rows import Joined, Rows, SourceRow, grouped
from riffle.dataset.sft.labels import IGNORED
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed

_ROWS_LOOKED_AT = 128
# The shares hold within this many rows, which a stored state's order rests on.
_BLOCK_ROWS = 256

_Array = NDArray[np.int64]


class Mixture(Joined):
    def __init__(self, sources: dict[str, Rows], seed: int) -> None:
        super().__init__(list(sources.values()))
        self._names, self._seed = list(sources), seed

    @abstractmethod
    def _tables(self) -> list[tuple[str, dict[int, tuple[int, int]]]]:
        """Each with a heading, and by source the rows that it takes, and those taken so far."""

    def origins(self, index: int) -> list[SourceRow]:
        ((source, own),) = self._locate([index])
        name, origins = self._names[source], self._parents[source].origins(own)
        return [replace(origin, mixed_as=(name, *origin.mixed_as)) for origin in origins]

    def title(self) -> str:
        return f"mix({', '.join(self._names)})"

    def summary(self) -> str:
        is_packed = all(any(rows.joins_tokens for rows in source.tree()) for source in self._parents)
        means = np.array([_mean_tokens(source) if is_packed else () for source in self._parents])
        headings, cells = {}, list[Sequence[str]]()
        for heading, counts in self._tables():
            headings[len(cells)] = heading
            cells.append(("source", "rows", "share", *("tokens", "trained") * is_packed, "of", "passes"))
            weights = np.array([[rows, *rows * means[source]] for source, (rows, _) in counts.items()])
            for source, shares in zip(counts, weights / weights.sum(axis=0).clip(min=1e-9), strict=True):
                (rows, so_far), distinct = counts[source], self._distinct_rows(source)
                own = f"{rows:,}", *(f"{share:.1%}" for share in shares), f"{distinct:,}", f"{so_far / distinct:.3g}"
                cells.append((self._names[source], *own))
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        lines = [f"Mixture of {len(self):,} rows, seed {self._seed}"]
        for number, (name, *rest) in enumerate(cells):
            lines += filter(
                None, [headings.get(number), "  ".join(["", name.ljust(first), *map(str.rjust, rest, widths)])]
            )
        return "\n".join(lines + [f"The shares of tokens are judged by {_ROWS_LOOKED_AT} rows a source."] * is_packed)

    def repeats_rows(self) -> bool:
        taken = ((source, so_far) for _, counts in self._tables() for source, (_, so_far) in counts.items())
        return any(so_far > self._distinct_rows(source) for source, so_far in taken)

    def _distinct_rows(self, source: int) -> int:
        return len(self._parents[source])


def _mean_tokens(source: Rows) -> list[float]:
    """In a row: all, and those that are trained on."""
    indices = np.linspace(0, len(source) - 1, min(len(source), _ROWS_LOOKED_AT)).round().astype(int).tolist()
    rows = (source.get([index])[0] for index in indices)
    labels = (np.asarray(row.get("input_ids", ()) if row.get("labels") is None else row["labels"]) for row in rows)
    return np.mean([(own.size, np.sum(own != IGNORED)) for own in labels], axis=0).tolist()


class Mixed(Mixture):
    """The sources end to end, permuted."""

    @cached_property
    def _permutation(self) -> Permutation:
        return Permutation(len(self), derived_seed("mix", self._seed))

    def _locate(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        return super()._locate(self._permutation.position_list(indices))

    def _located(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return super()._located(self._permutation.positions(indices))

    def stage_ends(self) -> list[int]:
        return [len(self)]

    def order_identity(self) -> object:
        return ["mix", self._seed]

    def _tables(self) -> list[tuple[str, dict[int, tuple[int, int]]]]:
        return [("", {number: (len(source), len(source)) for number, source in enumerate(self._parents)})]

    def _distinct_rows(self, source: int) -> int:
        return self._parents[source].distinct_rows()

    def over(self, parents: Sequence[Rows]) -> "Mixed":
        return Mixed(dict(zip(self._names, parents, strict=True)), self._seed)


class Staged(Mixture):
    """Each source is an endless stream of shuffled passes, and a stage takes its next rows."""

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
