"""Rewrite every string in a column, however deep it lies."""

from collections.abc import Callable
from typing import Any

import msgspec
import pyarrow as pa

from riffle.formats.columns.schema import is_json, is_list, is_string

Rewrite = Callable[[pa.Array], pa.Array]
"""Of large strings. It gives the same array if nothing changes."""


def with_strings_rewritten(field: pa.Field, array: pa.Array, rewrite: Rewrite) -> pa.Array:
    """The same array if nothing changes."""
    kind = array.type
    if is_json(field):
        return _of_json(array, rewrite)
    if is_string(kind):
        old = array.cast(pa.large_string())
        return array if (new := rewrite(old)) is old else new.cast(kind)
    if pa.types.is_struct(kind):
        before = array.flatten()
        after = [with_strings_rewritten(*column, rewrite) for column in zip(kind, before, strict=True)]
        if any(new is not old for new, old in zip(after, before, strict=True)):
            return pa.StructArray.from_arrays(after, fields=list(kind), mask=array.is_null())
    elif is_list(kind) or pa.types.is_map(kind):
        old = array.values
        if (new := with_strings_rewritten(kind.field(0), old, rewrite)) is not old:
            buffers = array.buffers()[: kind.num_buffers]
            return pa.Array.from_buffers(kind, len(array), buffers, offset=array.offset, children=[new])
    return array


def _of_json(array: pa.Array, rewrite: Rewrite) -> pa.Array:
    values = [text and msgspec.json.decode(text) for text in array.to_pylist()]
    strings: dict[str, str] = {}
    for value in values:
        _walked(value, lambda string: strings.setdefault(string, string))
    old = pa.array(list(strings), pa.large_string())
    if (new := rewrite(old)) is old:
        return array
    strings.update(zip(old.to_pylist(), new.to_pylist(), strict=True))
    changed = (_walked(value, strings.__getitem__) for value in values)
    return pa.array([None if value is None else msgspec.json.encode(value) for value in changed], array.type)


def _walked(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _walked(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_walked(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
