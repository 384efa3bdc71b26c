"""Send a frozen function to a worker by value, so that the worker runs what the key describes.

Had the worker to import the user's modules, it would miss what was set in them since, and see later edits.
"""

import copyreg
import functools
import importlib
import io
import operator
import pickle
import threading
import types
import weakref
from collections import ChainMap
from collections.abc import Iterable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle

from riffle.functions.classes import has_own_pickling, is_compiled
from riffle.functions.copying import (
    FROZEN,
    DottedName,
    FrozenModule,
    class_skeleton,
    is_importable,
    names_of,
    other_members,
    place_in_library,
    set_attributes,
    skeleton_members,
)
from riffle.functions.fingerprint import cell_contents, is_memoized
from riffle.functions.libraries import library_version

_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_UNPICKLABLE = (pickle.PicklingError, TypeError, RuntimeError, ValueError)


def dumps(value: object, places: Iterable[tuple[object, DottedName]], extras: Iterable[object]) -> bytes:
    """Two pickles: the value, and for each of `extras` itself if it went along, else None."""
    try:
        pickler = _pickled(value, {})
    except _UNPICKLABLE:
        # Such as a model that a module loads when it is imported. The worker loads its own.
        own = ((one, place) for one, place in places if place[0] not in ("__main__", "__mp_main__"))
        data = ((one, place) for one, place in own if not isinstance(one, type | types.FunctionType | types.ModuleType))
        pickler = _pickled(value, {id(one): place for one, place in data if not _can_pickle(one)})
    sent = pickler.memo.copy()
    pickler.dump([one if id(one) in sent else None for one in extras])
    return pickler.file.getvalue()


def loads(data: bytes) -> tuple[Any, list[Any]]:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    return unpickler.load(), unpickler.load()


def _can_pickle(value: object) -> bool:
    try:
        _pickled(value, None)
    except _UNPICKLABLE:
        return False
    return True


def _pickled(value: object, imported: dict[int, DottedName] | None) -> Any:
    # With the rules by which shared memory reaches a process that is being started.
    rules = ForkingPickler(io.BytesIO()).dispatch_table.items() - copyreg.dispatch_table.items()
    extra = {k: rule for k, rule in rules if k.__module__.partition(".")[0] not in ("builtins", "functools", "torch")}
    table = ChainMap(extra, cloudpickle.Pickler.dispatch_table)
    pickler = type("Pickler", (_Pickler,), {"dispatch_table": table})(imported)
    pickler.dump(value)
    return pickler


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Without `imported` it only tries one member of a module, and leaves the others out."""

    def __init__(self, imported: dict[int, DottedName] | None) -> None:
        self.file, self._imported = io.BytesIO(), imported
        super().__init__(self.file)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if place := (self._imported or {}).get(id(value)) or place_in_library(value):
            return _member, place
        if kind is FrozenModule:
            build, arguments, members = value.__reduce__()
            for name, member in members.items():  # The pickler asks nobody about a list or a dict.
                if place := (self._imported or {}).get(id(member)):
                    members[name] = _Imported(place)
            return build, arguments, {} if self._imported is None else members, None, None, set_attributes
        if kind is types.FunctionType and (module := _module_of(value)):
            defaults = {"__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
            attributes = names_of(value) | defaults | vars(value)
            return _function, (value.__code__, module, value.__closure__), attributes, None, None, set_attributes
        if kind is types.CellType:
            contents = dict(zip(["cell_contents"], cell_contents(value), strict=False))
            return _cell, (), contents, None, None, set_attributes
        if isinstance(value, type) and FROZEN in vars(value):
            skeleton = kind, value.__name__, value.__bases__, skeleton_members(value)
            return class_skeleton, skeleton, other_members(value), None, None, set_attributes
        if is_memoized(value) and not is_importable(value):
            return _memoized, (value.__wrapped__, value.cache_parameters())
        if kind is threading.local:
            return kind, (), dict(vars(value)), None, None, set_attributes
        if _needs_blank(kind):
            return object.__new__, (kind,), vars(value), None, None, _fill
        if kind is weakref.WeakKeyDictionary:
            return kind, (), None, None, iter(list(value.items()))
        return (_LOCKS[kind], ()) if kind in _LOCKS else super().reducer_override(value)


class _Imported(NamedTuple):
    place: DottedName

    def __reduce__(self) -> tuple[Any, ...]:
        return _member, self.place


def _module_of(function: types.FunctionType) -> types.ModuleType | None:
    """That of its globals, for a copied function or a library's wrapper around one."""
    name = function.__globals__.get("__name__")
    if FROZEN in function.__globals__ or not library_version(name) or is_importable(function):
        return function.__globals__.get(FROZEN)
    module = importlib.import_module(str(name))
    return module if vars(module) is function.__globals__ else None


def _needs_blank(kind: type) -> bool:
    """Pickle would call a `__new__` that wants arguments, or a `__getattr__` that needs the state to come."""
    bases = kind.__mro__[:-1]
    if has_own_pickling(kind) or any(is_compiled(base) or vars(base).get("__slots__") for base in bases):
        return False
    return bool(kind.__dictoffset__) and any(
        hook in vars(base) for base in bases for hook in ("__new__", "__getattr__")
    )


def _fill(blank: object, state: dict[str, Any]) -> None:
    vars(blank).update(state)


def _member(module: str, name: str) -> object:
    return operator.attrgetter(name)(importlib.import_module(module))


def _function(code: types.CodeType, module: types.ModuleType, cells: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(module), None, None, cells)


def _cell() -> types.CellType:
    return types.CellType()


def _memoized(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)
