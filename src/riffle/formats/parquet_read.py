"""Read the row groups of a Parquet piece in batches of bounded size."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from riffle.errors import DataError
from riffle.formats.lines import BATCH_BYTES
from riffle.formats.pieces import Piece
from riffle.formats.schema import cast_leaves, with_leaves
from riffle.storage.identity import Span

# A dictionary can make a row group look far smaller than it is, so reading starts with a few rows.
_FIRST_ROWS = 16
_MOST_ROWS_AT_ONCE = 1024
_MOST_ROWS_IN_BATCH = 65_536


class ParquetPiece:
    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self._file = pq.ParquetFile(
            pa.OSFile(os.fsencode(piece.file.path)),
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
            # Spark's 96-bit timestamps overflow nanoseconds outside the years 1677 to 2262.
            coerce_int96_timestamp_unit="us",
        )
        stored = self._file.schema_arrow
        self.metadata: dict[bytes, bytes] = stored.metadata or {}
        self.schema = pa.schema([field.with_type(with_leaves(field.type, _workable)) for field in stored])
        self._needs_cast = self.schema.types != stored.types
        repeated = [name for name, times in Counter(stored.names).items() if times > 1]
        if repeated:
            path = piece.file.path
            raise DataError(f"{path}: has two columns named {repeated[0]!r}. Rename one of them.", str(path))
        self._groups: list[int] = []
        self._rows_before = self.rows = self.decoded_bytes = 0
        self._select_groups()

    def close(self) -> None:
        self._file.close(force=True)

    def _select_groups(self) -> None:
        """Row groups are laid end to end by size, and belong to the piece in which they begin."""
        metadata, piece = self._file.metadata, self._piece
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        total = sum(group.num_rows for group in groups)
        rows = 0
        for index, group in enumerate(groups):
            start = rows * piece.file.size // max(total, 1)
            rows += group.num_rows
            if start < piece.start:
                self._rows_before = rows
            elif start < piece.end and group.num_rows:
                self._groups.append(index)
                self.rows += group.num_rows
                self.decoded_bytes += group.total_byte_size

    def spans(self) -> list[Span]:
        """The bytes that decide this piece's rows: its column chunks and the footer."""
        metadata, size = self._file.metadata, self._piece.file.size
        if self._piece.size == size:
            return [(0, size)]
        groups = [metadata.row_group(index) for index in self._groups]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        starts = [min(filter(None, (c.dictionary_page_offset, c.data_page_offset)), default=0) for c in chunks]
        ends = [start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True)]
        return [(min(starts, default=0), max(ends, default=0)), (size - 8 - metadata.serialized_size, size)]

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        waiting: list[pa.RecordBatch] = []
        size = rows = 0
        for batch in self._small_batches(columns):
            waiting.append(batch)
            size += batch.get_total_buffer_size()
            rows += batch.num_rows
            if size >= BATCH_BYTES // 2 or rows >= _MOST_ROWS_IN_BATCH:
                yield _concat(waiting)
                waiting, size, rows = [], 0, 0
        if waiting:
            yield _concat(waiting)

    def _small_batches(self, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        row, at_once = self._rows_before, _FIRST_ROWS
        for index in self._groups:
            group = self._file.metadata.row_group(index)
            at_once = min(at_once, BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1) + 1)
            end = row + group.num_rows
            for batch in self._file.iter_batches(at_once, [index], columns, use_threads=False):
                self._check_text(batch, row)
                row += batch.num_rows
                at_once = min(_MOST_ROWS_AT_ONCE, BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1) + 1)
                self._file.reader.set_batch_size(at_once)
                batch = batch.replace_schema_metadata(None)
                yield cast_leaves(batch, _workable) if self._needs_cast else batch
            if row != end:
                raise pa.ArrowInvalid(f"row group {index} does not have the rows that the footer lists")

    def _check_text(self, batch: pa.RecordBatch, rows_before: int) -> None:
        """Arrow does not check that the strings in a Parquet file are UTF-8."""
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if not _is_valid(column):
                row = next((i for i in range(len(column)) if not _is_valid(column.take([i]))), 0)
                problem = f"column {name!r} holds invalid UTF-8 or a value outside its type. Fix or remove that row"
                raise self._error(rows_before + row, problem)

    def error(self, row_in_piece: int, problem: str) -> DataError:
        return self._error(self._rows_before + row_in_piece, problem)

    def _error(self, row: int, problem: str) -> DataError:
        path = self._piece.file.path
        return DataError(f"{path}, row {row + 1}: {problem}.", str(path))


def _is_valid(array: pa.Array) -> bool:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _workable(kind: pa.DataType) -> pa.DataType:
    """Most of Arrow's functions do not take views, and narrow indices overflow when dictionaries are joined."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind


def _concat(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
