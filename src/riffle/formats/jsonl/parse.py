"""Parse lines of JSON into Arrow batches that hold each value exactly."""

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.json

from riffle.formats.bad_input import Reject, fail
from riffle.formats.columns.schema import (
    MAX_KEYS,
    column_from_values,
    contains_json,
    count_leaves,
    has_exact_floats,
    unify,
    widest_item,
)
from riffle.formats.jsonl.lines import Lines
from riffle.formats.jsonl.nesting import TOO_DEEP, crowded_lines, is_too_deep
from riffle.formats.jsonl.shapes import is_read_exactly

REPAIRS_OF_VALUES = ("non_finite_numbers", "lone_surrogates")

_SAMPLE_ROWS = 32
# In a batch every row has a cell for every key, its own or not.
_MOST_CELLS = 1 << 21
_FEW_KEYS = 8
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_NAMES = {list: "an array", str: "a string", bool: "a boolean", type(None): "null"}
_REMEDY = "Fix or remove that record"


class _AnyObject(msgspec.Struct, gc=False):
    """Decoding into this checks an object's syntax and keeps nothing."""


_decode = msgspec.json.Decoder(dict).decode
_check_objects = msgspec.json.Decoder(_AnyObject).decode_lines
_split_objects = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode_lines


def check_lines(lines: Lines) -> None:
    """Raise unless each line is one JSON object."""
    if _skim(lines, _check_objects) is None:
        decode_rows(lines)


def sound_lines(lines: Lines, reject: Reject) -> Lines:
    """Those that are one JSON object each."""
    if _skim(lines, _check_objects) is not None:
        return lines
    bad = set()
    for index, row in enumerate(_decode_each(lines, Counter())):
        if isinstance(row, str):
            reject(lines.error(index, row))
            bad.add(index)
    return lines.without(bad) if bad else lines


def with_fields(lines: Lines, fields: Sequence[tuple[str, Any]]) -> Lines:
    """Added to each object that lacks them."""
    members = {key: msgspec.json.encode({key: value})[1:-1] for key, value in fields}
    longer = []
    for line, row in zip(lines, _skim(lines, _split_objects) or _decode_each(lines, Counter()), strict=True):
        added = [] if isinstance(row, str) else [member for key, member in members.items() if key not in row]
        longer.append(bytes(line[:-2]) + b"," * bool(row) + b",".join(added) + b"}" if added else bytes(line[:-1]))
    return Lines.joined(longer, lines.error, lines.places)


def decode_line(line: bytes) -> dict[str, Any]:
    """Of a line that was checked before."""
    try:
        return _decode(line)
    except msgspec.DecodeError:
        return _decode_leniently(line, Counter())


def decode_rows(lines: Lines) -> list[dict[str, Any]]:
    return _decode_rows(lines, Counter())


def line_keys(lines: Lines) -> dict[str, None]:
    """The keys of all the lines, in order of first appearance. Raises unless each line is one JSON object."""
    rows = _skim(lines, _split_objects)
    return dict.fromkeys(chain.from_iterable(decode_rows(lines) if rows is None else rows))


def _skim(lines: Lines, decode_lines: Callable[[Any], list[Any]]) -> list[Any] | None:
    """One value for each line, or None if a line needs a closer look."""
    try:
        rows = decode_lines(lines.data) if lines.are_braced() and lines.are_utf8() else []
    except (msgspec.DecodeError, RecursionError):
        return None
    if len(rows) != len(lines):
        return None
    crowded = [lines.part(row, row + 1).data for row in crowded_lines(lines.data, lines.offsets)]
    return None if is_too_deep(b"".join(crowded)) else rows


