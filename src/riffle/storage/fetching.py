"""Read files so that those in a store take few requests, which overlap. On a disk, the hints do nothing."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from riffle.storage.places import Place
from riffle.storage.remote.courier import MOST_AT_ONCE
from riffle.storage.remote.paths import RemotePath
from riffle.storage.remote.reading import ObjectReader
from riffle.storage.remote.reading import Span as Span

if TYPE_CHECKING:
    import pyarrow as pa

Ranges = tuple[int, Callable[[int, int], bytes]]
"""A file's size, and a function that gives up to so many bytes from an offset."""

_HEAD_BYTES, _FOOTER_BYTES = 128 << 10, 64 << 10
_MOST_BYTES_PREFETCHED = 16 << 20
_STORE_SLOWDOWN = 16

_T = TypeVar("_T")
_R = TypeVar("_R")


def transfer_cost(path: Place, size: int) -> int:
    """What it takes to get so many of its bytes to this machine, in bytes that are read from a disk meanwhile."""
    return size * _STORE_SLOWDOWN if isinstance(path, RemotePath) else 0


def start_of(path: Place, size: int) -> bytes:
    """Of a file that has at least one byte, in one request."""
    if isinstance(path, RemotePath):
        return path.read_start(size)
    with open(path, "rb") as file:
        return file.read(size)


@contextlib.contextmanager
def open_ranges(path: Place) -> Iterator[Ranges]:
    if isinstance(path, Path):
        # Without this flag, opening a named pipe would wait for a writer.
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            yield os.fstat(descriptor).st_size, lambda offset, size: os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
        return
    with path.open("rb", 0) as file:

        def read(offset: int, size: int) -> bytes:
            file.seek(offset)
            return file.read(size)

        yield file.seek(0, os.SEEK_END), read


def each(where: Place, function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    """`map`, for work that waits on that place. Requests to a store overlap."""
    if isinstance(where, Path) or len(items) < 2:
        return list(map(function, items))
    context = copy_context()
    with ThreadPoolExecutor(MOST_AT_ONCE) as threads:
        return list(threads.map(lambda item: context.copy().run(function, item), items))


def prefetch(paths: Iterable[Place], *, whole: bool = False) -> None:
    """The start of each of these files, or all of it, is about to be read. Many are fetched in the time of one."""
    _prefetch(paths, lambda size: (0, size if whole else min(size, _HEAD_BYTES)), _MOST_BYTES_PREFETCHED)


def prefetch_footers(paths: Iterable[Place]) -> None:
    """As `prefetch`, for the ends of those that are Parquet."""
    _prefetch((own for own in paths if own.suffix == ".parquet"), lambda size: (max(size - _FOOTER_BYTES, 0), size))


def _prefetch(paths: Iterable[Place], span_of: Callable[[int], Span], left: float = math.inf) -> None:
    readers = []
    with contextlib.suppress(OSError):  # Reading it will say so.
        for path in (own for own in paths if isinstance(own, RemotePath)):
            start, end = span_of(path.entry().size)
            if (left := left - (end - start)) >= 0 and isinstance(reader := path.open("rb", 0), ObjectReader):
                reader.expect([(start, end)])
                readers.append(reader)
        for reader in readers:
            reader.keep_expected()


def expect(file: IO[bytes] | Any, spans: Iterable[Span]) -> None:
    """These bytes of an open file are about to be read, in order."""
    if isinstance(raw := getattr(file, "raw", file), ObjectReader):
        raw.expect(spans)


def fetch_spans(path: Place, spans: Sequence[Span]) -> None:
    """These bytes are about to be read, in any order."""
    if spans and isinstance(path, RemotePath):
        with path.open("rb", 0) as file:
            if isinstance(file, ObjectReader):
                file.stage(spans)


def open_for_arrow(path: Place, *, mapped: bool = False) -> "pa.NativeFile":
    import pyarrow as pa

    if isinstance(path, RemotePath):
        return pa.PythonFile(path.open("rb", 0), mode="r")
    return (pa.memory_map if mapped else pa.OSFile)(os.fsencode(path))
