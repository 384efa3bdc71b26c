"""Views, mixtures and the holdout."""

from collections import Counter

import pytest
from helpers import write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import riffle

pytestmark = pytest.mark.usefixtures("cache")


def numbers(size, name="a"):
    return riffle.load([{"n": n, "from": name} for n in range(size)])


def test_shuffle_is_a_seeded_permutation_whether_rows_come_singly_or_in_batches():
    first, again, other = (numbers(70_000).shuffle(seed) for seed in (1, 1, 2))
    order = first[:]["n"]
    assert sorted(order) == list(range(70_000)) != order
    assert [again[i]["n"] for i in range(500)] == order[:500] != other[:500]["n"]


@pytest.mark.parametrize(("size", "shards"), [(10, 3), (9, 3), (100, 7)])
def test_shards_equal_those_of_datasets(size, shards):
    import datasets

    eager = datasets.Dataset.from_list(list(numbers(size)))
    for index in range(shards):
        assert list(numbers(size).shard(shards, index)) == eager.shard(shards, index, contiguous=True).to_list()


def test_select():
    assert numbers(9).select(range(8, 0, -3))["n"] == numbers(9).select(i for i in (-1, 5, 2))["n"] == [8, 5, 2]
    assert len(numbers(9).select([])) == 0
    with pytest.raises(IndexError):
        numbers(9).select(range(10))
    with pytest.raises(riffle.RefusedError, match="use filter"):
        numbers(2).select([True, False])


def test_a_fractional_repeat_takes_a_sample_not_a_prefix():
    counts = Counter(numbers(1000).repeat(2.5)["n"])
    assert Counter(counts.values()) == {2: 500, 3: 500}
    assert 200 < sum(counts[n] == 3 for n in range(500)) < 300
    assert [len(numbers(10).repeat(times)) for times in (0, 0.04, 0.35, 1)] == [0, 0, 4, 10]


def test_a_mixture_has_exact_counts_interleaved_and_prints_them():
    mixed = riffle.mix({"web": numbers(1000, "web").repeat(0.5), "math": numbers(200, "math").repeat(2.5)}, seed=0)
    sources = mixed["from"]
    assert Counter(sources) == {"web": 500, "math": 500}
    assert 30 < sources[:100].count("web") < 70
    assert [line.split() for line in str(mixed).splitlines()[2:]] == [
        ["math", "500", "50.0%", "200", "2.5"],
        ["web", "500", "50.0%", "1,000", "0.5"],
    ]


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 9)), min_size=1, max_size=4), st.integers(40, 300))
def test_shares_add_up_and_each_source_is_used_evenly(sources, size):
    datasets = {str(i): numbers(rows, str(i)) for i, (rows, _) in enumerate(sources)}
    total = sum(weight for _, weight in sources)
    rows = list(riffle.mix(datasets, shares={str(i): w / total for i, (_, w) in enumerate(sources)}, size=size))
    assert len(rows) == size
    for i, (length, weight) in enumerate(sources):
        uses = Counter(row["n"] for row in rows if row["from"] == str(i))
        assert abs(uses.total() - size * weight / total) < 1
        assert max(uses.values()) - min(uses[n] for n in range(length)) <= 1


def test_a_sources_sample_depends_on_its_name_and_the_seed_alone():
    def sample(names, seed=0):
        mixed = riffle.mix(
            {n: numbers(99, n) for n in names}, shares=dict.fromkeys(names, 1), size=9 * len(names), seed=seed
        )
        return [row["n"] for row in mixed if row["from"] == "m"]

    assert sample("mz") == sample("zm")
    assert set(sample("mz")) == set(sample("amz")) != set(sample("mz", seed=1))


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((5, 0), {}, "'b' has no rows"),
        ((5, 5), {"shares": {"a": 0.999, "b": 0.001}, "size": 100}, "'b' rounds to no row"),
        ((5, 5), {"shares": {"a": 1, "b": 0}, "size": 100}, "above 0"),
        ((5, 5), {"shares": {"a": 1, "c": 1}, "size": 100}, "one share for each"),
        ((5, 5), {"shares": {"a": 1, "b": 1}}, "both shares and size"),
    ],
)
def test_a_mixture_that_would_mislead_is_refused(sizes, options, message):
    with pytest.raises(riffle.RefusedError, match=message):
        riffle.mix(dict(zip("ab", map(numbers, sizes), strict=True)), **options)


def test_a_mixture_file(tmp_path):
    write_jsonl(tmp_path / "web/a.jsonl", [{"text": "web"}] * 10)
    write_jsonl(tmp_path / "math.jsonl", [{"text": "math"}] * 4)
    (tmp_path / "mix_steps.py").write_text("def shout(row, tokenizer):\n    return {'text': tokenizer(row['text'])}\n")

    def load(top, web, math, **options):
        sources = f"- {{name: web, path: 'web/*.jsonl', {web}}}\n"
        sources += f"- {{name: math, path: math.jsonl, map: 'mix_steps:shout', {math}}}"
        (tmp_path / "mix.yaml").write_text(f"seed: 3\n{top}\nsources:\n{sources}\n")
        return Counter(riffle.load_mixture(tmp_path / "mix.yaml", **{"tokenizer": str.upper} | options)["text"])

    assert load("", "repeat: 0.5", "repeat: 2.5") == {"web": 5, "MATH": 10}
    assert load("size: 1_000", "share: 0.7", "share: 0.3") == {"web": 700, "MATH": 300}
    for arguments, message in [
        (("", "share: 1", "share: 1"), "need a size"),
        (("size: 9", "share: 1", "repeat: 1"), "needs a share"),
        (("", "weight: 1", ""), "weight"),
    ]:
        with pytest.raises(riffle.RefusedError, match=rf"mix\.yaml.*{message}"):
            load(*arguments)
    with pytest.raises(riffle.RefusedError, match="takes a tokenizer"):
        load("", "", "", tokenizer=None)


def test_holdout_keeps_equal_values_together_in_any_dataset():
    rows = [{"text": f"text {n % 2000}", "n": n} for n in range(4000)]
    train, held = riffle.load(rows).holdout(0.1)
    assert sorted(train["n"] + held["n"]) == list(range(4000))
    assert not set(train["text"]) & set(held["text"])
    assert 300 < len(held) < 500
    assert set(riffle.load(rows[:1999:-1]).holdout(0.1)[1]["text"]) == set(held["text"])
    assert set(riffle.load(rows).holdout(0.2)[1]["text"]) > set(held["text"])
    with pytest.raises(riffle.DataError, match=r"field 'body'.*row 0"):
        len(riffle.load(rows[:9]).holdout(0.1, key="body")[0])
