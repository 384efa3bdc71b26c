"""Find a row's text or number, and flatten objects into columns."""

import contextlib
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.reader import Batch
from riffle.formats.schema import column_from_values, is_json, is_number, is_string

URL_FIELDS = ("url", "meta.url", "metadata.url")

_ABSENT = object()
_MOST_FIELDS_LISTED = 30
_MOST_FLATTENED_KEYS = 1000


def texts(batch: Batch, name: str) -> pa.Array:
    """The text of each row, as large strings. `messages` means the first message's content."""
    column = _typed_column(batch.rows, name)
    if column is not None and is_string(column.type) and not column.null_count:
        return column.cast(pa.large_string())
    values = _python_values(batch.rows, name)
    if name == "messages":
        values = [_first_message(value) for value in values]
    for row, value in enumerate(values):
        if value is _ABSENT:
            raise batch.error(row, no_text_field(name, batch.rows.schema.names))
        if not isinstance(value, str):
            problem = "is missing or null" if value is None else f"is not a string ({type(value).__name__})"
            raise batch.error(row, f"the text field {name!r} {problem}. Fix or remove that row")
    return pa.array(values, pa.large_string())


def strings(batch: Batch, name: str) -> list[str]:
    """The field for a template: empty where it is absent or null. `url` is also looked for in the metadata."""
    found = [""] * len(batch)
    for place in URL_FIELDS if name == "url" else [name]:
        column = _typed_column(batch.rows, place)
        is_plain = column is not None and is_string(column.type)
        values = column.to_pylist() if column is not None and is_plain else _python_values(batch.rows, place)
        found = [old or ("" if new in (None, _ABSENT) else str(new)) for old, new in zip(found, values, strict=True)]
    return found


def numbers(batch: Batch, name: str) -> NDArray[np.float64]:
    """The field as floats, with NaN where it is absent or null."""
    column = _typed_column(batch.rows, name)
    if column is not None and is_number(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    values = [None if value is _ABSENT else value for value in _python_values(batch.rows, name)]
    for row, value in enumerate(values):
        if value is not None and type(value) not in (int, float):
            raise batch.error(row, f"{name!r} is not a number ({type(value).__name__}). Fix or remove that row")
    return np.array(values, np.float64)


def cast(batch: Batch, name: str, kind: pa.DataType) -> pa.Array:
    """The field in that type, with nulls where it is absent."""
    column = _typed_column(batch.rows, name)
    if column is not None:
        with contextlib.suppress(pa.ArrowException):
            return column.cast(kind)
    values = []
    for row, value in enumerate(_python_values(batch.rows, name)):
        try:
            values.append(pa.scalar(None if value is _ABSENT else value).cast(kind).as_py())
        except (pa.ArrowException, OverflowError):
            raise batch.error(row, f"{name!r} cannot be stored as {kind}. Fix or remove that row") from None
    return pa.array(values, kind)


def flattened(field: pa.Field) -> list[pa.Field]:
    """The columns that a field becomes when objects are flattened by one level."""
    if not pa.types.is_struct(field.type) or not field.type.num_fields:
        return [field]
    return [child.with_name(f"{field.name}.{child.name}").with_nullable(True) for child in field.type]


def flatten(batch: Batch) -> pa.RecordBatch:
    columns: list[tuple[pa.Field, pa.Array]] = []
    for field, column in zip(batch.rows.schema, batch.rows.columns, strict=True):
        if is_json(field):
            columns += _flatten_mixed(batch, field.name)
        else:
            is_object = pa.types.is_struct(field.type) and field.type.num_fields
            columns += zip(flattened(field), column.flatten() if is_object else [column], strict=True)
    return pa.RecordBatch.from_arrays([array for _, array in columns], schema=pa.schema(field for field, _ in columns))


def _flatten_mixed(batch: Batch, name: str) -> list[tuple[pa.Field, pa.Array]]:
    """The objects become columns, and any other values stay under the field's own name."""
    values = [text and msgspec.json.decode(text) for text in batch.rows.column(name).to_pylist()]
    objects = [value if isinstance(value, dict) else {} for value in values]
    others = [None if found else value for value, found in zip(values, objects, strict=True)]
    keys = dict.fromkeys(key for found in objects for key in found)
    if len(keys) > _MOST_FLATTENED_KEYS:
        raise batch.error(0, f"from here on {name!r} has over {_MOST_FLATTENED_KEYS:,} keys. Leave --flatten out")
    columns = [column_from_values(f"{name}.{key}", [found.get(key) for found in objects]) for key in keys]
    return columns + [column_from_values(name, others)] * any(value is not None for value in others)


def names_within(schema: pa.Schema) -> list[str]:
    """The columns, and the fields that a dot reaches in them."""
    return list(dict.fromkeys(part.name for field in schema for part in (field, *flattened(field))))


def no_text_field(name: str, present: list[str]) -> str:
    return f"no field {name!r}. The fields are {list_names(present)}; choose one with --text-field"


def list_names(names: list[str]) -> str:
    listed = ", ".join(map(repr, names[:_MOST_FIELDS_LISTED])) or "none"
    return listed + (f" and {len(names) - _MOST_FIELDS_LISTED:,} more" if len(names) > _MOST_FIELDS_LISTED else "")


def _path(rows: pa.RecordBatch, name: str) -> list[str]:
    """A column of that very name comes first; otherwise dots reach into objects."""
    return [name] if name in rows.schema.names else name.split(".")


def _typed_column(rows: pa.RecordBatch, name: str) -> pa.Array | None:
    column = rows.to_struct_array()
    for key in _path(rows, name):
        index = column.type.get_field_index(key) if pa.types.is_struct(column.type) else -1
        if index < 0 or is_json(column.type.field(index)):
            return None
        column = column.flatten()[index]
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _python_values(rows: pa.RecordBatch, name: str) -> list[Any]:
    """The slow way, for fields of mixed types and for finding the row at fault."""
    top, *keys = _path(rows, name)
    if top not in rows.schema.names:
        return [_ABSENT] * rows.num_rows
    field, column = rows.schema.field(top), rows.column(top)
    if is_json(field) or pa.types.is_nested(field.type):
        from riffle.formats.json_encode import encode_values  # Loads numba, which the fast way does not need.

        values = [text and msgspec.json.decode(text) for text in encode_values(field, column).to_pylist()]
    else:
        values = column.to_pylist()
    for key in keys:
        values = [value.get(key) if isinstance(value, dict) else None for value in values]
    return values


def _first_message(messages: Any) -> Any:
    if isinstance(messages, list) and messages and isinstance(messages[0], dict):
        return messages[0].get("content")
    return messages
