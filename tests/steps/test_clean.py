import random
from pathlib import Path

import pyarrow as pa
import pytest
from datatrove.data import Document
from datatrove.pipeline import filters
from datatrove.utils.text import split_into_words
from helpers import read_rows, write_jsonl

import riffle
from riffle.engine.steps import Upstream
from riffle.steps.clean.step import Clean

PEERS = {
    "gopher_repetition": filters.GopherRepetitionFilter,
    "gopher_quality": filters.GopherQualityFilter,
    "c4": lambda: filters.C4QualityFilter(filter_no_terminal_punct=False),
    "fineweb_quality": filters.FineWebQualityFilter,
}
ENGLISH = (
    "The river rises in the hills and runs to the sea. Farmers have built their villages along its banks. "
    "In spring it floods the meadows with melted snow. Boats carried grain on it until the railway came.\n"
    "Today people come to fish, or to walk beside the water. A museum in the old mill tells that story."
)
GERMAN = (
    "Der Fluss entspringt in den Bergen und fließt bis zum Meer. An seinen Ufern haben Bauern ihre Dörfer gebaut. "
    "Im Frühling überflutet er die Wiesen. Schiffe brachten das Korn in die Stadt, bis die Eisenbahn kam.\n"
    "Heute kommen viele Leute zum Angeln oder zum Wandern. Ein Museum in der alten Mühle erzählt diese Geschichte."
)
RUNS = """don't can't I'm cannot they’ve John's U.S. Mr. e.g., a.m. 5pm 10km 3.5% $5 US$20 +1 1-2 well-known a--b
and/or this/that (foo): "Hi," said... wait…what end.Next NASA. A. www.a-b.org/x-y a-b@c.org https://a.org/b-c, :-)
😀ok😀 5°C. C++ [1] x=y 1,000 a,b #tag __init__ *** -5 — ‘so’ 12:30 §3 «да» 1.2.3.4/a"""
CHINESE = "这条河发源于山区，一直流向大海。农民在两岸建起了村庄。春天，融化的雪水淹没了草地。"
THAI = "แม่น้ำสายนี้มีต้นกำเนิดจากภูเขาและไหลลงสู่ทะเล ชาวนาสร้างหมู่บ้านอยู่ริมฝั่งแม่น้ำ"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build(texts, *before, to="out", **keys):
    write_jsonl(Path("in.jsonl"), [{"id": number, "text": text} for number, text in enumerate(texts)])
    return riffle.build({"source": {"web": {"path": "in.jsonl"}}, "step": [*before, {"kind": "clean", **keys}]}, to)


def outcomes(texts, **keys):
    """For each page, why it is dropped or the text that is kept."""
    change = Clean(**keys).prepared(Upstream(Path()))._clean(pa.array(["", *texts], pa.large_string())[1:])
    made = change.columns[0][1].to_pylist() if change.columns else texts
    return [(why, None if why else text) for why, text in zip(change.reasons.to_pylist(), made, strict=True)]


def peer_outcome(text, chain):
    page = Document(text=text, id="")
    for step in chain:
        if (verdict := step.filter(page)) is not True:
            return verdict[1], None
    return None, page.text


def test_verdicts_and_texts_of_real_pages_equal_those_of_datatrove(web_texts):
    texts, chain = [text for text in web_texts[::23] if len(text) < 20_000], [make() for make in PEERS.values()]
    build(texts)
    kept = {row["id"]: row["text"] for row in read_rows(Path("out/data"))}
    reasons = riffle.sql("out", "select reason from rows order by row")[0].to_pylist()
    differing = [n for n, text in enumerate(texts) if (reasons[n], kept.get(n)) != peer_outcome(text, chain)]
    assert len(set(reasons)) > 12 and len(differing) <= 1


