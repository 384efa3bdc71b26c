"""Read a piece of any format: as Arrow batches, as JSON lines, or only to count it."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.errors import DataError
from riffle.formats.compression import DECOMPRESSION_ERRORS, HEAD_BYTES, container_of, decompress, opens_array
from riffle.formats.csv_records import csv_records
from riffle.formats.discovery import InputFile, table_format
from riffle.formats.json_array import array_records
from riffle.formats.json_parse import JsonParser, check_lines
from riffle.formats.lines import BATCH_BYTES, LineReader, Lines, RecordReader
from riffle.formats.parquet_read import ParquetPiece
from riffle.formats.parquet_write import read_notes
from riffle.formats.pieces import Piece
from riffle.storage.identity import Span

_PEEK_BYTES = 1 << 16


@dataclass(frozen=True)
class Batch:
    rows: pa.RecordBatch
    error: Callable[[int, str], DataError]
    """Builds the error for one of the rows, with its place in the file."""

    def __len__(self) -> int:
        return self.rows.num_rows

    def part(self, start: int, end: int) -> "Batch":
        return Batch(self.rows.slice(start, end - start), lambda row, problem: self.error(start + row, problem))


_Rows = TypeVar("_Rows", Batch, Lines)


@dataclass(frozen=True)
class Peek:
    """What the start of a file shows. Later lines of JSONL may bring more fields."""

    schema: pa.Schema
    is_complete: bool
    notes: dict[str, Any] = field(default_factory=dict)


class PieceReader:
    """Reads one piece once. `advance` is told of progress, in bytes of the piece."""

    def __init__(self, piece: Piece, advance: Callable[[int], None] = lambda size: None) -> None:
        self.piece = piece
        self.repairs: Counter[str] = Counter()
        self.spans: list[Span] = [(0, piece.file.size)]
        """Once the piece is read: the bytes of the file that decided its rows."""
        self._advance = advance
        self._reported = 0
        self._path = piece.file.path
        with self._naming_the_file(), open(self._path, "rb") as file:
            head = file.read(HEAD_BYTES)
        self._container = container_of(head)
        if self._container == "plain" and head.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise DataError(f"{self._path}: is UTF-16. Save it as UTF-8.", str(self._path))
        self._is_compressed = self._container not in ("plain", "parquet")
        self._table_format = table_format(piece.file.name)
        self.is_parquet = self._container == "parquet" or (
            # Without this, a Parquet file that is empty or zeroed would pass for JSONL with no rows.
            self._container == "plain" and self._path.suffix.lower() == ".parquet" and not head.startswith(b"{")
        )
        self.is_sequential = not self.is_parquet and bool(
            self._is_compressed or self._table_format or opens_array(head)
        )
        """Whether the file can only be read from its start, and so is one piece however large."""

    def batches(self, columns: Sequence[str] | None = None, rows: range | None = None) -> Iterator[Batch]:
        """`columns` is a hint: others may be read too, and those that the file lacks are absent.

        `rows` selects among the rows of the piece.
        """
        if self.is_parquet:
            yield from _within(self._parquet_batches(columns), rows)
            return
        parser = JsonParser(self.repairs)
        for lines in _within(self.lines(), rows):
            yield from (Batch(parsed, part.error) for parsed, part in parser.parse(lines))

    def labels(self) -> dict[str, Any]:
        """The names of classes that the file stores, as a note for another file."""
        notes = PieceReader(self.piece).peek().notes if self.is_parquet else {}
        return {"labels": notes["labels"]} if "labels" in notes else {}

    def _parquet_batches(self, columns: Sequence[str] | None) -> Iterator[Batch]:
        with self._parquet() as source:
            done = 0
            present = None if columns is None else [name for name in source.schema.names if name in columns]
            for rows in source.batches(present or None):
                yield Batch(rows, lambda row, problem, first=done: source.error(first + row, problem))  # type: ignore[misc]
                done += rows.num_rows
                self._report(self.piece.size * done // source.rows)

    def json_lines(self) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64]]]:
        """Each row as one line: the bytes and the offsets. JSONL is passed on unparsed and unchecked."""
        if not self.is_parquet:
            yield from ((np.frombuffer(lines.data, np.uint8), lines.offsets) for lines in self.lines())
            return
        from riffle.formats.json_encode import encode_rows  # Loads numba, which other callers do not need.

        for batch in self.batches():
            _, offsets, data = encode_rows(batch.rows).buffers()
            yield np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64)

    def count(self) -> tuple[int, int]:
        """The number of rows, and about how many bytes they make. Each line of JSONL is checked."""
        if self.is_parquet:
            with self._parquet() as source:
                return source.rows, source.decoded_bytes
        rows = size = 0
        for lines in self.lines():
            check_lines(lines)
            rows, size = rows + len(lines), size + len(lines.data)
        return rows, size

    def peek(self) -> Peek:
        if self.is_parquet:
            with self._parquet() as source:
                return Peek(source.schema, True, read_notes(source.metadata))
        with contextlib.closing(self.lines(_PEEK_BYTES)) as batches:  # type: ignore[type-var]
            lines = next(batches, None)
        return Peek(next(JsonParser(Counter()).parse(lines))[0].schema if lines else pa.schema([]), False)

    @contextlib.contextmanager
    def _parquet(self) -> Iterator[ParquetPiece]:
        with self._naming_the_file(), contextlib.closing(ParquetPiece(self.piece)) as source:
            self.spans = source.spans()
            yield source
        self._report(self.piece.size)

    def lines(self, batch_bytes: int = BATCH_BYTES) -> Iterator[Lines]:
        """The rows of any format but Parquet, unchecked."""
        piece = self.piece
        with self._naming_the_file(), open(self._path, "rb") as file:
            reader = None
            try:
                reader = self._line_reader(file)
                for lines in reader.batches(batch_bytes):
                    yield lines
                    self._report(piece.size if file.closed else min(file.tell(), piece.end) - piece.start)
            except DECOMPRESSION_ERRORS as error:
                if not self._is_compressed or getattr(error, "errno", None):
                    raise
                line = reader.next_line_number() if reader else 1
                raise DataError(
                    f"{self._path}, line {line} or later: the {self._container} data is cut "
                    f"short or damaged ({error}). Copy or download the file again, or remove it.",
                    str(self._path),
                ) from error
            if not self.is_sequential:
                # One byte more on each side: they show where the first line begins and the file ends.
                self.spans = [(max(piece.start - 1, 0), max(file.tell(), piece.end) + 1)]
        self._report(piece.size)

    def _line_reader(self, file: IO[bytes]) -> LineReader | RecordReader:
        if not self.is_sequential:
            return LineReader(file, self._path, self.piece.start, self.piece.end)
        stream = decompress(file, self._container) if self._is_compressed else file
        if self._table_format:
            return RecordReader(csv_records(stream, tabs=self._table_format == "tsv"), self._path)
        if opens_array(stream.peek(HEAD_BYTES)):  # type: ignore[attr-defined]
            return RecordReader(array_records(stream), self._path)
        return LineReader(stream, self._path)

    def _report(self, done: int) -> None:
        self._advance(done - self._reported)
        self._reported = done

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (OSError, pa.ArrowException, UnicodeDecodeError) as error:
            if isinstance(error, OSError) and error.errno:
                problem = f"cannot be read ({error.strerror}). Check the file and its permissions."
            else:
                cause = str(error).strip().splitlines()[0].rstrip(".")
                problem = f"is not a whole, valid Parquet file ({cause}). Copy or download it again, or remove it."
            raise DataError(f"{self._path}: {problem}", str(self._path)) from error


def _within(batches: Iterator[_Rows], rows: range | None) -> Iterator[_Rows]:
    if rows is None:
        yield from batches
        return
    passed = 0
    for batch in batches:
        if passed + len(batch) > rows.start:
            yield batch.part(max(rows.start - passed, 0), min(rows.stop - passed, len(batch)))
        passed += len(batch)
        if passed >= rows.stop:
            return


def peek_all(files: Iterable[InputFile], *, skip_unreadable: bool = False) -> Iterator[tuple[InputFile, Peek]]:
    """Skipping leaves a bad file to the unit that reads it, so that the files before it get done."""
    for file in files:
        try:
            yield file, PieceReader(Piece(file, 0, 0, file.size)).peek()
        except DataError:
            if not skip_unreadable:
                raise
