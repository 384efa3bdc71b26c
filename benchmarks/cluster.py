"""What matters at scale: recovery from kills, use of more workers, and the cost of planning."""

import contextlib
import multiprocessing
import os
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import riffle
from benchmarks.corpus import Corpus
from benchmarks.measure import Row, median_seconds
from benchmarks.stages import RIFFLE, annotate_command
from riffle.storage.identity import hash_file

KILLED_RUNS = 200


def _start(work: Callable[[], object], rank: int = 0, world: int = 1) -> multiprocessing.Process:
    """Forked, so that a kill falls in the job and not in the imports."""

    def run() -> None:
        os.setsid()
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world))
        work()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def _checksums(output: Path) -> dict[Path, str]:
    files = (path for path in output.rglob("*") if path.is_file() and ".riffle" not in path.parts)
    return {path.relative_to(output): hash_file(path) for path in files}


def kills(corpus: Corpus, rounds: int) -> Iterator[Row]:
    def build(folder: Path) -> None:
        folder.mkdir()
        lines = corpus.lines.splitlines(keepends=True)[:1800]
        for number in range(6):
            (folder / f"{number}.jsonl").write_bytes(b"".join(lines[number::6]))

    source, output, rng = corpus.once("small", build), corpus.work / "out", random.Random(0)

    def job() -> None:
        riffle.run(source, output, lines_per_shard=200, workers=2)

    seconds = {}
    shutil.rmtree(output, ignore_errors=True)
    job()
    expected = _checksums(output)
    for world in (1, 2):
        shutil.rmtree(output)
        started = time.perf_counter()
        for process in [_start(job, rank, world) for rank in range(world)]:
            process.join()
        seconds[world] = time.perf_counter() - started
    runs = wrong = 0
    while runs < KILLED_RUNS:
        shutil.rmtree(output)
        world, landed = rng.choice([1, 2]), False
        processes = [_start(job, rank, world) for rank in range(world)]
        time.sleep(rng.uniform(0, seconds[world]))
        for process in rng.sample(processes, rng.randint(1, world)):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in processes:
            process.join()
            landed |= process.exitcode == -signal.SIGKILL
            wrong += process.exitcode > 0
        job()
        runs, wrong = runs + landed, wrong + (_checksums(output) != expected)
    yield (
        f"{runs} runs of one or two ranks, killed at random",
        f"{wrong} differ",
        "an undisturbed run",
        "target 0",
        not wrong,
    )


def workers(corpus: Corpus, rounds: int) -> Iterator[Row]:
    output = corpus.work / "out"
    commands = {f"{count}": [*annotate_command(corpus, output), "--workers", count] for count in (1, 2)}
    one, two = median_seconds(commands, output, rounds).values()
    yield (
        "`annotate`, two workers",
        f"{two:.3g} s",
        f"one: {one:.3g} s",
        f"{one / two:.2f} times (target 1.8)",
        one >= 1.8 * two,
    )


def planning(corpus: Corpus, rounds: int) -> Iterator[Row]:
    output, seconds = corpus.work / "out", []
    for count in (10_000, 100_000):

        def build(folder: Path, count: int = count) -> None:
            for number in range(count):
                (folder / f"{number // 100}").mkdir(parents=True, exist_ok=True)
                (folder / f"{number // 100}/{number}.jsonl").write_text(f'{{"text": "page {number}"}}\n')

        command = [*RIFFLE, "run", corpus.once(f"files-{count}", build), output, "--dry-run", "--json"]
        seconds += median_seconds({f"{count:,} files": command}, output, 1).values()
    result = f"{seconds[1] / seconds[0]:.1f} times as long (target 10)"
    yield (
        "Planning 100,000 files",
        f"{seconds[1]:.3g} s",
        f"10,000: {seconds[0]:.3g} s",
        result,
        seconds[1] <= 10 * seconds[0],
    )

    riffle.run("examples/input", output)  # Loads the libraries.
    shutil.rmtree(output)
    first, again = (riffle.run(corpus.jsonl(), output).seconds for _ in range(2))
    shutil.rmtree(output)
    result = f"{again / first:.1%} (target 5%)"
    yield (
        "`run` again when finished, start-up aside",
        f"{again:.2g} s",
        f"the first: {first:.3g} s",
        result,
        again < first / 20,
    )
