"""One schema for rows of many, from what each unit saw."""

import base64
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa

from riffle.errors import RiffleError
from riffle.formats.columns.conform import conform
from riffle.formats.columns.schema import MAX_KEYS, is_json, is_list, json_field, storable, unify

_Leaf = tuple[tuple[str, ...], Any]


class SchemaTally:
    def __init__(self) -> None:
        self._schema = pa.schema([])
        self._delicate: set[tuple[tuple[str, ...], str]] = set()
        """Leaves with values that a wider type would not hold."""

    def add(self, rows: pa.RecordBatch) -> None:
        self._schema = unify(self._schema, rows.schema)
        for path, array in _leaves((), rows.to_struct_array()):
            is_time = pa.types.is_timestamp(array.type)
            if is_time or (pa.types.is_integer(array.type) and array.type.bit_width == 64):
                try:
                    array.cast(pa.timestamp("ns", array.type.tz) if is_time else pa.float64())
                except pa.ArrowInvalid:
                    self._delicate.add((path, str(array.type)))

    def result(self) -> dict[str, Any]:
        return {"schema": base64.b64encode(self._schema.serialize()).decode(), "delicate": sorted(self._delicate)}


def unified(tallies: Iterable[dict[str, Any]], *, as_json: bool = False) -> pa.Schema:
    """A field whose types disagree is JSON text. With `as_json`, so is one whose keys would differ from row to row."""
    schema, delicate, stored = pa.schema([]), set[_Leaf](), dict[str, None]()
    for tally in tallies:
        stored[tally["schema"]] = None
        delicate.update((tuple(path), kind) for path, kind in tally["delicate"])
    for own in stored:
        schema = unify(schema, pa.ipc.read_schema(pa.py_buffer(base64.b64decode(own))))
    if len(schema) > MAX_KEYS:
        raise RiffleError(
            f"The rows have over {MAX_KEYS:,} distinct fields. Choose some with a step of the kind `select`."
        )
    types = {path: array.type for path, array in _leaves((), pa.nulls(0, pa.struct(schema)))}
    as_text = {path[0] for path, kind in delicate if path in types and str(types[path]) != kind}
    as_text |= {
        p[0] for p, kind in types.items() if as_json and (pa.types.is_map(kind) or isinstance(kind, pa.JsonType))
    }
    return pa.schema(json_field(f.name) if f.name in as_text else _plain(storable(f), True) for f in schema)


def as_written(schema: pa.Schema) -> pa.Schema:
    """JSON text is then a string like any other."""
    return pa.schema(_plain(field, False) for field in schema)


def in_schema(rows: pa.RecordBatch, schema: pa.Schema, written: pa.Schema) -> pa.RecordBatch:
    columns = zip(conform(rows, schema).columns, written, strict=True)
    return pa.RecordBatch.from_arrays([array.view(field.type) for array, field in columns], schema=written)


def _plain(field: pa.Field, keeps_marks: bool) -> pa.Field:
    """Nullable throughout, since rows of another source may lack it."""
    kind = field.type
    if is_json(field):
        return json_field(field.name) if keeps_marks else pa.field(field.name, pa.large_string())
    if pa.types.is_struct(kind):
        kind = pa.struct([_plain(child, keeps_marks) for child in kind])
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        kind = pa.list_(_plain(kind.value_field, keeps_marks).type)
    return pa.field(field.name, kind)


def _leaves(path: tuple[str, ...], array: pa.Array) -> Iterator[_Leaf]:
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _leaves((*path, field.name), child)
    elif is_list(array.type):
        yield from _leaves(path, array.flatten())
    else:
        yield path, array
