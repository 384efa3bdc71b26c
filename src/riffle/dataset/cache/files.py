"""Positioned reads from many files, and appends to them, with a bound on how many are open.

`pread` has no shared position, so forked workers can use the same descriptors. Unlike a memory map, it
fails with an error when another node deletes the file.
"""

import os
import resource
from pathlib import Path


def most_open() -> int:
    """A quarter of the process's limit, which leaves the trainer the rest."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 1024 if limit == resource.RLIM_INFINITY else max(8, min(1024, limit // 4))


class _Descriptor:
    """Closed when the last reader lets go of it, so that no thread reads from a number that was reused."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: object = os.close) -> None:
        try:  # noqa: SIM105 - `contextlib` may be gone when Python exits
            close(self.number)  # type: ignore[operator]
        except OSError:  # NFS reports a full quota here. What was lost fails its checksum.
            pass


_open: dict[object, _Descriptor] = {}


class PooledFile:
    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.path, self._flags = path, flags
        self._key = object()

    @classmethod
    def create(cls, path: Path) -> "PooledFile":
        file = cls(path, os.O_WRONLY | os.O_APPEND)
        file._reopen(os.O_CREAT | os.O_EXCL)
        return file

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return PooledFile, (self.path,)

    def close(self, pool: dict[object, _Descriptor] = _open) -> None:
        """Until it is next used."""
        pool.pop(self._key, None)

    __del__ = close

    def read(self, offset: int, size: int) -> bytes:
        """Short at the end of the file."""
        descriptor = _open.get(self._key) or self._reopen()
        return os.pread(descriptor.number, size, offset)

    def append(self, data: bytes) -> None:
        descriptor = _open.get(self._key) or self._reopen()
        while data:
            data = data[os.write(descriptor.number, data) :]

    def size(self) -> int:
        """Opens the file anew: on NFS, that is what shows another node's writes."""
        descriptor = self._reopen()
        return os.fstat(descriptor.number).st_size

    def _reopen(self, flags: int = 0) -> _Descriptor:
        descriptor = _open[self._key] = _Descriptor(os.open(self.path, self._flags | flags, 0o666))
        if (surplus := len(_open) - most_open()) > 0:
            for key in list(_open)[:surplus]:  # A copy, as another thread may change it.
                _open.pop(key, None)
        return descriptor
