"""Selectors such as `messages[].content`, and the dotted paths that name their matches."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from riffle.errors import RefusedError

KeyPath = tuple[str | int, ...]
"""The keys and indices that lead to a value."""
_Step = str | int | None
"""A key, an index, or None for every item."""

_STEP = re.compile(
    r"""\[\s*(?:
          (?P<double>"(?:[^"\\]|\\.)*") | '(?P<single>[^']*)' | (?P<index>-?\d{1,18}) | \*? | (?P<word>[^]["']+?)
        )\s*]
        | (?P<key>[^].[]+)
        | (?P<dot>\.)""",
    re.VERBOSE | re.DOTALL,
)
_PLAIN_KEY = re.compile(r"[^].[]+(\.[^].[]+)*")
_MOST_FIELDS_LISTED = 60


@dataclass(frozen=True)
class Selector:
    text: str
    steps: tuple[_Step, ...]

    @classmethod
    def parse(cls, text: str) -> "Selector":
        steps: list[_Step] = []
        at, text = 0, text.strip()
        while at < len(text):
            if not (found := _STEP.match(text, at)):
                raise RefusedError(
                    f"The selector {text} has a bracket or quote without its partner, from column {at + 1}. "
                    'Write it like a.b, a[0].b, a[].b or a["x.y"], in quotes for the shell.'
                )
            if found.lastgroup != "dot":
                steps.append(_step(found))
            at = found.end()
        return cls(text, tuple(steps))

    def matches(self, value: Any) -> list[tuple[KeyPath, Any]]:
        return list(_follow(value, self.steps, ()))

    def keys_among(self, keys: list[str]) -> list[str]:
        """Those of a record's that a match can lie in."""
        if not self.steps or not isinstance(first := self.steps[0], str):
            return keys
        return [key for key in keys if f"{key}.".startswith(f"{first}.")]


def _step(found: re.Match[str]) -> _Step:
    if found.lastgroup == "double":
        try:
            return json.loads(found["double"], strict=False)
        except ValueError:
            return found["double"][1:-1]
    if found.lastgroup == "index":
        return int(found["index"])
    return found[found.lastgroup] if found.lastgroup else None


def _follow(value: Any, steps: tuple[_Step, ...], place: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if not steps:
        yield place, value
    elif steps[0] is None:
        for key, item in children(value):
            yield from _follow(item, steps[1:], (*place, key))
    elif isinstance(value, list):
        if isinstance(index := steps[0], int) and -len(value) <= index < len(value):
            yield from _follow(value[index], steps[1:], (*place, index % len(value)))
    elif isinstance(value, dict):
        # A flattened column is named `meta.url`, and the selector `meta.url` should find that too.
        for taken, step in enumerate(steps, 1):
            if not isinstance(step, str):
                break
            if (key := ".".join(map(str, steps[:taken]))) in value:
                yield from _follow(value[key], steps[taken:], (*place, key))


def children(value: Any) -> list[tuple[str | int, Any]]:
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def dotted(place: KeyPath) -> str:
    """It can be given back as a selector."""
    return ".".join(f"[{step}]" if isinstance(step, int) else _spelled(step) for step in place)


def _spelled(key: str) -> str:
    return key if _PLAIN_KEY.fullmatch(key) and key == key.strip() else f"[{json.dumps(key, ensure_ascii=False)}]"


def list_fields(value: Any) -> list[str]:
    """A selector for each leaf, with `[]` for all the items of a list. Past a limit, the deepest are left out."""
    fields: dict[str, int] = {}
    waiting = [("", 0, value)]
    while waiting:
        name, depth, value = waiting.pop()
        below = children(value)
        if name and not below:
            fields.setdefault(name, depth)
        for key, item in reversed(below):
            step = "[]" if isinstance(key, int) else "." * bool(name) + _spelled(key)
            waiting.append((name + step, depth + 1, item))
    kept = set(sorted(fields, key=fields.__getitem__)[:_MOST_FIELDS_LISTED])
    others = len(fields) - len(kept)
    return [name for name in fields if name in kept] + [f"and {others:,} more"] * bool(others)
