"""Tell whether Arrow's reader has changed a value: it fills in and orders an object's keys, and makes 5.0 of 5."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.formats.columns.schema import is_string
from riffle.formats.jsonl.lines import Lines


def is_read_exactly(batch: pa.RecordBatch, lines: Lines) -> bool:
    """`batch` is what Arrow made of the lines, so they are valid JSON. False may also mean that it cannot be told."""
    doubtful = np.zeros(len(batch), np.bool_)
    for column in batch.columns:
        doubtful |= _may_be_changed(column)
    if not doubtful.any():
        return True
    texts = lines.as_array() if doubtful.all() else lines.as_array().filter(doubtful)
    pattern = rf"^\s*\{{(?:(?:{'|'.join(map(_member, batch.schema))}),?)*\s*\}}\s*$"
    try:
        return bool(pc.all(pc.match_substring_regex(texts, pattern)).as_py())
    except pa.ArrowInvalid:  # The pattern is too large.
        return False


def _may_be_changed(array: pa.Array) -> NDArray[np.bool_] | bool:
    """For each value, or for all."""
    if pa.types.is_list(array.type):
        return bool(np.any(_may_be_changed(array.flatten())))
    if pa.types.is_floating(array.type):
        return np.equal(numbers := array.to_numpy(zero_copy_only=False), np.floor(numbers))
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
