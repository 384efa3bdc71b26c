"""The stored rows of one map.

Each writing process appends to a log of its own: `NAME.data` holds rows, and `NAME.index` their entries.
Compaction turns logs into a `NAME.pack`: one entry for every row, stored or not, and then the rows.
"""

import contextlib
import errno
import mmap
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.cache.entry import Entry
from riffle.dataset.cache.files import ReadOnlyFile
from riffle.dataset.cache.frames import ENTRY_BYTES, ENTRY_TYPE, DamagedFrameError, index_entry, read_frame
from riffle.storage.processes import HOST

# A place is a log's number, from 1, above the number of an entry in its index.
_ENTRY_BITS = 40
_ENTRIES_AT_ONCE = 1 << 16
_MOST_ROWS_HELD = 1 << 20
# Looking for other processes' rows takes at most this share of the time.
_REFRESH_SHARE = 0.02
_REFRESH_SECONDS = (0.02, 30.0)
_GONE = (errno.ENOENT, errno.ESTALE)


def salt_of(folder: Path) -> int:
    return int(folder.name[-16:], 16)


class _Index(ReadOnlyFile):
    """Its first entries may be held in memory, which saves one of a row's two reads."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.held = bytearray()

    def read(self, offset: int, size: int) -> bytes:
        end = offset + size
        return self.held[offset:end] if end <= len(self.held) else super().read(offset, size)  # type: ignore[return-value]


class _Log:
    def __init__(self, index: Path) -> None:
        self.index, self.data = _Index(index), ReadOnlyFile(index.with_suffix(".data"))
        self.entries_seen = 0


class StoredRows:
    """Reads what is in the folder. It keeps 8 bytes for each row in a log, or 40 in a small dataset."""

    def __init__(self, folder: Path, rows: int) -> None:
        self.folder, self.rows, self.salt = folder, rows, salt_of(folder)
        self.is_damaged = False
        self._logs: list[_Log] = []
        self._numbers: dict[str, int] = {}
        self._packs: dict[str, ReadOnlyFile] = {}
        # Pages that are never touched take no memory.
        self._places = memoryview(mmap.mmap(-1, 8 * max(rows, 1), flags=mmap.MAP_PRIVATE)).cast("q")

    def get(self, row: int) -> bytes | None:
        if place := self._places[row]:
            log = self._logs[(place >> _ENTRY_BITS) - 1]
            if frame := self._read(log.index, (place & (1 << _ENTRY_BITS) - 1) * ENTRY_BYTES, log.data, row):
                return frame
            self._places[row] = 0
        for pack in self._packs.values():
            if frame := self._read(pack, row * ENTRY_BYTES, pack, row):
                return frame
        return None

    def _read(self, index: ReadOnlyFile, place: int, data: ReadOnlyFile, row: int) -> bytes | None:
        for attempt in range(2):
            try:
                if attempt:  # A file that was already open may show another node's writes late.
                    index.size(), data.size()
                return read_frame(index, place, data, row, self.salt)
            except DamagedFrameError:
                pass
            except OSError as error:
                if error.errno in _GONE:  # Compacted or pruned.
                    return None
        self.is_damaged = True
        return None

    def refresh(self) -> None:
        """Take note of new files, and of new entries in the logs."""
        try:
            names = sorted(os.listdir(self.folder))
        except OSError:
            names = []
        packs = (name for name in names if name.endswith(".pack"))
        self._packs = {name: self._packs.get(name) or ReadOnlyFile(self.folder / name) for name in packs}
        for name in names:
            if name.endswith(".index"):
                with contextlib.suppress(OSError):
                    self._read_new_entries(self.log_number(name))

    def log_number(self, name: str) -> int:
        if name not in self._numbers:
            self._logs.append(_Log(self.folder / name))
            self._numbers[name] = len(self._logs)
        return self._numbers[name]

    def note_appended(self, number: int, rows: Sequence[int]) -> None:
        log = self._logs[number - 1]
        for place, row in enumerate(rows, number << _ENTRY_BITS | log.entries_seen):
            self._places[row] = place
        log.entries_seen += len(rows)

    def _read_new_entries(self, number: int) -> None:
        log, places = self._logs[number - 1], np.frombuffer(self._places, np.int64)
        for entries in _entries(log.index, log.entries_seen, log.index.size() // ENTRY_BYTES):
            sound = np.flatnonzero((entries["row"] < self.rows) & (entries["size"] > 0))
            self.is_damaged |= len(sound) < len(entries)
            places[entries["row"][sound]] = (number << _ENTRY_BITS) + log.entries_seen + sound
            if self.rows <= _MOST_ROWS_HELD and len(log.index.held) == log.entries_seen * ENTRY_BYTES:
                log.index.held += entries.tobytes()
            log.entries_seen += len(entries)

    def present(self) -> NDArray[np.bool_]:
        """For each row, whether the folder has an entry for it now. The rows themselves are not read."""
        current = StoredRows(self.folder, self.rows)
        current.refresh()
        present = np.frombuffer(current._places, np.int64)[: self.rows] != 0
        for pack in current._packs.values():
            with contextlib.suppress(OSError):
                for step, entries in enumerate(_entries(pack, 0, self.rows)):
                    present[step * _ENTRIES_AT_ONCE :][: len(entries)] |= entries["size"] > 0
        return present


def _entries(index: ReadOnlyFile, start: int, end: int) -> Iterator[NDArray[np.void]]:
    for first in range(start, end, _ENTRIES_AT_ONCE):
        data = index.read(first * ENTRY_BYTES, min(_ENTRIES_AT_ONCE, end - first) * ENTRY_BYTES)
        yield np.frombuffer(data, ENTRY_TYPE, len(data) // ENTRY_BYTES)


class _Writer:
    """Unbuffered, because a data loader's workers exit without cleaning up."""

    def __init__(self, folder: Path) -> None:
        # Names sort by age, so that a row computed again wins over its damaged entry.
        self.index_path = folder / f"{time.time_ns():016x}-{HOST}-{os.getpid()}-{secrets.token_hex(4)}.index"
        self._descriptors: list[int] = []
        for path in (self.index_path.with_suffix(".data"), self.index_path):
            self._descriptors.append(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        self._size = 0

    def __del__(self, close: object = os.close) -> None:
        for descriptor in self._descriptors:
            close(descriptor)  # type: ignore[operator]

    def append(self, rows: Sequence[int], frames: Sequence[bytes], salt: int) -> None:
        entries = []
        for row, frame in zip(rows, frames, strict=True):
            entries.append(index_entry(row, self._size, frame, salt))
            self._size += len(frame)
        # Rows before their entries, so that a kill leaves no entry that leads nowhere.
        for descriptor, parts in zip(self._descriptors, (frames, entries), strict=True):
            data = b"".join(parts)
            while data:
                data = data[os.write(descriptor, data) :]


class RowCache:
    """One process's use of a map's entry. No fault of the cache is raised: it becomes a miss and a warning."""

    def __init__(self, entry: Entry, rows: int) -> None:
        self._entry = entry
        self.stored = StoredRows(entry.folder, rows)
        self._next_refresh = 0.0
        self.after_fork()
        entry.note_use(rows=rows)

    def after_fork(self) -> None:
        self._writer: _Writer | None = None
        self._may_write = True
        self._lock = threading.Lock()

    def get(self, rows: Sequence[int]) -> list[bytes | None]:
        get = self.stored.get
        frames = [get(row) for row in rows]
        if None in frames and time.monotonic() >= self._next_refresh:
            self.refresh()
            frames = [frame or get(row) for row, frame in zip(rows, frames, strict=True)]
        if self.stored.is_damaged:
            self._entry.warn_damaged()
        return frames

    def refresh(self) -> None:
        with self._lock:
            started = time.monotonic()
            self.stored.refresh()
            if self._writer and not os.path.exists(self._writer.index_path):
                self._writer = None
            shortest, longest = _REFRESH_SECONDS
            now = time.monotonic()
            self._next_refresh = now + min(max((now - started) / _REFRESH_SHARE, shortest), longest)

    def put(self, rows: Sequence[int], frames: Sequence[bytes]) -> None:
        with self._lock:
            if not self._may_write:
                return
            try:
                if self._writer is None:
                    self._entry.note_use(rows=self.stored.rows)
                    self._entry.folder.mkdir(parents=True, exist_ok=True)
                    self._writer = _Writer(self._entry.folder)
                    self._log_number = self.stored.log_number(self._writer.index_path.name)
                writer, self._writer = self._writer, None  # A log that is interrupted midway is not used again.
                writer.append(rows, frames, self.stored.salt)
                self.stored.note_appended(self._log_number, rows)
                self._writer = writer
            except OSError as error:
                if error.errno not in _GONE:
                    self._may_write = False
                    self._entry.warn_unwritable(error)
