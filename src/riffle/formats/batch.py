"""Rows as Arrow holds them, each with its place in the input."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.bad_input import BadInputError
from riffle.formats.jsonl.lines import Lines, Places
from riffle.kernels.buffers import as_texts, joined, views

Column = tuple[pa.Field, pa.Array]

_LONG_TEXT_BYTES = 1 << 10


@dataclass(frozen=True)
class Batch:
    rows: pa.RecordBatch
    error: Callable[[int, str], BadInputError]
    """Builds the error for one of the rows, with its place in the file."""
    places: Places
    found_texts: pa.Array | None = None
    """Where the texts are not simply the column `text`."""
    lines: Lines | None = None
    """The rows as they were stored, for a reader that passes them on. `rows` may then have no columns."""
    marks: pa.RecordBatch | None = None
    """Columns that go along with the rows, and are not written with them."""

    def __len__(self) -> int:
        return len(self.places)

    @property
    def texts(self) -> pa.Array:
        """Large strings, without nulls."""
        return self.rows.column("text") if self.found_texts is None else self.found_texts

    def mark(self, name: str) -> pa.Array | None:
        return self.marks.column(name) if self.marks is not None and name in self.marks.schema.names else None

    def with_marks(self, columns: Iterable[Column]) -> "Batch":
        return replace(self, marks=with_columns(no_columns(len(self)) if self.marks is None else self.marks, columns))

    def of_columns(self, columns: Iterable[Column]) -> "Batch":
        return replace(self, rows=as_rows(columns))

    def part(self, start: int, end: int) -> "Batch":
        end = min(end, len(self))
        lines = None if self.lines is None else self.lines.part(start, end)
        return self._chosen(lambda values: values[start:end], lambda row: start + row, lines)

    def take(self, rows: NDArray[np.int64]) -> "Batch":
        lines = None if self.lines is None else self.lines.take(rows)
        return self._chosen(partial(_taken, rows), lambda row: int(rows[row]), lines)

    def without(self, rows: Sequence[int] | NDArray[np.int64]) -> "Batch":
        return self.take(np.delete(np.arange(len(self)), rows))

    def _chosen(self, choose: Callable[[Any], Any], origin: Callable[[int], int], lines: Lines | None) -> "Batch":
        texts, marks = (None if values is None else choose(values) for values in (self.found_texts, self.marks))
        error = self.error
        return Batch(
            choose(self.rows), lambda row, why: error(origin(row), why), choose(self.places), texts, lines, marks
        )


def _taken(rows: NDArray[np.int64], values: Any) -> Any:
    if isinstance(values, pa.RecordBatch):
        columns = [(field, _taken(rows, array)) for field, array in columns_of(values)]
        return as_rows(columns) if columns else no_columns(len(rows))
    is_text = isinstance(values, pa.LargeStringArray) and not values.null_count
    if is_text and values.nbytes > _LONG_TEXT_BYTES * len(values):
        return as_texts(*joined(list(views(values, rows))))
    return values.take(rows)


def no_columns(rows: int) -> pa.RecordBatch:
    return pa.RecordBatch.from_struct_array(pa.nulls(rows, pa.struct([])))


def named(name: str, values: Any) -> Column:
    array = values if isinstance(values, pa.Array) else pa.array(values)
    return pa.field(name, array.type), array


def columns_of(rows: pa.RecordBatch) -> list[Column]:
    return list(zip(rows.schema, rows.columns, strict=True))


def with_columns(rows: pa.RecordBatch, columns: Iterable[Column]) -> pa.RecordBatch:
    """Each in place of the column of its name, or after the others."""
    joined = {field.name: (field, array) for field, array in (*columns_of(rows), *columns)}
    return as_rows(joined.values()) if joined else rows


def as_rows(columns: Iterable[Column]) -> pa.RecordBatch:
    fields, arrays = zip(*columns, strict=True)
    return pa.RecordBatch.from_arrays(list(arrays), schema=pa.schema(fields))
