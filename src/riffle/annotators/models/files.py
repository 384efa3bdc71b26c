"""A model's file, identified by its content."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from riffle.errors import RefusedError, RiffleError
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


@contextlib.contextmanager
def as_planned(*files: ModelFile) -> Iterator[None]:
    """Around loading them. Checked afterwards too, since a file may be replaced at any moment."""

    def check() -> None:
        for file in files:
            if ModelFile.at(file.path).checksum != file.checksum:
                raise RiffleError(
                    f"{file.path} has changed since the job was planned. Put it back, or run the command again "
                    "with --update"
                )

    check()
    yield
    check()
