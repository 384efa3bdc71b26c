"""The folder of one submission: what its tasks are to run, their logs, and how far its arrays have come.

call.json            the command, and its arrays
listings/            the files of its inputs
N.sh, N.job.json     the script of array N, and its job once it is submitted
N.done.json          the array that is due after it, or the summary of the whole
N.failed.json        why its tasks failed
"""

import contextlib
import dataclasses
import json
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from riffle.engine.call import QueuedPhase
from riffle.engine.executors.slurm import commands
from riffle.engine.executors.slurm.arrays import Array
from riffle.engine.executors.slurm.commands import JobId, Queued
from riffle.engine.records import FORMAT
from riffle.storage.atomic import PendingFile, replace_file


@dataclass(frozen=True)
class Due:
    array: int
    units: int | None
    """Those that its first phase has left."""


@dataclass(frozen=True)
class Submission:
    folder: Path

    @classmethod
    def new(cls, bookkeeping: Path) -> "Submission":
        return cls(bookkeeping.absolute() / "slurm" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    @classmethod
    def latest_in(cls, bookkeeping: Path) -> "Submission | None":
        """Of those that sbatch accepted."""
        files = sorted(bookkeeping.absolute().glob("slurm/*/call.json"), key=lambda file: -file.stat().st_mtime_ns)
        return next((own for own in (cls(file.parent) for file in files) if own.jobs()), None)

    def describe(self, arrays: list[Array], **call: Any) -> None:
        self._save("call.json", **call, arrays=[dataclasses.asdict(array) for array in arrays])

    @cached_property
    def call(self) -> dict[str, Any]:
        return self._load("call.json")

    @property
    def is_outdated(self) -> bool:
        """An earlier riffle made it, with an array for each phase. It can be looked at, but not run."""
        return "arrays" not in self.call

    @cached_property
    def arrays(self) -> list[Array]:
        if self.is_outdated:
            names = (QueuedPhase(step["stage"], step["phase"]).name for step in self.call.get("steps", ()))
            return [Array(phases=[name], log=name.replace(": ", "-")) for name in names]
        return [Array(**array) for array in self.call["arrays"]]

    @property
    def listings(self) -> Path:
        return self.folder / "listings"

    def script(self, array: int) -> Path:
        return self.folder / f"{array}.sh"

    def log(self, array: int, task: str) -> Path:
        return self.folder / f"{self.arrays[array].log}-{task}.log"

    def note_job(self, array: int, job: JobId) -> None:
        self._save(f"{array}.job.json", job=dataclasses.asdict(job))

    def jobs(self) -> dict[int, JobId]:
        """By array. One that had no work, or is not yet due, has none."""
        if self.is_outdated:
            return dict(zip(range(len(self.arrays)), map(JobId, self._load("jobs.json").get("jobs", ())), strict=False))
        noted = {array: self._load(f"{array}.job.json") for array in range(len(self.arrays))}
        return {array: JobId(**own["job"]) for array, own in noted.items() if own}

    def queued(self, *, ending: bool = False, patience: float | None = None) -> list[Queued]:
        """The tasks of all its arrays, even of one that the last of another submits meanwhile."""
        while True:
            jobs = self.jobs()
            tasks = commands.queued(jobs.values(), ending=ending, patience=patience)
            if tasks or self.refreshed().jobs() == jobs:
                return tasks

    def is_under_way(self, identity: str) -> bool:
        is_ours = not self.is_outdated and self.call["identity"] == identity
        return is_ours and not self.is_cancelled and bool(self.queued())

    def note_outcome(self, array: int, summary: dict[str, Any]) -> None:
        """The first stands: a task that comes late may find the next array at work already."""
        if summary.get("paused"):
            due = next(number for number, own in enumerate(self.arrays) if summary["next_phase"] in own.phases)
            self.note_first(f"{array}.done", next=due, units=summary["units_to_run"])
        else:
            self.note_first(f"{array}.done", next=len(self.arrays), summary=summary)

    def due(self) -> Due | None:
        """The array that has yet to finish, whether or not it is submitted. None once the job is done."""
        due = Due(0, self.call.get("units"))
        while due.array < len(self.arrays) and (done := self._load(f"{due.array}.done.json")):
            due = Due(done.get("next", due.array + 1), done.get("units"))
        return due if due.array < len(self.arrays) else None

    def summary(self) -> dict[str, Any]:
        outcomes = (self._load(f"{array}.done.json") for array in range(len(self.arrays)))
        return next(own["summary"] for own in outcomes if "summary" in own)

    def note_failure(self, array: int, message: str, log: Path, *, refused: bool) -> None:
        self._save(f"{array}.failed.json", message=message, log=log.name, refused=refused)

    def failure(self, array: int) -> dict[str, Any]:
        return self._load(f"{array}.failed.json")

    def note_refusal(self, array: int, message: str) -> None:
        self._save(f"{array}.refused.json", message=message)

    def refusal(self, array: int) -> str | None:
        """Why a task could not submit it."""
        return self._load(f"{array}.refused.json").get("message")

    def cancel(self) -> None:
        """The note stops an array that a task is submitting just now."""
        with contextlib.suppress(OSError):
            self.note_first("cancelled")
        commands.cancel(self.jobs().values())

    @property
    def is_cancelled(self) -> bool:
        return bool(self._load("cancelled.json"))

    def note_ran(self, array: int, ran: Counter[str]) -> None:
        self._save(f"{array}.ran-{secrets.token_hex(6)}.json", ran=ran)

    def ran(self) -> Counter[str]:
        return sum((Counter(self._load(file.name).get("ran")) for file in self.folder.glob("*.ran-*")), Counter())

    def refreshed(self) -> "Submission":
        """NFS remembers that a file was absent, until its folder is seen to change."""
        with contextlib.suppress(OSError):
            PendingFile(self.folder / "refresh").discard()
        return self

    def note_first(self, name: str, **content: Any) -> bool:
        """Whether no other process has noted that before."""
        with PendingFile(self.folder / f"{name}.json") as file:
            file.write(_encode(content))
            return file.publish()

    def _save(self, name: str, **content: Any) -> None:
        replace_file(self.folder / name, _encode(content))

    def _load(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}


def _encode(content: dict[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **content}).encode()
