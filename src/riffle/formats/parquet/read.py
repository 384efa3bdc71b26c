"""Read the row groups of a Parquet piece, or an Arrow file, in batches of bounded size."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from riffle.errors import DataError
from riffle.formats.bad_input import BadInputError, Reject, bad_input, fail
from riffle.formats.batch import Batch
from riffle.formats.columns.schema import cast_leaves, from_published, with_leaves
from riffle.formats.files.pieces import Piece
from riffle.formats.jsonl.lines import BATCH_BYTES, places_of
from riffle.formats.parquet.int96 import with_int96_decoded
from riffle.formats.parquet.write import read_notes
from riffle.storage.fetching import Span, fetch_spans, open_for_arrow
from riffle.storage.places import Place
from riffle.storage.remote.reading import joined

# A dictionary can make a row group look far smaller than it is, so reading starts with a few rows.
_FIRST_ROWS = 16
_MOST_ROWS_AT_ONCE = 1024
_MOST_ROWS_IN_BATCH = 65_536
_FEWEST_SAMPLED_GROUPS, _FOOTER_BYTES = 8, 1 << 18
_END_OF_STREAM, _ARROW_FILE = b"\xff\xff\xff\xff\0\0\0\0", b"ARROW1"
_PARQUET_FILE = b"PAR1"
_DAMAGE = (OSError, pa.ArrowException, ValueError)


class ColumnarPiece(ABC):
    kind: ClassVar[str]
    mend: ClassVar[str]

    def __init__(self, piece: Piece, reject: Reject = fail, *, is_counted: bool = True) -> None:
        """Raises if the footer cannot be read. Unless it `is_counted`, only the schema and the footer are known."""
        self._piece, self._reject, self._is_counted = piece, reject, is_counted
        self.rows = self.decoded_bytes = 0
        try:
            stored = self._open()
            self.footer: dict[bytes, bytes] = stored.metadata or {}
            self.notes = read_notes(self.footer)
        except _DAMAGE as error:
            problem = f"not a whole, valid {self.kind} file ({_cause(error)}). Copy or download it again"
            raise bad_input(piece.file.path, "", problem, is_cut=True) from error
        self._taken = self._sample() if piece.share < 1 and self.rows else None
        self.covered = piece.size * sum(self._taken.values()) // self.rows if self._taken else piece.size
        own = [from_published(field.with_type(with_leaves(field.type, _workable))) for field in stored]
        self._needs_cast = [field.type for field in own] != stored.types
        self._folders = {key: pa.scalar(value) for key, value in piece.file.partition if key not in stored.names}
        self.schema = pa.schema([*own, *((key, value.type) for key, value in self._folders.items())])
        if repeated := [name for name, times in Counter(stored.names).items() if times > 1]:
            path = piece.file.path
            raise DataError(f"{path}: has two columns named {repeated[0]!r}. Rename one of them.", str(path))

    @abstractmethod
    def _open(self) -> pa.Schema: ...

    @abstractmethod
    def _groups(self, columns: Sequence[str] | None) -> Iterator[tuple[range, Iterator[pa.RecordBatch]]]:
        """The numbers of each one's rows in the file, and its batches."""

    @abstractmethod
    def close(self) -> None: ...

    def _sample(self) -> dict[int, int]:
        """Of some evenly spaced groups, by their first rows: how many rows are read."""
        piece, groups = self._piece, [rows for rows, _ in self._groups(None)]
        count = min(
            max(math.ceil(piece.share * len(groups)), piece.bytes_read >> 20, _FEWEST_SAMPLED_GROUPS), len(groups)
        )
        chosen = [groups[int((number + piece.shift) * len(groups) / count)] for number in range(count)]
        share = min(piece.share * self.rows / sum(map(len, chosen)), 1)
        return {rows.start: math.ceil(share * len(rows)) for rows in chosen}

    @abstractmethod
    def needed(self, columns: Sequence[str] | None = None) -> list[Span]:
        """The bytes to fetch before `batches`."""

    def spans(self, columns: Sequence[str] | None = None) -> list[Span]:
        """The bytes that decide this piece's rows. For a sample, the footer stands for them."""
        size = self._piece.file.size
        return [(max(size - _FOOTER_BYTES, 0) if self._taken else 0, size)]

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[Batch]:
        waiting: list[pa.RecordBatch] = []
        first = size = rows = 0
        for row, batch in self._small_batches(columns):
            if waiting and row != first + rows:
                yield self._joined(waiting, first)
                waiting, size, rows = [], 0, 0
            first = first if waiting else row
            waiting.append(batch)
            size += batch.get_total_buffer_size()
            rows += batch.num_rows
            if size >= BATCH_BYTES // 2 or rows >= _MOST_ROWS_IN_BATCH:
                yield self._joined(waiting, first)
                waiting, size, rows = [], 0, 0
        if waiting:
            yield self._joined(waiting, first)

    def _joined(self, batches: list[pa.RecordBatch], first: int) -> Batch:
        rows = batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        for key, value in self._folders.items():
            rows = rows.append_column(key, pa.repeat(value, rows.num_rows))
        numbers = np.arange(first, first + rows.num_rows)
        places = places_of(numbers + 1, numbers)
        return Batch(rows, lambda row, problem: self._error(first + row, rows.slice(row, 1), problem), places)

    def _small_batches(self, columns: Sequence[str] | None) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Each with the number of its first row in the file."""
        for numbers, batches in self._groups(columns and [name for name in columns if name not in self._folders]):
            row, end = numbers.start, numbers.stop
            stop = end + 1 if self._taken is None else row + self._taken.get(row, 0)
            while row < stop:
                try:
                    batch = next(batches, None)
                    if (row < end) if batch is None else (row + batch.num_rows > end):
                        raise pa.ArrowInvalid("it does not have the rows that the footer lists")
                except _DAMAGE as error:
                    problem = f"a damaged row group ({_cause(error)}). {self.mend}"
                    place = f"rows {row + 1} to {end}"
                    self._reject(bad_input(self._piece.file.path, place, problem, rows=end - row, is_cut=True))
                    break
                if batch is None:
                    break
                self._require_small_rows(batch, row)
                yield from self._valid_parts(batch[: stop - row], row)
                row += batch.num_rows

    def _require_small_rows(self, batch: pa.RecordBatch, first: int) -> None:
        reading = self._piece.file.reading
        for row in range(batch.num_rows) if batch.nbytes > reading.max_record else ():
            if batch.slice(row, 1).nbytes > reading.max_record and _row_bytes(batch, row) > reading.max_record:
                raise bad_input(self._piece.file.path, f"row {first + row + 1}", reading.too_long())

    def _valid_parts(self, batch: pa.RecordBatch, first: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Arrow does not check that the strings in a Parquet file are UTF-8."""
        bad: dict[int, str] = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            if not _is_valid(column):
                bad |= {row: name for row in range(len(column)) if not _is_valid_alone(column, row)} or {0: name}
        start = 0
        for row in (*sorted(bad), batch.num_rows):
            if row > start:
                part = batch.take(np.arange(start, row)) if bad else batch
                yield first + start, _as_workable(part) if self._needs_cast else part
            if row in bad:
                problem = f"column {bad[row]!r} holds invalid UTF-8 or a value outside its type. Fix or remove that row"
                self._reject(self._error(first + row, batch.slice(row, 1), problem))
            start = row + 1

    def _error(self, row: int, values: pa.RecordBatch, problem: str) -> BadInputError:
        original = b""
        if self._piece.file.reading.skip:
            from riffle.formats.jsonl.encode import encode_rows  # Loads numba.

            with contextlib.suppress(*_DAMAGE):
                original = encode_rows(values).view(pa.large_binary())[0].as_py()[:-1]
        return bad_input(self._piece.file.path, f"row {row + 1}", problem, original)


