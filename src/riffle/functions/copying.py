"""Copy what a function reaches, so that nothing done afterwards can change its results.

`copy.deepcopy` stops at functions, classes and modules, and cloudpickle would take whole modules, and weights too.
"""

import abc
import builtins
import contextlib
import copy
import enum
import functools
import importlib
import operator
import re
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from riffle.functions import reads
from riffle.functions.bytecode import code_facts
from riffle.functions.changes import ATOMS, MOST_ITEMS_WATCHED, Shared, is_generator
from riffle.functions.classes import (
    can_be_copied,
    has_own_pickling,
    is_compiled,
    is_slot,
    is_users_class,
    stored_attributes,
)
from riffle.functions.fingerprint import (
    Reach,
    Walk,
    annotations_of,
    cell_contents,
    is_array,
    is_dataset,
    is_jitted,
    is_memoized,
    is_output,
    is_tensor,
    reduce,
)
from riffle.functions.libraries import library_version
from riffle.functions.tokenizer import copy_backend, is_backend, is_tokenizer

FROZEN = "__riffle_frozen__"
"""In the globals of a copied function it leads to their module, and in a copied class it is a mark."""

_MOST_ARRAY_BYTES = 64 << 20
_MOST_ITEMS_OF_A_SETTING = 1024
_NEVER_COPIED = (re.Pattern, range, types.CodeType, weakref.ref, enum.Enum, types.GenericAlias, types.UnionType)
_OF_TOKENIZERS = ("builtins", "collections", "tokenizers", "transformers")
_OF_MODULES = ("__file__", "__package__", "__path__", "__spec__", "__loader__")
_OF_SKELETONS = ("__module__", "__slots__", "__orig_bases__")
_NOT_OF_COPIES = ("__del__", "__abstractmethods__", "_abc_impl", "__slotnames__", FROZEN, *_OF_SKELETONS)

DottedName = tuple[str, str]
"""A module, and a dotted name within it."""


class Imports:
    """The copied modules of one function. An `import` in its code gets these."""

    def __init__(self) -> None:
        self.modules: dict[str, FrozenModule] = {}
        self.builtins = {**vars(builtins), "__import__": self._import}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Imports, ()

    def _import(self, *arguments: Any, **options: Any) -> types.ModuleType:
        module = builtins.__import__(*arguments, **options)
        return self.modules.get(getattr(module, "__name__", ""), module)


class FrozenModule(types.ModuleType):
    """The members of a module that a function reaches. It is also the globals of the copied functions."""

    __slots__ = ("_imports", "_is_importable")

    def __init__(self, imports: Imports, name: str, is_importable: bool) -> None:
        super().__init__(name)
        self._imports, self._is_importable = imports, is_importable
        # Python would add its record of warnings at the first one, which must not pass for state that a call changed.
        vars(self).update({"__builtins__": imports.builtins, "__warningregistry__": {}, FROZEN: self})
        if is_importable:
            imports.modules[name] = self

    def __getattr__(self, name: str) -> Any:
        """A library's other members are covered by its version. Those of the user's own are in no key."""
        if computed := vars(self).get("__getattr__"):
            return computed(name)
        if library_version(self.__name__):
            return getattr(importlib.import_module(self.__name__), name)
        raise AttributeError(f"module {self.__name__!r} had no attribute {name!r} that riffle could see the code use")

    def __reduce__(self) -> tuple[Any, ...]:
        own = ("__builtins__", "__spec__", "__loader__", "__warningregistry__", FROZEN)
        members = {name: value for name, value in vars(self).items() if name not in own}
        return FrozenModule, (self._imports, self.__name__, self._is_importable), members


def set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def names_of(function: types.FunctionType) -> dict[str, Any]:
    names = {name: getattr(function, name) for name in ("__name__", "__qualname__", "__module__", "__doc__")}
    return {**names, "__annotations__": annotations_of(function)}


