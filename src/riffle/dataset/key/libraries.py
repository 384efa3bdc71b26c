"""Tell the user's own modules, which are hashed, from libraries, which count by their version."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from pathlib import Path

from riffle._version import __version__

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"

_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}


def library_version(module: str | None) -> str | None:
    """None for a module of the user's own, an editable install included. Nothing is imported to find out."""
    top = (module or "__main__").partition(".")[0]
    if top == "riffle":
        return __version__
    location = _location(top)
    if location in ("built-in", "frozen"):
        return PYTHON
    if location is None:
        return PYTHON if top in sys.stdlib_module_names else None
    return _version_at(top, location)


def _location(top: str) -> str | None:
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if top not in sys.modules:
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)
    if spec is None or top in ("__main__", "__mp_main__"):
        return None
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)


@functools.cache
def _version_at(top: str, location: str) -> str | None:
    if not _INSTALLED.intersection(Path(location).parts):
        return PYTHON if os.path.realpath(location).startswith(_STANDARD_LIBRARY + os.sep) else None
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return _installed_version(top, location)
    return "unknown"


def _installed_version(top: str, location: str) -> str:
    """From the names of the folders beside it where possible, as reading all metadata takes a second."""
    packages = next(folder for folder in Path(location).parents if folder.name in _INSTALLED)
    for name in _listing(packages):
        if name.lower().startswith(f"{top.lower()}-") and name.endswith(".dist-info"):
            return name.removesuffix(".dist-info").partition("-")[2]
    if isinstance(declared := getattr(importlib.import_module(top), "__version__", None), str):
        return declared
    owners = sorted(set(importlib.metadata.packages_distributions().get(top, [top])))
    return " ".join(map(importlib.metadata.version, owners))


@functools.cache
def _listing(folder: Path) -> list[str]:
    return sorted(os.listdir(folder)) if folder.is_dir() else []
