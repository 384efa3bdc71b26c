"""What an earlier riffle stored opens whole."""

import json
import tarfile
from pathlib import Path

import pytest
import stored_sample
from helpers import multiset, read_jsonl, read_rows, snapshot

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


def test_a_finished_run_is_whole_and_an_update_writes_only_its_token_files_again():
    assert riffle.status("run").complete and riffle.verify("run").ok
    before, ids = snapshot(Path("run")), list(riffle.load("run/tokens"))
    summary = riffle.run("in", "run", **stored_sample.RUN, update=True)
    assert (summary.rows_in, summary.rows_rejected) == (29, 1)
    assert [summary.stages[name]["units_run"] for name in ("dedup", "annotate", "shuffle")] == [0, 0, 0]
    changed = {name.partition("/")[0] for name, data in snapshot(Path("run")).items() if before.get(name) != data}
    assert changed <= {"report.html", "tokens", "holdout_tokens"}
    assert list(riffle.load("run/tokens")) == ids and riffle.verify("run").ok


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


def test_an_unfinished_shuffle_goes_on_from_its_spills():
    assert riffle.status("unfinished").errors
    assert riffle.shuffle("clean", "unfinished").units_run == 1
    assert snapshot(Path("unfinished")) == snapshot(Path("finished"))


def test_a_receipt_still_tells_a_changed_input():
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
