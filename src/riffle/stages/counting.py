"""A first phase that counts and checks the rows of each piece, for stages that plan by rows."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from riffle.engine.records import Record
from riffle.engine.rejects import Rejects
from riffle.engine.stage import Phase, piece_unit
from riffle.engine.workspace import Workspace
from riffle.formats.pieces import Piece
from riffle.formats.reader import PieceReader


def count_phase(pieces: list[Piece]) -> Phase:
    """Each record has `rows` and `bytes`, and the checksum of what was read."""
    return Phase(name="count", units=lambda _: [piece_unit(piece, None, partial(_count, piece)) for piece in pieces])


def _count(piece: Piece, workspace: Workspace) -> dict[str, Any]:
    rejects = Rejects(workspace, piece.file, piece.index)
    reader = PieceReader(piece, workspace.advance, rejects)
    rows, size = reader.count()
    workspace.note_read(piece.file, reader.spans)
    # A footer does not show the bad rows that a later run may be asked to skip.
    unread = {"unread": True} if reader.is_columnar and not piece.file.reading.skip else {}
    return {"rows": rows, "bytes": size, "repairs": dict(reader.repairs)} | unread | reader.labels() | rejects.finish()


def agreed_labels(records: Iterable[Record]) -> dict[str, list[str]]:
    """By column, the names of its classes, where all inputs that name them agree."""
    found: dict[str, set[tuple[str, ...]]] = {}
    for record in records:
        for column, names in record.result.get("labels", {}).items():
            found.setdefault(column, set()).add(tuple(names))
    return {column: list(*names) for column, names in found.items() if len(names) == 1}
