"""Count with gigatoken where it is known to give the ids of `tokenizers`, and with that elsewhere."""

import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from riffle.annotators.base import text_buffers
from riffle.annotators.models.files import ModelFile
from riffle.annotators.tokens.characters import have_other_characters
from riffle.annotators.tokens.reference import load_reference

_PROBES = [
    "",
    " ",
    "Hello, world! It's 2024; we'll pay $1,234.50 (or 99%) at https://example.com/a_b?c=d.",
    "  two  spaces\n\n\tand\r\nline ends \u00a0\u2003\u2028\x0b\x0c\x1c\x85 \x00 trailing   ",
    "DON'T I'VE 'tis ''s naïve café e\u0301 Straße Привет ١٢٣ שלום नमस्ते 你好，世界。 한국어 👩\u200d🔬 ½ x²",
    "a" * 300 + " " + "1234567890" * 20 + "=" * 100,
]
# gigatoken remembers every distinct word, so it is loaded afresh before they pass a few hundred megabytes.
# Rare words take many tokens, so the tokens beyond one for each five bytes stand in for their number.
_RARE_TOKENS_BEFORE_RELOAD = 16_000_000


class TokenCounter:
    def __init__(self, model: ModelFile) -> None:
        self._json = model.path.read_bytes()
        self._reference = load_reference(model)
        self._special_tokens = len(self._reference("", True))
        self._fast = self._load_fast()
        self._rare_tokens = 0
        # The two libraries may know different versions of Unicode, and so disagree on what is a letter.
        self._agreed = np.zeros(sys.maxunicode + 1, np.bool_)
        self._tried: set[str] = set()

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def count(self, texts: pa.Array) -> np.typing.NDArray[np.int64]:
        fast = self._fast
        if fast is None:
            return np.array([len(self._reference(text, True)) for text in texts.to_pylist()], np.int64)
        counts = np.array([len(fast(text)) for text in texts.view(pa.large_binary()).to_pylist()], np.int64)
        for row in self._disputed(fast, texts):
            counts[row] = len(self._reference(texts[row].as_py(), False))
        self._rare_tokens += max(int(counts.sum()) - texts.nbytes // 5, texts.nbytes // 100)
        if self._rare_tokens > _RARE_TOKENS_BEFORE_RELOAD:
            self._fast, self._rare_tokens = self._load_fast(), 0
        return counts + self._special_tokens

    def _disputed(self, fast: Callable[[bytes], Any], texts: pa.Array) -> list[int]:
        """The texts with a character that the libraries split differently. Each is tried when first met."""
        rows = np.flatnonzero(have_other_characters(*text_buffers(texts), self._agreed))
        if not len(rows):
            return []
        doubtful = texts.take(rows)
        for c in set().union(*doubtful.to_pylist()) - self._tried:
            self._agreed[ord(c)] = self._agrees(fast, f"a{c}'s {c}1. {c} 1{c}'s  {c}")
            self._tried.add(c)
        return rows[have_other_characters(*text_buffers(doubtful), self._agreed)].tolist()

    def _agrees(self, fast: Callable[[bytes], Any], text: str) -> bool:
        return fast(text.encode()).tolist() == self._reference(text, False).ids

    def _load_fast(self) -> Callable[[bytes], Any] | None:
        config = msgspec.json.decode(self._json, type=_Config)
        if not config.is_like_gpt2():
            return None
        import gigatoken

        probes = _PROBES + [f"a{token.content} {token.content}\n{token.content}b" for token in config.added_tokens]
        try:
            encode = gigatoken.Tokenizer.from_json(self._json).backend.encode
            agrees = all(self._agrees(encode, text) for text in probes)
        except (ValueError, RuntimeError):
            return None
        return encode if agrees else None


class _AddedToken(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class _Model(msgspec.Struct):
    merges: msgspec.Raw = msgspec.Raw()
    dropout: float | None = None
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    ignore_merges: bool = False
    byte_fallback: bool = False


class _Config(msgspec.Struct):
    """The parts of `tokenizer.json` that decide whether the fast path is taken."""

    model: _Model
    added_tokens: list[_AddedToken] = msgspec.field(default_factory=list)
    normalizer: Any = None
    pre_tokenizer: dict[str, Any] | None = None

    def is_like_gpt2(self) -> bool:
        """Plain byte-level BPE with GPT-2's word splitting: the kind that the tests compare."""
        split, model = self.pre_tokenizer or {}, self.model
        return (
            self.normalizer is None
            and (split.get("type"), split.get("add_prefix_space"), split.get("use_regex", True))
            == ("ByteLevel", False, True)
            and len(model.merges) > 0
            and not (model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix)
            and not (model.ignore_merges or model.byte_fallback)
            and not any(token.single_word or token.lstrip or token.rstrip for token in self.added_tokens)
        )
