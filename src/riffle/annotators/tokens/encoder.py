"""Encode with gigatoken where it is known to give the ids of `tokenizers`, and with that elsewhere."""

import re
import sys
from collections.abc import Collection
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.base import text_buffers
from riffle.annotators.models.files import ModelFile
from riffle.annotators.tokens.characters import have_other_characters
from riffle.annotators.tokens.encoded import Encoded, Ids
from riffle.annotators.tokens.fast import FastTokenizer, load_fast
from riffle.annotators.tokens.long_texts import LONG_BYTES, parts_of
from riffle.annotators.tokens.reference import load_batch_encoder, load_reference, token_ids, vocabulary_size

# Each takes an array of its own for a moment.
_TEXTS_AT_ONCE = 1 << 14
_PROBES = [
    "",
    " ",
    "Hello, world! It's 2024; we'll pay $1,234.50 (or 99%) at https://example.com/a_b?c=d.",
    "  two  spaces\n\n\tand\r\nline ends \u00a0\u2003\u2028\x0b\x0c\x1c\x85 \x00 trailing   ",
    "DON'T I'VE 'tis ''s naïve café e\u0301 Straße Привет ١٢٣ שלום नमस्ते 你好，世界。 한국어 👩\u200d🔬 ½ x²",
    "a" * 300 + " " + "1234567890" * 20 + "=" * 100,
    "  1\n\n2   ½ 3's",
]


class TokenEncoder:
    """Adds no special tokens.

    `skips_offsets` makes `tokenizers` a quarter faster, through its batch interface. That starts a thread for each
    core, unless TOKENIZERS_PARALLELISM is false. Making the encoder starts none, so a fork may follow.

    Where a text spells one of `plain`, that is encoded as any other characters are.
    """

    def __init__(self, model: ModelFile, *, skips_offsets: bool = False, plain: Collection[str] = ()) -> None:
        self._reference = load_reference(model, spells_special=bool(plain))
        self._batch = load_batch_encoder(model, spells_special=bool(plain)) if skips_offsets else None
        self._plain = {token_ids(model)[token]: token for token in plain}
        self._is_plain = np.zeros(vocabulary_size(model) if plain else 0, np.bool_)
        self._is_plain[list(self._plain)] = True
        self._fast = load_fast(model)
        if self._fast:
            added = [f"a{token} {token}\n{token}b" for token in self._fast.added_tokens if token not in plain]
            self._fast = self._fast if all(self._agree(self._fast, _PROBES + added)) else None
        # The two libraries may know different versions of Unicode, and so disagree on what is a letter.
        self._agreed = np.zeros(sys.maxunicode + 1, np.bool_)
        self._tried: set[str] = set()

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(self, texts: pa.Array) -> Encoded:
        """`texts` are large strings without nulls."""
        if len(texts) > _TEXTS_AT_ONCE:
            some = [self.encode(texts[at : at + _TEXTS_AT_ONCE]) for at in range(0, len(texts), _TEXTS_AT_ONCE)]
            return Encoded(np.concatenate([one.ids for one in some]), np.concatenate([one.lengths for one in some]))
        is_long = np.diff(text_buffers(texts)[1]) > LONG_BYTES
        if not is_long.any():
            return self._encode_whole(texts)
        short = iter(self._encode_whole(texts.filter(~is_long)).by_text())
        return Encoded.of(
            [self._encode_in_parts(texts[row].as_py()) if long else next(short) for row, long in enumerate(is_long)]
        )

    def _encode_in_parts(self, text: str) -> Ids:
        parts = parts_of(text, self._reference_ids)
        return np.concatenate([self._encode_whole(pa.array([part], pa.large_string())).ids for part in parts])

    def _encode_whole(self, texts: pa.Array) -> Encoded:
        if self._fast is None:
            return Encoded.of([self._encode_slowly(text) for text in texts.to_pylist()])
        encoded, is_unfit = self._fast.encode(texts)
        # An unfit text may have ids beyond the vocabulary.
        if self._plain and len(spelled := np.flatnonzero(self._is_plain.take(encoded.ids, mode="clip"))):
            is_unfit[np.searchsorted(np.cumsum(encoded.lengths), spelled, side="right")] = True
        rows = np.union1d(np.flatnonzero(is_unfit), self._disputed(self._fast, texts)).tolist()
        return encoded.replacing({row: self._encode_slowly(texts[row].as_py()) for row in rows})

    def _encode_slowly(self, text: str) -> Ids:
        ids = np.array(self._batch([text])[0] if self._batch else self._reference_ids(text), np.uint32)
        # A vocabulary may have the token as an ordinary piece too. The unknown token also comes without being spelled.
        left = [self._plain[id] for id in set(ids[self._is_plain[ids]].tolist())] if self._plain else []
        if spelled := [re.escape(token) for token in left if token in text and len(token) > 1]:
            cuts = [0, *(found.start() + 1 for found in re.finditer("|".join(spelled), text)), len(text)]
            return np.concatenate([self._encode_slowly(text[start:end]) for start, end in pairwise(cuts)])
        return ids

    def _reference_ids(self, text: str) -> list[int]:
        return list(self._reference(text, False).ids)

    def _disputed(self, fast: FastTokenizer, texts: pa.Array) -> NDArray[np.intp]:
        """The texts with a character that the libraries split differently. Each is tried when first met."""
        rows = np.flatnonzero(have_other_characters(*text_buffers(texts), self._agreed))
        if not len(rows):
            return rows
        doubtful = texts.take(rows)
        new = list(set().union(*doubtful.to_pylist()) - self._tried)
        self._agreed[[ord(c) for c in new]] = self._agree(fast, [f"a{c}'s {c}1. {c} 1{c}'s  {c}" for c in new])
        self._tried.update(new)
        return rows[have_other_characters(*text_buffers(doubtful), self._agreed)]

    def _agree(self, fast: FastTokenizer, texts: list[str]) -> list[bool]:
        encoded, is_unfit = fast.encode(pa.array(texts, pa.large_string()))
        found = zip(texts, encoded.by_text(), is_unfit.tolist(), strict=True)
        return [not unfit and ids.tolist() == self._reference_ids(text) for text, ids, unfit in found]
