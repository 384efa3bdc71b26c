"""The first characters of texts. Arrow counts them one at a time, which takes ten times as long."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import as_texts, value_bytes
from riffle.kernels.jit import kernel
from riffle.kernels.operations import LANES, as_int, copy_bytes, count_bits, lanes_between, load_byte


def beginnings(texts: pa.Array, characters: int) -> pa.Array:
    """Of large strings without nulls."""
    return as_texts(*_cut(*value_bytes(texts), characters))


@kernel
def _cut(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], characters: int
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    ends, base = np.zeros(len(offsets), np.int64), as_int(data.ctypes.data)
    for row in range(len(offsets) - 1):
        at, end, left = base + offsets[row], base + offsets[row + 1], characters
        while left >= LANES and at + LANES <= end:
            at, left = at + LANES, left - LANES + count_bits(lanes_between(at, 0x80, 0xBF))
        while at < end and (left or load_byte(at) & 0xC0 == 0x80):
            at, left = at + 1, left - (load_byte(at) & 0xC0 != 0x80)
        ends[row + 1] = ends[row] + at - base - offsets[row]
    taken = np.empty(ends[-1], np.uint8)
    for row in range(len(offsets) - 1):
        copy_bytes(as_int(taken.ctypes.data) + ends[row], base + offsets[row], ends[row + 1] - ends[row])
    return taken, ends
