"""BERT's model: the longest token that fits, again and again."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from riffle.annotators.tokens.encoded import UNFIT, Ids
from riffle.annotators.tokens.fast.config import ModelConfig, require
from riffle.annotators.tokens.fast.spans import Bytes, Places
from riffle.annotators.tokens.fast.tables import ROOT, Table, build_trie, longest_token
from riffle.annotators.tokens.fast.word_cache import EncodeWords
from riffle.kernels.jit import kernel


def load_wordpiece(model: ModelConfig, ids: Mapping[str, int]) -> EncodeWords:
    prefix, longest = model.continuing_subword_prefix, model.max_input_chars_per_word
    require(prefix is not None and longest)
    later = {token.removeprefix(prefix or ""): id for token, id in ids.items() if token.startswith(prefix or "")}
    unknown = ids.get(model.unk_token or "", UNFIT)
    return partial(_encode, build_trie(ids, ids.values()), build_trie(later, later.values()), unknown, longest or 0)


@kernel
def _encode(first: Table, later: Table, unknown: int, longest: int, data: Bytes, offsets: Places) -> tuple[Ids, Places]:
    ids, edges = np.empty(offsets[-1], np.uint32), np.zeros(len(offsets), np.int64)
    count = 0
    for word in range(len(offsets) - 1):
        at, end, characters = offsets[word], offsets[word + 1], 0
        for byte in range(at, end):
            characters += data[byte] & 0xC0 != 0x80
        id, at = longest_token(first, ROOT, data, at, end) if characters <= longest else (-1, at)
        while id >= 0:
            ids[count], count = id, count + 1
            id, at = longest_token(later, ROOT, data, at, end)
        if at < end:
            ids[edges[word]], count = unknown, edges[word] + 1
        edges[word + 1] = count
    return ids[:count], edges
