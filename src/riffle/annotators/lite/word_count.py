"""Count words as `len(text.split())` does."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import LANES, as_int, count_bits, lanes_below, lanes_equal, load_byte, lowest_bit


@inline
def _wide_space_bytes(at: int, end: int) -> int:
    """The length of the white space outside ASCII that begins at `at`, or 0."""
    if at + 2 > end:
        return 0
    code = load_byte(at) << 8 | load_byte(at + 1)
    if code == 0xC285 or code == 0xC2A0:
        return 2
    if at + 3 > end:
        return 0
    code = code << 8 | load_byte(at + 2)
    return 3 * (0xE28080 <= code <= 0xE2808A or code in (0xE19A80, 0xE280A8, 0xE280A9, 0xE280AF, 0xE2819F, 0xE38080))


@kernel
def count_words(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.int64]:
    counts = np.zeros(len(offsets) - 1, np.int64)
    base = as_int(data.ctypes.data)
    for row in range(len(counts)):
        at, end = base + offsets[row], base + offsets[row + 1]
        words, after_space, spill = 0, 1, 0
        while at < end:
            size = min(LANES, end - at)
            spaces, leads = spill, 0
            if size == LANES:
                spaces |= lanes_below(at, 0x0E) & ~lanes_below(at, 0x09) | lanes_below(at, 0x21) & ~lanes_below(
                    at, 0x1C
                )
                leads = lanes_equal(at, 0xC2) | lanes_below(at, 0xE4) & ~lanes_below(at, 0xE1)
            else:
                for lane in range(size):
                    byte = load_byte(at + lane)
                    spaces |= (0x09 <= byte <= 0x0D or 0x1C <= byte <= 0x20) << lane
                    leads |= (byte >= 0xC2) << lane
            while leads:
                lane = lowest_bit(leads)
                spaces |= ((1 << _wide_space_bytes(at + lane, end)) - 1) << lane
                leads &= leads - 1
            words += count_bits(~spaces & (spaces << 1 | after_space) & ((1 << size) - 1))
            after_space, spill = spaces >> (LANES - 1) & 1, spaces >> LANES
            at += size
        counts[row] = words
    return counts
