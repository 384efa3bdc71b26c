import random
import re
import shutil
import unicodedata
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest
from helpers import cli, read_rows, snapshot, variants, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import riffle
from riffle.steps.dedup import verdicts
from riffle.steps.plain_words import plain_words

WORDS = ["".join(random.Random(n).choices("abcdefghijklmnopqrstuvwxyz", k=2 + n % 7)) for n in range(20_000)]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def page(seed, words=200):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def edited(text, edits, seed=0):
    words, rng = text.split(), random.Random(seed)
    for at in rng.sample(range(len(words)), min(edits, len(words))):
        words[at] = rng.choice(WORDS)
    return " ".join(words)


def similarity(*texts):
    words = [re.findall(r"[^\W_]+", text.lower()) for text in texts]
    a, b = ({tuple(own[at : at + 5]) for at in range(len(own) - 4)} for own in words)
    return len(a & b) / len(a | b)


def build(rows, *later, to="out", running=(), **keys):
    write_jsonl(Path(f"{to}.jsonl"), [row if isinstance(row, dict) else {"text": row} for row in rows])
    recipe = {"source": {"s": {"path": f"{to}.jsonl"}}, "step": [{"kind": "dedup", "near": True, **keys}, *later]}
    return riffle.build(recipe, to, **dict(running))


def column(name, to="out"):
    return riffle.sql(to, f"select {name} from rows order by row")[0].to_pylist()


def repeated(to="out"):
    """For each row, the one that it repeats."""
    return [detail and int(detail.rpartition(" ")[2]) for detail in column("detail", to)]


@given(st.lists(st.text("aAßé́İΣς1²٣_-. \n\xad\u200bあ字𠀁𠀂ﬁक़ि😀", max_size=12), max_size=4))
def test_words_are_runs_of_letters_digits_and_marks_without_case(texts):
    def words_of(text):
        marked = "".join(
            f" {own} " if own in "あ字𠀁𠀂" else own if unicodedata.category(own)[0] in "LMN" else " "
            for own in text.replace("\xad", "").replace("İ", "i")
        )
        return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", marked).casefold()).split()

    letters, starts, _, firsts = plain_words(pa.array(["x", *texts], pa.large_string())[1:])
    found = [letters[start:end].tobytes().decode() for start, end in pairwise(starts)]
    made = [found[start:end] for start, end in pairwise(firsts)]
    # Marks that follow each other may be put in another order.
    assert [list(map(sorted, own)) for own in made] == [list(map(sorted, words_of(text))) for text in texts]


@pytest.mark.parametrize(
    ("threshold", "found_above", "kept_below"), variants((None, 0.9, 0.5), (0.5, 0.7, 0.3), (0.9, 0.97, 0.75))
)
def test_planted_edits_of_real_pages_are_judged_by_their_similarity(threshold, found_above, kept_below, web_texts):
    rng = random.Random(0)
    firsts = [text for text in dict.fromkeys(web_texts[1000:4000]) if 60 < len(text.split()) < 2000]
    copies = [
        edited(text, int(len(text.split()) * rng.choice([0.002, 0.01, 0.03, 0.1, 0.2])), n)
        for n, text in enumerate(firsts)
    ]
    build([*firsts, *copies], threshold=threshold)
    named, texts = repeated(), [*firsts, *copies]
    pairs = [(similarity(a, b), first) for a, b, first in zip(firsts, copies, named[len(firsts) :], strict=True)]
    alike = [first is not None for share, first in pairs if share > found_above]
    assert len(alike) > 300 and sum(alike) >= 0.995 * len(alike)
    assert sum(share < kept_below for share, _ in pairs) > 300
    assert all(
        first < row and similarity(texts[row], texts[first]) > kept_below
        for row, first in enumerate(named)
        if first is not None
    )


def test_case_and_punctuation_do_not_count_but_digits_and_marks_do():
    text, hindi = page(1), " ".join(random.Random(0).choices(["कम", "कल", "मन", "पल", "जल", "घर", "नल"], k=100))
    numbers = [" ".join(map(str, random.Random(seed).choices(range(1000), k=100))) for seed in range(2)]
    chinese = "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x5000), k=300)))
    texts = [text, text.upper().replace(" ", ",\n"), *numbers, hindi, re.sub(r"(?<=\S)(?=\S)", "ा", hindi)]
    build([*texts, chinese, f"{chinese[:150]}新，{chinese[151:]}", chinese[::-1]])
    assert repeated() == [None, 0, None, None, None, None, None, 6, None]


def test_different_texts_shorter_than_a_shingle_all_stay():
    texts = ["", "!", "?", "Yes", "yes", "a b c d", "a b c d.", *map(str, range(3000))]
    build([*texts, "Yes", ""])
    assert repeated() == [*[None] * len(texts), 3, 0]


