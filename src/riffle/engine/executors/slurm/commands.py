"""The scheduler's own commands. Nothing here needs accounting, which some sites lack."""

import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass

from riffle.errors import RefusedError, RiffleError

# Those of a job that submits another would bind the new one to its CPUs, or pass for its ranks.
_OF_THE_PARENT_JOB = re.compile(r"(SLURM|SLURMD|SRUN)_(?!CONF(_SERVER)?$|JWT$|CLUSTERS$).*|(LOCAL_)?(RANK|WORLD_SIZE)")
# A user's defaults, such as SQUEUE_STATES, would hide jobs that run or show those that have ended.
_FILTERS = ("SQUEUE_", "SCANCEL_")
_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Queued:
    job: str
    state: str
    reason: str


def _call(*words: str) -> subprocess.CompletedProcess[str]:
    environment = {
        name: value
        for name, value in os.environ.items()
        if not _OF_THE_PARENT_JOB.fullmatch(name) and not name.startswith(_FILTERS)
    }
    try:
        return subprocess.run(
            words, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        raise RefusedError(f"`{words[0]}` was not found. Run this on a login node of a SLURM cluster.") from None
    except subprocess.TimeoutExpired:
        return subprocess.CompletedProcess(words, 1, "", f"no answer in {_TIMEOUT_SECONDS} s")


def _config() -> str:
    return _call("scontrol", "show", "config").stdout


def counts_memory() -> bool:
    """Where it does not, nodes may be listed with 1 MB, and a request for more is refused."""
    return bool(re.search(r"^SelectTypeParameters\s*=.*MEMORY", _config(), re.M | re.I))


def largest_array() -> int | None:
    config = _config()
    return min(map(int, re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.M)), default=None)


def submit(arguments: Sequence[str]) -> str:
    done = _call("sbatch", "--parsable", *arguments)
    job = re.search(r"^(\d+)(;.*)?$", done.stdout, re.M)
    if done.returncode or not job:
        cause = " ".join(line.removeprefix("sbatch: ").removeprefix("error: ") for line in done.stderr.splitlines()[:4])
        raise RefusedError(f"sbatch refused the job: {cause.rstrip('.')}. Check the SLURM options.")
    return job[1]


def cancel(jobs: Sequence[str], *, only_pending: bool = False) -> None:
    if jobs:
        _call("scancel", "--quiet", *["--state=PENDING"] * only_pending, *jobs)


def queued(jobs: Sequence[str], *, ending: bool = False) -> list[Queued]:
    """The tasks of those arrays that are pending or running.

    With `ending`, also those that their node is cleaning up after, which can take minutes. A requeued task is one.
    """
    done = _call("squeue", "--noheader", "--all", "--array", f"--jobs={','.join(jobs)}", "--format=%F|%T|%r")
    if done.returncode and "Invalid job id" not in done.stderr:  # Which means that all have been forgotten.
        raise RiffleError(f"squeue failed: {done.stderr.strip()}")
    tasks = (Queued(*line.split("|", 2)) for line in done.stdout.splitlines() if line.count("|") >= 2)
    return [task for task in tasks if ending or task.state != "COMPLETING"]
