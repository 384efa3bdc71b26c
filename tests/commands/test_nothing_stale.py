"""An output holds what its inputs, code and models give now, and nothing of a rival's."""

import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from helpers import RIFFLE, read_rows, snapshot, write_jsonl, write_profile
from hypothesis import given
from hypothesis import strategies as st

import riffle
from riffle.engine import job
from riffle.storage.sealed import seal, unseal

ROWS = [{"text": "cheap pills"}, {"text": "online casino"}]


@pytest.fixture
def spam(tmp_path, out):
    """Annotates with `checks.spam`, and gives the column."""
    source = write_jsonl(tmp_path / "a.jsonl", ROWS)

    def annotate(update=False, keys=(), **running):
        table = {"kind": "python", "column": "spam", "function": "checks:spam", **dict(keys)}
        riffle.annotate(source, out, profile=write_profile(tmp_path / "p.toml", table), update=update, **running)
        return [row["spam"] for row in read_rows(out)]

    return annotate


READS = {
    "a helper's constant": ("from words import WORD", "WORD"),
    "a helper that is imported late": ("", "__import__('importlib').import_module('words').WORD"),
    "a file": ("", "open(HERE + '/word.txt').read()"),
    "a file behind a model": (
        "import mmap; model = mmap.mmap(-1, 9); model.write(open(HERE + '/word.txt', 'rb').read())",
        "model[:].decode().strip('\\0')",
    ),
    "a variable": ("", "os.environ['SPAM_WORD']"),
}


@pytest.mark.parametrize("kind", READS)
def test_a_change_to_what_a_function_reads_is_refused_and_then_updated(spam, tmp_path, monkeypatch, kind):
    def choose(word):
        (tmp_path / "words.py").write_text(f"WORD = {word!r}")
        (tmp_path / "word.txt").write_text(word)
        monkeypatch.setenv("SPAM_WORD", word)

    setup, word = READS[kind]
    code = f"import os\nHERE = os.path.dirname(__file__)\n{setup}\ndef spam(texts): return [{word} in t for t in texts]"
    (tmp_path / "checks.py").write_text(code)
    choose("cheap")
    assert spam() == spam() == [True, False]
    choose("casin")
    with pytest.raises(riffle.RefusedError, match=r"(?i)word"):
        spam()
    assert spam(update=True) == [False, True]


def test_a_function_that_draws_at_random_is_refused(spam, tmp_path):
    (tmp_path / "checks.py").write_text("import random\ndef spam(texts): return [random.random() for _ in texts]")
    with pytest.raises(riffle.RiffleError, match="draws on"):
        spam()


def after_planning(monkeypatch, change):
    begin = job.begin
    monkeypatch.setattr(job, "begin", lambda *plan, **more: (begin(*plan, **more), change()))


def test_a_worker_does_not_run_code_that_was_edited_after_planning(spam, tmp_path, out, monkeypatch):
    (tmp_path / "checks.py").write_text("def spam(texts): return [1, 1]")
    after_planning(monkeypatch, lambda: (tmp_path / "checks.py").write_text("def spam(texts): return [2, 2]"))
    with pytest.raises(riffle.RiffleError, match="checks:spam is not as it was when the job was planned"):
        spam()
    assert not read_rows(out)


def test_an_edit_that_keeps_size_and_time_is_seen_and_a_new_mode_costs_no_work(tmp_path, out):
    for text in ("Call 555", "Call XXX"):
        os.utime(source := write_jsonl(tmp_path / "a.jsonl", [{"text": text}]), (1, 1))
        riffle.shuffle(source, out, update=True)
        assert read_rows(out) == [{"text": text}]
    source.chmod(0o600)
    assert riffle.shuffle(source, out).units_run == 0