def class_skeleton(meta: type, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
    return meta(name, bases, {**members, FROZEN: True})


def skeleton_members(kind: type) -> dict[str, Any]:
    return {"__qualname__": kind.__qualname__, **{k: v for k, v in vars(kind).items() if k in _OF_SKELETONS}}


def other_members(kind: type) -> dict[str, Any]:
    return {k: v for k, v in vars(kind).items() if k not in _NOT_OF_COPIES and not is_slot(v)}


def is_importable(value: Any) -> bool:
    """Whether its own module and name lead to it."""
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        return operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value
    return False


def place_in_library(value: object) -> DottedName | None:
    """Of a library's only object of its kind, such as a sentinel or the global random generator."""
    module = type(value).__module__
    if module == "builtins" or module not in sys.modules or library_version(module) is None:
        return None
    return next(((module, name) for name, member in list(vars(sys.modules[module]).items()) if member is value), None)


class Copier:
    """Without `is_cached`, three things stay shared: classes, as rows may then hold the user's objects; random
    generators, which a loader seeds in each worker; and empty containers, in which a function collects what it sees.
    """

    def __init__(self, reach: Reach, is_cached: bool) -> None:
        self.imports = Imports()
        self.mutable: list[object] = []
        """The copies in which the function could keep state."""
        self.shared: list[Shared] = []
        """What was not copied, and so must be checked."""
        self.originals: list[object] = []
        """Of the copied objects. One that went might take a file or a connection of its copy with it."""
        self.places: list[tuple[object, DottedName]] = []
        """Copies that a module or class holds, for one that cannot be pickled."""
        self._reach, self._is_cached = reach, is_cached
        self._copies: dict[int, tuple[object, Any]] = {}
        self._shared_classes = _classes_to_share(reach) if is_cached else None
        self._array_bytes = 0
        self._is_watching = True
        self._namespaces: dict[int, FrozenModule] = {}
        self._unfilled_modules: list[dict[str, Any]] = []
        self._unfilled: list[Callable[[], None]] = []

    def copy_all(self, named: dict[str, Any]) -> dict[str, Any]:
        copies = {name: self._copy(value, name) for name, value in named.items()}
        for name, module in self._reach.modules.items():
            self._copy(module, f"module {name}")
        for namespace in self._unfilled_modules:  # It grows.
            module = self._namespace(namespace)
            for name in sorted(self._reach.members[id(namespace)]):
                self._member(namespace, module, name, f"{module.__name__}.{name}")
        for fill in self._unfilled:
            fill()
        return copies

    def _copy(self, value: Any, where: str) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) not in self._copies:
            try:
                made = self._make(value, where)
            except RecursionError:
                made, self._copies[id(value)] = value, (value, value)
            self._copies.setdefault(id(value), (value, made))  # A cycle may have led back to it meanwhile.
        return self._copies[id(value)][1]

    def _begin(self, value: object, blank: Any) -> Any:
        self._copies[id(value)] = value, blank
        if self._is_watching:
            self.mutable.append(blank)
        return blank

    def _share(self, value: Any, where: str, attributes: Iterable[str] | None = None) -> Any:
        self.shared.append(Shared(where, value, None if attributes is None else tuple(sorted(attributes))))
        return value

    @contextlib.contextmanager
    def _unwatched(self, is_unwatched: bool = True) -> Iterator[None]:
        before, self._is_watching = self._is_watching, self._is_watching and not is_unwatched
        try:
            yield
        finally:
            self._is_watching = before

    def _make(self, value: Any, where: str) -> Any:
        kind = type(value)
        if not self._is_cached and (is_generator(value) or (isinstance(value, list | dict | set) and not value)):
            return value
        if kind in (list, dict, set, tuple, frozenset):
            return self._container(value, where)
        if kind is types.FunctionType:
            return self._function(value, where)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if kind is types.MethodType:
            return types.MethodType(self._copy(value.__func__, where), self._copy(value.__self__, where))
        if kind is property:
            return property(*(self._copy(function, where) for function in (value.fget, value.fset, value.fdel)))
        if kind in (staticmethod, classmethod):
            return kind(self._copy(value.__func__, where))
        if is_memoized(value):
            inner = self._copy(value.__wrapped__, where)
            return value if inner is value.__wrapped__ else functools.lru_cache(**value.cache_parameters())(inner)
        if kind in (types.MappingProxyType, weakref.WeakKeyDictionary):
            return kind({self._copy(key, where): self._copy(item, where) for key, item in value.items()})
        if kind in (type({}.keys()), type({}.values()), type({}.items())):
            return getattr(self._copy(dict(value.mapping), where), kind.__name__.removeprefix("dict_"))()
        if kind is threading.local:
            set_attributes(local := threading.local(), self._copy(vars(value), where))
            return local
        if is_array(value):
            return self._array(value, where)
        if is_tokenizer(value):
            return self._tokenizer(value, where)
        if is_backend(value):
            return self._share(copy_backend(value), where)
        if is_dataset(value):
            return copy.copy(value)
        if isinstance(value, _NEVER_COPIED) or kind is object or kind.__module__.startswith(("pyarrow", "typing")):
            self._copy(kind, where)
            return value
        if place_in_library(value) or is_output(value):
            return value
        return self._share(value, where) if is_jitted(value) else self._object(value, where)

    def _container(self, value: Any, where: str) -> Any:
        kind = type(value)
        is_flat = ATOMS.issuperset(map(type, value)) and (
            kind is not dict or ATOMS.issuperset(map(type, value.values()))
        )
        if kind in (tuple, frozenset):
            return value if is_flat else kind([self._copy(item, where) for item in value])
        made = self._begin(value, value.copy() if is_flat else kind())
        if is_flat:
            return made
        with self._unwatched(len(value) > MOST_ITEMS_WATCHED):
            if kind is list:
                made += [self._copy(item, where) for item in value]
                return made
            items = [self._copy(item, where) for item in list(value)]
            if kind is dict:
                items = list(zip(items, [self._copy(item, where) for item in list(value.values())], strict=True))
        if ATOMS.issuperset(map(type, value)):
            made.update(items)
        else:  # An object cannot be hashed while it, or its class, is half copied.
            self._unfilled.append(functools.partial(made.update, items))
        return made

    def _function(self, function: types.FunctionType, where: str) -> Any:
        code, namespace = function.__code__, function.__globals__
        is_library = library_version(namespace.get("__name__")) is not None
        if function is importlib.import_module:
            return reads.import_module
        if is_library and (not function.__closure__ or (is_importable(function) and _is_of_library(function))):
            return function
        module = None if is_library else self._namespace(namespace)
        old_cells = function.__closure__ or ()
        is_new = [id(cell) not in self._copies for cell in old_cells]
        cells = [self._copies.setdefault(id(cell), (cell, types.CellType()))[1] for cell in old_cells]
        made = types.FunctionType(code, vars(module) if module else namespace, None, None, tuple(cells))
        self._copies[id(function)] = function, made
        set_attributes(made, names_of(function))
        facts, title = code_facts(code), code.co_name
        for name, old, cell, fills in zip(code.co_freevars, old_cells, cells, is_new, strict=True):
            for contents in cell_contents(old) if fills else ():
                cell.cell_contents = self._copy(contents, f"variable {name} in {title}")
            if name in facts.cells_assigned:
                self.mutable.append(cell)
        made.__defaults__ = self._copy(function.__defaults__, f"a default of {title}")
        made.__kwdefaults__ = self._copy(function.__kwdefaults__, f"a default of {title}")
        vars(made).update({name: self._copy(value, where) for name, value in list(vars(function).items())})
        if module:
            self.mutable.append(made)
            for name in facts.globals_read:
                self._member(namespace, module, name, f"global {name} in {title}")
        return made

    def _namespace(self, namespace: dict[str, Any]) -> FrozenModule:
        if id(namespace) not in self._namespaces:
            name = str(namespace.get("__name__"))
            module = FrozenModule(self.imports, name, getattr(sys.modules.get(name), "__dict__", None) is namespace)
            self._namespaces[id(namespace)] = module
            self.mutable.append(module)
            vars(module).update({name: namespace[name] for name in _OF_MODULES if name in namespace})
            self._unfilled_modules.append(namespace)
        return self._namespaces[id(namespace)]

    def _member(self, namespace: dict[str, Any], module: FrozenModule, name: str, where: str) -> None:
        if name in namespace and name != "__builtins__":
            made = vars(module)[name] = self._copy(namespace[name], where)
            self.places.append((made, (module.__name__, name)))

    def _module(self, module: types.ModuleType) -> types.ModuleType:
        return self._namespace(vars(module)) if self._reach.modules.get(module.__name__) is module else module

    def _class(self, kind: type) -> type:
        if not is_users_class(kind) or self._shared_classes is None:
            return kind
        wanted = _members_read(self._reach, kind)
        if kind in self._shared_classes or not can_be_copied(kind):
            return self._share(kind, f"class {kind.__name__}", wanted)
        bases = tuple(self._copy(base, "") for base in kind.__bases__)
        if id(kind) in self._copies:
            return self._copies[id(kind)][1]
        made = self._begin(kind, class_skeleton(type(kind), kind.__name__, bases, skeleton_members(kind)))
        for name, member in other_members(kind).items():
            if name.startswith("__") and not hasattr(member, "__get__") and not callable(member):
                setattr(made, name, member)  # Such as a dataclass's fields.
            elif wanted is None or name in wanted:
                setattr(made, name, copied := self._copy(member, f"{kind.__name__}.{name}"))
                self.places.append((copied, (kind.__module__, f"{kind.__qualname__}.{name}")))
        return abc.update_abstractmethods(made) if wanted is None else made

    def _array(self, array: Any, where: str) -> Any:
        if self._array_bytes + array.nbytes > _MOST_ARRAY_BYTES:
            return self._share(array, where)
        self._array_bytes += array.nbytes
        if not is_tensor(array):
            return array.copy(order="K")
        return copy.deepcopy(array) if array.is_leaf else array.detach().clone()

    def _tokenizer(self, tokenizer: Any, where: str) -> Any:
        with self._unwatched():  # Its calls leave notes in it.
            made = self._begin(tokenizer, object.__new__(self._copy(type(tokenizer), where)))
            for name, value in list(vars(tokenizer).items()):
                if isinstance(value, list | dict) and len(value) > _MOST_ITEMS_OF_A_SETTING:
                    value = copy.copy(value)
                elif is_users_class(type(value)) or type(value).__module__.startswith(_OF_TOKENIZERS):
                    value = self._copy(value, where)
                vars(made)[name] = value
        return made

    def _object(self, value: Any, where: str) -> Any:
        kind, reach = type(value), self._reach
        read = None if id(value) in reach.whole else reach.attributes.get(id(value), (None, None))[1]
        state = stored_attributes(value) if read is None else dict(vars(value))
        is_closed_on_exit = hasattr(self._copy(kind, where), "__del__")
        if id(value) in reach.resources and (state is None or is_closed_on_exit):
            return value  # Such as a queue. It cannot be checked either, so `version` answers for it.
        if is_closed_on_exit or (state is None and id(value) in reach.heavy):
            return self._share(value, where, read)
        self.originals.append(value)
        if state is not None:
            with contextlib.suppress(TypeError):  # Its compiled base cannot be made blank.
                base: Any = next(filter(is_compiled, kind.__mro__))
                blank = base.__new__(self._copy(kind, where))
                return self._filled(value, blank, state, read, where)
        return self._rebuilt(value, where)

    def _filled(self, value: object, blank: Any, state: dict[str, Any], read: set[str] | None, where: str) -> Any:
        if id(value) in self._copies:  # Its class holds it.
            return self._copies[id(value)][1]
        self._begin(value, blank)
        for name, item in state.items():
            if read is None or name in read:
                item = self._copy(item, f"{name} of {where}")
            elif not has_own_pickling(type(value)):  # Which would miss it.
                continue
            if is_slot(slot := getattr(type(blank), name, None)):
                slot.__set__(blank, item)  # type: ignore[union-attr]
            else:
                vars(blank)[name] = item
        return blank

    def _rebuilt(self, value: Any, where: str) -> Any:
        reduced = reduce(value)
        if not isinstance(reduced, tuple):
            return value
        build, arguments, state, items, pairs, set_state = reduced
        build, arguments = self._copy(build, where), self._copy(arguments, where)
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        try:
            made = self._begin(value, build(*arguments))
            if made is not value:
                self._restore(made, state, set_state, where)
                with self._unwatched(isinstance(value, dict | list | deque) and len(value) > MOST_ITEMS_WATCHED):
                    for item in items or ():
                        made.append(self._copy(item, where))
                    for key, item in pairs or ():
                        made[self._copy(key, where)] = self._copy(item, where)
        except Exception:  # Pickling it would fail too.
            self._copies[id(value)] = value, value
            return self._share(value, where)
        return made

    def _restore(self, made: Any, state: Any, set_state: Callable[[Any, Any], None] | None, where: str) -> None:
        if state is None:
            return
        if set_state or hasattr(made, "__setstate__"):
            (set_state or type(made).__setstate__)(made, self._copy(state, where))
            return
        in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
        for name, item in list((in_dict or {}).items()):
            vars(made)[name] = self._copy(item, f"{name} of {where}")
        set_attributes(made, {name: self._copy(item, where) for name, item in (in_slots or {}).items()})


def _is_of_library(function: types.FunctionType) -> bool:
    """A library's wrapper around a function of the user's has that function's name."""
    return library_version(function.__module__) is not None


def _members_read(reach: Reach, kind: type) -> set[str] | None:
    """None if all of the class counts."""
    owners = [(type(owner), read) for owner, read in reach.attributes.values() if kind in type(owner).__mro__]
    if kind in reach.classes or not owners or any(has_own_pickling(own) for own, _ in owners):
        return None
    return {name for _, read in owners for name in read if name in vars(kind)}


def _classes_to_share(reach: Reach) -> set[type]:
    """Those that cannot be copied, and all that they reach, as their code must know its objects' classes."""
    met = {*reach.classes, *(base for owner, _ in reach.attributes.values() for base in type(owner).__mro__)}
    if "__subclasses__" in reach.names:
        return met
    walk, shared = Walk(None), {kind for kind in met if is_users_class(kind) and not can_be_copied(kind)}
    for kind in shared:
        read = _members_read(reach, kind)
        Shared("", kind, None if read is None else tuple(read)).walk(walk)
    walk.finish()
    return {*(base for kind in shared for base in kind.__mro__), *walk.reach.classes}
