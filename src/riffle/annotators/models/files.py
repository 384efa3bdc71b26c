"""A model's file, identified by its content."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from riffle.errors import RefusedError
from riffle.storage.atomic import replace_file
from riffle.storage.cache_folder import cache_folder
from riffle.storage.identity import hash_file, hash_value

_QUICK_TO_HASH_BYTES = 64 << 20


@dataclass(frozen=True)
class ModelFile:
    path: Path
    checksum: str
    revision: str | None = None

    @classmethod
    def at(cls, path: Path, revision: str | None = None) -> "ModelFile":
        try:
            return cls(path.absolute(), _checksum(path), revision)
        except OSError as error:
            raise RefusedError(f"Cannot read the model {path} ({error.strerror}). Check the path.") from error

    def describe(self) -> str:
        """The folder is left out, so that a model may move."""
        revision = f"revision {self.revision}, " if self.revision else ""
        return f"{self.path.name} ({revision}checksum {self.checksum[:16]})"


def _checksum(path: Path) -> str:
    status = path.stat()
    if status.st_size <= _QUICK_TO_HASH_BYTES:
        return hash_file(path)
    # Hashing gigabytes at each start would cost seconds. Unlike the mtime, the ctime cannot be set back.
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_folder("checksums") / hash_value(stamp)
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", remembered := note.read_text()):
            return remembered
    checksum = hash_file(path)
    with contextlib.suppress(OSError):
        replace_file(note, checksum.encode(), durable=False)
    return checksum
