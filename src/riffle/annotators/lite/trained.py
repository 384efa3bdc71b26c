"""A scorer that `riffle train` made, and its file: a zip of plain arrays, so loading it runs no code."""

import io
import json
import zipfile
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.lite.linear import Floats, Vocabulary, products
from riffle.annotators.lite.terms import BUCKETS, STATISTICS, Terms
from riffle.annotators.thresholds import Thresholds, checked_thresholds
from riffle.errors import RefusedError

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class TrainedModel:
    vocabulary: Vocabulary
    weights: NDArray[np.float16]
    """A column for each class, or one for a score, which is `centre` plus `spread` times its product."""
    classes: tuple[str, ...] = ()
    centre: float = 0.0
    spread: float = 1.0
    thresholds: Thresholds | None = None

    def __call__(self, texts: pa.Array) -> pa.Array:
        """Scores or names of classes, and null for a blank text."""
        terms = Terms.of(texts)
        values = pa.array(self.predict(terms), mask=terms.is_blank)
        return pa.array(self.classes).take(values) if self.classes else values

    def predict(self, terms: Terms) -> NDArray[Any]:
        """Scores, or indices of classes."""
        sums = products(*self.vocabulary.rows(terms), self._wide_weights)
        if self.classes:
            return sums.argmax(axis=1)
        return (self.centre + self.spread * sums[:, 0].astype(np.float64)).astype(np.float32)

    @cached_property
    def _wide_weights(self) -> Floats:
        return np.ascontiguousarray(self.weights, np.float32)

    def to_bytes(self) -> bytes:
        notes = {name: getattr(self, name) for name in ("classes", "centre", "spread", "thresholds")}
        arrays = {name: getattr(self.vocabulary, name) for name in ("rarity", "mean", "deviation")}
        text = np.frombuffer(json.dumps({"format": FORMAT, **notes}).encode(), np.uint8)
        np.savez(file := io.BytesIO(), riffle=text, weights=self.weights, **arrays)
        return file.getvalue()

    @classmethod
    def load(cls, path: Path) -> "TrainedModel":
        try:
            with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as stored:
                notes = json.loads(stored["riffle"].tobytes())
                if notes["format"] != FORMAT:
                    raise RefusedError(f"The model {path} has the format {notes['format']!r}. Upgrade riffle.")
                vocabulary = Vocabulary(
                    _array(stored, "rarity", np.float16, BUCKETS),
                    *(_array(stored, name, np.float32, STATISTICS) for name in ("mean", "deviation")),
                )
                classes, cuts = tuple(map(str, notes["classes"])), notes["thresholds"]
                return cls(
                    vocabulary=vocabulary,
                    weights=_array(stored, "weights", np.float16, vocabulary.size, len(classes) or 1),
                    classes=classes,
                    centre=float(notes["centre"]),
                    spread=float(notes["spread"]),
                    thresholds=cuts and checked_thresholds(cuts, f"The thresholds in {path}"),
                )
        except (zipfile.BadZipFile, zlib.error, EOFError, LookupError, NotImplementedError, TypeError, ValueError):
            raise RefusedError(
                f"The model {path} is damaged, or `riffle train` did not write it. Copy or train it again; "
                'a model of fastText has the kind "fasttext".'
            ) from None


def _array(stored: Any, name: str, kind: type, *shape: int) -> NDArray[Any]:
    """The kernels check no bounds."""
    array: NDArray[Any] = stored[name]
    if array.dtype != kind or array.shape != shape or not np.isfinite(array).all():
        raise ValueError(name)
    return array
