import random
import re
import unicodedata
from pathlib import Path

import pytest
from helpers import cli, read_jsonl, write_bytes, write_jsonl, write_parquet

import riffle

LONG = "A farmer's well-fed hens lay 1,200 eggs a week, and he sells 3 in 4 of them at $2.50 each. What does he earn?"
SHORT = "Which river flows through India?"
CHINESE = "一个农民有十二只鸡，每只鸡每天下一个蛋，他一个星期能得到多少个鸡蛋？"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(texts, against, to="out", update=False, **keys):
    """The summary of the step, and the detail of each page."""
    write_jsonl(Path("in.jsonl"), [{"text": text} for text in texts])
    step = {"kind": "decontaminate", "against": against, **keys}
    summary = riffle.build({"source": {"web": {"path": "in.jsonl"}}, "step": [step]}, to, update=update)
    return summary.steps["decontaminate"], riffle.sql(to, "select detail from rows order by row")[0].to_pylist()


def spellings(item):
    bare, spaced = re.sub(r"[^\w\s]", "", item), re.sub(r"\W", " ", item)
    return [
        item.upper(),
        bare,
        spaced,
        item.replace(" ", "\n"),
        item.replace("'", "’").replace("e", "e\xad"),
        f"*{item}*",
    ]


def test_an_item_is_found_however_it_is_spelled():
    write_jsonl(Path("b.jsonl"), [{"question": item, "answer": "42"} for item in (LONG, SHORT, CHINESE)])
    planted = [(row, own) for row, item in enumerate((LONG, SHORT, CHINESE)) for own in spellings(item)]
    pages = [f"{'Some words. ' * 500}{own} And more." for _, own in planted]
    others = ["", "42", "Which river flows through Indiana?", "The sandwhich river flows through India", LONG[:40]]
    step, details = build([*pages, *others], "b.jsonl")
    assert details == [*(f"b.jsonl, row {row}, question" for row, _ in planted), *[None] * len(others)]
    assert step["files"]["b.jsonl"]["hits"] == step["dropped"]["benchmark item"] == len(pages)


