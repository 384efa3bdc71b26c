"""Divide a command's phases among arrays, and say what each asks of sbatch."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

from riffle.engine.call import QueuedPhase
from riffle.engine.executors.slurm import commands
from riffle.engine.options import Options
from riffle.errors import RefusedError
from riffle.formats.files.pieces import PIECE_BYTES

DEFAULT_TASKS = 8

# Python, an interpreter for each worker, and their libraries.
_BASE_MEGABYTES = 600

# Of sbatch's options: the long name, which may be cut short, and the letter.
_DEPENDENCY = (r"dep\w*", "d")
_BEGIN = ("begin", "b")
_CLUSTERS = ("clusters?", "M")
_CPUS = ("cpus-per-task", "c")
_CPUS_PER_GPU = ("cpus-per-gpu", "")
_GPUS = ("gpus(?:-per-(?:node|task))?", "G")
_GRES = ("gres", "")
_MEMORY = ("mem(?:-per-[cg]pu)?", "")


@dataclass(frozen=True, kw_only=True)
class Array:
    phases: list[str]
    log: str
    """What the names of its logs start with."""
    sbatch: list[str] = field(default_factory=list)
    clusters: str = ""
    workers: int = 1
    most_tasks: int = 1
    later_units: int | None = None
    """An estimate for the largest of its phases after the first, whose units are not known until they run."""
    has_accounts: bool = True

    @property
    def name(self) -> str:
        return " to ".join(dict.fromkeys([self.phases[0], self.phases[-1]]))

    def width(self, units: int | None) -> int:
        """`units` are those that its first phase has left."""
        if units is None or self.later_units is None:
            return self.most_tasks
        return min(self.most_tasks, math.ceil(max(units, self.later_units, 1) / self.workers))


def require_use_of_gpus(phases: Sequence[QueuedPhase], options: Options) -> None:
    if options.gpus and not any(phase.needs_gpus for phase in phases):
        raise RefusedError(
            f"Nothing in this job would use the GPUs of {'--gpu-sbatch' if options.gpu_sbatch else '--gpus'}. They are "
            "for transformer classifiers, unless --device is cpu, and for a `python` annotator with `gpu = true`. "
            "Add that key, or leave the option out."
        )
    if _take(options.gpu_sbatch, _DEPENDENCY)[0]:
        raise RefusedError("--dependency holds back the whole job. Move it from --gpu-sbatch to --sbatch.")


def waits_for_a_job(options: Options) -> bool:
    return bool(_take(options.sbatch, _DEPENDENCY)[0])


def plan_arrays(command: str, phases: Sequence[QueuedPhase], options: Options, volume: int | None) -> list[Array]:
    """`volume` is about the bytes that go through each phase."""
    arrays, site_of = list[Array](), cache(commands.site)
    for (on_gpus, threads), alike in groupby(phases, lambda phase: (phase.needs_gpus, phase.threads)):
        own, given = list(alike), [*options.sbatch, *(options.gpu_sbatch if on_gpus else ())]
        if arrays:  # These say when the job starts. SLURM refuses a dependency on a job that it has forgotten.
            given = [word for word in _take(_take(given, _DEPENDENCY)[1], _BEGIN)[1] if word not in ("--hold", "-H")]
        clusters, given = _take(given, _CLUSTERS)
        clusters = clusters or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS") or ""
        gpus, given = _with_gpus(given, options.gpus or 1) if on_gpus else (0, given)
        cpus, site = _take(given, _CPUS)[0], site_of(clusters)
        workers = options.workers or gpus or max(1, int(cpus) // threads if cpus.isdecimal() else 1)
        named = {"partition": options.partition, "time": options.time, "account": options.account}
        words = [f"--job-name=riffle-{command}{'-gpu' * on_gpus}"]
        words += [f"--{name}={value}" for name, value in named.items() if value is not None]
        if workers * threads > 1 and not _take(given, _CPUS_PER_GPU)[0]:
            words.append(f"--cpus-per-task={workers * threads}")
        if site.counts_memory and not _take(given, _MEMORY)[0]:
            memory = options.memory + max(phase.memory for phase in own)
            words.append(f"--mem={workers * ((memory >> 20) + _BASE_MEGABYTES)}M")
        array = Array(
            phases=[phase.name for phase in own],
            log=f"{len(arrays)}-task",
            sbatch=[*words, *given],
            clusters=clusters,
            workers=workers,
            most_tasks=min(filter(None, (options.tasks or DEFAULT_TASKS, site.largest_array))),
            later_units=_most_units(own[1:], volume),
            has_accounts=site.has_accounts,
        )
        arrays.append(array)
    if options.submit_all and len({array.clusters for array in arrays}) > 1:
        raise RefusedError("With --submit-all each array depends on the last, so all need the same --clusters.")
    return arrays


def _most_units(phases: Sequence[QueuedPhase], volume: int | None) -> int | None:
    if volume is None:
        return None if phases else 0
    return max((math.ceil(volume / (phase.unit_bytes or PIECE_BYTES)) for phase in phases), default=0)


def _with_gpus(given: list[str], count: int) -> tuple[int, list[str]]:
    """How many GPUs a task gets, and the options with a request for them. The user's own may name a type."""
    gres, others = _take(given, _GRES)
    if asked := _take(given, _GPUS)[0] or next((one for one in gres.split(",") if one.startswith("gpu")), ""):
        last = asked.rpartition(":")[2]
        return max(1, int(last)) if last.isdecimal() else 1, given
    # sbatch keeps only the last --gres.
    return count, [*others, f"--gres={','.join(filter(None, [gres, f'gpu:{count}']))}"]


def _take(words: Sequence[str], option: tuple[str, str]) -> tuple[str, list[str]]:
    """The last value of that option, and the words without it."""
    name, letter = option
    pattern = re.compile(rf"--{name}(?:=(.*))?" + (rf"|-{letter}(.+)?" if letter else ""), re.DOTALL)
    value, others, left = "", [], iter(words)
    for word in left:
        if found := pattern.fullmatch(word):
            value = found[found.lastindex] if found.lastindex else next(left, "")
        else:
            others.append(word)
    return value, others
