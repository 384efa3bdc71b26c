"""The distribution of more numbers than fit in memory, from one pass and with no range known before."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Counts = NDArray[np.int64]

# Ten bits of the fraction stay: a value moves by under 0.1% at any magnitude, and integers up to 2,048 not at all.
_KEPT_BITS = np.int64(-1 << 42)


@dataclass(frozen=True)
class Sketch:
    """Counts of the finite numbers, each rounded towards zero. The least and the greatest are exact."""

    values: Floats = field(default_factory=lambda: np.zeros(0))
    counts: Counts = field(default_factory=lambda: np.zeros(0, np.int64))
    least: float = math.inf
    greatest: float = -math.inf

    @classmethod
    def of(cls, numbers: Floats) -> "Sketch":
        finite = numbers[np.isfinite(numbers)] + 0.0  # -0.0 becomes 0.0.
        if not len(finite):
            return cls()
        values, counts = np.unique((finite.view(np.int64) & _KEPT_BITS).view(np.float64), return_counts=True)
        return cls(values, counts, float(finite.min()), float(finite.max()))

    def __add__(self, other: "Sketch") -> "Sketch":
        values, places = np.unique(np.concatenate([self.values, other.values]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, other.counts])).astype(np.int64)
        return Sketch(values, counts, min(self.least, other.least), max(self.greatest, other.greatest))

    @property
    def size(self) -> int:
        return int(self.counts.sum())

    def quantile(self, share: float) -> float:
        """The least value with that share of the numbers at or under it. There must be a number."""
        index = np.searchsorted(np.cumsum(self.counts), share * self.size)
        return min(max(float(self.values[index]), self.least), self.greatest)

    def count_of_zeros(self) -> int:
        return int(self.counts[self.values == 0].sum())
