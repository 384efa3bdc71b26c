"""A log: what one process has computed for one entry. `NAME.data` holds frames, and `NAME.index` records.

    record = segment, row, offset, size, checksum     a frame
           | segment, rows, DECLARED, 0, checksum     before the segment's first frame
           | 0, 0, offset, size, checksum             conditions, on which all later frames depend

A log is trusted up to its first record that makes no sense, since that may have been one of conditions.
"""

import os
import re
import secrets
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from riffle.dataset.cache.codec import decode, encode
from riffle.dataset.cache.files import PooledFile
from riffle.dataset.cache.frames import DamagedFrameError
from riffle.storage.processes import HOST, has_died

RECORD = struct.Struct("<5Q")
DECLARED = (1 << 64) - 1

_RECORD_TYPE = np.dtype([(name, "<u8") for name in ("segment", "row", "offset", "size", "checksum")])
_RECORDS_AT_ONCE = 1 << 16
_NAME = re.compile(r"[0-9a-f]+-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]+\.index")
# Nothing tells whether a process on another host lives. Taking its log too early costs it a few rows.
_QUIET_SECONDS = 600

Conditions = dict[tuple[int, str, str], str]
"""What functions found when they read something: by a function's number in the chain, and the read's kind and name."""


@dataclass(eq=False)
class StoredSegment:
    """A segment of rows, as a store knows it."""

    key: int
    rows: int
    seed: int
    """Of its frames' checksums, so that one row's bytes cannot pass for another's."""
    first_slot: int
    is_stored: bool = False
    packs: list[tuple[PooledFile, int]] = field(default_factory=list)
    """Each with the place of the segment's index."""


def declaration_checksum(key: int, rows: int) -> int:
    return xxh3_64_intdigest(rows.to_bytes(8, "little"), key)


def encode_conditions(conditions: Conditions) -> bytes:
    return encode([[*read, state] for read, state in conditions.items()])


def decode_conditions(frame: bytes) -> Conditions:
    return {(number, kind, name): state for number, kind, name, state in decode(frame)}


class Log:
    def __init__(self, index: Path) -> None:
        self.index, self.data = PooledFile(index), PooledFile(index.with_suffix(".data"))
        self.records_seen = 0
        self.held = bytearray()
        """The first records, which saves one of a row's two reads."""
        self.is_refused = False
        """Whether it has come to a condition that does not hold here."""

    def records(self, start: int = 0) -> Iterator[NDArray[np.void]]:
        end = self.index.size() // RECORD.size
        for first in range(start, end, _RECORDS_AT_ONCE):
            wanted = min(_RECORDS_AT_ONCE, end - first)
            data = self.index.read(first * RECORD.size, wanted * RECORD.size)
            yield np.frombuffer(data, _RECORD_TYPE, len(data) // RECORD.size)
            if len(data) < wanted * RECORD.size:
                return

    def conditions_at(self, record: np.void) -> Conditions:
        _, _, offset, size, checksum = record.item()
        if offset + size > self.data.size() or xxh3_64_intdigest(frame := self.data.read(offset, size)) != checksum:
            raise DamagedFrameError
        return decode_conditions(frame)

    def is_closed(self) -> bool:
        name = _NAME.fullmatch(self.index.path.name)
        if name and name["host"] == HOST:
            return has_died(HOST, int(name["pid"]))
        return time.time() - self.index.path.stat().st_mtime > _QUIET_SECONDS

    def is_finished_by(self, moment_ns: int) -> bool:
        """Whether it is of an earlier launch, or this process began it before then."""
        began, _, writer = self.index.path.name.partition("-")
        return self.is_closed() or (writer.startswith(f"{HOST}-{os.getpid()}-") and began < f"{moment_ns:016x}")

    def delete(self) -> None:
        for file in (self.index, self.data):
            file.path.unlink(missing_ok=True)
            file.close()


class LogWriter:
    """Unbuffered, because a data loader's workers exit without cleaning up."""

    def __init__(self, folder: Path) -> None:
        # Names sort by age, so that a row computed again wins over its damaged frame.
        self.path = folder / f"{time.time_ns():016x}-{HOST}-{os.getpid()}-{secrets.token_hex(4)}.index"
        self._data, self._index = PooledFile.create(self.path.with_suffix(".data")), PooledFile.create(self.path)
        self._size = self._conditions_written = 0
        self._declared: set[int] = set()

    def append(
        self, conditions: Conditions, spans: Sequence[StoredSegment], rows: Sequence[int], frames: Sequence[bytes]
    ) -> list[bytes]:
        """`conditions` are all so far, in their order. Gives the records written, which end with those of the rows."""
        records, data = [], list(frames)
        if len(conditions) > self._conditions_written:
            data.insert(0, encode_conditions(dict(list(conditions.items())[self._conditions_written :])))
            records.append(RECORD.pack(0, 0, self._size, len(data[0]), xxh3_64_intdigest(data[0])))
            self._size, self._conditions_written = self._size + len(data[0]), len(conditions)
        for span in dict.fromkeys(spans):
            if span.key not in self._declared:
                self._declared.add(span.key)
                records.append(RECORD.pack(span.key, span.rows, DECLARED, 0, declaration_checksum(span.key, span.rows)))
        for span, row, frame in zip(spans, rows, frames, strict=True):
            records.append(
                RECORD.pack(span.key, row, self._size, len(frame), xxh3_64_intdigest(frame, span.seed ^ row))
            )
            self._size += len(frame)
        # Frames before their records, so that a kill leaves no record that leads nowhere.
        self._data.append(b"".join(data))
        self._index.append(b"".join(records))
        return records
