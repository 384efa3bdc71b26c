"""The `tokens` kind: the length of each text's default encoding, as `tokenizers` gives it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from riffle.annotators.base import Annotator, Scorer, column
from riffle.annotators.models import ModelFile
from riffle.errors import RefusedError

_PROBES = [
    "",
    " ",
    "Hello, world! It's 2024; we'll pay $1,234.50 (or 99%) at https://example.com/a_b?c=d.",
    "  two  spaces\n\n\tand\r\nline ends \u00a0\u2003\u2028\x0b\x0c\x1c\x85 \x00 trailing   ",
    "DON'T I'VE 'tis ''s naïve café e\u0301 Straße Привет ١٢٣ שלום नमस्ते 你好，世界。 한국어 👩\u200d🔬 ½ x²",
    "a" * 300 + " " + "1234567890" * 20 + "=" * 100,
]
# gigatoken remembers each distinct word, so it is loaded afresh before that could fill the memory.
_BYTES_BEFORE_RELOAD = 2 << 30


@dataclass(frozen=True, kw_only=True)
class TokensAnnotator(Annotator):
    model: ModelFile
    extra: int

    def describe(self) -> dict[str, Any]:
        return {"kind": "tokens", "model": self.model.describe(), "extra": self.extra}

    @classmethod
    def load(cls, annotators: Sequence["TokensAnnotator"]) -> Scorer:
        counters = [(annotator, TokenCounter(annotator.model)) for annotator in annotators]
        return lambda texts: [column(a.column, counter.count(texts) + a.extra) for a, counter in counters]


class TokenCounter:
    """Counts with gigatoken where that is known to give the same ids, and with `tokenizers` elsewhere."""

    def __init__(self, model: ModelFile) -> None:
        self._json = model.path.read_bytes()
        self._reference = check_tokenizer(model)
        self._special_tokens = len(self._reference("", True))
        self._fast = self._load_fast()
        self._bytes_counted = 0

    @property
    def is_fast(self) -> bool:
        return self._fast is not None

    def count(self, texts: pa.Array) -> np.typing.NDArray[np.int64]:
        if self._fast is None:
            return np.array([len(self._reference(text, True)) for text in texts.to_pylist()], np.int64)
        counts = np.array([len(self._fast(text)) for text in texts.view(pa.large_binary()).to_pylist()], np.int64)
        self._bytes_counted += texts.nbytes
        if self._bytes_counted > _BYTES_BEFORE_RELOAD:
            self._fast, self._bytes_counted = self._load_fast(), 0
        return counts + self._special_tokens

    def _load_fast(self) -> Callable[[bytes], Any] | None:
        config = msgspec.json.decode(self._json, type=_Config)
        if not config.is_like_gpt2():
            return None
        import gigatoken

        probes = _PROBES + [f"a{token.content} {token.content}\n{token.content}b" for token in config.added_tokens]
        try:
            encode = gigatoken.Tokenizer.from_json(self._json).backend.encode
            agrees = all(encode(text.encode()).tolist() == self._reference(text, False).ids for text in probes)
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


@lru_cache(maxsize=4)
def check_tokenizer(model: ModelFile) -> Callable[[str, bool], Any]:
    """Load it with `tokenizers`. Gives a function from a text, and whether to add special tokens."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(model.path))
        # A count is of the whole text, whatever limits the file stores.
        if hasattr(tokenizer, "compile"):  # From version 1.
            tokenizer.truncation = tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
    except Exception as error:  # Before version 1 the library raises the bare type.
        raise RefusedError(f"{model.path} is not a usable tokenizer ({error}). Give a tokenizer.json.") from error
    return lambda text, special: tokenizer.encode(text, add_special_tokens=special)
