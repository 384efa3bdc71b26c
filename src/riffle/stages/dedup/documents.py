"""Read a piece's rows as they are stored, each with its number and the bytes of its text."""

from collections.abc import Iterator
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.batch import Batch
from riffle.formats.faults import Reject
from riffle.formats.fields import find_texts
from riffle.formats.json_parse import JsonParser
from riffle.formats.lines import Lines
from riffle.formats.nesting import crowded_lines
from riffle.formats.reader import PieceReader

Rows = Lines | Batch


def read_documents(
    reader: PieceReader, text_field: str, reject: Reject, *, only_texts: bool = False
) -> Iterator[tuple[Rows, list[bytes]]]:
    """The rows and texts of `PieceReader.documents`. With `only_texts`, Parquet rows may lack other columns."""
    if reader.is_parquet:
        columns = [text_field, text_field.partition(".")[0]] if only_texts else None
        yield from ((batch, _as_bytes(texts)) for batch, texts in reader.documents(text_field, columns))
        return
    # The lines are passed on as they are, so what the parser repairs is not a repair of the output.
    parser, plain = JsonParser(reader.repairs.copy()), _PlainTexts(text_field)
    for lines in reader.lines():
        if (texts := plain.of(lines)) is not None:
            yield lines, texts
            continue
        for parsed, part in parser.parse(lines):
            found, bad = find_texts(Batch(parsed, part.error), text_field, reject)
            if len(found):
                yield part.without(set(bad)) if bad else part, _as_bytes(found)


def numbers_of(rows: Rows) -> NDArray[np.int64]:
    """Of a line: its number in its piece. Of a row of Parquet: its number in its file."""
    assert rows.numbers is not None
    return rows.numbers


def _as_bytes(texts: pa.Array) -> list[bytes]:
    return texts.view(pa.large_binary()).to_pylist()


class _PlainTexts:
    """The usual case, in which each line has a string under that very key. No other value is decoded."""

    def __init__(self, key: str) -> None:
        self._decode = None
        if key.isidentifier():
            row = msgspec.defstruct("Row", [("text", str)], rename={"text": key}, gc=False)
            self._decode = msgspec.json.Decoder(row).decode_lines

    def of(self, lines: Lines) -> list[bytes] | None:
        """None if a line needs a closer look."""
        if self._decode is None or not lines.are_braced():
            return None
        try:
            rows = self._decode(lines.data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None
        if len(rows) != len(lines) or not lines.are_utf8() or crowded_lines(lines.data, lines.offsets):
            return None
        return list(map(str.encode, map(attrgetter("text"), rows)))
