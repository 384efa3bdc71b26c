"""Where code only reads attributes of an object, those count in the key, and the rest of it does not.

Otherwise `args.max_length` would bring in `args.local_rank`, and no two ranks would share a key.
"""

import inspect
import types
from collections.abc import Iterable
from typing import Any

from riffle.dataset.key.bytecode import code_facts
from riffle.dataset.key.libraries import library_version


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