def test_thirteen_words_of_a_longer_item_suffice():
    words = [f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    write_jsonl(Path("b.jsonl"), [{"context": " ".join(words)}])
    _, details = build([" ".join(words[5:18]), " ".join(words[5:17]), " ".join(words[13:])], "b.jsonl")
    assert [bool(detail) for detail in details] == [True, False, True]


def test_stubs_match_nothing_and_are_counted():
    stubs = ["A.", "", "None of the above", " ".join(map(str, range(100, 140))), " ".join("abcdefghijklmnopqrstuvwxyz")]
    rows = [*({"question": stub} for stub in stubs), {"question": SHORT, "answers": ["at the end of the 19th century"]}]
    write_jsonl(Path("b.jsonl"), rows)
    step, details = build([*stubs, "It was at the end of the 19th century."], "b.jsonl")
    assert not any(details) and step["too_short"] == 5
    assert step["files"]["b.jsonl"]["too_short_by_field"] == {"question": 5, "answers": 1}


def test_all_splits_formats_and_nested_strings_count_and_each_file_has_its_hits():
    write_jsonl(Path("set/train.jsonl.gz"), [{"messages": [{"role": "user", "content": LONG}]}])
    write_parquet(Path("set/test.parquet"), {"id": [1, 2], "item": [{"ask": "x"}, {"ask": SHORT}]})
    write_bytes(Path("more.csv"), f'id;Question\n1;"{LONG}"\n'.encode())
    write_bytes(Path("lines.txt"), f"Nothing\n{CHINESE}\n".encode())
    against = ["set", Path("more.csv").absolute(), {"path": Path("lines.txt").absolute(), "lines": True}]
    step, details = build([LONG, SHORT, CHINESE, f"{LONG} {SHORT}", "clean"], against)
    assert details[1:3] == ["set/test.parquet, row 1, item", "lines.txt, row 1, text"] and details[4] is None
    hits = {name: own["hits"] for name, own in step["files"].items()}
    assert hits == {"set/test.parquet": 2, "set/train.jsonl.gz": 2, "more.csv": 2, "lines.txt": 1}
    assert str(Path.cwd()) not in Path("out/README.md").read_text()


def test_fields_chooses_what_is_looked_for():
    write_jsonl(Path("b.jsonl"), [{"a": {"b": "Name the longest river of Peru"}, "c": LONG}])
    _, details = build(["name the longest river of peru", LONG], "b.jsonl", fields="a.b")
    assert details == ["b.jsonl, row 0, a.b", None]


@pytest.mark.parametrize(
    ("against", "keys", "message"),
    [
        ("b.jsonl", {"fields": ["questoin"]}, "b.jsonl has no string in 'questoin'.*'question'"),
        ("b.jsonl", {"fields": ["question", "anser"]}, "No file .* 'anser'"),
        (["b.jsonl", "numbers.jsonl"], {}, "numbers.jsonl has no string"),
        ("absent.jsonl", {}, "does not exist"),
        ([], {}, "is empty"),
        ({"path": "b.jsonl", "line": True}, {}, "Did you mean 'lines'"),
    ],
)
def test_what_cannot_be_looked_for_is_refused(against, keys, message):
    write_jsonl(Path("b.jsonl"), [{"question": LONG}])
    write_jsonl(Path("numbers.jsonl"), [{"n": 1}])
    with pytest.raises(riffle.RefusedError, match=message):
        build([LONG], against, **keys)


def test_an_edited_benchmark_outdates_the_output():
    write_jsonl(Path("b.jsonl"), [{"question": LONG}])
    build([LONG, SHORT], "b.jsonl")
    write_jsonl(Path("b.jsonl"), [{"question": SHORT}])
    with pytest.raises(riffle.RefusedError, match=r"b\.jsonl"):
        build([LONG, SHORT], "b.jsonl")
    assert build([LONG, SHORT], "b.jsonl", update=True)[1] == [None, "b.jsonl, row 0, question"]
    Path("r.toml").write_text('[source.web]\npath = "in.jsonl"\n[[step]]\nkind = "decontaminate"\nagainst = "b.jsonl"')
    assert "b.jsonl: pages with an item: 1; items: 1; too short to look for: 0." in cli("build", "r.toml", "out").stdout


@pytest.mark.parametrize(("name", "least"), [("gsm8k-test", 1), ("squad-dev", 0.98)])
def test_planted_questions_are_found_and_no_clean_page_is_dropped(name, least, shared, web_texts):
    rng, path = random.Random(0), shared / f"{name}.jsonl.gz"
    questions = [row["question"] for row in read_jsonl(path)]
    hosts = [text[:1000] for text in rng.choices(web_texts, k=len(questions))]
    planted = [
        f"{host[:500]} {rng.choice(spellings(own))}\n{host[500:]}" for host, own in zip(hosts, questions, strict=True)
    ]
    _, details = build([*web_texts, *planted], path)
    assert not any(details[: len(web_texts)]) and sum(map(bool, details)) >= least * len(planted)


def test_turkish_capitals_and_decomposed_korean_are_found():
    items = ["Balık hangi ırmakta ilk kez yakalandı?", "대한민국에서 가장 길이가 긴 강의 이름은 무엇입니까?"]
    write_bytes(Path("b.txt"), "\n".join(items).encode())
    _, details = build(
        [items[0].upper(), "BALIK HANGİ IRMAKTA İLK KEZ YAKALANDI", unicodedata.normalize("NFD", items[1])], "b.txt"
    )
    assert details == ["b.txt, row 0, text"] * 2 + ["b.txt, row 1, text"]


def test_a_nested_string_is_judged_by_its_own_name_and_skipped_records_are_counted():
    phrase, task = "at the end of the 19th century", "Name the largest Polish river port"
    write_jsonl(Path("x/test.jsonl"), [{"question": {"choices": [{"text": phrase}]}, "context": phrase}])
    write_bytes(Path("y/test.jsonl"), b'{"qas": [{"question": "%s"}]}\n{"cut' % task.encode())
    step, details = build([phrase, task], ["x/test.jsonl", {"path": "y/test.jsonl", "on_error": "skip"}])
    assert details == [None, "y/test.jsonl, row 0, qas"] and step["skipped"] == 1
