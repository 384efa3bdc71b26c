"""Fix what a function's names refer to at the moment of `map`.

Its rows are computed later, and by then a loop may have moved on: without this, each of
`[ds.map(lambda row: {"n": n}) for n in range(3)]` would give, and cache, the rows of the last.
"""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

from riffle.dataset.key.bytecode import code_facts
from riffle.dataset.key.libraries import library_version


def bound_now(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy with its own closure and globals. The objects in them stay shared, as do names that it assigns."""
    if type(function) is functools.partial:
        return functools.partial(bound_now(function.func), *function.args, **function.keywords)
    if not isinstance(function, types.FunctionType) or library_version(function.__globals__.get("__name__")):
        return function
    code, facts = function.__code__, code_facts(function.__code__)
    cells = list(function.__closure__ or ())
    for index, name in enumerate(code.co_freevars):
        if name not in facts.cells_assigned:
            with contextlib.suppress(ValueError):  # Not assigned yet.
                cells[index] = types.CellType(cells[index].cell_contents)
    namespace = function.__globals__ if facts.assigns_globals else dict(function.__globals__)
    copy = types.FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(cells))
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(vars(function))
    return copy
