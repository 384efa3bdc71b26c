"""One Parquet file for each input. The `lite` profile stands in for the slow one, and is cut into units as that is."""

import json
import os
import random

import pyarrow.parquet as pq
import pytest
from helpers import data_files, make_rows, read_rows, snapshot, write_bytes, write_jsonl, write_parquet, write_profile

from riffle import DataError, RefusedError
from riffle.toolkit.annotate_files import _Run, annotate_files
from riffle.toolkit.classify import classify

ROWS = make_rows(90, random.Random(0))


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr("riffle.steps.annotate.Annotate.unit_bytes", 8000)


@pytest.fixture
def raw(tmp_path):
    for index, name in enumerate(["a.jsonl", "b.jsonl", "deep/c.jsonl"]):
        write_jsonl(tmp_path / "in [1]" / name, ROWS[index * 30 :][:30])
    return tmp_path / "in [1]"


def annotate(*folders, **options):
    return annotate_files(*folders, profile="lite", workers=1, **options)


def stamps(folder):
    return {path.relative_to(folder).as_posix(): path.stat().st_mtime_ns for path in data_files(folder)}


def test_each_input_becomes_one_zstd_file_under_the_toolkits_name(raw, out, tmp_path, monkeypatch):
    write_jsonl(raw / "deep/d.jsonl.gz", ROWS[:5])
    write_bytes(raw / "empty.jsonl", b"")
    summary = annotate(raw, out, glob="**/*.jsonl*")
    assert list(stamps(out)) == ["a.parquet", "b.parquet", "deep/c.parquet", "deep/d.jsonl.parquet", "empty.parquet"]
    assert summary.units_run > 2 * 5 and summary.rows_out == 95
    found = [(row["id"], row["text"], row["meta.n"], row["word_count"]) for row in read_rows(out)]
    assert found == [(r["id"], r["text"], r["meta"]["n"], len(r["text"].split())) for r in ROWS + ROWS[:5]]
    assert pq.read_metadata(out / "a.parquet").row_group(0).column(1).compression == "ZSTD"
    assert os.listdir(out / ".riffle") == ["receipts"]

    monkeypatch.setattr("riffle.toolkit.annotate_files._WAVE_BYTES", 1)
    annotate(raw, tmp_path / "waves", glob="**/*.jsonl*")
    assert snapshot(tmp_path / "waves") == snapshot(out)


def test_a_rerun_skips_finished_files_and_takes_up_the_others(raw, out):
    annotate(raw, out, glob="deep/*.jsonl")
    (raw / "deep/c.jsonl").unlink()
    assert annotate(raw, out).files_out == 2
    before = stamps(out)
    os.utime(raw / "a.jsonl", (1, 1))
    write_jsonl(raw / "b.jsonl", ROWS[:3])
    write_jsonl(raw / "new.jsonl", ROWS[:2])
    summary = annotate(raw, out)
    assert (summary.files_out, summary.files_skipped, summary.rows_out) == (2, 1, 5)
    assert [name for name, time in stamps(out).items() if before.get(name) != time] == ["b.parquet", "new.parquet"]

    whole = snapshot(out)
    os.truncate(out / "a.parquet", 100)
    assert annotate(raw, out).files_out == 1 and snapshot(out) == whole
    with pytest.raises(RefusedError, match=r"3 of the files .* another --text-field\. Pass --update"):
        annotate(raw, out, text_field="id")
    assert snapshot(out) == whole


def test_update_scores_finished_files_by_the_new_text_field(tmp_path, out):
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": "three short words", "title": "one"}])
    for field, words in (("text", 3), ("title", 1)):
        annotate(tmp_path / "in", out, text_field=field, update=True)
        assert [row["word_count"] for row in read_rows(out)] == [words]


def test_files_from_elsewhere_are_never_replaced(raw, out, tmp_path):
    write_parquet(out / "a.parquet", {"text": ["by the toolkit"], "lite_edu_score": [1.0], "word_count": [3]})
    write_parquet(out / "b.parquet", {"text": ["not annotated"]})
    before = snapshot(out)
    with pytest.raises(DataError, match=r"b.parquet is no whole, annotated(.|\n)*Failed files: 1. Finished: 2"):
        annotate(raw, out)
    after = snapshot(out)
    assert before.items() < after.items()
    write_jsonl(tmp_path / "other/deep/c.jsonl", ROWS[:1])
    with pytest.raises(DataError, match="was made from another file"):
        annotate(tmp_path / "other", out)
    assert snapshot(out) == after


