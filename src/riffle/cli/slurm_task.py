"""What each task of an array that riffle submitted runs: python -m riffle.cli.slurm_task FOLDER PHASE."""

import os
import socket
import sys
import time
from collections import Counter
from pathlib import Path

import riffle
from riffle.cli.main import guarded
from riffle.engine.executors.slurm import commands
from riffle.engine.executors.slurm.submission import Submission
from riffle.errors import DataError, RefusedError, RiffleError


def run_task(submission: Submission, phase: int) -> int:
    call, phases, task = submission.call(), submission.phases(), os.environ.get("SLURM_ARRAY_TASK_ID", "0")
    print(f"{time.strftime('%F %T')} {phases[phase].name}, task {task} on {socket.gethostname()}", flush=True)
    if submission.summary(phase) is not None:
        print("The other tasks have done this phase.")
        return 0
    if phase and submission.refreshed().summary(phase - 1) is None:
        print("The phase before did not finish, so this one and those after it are cancelled.", flush=True)
        commands.cancel(submission.jobs()[phase + 1 :])
        commands.cancel(submission.jobs()[phase : phase + 1], only_pending=True)
        return 1
    ran, until = Counter[str](), phases[phase].name if phase + 1 < len(phases) else None
    try:
        summary = getattr(riffle, call["function"])(**call["arguments"], progress=True, _until=until, _tally=ran)
    except RiffleError as error:
        submission.note_failure(phase, str(error), submission.log(phase, task), refused=isinstance(error, RefusedError))
        if isinstance(error, DataError):  # Any other fault may be this node's alone, and then the others go on.
            commands.cancel(submission.jobs()[phase:], only_pending=True)
        raise
    finally:
        submission.note_ran(phase, ran)
    submission.note_done(phase, summary)
    commands.cancel(submission.jobs()[phase : phase + 1], only_pending=True)  # The next array would wait for them.
    print(f"Done. This task ran {ran.total():,} units.")
    return 0


if __name__ == "__main__":
    sys.exit(guarded(lambda: run_task(Submission(Path(sys.argv[1])), int(sys.argv[2])), ["--debug"]))
