from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from riffle.annotators.base import Annotator, Scorer, scores, text_buffers
from riffle.annotators.language.model import VERSION, plainly_foreign
from riffle.annotators.language.tables import model_file
from riffle.annotators.lite.model import LiteModel, load_thresholds
from riffle.formats.batch import Column, named
from riffle.storage.identity import hash_value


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
        test = {"test for other languages": f"version {VERSION}, py3langid's {model_file().describe()}"}
        return self._of_values | (test if self.english_columns else {})

    @property
    def identity(self) -> str:
        """Every page's score is stored. `columns` withholds those of foreign pages."""
        return hash_value(self._of_values)

    @property
    def _of_values(self) -> dict[str, Any]:
        return {"kind": "lite", "model": self.model, "output": self.output}

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {self.column: pa.int64() if self.output == "words" else pa.float32()}

    @property
    def english_columns(self) -> list[str]:
        return [self.column] * (self.output == "score")

    def columns(self, values: pa.Array, texts: pa.Array) -> list[Column]:
        if self.english_columns:
            values = pc.if_else(plainly_foreign(texts).is_null(), values, None)
        return [named(self.column, values)]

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
