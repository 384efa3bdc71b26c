"""Choose what the model reads of a page, and settle most English pages without it."""

import unicodedata
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.base import text_buffers
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import LANES, as_int, copy_bytes, count_bits, lanes_equal

_Bytes = NDArray[np.uint8]
_Integers = NDArray[np.int64]

_WINDOW_BYTES = 128
_NO_LETTER, _CASELESS, _SMALL, _CAPITAL = range(4)
# English prose has one of its commonest words in about 45 bytes.
_MOST_BYTES_TO_A_WORD = 110


def excerpts(texts: pa.Array, most_bytes: int) -> pa.Array:
    """As bytes in NFC, and in lower case where most letters are capitals. Empty for one without letters."""
    data, offsets, kinds = _excerpts(*text_buffers(texts), most_bytes, _letter_kinds())
    cut = pa.LargeStringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(data)).to_pylist()
    for row in np.flatnonzero(kinds[:, _CAPITAL] > kinds[:, _SMALL]):
        cut[row] = _lowered(unicodedata.normalize("NFC", cut[row]))
    return pa.array([unicodedata.normalize("NFC", text) for text in cut], pa.large_string())


def _lowered(text: str) -> str:
    """A dotted capital I shows a Turkic language, in which the plain one stands for a dotless i."""
    return (text.replace("I", "\N{LATIN SMALL LETTER DOTLESS I}").replace("İ", "i") if "İ" in text else text).lower()


@cache
def _letter_kinds() -> _Bytes:
    """By code point. The last stands for all later ones, which are Chinese."""
    characters = np.arange(0x20001, dtype=np.uint32).view("U1")
    kinds = np.select([np.char.isupper(characters), np.char.islower(characters)], [_CAPITAL, _SMALL], _CASELESS)
    return (kinds * np.char.isalpha(characters)).astype(np.uint8)


@inline
def _character_start(text: _Bytes, at: int) -> int:
    while at < len(text) and text[at] & 0xC0 == 0x80:
        at += 1
    return at


@inline
def _count_kinds(text: _Bytes, letter_kinds: _Bytes, counts: _Integers) -> None:
    """Bytes, not characters."""
    at = 0
    while at < len(text):
        code, size = as_int(text[at]), 1
        if code >= 0xC0:
            size = min(2 + (code >= 0xE0) + (code >= 0xF0), len(text) - at)
            code &= 0x7F >> size
            for following in range(1, size):
                code = code << 6 | text[at + following] & 0x3F
        counts[letter_kinds[min(code, len(letter_kinds) - 1)]] += size
        at += size


@kernel
def _excerpts(
    data: _Bytes, offsets: _Integers, most_bytes: int, letter_kinds: _Bytes
) -> tuple[_Bytes, _Integers, _Integers]:
    """Of a long text, evenly spaced windows, less those that hold few letters."""
    rows, windows = len(offsets) - 1, most_bytes // _WINDOW_BYTES
    # A window may grow by the rest of a character, and a line break follows it.
    taken = np.empty(min(offsets[rows] - offsets[0], rows * most_bytes) + 4 * rows * windows, np.uint8)
    ends, kinds, own = np.zeros(rows + 1, np.int64), np.zeros((rows, 4), np.int64), np.zeros(4, np.int64)
    size = 0
    for row in range(rows):
        text = data[offsets[row] : offsets[row + 1]]
        parts, width = (windows, _WINDOW_BYTES) if len(text) > most_bytes else (1, len(text))
        for part in range(parts):
            start = (2 * part + 1) * len(text) // (2 * parts) - width // 2
            window = text[_character_start(text, start) : _character_start(text, start + width)]
            own[:] = 0
            _count_kinds(window, letter_kinds, own)
            if own[_NO_LETTER] < len(window):
                copy_bytes(as_int(taken.ctypes.data) + size, as_int(window.ctypes.data), len(window))
                taken[size + len(window)] = 10
                size += len(window) + (parts > 1)
                for kind in range(4):
                    kinds[row, kind] += own[kind]
        ends[row + 1] = size
    return taken, ends, kinds


@inline
def _letters(at: int, first: str, second: str) -> int:
    return lanes_equal(at, ord(first)) & lanes_equal(at + 1, ord(second))


@kernel
def has_english_words(data: _Bytes, offsets: _Integers) -> NDArray[np.bool_]:
    """Whether `the`, `and`, `of`, `to`, `you`, `that` and `with` are as frequent as only English makes them."""
    verdicts = np.zeros(len(offsets) - 1, np.bool_)
    base = as_int(data.ctypes.data)
    for row in range(len(verdicts)):
        words = others = 0
        for at in range(base + offsets[row] + 1, base + offsets[row + 1] - LANES - 3, LANES):
            before, th = lanes_equal(at - 1, 32), _letters(at, "t", "h")
            own = th & (_letters(at + 2, "e", " ") | _letters(at + 2, "a", "t"))
            own |= _letters(at, "a", "n") & _letters(at + 2, "d", " ")
            own |= _letters(at, "w", "i") & _letters(at + 2, "t", "h")
            own |= _letters(at, "y", "o") & lanes_equal(at + 2, ord("u"))
            words += count_bits(before & own)
            others += count_bits(before & (_letters(at, "o", "f") | _letters(at, "t", "o")) & lanes_equal(at + 2, 32))
        # Dutch and the Slavic languages have those two as well.
        words += min(words, others)
        verdicts[row] = words * _MOST_BYTES_TO_A_WORD >= offsets[row + 1] - offsets[row]
    return verdicts
