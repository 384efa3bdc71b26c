"""Read a piece of any format: as Arrow batches, as JSON lines, or only to count it."""

import contextlib
import errno
import io
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import IO, Any, TypeVar, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.errors import DataError
from riffle.formats.bad_input import BadInputError, ReadFailedError, Reject, bad_input, fail, unreadable
from riffle.formats.batch import Batch, no_columns
from riffle.formats.columns.chats import BESIDE_MESSAGES, ChatToText, whole_chat
from riffle.formats.columns.fields import find_texts, with_texts
from riffle.formats.columns.names import loose_name
from riffle.formats.crawl.read import crawl_records, pages_as_batch, pages_as_lines
from riffle.formats.files.discovery import CRAWLS, InputFile, named_format
from riffle.formats.files.identify import identify
from riffle.formats.files.pieces import PIECE_BYTES, Piece
from riffle.formats.files.sampling import Trickle, stretches
from riffle.formats.jsonl.arrays import rows_within
from riffle.formats.jsonl.converted import Conversion, Converted, ConvertedRow, batch_records
from riffle.formats.jsonl.lines import BATCH_BYTES, LineReader, Lines, Scan, control_bytes
from riffle.formats.jsonl.parse import JsonParser, check_lines, sound_lines, with_fields
from riffle.formats.parquet.read import COLUMNAR, ColumnarPiece
from riffle.formats.streams.compression import find_damage
from riffle.formats.streams.text import Content, EncodingError, from_code_page, unicode_chunks
from riffle.formats.table import FORMATS
from riffle.kernels.buffers import value_bytes
from riffle.keys import Names
from riffle.storage.fetching import Span, expect, fetch_spans, prefetch
from riffle.storage.identity import HashingReader, hash_spans

_PEEK_BYTES = 1 << 16
_FILES_FETCHED_AT_ONCE = 32
_BUFFER_BYTES = 1 << 16
_SMALLEST_SPLIT_BYTES, _LONG_LINE_BYTES = 1 << 20, 256
# Each step costs some milliseconds a batch. HTML is too slow for such batches to show progress.
_WET_BATCH_BYTES = 4 * BATCH_BYTES
_MOST_BYTES_OF_A_BAD_FILE = 1 << 20
# These come from `reject`, not from the input.
_OF_WRITING = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_Rows = TypeVar("_Rows", Batch, Lines)


@dataclass(frozen=True)
class Peek:
    """What the start of a file shows. Later lines of JSONL may bring more fields."""

    schema: pa.Schema
    is_complete: bool
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class View:
    """What is wanted of each row."""

    text_field: Names | None = None
    """A row without a text there is bad. Several fields are joined."""
    of_chat: ChatToText = whole_chat
    columns: Sequence[str] | None = None
    """A hint: others may be read too, and those that the file lacks are absent."""
    as_stored: bool = False
    """Lines are passed on in `Batch.lines`, and parsed no further than the text needs."""
    exact: bool = False
    """No object gets another's keys, and no integer becomes a float: such a field is JSON text."""

    @property
    def scan(self) -> Scan:
        if not self.as_stored:
            return control_bytes
        from riffle.formats.jsonl import texts  # Loads numba.

        return texts.control_bytes


