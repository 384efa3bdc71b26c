"""What `riffle sql` prints."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from riffle.cli.text import align, many, printable
from riffle.formats.columns.schema import json_field
from riffle.formats.jsonl.encode import encode_rows

_MOST_ROWS = 1000
_LONGEST_CELL = 100


def describe_table(table: pa.Table, as_json: bool) -> Iterator[str]:
    shown = table if as_json else table[:_MOST_ROWS].rename_columns(list(map(str, range(table.num_columns))))
    lines = (line for batch in shown.to_batches() for line in encode_rows(_with_plain_numbers(batch)).to_pylist())
    if as_json:
        yield json.dumps({"rows": list(map(json.loads, lines))})
        return
    rows = [list(map(_cell, json.loads(line).values())) for line in lines]
    sides = "".join(">" if pa.types.is_primitive(f.type) or pa.types.is_decimal(f.type) else "<" for f in table.schema)
    yield from align([list(map(_cell, table.column_names)), *rows], sides)
    if len(table) > len(rows):
        yield f"And {many(len(table) - len(rows), 'more row')}. Pass --json for all of them."


def _with_plain_numbers(batch: pa.RecordBatch) -> pa.RecordBatch:
    """DuckDB gives a sum as a decimal, which JSON would spell as a string."""
    for at, field in enumerate(batch.schema):
        if pa.types.is_decimal(field.type):
            spelled = batch.column(at).cast(pa.string())
            batch = batch.set_column(at, json_field(field.name), spelled.cast(pa.large_string()))
    return batch


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    text = printable(
        value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    )
    return text if len(text) <= _LONGEST_CELL else f"{text[: _LONGEST_CELL - 3]}..."
