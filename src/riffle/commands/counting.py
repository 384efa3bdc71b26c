"""A first phase that counts and checks the rows of each piece, for commands that plan by rows."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from riffle.engine.loop import Loop
from riffle.engine.records import Record
from riffle.engine.stage import Phase, piece_unit
from riffle.engine.workspace import Workspace
from riffle.formats.columns.hashes import held_rows
from riffle.formats.files.pieces import Piece
from riffle.formats.reader import View


def count_phase(pieces: list[Piece], holdout: float | None = None, text_field: str = "", identity: Any = None) -> Phase:
    """Each record has `rows` and `bytes`, and the checksum of what was read. With `holdout`, `held` of those rows."""
    units = [piece_unit(piece, identity, partial(_count, piece, holdout, text_field)) for piece in pieces]
    return Phase(name="count", units=lambda _: units)


def _count(piece: Piece, holdout: float | None, text_field: str, workspace: Workspace) -> dict[str, Any]:
    loop = Loop(workspace)
    counts = {"bytes": 0, "held": 0} if holdout else {"bytes": loop.count(piece)}
    for batch in loop.read([piece], View(text_field, as_stored=True)) if holdout else ():
        counts["bytes"] += batch.rows.nbytes if batch.lines is None else len(batch.lines.data)
        counts["held"] += int(held_rows(batch.texts, holdout).sum())
    return loop.result() | counts | loop.reader.labels()


def agreed_labels(records: Iterable[Record]) -> dict[str, list[str]]:
    """By column, the names of its classes, where all inputs that name them agree."""
    found: dict[str, set[tuple[str, ...]]] = {}
    for record in records:
        for column, names in record.result.get("labels", {}).items():
            found.setdefault(column, set()).add(tuple(names))
    return {column: list(*names) for column, names in found.items() if len(names) == 1}
