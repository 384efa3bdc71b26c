"""A quick hash of short spans, for kernels. Stored signatures of near copies depend on its values."""

import numpy as np

from riffle.kernels.jit import helper
from riffle.kernels.operations import load_word

ODD = np.uint64(0x9E3779B97F4A7C15)


@helper
def mixed(state: np.uint64, word: np.uint64) -> np.uint64:
    """Its high bits are the best mixed."""
    return (state ^ state >> np.uint64(29) ^ word) * ODD


@helper
def hash_span(at: int, end: int) -> np.uint64:
    """It reads up to eight bytes past the end."""
    state = np.uint64(end - at + 1) * ODD
    while end - at >= 8:
        state, at = mixed(state, load_word(at)), at + 8
    return mixed(state, load_word(at) & np.uint64((1 << 8 * (end - at)) - 1))
