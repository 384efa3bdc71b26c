"""`riffle bucket`: sort rows into categories by their quality scores, and keep a choice of their columns."""

import json
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Unpack

from riffle.annotators import quality
from riffle.annotators.thresholds import Thresholds
from riffle.commands.peeking import peek_files
from riffle.engine.call import Call, QueuedPhase
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.loop import Loop
from riffle.engine.options import Running
from riffle.engine.records import Record
from riffle.engine.stage import Forecast, Phase, Stage, piece_unit
from riffle.engine.steps import Change, Context, RowFunction
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.engine.workspace import Workspace
from riffle.errors import DataError, RefusedError, explaining_os_errors
from riffle.formats.batch import Batch, columns_of, named
from riffle.formats.columns import fields
from riffle.formats.columns.names import holders
from riffle.formats.columns.schema import is_json
from riffle.formats.files.discovery import Input
from riffle.formats.files.estimate import Volume
from riffle.formats.files.opening import open_input
from riffle.formats.files.pieces import Piece, split
from riffle.formats.parquet.write import SHARE_OF_JSONL, PartWriter
from riffle.formats.reader import PieceReader, View
from riffle.steps.bucket import Sort, bucket_columns, require_own_buckets
from riffle.storage.identity import hash_value

# Parts that `annotate` wrote stay whole, so that five categories do not become many more files.
_PIECE_BYTES = 128 << 20

Selection = str | tuple[str, ...]
""""all", "training", or names."""

TRAINING_SCORES = ("fineweb_edu_classifier_score", "fasttext_eli5_score", "fasttext_preselect_score")

# The schema that pretraining-data-toolkit hands to trainers, up to its bucket columns.
_TRAINING = {
    "text": pa.string(),
    "subset": pa.string(),
    "FormatClassifier": pa.int64(),
    "TopicClassifier": pa.int64(),
    **dict.fromkeys(TRAINING_SCORES, pa.float64()),
    "jais_token_count": pa.int64(),
    "meta.token_count": pa.int64(),
    "meta.lang": pa.string(),
    "meta.lang_score": pa.float64(),
}

BUCKET_PHASES = [QueuedPhase("bucket", "bucket")]


@explaining_os_errors()
def bucket(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    thresholds: str | os.PathLike[str] | None = None,
    columns: str | Sequence[str] = "all",
    **running: Unpack[Running],
) -> Summary:
    """Write each row to `output/CATEGORY/part-*.parquet`, by the best of its quality scores.

    `thresholds` is a JSON file, as `calibrate` writes it. `columns` is "all", "training" or names.
    """
    call, options = Call.writing("bucket", locals(), output)
    given = {} if thresholds is None else quality.read_thresholds(thresholds)
    selection = parse_selection(columns)

    def lead(executor: Executor) -> Summary:
        stage = bucket_stage(open_input(input, options.reading), given, selection, executor)
        return Job(stage, call.output, executor).run()

    return launch(call.with_planned({"--thresholds": given}), options, BUCKET_PHASES, lead)


@dataclass(frozen=True, kw_only=True)
class BucketSettings(Sort):
    """The step, with the choice of columns. Its thresholds are of the scores that the input has."""

    other_scores: frozenset[str]
    """Scores that have cuts, but that the start of no file showed."""
    selection: Selection

    def describe(self) -> dict[str, Any]:
        return {
            "--columns": self.selection,
            **{f"thresholds of {score}": cuts for score, cuts in self.thresholds.items()},
        }

    def load(self, context: Context) -> RowFunction:
        return self._sort_and_select

    def _sort_and_select(self, batch: Batch) -> Change:
        names = batch.rows.schema.names
        if problem := column_clash(names, self.thresholds, self.selection):
            raise batch.error(0, f"a row here or soon after {problem}")
        if late := sorted(self.other_scores.intersection(names)):
            problem = f"the score {late[0]!r} first appears here or soon after, too late to be planned for"
            raise batch.error(0, f"{problem}. Give it in the file's first line too, if only as null")
        own = {column[0].name: column for column in self.sort(batch).columns}
        added = _added_columns(self.thresholds, self.selection)
        buckets = [own.get(name) or named(name, np.zeros(len(batch), np.int32)) for name in added]
        return Change([*columns_of(select(batch, self.selection, added)), *buckets], replaces_all=True)


