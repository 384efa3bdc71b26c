"""Time whole commands, and watch their memory."""

import contextlib
import os
import resource
import shutil
import statistics
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

Command = Sequence[object]
Row = tuple[str, str, str, str, bool]
"""The work, riffle's figure, the peer's, the result against the target, and whether that is met."""


def ratio(work: str, ours: float, peer: str, theirs: float, target: float) -> Row:
    times = theirs / ours
    result = f"{float(f'{times:.3g}'):,g} times (target {target:,})"
    return work, f"{ours:.3g} s", f"{peer}: {theirs:.3g} s", result, times >= target


def rates(work: str, ours: float, peer: str, theirs: float, target: float) -> Row:
    """Both in bytes for each second of processor time."""
    figures = f"{ours / 1e6:.3g} MB/s", f"{peer}: {theirs / 1e6:.3g} MB/s"
    return work, *figures, f"{ours / theirs:.0f} times (target {target})", ours >= target * theirs


def at_most(work: str, ours: float, peer: str, theirs: float, target: float, unit: str = "s") -> Row:
    spelled = (f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}" for value in (ours, theirs))
    result = f"{ours / theirs:.3g} times as {'long' if unit == 's' else 'much'} (target {target} at most)"
    return work, next(spelled), f"{peer}: {next(spelled)}", result, ours <= target * theirs


def clear(output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir(parents=True)
    os.sync()  # No side pays for the writes of the one before.


def seconds_of(command: Command) -> float:
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def processor_seconds(command: Command, output: Path, rounds: int) -> float:
    """Of the command and its workers, after a first run that fills the cache."""
    taken = []
    for _ in range(rounds + 1):
        clear(output)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds_of(command)
        taken.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return statistics.median(taken[1:])


def median_seconds(commands: dict[str, Command], output: Path, rounds: int) -> dict[str, float]:
    """The commands take turns, so that a slow spell of the machine falls on all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            clear(output)
            seconds[name].append(seconds_of(command))
    clear(output)
    for name, times in seconds.items():
        print(f"  {name}: {', '.join(f'{taken:.2f}' for taken in times)} s", flush=True)
    return {name: statistics.median(times) for name, times in seconds.items()}


def peak_megabytes(command: Command, output: Path) -> float:
    return timed_peak(command, output, 0.01)[1]


def timed_peak(command: Command, output: Path, pause: float = 0.1) -> tuple[float, float]:
    """The seconds, and the most resident megabytes of the command and its workers. Shared pages count in each."""
    clear(output)
    started = time.perf_counter()
    process, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(member.memory_info().rss for member in (process, *process.children(recursive=True))))
        time.sleep(pause)
    seconds = time.perf_counter() - started
    clear(output)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return seconds, peak / 1e6
