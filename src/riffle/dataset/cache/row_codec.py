"""What a map makes of a row, as a frame: only the columns that it adds or changes.

Tokenized rows are mostly lists of integers that can be made again faster than they can be decoded: a mask of ones, and
labels that repeat the ids, at once or after a masked prompt. Those are stored as recipes.

    frame = [columns with None for those, [[column, number, times, other column or None], ...], dropped or None]

`dropped` lists the columns that the row loses. It is None if none is kept, so that the row need not be read.
"""

from collections.abc import Collection
from operator import countOf
from typing import Any

from riffle.dataset.cache.codec import decode, encode

_SHORTEST_LIST = 16
_IMMUTABLE = (str, int, float, bool, type(None), bytes)

_Row = dict[Any, Any]
_Recipe = tuple[int, int, str | None]
"""A number so many times, and then what another column holds from that place on."""


class Given:
    """A row before the function gets it, and perhaps edits it in place."""

    def __init__(self, row: _Row, removed: Collection[str]) -> None:
        self.names = list(row)
        self._kept = {name: (value, _state(value)) for name, value in row.items() if name not in removed}

    def encode_change(self, row: _Row) -> bytes:
        kept = self._kept
        same = {name for name, (old, state) in kept.items() if _is_same(row.get(name, kept), old, state)}
        if not same:
            return encode_change(row, None)
        dropped = [name for name in self.names if name not in row]
        return encode_change({name: value for name, value in row.items() if name not in same}, dropped)


def _state(value: Any) -> bytes | None:
    """None for a value that cannot be edited."""
    try:
        return None if type(value) in _IMMUTABLE else encode(value)
    except TypeError:
        return b""


def _is_same(new: Any, old: Any, state: bytes | None) -> bool:
    if state is None:
        return new is old or (type(new) is type(old) is str and new == old)
    return new is old and state == _state(new) != b""


def apply_change(row: _Row, columns: _Row, dropped: list[Any]) -> _Row:
    for name in dropped:
        row.pop(name, None)
    row.update(columns)
    return row


def encode_change(row: _Row, dropped: list[Any] | None) -> bytes:
    stored: dict[str, list[int]] = {}
    recipes = []
    for name, value in row.items():
        if type(name) is str and type(value) is list and len(value) >= _SHORTEST_LIST:
            if recipe := _find_recipe(value, stored):
                recipes.append((name, *recipe))
            else:
                stored[name] = value
    return encode([row | {recipe[0]: None for recipe in recipes}, recipes, dropped])


def decode_change(frame: bytes) -> tuple[_Row, list[Any] | None]:
    row, recipes, dropped = decode(frame)
    for name, number, times, other in recipes:
        row[name] = _make(row, number, times, other)
    return row, dropped


def _make(columns: _Row, number: int, times: int, other: str | None) -> list[int]:
    return [number] * times if other is None else [number] * times + columns[other][times:]


def _find_recipe(values: list[Any], stored: dict[str, list[Any]]) -> _Recipe | None:
    first, last, size = values[0], values[-1], len(values)
    if type(first) is not int or type(last) is not int:
        return None
    if first == last and _are_integers(values) and values.count(first) == size:
        return first, size, None
    for name, other in stored.items():
        if other is values and _are_integers(values):
            return first, 0, name
        if len(other) == size and type(other[-1]) is int and other[-1] == last and _are_integers(other + values):
            times = 0 if other[0] == first else values.count(first)
            if _make(stored, first, times, name) == values:
                return first, times, name
    return None


def _are_integers(values: list[Any]) -> bool:
    """By type, since 1, 1.0 and True are equal in Python."""
    return countOf(map(type, values), int) == len(values)
