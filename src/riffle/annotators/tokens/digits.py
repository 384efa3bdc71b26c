"""Set each digit apart for gigatoken, which has no such step.

A mark goes on both sides of every digit. It is an added token, so nothing joins across it, and its id is then removed.
"""

import unicodedata
from collections.abc import Callable

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.base import text_buffers
from riffle.annotators.tokens.encoded import Encoded
from riffle.kernels.jit import kernel

_MARK = 0x04
# Unicode has its numbers in the first two planes.
_LAST_NUMBER = 0x1FFFF


class DigitSplitter:
    def __init__(self, stored: bytes, first_free_id: int) -> None:
        """`stored` is a `tokenizer.json` that splits digits, then words."""
        config = msgspec.json.decode(stored)
        vocabulary = config["model"]["vocab"]
        # gigatoken wants a token for every byte. `tokenizers` drops a byte that has none, so such texts are left to it.
        missing = {byte: letter for byte, letter in enumerate(_byte_letters()) if letter not in vocabulary}
        vocabulary.update(zip(missing.values(), range(first_free_id, first_free_id + len(missing)), strict=True))
        self._mark_id = first_free_id + len(missing)
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        mark = {"id": self._mark_id, "content": chr(_MARK), "special": True, **flags}
        config["added_tokens"] = [*config.get("added_tokens", ()), mark]
        config["pre_tokenizer"] = config["pre_tokenizer"]["pretokenizers"][1]
        self.config = msgspec.json.encode(config)
        """The tokenizer for marked texts."""
        self._is_unfit = np.isin(np.arange(256), [*missing, _MARK])
        self._is_number = np.array([unicodedata.category(chr(code))[0] == "N" for code in range(_LAST_NUMBER + 1)])

    def around(self, encode: Callable[[pa.Array], Encoded], texts: pa.Array) -> tuple[Encoded, NDArray[np.bool_]]:
        """The ids, and for each text whether it has a byte that makes them unfit for use."""
        data, offsets = text_buffers(texts)
        marked, ends, is_unfit = _mark_numbers(data, offsets, self._is_number, self._is_unfit)
        buffers = [None, pa.py_buffer(ends), pa.py_buffer(marked)]
        encoded = encode(pa.Array.from_buffers(pa.large_binary(), len(texts), buffers))
        marks = np.diff(ends) - np.diff(offsets)
        return Encoded(encoded.ids[encoded.ids != self._mark_id], encoded.lengths - marks), is_unfit


def _byte_letters() -> list[str]:
    """How a byte-level vocabulary spells each byte: a visible one as in Latin-1, and the others from U+0100 on."""
    others = iter(range(0x100, 0x200))
    return [chr(byte if 0x20 < byte < 0x7F or (byte > 0xA0 and byte != 0xAD) else next(others)) for byte in range(256)]


@kernel
def _mark_numbers(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], is_number: NDArray[np.bool_], is_unfit: NDArray[np.bool_]
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.bool_]]:
    """The marked texts, their offsets, and which have an unfit byte. A mark of their own becomes a space."""
    rows = len(offsets) - 1
    marked = np.empty(3 * (offsets[rows] - offsets[0]), np.uint8)
    ends, unfit = np.zeros(rows + 1, np.int64), np.zeros(rows, np.bool_)
    size = 0
    for row in range(rows):
        at, end, has_unfit = offsets[row], offsets[row + 1], False
        while at < end:
            code = np.int64(data[at])
            if code < 0x80 and not 0x30 <= code <= 0x39:
                has_unfit |= is_unfit[code]
                marked[size] = 0x20 if code == _MARK else code
                at, size = at + 1, size + 1
                continue
            width = 1 if code < 0x80 else 2 if code < 0xE0 else 3 if code < 0xF0 else 4
            code = code if width == 1 else code & (0x7F >> width)
            for following in range(at + 1, at + width):
                code = code << 6 | np.int64(data[following]) & 0x3F
            apart = code <= _LAST_NUMBER and is_number[code]
            if apart and size > ends[row] and marked[size - 1] != _MARK:
                marked[size], size = _MARK, size + 1
            for byte in range(at, at + width):
                has_unfit |= is_unfit[data[byte]]
                marked[size], size = data[byte], size + 1
            if apart:
                marked[size], size = _MARK, size + 1
            at += width
        ends[row + 1], unfit[row] = size, has_unfit
    return marked[:size], ends, unfit