class PieceReader:
    """Reads one piece once. `advance` is told of progress, in bytes of the piece.

    Where the file's `reading` skips bad records, every way of reading gives the same rows, and `reject`
    is told of the others. A `glance` at a file's start spares it the search for damage that skipping needs.
    """

    def __init__(
        self,
        piece: Piece,
        advance: Callable[[int], None] = lambda size: None,
        reject: Reject = lambda error: None,
        *,
        glance: bool = False,
    ) -> None:
        self.piece, self._glance = piece, glance
        self.repairs: Counter[str] = Counter()
        self.passed_over: Counter[str] = Counter()
        """The records that are sound but no documents, such as a crawl's requests, by kind."""
        self.spans: list[Span] = [(0, piece.file.size)]
        """Once the piece is read: the bytes of the file that decided its rows."""
        self.lines_read = self.records_read = 0
        """Once a piece of plain JSONL is read: its lines, and those of them that are not blank."""
        self.covered = piece.bytes_read
        """Once the piece is read: the bytes of the file that its rows stand for."""
        self._trickle: Trickle | None = None
        self._hashed: HashingReader | None = None
        self._advance, self._reported = advance, 0
        self._has_given_lines = False
        self._path, self._reading = piece.file.path, piece.file.reading
        self._reject = reject if self._reading.skip else fail
        with self._naming_the_file():
            self._form = identify(piece.file)
        self.is_columnar = self._form.layout in COLUMNAR
        self._format = FORMATS[self._form.layout]
        self.has_own_fields, self.has_only_strings = self._format.has_own_fields, self._format.has_only_strings
        self.place = self._format.place
        self.is_sequential = not self._form.can_seek
        """Whether the file can only be read from its start, and so is one piece however large."""

    def gives_arrow(self, view: View) -> bool:
        """Whether its batches are made without lines of JSON."""
        is_crawl = self._form.layout in CRAWLS
        return self.is_columnar or (is_crawl and not view.as_stored and not self.piece.file.partition)

    def batches(self, view: View = View(), rows: range | None = None) -> Iterator[Batch]:
        """`rows` selects among the rows of the piece, and counts those without a text too.

        With `rows`, `reject` is told of those alone: the count that gave the range has met the others.
        """
        reject = self._reject
        if rows is not None and self._reading.skip:
            self._reject = lambda error: None
        if not self.gives_arrow(view):
            yield from parse_lines(_within(self.lines(scan=view.scan, needed=rows), rows), view, self.repairs, reject)
            return
        # Damage to any column decides which rows are skipped.
        columns = None if self._reading.skip else view.columns
        columns = columns and [*columns, *BESIDE_MESSAGES * bool(view.text_field)]
        for batch in _within(self._columnar_batches(columns) if self.is_columnar else self._page_batches(rows), rows):
            if len(batch := with_texts(batch, view.text_field, reject, view.of_chat) if view.text_field else batch):
                yield batch

    def checksum(self) -> str:
        """Of `spans`."""
        with self._naming_the_file():
            if self._hashed is None:
                return hash_spans(self._path, self.spans)
            return self._hashed.checksum(self.spans, self.piece.file.size)

    def labels(self) -> dict[str, Any]:
        """The names of classes that the file stores, as a note for another file."""
        notes = PieceReader(self.piece).peek().notes if self.is_columnar else {}
        return {"labels": notes["labels"]} if "labels" in notes else {}

    def footer(self) -> dict[bytes, bytes]:
        """What any program has noted in a file of Parquet or Arrow."""
        sources = PieceReader(self.piece)._columnar(is_counted=False) if self.is_columnar else ()
        return {key: value for source in sources for key, value in source.footer.items()}

    def _columnar_batches(self, columns: Sequence[str] | None) -> Iterator[Batch]:
        for source in self._columnar():
            done, wanted = 0, set(map(loose_name, columns or ()))
            present = [name for name in source.schema.names if loose_name(name) in wanted]
            self.spans = source.spans(present or None)
            if not self._glance:
                with self._naming_the_file():
                    fetch_spans(self._path, source.needed(present or None))
            for batch in source.batches(present or None):
                yield batch
                done += len(batch)
                self._report(self.piece.size * done // source.rows)

    def json_lines(self) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64]]]:
        """Each row as one line: the bytes and the offsets. JSONL is passed on unparsed and unchecked."""
        if not self.is_columnar:
            yield from ((np.frombuffer(lines.data, np.uint8), lines.offsets) for lines in self.lines())
            return
        yield from (value_bytes(as_lines(batch, self.repairs)) for batch in self.batches())

    def count(self, *, is_sized: bool = True) -> tuple[int, int]:
        """The number of rows, and if `is_sized` about how many bytes they make. Each line of JSONL is checked."""
        rows = size = 0
        for source in self._columnar() if self.is_columnar else ():
            fetch_spans(self._path, source.needed() if self._reading.skip else ())
            rows = sum(map(len, source.batches())) if self._reading.skip else source.rows
            size = source.decoded_bytes
        for lines in () if self.is_columnar else self.lines(needed=None if is_sized else ()):
            if not self._reading.skip:
                check_lines(lines)
            rows, size = rows + len(lines), size + len(lines.data)
        return rows, size

    def peek(self) -> Peek:
        if self.is_columnar:
            peeks = [Peek(source.schema, True, source.notes) for source in self._columnar(is_counted=False)]
            return peeks[0] if peeks else Peek(pa.schema([]), True)
        with contextlib.closing(self.lines(1 if self.has_own_fields else _PEEK_BYTES)) as batches:  # type: ignore[type-var]
            lines = next(batches, None)
        return Peek(next(JsonParser(Counter()).parse(lines))[0].schema if lines else pa.schema([]), False)

    def _columnar(self, *, is_counted: bool = True) -> Iterator[ColumnarPiece]:
        """The open file; or nothing, if it is skipped as a whole."""
        try:
            with self._naming_the_file():
                source = COLUMNAR[self._form.layout](self.piece, self._reject, is_counted=is_counted)
        except BadInputError as error:
            if not self.piece.index or not self._reading.skip:
                self._reject(error)
        else:
            with contextlib.closing(source):
                self.spans, self.covered = source.spans(), source.covered
                yield source
        self._report(self.piece.size)

    def lines(
        self, batch_bytes: int = BATCH_BYTES, scan: Scan = control_bytes, needed: Container[int] | None = None
    ) -> Iterator[Lines]:
        """The rows of any format but Parquet and Arrow. They are unchecked, unless bad ones are skipped.

        Rows whose number is not `needed` may lack their text.
        """
        piece = self.piece
        with self._naming_the_file(), self._open(is_peek=batch_bytes <= _PEEK_BYTES) as file:
            if self.is_sequential:
                batches = self._sequential_lines(file, batch_bytes, scan, needed)
            else:
                batches = self._own_lines(file, batch_bytes, scan)
                batches = _in_few_batches(batches, batch_bytes) if piece.share < 1 else batches
            if named_format(piece.file.name) == "json" and self._form.layout != "array" and not self._reading.rows_key:
                batches = self._unless_one_holds_all(batches, file)
            for lines in batches:
                if len(lines := sound_lines(lines, self._reject) if self._reading.skip else lines):
                    self._has_given_lines = True
                    yield with_fields(lines, piece.file.partition) if piece.file.partition else lines
                self._report(min(file.tell(), piece.end) - piece.start)
        self._report(piece.size)

    def _open(self, *, is_peek: bool = False) -> io.BufferedReader:
        piece = self.piece
        self._hashed = HashingReader(self._path, max(piece.start - 1, 0), piece.end)
        if not (is_peek or self._glance or (self.is_sequential and piece.share < 1)):
            # For the line that crosses the end.
            more = _BUFFER_BYTES * (3 if piece.share == 1 and piece.size >= PIECE_BYTES else 1)
            expect(self._hashed.source, ((max(start - 1, 0), end + more) for start, end in stretches(piece)))
        return io.BufferedReader(self._hashed, _BUFFER_BYTES)

    def _unless_one_holds_all(self, batches: Iterator[Lines], file: IO[bytes]) -> Iterator[Lines]:
        first = list(islice(batches, 1))
        if list(map(len, first)) == [1] and not self.piece.start:
            first += islice(batches, 1)
            is_all = len(first) == 1 and (self.is_sequential or not file.peek().strip())  # type: ignore[attr-defined]
            if is_all and (problem := rows_within(first[0].data)):
                raise DataError(f"{self._path}: {problem}.", str(self._path))
        yield from chain(first, batches)

    def _own_lines(self, file: Any, batch_bytes: int, scan: Scan) -> Iterator[Lines]:
        """The lines that begin in this piece."""
        self.spans, self.covered = [], 0
        for start, end in chain(stretches(self.piece), [(0, 1)] * (self.piece.share < 1)):
            if end == 1 and self.piece.share < 1 and self.records_read:
                break  # The first line stands in only where lines are so long that no stretch has the start of one.
            file.seek(start)
            reader = LineReader(file, self.piece.file, self._reject, start, end)
            reader.records_read = self.records_read
            yield from reader.batches(batch_bytes, scan)
            self.lines_read, self.records_read = reader.lines_read, reader.records_read
            self.covered += file.tell() - reader.first_offset
            # One byte more on each side: they show where the first line begins and the file ends.
            self.spans.append((0 if reader.has_counted_earlier_lines else max(start - 1, 0), max(file.tell(), end) + 1))

    def _sequential_lines(
        self, file: IO[bytes], batch_bytes: int, scan: Scan, needed: Container[int] | None
    ) -> Iterator[Lines]:
        layout, reading = self._form.layout, self._reading
        if layout == "other":
            self._reject(bad_input(self._path, "", self._form.problem, file.read(_MOST_BYTES_OF_A_BAD_FILE)))
            return
        if layout in CRAWLS:
            yield from (pages_as_lines(pages, self.repairs) for pages in self._pages(file, batch_bytes, needed))
            return
        chunks = self._chunks(file)
        if layout == "lines":
            yield from LineReader(Content(chunks), self.piece.file, self._reject_in_stream).batches(batch_bytes, scan)
            return
        if self._format.may_have_code_page:
            chunks = from_code_page(chunks, reading.encoding, self.repairs, layout)
        suffix, read = named_format(self.piece.file.name), self._format.load_reader()
        records = read(Conversion(Content(chunks), layout, suffix, reading, self.repairs, self.passed_over))
        yield from map(Converted.as_lines, self._batched(records, batch_bytes))

    def _page_batches(self, needed: Container[int] | None) -> Iterator[Batch]:
        with self._naming_the_file(), self._open() as file:
            for pages in self._pages(file, _WET_BATCH_BYTES if self._form.layout == "wet" else BATCH_BYTES, needed):
                self._has_given_lines = True
                yield pages_as_batch(pages, self.repairs)
                self._report(file.tell())
        self._report(self.piece.size)

    def _pages(self, file: IO[bytes], batch_bytes: int, needed: Container[int] | None) -> Iterator[Converted]:
        records = crawl_records(self._chunks(file), self._reading, self.repairs, self.passed_over, needed)
        return self._batched(records, batch_bytes)

    def _chunks(self, file: IO[bytes]) -> Iterator[bytes]:
        # Without skipping, damage fails the unit, and the rows before it are never used.
        container = self._form.container
        if self.piece.share < 1:
            return self._first_chunks(file)
        must_search = self._reading.skip and container != "plain" and not self._glance
        end = find_damage(file, container, self._reading.max_record) if must_search else None
        return unicode_chunks(file, container, end)

    def _first_chunks(self, file: IO[bytes]) -> Iterator[bytes]:
        """A sample ends as a cut file does, without the record that it is in."""
        self._trickle = Trickle(file)
        for chunk in unicode_chunks(cast(IO[bytes], self._trickle), self._form.container):
            yield chunk
            self.spans, self.covered = [(0, file.tell())], file.tell()
            self._trickle.has_enough = self.piece.bytes_read <= self.covered < self.piece.size

    def _batched(self, records: Iterator[ConvertedRow], batch_bytes: int) -> Iterator[Converted]:
        return batch_records(records, self._path, self._reject_in_stream, batch_bytes, self.place)

    def _reject_in_stream(self, error: BadInputError) -> None:
        error.is_whole_file = error.is_cut and not self._has_given_lines
        if not (error.is_cut and self._trickle and self._trickle.has_stopped):
            self._reject(error)

    def _report(self, done: int) -> None:
        self._advance(done - self._reported)
        self._reported = done

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except EncodingError as error:
            raise DataError(f"{self._path}: {error}.", str(self._path)) from None
        except OSError as error:
            if error.filename not in (None, str(self._path)) or error.errno in _OF_WRITING:
                raise
            raise unreadable(self._path, error) from error


