"""What a trained scorer sees of a text, in any script. Stored models depend on every value here."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import value_bytes
from riffle.kernels.characters import TABLED, of_category, read_character, within, without_spaces
from riffle.kernels.hashing import ODD, mixed
from riffle.kernels.jit import helper, kernel
from riffle.kernels.operations import as_int

KINDS = 3
"""Tokens, pairs of them, and stems. A token is a word in lower case, or one mark or character of a spaceless script."""
BUCKET_BITS = 18
BUCKETS = KINDS << BUCKET_BITS
COUNT_BITS = 12
STATISTICS = 8

_MOST_TOKENS = 2048
_MOST_BYTES = 1 << 15
_STEM_LETTERS = 5
_SPACE, _IN_WORD, _ALONE, _ROLE = 0, 1, 2, 3
_CAPITAL, _DIGIT, _SYLLABLE = 4, 8, 16
_FLAG_BITS = 5


@dataclass(frozen=True)
class Terms:
    """Of some texts. A blank one has none."""

    counted: NDArray[np.uint32]
    """Each distinct term of a text: its bucket, then its count in the lowest bits."""
    offsets: NDArray[np.int64]
    statistics: NDArray[np.float32]

    @classmethod
    def of(cls, texts: pa.Array) -> "Terms":
        return cls(*_extract(*value_bytes(texts), _characters()))

    @property
    def is_blank(self) -> NDArray[np.bool_]:
        return np.diff(self.offsets) == 0


@functools.cache
def _characters() -> NDArray[np.int32]:
    """For each code point, that of its lower case, then its role and flags."""
    lower = np.array([ord(chr(code).lower()[0]) for code in range(TABLED)])
    role = np.where(of_category("L", "M", "N") & ~without_spaces(), _IN_WORD, _ALONE) * ~of_category("Z", "Cc", "Cf")
    flags = _CAPITAL * of_category("Lu") | _DIGIT * of_category("Nd") | _SYLLABLE * within((0xAC00, 0xD7A4))
    return (lower << _FLAG_BITS | flags | role).astype(np.int32)


@helper
def _bucket(kind: int, state: np.uint64) -> int:
    return kind << BUCKET_BITS | as_int(mixed(state, ODD) >> np.uint64(64 - BUCKET_BITS))


@helper
def _read(at: int, end: int, characters: NDArray[np.int32], found: NDArray[np.int32], sums: NDArray[np.int64]) -> int:
    """Put the buckets of each token into `found`, and return how many there are."""
    tokens = words = letters = long_words = capitals = digits = lines = read = 0
    previous = pair = np.uint64(0)
    while at < end and tokens < _MOST_TOKENS:
        code, size = read_character(at)
        entry, at, read = characters[code], at + size, read + 1
        lines += code == 10
        if entry & _ROLE == _SPACE:
            continue
        token = stem = mixed(ODD, np.uint64(entry >> _FLAG_BITS))
        if entry & _ROLE == _IN_WORD:
            length = 0
            while True:
                capitals, digits = capitals + (entry & _CAPITAL > 0), digits + (entry & _DIGIT > 0)
                stem = token if length < _STEM_LETTERS else stem
                length += 3 if entry & _SYLLABLE else 1
                if at >= end:
                    break
                code, size = read_character(at)
                entry = characters[code]
                if entry & _ROLE != _IN_WORD:
                    break
                token, at, read = mixed(token, np.uint64(entry >> _FLAG_BITS)), at + size, read + 1
            words, letters, long_words = words + 1, letters + length, long_words + (length >= 8)
        elif size > 2:  # Three characters in a row are the nearest to a word that a spaceless script has.
            stem = mixed(pair, token)
        pair, previous = mixed(previous * ODD, token), token
        found[tokens, 0], found[tokens, 1], found[tokens, 2] = _bucket(0, token), _bucket(1, pair), _bucket(2, stem)
        tokens += 1
    sums[0], sums[1], sums[2], sums[3] = words, letters, long_words, lines
    sums[4], sums[5], sums[6] = capitals, digits, read
    return tokens


@kernel
def _extract(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], characters: NDArray[np.int32]
) -> tuple[NDArray[np.uint32], NDArray[np.int64], NDArray[np.float32]]:
    rows, base, room = len(offsets) - 1, as_int(data.ctypes.data), 0
    for row in range(rows):
        room += KINDS * min(offsets[row + 1] - offsets[row], _MOST_TOKENS)
    counted, ends = np.empty(room + 1, np.uint32), np.zeros(rows + 1, np.int64)
    statistics, sums = np.zeros((rows, STATISTICS), np.float32), np.zeros(7, np.int64)
    found, counts = np.empty((_MOST_TOKENS, KINDS), np.int32), np.zeros(BUCKETS, np.uint16)
    for row in range(rows):
        start, size = base + offsets[row], offsets[row + 1] - offsets[row]
        tokens, total = _read(start, start + min(size, _MOST_BYTES), characters, found, sums), ends[row]
        for kind in range(KINDS):
            first = total
            for token in range(tokens):
                bucket = np.uint64(found[token, kind])
                counted[np.uint64(total)] = bucket
                total += counts[bucket] == 0
                counts[bucket] += 1
            for place in range(first, total):
                bucket = np.uint64(counted[place])
                counted[place] = bucket << np.uint64(COUNT_BITS) | counts[bucket]
                counts[bucket] = 0
        ends[row + 1] = total
        own, per_word, per_token, per_character = statistics[row], max(sums[0], 1), max(tokens, 1), max(sums[6], 1)
        own[0], own[1], own[2], own[3] = np.log1p(size), sums[0] / per_token, sums[1] / per_word, sums[2] / per_word
        own[4], own[5], own[6] = sums[3] / per_token, sums[4] / per_character, sums[5] / per_character
        own[7] = 1 / np.sqrt(per_token)
    return counted[: ends[rows]], ends, statistics
