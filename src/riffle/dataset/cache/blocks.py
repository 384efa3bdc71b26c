"""An object's bytes in the cache. Each block is fetched when it is first read, once for all processes."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from riffle.dataset.cache.entry import CacheEntry, SharedTask, share
from riffle.dataset.cache.files import PooledFile
from riffle.formats.bad_input import unreadable
from riffle.formats.streams.compression import Sink
from riffle.storage.fetching import each, expect
from riffle.storage.places import Place, pinned
from riffle.storage.stamps import stamp

_CHUNK_BYTES = 8 << 20
_FETCHED_AT_ONCE = 8

ObjectBlock = tuple["CachedObject", int]


class CachedObject:
    """Of one version of it. Where the cache cannot be written, each read goes to the store."""

    def __init__(self, root: Path, path: Place, block_bytes: int | None = None) -> None:
        """By default it is all one block."""
        self.path = pinned(path)
        self.size = self.path.stat().st_size
        self.entry = CacheEntry(root, "source", str(path), {"object": stamp(self.path)})
        self._block_bytes = block_bytes or max(self.size, 1)
        self._files: dict[int, PooledFile] = {}
        self._is_unwritable = False

    def read(self, offset: int, size: int) -> bytes:
        """Short at the end of the object."""
        parts, end = [], min(offset + size, self.size)
        while offset < end:
            number, within = divmod(offset, self._block_bytes)
            length = min(end - offset, self._block_bytes - within)
            if (data := self._stored(number, within, length)) is None:
                self.fetch(number)
                data = self._stored(number, within, length) or b"".join(self._download(offset, offset + length))
            parts.append(data)
            offset += length
        return b"".join(parts)

    def open_first(self) -> IO[bytes]:
        """The first block, as a file that can be mapped."""
        self.fetch(0)
        with contextlib.suppress(OSError):
            if self._load(0):
                return self._files[0].path.open("rb")
        self._write(0, private := tempfile.TemporaryFile())  # noqa: SIM115 - the caller closes it
        private.flush()
        return private

    def lacking(self, start: int, end: int) -> list[ObjectBlock]:
        """The blocks of those bytes that this process has not yet found in the cache."""
        numbers = range(start // self._block_bytes, -(-min(end, self.size) // self._block_bytes) if start < end else 0)
        return [(self, number) for number in numbers if number not in self._files]

    def fetch(self, number: int) -> None:
        if not self._is_unwritable:
            share(
                [SharedTask(self.entry, self._name(number), partial(self._load, number), partial(self._keep, number))]
            )

    def _stored(self, number: int, offset: int, size: int) -> bytes | None:
        with contextlib.suppress(KeyError, OSError):  # It is yet to be fetched, or was pruned.
            if len(data := self._files[number].read(offset, size)) == size:
                return data
        return None

    def _span(self, number: int) -> tuple[int, int]:
        return number * self._block_bytes, min((number + 1) * self._block_bytes, self.size)

    def _name(self, number: int) -> str:
        return "{}-{}.bytes".format(*self._span(number))

    def _load(self, number: int) -> bool:
        (start, end), path = self._span(number), self.entry.folder / self._name(number)
        with contextlib.suppress(OSError):
            if os.path.getsize(path) == end - start:
                self._files[number] = PooledFile(path)
                return True
        return False

    def _keep(self, number: int) -> None:
        self.entry.note_use()
        # To check a block whenever a little of it is read would cost too much, so it must outlast a crash.
        self._is_unwritable = not self.entry.store(
            self._name(number), partial(self._write, number), replace=True, durable=True
        )
        self._load(number)

    def _write(self, number: int, sink: Sink) -> None:
        for chunk in self._download(*self._span(number)):
            sink.write(chunk)

    def _download(self, start: int, end: int) -> Iterator[bytes]:
        try:
            with self.path.open("rb", 0) as file:
                expect(file, [(start, end)])
                file.seek(start)
                yield from (file.read(min(_CHUNK_BYTES, end - at)) for at in range(start, end, _CHUNK_BYTES))
        except OSError as error:
            raise unreadable(self.path, error) from error


def fetch_all(blocks: Iterable[ObjectBlock]) -> None:
    """A few at a time, as each is in memory on its way."""
    wanted = list(dict.fromkeys(blocks))
    for first in range(0, len(wanted), _FETCHED_AT_ONCE):
        some = wanted[first : first + _FETCHED_AT_ONCE]
        each(some[0][0].path, lambda block: block[0].fetch(block[1]), some)
