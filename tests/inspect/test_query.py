import json

import pytest
from helpers import cli, write_jsonl

import riffle


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("query") / "lang=x [a]*'"
    write_jsonl(folder / "a.jsonl", [{"text": "é" * 400, "n": 1}, {"text": "\x1b[2Jhostile\nline", "n": 2}])
    steps = [{"kind": "keep", "where": "n = 1"}, {"kind": "lite", "column": "bytes", "output": "words"}]
    source = {"path": folder / "a.jsonl"}
    riffle.build({"source": {"s": source}, "step": steps, "output": {"compression": "zstd"}}, folder / "out")
    return folder / "out"


def test_both_tables_answer_wherever_the_output_lies(built):
    assert riffle.sql(built, "from data").to_pylist() == [{"text": "é" * 400, "n": 1, "source": "s", "bytes": 1}]
    assert riffle.sql(built, "from rows where dropped_by is null").to_pylist() == [
        {"source": "s", "file": "a.jsonl", "row": 0, "dropped_by": None, "reason": None, "detail": None}
        | {"bytes": 800, "excerpt": "é" * 300, "url": None, "copies": 1, "step_bytes": 1}
    ]


def test_the_command_prints_text_as_text_and_numbers_as_numbers(built):
    assert "\\x1b[2Jhostile\\nline" in cli("sql", built, "select excerpt from rows").stdout
    assert json.loads(cli("sql", built, "select sum(bytes) as n from rows", "--json").stdout) == {"rows": [{"n": 816}]}


@pytest.mark.parametrize(
    "query",
    [
        "from read_text('FOLDER/README.md')",
        "copy rows to 'FOLDER/x.csv'",
        "select 1; select 2",
        "install httpfs",
        "from nothing",
    ],
)
def test_a_query_only_reads_the_two_tables(built, query):
    with pytest.raises(riffle.RefusedError):
        riffle.sql(built, query.replace("FOLDER", str(built).replace("'", "''")))
    assert not (built / "x.csv").exists()


def test_another_folder_is_refused(built):
    with pytest.raises(riffle.RefusedError, match="not an output of `riffle build`"):
        riffle.sql(built / "data", "select 1")
