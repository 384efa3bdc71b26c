"""Positioned reads from many files, with a bound on how many are open.

`pread` has no shared position, so forked workers can use the same descriptors. Unlike a memory map, it
fails with an error when another node deletes the file.
"""

import os
import resource
from pathlib import Path

_soft_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_MOST_OPEN = 1024 if _soft_limit == resource.RLIM_INFINITY else max(8, min(1024, _soft_limit // 4))


class _Descriptor:
    """Closed when the last reader lets go of it, so that no thread reads from a number that was reused."""

    def __init__(self, number: int) -> None:
        self.number = number

    def __del__(self, close: object = os.close) -> None:
        close(self.number)  # type: ignore[operator]


_open: dict[object, _Descriptor] = {}


class ReadOnlyFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._key = object()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return ReadOnlyFile, (self.path,)

    def __del__(self, pool: dict[object, _Descriptor] = _open) -> None:
        pool.pop(self._key, None)

    def read(self, offset: int, size: int) -> bytes:
        """Short at the end of the file."""
        descriptor = _open.get(self._key) or self._reopen()
        return os.pread(descriptor.number, size, offset)

    def size(self) -> int:
        """Opens the file anew: on NFS, that is what shows another node's writes."""
        return os.fstat(self._reopen().number).st_size

    def _reopen(self) -> _Descriptor:
        descriptor = _open[self._key] = _Descriptor(os.open(self.path, os.O_RDONLY))
        if len(_open) > _MOST_OPEN:
            _open.pop(list(_open)[0], None)  # noqa: RUF015 - a copy, as another thread may change it
        return descriptor
