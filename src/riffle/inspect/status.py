"""What is done, running, failed and missing in an output."""

from typing import Any

import msgspec

from riffle.engine.activity import is_alive, load_activity
from riffle.engine.executors.slurm import commands, follow
from riffle.engine.executors.slurm.submission import Submission
from riffle.engine.receipts import output_name
from riffle.engine.records import BOOKKEEPING
from riffle.engine.regrouping import regroups
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, RiffleError, explaining_os_errors
from riffle.inspect.annotated import AnnotatedFolder, find_annotated
from riffle.inspect.outputs import (
    CHANGED_SINCE_RUN,
    StageOutput,
    find_parts,
    lacks_categories,
    not_an_output,
    with_records,
)
from riffle.storage.places import Named, Place, afresh, local_side, output_at

_STATES = ("done", "running", "failed", "missing")


@explaining_os_errors()
def status(output: Named) -> Summary:
    """Reads the records and the sizes of files, and changes nothing. `complete` says whether the output is whole."""
    root = with_records(output)
    parts, submission = find_parts(root), _submission(root)
    annotated = find_annotated(root)
    if not parts and not submission and not annotated:
        raise not_an_output(root)
    phases, errors = [], []
    for part in parts:
        rows, failures = _describe(part)
        phases += [{"output": str(part.folder), "stage": part.plan.stage, **row} for row in rows]
        errors += failures
    for own in annotated:
        rows, failures = _describe_annotated(own)
        phases += [{"output": str(own.folder), "stage": "annotate_v2", **row} for row in rows]
        errors += failures
    complete = bool(parts or annotated) and not errors and all(part.manifest for part in parts)
    complete = complete and all(own.is_complete for own in annotated)
    complete = complete and not any(phase["missing"] for phase in phases) and not lacks_categories(root)
    jobs: list[dict[str, Any]] = []
    if submission:
        jobs, failures = _slurm_jobs(submission)
        complete = complete and not any(job["pending"] and not job["done"] for job in jobs)
        errors += [] if complete or (errors and not jobs) else failures
    totals = {f"units_{state}": sum(phase[state] or 0 for phase in phases) for state in _STATES}
    return Summary(
        stage="status", output=str(root), complete=complete, **totals, phases=phases, errors=errors, slurm_jobs=jobs
    )


def _submission(root: Place) -> Submission | None:
    try:
        return Submission.latest_in(local_side(output_at(root)) / BOOKKEEPING)
    except RefusedError:  # No job can have written there.
        return None


def _describe_annotated(own: AnnotatedFolder) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """A row whose units are its files, after the phases of each wave that has begun."""
    rows, errors, running = [], [], set[str]()
    for roster in filter(own.left_of, own.rosters):
        messages, is_at_work = list(roster.errors), False
        for wave in find_parts(roster.staging_in(own.folder)):
            activity = load_activity(wave.folder)
            if is_at_work := bool(activity and is_alive(afresh(wave.folder), activity)):
                running |= own.missing.intersection(map(output_name, wave.plan.inputs))
            if not wave.manifest:
                phases, failures = _describe(wave)
                rows += [row | {"phase": f"wave: {row['phase']}"} for row in phases]
                messages += [line for failure in failures for line in failure["error"].splitlines()]
        errors += [{"unit": None, "error": message} for message in dict.fromkeys(messages)]
        if len(own.rosters) > 1 and not is_at_work:
            message = (
                f"The run on {roster.input_dir} with --glob {roster.glob!r} is unfinished. To give it up, delete "
                f"{roster.path_in(own.folder)}."
            )
            errors.append({"unit": None, "error": message})
    for path in sorted(own.folder / name for name in own.unlisted()):
        remedy = "Restore the file or its input, or delete the file and run with --update to forget it."
        errors.append({"unit": str(path), "error": f"{path} is gone or unusable, and no run lists its input. {remedy}"})
    counts = (len(own.done), len(running), len(own.failed), len(own.missing - running))
    return [*rows, {"phase": "files", "units": sum(counts), **dict(zip(_STATES, counts, strict=True))}], errors


def _describe(part: StageOutput) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    activity = load_activity(part.folder)
    activity = activity if activity and activity.plan == part.plan.id and not part.manifest else None
    units = part.manifest.get("units", {}) if part.manifest else activity.units if activity else part.ledger.units()
    errors: list[dict[str, Any]] = [{"unit": str(lost), "error": f"{lost} is gone."} for lost in part.lost_parts()]
    errors += [
        {"unit": str(folder), "error": f"{folder} was {CHANGED_SINCE_RUN}. With --update, the run makes it again."}
        for folder in part.changed_parts()
    ]
    rows = []
    for name, total in units.items():
        if regroups(name) and not total:
            continue
        done = min(part.ledger.count_whole(name), total or 0)
        # A finished stage has deleted its spills, and their records.
        done = (total or 0) if part.manifest and name in part.manifest["spill_phases"] else done
        running = failed = 0
        if activity and activity.phase == name:
            running, failed = activity.running * is_alive(afresh(part.folder), activity), activity.failed
            errors += msgspec.to_builtins(activity.failures)
        running = min(running, max((total or 0) - done - failed, 0))
        missing = None if total is None else max(total - done - running - failed, 0)
        rows.append(
            {"phase": name, "units": total, "done": done, "running": running, "failed": failed, "missing": missing}
        )
    if (
        not errors
        and not part.manifest
        and (message := part.ledger.last_error())
        and not any(r["running"] for r in rows)
    ):
        errors.append({"unit": None, "error": message})
    return rows, errors


def _slurm_jobs(submission: Submission) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The arrays that are in the queue, and why the submission is stuck or has ended early."""
    if not submission.due():
        return [], []
    try:
        tasks = submission.queued(ending=True, patience=0)
    except RiffleError:  # This is not a machine of the cluster, or the controller is busy.
        return [], []
    if not (due := submission.due()):
        return [], []
    if not tasks:
        return [], [{"unit": None, "error": str(follow.failure_of(submission, due.array))}]
    jobs, rows, errors = submission.jobs(), [], []
    for array, job in jobs.items():
        own = [task for task in tasks if task.job == job]
        reasons = [task.reason for task in own if task.state == "PENDING"]
        if array == due.array and (stuck := follow.why_stuck(submission.arrays[array], own)):
            errors.append({"unit": None, "error": f"{stuck}\nIf that lasts: {commands.how_to_cancel(jobs.values())}"})
        rows.append(
            {
                "job": job.number,
                "phase": submission.arrays[array].name,
                "done": array < due.array,
                "running": len(own) - len(reasons),
                "pending": len(reasons),
                "reason": next(iter(reasons), None),
            }
        )
    return rows, errors
