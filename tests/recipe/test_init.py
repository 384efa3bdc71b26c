import argparse
import inspect
import json
import random
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import riffle
from riffle import init
from riffle.cli.printing.recipes import describe_init
from riffle.keys import read_toml

WORDS = {
    "en": "the be to of and that have with people water history school children government morning garden river "
    "because through between should would important different country village teacher bridge winter market",
    "de": "der und die in von mit das für nicht auch werden zwischen Kinder Schule Regierung Geschichte Wasser "
    "Garten Brücke wichtig vielleicht während können müssen Straße gegenüber natürlich Menschen schön über",
    "zh": "我们 学校 历史 政府 孩子 花园 重要 国家 老师 市场 因为 应该 这个 没有 时候 已经 可以 问题 发展 经济",
}


def pages(language, count, sentences=14, seed=0):
    draw, words = random.Random(seed), WORDS[language].split()
    space, end = ("", "。") if language == "zh" else (" ", ".")
    return ["\n".join(space.join(draw.sample(words, 12)) + end for _ in range(sentences)) for _ in range(count)]


def code():
    functions = [own for _, own in inspect.getmembers(argparse, inspect.isclass) if own.__module__ == "argparse"]
    return [inspect.getsource(own) for own in functions if own.__name__.startswith("_")]


def write(path, rows, field="text"):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row if isinstance(row, dict) else {field: row}) + "\n" for row in rows))


def recipe(path="recipe.toml"):
    return read_toml(Path(path), "recipe")


def built(path="recipe.toml", output="out"):
    riffle.build(path, output, workers=1)
    return riffle.sql(output, "select source, text from data").to_pylist()


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_large_language_is_kept_with_rules_of_its_own_and_the_rest_is_named():
    write("in/a.jsonl", [*pages("en", 60), *pages("de", 40), *pages("zh", 2)])
    summary = init("in")
    steps = {step.get("name", step["kind"]): step for step in recipe()["step"]}
    assert steps["clean_en"]["rules"] == "fineweb" and steps["lite"]["only"] == "language = 'en'"
    assert set(steps["clean_de"]["stop_words"]) < set(WORDS["de"].split())
    for text in ("\n".join(describe_init(summary)), Path("recipe.toml").read_text()):
        assert "other than en, de are dropped: in the sample, zh 2.0%" in text
    assert 90 <= len(built()) <= 100


@pytest.mark.parametrize(("language", "cleaned"), [("de", ["clean_de"]), ("zh", [])])
def test_other_languages_get_no_english_rules(language, cleaned):
    write("in/a.jsonl", pages(language, 30))
    assert init("in").steps == ["language", "languages", *cleaned, "dedup", "mask"]


def test_the_closing_hints_are_keys_once_they_are_uncommented():
    write("in/a.jsonl", pages("en", 30))
    riffle.init("in")
    text = Path("recipe.toml").read_text()
    Path("more.toml").write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", text))
    more = recipe("more.toml")
    assert more["step"][-1]["kind"] == "decontaminate" and more["output"]["token_files"] == "megatron"


def test_folders_of_other_kinds_become_sources_that_web_rules_pass_over():
    system = {"role": "system", "content": pages("en", 1, 40)[0]}
    write("in/web/a.jsonl", pages("en", 20))
    write("in/src/a.jsonl", programs := [f"{own}\nA@np.linalg" for own in code()], "content")
    write("in/talk/a.jsonl", [[system, {"role": "user", "content": f"Is {n} odd?"}] for n in range(20)], "messages")
    write("in/lines/a.jsonl", pages("en", 30, 1), "Text")
    write("in/books/a.jsonl", pages("en", 1, 9000))
    write("in/qa/a.jsonl", [{"context": pages("en", 1)[0], "question": f"Who was number {n}?"} for n in range(9)])
    kinds = {name: own["kind"] for name, own in init("in").sources.items()}
    expected = {"web": "pages", "src": "code", "talk": "chats", "lines": "short texts", "books": "long texts"}
    assert kinds == expected | {"qa": "records"}
    rows = built()
    sources = [row["source"] for row in rows]
    assert [sources.count(name) for name in ("talk", "lines", "books", "qa")] == [20, 30, 1, 9]
    assert {row["text"] for row in rows if row["source"] == "src"} == set(programs)


def test_hundreds_of_alike_folders_are_one_source_and_a_large_one_among_them_is_seen():
    for number, page in enumerate(pages("en", 400)):
        write(f"in/{number}/a.jsonl", [page, "Home"][: 1 + number % 2])
    write("in/200-src/a.jsonl", code(), "content")
    summary = init("in")
    assert summary.files_sampled <= 256
    assert recipe()["source"] == {
        "web": {"path": "in", "exclude": ["200-src"]},
        "200_src": {"path": "in/200-src", "text_field": "content"},
    }