def test_pages_of_one_template_stay_and_their_copies_go():
    template = page(0, 130)
    texts = [f"{template} {page(n, 75)}" for n in range(1, 6000)]
    assert 0.44 < similarity(*texts[:2]) < 0.5
    build([*texts, *(f"{text} more" for text in texts[::10])])
    assert repeated() == [*[None] * len(texts), *range(0, len(texts), 10)]


def planted(rng, count):
    """With chains, in which a copy's copy is far from the first."""
    texts = [page(rng.random(), 80)]
    while len(texts) < count:
        before = rng.choice([texts[-1], texts[0], rng.choice(texts)])
        texts.append(rng.choice([page(rng.random(), 80), before, edited(before, 1, rng.random()), "short"]))
    return texts


def test_sizes_follow_the_details_and_nothing_depends_on_workers_memory_or_partitions(monkeypatch):
    texts = planted(random.Random(0), 4000)
    build(texts, column="size")
    monkeypatch.setattr(verdicts, "_SMALLEST_PARTITION_ROWS", 9000)
    build(texts, column="size", to="small", running={"workers": 2, "memory": "1MB"})
    roots = []
    for row, first in enumerate(repeated()):
        roots.append(row if first is None else roots[first])
    assert column("size") == column("size", "small") == [Counter(roots).get(row) for row in range(len(texts))]
    assert repeated() == repeated("small") and snapshot(Path("out/data")) == snapshot(Path("small/data"))
    assert max(Counter(roots).values()) > 500 and len(set(texts)) > len(set(roots)) + 300


@pytest.mark.parametrize("near", [True, False])
def test_per_keeps_groups_apart_but_an_earlier_corpus_wins_in_all(near):
    change = (lambda text, seed: edited(text, 1, seed)) if near else lambda text, seed: text
    write_jsonl(Path("old/a.jsonl"), [{"body": page(9)}, {"body": page(1)}])
    rows = [
        {"text": change(page(int(own[0])), n), "crawl": own[1]} for n, own in enumerate(["1a", "1b", "2a", "2b", "2a"])
    ]
    summary = build(rows, near=near, per="crawl", column="size", against={"path": "old", "text_field": "body"})
    assert column("detail") == ["old: a.jsonl, row 1"] * 2 + [None, None, "s/out.jsonl, row 2"]
    assert column("size") == [None, None, 2, 1, None] and (summary.rows_in, summary.files_in) == (5, 1)
    reason = "near repeat" if near else "repeat"
    assert summary.steps["size"]["dropped"] == {f"{reason} of an earlier corpus": 2, reason: 1}


@pytest.mark.parametrize(("was_near", "near"), [(True, True), (True, False), (False, False)])
def test_an_output_with_signatures_is_not_read_and_gives_only_the_rows_that_it_kept(was_near, near):
    private = f"{page(3)} ann@post.org"
    later = [{"kind": "keep", "where": f"text <> '{page(2)}'"}, {"kind": "mask"}]
    build([page(1), page(2), private], *later, to="jan", near=was_near)
    shutil.rmtree("jan/data")
    before = {path: path.read_bytes() for path in Path("jan").rglob("*") if path.is_file()}
    new = [edited(page(1), int(near)), page(2), private, f"{page(3)} email@example.com", page(4)]
    build(new, near=near, against="jan", threshold=0.8 if near else None)
    assert column("detail") == ["jan: s/jan.jsonl, row 0", None, *["jan: s/jan.jsonl, row 2"] * 2, None]
    assert before == {path: path.read_bytes() for path in Path("jan").rglob("*") if path.is_file()}


def test_an_output_without_signatures_is_read_with_its_holdout():
    texts = [page(n) for n in range(40)]
    write_jsonl(Path("a.jsonl"), [{"text": text} for text in texts])
    riffle.build({"source": {"s": {"path": "a.jsonl"}}, "output": {"holdout": 0.3}}, "built")
    riffle.run("a.jsonl", "ran", holdout=0.3)
    for name in ("built", "ran"):
        assert build([*(edited(text, 1) for text in texts), page(99)], against=name, to=f"after-{name}").rows_out == 1


def test_a_changed_earlier_corpus_outdates_the_output_and_a_finished_one_has_no_work():
    write_jsonl(Path("old.jsonl"), [{"text": page(1)}])
    build([page(2)], to="jan")
    texts, against = [page(1), page(2), page(3)], ["old.jsonl", "jan"]
    build(texts, against=against, column="size")
    assert build(texts, against=against, column="size").units_run == 0
    for change, kept in (
        (lambda: write_jsonl(Path("old.jsonl"), [{"text": page(3)}]), [page(1)]),
        (lambda: build([page(1)], to="jan", running={"update": True}), [page(2)]),
    ):
        change()
        with pytest.raises(riffle.RefusedError, match=r"old\.jsonl|jan"):
            build(texts, against=against, column="size")
        build(texts, against=against, column="size", running={"update": True})
        assert [row["text"] for row in read_rows(Path("out/data"))] == kept


