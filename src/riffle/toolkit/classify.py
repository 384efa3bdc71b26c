"""`annotate.classify`: `bucket`, with the toolkit's three scores and its training schema."""

import json
import os
from pathlib import Path

from typing_extensions import Unpack

from riffle.annotators.profile import built_in_thresholds
from riffle.annotators.thresholds import Thresholds, checked_thresholds
from riffle.commands.bucket import BUCKET_PHASES, TRAINING_SCORES, BucketSettings, settled_stage
from riffle.commands.peeking import peek_files
from riffle.engine.call import Call
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.summary import Summary
from riffle.errors import RefusedError
from riffle.formats.columns.fields import list_names
from riffle.formats.columns.names import spellings
from riffle.formats.files.discovery import Input
from riffle.storage.places import on_disk
from riffle.toolkit.inputs import find_parquet, hidden_notes, require_same_corpus


def classify(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    breaks_dir: str | os.PathLike[str] | None = None,
    **running: Unpack[Running],
) -> Summary:
    """Write the rows of the Parquet files in `input` to `output/CATEGORY/part-*.parquet`."""
    call = Call.of("classify", locals(), on_disk(output, "The output"))
    options = Options.checked(**running, _keep_going=True)
    cuts = {s: built_in_thresholds()[s] if breaks_dir is None else _read_breaks(breaks_dir, s) for s in TRAINING_SCORES}
    settings = BucketSettings(thresholds=cuts, other_scores=frozenset(), selection="training")
    origins = dict.fromkeys(cuts, "built in" if breaks_dir is None else "--breaks-dir")

    def lead(executor: Executor) -> Summary:
        source = find_parquet(input)
        job = Job(settled_stage(source, settings, origins), call.output, executor, update=True)
        if not options.update:
            require_same_corpus(source, call.output, job.changes)
        notes = [*_absences(source, executor), *hidden_notes(source)]
        return Summary(job.run(), notes=notes)

    return launch(call, options, BUCKET_PHASES, lead)


def _read_breaks(folder: str | os.PathLike[str], score: str) -> Thresholds:
    path = Path(folder, f"breaks_{score.removesuffix('_score')}.json")
    try:
        return checked_thresholds(json.loads(path.read_bytes()), f"{path}: the breaks")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise RefusedError(f"Cannot read {path} ({cause}). It must be a JSON list of 19 increasing numbers.") from error


def _absences(source: Input, executor: Executor) -> list[str]:
    """Notes on single scores. A file that would give no usable row is refused."""
    peeks = [(file, peeked.schema.names) for file, peeked in peek_files(source.files, executor, skip_unreadable=True)]
    for file, names in peeks:
        if not spellings("text", names):
            raise RefusedError(f"{file.path} has no column 'text', only {list_names(names)}. Rename the one that is.")
        if set(names).isdisjoint(TRAINING_SCORES):
            raise RefusedError(f"{file.path} has none of the scores {list_names([*TRAINING_SCORES])}. Annotate it.")
    lacking = {name: [file for file, names in peeks if name not in names] for name in TRAINING_SCORES}
    return [
        f"{name!r} is absent from {len(files):,} of the files, such as {files[0].path}, and there counts as bucket 0."
        for name, files in lacking.items()
        if files
    ]
