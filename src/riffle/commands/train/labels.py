"""What a row's label is, and whether the labels make a score or classes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.errors import DataError

MOST_CLASSES = 200
PREDICTIONS = ("score", "class")

_LARGEST_SCORE = 1e30
# A comma before three digits may separate thousands.
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+|0,\d+|\d+,(?!\d{3}$)\d+)([eE][-+]?\d+)?", re.ASCII)
_ID = re.compile(r"(^|[\W_])(?i:id)$|[a-z]I[dD]$")
_TRUTHS = {"true": 1.0, "false": 0.0}


class StoredName(str):
    """The name that a file stores for a class id."""


class BareId(str):
    """A class id without a stored name."""


@dataclass(frozen=True)
class LabelReader:
    """How to take the values of one file."""

    predict: str | None
    names: Sequence[str]
    """Those that the file stores for its class ids."""
    has_only_strings: bool

    def label(self, value: Any) -> float | str:
        """Raises ValueError with what is wrong."""
        if isinstance(value, list | dict):
            raise ValueError("is not one number or name")
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        if value is None or not str(value).strip() or (isinstance(value, float) and math.isnan(value)):
            raise ValueError("is missing or empty")
        text = _tidy(str(value))
        if self.predict == "score" and text.lower() in _TRUTHS:
            return _TRUTHS[text.lower()]
        may_be_number = not isinstance(value, str) or self.has_only_strings or self.predict == "score"
        if not may_be_number or not (isinstance(value, float) or reads_as_number(text)):
            if self.predict == "score":
                raise ValueError(f"is no number, but {text[:40]!r}")
            return text.lower() if isinstance(value, bool) else text
        if abs(number := float(text.replace(",", "."))) > _LARGEST_SCORE:
            raise ValueError(f"is too large: {text[:40]}")
        if self.predict == "score" or not (self.predict or self.names):
            return number
        if not number.is_integer():
            return text
        if self.names and not 0 <= number < len(self.names):
            raise ValueError(f"is {text}, which stands for none of the file's {len(self.names)} classes")
        if self.names:
            return StoredName(_tidy(self.names[int(number)]))
        return BareId(text if text.lstrip("-").isdigit() else int(number))


def _tidy(name: str) -> str:
    """Names that look the same are the same."""
    return unicodedata.normalize("NFC", " ".join(name.split()))


def reads_as_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def names_an_id(label: str) -> bool:
    """Such numbers are no measure of anything."""
    return bool(_ID.search(label))


@dataclass
class Census:
    """Of the labels of the rows that are learnt from."""

    name: str
    spellings: Counter[str] = field(default_factory=Counter)
    numbers: set[float] = field(default_factory=set)
    """Only enough to tell whether there are few."""
    firsts: dict[type, tuple[float | str, str]] = field(default_factory=dict)
    """The first label of each kind, with its place."""

    def add(self, other: "Census") -> None:
        self.spellings.update(other.spellings)
        self.numbers |= other.numbers if len(self.numbers) <= MOST_CLASSES else set()
        self.firsts = other.firsts | self.firsts
        if StoredName in self.firsts and (bare := self.firsts.get(BareId) or self.firsts.get(float)):
            name, there = self.firsts[StoredName]
            raise DataError(
                f"The label {self.name!r} is a bare number at {bare[1]}, but stands for the class {name!r} at {there}. "
                "Give the classes their names in every file, or in none."
            )
        if float in self.firsts and str in self.firsts:
            (number, here), (name, there) = self.firsts[float], self.firsts[str]
            raise DataError(
                f"The label {self.name!r} is the number {number:g} at {here}, but {str(name)[:40]!r} at {there}. "
                "Mend that, or choose with --predict class or --predict score."
            )
        if len({spelling.casefold() for spelling in self.spellings}) > MOST_CLASSES:
            raise DataError(
                f"The label {self.name!r} has over {MOST_CLASSES} classes, which is the limit. Choose another --label, "
                "join rare classes, or pass --predict score if they are numbers."
            )

    @property
    def classes(self) -> tuple[str, ...]:
        """Names that differ only in letter case are one class, under the commonest."""
        by_use = sorted(self.spellings, key=lambda name: (self.spellings[name], name))
        return tuple(sorted({name.casefold(): name for name in by_use}.values(), key=lambda name: name.casefold()))

    def decode(self, labels: pa.Array) -> NDArray[Any]:
        """Scores, or indices of classes."""
        if not self.spellings:
            return labels.cast(pa.float64()).to_numpy()
        index = {name.casefold(): number for number, name in enumerate(self.classes)}
        return np.array([index[name.casefold()] for name in labels.to_pylist()], np.int64)
