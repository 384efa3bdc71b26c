"""Rows at the bottom of a dataset."""

import copy
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from riffle.dataset.cache.codec import decode, encode
from riffle.dataset.cache.entry import share
from riffle.dataset.cache.values import Segment
from riffle.dataset.rows import Row, Rows
from riffle.dataset.sources.prepared import PreparedPiece
from riffle.engine.output import has_repeated_rows
from riffle.errors import DataError, RefusedError, import_extra
from riffle.formats.columns.schema import contains_json, from_published
from riffle.functions.fingerprint import Parts
from riffle.storage.places import Place


class StoredRows(Rows):
    folders: frozenset[Place] = frozenset()
    """Those of its files."""

    def __init__(self, title: str, root: Path, columns: list[str], segments: list[Segment]) -> None:
        self._title, self.cache_root, self._columns, self._segments = title, root, columns, segments
        self._starts = list(accumulate((segment.rows for segment in segments), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def parts(self) -> Parts:
        return {}

    def segments(self) -> list[Segment]:
        return self._segments

    def title(self) -> str:
        return self._title

    def _in_file(self, index: int) -> tuple[int, int]:
        """The row's segment, and its number in that one's file."""
        number = bisect_right(self._starts, index) - 1
        return number, index - self._starts[number]

    def name_row(self, index: int) -> str:
        number, own = self._in_file(index)
        within = f", which is row {own} of {self._segments[number].title}"
        return f"row {index} of {self._title}" + within * (len({segment.title for segment in self._segments}) > 1)

    def repeats_rows(self) -> bool:
        trained = (own for own in self.folders if not {"_holdout", "holdout_tokens"} & set(own.parts))
        return any(map(has_repeated_rows, {above for own in trained for above in (own, *own.parents)}))

    def known_columns(self) -> list[str]:
        return list(self._columns)

    inherited_columns = known_columns


class PreparedSource(StoredRows):
    def __init__(
        self, title: str, root: Path, parts: list[PreparedPiece], schemas: Callable[[], list[pa.Schema]]
    ) -> None:
        """`schemas` gives those that the files store, in their order."""
        share([part.task() for part in parts])
        for entry in {part.entry.folder: part.entry for part in parts}.values():
            entry.note_use()
        self._parts, self._schemas = [part for part in parts if part.footer.rows], schemas
        self._before = [own for part, own in zip(parts, _before(parts), strict=True) if part.footer.rows]
        columns = list(dict.fromkeys(name for part in parts for name in part.footer.columns))
        segments = [Segment(part.footer.checksum, part.footer.rows, part.entry.title) for part in self._parts]
        super().__init__(title, root, columns, segments)

    def get(self, indices: Sequence[int]) -> list[Row]:
        parts, starts = self._parts, self._starts
        return [parts[part := bisect_right(starts, index) - 1].get(index - starts[part]) for index in indices]

    def _in_file(self, index: int) -> tuple[int, int]:
        number, own = super()._in_file(index)
        return number, self._before[number][0] + own

    def place(self, index: int) -> dict[str, Any]:
        number, own = super()._in_file(index)
        part, (rows, lines) = self._parts[number], self._before[number]
        line = part.line(own)
        return {"file": str(part.source or self._title), "row": rows + own, "line": line and lines + line}

    def stored_features(self) -> dict[str, Any]:
        datasets, found = import_extra("datasets", "datasets", "`features`"), dict[str, Any]()
        for schema in reversed(self._schemas()):
            # A column of nulls says nothing of its type, and one of JSON text only how it is stored.
            typed = [
                field
                for field in map(from_published, schema)
                if not pa.types.is_null(field.type) and not contains_json(field)
            ]
            found |= datasets.Features.from_arrow_schema(pa.schema(typed, schema.metadata))
        return found


def _before(parts: list[PreparedPiece]) -> Iterator[tuple[int, int]]:
    """For each piece, the rows and lines of those before it in its file."""
    rows = lines = 0
    for previous, part in zip([None, *parts], parts, strict=False):
        if previous is None or previous.entry is not part.entry:
            rows = lines = 0
        yield rows, lines
        rows, lines = rows + part.footer.rows, lines + part.footer.lines_read


class ListSource(StoredRows):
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
        super().__init__("list", root, columns, [Segment(digest.hexdigest(), len(rows), "the list")])

    @classmethod
    def of_columns(cls, columns: Mapping[str, Any], root: Path) -> "ListSource":
        lists = {}
        for name, values in columns.items():
            if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__len__"):
                raise RefusedError(
                    f"A dict is loaded as columns, but {name!r} holds a {type(values).__name__}, not a list. For files "
                    'by their splits, use riffle.load("json", data_files=...).'
                )
            lists[name] = next((getattr(values, m)() for m in ("to_pylist", "tolist") if hasattr(values, m)), values)
        if len({len(values) for values in lists.values()}) > 1:
            lengths = ", ".join(f"{name!r} has {len(values):,}" for name, values in lists.items())
            raise RefusedError(f"The columns must have equally many values, but {lengths}.")
        source = cls([dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)], root)
        source._columns = list(lists)
        return source

    def get(self, indices: Sequence[int]) -> list[Row]:
        return [decode(self._frames[index]) for index in indices]


class DatasetsSource(StoredRows):
    """A `datasets.Dataset`, read in place and known by its fingerprint."""

    def __init__(self, dataset: Any, root: Path) -> None:
        self._dataset = copy.copy(dataset)  # `set_format` on the original must not change these rows.
        # A format may hide columns, and a transform may make others.
        is_formatted = dataset.format["type"] == "custom" or dataset.format["columns"] != dataset.column_names
        columns = list(dataset[0] if is_formatted and len(dataset) else dataset.column_names)
        segment = Segment(dataset._fingerprint, len(dataset), "the datasets.Dataset")
        super().__init__("datasets.Dataset", root, columns, [segment])

    def is_steady(self) -> bool:
        """A transform of theirs runs at each read, unobserved."""
        return self._dataset.format["type"] != "custom"

    def stored_features(self) -> dict[str, Any]:
        return dict(self._dataset.features) if self.is_steady() else {}

    def get(self, indices: Sequence[int]) -> list[Row]:
        return self._dataset.__getitems__(list(indices)) if indices else []
