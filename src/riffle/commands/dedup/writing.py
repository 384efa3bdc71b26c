"""The third phase: write a piece's first rows as parts, and its repeats to `_dropped/`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from riffle.commands.parts import LineParts, write_parts
from riffle.engine.loop import Loop
from riffle.engine.workspace import Workspace
from riffle.escaping import as_utf8
from riffle.formats.batch import Batch
from riffle.formats.files.pieces import Piece
from riffle.formats.parquet.write import PartWriter
from riffle.formats.reader import PieceReader, View, as_lines
from riffle.kernels.buffers import value_bytes
from riffle.steps.dedup.signatures import Sign
from riffle.steps.dedup.verdicts import DropRepeats, Matches, digits
from riffle.storage.atomic import PendingFile
from riffle.storage.identity import hash_value


def spell_place(prefix: str, file: str, place: str) -> bytes:
    """The JSON of a file and a place, as `_rejected/` has them, up to the number that ends the place."""
    name = as_utf8(file)
    return msgspec.json.encode({f"{prefix}file": name, f"{prefix}place": f"{place} "})[1:-2]


@dataclass(frozen=True, kw_only=True)
class Write:
    piece: Piece
    rows: range
    """Their indices in the whole input."""
    lines_before: int
    records_before: int
    is_parquet: bool
    has_bad_rows: bool
    text_field: str
    matches: Matches

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        dropped, piece = _Dropped(workspace, self), self.piece
        loop = Loop(workspace, [DropRepeats(matches=self.matches)], rows=self.rows, dropped=dropped.write)
        is_near = self.matches.likeness.is_near
        # The first phase has set bad rows aside, but only parsing finds them again.
        view = View(self.text_field if self.has_bad_rows or is_near else None, as_stored=True)
        batches = loop.through(loop.read_again(piece if self.has_bad_rows else _unchecked(piece), view, len(self.rows)))
        batches = self._signed(batches, workspace) if is_near else batches
        if self.is_parquet:
            notes = PieceReader(piece).peek().notes
            write_parts(batches, workspace, piece, "parquet", lambda create: PartWriter(create, notes))
        else:
            write_parts(batches, workspace, piece, "jsonl", LineParts)
        return dropped.finish()

    def _signed(self, batches: Iterable[Batch], workspace: Workspace) -> Iterator[Batch]:
        """For a later build's `against`."""
        keeper = Sign(likeness=self.matches.likeness).keeper(workspace, hash_value(self.piece.identity))
        name = pa.scalar(as_utf8(self.piece.file.name), pa.large_string())
        for batch in batches:
            keeper.add(batch, pa.repeat(name, len(batch)), batch.places["record"] + self.records_before)
            yield batch
        keeper.finish()


def _unchecked(piece: Piece) -> Piece:
    """Lines are parsed on reading only where bad ones are to be skipped."""
    return replace(piece, file=replace(piece.file, reading=replace(piece.file.reading, skip=False)))


class _Dropped:
    def __init__(self, workspace: Workspace, unit: Write) -> None:
        self._workspace, self._unit = workspace, unit
        self._opening = b"{" + spell_place("", unit.piece.file.name, PieceReader(unit.piece).place)
        self._file: PendingFile | None = None
        self._rows = 0
        self._repairs: Counter[str] = Counter()

    def write(self, batch: Batch, steps: pa.Array, reasons: pa.Array, kept_places: Any) -> None:
        piece = self._unit.piece
        name = f"_dropped/{piece.file.folder}/part-{piece.index:06}.jsonl"
        self._file = self._file or self._workspace.create_aside(name)
        cells = [
            *(self._opening, digits(batch.places["line"] + self._unit.lines_before), b'",'),
            *(kept_places.view(pa.large_binary()), b'","row":'),
            *(pc.binary_slice(as_lines(batch, self._repairs), 0, -1), b"}\n"),
        ]
        typed = (pa.scalar(cell, pa.large_binary()) if isinstance(cell, bytes) else cell for cell in (*cells, b""))
        self._file.write(value_bytes(pc.binary_join_element_wise(*typed))[0].data)
        self._rows += len(batch)

    def finish(self) -> dict[str, Any]:
        if self._file:
            self._workspace.keep(self._file, self._rows)
        return {"dropped": self._rows, "repairs": dict(self._repairs)}
