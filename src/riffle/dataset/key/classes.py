"""The members of a user's class that can affect a result."""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

_BOOKKEEPING = ("_abc_impl", "_is_protocol", "_hashable_values_", "_member_map_", "_value2member_map_")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_compiled(kind: type) -> bool:
    """Such a type often names a module that cannot be imported, which would pass for the user's own."""
    return not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def class_members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in list(vars(kind).items()):
        is_special = name.startswith("__") and name.endswith("__")
        if is_special:
            if not name.startswith("__annotate") and _is_written_method(member):
                yield name, member
        elif not (name in _BOOKKEEPING or _is_slot(member)):
            yield name, member
    if fields := _fields(kind):
        yield "fields", fields


def _is_written_method(member: Any) -> bool:
    """Those that `dataclass` and the like generate have no source, and follow from the fields."""
    if isinstance(member, functools.partialmethod | functools.singledispatchmethod):
        return True
    function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
    if not isinstance(function, types.FunctionType):
        return isinstance(member, types.FunctionType)
    return function.__code__.co_filename != "<string>" or function.__name__ == "__call__"


def _is_slot(member: object) -> bool:
    return inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)


def _fields(kind: type) -> list[Any]:
    """Names and defaults, which these libraries keep away from the class's own attributes."""
    members = vars(kind)
    if "__dataclass_fields__" in members:
        return [
            (name, [value for value in (field.default, field.default_factory) if value is not dataclasses.MISSING])
            for name, field in members["__dataclass_fields__"].items()
        ]
    if "__pydantic_fields__" in members:
        # Types and constraints decide what is valid, and descriptions go into the schema.
        fields = members["__pydantic_fields__"].items()
        return [kind.__doc__, *((name, field.annotation, list(field.__repr_args__())[1:]) for name, field in fields)]
    if hasattr(kind, "__struct_defaults__"):
        defaults = [getattr(default, "factory", default) for default in kind.__struct_defaults__]
        return [getattr(kind, "__struct_fields__", ()), defaults]
    return []
