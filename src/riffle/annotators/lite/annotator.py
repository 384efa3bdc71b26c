from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Self

from riffle.annotators.base import Annotator, Scorer, scores
from riffle.annotators.language.model import VERSION, plainly_foreign
from riffle.annotators.language.tables import model_file
from riffle.annotators.lite import v1
from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.source import local_model
from riffle.annotators.thresholds import Thresholds
from riffle.errors import RefusedError
from riffle.formats.batch import Column, named
from riffle.kernels.buffers import value_bytes
from riffle.keys import found
from riffle.storage.identity import hash_value


@dataclass(frozen=True, kw_only=True)
class LiteAnnotator(Annotator):
    model: str = v1.NAME
    """Or a file of `riffle train`."""
    output: Literal["score", "class", "words"] | None = None
    """By default, what the model predicts."""
    weights: ModelFile | None = found()
    classes: tuple[str, ...] = found(())

    def prepared(self, folder: Path) -> Self:
        own, cuts = (self, v1.built_in_cuts()) if self.model == v1.NAME else self._trained(folder)
        predicts = "class" if own.classes else "score"
        if self.output not in (None, predicts, "words") or (self.thresholds and own.classes):
            unfit = "thresholds" if self.thresholds and own.classes else "output"
            raise RefusedError(f"The model {self.model} predicts a {predicts}. Leave out `{unfit}`.")
        if self.output == "words":
            return replace(self, model=v1.NAME)
        return replace(own, thresholds=self.thresholds or cuts)

    def _trained(self, folder: Path) -> tuple[Self, Thresholds | None]:
        from riffle.annotators.lite.trained import TrainedModel  # Loads numba.

        named = local_model(self.model)
        if not (path := next((path for path in (folder / named, named) if path.is_file()), None)):
            raise RefusedError(f"The model {folder / named} is no file. Give {v1.NAME}, or one of `riffle train`.")
        weights, model = ModelFile.at(path), TrainedModel.load(path)
        return replace(self, weights=weights, classes=model.classes), model.thresholds

    @property
    def _output(self) -> str:
        return self.output or ("class" if self.classes else "score")

    def describe(self) -> dict[str, Any]:
        test = {"test for other languages": f"version {VERSION}, py3langid's {model_file().describe()}"}
        model = self.weights.describe() if self.weights else self.model
        return {"kind": "lite", "model": model, "output": self._output} | (test if self.english_columns else {})

    @property
    def identity(self) -> str:
        """Every page's score is stored. `columns` withholds those of foreign pages."""
        model = self.weights.checksum if self.weights else self.model
        return hash_value({"kind": "lite", "model": model, "output": self._output})

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {self.column: pa.int64() if self.output == "words" else pa.string() if self.classes else pa.float32()}

    @property
    def labels(self) -> tuple[str, ...]:
        return self.classes

    @property
    def english_columns(self) -> list[str]:
        return [self.column] * (self._output == "score" and not self.weights)

    @property
    def files(self) -> list[ModelFile]:
        return [self.weights] if self.weights else []

    def columns(self, values: pa.Array, texts: pa.Array) -> list[Column]:
        if self.english_columns:
            values = pc.if_else(plainly_foreign(texts).is_null(), values, None)
        return [named(self.column, values)]

    @classmethod
    def load(cls, annotators: Sequence["LiteAnnotator"]) -> Scorer:
        functions = [annotator._function() for annotator in annotators]
        return lambda texts: [function(texts) for function in functions]

    def _function(self) -> Callable[[pa.Array], pa.Array]:
        if self.weights:
            from riffle.annotators.lite.trained import TrainedModel

            return TrainedModel.load(self.weights.path)
        if self.output == "words":
            from riffle.annotators.lite.word_count import count_words

            return lambda texts: scores(count_words(*value_bytes(texts)))
        from riffle.annotators.lite.v1_features import score

        model = v1.LiteModel.load()
        return lambda texts: scores(score(model, *value_bytes(texts)))
