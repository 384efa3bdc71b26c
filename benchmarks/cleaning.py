"""A whole build with `clean`, beside datatrove's four filters alone."""

import resource
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.corpus import Corpus
from benchmarks.measure import Command, Row, clear, seconds_of
from benchmarks.recipes import build_command


def processor_seconds(command: Command, output: Path, rounds: int) -> float:
    """Of the command and its workers, after a first run that compiles the kernels."""
    taken = []
    for _ in range(rounds + 1):
        clear(output)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        seconds_of(command)
        taken.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return statistics.median(taken[1:])


def rates(work: str, ours: float, peer: str, theirs: float, target: float) -> Row:
    """Both in bytes for each second of processor time."""
    figures = f"{ours / 1e6:.3g} MB/s", f"{peer}: {theirs / 1e6:.3g} MB/s"
    return work, *figures, f"{ours / theirs:.0f} times (target {target})", ours >= target * theirs


def text_bytes(rows: list[dict]) -> int:
    return sum(len(row["text"].encode()) for row in rows)


def clean(corpus: Corpus, rounds: int) -> Iterator[Row]:
    from datatrove.data import Document
    from datatrove.pipeline import filters

    chain = [
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
    ]
    chain[0].filter(Document("This loads spaCy.", ""))
    started = time.process_time()
    for page in (Document(row["text"], "") for row in corpus.rows[::10]):
        all(step.filter(page) is True for step in chain)
    theirs = text_bytes(corpus.rows[::10]) / (time.process_time() - started)
    sizes = {corpus.jsonl(): text_bytes(corpus.rows) * corpus.gigabytes * 1e9 / len(corpus.lines)}
    sizes[corpus.data / "web/dclm-pool.jsonl.zst"] = text_bytes(corpus.rows)
    for source, size in sizes.items():
        command = build_command(corpus, "clean", source, [{"kind": "clean", "rules": "fineweb"}])
        ours = size / processor_seconds(command, corpus.work / "out", rounds)
        yield rates(f"`build` with `clean`, {size / 1e6:.0f} MB of text", ours, "datatrove's filters", theirs, 200)
