"""The files of a job's inputs, kept so that processes which run it later need not search for them again."""

import json
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from riffle.formats.files.discovery import Input, InputFile
from riffle.formats.files.options import Reading
from riffle.storage.atomic import PendingFile
from riffle.storage.identity import hash_value
from riffle.storage.places import place
from riffle.storage.remote.paths import RemotePath
from riffle.storage.remote.stores import Entry

_IN_USE: ContextVar["Listings | None"] = ContextVar("listings", default=None)


class Listings:
    """Within its block, an input that has a listing in `folder` has those files, as they were then."""

    def __init__(self, folder: Path, *, is_shared: bool = False) -> None:
        """If shared, a new listing is saved at once. Otherwise nothing is written until `save`."""
        self._folder, self._is_shared = folder, is_shared
        self._unsaved: dict[Path, Input] = {}

    def __enter__(self) -> "Listings":
        self._token = _IN_USE.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _IN_USE.reset(self._token)

    def save(self) -> None:
        while self._unsaved:
            path, found = self._unsaved.popitem()
            with PendingFile(path) as file:
                file.write(_encode(found))
                file.publish()

    def _get(self, request: list[Any], reading: Reading, search: Callable[[], Input]) -> Input:
        path = self._folder / f"{hash_value(ascii([*request, reading]))}.json"
        if not path.exists():
            self._unsaved[path] = search()
            if not self._is_shared:
                return self._unsaved[path]
            self.save()
        return _decode(path.read_bytes(), reading)


def found_once(request: list[Any], reading: Reading, search: Callable[[], Input]) -> Input:
    """`request` and `reading` are all that decides what `search` looks for."""
    listings = _IN_USE.get()
    return listings._get(request, reading, search) if listings else search()


def _encode(found: Input) -> bytes:
    files = [{k: v for k, v in vars(file).items() if k not in ("path", "reading")} for file in found.files]
    stored: dict[str, Any] = {"root": str(found.root), "pattern": found.pattern, "ignored": found.ignored}
    if isinstance(found.root, RemotePath):
        stored |= {
            "commit": found.root.store.commit,
            "etags": [cast(RemotePath, f.path).entry().etag for f in found.files],
        }
    return json.dumps(stored | {"keys": list(*files[:1]), "files": [list(own.values()) for own in files]}).encode()


def _decode(data: bytes, reading: Reading) -> Input:
    stored = json.loads(data)
    root, files = place(stored["root"]), []
    if isinstance(root, RemotePath):
        root = replace(root, store=replace(root.store, commit=stored["commit"]))
    for number, values in enumerate(stored["files"]):
        own = dict(zip(stored["keys"], values, strict=True))
        own["partition"], path = tuple(map(tuple, own["partition"])), root / own["name"]
        path = path.pinned(Entry(own["size"], stored["etags"][number])) if isinstance(path, RemotePath) else path
        files.append(InputFile(**own, path=path, reading=reading))
    return Input(root, tuple(stored["pattern"]), files, stored["ignored"], reading)
