"""Token files as rows of `input_ids`, and as one run of ids, read in place or from the cache's blocks of them."""

import contextlib
import time
import weakref
from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.cache.blocks import CachedObject, ObjectBlock, fetch_all
from riffle.dataset.cache.files import most_open
from riffle.dataset.cache.values import Segment
from riffle.dataset.rows import Row
from riffle.dataset.sources.shards import ShardFinder
from riffle.dataset.sources.source import StoredRows
from riffle.errors import DataError
from riffle.formats.files.discovery import Input, InputFile, find_input
from riffle.formats.files.options import Reading
from riffle.formats.tokens.mapped import MappedTokens, StandIn, mapped
from riffle.formats.tokens.read import TokenFile, is_token_file, open_token_file
from riffle.storage.fetching import Ranges, each
from riffle.storage.folders import status_of
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, is_on_disk
from riffle.storage.stamps import stamp

_IDS_AND_INDEXES = Reading(include=("*.bin", "*.idx", "*.ds", "*.ds.index"))
_DOCUMENTS_AT_ONCE = 1 << 18
_SECONDS_BETWEEN_CHECKS = 0.05
_BLOCK_BYTES, _GLANCE_BYTES = 8 << 20, 16 << 10

_Window = tuple[NDArray[np.int64], int, list[int]]
"""Ids; the first document that has some of them; and where it and each later one begins, and the last ends."""

_maps: "weakref.WeakKeyDictionary[_File, MappedTokens]" = weakref.WeakKeyDictionary()
"""Of all datasets, the oldest first."""


