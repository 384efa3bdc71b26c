"""Set each digit apart for gigatoken, which has no such pre-tokenizer.

A mark goes on both sides of every digit. It is an added token, so nothing joins across it, and its id is then removed.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.tokens.encoded import Encoded, EncodeTexts
from riffle.annotators.tokens.fast.characters import CharacterTable
from riffle.annotators.tokens.fast.config import AddedToken
from riffle.annotators.tokens.fast.spans import Bytes, Places
from riffle.annotators.tokens.reference import load_probe
from riffle.kernels.buffers import as_texts, value_bytes
from riffle.kernels.characters import read_code
from riffle.kernels.jit import kernel
from riffle.kernels.operations import as_int

SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}

_MARK = 0x04


def digit_mark(id: int) -> AddedToken:
    return AddedToken(id, chr(_MARK), normalized=False, special=True, single_word=False, lstrip=False, rstrip=False)


def around_digits(mark: AddedToken, encode: EncodeTexts) -> EncodeTexts:
    words = load_probe({"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}, pre_tokenizer=SINGLE_DIGITS)
    digits = CharacterTable(lambda new: [len(words(f"a{character}")) > 1 for character in new])

    def encode_around(texts: pa.Array) -> Encoded:
        digits.learn(texts)
        data, offsets = value_bytes(texts)
        marked, ends, has_mark = _mark_digits(data, offsets, digits.classes)
        encoded = encode(as_texts(marked, ends))
        marks = np.diff(ends) - np.diff(offsets)
        return Encoded(encoded.ids[encoded.ids != mark.id], encoded.lengths - marks).unfit_where(has_mark)

    return encode_around


@kernel
def _mark_digits(data: Bytes, offsets: Places, is_digit: NDArray[np.uint8]) -> tuple[Bytes, Places, NDArray[np.bool_]]:
    """The marked texts, their offsets, and which have a mark of their own. That becomes a space."""
    rows = len(offsets) - 1
    marked = np.empty(3 * (offsets[rows] - offsets[0]), np.uint8)
    ends, has_mark = np.zeros(rows + 1, np.int64), np.zeros(rows, np.bool_)
    base, size = as_int(data.ctypes.data), 0
    for row in range(rows):
        at, end, own_mark = offsets[row], offsets[row + 1], False
        while at < end:
            code, width = read_code(base + at)
            if code < 0x80 and not is_digit[code]:
                own_mark |= code == _MARK
                marked[size] = 0x20 if code == _MARK else code
                at, size = at + 1, size + 1
                continue
            if is_digit[code] and size > ends[row] and marked[size - 1] != _MARK:
                marked[size], size = _MARK, size + 1
            for byte in range(at, at + width):
                marked[size], size = data[byte], size + 1
            if is_digit[code]:
                marked[size], size = _MARK, size + 1
            at += width
        ends[row + 1], has_mark[row] = size, own_mark
    return marked[:size], ends, has_mark
