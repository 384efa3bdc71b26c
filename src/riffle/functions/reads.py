"""Observe what a function reads besides its rows: files, folders, environment variables, modules and `sys.argv`.

Opening and listing come through an audit hook. `os.stat`, `os.environ`, `import_module` and a few more have no such
event, so they are wrapped while a function runs. Other threads pass through the wrappers unobserved.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import stat
import sys
import threading
import time
import types
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from riffle.functions.bytecode import code_facts
from riffle.functions.libraries import PYTHON, library_version
from riffle.storage.cache_folder import ENTRY_NAME
from riffle.storage.folders import status_of
from riffle.storage.identity import hash_value
from riffle.storage.stamps import remembered_checksum, stamp

Dependency = tuple[str, str]
"""A kind and a name, which together say it to a user: ("file", "names.txt")."""

FILE, STATUS, FOLDER, VARIABLE, MODULE = "file", "status of", "folder", "environment variable", "module"
_LINK, _NAMED_FILE = "link", "named file"
_WORKING_FOLDER, _VARIABLES = ("working folder", ""), ("list of environment variables", "")
_ARGUMENT, _ALL = "command-line argument", "list"
_ABSENT, _UNREADABLE = "absent", "unreadable"
_MOST_FILES_CHECKED = 16
_LARGEST_NAMED_FILE_HASHED = 64 << 20
_OF_THE_SYSTEM = re.compile("/(proc|sys|dev(?!/shm))/")
# These read source files for a traceback, a warning or an import.
_READ_FOR_PYTHON = {"traceback", "warnings", "_py_warnings", "inspect", "importlib._bootstrap"}

_Result = TypeVar("_Result")


class ChangedError(Exception):
    """Its argument names what is no longer as it was when the function was handed over."""


class Reads:
    """Those of one function. It may remember what it has read, so each result depends on all the reads before it."""

    def __init__(self) -> None:
        self.since = time.time_ns()
        self.seen: dict[Dependency, str] = {}
        """Each with a checksum of what was found."""
        self.named_files: list[str] = []
        """Those that compiled code may open. Whichever exist count too, but a change to one stops nothing."""
        self.may_wait_for_files = False
        """Whether a path that it only looks for may come or go. That path then counts for nothing."""
        self._variables: dict[str, str | None] = dict(os.environ)
        self._folder, self._arguments = _working_folder(), sys.argv[:]
        self._found: dict[Dependency, tuple[str | None, str | None]] = {}
        """A stamp, and the state: None if the thing has changed since the function was handed over."""
        self._written: set[str] = set()
        self._recent: dict[Dependency, None] = {}
        self._has_changed: Dependency | None = None
        self._calls = 0
        """Those that are running."""

    def for_another_process(self, names: Collection[str]) -> "Reads":
        """Without the variables that a worker inherits and the code does not name, as they may be secrets."""
        copy, then = Reads.__new__(Reads), self._variables
        wanted = {*names, *(name for kind, name in self.seen if kind == VARIABLE)}
        differing = {name for name in {*then, *os.environ} if then.get(name) != os.environ.get(name)}
        vars(copy).update(vars(self), seen=dict(self.seen), _recent={}, _calls=0, _written=set(self._written))
        copy._variables = {name: then.get(name) for name in differing | wanted.intersection(then)}
        copy._found = {read: found for read, found in self._found.items() if read[0] != VARIABLE}
        return copy

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _variables={**os.environ, **state["_variables"]})

    def depend_on(self, path: str) -> None:
        """For a file or folder that compiled code opens."""
        is_folder = stat.S_ISDIR(os.stat(path).st_mode)
        self._note((FOLDER if is_folder else FILE, path))
        for name in sorted(os.listdir(path)) if is_folder else ():
            self.depend_on(os.path.join(path, name))
        self._settle()

    def agrees(self, read: Dependency, state: str) -> bool:
        """Whether a value that was stored after this read holds here."""
        try:
            return self._state(read) == state
        except (OSError, ValueError):
            return False

    def during(self, work: Callable[[], _Result]) -> _Result:
        """Raises ChangedError, whatever the function made of the change."""
        modules = len(sys.modules)
        _wrappers.install()
        self._calls += 1
        try:
            with _observing(self):
                return work()
        finally:
            self._calls -= 1
            _wrappers.remove()
            with _observing(None):
                for name in list(sys.modules)[modules:] if len(sys.modules) > modules else ():
                    # Compiled modules may enter under other names too, by which no later process could find them.
                    if getattr(getattr(sys.modules.get(name), "__spec__", None), "name", None) == name:
                        self._note_module(name)
                for path in self.named_files:
                    if os.path.isfile(path) and (FILE, os.path.normpath(path)) not in self._recent:
                        self._note((_NAMED_FILE, os.path.normpath(path)))
                self.named_files = []
                if self._recent or self.seen:
                    self._settle()

    def _note(self, read: Dependency) -> None:
        if read not in self._recent and read[1] not in self._written:
            self._recent[read] = None
            try:
                if self._state(read) is None:
                    self._has_changed = read
            except (OSError, ValueError):  # The function's own attempt will most likely fail too.
                self._found[read] = None, f"{_UNREADABLE} at {time.time_ns()}"

    def _note_module(self, name: str) -> None:
        if (version := library_version(name)) is None:
            for own in _own_modules_from(name):
                self._note((MODULE, own))
        elif version != PYTHON:
            self._note((MODULE, name.partition(".")[0]))

    def _settle(self) -> None:
        """After a call: add its reads to those seen, and check that none has changed under it."""
        recent, self._recent = self._recent, {}
        for read in list(recent):
            # The content of a file says more than its times, and outlasts a copy.
            is_opened = read[0] == STATUS and ((FILE, read[1]) in self.seen or (FILE, read[1]) in recent)
            state = None if is_opened else self._found[read][1]
            if state is not None and not self._is_own(read, state):
                self.seen[read] = state
        # A file may have been kept open, or mapped.
        for read in list(self.seen if len(self.seen) <= _MOST_FILES_CHECKED else recent):
            if read[0] in (FILE, STATUS, FOLDER) and read in self.seen and not self._is_as_found(read):
                if read[0] == STATUS and self.may_wait_for_files:
                    self._written.add(read[1])
                    del self.seen[read]
                else:
                    self._has_changed = read
        if changed := self._has_changed:
            self._has_changed = None
            raise ChangedError(" ".join(filter(None, ("The", *changed))))

    def _is_own(self, read: Dependency, state: str) -> bool:
        """Whether the function only looked at a path that it writes itself."""
        kind, name = read
        return name in self._written and kind != VARIABLE and (kind != FILE or state == _ABSENT)

    def _is_as_found(self, read: Dependency) -> bool:
        if read[1] in self._written or _is_download(read[1]):
            return True
        before, state = self._found.get(read, (None, self.seen[read]))
        with contextlib.suppress(OSError):  # That says nothing of its content.
            now = _stamp(read)
            if (now is None or now != before) and not str(state).startswith(_UNREADABLE):
                if self._look(read) != state:
                    return False
                self._found[read] = now, state
        return True

    def _state(self, read: Dependency) -> str | None:
        if read not in self._found:
            kind, name = read
            path = module_file(name) if kind == MODULE else name if kind == FILE else None
            found = _stamp(read), self._look(read)
            self._found[read] = (None, None) if path and self._is_newer(path) else found
        return self._found[read][1]

    def _is_newer(self, path: str) -> bool:
        if not os.path.isabs(path) and _working_folder() != self._folder:
            return True
        status = status_of(path)
        is_later = status and stat.S_ISREG(status.st_mode) and self.since < status.st_ctime_ns <= time.time_ns()
        return bool(is_later) and not _is_download(path)

    def _look(self, read: Dependency) -> str:
        kind, name = read
        if kind == VARIABLE:
            return _ABSENT if (value := self._variables.get(name)) is None else hash_value(value)
        if kind == _ARGUMENT:
            return hash_value(self._arguments if name == _ALL else self._arguments[int(name) :][:1])
        if kind == MODULE:
            file = module_file(name)
            return library_version(name) or (remembered_checksum(Path(file)) if file else _ABSENT)
        if read == _WORKING_FOLDER:
            return hash_value(_working_folder())
        if read == _VARIABLES:
            return hash_value(self._variable_names())
        if kind == _LINK:
            return hash_value(os.readlink(name)) if os.path.islink(name) else _ABSENT
        if (status := status_of(name)) is None:
            return _ABSENT
        if kind == FOLDER and stat.S_ISDIR(status.st_mode):
            return hash_value(sorted(os.listdir(name)))
        if not stat.S_ISREG(status.st_mode):
            return "no file"
        if kind == FILE or (kind == _NAMED_FILE and status.st_size <= _LARGEST_NAMED_FILE_HASHED):
            return remembered_checksum(Path(name))
        # Compiled code may open what Python has only looked for, as safetensors does for transformers.
        return f"{status.st_size} {status.st_mtime_ns}"

    def _variable_names(self) -> list[str]:
        return sorted(name for name, value in self._variables.items() if value is not None)

    def _note_written(self, path: str) -> None:
        self._written.update((path, os.path.dirname(path) or "."))


def _stamp(read: Dependency) -> str | None:
    kind, name = read
    return None if kind not in (FILE, FOLDER) else stamp(Path(name)) if status_of(name) else _ABSENT


def _working_folder() -> str:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return ""


def _is_download(path: str) -> bool:
    """Whether it lies where libraries keep what they fetch on first use, which any rank may do at any time."""
    folders = ("~/.cache", *map(os.environ.get, ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")))
    return any(f"{path}/".startswith(os.path.expanduser(folder).rstrip("/") + "/") for folder in folders if folder)


def _module_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    """Nothing is imported, since the name may come from the cache."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    package, _, _ = name.rpartition(".")
    if not package:
        return importlib.util.find_spec(name)
    folders = getattr(_module_spec(package), "submodule_search_locations", None)
    return importlib.machinery.PathFinder.find_spec(name, list(folders)) if folders else None


