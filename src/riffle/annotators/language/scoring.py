"""Weigh texts as py3langid does."""

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.language.tables import BUCKET_BITS, COLUMNS, FEATURE_BITS, LONGEST, ODD, SHORTEST, WEIGHT_STEP
from riffle.kernels.jit import helper, kernel
from riffle.kernels.operations import WIDTH, add_scaled, as_int, prefetch

_Words = NDArray[np.uint64]
_Table = tuple[NDArray[np.uint16], _Words]

_ODD = np.uint64(ODD)
_NO_FEATURE = (1 << FEATURE_BITS) - 1
_ROWS_AHEAD, _STRIDE = 8, 2 * COLUMNS
_TIMES = (-WEIGHT_STEP * np.log1p(np.arange(1 << 14))).astype(np.float32)


@helper
def _feature(recent: np.uint64, length: int, table: _Table) -> np.uint64:
    """That which the recent bytes end with."""
    top = np.uint64(1) << np.uint64(8 * length)
    mixed = (recent & (top - np.uint64(1)) | top) * _ODD
    mixed = (mixed ^ mixed >> np.uint64(32)) * _ODD
    seeds, slots = table
    slot = (mixed ^ np.uint64(seeds[mixed >> np.uint64(64 - BUCKET_BITS)])) * _ODD >> np.uint64(64 - FEATURE_BITS)
    return min(slots[slot] ^ mixed & ~np.uint64(_NO_FEATURE), np.uint64(_NO_FEATURE))


@helper
def _find_features(text: NDArray[np.uint8], table: _Table, features: _Words, recents: _Words, places: _Words) -> None:
    """The longest that ends at each byte. A round for each length has no branch, so that its reads overlap."""
    recent, left = np.uint64(0), 0
    for at in range(len(text)):
        recent = recents[at] = recent << np.uint64(8) | np.uint64(text[at])
        # The longest features all end in a wide character.
        features[at] = _feature(recent, LONGEST, table) if text[at] & 0x80 else np.uint64(_NO_FEATURE)
        places[np.uint64(left)] = at
        left += features[at] == _NO_FEATURE
    for length in range(LONGEST - 1, SHORTEST - 1, -1):
        for index in range(left):
            features[places[index]] = _feature(recents[places[index]], length, table)
        tried, left = left, 0
        for index in range(tried):
            place = places[np.uint64(left)] = places[index]
            left += features[place] == np.uint64(_NO_FEATURE)


@kernel
def log_likelihoods(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], table: _Table, costs: NDArray[np.uint16]
) -> NDArray[np.float32]:
    """For each text and class. Zeros for a text without features. No text may be longer than 65,534 bytes."""
    totals = np.zeros((len(offsets) - 1, COLUMNS), np.float32)
    counts = np.zeros(_NO_FEATURE + 1, np.uint16)
    longest = 0
    for row in range(len(totals)):
        longest = max(longest, offsets[row + 1] - offsets[row])
    features = np.zeros(longest + _ROWS_AHEAD, np.uint64)
    recents, places = np.empty(longest, np.uint64), np.empty(longest, np.uint64)
    base = as_int(costs.ctypes.data)
    for row in range(len(totals)):
        text, total = data[offsets[row] : offsets[row + 1]], as_int(totals[row].ctypes.data)
        _find_features(text, table, features, recents, places)
        distinct, counts[_NO_FEATURE] = 0, 1
        for at in range(len(text)):
            feature = features[np.uint64(distinct)] = features[at]
            distinct += counts[feature] == 0
            counts[feature] += 1
        for index in range(distinct):
            for line in range(0, _STRIDE, 64):
                prefetch(base + as_int(features[index + _ROWS_AHEAD]) * _STRIDE + line)
            feature = features[index]
            times, counts[feature] = _TIMES[min(counts[feature], len(_TIMES) - 1)], 0
            for column in range(0, COLUMNS, WIDTH):
                add_scaled(total + 4 * column, base + as_int(feature) * _STRIDE + 2 * column, times)
    return totals
