"""The work of one unit: read rows, score them, and write them as a part."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle.annotators.base import load_starter
from riffle.engine.rejects import Rejects
from riffle.engine.workspace import Workspace
from riffle.errors import RiffleError
from riffle.formats import fields
from riffle.formats.batch import Batch
from riffle.formats.json_parse import REPAIRS_OF_VALUES
from riffle.formats.parquet_write import PartWriter
from riffle.formats.pieces import Piece, largest_piece
from riffle.formats.reader import PieceReader
from riffle.stages.annotate.settings import AnnotateSettings

# A slow unit is scored in steps, which show progress and let the model work while the next is prepared.
_LEAST_STEPS = 4


def annotate_piece(piece: Piece, settings: AnnotateSettings, workspace: Workspace) -> dict[str, Any]:
    rejects = Rejects(workspace, piece.file, piece.index)
    reader = PieceReader(piece, workspace.advance, rejects)
    writer, part, part_bytes, total = None, piece.index, 0, 0
    for batch, texts in reader.documents(settings.text_field, of_chat=settings.of_chat):
        writer = writer or _part_writer(piece, part, settings, workspace)
        writer.write(_start(batch, texts, settings)())
        total, part_bytes = total + batch.rows.num_rows, part_bytes + batch.rows.nbytes
        if reader.is_sequential and part_bytes >= largest_piece():
            workspace.keep(writer.finish(), writer.rows)
            writer, part, part_bytes = None, part + 1, 0
    if writer:
        workspace.keep(writer.finish(), writer.rows)
    workspace.note_read(piece.file, reader.spans)
    return {"rows": total, "repairs": dict(reader.repairs), **_observed(settings), **rejects.finish()}


def annotate_rows(
    piece: Piece, rows: range, part: int, size: int, settings: AnnotateSettings, workspace: Workspace
) -> dict[str, Any]:
    """Of some rows of a piece, whose bad lines the count has dealt with. `size` is their share of the progress bar."""
    rejects = Rejects(workspace, piece.file, part, "-text")
    reader, writer = PieceReader(piece, reject=rejects), _part_writer(piece, part, settings, workspace)
    step = -(-len(rows) // _LEAST_STEPS)
    started = (
        _start(batch.part(at, at + step), texts[at : at + step], settings)
        for batch, texts in reader.documents(settings.text_field, rows=rows, of_chat=settings.of_chat)
        for at in range(0, len(batch), step)
    )
    for scored in _one_ahead(started):
        writer.write(scored)
        workspace.advance(size * scored.num_rows // len(rows))
    if writer.rows + rejects.rows != len(rows):
        raise piece.changed_since_counted()
    if writer.rows:
        workspace.keep(writer.finish(), writer.rows)
    if rejects.rows:  # So that the record names the file.
        workspace.note_read(piece.file, [])
    repairs = {kind: times for kind, times in reader.repairs.items() if kind in REPAIRS_OF_VALUES}
    return {"rows": writer.rows, "repairs": repairs, **_observed(settings), **rejects.finish()}


def _observed(settings: AnnotateSettings) -> dict[str, Any]:
    found = [read for annotator in settings.annotators for read in annotator.observed()]
    return {"observed": found} if found else {}


def _one_ahead(started: Iterable[Callable[[], pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Each batch is started before the one before it is waited for."""
    before = None
    for finish in started:
        if before:
            yield before()
        before = finish
    if before:
        yield before()


def _part_writer(piece: Piece, part: int, settings: AnnotateSettings, workspace: Workspace) -> PartWriter:
    return PartWriter(partial(workspace.create, f"{piece.file.folder}/part-{part:06}.parquet"), settings.notes())


def _start(batch: Batch, texts: pa.Array, settings: AnnotateSettings) -> Callable[[], pa.RecordBatch]:
    source = fields.flatten(batch) if settings.flatten else batch.rows
    if problem := clash(source.schema.names, settings.columns):
        first = pc.index(source.column(source.schema.names.index(problem[0])).is_valid(), True).as_py()
        raise batch.error(max(first, 0), problem[1])
    others = {name: fields.strings(batch, name) for name in settings.fields}
    wait = _placing_errors(batch, partial(load_starter(settings.annotators), texts, others))

    def finish() -> pa.RecordBatch:
        rows = source
        for field, column in _placing_errors(batch, wait):
            rows = rows.append_column(field, column)
        return rows

    return finish


def _placing_errors(batch: Batch, step: Callable[[], Any]) -> Any:
    try:
        return step()
    except RiffleError as error:
        raise batch.error(0, f"in the batch that begins here, {error}".rstrip(".")) from error


def clash(source: list[str], added: Collection[str]) -> tuple[str, str] | None:
    """The name that would stand twice, and what to tell the user."""
    seen: set[str] = set()
    for name in source:
        if name in added:
            remedy = "Give the annotator another `column` in a profile of your own"
            return name, f"already has a field {name!r}, which an annotator would overwrite. {remedy}"
        if name in seen:
            return name, f"--flatten would make two columns named {name!r}. Leave --flatten out"
        seen.add(name)
    return None
