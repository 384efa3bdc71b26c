"""Read a CSV or TSV file as records. Cells stay strings."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

import msgspec

from riffle.formats.csv.cells import FOR_CR, read_cells, with_quoting
from riffle.formats.csv.header import LINES_AHEAD, find_header, has_spaced_cells, is_like_a_row
from riffle.formats.files.options import Reading
from riffle.formats.jsonl.converted import Conversion, ConvertedRow, RefusedRecordError
from riffle.formats.streams.text import Content

_UNDECODED = re.compile("[\udc80-\udcff]")
_LARGEST_FIELD_LIMIT = 2**31 - 1
_NO_HEADER = (
    "the table seems to have no header, as its first row is like the others. Name its columns, as in "
    "--header label,text, or pass --header none. If that row is the header, pass --header first"
)
_ZEROS = "the table ends in zero bytes (as after a crash or an unfinished download). Copy or download the file again"


def csv_records(file: Conversion) -> Iterator[ConvertedRow]:
    """Each row as a JSON object. The header names the columns."""
    csv.field_size_limit(_LARGEST_FIELD_LIMIT)
    source, reading = _Source(file.stream, file.reading), file.reading
    lines, blank = source.lines(), 0
    while (first := next(lines, "")) and not first.strip():
        blank += 1
    ahead = [first, *islice(lines, LINES_AHEAD)]
    # No title or header is long, and a cell that is cut here changes no row's width by much.
    heads = [line if len(line) < 1 << 16 else line[:256] for line in ahead]
    header = find_header(heads, tabs=file.suffix == "tsv", may_have_titles=reading.header is None)
    if header:
        file.repairs.update({"title_lines": header.titles} if header.titles else {})
        source.line = blank + header.line + 1
        is_spaced = has_spaced_cells(ahead[header.line :], header.delimiter)
        try:
            if reading.header is None and is_like_a_row(heads[header.line :], header.delimiter):
                raise RefusedRecordError(source.line, _NO_HEADER)
            yield from _rows(source, chain(ahead[header.line :], lines), header.delimiter, is_spaced, file)
        except _HeaderError as error:
            yield source.bad_row(error.args[0], is_cut=True)
            return
    if source.cut:
        yield source.bad_row(source.cut, is_cut=True)


class _HeaderError(Exception):
    """No row of the table can be read. Its argument is the problem."""


class _Source:
    """The lines of the file, and those of the row that is being read."""

    def __init__(self, stream: Content, reading: Reading) -> None:
        self._stream, self._reading = stream, reading
        self._row: list[str] = []
        self._size, self._torn = 0, ""
        self.line = 1
        """On which the row begins."""
        self.has_ended = self._ends_in_zeros = False

    def lines(self) -> Iterator[str]:
        text = io.TextIOWrapper(self._stream, "utf-8-sig", "surrogateescape", newline="")
        limit, number, ends_in_lf = self._reading.max_record, 0, False
        while line := text.readline(limit + 2):
            number, ends_in_lf = number + 1, ends_in_lf or (not number and line.endswith("\n"))
            # Where lines end in LF, a lone CR is part of a cell, which some writers leave without quotes.
            parts, size = [line], len(line)
            while ends_in_lf and parts[-1].endswith("\r") and size <= limit and (more := text.readline(limit + 2)):
                parts.append(more)
                size += len(more)
            if len(parts) > 1:
                body = (line := "".join(parts)).rstrip("\r\n")
                line = body.replace("\r", FOR_CR) + line[len(body) :]
            if len(line) > limit + 1:
                raise RefusedRecordError(number, self._reading.too_long())
            self._ends_in_zeros = line[-1] == "\0"
            if self.cut and line[-1] not in "\r\n":  # It may pass for a row, with its last cell cut.
                self._torn = line
                return
            yield line

    def noting(self, lines: Iterator[tuple[str, str]]) -> Iterator[str]:
        """Takes each as it stands and as it is to be parsed."""
        for line, parsed in lines:
            self._row.append(line)
            self._size += len(line)
            if self._size > self._reading.max_record + 2:
                raise RefusedRecordError(self.line, self._reading.too_long())
            yield parsed
        self.has_ended = True

    @property
    def cut(self) -> str | None:
        return self._stream.cut or (_ZEROS if self._ends_in_zeros else None)

    @property
    def is_cut(self) -> bool:
        return self.has_ended and bool(self.cut)

    def next_row(self) -> None:
        self.line, self._row, self._size = self.line + len(self._row), [], 0

    def bad_row(self, problem: str, *, is_cut: bool = False) -> ConvertedRow:
        original = ("".join(self._row) + self._torn * is_cut).replace(FOR_CR, "\r")
        return ConvertedRow(self.line, original.rstrip("\r\n").encode(errors="surrogateescape"), problem, is_cut)


def _rows(
    source: _Source, lines: Iterator[str], delimiter: str, is_spaced: bool, file: Conversion
) -> Iterator[ConvertedRow]:
    reading = file.reading
    is_bare = {"text": True, "csv": False}.get(str(reading.quotes)) if delimiter == "\t" else False
    noted = source.noting(with_quoting(lines, is_bare))
    reader = read_cells(noted, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header: list[str] = []
    width = 0
    while True:
        try:
            cells = [cell.replace(FOR_CR, "\r") for cell in next(reader)]
            problem = _problem(cells, delimiter if is_bare is None else "")
        except StopIteration:
            return
        except csv.Error as error:
            if source.is_cut:
                return
            problem = f"not valid CSV ({error}). Check the quotes in that row"
            problem += ", or pass --quotes text" * (delimiter == "\t")
        if not header and not problem and reading.header not in (None, "first"):
            numbered = [f"column{number + 1}" for number in range(len(cells))]
            header = _checked_header(numbered if reading.header == "none" else reading.header.split(","))
            width = len(header)
        if not header:
            header, width = _checked_header(problem or cells), len(cells)
        elif problem:
            yield source.bad_row(problem)
        elif (width > 1 and not cells[0].strip()) if len(cells) == 1 else not any(cells):
            pass  # A blank line, or an empty row of a spreadsheet.
        elif _is_header_again(cells, header):
            file.repairs["repeated_headers"] += 1
        elif len(cells) not in (width, len(header)) or any(cells[len(header) :]):
            shape = f"cells: {len(cells)}, in the header: {len(header)}"
            yield source.bad_row(f"a ragged row ({shape}). Check its quotes, and that the header comes first")
        else:
            yield ConvertedRow(source.line, msgspec.json.encode(dict(zip(header, cells, strict=False))))
        source.next_row()


def _is_header_again(cells: list[str], header: list[str]) -> bool:
    """Files that were joined keep their headers, and their byte order marks."""
    if cells[0].startswith("\ufeff"):
        return [cells[0][1:].strip('"'), *cells[1 : len(header)]] == header
    # A list of words may well have the one that heads it.
    return cells[0] == header[0] and cells[: len(header)] == header and (len(header) > 1 or header == ["text"])


def _problem(cells: list[str], delimiter: str) -> str | None:
    if any(map(_UNDECODED.search, cells)):
        return "not valid UTF-8. Save the file as UTF-8, or name its code page with --encoding"
    # TSV is often written without quoting, and then a stray quote would swallow the rows after it.
    if delimiter == "\t" and any(_holds_rows(cell, len(cells)) for cell in cells if "\t" in cell and '"' not in cell):
        return "a quote that encloses what may be whole rows. Pass --quotes text if they are rows, else --quotes csv"
    return None


def _holds_rows(cell: str, width: int) -> bool:
    first, *others = (line.count("\t") for line in cell.split("\n"))
    return bool(others) and {first + others[-1], *others[:-1]} == {width - 1}


def _checked_header(names: list[str] | str) -> list[str]:
    """Of the cells, or of their problem. Spreadsheets add empty columns, which are left out."""
    if isinstance(names, str):
        raise _HeaderError(names)
    if any("\0" in name for name in names):
        raise _HeaderError("the header holds zero bytes. Copy or download the file again")
    names = names[: max((at + 1 for at, name in enumerate(names) if name), default=1)]
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise _HeaderError(f"the header has {times} columns named {name!r}. Give each its own name")
    return names
