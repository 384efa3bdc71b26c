"""Arrow batches as Python rows, for the user's edge."""

from typing import Any

import msgspec
import pyarrow as pa

from riffle.formats.columns.schema import cast_leaves, is_json


def python_rows(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Fields stored as JSON text get their values back. Times are cut to Python's microseconds."""
    batch = cast_leaves(batch, _in_microseconds)
    try:
        rows = batch.to_pylist()
    except OverflowError:
        columns = map(_values, batch.schema, batch.columns)
        rows = [dict(zip(batch.schema.names, values, strict=True)) for values in zip(*columns, strict=True)]
    for field in filter(_holds_json, batch.schema):
        for row in rows:
            row[field.name] = _restored(field, row[field.name])
    return rows


def _values(field: pa.Field, column: pa.Array) -> list[Any]:
    """A value with a date outside Python's years 1 to 9999 is given as the shards spell it."""
    from riffle.formats.jsonl.encode import encode_values  # Loads numba.

    values = []
    for row, scalar in enumerate(column):
        try:
            values.append(scalar.as_py())
        except OverflowError:
            values.append(msgspec.json.decode(encode_values(field, column.slice(row, 1))[0].as_py()))
    return values


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    if getattr(kind, "unit", None) != "ns":
        return kind
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else pa.time64("us")


def _is_json(field: pa.Field) -> bool:
    """By riffle's mark, or by Arrow's own type, which `datasets` gives its Json columns."""
    return is_json(field) or isinstance(field.type, pa.JsonType)


def _holds_json(field: pa.Field) -> bool:
    return _is_json(field) or any(_holds_json(field.type.field(index)) for index in range(field.type.num_fields))


def _restored(field: pa.Field, value: Any) -> Any:
    if value is None or not _holds_json(field):
        return value
    if _is_json(field):
        return msgspec.json.decode(value)
    if pa.types.is_struct(field.type):
        return {child.name: _restored(child, value[child.name]) for child in field.type}
    if pa.types.is_map(field.type):
        return [(key, _restored(field.type.item_field, item)) for key, item in value]
    return [_restored(field.type.value_field, item) for item in value]
