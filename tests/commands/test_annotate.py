"""Profiles, the text field, names that clash, and users' own functions."""

import json
import os
import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import cli, data_files, read_rows, snapshot, write_jsonl, write_parquet, write_profile

import riffle


def python_profile(folder, body, **more):
    module = f"scorer_{uuid.uuid4().hex}"
    (folder / f"{module}.py").write_text(f"import numpy\nprint('importing')\ndef score(texts):\n    {body}\n")
    return write_profile(
        folder / "p.toml", {"kind": "python", "column": "my_score", "function": f"{module}:score", **more}
    )


def test_source_fields_are_kept_and_parts_are_named_after_their_file(corpus, out):
    riffle.annotate(corpus, out)
    assert list(snapshot(out)) == [
        f"{name}/part-000000.parquet" for name in ("a.jsonl", "b.jsonl.gz", "deep/c.jsonl.zst")
    ]
    schema = pq.read_schema(data_files(out)[0])
    assert schema.names == ["id", "text", "meta", "lite_edu_score", "word_count"]
    assert schema.types[2:] == [pa.struct({"n": pa.int64()}), pa.float32(), pa.int64()]


def test_flatten_and_a_text_field_inside_an_object(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [{"doc": {"body": "one two", "more": {"k": 1}}}])
    riffle.annotate(source, out, text_field="doc.body", flatten=True)
    (row,) = read_rows(out)
    assert (row["doc.body"], row["doc.more"], row["word_count"]) == ("one two", {"k": 1}, 2)


def test_a_chat_is_scored_whole(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": [{"content": "one two three"}, {"content": "four"}]}])
    riffle.annotate(source, out, text_field="messages")
    assert read_rows(out)[0]["word_count"] == 6  # With a mark for each speaker.


@pytest.mark.parametrize(
    ("row", "problem"), [({}, "missing or null"), ({"text": None}, "missing or null"), ({"text": 5}, "not a string")]
)
def test_a_row_without_text_is_named(tmp_path, out, row, problem):
    with pytest.raises(riffle.DataError, match=rf"a\.jsonl, line 2: the text field 'text' is {problem}"):
        riffle.annotate(write_jsonl(tmp_path / "a.jsonl", [{"text": ""}, row]), out)


@pytest.mark.parametrize(
    ("command", "name"), [(riffle.annotate, "word_count"), (riffle.run, "lite_edu_score"), (riffle.run, "final_bucket")]
)
def test_a_clash_of_names_is_refused_before_any_work(corpus, out, command, name):
    write_parquet(corpus / "z.parquet", {"text": ["a"], name: [1]})
    with pytest.raises(riffle.RefusedError, match=rf"z\.parquet: already has a field '{name}'"):
        command(corpus, out)
    assert not out.exists()


def test_a_clash_deep_in_jsonl_stops_the_run_and_overwrites_nothing(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "word " * 100}] * 999 + [{"text": "a", "word_count": "mine"}])
    with pytest.raises(riffle.DataError, match="line 1000: already has a field 'word_count'"):
        riffle.annotate(source, out)


LITE = {"kind": "lite", "column": "a"}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ([LITE, LITE], "Two annotators"),
        ([], "one or more"),
        ([LITE, {"kind": "magic", "column": "b"}], "annotator 2: `kind` must be"),
        ([LITE | {"colum": "b"}], "unknown key 'colum'"),
        ([{"kind": "tokens", "column": "b"}], "`model` is missing"),
        ([LITE | {"thresholds": [1, 2]}], "have 2 numbers"),
        ([LITE | {"thresholds": [1] * 19}], "do not increase"),
        ([{"kind": "fasttext", "column": "b", "model": "absent.bin", "label": "x"}], "absent.bin does not exist"),
        ([{"kind": "python", "column": "b", "function": "absent:f"}], "Cannot import"),
    ],
)
def test_a_bad_profile_is_refused(corpus, tmp_path, out, tables, message):
    with pytest.raises(riffle.RefusedError, match=message):
        riffle.annotate(corpus, out, profile=write_profile(tmp_path / "p.toml", *tables))
    assert not out.exists()


def test_a_missing_model_is_an_error_not_a_change_of_profile(corpus, tmp_path, out):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    errors = cli("run", corpus, out, "--profile", "fast", status=2, env=offline).stderr
    assert "mlfoundations/fasttext-oh-eli5" in errors and "local copy" in errors
    assert not out.exists()


def test_a_python_score_with_thresholds_drives_the_whole_run(corpus, tmp_path, out):
    body = "print('scoring'); return numpy.array([len(text) for text in texts], numpy.float32)"
    profile = python_profile(tmp_path, body, thresholds=list(range(50, 1000, 50)))
    assert json.loads(cli("run", corpus, out, "--profile", profile, "--json").stdout)["rows_out"] == 300
    for row in read_rows(out / "shuffled"):
        assert row["my_score"] == len(row["text"])
        assert row["bucket_my"] == min((len(row["text"]) - 1) // 50, 19)


def test_an_edit_to_the_function_is_refused(corpus, tmp_path, out):
    profile = python_profile(tmp_path, "return [1] * len(texts)")
    cli("annotate", corpus, out, "--profile", profile)
    (module,) = tmp_path.glob("scorer_*.py")
    module.write_text(module.read_text().replace("[1]", "[22]"))
    assert "my_score: the code of scorer_" in cli("annotate", corpus, out, "--profile", profile, status=2).stderr


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return texts[1:]", "returned 24 values for 25 texts"),
        ("return [object()] * len(texts)", "JSON cannot hold"),
        ("raise KeyError('oops')", r"a\.jsonl, line 1: .* raised KeyError: 'oops'"),
        ("import os; os._exit(3)", r"died \(exit status 3\)"),
    ],
)
def test_a_faulty_function_is_named(corpus, tmp_path, out, body, message):
    with pytest.raises(riffle.RiffleError, match=message):
        riffle.annotate(corpus, out, profile=python_profile(tmp_path, body), workers=1)


def test_flatten_reaches_objects_that_stand_beside_other_values(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "", "meta": {"url": "u"}}, {"text": "", "meta": "n/a"}])
    riffle.annotate(source, out, flatten=True)
    assert [(row["meta.url"], row["meta"]) for row in read_rows(out)] == [("u", None), (None, "n/a")]


def test_each_profile_gets_the_module_beside_it(corpus, tmp_path):
    for value in (1, 2):
        (folder := tmp_path / str(value)).mkdir()
        (folder / "same_name.py").write_text(f"def score(texts): return [{value}] * len(texts)")
        profile = write_profile(folder / "p.toml", {"kind": "python", "column": "x", "function": "same_name:score"})
        riffle.annotate(corpus, folder / "out", profile=profile, workers=1)
        assert {row["x"] for row in read_rows(folder / "out")} == {value}
