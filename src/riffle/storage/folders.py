"""What is at a place, and below it. Unlike `os.path`, `glob` and `os.walk`, these never take a failure for absence."""

import contextlib
import errno
import fnmatch
import glob
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from riffle.storage.fetching import each
from riffle.storage.places import Named, Place
from riffle.storage.remote.paths import RemotePath, Status

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def status_of(path: Named) -> os.stat_result | Status | None:
    """None if nothing is there."""
    try:
        return path.stat() if isinstance(path, RemotePath) else os.stat(path)
    except OSError as error:
        if error.errno in _ABSENT:
            return None
        raise


def is_folder(path: Named) -> bool:
    status = status_of(path)
    return status is not None and stat.S_ISDIR(status.st_mode)


def nearest_existing(path: Path) -> Path:
    """The path itself, or the closest thing above it that is there and that this user may see."""
    for own in (path, *path.absolute().parents):
        try:
            own.lstat()
            break
        except OSError as error:
            _raise_unless_closed(error)
    return own


def in_the_way_of(folder: Place) -> Place | None:
    """What keeps it from being a folder."""
    if isinstance(folder, RemotePath):
        return folder if not folder.is_dir() and folder.is_file() else None
    return None if (nearest := nearest_existing(folder)).is_dir() else nearest


def entries(folder: Place) -> list[tuple[Place, bool]]:
    """Each with whether it leads to a folder. Links come last."""
    if isinstance(folder, RemotePath):
        # One name may be both.
        kinds = ((path, (path.is_file(), path.is_dir())) for path in folder.iterdir())
        return [(path, bool(is_inner)) for path, is_so in kinds for is_inner in (0, 1) if is_so[is_inner]]
    with os.scandir(folder) as listing:
        found = sorted(listing, key=lambda entry: (entry.is_symlink(), entry.name))
    return [(folder / own.name, is_folder(folder / own.name) if own.is_symlink() else own.is_dir()) for own in found]


def matching(folder: Place, pattern: str) -> list[Place]:
    """As `Path.glob` without `**`, sorted. A last slash asks for folders."""
    first, slash, rest = pattern.partition("/")
    if slash and not glob.has_magic(first) and rest:
        return matching(folder / first, rest)
    found: list[Place] = []
    try:
        found += sorted(path for path in folder.iterdir() if fnmatch.fnmatchcase(path.name, first))
    except OSError as error:
        _raise_unless_closed(error)
    if rest:
        return [own for path in found for own in matching(path, rest)]
    return [path for path in found if not slash or is_folder(path)]


def before_wildcards(pattern: Place) -> tuple[Place, tuple[str, ...]]:
    """The folder above its first wildcard, and the names from there on."""
    fixed = next(at for at, part in enumerate(pattern.parts) if glob.has_magic(part))
    return pattern.parents[len(pattern.parts) - fixed - 1], pattern.parts[fixed:]


def expanded(pattern: Place) -> list[Place]:
    """What a shell would make of it."""
    if not glob.has_magic(str(pattern)):
        return []
    fixed, rest = before_wildcards(pattern)
    return [
        path
        for path in matching(fixed, "/".join(rest))
        if all(name[0] != "." or wanted[0] == "." for name, wanted in zip(path.parts, pattern.parts, strict=True))
    ]


def files_below(folder: Place, enters: Callable[[Place], bool] = lambda folder: True) -> Iterator[Place]:
    """Links to folders are not followed."""
    if isinstance(folder, RemotePath):
        for path, is_inner in entries(folder):
            yield from [path] if not is_inner else files_below(path, enters) if enters(path) else ()
        return
    for parent, folders, files in os.walk(folder, onerror=_raise_unless_closed):
        folders[:] = [name for name in folders if enters(Path(parent, name))]
        yield from (Path(parent, name) for name in files)


def read_ahead(folder: Place, is_wanted: Callable[[Place], bool]) -> None:
    """Have its listing, if it has one, hold those small files."""

    def read(path: Place) -> None:
        with contextlib.suppress(FileNotFoundError):
            path.read_bytes()

    if isinstance(folder, RemotePath) and folder.listing:
        each(folder, read, list(filter(is_wanted, files_below(folder))))


def remove_tree(folder: Place) -> None:
    """What a disk will not delete is left."""
    if isinstance(folder, RemotePath):
        each(folder, lambda path: path.unlink(missing_ok=True), list(files_below(folder)))
    else:
        shutil.rmtree(folder, ignore_errors=True)


def _raise_unless_closed(error: OSError) -> None:
    """A search passes over what is absent, or closed to this user as `lost+found` is. A store's refusal is neither."""
    if not (error.errno in _ABSENT or isinstance(error, PermissionError)):
        raise error
