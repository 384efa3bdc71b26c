"""Compile functions with numba, and load them again quickly."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys

from riffle.storage.cache_folder import cache_folder
from riffle.storage.identity import hash_file, hash_value

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """Compile a function on its first call, and keep the machine code in riffle's cache folder.

    numba cannot always type `:=`, so kernels do without.
    Always call it with the same types: processes that compile it for others at once can confuse numba's index.
    """
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # numba raises this if it can write nowhere, as in another user's part of a shared cache.
    with contextlib.suppress(RuntimeError):
        compiled._cache = _Cache(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if not compiled.overloads:
            # Left to the call itself, numba would first import every installed package that extends it.
            compiled.compile(tuple(map(numba.typeof, arguments)))
        return compiled(*arguments)

    return cast(_Function, call)


def inline(function: _Function) -> _Function:
    """A helper for kernels, compiled into each of its callers."""
    return cast(_Function, numba.njit(inline="always", error_model="numpy")(function))


def helper(function: _Function) -> _Function:
    """One that LLVM inlines, which compiles much faster where there are many. It can make no array."""
    compiled = numba.njit(
        error_model="numpy", _nrt=False, forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(function)
    # numba would compile it again for each constant that it is called with.
    typed = compiled.get_call_template
    compiled.get_call_template = lambda kinds, keywords: typed(tuple(map(numba.types.unliteral, kinds)), keywords)
    return cast(_Function, compiled)


def _sources(names: dict[str, Any], found: set[str]) -> set[str]:
    """The files of a module and of the helpers that it imports, at any depth."""
    found.add(names["__file__"])
    for value in list(names.values()):
        if isinstance(value, Dispatcher) and value.py_func.__globals__["__file__"] not in found:
            _sources(value.py_func.__globals__, found)
    return found


@functools.cache
def _folder() -> str:
    """One for each kind of processor, as a cluster's nodes may share a cache, and for each `operations.py`."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    operations = hash_file(Path(__file__).with_name("operations.py"))
    return str(cache_folder("kernels", hash_value([numba.__version__, processor, operations])[:16]))


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's cache, less most of a second at each start. A fault in it costs only a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # numba would cache beside the source, which may be read-only. It reads this setting right here.
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _folder()
        try:
            super().__init__(function)
        finally:
            numba.config.CACHE_DIR = usual
        # numba watches only the kernel's own file, and would serve the code of a helper that has changed.
        self._cache_file._source_stamp = [hash_file(Path(own)) for own in sorted(_sources(function.__globals__, set()))]

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The original first sets up the whole compiler. Finished code needs only the runtime.
        with contextlib.suppress(Exception):
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        with contextlib.suppress(OSError):
            self.flush()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(Exception):
            super().save_overload(signature, compiled)
