"""Named sources as one, with an exact number of rows from each, and the table that shows it."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.rows import Joined, Origin, Rows
from riffle.dataset.sft.labels import IGNORED
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed

_ROWS_LOOKED_AT = 128


class Mixture(Joined):
    def __init__(self, sources: dict[str, Rows], seed: int) -> None:
        super().__init__(list(sources.values()))
        self._names, self._seed = list(sources), seed

    @abstractmethod
    def _tables(self) -> list[tuple[str, dict[int, tuple[int, int]]]]:
        """Each with a heading, and by source the rows that it takes, and those taken so far."""

    def origins(self, index: int) -> list[Origin]:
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