class ParquetPiece(ColumnarPiece):
    kind, mend = "Parquet", "Copy the file again, or try `riffle salvage`"

    def _open(self) -> pa.Schema:
        self._file = open_parquet(open_for_arrow(self._piece.file.path), 1 << 20)
        self._indices: list[int] = []
        self._rows_before, self._at_once = 0, _FIRST_ROWS
        self._select_groups()
        return self._file.schema_arrow

    def _groups(self, columns: Sequence[str] | None) -> Iterator[tuple[range, Iterator[pa.RecordBatch]]]:
        end = self._rows_before
        for index in self._indices:
            start, end = end, end + self._file.metadata.row_group(index).num_rows
            yield range(start, end), self._read_group(index, columns)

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
                self._indices.append(index)
                self.rows += group.num_rows
                self.decoded_bytes += group.total_byte_size

    def spans(self, columns: Sequence[str] | None = None) -> list[Span]:
        """Its column chunks and the footer."""
        metadata, size = self._file.metadata, self._piece.file.size
        wanted = self._leaves(columns)
        is_all = len(wanted) == metadata.num_columns
        if self._taken or (is_all and self._piece.size == size):
            return super().spans()
        chunks = [span for group in self._indices for span in chunk_spans(self._file, group, wanted, (0, size))]
        footer = size - 8 - metadata.serialized_size, size
        if is_all:
            return [(min(chunks, default=(0, 0))[0], max(chunks, default=(0, 0))[1]), footer]
        # The first piece begins with the file, whichever columns it reads.
        return joined([*[(0, len(_PARQUET_FILE))] * (not self._piece.start), *chunks, footer], 0)

    def needed(self, columns: Sequence[str] | None = None) -> list[Span]:
        """A sample reads the start of a few groups, as it goes."""
        return [] if self._taken else self.spans(columns)

    def _leaves(self, columns: Sequence[str] | None) -> list[int]:
        """As Arrow chooses them: a name also stands for all that begin with it and a dot."""
        paths = [f"{self._file.schema.column(index).path}." for index in range(self._file.metadata.num_columns)]
        starts = tuple(f"{name}." for name in columns or ()) or ""
        return [index for index, path in enumerate(paths) if path.startswith(starts)]

    def _read_group(self, index: int, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        group = self._file.metadata.row_group(index)
        at_once = min(self._at_once, BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1) + 1)
        for batch in self._file.iter_batches(at_once, [index], columns, use_threads=False):
            self._at_once = min(_MOST_ROWS_AT_ONCE, BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1) + 1)
            self._file.reader.set_batch_size(self._at_once)
            yield batch.replace_schema_metadata(None)


