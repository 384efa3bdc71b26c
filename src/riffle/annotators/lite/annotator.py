from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from riffle.annotators.base import Annotator, Scorer, column, text_buffers
from riffle.annotators.lite.model import LiteModel


@dataclass(frozen=True, kw_only=True)
class LiteAnnotator(Annotator):
    model: str
    """A name stands for its weights: a model is never retrained under the same one."""
    output: str

    def describe(self) -> dict[str, Any]:
        return {"kind": "lite", "model": self.model, "output": self.output}

    @classmethod
    def load(cls, annotators: Sequence["LiteAnnotator"]) -> Scorer:
        functions = [(annotator.column, annotator._function()) for annotator in annotators]
        return lambda texts: [column(name, function(*text_buffers(texts))) for name, function in functions]

    def _function(self) -> Callable[..., Any]:
        if self.output == "words":
            from riffle.annotators.lite.word_count import count_words

            return count_words
        from riffle.annotators.lite.features import score

        return partial(score, LiteModel.load(self.model))
