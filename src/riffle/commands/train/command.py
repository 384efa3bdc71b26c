"""Read the labelled rows once, then fit the model on all of them, and others on all but a fold."""

import dataclasses
import os
import time
import zipfile
from functools import partial
from itertools import chain
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Unpack

from riffle.commands.lone_file import call_for, open_finished, preview, require_place, write_once
from riffle.commands.peeking import peek_files, require_text_field
from riffle.commands.train import quality
from riffle.commands.train.examples import Examples, spill
from riffle.commands.train.fitting import fit, try_fold
from riffle.commands.train.labels import MOST_CLASSES, PREDICTIONS, Census, names_an_id, reads_as_number
from riffle.engine.call import QueuedPhase
from riffle.engine.executors.base import Executor, Task, Work
from riffle.engine.launch import launch
from riffle.engine.machine import Needs
from riffle.engine.options import Running
from riffle.engine.records import Record
from riffle.engine.source import bundled
from riffle.engine.summary import BAD_FILES, Summary, count_repairs, count_rows
from riffle.errors import DataError, RefusedError, explaining_os_errors, require_choice
from riffle.formats.columns import fields
from riffle.formats.files.discovery import Input
from riffle.formats.files.pieces import Piece, split
from riffle.storage.atomic import temporary_folder
from riffle.storage.copies import local_copy
from riffle.storage.places import Place, local_side

_SPREADS_OF_AN_OUTLIER = 10
_FEWEST_ROWS = 50
# Fewer give a figure that is mostly chance, so further folds are tried.
_ROWS_TO_TRY = 2000
_USUAL_EPOCHS = 6
_FITTING_BYTES_OF_A_CLASS = 6 << 20


@explaining_os_errors()
def train(
    input: str | os.PathLike[str],
    model: str | os.PathLike[str],
    *,
    label: str,
    predict: Literal["score", "class"] | None = None,
    text_field: str = "text",
    **running: Unpack[Running],
) -> Summary:
    """Write to `model` a scorer of the kind `lite` that predicts the field `label` from the text.

    Numbers make a score and strings make classes, unless `predict` says otherwise.
    """
    call, options = call_for("train", locals(), model)
    target = call.output
    if predict is not None:
        require_choice("--predict", predict, PREDICTIONS)

    def lead(executor: Executor) -> Summary:
        started, source = time.monotonic(), open_finished(input, options)
        require_place(target, source)
        if target.exists() and not options.update and not zipfile.is_zipfile(local_copy(target)):
            raise RefusedError(f"{target} exists, and is no model. MODEL is the file to write: choose a new name.")
        _require_fields(source, os.fspath(input), text_field, label, executor)
        summary = partial(Summary.of, "train", source, target, started, label=label)
        bundles = list(bundled(split(source.files)))
        if executor.options.dry_run:
            return summary(**preview("train", len(bundles)))
        with temporary_folder((options.scratch or local_side(target.parent)).absolute()) as folder:
            reads = [
                _task(pieces, partial(spill, pieces, label, text_field, predict, folder / str(number)))
                for number, pieces in enumerate(bundles)
            ]
            spills, census = [], Census(label)
            for spilled in executor.map(Work("read", reads, output=str(target))):
                census.add(spilled.census)
                spills.append(spilled)
            folds = np.sum([own.folds for own in spills], axis=0)
            counts = _counts([Record([], [], own.result) for own in spills], int(folds.sum()))
            _require_enough(os.fspath(input), census, counts, folds)
            examples = Examples.of(spills, census)
            if not (census.classes or predict):
                _require_no_outliers(examples)
            data, results = _fit_and_try(examples, folds, executor, target)
        if census.classes:
            is_chosen = predict or names_an_id(label) or census.firsts.keys() != {str}
            results["may_be_score"] = not is_chosen and all(map(reads_as_number, census.classes))
        write_once(target, data, replace=options.update)
        units = len(reads) + results["folds"] + 1
        return summary(units_run=units, **counts, **results, bytes_out=len(data))

    return launch(call, options, [QueuedPhase("train", "train")], lead)


