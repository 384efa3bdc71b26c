from collections import Counter
from itertools import accumulate, pairwise

import pytest
from helpers import write_jsonl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import riffle

pytestmark = pytest.mark.usefixtures("cache")
quick = settings(max_examples=10, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
SIZES = {"a": 7, "b": 150, "c": 400}
COUNTS = st.lists(st.dictionaries(st.sampled_from("abc"), st.integers(1, 300), min_size=1), min_size=1, max_size=3)
TWO = [{"a": 20, "b": 30}, {"b": 10, "c": 27}]


def plan(counts, names="abc", seed=0):
    rows = {
        name: [{"of": name, "n": n, "input_ids": [ord(name)] * (n % 9 + 1)} for n in range(SIZES[name])]
        for name in names
    }
    stages = [{"size": sum(own.values()), "shares": own} for own in counts]
    return riffle.mix({name: riffle.load(own) for name, own in rows.items()}, stages=stages, seed=seed)


@quick
@given(COUNTS, st.integers(0, 5))
def test_stages_have_exact_counts_and_nothing_repeats_while_rows_are_unseen(counts, seed):
    mixed = plan(counts, seed=seed)
    rows, ends = list(mixed), accumulate((sum(own.values()) for own in counts), initial=0)
    assert [Counter(row["of"] for row in rows[start:end]) for start, end in pairwise(ends)] == counts
    for name, size in SIZES.items():
        own = [row["n"] for row in rows if row["of"] == name]
        assert all(len(set(some := own[at : at + size])) == len(some) for at in range(0, len(own), size))
    assert [(own.source, own.row) for own in mixed.origin(-1)] == [(rows[-1]["of"], rows[-1]["n"])]
    assert list(mixed.filter(lambda row: row["n"] % 3 == 0)) == [row for row in rows if row["n"] % 3 == 0]


@quick
@given(COUNTS)
def test_appending_a_stage_changes_no_earlier_row(counts):
    short, long = plan(counts, {name for own in counts for name in own}), plan([*counts, {"a": 5, "c": 50}])
    for step in (lambda ds: ds, lambda ds: ds.filter(lambda row: row["n"] != 1).pack(32), lambda ds: ds.windows(16)):
        before, after = step(short), step(long)
        assert list(map(str, before)) == list(map(str, after.take(len(before))))
        assert list(riffle.Sampler(before)) == riffle.Sampler(after)[: len(before)]


def test_shares_hold_all_through_a_stage():
    names = plan([{"b": 9000, "c": 1000}])["of"]
    assert all(90 <= names[at : at + 1000].count("c") <= 110 for at in range(0, 10_000, 1000))
    assert 400 < names[::2].count("c") < 600


def test_a_pack_holds_rows_of_one_stage_and_the_sampler_keeps_the_stages_in_order():
    packs = plan([{"b": 100}, {"c": 100}]).pack(30).map(lambda row: {"of": "".join(map(chr, set(row["input_ids"])))})
    order = list(riffle.Sampler(packs))
    assert order != sorted(order) == list(riffle.Sampler(packs, shuffle=False)) == list(range(len(packs)))
    assert (names := packs[order]["of"]) == sorted(names) and set(names) == {"b", "c"}


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_resume_at_any_position_gives_the_same_remainder(shuffle):
    packs = plan(TWO).pack(12)
    first = riffle.Sampler(packs, seed=3, shuffle=shuffle)
    order = list(first)
    for consumed in range(len(packs) + 1):
        ranks = [riffle.Sampler(packs, rank=rank, world_size=2, pad=False) for rank in range(2)]
        for rank, sampler in enumerate(ranks):
            sampler.load_state_dict(first.state_dict(consumed=consumed))
            assert sampler[:] == order[consumed + rank :: 2] == list(sampler)


def test_a_state_resumes_with_a_stage_appended_but_not_with_other_stages_or_packs():
    state = riffle.Sampler(plan(TWO[:1]).pack(12)).state_dict(consumed=9)
    longer = riffle.Sampler(plan(TWO).pack(12))
    whole = list(longer)
    longer.load_state_dict(state)
    assert list(longer) == whole[9:]
    for other in (plan(TWO, seed=1).pack(12), plan(TWO).pack(12, seed=1), plan(TWO[::-1]).pack(12)):
        with pytest.raises(riffle.RefusedError, match="repeated or missed"):
            riffle.Sampler(other).load_state_dict(state)


def test_the_last_step_is_padded_from_the_last_stage():
    mixed = plan([{"a": 4}, {"b": 5}])
    assert {mixed[riffle.Sampler(mixed, rank=rank, world_size=4)[-1]]["of"] for rank in range(4)} == {"b"}


def test_a_sampler_is_sliced_without_a_walk():
    sampler = riffle.Sampler(range(10**12), seed=1, rank=3, world_size=8)
    sampler.set_epoch(2)
    walk = iter(sampler)
    assert [next(walk) for _ in range(20)][12:] == sampler[12:20]
    assert sampler[-8:][-1] == sampler[len(sampler) - 1] < 10**12


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([], "takes a list"),
        ([{"size": 5}], "Stage 1 must be like"),
        ([{"size": 5, "shares": {"a": 1}}, {"size": 5, "shares": {"b": 1}}], r"Stage 2: .*some of \['a'\]"),
        ([{"size": 5, "shares": {"a": 0}}], "Stage 1: .*above 0"),
        ([{"size": 0, "shares": {"a": 1}}], "Stage 1: size"),
    ],
)
def test_a_wrong_stage_is_named(stages, message):
    with pytest.raises(riffle.RefusedError, match=message):
        riffle.mix({"a": riffle.load([{"n": 1}])}, stages=stages)


def test_a_file_gives_stages_of_packs_and_windows_and_both_kinds_of_share_are_shown(tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", [{"input_ids": [1, 2, 3, 4], "labels": [-100, -100, -100, 4]}] * 20)
    write_jsonl(tmp_path / "web.jsonl", [{"input_ids": [9] * 15}] * 20)
    (tmp_path / "mix.yaml").write_text(
        "sources:\n"
        "  - {name: chats, path: chats.jsonl, pack: 8}\n"
        "  - {name: web, path: web.jsonl, windows: {length: 8, overlap: 1}}\n"
        "stages:\n"
        "  - {size: 21, shares: {web: 1, chats: 0}}\n"
        "  - {size: 42, shares: {web: 1, chats: 1}}\n"
    )
    mixed = riffle.load_mixture(tmp_path / "mix.yaml")
    assert {len(row["input_ids"]) for row in mixed} == {8}
    assert [" ".join(line.split()) for line in repr(mixed).splitlines()[1:-1]] == [
        "Stage 1: rows 0 to 20",
        "source rows share tokens trained of passes",
        "web 21 100.0% 100.0% 100.0% 42 0.5",
        "Stage 2: rows 21 to 62",
        "source rows share tokens trained of passes",
        "chats 21 50.0% 50.0% 20.0% 10 2.1",
        "web 21 50.0% 50.0% 80.0% 42 1",
    ]
