"""Walk from a function to everything that it reaches, and give each thing a named checksum."""

import contextlib
import copyreg
import enum
import functools
import importlib
import importlib.util
import io
import os
import re
import sys
import types
from collections.abc import Callable, ItemsView, Iterable, KeysView, ValuesView
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import xxhash

from riffle.dataset.cache.codec import encode
from riffle.dataset.cache.entry import Parts
from riffle.dataset.key.attributes import attribute_values, attributes_of_self
from riffle.dataset.key.bytecode import code_facts
from riffle.dataset.key.classes import class_members, is_compiled
from riffle.dataset.key.libraries import PYTHON, library_version
from riffle.dataset.key.members import GLOBALS, wanted_of_module, wanted_of_tokenizer
from riffle.dataset.key.tokenizer import is_tokenizer, tokenizer_facts
from riffle.errors import RefusedError
from riffle.storage.identity import hash_file, hash_value

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
_LONGEST_SHOWN = 60
_SECRET = re.compile("key|token|secret|passw|auth|credential", re.IGNORECASE)
# They differ from process to process: transformers' note of a string's hash, and a dispatcher's memo.
_INCIDENTAL = ("_original_object_hash", "dispatch_cache", "cache_token", "_clear_cache")

Vocabularies = dict[int, tuple[object, str]]


def fingerprint(
    function: Callable[..., Any], kwargs: dict[str, Any], *, lenient: bool, vocabularies: Vocabularies
) -> Parts:
    """`lenient` passes over what cannot be hashed. `vocabularies` spares a second call the slowest part."""
    walk = Walk(lenient, vocabularies)
    walk.call(function, kwargs)
    return {"Python": PYTHON, **walk.parts}


