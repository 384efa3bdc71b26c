"""Token files as rows of `input_ids`, and as one run of ids, read in place."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.cache.files import PooledFile
from riffle.dataset.cache.values import Segment
from riffle.dataset.rows import Row
from riffle.dataset.sources.shards import Shards
from riffle.dataset.sources.source import StoredRows
from riffle.engine.output import require_finished
from riffle.errors import DataError
from riffle.formats.bad_input import unreadable
from riffle.formats.files.discovery import InputFile, find_input
from riffle.formats.files.options import Reading
from riffle.formats.tokens.read import damaged, is_token_file, open_token_file
from riffle.storage.identity import hash_value
from riffle.storage.stamps import stamp, status_of

_IDS_AND_INDEXES = Reading(include=("*.bin", "*.idx", "*.ds", "*.ds.index"))
_BLOCK_DOCUMENTS = 256
_DOCUMENTS_AT_ONCE = 1 << 18


class _File(dict[int, int]):
    """By block of documents, its first token, as far as searches have asked. So a search soon reads one block alone."""

    def __init__(self, path: Path) -> None:
        self.file = open_token_file(path)
        self._paths = str(path), str(self.file.index_path or path)
        self._data, self._index = (PooledFile(Path(own)) for own in self._paths)
        self._state, self._kind = self._present_state(), np.dtype("<" + self.file.typecode)
        self._blocks = range(-(-self.file.documents // _BLOCK_DOCUMENTS))

    def __missing__(self, block: int) -> int:
        self[block] = int(self.starts(block * _BLOCK_DOCUMENTS, block * _BLOCK_DOCUMENTS)[0])
        return self[block]

    def _present_state(self) -> list[tuple[int, int] | None]:
        return [status and (status.st_size, status.st_mtime_ns) for status in map(status_of, self._paths)]

    def require_unchanged(self) -> None:
        if self._present_state() != self._state:
            raise DataError(f"{self.file.path} has changed since it was loaded. Load it again.", self._paths[0])

    def starts(self, first: int, last: int) -> NDArray[np.int64]:
        return self.file.starts(self._read_index, first, min(last, self.file.documents))

    def _read_index(self, offset: int, size: int) -> bytes:
        return _read(self._index, offset, size)

    def ids(self, start: int, end: int) -> NDArray[np.int64]:
        self.require_unchanged()
        width = self._kind.itemsize
        return np.frombuffer(_read(self._data, start * width, (end - start) * width), self._kind).astype(np.int64)

    def documents_between(self, start: int, end: int) -> tuple[int, list[int]]:
        block = bisect_right(self._blocks, start, 1, key=self.__getitem__) - 1
        is_within = block + 1 == len(self._blocks) or end <= self[block + 1]
        after = block + 1 if is_within else bisect_left(self._blocks, end, block + 1, key=self.__getitem__)
        starts = self.starts(block * _BLOCK_DOCUMENTS, after * _BLOCK_DOCUMENTS)
        first, last = bisect_right(starts.data, start) - 1, bisect_left(starts.data, end)
        if first < 0 or last == len(starts):
            raise damaged(self._index.path, f"no document holds token {start:,}")
        return block * _BLOCK_DOCUMENTS + first, starts[first : last + 1].tolist()


def _read(file: PooledFile, offset: int, size: int) -> bytes:
    try:
        data = file.read(offset, size)
        while len(data) < size and (more := file.read(offset + len(data), size - len(data))):
            data += more
    except OSError as error:
        raise unreadable(file.path, error) from error
    if len(data) < size:
        raise damaged(file.path, f"it ends before byte {offset + size:,}")
    return data


class TokenSource(StoredRows):
    """Known by the files' sizes and times, since a checksum would read them all."""

    def __init__(self, title: str, root: Path, paths: list[Path]) -> None:
        self._files = [_File(path.absolute()) for path in paths]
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
            self._files[number].require_unchanged()
            read = self._files[number].file.read(indices[place] - self._starts[number] for place in own)
            for place, ids in zip(own, read, strict=True):
                rows[place]["input_ids"] = ids.tolist()
        return rows

    def indexed_lengths(self) -> NDArray[np.uint32]:
        lengths = np.zeros(len(self), np.uint32)
        for own, before in zip(self._files, self._starts, strict=False):
            own.require_unchanged()
            for first in range(0, len(own.file), _DOCUMENTS_AT_ONCE):
                some = np.diff(own.starts(first, first + _DOCUMENTS_AT_ONCE))
                lengths[before + first : before + first + len(some)] = some
        return lengths

    def stretch(self, index: int, start: int, end: int) -> NDArray[np.int64]:
        """Some ids of a document."""
        number, own = self._in_file(index)
        first = int(self._files[number].starts(own, own)[0])
        return self._files[number].ids(first + start, first + end)

    def _by_file(self, start: int, end: int) -> list[tuple[int, int, int]]:
        """Each file that has some of those ids: its number, and which of its own they are."""
        firsts = self._first_tokens
        numbers = range(bisect_right(firsts, start) - 1, bisect_left(firsts, end))
        return [(n, max(start - firsts[n], 0), min(end, firsts[n + 1]) - firsts[n]) for n in numbers]

    def ids(self, start: int, end: int) -> NDArray[np.int64]:
        """Of all the files, end to end."""
        parts = [self._files[number].ids(first, last) for number, first, last in self._by_file(start, end)]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def documents_between(self, start: int, end: int) -> tuple[int, list[int]]:
        """The first document that has some of those ids; where it and each later one begins, and the last ends."""
        first, starts = -1, list[int]()
        for number, own_start, own_end in self._by_file(start, end):
            if own_start < own_end:
                document, own = self._files[number].documents_between(own_start, own_end)
                first = first if starts else self._starts[number] + document
                # Empty documents between two files begin where the one before them ends.
                starts += starts[-1:] * (self._starts[number] + document - first - len(starts) + 1)
                starts[-1:] = [self._first_tokens[number] + at for at in own]
        return first, starts

    @cached_property
    def _shards(self) -> Shards:
        return Shards()

    def place(self, index: int) -> dict[str, Any]:
        number, own = self._in_file(index)
        path = self._files[number].file.path
        return {"file": str(path), "row": own, **self._shards.behind(path, own)}


def find_token_files(source: Path) -> list[InputFile]:
    """The files of ids in a file, folder or glob, in sorted order. An unfinished output of riffle's is refused."""
    found = find_input(source, _IDS_AND_INDEXES, allow_empty=True)
    require_finished(found)
    return [file for file in found.files if is_token_file(file.path) or not found.pattern]


def is_of_tokens(file: InputFile) -> bool:
    """Whether `find_token_files` gave it."""
    return file.reading is _IDS_AND_INDEXES
