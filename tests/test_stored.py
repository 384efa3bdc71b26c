"""What an earlier riffle stored opens whole."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import stored_sample
from helpers import multiset, read_jsonl, read_rows, snapshot, write_jsonl

import riffle
from riffle.dataset.cache.upkeep import list_entries, prune
from riffle.toolkit.annotate_files import annotate_files
from riffle.toolkit.second_pass import second_pass


@pytest.fixture(params=sorted(stored_sample.SAMPLES.glob("*.tar.gz")), ids=lambda path: path.name, autouse=True)
def sample(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("facts.json").read_text())


def scored_its_german_page():
    """As the first release did."""
    return all(row["lite_edu_score"] is not None for row in riffle.load("run/annotated"))


def test_a_finished_run_is_whole_and_an_update_redoes_only_what_is_stale():
    assert riffle.status("run").complete and riffle.verify("run").ok
    if is_stale := scored_its_german_page():
        with pytest.raises(riffle.RefusedError, match="test for other languages is new"):
            riffle.run("in", "run", **stored_sample.RUN)
    summary = riffle.run("in", "run", **stored_sample.RUN, update=True)
    assert (summary.rows_in, summary.rows_rejected, summary.categories["Unscored"]) == (29, 1, 1)
    redone = [summary.stages[name]["units_run"] > 0 for name in ("dedup", "annotate", "shuffle")]
    assert redone == [False, is_stale, is_stale] and riffle.verify("run").ok
    riffle.run("in", "again", **stored_sample.RUN)
    assert read_rows(Path("run/shuffled")) == read_rows(Path("again/shuffled"))
    assert list(riffle.load("run/tokens")) == list(riffle.load("again/tokens"))


def test_a_build_answers_queries_and_an_update_uses_its_values(monkeypatch, in_this_process):
    if not Path("build").exists():
        pytest.skip("the first release had no recipes")
    fates = riffle.sql("build", "select dropped_by, count(*) from rows group by all order by all")
    assert fates.to_pydict() == {"dropped_by": ["dedup", "keep", None], "count_star()": [14, 7, 7]}
    before = multiset(riffle.load("build"))
    monkeypatch.setattr("riffle.steps.annotate.load_starter", None)
    assert riffle.build(stored_sample.RECIPE | {"output": {"seed": 1}}, "build", update=True).units_run
    assert multiset(riffle.load("build")) == before and riffle.verify("build").ok


def test_the_same_settings_still_give_the_same_order():
    riffle.run("in", "again", **stored_sample.RUN)
    for folder in ("shuffled", "_holdout"):
        new, old = ([row["id"] for row in read_rows(Path(run, folder))] for run in ("again", "run"))
        assert new == old != []


def test_parts_and_tokens_give_their_values():
    import tokenizers

    tokenizer, rows = tokenizers.Tokenizer.from_file("tokenizer.json"), read_jsonl(Path("clean/a.jsonl"))
    assert [row["id"] for row in riffle.load("run/annotated")] == [row["id"] for row in rows[:14]]
    for folder, texts in (("run/tokens", read_rows(Path("run/shuffled"))), ("datatrove", rows)):
        expected = [[*tokenizer.encode(row["text"]).ids, 0] for row in texts]
        assert [list(row["input_ids"]) for row in riffle.load(folder)] == expected


def test_prefixes_of_an_earlier_layout_are_not_rewritten_unasked():
    if json.loads(Path("run/tokens/.riffle/plan.json").read_text())["settings"]["token layout version"] >= 3:
        pytest.skip("its prefixes are joined")
    before = snapshot(Path("run/tokens"))
    with pytest.raises(riffle.RefusedError, match="token layout version was"):
        riffle.tokenize("run/shuffled", "run/tokens", tokenizer="tokenizer.json")
    assert snapshot(Path("run/tokens")) == before and riffle.verify("run/tokens").ok


def test_an_unfinished_shuffle_goes_on_from_its_spills():
    assert riffle.status("unfinished").errors
    assert riffle.shuffle("clean", "unfinished").units_run == 1
    assert snapshot(Path("unfinished")) == snapshot(Path("finished"))


def test_a_receipt_still_tells_a_changed_input():
    assert (riffle.verify("toolkit").files, riffle.verify("toolkit").problems) == (1, [])
    if scored_its_german_page():
        with pytest.raises(riffle.RefusedError, match="another model of lite_edu_score"):
            annotate_files("clean", "toolkit", profile="lite")
        assert annotate_files("clean", "toolkit", profile="lite", update=True).units_run
        return
    assert annotate_files("clean", "toolkit", profile="lite").units_run == 0
    Path("clean/a.jsonl").write_text('{"text": "new"}\n')
    with pytest.raises(riffle.DataError, match="was made from another file"):
        annotate_files("clean", "toolkit", profile="lite")


def test_piles_give_their_rows():
    second_pass("passes", 4)
    assert multiset(read_rows(Path("passes/_jsonl"))) == multiset(riffle.load("run/quality"))


def test_the_first_cache_is_not_served_and_prune_deletes_it():
    if not Path("cache").exists():
        pytest.skip("only the first sample holds a cache")
    assert [entry["kind"] for entry in list_entries(cache_dir="cache")["entries"]] == ["outdated"] * 2
    rows = stored_sample.dataset()
    assert [row["square"] for row in rows] == [number**2 for number in range(0, 40, 2)]
    assert rows.cache_info().misses == 20
    assert len(prune(cache_dir="cache").entries) == 2
    assert [path.name for path in Path("cache").iterdir()] == ["datasets-v2"]


def test_a_sampler_goes_on_where_it_was(sample):
    sampler = riffle.Sampler(stored_sample.dataset(), seed=3)
    sampler.load_state_dict(sample["state"])
    assert list(sampler) == sample["rest"]


def test_the_signatures_of_a_stored_build_still_serve():
    if not Path("build").exists():
        pytest.skip("the first release had no builds")
    texts = [row["text"] for row in read_rows(Path("build/data"))]
    shutil.rmtree("build/data")
    write_jsonl(Path("new.jsonl"), [{"text": text.upper()} for text in texts if len(text.split()) > 5])
    step = {"kind": "dedup", "near": True, "against": "build"}
    summary = riffle.build({"source": {"new": {"path": "new.jsonl"}}, "step": [step]}, "next")
    assert summary.steps["dedup"]["dropped"] == {"near repeat of an earlier corpus": summary.rows_in}


def test_trained_scorers_predict_what_they_did():
    if not Path("predictions.json").exists():
        pytest.skip("the first release trained no scorers")
    stored = json.loads(Path("predictions.json").read_text())
    assert stored_sample.predictions() == [[*row[:2], pytest.approx(row[2], abs=1e-4)] for row in stored]
