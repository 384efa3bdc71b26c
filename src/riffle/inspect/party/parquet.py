"""Parquet, of which only the row groups that hold a wanted row are read; and Arrow."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from riffle.errors import DataError
from riffle.formats.columns.python_rows import python_rows
from riffle.formats.columns.schema import is_string
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece
from riffle.formats.parquet.read import stored_schema
from riffle.formats.parquet.write import read_notes
from riffle.formats.reader import PieceReader, View
from riffle.inspect.labels import class_label_features, stored_labels
from riffle.inspect.party.records import RecordFile, ShownRow
from riffle.inspect.party.selector import Selector
from riffle.storage.fetching import open_for_arrow, transfer_cost

_types = pa.types


class ParquetFile(RecordFile):
    def __init__(self, file: InputFile, selector: Selector) -> None:
        super().__init__(file)
        try:
            with open_for_arrow(file.path) as source:
                footer = pq.read_metadata(source)
            self._columns = selector.keys_among(footer.schema.to_arrow_schema().names) or None
            stored = footer.metadata or {}
            self._labels = class_label_features(stored) | stored_labels(read_notes(stored).get("labels"))
        except (OSError, pa.ArrowException, ValueError):
            PieceReader(Piece.whole(file)).count()  # Raises the error that the stages give.
            raise
        sizes = (footer.row_group(group).num_rows for group in range(footer.num_row_groups))
        self._first_rows = list(accumulate(sizes, initial=0))

    def count(self) -> int:
        return self._first_rows[-1]

    def read(self, numbers: Iterable[int]) -> Iterator[ShownRow]:
        return self._read(numbers, self._columns)

    def _whole(self, number: int) -> Any:
        return next(self._read([number], None)).value

    def _read(self, numbers: Iterable[int], columns: list[str] | None) -> Iterator[ShownRow]:
        wanted, total = iter(numbers), self.count()
        number = next(wanted, total)
        while number < total:
            piece, passed, end = self._piece_with(number)
            for batch in PieceReader(piece, glance=True).batches(View(columns=columns)):
                while number < passed + len(batch):
                    value = _row(batch.rows.slice(number - passed, 1))
                    whole = partial(self._whole, number) if columns else None
                    yield ShownRow(value, self.file.path, number, labels=self._labels, whole=whole)
                    number = next(wanted, total)
                passed += len(batch)
                if number >= end:
                    break
            else:
                path = str(self.file.path)
                raise DataError(f"{path}, row {number + 1}: is listed but missing. Copy the file again.", path)

    def _piece_with(self, row: int) -> tuple[Piece, int, int]:
        """The smallest piece that holds the row, with its first row and the one after its last."""

        def byte_of(first_row: int) -> int:
            # The reader gives a row group to the piece that holds this byte. Tiny groups can share one.
            return first_row * self.file.size // self.count()

        firsts = self._first_rows
        byte = byte_of(firsts[bisect_right(firsts, row) - 1])
        first, end = bisect_left(firsts, byte, key=byte_of), bisect_right(firsts, byte, key=byte_of)
        return Piece(self.file, 0, byte, byte + 1), firsts[first], firsts[end]


class ArrowFile(ParquetFile):
    """As one row group."""

    def __init__(self, file: InputFile) -> None:
        RecordFile.__init__(self, file)
        self.scan_cost, self._columns = transfer_cost(file.path, file.size), None

    @cached_property
    def _first_rows(self) -> list[int]:  # type: ignore[override]
        return [0, PieceReader(Piece.whole(self.file)).count()[0]]

    @cached_property
    def _labels(self) -> dict[str, tuple[str, ...]]:  # type: ignore[override]
        return class_label_features(stored_schema(self.file.path, "arrow").metadata or {})


def _row(batch: pa.RecordBatch) -> dict[str, Any]:
    """Types that JSON lacks are spelled as in riffle's shards."""
    row = dict.fromkeys(batch.schema.names)
    for index, field in enumerate(batch.schema):
        if _is_like_json(field.type):
            row |= python_rows(batch.select([index]))[0]
        elif batch.column(index)[0].is_valid:
            from riffle.formats.jsonl.encode import encode_values  # Loads numba, which most files do not need.

            row[field.name] = msgspec.json.decode(encode_values(field, batch.column(index))[0].as_py())
    return row


def _is_like_json(kind: pa.DataType) -> bool:
    if _types.is_dictionary(kind):
        return _is_like_json(kind.value_type)
    if _types.is_nested(kind) and not _types.is_map(kind):
        return all(_is_like_json(kind.field(index).type) for index in range(kind.num_fields))
    return any(
        test(kind) for test in (is_string, _types.is_integer, _types.is_floating, _types.is_boolean, _types.is_null)
    )
