"""Fix what a function's names refer to at the moment of `map`.

Its rows are computed later, and by then a loop may have moved on: without this, each of
`[ds.map(lambda row: {"n": n}) for n in range(3)]` would give, and cache, the rows of the last.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from riffle.dataset.key.bytecode import code_facts, globals_assigned
from riffle.dataset.key.libraries import library_version


def bound_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy with its own closure and globals. The objects in them stay shared.

    So do names that are meant to be set later: those that are None, or that code assigns from within a function.
    """
    if type(function) is functools.partial:
        return functools.partial(bound_now(function.func), *function.args, **function.keywords)
    if not isinstance(function, types.FunctionType) or library_version(function.__globals__.get("__name__")):
        return function
    code = function.__code__
    cells = list(function.__closure__ or ())
    for index, name in enumerate(code.co_freevars):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            if name not in code_facts(code).cells_assigned and cells[index].cell_contents is not None:
                cells[index] = types.CellType(cells[index].cell_contents)
    namespace = function.__globals__ if _needs_live_globals(function) else dict(function.__globals__)
    copy = types.FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(vars(function))
    return copy


def _needs_live_globals(function: types.FunctionType) -> bool:
    namespace, read = function.__globals__, code_facts(function.__code__).globals_read
    if globals_assigned(function.__code__) or any(namespace.get(name, True) is None for name in read):
        return True
    members = list(namespace.values())
    members += [member for owner in members if issubclass(type(owner), type) for member in vars(owner).values()]
    neighbours = (m for m in members if type(m) is types.FunctionType and m.__globals__ is namespace)
    return any(globals_assigned(neighbour.__code__).intersection(read) for neighbour in neighbours)
