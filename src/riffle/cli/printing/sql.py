"""What `riffle sql` prints: a table, JSON or CSV."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from rich.cells import cell_len

from riffle.cli.text import shortened, terminal_width
from riffle.errors import RefusedError
from riffle.escaping import safe_json, without_controls
from riffle.formats.columns.schema import is_string, json_field
from riffle.formats.jsonl.encode import encode_rows, encode_values
from riffle.inspect.query import streamed
from riffle.phrases import many

_MOST_ROWS = 1000
_WIDEST_CELL, _NARROWEST_CELL = 300, 12
_GAP = "  "
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?([eE][-+]?\d+)?\Z)([\t\r]|\s*[-=+@])")


def print_result(*, as_json: bool, as_csv: bool = False, **asked: Any) -> None:
    if as_json and as_csv:
        raise RefusedError("--json and --csv exclude each other. Choose one.")
    with streamed(**asked, limit=None if as_json or as_csv else _MOST_ROWS + 1) as result:
        if as_json:
            # Left open, so that no reader takes it for the whole result.
            _write(_json(result), if_cut="\n")
        elif as_csv:
            _write(_csv(result), if_cut='"riffle: the result is cut short here\n')
        else:
            print(*_table(result, terminal_width()), sep="\n", flush=True)


def _write(chunks: Iterator[str], if_cut: str) -> None:
    """As UTF-8, whatever the locale. A query that fails at once writes nothing."""
    ending = ""
    try:
        for chunk in chunks:
            ending = if_cut
            sys.stdout.buffer.write(chunk.encode())
        ending = ""
    finally:
        sys.stdout.buffer.write(ending.encode())
        sys.stdout.buffer.flush()


def _json(result: pa.RecordBatchReader) -> Iterator[str]:
    names, opening = _distinct(result.schema.names), '{"rows": ['
    for batch in filter(len, result):
        fields, arrays = zip(*map(_spellable, names, batch.columns), strict=True)
        for line in encode_rows(pa.record_batch(list(arrays), pa.schema(fields))):
            yield opening + "\n" + safe_json(line.as_py()[:-1])
            opening = ","
    yield "\n]}\n" if opening == "," else opening + "]}\n"


def _distinct(names: list[str]) -> list[str]:
    """An object can hold each key once."""
    keys: list[str] = []
    for name in names:
        others = (f"{name}_{number}" for number in range(1, len(names) + 1))
        keys.append(next(key for key in others if key not in (*keys, *names)) if name in keys else name)
    return keys


def _spellable(name: str, array: pa.Array) -> tuple[pa.Field, pa.Array]:
    if pa.types.is_decimal(array.type):  # As DuckDB gives a sum. JSON would spell it as a string.
        return json_field(name), array.cast(pa.string()).cast(pa.large_string())
    if pa.types.is_union(array.type):
        array = pa.array([None if value is None else str(value) for value in array.to_pylist()], pa.string())
    if pa.types.is_interval(array.type):
        array = pa.array(
            [v and f"P{v.months}M{v.days}DT{v.nanoseconds / 1e9:f}S" for v in array.to_pylist()], pa.string()
        )
    return pa.field(name, array.type), array


def _values(array: pa.Array) -> list[Any]:
    """Each is a text, a float or None."""
    if is_string(array.type) or pa.types.is_floating(array.type):
        return list(array.to_pylist())
    spelled = encode_values(*_spellable("", array)).to_pylist()
    return [json.loads(text) if text and text.startswith('"') else text for text in spelled]


def _csv(result: pa.RecordBatchReader) -> Iterator[str]:
    header = _csv_line(result.schema.names)
    for batch in result:
        yield header
        header = ""
        yield from map(_csv_line, zip(*map(_values, batch.columns), strict=True))
    yield header


def _csv_line(values: Any) -> str:
    texts = ("" if value is None else str(value) for value in values)
    csv.writer(line := io.StringIO()).writerow(f"'{text}" if _FORMULA.match(text) else text for text in texts)
    safe = without_controls(line.getvalue().removesuffix("\r\n"))
    # On a terminal, what follows a carriage return would hide what came before.
    return (safe.replace("\r", "\\r") if "\r" in safe and sys.stdout.isatty() else safe) + "\n"


def _table(result: pa.RecordBatchReader, width: int) -> Iterator[str]:
    columns = [[_cell(name)] for name in result.schema.names]
    for batch in result:
        for column, array in zip(columns, batch.columns, strict=True):
            column += map(_cell, _values(array))
    is_number = [pa.types.is_primitive(kind) or pa.types.is_decimal(kind) for kind in result.schema.types]
    wanted = [max(map(cell_len, column[: _MOST_ROWS + 1])) for column in columns]
    # A number that is cut would read as another.
    least = [max(map(len, c[1:]), default=0) if whole else 0 for c, whole in zip(columns, is_number, strict=True)]
    widths = _fitted(wanted, least, width)
    for row in list(zip(*columns, strict=True))[: _MOST_ROWS + 1]:
        yield _GAP.join(map(_padded, row, widths, is_number)).rstrip()
    notes = [f"These are the first {_MOST_ROWS:,} rows."] * (len(columns[0]) > _MOST_ROWS + 1)
    notes += [f"No room for {many(len(columns) - len(widths), 'more column')}."] * (len(widths) < len(columns))
    yield from (shortened(note, width) for note in (*notes, "Pass --csv or --json for all.") if notes)


def _fitted(wanted: list[int], least: list[int], width: int) -> list[int]:
    """The widths of the leading columns that fit. The widest give way first."""

    def capped(cap: int, count: int) -> list[int]:
        return [min(own, max(cap, floor)) for own, floor in zip(wanted[:count], least, strict=False)]

    def fits(widths: list[int]) -> bool:
        return sum(widths) + len(_GAP) * (len(widths) - 1) <= width

    count = next((n for n in range(len(wanted), 0, -1) if fits(capped(_NARROWEST_CELL, n))), 1)
    return next(filter(fits, (capped(cap, count) for cap in range(_WIDEST_CELL, 0, -1))), [width])


def _cell(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else shortened(value or "", _WIDEST_CELL)


def _padded(cell: str, width: int, to_the_right: bool) -> str:
    cell = cell if cell_len(cell) <= width else shortened(cell, width)
    padding = " " * (width - cell_len(cell))
    return padding + cell if to_the_right else cell + padding
