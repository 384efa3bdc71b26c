"""Resuming, refusing and updating."""

import json
import os
import shutil

import pytest
from helpers import cli, data_files, read_jsonl, snapshot, write_bytes, write_jsonl

import riffle


def assert_like_a_fresh_run(corpus, out, **options):
    fresh = out.with_name("fresh")
    shutil.rmtree(fresh, ignore_errors=True)
    riffle.run(corpus, fresh, **options)
    assert snapshot(out) == snapshot(fresh)
    assert {path.relative_to(out) for path in out.glob("*/*")} == {
        path.relative_to(fresh) for path in fresh.glob("*/*")
    }


def everything(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_finished_job_is_not_touched_again(corpus, out):
    first = riffle.run(corpus, out)
    before = everything(out)
    again = riffle.run(corpus, out, workers=1, memory="5MB")
    assert (again.units_run, again.units_reused, again.rows_out) == (0, first.units_run, 300)
    assert everything(out) == before


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ({"seed": 7}, "--seed was 42, now 7"),
        ({"compression": "zstd"}, "--compression was"),
        ({"lines_per_shard": 10}, "--lines-per-shard was"),
        ({"columns": "text"}, "--columns was"),
        ({"flatten": True}, "--flatten was false, now true"),
    ],
)
def test_a_changed_setting_is_refused_by_name_and_update_applies_it(corpus, out, option, named):
    riffle.run(corpus, out)
    before = everything(out)
    with pytest.raises(riffle.RefusedError, match=named):
        riffle.run(corpus, out, **option)
    assert everything(out) == before
    summary = riffle.run(corpus, out, update=True, **option)
    assert (summary.stages["annotate"].units_run == 0) == ("flatten" not in option)
    assert_like_a_fresh_run(corpus, out, **option)


def test_a_changed_seed_exits_with_two(corpus, out):
    cli("shuffle", corpus, out)
    assert "--seed was 42, now 1" in cli("shuffle", corpus, out, "--seed", 1, status=2).stderr


def grow(corpus):
    write_jsonl(corpus / "a.jsonl", [*read_jsonl(corpus / "a.jsonl"), {"text": "more"}])


def edit_in_place(corpus):
    write_bytes(corpus / "a.jsonl", (corpus / "a.jsonl").read_bytes().replace(b"the", b"teh"))


@pytest.mark.parametrize(
    ("change", "named", "redone"),
    [
        (grow, "a.jsonl changed", 1),
        (edit_in_place, "a.jsonl changed", 1),
        (lambda corpus: write_jsonl(corpus / "0.jsonl", [{"text": "first"}]), "0.jsonl is new", 1),
        (lambda corpus: shutil.rmtree(corpus / "deep"), "deep/c.jsonl.zst is gone", 0),
    ],
)
def test_a_changed_input_is_refused_by_name_and_update_redoes_only_that(corpus, out, change, named, redone):
    riffle.run(corpus, out)
    change(corpus)
    with pytest.raises(riffle.RefusedError, match=named):
        riffle.run(corpus, out)
    stages = riffle.run(corpus, out, update=True).stages
    assert stages["annotate"].units_run == stages["bucket"].units_run == redone
    assert_like_a_fresh_run(corpus, out)


def test_update_removes_a_category_that_became_empty_but_not_a_users_files(corpus, out):
    riffle.run(corpus, out)
    assert (out / "shuffled/High").exists() and (out / "shuffled/Medium").exists()
    (out / "shuffled/High/notes.txt").write_text("mine")
    shutil.rmtree(corpus)
    write_jsonl(corpus / "a.jsonl", [{"text": ""}])
    riffle.run(corpus, out, update=True)
    assert list(snapshot(out / "shuffled")) == ["High/notes.txt", "Low/part-000000.jsonl"]
    assert not (out / "shuffled/Medium").exists()


def test_copies_of_input_and_output_are_known_by_their_content(corpus, out, tmp_path):
    riffle.run(corpus, out)
    for folder in (corpus, out):
        shutil.copytree(folder, tmp_path / "moved" / folder.name, copy_function=shutil.copyfile)
        shutil.rmtree(folder)
    assert riffle.run(tmp_path / "moved/in", tmp_path / "moved/out").units_run == 0


def test_missing_and_cut_files_are_made_again(corpus, out):
    riffle.run(corpus, out)
    before = snapshot(out)
    data_files(out / "annotated")[0].unlink()
    os.truncate(data_files(out / "quality")[-1], 10)
    stages = riffle.run(corpus, out).stages
    assert [stage.units_run for stage in stages.values()] == [1, 1, 0]
    assert snapshot(out) == before


