"""Run the stages, each on the output of the one before."""

import os
import time
from collections.abc import Iterator

from riffle.annotators.quality import ALL_CATEGORIES, read_thresholds
from riffle.commands.annotate import annotate_stage
from riffle.commands.bucket import bucket_stage
from riffle.commands.dedup import dedup_stage
from riffle.commands.peeking import peek_names
from riffle.commands.run import totals
from riffle.commands.run.calibration import Calibration
from riffle.commands.run.settings import RunSettings
from riffle.commands.shuffle.stage import shuffle_stage
from riffle.commands.tokenize import tokenize_stage
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job, begin
from riffle.engine.ledger import Ledger
from riffle.engine.output import (
    contents_of,
    is_finished,
    load_manifest,
    mark_finished,
    mark_unfinished,
    open_output,
    sweep_store,
    sweep_temporaries,
)
from riffle.engine.plan import (
    Plan,
    describe_commits,
    has_plan,
    is_of_run,
    load_plan,
    refusal,
    require_standing,
    setting_changes,
)
from riffle.engine.stage import Stage
from riffle.engine.summary import ROW_COUNTS, UNIT_COUNTS, Summary, describe_forecast
from riffle.errors import RefusedError
from riffle.formats.files.discovery import Input, find_input
from riffle.formats.files.opening import open_input
from riffle.formats.files.options import Reading
from riffle.inspect.report import write_run_report
from riffle.storage.places import Place, lies_in

_BLEND, _HOLDOUT_TOKENS = "blend", "holdout_tokens"
_SHUFFLES = [f"shuffled/{name}" for name in (*ALL_CATEGORIES, _BLEND)]


def run_chain(input: str | os.PathLike[str], root: Place, settings: RunSettings, executor: Executor) -> Summary:
    started, options = time.monotonic(), executor.options
    source = open_input(input, options.reading)
    stored = open_output(root, "run", source)
    written = ["quality", "shuffled", "tokens", _HOLDOUT_TOKENS, *(["deduped", "annotated"] if settings.dedup else ())]
    if any(lies_in(source.root.resolve(), (root / name).resolve()) for name in written):
        raise RefusedError(f"The input {input} lies in a folder that this run writes. Choose another output.")
    _require_no_other_shuffle(root, settings)
    peeked = peek_names(source, executor, settings.annotate.source_columns)
    settings.check_columns(peeked)
    plan = Plan.of("run", settings.describe() | describe_commits([source]))
    chain = _Chain(root, plan, settings, executor)
    annotation = annotate_stage(source, settings.annotate, peeked, root / "annotated")
    leading = dedup_stage(source, settings.dedup, executor, root / "deduped") if settings.dedup else annotation
    first = chain.job(leading, "deduped" if settings.dedup else "annotated")

    changes = _changes(root, settings, stored, plan, first)
    if changes and not options.update:
        raise refusal(root, changes)
    if not options.dry_run and stored != plan:
        executor.require_lead()
        begin(root, plan, stored)

    stages = {}
    for summary in chain.summaries(first, source):
        stages[_HOLDOUT_TOKENS if summary["stage"] in stages else summary["stage"]] = summary
        if totals.is_pending(summary):  # In a dry run, a stage is left out if its input is not ready.
            break
    if options.dry_run:
        counts = totals.preview(stages, settings.phases()) | {"changes": changes}
        counts |= describe_forecast(totals.forecasts(settings, source, leading, annotation), root, options.scratch)
        counts["up_to_date"] = counts["next_phase"] is None and is_finished(root, plan)
        return Summary.of("run", source, root, started, **counts, stages=stages)
    chain.require_charge()
    counts = totals.reconcile({name: stages[name] for name in stages if name != _HOLDOUT_TOKENS})
    for name in UNIT_COUNTS if _HOLDOUT_TOKENS in stages else ():
        counts[name] += stages[_HOLDOUT_TOKENS][name]
    counts |= {"report": write_run_report(root, executor)}
    parts = {folder: contents_of(root / folder) for folder in chain.parts}
    if had_work := (load_manifest(root, plan) or {}).get("parts") != parts:
        chain.require_charge()
        sweep_temporaries(root, even_if_live=True)
        mark_finished(root, plan, {"summary": {key: counts[key] for key in ROW_COUNTS}, "parts": parts})
    sweep_store(root, had_work=had_work)
    return Summary.of("run", source, root, started, **counts, stages=stages)


def _require_no_other_shuffle(root: Place, settings: RunSettings) -> None:
    for folder in (root / "shuffled" / name for name in (ALL_CATEGORIES if settings.shuffle.repeat else [_BLEND])):
        if has_plan(folder) and not is_of_run(folder):
            raise RefusedError(
                f"{folder} was made by another command, and would stand among this run's shards. "
                f"Move it out of {folder.parent}."
            )


