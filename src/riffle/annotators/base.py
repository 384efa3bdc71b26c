"""What every kind of annotator provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
from numpy.typing import NDArray
from typing_extensions import Self

from riffle.annotators.models.files import ModelFile, as_planned
from riffle.annotators.models.lock import Kind
from riffle.annotators.models.source import ModelSource
from riffle.annotators.thresholds import Thresholds
from riffle.formats.batch import Batch, Column, named
from riffle.storage.identity import hash_value

Scorer = Callable[[pa.Array], list[pa.Array]]
"""Takes large strings without nulls, and gives the values of each annotator that it was loaded for."""
Starter = Callable[[pa.Array, Mapping[str, list[Any]]], Callable[[], list[pa.Array]]]
"""Takes the texts and the other fields that were asked for, and gives a function that waits for the values."""


@dataclass(frozen=True, kw_only=True)
class Annotator:
    """Its fields are its keys in a profile or recipe. It is pickled to the workers, so it holds no model."""

    needs_new_interpreter: ClassVar[bool] = False
    """For libraries that may not survive a fork."""

    column: str
    thresholds: Thresholds | None = None

    def prepared(self, folder: Path) -> Self:
        """With its model found and checked. `folder` holds the profile."""
        return self

    def describe(self) -> dict[str, Any]:
        """Everything that affects its values, for the plan."""
        raise NotImplementedError

    @property
    def identity(self) -> str:
        """Its values are stored under this."""
        return hash_value(self.describe())

    @property
    def types(self) -> dict[str, pa.DataType]:
        """Of its columns. Null where that is not known beforehand."""
        return {self.column: pa.null()}

    @property
    def fields(self) -> list[str]:
        """What it reads besides the text."""
        return []

    def read(self, batch: Batch) -> dict[str, list[Any]]:
        """The values of those fields."""
        return {}

    @property
    def labels(self) -> tuple[str, ...]:
        """The name of each class, if its values are classes."""
        return ()

    @property
    def english_columns(self) -> list[str]:
        """Those that are null for a page in another language, and for no other."""
        return []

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

    def columns(self, values: pa.Array, texts: pa.Array) -> list[Column]:
        """From its values, as they are computed and stored."""
        return [named(self.column, values)]

    @classmethod
    def load(cls, annotators: Sequence[Any]) -> Scorer:
        """Load several annotators of this class at once, so that they can share work."""
        raise NotImplementedError

    @classmethod
    def load_starter(cls, annotators: Sequence[Any]) -> Starter:
        """In place of `load`, for a kind that reads other fields or works in the background."""
        score = cls.load(annotators)
        return lambda texts, fields: score(texts).copy


@dataclass(frozen=True, kw_only=True)
class ModelAnnotator(Annotator):
    """One whose model may be on the Hub."""

    lock_kind: ClassVar[Kind]

    model: str

    def fetch(self, source: ModelSource) -> object:
        """Get the files that `prepared` will need, and no others."""
        raise NotImplementedError


@lru_cache(maxsize=8)
def load_starter(annotators: tuple[Annotator, ...]) -> Starter:
    """For annotators of one class. A worker loads it once and keeps it."""
    with as_planned(*(file for annotator in annotators for file in annotator.files)):
        return type(annotators[0]).load_starter(annotators)


def scores(values: NDArray[Any]) -> pa.Array:
    """NaN, for "no score", becomes null."""
    return pa.array(values, from_pandas=True)