def test_a_false_start_needs_no_update(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": None, "body": "text"}])
    with pytest.raises(riffle.DataError, match="line 1: the text field 'text' is missing or null"):
        riffle.run(source, out)
    assert riffle.run(source, out, text_field="body", seed=1).rows_out == 1


def test_a_mistyped_text_field_deletes_nothing(corpus, out):
    riffle.run(corpus, out)
    before = everything(out)
    with pytest.raises(riffle.DataError, match=r"no field 'txt'. The fields are 'id', 'text', 'meta'"):
        riffle.run(corpus, out, text_field="txt", update=True)
    assert everything(out) == before


def test_an_output_that_lost_a_file_or_belongs_to_an_unfinished_run_is_refused_as_input(corpus, out):
    riffle.run(corpus, out)
    data_files(out / "annotated")[0].unlink()
    with pytest.raises(riffle.RefusedError, match=r"part-000000\.parquet is missing or has another size"):
        riffle.count(out / "annotated")
    assert riffle.count(out / "annotated/**/*.parquet").TOTAL == 200
    write_bytes(corpus / "z.jsonl", b"nope")
    with pytest.raises(riffle.DataError):
        riffle.run(corpus, out, update=True)
    with pytest.raises(riffle.RefusedError, match="unfinished output of `riffle run`"):
        riffle.count(out / "shuffled/Low")


def test_a_dry_run_writes_nothing_and_foretells_the_work(corpus, out):
    preview = json.loads(cli("run", corpus, out, "--dry-run", "--json").stdout)
    assert (preview["units_to_run"], preview["units_run"], preview["not_yet_planned"]) == (3, 0, ["bucket", "shuffle"])
    assert not out.exists()

    riffle.run(corpus, out)
    before = everything(out)
    assert "Would run 0 units" in cli("run", corpus, out, "--dry-run").stdout
    preview = riffle.run(corpus, out, seed=1, update=True, dry_run=True)
    assert preview.changes == ["--seed was 42, now 1"]
    assert everything(out) == before
    assert preview.units_to_run == riffle.run(corpus, out, seed=1, update=True).units_run > 0


def test_an_output_that_a_rerun_would_read_is_refused(corpus, tmp_path):
    (tmp_path / "link").symlink_to(corpus)
    for source, output in [(corpus, corpus), (corpus, tmp_path / "link/out"), (corpus / "*/*.zst", corpus / "out")]:
        with pytest.raises(riffle.RefusedError, match="inside the input"):
            riffle.shuffle(source, output)
    assert riffle.shuffle(corpus / "*.jsonl", corpus / "out").rows_out == 100


def test_a_folder_with_other_work_is_refused(corpus, tmp_path, out):
    riffle.annotate(corpus, out)
    with pytest.raises(riffle.RefusedError, match="output of `riffle annotate`"):
        riffle.shuffle(corpus, out, update=True)
    write_jsonl(tmp_path / "theirs/part-000000.jsonl", [{}])
    with pytest.raises(riffle.RefusedError, match="parts from elsewhere"):
        riffle.shuffle(corpus, tmp_path / "theirs", update=True)


def test_an_unfinished_output_is_refused_as_input(corpus, tmp_path, out):
    write_bytes(corpus / "z.jsonl", b"nope")
    with pytest.raises(riffle.DataError):
        riffle.annotate(corpus, out)
    with pytest.raises(riffle.RefusedError, match="unfinished output of `riffle annotate`"):
        riffle.bucket(out, tmp_path / "quality")


def test_an_output_of_a_newer_format_is_refused(corpus, out):
    riffle.shuffle(corpus, out)
    plan = out / ".riffle/plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format": 99}))
    with pytest.raises(riffle.RefusedError, match="newer riffle"):
        riffle.shuffle(corpus, out, update=True)


def test_a_dry_run_names_no_phase_that_only_terabytes_need(corpus, out):
    assert riffle.shuffle(corpus, out, dry_run=True).not_yet_planned == ["scatter", "gather"]
    assert riffle.dedup(corpus, out, dry_run=True).not_yet_planned == ["match", "write"]


def test_a_job_that_has_work_left_for_a_gpu_is_refused_before_any_work_without_one(corpus, out, tmp_path, monkeypatch):
    (tmp_path / "sized.py").write_text("def size(texts):\n    return list(map(len, texts))\n")
    (recipe := tmp_path / "recipe.toml").write_text(
        f'source.web.path = "{corpus}"\n'
        'step = [{kind = "dedup"}, {kind = "python", column = "size", function = "sized:size", gpu = true}]'
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(riffle.RefusedError, match="none is visible on this machine"):
        riffle.build(recipe, out)
    assert not out.exists() and riffle.build(recipe, out, dry_run=True).units_to_run
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    rows = riffle.build(recipe, out).rows_out
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert riffle.build(recipe, out).rows_out == rows
