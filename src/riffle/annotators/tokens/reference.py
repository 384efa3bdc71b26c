"""A tokenizer as the `tokenizers` library runs it, before or after its version 1."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec

from riffle.annotators.models.files import ModelFile
from riffle.errors import RefusedError

Encode = Callable[[str, bool], Any]
"""From a text, and whether to add special tokens, to an `Encoding`."""


@lru_cache(maxsize=4)
def _load(model: ModelFile) -> Any:
    import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(model.path))
        # All of a text is encoded, whatever limits the file stores.
        if hasattr(tokenizer, "compile"):  # From version 1.
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Exception as error:  # Before version 1 the library raises the bare type.
        raise RefusedError(f"{model.path} is not a usable tokenizer ({error}). Give a tokenizer.json.") from error
    return tokenizer


def load_reference(model: ModelFile) -> Encode:
    tokenizer = _load(model)
    return lambda text, special: tokenizer.encode(text, add_special_tokens=special)


def load_batch_encoder(model: ModelFile) -> Callable[[list[str]], list[list[int]]]:
    """Adds no special tokens. Other threads can run meanwhile."""
    tokenizer = _load(model)
    encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
    return lambda texts: [encoding.ids for encoding in encode(texts, add_special_tokens=False)]


def special_ids(model: ModelFile) -> tuple[list[int], list[int]]:
    """What the default encoding puts before and after a text."""
    encode = load_reference(model)
    bare, framed = (list(encode("a 1 b", special).ids) for special in (False, True))
    start = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
    return framed[:start], framed[start + len(bare) :]


def vocabulary_size(model: ModelFile) -> int:
    """One more than the largest id."""
    stored = _stored(model)
    vocabulary = stored.model.vocab
    largest = max(vocabulary.values(), default=0) if isinstance(vocabulary, dict) else len(vocabulary) - 1
    return max([largest, *(token.id for token in stored.added_tokens or ())]) + 1


def token_ids(model: ModelFile) -> dict[str, int]:
    """Of the vocabulary and the added tokens."""
    stored = _stored(model)
    vocabulary = stored.model.vocab
    ids = vocabulary if isinstance(vocabulary, dict) else {token: id for id, (token, _) in enumerate(vocabulary)}
    return ids | {token.content: token.id for token in stored.added_tokens or ()}


def special_tokens(model: ModelFile) -> list[str]:
    return [token.content for token in _stored(model).added_tokens or () if token.special]


class _AddedToken(msgspec.Struct):
    id: int
    content: str
    special: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Stored(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] | None = None


@lru_cache(maxsize=1)
def _stored(model: ModelFile) -> _Stored:
    _load(model)  # It refuses a file that is no tokenizer.
    return msgspec.json.decode(model.path.read_bytes(), type=_Stored)
