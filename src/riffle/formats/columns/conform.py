"""Convert a batch to a wider schema, without changing a value."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.formats.batch import Column, as_rows
from riffle.formats.columns.schema import (
    column_from_values,
    contains_json,
    is_json,
    is_list,
    json_field,
    storable,
    unify,
)


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The batch in `schema`, which came from `unify` or `storable`.

    The result's schema is wider still where an integer has no exact float: that field is JSON text.
    """
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    fields, arrays = _conform_fields(batch.schema, batch.columns, schema, batch.num_rows)
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def in_one_schema(batches: Sequence[pa.RecordBatch], schema: pa.Schema, *, exact: bool = False) -> list[pa.RecordBatch]:
    """The narrowest that Parquet can hold, from `schema` on."""
    conformed = list(batches)
    while True:
        for batch in conformed:
            schema = unify(schema, batch.schema, exact=exact)
        schema = pa.schema([storable(field) for field in schema])
        conformed = [conform(batch, schema) for batch in batches]
        if all(batch.schema.equals(schema, check_metadata=True) for batch in conformed):
            return conformed


def interleave(parts: Sequence[tuple[NDArray[np.int64], Column]]) -> Column:
    """One column from several of one name, each with the rows that it fills."""
    joined = pa.concat_batches(in_one_schema([as_rows([column]) for _, column in parts], pa.schema([]), exact=True))
    return joined.schema.field(0), joined.column(0).take(np.argsort(np.concatenate([rows for rows, _ in parts])))


def loosened(field: pa.Field, array: pa.Array) -> Column:
    """JSON text in the loose type of its values."""
    if not is_json(field):
        return field, array
    return column_from_values(field.name, [text and msgspec.json.decode(text) for text in array.to_pylist()])


def unquoted(field: pa.Field, array: pa.Array) -> Column:
    """JSON text, at any depth, as plain text: a string is itself, and any other value stays spelled."""
    if is_json(field):
        texts = [msgspec.json.decode(text) if text and text[0] == '"' else text for text in array.to_pylist()]
        array = pa.array(texts, pa.large_string())
    elif contains_json(field) and pa.types.is_struct(field.type):
        fields, arrays = zip(*map(unquoted, field.type, array.flatten()), strict=True)
        array = pa.StructArray.from_arrays(arrays, fields=fields, mask=array.is_null())
    elif contains_json(field) and is_list(field.type):
        array = _with_items(array, unquoted(field.type.value_field, array.flatten())[1])
    return pa.field(field.name, array.type), array


def _with_items(lists: pa.Array, items: pa.Array) -> pa.Array:
    offsets = np.concatenate(([0], np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy()))).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, items, mask=lists.is_null())


def _conform_fields(
    fields: Sequence[pa.Field], arrays: Sequence[pa.Array], wanted: Sequence[pa.Field], rows: int
) -> tuple[list[pa.Field], list[pa.Array]]:
    present = {field.name: (field, array) for field, array in zip(fields, arrays, strict=True)}
    columns = [
        _conform_column(*present[field.name], field) if field.name in present else (field, pa.nulls(rows, field.type))
        for field in wanted
    ]
    return [field for field, _ in columns], [array for _, array in columns]


def _conform_column(field: pa.Field, array: pa.Array, wanted: pa.Field) -> Column:
    if is_json(field) or field.equals(wanted, check_metadata=True):
        return wanted, array
    converted = None if is_json(wanted) else _convert(array, wanted.type)
    if converted is not None:
        return wanted.with_type(converted.type), converted
    from riffle.formats.jsonl.encode import encode_values  # Loads numba, which few inputs need here.

    return json_field(field.name), encode_values(field, array)


def _convert(array: pa.Array, kind: pa.DataType) -> pa.Array | None:
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind):
        fields, arrays = _conform_fields(array.type, array.flatten(), kind, len(array))
        return pa.StructArray.from_arrays(arrays, fields=fields, mask=array.is_null())
    if pa.types.is_list(kind):
        items = _convert(array.flatten(), kind.value_type)
        return None if items is None else _with_items(array, items)
    try:
        return array.cast(kind)
    except pa.ArrowInvalid:
        return None