def odd_page(rng):
    words = [
        *rng.sample(ENGLISH.split(), rng.randint(3, 50)),
        "Größe",
        "1,5",
        "(see",
        "it's",
        "#",
        "...",
        "…",
        "•",
        "-",
    ]
    rare = ["[12]", "[]", "[edit]", "[citation needed]", "[a]", "[٣]", "JavaScript", "Privacy Policy", "use cookies"]
    rare += ["x" * 1000, "é" * 1001, "Lorem Ipsum", "{", "。", "!", '"', "end..."]
    breaks = ["\n"] * 12 + ["\n\n", "\n\n\n", "\r\n", "\r", " \n", "\n\t", "\x0b", "\x1c", "\x85", "\u2028", "\n \n"]
    lines = [
        rng.choice([" "] * 8 + ["\xa0", "\t"]).join(
            rng.choice(rare if rng.random() < 0.03 else words) for _ in range(rng.choice([1, 2, 3, 9, 30]))
        )
        for _ in range(rng.randint(1, 25))
    ]
    lines += rng.choices(lines, k=rng.choice([0, 0, 1, 4]))
    return rng.choice(["", "\n", " "]) + "".join(line + rng.choice(breaks) for line in lines)[: rng.choice([-1, None])]


@pytest.mark.parametrize("name", PEERS)
def test_each_filter_equals_datatrove_on_odd_lines(name):
    rng, peer = random.Random(name), PEERS[name]()
    texts = [text for text in (odd_page(rng) for _ in range(250)) if text.strip()]
    expected = [peer_outcome(text, [peer]) for text in texts]
    assert outcomes(texts, rules=(name,)) == expected and len({why for why, _ in expected}) >= 4


def test_the_corpus_c4_also_drops_lines_that_end_in_no_mark():
    rng, peer = random.Random(0), filters.C4QualityFilter()
    texts = [f"{ENGLISH}\n{odd_page(rng)}" for _ in range(100)]
    assert outcomes(texts, rules="c4") == [peer_outcome(text, [peer]) for text in texts]
    assert outcomes(texts, rules="c4") == outcomes(texts, rules=("c4",), set={"no_terminal_punct": True})


def test_tokens_are_counted_as_spacy_counts_them():
    runs = RUNS.split()
    keys = {"line_punct_ratio": False, "short_line_ratio": False, "list_ratio": 0}
    build([f"{run} \n" for run in runs], to="counted", rules=["fineweb_quality"], set=keys)
    counts = riffle.sql("counted", "select round(1 / detail::double) from rows order by row")[0].to_pylist()
    assert dict(zip(runs, counts, strict=True)) == {run: len(split_into_words(run)) for run in runs}


def test_a_drop_has_its_reason_its_value_and_the_text_that_came_in():
    listed = ENGLISH + "\nMenu\n" + "\n".join(f"Read part number {n}" for n in "abcdefgh")
    summary = build(["", " \n\xa0", "Three short words.", f"{ENGLISH}\nA brace {{ here.", listed, f"Hi\n{ENGLISH}[3]"])
    rows = riffle.sql("out", "select reason, detail::double, bytes from rows order by row").to_pylist()
    assert [tuple(row.values()) for row in rows] == [
        ("empty", 0, 0),
        ("empty", 0, 4),
        ("top_2_gram", round(11 / 18, 6), 18),
        ("curly_bracket", 3, len(ENGLISH) + 16),
        ("top_3_gram", round(16 * 8 / len(listed), 6), len(listed)),
        (None, None, len(ENGLISH)),
    ]
    assert summary.steps["clean"]["dropped"]["empty"] == 2 and read_rows(Path("out/data"))[0]["text"] == ENGLISH


@pytest.mark.parametrize("rules", ["fineweb", "gopher", "c4", *((name,) for name in PEERS)])
def test_blank_pages_get_a_reason_from_any_rules(rules):
    assert outcomes(["", " ", "\n\n", "\u3000\t"], rules=rules) == [("empty", None)] * 4


