"""Columns of a batch, read leniently: a report describes the odd values at which a stage would stop."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from riffle.annotators.quality import CATEGORIES
from riffle.errors import DataError
from riffle.formats.batch import Batch
from riffle.formats.columns import fields
from riffle.formats.columns.schema import is_string
from riffle.inspect.report.sketch import Counts, Floats
from riffle.inspect.report.tally import UNSCORED
from riffle.kernels.buffers import value_bytes

_EXCERPT_CHARACTERS = 480


def numbers(batch: Batch, name: str) -> Floats:
    """NaN for what is no number. A number in a string counts, since CSV has no other."""
    try:
        return fields.numbers(batch, name)
    except (DataError, OverflowError):
        return np.array([_parse_number(text) for text in fields.strings(batch, name)], np.float64)


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def class_ids(batch: Batch, name: str, labels: tuple[str, ...]) -> Floats:
    """A column holds the ids of its classes, or their names."""
    column = fields.column(batch, name)[1]
    if is_string(column.type):
        ids = pc.index_in(column, pa.array(labels, column.type))
        if ids.null_count == column.null_count:
            return ids.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return numbers(batch, name)


def word_counts(batch: Batch, text_field: str) -> Floats:
    from riffle.annotators.lite.word_count import count_words  # Loads numba, which annotated input does not need.

    return count_words(*value_bytes(_texts(batch, text_field))).astype(np.float64)


def excerpt(batch: Batch, row: int, text_field: str) -> str:
    text = _texts(batch.part(row, row + 1), text_field)[0].as_py().strip()
    return text if len(text) <= _EXCERPT_CHARACTERS else f"{text[:_EXCERPT_CHARACTERS].rstrip()}…"


def _texts(batch: Batch, name: str) -> pa.Array:
    try:
        return fields.texts(batch, name)
    except DataError:
        return pa.array(fields.strings(batch, name), pa.large_string())


def stored_groups(batch: Batch, name: str) -> Counts:
    """Indices into GROUPS."""
    found = pc.index_in(_texts(batch, name), pa.array(CATEGORIES, pa.large_string()))
    return found.fill_null(UNSCORED).to_numpy().astype(np.int64)
