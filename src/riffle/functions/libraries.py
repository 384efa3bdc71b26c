"""Tell the user's own modules, which are hashed, from libraries, which count by their version."""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import sysconfig
import time
from dataclasses import dataclass
from pathlib import Path

from riffle._version import __version__
from riffle.storage.identity import hash_value
from riffle.storage.processes import start_ticks

PYTHON = f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}"

_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib"))
_INSTALLED = {"site-packages", "dist-packages"}
_METADATA = re.compile(r"(?P<name>[^-]+)-(?P<version>[^-]+?)(-py[\d.]+)?\.(dist|egg)-info")


def _process_start() -> float:
    if not (ticks := start_ticks(os.getpid())):
        return time.time()
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


# The margin is for the length of a tick.
_STARTED = _process_start() + 0.05


@dataclass(frozen=True)
class Library:
    version: str
    is_newer_than_process: bool = False
    """If so, the code that this process has loaded may be that of the version before."""


def library_version(module: str | None) -> str | None:
    library = library_of(module)
    return library.version if library else None


def library_of(module: str | None) -> Library | None:
    """None for a module of the user's own, an editable install included. Nothing is imported to find out."""
    top = (module or "__main__").partition(".")[0]
    if top == "riffle":
        return Library(__version__)
    location = _location(top)
    if location in ("built-in", "frozen"):
        return Library(PYTHON)
    if location is None:
        return Library(PYTHON) if top in sys.stdlib_module_names else None
    return _library_at(top, location)


def _location(top: str) -> str | None:
    spec = getattr(sys.modules.get(top), "__spec__", None)
    if top not in sys.modules:
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(top)
    if spec is None or top in ("__main__", "__mp_main__"):
        return None
    return spec.origin or next(iter(spec.submodule_search_locations or ()), None)


@functools.cache
def _library_at(top: str, location: str) -> Library | None:
    packages = next((folder for folder in Path(location).parents if folder.name in _INSTALLED), None)
    if packages is None:
        return Library(PYTHON) if os.path.realpath(location).startswith(_STANDARD_LIBRARY + os.sep) else None
    installed = _installed(packages, packages.stat().st_mtime_ns)
    named = installed.get(_normalized(top))
    owners = [named] if named else [folder for folder in installed.values() if _installs(folder, top)]
    for owner in owners:  # It grows: one's own package may rest on another.
        if _is_direct(owner):
            required = re.findall(r"^Requires-Dist: *([\w.-]+)", _text(owner / "METADATA"), re.MULTILINE)
            others = filter(None, (installed.get(name) for name in dict.fromkeys(map(_normalized, required))))
            owners += [other for other in others if _is_direct(other) and other not in owners]
    is_late = any(_STARTED < owner.stat().st_mtime < time.time() for owner in owners)
    return Library(" ".join(map(_version, owners)), is_late) if owners else None


@functools.cache
def _installed(packages: Path, _changed_at: int) -> dict[str, Path]:
    """By the folders' names, as `importlib.metadata` takes a second to read them all."""
    names = filter(None, map(_METADATA.fullmatch, sorted(os.listdir(packages))))
    return {_normalized(name["name"]): packages / name[0] for name in names}


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return ""


def _installs(metadata: Path, top: str) -> bool:
    listed = "\n" + (_text(metadata / "RECORD") or _text(metadata / "top_level.txt")) + "\n"
    return any(f"\n{top}{following}" in listed for following in "/.\n")


def _is_direct(metadata: Path) -> bool:
    """Whether it came from a folder or a URL, so that one version may stand for any code."""
    return bool(_text(metadata / "direct_url.json"))


def _version(metadata: Path) -> str:
    version = _METADATA.sub(r"\g<version>", metadata.name)
    if not _is_direct(metadata):
        return version
    # Scripts, bytecode and the metadata differ from one installation to the next.
    lines = _text(metadata / "RECORD").splitlines()
    files = sorted(line for line in lines if not line.startswith(("..", metadata.name)) and "__pycache__" not in line)
    return f"{version} {hash_value(files)}"
