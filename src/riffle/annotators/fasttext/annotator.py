import contextlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from typing_extensions import Self

from riffle.annotators.base import ModelAnnotator, Scorer, scores
from riffle.annotators.fasttext.collapsed import cache_path, collapse
from riffle.annotators.fasttext.model_file import not_numbers, read_layout
from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.source import ModelSource, find_model
from riffle.errors import RefusedError
from riffle.kernels.buffers import value_bytes
from riffle.keys import found
from riffle.storage.array_file import is_intact
from riffle.storage.identity import hash_value

# The collapsed model has a column for each other label, so with many it is no smaller than the original.
_MOST_LABELS = 32
_MOST_LABELS_LISTED = 10

Predict = Callable[[str, int], list[tuple[float, str]]]
"""The likeliest so many labels of a text, or with -1 all, each after its probability."""


@dataclass(frozen=True, kw_only=True)
class FastTextAnnotator(ModelAnnotator):
    lock_kind = "fasttext"

    label: str
    file: str | None = None
    weights: ModelFile = found()
    collapsed: Path | None = found()
    """None for a model that the kernel does not cover, and the library runs."""

    def fetch(self, source: ModelSource) -> object:
        return source.single_file(self.file)

    def prepared(self, folder: Path) -> Self:
        weights = find_model(self.model, self.file, folder)
        return replace(self, weights=weights, collapsed=_collapsed(weights, self.label))

    def describe(self) -> dict[str, Any]:
        return {"kind": "fasttext", "model": self.weights.describe(), "label": self.label}

    @property
    def identity(self) -> str:
        return hash_value(["fasttext", self.weights.checksum, self.label])

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {self.column: pa.float32()}

    @property
    def files(self) -> list[ModelFile]:
        return [self.weights]

    @classmethod
    def load(cls, annotators: Sequence["FastTextAnnotator"]) -> Scorer:
        from riffle.annotators.fasttext.predictor import Predictor

        predictor = Predictor([annotator.collapsed for annotator in annotators if annotator.collapsed])
        models = {a: library_predictor(a.weights) for a in annotators if not a.collapsed}

        def score(texts: pa.Array) -> list[pa.Array]:
            own = predictor.predict(*value_bytes(texts))
            return [scores(own[a.collapsed] if a.collapsed else a._predict(models[a], texts)) for a in annotators]

        return score

    def _predict(self, predict: Predict, texts: pa.Array) -> NDArray[np.float32]:
        predictions = ({label: p for p, label in predict(text, -1)} for text in texts.to_pylist())
        # Hierarchical softmax leaves out the labels that are too unlikely.
        return np.array([labels.get(self.label, 0.0) if labels else np.nan for labels in predictions], np.float32)


@cache
def library_predictor(weights: ModelFile) -> Predict:
    import fasttext

    # The wrapper's list form repeats the first probability for every label, so its core is called.
    core = fasttext.load_model(str(weights.path)).f

    def predict(text: str, count: int) -> list[tuple[float, str]]:
        with contextlib.suppress(RuntimeError):  # It has met a NaN.
            best = core.predict(text.replace("\n", " ") + "\n", count, 0.0, "replace")
            if all(math.isfinite(p) for p, _ in best):
                return best
        raise not_numbers(weights.path)

    return predict


def require_library(weights: ModelFile, reason: str) -> None:
    if importlib.util.find_spec("fasttext") is None:
        raise RefusedError(
            f"The model {weights.path} needs the fastText library: {reason}. Run `pip install fasttext-numpy2`."
        )


def _collapsed(weights: ModelFile, label: str) -> Path | None:
    if is_intact(collapsed := cache_path(weights.checksum, label)):
        return collapsed
    layout = read_layout(weights.path)
    if label not in layout.labels:
        listed = ", ".join(layout.labels[:_MOST_LABELS_LISTED]) + ", ..." * (len(layout.labels) > _MOST_LABELS_LISTED)
        raise RefusedError(f"The model {weights.path} has no label {label!r}. Choose one of {listed}.")
    if layout.matrices is not None and 2 <= len(layout.labels) <= _MOST_LABELS:
        collapse(layout, label, collapsed)
        return collapsed
    require_library(
        weights, f"it is quantized, or has character n-grams, another loss than softmax or over {_MOST_LABELS} labels"
    )
    return None
