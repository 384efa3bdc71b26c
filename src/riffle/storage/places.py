"""A place is a local path or one in a store. Both have `Path`'s usual methods; here is how they are named."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TypeGuard

from riffle.errors import RefusedError
from riffle.storage.cache_folder import cache_folder
from riffle.storage.remote.listing import Listing
from riffle.storage.remote.paths import RemotePath
from riffle.storage.remote.stores import HUB, is_address, parse_address

Place = Path | RemotePath
Named = str | os.PathLike[str] | RemotePath
"""A place as a user gives it."""


def place(given: Named) -> Place:
    if isinstance(given, RemotePath):
        return given
    if not is_address(text := os.fspath(given)):
        return Path(text)
    store, key = parse_address(text)
    return RemotePath(store, "") / key


def output_at(given: Named, scratch: Path | None = None) -> Place:
    """One in a store shares its listing, once `list_again` has made that, with all paths that are made from it."""
    if isinstance(output := place(given), Path):
        return output
    if output.store.scheme == HUB:
        raise RefusedError(f"Cannot write to {output}: riffle only reads the Hub. Choose a folder or a bucket.")
    return replace(output, listing=Listing(), scratch=(scratch or cache_folder("scratch")).absolute())


def is_named(given: object) -> TypeGuard[Named]:
    return isinstance(given, str | os.PathLike | RemotePath)


def name_of(given: Named) -> str:
    """As it was written."""
    return str(given) if isinstance(given, RemotePath) else os.fspath(given)


def on_disk(given: Named, what: str) -> Path:
    """For what cannot lie in a store."""
    if isinstance(path := place(given), RemotePath):
        raise RefusedError(f"{what} must be on a disk, not at {path}. Give a local path.")
    return path


def below(folder: Place, given: Named) -> Place:
    """A path that a file in `folder` names."""
    own = place(given).expanduser()
    return folder / own if isinstance(own, Path) and not own.is_absolute() else own


def absolute(path: Place) -> Place:
    """`..` is taken by name, and links are not followed."""
    return Path(os.path.abspath(path)) if isinstance(path, Path) else path


def normalized(path: Place) -> Place:
    """`..` is taken by name."""
    return Path(os.path.normpath(path)) if isinstance(path, Path) else path


def lies_in(path: Place, folder: Place) -> bool:
    """By their names."""
    if isinstance(path, Path) and isinstance(folder, Path):
        return path.is_relative_to(folder)
    return type(path) is type(folder) and path.parts[: len(folder.parts)] == folder.parts


def name_from(folder: Place, path: Place) -> str:
    """The way from one to the other, or all of the address if there is none."""
    if isinstance(path, Path) and isinstance(folder, Path):
        return os.path.relpath(path, folder)
    if isinstance(path, RemotePath) and isinstance(folder, RemotePath) and path.parts[0] == folder.parts[0]:
        return os.path.relpath(f"/{path.key}", f"/{folder.key}")
    return str(path)


def listed(folder: Place) -> Place:
    """Questions about what lies below it take no further request, and are answered as of now."""
    return folder.listed() if isinstance(folder, RemotePath) else folder


def list_again(path: Place) -> None:
    """If it has a listing."""
    if isinstance(path, RemotePath) and path.listing:
        path.list_again()


def afresh(path: Place) -> Place:
    """Not as it was listed."""
    return replace(path, listing=None) if isinstance(path, RemotePath) else path


def noting_changes(path: Place) -> tuple[Place, Listing | None]:
    """The same place, and what gathers all that is then written below it, for another process to `learn`."""
    return (replace(path, listing=(changes := Listing())), changes) if isinstance(path, RemotePath) else (path, None)


def learn(path: Place, changes: Listing | None) -> None:
    """In place of listing it again."""
    if isinstance(path, RemotePath) and path.listing and changes:
        path.listing.learn(changes)


def unfinished_uploads(folder: Place) -> list[tuple[RemotePath, str]]:
    return folder.unfinished_uploads() if isinstance(folder, RemotePath) else []


def pinned(path: Place) -> Place:
    """An object as it was listed, or else as it is now. Reading it fails once it is replaced."""
    return path.pinned() if isinstance(path, RemotePath) else path


def is_on_disk(path: Place) -> bool:
    return isinstance(path, Path)


def real_name(path: Place) -> str:
    """Links are followed."""
    return os.path.realpath(path) if isinstance(path, Path) else str(path)


def local_side(path: Place) -> Path:
    """Where files go that belong to this place, but must be on a disk: spills and claims."""
    return path.local_side if isinstance(path, RemotePath) else path
