"""What is trained on is what is judged, though it lies beside the text."""

from pathlib import Path

import pyarrow as pa
import pytest
from helpers import read_rows, write_jsonl, write_parquet

import riffle

CHAT = [{"role": "user", "content": "Hi SECRET"}, {"role": "assistant", "content": "Hello"}]
ITEM = "A farmer has sixteen ducks and sells three of them at the market. How many are left?"
ASKED = "Say whether this is so."


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(rows, *steps, to="out", **source):
    path = write_jsonl(Path(f"{to}.jsonl"), rows)
    riffle.build({"source": {"a": {"path": path, **source}}, "step": list(steps)}, to, workers=1)
    return read_rows(Path(to, "data"))


def test_chats_that_differ_only_beside_their_messages_are_no_copies():
    others = [{}, {"system": "Be brief."}, {"system": "Be kind."}, {"tools": [{"name": "f"}]}, {"functions": "[1]"}]
    rows = [dict.fromkeys(["system", "tools", "functions"]) | {"messages": CHAT} | own for own in others]
    write_parquet(Path("in/b.parquet"), pa.Table.from_pylist(rows))
    assert riffle.dedup("in", "alone", text_field="messages", workers=1).rows_out == 5
    write_jsonl(Path("in/a.jsonl"), [{"messages": CHAT} | own for own in others])
    assert riffle.dedup("in", "both", text_field="messages", workers=1).rows_out == 5
    assert len(build(rows * 2, {"kind": "dedup"}, text_field="messages")) == 5


def test_mask_reaches_all_that_is_trained_on_and_the_fields_that_it_is_given():
    row = {"id": "1@list.org", "q": "ann@corp.com?", "a": "No", "meta": {"by": "bo@corp.com"}}
    (written,) = build([row], {"kind": "mask", "fields": "meta"}, to="joined", text_field=["q", "a"])
    assert (written["id"], written["q"]) == ("1@list.org", "email@example.com?") and "corp.com" not in str(written)
    row = {"id": "1@list.org", "system": "To ann@corp.com", "tools": [{"url": "8.8.8.8"}], "messages": CHAT}
    (written,) = build([row], {"kind": "mask"}, text_field="messages")
    assert (written["id"], written["system"]) == ("1@list.org", "To email@example.com")
    assert written["tools"] == [{"url": "192.0.2.1"}] and "corp.com" not in str(written)


def test_an_item_of_a_benchmark_is_found_in_any_field():
    write_jsonl(Path("bench.jsonl"), [{"question": ITEM}])
    places = [{"instruction": ITEM}, {"history": [["Hi", ITEM]]}, {"meta": {"a": ITEM}}, {"odd": [1, ITEM]}, {"odd": 2}]
    rows = [{"output": str(n), **own} for n, own in enumerate(places)]
    step = {"kind": "decontaminate", "against": "bench.jsonl"}
    assert [row["text"] for row in build(rows, step, text_field="output")] == ["4"]


@pytest.mark.parametrize(
    ("row", "field", "left"),
    [
        ({"messages": CHAT}, "messages", "messages"),
        ({"text": "Hi SECRET", "messages": CHAT}, "text", "messages"),
        ({"prompt": "Hi SECRET", "completion": "Hello"}, ["prompt", "completion"], "prompt"),
    ],
    ids=["chat", "rendered", "joined"],
)
def test_a_rewrite_that_would_not_reach_the_trainer_is_refused(row, field, left):
    Path("redacting.py").write_text("def f(texts): return [text.replace('SECRET', 'X') for text in texts]")
    step = {"kind": "python", "column": "text", "function": "redacting:f"}
    with pytest.raises(riffle.RefusedError, match=f"rewrites `text`.*'{left}'"):
        build([row], step, text_field=field)
    if field == "messages":
        alone = {"kind": "select", "columns": {"text": "text"}}
        assert "SECRET" not in str(build([row], alone, step, to="alone", text_field=field))


@pytest.mark.parametrize(
    "make",
    [
        lambda n: {"instruction": ASKED, "input": str(n) * (n > 1), "output": "Yes"},
        lambda n: {"prompt": ASKED, "completion": n},
        lambda n: {
            "prompt": ASKED,
            "messages": CHAT,
            "chosen": CHAT,
            "rejected": [{"role": "user", "content": str(n)}],
        },
    ],
    ids=["alpaca", "completion", "preference"],
)
def test_init_joins_all_the_fields_of_an_example_and_they_stay(make):
    rows = list(map(make, [1, 2, 3, 3]))
    riffle.init(write_jsonl(Path("a.jsonl"), rows))
    Path("recipe.toml").write_text(Path("recipe.toml").read_text() + '[[step]]\nkind = "dedup"\n')
    riffle.build("recipe.toml", "out", workers=1)
    written = [{key: row[key] for key in rows[0]} for row in read_rows(Path("out/data"))]
    assert sorted(written, key=str) == sorted(rows[:3], key=str)
