"""`riffle run`: annotate, bucket, and shuffle each category."""

import contextlib
import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from riffle.annotators.profile import built_in_thresholds
from riffle.annotators.quality import read_thresholds
from riffle.annotators.thresholds import Thresholds
from riffle.engine.call import Call
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job, Paused, begin
from riffle.engine.launch import launch
from riffle.engine.ledger import Ledger
from riffle.engine.options import Options, Running
from riffle.engine.output import is_finished, mark_finished, open_output, sweep_temporaries
from riffle.engine.plan import Plan, has_plan, refusal, setting_changes
from riffle.engine.summary import ROW_COUNTS, UNIT_COUNTS, Summary, describe_forecast
from riffle.errors import RefusedError, RiffleError
from riffle.formats.discovery import find_input
from riffle.formats.estimate import estimate_volume
from riffle.formats.strays import open_input
from riffle.inspect.report import write_run_report
from riffle.stages.annotate.settings import AnnotateSettings, settle
from riffle.stages.annotate.stage import annotate_stage, peek_columns
from riffle.stages.bucket.columns import Selection, parse_selection
from riffle.stages.bucket.stage import BUCKET_STEPS, bucket_stage, choose_scores, column_clash, forecast_bucket
from riffle.stages.shuffle.stage import SHUFFLE_STEPS, ShuffleSettings, forecast_shuffle, shuffle_stage


def run(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    profile: str | os.PathLike[str] = "lite",
    tokenizer: str | os.PathLike[str] | None = None,
    text_field: str = "text",
    flatten: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    thresholds: str | os.PathLike[str] | None = None,
    columns: str | Sequence[str] = "all",
    seed: int = 42,
    lines_per_shard: int = 100_000,
    compression: str = "none",
    **running: Unpack[Running],
) -> Summary:
    """Write `output/annotated/`, `output/quality/CATEGORY/` and `output/shuffled/CATEGORY/`.

    The options are those of `annotate`, `bucket` and `shuffle`.
    """
    call, options = Call.of("run", locals(), Path(output)), Options.checked(**running)
    shuffling = ShuffleSettings(seed, lines_per_shard, compression)
    given, selection = {} if thresholds is None else read_thresholds(thresholds), parse_selection(columns)
    annotating = settle(call.output / "annotated", profile, tokenizer, text_field, flatten, device, dtype, options)
    lead = partial(_lead, input, call.output, annotating, given, selection, shuffling)
    return launch(call, options, [*annotating.steps(), *BUCKET_STEPS, *SHUFFLE_STEPS], lead)


def _lead(
    input: str | os.PathLike[str],
    root: Path,
    annotating: AnnotateSettings,
    given: dict[str, Thresholds],
    selection: Selection,
    shuffling: ShuffleSettings,
    executor: Executor,
) -> Summary:
    started, dry_run = time.monotonic(), executor.options.dry_run
    source = open_input(input, executor.options.reading)
    stored = open_output(root, "run", source)
    if any(source.root.resolve().is_relative_to((root / name).resolve()) for name in ("quality", "shuffled")):
        raise RefusedError(f"The input {input} lies in a folder that this run writes. Choose another output.")
    peeked = peek_columns(source, annotating, executor)
    _check_bucketing(peeked, annotating, given, selection)

    # The first stage guards its own settings and the input. This plan guards those of the later ones.
    annotation = annotate_stage(source, annotating, peeked)
    first = Job(annotation, root / "annotated", executor, part_of=root)
    plan = Plan.of("run", {"--thresholds": given, "--columns": selection, **shuffling.describe()})
    changes = list(setting_changes(stored.settings, plan.settings)) if stored and not first.is_false_start else []
    if changes and not executor.options.update:
        raise refusal(root, changes)

    if not dry_run and stored != plan:
        begin(root, plan)
    stages = {"annotate": first.run()}
    stages |= _run_later_stages(root, stages["annotate"], given, selection, shuffling, executor)
    counts = _add_up(stages, changes) if dry_run else _reconcile(stages)
    if dry_run:
        volume = estimate_volume(source.files)
        annotated = annotation.forecast(volume)
        bucketed = forecast_bucket(annotated.files, volume)
        forecasts = [annotated, bucketed, forecast_shuffle(bucketed.files, shuffling, volume)]
        counts |= describe_forecast(forecasts, root, executor.options.scratch)
        counts["up_to_date"] = counts["next_phase"] is None and is_finished(root, plan)
        return Summary.of("run", source, root, started, **counts, stages=stages)
    counts["report"] = write_run_report(root, executor)
    if not is_finished(root, plan):
        sweep_temporaries(root, even_if_live=True)
        parts = ["annotated", "quality", *(f"shuffled/{name}" for name in stages["shuffle"]["categories"])]
        mark_finished(root, plan, {"summary": {key: counts[key] for key in ROW_COUNTS}, "parts": parts})
    return Summary.of("run", source, root, started, **counts, stages=stages)


