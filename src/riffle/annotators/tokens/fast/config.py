"""The parts of `tokenizer.json` that decide the ids. A key that is not listed here means the slow path."""

from typing import Any

import msgspec

Settings = dict[str, Any]
"""Of one normalizer or pre-tokenizer."""


class NotCoveredError(Exception):
    """The fast path cannot promise this tokenizer's ids."""


def require(condition: object) -> None:
    if not condition:
        raise NotCoveredError


class AddedToken(msgspec.Struct, forbid_unknown_fields=True):
    id: int
    content: str
    normalized: bool
    special: bool
    single_word: bool
    lstrip: bool
    rstrip: bool


class Merge(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """As tuples, so many would keep the garbage collector busy."""

    left: str
    right: str


class ModelConfig(msgspec.Struct, forbid_unknown_fields=True):
    vocab: msgspec.Raw
    merges: msgspec.Raw = msgspec.Raw()
    type: str | None = None
    dropout: float | None = None
    unk_token: str | None = None
    unk_id: int | None = None
    fuse_unk: bool = False
    continuing_subword_prefix: str | None = None
    end_of_word_suffix: str | None = None
    max_input_chars_per_word: int | None = None
    ignore_merges: bool = False
    byte_fallback: bool = False

    @property
    def kind(self) -> str:
        """An old file does not name it."""
        guessed = "BPE" if len(self.merges) else "WordPiece" if self.max_input_chars_per_word else "Unigram"
        return self.type or guessed

    @property
    def is_plain_bpe(self) -> bool:
        return self.kind == "BPE" and not (self.dropout or self.continuing_subword_prefix or self.end_of_word_suffix)

    def read_merges(self) -> list[Merge]:
        try:
            return msgspec.json.decode(self.merges, type=list[Merge])
        except msgspec.ValidationError:
            # An old file has each pair as one string, with a space in it.
            lines = msgspec.json.decode(self.merges, type=list[str])
        require(all(line.count(" ") == 1 and not line.startswith("#version") for line in lines))
        return [Merge(*line.split(" ")) for line in lines]


class Config(msgspec.Struct, forbid_unknown_fields=True):
    model: ModelConfig
    added_tokens: list[AddedToken] = msgspec.field(default_factory=list)
    normalizer: Settings | None = None
    pre_tokenizer: Settings | None = None
    # These change no id of a whole text without special tokens.
    version: Any = None
    truncation: Any = None
    padding: Any = None
    post_processor: Any = None
    decoder: Any = None


def in_order(settings: Settings | None) -> list[Settings]:
    """The members of a `Sequence`, at any depth."""
    if settings is None or settings.get("type") != "Sequence":
        return [] if settings is None else [settings]
    members = settings["normalizers" if "normalizers" in settings else "pretokenizers"]
    return [inner for member in members for inner in in_order(member)]
