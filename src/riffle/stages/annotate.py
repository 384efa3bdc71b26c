"""Add the columns of a profile to every document, as Parquet."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle.annotators.base import Annotator, load_scorer
from riffle.annotators.profile import load_profile
from riffle.engine.job import Job
from riffle.engine.options import DEFAULT_MEMORY, Options
from riffle.engine.stage import Phase, Stage, piece_unit
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.engine.workspace import Workspace
from riffle.errors import DataError, RefusedError, RiffleError
from riffle.formats import fields
from riffle.formats.discovery import Input, find_input, is_passed_over
from riffle.formats.parquet_write import PartWriter
from riffle.formats.pieces import PIECE_BYTES, Piece, largest_piece, split
from riffle.formats.reader import Batch, PieceReader, peek_all
from riffle.storage.identity import hash_value

_SLOW_PIECE_BYTES = PIECE_BYTES // 8


def annotate(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    profile: str | os.PathLike[str] = "lite",
    tokenizer: str | os.PathLike[str] | None = None,
    text_field: str = "text",
    flatten: bool = False,
    workers: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: str = "local",
    update: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> Summary:
    """Write each input file's rows, with the profile's columns added, to `output/NAME/part-NNNNNN.parquet`.

    `profile` is "lite", "fast" or a TOML file. `tokenizer`, a Hub id or a path, adds a token count.
    """
    options = Options.checked(workers, memory, executor, update, dry_run, progress)
    source = find_input(input)
    if taken := next((file.name for file in source.files if Path(output, file.name).is_file()), None):
        raise RefusedError(f"{Path(output, taken)} is a file, but its parts need that name. Choose another output.")
    settings = AnnotateSettings(load_profile(profile, tokenizer), text_field, flatten)
    return Job(annotate_stage(source, settings, peek_columns(source, settings)), Path(output), options).run()


@dataclass(frozen=True)
class AnnotateSettings:
    annotators: tuple[Annotator, ...]
    text_field: str
    flatten: bool

    @property
    def columns(self) -> list[str]:
        return [annotator.column for annotator in self.annotators]

    def describe(self) -> dict[str, Any]:
        return {
            "--text-field": self.text_field,
            "--flatten": self.flatten,
            "columns": self.columns,
            **{f"annotator {a.column}": {**a.describe(), "thresholds": a.thresholds} for a in self.annotators},
        }

    def notes(self) -> dict[str, Any]:
        """Stored in each part, so that the cuts go wherever the scores do."""
        thresholds = {a.column: a.thresholds for a in self.annotators if a.thresholds}
        return {"annotated": self.columns, "thresholds": thresholds}

    def source_columns(self, schema: pa.Schema) -> list[str]:
        return [part.name for field in schema for part in (fields.flattened(field) if self.flatten else [field])]


def peek_columns(source: Input, settings: AnnotateSettings) -> dict[Path, list[str]]:
    """The columns that the start of each file shows."""
    peeks = peek_all(source.files, skip_unreadable=True)
    return {file.path: settings.source_columns(peeked.schema) for file, peeked in peeks}


def annotate_stage(source: Input, settings: AnnotateSettings, peeked: dict[Path, list[str]]) -> Stage:
    for path, names in peeked.items():
        if problem := _clash(names, settings.columns):
            raise RefusedError(f"{path}: {problem[1]}.")

    # Caught here, a mistyped --text-field cannot make --update delete finished work.
    tops = {name.partition(".")[0] for names in peeked.values() for name in names}
    if tops and settings.text_field.partition(".")[0] not in tops:
        path, names = next((path, names) for path, names in peeked.items() if names)
        raise DataError(f"{path}, from its first row: {fields.no_text_field(settings.text_field, names)}.", str(path))

    slow = any(annotator.is_slow for annotator in settings.annotators)
    pieces = split(source.files, _SLOW_PIECE_BYTES if slow else PIECE_BYTES)
    identity = hash_value(settings.describe())
    units = [piece_unit(piece, identity, partial(_annotate_piece, piece, settings)) for piece in pieces]
    return Stage(
        name="annotate",
        input=source,
        settings=settings.describe(),
        phases=[Phase(name="annotate", units=lambda _: units)],
        summarize=lambda records: {
            **count_rows(records["annotate"], records["annotate"]),
            "columns": settings.columns,
            "repairs": count_repairs(records["annotate"]),
        },
        warm_up=lambda: load_scorer(settings.annotators)(pa.array(["warm up"], pa.large_string())),
        runs_user_code=any(annotator.runs_user_code for annotator in settings.annotators),
    )


def _clash(source: list[str], added: Collection[str]) -> tuple[str, str] | None:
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


def _annotate_piece(piece: Piece, settings: AnnotateSettings, workspace: Workspace) -> dict[str, Any]:
    # A name that a search passes over would hide these rows from the next stage.
    folder = "/".join(f"_{part}" if is_passed_over(part) else part for part in piece.file.name.split("/"))
    reader = PieceReader(piece, workspace.advance)
    writer, part, part_bytes, rows = None, piece.index, 0, 0
    for batch in reader.batches():
        writer = writer or PartWriter(partial(workspace.create, f"{folder}/part-{part:06}.parquet"), settings.notes())
        writer.write(_annotated(batch, settings))
        rows, part_bytes = rows + batch.rows.num_rows, part_bytes + batch.rows.nbytes
        if reader.is_sequential and part_bytes >= largest_piece():
            workspace.keep(writer.finish(), writer.rows)
            writer, part, part_bytes = None, part + 1, 0
    if writer:
        workspace.keep(writer.finish(), writer.rows)
    workspace.note_read(piece.file, reader.spans)
    return {"rows": rows, "repairs": dict(reader.repairs)}


def _annotated(batch: Batch, settings: AnnotateSettings) -> pa.RecordBatch:
    texts = fields.texts(batch, settings.text_field)
    rows = fields.flatten(batch) if settings.flatten else batch.rows
    if problem := _clash(rows.schema.names, settings.columns):
        first = pc.index(rows.column(rows.schema.names.index(problem[0])).is_valid(), True).as_py()
        raise batch.error(max(first, 0), problem[1])
    try:
        columns = load_scorer(settings.annotators)(texts)
    except RiffleError as error:
        raise batch.error(0, f"in the batch that begins here, {error}".rstrip(".")) from error
    for field, column in columns:
        rows = rows.append_column(field, column)
    return rows
