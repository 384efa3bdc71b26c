"""Write the job script, and submit the chain of arrays."""

import os
import re
import shlex
import sys
from pathlib import Path

from riffle.engine.call import Call, QueuedPhase
from riffle.engine.executors.slurm import commands
from riffle.engine.executors.slurm.submission import Submission
from riffle.engine.options import Options
from riffle.storage.atomic import replace_file

DEFAULT_TASKS = 8

# Python, an interpreter for each worker, and their libraries.
_BASE_MEGABYTES = 600
_CPUS = re.compile(r"(?:^| )(?:--cpus-per-task[= ]|-c ?)(\d+)")


def submit(call: Call, phases: list[QueuedPhase], options: Options, most_tasks: int | None) -> Submission:
    """`most_tasks` is the work of the first phase, where that is known."""
    limit = commands.largest_array()
    submission, jobs = Submission.new(call.bookkeeping), list[str]()
    arguments = call.arguments | options.for_slurm_tasks() | {"_planned": call.planned}
    submission.describe(call.identity(options), call.function, arguments, phases)
    try:
        for number, phase in enumerate(phases):
            tasks = min(filter(None, (options.tasks or DEFAULT_TASKS, limit, None if number else most_tasks)))
            script = submission.folder / f"{number}.sh"
            replace_file(script, os.fsencode(_script(submission, number)))
            ours = [*_placing(submission, number, tasks, jobs), *_resources(phase, options)]
            jobs.append(commands.submit([*ours, *options.sbatch, str(script)]))
            submission.note_jobs(jobs)
    except BaseException:
        commands.cancel(jobs)
        raise
    return submission


def _script(submission: Submission, phase: int) -> str:
    """Every path is quoted, and none stands in an #SBATCH line, where quoting does not work."""
    log = str(submission.log(phase, "")).removesuffix(".log")
    task = [sys.executable, "-m", "riffle.cli.slurm_task", str(submission.folder), str(phase)]
    return (
        "#!/bin/sh\n"
        f'exec >>{shlex.quote(log)}"$SLURM_ARRAY_TASK_ID".log 2>&1\n'
        f"cd {shlex.quote(str(Path.cwd()))} || exit 1\n"
        f"exec {shlex.join(task)}\n"
    )


def _placing(submission: Submission, phase: int, tasks: int, earlier: list[str]) -> list[str]:
    # The scheduler adds its own reasons to the log, such as a time limit. It cannot spell a path with a backslash.
    log = str(submission.log(phase, "\0")).replace("%", "%%").replace("\0", "%a")
    return [
        f"--job-name=riffle-{submission.phases()[phase].name.replace(': ', '-')}",
        f"--array=0-{tasks - 1}",
        f"--output={os.devnull if chr(92) in log else log}",
        *("--open-mode=append", "--requeue", "--export=ALL"),
        # Not afterok: the others finish the work of a task that was lost. The next phase checks that they did.
        *([f"--dependency=afterany:{earlier[-1]}"] if earlier else []),
    ]


def _resources(phase: QueuedPhase, options: Options) -> list[str]:
    gpus = options.gpus if phase.needs_gpus else 0
    asked = _CPUS.findall(" ".join(options.sbatch))
    workers = options.workers or gpus or max(1, int(asked[-1]) // phase.threads if asked else 1)
    given = {"partition": options.partition, "time": options.time, "account": options.account}
    words = [f"--{name}={value}" for name, value in given.items() if value is not None]
    words += [f"--cpus-per-task={workers * phase.threads}"] * (workers * phase.threads > 1)
    words += [f"--gres=gpu:{gpus}"] * bool(gpus)
    if not any(word.startswith("--mem") for word in options.sbatch) and commands.counts_memory():
        words.append(f"--mem={workers * (((options.memory + phase.memory) >> 20) + _BASE_MEGABYTES)}M")
    return words