def _changes(root: Place, settings: RunSettings, stored: Plan | None, plan: Plan, first: Job) -> list[str]:
    """The first stage guards its own settings and the input. What later stages read is riffle's own work."""
    if stored is None or first.is_false_start:
        return first.changes
    changes = list(setting_changes(stored.settings, plan.settings))
    if stored.settings.get("--dedup") != plan.settings["--dedup"]:
        return changes
    annotated = load_plan(root / "annotated") if settings.dedup else None
    if annotated and not Ledger(root / "annotated", []).is_false_start():
        changes += setting_changes(annotated.settings, Plan.of("annotate", settings.annotate.describe()).settings)
    return list(dict.fromkeys([*changes, *first.changes]))


class _Chain:
    def __init__(self, root: Place, plan: Plan, settings: RunSettings, executor: Executor) -> None:
        self._plan = root, plan.id
        self._root, self._settings, self._executor, self._options = root, settings, executor, executor.options
        self._calibration = Calibration(root, self.require_charge)
        if settings.calibrate:
            self._calibration.require_room(update=self._options.update)
        self._last_stage = ""
        self.parts: list[str] = []
        """The folders of the stages so far."""

    def require_charge(self) -> None:
        self._executor.require_lead()
        require_standing([self._plan])

    def job(self, stage: Stage, folder: str, title: str | None = None) -> Job:
        is_first, output = not self.parts, self._root / folder
        self.parts.append(folder)
        if stage.name != self._last_stage:
            self._executor.renew_workers()  # The next are forked with this stage's kernels and models loaded.
        self._last_stage = stage.name
        job = Job(stage, output, self._executor, part_of=self._plan, title=title, update=True)
        # The first stage's changes are refused together with those of the run.
        if job.changes and not (is_first or self._options.update or is_of_run(output)):
            raise refusal(output, job.changes)
        return job

    def summaries(self, first: Job, source: Input) -> Iterator[Summary]:
        settings, executor = self._settings, self._executor
        if not settings.dedup and not lies_in(source.root.resolve(), (self._root / "deduped").resolve()):
            self._remove("deduped")
        if settings.dedup and Ledger(self._root / "annotated", []).has_files_aside():
            # It read the input itself. Removed after `dedup`, it would take along the rejects of the same names.
            self._remove("annotated", whoever_made_it=True)
        yield (annotated := first.run())
        if settings.dedup:
            deduped = self._input("deduped")
            peeked = peek_names(deduped, executor, settings.annotate.source_columns)
            stage = annotate_stage(deduped, settings.annotate, peeked, self._root / "annotated")
            yield (annotated := self.job(stage, "annotated").run())

        thresholds = settings.thresholds
        if settings.calibrate and annotated["rows_out"]:
            yield self._calibration.run(settings.calibrate, settings.scores, executor)
            thresholds = read_thresholds(self._calibration.file)
        elif not self._options.dry_run:
            self._calibration.remove(keep=settings.thresholds_file)

        only_given = bool(settings.scores)
        stage = bucket_stage(self._input("annotated"), thresholds, settings.selection, executor, only_given=only_given)
        yield (bucketed := self.job(stage, "quality").run())
        yield (shuffled := self._shuffle([name for name, rows in bucketed["categories"].items() if rows]))
        for folder, made, count in (("shuffled", "tokens", "rows_out"), ("_holdout", _HOLDOUT_TOKENS, "rows_held_out")):
            if settings.tokenize and shuffled[count]:
                stage = tokenize_stage(self._input(folder), settings.tokenize, executor, self._root / made)
                yield self.job(stage, made).run()
            else:
                self._remove(made)

    def _shuffle(self, categories: list[str]) -> Summary:
        settings = self._settings.shuffle
        inputs = {_BLEND: "quality"} if settings.repeat else {name: f"quality/{name}" for name in categories}
        for folder in set(_SHUFFLES) - {f"shuffled/{name}" for name in inputs}:
            self._remove(folder)
        shuffles = {}
        for name, folder in inputs.items():
            stage = shuffle_stage(self._input(folder), settings, f"_holdout/{name}")
            shuffles[name] = self.job(stage, f"shuffled/{name}", f"shuffle {name}").run()
        return totals.of_shuffles(self._root / "shuffled", shuffles)

    def _input(self, folder: str) -> Input:
        # Scores make a record longer, and a table's becomes longer as JSON.
        reading = Reading(max_record=8 * self._options.reading.max_record)
        return find_input(self._root / folder, reading, allow_empty=True)

    def _remove(self, folder: str, *, whoever_made_it: bool = False) -> None:
        if (has_plan if whoever_made_it else is_of_run)(self._root / folder) and not self._options.dry_run:
            self.require_charge()
            mark_unfinished(self._root)
            Ledger(self._root / folder, [], guard=self.require_charge).remove_output()
