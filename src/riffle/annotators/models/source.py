"""Where a model's files come from: a file, a folder, or one revision on the Hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from riffle.annotators.models import hub
from riffle.annotators.models.asking import is_offline
from riffle.annotators.models.files import ModelFile
from riffle.annotators.models.lock import Pin, selected_pins
from riffle.errors import RefusedError
from riffle.storage.copies import local_copy, local_folder
from riffle.storage.places import place

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".bin", ".ftz", ".json")

NetworkUse = Literal["never", "if needed", "for the latest"]


class ModelSource:
    """`model` is a path, relative to `folder` or to the current folder, or else a Hub id."""

    def __init__(self, model: str, folder: Path, pin: Pin | None, network: NetworkUse = "if needed") -> None:
        self.name, self._pin, self._network = model, pin or Pin(), network
        self.revision = self._pin.revision
        self.fetched: list[Path] = []
        named = local_model(self._pin.path or model)
        places = [named] if self._pin.path else [] if pin else [folder / named, named]
        self.local = next((path for path in places if path.exists()), None)
        if self.local is None and self._pin.path:
            raise RefusedError(f'The lock file gives {named} for {model!r}, which does not exist. Mend its "path".')
        if self.local is None and (not _HUB_ID.fullmatch(model) or model.endswith(_FILE_SUFFIXES)):
            raise RefusedError(f"The model {folder / named} does not exist. Give a file, a folder or a Hub id.")

    def single_file(self, file: str | None) -> Path:
        """For a model that is one file. `file` names it within a folder or repository."""
        if self.local and self.local.is_file():
            self.fetched.append(self.local)
            return self.local
        # A lock file has one name for a repository, and a profile may read several of its files.
        if not file or (self.local and not (self.local / file).is_file()):
            file = self._pin.filename or file
        if not file:
            raise RefusedError(f"The model {self.name!r} is not a file. Give its path, or name the file with `file`.")
        return self.required(file)

    def required(self, file: str) -> Path:
        if path := self.optional(file):
            return path
        raise RefusedError(f"The model {self.local or self.name} has no {file}. Check its name or path.")

    def optional(self, file: str) -> Path | None:
        """None only if the model is known to lack it."""
        path = self._from_hub(file) if self.local is None else self.local / file
        if path is None or not path.is_file():
            return None
        self.fetched.append(path)
        return path

    def at_hand(self, file: str) -> Path | None:
        """As `optional`, but in offline mode the cache is all there is, as it is to transformers."""
        return None if is_offline() and not self._is_here(file) else self.optional(file)

    def first_of(self, files: Sequence[str]) -> Path | None:
        """Of files that stand in for each other. One that is here spares the questions about the others."""
        return next(filter(None, map(self.optional, sorted(files, key=lambda file: not self._is_here(file)))), None)

    def identified(self, path: Path) -> ModelFile:
        return ModelFile.at(path, self.revision)

    def _is_here(self, file: str) -> bool:
        if self.local:
            return (self.local / file).is_file()
        return isinstance(hub.cached(self.name, file, self.revision), Path)

    def _from_hub(self, file: str) -> Path | None:
        # A cached copy needs no network, and does not change under a job when the repository does.
        wants_latest = self._network == "for the latest" and not self.revision
        found = wants_latest or hub.cached(self.name, file, self.revision)
        path = found if isinstance(found, Path) else None
        if found is True and self._network != "never":
            try:
                path = hub.download(self.name, file, self.revision, asks_anyway=wants_latest)
            except hub.UnreachableError:
                if wants_latest or not hub.seems_whole(self.name, self.revision):
                    raise
        if path:
            self.revision = hub.commit_of(path, file)  # The model's other files come from the same one.
        return path


def local_model(name: str) -> Path:
    """One in a store is copied: a file, or the files of a folder. A tokenizer's settings lie beside it."""
    if isinstance(path := place(name).expanduser(), Path):
        return path
    try:
        if path.name == "tokenizer.json":
            return local_folder(path.parent, "*.json") / path.name
        return local_folder(path, "*") if path.is_dir() else local_copy(path)
    except OSError as error:
        raise RefusedError(f"Cannot read the model {path} ({error.strerror}). Check its address.") from error


def open_model(model: str, folder: Path) -> ModelSource:
    return ModelSource(model, folder, selected_pins().get(model))


def find_model(model: str, file: str | None, folder: Path) -> ModelFile:
    source = open_model(model, folder)
    return source.identified(source.single_file(file))
