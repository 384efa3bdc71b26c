"""Which files a report reads for the INPUT that was named, and how it judges their rows."""

from dataclasses import dataclass, replace
from typing import Any

from riffle.annotators.profile import built_in_thresholds
from riffle.annotators.quality import ALL_CATEGORIES
from riffle.annotators.thresholds import Thresholds
from riffle.engine.output import require_finished
from riffle.engine.plan import stage_of
from riffle.errors import RefusedError
from riffle.formats.files.discovery import Input, as_listed, find_input
from riffle.formats.files.opening import open_input
from riffle.formats.files.options import Reading
from riffle.inspect.outputs import find_parts
from riffle.inspect.query import ROWS
from riffle.inspect.report.history import ANNOTATOR, FinishedStage, History
from riffle.inspect.report.tally import ScoreCuts
from riffle.storage.places import Named, Place, absolute, listed, place

_CUTS_SETTING = "thresholds of "


@dataclass(frozen=True)
class Judging:
    """What the workers need to know. The cuts that a file stores rank between the two sets here."""

    text_field: str
    default_cuts: dict[str, ScoreCuts]
    overriding_cuts: dict[str, ScoreCuts]
    tries_cuts: bool
    """The user gave cuts, so rows are categorized by them even if they carry a category."""
    labels: dict[str, Any]
    is_of_fates: bool = False
    """The rows are lines of a build's table `rows`, of which those that are trained on count."""


@dataclass(frozen=True)
class Build:
    settings: dict[str, Any]
    """Of its plan."""
    counts: dict[str, Any]
    """Its summary."""

    @property
    def is_sample(self) -> bool:
        return bool(self.settings.get("--sample"))

    def scores_only_some(self, column: str) -> bool:
        steps = (self.settings[f"step {name}"] for name in self.settings["the order of the steps"])
        return any(f"annotator {column}" in step and step.get("only") for step in steps)

    @property
    def language_columns(self) -> list[str]:
        """Those of its `language` steps, and the usual name."""
        steps = (self.settings[f"step {name}"] for name in self.settings["the order of the steps"])
        annotators = ((key, own) for step in steps for key, own in step.items() if key.startswith(ANNOTATOR))
        columns = (key.removeprefix(ANNOTATOR) for key, own in annotators if own.get("kind") == "language")
        return [*(own.partition(", ")[0] for own in columns), "language"]


@dataclass(frozen=True)
class Subject:
    name: str
    source: Input
    judging: Judging
    history: History
    step: FinishedStage | None = None
    """In a run: the step whose files are read."""
    is_selection: bool = False
    """Its rows were chosen by category, so they cannot fill the buckets evenly."""
    holds_copies: bool = False
    """It holds the outputs of several stages, and so the same rows several times."""
    build: Build | None = None


def run_history(root: Place) -> History:
    return History.of(root, find_parts(root))


def run_subject(root: Place, history: History, text_field: str, given: dict[str, Thresholds]) -> Subject:
    """Each row lies in several folders of a run. This reads one of them."""
    annotated, bucketed = history.first("annotate"), history.first("bucket")
    step = bucketed if bucketed and (bucketed.settings.get("--columns") == "all" or not annotated) else annotated
    if step is None:
        raise RefusedError(
            f"{root} has no finished quality/ or annotated/ folder. Run `riffle run` again, "
            f"or report on {root / 'shuffled'}."
        )
    judging = _judging(history, text_field, given, {}, _cuts_of(bucketed))
    # The folder's own name is left out, so that the page is the same wherever the output lies.
    return Subject("riffle run", find_input(root / step.folder, allow_empty=True), judging, history, step)


def build_subject(root: Place, history: History, build: Build, given: dict[str, Thresholds]) -> Subject:
    counts = build.counts
    used = {score: (tuple(cuts), "recipe") for score, cuts in counts["thresholds"].items()}
    judging = replace(_judging(history, "excerpt", given, {}, used), default_cuts={}, is_of_fates=True)
    fates = find_input(root / ROWS) if counts["rows_in"] else Input(root / ROWS, ("**",), [], [])
    is_selection = bool(counts["rows_dropped"])
    return Subject("riffle build", fates, judging, history, is_selection=is_selection, build=build)


def find_subject(input: Named, reading: Reading, text_field: str, given: dict[str, Thresholds]) -> Subject:
    path = as_listed(place(input))
    is_folder = input != "" and path.is_dir()
    if is_folder and stage_of(path) == "run":
        subject = run_subject(path, run_history(path), text_field, given)
        require_finished(subject.source)
        return subject
    if is_folder and stage_of(path) == "build":
        (built,) = find_parts(path)
        if built.manifest is None:
            raise RefusedError(f"{path} is an unfinished output of `riffle build`. Run that command again first.")
        build = Build(built.plan.settings, built.manifest["summary"])
        return build_subject(path, History.of_build(path, build.settings, build.counts, ""), build, given)
    may_be_empty = is_folder and stage_of(path) not in (None, "tokenize")
    source = open_input(input and path, reading, allow_empty=may_be_empty, is_merged=False)
    require_finished(source)
    history = History.of(path, find_parts(path) if is_folder else [])
    root = absolute(source.root)
    # Shards have no footer, but the run around them knows their cuts and text field.
    around = next(
        (run_history(listed(folder)) for folder in (root, *root.parents) if stage_of(folder) == "run"), history
    )
    return Subject(
        absolute(path).name,
        source,
        _judging(around, text_field, given, _cuts_of(around.first("bucket")), {}),
        history,
        is_selection=root.name in (*ALL_CATEGORIES, "blend"),
        holds_copies=len(history.by_stage().keys() - {"tokenize"}) > 1,
    )


def _judging(
    history: History,
    text_field: str,
    given: dict[str, Thresholds],
    default: dict[str, ScoreCuts],
    used: dict[str, ScoreCuts],
) -> Judging:
    annotated = history.first("annotate")
    return Judging(
        text_field=annotated.settings["--text-field"] if annotated and text_field == "text" else text_field,
        default_cuts={**{score: (cuts, "built in") for score, cuts in built_in_thresholds().items()}, **default},
        overriding_cuts={**used, **{score: (cuts, "--thresholds") for score, cuts in given.items()}},
        tries_cuts=bool(given),
        labels={column: names for step in history.steps for column, names in step.summary.get("labels", {}).items()},
    )


def _cuts_of(bucketed: FinishedStage | None) -> dict[str, ScoreCuts]:
    if bucketed is None:
        return {}
    origins = bucketed.summary["scores"]
    return {score: (tuple(bucketed.settings[_CUTS_SETTING + score]), origin) for score, origin in origins.items()}
