"""The horizontal axis of a histogram."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from riffle.inspect.report.sketch import Floats, Sketch

# Outliers beyond this share at each end join the end bars, so that they cannot squeeze the rest into one.
_TAIL = 0.001
# On a linear axis, a median this close to the left end leaves nothing to see.
_SKEWED = 0.05
# Nearer the limits of a float, the width of the axis would overflow or vanish.
_LARGEST, _SMALLEST = 1e300, 1e-300
_MOST_TICKS = 6


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool

    @classmethod
    def for_scores(cls, sketch: Sketch, cuts: Sequence[float]) -> "Axis":
        ends = (sketch.quantile(_TAIL), sketch.quantile(1 - _TAIL), *cuts)
        low, high = (min(max(end, -_LARGEST), _LARGEST) for end in (min(ends), max(ends)))
        if high - low <= max(abs(high) * 1e-9, _SMALLEST):
            margin = max(abs(high), 1) / 2
            return cls(low - margin, high + margin, False)
        if low >= 0 and sketch.quantile(0.5) - low < _SKEWED * (high - low):
            positive = low or min([*sketch.values[sketch.values > 0][:1].tolist(), *(c for c in cuts if c > 0), high])
            if _SMALLEST < positive <= high / 100:
                return cls(positive, high, True)
        return cls(low, high, False)

    @classmethod
    def for_lengths(cls, sketch: Sketch) -> "Axis":
        low, high = math.log10(max(sketch.least, 1)), math.log10(max(sketch.greatest, 1))
        return cls(10.0 ** math.floor(low), 10.0 ** (math.floor(high) + 1), True)

    def place(self, values: Floats | Sequence[float]) -> Floats:
        """From 0 at the left end to 1 at the right."""
        points = np.concatenate([[self.low, self.high], np.clip(values, self.low, self.high)])
        points = np.log10(points) if self.is_log else points
        return (points[2:] - points[0]) / (points[1] - points[0])

    def ticks(self) -> list[float]:
        if self.is_log:
            # The slack keeps 1e-5 on an axis that starts a rounding error above it.
            powers = range(math.ceil(math.log10(self.low) - 0.01), math.floor(math.log10(self.high) + 0.01) + 1)
            return [10.0**power for power in powers[:: math.ceil(len(powers) / _MOST_TICKS)]]
        least = (self.high - self.low) / (_MOST_TICKS - 1)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= least)
        return [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