class Walk:
    """A function, class or tokenizer gets parts of its own, so that a change shows in one part only."""

    def __init__(self, lenient: bool, vocabularies: Vocabularies) -> None:
        self.parts: Parts = {}
        self._lenient, self._vocabularies = lenient, vocabularies
        self._titles: dict[int, tuple[object, str]] = {}
        self._open: list[int] = []
        self._modules: dict[str, dict[str, Any]] = {}
        self._passed_on = {GLOBALS}
        self._tokenizers: dict[str, dict[str, Any]] = {}
        self._names: set[str] = set()
        self.met: list[object] = []
        """Functions and classes."""
        self.members: set[tuple[str, str]] = set()
        """What was read from a module or tokenizer by its name."""

    def call(self, function: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        self.part("function", function)
        for name, value in sorted(kwargs.items()):
            self.part(f"argument {name}", value)
        self.read_members()

    def part(self, name: str, value: Any, attributes: Iterable[str] | None = None) -> None:
        """`attributes` are all that the code reads from the value, if that is its only use of it."""
        outer, self._open = self._open, []
        try:
            is_whole = is_tokenizer(value) or _checksum_of_dataset(value)
            if isinstance(value, types.ModuleType) and attributes is not None:
                self.parts[name] = self._module(value, is_passed_on="__dict__" in attributes)
            elif not is_whole and (values := attribute_values(value, attributes)) is not None:
                for attribute, found in values.items():
                    self.part(f"{attribute} of {name}", found)
            else:
                self.parts[name] = self._text(value, name)
        except RecursionError:
            self.parts[name] = self._unhashable(value, name)
        finally:
            self._open = outer

    def _text(self, value: Any, where: str) -> str:
        """The value itself if that is short, else a checksum."""
        if type(value) in _PLAIN:
            text = hex(value) if isinstance(value, int) and abs(value) >= 1 << 64 else repr(value)
            if isinstance(value, str) and value.isidentifier():
                self._names.add(value)
            # Others may be able to read the cache.
            is_secret = isinstance(value, str | bytes) and _SECRET.search(where)
            return text if len(text) <= _LONGEST_SHOWN and not is_secret else _checksum(text.encode())
        if id(value) in self._titles:
            return self._titles[id(value)][1]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            return self._module(value)
        if is_tokenizer(value):
            return self._tokenizer(value)
        if type(value) in (list, dict):
            with contextlib.suppress(TypeError, ValueError, OverflowError):  # Plain data, at C speed.
                return _checksum(msgpack.packb(value, strict_types=True))
        if id(value) in self._open:
            return f"cycle {len(self._open) - self._open.index(id(value))}"
        self._open.append(id(value))
        try:
            contents = self._contents(value, where)
        finally:
            self._open.pop()
        return f"{self._class(type(value))} {_checksum(hash_value(contents).encode())}"

    def _contents(self, value: Any, where: str) -> Any:
        def each(items: Iterable[Any]) -> list[str]:
            return [self._text(item, where) for item in items]

        if isinstance(value, set | frozenset):
            return [sorted(each(value)), each([getattr(value, "__dict__", None)])]
        if type(value) in (list, tuple):
            return each(value)
        if type(value) in (dict, types.MappingProxyType):
            return [[self._text(k, where), self._text(v, f"{where}, under {k!r}")] for k, v in list(value.items())]
        if isinstance(value, functools.partial):
            named = [*enumerate(value.args), *sorted(value.keywords.items())]
            title = self._title(value, f"partial {getattr(value.func, '__name__', '')}")
            for name, argument in named:
                self.part(f"argument {name} of {title}", argument)
            self.part(f"function of {title}", value.func)
            return title
        if isinstance(value, types.MethodType):
            title = self._title(value, f"method {value.__name__}")
            self.part(f"self in {title}", value.__self__, attributes_of_self(value.__func__))
            return [title, self._text(value.__func__, where)]
        if isinstance(value, KeysView | ValuesView | ItemsView):
            return each(value)
        if type(value).__module__.startswith("numba.") and hasattr(value, "py_func"):
            return each([value.py_func])
        if isinstance(value, property):
            return each([value.fget, value.fset])
        if isinstance(value, functools.cached_property):
            return each([value.func])
        if isinstance(value, staticmethod | classmethod) or (hasattr(type(value), "cache_info") and callable(value)):
            self.met.append(value)
            return each([value.__wrapped__])
        if isinstance(value, enum.Enum):
            return each([value.name, value.value])
        if value is os.environ or value is sys.stdout or value is sys.stderr:
            return None  # They differ from rank to rank.
        if (known := _checksum_of_data(value)) is not None:
            return known
        return self._reduced(value, where)

    def _reduced(self, value: Any, where: str) -> Any:
        """As pickle would take the object apart."""
        is_file = isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO)
        if is_file or type(value).__module__.startswith("multiprocessing."):
            return self._unhashable(value, where)
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            return self._unhashable(value, where)
        if isinstance(reduced, str):
            return [reduced, self._library(getattr(value, "__module__", None))]
        build, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if isinstance(state, dict) and not isinstance(value, dict):
            # What a cached property left there is state, like a tokenizer's.
            is_cached = lambda name: isinstance(getattr(type(value), str(name), None), functools.cached_property)  # noqa: E731
            state = {name: item for name, item in state.items() if not is_cached(name) and name not in _INCIDENTAL}
        return self._text((build, arguments, state, list(items or ()), list(pairs or ())), where)

    def _unhashable(self, value: Any, where: str) -> str:
        if self._lenient:
            return f"unhashed {type(value).__qualname__}"
        raise RefusedError(
            f"Cannot make a cache key: {where} holds a {type(value).__qualname__}, which cannot be hashed. "
            'Pass version="1", and change that whenever this value would change the results; or pass cache=False.'
        )

    def _title(self, value: object, wanted: str) -> str:
        taken = {title for _, title in self._titles.values()}
        title = next(t for n in range(1, len(taken) + 2) if (t := wanted + (f" ({n})" if n > 1 else "")) not in taken)
        self._titles[id(value)] = value, title
        self.met.append(value)
        return title

    def _library(self, module: str | None) -> str | None:
        """Notes the version of the module's library. None if it is the user's own."""
        version = library_version(module)
        if module and version and version != PYTHON:
            self.parts[f"library {module.partition('.')[0]}"] = version
        if module and module.startswith("riffle.") and (file := getattr(sys.modules.get(module), "__file__", None)):
            # Between two releases riffle's code may change, as may that of its neighbours.
            self.parts[f"source of {module}"] = hash_value(
                [hash_file(p) for p in sorted(Path(file).parent.glob("*.py"))]
            )
        return version

    def _function(self, function: types.FunctionType) -> str:
        # `functools.wraps` copies the name and the module, so those are taken from the code.
        code, module = function.__code__, function.__globals__.get("__name__")
        is_library = self._library(module) is not None
        title = self._title(function, f"{module}.{code.co_name}" if is_library else code.co_name)
        facts = None if is_library and code.co_name != "<lambda>" else code_facts(code)
        if facts:
            self.parts[f"code of {title}"] = facts.checksum[:16]
            self._names.update(facts.names)
        # A library's own plumbing may not be hashable, but the user's function inside its wrapper is.
        lenient, self._lenient = self._lenient, self._lenient or is_library
        reads = facts.attributes_read if facts else {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                if name not in _INCIDENTAL:
                    self.part(f"variable {name} in {title}", cell.cell_contents, reads.get(name))
        for name, value in list(vars(function).items()):
            if name not in _INCIDENTAL:
                self.part(f"attribute {name} of {title}", value)
        self._lenient = lenient
        if facts is None or is_library:
            return title
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self.part(f"default {name} of {title}", value, reads.get(name))
        for name in facts.globals_read:
            if name in function.__globals__ and name not in ("__name__", "__file__"):
                self.part(f"global {name} in {title}", function.__globals__[name], reads.get(name))
        if "globals" in facts.globals_read:
            self._modules.setdefault(GLOBALS, function.__globals__)
        for name in facts.imports:
            self._import(name, function.__globals__.get("__package__"), facts.names)
        return title

    def _import(self, name: str, package: str | None, members: Iterable[str]) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, package)
            if self._library(name) is None:
                module = importlib.import_module(name)
                for member in members if hasattr(module, "__path__") else ():
                    if not hasattr(module, member):  # As in `from package import module`.
                        with contextlib.suppress(ImportError):
                            importlib.import_module(f"{name}.{member}")
                self._module(module)

    def _module(self, module: types.ModuleType, is_passed_on: bool = True) -> str:
        if self._library(module.__name__) is None:
            self._modules[module.__name__] = vars(module)
            if is_passed_on:
                self._passed_on.add(module.__name__)
        return f"module {module.__name__}"

    def read_members(self) -> None:
        """Of the user's modules and the tokenizers met, each member that any of the code names. That may reach more."""
        while unread := sorted(self._wanted_members() - self.members):
            self.members.update(unread)
            for owner, name in unread:
                self.part(f"{owner}.{name}", (self._modules | self._tokenizers)[owner][name])

    def _wanted_members(self) -> set[tuple[str, str]]:
        wanted = {title: wanted_of_tokenizer(members, self._names) for title, members in self._tokenizers.items()}
        for module, members in self._modules.items():
            wanted[module] = wanted_of_module(module, members, self._names, module in self._passed_on)
        return {(owner, name) for owner, names in wanted.items() for name in names}

    def _class(self, kind: type) -> str:
        if id(kind) in self._titles:
            return self._titles[id(kind)][1]
        # `make_dataclass` and the like leave their own module's name on the user's class.
        if is_compiled(kind) | (self._library(kind.__module__) is not None and kind.__module__ != "types"):
            return f"{kind.__module__}.{kind.__qualname__}"
        title = self._title(kind, f"class {kind.__name__}")
        self.parts[f"bases of {title}"] = ", ".join(map(self._class, kind.__bases__))
        for name, member in class_members(kind):
            self.part(f"{title.removeprefix('class ')}.{name}", member)
        return title

    def _tokenizer(self, tokenizer: Any) -> str:
        title = self._title(tokenizer, "the tokenizer")
        self.parts[f"class of {title}"] = self._class(type(tokenizer))
        self._library("tokenizers")
        self._tokenizers[title] = vars(tokenizer)
        for name, value in tokenizer_facts(tokenizer, self._remember).items():
            self.part(f"{name} of {title}", value)
        return title

    def _remember(self, owner: object, compute: Callable[[], str]) -> str:
        if id(owner) not in self._vocabularies:
            self._vocabularies[id(owner)] = owner, compute()
        return self._vocabularies[id(owner)][1]


def _checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _checksum_of_dataset(value: Any) -> str | None:
    if hasattr(type(value), "_riffle_parts"):
        return hash_value(value._riffle_parts())
    theirs = getattr(sys.modules.get("datasets"), "Dataset", None)
    return value._fingerprint if theirs and isinstance(value, theirs) else None


def _checksum_of_data(value: Any) -> str | None:
    """For values that pickle would describe by where they are, or slowly."""
    is_tensor = (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor)
    if is_tensor or (type(value) is np.ndarray and value.dtype.kind not in "OVT"):
        return _checksum(encode(value))
    return _checksum_of_dataset(value)
