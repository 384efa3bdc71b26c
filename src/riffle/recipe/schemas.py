"""The types of a build's columns, from what each unit saw: as the shards store them, and as SQL sees them."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle.errors import RiffleError
from riffle.formats.batch import Column, as_rows, columns_of
from riffle.formats.columns.conform import conform, loosened, unquoted
from riffle.formats.columns.schema import (
    MAX_KEYS,
    contains_json,
    is_json,
    is_list,
    is_string,
    json_field,
    storable,
    unify,
)

_Leaf = tuple[tuple[str, ...], Any]
_types = pa.types
_TEXT, _SCALAR, _NESTED = "text", "scalar", "nested"
_KIND_BY_INITIAL = {'"': _TEXT, "[": _NESTED, "{": _NESTED}


class SchemaTally:
    def __init__(self) -> None:
        self._exact = self._loose = pa.schema([])
        self._delicate: set[tuple[tuple[str, ...], str]] = set()
        """Leaves with values that a wider type would not hold."""
        self._spelled: set[str] = set()
        """Columns with a type that JSON lacks."""
        self._kinds: set[tuple[str, str]] = set()
        """Each column, with each kind of value that it has in JSON."""

    def add(self, rows: pa.RecordBatch) -> None:
        self._exact = unify(self._exact, rows.schema, exact=True)
        loose = as_rows(loosened(*column) for column in columns_of(rows))
        self._loose = unify(self._loose, loose.schema)
        self._kinds.update((field.name, kind) for field, array in columns_of(loose) for kind in _kinds(field, array))
        for path, array in _leaves((), loose.to_struct_array()):
            if _is_spelled(array.type) or _types.is_map(array.type):
                self._spelled.add(path[0])
            is_time = _types.is_timestamp(array.type)
            if is_time or (_types.is_integer(array.type) and array.type.bit_width == 64):
                try:
                    array.cast(pa.timestamp("ns", array.type.tz) if is_time else pa.float64())
                except pa.ArrowInvalid:
                    self._delicate.add((path, str(array.type)))

    def result(self) -> dict[str, Any]:
        schemas = {"exact": self._exact, "loose": self._loose}
        sets: dict[str, set[Any]] = {"delicate": self._delicate, "spelled": self._spelled, "kinds": self._kinds}
        result: dict[str, Any] = {key: base64.b64encode(own.serialize()).decode() for key, own in schemas.items()}
        return result | {key: sorted(own) for key, own in sets.items()}


@dataclass(frozen=True)
class ColumnType:
    stored: pa.Field
    """In Parquet. It is JSON unless one type holds all values as they are, or they are all numbers or all scalars."""
    seen: pa.Field
    """By SQL: objects have each other's keys, numbers are of one type, and only where kinds differ is it JSON."""
    is_spelled: bool = False
    """Whether it holds a type that JSON lacks, such as a timestamp."""
    has_widened_numbers: bool = False
    has_quoted_numbers: bool = False
    """Or truth values, which become text since other rows have strings."""

    @property
    def is_mixed(self) -> bool:
        """Whether SQL's one type for it gives some value another type, or keys that it lacks."""
        return self.has_widened_numbers or is_json(self.stored)

    def is_retyped(self, format: str) -> bool:
        """Whether shards give a value back in another type than it had."""
        if self.has_quoted_numbers or format == "jsonl":
            return self.has_quoted_numbers or self.is_spelled
        is_text = is_string(self.stored.type)
        return self.has_widened_numbers or (self.is_spelled and is_text)