def _in_few_batches(batches: Iterable[Lines], batch_bytes: int) -> Iterator[Lines]:
    waiting = list[Lines]()
    for lines in batches:
        waiting.append(lines)
        if sum(len(own.data) for own in waiting) >= batch_bytes:
            yield Lines.concatenated(waiting)
            waiting = []
    yield from [Lines.concatenated(waiting)] if waiting else ()


def as_lines(batch: Batch, repairs: Counter[str]) -> pa.Array:
    """Each row as a line of JSON, in large binaries: as it was stored, where the batch has that."""
    if batch.lines is not None:
        return batch.lines.as_array()
    from riffle.formats.jsonl.encode import count_non_finite, encode_rows  # Loads numba.

    repairs += Counter(non_finite_numbers=sum(map(count_non_finite, batch.rows.columns)))
    return encode_rows(batch.rows).view(pa.large_binary())


def parse_lines(batches: Iterable[Lines], view: View, repairs: Counter[str], reject: Reject) -> Iterator[Batch]:
    # What the parser repairs in lines that are passed on as they are is not a repair of the output.
    parser = JsonParser(Counter() if view.as_stored else repairs, exact=view.exact)
    for lines in batches:
        if view.as_stored:
            yield from _as_stored(parser, lines, view, reject)
        elif isinstance(view.text_field, str) and len(lines.data) >= max(
            _SMALLEST_SPLIT_BYTES, _LONG_LINE_BYTES * len(lines)
        ):
            yield from _with_long_texts(parser, lines, view, reject)
        else:
            yield from _parsed(parser, lines, view, reject)


