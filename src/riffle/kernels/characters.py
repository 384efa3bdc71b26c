"""Unicode for kernels: its categories as an array, and the reading of UTF-8 that is known to be valid."""

import functools
import unicodedata

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.jit import helper
from riffle.kernels.operations import load_byte

TABLED = 0x20001
"""The code points that a table has. Nearly all beyond it are ideographs, as its last is, which stands for them."""

# Thai, Lao, Tibetan, Myanmar, Khmer; kana; Han; half-width kana; more Han.
_WITHOUT_SPACES = (
    *((0xE00, 0x10A0), (0x1780, 0x1800), (0x3040, 0x3100), (0x3400, 0xA000), (0xF900, 0xFB00)),
    *((0xFF66, 0xFFA0), (0x20000, TABLED)),
)


@functools.cache
def _categories() -> NDArray[np.bytes_]:
    return np.frombuffer("".join(map(unicodedata.category, map(chr, range(TABLED)))).encode(), "S2")


def of_category(*names: str) -> NDArray[np.bool_]:
    """For each code point. "L" stands for all that begin so."""
    whole, initials = _categories().view(np.uint16), _categories().view(np.uint8)[::2]
    return np.isin(whole, np.array(names, "S2").view(np.uint16)) | np.isin(
        initials, [ord(n) for n in names if not n[1:]]
    )


def among(characters: str) -> NDArray[np.bool_]:
    return np.bincount(list(map(ord, characters)), minlength=TABLED) > 0


def within(*ranges: tuple[int, int]) -> NDArray[np.bool_]:
    mask = np.zeros(TABLED, np.bool_)
    for start, stop in ranges:
        mask[start:stop] = True
    return mask


def without_spaces() -> NDArray[np.bool_]:
    """The scripts that put no space between words."""
    return within(*_WITHOUT_SPACES)


@helper
def read_code(at: int) -> tuple[int, int]:
    """The code point at an address, and its bytes."""
    code, size = load_byte(at), 1
    if code >= 0xC0:
        size = 2 + (code >= 0xE0) + (code >= 0xF0)
        code &= 0x7F >> size
        for later in range(1, size):
            code = code << 6 | load_byte(at + later) & 0x3F
    return code, size


@helper
def read_character(at: int) -> tuple[int, int]:
    """Its index in a table, and its bytes."""
    code, size = read_code(at)
    return min(code, TABLED - 1), size


@helper
def character_before(at: int) -> int:
    """Its address."""
    at -= 1
    while load_byte(at) & 0xC0 == 0x80:
        at -= 1
    return at
