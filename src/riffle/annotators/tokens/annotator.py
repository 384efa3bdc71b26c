from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from typing_extensions import Self

from riffle.annotators.base import ModelAnnotator, Scorer
from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.source import ModelSource, find_model
from riffle.annotators.tokens.reference import load_reference
from riffle.formats.batch import Column, named
from riffle.keys import found
from riffle.storage.identity import hash_value


@dataclass(frozen=True, kw_only=True)
class TokensAnnotator(ModelAnnotator):
    lock_kind = "tokenizer"

    extra: int = 0
    tokenizer: ModelFile = found()
    plain: tuple[str, ...] = found(())
    """The tokens that count as plain text where a text spells them."""

    def fetch(self, source: ModelSource) -> object:
        return source.single_file("tokenizer.json")

    def prepared(self, folder: Path) -> Self:
        load_reference(tokenizer := find_model(self.model, "tokenizer.json", folder))
        return replace(self, tokenizer=tokenizer)

    def describe(self) -> dict[str, Any]:
        return {"kind": "tokens", "model": self.tokenizer.describe(), "extra": self.extra} | self._rare

    @property
    def _rare(self) -> dict[str, str]:
        return {"plain": hash_value(self.plain)} if self.plain else {}

    @property
    def identity(self) -> str:
        return " ".join(["tokens", self.tokenizer.checksum, *self._rare.values()])

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {self.column: pa.int64()}

    @property
    def files(self) -> list[ModelFile]:
        return [self.tokenizer]

    def columns(self, values: pa.Array, texts: pa.Array) -> list[Column]:
        return [named(self.column, values.to_numpy() + self.extra)]

    @classmethod
    def load(cls, annotators: Sequence["TokensAnnotator"]) -> Scorer:
        from riffle.annotators.tokens.encoder import TokenCounter

        counters = [TokenCounter(annotator.tokenizer, annotator.plain) for annotator in annotators]
        return lambda texts: [pa.array(counter.count(texts)) for counter in counters]
