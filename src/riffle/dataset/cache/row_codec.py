"""A mapped row as a frame, without the lists of integers that can be made again faster than they can be decoded.

Tokenized rows are mostly such lists: a mask of ones, and labels that repeat the ids, at once or after a masked prompt.

    frame = row | [row with None in those columns, [[column, number, times, other column or None], ...]]
"""

from operator import countOf
from typing import Any

from riffle.dataset.cache.codec import decode, encode

_SHORTEST_LIST = 16

_Row = dict[Any, Any]
_Recipe = tuple[int, int, str | None]
"""A number so many times, and then what another column holds from that place on."""


def encode_row(row: _Row) -> bytes:
    stored: dict[str, list[int]] = {}
    recipes: dict[str, _Recipe] = {}
    for name, value in row.items():
        if type(name) is str and _is_long_list_of_integers(value):
            if recipe := _find_recipe(value, stored):
                recipes[name] = recipe
            else:
                stored[name] = value
    if not recipes:
        return encode(row)
    return encode([row | dict.fromkeys(recipes), [(name, *recipe) for name, recipe in recipes.items()]])


def decode_row(frame: bytes) -> _Row:
    row = decode(frame)
    if type(row) is list:
        row, recipes = row
        for name, number, times, other in recipes:
            row[name] = _make(row, number, times, other)
    return row


def _make(columns: _Row, number: int, times: int, other: str | None) -> list[int]:
    return [number] * times if other is None else [number] * times + columns[other][times:]


def _is_long_list_of_integers(value: Any) -> bool:
    """By type, since 1, 1.0 and True are equal in Python."""
    return type(value) is list and len(value) >= _SHORTEST_LIST and countOf(map(type, value), int) == len(value)


def _find_recipe(values: list[int], stored: dict[str, list[int]]) -> _Recipe | None:
    first, last = values[0], values[-1]
    others = [name for name, other in stored.items() if len(other) == len(values) and other[-1] == last]
    recipes: list[_Recipe] = [(first, len(values), None)] * (first == last)
    recipes += [(first, 0 if stored[name][0] == first else values.count(first), name) for name in others]
    return next((recipe for recipe in recipes if _make(stored, *recipe) == values), None)
