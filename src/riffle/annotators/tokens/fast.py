"""gigatoken, for the kinds of tokenizer on which the tests compare it with `tokenizers`."""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.models.files import ModelFile
from riffle.annotators.tokens.digits import DigitSplitter
from riffle.annotators.tokens.encoded import Encoded
from riffle.annotators.tokens.reference import vocabulary_size

# gigatoken remembers every distinct word, so it is loaded afresh before they pass a few hundred megabytes.
# Rare words take many tokens, so the tokens beyond one for each five bytes stand in for their number.
_RARE_TOKENS_BEFORE_RELOAD = 10_000_000
_SINGLE_DIGITS = {"type": "Digits", "individual_digits": True}


class FastTokenizer:
    def __init__(self, config: bytes, added_tokens: list[str], digits: DigitSplitter | None) -> None:
        self._config, self.added_tokens, self._digits = config, added_tokens, digits
        self._reload()

    def encode(self, texts: pa.Array) -> tuple[Encoded, NDArray[np.bool_]]:
        """The ids, and for each text whether they are not to be used."""
        if self._digits is None:
            return self._encode(texts.view(pa.large_binary())), np.zeros(len(texts), np.bool_)
        return self._digits.around(self._encode, texts)

    def _encode(self, texts: pa.Array) -> Encoded:
        if self._rare_tokens > _RARE_TOKENS_BEFORE_RELOAD:
            self._reload()
        encoded = Encoded.of(list(map(self._backend.encode, texts.to_pylist())))
        tokens, size = len(encoded.ids), texts.nbytes - 8 * len(texts)
        # Short words that never recur, such as ids, take the most memory for their tokens.
        self._rare_tokens += max(tokens - size // 5, size // 100) + 8 * max(tokens - size // 3, 0)
        return encoded

    def _reload(self) -> None:
        import gigatoken

        self._backend: Any = None  # Freed before the next is made.
        self._backend, self._rare_tokens = gigatoken.Tokenizer.from_json(self._config).backend, 0


def load_fast(model: ModelFile) -> FastTokenizer | None:
    stored = model.path.read_bytes()
    config = msgspec.json.decode(stored, type=_Config)
    if not config.is_like_gpt2():
        return None
    digits = DigitSplitter(stored, vocabulary_size(model)) if config.splits_digits else None
    try:
        return FastTokenizer(digits.config if digits else stored, [t.content for t in config.added_tokens], digits)
    except (ValueError, RuntimeError):
        return None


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

    @property
    def splits_digits(self) -> bool:
        """Whether each digit is set apart before the words are split, as in SmolLM2."""
        steps = (self.pre_tokenizer or {}).get("pretokenizers", ())
        return len(steps) == 2 and steps[0] == _SINGLE_DIGITS

    def is_like_gpt2(self) -> bool:
        """Plain byte-level BPE with GPT-2's word splitting."""
        split, model = self.pre_tokenizer or {}, self.model
        split = split["pretokenizers"][1] if self.splits_digits else split
        return (
            self.normalizer is None
            and (split.get("type"), split.get("add_prefix_space"), split.get("use_regex", True))
            == ("ByteLevel", False, True)
            and len(model.merges) > 0
            and not (model.dropout or model.continuing_subword_prefix or model.end_of_word_suffix)
            and not (model.ignore_merges or model.byte_fallback)
            and not any(token.single_word or token.lstrip or token.rstrip for token in self.added_tokens)
        )
