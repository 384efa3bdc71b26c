"""MinHash: a text's signature, the keys of its bands, and the check of rows that share a band."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.hashing import ODD, hash_span, mixed
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import FACTORS, WIDTH, as_int, count_bits, keep_least
from riffle.steps.dedup.likeness import MIN_HASHES, SKETCH_WORDS
from riffle.steps.plain_words import PlainWords, plain_words

_SHINGLE = 5
# In a crowded band, a row is checked against this many of the first rows, and of those just before it.
_FIRST, _RECENT = 8, 24
_LOW_BITS = 0x5555555555555555


def minhashes(texts: pa.Array) -> NDArray[np.uint8]:
    """A byte of each of the least hashes. All are zero for a text that is shorter than a shingle."""
    return _minhashes(plain_words(texts))


@inline
def _aligned(size: int) -> NDArray[np.uint32]:
    """A vector across two lines of the cache takes twice as long."""
    room = np.empty(size + WIDTH, np.uint32)
    return room[-as_int(room.ctypes.data) // 4 % WIDTH :][:size]


@kernel
def _minhashes(words: PlainWords) -> NDArray[np.uint8]:
    made, base = np.zeros((len(words.firsts) - 1, MIN_HASHES), np.uint8), as_int(words.letters.ctypes.data)
    factors, least = _aligned(MIN_HASHES), _aligned(MIN_HASHES)
    shingles = np.empty(FACTORS, np.uint32)
    state = ODD
    for lane in range(MIN_HASHES):
        state = mixed(state, ODD)
        factors[lane] = state >> np.uint64(32) | np.uint64(1)
    for row in range(len(made)):
        first, last = words.firsts[row], words.firsts[row + 1] - _SHINGLE
        least[:] = 0xFFFFFFFF
        for start in range(first, last + 1, FACTORS):
            for later in range(FACTORS):
                word = np.uint64(min(start + later, last))
                span = hash_span(base + words.starts[word], base + words.starts[word + np.uint64(_SHINGLE)])
                shingles[later] = mixed(span, ODD) >> np.uint64(32) | np.uint64(1)
            for lane in range(0, 4 * MIN_HASHES, 4 * WIDTH):
                keep_least(least.ctypes.data + lane, factors.ctypes.data + lane, shingles.ctypes.data)
        for lane in range(MIN_HASHES if last >= first else 0):
            made[row, lane] = mixed(np.uint64(least[lane]) * ODD, np.uint64(lane)) >> np.uint64(56)
    return made


@kernel
def bands_and_sketches(
    signatures: NDArray[np.uint8], bands: int, width: int
) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """Of each row: the key of each band of that many hashes, and two bits of every hash."""
    keys, sketches = np.empty((len(signatures), bands), np.uint64), np.zeros((len(signatures), SKETCH_WORDS), np.uint64)
    for row in range(len(signatures)):
        for band in range(bands):
            key = np.uint64(band + 1) * ODD
            for lane in range(band * width, (band + 1) * width):
                key = mixed(key, np.uint64(signatures[row, lane]))
            keys[row, band] = mixed(key, ODD)
        for lane in range(MIN_HASHES):
            sketches[row, lane >> 5] |= np.uint64(signatures[row, lane] & 3) << np.uint64(2 * (lane & 31))
    return keys, sketches


@kernel
def check_bands(
    entries: NDArray[np.uint64], is_new: NDArray[np.bool_], may_win: NDArray[np.bool_], most_differing: int
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """For each new entry, the earliest that it is near to, or -1; and which entries later ones may be checked against.

    An entry is a key, a sketch, and other words. They are in order of their keys, and then of their rows.
    """
    nearest, is_needed, first = np.full(len(entries), -1), np.zeros(len(entries), np.bool_), 0
    for own in range(len(entries)):
        first = first if entries[own, 0] == entries[first, 0] else own
        is_needed[own] = own < first + _FIRST or entries[own, 0] != entries[min(own + _RECENT, len(entries) - 1), 0]
        is_needed[own] |= own + _RECENT >= len(entries)
        other = first if is_new[own] else own
        while other < own and nearest[own] < 0:
            differing = 0
            for word in range(1, 1 + SKETCH_WORDS):
                bits = as_int(entries[own, word] ^ entries[other, word])
                differing += count_bits((bits | bits >> 1) & _LOW_BITS)
            if differing <= most_differing and may_win[other]:
                nearest[own] = other
            other = max(other + 1, own - _RECENT) if other + 1 == first + _FIRST else other + 1
    return nearest, is_needed


@kernel
def add_up(copies: NDArray[np.int64], firsts: NDArray[np.int64], start: int) -> None:
    """Of the rows from `start` on: add each one's copies to those of the row that it repeats, if that is among them."""
    for row in range(len(copies) - 1, -1, -1):
        if 0 <= firsts[row] - start < row:
            copies[firsts[row] - start] += copies[row]