def _added_columns(scores: Iterable[str], selection: Selection) -> list[str]:
    return list(bucket_columns(TRAINING_SCORES if selection == "training" else scores))


def column_clash(names: Collection[str], scores: Iterable[str], selection: Selection) -> str | None:
    name = next((name for name in _added_columns(scores, selection) if name in names), None)
    if name is None or selection != "all":
        return None
    return f"already has a field {name!r}, which bucketing would overwrite. Choose the fields to keep with --columns"


def choose_scores(known: Iterable[str], given: Collection[str], present: Collection[str]) -> list[str]:
    """The quality scores among those columns. Refuses if there is nothing to sort by."""
    scores = [score for score in known if score in present]
    if given and not any(score in present for score in given):
        raise RefusedError(
            f"--thresholds has cuts for {fields.list_names(list(given))}, but the columns are "
            f"{fields.list_names(list(present))}. Make a file for these with `riffle calibrate`."
        )
    if not scores:
        raise RefusedError(
            f"There is no quality score among the columns {fields.list_names(list(present))}. Annotate with a "
            "profile that has `thresholds`, or give cuts for one of these with --thresholds."
        )
    require_own_buckets(scores)
    return scores


def bucket_stage(
    source: Input, given: dict[str, Thresholds], selection: Selection, executor: Executor, *, only_given: bool = False
) -> Stage:
    peeks = [(file, peeked) for file, peeked in peek_files(source.files, executor) if len(peeked.schema)]
    known = {s: cuts for s, cuts in quality.known_thresholds(peeks, given).items() if s in given or not only_given}
    present = dict.fromkeys(name for _, peeked in peeks for name in fields.names_within(peeked.schema))
    scores = choose_scores(known, given, present) if peeks else []
    for file, peeked in peeks:
        if problem := column_clash(peeked.schema.names, scores, selection):
            raise RefusedError(f"{file.path}: {problem}.")
        if peeked.is_complete and not set(scores).intersection(fields.names_within(peeked.schema)):
            raise RefusedError(_unscored(file.path, scores))
    if peeks and all(peeked.is_complete for _, peeked in peeks):
        _check_selection(
            selection,
            [*(name for _, peeked in peeks for name in peeked.schema.names), *_added_columns(scores, selection)],
        )

    settings = BucketSettings(
        thresholds={score: known[score][0] for score in scores},
        other_scores=frozenset(known) - set(scores),
        selection=selection,
    )
    return settled_stage(source, settings, {score: known[score][1] for score in scores})


def settled_stage(source: Input, settings: BucketSettings, origins: dict[str, str]) -> Stage:
    """`origins` says where the cuts of each score came from."""
    identity = hash_value([settings.describe(), quality.ALL_CATEGORIES])
    pieces = split(source.files, _PIECE_BYTES)
    units = [piece_unit(piece, identity, partial(_bucket_piece, piece, settings)) for piece in pieces]
    return Stage(
        name="bucket",
        input=source,
        settings=settings.describe(),
        phases=[Phase(name="bucket", units=lambda _: units)],
        summarize=lambda records: {**_summarize(records["bucket"]), "scores": origins},
        forecast=partial(forecast_bucket, len(pieces)),
    )


def forecast_bucket(pieces: int, volume: Volume) -> Forecast:
    return Forecast(units=pieces, files=pieces * len(quality.CATEGORIES), bytes=int(volume.bytes * SHARE_OF_JSONL))


