"""Which members of a module or tokenizer count in a key, judged by the names that the user's code holds."""

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any

GLOBALS = "globals()"

_BY_COMPUTED_NAME = {"getattr", "vars", "globals", "__dict__"}
# A slow tokenizer's record of its calls.
_MEMOS = ("cache", "deprecation_warnings")


def wanted_of_module(module: str, members: Mapping[str, Any], names: Collection[str], is_passed_on: bool) -> list[str]:
    """`is_passed_on` says that the code does more with the module than read attributes that it spells out."""
    is_any_reached = not _BY_COMPUTED_NAME.isdisjoint(names)

    def may_be_reached(name: str, member: object) -> bool:
        if inspect.isfunction(member):
            return True
        if not is_passed_on:
            return False
        # A script's other variables, such as its rank or the time, would make every launch miss.
        return inspect.isclass(member) or (_is_constant(member) and (module != GLOBALS or name.isupper()))

    return [
        name
        for name, member in list(members.items())
        if not name.startswith("__") and (name in names or (is_any_reached and may_be_reached(name, member)))
    ]


def wanted_of_tokenizer(members: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """Such as a prefix that the user keeps on it."""
    return [name for name, member in members.items() if name in names and name not in _MEMOS and _is_constant(member)]


def _is_constant(value: object, depth: int = 8) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return depth > 0 and all(_is_constant(item, depth - 1) for item in value)
    return value is None or isinstance(value, str | bytes | int | float | re.Pattern) or inspect.isfunction(value)
