"""Which attributes of an object, and which members of a module, a function can reach.

Only those are keyed and copied. Otherwise `args.max_length` would bring in `args.local_rank`, and no two ranks would
share a key.
"""

import inspect
import re
import types
from collections.abc import Collection, Iterable, Mapping
from enum import IntEnum
from typing import Any

from riffle.functions.bytecode import code_facts
from riffle.functions.libraries import library_version

_BY_COMPUTED_NAME = {"getattr", "hasattr", "vars", "globals", "eval", "exec", "__dict__", "attrgetter"}
# A slow tokenizer's record of its calls.
_MEMOS = ("cache", "deprecation_warnings")


class Use(IntEnum):
    """How much of a module the code may reach, beyond the names that it spells out."""

    ATTRIBUTES = 0
    GLOBALS = 1
    """It is the code's own, through `globals()` or `eval`."""
    UNKNOWN = 2
    """It was imported on the way, or lies within something else."""
    PASSED_ON = 3


def attributes_of_self(function: object) -> tuple[str, ...] | None:
    """What a method of the user's reads from its first argument. None if it uses that in any other way."""
    if not isinstance(function, types.FunctionType) or library_version(function.__globals__.get("__name__")):
        return None
    code = function.__code__
    return code_facts(code).attributes_read.get(code.co_varnames[0], ()) if code.co_argcount else None


def attribute_values(owner: object, names: Iterable[str] | None) -> dict[str, Any] | None:
    """The attributes, and those that the methods among them read in turn. None if the whole object counts."""
    kind = type(owner)
    is_plain = not isinstance(kind.__getattribute__, types.FunctionType) and hasattr(owner, "__dict__")
    if names is None or not is_plain or isinstance(owner, type | types.ModuleType | types.FunctionType):
        return None
    found: dict[str, Any] = {}
    waiting = list(names)
    while waiting:
        name = waiting.pop(0)
        if name in found:
            continue
        try:
            found[name] = value = inspect.getattr_static(owner, name)
        except AttributeError:
            return None
        if hasattr(type(value), "__get__") and vars(owner).get(name) is not value:
            more = attributes_of_self(value.fget if isinstance(value, property) else value)
            if more is None:
                return None
            waiting += more
    return found


def wanted_of_module(members: Mapping[str, Any], use: Use, names: Collection[str]) -> list[str]:
    """`names` are all that the user's code spells out."""
    has_computed_names = not _BY_COMPUTED_NAME.isdisjoint(names)

    def is_wanted(name: str, member: object) -> bool:
        if name.startswith("__"):
            return name == "__getattr__" or (name in ("__file__", "__version__", "__all__") and name in names)
        if name in names or use == Use.PASSED_ON:
            return True
        if not has_computed_names or use == Use.ATTRIBUTES:
            return False
        # A script's other objects, such as its model, would make every launch miss.
        is_plain = inspect.isclass(member) or inspect.ismodule(member) or is_constant(member)
        return use == Use.UNKNOWN or (is_plain and not name.startswith("_")) or inspect.isfunction(member)

    return [name for name, member in list(members.items()) if is_wanted(name, member)]


def wanted_of_tokenizer(members: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """Such as a prefix that the user keeps on it."""
    return [name for name, member in members.items() if name in names and name not in _MEMOS and is_constant(member)]


def is_constant(value: object, depth: int = 8) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        return depth > 0 and all(is_constant(item, depth - 1) for item in value)
    return value is None or isinstance(value, str | bytes | int | float | re.Pattern) or inspect.isfunction(value)