class _File:
    def __init__(self, file: TokenFile) -> None:
        self.file = file
        self._state, self._next_check = self._present_state(), 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_next_check": 0.0}

    def _present_state(self) -> list[tuple[int, int] | None]:
        statuses = map(status_of, (self.file.path, self.file.index_path or self.file.path))
        return [status and (status.st_size, status.st_mtime_ns) for status in statuses]

    def require_unchanged(self) -> None:
        if self._present_state() != self._state:
            raise DataError(f"{self.file.path} has changed since it was loaded. Load it again.", str(self.file.path))
        self._next_check = time.monotonic() + _SECONDS_BETWEEN_CHECKS

    def mapped(self) -> MappedTokens:
        own = _maps.get(self)
        if own is None or time.monotonic() > self._next_check or not own.have_their_sizes():
            self.require_unchanged()
        if own is None:
            own = self._remember(mapped(self.file))
        return own

    def _remember(self, own: MappedTokens) -> MappedTokens:
        _maps[self] = own
        for file in list(_maps)[: -(most_open() // 2)]:
            _maps.pop(file, None)
        return own

    def documents(self, numbers: Iterable[int]) -> Iterator["array[int]"]:
        self.require_unchanged()
        return self.file.read(numbers)


class _Object(_File):
    """Its ids are fetched by blocks, and its index whole, when they are first read."""

    def __init__(self, path: Place, root: Path) -> None:
        super().__init__(file := open_token_file(path, opener=partial(_glance, root)))
        self._ids, self._index = (
            CachedObject(root, file.path, _BLOCK_BYTES),
            CachedObject(root, file.index_path or file.path),
        )

    def mapped(self) -> MappedTokens:
        own = _maps.get(self)
        if own is None or not own.have_their_sizes():  # Another machine may have pruned the copy.
            own = self._remember(mapped(self.file, StandIn(self._ids.read, self._index.open_first)))
        return own

    def documents(self, numbers: Iterable[int]) -> Iterator["array[int]"]:
        return self.file.read(numbers, opener=self._opened)

    def _opened(self, path: Place) -> contextlib.AbstractContextManager[Ranges]:
        blocks = self._ids if path == self.file.path else self._index
        return contextlib.nullcontext((blocks.size, blocks.read))

    def lacking(self, start: int, end: int) -> list[ObjectBlock]:
        """For those tokens."""
        width = self.file.width
        return [*self._index.lacking(0, 1), *self._ids.lacking(start * width, end * width)]


def _glance(root: Path, path: Place) -> contextlib.AbstractContextManager[Ranges]:
    (blocks := CachedObject(root, path, _GLANCE_BYTES)).entry.note_use()
    return contextlib.nullcontext((blocks.size, blocks.read))


def _open(root: Path, path: Place) -> _File:
    return _File(open_token_file(path.absolute())) if is_on_disk(path) else _Object(path, root)


class TokenSource(StoredRows):
    """Known by the files' sizes and times, since a checksum would read them all."""

    def __init__(self, title: str, root: Path, paths: list[Place]) -> None:
        self._files = each(paths[-1], partial(_open, root), paths)
        self._has_objects = any(isinstance(own, _Object) for own in self._files)
        files = [own.file for own in self._files]
        stamps = [[file.typecode, stamp(file.path), stamp(file.index_path or file.path)] for file in files]
        segments = [Segment(hash_value(own), len(f), str(f.path)) for f, own in zip(files, stamps, strict=True)]
        super().__init__(title, root, ["input_ids"], segments)
        self._first_tokens = list(accumulate((file.tokens for file in files), initial=0))
        self.tokens = self._first_tokens[-1]

    def get(self, indices: Sequence[int]) -> list[Row]:
        places, rows = defaultdict(list), [Row() for _ in indices]
        for place, index in enumerate(indices):
            places[bisect_right(self._starts, index) - 1].append(place)
        for number, own in places.items():
            read = self._files[number].documents(indices[place] - self._starts[number] for place in own)
            for place, ids in zip(own, read, strict=True):
                rows[place]["input_ids"] = ids.tolist()
        return rows

    def indexed_lengths(self) -> NDArray[np.uint32]:
        lengths = np.zeros(len(self), np.uint32)
        self.expect((first, first) for first in self._first_tokens[:-1])
        for own, before in zip(self._files, self._starts, strict=False):
            for first in range(0, len(own.file), _DOCUMENTS_AT_ONCE):
                some = np.diff(own.mapped().starts(first, min(first + _DOCUMENTS_AT_ONCE, len(own.file))))
                lengths[before + first : before + first + len(some)] = some
        return lengths

    def stretch(self, index: int, start: int, end: int) -> NDArray[np.int64]:
        """Some ids of a document."""
        number, own = self._in_file(index)
        first = int((file := self._files[number].mapped()).starts(own, own)[0])
        return file.ids(first + start, first + end)

    def expect(self, windows: Iterable[tuple[int, int]]) -> None:
        """What the cache lacks of the files in which these begin is fetched side by side."""
        lacking = []
        for start, end in windows if self._has_objects else ():
            number = bisect_right(self._first_tokens, start, hi=len(self._files)) - 1
            if isinstance(own := self._files[number], _Object):
                lacking += own.lacking(start - self._first_tokens[number], end - self._first_tokens[number])
        fetch_all(lacking)

    def window(self, start: int, end: int) -> _Window:
        """Of all the files, end to end."""
        ids, first, starts = self._within_a_file(start, end)
        parts, done = [ids], start + len(ids)
        while done < end:
            ids, document, later = self._within_a_file(done, end)
            # Empty documents between two files begin where the one before them ends.
            starts += starts[-1:] * (document - first - len(starts) + 1) + later[1:]
            parts.append(ids)
            done += len(ids)
        return ids if len(parts) == 1 else np.concatenate(parts), first, starts

    def _within_a_file(self, start: int, end: int) -> _Window:
        number = bisect_right(self._first_tokens, start) - 1
        before, file = self._first_tokens[number], self._files[number].mapped()
        ids = file.ids(start - before, end - before)
        first, starts = file.documents_between(start - before, start - before + len(ids))
        return ids, self._starts[number] + first, [before + at for at in starts] if before else starts

    @cached_property
    def _shards(self) -> ShardFinder:
        return ShardFinder()

    def place(self, index: int) -> dict[str, Any]:
        number, own = self._in_file(index)
        path = self._files[number].file.path
        return {"file": str(path), "row": own, **self._shards.behind(path, own)}


def find_token_files(source: Place) -> Input:
    """The ids and the indexes in a file, folder or glob."""
    return find_input(source, _IDS_AND_INDEXES, allow_empty=True)


def without_indexes(found: Input) -> list[InputFile]:
    return [file for file in found.files if not is_of_tokens(file) or not found.pattern or is_token_file(file.path)]


def is_of_tokens(file: InputFile) -> bool:
    """Whether `find_token_files` gave it."""
    return file.reading is _IDS_AND_INDEXES
