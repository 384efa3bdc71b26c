"""Rows at the bottom of a dataset."""

import copy
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import xxhash

from riffle.dataset.cache.codec import decode, encode
from riffle.dataset.cache.entry import Parts, share
from riffle.dataset.rows import Row, Rows
from riffle.dataset.sources.prepared import Part
from riffle.errors import DataError
from riffle.storage.identity import hash_value


class Source(Rows):
    def __init__(self, title: str, root: Path, size: int, columns: list[str], checksum: str) -> None:
        self._title, self.cache_root, self._size, self._columns, self._checksum = title, root, size, columns, checksum

    def __len__(self) -> int:
        return self._size

    def parts(self) -> Parts:
        return {"data": f"{self._size:,} rows with checksum {self._checksum}"}

    def title(self) -> str:
        return self._title

    def name_row(self, index: int) -> str:
        return f"row {index} of {self._title}"

    def known_columns(self) -> list[str]:
        return list(self._columns)


class PreparedSource(Source):
    def __init__(self, title: str, root: Path, parts: list[Part]) -> None:
        share([part.task() for part in parts])
        for entry in {part.entry.folder: part.entry for part in parts}.values():
            entry.note_use()
        self._parts = [part for part in parts if part.footer.rows]
        self._starts = list(accumulate((part.footer.rows for part in self._parts), initial=0))
        columns = list(dict.fromkeys(name for part in parts for name in part.footer.columns))
        super().__init__(title, root, self._starts[-1], columns, hash_value([p.footer.checksum for p in self._parts]))

    def get(self, indices: Sequence[int]) -> list[Row]:
        parts, starts = self._parts, self._starts
        return [parts[part := bisect_right(starts, index) - 1].get(index - starts[part]) for index in indices]

    def name_row(self, index: int) -> str:
        file = self._parts[bisect_right(self._starts, index) - 1].entry
        first = next(start for start, part in zip(self._starts, self._parts, strict=False) if part.entry == file)
        alone = self._parts[0].entry == self._parts[-1].entry
        return super().name_row(index) + ("" if alone else f", which is row {index - first} of {file.title}")


class ListSource(Source):
    """The rows are copied, so later changes to the list do not reach the dataset."""

    def __init__(self, rows: Sequence[Any], root: Path) -> None:
        self._frames, digest = [], xxhash.xxh3_128()
        for index, row in enumerate(rows):
            try:
                if not isinstance(row, Mapping):
                    raise TypeError(f"it is a {type(row).__name__}, and a row must be a dict")
                self._frames.append(encode(row))
            except TypeError as error:
                raise DataError(f"Cannot load item {index} of the list: {error}.") from error
            digest.update(self._frames[-1])
        columns = list(dict.fromkeys(key for row in rows for key in row))
        super().__init__("list", root, len(rows), columns, digest.hexdigest())

    def get(self, indices: Sequence[int]) -> list[Row]:
        return [decode(self._frames[index]) for index in indices]


class DatasetsSource(Source):
    """A `datasets.Dataset`, read in place and known by its fingerprint."""

    def __init__(self, dataset: Any, root: Path) -> None:
        self._dataset = copy.copy(dataset)  # `set_format` on the original must not change these rows.
        # A format may hide columns, and a transform may make others.
        is_formatted = dataset.format["type"] == "custom" or dataset.format["columns"] != dataset.column_names
        columns = list(dataset[0] if is_formatted and len(dataset) else dataset.column_names)
        super().__init__("datasets.Dataset", root, len(dataset), columns, dataset._fingerprint)

    def get(self, indices: Sequence[int]) -> list[Row]:
        return self._dataset.__getitems__(list(indices)) if indices else []