class JsonParser:
    """Parses the batches of one piece, in order.

    Arrow's reader is fast, but when it infers types it turns dates into timestamps and large integers
    into floats. So types are inferred here, and Arrow gets them as a schema that it must meet. A batch
    that does not meet it is parsed row by row, which widens the schema for the next.
    """

    def __init__(self, repairs: Counter[str], *, exact: bool = False) -> None:
        self._repairs, self._exact = repairs, exact
        self._schema: pa.Schema | None = None

    def save(self) -> tuple[pa.Schema | None, Counter[str]]:
        return self._schema, self._repairs.copy()

    def restore(self, saved: tuple[pa.Schema | None, Counter[str]]) -> None:
        self._schema = saved[0]
        self._repairs.clear()
        self._repairs.update(saved[1])

    def parse(self, lines: Lines) -> Iterator[tuple[pa.RecordBatch, Lines]]:
        """One batch, with its lines; or several, where rows are short and their keys many."""
        start = 0
        while start < len(lines):
            if self._schema is None:
                rest = lines.part(start, len(lines))
                self._schema = _to_batch(_decode_rows(rest, Counter(), _SAMPLE_ROWS), rest, self._exact).schema
            part = _first_lines(lines.part(start, len(lines)), self._schema)
            batch = _parse_with_arrow(part, self._schema)
            if batch is None or (self._exact and not is_read_exactly(batch, part)):
                part = part.part(0, _MOST_CELLS // max(len(line_keys(part)), 1) + 1)
                batch = _to_batch(_decode_rows(part, self._repairs), part, self._exact)
                self._schema = unify(self._schema, batch.schema, exact=self._exact)
                if len(self._schema) > MAX_KEYS:
                    raise part.error(len(part) - 1, _TOO_MANY_KEYS)
            yield batch, part
            start += len(part)


def _first_lines(lines: Lines, schema: pa.Schema) -> Lines:
    """As many as make a batch of bounded size. An object in a list has a cell for every key too."""
    lines = lines.part(0, _MOST_CELLS // count_leaves(schema) + 1)
    if (keys := widest_item(schema)) > _FEW_KEYS:
        braces = np.flatnonzero(np.frombuffer(lines.data, np.uint8) == ord("{"))[_MOST_CELLS // keys :][:1]
        return lines.part(0, int(np.searchsorted(lines.offsets, braces[0], side="right"))) if len(braces) else lines
    return lines


_TOO_MANY_KEYS = f"the rows up to here have over {MAX_KEYS:,} distinct keys. Move keys that vary into an object"


def _parse_with_arrow(lines: Lines, schema: pa.Schema) -> pa.RecordBatch | None:
    if not len(schema) or any(map(contains_json, schema)) or not lines.are_braced():
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(lines.data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines.data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except pa.ArrowException:
        return None
    if table.num_rows != len(lines):
        return None
    (batch,) = table.combine_chunks().to_batches()
    return batch if all(map(has_exact_floats, batch.columns)) else None


def _to_batch(rows: list[dict[str, Any]], lines: Lines, exact: bool) -> pa.RecordBatch:
    keys = dict.fromkeys(chain.from_iterable(rows))
    if len(keys) > MAX_KEYS:
        raise lines.error(len(rows) - 1, _TOO_MANY_KEYS)
    if not keys:
        return pa.RecordBatch.from_struct_array(pa.array(rows, pa.struct([])))
    columns = (column_from_values(key, [row.get(key) for row in rows], exact=exact) for key in keys)
    fields, arrays = zip(*columns, strict=True)
    return pa.RecordBatch.from_arrays(list(arrays), schema=pa.schema(fields))


def _decode_rows(lines: Lines, repairs: Counter[str], limit: int | None = None) -> list[dict[str, Any]]:
    rows = []
    for index, row in enumerate(_decode_each(lines.part(0, limit or len(lines)), repairs)):
        if isinstance(row, str):
            fail(lines.error(index, row))
        rows.append(row)
    return rows


def _decode_each(lines: Lines, repairs: Counter[str]) -> Iterator[dict[str, Any] | str]:
    """Each line's object, or its problem."""
    crowded = set(crowded_lines(lines.data, lines.offsets))
    for index, line in enumerate(lines):
        if index in crowded and is_too_deep(line):
            yield f"{TOO_DEEP}. {_REMEDY}"
            continue
        try:
            yield _decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            try:
                yield _decode_leniently(bytes(line), repairs)
            except ValueError as problem:
                yield f"{problem}. {_REMEDY}"


def _decode_leniently(line: bytes, repairs: Counter[str]) -> dict[str, Any]:
    """Take what Python's `json.dumps` writes though JSON forbids it, or say what is wrong."""
    try:
        row = json.loads(line.decode().rstrip("\n"))
        if isinstance(row, dict):
            return _repair(row, repairs)
    except UnicodeDecodeError as error:
        raise ValueError(f"not valid UTF-8 (byte {error.start + 1} is 0x{line[error.start]:02x})") from None
    except json.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        raise ValueError(f"not valid JSON ({cause} at column {error.colno})") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except ValueError:
        raise ValueError("an integer with too many digits (store it as a string)") from None
    raise ValueError(f"expected a JSON object, found {_JSON_NAMES.get(type(row), 'a number')}")


def _repair(value: Any, repairs: Counter[str]) -> Any:
    if isinstance(value, dict):
        return {_repair(key, repairs): _repair(item, repairs) for key, item in value.items()}
    if isinstance(value, list):
        return [_repair(item, repairs) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        repairs["non_finite_numbers"] += 1
        return None
    if isinstance(value, str) and _SURROGATE.search(value):
        value, replaced = _SURROGATE.subn("\ufffd", value)
        repairs["lone_surrogates"] += replaced
    return value
