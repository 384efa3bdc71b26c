"""A command as plain data, so that other processes can recognize it or repeat it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from riffle._version import __version__
from riffle.engine.machine import Needs
from riffle.engine.options import Options
from riffle.engine.records import BOOKKEEPING
from riffle.storage.identity import hash_value
from riffle.storage.places import Named, Place, local_side, output_at


@dataclass(frozen=True)
class QueuedPhase:
    """A phase of a stage, and what a SLURM task needs to run it."""

    stage: str
    phase: str
    gpus: Callable[[], tuple[str, ...]] | None = None
    """If it needs a GPU: lists those of this machine."""
    threads: int = 1
    memory: int = 0
    unit_bytes: float | None = None
    """If its units are cut smaller than pieces."""

    @classmethod
    def of(cls, stage: str, phase: str, needs: Needs, unit_bytes: float | None = None) -> "QueuedPhase":
        return cls(stage, phase, needs.gpus, needs.threads, needs.memory, unit_bytes)

    @property
    def needs_gpus(self) -> bool:
        return self.gpus is not None

    @property
    def name(self) -> str:
        return self.stage if self.stage == self.phase else f"{self.stage}: {self.phase}"


@dataclass(frozen=True)
class Call:
    function: str
    """Its name in `riffle`."""
    arguments: dict[str, Any]
    """As JSON, without the options of running."""
    output: Place
    bookkeeping: Path
    """Where ranks and SLURM tasks meet."""
    planned: dict[str, Any] = field(default_factory=dict)
    """What the files that its arguments name held: code, models and thresholds."""

    @classmethod
    def writing(cls, function: str, parameters: dict[str, Any], output: Named) -> tuple["Call", Options]:
        """For a command with an output folder. `parameters` is as for `of`."""
        options = Options.checked(**parameters["running"])
        return cls.of(function, parameters, output_at(output, options.scratch)), options

    @classmethod
    def of(cls, function: str, parameters: dict[str, Any], output: Place, bookkeeping: Path | None = None) -> "Call":
        """`parameters` is the function's `locals()`, taken before it has any others."""
        arguments = {name: _plain(value) for name, value in parameters.items() if name != "running"}
        return cls(function, arguments, output, bookkeeping or local_side(output) / BOOKKEEPING)

    def with_planned(self, planned: dict[str, Any]) -> "Call":
        return replace(self, planned=_plain(planned))

    def identity(self, options: Options) -> str:
        """Processes for which this is equal can do each other's work."""
        shared = [options.update, options.later, options.reads()]
        return hash_value([__version__, os.getuid(), self.function, self.arguments, self.planned, shared])[:16]


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    return int(value) if isinstance(value, Integral) else repr(value)
