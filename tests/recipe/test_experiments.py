"""`sample` and `reuse`."""

import gzip
import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from helpers import hub_tokenizer, make_rows, read_rows, snapshot, write_bytes, write_jsonl, write_parquet

import riffle
from riffle.steps.dedup import signatures

WORDS = [f"{n:x}" for n in random.Random(0).sample(range(1 << 24), 5000)]
COUNTED = """
import os

def length(texts):
    with open(os.open("calls.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), "w") as log:
        log.write("x" * len(texts))
    return [len(text) for text in texts]
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(count, first=0):
    rng = random.Random(first)
    return [{"id": str(first + n), "text": " ".join(rng.choices(WORDS, k=rng.randint(20, 60)))} for n in range(count)]


def write(path, own):
    name = Path(path).name
    if name.endswith(".parquet"):
        write_parquet(Path(path), pa.Table.from_pylist(own), row_group_size=1000 if "groups" in name else None)
    elif name.endswith(".csv"):
        write_bytes(Path(path), "".join(["id,text\n", *(f"{row['id']},{row['text']}\n" for row in own)]).encode())
    elif name.endswith(".json"):
        write_bytes(Path(path), json.dumps(own, indent=1).encode())
    elif name.endswith(".wet.gz"):
        head = (
            "WARC/1.0\r\nWARC-Type: conversion\r\nWARC-Record-ID: {id}\r\nContent-Length: {size}\r\n\r\n{text}\r\n\r\n"
        )
        Path(path).parent.mkdir(exist_ok=True)
        Path(path).write_bytes(b"".join(gzip.compress(head.format(size=len(r["text"]), **r).encode()) for r in own))
    else:
        write_jsonl(Path(path), own)


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def build(*steps, to="out", output=(), sources=("in",), **options):
    recipe = {"source": {name: {"path": name} for name in sources}, "step": steps, "output": dict(output)}
    return riffle.build(recipe, to, **options)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "a.jsonl.zst", "a.parquet", "groups.parquet", "a.csv", "a.json", "a.wet.gz"]
)
def test_a_sample_has_whole_rows_of_every_file_and_foretells_their_number(name):
    given = [rows(8000, 8000 * number) for number in range(2)]
    for number, own in enumerate(given):
        write(f"in/{number}{name}", own)
    summary = build({"kind": "keep", "where": "id::int % 2 = 0"}, sample=size_of("in") // 5)
    texts = {row["id"]: row["text"] for own in given for row in own}
    taken = read_rows(Path("out/data"))
    assert all(texts.pop(row["id"]) == row["text"] for row in taken)
    assert Counter(int(row["id"]) // 8000 for row in taken) == pytest.approx({0: 800, 1: 800}, rel=0.25)
    assert (summary.forecast["rows_in"], summary.forecast["rows"]) == pytest.approx((16_000, 8000), rel=0.05)
    assert summary.rows_rejected == 0 and "duplicates" in summary.forecast["note"]
    assert riffle.sql("out", "select count(distinct (file, row)) from rows")[0][0].as_py() == summary.rows_in


def test_a_sample_is_seeded_spread_and_reads_nothing_else():
    path = write_jsonl(Path("in/a.jsonl"), rows(20_000))
    build(sample="200KB")
    ids = sorted(int(row["id"]) for row in read_rows(Path("out/data")))
    assert len({number // 2000 for number in ids}) == 10
    # Only the start, where the fields are looked for, and the lines next to the sample stay.
    near = {number + step for number in ids for step in (-1, 0, 1)} | set(range(400))
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(line if n in near else b"?" * (len(line) - 1) + b"\n" for n, line in enumerate(lines)))
    build(sample="200KB", to="again", workers=1)
    assert snapshot(Path("again/data")) == snapshot(Path("out/data"))
    assert build(sample="200KB", to="again").units_run == 0
    assert build(sample="200KB", to="again", dry_run=True).up_to_date
    with pytest.raises(riffle.RefusedError, match="--sample"):
        build()
    write_jsonl(path, rows(20_000))
    build(sample="200KB", to="other", output={"seed": 1})
    assert len({int(row["id"]) for row in read_rows(Path("other/data"))} & set(ids)) < len(ids) / 2


def test_many_small_files_take_turns_and_a_small_source_is_scaled_by_itself():
    for number in range(300):
        write_jsonl(Path(f"in/{number}.jsonl"), rows(10, 10 * number))
    write_jsonl(Path("tiny/a.jsonl"), rows(150, 5000))
    summary = build(sample=size_of("in") // 8, sources=["in", "tiny"])
    files = riffle.sql("out", "select count(distinct file) from rows where source = 'in'")[0][0].as_py()
    assert 30 < files < 45 and summary.groups["tiny"]["rows_out"] == 150
    assert summary.forecast["rows"] == pytest.approx(3150, rel=0.05)


@pytest.mark.parametrize("tokens", [None, 600_000])
def test_tokens_are_scaled_and_the_forecast_is_near_the_whole_build(tokens):
    write_jsonl(Path("a/a.jsonl"), rows(6000))
    write_jsonl(Path("b/b.jsonl"), rows(3000, 6000))
    tokenizer = str(hub_tokenizer("openai-community/gpt2"))
    output = {"tokenizer": tokenizer, "shares": {"a": 0.5, "b": 0.5}, "tokens": tokens, "token_files": "megatron"}
    whole = build(sources="ab", output=output, to="whole")
    part = build(sources="ab", output=output, sample=(size_of("a") + size_of("b")) // 5)
    assert part.tokens == pytest.approx(whole.tokens / 5, rel=0.03)
    assert (part.forecast["rows"], part.forecast["tokens"]) == pytest.approx((whole.rows_out, whole.tokens), rel=0.05)
    assert part.forecast["disk_bytes"] == pytest.approx(size_of("whole"), rel=0.15)
    assert part.forecast["processor_seconds"] > 0


def test_a_sample_of_more_than_all_is_all():
    write_jsonl(Path("in/a.jsonl"), rows(50))
    build(to="whole")
    assert build(sample="1GB").forecast["rows"] == 50 and snapshot(Path("out/data")) == snapshot(Path("whole/data"))


def calls():
    count = len(Path("calls.log").read_text()) if Path("calls.log").exists() else 0
    Path("calls.log").unlink(missing_ok=True)
    return count


def test_reuse_computes_only_what_the_others_lack_and_then_stands_alone():
    write_jsonl(Path("in/a.jsonl"), rows(3000))
    Path("counted.py").write_text(COUNTED)
    score = {"kind": "python", "function": "counted:length", "column": "n"}
    steps = {least: [score, {"kind": "keep", "where": f"n > {least}"}] for least in (200, 250, 300)}
    tried = build(*steps[200], to="try", sample="200KB")
    first = calls()
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path("try").rglob("*") if path.is_file()}
    build(*steps[200], to="base", reuse="try")
    assert first >= tried.rows_in and 3000 - tried.rows_in <= calls() <= 3000 - tried.rows_in + 10
    assert before == {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in before}
    shutil.rmtree("try")
    build(*steps[250], to="strict", reuse=["base"])
    shutil.rmtree("base")
    build(*steps[300], to="strict", update=True)
    assert calls() == 0
    build(*steps[300], to="fresh")
    assert snapshot(Path("strict/data")) == snapshot(Path("fresh/data"))


@pytest.mark.usefixtures("in_this_process")
def test_reuse_takes_signatures_and_the_scores_of_a_run(monkeypatch):
    write_jsonl(Path("in/a.jsonl"), make_rows(100, random.Random(0)))
    riffle.run("in", "ran")
    build({"kind": "dedup", "near": True}, to="base")
    steps = [{"kind": "dedup", "near": True, "threshold": 0.5}, {"kind": "lite", "column": "edu"}]
    build(*steps, to="fresh")
    real = signatures.sign
    monkeypatch.setattr(signatures, "sign", lambda texts, how: real(texts, how) if len(texts) == 1 else 1 / 0)
    monkeypatch.setattr("riffle.steps.annotate._compute", None)
    build(*steps, reuse=["ran", "base"])
    assert snapshot(Path("out/data")) == snapshot(Path("fresh/data"))


def test_reuse_of_what_is_no_output_is_refused():
    write_jsonl(Path("in/a.jsonl"), rows(5))
    with pytest.raises(riffle.RefusedError, match="--reuse names in, which is no output"):
        build(reuse="in")


def test_removing_a_row_from_a_source_that_is_drawn_from_hardly_changes_the_draw():
    given, drawn = rows(3000), []
    for name, own in (("out", given), ("less", given[1:])):
        write_jsonl(Path("in/a.jsonl"), own)
        build(to=name, output={"repeat": {"in": 0.3}})
        drawn.append({row["id"] for row in read_rows(Path(name, "data"))})
    assert len(drawn[0]) == 900 and len(drawn[0] ^ drawn[1]) <= 2


def test_a_small_source_limits_the_mix_of_a_sample_as_it_does_the_whole():
    write_jsonl(Path("a/a.jsonl"), rows(8000))
    write_jsonl(Path("b/b.jsonl"), rows(300, 8000))
    output = {"tokenizer": str(hub_tokenizer("openai-community/gpt2")), "shares": {"a": 0.9, "b": 0.1}}
    whole, part = build(sources="ab", output=output, to="whole"), build(sources="ab", output=output, sample="300KB")
    assert part.forecast["tokens"] == pytest.approx(whole.tokens, rel=0.05)
    assert part.forecast["passes"] == pytest.approx(
        {name: own["passes"] for name, own in whole.groups.items()}, rel=0.05
    )
    assert part.groups["b"]["tokens"] == pytest.approx(part.tokens / 10, rel=0.05)
    with pytest.raises(riffle.RefusedError, match="more than 4 passes"):
        build(sources="ab", output=output | {"tokens": 5 * whole.tokens}, sample="300KB", to="more")


def test_blocks_and_lines_that_are_larger_than_the_sample_do_not_mislead():
    write_jsonl(Path("blocks/a.jsonl.bz2"), rows(12_000))
    assert build(sources=["blocks"], sample="70KB").forecast["rows"] == pytest.approx(12_000, rel=0.05)
    long = [{"text": " ".join(random.Random(n).choices(WORDS, k=60_000))} for n in range(6)]
    write_jsonl(Path("lines/a.jsonl"), long)
    assert build(sources=["lines"], sample="70KB", to="lines-out").forecast["rows"] == 6
    write_jsonl(Path("packed/a.jsonl.gz"), long)
    with pytest.raises(riffle.RefusedError, match="no whole record of the source 'packed'"):
        build(sources=["packed"], sample="70KB", to="packed-out")
