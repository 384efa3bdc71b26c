from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from riffle.annotators.base import Annotator, Scorer, column
from riffle.annotators.models.files import ModelFile


@dataclass(frozen=True, kw_only=True)
class TokensAnnotator(Annotator):
    model: ModelFile
    extra: int

    @property
    def files(self) -> list[ModelFile]:
        return [self.model]

    def describe(self) -> dict[str, Any]:
        return {"kind": "tokens", "model": self.model.describe(), "extra": self.extra}

    @classmethod
    def load(cls, annotators: Sequence["TokensAnnotator"]) -> Scorer:
        from riffle.annotators.tokens.counter import TokenCounter

        counters = [(annotator, TokenCounter(annotator.model)) for annotator in annotators]
        return lambda texts: [column(a.column, counter.count(texts) + a.extra) for a, counter in counters]
