"""FineWeb's whole road, from gzipped WET files to token files, on the text of `new_pages`."""

import json
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count, cycle
from pathlib import Path

from zlib_ng import gzip_ng

import riffle
from benchmarks.corpus import Corpus
from benchmarks.crawl import wet_record
from benchmarks.measure import Command, children_seconds, clear, seconds_of, timed_peak
from benchmarks.new_pages import new_pages
from benchmarks.recipes import build_command
from benchmarks.road_peer import datatrove_road
from benchmarks.rows import Row, at_most, rates
from benchmarks.stages import RIFFLE, gpt2_file

# A WET file of Common Crawl has some more text. The smaller input must still give each core a file.
_FILE_BYTES = 75_000_000
_PEER_GIGABYTES = 0.01


def _wet_files(corpus: Corpus, gigabytes: float) -> Path:
    """With that much text."""

    def write(folder: Path) -> None:
        folder.mkdir()
        urls, texts = [row["meta"]["url"] for row in corpus.rows], [row["text"] for row in corpus.rows]
        pages, size = zip(count(), cycle(urls), new_pages(texts)), 0
        for file in range(files := max(2, round(gigabytes * 1e9 / _FILE_BYTES))):
            with open(folder / f"{file:03}.warc.wet.gz", "wb") as out:
                while size < (file + 1) * gigabytes * 1e9 / files:
                    out.write(wet_record(*(page := next(pages))))
                    size += len(page[-1])

    return corpus.once(f"wet-{gigabytes:g}GB", write)


def _command(corpus: Corpus, source: Path) -> Command:
    steps = [
        {"kind": "language"},
        {"name": "english", "kind": "keep", "where": "language = 'en' and language_score > 0.65"},
        {"kind": "clean", "rules": "fineweb"},
        {"kind": "dedup", "near": True},
        {"kind": "mask"},
        {"kind": "fasttext", "column": "quality", "model": corpus.quality_model(), "label": "__label__1"},
        {"name": "best", "kind": "keep", "top": 1 / 3, "by": "quality"},
    ]
    return build_command(corpus, f"road-{source.name}", source, steps, tokenizer=gpt2_file(), token_files="datatrove")


def _built(corpus: Corpus, source: Path) -> tuple[int, float]:
    """The tokens, and the share of pages that are kept."""
    clear(output := corpus.work / "out")
    summary = json.loads(subprocess.check_output([*map(str, _command(corpus, source)), "--json"]))
    return summary["tokens"], riffle.sql(output, "select avg(copies) from rows")[0][0].as_py()


def _peer_rate(corpus: Corpus) -> float:
    source, output = _wet_files(corpus, _PEER_GIGABYTES), corpus.work / "out"
    ours, _ = _built(corpus, source)
    clear(output)
    seconds, theirs = datatrove_road(source, output, corpus.quality_model(), gpt2_file())
    print(f"  datatrove: {seconds:.1f} s, {theirs:,} tokens; riffle: {ours:,} tokens", flush=True)
    if not 0.97 < ours / theirs < 1.03:
        raise SystemExit("The sides keep other pages, so their speed means nothing.")
    return _PEER_GIGABYTES * 1e9 / seconds


def _require_like_real_pages(corpus: Corpus, source: Path) -> None:
    real, made = (_built(corpus, own)[1] for own in (corpus.data / "web/dclm-pool.jsonl.zst", source))
    print(f"  kept: {real:.1%} of the real pages, {made:.1%} of the new ones", flush=True)
    if not 0.95 < made / real < 1.05:
        raise SystemExit("The new pages do not fare as real ones do, so their speed means nothing.")


def _one_worker(corpus: Corpus, source: Path) -> tuple[float, float]:
    """The processor seconds of a build; and those within its kernels, and for zlib-ng alone to unpack the input."""
    clear(corpus.work / "out")
    (log := corpus.work / "kernels.log").write_text("")
    words, before = _command(corpus, source)[len(RIFFLE) :], children_seconds()
    seconds_of([sys.executable, "-m", "benchmarks.kernel_time", log, *words, "--workers", "1"])
    whole, parts, started = children_seconds() - before, Counter[str](), time.process_time()
    for path in source.iterdir():
        with gzip_ng.open(path) as file:
            while file.read(1 << 18):
                pass
    parts["unpacking"] = time.process_time() - started
    for name, seconds in map(str.split, log.read_text().splitlines()):
        parts[name] += float(seconds)
    print(*(f"  {name}: {seconds:.1f} s" for name, seconds in parts.most_common(12)), sep="\n", flush=True)
    return whole, parts.total()


def _medians(turns: Iterable[tuple[float, ...]]) -> list[float]:
    return [*map(statistics.median, zip(*turns, strict=True))]


def road(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """riffle's figures are of the whole command, which also shuffles and writes shards, `rows` and the report.

    Processor time is taken with one worker on each side, as busy cores slow each other. The sides take turns.
    """
    sizes = 0.15 * corpus.gigabytes, 1.5 * corpus.gigabytes
    sources = [_wet_files(corpus, size) for size in sizes]
    _require_like_real_pages(corpus, sources[0])
    theirs, ours, bare = _medians((_peer_rate(corpus), *_one_worker(corpus, sources[1])) for _ in range(rounds))
    yield rates(f"WET files to token files, {sizes[1]:g} GB", sizes[1] * 1e9 / ours, "datatrove", theirs, 100)
    yield at_most("The same", ours, "its kernels and unpacking", bare, 1.5)
    turns = [[timed_peak(_command(corpus, source), corpus.work / "out") for source in sources] for _ in range(rounds)]
    small, large = map(_medians, zip(*turns, strict=True))
    yield at_most("The same, by the clock", large[0], f"{sizes[0]:g} GB", small[0], 11)
    yield at_most("The same, peak memory", large[1], f"{sizes[0]:g} GB", small[1], 1.2, "MB")
