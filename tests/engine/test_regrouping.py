"""The level that large corpora get, forced on small ones. The bytes must be those of a run without it."""

import random
from pathlib import Path

import pytest
from helpers import snapshot, write_jsonl, write_parquet
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle
from riffle.engine.regrouping import Regrouping
from riffle.formats.files import pieces
from riffle.steps.shuffle.regroup import Regroup
from riffle.toolkit.first_pass import first_pass
from riffle.toolkit.second_pass import second_pass


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.integers(1, 40), min_size=4, max_size=4), st.data())
def test_a_reader_meets_each_of_its_keys_once_from_each_spill_and_in_their_order(shape, data):
    regrouping = Regrouping.of("a", *shape)
    start = data.draw(st.integers(0, regrouping.keys - 1))
    wanted = range(start, data.draw(st.integers(start + 1, regrouping.keys)))
    files = {name: [(key, spill) for spill in spills for key in keys] for name, spills, keys in regrouping.copies()}
    met = [own for _, names in regrouping.covering(wanted) for name in names for own in files[name] if own[0] in wanted]
    assert sorted(met, key=lambda own: own[0]) == [(key, spill) for key in wanted for spill in range(regrouping.spills)]


@pytest.fixture
def corpus(tmp_path, monkeypatch, in_this_process):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("riffle.steps.shuffle.plan._SMALLEST_UNIT_BYTES", 1)
    monkeypatch.setattr("riffle.steps.shuffle.plan._SMALLEST_READ_BYTES", 1)
    monkeypatch.setattr("riffle.steps.shuffle.plan._UNITS_BEFORE_GROWING", 12)
    monkeypatch.setattr("riffle.steps.dedup.verdicts._SMALLEST_PARTITION_ROWS", 1)
    monkeypatch.setattr("riffle.steps.dedup.verdicts._PARTITIONS_BEFORE_GROWING", 5)
    monkeypatch.setattr("riffle.recipe.build.split", lambda files: pieces.split(files, 9000))
    rng = random.Random(0)
    texts = [" ".join(str(rng.randrange(10**6)) for _ in range(40)) for _ in range(150)]
    for number in range(9):
        rows = [{"text": rng.choice(texts) + " edited" * rng.randrange(2), "n": 0.5} for _ in range(60)]
        write_jsonl(Path(f"in/{'ab'[number % 2]}/{number}.jsonl"), rows)
        write_parquet(Path(f"tables/{number}.parquet"), {"text": [row["text"] for row in rows]})


def build(out, **keys):
    steps = [{"kind": "dedup", "column": "copies", "against": ["tables/0.parquet"], **keys}]
    output = {"lines_per_shard": 7, "holdout": 0.1, "format": "parquet" if keys else "jsonl"}
    return riffle.build({"source": {"a": {"path": "in"}}, "step": steps, "output": output}, out)


def both_passes(out, seed):
    first_pass(out, "tables", 2)
    return second_pass(out, 2, lines_per_shard=50, seed=seed)


JOBS = {
    "shuffle": lambda out: riffle.shuffle("in", out, lines_per_shard=33, repeat={"a": 1.5}, holdout=0.1),
    "exact": lambda out: riffle.dedup("in", out),
    "near": lambda out: riffle.dedup("in", out, near=True),
    "build": build,
    "build, near": lambda out: build(out, near=True),
    "piles": lambda out: both_passes(out, 42),
    "piles, again": lambda out: both_passes(out, 1),
}


@pytest.mark.parametrize("job", JOBS)
def test_regrouping_changes_no_byte_and_no_count(corpus, monkeypatch, job):
    direct = JOBS[job]("direct")
    monkeypatch.setattr("riffle.engine.regrouping.MOST_MEETINGS", 0)
    regrouped = JOBS[job]("regrouped")
    assert regrouped.units_run > direct.units_run + 4
    assert snapshot(Path("regrouped")) == snapshot(Path("direct")) != {}
    for key in ("rows_out", "rows_dropped", "rows_held_out", "sources", "steps"):
        assert regrouped.get(key) == direct.get(key)
    assert JOBS[job]("regrouped").units_run == 0
    if job.startswith("build"):
        assert riffle.sql("regrouped", "from rows order by all") == riffle.sql("direct", "from rows order by all")


def test_a_spill_that_is_damaged_before_it_is_regrouped_is_made_again(corpus, monkeypatch):
    JOBS["shuffle"]("direct")
    monkeypatch.setattr("riffle.engine.regrouping.MOST_MEETINGS", 0)
    usual, damaged = Regroup.__call__, []

    def after_damage(self, workspace):
        if not damaged:
            damaged.append(path := workspace.output / next(iter(self.spills)))
            path.write_bytes(path.read_bytes().replace(b"text", b"test"))
        return usual(self, workspace)

    monkeypatch.setattr(Regroup, "__call__", after_damage)
    JOBS["shuffle"]("regrouped")
    assert damaged and snapshot(Path("regrouped")) == snapshot(Path("direct"))
