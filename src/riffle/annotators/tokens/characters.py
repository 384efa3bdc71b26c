"""Find the texts that hold a character outside a given set."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.jit import kernel
from riffle.kernels.operations import LANES, as_int, lanes_below, load_byte, lowest_bit


@kernel
def have_other_characters(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], allowed: NDArray[np.bool_]
) -> NDArray[np.bool_]:
    """`allowed` is indexed by code point. Those below U+0800 are always allowed."""
    found = np.zeros(len(offsets) - 1, np.bool_)
    base = as_int(data.ctypes.data)
    for row in range(len(found)):
        end = base + offsets[row + 1]
        for at in range(base + offsets[row], end, LANES):
            leads = ~lanes_below(at, 0xE0) & ((1 << LANES) - 1) if at + LANES <= end else (1 << (end - at)) - 1
            while leads:
                start = at + lowest_bit(leads)
                leads &= leads - 1
                lead = load_byte(start)
                if lead >= 0xE0:
                    code = (lead & 0x0F) << 12 | (load_byte(start + 1) & 0x3F) << 6 | load_byte(start + 2) & 0x3F
                    if lead >= 0xF0:
                        code = code << 6 | load_byte(start + 3) & 0x3F
                    found[row] |= not allowed[code]
    return found
