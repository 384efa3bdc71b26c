"""Mix datasets, with an exact number of rows from each."""

import math
import operator
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate

from riffle import permutation
from riffle.dataset.cache.entry import Parts
from riffle.dataset.dataset import Dataset
from riffle.dataset.orders import Ordered, Repeated
from riffle.dataset.rows import Row, Rows, View
from riffle.errors import RefusedError, as_integer
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed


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
    rows = {name: sources[name]._rows for name in sorted(sources)}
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
    exact = {name: weight * size / sum(weights.values()) for name, weight in weights.items()}
    counts = {name: math.floor(rows) for name, rows in exact.items()}
    for name in sorted(names, key=lambda name: counts[name] - exact[name])[: size - sum(counts.values())]:
        counts[name] += 1
    for name, count in counts.items():
        if not count:
            raise RefusedError(
                f"The share {shares[name]} of {name!r} rounds to no row out of {size:,}. Raise it, or size."
            )
    return counts


class Mixed(View):
    """The sources end to end, permuted."""

    def __init__(self, sources: dict[str, Rows], seed: int) -> None:
        self._names, self._sources, self._seed = list(sources), list(sources.values()), seed
        self._starts = list(accumulate(map(len, self._sources), initial=0))
        self._permutation = Permutation(self._starts[-1], derived_seed("mix", seed))
        self.cache_root = self._sources[0].cache_root

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        places = self._permutation.position_list(indices)
        return [(source := bisect_right(self._starts, place) - 1, place - self._starts[source]) for place in places]

    def get(self, indices: Sequence[int]) -> list[Row]:
        located = self._locate(indices)
        wanted: dict[int, list[int]] = {}
        for source, index in located:
            wanted.setdefault(source, []).append(index)
        rows = {source: iter(self._sources[source].get(own)) for source, own in wanted.items()}
        return [next(rows[source]) for source, _ in located]

    def parts(self) -> Parts:
        named = zip(self._names, self._sources, strict=True)
        parts = {f"source {name!r}, {part}": value for name, source in named for part, value in source.parts().items()}
        return {**parts, "mix": f"seed {self._seed}, order v{permutation.VERSION}"}

    def title(self) -> str:
        return f"mix({', '.join(self._names)})"

    def summary(self) -> str:
        table = [("source", "rows", "share", "of", "passes")]
        for name, source in zip(self._names, self._sources, strict=True):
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

    def name_row(self, index: int) -> str:
        ((source, own),) = self._locate([index])
        return self._sources[source].name_row(own)

    def columns_judged_by(self, index: int) -> list[str]:
        return list(dict.fromkeys(name for source in self._sources for name in source.column_names()))

    def parents(self) -> Sequence[Rows]:
        return self._sources

    def over(self, parents: Sequence[Rows]) -> "Mixed":
        return Mixed(dict(zip(self._names, parents, strict=True)), self._seed)
