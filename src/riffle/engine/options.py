"""The options that every stage takes: how it reads its input, and how it runs."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from riffle.engine.rank import Rank, find_rank
from riffle.errors import RefusedError, as_integer, require_choice
from riffle.formats.files.options import STRICT, Reading, ReadingKeywords, parse_reading, parse_size
from riffle.keys import as_names
from riffle.storage.places import on_disk

EXECUTORS = ("local", "slurm", "ray")

_SMALLEST_MEMORY = 1 << 20
_PRIVATE = ("later", "tally", "keep_going", "planned")
_FOR_SLURM = ("tasks", "partition", "time", "gpus", "account", "sbatch", "gpu_sbatch", "detach", "submit_all")
# Each would break the arrays, or hide their logs.
_SBATCH_OF_OUR_OWN = re.compile(r"--(array|output|error|wrap|wait|test-only)(=.*)?|-[aoeW].*")


class Running(ReadingKeywords, total=False):
    """How a stage runs. None of these changes what is written."""

    workers: int | None
    memory: int | str
    executor: str
    scratch: str | os.PathLike[str] | None
    update: bool
    dry_run: bool
    progress: bool
    tasks: int | None
    partition: str | None
    time: str | None
    gpus: int | None
    account: str | None
    sbatch: str | Sequence[str] | None
    gpu_sbatch: str | Sequence[str] | None
    detach: bool
    submit_all: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    workers: int | None = None
    memory: int = 1 << 30
    executor: str = "local"
    scratch: Path | None = None
    update: bool = False
    dry_run: bool = False
    progress: bool = False
    tasks: int | None = None
    partition: str | None = None
    time: str | None = None
    gpus: int = 0
    account: str | None = None
    sbatch: tuple[str, ...] = ()
    gpu_sbatch: tuple[str, ...] = ()
    detach: bool = False
    submit_all: bool = False
    reading: Reading = STRICT
    rank: Rank = field(default_factory=Rank)
    keep_going: bool = False
    """After a unit has failed, run the others all the same."""
    later: tuple[str, ...] = ()
    """In a SLURM task: the phases of later arrays. It stops at the first that has work."""
    tally: Counter[str] | None = None
    """In a SLURM task: gets the units that it ran, by output."""
    planned: dict[str, Any] | None = None
    """In a SLURM task: that of the call that was submitted."""

    @classmethod
    def checked(cls, **given: Any) -> "Options":
        """From the keywords of `Running`."""
        private = {name: given.pop(f"_{name}") for name in _PRIVATE if f"_{name}" in given}
        if unknown := given.keys() - Running.__annotations__.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given = {name: value for name, value in given.items() if value is not None}
        given["reading"] = parse_reading(
            **{name: given.pop(name) for name in ReadingKeywords.__annotations__ if name in given}
        )
        executor = given.get("executor", "local")
        require_choice("--executor", executor, EXECUTORS)
        if executor != "slurm" and not private and (name := next(filter(given.get, _FOR_SLURM), None)):
            raise RefusedError(f"--{name.replace('_', '-')} is for SLURM. Add --executor slurm, or leave it out.")
        for name, minimum in (("workers", 1), ("tasks", 1), ("gpus", 0)):
            given |= {name: as_integer(f"--{name}", given[name], minimum=minimum)} if name in given else {}
        for name, parse in (("memory", _parse_memory), ("scratch", partial(on_disk, what="--scratch"))):
            given |= {name: parse(given[name])} if name in given else {}
        for name in given.keys() & {"sbatch", "gpu_sbatch"}:
            given[name] = _parse_sbatch(f"--{name.replace('_', '-')}", given[name])
        if given.get("gpu_sbatch"):
            given.setdefault("gpus", 1)
        # A command that submits work may itself run inside a job.
        return cls(**given, **private, rank=find_rank(os.environ) if executor == "local" else Rank())

    def for_slurm_tasks(self) -> dict[str, Any]:
        scratch = self.scratch and str(self.scratch)
        return {
            "workers": self.workers,
            "memory": self.memory,
            "scratch": scratch,
            "update": self.update,
            "gpus": self.gpus,
            **self.reads(),
        }

    def reads(self) -> ReadingKeywords:
        reading = self.reading
        return ReadingKeywords(
            on_error="skip" if reading.skip else "fail",
            include=list(reading.include),
            exclude=list(reading.exclude),
            encoding=reading.encoding,
            max_record=reading.max_record,
            header=reading.header,
            quotes=reading.quotes,
            rows_key=reading.rows_key,
            split=reading.split,
            lines=reading.lines,
            extract=reading.extract,
        )


def _parse_memory(size: int | str) -> int:
    return parse_size("--memory", size, _SMALLEST_MEMORY)


def _parse_sbatch(flag: str, given: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = tuple(word for part in as_names(given) for word in shlex.split(part))
    except ValueError as error:
        raise RefusedError(f"{flag} is not valid ({error}). Give it as in {flag}='--qos=high --mem=8G'.") from error
    if words and not words[0].startswith("-"):
        raise RefusedError(f"{flag} takes options with their dashes, as in {flag}=--qos=high, not {words[0]!r}.")
    if taken := next(filter(_SBATCH_OF_OUR_OWN.fullmatch, words), None):
        raise RefusedError(f"riffle sets {taken.partition('=')[0]} itself. Leave it out of {flag}.")
    return words