def module_file(name: str) -> str | None:
    spec = None if library_version(name) else _module_spec(name)
    return spec.origin if spec and spec.has_location else None


def _own_modules_from(name: str) -> list[str]:
    """It, and those of the user's that it imports. They may have been imported long before."""
    found = [name]
    for module in found:  # It grows.
        spec = _module_spec(module)
        loader = spec.loader if spec else None
        code = loader.get_code(module) if isinstance(loader, importlib.machinery.SourceFileLoader) else None
        for imported in code_facts(code).imports if code and spec else ():
            with contextlib.suppress(ImportError):
                imported = importlib.util.resolve_name(imported, spec.parent)  # type: ignore[union-attr]
                named = [imported, *(f"{imported}.{member}" for member in code_facts(code).names)]
                found += [n for n in named if n in sys.modules and n not in found and library_version(n) is None]
    return found


_this_thread = threading.local()


@contextlib.contextmanager
def _observing(reads: Reads | None) -> Iterator[None]:
    """None while riffle itself reads."""
    outer, _this_thread.reads = _observer(), reads
    try:
        yield
    finally:
        _this_thread.reads = outer


def _observer() -> Reads | None:
    """A thread that a function starts is observed while that function runs."""
    if not hasattr(_this_thread, "reads"):
        _this_thread.reads = getattr(threading.current_thread(), "_riffle_reads", None)
    return _this_thread.reads


