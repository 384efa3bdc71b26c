"""What every kind of annotator provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Column = tuple[pa.Field, pa.Array]
Scorer = Callable[[pa.Array], list[Column]]
"""Takes large strings without nulls, and gives one column for each annotator that it was loaded for."""


@dataclass(frozen=True, kw_only=True)
class Annotator(ABC):
    """Describes one column, with its model found on disk. It is small, and is pickled to the workers."""

    runs_user_code: ClassVar[bool] = False
    is_slow: ClassVar[bool] = False
    """Slow annotators get smaller units."""

    column: str
    thresholds: tuple[float, ...] | None = None

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that affects the column's values, for the plan."""

    @classmethod
    @abstractmethod
    def load(cls, annotators: Sequence[Any]) -> Scorer:
        """Load all of a profile's annotators of this class at once, so that they can share work."""


@lru_cache(maxsize=1)
def load_scorer(annotators: tuple[Annotator, ...]) -> Scorer:
    """One scorer for all the annotators. A worker loads it once and keeps it."""
    kinds = dict.fromkeys(type(annotator) for annotator in annotators)
    scorers = [kind.load([annotator for annotator in annotators if type(annotator) is kind]) for kind in kinds]

    def score(texts: pa.Array) -> list[Column]:
        columns = {field.name: (field, array) for scorer in scorers for field, array in scorer(texts)}
        return [columns[annotator.column] for annotator in annotators]

    return score


def column(name: str, values: NDArray[Any]) -> Column:
    array = pa.array(values, from_pandas=True)  # NaN, for "no score", becomes null.
    return pa.field(name, array.type), array


def text_buffers(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The UTF-8 bytes of large strings, and the offset of each string in them, without a copy."""
    _, offsets, data = texts.buffers()
    bytes_, ends = np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64)
    # Arrow's buffers may or may not be writable, and numba would compile once for each.
    bytes_.flags.writeable = ends.flags.writeable = False
    return bytes_, ends[texts.offset : texts.offset + len(texts) + 1]
