"""Give JSON values Arrow types that hold them exactly, and reconcile types that differ.

A field whose values no Arrow type can hold is stored as JSON text and marked, so that the shards get
the values back.

Typing is loose unless it is asked to be `exact`. Loosely, objects get each other's keys, as nulls and in one order, and
integers beside fractions become floats. Exactly, such a field is JSON text as a whole.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MAX_KEYS = 10_000

_JSON_MARK = {b"riffle.json": b"1"}
_EXACT_FLOAT_LIMIT = 2**53
# Each key of a struct is a column for every row. Past these, an object is data, not a record.
_MOST_STRUCT_LEAVES = 256
_MOST_CELLS_FOR_A_VALUE = 32
_DEEPEST_STRUCT = 12
_TIME_UNITS = ("s", "ms", "us", "ns")

_SCALARS = {str: pa.large_string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


def json_field(name: str) -> pa.Field:
    return pa.field(name, pa.large_string(), metadata=_JSON_MARK)


def is_json(field: pa.Field) -> bool:
    return bool(field.metadata) and _JSON_MARK.items() <= field.metadata.items() and is_string(field.type)


def as_published(field: pa.Field) -> pa.Field:
    """JSON text in Arrow's own type for it, by which other programs know it."""
    return field.with_type(pa.json_()) if is_json(field) else field


def from_published(field: pa.Field) -> pa.Field:
    marked = field.with_type(pa.large_string())
    return marked if isinstance(field.type, pa.JsonType) and is_json(marked) else field


def is_string(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def contains_json(field: pa.Field) -> bool:
    return is_json(field) or any(contains_json(child) for child in _children(field.type))


def has_exact_floats(array: pa.Array) -> bool:
    """False if a float is so large that it may be an integer that was rounded."""
    if pa.types.is_struct(array.type):
        return all(has_exact_floats(child) for child in array.flatten())
    if pa.types.is_list(array.type):
        return has_exact_floats(array.flatten())
    return not pa.types.is_floating(array.type) or (pc.max(pc.abs(array)).as_py() or 0) < _EXACT_FLOAT_LIMIT


def column_from_values(
    name: str, values: Sequence[Any], depth: int = 0, *, exact: bool = False
) -> tuple[pa.Field, pa.Array]:
    """A column of Python's JSON values."""
    array = _typed_array(values, depth, exact)
    if array is not None and _leaves(array.type) <= _MOST_STRUCT_LEAVES:
        return pa.field(name, array.type), array
    encode = msgspec.json.Encoder().encode
    texts = pa.array([None if value is None else encode(value) for value in values], pa.large_binary())
    return json_field(name), texts.view(pa.large_string())


def _typed_array(values: Sequence[Any], depth: int, exact: bool) -> pa.Array | None:
    kinds = set(map(type, values)) - {type(None)}
    if not kinds:
        return pa.nulls(len(values))
    if kinds == {int, float} and not exact:
        if any(type(value) is int and abs(value) > _EXACT_FLOAT_LIMIT for value in values):
            return None
        kinds = {float}
    if len(kinds) > 1:
        return None
    (kind,) = kinds
    if kind in _SCALARS:
        try:
            return pa.array(values, _SCALARS[kind])
        except OverflowError:
            return None
    if depth >= _DEEPEST_STRUCT:
        return None
    nulls = pa.array([value is None for value in values], pa.bool_())
    if kind is list:
        items = _typed_array(list(chain.from_iterable(filter(None, values))), depth + 1, exact)
        offsets = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int32)
        return None if items is None else pa.ListArray.from_arrays(offsets, items, mask=nulls)
    keys = dict.fromkeys(chain.from_iterable(filter(None, values)))
    if exact and (not keys or len({tuple(value) for value in values if value is not None}) > 1):
        return None
    if len(keys) > _MOST_STRUCT_LEAVES or any("\0" in key for key in keys):
        return None
    sizes = list(map(len, filter(None, values)))
    if len(keys) * len(sizes) > _MOST_CELLS_FOR_A_VALUE * sum(sizes):
        return None
    if not keys:
        return pa.array(values, pa.struct([]))
    objects = [value or {} for value in values]
    columns = [column_from_values(key, [value.get(key) for value in objects], depth + 1, exact=exact) for key in keys]
    fields, arrays = zip(*columns, strict=True)
    return (
        None if exact and any(map(is_json, fields)) else pa.StructArray.from_arrays(arrays, fields=fields, mask=nulls)
    )


