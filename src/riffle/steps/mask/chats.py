"""Rewrite the strings of the chats in a column. A row's text may be made from one, which then stays beside it."""

from collections.abc import Callable
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from riffle.formats.columns.chats import is_chat
from riffle.formats.columns.schema import is_json, is_list, is_string

Rewrite = Callable[[pa.Array], pa.Array]
"""Of large strings. It gives the same array if nothing changes."""


def with_chats_rewritten(field: pa.Field, array: pa.Array, rewrite: Rewrite, in_chat: bool = False) -> pa.Array:
    """The same array if nothing changes. With `in_chat`, all its strings count as a chat's."""
    kind = array.type
    if is_json(field):
        return _of_json(array, rewrite, in_chat)
    if in_chat and is_string(kind):
        old = array.cast(pa.large_string())
        return array if (new := rewrite(old)) is old else new.cast(kind)
    if pa.types.is_struct(kind):
        before = array.flatten()
        after = [with_chats_rewritten(*column, rewrite, in_chat) for column in zip(kind, before, strict=True)]
        if any(new is not old for new, old in zip(after, before, strict=True)):
            return pa.StructArray.from_arrays(after, fields=list(kind), mask=array.is_null())
    elif is_list(kind) or pa.types.is_map(kind):
        is_map, old = pa.types.is_map(kind), array.values
        # The keys of a map are not known from its type.
        has_messages = pa.types.is_map(old.type) or (pa.types.is_struct(old.type) and is_chat([_keys(old.type)]))
        new = with_chats_rewritten(kind.field(0), old, rewrite, in_chat or (has_messages and not is_map))
        if new is not old:
            buffers = array.buffers()[: kind.num_buffers]
            return pa.Array.from_buffers(kind, len(array), buffers, offset=array.offset, children=[new])
    return array


def _keys(kind: pa.DataType) -> dict[str, None]:
    return dict.fromkeys(field.name for field in kind)


def _of_json(array: pa.Array, rewrite: Rewrite, in_chat: bool) -> pa.Array:
    if not in_chat and not pc.any(pc.match_substring(array, "[{")).as_py():
        return array
    values = [text and msgspec.json.decode(text) for text in array.to_pylist()]
    strings: dict[str, str] = {}
    for value in values:
        _walked(value, lambda string: strings.setdefault(string, string), in_chat)
    old = pa.array(list(strings), pa.large_string())
    if (new := rewrite(old)) is old:
        return array
    strings.update(zip(old.to_pylist(), new.to_pylist(), strict=True))
    changed = (_walked(value, strings.__getitem__, in_chat) for value in values)
    return pa.array([None if value is None else msgspec.json.encode(value) for value in changed], array.type)


def _walked(value: Any, change: Callable[[str], str], in_chat: bool) -> Any:
    if isinstance(value, dict):
        return {key: _walked(item, change, in_chat) for key, item in value.items()}
    if isinstance(value, list):
        in_chat = in_chat or is_chat(value)
        return [_walked(item, change, in_chat) for item in value]
    return change(value) if in_chat and isinstance(value, str) else value
