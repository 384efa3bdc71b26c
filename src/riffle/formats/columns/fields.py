"""Find a row's text or number, and flatten objects into columns."""

import contextlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.bad_input import Reject, fail
from riffle.formats.batch import Batch, Column, named
from riffle.formats.columns.chats import BESIDE_MESSAGES, ChatToText, as_text, is_chat, whole_chat, with_setting
from riffle.formats.columns.names import holders, loose_name, spellings
from riffle.formats.columns.schema import column_from_values, is_json, is_number, is_string
from riffle.keys import Names
from riffle.phrases import some_of

URL_FIELDS = ("url", "meta.url", "metadata.url")

_ABSENT, _AMBIGUOUS = object(), object()
_MOST_FIELDS_LISTED = 30
_MOST_FLATTENED_KEYS = 1000
_MOST_ROWS_WITH_OWN_KEYS = 16


def texts(batch: Batch, name: str) -> pa.Array:
    """The text of each row, as large strings."""
    return find_texts(batch, name, fail)[0]


def with_texts(batch: Batch, name: Names, reject: Reject, of_chat: ChatToText = whole_chat) -> Batch:
    """The rows that have a text."""
    found, bad = find_texts(batch, name, reject, of_chat)
    return replace(batch.without(bad) if bad else batch, found_texts=found)


def find_texts(
    batch: Batch, name: Names, reject: Reject, of_chat: ChatToText = whole_chat
) -> tuple[pa.Array, list[int]]:
    """The texts, and the rows without one. `Text` serves as `text` in a row that has no other."""
    if not isinstance(name, str):
        return _joined_texts(batch, name, reject, of_chat)
    column = _typed_column(batch.rows, name, loosely=True)
    if column is not None and is_string(column.type) and not column.null_count:
        return column.cast(pa.large_string()), []
    values = _python_values(batch.rows, name, loosely=True)
    if chats := [row for row, value in enumerate(values) if is_chat(value)]:
        present = batch.rows.schema.names if of_chat is whole_chat else ()
        beside = {own: _python_values(batch.rows, own) for own in BESIDE_MESSAGES if own in present}
        for row in chats:
            values[row] = of_chat(with_setting(values[row], {own: cells[row] for own, cells in beside.items()}))
    bad = [row for row, value in enumerate(values) if not isinstance(value, str)]
    for row in bad:
        reject(batch.error(row, _text_problem(name, values[row], batch.rows.schema)))
    return pa.array([value for value in values if isinstance(value, str)], pa.large_string()), bad


def _joined_texts(
    batch: Batch, names: tuple[str, ...], reject: Reject, of_chat: ChatToText
) -> tuple[pa.Array, list[int]]:
    """The fields that have a value, with a blank line between them."""
    found, bad = [], []
    for row, cells in enumerate(zip(*(values(batch, name) for name in names), strict=True)):
        parts = {n: of_chat(c) if is_chat(c) else c for n, c in zip(names, cells, strict=True) if c is not None}
        if wrong := next((name for name, part in parts.items() if is_chat(part)), None if parts else names[0]):
            reject(batch.error(row, _text_problem(wrong, parts.get(wrong), batch.rows.schema)))
            bad.append(row)
        else:
            found.append("\n\n".join(as_text(part) for part in parts.values() if part not in ("", [])))
    return pa.array(found, pa.large_string()), bad


def _text_problem(name: str, value: Any, schema: pa.Schema) -> str:
    if value is _ABSENT:
        return no_text_field(name, names_within(schema))
    if value is _AMBIGUOUS:
        return f"several fields that could be {name!r}. Give the exact name with --text-field"
    if is_chat(value):
        return f"the text field {name!r} holds a chat. Its tokens need a template, so use riffle.sft.chat"
    if value is None:
        listed = list_names(names_within(schema))
        return f"the text field {name!r} is missing or null (the fields are {listed}). Fix or remove that row"
    return f"the text field {name!r} is not a string ({type(value).__name__}). Fix or remove that row"


def column(batch: Batch, name: str, *, exact: bool = False) -> Column:
    """The field under that very name, in whatever case it is stored. Where its values differ in type, JSON text."""
    if not has_field(batch.rows.schema, name):
        return named(name, pa.nulls(len(batch)))
    typed = _typed_column(batch.rows, name, loosely=True)
    return column_from_values(name, values(batch, name), exact=exact) if typed is None else named(name, typed)


def has_field(fields: Iterable[pa.Field], name: str) -> bool:
    """Whether a row of those fields may have it."""
    return type_of(fields, name) is not None


def type_of(fields: Iterable[pa.Field], name: str) -> pa.DataType | None:
    """None if there is no such field, and null if its type is not known."""
    wanted = loose_name(name)
    for field in sorted(fields, key=lambda field: field.name != name):
        own, is_open = (
            loose_name(field.name),
            is_json(field) or pa.types.is_null(field.type) or pa.types.is_map(field.type),
        )
        if own == wanted or (is_open and wanted.startswith(f"{own}.")):
            return pa.null() if is_open else field.type
        is_within = wanted.startswith(f"{own}.") and pa.types.is_struct(field.type)
        if is_within and (kind := type_of(field.type, wanted[len(own) + 1 :])) is not None:
            return kind
    return None


def values(batch: Batch, name: str) -> list[Any]:
    """The field as Python holds it, with None where it is absent."""
    found = _python_values(batch.rows, name, loosely=True)
    if ambiguous := [row for row, value in enumerate(found) if value is _AMBIGUOUS]:
        raise batch.error(ambiguous[0], f"several fields that could be {name!r}. Give the exact name")
    return [None if value is _ABSENT else value for value in found]


