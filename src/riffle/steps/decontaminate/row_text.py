"""All the strings of a row as one text, since a trainer may read any of them."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle.formats.batch import Batch, columns_of
from riffle.formats.columns import fields
from riffle.formats.columns.schema import is_json, is_string


def strings_within(path: str, value: Any) -> Iterator[tuple[str, str]]:
    """Each after the names that lead to it."""
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, dict):
        yield from (found for key, own in value.items() for found in strings_within(f"{path}.{key}", own))
    elif isinstance(value, list | tuple):
        yield from (found for own in value for found in strings_within(path, own))


def whole_rows(batch: Batch) -> pa.Array:
    others = (column for column in columns_of(batch.rows) if column[0].name not in ("text", "source"))
    parts = [part.fill_null("") for column in others for part in _parts(batch, *column)]
    if not parts:
        return batch.texts
    return pc.binary_join_element_wise(batch.texts, *parts, pa.scalar("\n", pa.large_string()))


def _parts(batch: Batch, field: pa.Field, array: pa.Array) -> Iterator[pa.Array]:
    if pa.types.is_struct(field.type):
        yield from (part for own in zip(field.type, array.flatten(), strict=True) for part in _parts(batch, *own))
    elif is_string(field.type) and not is_json(field):
        yield array.cast(pa.large_string())
    elif _has_strings(field.type):
        values = fields.values(batch.of_columns([(field.with_name("own"), array)]), "own")
        yield pa.array(["\n".join(text for _, text in strings_within("", own)) for own in values], pa.large_string())


def _has_strings(kind: pa.DataType) -> bool:
    return is_string(kind) or any(_has_strings(kind.field(at).type) for at in range(kind.num_fields))
