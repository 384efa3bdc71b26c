"""Score texts with collapsed fastText models, splitting and hashing once for all of them.

Each step is a loop of its own over many words, free of unpredictable branches, so that the processor
overlaps the multiplications and the cache misses of neighbouring words.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.fasttext.collapsed import CollapsedModel
from riffle.kernels import (
    LANES,
    as_int,
    copy_bytes,
    count_bits,
    inline,
    kernel,
    lanes_below,
    lanes_equal,
    load_byte,
    load_word,
    lowest_bit,
    prefetch,
    store_word,
)

_Bytes = NDArray[np.uint8]
_Integers = NDArray[np.int64]
_Keys = NDArray[np.uint64]
_Hashes = NDArray[np.int32]
_Floats = NDArray[np.float32]

# Texts are taken in slices whose working arrays stay in the processor's cache.
_SLICE_BYTES = 1 << 17
_SLACK = 2 * LANES
_PREFETCH_DISTANCE = 16

_FNV_START, _FNV_PRIME = 2166136261, 16777619
_NGRAM_MULTIPLIER = np.uint64(116049371)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_END_OF_LINE = b"</s>"
_END_OF_LINE_KEY = np.uint64(int.from_bytes(_END_OF_LINE, "little"))
_LABEL_PREFIX = np.uint64(int.from_bytes(b"__label_", "little"))
_LOW_BYTES = np.array([(1 << 8 * size) - 1 for size in range(9)], np.uint64)
# Hashing a zero byte only multiplies by the prime. These undo that for a word padded to eight bytes.
_UNPAD = np.array([pow(_FNV_PRIME, size - 8, 1 << 32) for size in range(9)], np.uint32)


class Predictor:
    def __init__(self, models: Sequence[CollapsedModel]) -> None:
        self._models = models
        self._reserve(_SLICE_BYTES)

    def _reserve(self, size: int) -> None:
        self._capacity = size
        self._text = np.empty(size + _SLACK, np.uint8)
        self._bounds = np.empty(size + _SLACK, np.int64)
        # A word takes two bytes with its space, and each text adds an end-of-line word.
        self._long_words, self._keys = np.zeros((2, size // 2 + _SLACK), np.uint64)
        self._hashes = np.empty(size // 2 + _SLACK, np.int32)
        self._rows = np.zeros(size // 2 + _SLACK, np.int64)

    def predict(self, data: _Bytes, offsets: _Integers) -> _Floats:
        """One row of scores for each model. NaN where the library would give no prediction."""
        texts = len(offsets) - 1
        scores = np.empty((len(self._models), texts), np.float32)
        padded = offsets + (len(_END_OF_LINE) + 2) * np.arange(texts + 1)
        first = 0
        while first < texts:
            last = max(first + 1, int(np.searchsorted(padded, padded[first] + _SLICE_BYTES, side="right")) - 1)
            if padded[last] - padded[first] > self._capacity:
                self._reserve(int(padded[last] - padded[first]))
            self._predict_slice(data, offsets[first : last + 1], scores[:, first:last])
            first = last
        return scores

    def _predict_slice(self, data: _Bytes, offsets: _Integers, scores: _Floats) -> None:
        ends = _split(data, offsets, self._text, self._bounds, self._long_words, self._keys, self._hashes)
        for model, row in zip(self._models, scores, strict=True):
            sums, counts = np.zeros((len(ends), model.ngram_weights.shape[1])), np.zeros(len(ends), np.int64)
            _add_words(self._keys, ends, model.vocabulary, self._rows, sums, counts)
            for length in range(2, model.word_ngrams + 1):
                _add_ngrams(self._hashes, ends, length, model.ngram_weights, self._rows, sums, counts)
            row[:] = _probabilities(sums, counts)


def build_vocabulary(words: list[bytes], weights: _Floats) -> _Floats:
    table = np.zeros((1 << (2 * len(words) + 1).bit_length(), 2 + weights.shape[1]), np.float32)
    offsets = np.cumsum([0, *map(len, words)], dtype=np.int64)
    _fill_vocabulary(np.frombuffer(b"".join(words) + bytes(8), np.uint8), offsets, weights, table)
    return table


@inline
def _long_key(at: int, size: int) -> np.uint64:
    """A word of up to eight bytes is its own key. A longer one is known by this 64-bit hash."""
    key = np.uint64(size)
    for offset in range(0, size, 8):
        key = (key ^ load_word(at + offset) & _LOW_BYTES[min(size - offset, 8)]) * _ODD
        key ^= key >> np.uint64(32)
    return key | np.uint64(key == 0)


@inline
def _home_slot(key: np.uint64, slots: int) -> int:
    return as_int((key * _ODD) >> np.uint64(64 - lowest_bit(slots)))


@inline
def _find_slot(table: _Floats, slot: int, key: np.uint64) -> int:
    """The key's slot, or the empty one where it would go."""
    while True:
        found = load_word(as_int(table.ctypes.data) + slot * table.strides[0])
        if (found == key) | (found == 0):
            return slot
        slot = (slot + 1) & (len(table) - 1)


