"""The options that every stage takes. None of them affects what is written."""

import contextlib
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from riffle.errors import RefusedError, require_integer

DEFAULT_MEMORY = "1GB"

_SMALLEST_MEMORY = 1 << 20
_LIBRARY_BYTES = 300 << 20
_SIZE = re.compile(r"(?P<number>\d+(\.\d+)?) *((?P<prefix>[KMGT])I?)?B?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Needs:
    """What one worker of a stage needs."""

    new_interpreter: bool = False
    """A user's libraries, and torch, may not survive a fork."""
    memory: int = 0
    """For its models, besides `--memory`."""
    threads: int = 1
    gpus: Callable[[], tuple[str, ...]] | None = None
    """If it needs a GPU: lists those of the machine that it is on."""


LIGHT = Needs()


@dataclass(frozen=True, kw_only=True)
class Options:
    workers: int | None
    memory: int
    update: bool
    dry_run: bool
    progress: bool

    @classmethod
    def checked(
        cls,
        workers: int | None = None,
        memory: int | str = DEFAULT_MEMORY,
        executor: str = "local",
        update: bool = False,
        dry_run: bool = False,
        progress: bool = False,
    ) -> "Options":
        if executor != "local":
            raise RefusedError(f"There is no executor {executor!r}. The only one is 'local'.")
        budget = _parse_size(memory)
        if workers is not None:
            require_integer("--workers", workers, minimum=1)
        return cls(workers=workers, memory=budget, update=update, dry_run=dry_run, progress=progress)

    def workers_here(self, needs: Needs) -> int:
        """As many as were asked for, else one for each GPU, else what this machine's CPUs and memory allow."""
        if self.workers or needs.gpus:
            return self.workers or max(1, len(needs.gpus() if needs.gpus else ()))
        by_memory = _granted_memory() // (self.memory + needs.memory + _LIBRARY_BYTES)
        return max(1, min(granted_cpus() // needs.threads, by_memory))


def _parse_size(size: int | str) -> int:
    match = _SIZE.fullmatch(str(size).strip())
    if match:
        value = int(float(match["number"]) * 1024 ** " KMGT".index((match["prefix"] or " ").upper()))
        if value >= _SMALLEST_MEMORY:
            return value
    raise RefusedError(f"--memory must be a size of at least 1MB, such as 512MB or 2GB, not {size!r}.")


def granted_cpus() -> int:
    """SLURM grants CPUs by affinity and containers by quota, while every core stays visible."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [math.ceil(quota / period) for quota, period in _cgroup_limits("", "cpu.max")]
    return min([cpus, *quotas])


def _granted_memory() -> int:
    limits = _cgroup_limits("", "memory.max") + _cgroup_limits("memory", "memory.limit_in_bytes")
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *(limit for (limit,) in limits)])


def _cgroup_limits(controller: str, name: str) -> list[list[int]]:
    """The numbers in that file of this process's control group and of each group above it."""
    limits = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for folder in (Path(group), *Path(group).parents) if controllers == controller else ():
                with contextlib.suppress(OSError, ValueError):  # No such file, or the word "max".
                    text = Path("/sys/fs/cgroup", controller, *folder.parts[1:], name).read_text()
                    limits.append([int(word) for word in text.split()])
    return limits
