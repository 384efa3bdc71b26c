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
def _load(model: ModelFile, *, spells_special: bool = False) -> Any:
    """With `spells_special`, a special token in a text is taken for plain text."""
    import tokenizers

    try:
        tokenizer: Any = tokenizers.Tokenizer.from_file(str(model.path))
        if spells_special:
            tokenizer.encode_special_tokens = True
        # All of a text is encoded, whatever limits the file stores.
        if hasattr(tokenizer, "compile"):  # From version 1.
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
        tokenizer.no_truncation()
        tokenizer.no_padding()
    except Exception as error:  # Before version 1 the library raises the bare type.
        raise RefusedError(f"{model.path} is not a usable tokenizer ({error}). Give a tokenizer.json.") from error
    return tokenizer


def load_reference(model: ModelFile, *, spells_special: bool = False) -> Encode:
    tokenizer = _load(model, spells_special=spells_special)
    return lambda text, special: tokenizer.encode(text, add_special_tokens=special)


def load_batch_encoder(model: ModelFile, *, spells_special: bool = False) -> Callable[[list[str]], list[list[int]]]:
    """Adds no special tokens. Other threads can run meanwhile."""
    tokenizer = _load(model, spells_special=spells_special)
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
    return max(token_ids(model).values(), default=0) + 1


@lru_cache(maxsize=1)
def token_ids(model: ModelFile) -> dict[str, int]:
    """Of the vocabulary and the added tokens. The library numbers the latter itself, whatever the file says."""
    stored, encode = _stored(model), load_reference(model)
    vocabulary = stored.model.vocab
    ids = vocabulary if isinstance(vocabulary, dict) else {token: id for id, (token, _) in enumerate(vocabulary)}
    added = (token.content for token in stored.added_tokens or () if token.content not in ids)
    return ids | {token: max(encode(token, False).ids) for token in added}


def special_tokens(model: ModelFile) -> list[str]:
    return [token.content for token in _stored(model).added_tokens or () if token.special]


class _AddedToken(msgspec.Struct):
    content: str
    special: bool = False


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]


class _Stored(msgspec.Struct):
    model: _Model
    added_tokens: list[_AddedToken] | None = None


@lru_cache(maxsize=1)
def _stored(model: ModelFile) -> _Stored:
    _load(model, spells_special=False)  # It refuses a file that is no tokenizer.
    return msgspec.json.decode(model.path.read_bytes(), type=_Stored)
