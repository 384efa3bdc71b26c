"""A recipe is checked before any work, and means the same however it was saved."""

import codecs
from pathlib import Path

import pytest
from helpers import cli, hub_tokenizer, snapshot, write_jsonl

import riffle

SOURCES = '[source.a]\npath = "a.jsonl"\n[source.b]\npath = "b.jsonl"\n'
KEEP, OUTPUT = "[[step]]\nkind = 'keep'\n", "[output]\ntokenizer = 'GPT2'\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_jsonl(Path(f"{name}.jsonl"), [{"text": f"page {n}", "n": n, "meta": {"lang": name}} for n in range(50)])


def write(text):
    Path("r.toml").write_text(
        text.replace("GPT2", str(hub_tokenizer("openai-community/gpt2")) if "GPT2" in text else "")
    )
    return "r.toml"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[steps]]\nkind = 'keep'", "unknown key 'steps'. Did you mean 'step'"),
        ("[[step]]\nkind = 'dedupe'", r"step 1 \(dedupe\): there is no kind 'dedupe'. Did you mean 'dedup'"),
        ("[[step]]\nkind = 'language'\ncolumn = 'text'", "would lose the text"),
        ("[[step]]\nkind = 'dedup'\ncolumn = 'text'", "'text' cannot be a step's column"),
        (KEEP + "were = 'n > 1'", r"step 1 \(keep\): unknown key 'were'. Did you mean 'where'"),
        (
            KEEP + "where = 'n > 1'\n" + KEEP + "where = 'm > 1'",
            r"step 2 \(keep_2\): no file or earlier step gives the column 'm'",
        ),
        (KEEP + "where = 'meta.lnag = 1'", "gives the column 'meta.lnag'. Did you mean 'meta.lang'"),
        (KEEP + "where = 'edu > 1'\n[[step]]\nkind = 'lite'\ncolumn = 'edu'", "The step that adds it must come first"),
        (KEEP + "where = 'source = \"a\"'", "text goes in single quotes"),
        (KEEP + "where = 'n >'", r"step 1 \(keep\): `where` cannot be 'n >': it is not valid SQL"),
        (KEEP + "where = 'n'", "not true or false"),
        (KEEP + "where = 'lenght(text) > 1'", "lenght does not exist"),
        (KEEP + "where = 'text > 0.5'", "Cannot compare"),
        (KEEP + "where = 'n > avg(n)'", "sees one row"),
        (KEEP + "where = 'row_number() over () < 5'", "sees one row"),
        (KEEP + "where = 'n in (select 1)'", "sees one row"),
        (KEEP + "where = 'random() < 0.5'", "would differ from run to run"),
        (KEEP + "where = 'year(current_date) > n'", "would differ"),
        (KEEP + "where = ''", "it must be SQL"),
        (KEEP + "where = 'n > 1'\nonly = \"source in ('a', 'c')\"", "there is no source 'c'"),
        ("[[step]]\nkind = 'select'\ncolumns = { text = 'text', t = 'to_days(n::int)' }", "gives an interval"),
        (KEEP + "top = 10\nby = 'n'", "`top` must be a share"),
        (KEEP + "top = 0.1", "Give either `where`, or `top` with `by`"),
        (KEEP + "top = 0.1\nby = 'text'", "not a number"),
        ("[[step]]\nkind = 'select'\ncolumns = { n = 'n' }", "leaves no text"),
        ("[[step]]\nkind = 'select'\ncolumns = { text = 'text' }\n" + KEEP + "where = 'n > 1'", "gives the column 'n'"),
        ("[[step]]\nkind = 'lite'\ncolumn = 'x'\n" * 2, "gives the column 'x' already"),
        ("[[step]]\nkind = 'lite'\ncolumn = 'source'", "cannot be a step's column"),
        ("[[step]]\nkind = 'dedup'\nname = 'output'", "the name 'output' is taken"),
        ("[[step]]\nkind = 'bucket'", "No step before it gives a score"),
        ("[[step]]\nkind = 'bucket'\nscores = 'n'", "'n' has no thresholds"),
        ("[source.c]\npath = 'nowhere'", r"\[source.c\]: The input nowhere does not exist"),
        ("[source.c]\npath = 'a.jsonl'\ntext_field = 'content'", r"\[source.c\]: a.jsonl has no field 'content'"),
        ("[output]\nshares = { a = 0.5, b = 0.5 }", "`shares` needs `tokenizer`"),
        ("[output]\nlines_per_shard = 0", "`lines_per_shard` must be at least 1"),
        ("[output]\nrepeat = { c = 2 }", "`repeat` names 'c'"),
        ("[output]\napart = true\ngroup = 'lang'", r"\[output\]: no file or earlier step gives the column 'lang'"),
        (OUTPUT + "shares = { a = 1 }", "does not name 'b'"),
        (OUTPUT + "shares = { a = 0.8, b = 0.3 }", r"add up to 1\.1"),
        (OUTPUT + "shares = { a = 0.8, b = 0.2 }\ntokens = '10B'", r"\[output\]: 'a' has .* raise `max_repeat`"),
        (OUTPUT + "tokens = 'many'", "must be a whole number"),
    ],
)
def test_a_faulty_recipe_is_refused_before_any_work(text, message):
    with pytest.raises(riffle.RefusedError, match=message):
        riffle.build(write(SOURCES + text), "out")
    assert not Path("out").exists()


def test_a_budget_that_only_counting_shows_to_be_too_large_names_the_most_that_can_be_met():
    text = SOURCES + OUTPUT + "shares = { a = 0.5, b = 0.5 }\ntokens = "
    assert "Lower `tokens` to 800 or less" in cli("build", write(text + "801"), "out", status=2).stderr
    assert riffle.build(write(text + "800"), "out", update=True).rows_out == 400


def test_a_field_that_only_a_late_row_has_is_known():
    write_jsonl(Path("b.jsonl"), [*[{"text": "word " * 200}] * 9000, {"text": "late", "rare": 1}])
    summary = riffle.build(write(SOURCES + KEEP + "where = 'rare = 1'"), "out")
    assert (summary.rows_out, summary.steps["keep"]["dropped"]) == (1, {"null": 9050})


def test_a_recipe_means_the_same_however_it_is_saved():
    clean = SOURCES + KEEP + "top = 0.5\nby = 'n'\n" + OUTPUT + "shares = { a = 0.8, b = 0.2 }\ntokens = 100\n"
    riffle.build(write(clean), "clean")
    typed = clean.replace("tokens = 100", "Tokens = '0.1k'").replace("a = 0.8, b = 0.2", "a = '80%', b = '20%'")
    for number, text in enumerate([typed, clean.replace("= 100", "= 1_00"), clean.replace("= 100", "= 1e2")]):
        Path("elsewhere").mkdir(exist_ok=True)
        saved = Path(write(text)).read_text().replace('path = "', 'path = "../').replace("\n", "\r\n")
        Path("elsewhere/r.toml").write_bytes(codecs.BOM_UTF8 + saved.encode())
        riffle.build("elsewhere/r.toml", str(number))
        assert snapshot(Path(str(number), "data")) == snapshot(Path("clean/data"))
        assert riffle.build("elsewhere/r.toml", "clean").units_run == 0