def test_a_sample_reaches_the_end_of_a_large_file():
    write("in/a.jsonl", [*pages("en", 10, 60) * 300, *pages("de", 10, 60) * 100])
    summary = init("in")
    assert summary.rows_sampled < 4000 and "de" in summary.sources["web"]["languages"]


def test_a_nested_text_is_found_in_parquet_and_a_named_one_wins():
    rows = [{"id": str(n), "doc": {"body": text, "title": "A short title"}} for n, text in enumerate(pages("en", 9, 1))]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    init("a.parquet")
    assert recipe()["source"] == {"short": {"path": "a.parquet", "text_field": "doc.body"}}
    assert init("a.parquet", "b.toml", text_field="doc.title").sources["short"]["text_field"] == "doc.title"


def test_an_input_without_text_is_refused_with_its_fields():
    write("in/a.jsonl", [{"id": "a-1", "price": 3}])
    with pytest.raises(riffle.RefusedError, match="The fields are 'id', 'price'; choose one with --text-field"):
        init("in")
    assert not Path("recipe.toml").exists()


def test_no_file_is_replaced_or_written_through_a_link():
    write("in/a.jsonl", pages("en", 3, 1))
    Path("recipe.toml").write_text("mine")
    Path("link.toml").symlink_to("absent.toml")
    for name in ("recipe.toml", "link.toml"):
        with pytest.raises(riffle.RefusedError, match=r"exists, and is not replaced\. Remove it"):
            init("in", name)
    assert Path("recipe.toml").read_text() == "mine" and not Path("absent.toml").exists()


def test_names_from_the_data_stay_text_and_paths_start_at_the_recipe():
    field = 'it\'s "x"\n[output]\x7f'
    write("in[1]/a*/a.jsonl", pages("en", 5, 1), field)
    write("in[1]/ab' or '\n[[step]]/a.jsonl", code(), "content")
    write("in[1]/stats\n[x].jsonl", [{"rows\n[x]": 1}])
    init("in[1]", "deep/er/r.toml")
    assert recipe("deep/er/r.toml").keys() == {"source", "step"}
    assert recipe("deep/er/r.toml")["source"]["a"] == {"path": "../../in[1]/a*", "text_field": field}
    assert len(built("deep/er/r.toml")) == 5 + len(code())


def test_a_pattern_that_would_leave_out_more_than_its_folder_is_not_used():
    for name in ("a", "b", "c/src"):
        write(f"in/{name}/a.jsonl", pages("en", 5, 1))
    write("in/src/a.jsonl", code(), "content")
    init("in")
    assert recipe()["source"]["short"] == {"path": ["in/a", "in/b", "in/c"]}


@pytest.mark.parametrize(
    ("others", "keys"), [([], {"split": "train"}), (["extra", "more"], {"exclude": ["test.jsonl"]})]
)
def test_a_test_split_is_left_out_unless_asked_for(others, keys):
    for name in ("train", "test", *others):
        write(f"in/{name}.jsonl", pages("en", 5, 1))
    assert "'test.jsonl'" in init("in").notes[0]
    assert recipe()["source"]["short"] == {"path": "in", **keys}
    init("in", "all.toml", split="all")
    assert recipe("all.toml")["source"]["short"] == {"path": "in", "split": "all"}


def test_plain_text_builds_by_the_printed_command_from_within_its_own_folder(monkeypatch):
    Path("in").mkdir()
    monkeypatch.chdir("in")
    Path("a.txt").write_text("\n".join(texts := pages("en", 7, 1)))
    Path("LICENSE.txt").write_text("All rights reserved.")
    [command] = init(".", lines=True).next
    assert sorted(row["text"] for row in built(*shlex.split(command)[2:])) == sorted(texts)


def test_bad_records_in_the_sample_are_set_aside_and_named():
    write("in/a.jsonl", [*pages("en", 5, 1), {"text": None}])
    assert "_rejected/" in init("in").notes[0]
    summary = riffle.build("recipe.toml", "out", workers=1)
    assert (summary.rows_out, summary.rows_rejected) == (5, 1)


def test_sources_in_hive_folders_keep_that_column():
    write("in/kind=talk/a.jsonl", pages("en", 5, 1))
    write("in/kind=code/a.jsonl", code(), "content")
    init("in")
    built()
    assert riffle.sql("out", "select distinct kind from data order by 1")["kind"].to_pylist() == ["code", "talk"]


def test_code_that_differs_in_an_operator_is_kept():
    programs = [f"{own}\nreturn a {sign} b" for own in code() for sign in "+-"]
    write("in/a.jsonl", programs, "content")
    init("in")
    assert {row["text"] for row in built()} == set(programs)
