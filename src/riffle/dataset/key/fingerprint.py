"""Walk from a function to everything that it reaches, and give each thing a named checksum."""

import contextlib
import copyreg
import enum
import functools
import importlib
import importlib.util
import inspect
import io
import os
import sys
import types
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
import xxhash

from riffle.dataset.cache.codec import encode
from riffle.dataset.cache.entry import Parts
from riffle.dataset.key.bytecode import code_facts
from riffle.dataset.key.libraries import PYTHON, library_version
from riffle.dataset.key.tokenizer import is_tokenizer, tokenizer_facts
from riffle.errors import RefusedError
from riffle.storage.identity import hash_file, hash_value

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...))
_LONGEST_SHOWN = 60
_CLASS_BOOKKEEPING = ("_abc_impl", "_is_protocol", "_hashable_values_", "_member_map_", "_value2member_map_")

Vocabularies = dict[int, tuple[object, str]]


def fingerprint(
    function: Callable[..., Any], kwargs: dict[str, Any], *, lenient: bool, vocabularies: Vocabularies
) -> Parts:
    """`lenient` passes over what cannot be hashed. `vocabularies` spares a second call the slowest part."""
    walk = _Walk(lenient, vocabularies)
    walk.part("function", function)
    for name, value in sorted(kwargs.items()):
        walk.part(f"argument {name}", value)
    return {"Python": PYTHON, **walk.parts}


class _Walk:
    """A function, class or tokenizer gets parts of its own, so that a change shows in one part only."""

    def __init__(self, lenient: bool, vocabularies: Vocabularies) -> None:
        self.parts: Parts = {}
        self._lenient, self._vocabularies = lenient, vocabularies
        self._titles: dict[int, tuple[object, str]] = {}
        self._open: list[int] = []
        self._modules_read: set[tuple[str, str]] = set()

    def part(self, name: str, value: Any, attributes: Iterable[str] | None = None) -> None:
        """`attributes` are the names that the code may read from the value, should it be a module."""
        outer, self._open = self._open, []
        try:
            is_module = isinstance(value, types.ModuleType)
            self.parts[name] = self._module(value, attributes) if is_module else self._text(value, name)
        except RecursionError:
            self.parts[name] = self._unhashable(value, name)
        finally:
            self._open = outer

    def _text(self, value: Any, where: str) -> str:
        """The value itself if that is short, else a checksum."""
        if type(value) in _PLAIN:
            text = hex(value) if isinstance(value, int) and abs(value) >= 1 << 64 else repr(value)
            return text if len(text) <= _LONGEST_SHOWN else _checksum(text.encode())
        if id(value) in self._titles:
            return self._titles[id(value)][1]
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            return self._module(value, None)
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
            return each([value.__func__, value.__self__])
        if isinstance(value, property):
            return each([value.fget, value.fset])
        if isinstance(value, functools.cached_property):
            return each([value.func])
        if isinstance(value, staticmethod | classmethod) or (hasattr(type(value), "cache_info") and callable(value)):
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
        try:
            if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
                raise TypeError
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
            state = {name: item for name, item in state.items() if not is_cached(name)}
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
        attributes = facts.names if facts else ()
        # A library's own plumbing may not be hashable, but the user's function inside its wrapper is.
        lenient, self._lenient = self._lenient, self._lenient or is_library
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # Not assigned yet.
                self.part(f"variable {name} in {title}", cell.cell_contents, attributes)
        for name, value in list(vars(function).items()):
            self.part(f"attribute {name} of {title}", value)
        self._lenient = lenient
        if facts is None or is_library:
            return title
        positional = code.co_varnames[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        for name, value in (defaults | (function.__kwdefaults__ or {})).items():
            self.part(f"default {name} of {title}", value, attributes)
        for name in facts.globals_read:
            if name in function.__globals__ and name not in ("__name__", "__file__"):
                self.part(f"global {name} in {title}", function.__globals__[name], attributes)
        for name in facts.imports:
            self._import(name, function.__globals__.get("__package__"), attributes)
        return title

    def _import(self, name: str, package: str | None, attributes: Iterable[str]) -> None:
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name(name, package)
            if self._library(name) is None:
                module = importlib.import_module(name)
                for attribute in attributes if hasattr(module, "__path__") else ():
                    if not hasattr(module, attribute):  # As in `from package import module`.
                        with contextlib.suppress(ImportError):
                            importlib.import_module(f"{name}.{attribute}")
                self._module(module, attributes)

    def _module(self, module: types.ModuleType, attributes: Iterable[str] | None) -> str:
        """Of a user's module, the attributes that may be read; all its own where that is not known."""
        if self._library(module.__name__) is None:
            members = vars(module)
            for name in [n for n in members if not n.startswith("__")] if attributes is None else attributes:
                value = members.get(name)
                inside = isinstance(value, types.ModuleType) and value.__name__.startswith(f"{module.__name__}.")
                if name in members and (inside or (module.__name__, name) not in self._modules_read):
                    self._modules_read.add((module.__name__, name))
                    self.part(f"{module.__name__}.{name}", value, attributes)
        return f"module {module.__name__}"

    def _class(self, kind: type) -> str:
        if id(kind) in self._titles:
            return self._titles[id(kind)][1]
        if self._library(kind.__module__) is not None and not kind.__module__.startswith("types"):
            return f"{kind.__module__}.{kind.__qualname__}"
        title = self._title(kind, f"class {kind.__name__}")
        self.parts[f"bases of {title}"] = ", ".join(map(self._class, kind.__bases__))
        for name, member in list(vars(kind).items()):
            is_special = name.startswith("__") and name.endswith("__")
            if isinstance(member, types.FunctionType):
                # Those that `dataclass` and the like write have no source, and follow from the rest.
                wanted = not is_special or (name != "__annotate_func__" and not _is_generated(member))
            else:
                wanted = not is_special and name not in _CLASS_BOOKKEEPING and not inspect.ismemberdescriptor(member)
            if wanted:
                self.part(f"{kind.__name__}.{name}" if title == f"class {kind.__name__}" else f"{title}.{name}", member)
        return title

    def _tokenizer(self, tokenizer: Any) -> str:
        title = self._title(tokenizer, "the tokenizer")
        self.parts[f"class of {title}"] = self._class(type(tokenizer))
        self._library("tokenizers")
        for name, value in tokenizer_facts(tokenizer, self._remember).items():
            self.part(f"{name} of {title}", value)
        return title

    def _remember(self, owner: object, compute: Callable[[], str]) -> str:
        if id(owner) not in self._vocabularies:
            self._vocabularies[id(owner)] = owner, compute()
        return self._vocabularies[id(owner)][1]


def _is_generated(function: types.FunctionType) -> bool:
    return inspect.unwrap(function).__code__.co_filename == "<string>" and function.__name__ != "__call__"


def _checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def _checksum_of_data(value: Any) -> str | None:
    """For values that pickle would describe by where they are, or slowly."""
    if hasattr(type(value), "_riffle_parts"):
        return hash_value(value._riffle_parts())
    if (
        hasattr(value, "_fingerprint")
        and (datasets := sys.modules.get("datasets"))
        and isinstance(value, datasets.Dataset)
    ):
        return value._fingerprint
    is_tensor = (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor)
    if is_tensor or (type(value) is np.ndarray and value.dtype.kind not in "OVT"):
        return _checksum(encode(value))
    return None
