"""The arithmetic of a trained scorer: texts as sparse rows of TF-IDF, their products with weights, and learning."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.lite.terms import BUCKET_BITS, COUNT_BITS, KINDS, STATISTICS, Terms
from riffle.kernels.jit import kernel
from riffle.kernels.operations import as_int, prefetch

Floats = NDArray[np.float32]
SparseRows = tuple[NDArray[np.uint32], Floats, NDArray[np.int64]]
"""Sparse: the row of the weights that each value is for, the values, and where those of each text begin."""

DENSE = STATISTICS + 1
"""The first rows of the weights are for the statistics and the bias."""

_LENGTH_OF_A_KIND = np.sqrt(0.5)
_STATISTIC_SCALE, _BIAS_SCALE, _MOST_DEVIATIONS = 0.07, 0.3, 3
_TERM_FREQUENCY = (1 + np.log(np.arange(1 << COUNT_BITS).clip(1))).astype(np.float32)
_AHEAD = 12


@dataclass(frozen=True)
class Vocabulary:
    rarity: NDArray[np.float16]
    """The inverse document frequency of each bucket, or 0 if it has no weights."""
    mean: Floats
    deviation: Floats
    """Of the statistics."""

    @property
    def size(self) -> int:
        return DENSE + int(np.count_nonzero(self.rarity))

    def rows(self, terms: Terms) -> SparseRows:
        standard = ((terms.statistics - self.mean) / self.deviation).clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS)
        dense = np.column_stack([standard * _STATISTIC_SCALE, np.full(len(standard), _BIAS_SCALE, np.float32)])
        return _weigh(terms.counted, terms.offsets, dense, self._entries, self._entries.view(np.float32))

    @cached_property
    def _entries(self) -> NDArray[np.uint32]:
        """A bucket's place and rarity lie side by side, as fetching them is most of the cost."""
        places = (DENSE - 1 + np.cumsum(self.rarity > 0)).astype(np.uint32)
        return np.column_stack([places, self.rarity.astype(np.float32).view(np.uint32)])


@kernel
def _weigh(
    counted: NDArray[np.uint32], offsets: NDArray[np.int64], dense: Floats, slots: NDArray[np.uint32], rarities: Floats
) -> SparseRows:
    room, table = len(counted) + dense.size + 1, as_int(slots.ctypes.data)
    places, values, ends = np.empty(room, np.uint32), np.empty(room, np.float32), np.zeros(len(offsets), np.int64)
    for row in range(len(dense)):
        at, total = offsets[row], ends[row] + DENSE
        for index in range(DENSE):
            places[ends[row] + index], values[ends[row] + index] = index, dense[row, index]
        for kind in range(KINDS):
            first, squares = total, 0.0
            while at < offsets[row + 1] and counted[at] >> COUNT_BITS + BUCKET_BITS == kind:
                prefetch(table + 8 * (counted[min(at + _AHEAD, len(counted) - 1)] >> COUNT_BITS))
                bucket, count = counted[at] >> COUNT_BITS, counted[at] & (1 << COUNT_BITS) - 1
                value = _TERM_FREQUENCY[count] * rarities[bucket, 1]
                places[total], values[total] = slots[bucket, 0], value
                at, total, squares = at + 1, total + (value > 0), squares + value * value
            scale = np.float32(_LENGTH_OF_A_KIND / np.sqrt(squares))
            for index in range(first, total):
                values[index] *= scale
        ends[row + 1] = total
    return places, values, ends


@kernel
def products(places: NDArray[np.uint32], values: Floats, ends: NDArray[np.int64], weights: Floats) -> Floats:
    outputs, table = weights.shape[1], as_int(weights.ctypes.data)
    sums = np.zeros((len(ends) - 1, outputs), np.float32)
    for row in range(len(sums)):
        own = sums[row]
        for at in range(ends[row], ends[row + 1]):
            prefetch(table + 4 * outputs * places[min(at + _AHEAD, ends[-1] - 1)])
            place, value = places[at], values[at]
            for output in range(outputs):
                own[output] += value * weights[place, output]
    return sums


@kernel
def descend(
    places: NDArray[np.uint32],
    values: Floats,
    ends: NDArray[np.int64],
    order: NDArray[np.int64],
    targets: Floats,
    duals: Floats,
    weights: Floats,
    penalty: float,
) -> float:
    """A step of dual coordinate descent on each row of `order`. Returns the sum of the squared errors that it met.

    With one output this is ridge regression. With more, each is a support vector machine with the squared hinge loss,
    for targets of -1 and 1. Neither has a learning rate, and each has one optimum.
    """
    outputs, table, errors = weights.shape[1], as_int(weights.ctypes.data), 0.0
    steps = np.zeros(outputs, np.float32)
    for row in order:
        steps[:], curvature, moved = 0, penalty, 0.0
        for at in range(ends[row], ends[row + 1]):
            prefetch(table + 4 * outputs * places[min(at + _AHEAD, ends[-1] - 1)])
            place, value = places[at], values[at]
            curvature += value * value
            for output in range(outputs):
                steps[output] += value * weights[place, output]
        for output in range(outputs):
            target, dual = targets[row, output], duals[row, output]
            best = dual + (target - steps[output] - penalty * dual) / curvature
            duals[row, output] = 0 if outputs > 1 and best * target < 0 else best
            steps[output] = duals[row, output] - dual
            moved += (steps[output] * curvature) ** 2
        errors += moved
        for at in range(ends[row], ends[row + 1] if moved else 0):
            place, value = places[at], values[at]
            for output in range(outputs):
                weights[place, output] += value * steps[output]
    return errors
