"""Read a piece's rows as they are stored, each with its number and its text."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.batch import Batch
from riffle.formats.faults import Reject
from riffle.formats.fields import find_texts
from riffle.formats.json_parse import JsonParser
from riffle.formats.lines import Lines
from riffle.formats.names import holders
from riffle.formats.reader import PieceReader

Rows = Lines | Batch


def read_documents(
    reader: PieceReader, text_field: str, reject: Reject, *, only_texts: bool = False
) -> Iterator[tuple[Rows, pa.Array]]:
    """The rows and texts of `PieceReader.documents`. With `only_texts`, Parquet rows may lack other columns."""
    if reader.is_columnar:
        yield from reader.documents(text_field, holders(text_field) if only_texts else None)
        return
    from riffle.formats.json_texts import texts_under  # Loads numba, which a run with nothing to do is spared.

    # The lines are passed on as they are, so what the parser repairs is not a repair of the output.
    parser = JsonParser(Counter())
    for lines in read_lines(reader):
        if (texts := texts_under(text_field, lines)) is not None:
            yield lines, texts
            continue
        for parsed, part in parser.parse(lines):
            texts, bad = find_texts(Batch(parsed, part.error), text_field, reject)
            if len(texts):
                yield part.without(set(bad)) if bad else part, texts


def read_lines(reader: PieceReader) -> Iterator[Lines]:
    from riffle.formats.line_ends import control_bytes  # Loads numba.

    return reader.lines(scan=control_bytes)


def numbers_of(rows: Rows) -> NDArray[np.int64]:
    """Of a line: its number in its piece. Of a row of Parquet: its number in its file."""
    assert rows.numbers is not None
    return rows.numbers
