"""Import a user's function from its name."""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

from riffle.errors import RefusedError


def import_function(function: str, folders: tuple[str, ...]) -> tuple[object, Callable[..., Any]]:
    """The module and the function. `folders` are searched first."""
    module_name, _, name = function.partition(":")
    if not module_name or not name or module_name == "__main__":
        raise RefusedError(
            f'The function {function!r} must be given as "module:name", in a module that can be imported.'
        )
    sys.path[:] = dict.fromkeys([*folders, *sys.path])
    try:
        with contextlib.redirect_stdout(sys.stderr):
            target = module = importlib.import_module(module_name)
        for attribute in name.split("."):
            target = getattr(target, attribute)
    except (Exception, SystemExit) as error:
        raise RefusedError(
            f"Cannot import the function {function!r} ({type(error).__name__}: {error}). Its module must be "
            "installed, beside the file that names it, or in the current folder."
        ) from error
    if not callable(target):
        raise RefusedError(f"{function!r} is not a function. Name one.")
    return module, target
