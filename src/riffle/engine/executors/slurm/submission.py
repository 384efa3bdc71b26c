"""The folder of one submission: what its tasks are to run, their logs, and the mark of each phase that is done."""

import contextlib
import dataclasses
import json
import secrets
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from riffle.engine.call import QueuedPhase
from riffle.engine.records import FORMAT
from riffle.storage.atomic import PendingFile, replace_file


@dataclass(frozen=True)
class Submission:
    folder: Path

    @classmethod
    def new(cls, bookkeeping: Path) -> "Submission":
        return cls(bookkeeping.absolute() / "slurm" / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")

    @classmethod
    def all_in(cls, bookkeeping: Path) -> list["Submission"]:
        """The latest first."""
        files = sorted(bookkeeping.absolute().glob("slurm/*/jobs.json"), key=lambda file: -file.stat().st_mtime_ns)
        return [cls(file.parent) for file in files]

    def describe(self, identity: str, function: str, arguments: dict[str, Any], phases: list[QueuedPhase]) -> None:
        listed = [dataclasses.asdict(phase) for phase in phases]
        self._save("call.json", identity=identity, function=function, arguments=arguments, steps=listed)

    def call(self) -> dict[str, Any]:
        return self._load("call.json") or {}

    def phases(self) -> list[QueuedPhase]:
        return [QueuedPhase(**phase) for phase in self.call().get("steps", ())]

    def note_jobs(self, jobs: list[str]) -> None:
        self._save("jobs.json", jobs=jobs)

    def jobs(self) -> list[str]:
        return (self._load("jobs.json") or {}).get("jobs", [])

    def note_done(self, phase: int, summary: dict[str, Any]) -> None:
        self._save(f"{phase}.done.json", summary=summary)

    def summary(self, phase: int) -> dict[str, Any] | None:
        """None unless the phase is done."""
        return (self._load(f"{phase}.done.json") or {}).get("summary")

    def note_failure(self, phase: int, message: str, log: Path, *, refused: bool) -> None:
        self._save(f"{phase}.failed.json", message=message, log=log.name, refused=refused)

    def failure(self, phase: int) -> dict[str, Any] | None:
        return self._load(f"{phase}.failed.json")

    def note_ran(self, phase: int, ran: Counter[str]) -> None:
        self._save(f"{phase}.ran-{secrets.token_hex(6)}.json", ran=ran)

    def ran(self) -> Counter[str]:
        return sum((Counter((self._load(f.name) or {}).get("ran")) for f in self.folder.glob("*.ran-*")), Counter())

    def refreshed(self) -> "Submission":
        """NFS remembers that a file was absent, until its folder is seen to change."""
        with contextlib.suppress(OSError):
            PendingFile(self.folder / "refresh").discard()
        return self

    def log(self, phase: int, task: str) -> Path:
        return self.folder / f"{self.phases()[phase].name.replace(': ', '-')}-{task}.log"

    def _save(self, name: str, **content: Any) -> None:
        replace_file(self.folder / name, json.dumps({"format": FORMAT, **content}).encode())

    def _load(self, name: str) -> dict[str, Any] | None:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (FileNotFoundError, ValueError):
            return None