@contextlib.contextmanager
def _observed() -> Iterator[Reads | None]:
    """The reads to add to, unless Python or a library that is being imported reads for itself."""
    reads = _observer()
    with _observing(None):
        yield reads if reads and reads._calls and not _is_incidental(sys._getframe()) else None


def _is_incidental(frame: types.FrameType | None) -> bool:
    while frame and frame.f_code is not Reads.during.__code__:
        module = frame.f_globals.get("__name__")
        if module in _READ_FOR_PYTHON:
            return True
        if frame.f_code.co_name == "<module>":
            return library_version(module) is not None
        frame = frame.f_back
    return False


def _note_path(kind: str | None, path: object) -> None:
    """Without a kind, the path is being written."""
    if isinstance(path, str | bytes | os.PathLike):
        with _observed() as reads:
            name = os.path.normpath(os.fsdecode(path)) if ".." not in os.fsdecode(path) else os.fsdecode(path)
            with contextlib.suppress(ValueError):
                name = importlib.util.source_from_cache(name) if kind and name.endswith(".pyc") else name
            if reads and not _OF_THE_SYSTEM.match(name) and not ENTRY_NAME.search(name):
                reads._note((kind, name)) if kind else reads._note_written(name)


def _on_open(path: object, _: object, flags: int) -> None:
    is_written = flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL | os.O_APPEND)
    _note_path(None if is_written else FILE, path)


def _on_connect(database: object) -> None:
    is_address = isinstance(database, str) and database.startswith("file:")
    _note_path(FILE, unquote(urlsplit(str(database)).path) if is_address else database)


def _on_mkdir(path: Any, *_: object) -> None:
    with _observing(None):
        is_new = not os.path.isdir(path)
    if is_new:
        _note_path(None, path)