def strings(batch: Batch, name: str) -> list[str]:
    """The field for a template: empty where it is absent or null. `url` is also looked for in the metadata."""
    found = [""] * len(batch)
    for place in URL_FIELDS if name == "url" else [name]:
        column = _typed_column(batch.rows, place, loosely=True)
        is_plain = column is not None and is_string(column.type) and not column.null_count
        own = column.to_pylist() if column is not None and is_plain else values(batch, place)
        found = [old or ("" if new is None else str(new)) for old, new in zip(found, own, strict=True)]
    return found


def numbers(batch: Batch, name: str) -> NDArray[np.float64]:
    """The field as floats, with NaN where it is absent or null."""
    column = _typed_column(batch.rows, name)
    if column is not None and is_number(column.type):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    values = [None if value is _ABSENT else _as_number(value) for value in _python_values(batch.rows, name)]
    for row, value in enumerate(values):
        if value is not None and type(value) not in (int, float):
            raise batch.error(row, f"{name!r} is not a number ({type(value).__name__}). Fix or remove that row")
    return np.array(values, np.float64)


def _as_number(value: Any) -> Any:
    """A table's cells are all strings."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float(value) if value.strip() else None
    return value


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
    keys = _keys_to_flatten(objects)
    others = [
        ({key: item for key, item in found.items() if key not in keys} or None) if found else value
        for value, found in zip(values, objects, strict=True)
    ]
    columns = [column_from_values(f"{name}.{key}", [found.get(key) for found in objects]) for key in keys]
    return columns + [column_from_values(name, others)] * any(value is not None for value in others)


def _keys_to_flatten(objects: list[dict[str, Any]]) -> dict[str, int]:
    """Keys that differ in every row would add columns with every batch. Then only the usual ones are taken."""
    keys = Counter(key for found in objects for key in found)
    with_own_key = sum(any(keys[key] == 1 for key in found) for found in objects)
    if len(keys) <= _MOST_FLATTENED_KEYS and with_own_key <= max(_MOST_ROWS_WITH_OWN_KEYS, len(objects) // 4):
        return keys
    return {key: rows for key, rows in keys.most_common(_MOST_FLATTENED_KEYS) if rows > max(1, len(objects) // 16)}


def names_within(schema: pa.Schema) -> list[str]:
    """The columns, and the fields that a dot reaches in them."""
    return list(dict.fromkeys(part.name for field in schema for part in (field, *flattened(field))))


def no_text_field(name: str, present: list[str]) -> str:
    remedy = "choose one with --text-field, or leave the file out with --exclude"
    return f"no field {name!r}. The fields are {list_names(present)}; {remedy}"


def list_names(names: list[str], most: int = _MOST_FIELDS_LISTED) -> str:
    return some_of(list(map(repr, names)), most) or "none"


def _path(rows: pa.RecordBatch, name: str) -> list[str]:
    """A column of that very name comes first; otherwise dots reach into objects."""
    names = rows.schema.names
    column = next((one for one in holders(name) if one in names or spellings(one, names)), name.partition(".")[0])
    return [column, *name.split(".")[column.count(".") + 1 :]]


def _typed_column(rows: pa.RecordBatch, name: str, *, loosely: bool = False) -> pa.Array | None:
    column = rows.to_struct_array()
    for key in _path(rows, name):
        names = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
        found = [key] if key in names else spellings(key, names) if loosely else []
        if len(found) != 1 or is_json(column.type.field(index := names.index(found[0]))):
            return None
        column = column.flatten()[index]
    if column.null_count and len(set(holders(name)) & set(rows.schema.names)) > 1:
        return None  # The other rows may have it in the object.
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _python_values(rows: pa.RecordBatch, name: str, *, loosely: bool = False) -> list[Any]:
    """The slow way, for fields of mixed types and for finding the row at fault."""
    path = _path(rows, name)
    values = _values_along(rows, path, loosely)
    if path == name.split("."):
        return values
    # Some rows may have the dotted name as a key, and others the objects.
    nested = _values_along(rows, name.split("."), loosely)
    return [deep if flat is None and deep is not _ABSENT else flat for flat, deep in zip(values, nested, strict=True)]


def _values_along(rows: pa.RecordBatch, path: list[str], loosely: bool) -> list[Any]:
    tops = [top for top in spellings(path[0], rows.schema.names) if loosely or top == path[0]]
    if not tops:
        return [_ABSENT] * rows.num_rows
    columns = [_as_python(rows.schema.field(top), rows.column(top)) for top in tops]
    values: list[Any] = [dict(zip(tops, cells, strict=True)) for cells in zip(*columns, strict=True)]
    for key in path:
        values = [_member(value, key, loosely) for value in values]
    return values


def _as_python(field: pa.Field, column: pa.Array) -> list[Any]:
    if not is_json(field) and not pa.types.is_nested(field.type):
        return column.to_pylist()
    from riffle.formats.jsonl.encode import encode_values  # Loads numba, which the fast way does not need.

    return [text and msgspec.json.decode(text) for text in encode_values(field, column).to_pylist()]


def _member(value: Any, key: str, loosely: bool) -> Any:
    if not isinstance(value, dict):
        return value if value is _AMBIGUOUS else None
    if value.get(key) is not None or not loosely:
        return value.get(key)
    found = [value[name] for name in spellings(key, value) if value[name] is not None]
    return _AMBIGUOUS if len(found) > 1 else next(iter(found), None)