def _unscored(place: object, scores: Iterable[str]) -> str:
    return (
        f"{place} has none of the scores {fields.list_names(list(scores))}, so none of its rows could be ranked. "
        "Annotate it first, or leave it out."
    )


def _summarize(records: list[Record]) -> dict[str, Any]:
    rows: Counter[str] = Counter()
    for file in (file for record in records for file in record.written):
        rows[file.name.partition("/")[0]] += file.rows
    return {
        **count_rows(records, records),
        "categories": {name: rows[name] for name in quality.ALL_CATEGORIES if rows[name] or name != quality.UNSCORED},
        "repairs": count_repairs(records),
    }


def _bucket_piece(piece: Piece, settings: BucketSettings, workspace: Workspace) -> dict[str, Any]:
    # Named after its source rather than numbered, so that a new input file renames nothing.
    part = f"part-{hash_value(piece.file.name)[:16]}-{piece.index:06}.parquet"
    loop, notes = Loop(workspace, [settings]), {"thresholds": settings.thresholds, **PieceReader(piece).labels()}
    writers = {n: PartWriter(partial(workspace.create, f"{n}/{part}"), notes) for n in quality.ALL_CATEGORIES}
    seen = set[str]()

    def noting_columns(batch: Batch) -> Batch:
        seen.update(batch.rows.schema.names)
        return batch

    view = View("text" if settings.selection == "training" else None)
    for batch in loop.through(map(noting_columns, loop.read([piece], view))):
        for name, writer in writers.items():
            writer.write(batch.rows.take(pc.indices_nonzero(pc.equal(batch.rows.column("quality_category"), name))))
    if loop.rows_read and seen.isdisjoint(holders(*settings.thresholds)):
        raise DataError(_unscored(piece.label, settings.thresholds), str(piece.file.path))
    for writer in writers.values():
        if writer.rows:
            workspace.keep(writer.finish(), writer.rows)
    return loop.result()


def parse_selection(columns: str | Sequence[str]) -> Selection:
    if isinstance(columns, str) and columns in ("all", "training"):
        return columns
    names = [name.strip() for name in columns.split(",")] if isinstance(columns, str) else list(columns)
    if not names or not all(names):
        raise RefusedError(f"--columns must be all, training or names with commas between, not {columns!r}.")
    return tuple(dict.fromkeys(names))


def _check_selection(selection: Selection, present: Collection[str]) -> None:
    unknown = [] if isinstance(selection, str) else [name for name in selection if name not in present]
    if unknown:
        raise RefusedError(
            f"--columns names {unknown[0]!r}, which no input file has. They have {fields.list_names(list(present))}."
        )


def select(batch: Batch, selection: Selection, added: Collection[str]) -> pa.RecordBatch:
    rows = batch.rows
    if selection == "all":
        return rows
    if selection == "training":
        return pa.RecordBatch.from_pydict({name: _training_column(batch, name) for name in _TRAINING})
    # Naming a column that `bucket` adds asks for the new one.
    return rows.select([name for name in selection if name in rows.schema.names and name not in added])


def _training_column(batch: Batch, name: str) -> pa.Array:
    if name == "text":  # Nulls in its place would drop every document without a word.
        return fields.texts(batch, name).cast(pa.string())
    field = batch.rows.schema.field(name) if name in batch.rows.schema.names else None
    if name in ("subset", "meta.lang") and field and (is_json(field) or pa.types.is_nested(field.type)):
        column = _spelled(field, batch.rows.column(name))
    else:
        column = fields.cast(batch, name, _TRAINING[name])
    return column.fill_null("unknown") if name == "subset" else column


def _spelled(field: pa.Field, column: pa.Array) -> pa.Array:
    """Strings as they are, and other values as JSON. Corpora give a language as a string here and a list there."""
    from riffle.formats.jsonl.encode import encode_values  # Loads numba, which other columns do not need.

    texts = encode_values(field, column).to_pylist()
    return pa.array([json.loads(text) if text and text.startswith('"') else text for text in texts], pa.string())
