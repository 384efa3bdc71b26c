"""The frames in one entry's folder, each under its segment and its row in that segment.

They lie in logs, and in packs that `riffle cache compact` makes of logs:

    pack = an index entry for every row of each segment, stored or not , frames , footer
"""

import contextlib
import errno
import mmap
import os
import secrets
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from riffle.dataset.cache.codec import decode, encode
from riffle.dataset.cache.files import PooledFile
from riffle.dataset.cache.frames import (
    ENTRY_BYTES,
    LARGEST_ROW_BYTES,
    DamagedFrameError,
    index_entry,
    read_footer,
    read_frame,
)
from riffle.dataset.cache.log import (
    DECLARED,
    RECORD,
    Conditions,
    Log,
    StoredSegment,
    declaration_checksum,
    decode_conditions,
    encode_conditions,
)
from riffle.storage.atomic import temporary_path
from riffle.storage.sealed import sealed_footer

GONE = (errno.ENOENT, errno.ESTALE)

# A place is a log's number, from 1, above the number of a record in its index.
_RECORD_BITS = 40
_RECORD_MASK = (1 << _RECORD_BITS) - 1
_MOST_RECORDS_HELD = 1 << 20
_ROWS_AT_ONCE = 4096
_FRAME_OF_RECORD = struct.Struct("<16x3Q")


