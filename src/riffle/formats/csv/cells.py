"""Split lines into cells. TSV is often written without quoting, and its quotes are then part of the text."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

# Decoded text never holds these: bad bytes become other surrogates.
_FOR_NUL, FOR_CR = "\ud800", "\ud801"
"""The second stands for a carriage return within a line."""
_LINES_JUDGED = 1000
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
# Excel quotes a cell for a comma too, DuckDB one that is empty or has a #, and Python one with a carriage return.
_NEEDS_NO_QUOTES = re.compile(f'"[^",;#{FOR_CR}]+"')


def read_cells(lines: Iterable[str], **options: Any) -> Iterator[list[str]]:
    """The cells of each row. Reading can go on after a `csv.Error`."""
    if sys.version_info >= (3, 11):  # Before it, a NUL is refused.
        return csv.reader(lines, **options)
    rows = csv.reader((line.replace("\0", _FOR_NUL) for line in lines), **options)
    # A generator would end at the first error.
    return map(lambda cells: [cell.replace(_FOR_NUL, "\0") for cell in cells], rows)  # noqa: C417


def with_quoting(lines: Iterator[str], is_bare: bool | None) -> Iterator[tuple[str, str]]:
    """Each line of a TSV, and how a parser of CSV must get it. Unless told, the lines from the first quote decide."""
    width, is_header_quoted = 0, False
    for line in lines:
        if not width:
            width, is_header_quoted = line.count("\t") + 1, line.startswith('"')
        if is_bare is None and (line.startswith('"') or '\t"' in line):
            ahead = [line, *islice(lines, _LINES_JUDGED)]
            yield from with_quoting(chain(ahead, lines), _are_bare(ahead, width, is_header_quoted))
            return
        yield line, "\t".join(map(_quoted, _cells(line))) + "\n" if is_bare and '"' in line else line


def _are_bare(lines: list[str], width: int, is_header_quoted: bool) -> bool:
    rows = [_cells(line) for line in lines if line.strip()]
    opened = [cell for row in rows for cell in row if cell.startswith('"')]
    is_table = all(len(row) == width for row in rows)
    if is_header_quoted and _QUOTED.fullmatch(opened[0]):
        return False
    try:
        list(read_cells(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        if "expected after" in str(error):  # No writer that quotes would give `"Yes," she said`.
            return '""' not in opened[0]
        return is_table and width > 1 and not any('""' in cell for cell in opened)
    return is_table and not is_header_quoted and all(map(_NEEDS_NO_QUOTES.fullmatch, opened))


def _cells(line: str) -> list[str]:
    return line.rstrip("\r\n").split("\t")


def _quoted(cell: str) -> str:
    is_escaped = '""' in cell[1:-1] and _QUOTED.fullmatch(cell)
    return cell if is_escaped else '"' + cell.replace('"', '""') + '"'
