import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle


def ranks(size, world, state=None, epoch=0, **options):
    samplers = [riffle.Sampler(range(size), rank=rank, world_size=world, **options) for rank in range(world)]
    for sampler in samplers:
        if state:
            sampler.load_state_dict(json.loads(json.dumps(state)))
        sampler.set_epoch(epoch)
    return samplers


def in_step(samplers, steps=None):
    """The rows in the order in which the ranks together consume them."""
    return [index for step in islice(zip(*samplers, strict=True), steps) for index in step]


@given(st.integers(0, 50), st.integers(1, 9), st.booleans())
def test_ranks_split_one_order_in_equal_lengths(size, world, drop_last):
    order, samplers = in_step(ranks(size, 1)), ranks(size, world, drop_last=drop_last)
    each = size // world if drop_last else -(-size // world)
    assert sorted(order) == list(range(size))
    assert [len(sampler) for sampler in samplers] == [each] * world
    assert in_step(samplers) == (order * world)[: each * world]


@settings(max_examples=200)
@given(
    st.integers(1, 60),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 20)), max_size=3),
    st.integers(1, 5),
    st.booleans(),
)
def test_any_resumes_at_any_world_sizes_repeat_and_miss_no_row(size, launches, last_world, counted):
    state, seen = None, []
    for world, steps in launches:
        samplers = ranks(size, world, state, epoch=2, seed=7 if state is None else 0)
        seen += in_step(samplers, steps)
        state = samplers[0].state_dict(consumed=len(seen)) if counted else samplers[0].state_dict()
    samplers = ranks(size, last_world, state, epoch=2, seed=7 if state is None else 0)
    rest = in_step(samplers)
    assert (seen + rest)[:size] == in_step(ranks(size, 1, epoch=2, seed=7))
    assert len(rest) < max(size - len(seen), 0) + last_world

    for sampler in samplers:
        sampler.set_epoch(3)
    assert in_step(samplers)[:size] == in_step(ranks(size, 1, epoch=3, seed=7))


def test_the_next_seed_is_not_the_next_epoch():
    orders = [tuple(in_step(ranks(99, 1, seed=seed, epoch=epoch))) for seed in (0, 1) for epoch in (0, 1)]
    assert len(set(orders)) == 4


def test_a_state_of_format_one_resumes_where_it_did():
    state = {"format": 1, "order": 1, "size": 10, "seed": 5, "epoch": 1, "consumed": 4}
    assert in_step(ranks(10, 1, state, epoch=1)) == [7, 0, 9, 5, 2, 6]


def test_states_that_would_repeat_or_miss_rows_are_refused():
    state = ranks(10, 1)[0].state_dict(consumed=6)
    with pytest.raises(riffle.RefusedError, match="has 11 rows"):
        ranks(11, 1, state)
    with pytest.raises(riffle.RefusedError, match="newer riffle"):
        ranks(10, 1, state | {"format": 3})
    with pytest.raises(riffle.RefusedError, match="start of the epoch"):
        ranks(10, 1, state)[0].state_dict(consumed=2)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (0, 1)),
        ({"RANK": "2", "WORLD_SIZE": "4", "SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}, (2, 4)),
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (1, 2)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (0, 1)),
        ({"SLURM_STEP_ID": "4294967290", "SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, (0, 1)),  # salloc's shell
        ({"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_PTY_PORT": "9"}, (0, 1)),
        ({"RANK": "2"}, None),
        ({"RANK": "2", "WORLD_SIZE": "2"}, None),
    ],
)
def test_the_rank_comes_from_the_launcher(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", variables)
    if expected is None:
        with pytest.raises(riffle.RefusedError):
            riffle.Sampler(range(9))
    else:
        sampler = riffle.Sampler(range(9))
        assert (sampler.rank, sampler.world_size) == expected


@given(st.integers(0, 50), st.integers(1, 9))
def test_without_padding_each_row_comes_exactly_once(size, world):
    assert sorted(index for sampler in ranks(size, world, pad=False) for index in sampler) == list(range(size))


@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_resume_skips_rows_once(sets_epoch):
    (whole,), sampler = ranks(10, 1), riffle.Sampler(range(10))
    sampler.load_state_dict(whole.state_dict(consumed=4))
    assert (len(sampler), list(sampler)) == (6, list(whole)[4:])
    if sets_epoch:
        sampler.set_epoch(0)
    assert (len(sampler), list(sampler)) == (10, list(whole))


def test_a_state_does_not_count_what_workers_have_read_ahead():
    torch = pytest.importorskip("torch")
    sampler = riffle.Sampler(range(100))
    batches = iter(torch.utils.data.DataLoader(range(100), batch_size=4, sampler=sampler, num_workers=2))
    next(batches), next(batches), next(batches)
    assert sampler.state_dict()["consumed"] == 12


def test_another_dataset_or_mixture_of_the_same_size_refuses_a_state(cache):
    a, b = (riffle.load([{"text": f"{name} {n}"} for n in range(40)]) for name in "ab")

    def mixed(share):
        return riffle.mix({"a": a, "b": b}, shares={"a": share, "b": 1 - share}, size=40)

    for saved, other in [(a, b), (a, a.shuffle(seed=1)), (mixed(0.5), mixed(0.75))]:
        state = riffle.Sampler(saved).state_dict(consumed=8)
        with pytest.raises(riffle.RefusedError, match="other rows, shares or order"):
            riffle.Sampler(other).load_state_dict(state)
        resumed = riffle.Sampler(saved.map(lambda row: {"size": len(row["text"])}))
        resumed.load_state_dict(state)
        assert len(resumed) == 32