def _require_fields(source: Input, named: str, text_field: str, label: str, executor: Executor) -> None:
    schemas = {file.path: peeked.schema for file, peeked in peek_files(source.files, executor, skip_unreadable=True)}
    names = {path: fields.names_within(schema) for path, schema in schemas.items()}
    require_text_field(text_field, names)
    present = list(dict.fromkeys(name for own in names.values() for name in own))
    # Rows without a label may be skipped, and then those with one can begin anywhere.
    if present and not executor.options.reading.skip and not any(fields.has_field(s, label) for s in schemas.values()):
        raise RefusedError(
            f"--label names {label!r}, which the first rows of {named} lack. "
            f"The fields are {fields.list_names(present)}."
        )


def _task(pieces: list[Piece], run: Any) -> Task[Any]:
    return Task(pieces[0].label, sum(piece.size for piece in pieces), run)


def _counts(read: list[Record], learnt: int) -> dict[str, Any]:
    """Blank texts count as dropped."""
    counts = {key: own for key, own in count_rows(read, []).items() if key in ("rows_in", "rows_rejected", *BAD_FILES)}
    dropped = counts["rows_in"] - counts["rows_rejected"] - learnt
    return counts | {"rows_out": learnt, "rows_dropped": dropped, "repairs": count_repairs(read)}


def _require_enough(named: str, census: Census, rows: dict[str, Any], folds: NDArray[np.int64]) -> None:
    if rows["rows_out"] < _FEWEST_ROWS or not folds.all():
        raise DataError(
            f"{named} has too few rows to train on: {rows['rows_out']:,} of {rows['rows_in']:,} have a text and the "
            f"label {census.name!r}. It takes {_FEWEST_ROWS} different texts, and a useful model takes thousands."
        )
    if len(found := census.classes or census.numbers) == 1:
        raise DataError(
            f"The label {census.name!r} is {next(iter(found))!r} in every row of {named}, so there is nothing "
            "to learn. Add rows with other labels, or choose another --label."
        )


def _require_no_outliers(examples: Examples) -> None:
    """The fit is by squared errors, so a few codes such as 999 for "not rated" would outweigh all real scores."""
    chunks = (chunk.labels for chunk in examples.chunks(np.random.RandomState(0)))
    first = next(chunks)
    low, middle, high = np.quantile(first, [0.05, 0.5, 0.95], method="nearest")
    weights, rows, farthest = np.zeros(2), 0, middle
    for labels in chain([first], chunks) if high > low else ():
        distances = np.abs(labels - middle)
        is_far = distances > _SPREADS_OF_AN_OUTLIER * (high - low)
        weights, rows = weights + np.bincount(is_far, distances**2, 2), rows + int(is_far.sum())
        farthest = max(farthest, labels[distances.argmax()], key=lambda label: abs(label - middle))
    if weights[1] > weights[0]:
        raise DataError(
            f"The label {examples.census.name!r} is mostly from {low:g} to {high:g}, but as far out as {farthest:g} in "
            f"{rows:,} of the rows, which would outweigh all others. Remove those rows, or train on the label's "
            "logarithm. To learn it as it is, pass --predict score."
        )


def _fit_and_try(
    examples: Examples, folds: NDArray[np.int64], executor: Executor, target: Place
) -> tuple[bytes, dict[str, Any]]:
    census, size = examples.census, examples.size * _USUAL_EPOCHS
    tried = min(int(np.searchsorted(np.cumsum(folds), _ROWS_TO_TRY)) + 1, len(folds))
    fits = [Task[Any]("the model", size, partial(fit, examples, None))]
    fits += [Task(f"fold {fold + 1}", size, partial(try_fold, examples, fold)) for fold in range(tried)]
    needs = Needs(memory=_FITTING_BYTES_OF_A_CLASS * len(census.classes))
    model, *trials = executor.map(Work("train", fits, needs, output=str(target)))
    labels, predictions = map(np.concatenate, zip(*trials, strict=True))
    results: dict[str, Any] = {
        "predicts": "class" if census.classes else "score",
        "folds": tried,
        "rows_tried": len(labels),
    }
    if census.classes:
        return model.to_bytes(), results | quality.of_classes(labels, predictions, census.classes)
    model = dataclasses.replace(model, thresholds=quality.thresholds_of(predictions))
    may_be_ids = 6 < len(census.numbers) <= MOST_CLASSES and all(number.is_integer() for number in census.numbers)
    results |= {"thresholds": list(model.thresholds), "may_be_classes": may_be_ids}
    return model.to_bytes(), results | quality.of_score(labels, predictions)
