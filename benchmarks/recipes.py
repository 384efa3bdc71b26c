"""`riffle build`: beside a peer, with more steps, on disk, on small files, and at ten times the size."""

import json
import subprocess
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.corpus import FILES, Corpus
from benchmarks.measure import Command, clear, median_seconds, timed_peak
from benchmarks.rows import Row, at_most, ratio
from benchmarks.stages import PEER, RIFFLE, gpt2_file
from benchmarks.whole_job import CUTS

_LITE = [{"kind": "lite", "column": "edu"}, {"kind": "bucket"}]
# Each drops a few rows, so that each has to copy the others.
_CHEAP = [
    *({"kind": "keep", "where": f"hash(id, {number}) % 200 > 0"} for number in range(6)),
    {"kind": "keep", "where": "strlen(text) > 150"},
    {"kind": "keep", "where": "meta.url not like '%casino%'"},
    {"kind": "keep", "where": "meta.topic_id <> 23 or meta.format_id <> 3"},
    {"kind": "keep", "where": "not contains(text, 'lorem ipsum')"},
]


def build_command(
    corpus: Corpus, name: str, source: Path | str, steps: Sequence[dict[str, Any]], **output: Any
) -> Command:
    tables = [("[source.web]", {"path": source}), *(("[[step]]", step) for step in steps), ("[output]", output)]
    lines = (
        f"{key} = {json.dumps(value, default=lambda path: str(path.absolute()))}" if key else value
        for title, table in tables
        for key, value in [("", title), *table.items()]
    )
    (recipe := corpus.work / f"{name}.toml").write_text("\n".join(lines))
    return [*RIFFLE, "build", recipe, corpus.work / "out"]


def _scoring(corpus: Corpus) -> list[dict[str, Any]]:
    models = enumerate(corpus.fasttext_models())
    scores = [
        {"kind": "fasttext", "column": f"score_{n}", "model": m, "label": "__label__1", "thresholds": CUTS}
        for n, m in models
    ]
    return [*scores, {"kind": "tokens", "column": "token_count", "model": Path(gpt2_file())}, {"kind": "bucket"}]


def build(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """The peer is `peers.datatrove_job`. riffle also writes the report and the table of rows."""
    output, thresholds = corpus.work / "out", corpus.work / "thresholds.json"
    thresholds.write_text(json.dumps({"score_0": CUTS, "score_1": CUTS}))
    ours = build_command(corpus, "scored", corpus.jsonl(), _scoring(corpus), group="quality_category", apart=True)
    median_seconds({"riffle, filling its cache": ours}, output, 1)
    theirs = [*PEER, "datatrove_job", corpus.jsonl(), output, gpt2_file(), thresholds, *corpus.fasttext_models()]
    seconds = median_seconds({"riffle": ours}, output, rounds) | median_seconds({"datatrove": theirs}, output, 1)
    work = f"`build`, two fastText models, GPT-2 counts and buckets, {corpus.gigabytes:g} GB"
    yield ratio(work, seconds["riffle"], "datatrove and DuckDB", seconds["datatrove"], 20)


def more_steps(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """Ten conditions on ids, fields and the text."""
    for title, steps in (("two fastText models and GPT-2", _scoring(corpus)), ("`lite`", _LITE)):
        commands = {
            name: build_command(corpus, name, corpus.jsonl(), own)
            for name, own in (("without", steps), ("with", steps + _CHEAP))
        }
        median_seconds({"filling its cache": commands["with"]}, corpus.work / "out", 1)
        seconds = median_seconds(commands, corpus.work / "out", rounds)
        yield at_most(f"Ten more `keep` steps after {title}", seconds["with"], "without", seconds["without"], 1.2)


def disk(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """The output with its `.riffle/`, after four annotators, `top`, `dedup` and calibrated buckets, on eight copies
    of the pages, made distinct.
    """

    def write(folder: Path) -> None:
        folder.mkdir()
        for copy in range(FILES):
            rows = (row | {"text": f"{copy} {number} {row['text']}"} for number, row in enumerate(corpus.rows))
            lines = (json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n" for row in rows)
            (folder / f"{copy}.jsonl").write_text("".join(lines), encoding="utf-8")

    output, source = corpus.work / "out", corpus.once("numbered-pages", write)
    ranked = [{"kind": "keep", "top": 1, "by": "score_0"}, {"kind": "dedup"}]
    steps = [*_scoring(corpus)[:3], *ranked, _LITE[0], {"kind": "bucket", "calibrate": True}]
    clear(output)
    process = subprocess.Popen(list(map(str, build_command(corpus, "disk", source, steps))), stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        peak = max(peak, _size(output))
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError("The build failed.")
    finished, given = _size(output) / 1e6, _size(source) / 1e6
    yield at_most(
        f"Disk after seven steps that drop no row (peak {peak / 1e6 / given:.2f} times)",
        finished,
        "the input",
        given,
        1.2,
        "MB",
    )


def _size(folder: Path) -> int:
    return int(subprocess.run(["du", "-sbL", folder], capture_output=True, text=True).stdout.split()[0])


def small_files(corpus: Corpus, rounds: int) -> Iterator[Row]:
    def write(folder: Path) -> None:
        lines = [json.dumps(row) + "\n" for row in corpus.rows[:10_000]]
        for name, own in (("one/all", lines), *((f"many/{number:05}", [line]) for number, line in enumerate(lines))):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / f"{name}.jsonl").write_text("".join(own))

    folder = corpus.once("small-files", write)
    commands = {name: build_command(corpus, name, folder / name, _LITE) for name in ("one", "many")}
    seconds = median_seconds(commands, corpus.work / "out", 2 * rounds + 1)
    yield at_most("`build` on 10,000 files of one page", seconds["many"], "in one file", seconds["one"], 2)


def build_ten_times(corpus: Corpus, rounds: int) -> Iterator[Row]:
    """The larger input is ten links to each file, so that it stays in the page cache. One round."""
    steps, output = [_LITE[0], {"kind": "keep", "top": 0.5, "by": "edu"}, _LITE[1]], corpus.work / "out"
    timed_peak(build_command(corpus, "sized", corpus.data / "web", steps), output)  # Compiles the kernels.
    small, large = (
        timed_peak(build_command(corpus, "sized", s, steps), output)
        for s in (corpus.jsonl(), corpus.times_ten("jsonl"))
    )
    work, smaller = f"`build` with `lite` and `top`, {10 * corpus.gigabytes:g} GB", f"{corpus.gigabytes:g} GB"
    yield at_most(work, large[0], smaller, small[0], 11)
    yield at_most("The same, peak memory", large[1], smaller, small[1], 1.2, "MB")
