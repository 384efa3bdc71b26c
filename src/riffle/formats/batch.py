"""Rows as Arrow holds them, each with its place in its file."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.faults import BadInputError


@dataclass(frozen=True)
class Batch:
    rows: pa.RecordBatch
    error: Callable[[int, str], BadInputError]
    """Builds the error for one of the rows, with its place in the file."""
    numbers: NDArray[np.int64] | None = None
    """Of rows of Parquet: the number of each in its file, from 1."""

    def __len__(self) -> int:
        return self.rows.num_rows

    def part(self, start: int, end: int) -> "Batch":
        numbers = None if self.numbers is None else self.numbers[start:end]
        return Batch(self.rows.slice(start, end - start), lambda row, why: self.error(start + row, why), numbers)

    def without(self, rows: Collection[int]) -> "Batch":
        kept = np.delete(np.arange(len(self)), list(rows))
        taken = self.rows.take(kept) if self.rows.num_columns else self.rows.slice(0, len(kept))
        numbers = None if self.numbers is None else self.numbers[kept]
        return Batch(taken, lambda row, problem: self.error(int(kept[row]), problem), numbers)