class FrameStore:
    """It keeps 8 bytes for each row in a log, and 40 more for the first million."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.conditions: Conditions = {}
        """All on which the frames that it serves may depend. It only grows."""
        self.spans: dict[int, StoredSegment] = {}
        self.logs: dict[str, Log] = {}
        self.is_damaged = self.has_lost_files = False
        self._salt = int(folder.name[-16:], 16)
        self._numbered: list[Log] = []
        self._numbers: dict[str, int] = {}
        self.packs: set[str] = set()
        self._slots = self._records_held = 0
        self._places = np.zeros(1, np.int64)
        self._table: tuple[NDArray[np.uint64], NDArray[np.uint64], NDArray[np.uint64]] | None = None

    def spans_for(self, segments: Sequence[tuple[int, int]]) -> list[StoredSegment]:
        """For each key and number of rows."""
        new = {key: rows for key, rows in segments if key not in self.spans}
        if (slots := self._slots + sum(new.values())) > len(self._places):
            # Pages that are never touched take no memory.
            memory = mmap.mmap(-1, 8 * max(slots, 2 * len(self._places)), flags=mmap.MAP_PRIVATE)
            places, taken = np.frombuffer(memory, np.int64), np.flatnonzero(self._places)
            places[taken] = self._places[taken]
            self._places = places
        for key, rows in new.items():
            self.spans[key] = StoredSegment(
                key, rows, xxh3_64_intdigest(key.to_bytes(8, "little"), self._salt), self._slots
            )
            self._slots, self._table = self._slots + rows, None
        return [self.spans[key] for key, _ in segments]

    def get(self, spans: Sequence[StoredSegment], rows: Sequence[int]) -> list[bytes | None]:
        places, logs, frames = self._places.data, self._numbered, list[bytes | None]()
        for span, row in zip(spans, rows, strict=True):
            # The usual way is spelled out, as it decides the speed of a warm read.
            if place := places[span.first_slot + row]:
                log, at = logs[(place >> _RECORD_BITS) - 1], (place & _RECORD_MASK) * RECORD.size
                if at < len(log.held):
                    offset, size, checksum = _FRAME_OF_RECORD.unpack_from(log.held, at)
                    try:
                        if xxh3_64_intdigest(frame := log.data.read(offset, size), span.seed ^ row) == checksum:
                            frames.append(frame)
                            continue
                    except OSError:
                        pass
            frames.append(self._find(span, row) if place or span.packs else None)
        return frames

    def _find(self, span: StoredSegment, row: int) -> bytes | None:
        if place := self._places.item(slot := span.first_slot + row):
            log, at = self._numbered[(place >> _RECORD_BITS) - 1], (place & _RECORD_MASK) * RECORD.size
            if frame := self._read((log.index, log.data), lambda: _frame_in_log(log, at, span.seed ^ row)):
                return frame
            self._places[slot] = 0
        for pack, index in span.packs:
            if frame := self._read([pack], lambda: read_frame(pack, index + row * ENTRY_BYTES, pack, row, span.seed)):  # noqa: B023
                return frame
        return None

    def _read(self, files: Collection[PooledFile], read: Callable[[], bytes | None]) -> bytes | None:
        for attempt in range(2):
            try:
                for file in files if attempt else ():  # One that was already open may show another node's writes late.
                    file.size()
                return read()
            except DamagedFrameError:
                pass
            except OSError as error:
                if error.errno in GONE:  # Merged or pruned.
                    self.has_lost_files = True
                    return None
        self.is_damaged = True
        return None

    def refresh(self, holds: Callable[[Conditions], bool], only: Collection[str] | None = None) -> None:
        """Take note of new files, and of new records in the logs, as far as their conditions hold."""
        self.has_lost_files = False
        try:
            names = sorted(os.listdir(self.folder) if only is None else only)
        except OSError:
            names = []
        if gone := self.packs.difference(names):
            self.packs -= gone
            for span in self.spans.values():
                span.packs = [(pack, index) for pack, index in span.packs if pack.path.name not in gone]
        self.logs = {name: self._numbered[self.log_number(name) - 1] for name in names if name.endswith(".index")}
        for name in names:
            try:
                if name in self.logs:
                    self._read_new_records(self._numbers[name], holds)
                elif name.endswith(".pack") and name not in self.packs:
                    self._open_pack(PooledFile(self.folder / name), holds)
            except DamagedFrameError:
                self.is_damaged = True
            except OSError:  # The next refresh tries again.
                pass

    def _open_pack(self, pack: PooledFile, holds: Callable[[Conditions], bool]) -> None:
        conditions, segments = read_pack_footer(pack)
        self.packs.add(pack.path.name)
        if holds(conditions):
            self.conditions |= conditions
            index = 0
            for span in self.spans_for(segments):
                span.packs, span.is_stored = [*span.packs, (pack, index)], True
                index += span.rows * ENTRY_BYTES

    def log_number(self, name: str) -> int:
        if name not in self._numbers:
            self._numbered.append(Log(self.folder / name))
            self._numbers[name] = len(self._numbered)
        return self._numbers[name]

    def note_appended(
        self, number: int, records: list[bytes], spans: Sequence[StoredSegment], rows: Sequence[int]
    ) -> None:
        log, places = self._numbered[number - 1], self._places.data
        first = (number << _RECORD_BITS) + log.records_seen + len(records) - len(rows)
        self._hold(log, b"".join(records))
        for place, (span, row) in enumerate(zip(spans, rows, strict=True), first):
            places[span.first_slot + row], span.is_stored = place, True

    def _hold(self, log: Log, records: bytes) -> None:
        count = len(records) // RECORD.size
        if self._records_held + count <= _MOST_RECORDS_HELD and len(log.held) == log.records_seen * RECORD.size:
            log.held += records
            self._records_held += count
        log.records_seen += count

    def _read_new_records(self, number: int, holds: Callable[[Conditions], bool]) -> None:
        log = self._numbered[number - 1]
        for records in () if log.is_refused else log.records(log.records_seen):
            start = 0
            for end in np.flatnonzero(records["segment"] == 0).tolist():
                self._place(number, records[start:end])
                if not holds(conditions := log.conditions_at(records[end])):
                    log.is_refused = True
                    return
                self.conditions |= conditions
                self._hold(log, records[end : end + 1].tobytes())
                start = end + 1
            self._place(number, records[start:])
        if len(log.held) == log.records_seen * RECORD.size:
            log.index.close()

    def _place(self, number: int, records: NDArray[np.void]) -> None:
        """Raises after placing those before the first that makes no sense."""
        log, is_declaration = self._numbered[number - 1], records["offset"] == DECLARED
        declared = records[is_declaration][["segment", "row", "checksum"]].tolist()
        new = [
            (key, rows, own) for key, rows, own in declared if key not in self.spans or not self.spans[key].is_stored
        ]
        for span in self.spans_for([(key, rows) for key, rows, own in new if own == declaration_checksum(key, rows)]):
            span.is_stored = True
        if self._table is None:
            table = sorted((span.key, span.rows, span.first_slot) for span in self.spans.values())
            self._table = tuple(np.array(table or [(0, 0, 0)], np.uint64).T.copy())
        keys, sizes, first_slots = self._table
        found = np.minimum(np.searchsorted(keys, records["segment"]), len(keys) - 1)
        is_frame = (
            (records["row"] < sizes[found]) & (records["size"] <= LARGEST_ROW_BYTES) & (records["offset"] < 1 << 62)
        )
        is_sound = (keys[found] == records["segment"]) & (is_frame | is_declaration)
        count = len(records) if is_sound.all() else int(np.argmin(is_sound))
        frames, first = np.flatnonzero(is_frame[:count]), (number << _RECORD_BITS) + log.records_seen
        self._hold(log, records[:count].tobytes())
        self._places[first_slots[found[frames]] + records["row"][frames]] = first + frames
        if count < len(records):
            raise DamagedFrameError

    def present(self, span: StoredSegment) -> NDArray[np.bool_]:
        """For each row, whether there is a record of it. The frames themselves are not read."""
        present = self._places[span.first_slot : span.first_slot + span.rows] != 0
        for pack, index in span.packs:
            with contextlib.suppress(OSError):
                for first in range(0, span.rows, _ROWS_AT_ONCE):
                    data = pack.read(index + first * ENTRY_BYTES, min(_ROWS_AT_ONCE, span.rows - first) * ENTRY_BYTES)
                    entries = np.frombuffer(data, np.uint64, len(data) // ENTRY_BYTES * 4).reshape(-1, 4)
                    present[first : first + len(entries)] |= entries.any(axis=1)
        return present

    def frames(self) -> Iterator[tuple[StoredSegment, dict[int, bytes]]]:
        """All that are sound, a few thousand at a time."""
        for span in list(self.spans.values()):
            present = np.flatnonzero(self.present(span))
            for first in range(0, len(present), _ROWS_AT_ONCE):
                rows = present[first : first + _ROWS_AT_ONCE].tolist()
                found = zip(rows, self.get([span] * len(rows), rows), strict=True)
                yield span, {row: frame for row, frame in found if frame}

    def write_pack(self) -> None:
        spans, temporary = list(self.spans.values()), temporary_path(self.folder)
        try:
            with open(temporary, "xb") as file:
                end = file.truncate(self._slots * ENTRY_BYTES)
                for span, frames in self.frames():
                    file.seek(end)
                    file.write(b"".join(frames.values()))
                    previous = -2
                    for row, frame in frames.items():
                        if row != previous + 1:  # The blank entries between stay a hole in the file.
                            file.seek((span.first_slot + row) * ENTRY_BYTES)
                        file.write(index_entry(row, end, frame, span.seed))
                        previous, end = row, end + len(frame)
                file.seek(end)
                footer = [encode_conditions(self.conditions), [(span.key, span.rows) for span in spans]]
                file.write(sealed_footer(encode(footer)))
                file.flush()
                os.fsync(file.fileno())
            os.rename(temporary, self.folder / f"{secrets.token_hex(8)}.pack")
        finally:
            temporary.unlink(missing_ok=True)


def read_pack_footer(pack: PooledFile) -> tuple[Conditions, list[tuple[int, int]]]:
    conditions, segments = decode(read_footer(pack, pack.size()))
    return decode_conditions(conditions), segments


def _frame_in_log(log: Log, at: int, seed: int) -> bytes:
    record = log.held[at : at + RECORD.size] or log.index.read(at, RECORD.size)
    if len(record) == RECORD.size:
        offset, size, checksum = _FRAME_OF_RECORD.unpack(record)
        if size <= LARGEST_ROW_BYTES and offset < 1 << 62:
            frame = log.data.read(offset, size)
            if xxh3_64_intdigest(frame, seed) == checksum:
                return frame
    raise DamagedFrameError
