"""A user's classes: which members can affect a result, and which classes can be copied."""

import abc
import contextlib
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, Generic

from riffle.functions.libraries import library_version

_BOOKKEEPING = ("_abc_impl", "_is_protocol", "_hashable_values_", "_member_map_", "_value2member_map_")
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_compiled(kind: type) -> bool:
    """Such a type often names a module that cannot be imported, which would pass for the user's own."""
    return not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_users_class(kind: type) -> bool:
    # `make_dataclass` and the like leave their own module's name on the user's class.
    return not is_compiled(kind) and (kind.__module__ == "types" or library_version(kind.__module__) is None)


def can_be_copied(kind: type) -> bool:
    """Not if making it runs code, as with an enum or a registry, nor if the caller may want to catch it."""
    hooks = (base for base in kind.__mro__ if "__init_subclass__" in vars(base) and base not in (object, Generic))
    return type(kind) in (type, abc.ABCMeta) and not issubclass(kind, BaseException) and not any(hooks)


def has_own_pickling(kind: type) -> bool:
    hooks = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")
    return any(hook in vars(base) for base in kind.__mro__ if not is_compiled(base) for hook in hooks)


def stored_attributes(value: object) -> dict[str, Any] | None:
    """All that an object of a user's class holds. None if a compiled base keeps more."""
    kind = type(value)
    if not is_users_class(kind) or any(is_compiled(base) for base in kind.__mro__ if base not in (object, Generic)):
        return None
    found = dict(vars(value)) if kind.__dictoffset__ else {}
    for name, slot in (item for base in kind.__mro__ for item in vars(base).items()):
        if inspect.ismemberdescriptor(slot):
            with contextlib.suppress(AttributeError):  # Not assigned yet.
                found[name] = slot.__get__(value)
    return found


def class_members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in list(vars(kind).items()):
        is_special = name.startswith("__") and name.endswith("__")
        if is_special:
            if not name.startswith("__annotate") and _is_written_method(member):
                yield name, member
        elif not (name in _BOOKKEEPING or is_slot(member)):
            yield name, member
    if fields := _fields(kind):
        yield "fields", fields
    # `dataclass` writes one of its own, from the fields.
    if isinstance(doc := vars(kind).get("__doc__"), str) and not doc.startswith(f"{kind.__name__}("):
        yield "docstring", doc


def _is_written_method(member: Any) -> bool:
    """Those that `dataclass` and the like generate have no source, and follow from the fields."""
    if isinstance(member, functools.partialmethod | functools.singledispatchmethod):
        return True
    function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
    if not isinstance(function, types.FunctionType):
        return isinstance(member, types.FunctionType)
    return function.__code__.co_filename != "<string>" or function.__name__ == "__call__"


def is_slot(member: object) -> bool:
    return inspect.ismemberdescriptor(member) or inspect.isgetsetdescriptor(member)


def _fields(kind: type) -> list[Any]:
    """Names and defaults, which these libraries keep away from the class's own attributes."""
    members = vars(kind)
    if "__dataclass_fields__" in members:
        options = ("default", "default_factory", "init", "repr", "hash", "compare", "kw_only")
        fields = members["__dataclass_fields__"].items()
        chosen = [(name, [getattr(field, option) for option in options]) for name, field in fields]
        return [repr(members.get("__dataclass_params__")), *chosen]
    if "__pydantic_fields__" in members:
        # Types and constraints decide what is valid, and descriptions go into the schema.
        fields = members["__pydantic_fields__"].items()
        return [kind.__doc__, *((name, field.annotation, list(field.__repr_args__())[1:]) for name, field in fields)]
    if hasattr(kind, "__struct_defaults__"):
        defaults = [getattr(default, "factory", default) for default in kind.__struct_defaults__]
        return [getattr(kind, "__struct_fields__", ()), defaults]
    return []
