"""Which of several processes this is, by the variables that launchers set."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from riffle.errors import RefusedError

_ARRAY = tuple(f"SLURM_ARRAY_TASK_{name}" for name in ("ID", "COUNT", "MIN", "MAX", "STEP"))
# That of the shell which `salloc` opens.
_INTERACTIVE_STEP = str(0xFFFFFFFA)


@dataclass(frozen=True)
class Rank:
    number: int = 0
    world: int = 1
    local_number: int = 0
    local_world: int = 1
    """The ranks that share this machine's CPUs and GPUs, as far as is known."""
    has_own_gpus: bool = False
    """Its launcher has divided the GPUs already, and it sees only its own."""


def find_rank(variables: Mapping[str, str]) -> Rank:
    """RANK and WORLD_SIZE, else a SLURM array, the tasks of `srun`, or both."""
    if variables.get("RANK") or variables.get("WORLD_SIZE"):
        here = _pair(variables, "LOCAL_RANK", "LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in variables else (0, 1)
        return Rank(*_pair(variables, "RANK", "WORLD_SIZE"), *here)
    task, tasks = _array(variables)
    # Without a step, these variables describe the allocation, and only one process runs.
    if (
        not variables.get("SLURM_STEP_ID", "").isdecimal()
        or not variables.get("SLURM_PROCID")
        or is_in_interactive_shell(variables)
    ):
        return Rank(task, tasks)
    size = "SLURM_STEP_NUM_TASKS" if variables.get("SLURM_STEP_NUM_TASKS") else "SLURM_NTASKS"
    process, processes = _pair(variables, "SLURM_PROCID", size)
    per_node = re.match(r"\d+", variables.get("SLURM_STEP_TASKS_PER_NODE", ""))
    local = _integer(variables, "SLURM_LOCALID") if variables.get("SLURM_LOCALID") else 0
    local_world = max(int(per_node[0]) if per_node else 1, local + 1)
    return Rank(task * processes + process, tasks * processes, local, local_world, _binds_gpus(variables))


def _binds_gpus(variables: Mapping[str, str]) -> bool:
    """--gpus-per-task and --ntasks-per-gpu imply a binding, unless --gpu-bind says otherwise."""
    in_tres = re.search(r"gpu:([^+]*)", variables.get("SLURM_TRES_BIND", ""))
    if binding := variables.get("SLURM_GPU_BIND", in_tres[1] if in_tres else "").removeprefix("verbose").strip(","):
        return binding != "none"
    implied = variables.get("SLURM_GPUS_PER_TASK") or variables.get("SLURM_NTASKS_PER_GPU")
    return bool(implied) or "gpu" in variables.get("SLURM_TRES_PER_TASK", "")


def is_in_interactive_shell(variables: Mapping[str, str]) -> bool:
    """Under `srun -n8 --pty bash` the variables tell of eight tasks, but only what is typed into that shell runs."""
    if variables.get("SLURM_STEP_ID") == _INTERACTIVE_STEP:
        return True
    if "SLURM_PTY_PORT" not in variables or variables.get("SLURM_PROCID") != "0":
        return False
    try:  # A step that is started from such a shell inherits its port, but has a task of its own.
        program, *words = Path(f"/proc/{variables['SLURM_TASK_PID']}/cmdline").read_bytes().rstrip(b"\0").split(b"\0")
    except (KeyError, OSError):
        return True
    return program.endswith(b"sh") and all(word.startswith(b"-") for word in words)


def _array(variables: Mapping[str, str]) -> tuple[int, int]:
    if not variables.get(_ARRAY[0]):
        return 0, 1
    task, count = (_integer(variables, name) for name in _ARRAY[:2])
    first, last, step = (_integer(variables, name) if variables.get(name) else None for name in _ARRAY[2:])
    given = ", ".join(f"{name}={variables[name]}" for name in _ARRAY if name in variables)
    if 0 in (count, step):
        raise RefusedError(f"No SLURM array has a count or a step of 0 ({given}). Mend or unset these variables.")
    step = step or 1
    if first is None:
        if last is None:  # As in a script that stands in for an array. Wherever its range starts, these ranks differ.
            return task // step % count, count
        first = last - (count - 1) * step
    last = first + (count - 1) * step if last is None else last
    if (last - first) / step + 1 != count:
        raise RefusedError(
            f"This SLURM array is sparse ({given}), so its tasks have no ranks. Use an even range such as --array=0-7; "
            "any size resumes the job."
        )
    if not first <= task <= last or (task - first) % step:
        raise RefusedError(f"{_ARRAY[0]} is not one of its array's tasks ({given}). Mend or unset these variables.")
    return (task - first) // step, count


def _pair(variables: Mapping[str, str], number: str, size: str) -> tuple[int, int]:
    for present, absent in ((number, size), (size, number)):
        if not variables.get(absent):
            raise RefusedError(f"{present} is set, but {absent} is not. Set both, or neither.")
    values = _integer(variables, number), _integer(variables, size)
    if values[0] >= values[1]:
        raise RefusedError(f"{number} is {values[0]}, but {size} is {values[1]}. Ranks count from 0, below {size}.")
    return values


def _integer(variables: Mapping[str, str], name: str) -> int:
    value = variables.get(name, "").strip()
    if not value.isdecimal():
        raise RefusedError(f"{name} must be a whole number from 0 up, not {variables.get(name)!r}. Mend or unset it.")
    return int(value)