def test_failed_files_do_not_stop_the_others(raw, out):
    write_bytes(raw / "0 cut.jsonl", b'{"text": "a"}\n{"text": \n')
    write_jsonl(raw / "1 no text.jsonl", [*ROWS, {"id": 0}])
    (raw / "2 link.jsonl").symlink_to("nowhere")
    with pytest.raises(DataError, match=r"Failed files: 3\. Finished: 3") as caught:
        annotate(raw, out)
    assert all(place in str(caught.value) for place in ("cut.jsonl, line 2", "text.jsonl, line 91", "link.jsonl"))
    assert list(stamps(out)) == ["a.parquet", "b.parquet", "deep/c.parquet"]


def test_a_stopped_run_keeps_its_finished_waves_and_units(raw, out, monkeypatch):
    def stop_at_b(self, parts):
        if any(file.name == "b.jsonl" for file in parts):
            raise KeyboardInterrupt
        join(self, parts)

    join = _Run._join
    monkeypatch.setattr("riffle.toolkit.annotate_files._WAVE_BYTES", 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_Run, "_join", stop_at_b)
        annotate(raw, out)
    assert list(stamps(out)) == ["a.parquet"]
    write_jsonl(raw / "0 first.jsonl", ROWS[:1])
    summary = annotate(raw, out)
    assert (summary.files_out, summary.files_skipped) == (3, 1) and summary.units_reused > 2
    assert [row["id"] for row in read_rows(out)] == [0, *range(90)]


def test_irregular_metadata_keeps_its_values_through_classify(tmp_path, out):
    metas = [{"id": 1, "lang": "en", "tags": None}] * 40 + [{"id": "x", "lang": ["de", "fr"], "tags": ["t"]}] * 20
    write_jsonl(tmp_path / "in/a.jsonl", [row | {"meta": meta} for row, meta in zip(ROWS, metas, strict=False)])
    annotate(tmp_path / "in", out)
    found = [(json.loads(row["meta.id"]), json.loads(row["meta.lang"]), row["meta.tags"]) for row in read_rows(out)]
    assert found == [tuple(meta.values()) for meta in metas]
    table = pq.read_table(out / "a.parquet")
    pq.write_table(table.append_column("fasttext_eli5_score", [[0.5] * len(table)]), out / "a.parquet")
    classify(out, tmp_path / "quality")
    assert [row["meta.lang"] for row in read_rows(tmp_path / "quality")] == ["en"] * 40 + ['["de","fr"]'] * 20


def test_messages_means_the_first_messages_content(tmp_path, out):
    write_jsonl(tmp_path / "in/a.jsonl", [{"messages": [{"content": "one two three"}, {"content": "four"}]}])
    annotate(tmp_path / "in", out, text_field="messages")
    assert [(row["word_count"], len(row["messages"])) for row in read_rows(out)] == [(3, 2)]


def test_ranks_that_run_one_after_another_do_the_job_once(raw, out, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    written = []
    for rank in "10":
        monkeypatch.setenv("RANK", rank)
        written.append(annotate(raw, out).files_out)
    assert written == [3, 0] and len(read_rows(out)) == 90


def test_refusals(raw, out):
    write_jsonl(raw / "a.json", ROWS[:1])
    for folders, glob, message in [
        ((raw, raw / "out"), "*.jsonl", "lies inside the input"),
        ((raw, out), "*.json*", "would both become"),
        ((raw, out), "*.gz", "No file in"),
        ((raw, out), "../*/*.jsonl", "leads out of"),
        ((raw / "a.jsonl", out), "*", "is not a folder"),
    ]:
        with pytest.raises(RefusedError, match=message):
            annotate(*folders, glob=glob)
    assert not out.exists() and not (raw / "out").exists()


def test_a_folder_never_gets_the_scores_of_two_models(raw, tmp_path, out):
    def with_output(output, **options):
        profile = write_profile(tmp_path / "p.toml", {"kind": "lite", "column": "value", "output": output})
        annotate_files(raw, out, profile=profile, workers=1, **options)

    with_output("score", glob="a.jsonl")
    for options in ({}, {"glob": "b.jsonl", "update": True}):
        with pytest.raises(RefusedError, match=r"a\.parquet, were made with another model of value"):
            with_output("words", **options)
    assert list(stamps(out)) == ["a.parquet"]
    with_output("words", update=True)
    assert {type(row["value"]) for row in read_rows(out)} == {int}