def test_set_moves_a_threshold_or_switches_a_rule_off():
    short = ENGLISH.partition("\n")[0]
    assert outcomes([short]) == [("gopher_short_doc", None)]
    assert outcomes([short], set={"gopher_short_doc": 30}) == [("too_few_sentences", None)]
    assert outcomes([short], set={"Gopher-Short-Doc": False, "too_few_sentences": 4}) == [(None, short)]
    assert outcomes(["Menu"], rules=("c4",), set={"too_few_sentences": False}) == [("empty", None)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rules": "finweb"}, "Did you mean 'fineweb'"),
        ({"rules": []}, "is empty"),
        ({"set": {"dup_line_fraction": 0.1}}, "Did you mean 'dup_line_frac'"),
        ({"rules": "gopher", "set": {"list_ratio": 0.1}}, "no rule 'list_ratio'"),
        ({"set": {"dup_line_frac": 30}}, "a share from 0 to 1"),
        ({"set": {"lorem_ipsum": 0.5}}, "true or false"),
        ({"stop_words": ["der die das"]}, "single words"),
        ({"stop_words": ["der"]}, "too few"),
    ],
)
def test_wrong_keys_are_refused(keys, message):
    with pytest.raises(riffle.RefusedError, match=message):
        build([ENGLISH], **keys)


def test_mostly_german_is_refused_and_the_mended_recipe_needs_no_update():
    texts = [ENGLISH] * 4 + [GERMAN] * 5
    with pytest.raises(riffle.RefusedError, match=r"5 of 9 pages .* \(de: 5\).*stop_words"):
        build(texts)
    assert not Path("out/data").exists()
    assert build(texts, stop_words=["der", "und", "die"]).steps["clean"]["dropped"] == {"gopher_enough_stop_words": 4}
    with pytest.raises(riffle.RefusedError, match="de: 5"):
        build(texts, stop_words=["el", "los", "que"], to="spanish")
    assert build(texts, {"kind": "keep", "where": "id < 6"}, to="kept").rows_out == 4
    assert build(texts, only="id < 4", to="only").rows_out == 9
    assert build(texts, rules="c4", to="c4").rows_out == 9


@pytest.mark.parametrize("text", [CHINESE, THAI])
def test_a_script_without_spaces_is_refused_whatever_the_stop_words(text):
    with pytest.raises(riffle.RefusedError, match="script without spaces"):
        build([text, text, ENGLISH], stop_words=["的", "了"])


def test_a_foreign_source_is_refused_beside_a_larger_english_one():
    write_jsonl(Path("en.jsonl"), [{"text": ENGLISH}] * 200)
    write_jsonl(Path("de.jsonl"), [{"text": GERMAN}] * 60)
    sources = {name: {"path": f"{name}.jsonl"} for name in ("en", "de")}
    with pytest.raises(riffle.RefusedError, match="from the source 'de'"):
        riffle.build({"source": sources, "step": [{"kind": "clean"}]}, "out")


def test_a_large_foreign_input_is_refused_after_its_first_unit():
    for number in range(4):
        write_jsonl(Path(f"in/{number}.jsonl"), [{"text": GERMAN}] * 14_000)
    with pytest.raises(riffle.RefusedError, match="14,000 of 14,000"):
        riffle.build({"source": {"web": {"path": "in"}}, "step": [{"kind": "clean"}]}, "out", workers=1)


@pytest.mark.parametrize("unit", ["word ", "a", "(", ".", "a-", "a@", "[", "[1", "a.b:", "\n", "x\n", ":)", "1", "é"])
def test_a_page_of_one_repeated_piece_gets_a_reason(unit):
    # Work that grew with the square of the length would take hours.
    pages = [f"x {unit * 2_000_000} y"]
    assert all(outcomes(pages, rules=(name,))[0][0] for name in ("gopher_quality", "fineweb_quality"))
    assert outcomes(pages, rules="c4")[0][0] == "too_few_sentences"
