"""Find where shares of each group end, among more rows than fit in memory. Exact, with weights.

A row's key is one or more 64-bit words. Each pass over the rows makes a histogram of the next bits of the keys, within
the bins that hold a cut, until each such bin holds one key.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]
_Integers = NDArray[np.int64]
Keys = NDArray[np.uint64]
"""A row of it for each word."""

_SIGN = np.uint64(1 << 63)
_BITS_OF_ALL_BINS, _MOST_BITS, _FEWEST_BITS = 22, 20, 4


def sortable(values: _Floats) -> NDArray[np.uint64]:
    """Integers in the order of those floats."""
    bits = (values + 0.0).view(np.uint64)  # -0.0 would sort below 0.0.
    return np.where(bits >= _SIGN, ~bits, bits | _SIGN)


def as_floats(words: NDArray[np.uint64]) -> _Floats:
    return np.where(words >= _SIGN, words ^ _SIGN, ~words).view(np.float64)


@dataclass(frozen=True)
class Histogram:
    """Only the bins that hold something."""

    bins: _Integers
    weights: _Floats
    rows: _Integers
    lowest: NDArray[np.uint64]
    highest: NDArray[np.uint64]

    @classmethod
    def empty(cls) -> "Histogram":
        return cls(*(np.zeros(0, kind) for kind in (np.int64, np.float64, np.int64, np.uint64, np.uint64)))  # type: ignore[arg-type]

    def __add__(self, other: "Histogram") -> "Histogram":
        bins, *columns = map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        if not len(bins):
            return self
        order = np.argsort(bins, kind="stable")
        starts = np.flatnonzero(np.diff(bins[order], prepend=-1))
        joins: list[Any] = [np.add, np.add, np.minimum, np.maximum]
        return Histogram(
            bins[order[starts]], *(j.reduceat(c[order], starts) for j, c in zip(joins, columns, strict=True))
        )


@dataclass(frozen=True)
class _Level:
    """The ranges of keys that one pass looks into."""

    parents: _Integers
    """For each, sorted: its bin in the pass before, or at first its group."""
    words: _Integers
    bases: NDArray[np.uint64]
    shifts: NDArray[np.uint64]
    bits: int

    @classmethod
    def of(cls, parents: _Integers, words: _Integers, lowest: Any, highest: Any) -> "_Level":
        bits = min(max(_BITS_OF_ALL_BINS - len(parents).bit_length(), _FEWEST_BITS), _MOST_BITS)
        shifts = [max(width.bit_length() - bits, 0) for width in (highest - lowest).tolist()]
        return cls(parents, words, lowest, np.array(shifts, np.uint64), bits)


@dataclass(frozen=True)
class Search:
    """For each cut, seeks the least key that has at least `parts / wholes` of its group's weight at or below it."""

    levels: tuple[_Level, ...]
    cuts: Keys
    is_nearer_above: NDArray[np.bool_]
    """Whether the weight up to and with the cut's own row is the nearer to what was asked."""
    is_found: NDArray[np.bool_]
    """False for a group without weight."""
    misses: _Floats
    """By how much weight the nearer of the two misses."""
    open_cuts: _Integers
    ranges: _Integers
    """Of the last level, for each open cut."""
    wanted: _Floats
    """Within that range. Before the first pass, with `wholes`: the parts."""
    wholes: _Floats | None

    @classmethod
    def start(cls, words: int, groups: Any, parts: Any, wholes: Any = None) -> "Search":
        """Without `wholes`, `parts` are weights."""
        distinct, ranges = np.unique(np.asarray(groups, np.int64), return_inverse=True)
        lowest, nothing = np.zeros(len(distinct), np.uint64), np.zeros(len(ranges), np.bool_)
        level = _Level.of(distinct, np.zeros(len(distinct), np.int64), lowest, ~lowest)
        cuts, wanted = np.zeros((words, len(ranges)), np.uint64), np.asarray(parts, np.float64)
        wholes = None if wholes is None else np.asarray(wholes, np.float64)
        return cls(
            (level,),
            cuts,
            nothing,
            nothing,
            np.full(len(ranges), np.inf),
            np.arange(len(ranges)),
            ranges,
            wanted,
            wholes,
        )

    @property
    def is_done(self) -> bool:
        return not len(self.open_cuts)

    def without_cuts(self) -> "Search":
        """All that `observe` needs."""
        return Search(self.levels, *[np.zeros(0)] * 8)  # type: ignore[arg-type]

    def observe(self, groups: _Integers, keys: Keys, weights: _Floats) -> Histogram:
        """This pass's histogram of some of the rows."""
        rows = np.flatnonzero(weights > 0)
        bins, words = groups[rows], keys[0, rows]
        for level in self.levels:
            ranges = level.parents.searchsorted(bins).clip(max=len(level.parents) - 1)
            is_within = level.parents[ranges] == bins
            rows, ranges = rows[is_within], ranges[is_within]
            words = keys[level.words[ranges], rows]
            bins = ranges << level.bits | ((words - level.bases[ranges]) >> level.shifts[ranges]).astype(np.int64)
        return Histogram(bins, weights[rows], np.ones(len(rows), np.int64), words, words)

    def narrow(self, histogram: Histogram) -> "Search":
        """The search after this pass, from the sum of its histograms."""
        level, passed = self.levels[-1], np.concatenate(([0], np.cumsum(histogram.weights)))
        first, end = (histogram.bins.searchsorted((self.ranges + step) << level.bits) for step in (0, 1))
        wanted = self.wanted if self.wholes is None else (passed[end] - passed[first]) * self.wanted / self.wholes
        wanted = wanted[first < end]
        own, ranges, first, end = (a[first < end] for a in (self.open_cuts, self.ranges, first, end))
        chosen = (passed.searchsorted(passed[first] + wanted) - 1).clip(first, end - 1)
        wanted -= passed[chosen] - passed[first]
        lowest, highest, words = histogram.lowest[chosen], histogram.highest[chosen], level.words[ranges]
        cuts, is_nearer_above, is_found = self.cuts.copy(), self.is_nearer_above.copy(), self.is_found.copy()
        cuts[words, own] = lowest
        is_word_known = lowest == highest
        ends = (histogram.rows[chosen] == 1) | (is_word_known & (words == len(cuts) - 1))
        is_found[own[ends]], is_nearer_above[own[ends]] = True, (2 * wanted >= histogram.weights[chosen])[ends]
        for word in range(1, len(cuts)):  # The words that were not needed must not undo the verdict on that row.
            cuts[word, own[ends & (words < word) & is_nearer_above[own]]] = ~np.uint64(0)
        parents, one_of_each, ranges = np.unique(histogram.bins[chosen[~ends]], return_index=True, return_inverse=True)
        lowest, highest = np.where(is_word_known, 0, lowest), np.where(is_word_known, ~np.uint64(0), highest)
        level = _Level.of(parents, *(a[~ends][one_of_each] for a in (words + is_word_known, lowest, highest)))
        misses = self.misses.copy()
        misses[own[ends]] = np.minimum(wanted, abs(histogram.weights[chosen] - wanted))[ends]
        found = {"misses": misses, "cuts": cuts, "is_nearer_above": is_nearer_above, "is_found": is_found}
        rest = {"open_cuts": own[~ends], "ranges": ranges, "wanted": wanted[~ends], "wholes": None}
        return replace(self, levels=(*self.levels, level), **found, **rest)  # type: ignore[arg-type]


def are_within(keys: Keys, cuts: Keys, with_cut: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Whether each key is below its cut, or equal to it where that counts."""
    within = with_cut
    for word in reversed(range(len(keys))):
        within = np.where(keys[word] == cuts[word], within, keys[word] < cuts[word])
    return within
