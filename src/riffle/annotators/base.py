"""What every kind of annotator provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.models.files import ModelFile, as_planned

Column = tuple[pa.Field, pa.Array]
Scorer = Callable[[pa.Array], list[Column]]
"""Takes large strings without nulls, and gives one column for each annotator that it was loaded for."""
Starter = Callable[[pa.Array, Mapping[str, list[str]]], Callable[[], list[Column]]]
"""Takes the texts and the other fields that were asked for, and gives a function that waits for the columns."""


@dataclass(frozen=True, kw_only=True)
class Annotator(ABC):
    """Describes one column, with its model found on disk. It is small, and is pickled to the workers."""

    needs_new_interpreter: ClassVar[bool] = False
    """For libraries that may not survive a fork."""

    column: str
    thresholds: tuple[float, ...] | None = None

    @property
    def fields(self) -> list[str]:
        """What it reads besides the text."""
        return []

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class, if its values are classes."""
        return ()

    @property
    def unit_bytes(self) -> float | None:
        """If it is slow, the text that it gets through in about a minute."""
        return None

    @property
    def files(self) -> list[ModelFile]:
        """Those that a worker loads, and so must find as they were planned."""
        return []

    def observed(self) -> list[list[str]]:
        """In a worker: what else its values so far depend on."""
        return []

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Everything that affects the column's values, for the plan."""

    @classmethod
    def load(cls, annotators: Sequence[Any]) -> Scorer:
        """Load all of a profile's annotators of this class at once, so that they can share work."""
        raise NotImplementedError

    @classmethod
    def load_starter(cls, annotators: Sequence[Any]) -> Starter:
        """In place of `load`, for a kind that reads other fields or works in the background."""
        score = cls.load(annotators)
        return lambda texts, fields: score(texts).copy


@lru_cache(maxsize=1)
def load_starter(annotators: tuple[Annotator, ...]) -> Starter:
    """One for all the annotators. A worker loads it once and keeps it."""
    kinds = dict.fromkeys(type(annotator) for annotator in annotators)
    with as_planned(*(file for annotator in annotators for file in annotator.files)):
        starters = [kind.load_starter([a for a in annotators if type(a) is kind]) for kind in kinds]

    def start(texts: pa.Array, fields: Mapping[str, list[str]]) -> Callable[[], list[Column]]:
        waits = [starter(texts, fields) for starter in starters]

        def wait() -> list[Column]:
            columns = {field.name: (field, array) for own in waits for field, array in own()}
            return [columns[annotator.column] for annotator in annotators]

        return wait

    return start


def load_scorer(annotators: tuple[Annotator, ...]) -> Scorer:
    """For annotators that read only the text."""
    start = load_starter(annotators)
    return lambda texts: start(texts, {})()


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
