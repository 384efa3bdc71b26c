import json
import shutil

import pytest
from helpers import cli, write_jsonl

import riffle

ROWS = [{"text": f"Page {n} \x1b[2J of a{n}@example.org", "n": n, "url": f"https://e.org/{n}"} for n in range(10)]


def keep(where, **keys):
    return {"kind": "keep", "where": where, **keys}


def build(folder, path, *steps, source="web", **output):
    riffle.build({"source": {source: {"path": path}}, "step": list(steps), "output": output}, folder, workers=1)
    return folder


def moves(summary):
    return {(line["before"], line["after"]): line["rows"] for line in summary.rows}


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    write_jsonl(path := tmp_path_factory.mktemp("diff") / "in/sub/a.jsonl", ROWS)
    return path


@pytest.fixture(scope="module")
def base(pages):
    return build(pages.parents[2] / "base", pages, keep("n >= 2"))


def test_a_build_is_the_same_as_one_of_a_copy(base, pages, tmp_path):
    summary = riffle.diff(base, build(tmp_path / "b", shutil.copy(pages, tmp_path), keep("n >= 2")))
    assert summary.recipe == summary.inputs == summary.rows == summary.same_fate == summary.notes == []
    assert summary.rows_with_same_fate == 10


def test_it_says_which_pages_moved_and_why(base, pages, tmp_path):
    other = build(tmp_path / "b", pages, keep("n >= 1"), keep("n < 9", name="small"), seed=1)
    summary = json.loads(cli("diff", base, other, "--json").stdout)
    assert summary == riffle.diff(base, other)
    assert summary["recipe"] == [
        'step keep: where was "n >= 2", now "n >= 1"',
        'step small is new, after keep: where = "n < 9"',
        "output: seed was 42, now 1",
    ]
    size = len(ROWS[0]["text"])
    lines = {(line["before"], line["after"], line["rows"], line["bytes"]) for line in summary["rows"]}
    assert lines == {("keep", "kept", 1, size), ("kept", "small", 1, size)}
    shown = cli("diff", base, other).stdout
    for part in ("web/a.jsonl row 9", "https://e.org/9", "after:  dropped by small: false", "Page 9 \\x1b[2J"):
        assert part in shown


def test_new_names_and_a_wider_path_move_no_row(base, pages, tmp_path):
    shutil.copytree(pages.parents[1], tmp_path / "in")
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": "Another file of that name", "n": 5}])
    renamed = riffle.diff(base, build(tmp_path / "b", pages, keep("n >= 2", name="late"), source="crawl"))
    assert renamed.recipe == ["source web is now named crawl", "step keep is now named late"]
    assert renamed.rows == renamed.inputs == []
    wider = riffle.diff(base, build(tmp_path / "c", tmp_path / "in", keep("n >= 2")))
    assert wider.inputs == ["web/a.jsonl is new", "web/a.jsonl is now named web/sub/a.jsonl"]
    assert moves(wider) == {("absent", "kept"): 1}


def test_a_step_may_have_the_name_of_a_fate(base, pages, tmp_path):
    other = build(tmp_path / "b", pages, keep("n < 9", name="kept"), keep("n < 7", name="absent"), keep("n >= 2"))
    assert moves(riffle.diff(base, other)) == {("kept", "step kept"): 1, ("kept", "step absent"): 2}


def test_reordered_steps_and_a_changed_key_within_a_table_are_named(pages, tmp_path):
    first, select = keep("n >= 2"), {"kind": "select", "columns": {"text": "text", "n": "n"}}
    a = build(tmp_path / "a", pages, first, select)
    b = build(tmp_path / "b", pages, select | {"columns": {"text": "text", "n": "n + 1"}}, first)
    summary = riffle.diff(a, b)
    assert summary.recipe == [
        'step select: columns: n was "n", now "n + 1"',
        "the order of the steps was keep, select; now select, keep",
    ]
    assert moves(summary) == {("keep", "kept"): 1}


def test_other_changes_of_a_row_are_told_apart_from_its_fate(base, pages, tmp_path):
    other = build(tmp_path / "b", pages, keep("nullif(n, 0) >= 2"), {"kind": "mask"}, repeat={"web": 2}, holdout=0.4)
    summary, held = riffle.diff(base, other), riffle.sql(other, "from rows where reason is null and copies = 0")
    assert summary.rows == []
    found = {line["change"]: line["rows"] for line in summary.same_fate}
    assert found == {"reason": 1, "text": 8, "held_out": len(held), "copies": 8 - len(held)}


@pytest.mark.parametrize("url", [None, "https://e.org/", "https://e.org/{n}"])
def test_rows_that_shifted_are_not_mistaken_for_each_other(tmp_path, url):
    rows = [row | {"url": url and url.format(**row)} for row in ROWS]
    for name, own in (("a", rows), ("b", [*rows[1:], rows[1] | {"text": "New", "n": 10, "url": None}])):
        write_jsonl(tmp_path / "a.jsonl", own)
        build(tmp_path / name, tmp_path / "a.jsonl", keep("n % 2 = 0"))
    summary = riffle.diff(tmp_path / "a", tmp_path / "b")
    assert moves(summary) == {("kept", "absent"): 1, ("absent", "kept"): 1}
    assert summary.inputs == ["web/a.jsonl changed"] and "web/a.jsonl may have shifted" in summary.notes[0]


def test_a_build_that_kept_nothing_can_be_compared(base, pages, tmp_path):
    summary = riffle.diff(base, build(tmp_path / "b", pages, keep("n > 99")), examples=5)
    assert moves(summary) == {("kept", "keep"): 8} and len(summary.rows[0]["examples"]) == 5


def test_a_foreign_or_unfinished_folder_is_refused(base, tmp_path):
    with pytest.raises(riffle.RefusedError, match="not an output of `riffle build`"):
        riffle.diff(base, tmp_path)
    (shutil.copytree(base, tmp_path / "b") / ".riffle/manifest.json").unlink()
    with pytest.raises(riffle.RefusedError, match="unfinished"):
        riffle.diff(tmp_path / "b", base)


def test_samples_are_matched_by_number_only_if_they_hold_the_same_rows(base, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"text": f"Page {n} " * 20, "n": n} for n in range(3000)])
    for name, where, source in (("a", "n % 2 = 0", "web"), ("b", "n % 4 = 0", "web"), ("c", "n % 2 = 0", "crawl")):
        recipe = {"source": {source: {"path": tmp_path / "a.jsonl"}}, "step": [keep(where)]}
        riffle.build(recipe, tmp_path / name, sample="100KB", workers=1)
    stricter, redrawn = (riffle.diff(tmp_path / "a", tmp_path / name) for name in "bc")
    assert list(moves(stricter)) == [("kept", "keep")] and stricter.notes == []
    assert redrawn.rows and all("absent" in move for move in moves(redrawn))
    assert redrawn.inputs == [] and "The samples hold other rows" in redrawn.notes[0]
    with pytest.raises(riffle.RefusedError, match="same --sample"):
        riffle.diff(base, tmp_path / "a")
