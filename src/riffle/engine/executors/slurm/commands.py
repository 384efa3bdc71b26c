"""The scheduler's own commands. Nothing here needs accounting, which some sites lack."""

import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from riffle.errors import RefusedError, RiffleError

# Those of a job that submits another would bind the new one to its CPUs, or pass for its ranks.
_OF_THE_PARENT_JOB = re.compile(r"(SLURM|SLURMD|SRUN)_(?!CONF(_SERVER)?$|JWT$).*|(LOCAL_)?(RANK|WORLD_SIZE)")
# A user's defaults, such as SQUEUE_STATES, would hide jobs that run or show those that have ended.
_DEFAULTS = ("SQUEUE_", "SCANCEL_", "SBATCH_CLUSTERS", "SBATCH_MEM_BIND")
# The commands exit with 1 whatever went wrong, so only their words tell a busy controller from a refusal.
_NO_ANSWER = re.compile(
    r"Socket timed out|Unable to contact slurm controller|Zero Bytes were transmitted|temporarily un(avail)?able"
    r"|in standby mode|Communication connection failure|Connection (refused|reset|timed out)",
    re.IGNORECASE,
)
_TIMEOUT_SECONDS = 120
_PATIENCE_SECONDS = 600.0
_FIRST_PAUSE_SECONDS = 1.0


class NoAnswerError(RiffleError):
    """The controller is busy or down. What was asked may have been done all the same."""


class QueueFullError(RefusedError):
    """The site lets this user queue no more jobs, and each task of an array counts as one."""


@dataclass(frozen=True)
class JobId:
    number: str
    cluster: str = ""
    """Only if --clusters chose it."""


@dataclass(frozen=True)
class Queued:
    job: JobId
    state: str
    reason: str


@dataclass(frozen=True)
class Site:
    counts_memory: bool
    """Where it does not, nodes may be listed with 1 MB, and a request for more is refused."""
    largest_array: int | None
    has_accounts: bool


def _call(words: Sequence[str], variables: Mapping[str, str | None] | None = None) -> subprocess.CompletedProcess[str]:
    environment = {
        name: value
        for name, value in {**os.environ, **(variables or {})}.items()
        if value is not None and not _OF_THE_PARENT_JOB.fullmatch(name) and not name.startswith(_DEFAULTS)
    }
    try:
        done = subprocess.run(
            words,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="surrogateescape",
            timeout=_TIMEOUT_SECONDS,
        )
    except (FileNotFoundError, PermissionError):
        raise RefusedError(f"`{words[0]}` was not found. Run this on a login node of a SLURM cluster.") from None
    except subprocess.TimeoutExpired:
        raise NoAnswerError(f"`{words[0]}` got no answer from SLURM's controller in {_TIMEOUT_SECONDS} s.") from None
    if done.returncode and _NO_ANSWER.search(done.stderr):
        raise NoAnswerError(f"`{words[0]}` got no answer from SLURM's controller ({_cause(done)}).")
    return done


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    lines = (line.removeprefix(f"{done.args[0]}: ").removeprefix("error: ") for line in done.stderr.splitlines()[:4])
    return " ".join(lines).rstrip(".")


def _pauses(patience: float | None) -> Iterator[float]:
    deadline, seconds = time.monotonic() + (_PATIENCE_SECONDS if patience is None else patience), _FIRST_PAUSE_SECONDS
    while time.monotonic() + seconds < deadline:
        yield seconds
        seconds = min(2 * seconds, 30)


def _wait_after(error: NoAnswerError, pauses: Iterator[float]) -> None:
    if (seconds := next(pauses, None)) is None:
        raise error
    if seconds > 4 * _FIRST_PAUSE_SECONDS:
        print(f"{error} Asking again.", file=sys.stderr, flush=True)
    time.sleep(seconds)


def _ask(*words: str, cluster: str = "", patience: float | None = None) -> str:
    """For what may be asked twice."""
    pauses = _pauses(patience)
    while True:
        try:
            done = _call([words[0], *[f"--clusters={cluster}"] * bool(cluster), *words[1:]])
        except NoAnswerError as error:
            _wait_after(error, pauses)
            continue
        if done.returncode and "Invalid job id" not in done.stderr:  # Which means that it has been forgotten.
            raise RiffleError(f"`{words[0]}` failed: {_cause(done)}.")
        return done.stdout


