"""Score texts with several collapsed models at once.

Cache misses are most of the cost, so the models share one table: a word's weights for all of them lie
side by side, and so do an n-gram's.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.fasttext.collapsed import cache_path
from riffle.annotators.fasttext.words import split_words
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import as_int, load_word, lowest_bit, prefetch, store_word
from riffle.storage.array_file import is_intact, map_arrays, save_arrays

_Integers = NDArray[np.int64]
_Keys = NDArray[np.uint64]
_Floats = NDArray[np.float32]
_Sums = NDArray[np.float64]

_NGRAM_MULTIPLIER = np.uint64(116049371)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_KEY_COLUMNS = 2
# The words whose table entries are fetched together, and then used while they are still near.
_STRETCH = 256


class Predictor:
    def __init__(self, collapsed: Sequence[Path]) -> None:
        models = {path: map_arrays(path) for path in collapsed}
        groups: dict[tuple[int, int], list[Path]] = {}
        for path, model in models.items():
            groups.setdefault((int(model["word_ngrams"]), len(model["ngram_weights"])), []).append(path)
        self._tables = [_Table({path: models[path] for path in paths}, ngrams) for (ngrams, _), paths in groups.items()]

    def predict(self, data: NDArray[np.uint8], offsets: _Integers) -> dict[Path, _Floats]:
        """Each model's scores. NaN where the library would give no prediction."""
        totals = [np.zeros((len(offsets) - 1, table.columns[-1], 2)) for table in self._tables]
        first = 0
        for words in split_words(data, offsets) if self._tables else ():
            for table, total in zip(self._tables, totals, strict=True):
                _add_words(words.keys, words.ends, table.vocabulary, total[first:])
                for length in range(2, table.word_ngrams + 1):
                    _add_ngrams(words.hashes, words.ends, length, table.ngram_weights, total[first:])
            first += len(words.ends)
        return {
            path: _probabilities(total, start, end)
            for table, total in zip(self._tables, totals, strict=True)
            for path, (start, end) in zip(table.models, pairwise(table.columns), strict=True)
        }


