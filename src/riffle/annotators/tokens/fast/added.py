"""Take the added tokens out of texts, and put their ids between those of the rest."""

from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.tokens.encoded import Encoded, EncodeTexts
from riffle.annotators.tokens.fast.config import require
from riffle.annotators.tokens.fast.spans import Bytes, Places, cut_out
from riffle.annotators.tokens.fast.tables import ROOT, Table, build_trie, longest_token
from riffle.kernels.buffers import value_bytes
from riffle.kernels.jit import kernel
from riffle.kernels.operations import LANES, as_int, lanes_equal, lowest_bit

PLAIN = -1
"""In place of an id: the token is plain text. As in `tokenizers`, it still hides those that overlap it."""

_FARTHEST_SIGN = 7


def around_added(tokens: Sequence[tuple[str, int]], encode: EncodeTexts) -> EncodeTexts:
    """`tokens` are spellings and ids. The leftmost is taken, and of those the longest."""
    ids: Mapping[str, int] = dict(tokens)
    require(len(ids) == len(tokens) and all(ids))
    if not ids:
        return encode
    trie, numbers = build_trie(ids, range(len(ids))), np.array(list(ids.values()), np.int64)
    signs = _signs(sorted(token.encode() for token in ids))

    def encode_around(texts: pa.Array) -> Encoded:
        data, offsets = value_bytes(texts)
        rows, starts, ends, found = _find_tokens(data, offsets, trie, signs, numbers).T
        if not len(rows):
            return encode(texts)
        before, after = np.insert(offsets[:-1], rows + 1, ends), np.insert(offsets[1:], rows, starts)
        between = encode(cut_out(data, before, after))
        edges = np.concatenate([[0], np.cumsum(between.lengths)])
        joined = np.insert(between.ids, edges[rows + np.arange(len(rows)) + 1], found.astype(np.uint32))
        earlier = np.searchsorted(rows, np.arange(len(offsets)))
        return Encoded(joined, np.diff(edges[np.arange(len(offsets)) + earlier] + earlier))

    return encode_around


def _signs(tokens: list[bytes]) -> NDArray[np.int64]:
    """For the tokens of each first byte: that, and the distance and value of the last byte that they all share."""
    signs = []
    for first, own in groupby(tokens, lambda token: token[0]):
        shared = list(takewhile(lambda column: len(set(column)) == 1, zip(*own, strict=False)))[: _FARTHEST_SIGN + 1]
        signs.append((first, len(shared) - 1, shared[-1][0]))
    return np.array(signs, np.int64)


@kernel
def _find_tokens(
    data: Bytes, offsets: Places, trie: Table, signs: NDArray[np.int64], ids: NDArray[np.int64]
) -> NDArray[np.int64]:
    """For each: its text, start, end and id."""
    found, count = np.empty((64, 4), np.int64), 0
    base = as_int(data.ctypes.data)
    for row in range(len(offsets) - 1):
        free, end = offsets[row], offsets[row + 1]
        for at in range(offsets[row], end, LANES):
            candidates = 0
            if at + LANES + _FARTHEST_SIGN > offsets[-1]:
                candidates = (1 << LANES) - 1
            else:
                for index in range(len(signs)):
                    first, distance, later = signs[index, 0], signs[index, 1], signs[index, 2]
                    candidates |= lanes_equal(base + at, first) & lanes_equal(base + at + distance, later)
            candidates &= (1 << min(end - at, LANES)) - 1
            while candidates:
                start = at + lowest_bit(candidates)
                candidates &= candidates - 1
                if start < free:
                    continue
                token, free = longest_token(trie, ROOT, data, start, end)
                if token >= 0 and ids[token] != PLAIN:
                    if count == len(found):
                        found = np.concatenate((found, found))
                    found[count, 0], found[count, 1], found[count, 2], found[count, 3] = row, start, free, ids[token]
                    count += 1
    return found[:count]
