"""Files of fixed-size entries in sorted runs, from which a range of keys is read without the rest.

    file   = run... , footer , the number of runs , the footer's checksum , MAGIC
    run    = entries in order of their field `key` , index
    index  = for each block of entries: its first key , its checksum
    footer = for each run: its offset , its entries , its least and greatest key , the checksum of its index

All numbers are 64-bit and little-endian.
"""

import os
import weakref
from collections.abc import Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from riffle.engine.spills import reading_spill
from riffle.storage.atomic import PendingFile
from riffle.storage.sealed import footer_before, sealed_footer

VERSION = 1
BLOCK_ENTRIES = 256

Entries = NDArray[Any]

_MAGIC = b"rifdup%02d" % VERSION
_WORD = np.dtype("<u8")
_RUN = np.dtype((_WORD, 5))


class RunWriter:
    """Holds entries until there are `run_entries`, then writes them as a run. Equal keys keep their order."""

    def __init__(self, file: PendingFile, run_entries: int) -> None:
        self._file, self._run_entries = file, run_entries
        self._waiting: list[Entries] = []
        self._held = 0
        self._footer: list[int] = []
        self.entries = 0

    def add(self, entries: Entries) -> None:
        self._waiting.append(entries)
        self._held += len(entries)
        self.entries += len(entries)
        if self._held >= self._run_entries:
            self._write_run()

    def finish(self) -> PendingFile:
        if self._held:
            self._write_run()
        self._file.write(sealed_footer(np.array(self._footer, _WORD).tobytes(), _RUN.itemsize) + _MAGIC)
        return self._file

    def _write_run(self) -> None:
        run = np.concatenate(self._waiting)
        self._waiting, self._held = [], 0
        run = by_key(run)
        keys, data = run["key"], run.view(np.uint8).data
        index = np.stack([keys[::BLOCK_ENTRIES], np.array(_checksums(data, run.dtype), _WORD)], axis=1).tobytes()
        self._footer += [self._file.size, len(run), int(keys[0]), int(keys[-1]), xxh3_64_intdigest(index)]
        self._file.write(data)
        self._file.write(index)


def by_key(entries: Entries) -> Entries:
    return entries.take(_stable_order(entries["key"]))


def _stable_order(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """NumPy's stable sort takes five times as long as its other, so it gets only the keys that are equal."""
    order = np.argsort(keys)
    is_tied = np.zeros(len(keys), np.bool_)
    is_tied[1:] = np.diff(keys[order]) == 0
    is_tied[:-1] |= is_tied[1:]
    tied = np.sort(order[is_tied])
    order[is_tied] = tied[np.argsort(keys[tied], kind="stable")]
    return order


class RunFile:
    """It is opened at its first read. All that is read is checked, as spills are not synced."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _opened(self) -> tuple[int, list[list[int]]]:
        file = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, file)
        return file, _read_footer(file)

    def read(self, kind: np.dtype[Any], keys: range) -> Iterator[Entries]:
        """The entries with those keys, run by run."""
        least, greatest = np.uint64(keys.start), np.uint64(keys.stop - 1)
        with reading_spill(self._path):
            file, runs = self._opened
            for offset, entries, first, last, checksum in runs:
                if first <= least <= last or least <= first <= greatest:
                    found = _read_blocks(file, kind, offset, entries, checksum, least, greatest)
                    yield found[np.searchsorted(found["key"], least) : np.searchsorted(found["key"], greatest, "right")]


def read_keys(path: Path, kind: np.dtype[Any], keys: range) -> Iterator[Entries]:
    return RunFile(path).read(kind, keys)


def _read_footer(file: int) -> list[list[int]]:
    end, read = os.fstat(file).st_size - len(_MAGIC), partial(_read, file)
    if read(end, len(_MAGIC)) != _MAGIC or (footer := footer_before(end, read, _RUN.itemsize)) is None:
        raise EOFError
    return np.frombuffer(footer, _RUN).tolist()


def _read_blocks(
    file: int, kind: np.dtype[Any], offset: int, entries: int, checksum: int, least: np.uint64, greatest: np.uint64
) -> Entries:
    """Those of one run that may hold a key from `least` to `greatest`."""
    index = _read(file, offset + entries * kind.itemsize, -(-entries // BLOCK_ENTRIES) * 2 * _WORD.itemsize)
    if xxh3_64_intdigest(index) != checksum:
        raise EOFError
    first_keys, checksums = np.frombuffer(index, _WORD).reshape(-1, 2).T
    first, end = max(int(first_keys.searchsorted(least)) - 1, 0), int(first_keys.searchsorted(greatest, "right"))
    start, stop = first * BLOCK_ENTRIES, min(end * BLOCK_ENTRIES, entries)
    data = _read(file, offset + start * kind.itemsize, (stop - start) * kind.itemsize)
    if _checksums(memoryview(data), kind) != checksums[first:end].tolist():
        raise EOFError
    return np.frombuffer(data, kind)


def _checksums(data: memoryview, kind: np.dtype[Any]) -> list[int]:
    step = BLOCK_ENTRIES * kind.itemsize
    return [xxh3_64_intdigest(data[at : at + step]) for at in range(0, len(data), step)]


def _read(file: int, offset: int, size: int) -> bytes:
    if offset < 0 or len(data := os.pread(file, size, offset)) != size:
        raise EOFError
    return data