class _Table:
    """Of models with the same n-gram settings. It is kept in the cache, and mapped into each worker."""

    def __init__(self, models: dict[Path, dict[str, NDArray[Any]]], word_ngrams: int) -> None:
        self.models, self.word_ngrams = list(models), word_ngrams
        self.columns = list(accumulate((model["word_weights"].shape[1] for model in models.values()), initial=0))
        path = cache_path(*(path.name for path in models))
        if not is_intact(path):
            ngram_weights = np.hstack([model["ngram_weights"] for model in models.values()])
            save_arrays(path, vocabulary=self._vocabulary(list(models.values())), ngram_weights=ngram_weights)
        arrays = map_arrays(path)
        self.vocabulary, self.ngram_weights = arrays["vocabulary"], arrays["ngram_weights"]

    def _vocabulary(self, models: list[dict[str, NDArray[Any]]]) -> _Floats:
        """Open addressing. A slot holds a key, or zero, then weights: NaN for a model that lacks the word."""
        keys = np.concatenate([model["word_keys"] for model in models])
        ranks = np.concatenate([np.arange(len(model["word_keys"])) for model in models])
        distinct = np.count_nonzero(np.diff(np.sort(keys))) + 1
        table = np.full(
            (1 << (3 * int(distinct) // 2 + 1).bit_length(), _KEY_COLUMNS + self.columns[-1]), np.nan, np.float32
        )
        table[:, :_KEY_COLUMNS] = 0
        # A model lists its commonest words first. Those of every model should get their home slots.
        order = np.argsort(ranks, kind="stable")
        slots = np.empty(len(keys), np.int64)
        slots[order] = _insert(keys[order], table)
        for model, (start, end) in zip(models, pairwise(self.columns), strict=True):
            own, slots = np.split(slots, [len(model["word_keys"])])
            table[own, _KEY_COLUMNS + start : _KEY_COLUMNS + end] = model["word_weights"]
        return table


@inline
def _home_slot(key: np.uint64, slots: int) -> int:
    return as_int((key * _ODD) >> np.uint64(64 - lowest_bit(slots)))


@inline
def _find_slot(base: int, stride: int, slots: int, slot: int, key: np.uint64) -> int:
    """From `slot` on: the key's slot, or the empty one where it would go."""
    found = load_word(base + slot * stride)
    while found != key and found != 0:
        slot = (slot + 1) & (slots - 1)
        found = load_word(base + slot * stride)
    return slot


@kernel
def _insert(keys: _Keys, table: _Floats) -> _Integers:
    base, stride, slots = as_int(table.ctypes.data), table.strides[0], len(table)
    places = np.empty(len(keys), np.int64)
    for word, key in enumerate(keys):
        places[word] = _find_slot(base, stride, slots, _home_slot(key, slots), key)
        store_word(base + places[word] * stride, key)
    return places


@kernel
def _add_words(keys: _Keys, ends: _Integers, table: _Floats, totals: _Sums) -> None:
    """`totals[text, column]` is a sum of weights, and how many there were."""
    base, stride, slots = as_int(table.ctypes.data), table.strides[0], len(table)
    rows, displaced = np.empty(_STRETCH, np.int64), np.empty(_STRETCH + 1, np.uint64)
    for text in range(len(ends)):
        for start in range(ends[text - 1] if text else 0, ends[text], _STRETCH):
            own = keys[start : min(start + _STRETCH, ends[text])]
            for word in range(len(own)):
                rows[word] = _home_slot(own[word], slots)
                prefetch(base + rows[word] * stride)
            count = 0
            for word in range(len(own)):
                found = load_word(base + rows[word] * stride)
                displaced[np.uint64(count)] = word
                count += (found != own[word]) & (found != 0)
            for word in displaced[:count]:
                rows[word] = _find_slot(base, stride, slots, (rows[word] + 1) & (slots - 1), own[word])
            _add_rows(table, _KEY_COLUMNS, rows, len(own), totals, text)


@kernel
def _add_ngrams(hashes: NDArray[np.int32], ends: _Integers, length: int, weights: _Floats, totals: _Sums) -> None:
    base, stride, buckets = as_int(weights.ctypes.data), weights.strides[0], np.uint64(len(weights))
    rows = np.empty(_STRETCH, np.int64)
    for text in range(len(ends)):
        end = ends[text] - length + 1
        for start in range(ends[text - 1] if text else 0, end, _STRETCH):
            count = min(_STRETCH, end - start)
            rows[:] = 0
            for step in range(length):
                own = hashes[start + step :]
                for word in range(count):
                    rows[word] = np.uint64(rows[word]) * _NGRAM_MULTIPLIER + np.uint64(as_int(own[word]))
            for word in range(count):
                rows[word] = np.uint64(rows[word]) % buckets
                prefetch(base + rows[word] * stride)
            _add_rows(weights, 0, rows, count, totals, text)


@inline
def _add_rows(table: _Floats, first_column: int, rows: _Integers, count: int, totals: _Sums, text: int) -> None:
    for column in range(totals.shape[1]):
        total, known = 0.0, 0
        for index in range(count):
            weight = table[np.uint64(rows[index]), np.uint64(first_column + column)]
            # Masking the bits of a NaN avoids a branch that could not be predicted.
            is_known = weight == weight
            total += float(np.int32(np.float32(weight).view(np.int32) & -np.int32(is_known)).view(np.float32))
            known += is_known
        totals[text, column, 0] += total
        totals[text, column, 1] += known


@kernel
def _probabilities(totals: _Sums, first_column: int, end_column: int) -> _Floats:
    scores = np.empty(len(totals), np.float32)
    for text in range(len(totals)):
        others = 0.0
        for column in range(first_column, end_column):
            others += np.exp(totals[text, column, 0] / totals[text, column, 1])
        # The library adds 1e-5 before it takes a logarithm, and the thresholds include it.
        scores[text] = 1 / (1 + others) + 1e-5
    return scores
