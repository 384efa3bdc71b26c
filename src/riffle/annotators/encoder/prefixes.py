"""Tokenize only the start of a long text, with the ids that all of it would give."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.encoder.checkpoint import read_json
from riffle.annotators.models.files import ModelFile
from riffle.annotators.tokens.reference import load_batch_encoder, special_ids

Ids = NDArray[np.int64]

# A little above English prose, so that few texts need a second try.
_CHARACTERS_PER_TOKEN = 5.5


class PrefixTokenizer:
    def __init__(self, model: ModelFile) -> None:
        self._encode = load_batch_encoder(model)
        self._before, self._after = (np.array(ids, np.int64) for ids in special_ids(model))
        self._boundary = _boundary(read_json(model.path))

    def starts(self, texts: list[str], tokens: int) -> list[Ids]:
        """The first `tokens` ids of each text, without special tokens."""
        found: dict[int, Ids] = {}
        length = int(tokens * _CHARACTERS_PER_TOKEN)
        while waiting := [row for row in range(len(texts)) if row not in found]:
            prefixes = [self._prefix(texts[row], length) for row in waiting]
            for row, prefix, ids in zip(waiting, prefixes, self._encode(prefixes), strict=True):
                if len(ids) >= tokens or len(prefix) == len(texts[row]):
                    found[row] = np.array(ids[:tokens], np.int64)
            length *= 2
        return [found[row] for row in range(len(texts))]

    def framed(self, ids: Ids, tokens: int) -> Ids:
        """With the special tokens, and at most `tokens` in all."""
        return np.concatenate((self._before, ids[: tokens - len(self._before) - len(self._after)], self._after))

    def _prefix(self, text: str, length: int) -> str:
        boundary = self._boundary and self._boundary.search(text, length)
        return text[: boundary.start()] if boundary else text


def _boundary(tokenizer: dict[str, Any]) -> re.Pattern[str] | None:
    """Matches where no token can reach across, whatever follows. None for a tokenizer where that is not known."""
    normalizer, splitter = tokenizer.get("normalizer") or {}, tokenizer.get("pre_tokenizer") or {}
    kinds = normalizer.get("type"), splitter.get("type")
    if kinds in (("BertNormalizer", "BertPreTokenizer"), (None, "BertPreTokenizer")):
        pattern = "[ \n\u4e00-\u9fff]" if normalizer.get("handle_chinese_chars") else "[ \n]"
    elif kinds == (None, "ByteLevel") and splitter.get("use_regex", True):
        pattern = r"(?<=\S) "
    else:
        return None
    added = tokenizer.get("added_tokens") or ()
    spans = any(
        token.get("rstrip") or token.get("single_word") or re.search(rf"{pattern}|\s", token["content"])
        for token in added
    )
    return None if spans else re.compile(pattern)