def site(clusters: str) -> Site:
    """Of several clusters, the first stands for all."""
    config = _ask("scontrol", "show", "config", cluster="" if clusters == "all" else clusters.partition(",")[0])
    limits = re.findall(r"(?:^MaxArraySize\s*=\s*|max_array_tasks=)(\d+)", config, re.M)
    return Site(
        counts_memory=bool(re.search(r"^SelectTypeParameters\s*=.*MEMORY", config, re.M | re.I)),
        largest_array=min(map(int, limits), default=None),
        has_accounts=not re.search(r"^AccountingStorageType\s*=.*(none|null)", config, re.M),
    )


def submit(arguments: Sequence[str], script: str, clusters: str, variables: Mapping[str, str | None]) -> JobId:
    """`variables` are set for the job, or with None unset. No other job may have this script."""
    pauses = _pauses(None)
    while True:
        try:
            done = _call(["sbatch", "--parsable", *arguments, script], variables)
        except NoAnswerError as error:
            _wait_after(error, pauses)
            if job := find(script, clusters):
                return job
            continue
        if not done.returncode and (named := re.search(r"^(\d+)(?:;(.*))?$", done.stdout, re.M)):
            return JobId(named[1], (named[2] or "") if clusters else "")
        raise _refusal(done)


def try_out(arguments: Sequence[str], script: str) -> None:
    """Refuses what sbatch would, unless that may be over by the time that the job is submitted."""
    with contextlib.suppress(NoAnswerError, QueueFullError):
        done = _call(["sbatch", "--test-only", *arguments, script])
        if done.returncode and not re.search(r"down, drained|nodes are busy", done.stderr):
            raise _refusal(done)


def _refusal(done: subprocess.CompletedProcess[str]) -> RefusedError:
    if "SubmitJob" in done.stderr:
        return QueueFullError(f"sbatch refused the job: {_cause(done)}. Run again when fewer of your jobs are queued.")
    return RefusedError(f"sbatch refused the job: {_cause(done)}. Check the SLURM options.")


def find(script: str, clusters: str) -> JobId | None:
    """The job with that script, if a submission whose answer was lost went through."""
    own = ("--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%F|%o")
    for cluster in clusters.split(","):
        for line in _ask("squeue", *own, cluster=cluster).splitlines():
            number, _, command = line.partition("|")
            if line.startswith("CLUSTER: "):
                cluster = line.split()[1]
            elif command.split("/")[-2:] == script.split("/")[-2:]:
                return JobId(number, cluster)
    return None


def _by_cluster(jobs: Iterable[JobId]) -> dict[str, list[str]]:
    numbers: dict[str, list[str]] = {}
    for job in jobs:
        numbers.setdefault(job.cluster, []).append(job.number)
    return numbers


def cancel(jobs: Iterable[JobId], *, only_pending: bool = False) -> None:
    """It may fail: a task that starts all the same finds in the submission that it is not wanted."""
    for cluster, numbers in _by_cluster(jobs).items():
        with contextlib.suppress(RiffleError):
            _ask("scancel", "--quiet", *["--state=PENDING"] * only_pending, *numbers, cluster=cluster, patience=30)


def how_to_cancel(jobs: Iterable[JobId]) -> str:
    lines = (["scancel", *[f"--clusters={name}"] * bool(name), *numbers] for name, numbers in _by_cluster(jobs).items())
    return "; ".join(map(" ".join, lines))


def queued(jobs: Iterable[JobId], *, ending: bool = False, patience: float | None = None) -> list[Queued]:
    """The tasks of those arrays that are pending or running.

    With `ending`, also those that their node is cleaning up after, which can take minutes. A requeued task is one.
    """
    tasks = []
    for cluster, numbers in _by_cluster(jobs).items():
        own = ("--noheader", "--all", "--array", f"--jobs={','.join(numbers)}", "--format=%F|%T|%r")
        rows = (line.split("|", 2) for line in _ask("squeue", *own, cluster=cluster, patience=patience).splitlines())
        tasks += [Queued(JobId(row[0], cluster), *row[1:]) for row in rows if len(row) == 3]
    return [task for task in tasks if ending or task.state != "COMPLETING"]


def describe(task: str) -> dict[str, str]:
    """The fields of a task, such as `Reason`. It asks once, for a task that has seconds left."""
    return dict(reversed(re.findall(r"(\w+)=(\S*)", _ask("scontrol", "show", "job", task, patience=0))))


def requeue(task: str) -> None:
    _ask("scontrol", "requeue", task, patience=45)