@kernel
def _fill_vocabulary(data: _Bytes, offsets: _Integers, weights: _Floats, table: _Floats) -> None:
    # The commonest words come first, so they get their home slots.
    for word in range(len(weights)):
        at, size = as_int(data.ctypes.data) + offsets[word], offsets[word + 1] - offsets[word]
        key = load_word(at) & _LOW_BYTES[size] if size <= 8 else _long_key(at, size)
        if size:
            slot = _find_slot(table, _home_slot(key, len(table)), key)
            store_word(as_int(table.ctypes.data) + slot * table.strides[0], key)
            for label in range(weights.shape[1]):
                table[slot, 2 + label] = weights[word, label]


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


@kernel
def _add_words(
    keys: _Keys, ends: _Integers, table: _Floats, rows: _Integers, sums: NDArray[np.float64], counts: _Integers
) -> None:
    base, stride, slots = as_int(table.ctypes.data), table.strides[0], len(table)
    start = 0
    for text in range(len(ends)):
        known, own_keys = 0, keys[start:]
        for word in range(ends[text] - start):
            prefetch(base + _home_slot(own_keys[word + _PREFETCH_DISTANCE], slots) * stride)
            slot = _find_slot(table, _home_slot(own_keys[word], slots), own_keys[word])
            rows[word] = slot
            known += load_word(base + slot * stride) != 0
        # An unknown word points at an empty slot, whose weights are zero.
        _add_rows(table, 2, rows[: ends[text] - start], sums[text])
        counts[text] += known
        start = ends[text]


@kernel
def _add_ngrams(
    hashes: _Hashes,
    ends: _Integers,
    length: int,
    weights: _Floats,
    rows: _Integers,
    sums: NDArray[np.float64],
    counts: _Integers,
) -> None:
    base, stride, buckets = as_int(weights.ctypes.data), weights.strides[0], np.uint64(len(weights))
    start = 0
    for text in range(len(ends)):
        ngrams, own = max(ends[text] - start - length + 1, 0), hashes[start:]
        for word in range(ngrams):
            rows[word] = own[word]
        for step in range(1, length):
            following = own[step:]
            for word in range(ngrams):
                rows[word] = np.uint64(rows[word]) * _NGRAM_MULTIPLIER + np.uint64(as_int(following[word]))
        for word in range(ngrams):
            rows[word] = np.uint64(rows[word]) % buckets
            prefetch(base + rows[word] * stride)
        _add_rows(weights, 0, rows[:ngrams], sums[text])
        counts[text] += ngrams
        start = ends[text]


@inline
def _add_rows(table: _Floats, first_column: int, rows: _Integers, sums: NDArray[np.float64]) -> None:
    for label in range(len(sums)):
        total = 0.0
        for index in range(len(rows)):
            total += table[np.uint64(rows[index]), np.uint64(first_column + label)]
        sums[label] += total


@kernel
def _probabilities(sums: NDArray[np.float64], counts: _Integers) -> _Floats:
    scores = np.empty(len(counts), np.float32)
    for text in range(len(counts)):
        others = 0.0
        for label in range(sums.shape[1]):
            others += np.exp(sums[text, label] / counts[text])
        # The library adds 1e-5 before it takes a logarithm, and the thresholds include it.
        scores[text] = 1 / (1 + others) + 1e-5 if counts[text] else np.nan
    return scores