@given(st.integers(0, 10_000))
def test_no_flipped_bit_passes_for_a_fact(bit):
    contents = {"format": 2, "rows": 8, "files": [{"name": "a", "size": 10}]}
    data = bytearray(seal(contents))
    data[bit // 8 % len(data)] ^= 1 << bit % 8
    with pytest.raises(ValueError):
        unseal(bytes(data))


@pytest.mark.parametrize("manifest", ["sound", "lost"])
def test_the_parts_of_a_lost_record_do_not_stay(tmp_path, out, manifest):
    for name in "ab":
        write_jsonl(tmp_path / f"in/{name}.jsonl", [{"text": name}])
    riffle.annotate(tmp_path / "in", out)
    for record in out.glob(".riffle/records/*/*.json"):
        record.write_bytes(record.read_bytes().replace(b'"b.jsonl"', b'"c.jsonl"'))
    (tmp_path / "in/b.jsonl").unlink()
    if manifest == "lost":
        (out / ".riffle/manifest.json").write_bytes(b"")
        with pytest.raises(riffle.RiffleError, match=r"b\.jsonl/part-000000\.parquet is in the way"):
            riffle.annotate(tmp_path / "in", out, update=True)
    else:
        riffle.annotate(tmp_path / "in", out, update=True)
        assert [row["text"] for row in read_rows(out)] == ["a"]


@pytest.mark.parametrize("stage", [riffle.shuffle, riffle.annotate, riffle.dedup])
def test_damage_to_an_earlier_stages_output_is_not_passed_on(tmp_path, out, stage):
    riffle.shuffle(write_jsonl(tmp_path / "a.jsonl", ROWS), tmp_path / "first")
    part = tmp_path / "first/part-000000.jsonl"
    part.write_bytes(part.read_bytes().replace(b"pills", b"pilms"))
    with pytest.raises(riffle.DataError, match=r"part-000000\.jsonl: has changed since riffle wrote it"):
        stage(tmp_path / "first", out)


@pytest.mark.parametrize("stage", ["run", "annotate", "bucket", "shuffle"])
def test_a_run_that_is_overtaken_at_any_stage_leaves_the_newer_output(corpus, out, monkeypatch, stage):
    begin, newer = job.begin, {}

    def overtaken(output, plan, *before, **more):
        if plan.stage == stage and not newer:
            subprocess.run([*RIFFLE, "run", corpus, out, "--seed", "2", "--update"], check=True, capture_output=True)
            newer.update(snapshot(out))
        begin(output, plan, *before, **more)

    monkeypatch.setattr(job, "begin", overtaken)
    monkeypatch.setattr("riffle.commands.run.chain.begin", overtaken)
    with pytest.raises(riffle.RiffleError, match="Another run has taken over"):
        riffle.run(corpus, out, seed=1)
    assert snapshot(out) == newer and riffle.verify(out).ok


def test_equal_runs_at_once_all_succeed(corpus, tmp_path, out):
    options = ["--dedup", "--calibrate", "--holdout", "0.1", "--workers", "1", "--json"]
    runs = [subprocess.Popen([*RIFFLE, "run", corpus, out, *options], stdout=subprocess.PIPE) for _ in range(3)]
    summaries = [json.loads(run.communicate()[0]) for run in runs]
    assert [summary.get("rows_in") or summary for summary in summaries] == [300] * 3
    riffle.run(corpus, tmp_path / "alone", dedup=True, calibrate=True, holdout=0.1)
    assert snapshot(out) == snapshot(tmp_path / "alone") and riffle.verify(out).ok


def test_rows_are_set_aside_in_the_output_though_a_stage_lies_elsewhere(corpus, tmp_path, out):
    riffle.run(corpus, out, holdout=0.4)
    (out / "shuffled").symlink_to(shutil.move(out / "shuffled", tmp_path / "disk/shuffled"))
    summary = riffle.run(corpus, out, holdout=0.1, update=True)
    assert len(read_rows(out / "_holdout")) == summary.rows_held_out < 60
    assert os.listdir(tmp_path / "disk") == ["shuffled"] and riffle.verify(out).ok


def test_a_row_without_any_score_is_not_ranked(tmp_path, out):
    Path(tmp_path, "checks.py").write_text("def score(texts): return [len(text) or None for text in texts]")
    table = {"kind": "python", "column": "n_score", "function": "checks:score", "thresholds": list(range(19))}
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": ""}, {"text": "a"}, {"text": "a" * 30}])
    summary = riffle.run(source, out, profile=write_profile(tmp_path / "p.toml", table), repeat="Low=0,Unscored=2")
    assert +Counter(summary.categories) == {"High": 1, "Low": 1, "Unscored": 1}
    found = Counter((row["final_bucket"], row["quality_category"]) for row in read_rows(out / "shuffled"))
    assert found == {(None, "Unscored"): 2, (19, "High"): 1}


def test_calibrating_asks_which_scores_mean_quality(corpus, tmp_path, out):
    Path(tmp_path, "checks.py").write_text("def spam(texts): return [-len(text) for text in texts]")
    tables = {"kind": "lite", "column": "edu"}, {"kind": "python", "column": "spam_score", "function": "checks:spam"}
    options = {"profile": write_profile(tmp_path / "p.toml", *tables), "calibrate": True}
    with pytest.raises(riffle.RefusedError, match=r"'spam_score' means high quality.*--scores"):
        riffle.run(corpus, out, **options)
    for scores, bucket in (("edu", "bucket_edu"), ("spam_score", "bucket_spam")):
        riffle.run(corpus, out, **options, scores=scores, update=True)
        assert [name for name in read_rows(out / "quality")[0] if name.startswith("bucket_")] == [bucket]
    with pytest.raises(riffle.RefusedError, match="--scores"):
        riffle.calibrate(out / "annotated", tmp_path / "cuts.json")


def test_a_function_may_start_programs_and_pools_and_read_variables_as_bytes(tmp_path, out, monkeypatch):
    (tmp_path / "busy.py").write_text(
        "import multiprocessing, os, subprocess\n"
        "def size(text): return int(subprocess.check_output(['wc', '-c'], input=text.encode()))\n"
        "def f(texts):\n"
        "    with multiprocessing.get_context('fork').Pool(1) as pool:\n"
        "        return [n + size(os.environb[b'EXTRA'].decode()) for n in pool.map(size, texts)]\n"
    )
    profile = write_profile(tmp_path / "p.toml", {"kind": "python", "column": "n", "function": "busy:f"})
    for extra in ("x", "xx"):
        monkeypatch.setenv("EXTRA", extra)
        source = tmp_path / "a.jsonl" if extra == "xx" else write_jsonl(tmp_path / "a.jsonl", [{"text": "abc"}])
        riffle.annotate(source, out, profile=profile, update=True)
        assert [row["n"] for row in read_rows(out)] == [3 + len(extra)]
