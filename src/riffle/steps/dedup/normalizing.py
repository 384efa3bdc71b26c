"""`" ".join(text.casefold().split())` for a whole array of texts."""

import functools

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import as_texts, value_bytes
from riffle.kernels.jit import kernel
from riffle.kernels.operations import as_int, load_byte, store_byte, store_word

_SPACE = ord(" ")
# No later character has a case or is white space.
_TABLE_END = 0x20000
# "ΐ" folds to three characters of its own size.
_MOST_GROWTH = 3
_WORD_BYTES = 8


def normalized(texts: pa.Array) -> pa.Array:
    """Of large strings."""
    data, bounds = value_bytes(texts)
    out = pa.allocate_buffer(_MOST_GROWTH * len(data) + _WORD_BYTES)
    ends = np.zeros(len(bounds), np.int64)
    _normalize(data.ctypes.data, bounds, _replacements(), out.address, ends)
    return as_texts(out, ends)


@functools.cache
def _replacements() -> NDArray[np.uint64]:
    """For each character, the UTF-8 that takes its place, with the length in the top byte. Zero if it stays."""
    table = np.zeros(_TABLE_END, np.uint64)
    for code, character in enumerate(map(chr, range(_TABLE_END))):
        folded = " " if character.isspace() else character.casefold()
        if folded != character or character.isascii():
            table[code] = int.from_bytes(folded.encode(), "little") | len(folded.encode()) << 56
    return table


@kernel
def _normalize(
    data: int, bounds: NDArray[np.int64], table: NDArray[np.uint64], start: int, ends: NDArray[np.int64]
) -> None:
    out = start
    for row in range(len(ends) - 1):
        at, end, first, after_space = data + bounds[row], data + bounds[row + 1], out, True
        while at < end:
            code, size = load_byte(at), 1
            if code >= 0x80:
                size = 2 if code < 0xE0 else 3 if code < 0xF0 else 4
                code &= 0x7F >> size
                for place in range(1, size):
                    code = code << 6 | load_byte(at + place) & 0x3F
            replacement = table[np.uint64(code)] if code < _TABLE_END else np.uint64(0)
            if replacement:
                store_word(out, replacement)
                is_space = as_int(replacement) & 0xFF == _SPACE
                out += as_int(replacement >> np.uint64(56)) - (is_space & after_space)
                after_space = is_space
            else:
                for place in range(size):
                    store_byte(out + place, load_byte(at + place))
                out, after_space = out + size, False
            at += size
        out -= after_space and out > first
        ends[row + 1] = out - start
