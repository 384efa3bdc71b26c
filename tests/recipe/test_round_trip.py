"""A build gives back the values that it read, however their types differ from row to row."""

import datetime
import json
import os
import random
from pathlib import Path

import pytest
from helpers import cli, write_jsonl, write_parquet

import riffle

both_formats = pytest.mark.parametrize("format", ["jsonl", "parquet"])

SCALARS = [
    None,
    True,
    0,
    5,
    5.0,
    -0.0,
    0.1,
    1e22,
    2**53 + 1,
    2**64 - 1,
    -(10**30),
    "",
    "7",
    '"q"',
    "null",
    "é\n\\",
    "[1]",
]
KEYS = ["a", "b", "A", "", "é", "a.b", "it's", '"']


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(*steps, source="in", to="out", text_field="text", **output):
    recipe = {"source": {"s": {"path": source, "text_field": text_field}}, "step": steps, "output": output}
    return riffle.build(recipe, to, update=True, workers=1)


def write(*files):
    """Gives the rows, each with its number as `n`."""
    rows = []
    for number, own in enumerate(files):
        numbered = [{"text": "t", "n": len(rows) + at, **row} for at, row in enumerate(own)]
        write_jsonl(Path(f"in/{number}.jsonl"), numbered)
        rows += numbered
    return rows


def spelled(rows, names):
    """JSON tells 5 from 5.0, and shows the order of keys."""
    return [json.dumps([row.get(name) for name in names]) for row in sorted(rows, key=lambda row: row["n"])]


def answer(query, output="out"):
    return [tuple(row.values()) for row in riffle.sql(output, query).to_pylist()]


def any_value(chance, depth=0):
    kind = chance.randrange(4 if depth < 3 else 1)
    if kind == 1:
        return [any_value(chance, depth + 1) for _ in range(chance.randrange(3))]
    if kind == 2:
        return {key: any_value(chance, depth + 1) for key in chance.sample(KEYS, chance.randrange(4))}
    return chance.choice(SCALARS)


def nearly(chance, value):
    """Mostly the same, since one type then seems to fit."""
    if chance.random() < 0.01:
        return any_value(chance, 2)
    if isinstance(value, dict):
        items = [(key, nearly(chance, item)) for key, item in value.items() if chance.random() > 0.01]
        return dict(items[:: -1 if chance.random() < 0.02 else 1])
    if isinstance(value, list):
        return [nearly(chance, item) for item in value]
    return int(value) if isinstance(value, float) and chance.random() < 0.05 else value


@both_formats
@pytest.mark.parametrize("seed", range(2))
def test_any_json_comes_back_from_a_build_and_from_a_build_of_that(seed, format):
    chance = random.Random(seed)
    usual = {f"f{number}": any_value(chance) for number in range(30)}
    rows = write(*([{k: nearly(chance, v) for k, v in usual.items()} for _ in range(size)] for size in (1, 40, 3)))
    retyped = build(format=format).fields_retyped
    build(source="out", to="again", format=chance.choice([format, "jsonl"]))
    exact = [name for name in usual if name not in retyped]
    for output in ("out", "again"):
        loaded = sorted(riffle.load(output), key=lambda row: row["n"])
        assert spelled(loaded, exact) == spelled(rows, exact)
        for name in retyped:
            given, found = ([row[name] for row in own] for own in (rows, loaded))
            assert not any(isinstance(value, list | dict) for value in given)
            if any(isinstance(value, str) for value in given):
                found = [
                    new if isinstance(old, str | None) else json.loads(new)
                    for old, new in zip(given, found, strict=True)
                ]
            assert found == given
    assert riffle.sql("out", "select * from data").num_rows == len(rows)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (0.5, 5),
        ([0.5], [0.5, -5]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": 1, "b": None}, {"a": 1}),
        ([{"a": {"b": 0.5}}], [{"a": {"b": 1}}]),
        ({"a": 'x", "b": "', "b": "y"}, {"a": 'x", "b": "y'}),
        ({"a": 1}, {}),
    ],
)
def test_one_odd_value_after_the_rows_that_types_are_guessed_from_is_kept(usual, odd):
    rows = write([{"v": usual}] * 50 + [{"v": odd}])
    build()
    assert spelled(riffle.load("out"), ["v"]) == spelled(rows, ["v"])


def chat(content, arguments, properties):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [{"role": "user", "content": content}, {"role": "assistant", "content": None, "tool_calls": [call]}]
    return {"messages": messages, "tools": [{"name": "f", "parameters": {"properties": properties}}]}


CHATS = [
    chat('Say "hi"\n', {"id": "ab", "amount": 5}, {"id": {"type": "string"}, "amount": {"default": None}}),
    chat([{"type": "text", "text": "parts"}], {"amount": 2.5, "id": 7}, {"period": {"enum": [1, "all"]}}),
    chat("many", {}, {f"p{number}": {"type": "string"} for number in range(300)}),
]


