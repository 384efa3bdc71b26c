"""Take each quality score's thresholds from a corpus."""

import dataclasses
import json
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from riffle.annotators.profile import built_in_thresholds
from riffle.commands.lone_file import call_for, open_finished, preview, require_place, write_once
from riffle.commands.peeking import peek_files
from riffle.engine.call import QueuedPhase
from riffle.engine.executors.base import Executor, Task, Work
from riffle.engine.job import pause_before
from riffle.engine.launch import launch
from riffle.engine.options import Running
from riffle.engine.summary import Summary
from riffle.errors import DataError, RefusedError, explaining_os_errors
from riffle.formats.batch import Batch
from riffle.formats.columns import fields
from riffle.formats.columns.names import holders
from riffle.formats.files.discovery import Input
from riffle.formats.files.pieces import Piece, split
from riffle.formats.reader import PieceReader, View
from riffle.steps.bucket import cuts_found, search_for_cuts
from riffle.steps.quantiles import Histogram, Search, sortable
from riffle.storage.places import Place

CALIBRATE_PHASES = [QueuedPhase("calibrate", "calibrate")]

_Observed = tuple[Counter[str], dict[str, Histogram]]
"""The rows read and rejected, and a histogram for each score."""


@explaining_os_errors()
def calibrate(
    input: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    weight: str = "rows",
    scores: str | Sequence[str] | None = None,
    **running: Unpack[Running],
) -> Summary:
    """Write to `file` the cuts that put 5% of the rows, or of the column `weight`, in each bucket.

    They are exact quantiles of the finite scores. `scores` names the columns; by default they are the
    quality scores: those that have thresholds already.
    """
    call, options = call_for("calibrate", locals(), file)

    def lead(executor: Executor) -> Summary:
        source = open_finished(input, options)
        return calibrate_input(source, call.output, weight, scores, executor, replace=options.update)

    return launch(call, options, CALIBRATE_PHASES, lead)


def calibrate_input(
    source: Input,
    target: Place,
    weight: str,
    scores: str | Sequence[str] | None,
    executor: Executor,
    *,
    replace: bool,
    guard: Callable[[], None] = lambda: None,
) -> Summary:
    started = time.monotonic()
    require_place(target, source)
    names = _choose_scores(source, scores, weight, executor)
    pieces = split(source.files)
    summary = partial(Summary.of, "calibrate", source, target, started, weight=weight)
    if executor.options.dry_run:
        return summary(**preview("calibrate", len(pieces)))

    pause_before(CALIBRATE_PHASES[0], len(pieces), executor.options)
    searches = dict.fromkeys(names, search_for_cuts(1))
    rows, passes = Counter[str](), 0
    while open_searches := {name: search for name, search in searches.items() if not search.is_done}:
        passes += 1
        rows, histograms = _observe_all(
            pieces, open_searches, weight, executor, Work(f"calibrate: pass {passes}", [], output=str(target))
        )
        for name, histogram in histograms.items():
            if not len(histogram.bins):
                raise DataError(
                    f"No row of {source.root} has a finite {name!r} and a weight above 0. Annotate it first, "
                    "with a model for its language: lite-v1 scores only English."
                )
            searches[name] = searches[name].narrow(histogram)

    thresholds = {name: cuts_found(search)[0] or [] for name, search in searches.items()}
    guard()
    _write(target, thresholds, replace)
    return summary(units_run=passes * len(pieces), rows_in=rows.total(), **rows, thresholds=thresholds)


def scores_to_calibrate(
    scores: str | Sequence[str] | None, present: Collection[str], known: Collection[str], added: Collection[str]
) -> list[str]:
    """`known` are quality scores, and `added` the columns of annotators."""
    if scores is not None:
        return [name.strip() for name in scores.split(",")] if isinstance(scores, str) else list(scores)
    names = [name for name in present if name in known]
    if doubtful := [name for name in present if name in added and name.endswith("_score") and name not in known]:
        raise RefusedError(
            f"Cannot tell whether a high {doubtful[0]!r} means high quality. Name the scores that do with --scores, "
            f"out of {', '.join([*names, *doubtful])}."
        )
    return names


def _choose_scores(source: Input, scores: str | Sequence[str] | None, weight: str, executor: Executor) -> list[str]:
    present: dict[str, None] = {}
    known, added = set(built_in_thresholds()), set[str]()
    for _, peeked in peek_files(source.files, executor):
        present |= dict.fromkeys(fields.names_within(peeked.schema))
        known.update(peeked.notes.get("thresholds", ()))
        added.update(peeked.notes.get("annotated", ()))
    names = scores_to_calibrate(scores, present, known, added)
    listed = f"The columns are {fields.list_names(list(present))}."
    if not names:
        raise RefusedError(f"Found no quality score. {listed} Run `riffle annotate` first, or name one with --scores.")
    for option, name in [*(("--scores", name) for name in names), ("--weight", weight)]:
        if name not in present and (option, name) != ("--weight", "rows"):
            raise RefusedError(f"{option} names {name!r}, which no input file has. {listed}")
    return names


def _observe_all(
    pieces: list[Piece],
    searches: dict[str, Search],
    weight: str,
    executor: Executor,
    work: Work[_Observed],
) -> _Observed:
    rows, totals = Counter[str](), dict.fromkeys(searches, Histogram.empty())
    tasks = [Task(piece.label, piece.size, partial(_observe, piece, searches, weight)) for piece in pieces]
    # In the order of the pieces, so that sums of floats do not depend on the workers.
    for found, histograms in executor.map(dataclasses.replace(work, tasks=tasks)):
        rows, totals = rows + found, {name: totals[name] + histograms[name] for name in totals}
    return rows, totals


def _observe(piece: Piece, searches: dict[str, Search], weight: str, advance: Callable[[int], None]) -> _Observed:
    rows, totals = Counter[str](), dict.fromkeys(searches, Histogram.empty())
    wanted = holders(*searches, weight)
    for batch in PieceReader(piece, advance, lambda error: rows.update(rows_rejected=error.rows)).batches(
        View(columns=wanted)
    ):
        rows.update(rows_out=len(batch))
        weights = _weights(batch, weight)
        for name, search in searches.items():
            values = fields.numbers(batch, name)
            keys, groups = sortable(values)[None], np.zeros(len(values), np.int64)
            totals[name] += search.observe(groups, keys, np.where(np.isfinite(values), weights, 0))
    return rows, totals


def _weights(batch: Batch, weight: str) -> NDArray[np.float64]:
    if weight == "rows":
        return np.ones(batch.rows.num_rows)
    weights = fields.numbers(batch, weight)
    unusable = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(unusable):
        problem = f"the weight {weight!r} is missing, negative or not finite. Choose a --weight that every row has"
        raise batch.error(int(unusable[0]), problem)
    return weights


def _write(target: Place, thresholds: dict[str, list[float]], update: bool) -> None:
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(cuts)}" for name, cuts in thresholds.items())
    write_once(target, f"{{\n{lines}\n}}\n".encode(), replace=update)
