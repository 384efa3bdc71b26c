"""Tell prose from JSON and tables, in a file whose name allows all three."""

import csv
import re

from riffle.formats.columns.names import loose_name

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*(?:"|\\?\Z)')
_OTHER_TOKENS = re.compile(rb"(?:[\s\[\]{}:,\d.eE+-]|true|false|null|NaN|Infinity)*")
_RECORD = re.compile(rb'\A\s*(\[\s*)?\{\s*("|\})|\A\s*\[\s*\]\s*\Z|[\r\n]\{"')
_FEWEST_ROWS = 3


def is_mostly_json(head: bytes) -> bool:
    """Bad lines do not make JSONL a text, nor does a snippet of JSON make a text JSON."""
    lines = [line for line in head.splitlines() if line.strip()] if _RECORD.search(head) else []
    sound = sum(bool(_OTHER_TOKENS.fullmatch(_STRING.sub(b"", line))) for line in lines)
    # In JSONL, quotes and numbers alone are no line.
    has_keys = re.search(rb'"\s*:|\A[\s\[\]{}]*\Z', head)
    return bool(lines and has_keys) and 2 * sound >= len(lines)


def is_plainly_table(head: bytes, *, is_whole: bool) -> bool:
    """Of one whose first line may name columns: whether one is `text`, or else several rows all fit them."""
    lines = head.decode(errors="replace").splitlines(keepends=True)
    if lines[0].startswith("sep="):
        return True
    try:
        names, *rows = filter(None, csv.reader(lines, delimiter=max(",;\t", key=lines[0].count)))
    except csv.Error:
        return False
    rows = rows if is_whole else rows[:-1]
    return "text" in map(loose_name, names) or (len(rows) >= _FEWEST_ROWS and {*map(len, rows)} == {len(names)})
