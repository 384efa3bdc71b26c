"""Convert a batch to a wider schema, without changing a value."""

from collections.abc import Sequence

import pyarrow as pa

from riffle.formats.schema import is_json, json_field

_Column = tuple[pa.Field, pa.Array]


def conform(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The batch in `schema`, which came from `unify` or `storable`.

    The result's schema is wider still where an integer has no exact float: that field is JSON text.
    """
    if batch.schema.equals(schema, check_metadata=True):
        return batch
    fields, arrays = _conform_fields(batch.schema, batch.columns, schema, batch.num_rows)
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))


def _conform_fields(
    fields: Sequence[pa.Field], arrays: Sequence[pa.Array], wanted: Sequence[pa.Field], rows: int
) -> tuple[list[pa.Field], list[pa.Array]]:
    present = {field.name: (field, array) for field, array in zip(fields, arrays, strict=True)}
    columns = [
        _conform_column(*present[field.name], field) if field.name in present else (field, pa.nulls(rows, field.type))
        for field in wanted
    ]
    return [field for field, _ in columns], [array for _, array in columns]


def _conform_column(field: pa.Field, array: pa.Array, wanted: pa.Field) -> _Column:
    if is_json(field) or field.equals(wanted, check_metadata=True):
        return wanted, array
    converted = None if is_json(wanted) else _convert(array, wanted.type)
    if converted is not None:
        return wanted.with_type(converted.type), converted
    from riffle.formats.json_encode import encode_values  # Loads numba, which few inputs need here.

    return json_field(field.name), encode_values(field, array)


def _convert(array: pa.Array, kind: pa.DataType) -> pa.Array | None:
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    if pa.types.is_struct(kind):
        fields, arrays = _conform_fields(array.type, array.flatten(), kind, len(array))
        return pa.StructArray.from_arrays(arrays, fields=fields, mask=array.is_null())
    if pa.types.is_list(kind):
        array = pa.concat_arrays([array])  # Drops the items outside a slice.
        items = _convert(array.values, kind.value_type)
        return None if items is None else pa.ListArray.from_arrays(array.offsets, items, mask=array.is_null())
    try:
        return array.cast(kind)
    except pa.ArrowInvalid:
        return None