@both_formats
def test_chats_come_back_as_they_were_in_riffle_and_in_datasets(format):
    rows, names = write(CHATS[:2], CHATS[2:]), ["messages", "tools"]
    assert build(format=format).fields_mixed == names
    assert spelled(riffle.load("out"), names) == spelled(rows, names)
    assert answer("select messages[1].content, len(messages) from data where n = 0") == [('Say "hi"\n', 2)]
    datasets = pytest.importorskip("datasets")
    if hasattr(datasets, "Json"):
        theirs = datasets.load_dataset(os.path.abspath("out"), split="train", cache_dir="hf")
        assert spelled(theirs, names) == spelled(rows, names)


def test_sql_steps_see_strings_as_they_are_and_pass_messages_on_unchanged():
    rows = write(CHATS)
    columns = {"text": "text", "n": "n", "tools": "tools", "is_many": "messages[1].content = 'many'"}
    build({"kind": "select", "columns": columns | {"last": "list_filter(messages, lambda m: m.role != 'user')"}})
    wanted = [row | {"is_many": row["n"] == 2, "last": row["messages"][1:]} for row in rows]
    assert spelled(riffle.load("out"), ["tools", "is_many", "last"]) == spelled(wanted, ["tools", "is_many", "last"])


def test_sql_steps_see_whole_numbers_as_whole_beside_fractions():
    ids = [7, 0.5, 2**53 + 1, 2**64 - 1]
    write([{"id": own} for own in ids[:2]], [{"id": own} for own in ids])
    columns = {"text": "text", "n": "n", "id": "id", "digits": "id::varchar", "odd": "id % 2 = 1"}
    build({"kind": "select", "columns": columns})
    wanted = [{"n": n, "id": own, "digits": str(own), "odd": own % 2 == 1} for n, own in enumerate(ids[:2] + ids)]
    assert spelled(riffle.load("out"), ["id", "digits", "odd"]) == spelled(wanted, ["id", "digits", "odd"])


@both_formats
def test_a_string_stays_that_string_beside_other_types_and_the_summary_names_the_field(format):
    day = "2020-01-02T03:04:05"
    write([{"id": "x", "day": day, "meta": {"lang": "en"}}])
    typed = {"id": [1], "day": [datetime.datetime.fromisoformat(day)], "meta": [{"title": "T"}]}
    write_parquet(Path("in/b.parquet"), {"text": ["t"], "n": [1], **typed})
    summary = build(format=format)
    assert (summary.fields_mixed, summary.fields_retyped) == (["meta"], ["id", "day"])
    build(source="out", to="again", format=format)
    wanted = [json.dumps(own) for own in (["x", day, {"lang": "en"}], ["1", day, {"title": "T"}])]
    for output in ("out", "again"):
        assert spelled(riffle.load(output), ["id", "day", "meta"]) == wanted
        assert answer(f"select n from data where id = 'x' and day = '{day}' and meta.lang = 'en'", output) == [(0,)]
    datasets = pytest.importorskip("datasets")
    if hasattr(datasets, "Json"):
        theirs = datasets.load_dataset(os.path.abspath("out"), split="train", cache_dir="hf").sort("n")
        assert list(theirs["id"]) == ["x", "1"] and theirs[0]["meta"]["lang"] == "en"


def test_the_command_names_the_fields_whose_types_differ_or_change():
    write([{"id": "x", "score": 1}, {"id": [1], "score": 0.5}])
    Path("r.toml").write_text('[source.s]\npath = "in"\n[output]\nformat = "parquet"\n')
    shown = cli("build", "r.toml", "out").stdout
    assert "values of 'score' changed type" in shown and "Types or keys vary in 'id'." in shown


def test_what_a_function_returns_is_kept_as_it_is():
    values = [{"id": "ab", "amount": 5}, {"amount": 2.5}]
    Path("returning.py").write_text(f"def f(texts, n):\n    return [{values}[at] for at in n]\n")
    write([{}, {}])
    build({"kind": "python", "function": "returning:f", "reads": "n", "column": "v"})
    assert spelled(riffle.load("out"), ["v"]) == [json.dumps([own]) for own in values]


@both_formats
def test_a_nan_that_is_spelled_is_counted_and_sql_finds_a_field_beside_its_capitals(format):
    write_parquet(Path("in/a.parquet"), {"text": ["t"], "n": [1], "ID": [0], "id": [float("nan")]})
    write([{"id": "x"}])
    assert build(format=format).repairs == {"non_finite_numbers": 1}
    assert "x" in answer("from data where n = 0")[0]


def test_a_text_leaves_an_object_whose_keys_vary():
    write_jsonl(Path("in/a.jsonl"), [{"n": 0, "doc": {"body": "a", "k": 1}}, {"n": 1, "doc": {"body": "b"}}])
    build(text_field="doc.body")
    assert spelled(riffle.load("out"), ["text", "doc"]) == ['["a", {"k": 1}]', '["b", null]']
