"""Read a CSV or TSV file as records. Cells stay strings."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO

import msgspec

from riffle.formats.lines import MAX_RECORD_BYTES, BadRecordError

_DELIMITERS = ",;\t|"
_LINES_AHEAD = 10
_QUOTED = re.compile(r'"[^"]*"')
_SEPARATOR_LINE = re.compile(r"sep=(.)\r?\n")
_UNDECODED = re.compile("[\udc80-\udcff]")


def csv_records(stream: IO[bytes], *, tabs: bool) -> Iterator[tuple[int, bytes]]:
    """Each row as a JSON object, with the line on which it begins. The first row names the columns."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    text = io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape", newline="")
    first, blank = text.readline(), 0
    while first and not first.strip():
        first, blank = text.readline(), blank + 1
    declared = _SEPARATOR_LINE.fullmatch(first)
    delimiter = declared[1] if declared else "\t" if tabs else max(_DELIMITERS, key=_QUOTED.sub("", first).count)
    ahead = list(islice(text, _LINES_AHEAD))
    if not declared and delimiter not in first and _looks_like_a_table(ahead):
        raise BadRecordError(blank + 1, "this looks like a title above the table. Remove it, so the header comes first")
    lines = chain(["\n"] * blank, ["\n" if declared else first], ahead, text)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            if any(map(_UNDECODED.search, cells)):
                raise BadRecordError(line, "not valid UTF-8. Save the file as UTF-8")
            # TSV is often written without quoting, and then a stray quote would swallow the rows after it.
            if tabs and any("\t" in cell and "\n" in cell for cell in cells):
                raise BadRecordError(line, "a quote here encloses what may be whole rows. Save it as CSV or JSONL")
            if not any(cells) and len(cells) != 1:
                pass  # A blank line, or an empty row of a spreadsheet.
            elif not header:
                header = _checked_header(cells, line)
            elif len(cells) != len(header):
                problem = f"the row has {len(cells)} cells, but the header has {len(header)}"
                raise BadRecordError(line, f"{problem}. Check its quotes, and that the header comes first")
            else:
                yield line, msgspec.json.encode(dict(zip(header, cells, strict=True)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadRecordError(line, f"not valid CSV ({error}). Check the quotes in that row") from None


def _looks_like_a_table(lines: list[str]) -> bool:
    bare = [_QUOTED.sub("", line) for line in lines if line.strip()]
    counts = ({line.count(delimiter) for line in bare} for delimiter in _DELIMITERS)
    return len(bare) > 1 and any(len(found) == 1 and found != {0} for found in counts)


def _checked_header(names: list[str], line: int) -> list[str]:
    name, times = Counter(names).most_common(1)[0]
    if times > 1:
        raise BadRecordError(line, f"the header has {times} columns named {name!r}. Give each its own name")
    return names
