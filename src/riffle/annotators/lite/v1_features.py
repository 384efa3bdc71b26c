"""The features of `lite-v1`, and its score. Its weights depend on every value here."""

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.lite.v1 import LiteModel
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import as_int

WORD_BUCKETS = 1 << 17
PAIR_BUCKETS = 1 << 18
STATISTICS = 10
# The classifier that this one imitates reads only the start of a page too.
MOST_TOKENS = 1024
_MOST_BYTES = 1 << 14
ROOM = MOST_TOKENS + 1
"""The length of each row of `terms`."""

_LOWER = np.frombuffer(bytes(range(256)).lower(), np.uint8).astype(np.uint64)
# Curly quotes, dashes and bullets are three bytes that begin with this one.
_WIDE_MARK = 0xE2
_BETWEEN, _IN_WORD, _TWO_TO_GO, _ONE_TO_GO = range(0, 1024, 256)
_STATE, _BEGINS, _IS_SPACE = 768, 1, 2


def _step(state: int, byte: int) -> int:
    """The next state, and whether the byte begins a token or belongs to none."""
    if state in (_TWO_TO_GO, _ONE_TO_GO):
        return _ONE_TO_GO if state == _TWO_TO_GO else _BETWEEN
    if byte <= 32:
        return _BETWEEN | _IS_SPACE
    if byte == _WIDE_MARK:
        return _TWO_TO_GO | _BEGINS
    return _IN_WORD | (state != _IN_WORD) if byte > 127 or chr(byte).isalnum() else _BETWEEN | _BEGINS


_STEPS = np.array([_step(index & _STATE, index & 255) for index in range(1024)], np.int64)
_TERM_FREQUENCY = np.concatenate(([0.0], 1 + np.log(np.arange(1, MOST_TOKENS + 1))))
_ODD = np.uint64(0x9E3779B97F4A7C15)


@inline
def _bucket(token: np.uint64, buckets: int) -> int:
    return as_int(((token ^ token >> np.uint64(32)) * _ODD) >> np.uint64(40)) & (buckets - 1)


@inline
def _extract(text: NDArray[np.uint8], terms: NDArray[np.int64], statistics: NDArray[np.float64]) -> int:
    """Fill in the buckets of words (`terms[0]`) and of pairs (`terms[1]`), and return how many of each.

    A word is a run of letters and digits, in lower case, or one punctuation mark.
    """
    # Byte by byte and without branches, as no processor can foretell where a word ends.
    end = min(len(text), _MOST_BYTES)
    at = tokens = state = size = 0
    token = np.uint64(0)
    while at < end:
        byte = text[at]
        step = _STEPS[as_int(np.uint64(state + byte))]
        state, begins, is_space = step & _STATE, step & _BEGINS, step & _IS_SPACE
        if tokens + begins > MOST_TOKENS or (tokens == MOST_TOKENS and is_space):
            break
        tokens += begins
        longer = ((np.uint64(1) if begins else token) + _LOWER[byte]) * _ODD
        token = token if is_space else longer
        size = (0 if begins else size) + (state == _IN_WORD)
        terms[0, np.uint64(tokens)], terms[1, np.uint64(tokens)] = as_int(token), size
        at += 1

    words = letters = long_words = 0
    previous = np.uint64(0)
    for index in range(tokens):
        token, size = np.uint64(terms[0, index + 1]), terms[1, index + 1]
        words, letters, long_words = words + (size > 0), letters + size, long_words + (size >= 8)
        terms[0, index] = _bucket(token, WORD_BUCKETS)
        terms[1, index] = WORD_BUCKETS + _bucket((previous >> np.uint64(7)) * _ODD + token, PAIR_BUCKETS)
        previous = token

    capitals = digits = lines = stops = 0
    for byte in text[:at]:
        capitals += (byte >= 65) & (byte <= 90)
        digits += (byte >= 48) & (byte <= 57)
        lines += byte == 10
        stops += byte == 46
    length, per_word, per_byte = np.log1p(len(text)), 1 / max(words, 1), 1 / max(at, 1)
    statistics[0], statistics[1], statistics[2] = length, min(length, 6.8), min(length, 7.8)
    statistics[3], statistics[4] = letters * per_word, long_words * per_word
    statistics[5], statistics[6] = capitals * per_byte, digits * per_byte
    statistics[7], statistics[8], statistics[9] = lines * per_word, stops * per_word, words / max(tokens, 1)
    return tokens


def score(model: LiteModel, data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> NDArray[np.float32]:
    return _score(data, offsets, model.terms, model.statistics, float(model.bias))


@kernel
def _score(
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    term_weights: NDArray[np.float32],
    statistic_weights: NDArray[np.float64],
    bias: float,
) -> NDArray[np.float32]:
    scores = np.zeros(len(offsets) - 1, np.float32)
    terms, statistics = np.zeros((2, ROOM), np.int64), np.zeros(STATISTICS)
    counts = np.zeros(WORD_BUCKETS + PAIR_BUCKETS, np.uint16)
    for row in range(len(scores)):
        tokens = _extract(data[offsets[row] : offsets[row + 1]], terms, statistics)
        if tokens == 0:
            continue  # A blank page teaches nothing, and the training data has none to say so.
        total = bias
        for kind in range(2):
            for index in range(tokens):
                counts[terms[kind, index]] += 1
            product = squares = 0.0
            for index in range(tokens):
                term = terms[kind, index]
                value = _TERM_FREQUENCY[counts[term]] * term_weights[term, 1]
                counts[term] = 0  # Its later occurrences add nothing.
                product += value * term_weights[term, 0]
                squares += value * value
            total += product / np.sqrt(squares) if squares else 0.0
        for index in range(STATISTICS):
            lowest, highest = statistic_weights[index, 1], statistic_weights[index, 2]
            total += statistic_weights[index, 0] * min(max(statistics[index], lowest), highest)
        scores[row] = total
    return scores
