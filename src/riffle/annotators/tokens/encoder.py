"""Encode on the fast path where it is known to give the ids of `tokenizers`, and with that elsewhere."""

import re
from collections.abc import Callable, Collection, Iterator
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.models.files import ModelFile
from riffle.annotators.tokens.encoded import UNFIT, Encoded, EncodeTexts, Ids
from riffle.annotators.tokens.fast.tokenizer import load_fast
from riffle.annotators.tokens.reference import load_batch_encoder, load_reference, token_ids, vocabulary_size
from riffle.kernels.buffers import value_bytes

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
LONG_BYTES = 1 << 20

_PART_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 512
_TRIES = 8
_END_OF_WORD = re.compile(r"(?<=\w)[ \n,，。]")

Encode = Callable[[str], list[int]]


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
        self._fast = load_fast(model, spells_special=bool(plain))
        if self._fast and not self._agrees(self._fast):
            self._fast = None

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def encode(self, texts: pa.Array) -> Encoded:
        """`texts` are large strings without nulls."""
        if len(texts) > _TEXTS_AT_ONCE:
            starts = range(0, len(texts), _TEXTS_AT_ONCE)
            return Encoded.joined([self.encode(texts[at : at + _TEXTS_AT_ONCE]) for at in starts])
        is_long = np.diff(value_bytes(texts)[1]) > LONG_BYTES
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
        encoded = self._fast(texts)
        rows = set(encoded.rows_where(encoded.ids == UNFIT))
        if self._plain and (doubtful := encoded.rows_where(self._is_plain.take(encoded.ids, mode="clip"))):
            ids = encoded.by_text()
            rows |= {row for row in doubtful if row not in rows and self._spelled(texts[row].as_py(), ids[row])}
        return encoded.replacing({row: self._encode_slowly(texts[row].as_py()) for row in rows})

    def _encode_slowly(self, text: str) -> Ids:
        ids = np.array(self._batch([text])[0] if self._batch else self._reference_ids(text), np.uint32)
        if spelled := "|".join(map(re.escape, self._spelled(text, ids))):
            cuts = [0, *(found.start() + 1 for found in re.finditer(spelled, text)), len(text)]
            return np.concatenate([self._encode_slowly(text[start:end]) for start, end in pairwise(cuts)])
        return ids

    def _spelled(self, text: str, ids: Ids) -> list[str]:
        """A vocabulary may have a plain token as an ordinary piece too. The unknown token also comes unspelled."""
        left = [self._plain[id] for id in set(ids[self._is_plain[ids]].tolist())] if self._plain else []
        return [token for token in left if token in text and len(token) > 1]

    def _reference_ids(self, text: str) -> list[int]:
        return list(self._reference(text, False).ids)

    def _agrees(self, fast: EncodeTexts) -> bool:
        """A guard against a release of either library that the tests have not seen."""
        found = zip(_PROBES, fast(pa.array(_PROBES, pa.large_string())).by_text(), strict=True)
        return all(UNFIT in ids or ids.tolist() == self._reference_ids(text) for text, ids in found)


class TokenCounter(TokenEncoder):
    """The length of each text's default encoding."""

    def __init__(self, model: ModelFile, plain: Collection[str] = ()) -> None:
        super().__init__(model, plain=plain)
        self._special_tokens = len(load_reference(model)("", True))

    def count(self, texts: pa.Array) -> NDArray[np.int64]:
        return self.encode(texts).lengths + self._special_tokens


def parts_of(text: str, encode: Encode) -> Iterator[str]:
    """Texts whose ids, joined, are those of `text`. A stretch in which no word ends stays whole.

    `tokenizers` needs over a hundred times a text's size in memory.
    """
    start = 0
    for near in range(_PART_CHARACTERS, len(text) - _PART_CHARACTERS // 2, _PART_CHARACTERS):
        if cut := _find_cut(text, near, encode):
            yield text[start : cut[0]]
            start = cut[1]
    yield text[start:]


def _find_cut(text: str, near: int, encode: Encode) -> tuple[int, int] | None:
    """Where one part ends and the next begins, as tried on the text around that place."""
    for found in islice(_END_OF_WORD.finditer(text, near, near + _PART_CHARACTERS // 4), _TRIES):
        end = found.start()
        first, last = end - _CONTEXT_CHARACTERS, end + _CONTEXT_CHARACTERS
        whole, before = encode(text[first:last]), encode(text[first:end])
        # Some tokenizers put a space before every text, which then stands for the one that is left out.
        for start in (end, end + 1) if found[0] == " " else (end,):
            if before + encode(text[start:last]) == whole:
                return end, start
    return None
