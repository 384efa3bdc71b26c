"""What the manifests of riffle's outputs say about the files below them."""

from dataclasses import dataclass, field

from riffle.engine.output import plan_and_manifest
from riffle.errors import RefusedError
from riffle.formats.files.discovery import InputFile
from riffle.inspect.labels import stored_labels
from riffle.storage.places import Place, absolute


@dataclass(frozen=True)
class _Manifest:
    rows: dict[tuple[Place, int], int] = field(default_factory=dict)
    """By each file's absolute path and size."""
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    tokenizer: str | None = None


class Manifests:
    """They only save time and add names, so one that cannot be read counts as absent."""

    def __init__(self) -> None:
        self._nearest: dict[Place, _Manifest] = {}

    def rows(self, file: InputFile) -> int | None:
        path = absolute(file.path)
        return self._above(path).rows.get((path, file.size))

    def labels(self, path: Place) -> dict[str, tuple[str, ...]]:
        return self._above(absolute(path)).labels

    def tokenizer(self, file: InputFile) -> str | None:
        """Megatron's files cannot name theirs."""
        manifest = self._above(path := file.path.resolve())
        return manifest.tokenizer if (path, file.size) in manifest.rows else None

    def _above(self, path: Place) -> _Manifest:
        if (folder := path.parent) == path:
            return _Manifest()
        if folder not in self._nearest:
            self._nearest[folder] = _load(folder) or self._above(folder)
        return self._nearest[folder]


def _load(folder: Place) -> _Manifest | None:
    try:
        if not (stored := plan_and_manifest(folder)[1]):
            return None
        rows = {(folder / f["name"], f["size"]): int(f["rows"]) for f in stored.get("files", ())}
        summary = stored.get("summary", {})
        return _Manifest(rows, stored_labels(summary.get("labels")), summary.get("tokenizer"))
    except (RefusedError, OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
