"""Check what a spawned worker imports for itself against what the process that made the key holds.

A function reaches a worker with its values, but the user's modules that it calls are imported anew there. They
lack what was set in them since their import, and their files may have been edited.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

from riffle.dataset.cache.entry import Parts
from riffle.dataset.key.fingerprint import Vocabularies, Walk
from riffle.dataset.key.libraries import library_version
from riffle.errors import RiffleError

_SCRIPT = ("__main__", "__mp_main__")


class Imported:
    """It is made in one process and sent to the other."""

    def __init__(
        self, function: Callable[..., Any], kwargs: dict[str, Any], vocabularies: Vocabularies, own: Collection[str]
    ) -> None:
        """`own` names the parts that the function is known to change itself."""
        walk = Walk(True, vocabularies)
        walk.call(function, kwargs)
        places = walk.members | {place for value in walk.met if (place := _place_of(value))}
        self._places = sorted(place for place in places if _is_importable(place[0]))
        self._expected = {name: part for name, part in self._parts(vocabularies).items() if name not in own}

    def _parts(self, vocabularies: Vocabularies) -> Parts:
        walk = Walk(True, vocabularies)
        for module, name in self._places:
            with contextlib.suppress(ImportError, AttributeError):
                walk.part(f"{module}.{name}", getattr(importlib.import_module(module), name))
        walk.read_members()
        return walk.parts

    @contextlib.contextmanager
    def first_call(self, function_name: str) -> Iterator[None]:
        """What the call changes itself, such as a memo or a model that is loaded on first use, may differ."""
        vocabularies: Vocabularies = {}
        before = self._parts(vocabularies)
        yield
        if differing := [name for name, part in self._expected.items() if before.get(name) != part]:
            after = self._parts(vocabularies)
            if lasting := [name for name in differing if after.get(name) == before.get(name)]:
                raise RiffleError(
                    f"{lasting[0]} differs between this worker, which imported your modules anew, and the process "
                    f"that gave {function_name} to map or filter, so their rows would differ too. If it is set after "
                    "its import, pass the value in fn_kwargs instead. If its file was edited, start the job again. "
                    "If it is meant to differ, pass cache=False."
                )


def _place_of(value: Any) -> tuple[str, str] | None:
    """The module and name by which pickle sends it, if it does."""
    module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    if not isinstance(module, str) or not isinstance(name, str):
        return None
    return (module, name) if getattr(sys.modules.get(module), name, None) is value else None


def _is_importable(module: str) -> bool:
    return module in sys.modules and module not in _SCRIPT and library_version(module) is None
