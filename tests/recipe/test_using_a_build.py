"""Whatever reads a build agrees with its summary."""

import os

import pytest
from helpers import cli, hub_tokenizer, write_jsonl

import riffle


def build(folder, texts=("one", "two", "three", "four"), **output):
    path = write_jsonl(folder / "a.jsonl", [{"text": text} for text in texts])
    return riffle.build({"source": {"a": {"path": path}}, "output": output}, folder / "out", workers=1)


def test_a_stray_file_among_the_shards_is_named_and_never_read(tmp_path):
    build(tmp_path)
    out = tmp_path / "out"
    write_jsonl(out / "mine.jsonl", [{"text": "beside them"}])
    assert riffle.verify(out, workers=1).ok and len(riffle.load(out)) == 4
    stray = write_jsonl(out / "data/extra.jsonl", [{"text": "stray"}])
    for read in (riffle.load, riffle.count):
        for path in (out, out / "data", out / "data/*.jsonl"):
            with pytest.raises(riffle.RefusedError, match=r"extra\.jsonl lies among the shards"):
                read(path)
    assert riffle.verify(out, workers=1).problems == [{"file": str(stray), "problem": "not riffle's"}]


def test_repeated_rows_are_not_split_at_random(tmp_path):
    build(tmp_path, list(map(str, range(40))), repeat={"a": 2}, holdout=0.3)
    plain = riffle.load(tmp_path / "a.jsonl")
    for rows in (
        riffle.load(tmp_path / "out").shuffle(),
        riffle.load(tmp_path / "out/data"),
        riffle.mix({"a": plain.repeat(2)}),
    ):
        with pytest.raises(riffle.RefusedError, match="copies on both sides"):
            rows.train_test_split(0.5)
    assert len(riffle.mix({"a": plain}).train_test_split(2)["test"]) == 2
    assert len(riffle.load(tmp_path / "out", split="validation").train_test_split(2)["test"]) == 2
    with pytest.raises(riffle.RefusedError, match="leave split out to read the rows to train on"):
        riffle.load(tmp_path / "out", split="test")


def test_groups_count_a_spelled_special_token_as_the_token_files_hold_it(tmp_path):
    keys = {"tokenizer": str(hub_tokenizer("openai-community/gpt2")), "token_files": "megatron", "shares": {"a": 1}}
    summary = build(tmp_path, ["It ends in <|endoftext|> here.", "Plain."], **keys)
    assert summary.groups["a"]["tokens"] == summary.tokens


def test_a_summary_is_printed_in_an_ascii_locale(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": "one"}])
    recipe = '[source.a]\npath = "a.jsonl"\n[[step]]\nname = "größe"\nkind = "keep"\nwhere = "true"\n'
    (tmp_path / "r.toml").write_text(recipe, "utf-8")
    plain = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "gr\\xf6\\xdfe" in cli("build", tmp_path / "r.toml", tmp_path / "out", env=plain).stdout
