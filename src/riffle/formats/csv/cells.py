"""`csv.reader`, which before Python 3.11 refuses a NUL."""

import csv
import sys
from collections.abc import Iterable, Iterator
from typing import Any

# Decoded text never holds it: bad bytes become other surrogates.
_FOR_NUL = "\ud800"


def read_cells(lines: Iterable[str], **options: Any) -> Iterator[list[str]]:
    """The cells of each row. Reading can go on after a `csv.Error`."""
    if sys.version_info >= (3, 11):
        return csv.reader(lines, **options)
    rows = csv.reader((line.replace("\0", _FOR_NUL) for line in lines), **options)
    # A generator would end at the first error.
    return map(lambda cells: [cell.replace(_FOR_NUL, "\0") for cell in cells], rows)  # noqa: C417
