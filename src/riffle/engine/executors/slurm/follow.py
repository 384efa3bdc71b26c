"""Wait for a submission, show its progress, and say why it failed."""

import re
import sys
import time
from pathlib import Path
from typing import Any

from riffle.engine.activity import load_activity
from riffle.engine.executors.slurm import commands
from riffle.engine.executors.slurm.submission import Submission
from riffle.engine.output import outputs_within
from riffle.engine.progress import Progress
from riffle.errors import RefusedError, RiffleError

_NEVER_STARTS = re.compile(
    r"DependencyNeverSatisfied|Partition(Config|TimeLimit|NodeLimit)|BadConstraints|Invalid(Account|QOS)"
    r"|(QOS|Assoc)M(ax|in).*PerJob.*|QOSMin.*|QOSNotAllowed|AccountNotAllowed"
)
# SLURM does this to single tasks, as after a node failed to launch one.
_HELD = re.compile(r"JobHoldMaxRequeue|.*requeued.held")
_RESUME = "Finished work is kept; run the same command to resume."
_SQUEUE_PATIENCE_SECONDS = 600
_LOG_LINES = 8


def why_stuck(tasks: list[commands.Queued]) -> RiffleError | None:
    """An array is stuck if none of its tasks runs or will ever start."""
    stuck = {
        task
        for task in tasks
        if task.state == "PENDING" and any(p.fullmatch(task.reason) for p in (_NEVER_STARTS, _HELD))
    }
    moving = {task.job for task in tasks if task not in stuck}
    if not (task := next((task for task in tasks if task.job not in moving), None)):
        return None
    if _HELD.fullmatch(task.reason):
        return RiffleError(f"SLURM holds all that is left of job {task.job} ({task.reason}). {_RESUME}")
    return RefusedError(
        f"SLURM job {task.job} can never start ({task.reason}). "
        "Check --partition, --time, --gpus, --account and --workers against the site's limits."
    )


def refuse_if_stuck(submission: Submission, tasks: list[commands.Queued]) -> None:
    if error := why_stuck(tasks):
        commands.cancel(submission.jobs())
        raise type(error)(f"{error}\nThat job and those after it were cancelled.")


def follow(submission: Submission, output: Path, *, shown: bool) -> dict[str, Any]:
    """The summary of the last phase. However this ends, none of the jobs is left in the queue."""
    jobs, phases = submission.jobs(), submission.phases()
    try:
        with _Display(output, shown) as display:
            for number, (job, phase) in enumerate(zip(jobs, phases, strict=False)):
                if shown:
                    print(f"SLURM job {job}: {phase.name}", file=sys.stderr, flush=True)
                _wait_for(submission, number, display)
    finally:
        commands.cancel(jobs)
    return submission.summary(len(phases) - 1) or {}


def _wait_for(submission: Submission, phase: int, display: "_Display") -> None:
    job = submission.jobs()[phase]
    started = answered = time.monotonic()
    while True:
        try:
            tasks = commands.queued([job], ending=True)
            answered = time.monotonic()
        except RiffleError:  # A busy controller times out now and then.
            if time.monotonic() - answered > _SQUEUE_PATIENCE_SECONDS:
                raise
        else:
            is_done = submission.refreshed().summary(phase) is not None
            if not is_done:
                refuse_if_stuck(submission, tasks)
            if not tasks and not is_done:
                raise failure_of(submission, phase)
            if not tasks:
                return
            if is_done and all(task.state == "PENDING" for task in tasks):
                commands.cancel([job], only_pending=True)  # They would start only to find nothing left.
        display.show()
        time.sleep(min(15.0, 0.2 + (time.monotonic() - started) / 30))


def failure_of(submission: Submission, phase: int) -> RiffleError:
    which = f"SLURM job {submission.jobs()[phase]} ({submission.phases()[phase].name})"
    if failure := submission.failure(phase):
        kind = RefusedError if failure["refused"] else RiffleError
        return kind(f"{which} failed: {failure['message']}\nIts log: {submission.folder / failure['log']}")
    logs = sorted(submission.folder.glob(submission.log(phase, "[0-9]*").name), key=lambda log: log.stat().st_mtime_ns)
    if not logs:
        return RiffleError(f"{which} was cancelled before it wrote a log to {submission.folder}. {_RESUME}")
    tail = "".join(f"\n  {line}" for line in logs[-1].read_text(errors="replace").splitlines()[-_LOG_LINES:])
    return RiffleError(f"{which} was cancelled or killed before it finished. {_RESUME}\nIts log: {logs[-1]}{tail}")


class _Display:
    """Shows the progress that the leading task notes in the output."""

    def __init__(self, output: Path, shown: bool) -> None:
        self._output, self._shown = output, shown
        self._progress: Progress | None = None

    def __enter__(self) -> "_Display":
        return self

    def __exit__(self, *_: object) -> None:
        if self._progress:
            self._progress.close()

    def show(self) -> None:
        activities = map(load_activity, outputs_within(self._output) if self._shown else ())
        for activity in (activity for activity in activities if activity and activity.is_open):
            if self._progress is None or self._progress.title != activity.title:
                self._progress = Progress(activity.title, [activity.bytes_total], shown=True)
            self._progress.advance(0, activity.bytes_done - self._progress.done)
            self._progress.refresh()
