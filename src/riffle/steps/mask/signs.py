"""Find the few texts that may hold an address, so that only those become Python's strings."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.jit import helper, kernel
from riffle.kernels.operations import LANES, as_int, lanes_between, lanes_equal

_ZERO, _NINE, _DOT, _COLON = b"09.:"
_FOUR, _SIX, _A, _T, _SEMICOLON = b"46at;"


@kernel
def find_signs(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """For each text, whether it may have an e-mail address, and an IP address. `data` must be padded."""
    has_email, has_ip = np.zeros(len(offsets) - 1, np.bool_), np.zeros(len(offsets) - 1, np.bool_)
    base = as_int(data.ctypes.data)
    for row in range(len(has_ip)):
        emails, ips, end = 0, 0, base + offsets[row + 1]
        for at in range(base + offsets[row], end, LANES):
            own = (1 << min(end - at, LANES)) - 1
            emails |= _at_signs(at) & own
            if _between(at, _ZERO, _NINE) & own:
                ips |= (_v4_signs(at) | _v6_signs(at)) & own
        has_email[row], has_ip[row] = emails != 0, ips != 0
    return has_email, has_ip


@helper
def _at_signs(at: int) -> int:
    """Plain, at full width, as in a URL, or as `&#64;`, `&#x40;` and `&commat;` end."""
    wide = lanes_equal(at, 0xEF) & lanes_equal(at + 1, 0xBC) & lanes_equal(at + 2, 0xA0)
    entity = lanes_equal(at + 2, _SEMICOLON)
    if entity:
        entity &= _pairs(at, _SIX, _FOUR) | _pairs(at, _FOUR, _ZERO) | _pairs(at, _A, _T)
    return (
        lanes_equal(at, 0x40)
        | wide
        | entity
        | lanes_equal(at, 0x25) & lanes_equal(at + 1, 0x34) & lanes_equal(at + 2, 0x30)
    )


@helper
def _pairs(at: int, first: int, second: int) -> int:
    return lanes_equal(at, first) & lanes_equal(at + 1, second)


@helper
def _between(at: int, first: int, last: int) -> int:
    """A bit for each byte of two vectors."""
    return lanes_between(at, first, last) | lanes_between(at + LANES, first, last) << LANES


@helper
def _v4_signs(at: int) -> int:
    """Where a digit, two numbers and a digit begin, with dots between them."""
    digits, dots = _between(at, _ZERO, _NINE), _between(at, _DOT, _DOT)
    rest = dots & digits >> 1
    for _ in range(2):
        rest = dots & digits >> 1 & (rest >> 2 | digits >> 2 & (rest >> 3 | digits >> 3 & rest >> 4))
    return digits & rest >> 1


@helper
def _v6_signs(at: int) -> int:
    """Where a group from 2000 to 3fff begins, and a colon follows both it and the next."""
    colons = _between(at, _COLON, _COLON)
    digits = _between(at, _ZERO, _NINE) | _between(at, 0x41, 0x46) | _between(at, 0x61, 0x66)
    first = _between(at, _ZERO + 2, _ZERO + 3) & digits >> 1 & digits >> 2 & digits >> 3 & colons >> 4
    return first & digits >> 5 & (colons >> 6 | colons >> 7 | colons >> 8 | colons >> 9)
