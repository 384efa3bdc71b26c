import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from typing_extensions import Self

from riffle.annotators.base import ModelAnnotator, Scorer
from riffle.annotators.fasttext.annotator import Predict, library_predictor, require_library
from riffle.annotators.fasttext.model_file import read_layout
from riffle.annotators.language.model import VERSION, identify
from riffle.annotators.language.tables import model_file
from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.source import ModelSource, find_model
from riffle.errors import RefusedError
from riffle.formats.batch import Column, named
from riffle.kernels.buffers import value_bytes
from riffle.keys import found
from riffle.storage.identity import hash_value

_AROUND_A_CODE = re.compile(r"^__label__|_[A-Z][a-z]{3}$")
"""As in `__label__deu_Latn`."""


@dataclass(frozen=True, kw_only=True)
class LanguageAnnotator(ModelAnnotator):
    lock_kind = "fasttext"

    column: str = "language"
    model: str = ""
    """A fastText model, in place of py3langid's."""
    file: str | None = None
    weights: ModelFile = found()

    def fetch(self, source: ModelSource) -> object:
        return source.single_file(self.file)

    def prepared(self, folder: Path) -> Self:
        if self.thresholds:
            raise RefusedError("`thresholds` are for quality scores, and a language is none. Leave them out.")
        if not self.model:
            if self.file:
                raise RefusedError("`file` names a file within `model`. Give the model too, or its path as `model`.")
            return replace(self, weights=model_file())
        weights = find_model(self.model, self.file, folder)
        read_layout(weights.path)  # The library would crash on a damaged file.
        require_library(weights, "it tells languages apart")
        return replace(self, weights=weights)

    def describe(self) -> dict[str, Any]:
        owner = "" if self.model else "py3langid's "
        return {"kind": "language", "model": owner + self.weights.describe(), "version": VERSION}

    @property
    def identity(self) -> str:
        return hash_value(["language", self.weights.checksum, VERSION])

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {self.column: pa.string(), f"{self.column}_score": pa.float32()}

    @property
    def files(self) -> list[ModelFile]:
        return [self.weights]

    def columns(self, values: pa.Array, texts: pa.Array) -> list[Column]:
        return [named(name, array) for name, array in zip(self.types, values.flatten(), strict=True)]

    @classmethod
    def load(cls, annotators: Sequence["LanguageAnnotator"]) -> Scorer:
        functions = [partial(_predict, library_predictor(a.weights)) if a.model else identify for a in annotators]
        return lambda texts: [pa.StructArray.from_arrays(own(texts), ["code", "score"]) for own in functions]


def _predict(predict: Predict, texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """From whole pages, as FineWeb's thresholds were set on those."""
    from riffle.annotators.language.reading import excerpts

    codes, scores = list[str | None](), list[float | None]()
    for text in excerpts(texts, int(np.diff(value_bytes(texts)[1]).max())).to_pylist():
        best = predict(text, 1) if text else []
        codes.append(_AROUND_A_CODE.sub("", best[0][1]) if best else None)
        scores.append(min(best[0][0], 1.0) if best else None)  # The library adds 1e-5.
    return pa.array(codes, pa.string()), pa.array(scores, pa.float32())
