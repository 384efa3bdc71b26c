"""Split texts into words and hash them, as fastText does.

Each step is a loop of its own over a text's words, free of unpredictable branches, so that the processor
works on many words at once.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import (
    LANES,
    as_int,
    copy_bytes,
    count_bits,
    lanes_below,
    lanes_equal,
    load_byte,
    load_word,
    lowest_bit,
    store_word,
)

_Bytes = NDArray[np.uint8]
_Integers = NDArray[np.int64]
_Keys = NDArray[np.uint64]
_Hashes = NDArray[np.int32]

# Texts are taken in slices whose working arrays stay in the processor's cache.
_SLICE_BYTES = 1 << 17
_SLACK = 2 * LANES

_FNV_START, _FNV_PRIME = 2166136261, 16777619
_ODD = np.uint64(0x9E3779B97F4A7C15)
_END_OF_LINE = b"</s>"
_END_OF_LINE_KEY = np.uint64(int.from_bytes(_END_OF_LINE, "little"))
_LABEL_PREFIX = np.uint64(int.from_bytes(b"__label_", "little"))
_LOW_BYTES = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
# Hashing a zero byte only multiplies by the prime. These undo that for a word padded to eight bytes.
_UNPAD = np.array([pow(_FNV_PRIME, size - 8, 1 << 32) for size in range(9)], np.uint32)


@dataclass(frozen=True)
class Words:
    """The words of some texts, end to end. The arrays are longer than that."""

    keys: _Keys
    """Never zero. A word of up to eight bytes is its own key; a longer one has a 64-bit hash."""
    hashes: _Hashes
    """fastText's own."""
    ends: _Integers
    """Where the words of each text end."""


def split_words(data: _Bytes, offsets: _Integers) -> Iterator[Words]:
    """The words of the texts, a few texts at a time. Each result lasts until the next."""
    texts = len(offsets) - 1
    padded = offsets + (len(_END_OF_LINE) + 2) * np.arange(texts + 1)
    size = max(_SLICE_BYTES, int(np.diff(padded).max(initial=0)))
    text, bounds = np.empty(size + _SLACK, np.uint8), np.empty(size + _SLACK, np.int64)
    # A word takes at least two bytes, with its space.
    long_words, keys = np.empty((2, size // 2 + _SLACK), np.uint64)
    hashes = np.empty(len(keys), np.int32)
    first = 0
    while first < texts:
        last = max(first + 1, int(np.searchsorted(padded, padded[first] + _SLICE_BYTES, side="right")) - 1)
        yield Words(keys, hashes, _split(data, offsets[first : last + 1], text, bounds, long_words, keys, hashes))
        first = last


def word_keys(words: list[bytes]) -> _Keys:
    offsets = np.cumsum([0, *map(len, words)], dtype=np.int64)
    return _word_keys(np.frombuffer(b"".join(words) + bytes(8), np.uint8), offsets)


@kernel
def _word_keys(data: _Bytes, offsets: _Integers) -> _Keys:
    keys = np.empty(len(offsets) - 1, np.uint64)
    for word in range(len(keys)):
        at, size = as_int(data.ctypes.data) + offsets[word], offsets[word + 1] - offsets[word]
        keys[word] = load_word(at) & _LOW_BYTES[size] if size <= 8 else _long_key(at, size)
    return keys


@inline
def _long_key(at: int, size: int) -> np.uint64:
    key = np.uint64(size)
    for offset in range(0, size, 8):
        key = (key ^ load_word(at + offset) & _LOW_BYTES[min(size - offset, 8)]) * _ODD
        key ^= key >> np.uint64(32)
    return key | np.uint64(key == 0)


@inline
def _fnv_step(state: np.uint32, byte: np.uint64) -> np.uint32:
    return np.uint32(np.uint32(state ^ np.uint32(np.int8(byte))) * np.uint32(_FNV_PRIME))


@inline
def _find_bounds(base: int, size: int, bounds: _Integers) -> int:
    """Note where each word begins and ends, in turn, and return the number of words."""
    count, after_space = 0, 1
    for start in range(0, size, LANES):
        at = base + start
        spaces = lanes_equal(at, 32) | lanes_equal(at, 0) | lanes_below(at, 14) & ~lanes_below(at, 9)
        edges = (spaces ^ (spaces << 1 | after_space)) & ((1 << LANES) - 1)
        after_space = spaces >> (LANES - 1)
        found = count_bits(edges)
        # A fixed number of writes, some of them in vain, costs less than a mispredicted loop.
        for round_start in range(0, max(found, 1), 16):
            for index in range(16):
                bounds[np.uint64(count + round_start + index)] = start + lowest_bit(edges)
                edges &= edges - 1
        count += found
    return count // 2


@kernel
def _split(
    data: _Bytes, offsets: _Integers, text: _Bytes, bounds: _Integers, long_words: _Keys, keys: _Keys, hashes: _Hashes
) -> _Integers:
    """Fill in each word's vocabulary key and fastText hash, and return where each text's words end."""
    ends = np.empty(len(offsets) - 1, np.int64)
    base, total = as_int(text.ctypes.data), 0
    for row in range(len(ends)):
        size = offsets[row + 1] - offsets[row]
        copy_bytes(base, as_int(data.ctypes.data) + offsets[row], size)
        store_word(base + size, _END_OF_LINE_KEY << np.uint64(8) | np.uint64(32))
        for offset in range(8, 8 + LANES, 8):
            store_word(base + size + offset, np.uint64(0))
        words = _find_bounds(base, size + len(_END_OF_LINE) + 2, bounds)
        total += _hash_words(base, bounds, words, long_words, keys[total:], hashes[total:])
        ends[row] = total
    return ends


@inline
def _hash_words(base: int, bounds: _Integers, words: int, long_words: _Keys, keys: _Keys, hashes: _Hashes) -> int:
    """Returns how many words count: labels are dropped, and `</s>` ends the text."""
    long_count = specials = 0
    for word in range(words):
        start = bounds[2 * word]
        size = bounds[2 * word + 1] - start
        head = np.uint64(min(size, 8))
        key = load_word(base + start) & _LOW_BYTES[head]
        keys[word], hashes[word] = key, _UNPAD[head]
        specials += (key == _END_OF_LINE_KEY) | (key == _LABEL_PREFIX)
        long_words[np.uint64(long_count)] = word
        long_count += size > 8
    for word in range(words):
        state = np.uint32(_FNV_START)
        for index in range(8):
            state = _fnv_step(state, keys[word] >> np.uint64(8 * index))
        hashes[word] = np.uint32(state * np.uint32(hashes[word]))
    for index in range(long_count):
        word = as_int(long_words[index])
        at, end = base + bounds[2 * word], base + bounds[2 * word + 1]
        is_label = keys[word] == _LABEL_PREFIX and load_byte(at + 8) == ord("_")
        keys[word] = np.uint64(0) if is_label else _long_key(at, end - at)
        state = np.uint32(hashes[word])
        for block in range(at + 8, end, 8):
            taken = np.uint64(min(end - block, 8))
            part = load_word(block) & _LOW_BYTES[taken]
            for byte in range(8):
                state = _fnv_step(state, part >> np.uint64(8 * byte))
            state = np.uint32(state * _UNPAD[taken])
        hashes[word] = state
    if specials == 1:
        return words
    kept = 0
    for word in range(words):
        key = keys[word]
        keys[kept], hashes[kept] = key, hashes[word]
        kept += key != 0
        if key == _END_OF_LINE_KEY:
            break
    return kept
