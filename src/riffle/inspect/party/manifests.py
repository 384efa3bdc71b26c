"""What the manifests of riffle's outputs say about the files below them."""

import os
from dataclasses import dataclass, field

from riffle.formats.files.discovery import InputFile
from riffle.inspect.labels import stored_labels
from riffle.storage.sealed import unseal


@dataclass(frozen=True)
class _Manifest:
    rows: dict[tuple[str, int], int] = field(default_factory=dict)
    """By each file's absolute path and size."""
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)


class Manifests:
    """They only save time and add names, so one that cannot be read counts as absent."""

    def __init__(self) -> None:
        self._nearest: dict[str, _Manifest] = {}

    def rows(self, file: InputFile) -> int | None:
        path = os.path.abspath(file.path)
        return self._above(path).rows.get((path, file.size))

    def labels(self, path: os.PathLike[str]) -> dict[str, tuple[str, ...]]:
        return self._above(os.path.abspath(path)).labels

    def _above(self, path: str) -> _Manifest:
        folder = os.path.dirname(path)
        if folder == path:
            return _Manifest()
        if folder not in self._nearest:
            self._nearest[folder] = _load(folder) or self._above(folder)
        return self._nearest[folder]


def is_build(folder: str) -> bool:
    try:
        with open(os.path.join(folder, ".riffle", "plan.json"), "rb") as plan:
            return b'"stage": "build"' in plan.read(128)
    except (OSError, ValueError):
        return False


def _load(folder: str) -> _Manifest | None:
    # `engine.output` reads these too, but importing the engine would take most of party's time to start.
    try:
        with open(os.path.join(folder, ".riffle", "manifest.json"), "rb") as stream:
            stored = unseal(stream.read())
        if stored["format"] > 2:
            return None
        rows = {(os.path.join(folder, f["name"]), f["size"]): int(f["rows"]) for f in stored.get("files", ())}
        return _Manifest(rows, stored_labels(stored.get("summary", {}).get("labels")))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
