"""A map from integers to integers for kernels, and a trie of tokens that is stored in one."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.tokens.fast.spans import Bytes, Places
from riffle.kernels.buffers import value_bytes
from riffle.kernels.hashing import ODD
from riffle.kernels.jit import helper, kernel

Table = NDArray[np.int64]
"""Rows of a key and a value. Neither is negative, but in a free row."""

ROOT = 0
"""The node of a trie that stands for no bytes."""

LOW_HALF = 0xFFFFFFFF


def empty_table(keys: int) -> Table:
    return np.full((1 << (keys * 3 // 2 + 1).bit_length(), 2), -1, np.int64)


@helper
def row_of(table: Table, key: int) -> int:
    """The row that has the key, or else the free one that would."""
    last = len(table) - 1
    row = np.int64((np.uint64(key) * ODD) >> np.uint64(32)) & last
    while table[row, 0] != key and table[row, 0] >= 0:
        row = (row + 1) & last
    return row  # type: ignore[return-value]


@helper
def follow(trie: Table, node: int, byte: int) -> tuple[int, int]:
    """The next node, or -1; and the value of the token that ends there, or -1."""
    value = trie[row_of(trie, node << 8 | byte), 1]
    return value >> 32, (value & LOW_HALF) - 1


@helper
def longest_token(trie: Table, node: int, data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Its value and its end; or -1 and `start`."""
    found, stop = -1, start
    for at in range(start, end):
        node, value = follow(trie, node, data[at])
        if node < 0:
            break
        if value >= 0:
            found, stop = value, at + 1
    return found, stop


def build_trie(tokens: Iterable[str], values: Iterable[int]) -> Table:
    """Of two equal tokens, the later counts."""
    texts = pa.array(tokens, pa.large_string())
    data, offsets = value_bytes(texts)
    numbers = np.fromiter(values, np.int64, len(texts))
    # Most bytes are shared with other tokens, and a smaller table is faster.
    trie = empty_table(min(2 * len(texts), int(offsets[-1])))
    while not _insert_tokens(trie, data, offsets, numbers):
        trie = empty_table(len(trie))
    return trie


@kernel
def _insert_tokens(trie: Table, data: Bytes, offsets: Places, values: NDArray[np.int64]) -> bool:
    """False if the table is too small."""
    nodes = 1
    for token in range(len(values)):
        node, row = ROOT, -1
        for at in range(offsets[token], offsets[token + 1]):
            row = row_of(trie, node << 8 | data[at])
            if trie[row, 0] < 0:
                if 3 * nodes > 2 * len(trie):
                    return False
                trie[row, 0], trie[row, 1] = node << 8 | data[at], nodes << 32
                nodes += 1
            node = trie[row, 1] >> 32
        if row >= 0:
            trie[row, 1] = node << 32 | values[token] + 1
    return True
