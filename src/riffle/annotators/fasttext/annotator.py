import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from riffle.annotators.base import Annotator, Column, Scorer, column, text_buffers
from riffle.annotators.fasttext.collapsed import cache_path, collapse
from riffle.annotators.fasttext.model_file import read_layout
from riffle.annotators.models.files import ModelFile
from riffle.annotators.thresholds import Thresholds
from riffle.errors import RefusedError
from riffle.storage.array_file import is_intact

# The collapsed model has a column for each other label, so with many it is no smaller than the original.
_MOST_LABELS = 32
_MOST_LABELS_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class _FastTextAnnotator(Annotator):
    model: ModelFile
    label: str

    @property
    def files(self) -> list[ModelFile]:
        return [self.model]

    def describe(self) -> dict[str, Any]:
        return {"kind": "fasttext", "model": self.model.describe(), "label": self.label}


@dataclass(frozen=True, kw_only=True)
class KernelAnnotator(_FastTextAnnotator):
    collapsed: Path

    @classmethod
    def load(cls, annotators: Sequence["KernelAnnotator"]) -> Scorer:
        from riffle.annotators.fasttext.predictor import Predictor

        predictor = Predictor([annotator.collapsed for annotator in annotators])

        def score(texts: pa.Array) -> list[Column]:
            scores = predictor.predict(*text_buffers(texts))
            return [column(annotator.column, scores[annotator.collapsed]) for annotator in annotators]

        return score


@dataclass(frozen=True, kw_only=True)
class LibraryAnnotator(_FastTextAnnotator):
    """For the models that the kernel does not cover."""

    @classmethod
    def load(cls, annotators: Sequence["LibraryAnnotator"]) -> Scorer:
        import fasttext

        models = {path: fasttext.load_model(str(path)) for path in {a.model.path for a in annotators}}

        def score(texts: pa.Array) -> list[Column]:
            lines = [text.replace("\n", " ") + "\n" for text in texts.to_pylist()]
            return [annotator._predict(models[annotator.model.path], lines) for annotator in annotators]

        return score

    def _predict(self, model: Any, lines: list[str]) -> Column:
        # The wrapper's list form repeats the first probability for every label, so its core is called.
        predictions = ({label: p for p, label in model.f.predict(line, -1, 0.0, "replace")} for line in lines)
        # Hierarchical softmax leaves out the labels that are too unlikely.
        scores = [found.get(self.label, 0.0) if found else np.nan for found in predictions]
        return column(self.column, np.array(scores, np.float32))


def prepare_fasttext(name: str, thresholds: Thresholds | None, model: ModelFile, label: str) -> Annotator:
    collapsed = cache_path(model.checksum, label)
    if not is_intact(collapsed):
        layout = read_layout(model.path)
        if label not in layout.labels:
            listed = ", ".join(layout.labels[:_MOST_LABELS_LISTED]) + ", ..." * (
                len(layout.labels) > _MOST_LABELS_LISTED
            )
            raise RefusedError(f"The model {model.path} has no label {label!r}. Choose one of {listed}.")
        if layout.matrices is None or not 2 <= len(layout.labels) <= _MOST_LABELS:
            if importlib.util.find_spec("fasttext") is None:
                raise RefusedError(
                    f"The model {model.path} needs the fastText library: it is quantized, or has character n-grams, "
                    f"another loss than softmax or over {_MOST_LABELS} labels. Run `pip install fasttext-numpy2`."
                )
            return LibraryAnnotator(column=name, thresholds=thresholds, model=model, label=label)
        collapse(layout, label, collapsed)
    return KernelAnnotator(column=name, thresholds=thresholds, model=model, label=label, collapsed=collapsed)
