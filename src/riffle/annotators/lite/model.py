"""The file of a lite model. `scripts/train_lite.py` writes it."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.thresholds import Thresholds


@dataclass(frozen=True)
class LiteModel:
    """score = bias + weights · (TF-IDF of words, of pairs; each of unit length) + weights · statistics."""

    terms: NDArray[np.float32]
    """For each hash bucket, its weight and its inverse document frequency."""
    statistics: NDArray[np.float64]
    """For each statistic, its weight and the lowest and highest value that it is clipped to."""
    bias: NDArray[np.float64]
    thresholds: NDArray[np.float64]

    @classmethod
    def load(cls, name: str) -> "LiteModel":
        with np.load(model_path(name)) as stored:
            arrays = {field.name: stored[field.name] for field in fields(cls)}
        return cls(**{**arrays, "terms": arrays["terms"].astype(np.float32)})

    def save(self, path: Path) -> None:
        np.savez_compressed(path, **{**vars(self), "terms": self.terms.astype(np.float16)})


def model_path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}.npz")


def load_thresholds(name: str) -> Thresholds:
    with np.load(model_path(name)) as stored:
        return tuple(stored["thresholds"].tolist())
