"""`control_bytes` as a kernel. In numpy that search takes a quarter of the time of `dedup`."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.jit import kernel
from riffle.kernels.operations import LANES, count_bits, lanes_below, load_byte, lowest_bit

_ABOVE_CR = ord("\r") + 1


def control_bytes(data: NDArray[np.uint8]) -> NDArray[np.int64]:
    found = np.empty(len(data) // 256, np.int64)
    while (count := _find(data.ctypes.data, len(data), found)) > len(found):
        found = np.empty(count, np.int64)
    return found[:count]


@kernel
def _find(start: int, size: int, found: NDArray[np.int64]) -> int:
    """Counts them all, and notes them if they fit."""
    count, whole = 0, size - size % LANES
    for at in range(0, size, LANES):
        lanes = lanes_below(start + at, _ABOVE_CR) if at < whole else 0
        for lane in range(0 if at < whole else size - at):
            lanes |= (load_byte(start + at + lane) < _ABOVE_CR) << lane
        while lanes and count < len(found):
            found[count] = at + lowest_bit(lanes)
            count, lanes = count + 1, lanes & lanes - 1
        count += count_bits(lanes)
    return count