def unify(first: pa.Schema, second: pa.Schema, *, exact: bool = False) -> pa.Schema:
    """A schema that can hold the rows of both, with the fields in order of first appearance."""
    return first if first.equals(second, check_metadata=True) else pa.schema(_unify_fields(first, second, exact))


def _unify_fields(first: Sequence[pa.Field], second: Sequence[pa.Field], exact: bool) -> list[pa.Field]:
    fields = {field.name: field for field in first}
    for field in second:
        earlier = fields.get(field.name)
        if earlier is None or pa.types.is_null(earlier.type):
            fields[field.name] = field
        elif not pa.types.is_null(field.type) and not earlier.equals(field, check_metadata=True):
            kind = None if is_json(earlier) or is_json(field) else _unify_types(earlier.type, field.type, exact)
            fields[field.name] = json_field(field.name) if kind is None else pa.field(field.name, kind)
    return list(fields.values())


def _unify_types(first: pa.DataType, second: pa.DataType, exact: bool) -> pa.DataType | None:
    if pa.types.is_null(first) or pa.types.is_null(second):
        return second if pa.types.is_null(first) else first
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        struct = pa.struct(_unify_fields(first, second, exact))
        if exact and (first.names != second.names or any(map(is_json, struct))):
            return None
        return struct if _leaves(struct) <= _MOST_STRUCT_LEAVES else None
    if first == second:
        return first
    if is_list(first) and is_list(second):
        items = _unify_types(first.value_type, second.value_type, exact)
        return None if items is None else pa.list_(items)
    kinds = first, second
    if all(map(is_string, kinds)):
        return pa.large_string()
    if all(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) for kind in kinds):
        return pa.large_binary()
    if all(map(pa.types.is_integer, kinds)):
        return pa.int64()
    if all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in kinds):
        return None if exact and any(map(pa.types.is_integer, kinds)) else pa.float64()
    if all(map(pa.types.is_timestamp, kinds)) and bool(first.tz) == bool(second.tz):
        return pa.timestamp(max(first.unit, second.unit, key=_TIME_UNITS.index), first.tz)
    return None


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def storable(field: pa.Field) -> pa.Field:
    """The field as Parquet can hold it: Parquet has no type for an object without keys."""
    kind = _storable_type(field.type)
    return json_field(field.name) if kind is None else field.with_type(kind)


def _storable_type(kind: pa.DataType) -> pa.DataType | None:
    if pa.types.is_struct(kind):
        return pa.struct([storable(field) for field in kind]) if kind.num_fields else None
    if pa.types.is_list(kind):
        items = _storable_type(kind.value_type)
        return None if items is None else pa.list_(kind.value_field.with_type(items))
    return kind


def with_leaves(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """The type, with `change` applied to whatever its structs and lists hold."""
    fields = [field.with_type(with_leaves(field.type, change)) for field in _children(kind)]
    if fields == _children(kind):
        return change(kind)
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    if pa.types.is_map(kind):
        return pa.map_(*fields[0].type)
    return pa.large_list(fields[0]) if pa.types.is_large_list(kind) else pa.list_(fields[0])


def cast_leaves(batch: pa.RecordBatch, change: Callable[[pa.DataType], pa.DataType]) -> pa.RecordBatch:
    for index, field in enumerate(batch.schema):
        if (kind := with_leaves(field.type, change)) != field.type:
            batch = batch.set_column(index, field.with_type(kind), batch.column(index).cast(kind, safe=False))
    return batch


def count_leaves(schema: pa.Schema) -> int:
    return _leaves(pa.struct(schema))


def widest_item(fields: Iterable[pa.Field]) -> int:
    """The most leaves that an item of any list has."""
    inner = (_leaves(f.type) if pa.types.is_list(f.type) else widest_item(_children(f.type)) for f in fields)
    return max(inner, default=0)


def _children(kind: pa.DataType) -> list[pa.Field]:
    return [kind.field(index) for index in range(kind.num_fields)]


def _leaves(kind: pa.DataType) -> int:
    return sum(_leaves(child.type) for child in _children(kind)) or 1
