"""The model of T5 and XLM-RoBERTa: the tokens whose scores have the highest sum."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.tokens.encoded import UNFIT, Ids
from riffle.annotators.tokens.fast.config import ModelConfig, require
from riffle.annotators.tokens.fast.spans import Bytes, Places
from riffle.annotators.tokens.fast.tables import ROOT, Table, build_trie, follow
from riffle.annotators.tokens.fast.word_cache import EncodeWords
from riffle.kernels.jit import kernel

_UNKNOWN_PENALTY = 10.0


def load_unigram(model: ModelConfig, pieces: Sequence[tuple[str, float]]) -> EncodeWords:
    scores = np.array([score for _, score in pieces], np.float64)
    # With others, a run of unknown characters could outscore a token that spells it.
    require(len(scores) and scores.max() <= 0)
    trie = build_trie([token for token, _ in pieces], range(len(pieces)))
    unknown = UNFIT if model.unk_id is None else model.unk_id
    return partial(_encode, trie, scores, unknown, UNFIT if model.byte_fallback else unknown, scores.min())


@kernel
def _encode(
    trie: Table, scores: NDArray[np.float64], unknown: int, shown: int, lowest: float, data: Bytes, offsets: Places
) -> tuple[Ids, Places]:
    """A run of `unknown` becomes one `shown`. Sums are made in the order of `tokenizers`, and the first best wins."""
    ids, edges = np.empty(offsets[-1], np.uint32), np.zeros(len(offsets), np.int64)
    longest = count = 0
    for word in range(len(offsets) - 1):
        longest = max(longest, offsets[word + 1] - offsets[word])
    # For each place in a word: the best sum up to there, and the start and id of its last token.
    best, starts, last = np.empty(longest + 1), np.empty(longest + 1, np.int64), np.empty(longest + 1, np.int64)
    for word in range(len(offsets) - 1):
        first, size = offsets[word], offsets[word + 1] - offsets[word]
        for at in range(size + 1):
            best[at] = -np.inf
        best[0], start = 0.0, 0
        while start < size:
            lead, node, is_known = data[first + start], ROOT, False
            after = start + 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
            for end in range(start + 1, size + 1):
                node, id = follow(trie, node, data[first + end - 1])
                if node < 0:
                    break
                if id >= 0:
                    is_known |= end == after
                    if scores[id] + best[start] > best[end]:
                        best[end], starts[end], last[end] = scores[id] + best[start], start, id
            if not is_known and lowest - _UNKNOWN_PENALTY + best[start] > best[after]:
                best[after], starts[after], last[after] = lowest - _UNKNOWN_PENALTY + best[start], start, unknown
            start = after
        end, following = size, -1
        while end:
            if last[end] != unknown or following != unknown:
                ids[count], count = shown if last[end] == unknown else last[end], count + 1
            end, following = starts[end], last[end]
        for step in range((count - edges[word]) // 2):
            left, right = edges[word] + step, count - 1 - step
            ids[left], ids[right] = ids[right], ids[left]
        edges[word + 1] = count
    return ids[:count], edges
