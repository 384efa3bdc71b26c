from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
from typing_extensions import Self

from riffle.annotators.base import Annotator, Scorer, scores, text_buffers
from riffle.annotators.lite.model import LiteModel, load_thresholds


@dataclass(frozen=True, kw_only=True)
class LiteAnnotator(Annotator):
    model: Literal["lite-v1"] = "lite-v1"
    """A name stands for its weights: a model is never retrained under the same one."""
    output: Literal["score", "words"] = "score"

    def prepared(self, folder: Path) -> Self:
        return (
            self if self.thresholds or self.output == "words" else replace(self, thresholds=load_thresholds(self.model))
        )

    def describe(self) -> dict[str, Any]:
        return {"kind": "lite", "model": self.model, "output": self.output}

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {self.column: pa.int64() if self.output == "words" else pa.float32()}

    @classmethod
    def load(cls, annotators: Sequence["LiteAnnotator"]) -> Scorer:
        functions = [annotator._function() for annotator in annotators]
        return lambda texts: [scores(function(*text_buffers(texts))) for function in functions]

    def _function(self) -> Callable[..., Any]:
        if self.output == "words":
            from riffle.annotators.lite.word_count import count_words

            return count_words
        from riffle.annotators.lite.features import score

        return partial(score, LiteModel.load(self.model))
