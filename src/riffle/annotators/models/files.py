"""A model's file, identified by its content."""

from dataclasses import dataclass
from pathlib import Path

from riffle.errors import RefusedError
from riffle.storage.stamps import remembered_checksum


@dataclass(frozen=True)
class ModelFile:
    path: Path
    checksum: str
    revision: str | None = None

    @classmethod
    def at(cls, path: Path, revision: str | None = None) -> "ModelFile":
        try:
            return cls(path.absolute(), remembered_checksum(path), revision)
        except OSError as error:
            raise RefusedError(f"Cannot read the model {path} ({error.strerror}). Check the path.") from error

    def describe(self) -> str:
        """The folder is left out, so that a model may move."""
        revision = f"revision {self.revision}, " if self.revision else ""
        return f"{self.path.name} ({revision}checksum {self.checksum[:16]})"
