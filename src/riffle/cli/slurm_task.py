"""What each task of an array that riffle submitted runs: python -m riffle.cli.slurm_task FOLDER ARRAY."""

import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import riffle
from riffle.cli.main import guarded
from riffle.engine.executors.slurm import commands
from riffle.engine.executors.slurm.requeue import requeuing
from riffle.engine.executors.slurm.submission import Submission
from riffle.engine.executors.slurm.submit import submit_due
from riffle.errors import DataError, RefusedError, RiffleError
from riffle.formats.files.listings import Listings

# One submits the next array, and one stands by in case that dies. More would only take up the user's queue.
_SUBMITTERS = 2


def run_task(submission: Submission, array: int) -> int:
    if submission.is_outdated:
        raise RefusedError("Another version of riffle submitted this job. Run its command again.")
    task = os.environ.get("SLURM_ARRAY_TASK_ID", "0")
    _say(f"{time.strftime('%F %T')} {submission.arrays[array].name}, task {task} on {socket.gethostname()}")
    _note_own_job(submission.refreshed(), array)
    due = submission.due()
    if submission.is_cancelled or (due and due.array < array):
        _say("The job was cancelled, or the array before this one did not finish.")
        _cancel_pending(submission, range(array, len(submission.arrays)))
        return 1
    with requeuing(Path(submission.call["output"])):
        if due and due.array == array:
            _work(submission, array, task)
        else:
            _say("Other tasks have done this array's work.")
        _hand_over(submission, array)
    return 0


def _note_own_job(submission: Submission, array: int) -> None:
    """Whoever submitted it may have died before the answer came."""
    if array not in submission.jobs() and (number := os.environ.get("SLURM_ARRAY_JOB_ID")):
        cluster = os.environ.get("SLURM_CLUSTER_NAME", "") if submission.arrays[array].clusters else ""
        submission.note_job(array, commands.JobId(number, cluster))


def _work(submission: Submission, array: int, task: str) -> None:
    call, ran = submission.call, Counter[str]()
    later = tuple(phase for own in submission.arrays[array + 1 :] for phase in own.phases)
    try:
        with Listings(submission.listings, is_shared=True):
            summary = getattr(riffle, call["function"])(**call["arguments"], progress=True, _later=later, _tally=ran)
    except RiffleError as error:
        submission.note_failure(array, str(error), submission.log(array, task), refused=isinstance(error, RefusedError))
        if isinstance(error, DataError):  # Any other fault may be this node's alone, and then the others go on.
            _cancel_pending(submission, range(array, len(submission.arrays)))
        raise
    finally:
        submission.note_ran(array, ran)
    submission.note_outcome(array, summary)
    _say(f"Done. This task ran {ran.total():,} units.")


def _hand_over(submission: Submission, array: int) -> None:
    is_requeued = "SLURM_RESTART_COUNT" in os.environ  # It may be the submitter, back from a node that failed.
    if not is_requeued and not any(submission.note_first(f"{array}.last-{place}") for place in range(_SUBMITTERS)):
        return
    due = submission.due()
    _cancel_pending(submission, range(array, due.array if due else len(submission.arrays)))
    if due and due.array not in submission.jobs():
        try:
            submit_due(submission)
        except RiffleError as error:  # The command that follows the job tries too; `status` tells of this otherwise.
            submission.note_refusal(due.array, str(error))
            raise


def _cancel_pending(submission: Submission, arrays: range) -> None:
    commands.cancel([job for array, job in submission.jobs().items() if array in arrays], only_pending=True)


def _say(line: str) -> None:
    print(line, flush=True)


if __name__ == "__main__":
    sys.exit(guarded(lambda: run_task(Submission(Path(sys.argv[1])), int(sys.argv[2])), ["--debug"]))
