"""Token files as rows of `input_ids`, read in place."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from riffle.dataset.cache.values import Segment
from riffle.dataset.rows import Row
from riffle.dataset.sources.source import StoredRows
from riffle.engine.output import require_finished
from riffle.errors import DataError
from riffle.formats.files.discovery import InputFile, find_input
from riffle.formats.files.options import Reading
from riffle.formats.tokens.read import TokenFile, is_token_file, open_token_file
from riffle.storage.identity import hash_value
from riffle.storage.stamps import stamp, status_of

_IDS_AND_INDEXES = Reading(include=("*.bin", "*.idx", "*.ds", "*.ds.index"))


class TokenSource(StoredRows):
    """Known by the files' sizes and times, since a checksum would read them all."""

    def __init__(self, title: str, root: Path, paths: list[Path]) -> None:
        self._files = [open_token_file(path.absolute()) for path in paths]
        self._states = list(map(_state, self._files))
        stamps = [[file.typecode, stamp(file.path), stamp(file.index_path or file.path)] for file in self._files]
        segments = [Segment(hash_value(own), len(f), str(f.path)) for f, own in zip(self._files, stamps, strict=True)]
        super().__init__(title, root, ["input_ids"], segments)

    def get(self, indices: Sequence[int]) -> list[Row]:
        places, rows = defaultdict(list), [Row() for _ in indices]
        for place, index in enumerate(indices):
            places[bisect_right(self._starts, index) - 1].append(place)
        for number, own in places.items():
            file, first = self._files[number], self._starts[number]
            if _state(file) != self._states[number]:
                raise DataError(f"{file.path} has changed since it was loaded. Load it again.", str(file.path))
            for place, ids in zip(own, file.read(indices[place] - first for place in own), strict=True):
                rows[place]["input_ids"] = ids.tolist()
        return rows


def find_token_files(source: Path) -> list[InputFile]:
    """The files of ids in a file, folder or glob, in sorted order. An unfinished output of riffle's is refused."""
    found = find_input(source, _IDS_AND_INDEXES, allow_empty=True)
    require_finished(found)
    return [file for file in found.files if is_token_file(file.path) or not found.pattern]


def is_of_tokens(file: InputFile) -> bool:
    """Whether `find_token_files` gave it."""
    return file.reading is _IDS_AND_INDEXES


def _state(file: TokenFile) -> list[tuple[int, int] | None]:
    statuses = map(status_of, (file.path, file.index_path or file.path))
    return [(status.st_size, status.st_mtime_ns) if status else None for status in statuses]