def _as_stored(parser: JsonParser, lines: Lines, view: View, reject: Reject) -> Iterator[Batch]:
    from riffle.formats.jsonl.texts import texts_under  # Loads numba.

    texts = texts_under(view.text_field, lines) if view.text_field and isinstance(view.text_field, str) else None
    if texts is None and view.text_field:
        yield from _parsed(parser, lines, view, reject)
    else:
        yield Batch(no_columns(len(lines)), lines.error, lines.places, texts, lines)


def _with_long_texts(parser: JsonParser, lines: Lines, view: View, reject: Reject) -> Iterator[Batch]:
    """The kernel takes them several times as fast as Arrow, which then parses the rest."""
    from riffle.formats.jsonl.texts import split_off_texts  # Loads numba.

    if not (found := split_off_texts(name := str(view.text_field), lines)):
        yield from _parsed(parser, lines, view, reject)
        return
    texts, rest = found
    for parsed, part in parser.parse(rest):
        own, texts = texts[: len(part)], texts[len(part) :]
        yield Batch(parsed.set_column(parsed.schema.get_field_index(name), name, own), part.error, part.places, own)


def warm_up_as_stored() -> None:
    view, lines = View("text", as_stored=True), Lines.joined([b'{"text":""}'], lambda row, why: BadInputError(why))
    view.scan(np.frombuffer(lines.data, np.uint8))
    list(parse_lines([lines], view, Counter(), fail))


def _parsed(parser: JsonParser, lines: Lines, view: View, reject: Reject) -> Iterator[Batch]:
    before = parser.save()
    for parsed, part in parser.parse(lines):
        batch = Batch(parsed, part.error, part.places, lines=part if view.as_stored else None)
        texts, bad = find_texts(batch, view.text_field, reject, view.of_chat) if view.text_field else (None, [])
        if bad:  # Parsed again, so that the keys and types of bad rows leave no trace in the others.
            parser.restore(before)
            yield from _parsed(parser, part.without(set(bad)), view, reject) if len(bad) < len(part) else ()
        else:
            yield replace(batch, found_texts=texts)
        before = parser.save()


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
    for file in with_starts_fetched(files):
        piece = Piece.whole(file)
        try:
            yield file, PieceReader(piece, glance=True).peek()
        except ReadFailedError:
            raise
        except DataError:
            if not skip_unreadable:  # In full, as the glance may have met damage that is to be skipped.
                yield file, PieceReader(piece).peek()


def with_starts_fetched(files: Iterable[InputFile]) -> Iterator[InputFile]:
    left = iter(files)
    while some := list(islice(left, _FILES_FETCHED_AT_ONCE)):
        prefetch(file.path for file in some)
        yield from some
