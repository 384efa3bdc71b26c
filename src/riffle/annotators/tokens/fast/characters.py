"""What is known of each character, found out when it is first met.

Every library has its own version of Unicode, so `tokenizers` is asked and no table is shipped.
"""

import sys
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import value_bytes
from riffle.kernels.characters import read_code
from riffle.kernels.jit import kernel
from riffle.kernels.operations import LANES, as_int, lanes_below, load_byte, lowest_bit

_UNSEEN = 0x80


class CharacterTable:
    def __init__(self, classify: Callable[[list[str]], Sequence[int]]) -> None:
        """`classify` gives seven bits for each character."""
        self._classify = classify
        self.classes = np.full(sys.maxunicode + 1, _UNSEEN, np.uint8)
        self.classes[:0x80] = classify(list(map(chr, range(0x80))))

    def learn(self, texts: pa.Array) -> NDArray[np.uint8]:
        """Fill in `classes` for the texts. The result has, for each, the bits of all its characters beyond ASCII."""
        is_new = np.zeros(len(self.classes), np.bool_)
        found = _join_classes(*value_bytes(texts), self.classes, is_new)
        if not (found & _UNSEEN).any():
            return found
        new = np.flatnonzero(is_new)
        self.classes[new] = self._classify(list(map(chr, new.tolist())))
        return _join_classes(*value_bytes(texts), self.classes, is_new)


@kernel
def _join_classes(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], classes: NDArray[np.uint8], is_new: NDArray[np.bool_]
) -> NDArray[np.uint8]:
    found = np.zeros(len(offsets) - 1, np.uint8)
    base = as_int(data.ctypes.data)
    for row in range(len(found)):
        end = base + offsets[row + 1]
        for at in range(base + offsets[row], end, LANES):
            leads = ~lanes_below(at, 0xC0) & ((1 << LANES) - 1) if at + LANES <= end else (1 << (end - at)) - 1
            while leads:
                start = at + lowest_bit(leads)
                leads &= leads - 1
                if load_byte(start) >= 0xC0:
                    code = read_code(start)[0]
                    found[row] |= classes[code]
                    if classes[code] == _UNSEEN:
                        is_new[code] = True
    return found
