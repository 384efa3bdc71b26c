"""The words of texts without case or punctuation, as near copies and benchmarks' items are compared.

A word is a run of letters, digits and combining marks, in folded case and decomposed (NFKD). In a script without spaces
each character is one.
"""

import functools
import re
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import SLACK, padded
from riffle.kernels.characters import TABLED, among, of_category, read_character, within, without_spaces
from riffle.kernels.jit import kernel
from riffle.kernels.operations import (
    as_int,
    copy_lowered,
    lanes_below,
    lanes_between,
    load_byte,
    load_word,
    lowest_bit,
    store_word,
)

# What a character is. The last two are words by themselves.
_BETWEEN, _INVISIBLE, NUMERAL, LETTER, SYLLABLE, IDEOGRAPH = range(6)
_MOST_BYTES = 6


class PlainWords(NamedTuple):
    letters: NDArray[np.uint8]
    """Of all the words, with nothing between them, and with room to read past the last."""
    starts: NDArray[np.int64]
    """Of each word in `letters`, and then the end of the last."""
    kinds: NDArray[np.uint8]
    """Of each word's first character."""
    firsts: NDArray[np.int64]
    """The first word of each text, and then their number."""


def plain_words(texts: pa.Array) -> PlainWords:
    return PlainWords(*_split(*padded(texts), _table()))


@functools.cache
def _table() -> NDArray[np.uint64]:
    """For each character: the bytes that it becomes, and in the top two bytes the length of that and its kind."""
    is_visible = ~(of_category("Cf") & ~among("\u200b") | within((0xFE00, 0xFE10)))
    in_word, is_han = of_category("L", "M", "N"), within((0x3400, 0xA000), (0xF900, 0xFB00), (TABLED - 1, TABLED))
    conditions = [~is_visible, ~in_word, is_han, without_spaces(), of_category("N")]
    kinds = np.select(conditions, [_INVISIBLE, _BETWEEN, IDEOGRAPH, SYLLABLE, NUMERAL], LETTER)
    codes = np.flatnonzero(kinds > _INVISIBLE)
    given = "\n".join(map(chr, codes.tolist()))
    dotted = given.replace("İ", "i").replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")  # Turkish cases these otherwise.
    folded = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", dotted).casefold()).encode()
    # Hangul's letters lose their first byte, so that the three of a syllable fit.
    own, made = (np.array(text.split(b"\n")) for text in (given.encode(), re.sub(b"\xe1(?=[\x84-\x87])", b"", folded)))
    stays = np.char.str_len(made) > _MOST_BYTES
    chosen, table = np.where(stays, own, made).astype("S8"), kinds.astype(np.uint64) << np.uint64(56)
    table[codes] |= chosen.view("<u8") | np.char.str_len(chosen).astype(np.uint64) << np.uint64(48)
    return table


@kernel
def _split(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], table: NDArray[np.uint64]
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.uint8], NDArray[np.int64]]:
    size = offsets[-1] - offsets[0]
    letters, firsts = np.empty(_MOST_BYTES // 2 * size + SLACK, np.uint8), np.zeros(len(offsets), np.int64)
    most = size // 2 + len(offsets)
    starts, kinds = np.empty(most, np.int64), np.empty(most, np.uint8)
    base, target, written, words = as_int(data.ctypes.data), as_int(letters.ctypes.data), 0, 0
    for row in range(len(offsets) - 1):
        at, end, in_word = base + offsets[row], base + offsets[row + 1], False
        while at < end:
            width = min(lowest_bit(~lanes_below(at, 0x80)), end - at)
            if width:  # Of ASCII, whose words are found together.
                plain = lanes_between(at, 0x30, 0x39) | lanes_between(at, 0x41, 0x5A) | lanes_between(at, 0x61, 0x7A)
                plain &= (1 << width) - 1
                begins, ends, goes_on = plain & ~(plain << 1), plain << 1 & ~plain, in_word & plain & 1
                while begins:
                    first = lowest_bit(begins)
                    copy_lowered(target + written, at + first)
                    starts[np.uint64(words)], kinds[np.uint64(words)] = (
                        written,
                        NUMERAL + (load_byte(at + first) > 0x39),
                    )
                    written, words, goes_on = written + lowest_bit(ends) - first, words + 1 - goes_on, 0
                    begins, ends = begins & (begins - 1), ends & (ends - 1)
                at, in_word = at + width, plain >> (width - 1) > 0
                continue
            code, width = read_character(at)
            entry = table[np.uint64(code)]
            kind, length = as_int(entry >> np.uint64(56)), as_int(entry >> np.uint64(48)) & 0xFF
            store_word(target + written, load_word(at) if code == TABLED - 1 else entry)
            starts[np.uint64(words)], kinds[np.uint64(words)] = written, kind
            words += kind > LETTER or (kind > _INVISIBLE and not in_word)
            at, written = at + width, written + length
            in_word = in_word if kind == _INVISIBLE else _INVISIBLE < kind <= LETTER
        firsts[row + 1] = words
    starts[words] = written
    return letters, starts[: words + 1], kinds[:words], firsts