def column_types(tallies: Sequence[dict[str, Any]]) -> dict[str, ColumnType]:
    exact, loose = (_unified((tally[key] for tally in tallies), key == "exact") for key in ("exact", "loose"))
    if len(loose) > MAX_KEYS:
        raise RiffleError(
            f"The rows have over {MAX_KEYS:,} distinct fields. Choose some with a step of the kind `select`."
        )
    spelled = {name for tally in tallies for name in tally["spelled"]}
    kinds = {(name, kind) for tally in tallies for name, kind in tally["kinds"]}
    leaves = {path: str(array.type) for path, array in _leaves((), pa.nulls(0, pa.struct(loose)))}
    delicate = ((tuple(path), kind) for tally in tallies for path, kind in tally["delicate"])
    too_wide = {path[0] for path, kind in delicate if leaves.get(path, kind) != kind}
    types = {}
    for stored, seen in zip(map(storable, exact), map(storable, loose), strict=True):
        name = seen.name
        is_irregular = contains_json(stored) or name in too_wide
        if name in too_wide:
            seen = json_field(name)
        # Most tools cannot read a column of several kinds. A chat or an object would be spoilt as text, though.
        has_quoted_numbers = (name, _TEXT) in kinds and (name, _SCALAR) in kinds and (name, _NESTED) not in kinds
        if has_quoted_numbers or (is_irregular and kinds.isdisjoint([(name, _SCALAR), (name, _NESTED)])):
            stored = seen = pa.field(name, pa.large_string())
        elif is_irregular:
            stored = seen if _types.is_floating(seen.type) else json_field(name)
        has_widened_numbers = is_irregular and _types.is_floating(stored.type)
        types[name] = ColumnType(
            _nullable(stored), _nullable(seen), name in spelled, has_widened_numbers, has_quoted_numbers
        )
    return types


def _unified(serialized: Iterable[str], exact: bool) -> pa.Schema:
    schema = pa.schema([])
    for own in dict.fromkeys(serialized):
        schema = unify(schema, pa.ipc.read_schema(pa.py_buffer(base64.b64decode(own))), exact=exact)
    return schema


def for_jsonl(rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Only the columns of text need one type."""
    columns = zip(columns_of(_with_names(rows, schema.names)), schema, strict=True)
    return as_rows(_towards(*own, to) if is_string(to.type) and not is_json(to) else own for own, to in columns)


def _with_names(rows: pa.RecordBatch, names: Sequence[str]) -> pa.RecordBatch:
    own = {field.name: (field, array) for field, array in columns_of(rows)}
    absent = pa.nulls(len(rows))
    return as_rows(own.get(name) or (pa.field(name, absent.type), absent) for name in names)


def in_schema(rows: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`schema` has each column's `stored` or `seen` field, or a string."""
    columns = zip(columns_of(_with_names(rows, schema.names)), schema, strict=True)
    return conform(as_rows(_towards(*column, wanted) for column, wanted in columns), schema)


def _towards(field: pa.Field, array: pa.Array, wanted: pa.Field) -> Column:
    if is_json(wanted) or _types.is_null(field.type):
        return field, array
    if is_string(wanted.type) and (is_json(field) or not is_string(field.type)):
        return unquoted(*columns_of(conform(as_rows([(field, array)]), pa.schema([json_field(field.name)])))[0])
    return loosened(field, array)


def _is_spelled(kind: pa.DataType) -> bool:
    """Whether JSON has only a string for it."""
    is_native = _types.is_null(kind) or _types.is_boolean(kind) or _types.is_integer(kind) or _types.is_floating(kind)
    is_other_extension = isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.UuidType)
    return not (is_native or is_string(kind) or _types.is_nested(kind) or is_other_extension)


def _kinds(field: pa.Field, array: pa.Array) -> set[str]:
    if is_json(field):
        initials = pc.unique(pc.utf8_slice_codeunits(array.drop_null(), 0, 1)).to_pylist()
        return {_KIND_BY_INITIAL.get(initial, _SCALAR) for initial in initials if initial != "n"}
    if _types.is_null(field.type):
        return set()
    if is_string(field.type) or _is_spelled(field.type):
        return {_TEXT}
    return {_SCALAR if _types.is_primitive(field.type) else _NESTED}


def _nullable(field: pa.Field) -> pa.Field:
    """Throughout, since rows of another source may lack it."""
    kind = field.type
    if is_json(field):
        return json_field(field.name)
    if _types.is_struct(kind):
        kind = pa.struct(list(map(_nullable, kind)))
    elif _types.is_list(kind) or _types.is_large_list(kind):
        kind = pa.list_(_nullable(kind.value_field).type)
    return pa.field(field.name, kind)


def _leaves(path: tuple[str, ...], array: pa.Array) -> Iterator[_Leaf]:
    if _types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves((*path, field.name), child)
    elif is_list(array.type):
        yield from _leaves(path, array.flatten())
    else:
        yield path, array
