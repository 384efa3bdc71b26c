"""Weigh texts as py3langid does."""

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.language.tables import FEATURE_BITS, LONGEST, ODD, SHORTEST, SLOT_BITS, WEIGHT_STEP
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import as_int, prefetch

_ODD = np.uint64(ODD)
_NO_FEATURE = (1 << FEATURE_BITS) - 1
_ROWS_AHEAD = 8
_TIMES = (-WEIGHT_STEP * np.log1p(np.arange(1 << 14))).astype(np.float32)


@inline
def _longest_feature(recent: np.uint64, slots: NDArray[np.uint64]) -> np.uint64:
    """Of those that the recent bytes end with."""
    feature = np.uint64(_NO_FEATURE)
    for length in range(LONGEST, SHORTEST - 1, -1):
        # The longest features all end in a wide character.
        if length == LONGEST and (recent & np.uint64(0x80)) == 0:
            continue
        top = np.uint64(1) << np.uint64(8 * length)
        mixed = (recent & (top - np.uint64(1)) | top) * _ODD
        mixed = (mixed ^ mixed >> np.uint64(32)) * _ODD
        upper = mixed & ~np.uint64(_NO_FEATURE)
        first = slots[mixed >> np.uint64(64 - SLOT_BITS)] ^ upper
        second = slots[mixed << np.uint64(SLOT_BITS) >> np.uint64(64 - SLOT_BITS)] ^ upper
        feature = min(first, second)
        if feature < np.uint64(_NO_FEATURE):
            break
    return min(feature, np.uint64(_NO_FEATURE))


@kernel
def log_likelihoods(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], slots: NDArray[np.uint64], costs: NDArray[np.uint16]
) -> NDArray[np.float32]:
    """For each text and class. Zeros for a text without features. No text may be longer than 65,534 bytes."""
    totals = np.zeros((len(offsets) - 1, costs.shape[1]), np.float32)
    counts = np.zeros(_NO_FEATURE + 1, np.uint16)
    longest = 0
    for row in range(len(totals)):
        longest = max(longest, offsets[row + 1] - offsets[row])
    features = np.zeros(longest + _ROWS_AHEAD, np.uint64)
    base, stride = as_int(costs.ctypes.data), costs.strides[0]
    for row in range(len(totals)):
        text, total = data[offsets[row] : offsets[row + 1]], totals[row]
        recent = np.uint64(0)
        for at in range(len(text)):
            recent = recent << np.uint64(8) | np.uint64(text[at])
            features[at] = _longest_feature(recent, slots)
        distinct, counts[_NO_FEATURE] = 0, 1
        for at in range(len(text)):
            feature = features[np.uint64(distinct)] = features[at]
            distinct += counts[feature] == 0
            counts[feature] += 1
        for index in range(distinct):
            for line in range(0, stride + 63, 64):
                prefetch(base + as_int(features[index + _ROWS_AHEAD]) * stride + line)
            feature = features[index]
            times, counts[feature] = _TIMES[min(counts[feature], len(_TIMES) - 1)], 0
            for column in range(len(total)):
                total[column] += times * np.float32(costs[feature, column])
    return totals
