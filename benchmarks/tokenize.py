"""`tokenize` beside datatrove's DocumentTokenizer. Both write `.ds` files, and the tests show them to be equal."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

import riffle
from benchmarks.corpus import FILES, Corpus
from benchmarks.measure import Row, median_seconds, ratio
from riffle.annotators.models.source import find_model

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 8

# The peer takes about a minute for this on two cores.
_MOST_GIGABYTES = 0.125


def tokenize(corpus: Corpus, rounds: int) -> Iterator[Row]:
    once = corpus.once("seen-once", lambda folder: _write_distinct_pages(corpus.data, folder))
    repeated = dataclasses.replace(corpus, gigabytes=min(corpus.gigabytes, _MOST_GIGABYTES)).jsonl()
    yield _compare("GPT-2", GPT2, repeated, "of repeated pages", corpus, rounds)
    yield _compare("GPT-2", GPT2, once, "seen once", corpus, rounds)
    *cells, result, _ = _compare("SmolLM2", SMOL, once, "seen once", corpus, rounds)
    yield *cells, result.replace(f"target {TARGET}", "no target"), True


def _compare(title: str, model: str, source: Path, kind: str, corpus: Corpus, rounds: int) -> Row:
    output, tokenizer = corpus.work / "out", find_model(model, "tokenizer.json", Path()).path
    ours = [sys.executable, "-m", "riffle", "tokenize", source, output, "--tokenizer", tokenizer, "--format=datatrove"]
    theirs = [sys.executable, "-m", "benchmarks.tokenize_peer", source, output, tokenizer]
    median_seconds({"riffle, filling its cache": ours}, output, 1)
    seconds = median_seconds({"riffle": ours, "datatrove": theirs}, output, rounds)
    work = f"`tokenize`, {title}, {sum(file.stat().st_size for file in source.iterdir()) / 1e6:.0f} MB {kind}"
    return ratio(
        work, seconds["riffle"], f"datatrove, tokenizers {version('tokenizers')}", seconds["datatrove"], TARGET
    )


def _write_distinct_pages(data: Path, folder: Path) -> None:
    """Every real page at hand, once, so that no tokenizer's cache of words is flattered."""
    texts = list(dict.fromkeys(row["text"] for name in ("web", "quality") for row in riffle.load(data / name)))
    folder.mkdir()
    for number in range(FILES):
        lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts[number::FILES])
        (folder / f"{number}.jsonl").write_text("".join(lines), encoding="utf-8")