_ON_EVENT: dict[str, Callable[..., None]] = {
    "open": _on_open,
    "sqlite3.connect": _on_connect,
    "os.mkdir": _on_mkdir,
    **dict.fromkeys(("os.listdir", "os.scandir"), lambda path: _note_path(FOLDER, "." if path is None else path)),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), lambda _, target, *__: _note_path(None, target)),
}


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _wrappers.users and event in _ON_EVENT:
        _ON_EVENT[event](*arguments)


_import_module = importlib.import_module


def import_module(name: str, package: str | None = None) -> types.ModuleType:
    """As `importlib`'s, which tells nobody of a module that was imported before."""
    try:
        return _import_module(name, package)
    finally:
        with _observed() as reads:
            if reads:
                reads._note_module(importlib.util.resolve_name(name, package))


_Environ: Any = type(os.environ)


class _ObservedEnviron(_Environ):  # type: ignore[misc]
    """Gives a function the variables as they were when it was handed over."""

    def __getitem__(self, name: Any) -> Any:
        with _observed() as reads:
            if not reads:
                return super().__getitem__(name)
            reads._note((VARIABLE, plain := os.fsdecode(self.encodekey(name))))
            if (value := reads._variables.get(plain)) is None:
                raise KeyError(name)
            return self.decodevalue(os.fsencode(value))

    def __iter__(self) -> Iterator[Any]:
        with _observed() as reads:
            if not reads:
                return super().__iter__()
            reads._note(_VARIABLES)
            return map(self.decodekey, map(os.fsencode, reads._variable_names()))

    def __setitem__(self, name: Any, value: Any) -> None:
        super().__setitem__(name, value)
        if reads := _observer():
            reads._variables[os.fsdecode(name)] = os.fsdecode(value)
            reads._written.add(os.fsdecode(name))


class _ObservedArguments(list[str]):
    """One that is read by its number counts alone, so that ranks share their rows though `--local_rank` differs."""

    def _now(self, wanted: object = None) -> list[str]:
        with _observed() as reads:
            if reads:
                reads._note((_ARGUMENT, str(wanted) if isinstance(wanted, int) else _ALL))
            return reads._arguments if reads else super().copy()

    def __getitem__(self, index: Any) -> Any:
        return self._now(index)[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._now())

    def __len__(self) -> int:
        return len(self._now())

    def __contains__(self, word: object) -> bool:
        return word in self._now()


def _noting(kind: str, owner: object, name: str) -> tuple[tuple[object, str], Callable[..., Any]]:
    """The place of a function of a path, and its wrapper."""

    def wrapper(path: Any, *arguments: Any, **options: Any) -> Any:
        _note_path(kind, path)
        return _wrappers.originals[owner, name](path, *arguments, **options)

    for abilities in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        if getattr(owner, name) in abilities:
            abilities.add(wrapper)
    return (owner, name), wrapper


_OF_PATHS = dict([_noting(STATUS, os, "stat"), _noting(STATUS, os, "access"), _noting(_LINK, os, "readlink")])
if sys.version_info < (3, 11):  # Its paths keep an `os.stat` of their own.
    _OF_PATHS.update([_noting(STATUS, Path, "stat")])


def _getcwd() -> str:
    with _observed() as reads:
        if reads:
            reads._note(_WORKING_FOLDER)
    return _wrappers.originals[os, "getcwd"]()


def _start_thread(thread: threading.Thread) -> None:
    thread._riffle_reads = _observer()  # type: ignore[attr-defined]
    _wrappers.originals[threading.Thread, "start"](thread)


class _Wrappers:
    """In place while any thread observes."""

    def __init__(self) -> None:
        self.users = 0
        self.originals: dict[tuple[object, str], Any] = {}
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=lambda: setattr(self, "_lock", threading.Lock()))

    def install(self) -> None:
        with self._lock:
            if not self.originals:
                sys.addaudithook(_audit)
            if not self.users:
                wrappers: dict[tuple[object, str], object] = {
                    **_OF_PATHS,
                    (os, "getcwd"): _getcwd,
                    (sys, "argv"): _ObservedArguments(sys.argv),
                    (importlib, "import_module"): import_module,
                    (threading.Thread, "start"): _start_thread,
                }
                self.originals = {place: getattr(*place) for place in wrappers}
                self._put(wrappers, _ObservedEnviron)
            self.users += 1

    def remove(self) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self._put(self.originals, _Environ)

    def _put(self, members: dict[tuple[object, str], Any], environ: type) -> None:
        for (owner, name), member in members.items():
            setattr(owner, name, member)
        for variables in (os.environ, os.environb):
            if isinstance(variables, _Environ):
                variables.__class__ = environ


_wrappers = _Wrappers()
