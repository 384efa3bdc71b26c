"""Exact weighted quantiles of more numbers than fit in memory.

A float's bits, read as an integer, sort as the float does. Each pass over the numbers builds a histogram
of the next bits within the bins that hold a quantile, until each such bin holds one value.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float64]
_Keys = NDArray[np.uint64]

# The bits still open after each pass. The first takes the sign, the exponent and eight bits more.
_OPEN_BITS = (64, 44, 29, 14, 0)
_SIGN = np.uint64(1 << 63)


@dataclass(frozen=True)
class Histogram:
    """Only the bins that hold something, in order."""

    bins: _Keys
    weights: _Floats
    lowest: _Floats
    highest: _Floats

    @classmethod
    def empty(cls) -> "Histogram":
        return cls(np.zeros(0, np.uint64), np.zeros(0), np.zeros(0), np.zeros(0))

    def __add__(self, other: "Histogram") -> "Histogram":
        bins, weights, lowest, highest = map(
            np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)
        )
        if not len(bins):
            return self
        order = np.argsort(bins, kind="stable")
        distinct, starts = np.unique(bins[order], return_index=True)
        return Histogram(
            distinct,
            np.add.reduceat(weights[order], starts),
            np.minimum.reduceat(lowest[order], starts),
            np.maximum.reduceat(highest[order], starts),
        )


@dataclass(frozen=True)
class QuantileSearch:
    """For each k below `parts`, seeks the least value with at least k / parts of the weight at or under it."""

    parts: int
    passes: int = 0
    bins: tuple[int, ...] = ()
    """For each quantile, the bin of the last pass that holds it."""
    wanted: tuple[float, ...] = ()
    """For each quantile, the weight to pass within that bin."""
    found: tuple[float, ...] | None = None

    def observe(self, values: _Floats, weights: _Floats) -> Histogram:
        """This pass's histogram of some of the numbers, which must be finite."""
        values = values + 0.0  # -0.0 would sort below 0.0.
        bits = values.view(np.uint64)
        keys = np.where(bits >= _SIGN, ~bits, bits | _SIGN)
        keep = weights > 0
        if self.passes:
            keep &= np.isin(keys >> np.uint64(_OPEN_BITS[self.passes]), np.array(self.bins, np.uint64))
        bins = keys[keep] >> np.uint64(_OPEN_BITS[self.passes + 1])
        return Histogram(bins, weights[keep], values[keep], values[keep])

    def narrow(self, histogram: Histogram) -> "QuantileSearch":
        """The search after this pass, from the sum of its histograms, which must not be empty."""
        if self.passes:
            wanted = self.wanted
            parents = histogram.bins >> np.uint64(_OPEN_BITS[self.passes] - _OPEN_BITS[self.passes + 1])
            ranges = [np.flatnonzero(parents == np.uint64(parent)) for parent in self.bins]
        else:
            wanted = tuple(float(histogram.weights.sum()) * k / self.parts for k in range(1, self.parts))
            ranges = [np.arange(len(histogram.bins))] * len(wanted)
        chosen, left = [], []
        for weight, indices in zip(wanted, ranges, strict=True):
            passed = np.cumsum(histogram.weights[indices])
            step = min(int(np.searchsorted(passed, weight, side="left")), len(indices) - 1)
            chosen.append(indices[step])
            left.append(weight - (float(passed[step - 1]) if step else 0.0))
        done = (histogram.lowest[chosen] == histogram.highest[chosen]).all()
        found = tuple(histogram.lowest[chosen].tolist()) if done else None
        return QuantileSearch(self.parts, self.passes + 1, tuple(histogram.bins[chosen].tolist()), tuple(left), found)
