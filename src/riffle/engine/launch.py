"""Run a command where its options say: here, among ranks, through SLURM or on Ray."""

import contextlib
import dataclasses
import os
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from riffle.engine.call import Call, QueuedPhase
from riffle.engine.executors.base import Executor
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.job import Paused
from riffle.engine.options import Options
from riffle.engine.output import list_output
from riffle.engine.plan import planned_commits, setting_changes
from riffle.engine.summary import Summary, with_units_run
from riffle.errors import RefusedError, VanishedError, explain_os_error
from riffle.formats.files.listings import Listings
from riffle.storage.folders import nearest_existing
from riffle.storage.places import afresh
from riffle.storage.remote.stores import at_commits

Lead = Callable[[Executor], Summary]

_TRIES_BESIDE_TWINS = 4


def launch(call: Call, options: Options, phases: list[QueuedPhase], lead: Lead) -> Summary:
    """`lead` plans the job and has the executor run it. Of several ranks, only one calls it."""
    if options.planned is not None and (changes := list(setting_changes(options.planned, call.planned))):
        named = "; ".join(changes[:3])
        raise RefusedError(f"Since this job was submitted, {named}. Undo that, or submit it again.")
    lead = _leading(call, lead)
    try:
        if options.executor == "slurm":
            from riffle.engine.executors.slurm.arrays import require_use_of_gpus

            require_use_of_gpus(phases, options)
        if options.executor == "slurm" and not options.dry_run:
            return _through_slurm(call, options, phases, lead)
        if options.executor == "ray" and not options.dry_run:
            from riffle.engine.executors.ray import RayExecutor

            with RayExecutor(options) as executor:
                return lead(executor)
        if options.tally is None and not options.dry_run:  # A task of SLURM's leaves such phases to another array.
            _require_gpus(phases, options, lead)
        if (
            (options.rank.world > 1 or options.tally is not None)
            and not options.dry_run
            and _can_write(call.bookkeeping)
        ):
            return _among_ranks(call, options, lead)
        return _here(options, lead)
    except OSError as error:
        raise explain_os_error(error) from error


def _leading(call: Call, lead: Lead) -> Lead:
    """With the commits that the output's plan has, and with its present listing."""

    def lead_anew(executor: Executor) -> Summary:
        list_output(call.output)
        with at_commits(dict if executor.options.update else partial(planned_commits, call.output)):
            return lead(executor)

    return lead_anew


def gpus_elsewhere(options: Options) -> bool | None:
    """Whether the workers have GPUs, if this machine is no guide to that."""
    if options.executor == "ray":
        from riffle.engine.executors.ray import cluster_has_gpus

        return cluster_has_gpus()
    return bool(options.gpus) if options.executor == "slurm" or options.gpus else None


def _require_gpus(phases: list[QueuedPhase], options: Options, lead: Lead) -> None:
    """Before the phases ahead of theirs. A job that is past those may go on without."""
    if lacking := [phase for phase in phases if phase.gpus and not phase.gpus()]:
        preview = _here(dataclasses.replace(options, dry_run=True, progress=False), lead)
        if not preview["up_to_date"] and (due := [own for own in _work_left(phases, preview)[0] if own in lacking]):
            raise RefusedError(
                f"The phase {due[0].name!r} runs on GPUs, but none is visible on this machine. Start the job on "
                "one that has some, or take `gpu = true` from its `python` annotator."
            )


def _here(options: Options, lead: Lead) -> Summary:
    for _ in range(_TRIES_BESIDE_TWINS):
        with contextlib.suppress(VanishedError, FileNotFoundError), LocalExecutor(options) as executor:
            return lead(executor)
        options = dataclasses.replace(options, update=False)  # The other may be no twin, but a later run.
    with LocalExecutor(options) as executor:
        return lead(executor)


def _can_write(folder: Path) -> bool:
    nearest = nearest_existing(folder)
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _among_ranks(call: Call, options: Options, lead: Lead) -> Summary:
    from riffle.engine.executors.ranks.team import work_together

    def lead_until_paused(executor: Executor) -> Summary:
        try:
            return lead(executor)
        except Paused as due:
            return Summary(stage=call.function, paused=True, next_phase=due.phase, units_to_run=due.units)

    ran, started = Counter[str]() if options.tally is None else options.tally, time.monotonic()
    summary = work_together(call.bookkeeping / "ranks" / call.identity(options), options, lead_until_paused, ran)
    return Summary(with_units_run(summary, ran), seconds=round(time.monotonic() - started, 3), rank=options.rank.number)


def _through_slurm(call: Call, options: Options, phases: list[QueuedPhase], lead: Lead) -> Summary:
    from riffle.engine.executors.slurm import arrays, follow, submit
    from riffle.engine.executors.slurm.submission import Submission

    started, here = time.monotonic(), dataclasses.replace(options, workers=options.workers or 1, progress=False)
    # The same command, started again, follows the jobs that it submitted before.
    submission = Submission.latest_in(call.bookkeeping)
    if not (submission and submission.is_under_way(call.identity(options))):
        submission, units, volume = Submission.new(call.bookkeeping), None, None
        listings = Listings(submission.listings)
        if not arrays.waits_for_a_job(options):  # That job may be the one that writes the input.
            with listings:  # Whatever can be refused is refused now, not after hours in the queue.
                preview = _here(dataclasses.replace(here, dry_run=True), lead)
            if preview["up_to_date"]:
                return _here(here, lead)
            phases, units, volume = _work_left(phases, preview)
        if not _can_write(call.bookkeeping):
            raise RefusedError(f"Cannot write to {call.output}. Choose another output.")
        planned = arrays.plan_arrays(call.function, phases, options, volume)
        listings.save()
        submit.begin(submission, call, planned, options, units)
    if options.detach:
        follow.require_start(submission)
        names, jobs = [array.name for array in submission.arrays], submission.jobs()
        summary = {"stage": call.function, "output": str(call.output), "detached": True}
        summary |= {"phases": [names[array] for array in jobs], "later_phases": names[max(jobs) + 1 :]}
    else:
        summary = with_units_run(
            follow.follow(submission, afresh(call.output), shown=options.progress), submission.ran()
        )
        summary.pop("rank", None)
        summary["seconds"], jobs = round(time.monotonic() - started, 3), submission.jobs()
    return Summary(summary, slurm_jobs=[job.number for job in jobs.values()], logs=str(submission.folder))


def _work_left(phases: list[QueuedPhase], preview: Summary) -> tuple[list[QueuedPhase], int, int]:
    """The phases from the first that has work, the units of that one, and about the bytes that go through each."""
    names, due = [phase.name for phase in phases], preview["next_phase"] or phases[-1].name
    forecast = preview.get("forecast", {})
    volume = max(forecast.get("bytes", 0), forecast.get("spill_bytes", 0))
    return phases[names.index(due) if due in names else 0 :], preview["units_to_run"], volume
