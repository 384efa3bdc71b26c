"""Find the header and the delimiter of a table, from its first lines."""

import csv
import re
from collections import Counter
from dataclasses import dataclass

LINES_AHEAD = 40

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 12
_QUOTED = re.compile(r'"[^"]*"')
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_IDENTIFIER = re.compile(r"[^\W\d][\w.]*")
_COLUMN_NAME = re.compile(r"\s*[^\W\d][\w .()/%#:-]{0,48}")


@dataclass(frozen=True)
class Header:
    line: int
    """Counted from 0."""
    delimiter: str
    titles: int
    """The lines above it that say something."""


def find_header(lines: list[str], *, tabs: bool) -> Header | None:
    """The first line with a name on it, unless it is plainly a title above a row of names."""
    filled = [number for number, line in enumerate(lines) if line.strip(f'{_DELIMITERS}" \r\n')]
    declared = _SEPARATOR_LINE.fullmatch(lines[filled[0]]) if filled else None
    filled = filled[bool(declared) :]
    if not filled:
        return None
    candidates = [
        Header(number, declared[1] if declared else _delimiter(lines[number], tabs), titles)
        for titles, number in enumerate(filled[: _MOST_TITLE_LINES + 1])
    ]
    for header in candidates:
        number, delimiter, titles = header.line, header.delimiter, header.titles
        if _heads_a_table(lines[number:], delimiter) and _are_titles(lines[: number + 1], filled[:titles], delimiter):
            # A first line of names with spaces in them may still turn out to be a title.
            is_plain = all(map(_IDENTIFIER.fullmatch, _names(lines[number], delimiter)))
            if titles or is_plain:
                return header
    return candidates[0]


def has_spaced_cells(lines: list[str], delimiter: str) -> bool:
    """Whether, from the header on, a space follows every delimiter, and so is no part of a cell."""
    bare = _QUOTED.sub("", "".join(lines)).partition('"')[0]
    return bare.count("\n") > 1 and 0 < bare.count(delimiter) == bare.count(f"{delimiter} ")


def _delimiter(line: str, tabs: bool) -> str:
    bare = _QUOTED.sub("", line)
    return "\t" if tabs and "\t" in bare else max("\t" * tabs + _DELIMITERS, key=bare.count)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter), [])


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in _cells(line, delimiter) if cell.strip()]


def _heads_a_table(lines: list[str], delimiter: str) -> bool:
    names, width = _names(lines[0], delimiter), len(_cells(lines[0], delimiter))
    try:
        widths = Counter(len(cells) for cells in csv.reader(lines[1:], delimiter=delimiter) if any(cells))
    except csv.Error:
        return False
    are_names = len(names) > 1 and len(set(names)) == len(names) and all(map(_COLUMN_NAME.fullmatch, names))
    return are_names and widths[width] >= max(widths.values(), default=1)


def _are_titles(lines: list[str], numbers: list[int], delimiter: str) -> bool:
    """Whether those lines are no part of the table that the last of `lines` heads."""
    if not numbers:
        return True
    names, above = _names(lines[-1], delimiter), [_names(lines[number], delimiter) for number in numbers]
    has_gap = numbers[-1] < len(lines) - 2
    if len(above[0]) > 1 and all(map(_IDENTIFIER.fullmatch, above[0])):
        return False
    # A table of one column, whose text has a comma that nobody quoted.
    is_prose = f"{delimiter} " in lines[-1] or above[0][0].islower() or above[0][0].lower() == "text"
    if len(_cells(lines[numbers[0]], delimiter)) == 1 and _IDENTIFIER.fullmatch(above[0][0]) and is_prose:
        return False
    is_plain = all(map(_IDENTIFIER.fullmatch, names))
    return all(len(title) < len(names) for title in above) or (has_gap and is_plain and len(above) < 4)
