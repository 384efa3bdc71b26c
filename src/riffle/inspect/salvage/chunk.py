"""Read one column of one row group, and tell of each row whether its value could be read."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from riffle.inspect.salvage.columns import StoredColumn
from riffle.inspect.salvage.file import READ_ERRORS, ParquetBytes, cause_of
from riffle.inspect.salvage.pages import Page, last_pages, pages_from

_BATCH_BYTES = 4 << 20
_FIRST_ROWS, _MOST_ROWS = 16, 8192
_INVALID = "Invalid UTF-8, or a value outside its type"
_NO_HEADER = "A page header is damaged"


@dataclass(frozen=True)
class Lost:
    rows: int
    reason: str

    def __len__(self) -> int:
        return self.rows


class _WrongLength(OSError):
    """Arrow passes over a page whose type it does not know, so any row may have moved."""


class Chunk:
    """Creating one reads it through, to find its `losses`."""

    def __init__(self, source: ParquetBytes, group: int, column: StoredColumn) -> None:
        self._source, self._group, self.column = source, group, column
        self._rows: int = source.metadata.row_group(group).num_rows
        self._failure: str | None = None
        self._rows_before_failure = 0
        self.losses: list[tuple[range, str]] = []
        """Rows of the row group, each with the reason."""
        self.decoded_bytes = 0
        try:
            self._examine()
        except READ_ERRORS as error:
            self._failure = cause_of(error)
            self._rows_before_failure = self._find_failure() if self._is_repeated else 0
            self._examine()

    def stretches(self) -> Iterator[pa.Array | Lost]:
        """They cover all its rows, in order."""
        if self._failure is None:
            yield from self._read(self._source.whole, self._rows)
        elif self._is_repeated:
            # The pages of a list count items, not rows, so nothing shows to which rows the later ones belong.
            yield from self._read(self._source.whole, self._rows_before_failure)
            yield Lost(self._rows - self._rows_before_failure, self._failure)
        else:
            yield from self._page_by_page(self._failure)

    def _examine(self) -> None:
        self.losses, self.decoded_bytes, self._examined = [], 0, 0
        for stretch in self.stretches():
            start, end = self._examined, self._examined + len(stretch)
            if not isinstance(stretch, Lost):
                self.decoded_bytes += stretch.get_total_buffer_size()
            elif self.losses and (self.losses[-1][0].stop, self.losses[-1][1]) == (start, stretch.reason):
                self.losses[-1] = range(self.losses[-1][0].start, end), stretch.reason
            elif end > start:
                self.losses.append((range(start, end), stretch.reason))
            self._examined = end

    @property
    def _is_repeated(self) -> bool:
        leaves = self.column.leaves
        return len(leaves) > 1 or self._source.metadata.schema.column(leaves[0]).max_repetition_level > 0

    def _find_failure(self) -> int:
        """The failed batch may have begun with sound rows, so it is read again one row at a time."""
        rows = 0
        try:
            for array in self._arrays(self._source.whole, self._rows, singly_from=self._examined):
                rows += len(array)
        except READ_ERRORS as error:
            return 0 if isinstance(error, _WrongLength) else rows
        return rows

    def _page_by_page(self, failure: str) -> Iterator[pa.Array | Lost]:
        descriptor, (start, end) = self._source.descriptor, self._source.chunk_span(self._group, self.column.leaves[0])
        first = pages_from(descriptor, start, end)
        # The last header that could be read may itself have given a wrong size.
        is_whole = bool(first) and first[-1].end == end
        last = [] if is_whole else last_pages(descriptor, first[-1].start + 1 if first else max(start, 0), end)
        dictionary = [page for page in first[:1] if page.is_dictionary]
        first = [page for page in first[len(dictionary) :] if not last or page.end <= last[0].start]
        unplaced = self._rows - sum(page.values for page in first + last)
        # The footer does not say where the pages lie; or some count is wrong, and values could land in other rows.
        if start == end or unplaced < 0 or (is_whole and unplaced):
            yield Lost(self._rows, failure)
            return
        for page in first:
            yield from self._read_page(dictionary, page, start)
        yield Lost(unplaced, _NO_HEADER)
        for page in last:
            yield from self._read_page(dictionary, page, start)

    def _read_page(self, dictionary: list[Page], page: Page, chunk_start: int) -> list[pa.Array | Lost]:
        """All of it or nothing. A writer whose dictionary grew too large goes on with pages that do not need it."""
        causes = []
        for before in (dictionary, [])[: len(dictionary) + 1]:
            try:
                return list(self._read(self._source.with_only([*before, page], chunk_start), page.values))
            except READ_ERRORS as error:
                causes.append(cause_of(error))
        return [Lost(page.values, causes[0])]

    def _read(self, file: pq.ParquetFile, rows: int) -> Iterator[pa.Array | Lost]:
        for array in self._arrays(file, rows, singly_from=rows):
            yield from _without_invalid(array)

    def _arrays(self, file: pq.ParquetFile, rows: int, *, singly_from: int) -> Iterator[pa.Array]:
        """The first `rows` rows. No more are asked of Arrow, as the next may be damaged."""
        done, at_once = 0, max(1, min(_FIRST_ROWS, singly_from))
        batches = file.reader.iter_batches(at_once, [self._group], list(self.column.leaves), use_threads=False)
        while done < rows:
            batch = next(batches, None)
            if not batch or batch.num_rows > rows - done:
                raise _WrongLength("The column does not have the rows that the footer lists")
            done += batch.num_rows
            at_once = min(_MOST_ROWS, _BATCH_BYTES * batch.num_rows // (batch.get_total_buffer_size() + 1))
            yield batch.column(0)
            # Other columns may have been read from this file meanwhile, and it has one setting for all.
            file.reader.set_batch_size(max(1, min(at_once, singly_from - done)))


def _without_invalid(array: pa.Array) -> Iterator[pa.Array | Lost]:
    """Arrow does not check that the strings in a Parquet file are UTF-8."""
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        if len(array) == 1:
            yield Lost(1, _INVALID)
            return
        for half in (array[: len(array) // 2], array[len(array) // 2 :]):
            yield from _without_invalid(pa.concat_arrays([half]))  # A slice would keep the other half's items.
    else:
        yield array