def _check_bucketing(
    peeked: dict[Path, list[str]], annotating: AnnotateSettings, given: dict[str, Thresholds], selection: Selection
) -> None:
    """Refuse now what `bucket` would refuse after hours of annotation."""
    present = dict.fromkeys([*(name for names in peeked.values() for name in names), *annotating.columns])
    present |= {score: None for score in given if score.partition(".")[0] in present}
    scores = choose_scores({**built_in_thresholds(), **annotating.notes()["thresholds"], **given}, given, present)
    for path, names in peeked.items():
        if problem := column_clash([*names, *annotating.columns], scores, selection):
            raise RefusedError(f"{path}: {problem}.")


def _run_later_stages(
    root: Path,
    annotated: Summary,
    given: dict[str, Thresholds],
    selection: Selection,
    shuffling: ShuffleSettings,
    executor: Executor,
) -> dict[str, Summary]:
    """In a dry run, a stage is left out if its input is not ready."""
    if _is_pending(annotated):
        return {}
    options = executor.options
    # What these stages read is riffle's own work, and any change to it was already allowed.
    job = partial(Job, executor=executor, part_of=root, update=True)
    executor.renew_workers()
    stage = bucket_stage(find_input(root / "annotated", allow_empty=True), given, selection, executor)
    bucketed = job(stage, root / "quality").run()
    if _is_pending(bucketed):
        return {"bucket": bucketed}
    executor.renew_workers()  # The next are forked with the shuffle's kernels already loaded.

    shuffles = {}
    for category, rows in bucketed["categories"].items():
        target = root / "shuffled" / category
        if rows:
            stage = shuffle_stage(find_input(root / "quality" / category), shuffling)
            with contextlib.suppress(Paused):  # One SLURM array does its phase for every category.
                shuffles[category] = job(stage, target, title=f"shuffle {category}").run()
        elif has_plan(target) and not options.dry_run:
            Ledger(target, []).remove_output()
    if options.until in [step.name for step in SHUFFLE_STEPS]:
        raise Paused
    summed = (*UNIT_COUNTS, *ROW_COUNTS, "files_out", "bytes_out", "seconds", *["units_to_run"] * options.dry_run)
    totals = {key: round(sum(part.get(key, 0) for part in shuffles.values()), 3) for key in summed}
    totals |= {"not_yet_planned": ["shuffle"]} if any(s.get("not_yet_planned") for s in shuffles.values()) else {}
    shuffled = Summary(stage="shuffle", output=str(root / "shuffled"), **totals, categories=shuffles)
    return {"bucket": bucketed, "shuffle": shuffled}


def _is_pending(summary: Summary) -> bool:
    return bool(summary.get("dry_run")) and not summary["up_to_date"]


def _reconcile(stages: dict[str, Summary]) -> dict[str, Any]:
    """The counts of the whole job, once each stage is seen to have taken all that the one before gave."""
    first = stages["annotate"]
    rows = first["rows_out"]
    for name, summary in stages.items():
        if not rows == summary["rows_in"] - summary["rows_rejected"] == summary["rows_out"]:
            raise RiffleError(
                f"The input has {rows:,} rows, but {name} read {summary['rows_in']:,} and wrote "
                f"{summary['rows_out']:,}. Remove any data files that were put into the output, then run again."
            )
    return {
        **{key: sum(summary[key] for summary in stages.values()) for key in UNIT_COUNTS},
        **dict.fromkeys(ROW_COUNTS, 0),
        **{key: first[key] for key in ("rows_in", "rows_rejected", "rejected", "files_cut")},
        "rows_out": stages["shuffle"]["rows_out"],
        "categories": stages["bucket"]["categories"],
        "repairs": stages["annotate"]["repairs"],
    }


def _add_up(stages: dict[str, Summary], changes: list[str]) -> dict[str, Any]:
    """The counts of a dry run."""
    unplanned = [name for name in ("bucket", "shuffle") if name not in stages or stages[name].get("not_yet_planned")]
    jobs = [
        job
        for summary in stages.values()
        for job in (summary["categories"].values() if summary["stage"] == "shuffle" else [summary])
    ]
    pending = [job["next_phase"] for job in jobs if _is_pending(job)]
    return {
        "dry_run": True,
        "next_phase": min(pending, key=[step.name for step in SHUFFLE_STEPS].index)
        if len(pending) > 1
        else next(iter(pending), None),
        **{key: sum(summary[key] for summary in stages.values()) for key in ("units_to_run", "units_reused")},
        "not_yet_planned": unplanned,
        "changes": [*changes, *stages["annotate"]["changes"]],
    }
