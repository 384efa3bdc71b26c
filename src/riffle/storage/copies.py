"""Local copies of objects, for what must be mapped into memory or handed to another program."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from riffle.storage.atomic import PendingFile, temporary_folder
from riffle.storage.cache_folder import cache_folder
from riffle.storage.claims import Claim
from riffle.storage.fetching import expect
from riffle.storage.folders import matching
from riffle.storage.identity import hash_value
from riffle.storage.places import Place
from riffle.storage.remote.paths import COPIES, RemotePath

_CHUNK_BYTES = 4 << 20


def local_copy(path: Place) -> Path:
    """A local file is its own. One process fetches an object, while any others wait."""
    if isinstance(path, Path):
        return path
    path = path.pinned()
    if not (copy := path.copy_path).exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        (claim := Claim(copy.parent, copy.name)).wait()
        with claim:
            if not copy.exists():
                with path.open("rb", 0) as source, PendingFile(copy) as file:
                    expect(source, [(0, path.entry().size)])
                    shutil.copyfileobj(source, file, _CHUNK_BYTES)
                    file.publish()
    return copy


@contextlib.contextmanager
def temporary_copy(path: Place) -> Iterator[Path]:
    """As `local_copy`, for one use."""
    if isinstance(path, Path):
        yield path
        return
    with temporary_folder(cache_folder("objects")) as folder:
        yield local_copy(replace(path, scratch=folder))


def local_folder(folder: RemotePath, pattern: str) -> Path:
    """With copies of those of its files."""
    files = [path for path in matching(folder, pattern) if isinstance(path, RemotePath) and path.is_file()]
    own = folder.local_side / COPIES / hash_value([(path.name, *path.entry()) for path in files])
    own.mkdir(parents=True, exist_ok=True)
    for path in files:
        copy = local_copy(path)
        with contextlib.suppress(FileExistsError):
            (own / path.name).symlink_to(copy)
    return own


def remove_copies(folder: Place) -> None:
    """Of the objects below it, and the folders of its local side that are then empty."""
    for parent, _, _ in os.walk(folder.local_side, topdown=False) if isinstance(folder, RemotePath) else ():
        with contextlib.suppress(OSError):
            shutil.rmtree(parent) if os.path.basename(parent) == COPIES else os.rmdir(parent)
