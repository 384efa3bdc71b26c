"""The file of `lite-v1`, the model that ships with riffle."""

from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.thresholds import Thresholds

NAME = "lite-v1"
"""It stands for these weights, which never change."""
PATH = Path(__file__).with_name(f"{NAME}.npz")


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
    def load(cls) -> "LiteModel":
        with np.load(PATH) as stored:
            arrays = {field.name: stored[field.name] for field in fields(cls)}
        return cls(**{**arrays, "terms": arrays["terms"].astype(np.float32)})


def built_in_cuts() -> Thresholds:
    with np.load(PATH) as stored:
        return tuple(stored["thresholds"].tolist())