class ArrowPiece(ColumnarPiece):
    """The whole of an Arrow file or stream."""

    kind, mend = "Arrow", "Copy or save the file again"

    def _open(self) -> pa.Schema:
        fetch_spans(self._piece.file.path, [(0, self._piece.size)] * self._is_counted)
        self._file = open_for_arrow(self._piece.file.path)
        # Mapped, the sizes of the batches cost no reading. A stream that is cut between two would look whole.
        with open_for_arrow(self._piece.file.path, mapped=True) as mapped:
            schema, batches = _open_arrow(mapped)
            self.rows = sum(batch.num_rows for batch in batches) if self._is_counted else 0
            if mapped.read_at(8, mapped.size() - 8)[2:] not in (_END_OF_STREAM[2:], _ARROW_FILE):
                raise pa.ArrowInvalid("it lacks the mark of its end")
        self.decoded_bytes = self._piece.size
        return schema

    def _groups(self, columns: Sequence[str] | None) -> Iterator[tuple[range, Iterator[pa.RecordBatch]]]:
        yield range(self.rows), self._sliced(columns)

    def needed(self, columns: Sequence[str] | None = None) -> list[Span]:
        """Counting has fetched them."""
        return []

    def _sliced(self, columns: Sequence[str] | None) -> Iterator[pa.RecordBatch]:
        for stored in _open_arrow(self._file)[1]:
            batch = (stored.select(columns) if columns else stored).replace_schema_metadata(None)
            batch.validate()
            step = min(_MOST_ROWS_AT_ONCE, BATCH_BYTES * batch.num_rows // max(batch.nbytes, 1) + 1)
            # Copied, so that a slice does not count, or hold, all of its batch.
            yield from (pa.concat_batches([batch.slice(at, step)]) for at in range(0, batch.num_rows, step))

    def close(self) -> None:
        self._file.close()


COLUMNAR: dict[str, type[ParquetPiece] | type[ArrowPiece]] = {"parquet": ParquetPiece, "arrow": ArrowPiece}


def open_parquet(source: Any, buffer_bytes: int, metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
    def under(footer: pq.FileMetaData | None) -> pq.ParquetFile:
        return pq.ParquetFile(
            source,
            metadata=footer,
            buffer_size=buffer_bytes,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",
        )

    return with_int96_decoded(under(metadata), under)


def chunk_spans(file: pq.ParquetFile, group: int, leaves: list[int], if_damaged: Span) -> list[Span]:
    """Where those columns of a row group lie. The footer's entry for any of them may be damaged."""
    if not leaves:  # Arrow would divide by the size of a batch.
        return []
    try:
        # Asked for such an entry, Arrow aborts the process. Asked for no rows, it reads nothing and raises.
        next(file.reader.iter_batches(0, [group], leaves, use_threads=False), None)
    except (OSError, pa.ArrowException):
        return [if_damaged]
    chunks = list(map(file.metadata.row_group(group).column, leaves))
    offsets = ((chunk.dictionary_page_offset or 0, chunk.data_page_offset) for chunk in chunks)
    starts = [min((at for at in own if at > 0), default=0) for own in offsets]
    return [(start, start + chunk.total_compressed_size) for start, chunk in zip(starts, chunks, strict=True)]


def stored_schema(path: Place, layout: str) -> pa.Schema:
    with open_for_arrow(path) as file:
        return pq.read_schema(file) if layout == "parquet" else _open_arrow(file)[0]


def _open_arrow(file: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if file.read_at(len(_ARROW_FILE), 0) == _ARROW_FILE:
        indexed = pa.ipc.open_file(file)
        return indexed.schema, map(indexed.get_batch, range(indexed.num_record_batches))
    file.seek(0)
    stream = pa.ipc.open_stream(file)
    return stream.schema, iter(stream)


def _row_bytes(batch: pa.RecordBatch, row: int) -> int:
    values = (column.take([row]) for column in batch.columns)
    return sum((one.dictionary_decode() if pa.types.is_dictionary(one.type) else one).nbytes for one in values)


def _cause(error: Exception) -> str:
    """Of damage. A failure of the machine is raised again."""
    if isinstance(error, MemoryError) or getattr(error, "errno", None):
        raise error
    return (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")


def _is_valid_alone(column: pa.Array, row: int) -> bool:
    value = column.take([row])
    return _is_valid(value.dictionary_decode() if pa.types.is_dictionary(value.type) else value)


def _is_valid(array: pa.Array) -> bool:
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _as_workable(batch: pa.RecordBatch) -> pa.RecordBatch:
    for index, field in enumerate(batch.schema):
        if (own := from_published(field)) is not field:
            batch = batch.set_column(index, own, batch.column(index).cast(own.type))
    return cast_leaves(batch, _workable)


def _workable(kind: pa.DataType) -> pa.DataType:
    """Most of Arrow's functions do not take views, and narrow indices overflow when dictionaries are joined."""
    if pa.types.is_dictionary(kind):
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    return pa.large_binary() if pa.types.is_binary_view(kind) else kind