def test_damaged_signatures_are_named_and_left_where_they_are():
    build([page(1)], to="jan")
    (stored,) = Path("jan/.riffle/signatures").rglob("*.parquet")
    stored.write_bytes(stored.read_bytes()[::-1])
    with pytest.raises(riffle.DataError, match="riffle verify jan"):
        build([page(1)], against="jan")
    assert stored.exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"threshold": 75}, "`threshold` must be from 0.4 to 1"),
        ({"near": False, "threshold": 0.8}, "Add `near`"),
        ({"against": "absent"}, "does not exist"),
        ({"against": "out"}, "itself"),
        ({"against": "."}, "lies inside"),
    ],
)
def test_wrong_keys_are_refused(keys, message):
    with pytest.raises(riffle.RefusedError, match=message):
        build([page(1)], **keys)


def test_the_command_drops_the_same_rows_and_serves_a_later_build():
    texts = planted(random.Random(1), 600)
    build(texts)
    cli("dedup", "out.jsonl", "deduped", "--near")
    dropped = {int(row["place"][5:]) - 1: int(row["kept_place"][5:]) - 1 for row in read_rows(Path("deduped/_dropped"))}
    assert dropped == {row: first for row, first in enumerate(repeated()) if first is not None}
    assert riffle.dedup("out.jsonl", "deduped", near=True).units_run == 0
    shutil.copytree("deduped", "copy")
    shutil.rmtree("copy/out.jsonl")
    build([edited(texts[0], 1), page(0)], to="next", against="copy")
    assert column("detail", "next") == ["copy: out.jsonl, row 0", None]
    strict = riffle.dedup("out.jsonl", "deduped", near=True, threshold=1, update=True)
    assert len(texts) - len(set(texts)) <= strict.rows_dropped < len(dropped) - 50
    assert riffle.run("out.jsonl", "ran", dedup=True, near=True).rows_out == len(texts) - len(dropped)


@pytest.mark.parametrize("against", ["months", "months/*"])
def test_a_folder_of_months_gives_each_output_with_its_holdout_but_not_the_new_one(against):
    texts = [[page(10 * month + n) for n in range(10)] for month in range(4)]
    for month, own in enumerate(texts):
        write_jsonl(Path(f"{month}.jsonl"), [{"body": text, "text": "title" if month == 1 else text} for text in own])
    riffle.shuffle("0.jsonl", "months/shuffled", holdout=0.5)
    riffle.dedup("1.jsonl", "months/deduped", text_field="body")
    riffle.build({"source": {"s": {"path": "2.jsonl"}}, "step": [{"kind": "dedup", "near": True}]}, "months/built")
    shutil.rmtree("months/built/data")
    write_jsonl(Path("new.jsonl"), [{"text": text} for own in texts for text in own])
    recipe = {"source": {"s": {"path": "new.jsonl"}}, "step": [{"kind": "dedup", "near": True, "against": against}]}
    assert riffle.build(recipe, "months/new").rows_out == 10
    assert riffle.build(recipe, "months/new").units_run == 0
    assert {own and own.partition(":")[0] for own in column("detail", "months/new")} == {
        "shuffled",
        "deduped",
        "built",
        None,
    }


def test_raw_texts_are_never_compared_with_masked_ones_alone():
    texts, mask = [f"{page(n)} ann@post.org" for n in range(3)], {"kind": "mask"}
    build(texts, mask, to="masked", near=False)
    build(texts, to="raw", near=False)

    def left(to, *before, **keys):
        steps = [*before, {"kind": "dedup", **keys}]
        return riffle.build({"source": {"s": {"path": "raw.jsonl"}}, "step": steps}, to, workers=1).rows_out

    assert left("a", against="masked/data") == 0
    for keys in ({"against": "masked", "normalize": True}, {"against": "masked/data/*.jsonl"}):
        with pytest.raises(riffle.RefusedError, match="rewritten by `mask`"):
            left("b", **keys)
    assert left("c", mask, against="masked", normalize=True) == 0
    assert left("d", against="masked", normalize=True, as_stored=True) == 3
    assert left("e", mask, against="raw") == left("f", mask, against="raw.jsonl") == 0
    with pytest.raises(riffle.RefusedError, match="rewritten by `mask`"):
        left("g", against="c")
