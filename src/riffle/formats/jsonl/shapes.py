"""Tell whether Arrow's reader has changed a value: it fills in and orders an object's keys, and makes 5.0 of 5."""

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from riffle.formats.columns.schema import is_string
from riffle.formats.jsonl.lines import Lines


def is_read_exactly(batch: pa.RecordBatch, lines: Lines) -> bool:
    """`batch` is what Arrow made of the lines, so they are valid JSON. False may also mean that it cannot be told."""
    if not any(map(_may_be_changed, batch.columns)):
        return True
    pattern = rf"^\s*\{{(?:(?:{'|'.join(map(_member, batch.schema))}),?)*\s*\}}\s*$"
    try:
        return bool(pc.all(pc.match_substring_regex(lines.as_array(), pattern)).as_py())
    except pa.ArrowInvalid:  # The pattern is too large.
        return False


def _may_be_changed(array: pa.Array) -> bool:
    if pa.types.is_list(array.type):
        return _may_be_changed(array.flatten())
    if pa.types.is_floating(array.type):
        return bool(pc.any(pc.equal(array, pc.floor(array))).as_py())
    return bool(pa.types.is_struct(array.type))


def _member(field: pa.Field) -> str:
    key = "".join(rf"\x{byte:02x}" for byte in msgspec.json.encode(field.name))
    return rf"\s*{key}\s*:{_value(field.type)}"


def _value(kind: pa.DataType) -> str:
    if pa.types.is_struct(kind):
        own = rf"\{{{','.join(map(_member, kind))}\}}"
    elif pa.types.is_list(kind):
        own = rf"\[(?:{_value(kind.value_type)},?)*\s*\]"
    elif pa.types.is_floating(kind):
        own = r"-?\d+[.eE][-+\w]+"
    else:
        own = r'"(?:[^"\\]|\\.)*"' if is_string(kind) else r"[-\w]+"
    return rf"\s*(?:null|{own})\s*"
