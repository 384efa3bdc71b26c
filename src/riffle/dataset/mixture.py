"""Join datasets: end to end, or mixed, with an exact number of rows from each."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction

import numpy as np

from riffle.dataset.columns import with_all_columns
from riffle.dataset.dataset import Dataset
from riffle.dataset.orders import Ordered, Repeated
from riffle.dataset.rows import Joined, Route, Rows
from riffle.dataset.unsupported import refuse_options
from riffle.errors import RefusedError, as_integer
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed


def concatenate(datasets: Iterable[Dataset], **others: object) -> Dataset:
    """The datasets end to end. As in `datasets`, a column that one lacks is None in its rows."""
    refuse_options("concatenate", others)
    parts = [] if isinstance(datasets, Dataset) or not isinstance(datasets, Iterable) else list(datasets)
    if not parts or not all(isinstance(part, Dataset) for part in parts):
        raise RefusedError("concatenate takes a list of datasets, such as [riffle.load(...), riffle.load(...)].")
    # Flat, so that a loop may add one at a time.
    rows = (part._shown for part in parts)
    return Dataset(_Concatenated([one for own in rows for one in (own.given if type(own) is _Concatenated else [own])]))


class _Concatenated(Joined):
    def __init__(self, given: list[Rows]) -> None:
        super().__init__(with_all_columns(given))
        self.given = given


def mix(
    sources: Mapping[str, Dataset], *, shares: Mapping[str, float] | None = None, size: int | None = None, seed: int = 0
) -> Dataset:
    """Shuffle the named datasets into one.

    Each row comes once, unless `shares` and `size` are given: then each source is repeated or sampled to
    its share of `size` rows. Shares are divided by their sum. The order of the names does not matter.
    """
    named = isinstance(sources, Mapping) and all(
        isinstance(k, str) and isinstance(v, Dataset) for k, v in sources.items()
    )
    if not named or not sources:
        raise RefusedError('mix takes a dict from names to datasets, such as {"web": riffle.load(...)}.')
    rows = {name: sources[name]._shown for name in sorted(sources)}
    for name, source in rows.items():
        if not len(source):
            raise RefusedError(f"The source {name!r} has no rows: {source.title()}. Leave it out, or give it more.")
    if (shares is None) != (size is None):
        raise RefusedError("Give both shares and size, or neither. To weight a source without them, use repeat.")
    if shares is not None and size is not None:
        for name, count in _counts(list(rows), shares, size).items():
            order = Repeated(rows[name], Fraction(count, len(rows[name])), derived_seed(seed, name))
            rows[name] = Ordered(rows[name], order)
    return Dataset(Mixed(rows, operator.index(seed)))


def _counts(names: list[str], shares: Mapping[str, float], size: int) -> dict[str, int]:
    """By largest remainder, so that they add up to `size`."""
    size = as_integer("size", size, minimum=1)
    if set(shares) != set(names):
        raise RefusedError(f"shares has {sorted(shares)}, but the sources are {names}. Give one share for each.")
    for name, share in shares.items():
        if not (math.isfinite(share) and share > 0):
            raise RefusedError(
                f"The share of {name!r} must be above 0, not {share!r}. Raise it, or leave the source out."
            )
    weights = {name: Fraction(str(shares[name])) for name in names}
    total = sum(weights.values())
    exact = {name: weight * size / total for name, weight in weights.items()}
    counts = {name: math.floor(rows) for name, rows in exact.items()}
    for name in sorted(names, key=lambda name: counts[name] - exact[name])[: size - sum(counts.values())]:
        counts[name] += 1
    for name, count in counts.items():
        if not count:
            raise RefusedError(
                f"The share {shares[name]} of {name!r} rounds to no row out of {size:,}. Raise it, or size."
            )
    return counts


class Mixed(Joined):
    """The sources end to end, permuted."""

    def __init__(self, sources: dict[str, Rows], seed: int) -> None:
        super().__init__(list(sources.values()))
        self._names, self._seed = list(sources), seed
        self._permutation = Permutation(len(self), derived_seed("mix", seed))

    def _places(self, indices: Sequence[int]) -> Sequence[int]:
        return self._permutation.position_list(indices)

    def routes(self) -> list[Route]:
        positions = np.empty(len(self), np.int64)
        positions[self._permutation.positions(np.arange(len(self)))] = np.arange(len(self))
        return [Route(parent, positions[places], indices) for parent, places, indices in super().routes()]

    def order_identity(self) -> object:
        return ["mix", self._seed]

    def title(self) -> str:
        return f"mix({', '.join(self._names)})"

    def summary(self) -> str:
        table = [("source", "rows", "share", "of", "passes")]
        for name, source in zip(self._names, self._parents, strict=True):
            distinct = source.distinct_rows()
            table.append(
                (
                    name,
                    f"{len(source):,}",
                    f"{len(source) / len(self):.1%}",
                    f"{distinct:,}",
                    f"{len(source) / distinct:.3g}",
                )
            )
        first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ("  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in table)
        return "\n".join([f"Mixture of {len(self):,} rows, seed {self._seed}", *lines])

    def over(self, parents: Sequence[Rows]) -> "Mixed":
        return Mixed(dict(zip(self._names, parents, strict=True)), self._seed)
