"""Choose what the model reads of a page, and settle most English pages without it."""

import unicodedata
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.kernels.buffers import as_texts, value_bytes
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import LANES, as_int, copy_bytes, count_bits, lanes_equal

_Bytes = NDArray[np.uint8]
_Integers = NDArray[np.int64]

_WINDOW_BYTES = 64
_NO_LETTER, _CASELESS, _SMALL, _CAPITAL, _MAY_COMPOSE = range(5)
# English prose has one of its commonest words in about 40 bytes.
_MOST_BYTES_TO_A_WORD = 120
_STRETCH_BYTES, _MOST_WORDS_IN_A_STRETCH = 128, 2


_composed = partial(unicodedata.normalize, "NFC")


def excerpts(texts: pa.Array, most_bytes: int) -> pa.Array:
    """In NFC, and in lower case where most letters are capitals. Empty for one without letters."""
    data, offsets, kinds = _excerpts(*value_bytes(texts), most_bytes, _letter_kinds())
    cut = as_texts(data, offsets)
    is_loud = kinds[:, _CAPITAL] > kinds[:, _SMALL]
    may_change = is_loud | (kinds[:, _MAY_COMPOSE] > 0)
    chosen = zip(cut.filter(may_change).to_pylist(), is_loud[may_change].tolist(), strict=True)
    changed = [_composed(_lowered(_composed(text)) if loud else text) for text, loud in chosen]
    return pc.replace_with_mask(cut, may_change, pa.array(changed, cut.type))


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
            # NFC leaves all before the combining marks as it is, and the usual dashes and quotes.
            counts[_MAY_COMPOSE] += code >= 0x300 and not 0x2010 <= code <= 0x2027
        counts[letter_kinds[min(code, len(letter_kinds) - 1)]] += size
        at += size


@kernel
def _excerpts(
    data: _Bytes, offsets: _Integers, most_bytes: int, letter_kinds: _Bytes
) -> tuple[_Bytes, _Integers, _Integers]:
    """Of a long text, evenly spaced windows, less those without a letter."""
    rows, windows = len(offsets) - 1, most_bytes // _WINDOW_BYTES
    most = min(offsets[rows] - offsets[0], rows * most_bytes)
    # A window may grow by the rest of a character, and a line break follows it.
    taken = np.empty(most + 4 * (most // _WINDOW_BYTES + 1), np.uint8)
    ends, kinds, own = np.zeros(rows + 1, np.int64), np.zeros((rows, 5), np.int64), np.zeros(5, np.int64)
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
                for kind in range(5):
                    kinds[row, kind] += own[kind]
        ends[row + 1] = size
    return taken, ends, kinds


@inline
def _letters(at: int, first: str, second: str) -> int:
    return lanes_equal(at, ord(first)) & lanes_equal(at + 1, ord(second))


@inline
def _english_words(at: int) -> int:
    """How many begin in the LANES bytes from `at`. Reads one byte before them, and three after."""
    words = _letters(at, "t", "h") & (_letters(at + 2, "e", " ") | _letters(at + 2, "a", "t"))
    words |= _letters(at, "a", "n") & _letters(at + 2, "d", " ")
    words |= _letters(at, "w", "i") & _letters(at + 2, "t", "h")
    words |= _letters(at, "y", "o") & lanes_equal(at + 2, ord("u"))
    return count_bits(lanes_equal(at - 1, 32) & words)


@inline
def _shared_words(at: int) -> int:
    """Dutch and the Slavic languages have these as well."""
    words = (_letters(at, "o", "f") | _letters(at, "t", "o") | _letters(at, "i", "s")) & lanes_equal(at + 2, 32)
    return count_bits(lanes_equal(at - 1, 32) & words)


@kernel
def has_english_words(data: _Bytes, offsets: _Integers) -> NDArray[np.bool_]:
    """Whether the commonest words of English are frequent through most of each text."""
    verdicts, last = np.zeros(len(offsets) - 1, np.bool_), np.zeros(2 * LANES, np.uint8)
    for row in range(len(verdicts)):
        start, size = as_int(data.ctypes.data) + offsets[row], offsets[row + 1] - offsets[row]
        words = 0
        for stretch in range(1, size, _STRETCH_BYTES):
            own = shared = 0
            for place in range(stretch, min(stretch + _STRETCH_BYTES, size), LANES):
                at = start + place
                if place + LANES + 3 > size:
                    last[:] = 0
                    copy_bytes(as_int(last.ctypes.data), at - 1, size - place + 1)
                    at = as_int(last.ctypes.data) + 1
                own, shared = own + _english_words(at), shared + _shared_words(at)
            # The limit keeps an English notice from answering for the rest of the page.
            words += min(own + min(shared, 2 * own), _MOST_WORDS_IN_A_STRETCH)
        verdicts[row] = words * _MOST_BYTES_TO_A_WORD >= size
    return verdicts
