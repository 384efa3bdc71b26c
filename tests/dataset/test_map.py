"""`map` and `filter` within one process, against `datasets`."""

import functools
import multiprocessing
import pickle
import subprocess
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import EXHAUSTIVE, hub_tokenizer, read_jsonl, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle
from riffle.dataset.cache.codec import decode, encode
from riffle.dataset.cache.row_codec import decode_change, encode_change

pytestmark = pytest.mark.usefixtures("cache")


def encode_row(row):
    return encode_change(row, None)


def decode_row(frame):
    return decode_change(frame)[0]


ROWS = [{"n": n, "text": f"text {n % 40}"} for n in range(200)]


class Calls:
    """Counts in a file, since a function works on a copy of its objects."""

    def __init__(self, path):
        self.path = path
        path.touch()

    @property
    def rows(self):
        return self.path.stat().st_size

    def count(self):
        with open(self.path, "ab") as file:
            file.write(b".")

    def double(self, row):
        self.count()
        return {"twice": 2 * row["n"]}

    def is_even(self, row):
        self.count()
        return row["n"] % 2 == 0


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


@pytest.fixture(scope="module")
def tokenizer():
    import transformers

    return transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(hub_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"))
    )


@pytest.mark.parametrize("batched", [False, True])
def test_rows_equal_those_of_eager_datasets_on_squad(shared, tokenizer, batched, tmp_path):
    import datasets

    def tokenize(rows):
        return tokenizer(rows["question"], rows["context"], truncation=True, max_length=128)

    path = write_jsonl(tmp_path / "a.jsonl.gz", read_jsonl(shared / "squad-dev.jsonl.gz")[:: 1 if EXHAUSTIVE else 4])
    options = {"batched": batched, "remove_columns": ["context", "title"]}
    expected = datasets.Dataset.from_list(read_jsonl(path)).map(tokenize, **options)
    for _ in ("cold", "warm"):
        lazy = riffle.load(path).map(tokenize, **options)
        assert list(lazy) == expected.to_list()
        assert lazy.column_names == expected.column_names
    assert lazy.cache_info().misses == 0


def edit_and_return(row):
    row["extra"] = 1
    return row


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda row: {"n": -row["n"]}, {}),
        (lambda row: {"n": row["n"] + 1}, {"remove_columns": "n"}),
        (edit_and_return, {"remove_columns": ["text"]}),
        (lambda row: {"taken": row.pop("text")}, {}),
        (lambda row: None, {}),
        (lambda row: row.update(n=0), {"remove_columns": "text"}),
        (lambda text, n: {"both": f"{text} {n}"}, {"input_columns": ["text", "n"], "remove_columns": "n"}),
        (lambda ns, indices: {"i": indices, "m": ns}, {"input_columns": "n", "with_indices": True, "batched": True}),
        (lambda row, index, k: {"i": index * k}, {"with_indices": True, "fn_kwargs": {"k": 3}}),
        (lambda rows, indices: {"i": indices}, {"with_indices": True, "batched": True, "batch_size": 7}),
    ],
)
def test_columns_merge_as_in_datasets(function, options):
    import datasets

    order = list(range(199, 0, -3))
    expected = datasets.Dataset.from_list(ROWS).select(order).map(function, **options).to_list()
    for _ in ("cold", "warm"):
        assert repr(list(riffle.load(ROWS).select(order).map(function, **options))) == repr(expected)
    assert list(riffle.load(ROWS).select(order).map(function, **options, cache=False)) == expected


@pytest.mark.parametrize("batched", [False, True])
def test_a_value_that_is_edited_in_place_is_stored(batched):
    def edit(row):
        for meta in row["meta"] if batched else [row["meta"]]:
            meta["tags"].append(1)
        return {}

    for _ in ("cold", "warm"):
        rows = riffle.load([{"meta": {"tags": []}, "ids": [n]} for n in range(9)]).map(edit, batched=batched)
        assert list(rows) == [{"meta": {"tags": [1]}, "ids": [n]} for n in range(9)]


def test_nothing_is_computed_until_it_is_asked_for_and_then_once(calls):
    dataset = riffle.load(ROWS).map(calls.double).shuffle(0).repeat(2)
    assert (len(dataset), calls.rows) == (400, 0)
    next(iter(dataset))
    assert calls.rows == 1
    list(dataset)
    assert calls.rows == 200 + 3
    assert dataset.cache_info().items() >= {"hits": 201, "misses": 200, "rows_cached": 200}.items()


def test_a_reordering_before_or_after_still_hits(calls):
    source, other = riffle.load(ROWS), riffle.load(ROWS[:5])
    list(source.map(calls.double)), list(other.map(calls.double))
    for view in (
        source.shuffle(1),
        source.select([5, 3]),
        riffle.mix({"a": source.repeat(1.5), "b": other}),
        source.shard(3, 1),
    ):
        mapped = view.map(calls.double)
        assert list(mapped) == [row | {"twice": 2 * row["n"]} for row in view]
        assert mapped.cache_info().misses == 0


def test_a_batched_function_gets_only_the_rows_asked_for():
    def sizes(rows):
        seen.append(rows["n"])
        return {"m": np.array(rows["n"])}

    seen = []
    dataset = riffle.load(ROWS).map(sizes, batched=True, batch_size=2, cache=False)
    assert [row["m"] for row in dataset.__getitems__([9, 4, 7])] == [9, 4, 7]
    assert seen == [[9, 4], [7]]
    with pytest.raises(riffle.RiffleError, match="given 1 rows, but column 'm' has 2 values"):
        riffle.load(ROWS).map(lambda rows: {"m": [1, 2]}, batched=True)[0]


def test_hits_and_misses_are_equal_fresh_objects():
    import torch

    def arrays(row):
        return {"t": (1, 2), "a": np.eye(2, dtype="f2"), "x": torch.ones(2, 3, dtype=torch.bfloat16).T, "s": np.int8(3)}

    dataset = riffle.load(ROWS).map(arrays)
    for _ in range(3):
        row = dataset[0]
        assert row["t"] == [1, 2] and type(row["s"]) is np.int8
        assert row["a"].dtype == "f2" and np.array_equal(row["a"], np.eye(2))
        assert row["x"].dtype == torch.bfloat16 and torch.equal(row["x"], torch.ones(3, 2))
        row["a"] += 1
        row.pop("t")


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(st.characters()) | st.binary()
DATED = st.datetimes() | st.dates() | st.times() | st.timedeltas() | st.decimals(allow_nan=False) | st.uuids()


@given(st.recursive(LEAVES | DATED, lambda inner: st.lists(inner) | st.dictionaries(st.text() | st.integers(), inner)))
def test_any_value_is_stored_as_it_is(value):
    assert decode(encode(value)) == value


ALIKE = st.sampled_from([1, True, 1.0, 0, False, -100, 7, 2**70, None, [1], "a"])


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from([0, 1, 7]), min_size=16, max_size=20),
    st.lists(st.tuples(st.integers(0, 20), st.sampled_from([1, -100]), st.dictionaries(st.integers(0, 15), ALIKE))),
)
def test_columns_that_nearly_repeat_each_other_keep_their_values_types_and_order(ids, changes):
    row = {"ids": ids}
    for number, (masked, mask, others) in enumerate(changes):
        row[f"c{number}"] = [others.get(at, mask if at < masked else token) for at, token in enumerate(ids)]
    assert repr(decode_row(encode_row(row))) == repr(row)


def test_a_list_that_only_begins_with_integers_is_stored_whole():
    import torch

    read = decode_row(encode_row({"x": [1] * 16 + [torch.ones(2), torch.ones(3)]}))["x"]
    assert read[:16] == [1] * 16 and [tensor.tolist() for tensor in read[16:]] == [[1, 1], [1, 1, 1]]


def test_masks_and_labels_take_next_to_no_room_and_share_nothing_with_the_ids():
    ids, nested = list(range(1000, 1500)), [1] * 20 + [[2]]
    row = {"ids": ids, "mask": [1] * 500, "labels": ids, "answer": [-100] * 400 + ids[400:], "a": nested, "b": nested}
    assert len(encode_row(row)) < len(encode(ids)) + 200
    read = decode_row(encode_row(row))
    read["ids"].clear(), read["a"][-1].clear()
    assert read == row | {"ids": [], "a": [1] * 20 + [[]]}


@pytest.mark.parametrize("batched", [False, True])
def test_an_exception_keeps_its_type_and_names_the_source_row(tmp_path, batched):
    write_jsonl(tmp_path / "in/a.jsonl", ROWS[:100]), write_jsonl(tmp_path / "in/b.jsonl", ROWS[100:])
    invert = (
        (lambda rows: {"x": [1 / (n - 117) for n in rows["n"]]}) if batched else lambda row: {"x": 1 / (row["n"] - 117)}
    )
    dataset = riffle.load(tmp_path / "in").shuffle(0).map(invert, batched=batched)
    with pytest.raises(ZeroDivisionError, match=r"row 117 of .*in, which is row 17 of .*b\.jsonl"):
        dataset[:]


def test_bad_results_are_explained():
    with pytest.raises(riffle.RiffleError, match=r"must return a dict.*row 4"):
        riffle.load(ROWS).map(lambda row: 1)[4]
    with pytest.raises(TypeError, match=r"cannot hold a set.*cache=False.*row 4"):
        riffle.load(ROWS).map(lambda row: {"s": {1}})[4]
    with pytest.raises(riffle.RefusedError, match="'txet'"):
        riffle.load(ROWS).map(dict, remove_columns="txet")


def test_a_function_sees_the_names_as_they_were_at_map():
    datasets = []
    for n in range(3):
        datasets.append(riffle.load(ROWS).map(lambda row: {"loop": n}))  # noqa: B023
    assert [dataset[0]["loop"] for dataset in datasets] == [0, 1, 2]


@pytest.mark.parametrize("operation", ["map", "filter"])
def test_what_is_neither_hashed_nor_observed_is_caught_by_the_first_hits(tmp_path, operation):
    def read(row):
        text = subprocess.check_output(["cat", tmp_path / "limit"])
        return {"text": text} if operation == "map" else text == b"one"

    (tmp_path / "limit").write_text("one")
    list(getattr(riffle.load(ROWS[:9]), operation)(read))
    (tmp_path / "limit").write_text("two")
    with pytest.raises(riffle.RiffleError, match=r"another result for row 0.*depends="):
        list(getattr(riffle.load(ROWS[:9]), operation)(read))


def test_what_cannot_be_hashed_is_named_and_a_version_stands_in():
    tools = {"guard": threading.Lock()}

    def guarded(row):
        with tools["guard"]:
            return {}

    with pytest.raises(riffle.RefusedError, match=r"variable tools in guarded, under 'guard' holds a lock.*version="):
        riffle.load(ROWS).map(guarded)
    assert (
        list(riffle.load(ROWS).map(guarded, version="1")) == list(riffle.load(ROWS).map(guarded, cache=False)) == ROWS
    )


def test_filter_makes_one_pass_when_first_needed_and_caches_it(calls):
    dataset = riffle.load(ROWS).filter(calls.is_even).shuffle(0).map(lambda row: {"x": 1 // (1 - row["n"] % 2)})
    assert calls.rows == 0
    assert (sorted(dataset["n"]), calls.rows) == (list(range(0, 200, 2)), 200)
    assert (len(riffle.load(ROWS).filter(calls.is_even)), calls.rows) == (100, 203)
    assert riffle.load(ROWS).shuffle(1).filter(calls.is_even)["n"] == [
        n for n in riffle.load(ROWS).shuffle(1)["n"] if n % 2 == 0
    ]
    assert riffle.load(ROWS).filter(lambda rows, i: np.array(i) < 2, batched=True, with_indices=True)["n"] == [0, 1]


def add(row, amount):
    return {"sum": row["n"] + amount}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_lambdas_closures_and_partials_work_in_loader_workers(tmp_path, tokenizer, method):
    from torch.utils.data import DataLoader

    if method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"no {method} here")
    source = riffle.load(write_jsonl(tmp_path / "a.jsonl.gz", ROWS)).filter(lambda row: row["n"] < 100)
    dataset = source.map(functools.partial(add, amount=1)).map(lambda row: {"ids": tokenizer(row["text"])["input_ids"]})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        batches = list(
            DataLoader(dataset, batch_size=8, num_workers=1, collate_fn=list, multiprocessing_context=method)
        )
    expected = [row | {"sum": row["n"] + 1, "ids": tokenizer(row["text"])["input_ids"]} for row in ROWS[:100]]
    assert [row for batch in batches for row in batch] == list(dataset) == expected
    assert dataset.cache_info().misses == 0


def test_threads_and_pickled_copies_share_the_cache():
    dataset = riffle.load(ROWS).map(add, fn_kwargs={"amount": 2})
    with ThreadPoolExecutor(4) as threads:
        assert [row["sum"] for row in threads.map(dataset.__getitem__, list(range(200)) * 3)] == list(range(2, 202)) * 3
    copy = pickle.loads(pickle.dumps(dataset))
    assert (list(copy), copy.cache_info().misses) == (list(dataset), 0)


def test_warm_fills_the_cache_with_the_rows_in_view():
    dataset = riffle.load(ROWS).map(lambda row: {"x": row["n"]})
    assert dataset.select(range(50)).warm(workers=2).cache_info().rows_cached == 50
    assert dataset.warm(workers=3)["x"] == list(range(200))
    assert dataset.cache_info().misses == 0


MODEL = None


def set_up():
    global MODEL
    MODEL = MODEL or str.upper


def test_a_global_that_a_helper_sets_later_is_seen():
    assert riffle.load(ROWS).map(lambda row: set_up() or {"x": MODEL(row["text"])})[0]["x"] == "TEXT 0"


@pytest.mark.filterwarnings("error")
def test_a_memo_shared_by_two_maps_and_a_method_that_maps_itself_are_cached():
    class Module:
        def __init__(self):
            self.memo, self.size = {}, 3
            self.train, self.test = (riffle.load(rows).map(self.cut) for rows in (ROWS[:9], ROWS[9:]))

        def cut(self, row):
            return {"x": self.memo.setdefault(row["n"], row["text"][: self.size])}

    module = Module()
    assert module.train["x"] + module.test["x"] == ["tex"] * 200
    assert (module.train.cache_info().rows_cached, module.test.cache_info().rows_cached) == (9, 191)


def test_a_batched_row_does_not_take_keys_from_its_neighbours():
    dataset = riffle.load([{"a": 1}, {"a": 2, "url": "u"}]).map(lambda rows: {"copy": list(rows["url"])}, batched=True)
    assert dataset.__getitems__([0, 1]) == list(dataset) == [{"a": 1, "copy": None}, {"a": 2, "url": "u", "copy": "u"}]


def test_a_batched_filter_without_the_option_is_not_taken_for_true():
    with pytest.raises(riffle.RiffleError, match="Pass batched=True"):
        len(riffle.load(ROWS).filter(lambda rows: [len(text) > 3 for text in rows["text"]]))


@pytest.mark.parametrize("with_indices", [False, True])
def test_columns_that_the_first_row_lacks_outlast_a_map(with_indices):
    def rename(row, *_):
        return {"m": 1 // row.pop("n")}

    source = riffle.load([{"n": 0}, {"n": 1}, {"n": 1, "rare": "a", "gone": 0}]).filter(lambda row: row["n"])
    mapped = source.map(rename, remove_columns="gone", with_indices=with_indices)
    assert mapped.column_names == ["m", "rare"]
    assert mapped["rare"] == [None, "a"]
    mixed = riffle.mix({"a": mapped, "b": riffle.load([{"other": 1}])}).shuffle().map(lambda row: {"new": 1})
    assert sorted(mixed.column_names) == ["m", "new", "other", "rare"]


def test_tuples_as_keys_and_numpy_integers_as_options_work():
    counted = riffle.load(ROWS).map(lambda row: {"pairs": {("a", (1, 2)): (3,)}}, batch_size=np.int64(2))
    assert counted.shard(np.int64(2), np.int64(1))[0] == {**ROWS[100], "pairs": {("a", (1, 2)): [3]}}


def test_a_formatted_dataset_has_the_columns_that_its_rows_have():
    import datasets

    theirs = datasets.Dataset.from_list(ROWS)
    for formatted in theirs.with_format(columns=["n"]), theirs.with_transform(lambda batch: {"m": batch["n"]}):
        ours = riffle.load(formatted)
        assert ours.column_names == list(formatted[0])
        assert ours.map(lambda row: {"new": 1}, remove_columns=ours.column_names)[3] == {"new": 1}


@pytest.mark.parametrize("batch", [1, 8])
@pytest.mark.parametrize(
    "function",
    [
        lambda rows: {"padded": [str(n).ljust(max(rows["n"]) + 1) for n in rows["n"]]},
        lambda rows: {"sums": np.cumsum(np.array(rows["n"]) + 1.0)},
    ],
)
def test_a_batched_function_that_depends_on_a_rows_neighbours_is_refused(function, batch):
    dataset = riffle.load(ROWS).map(function, batched=True)
    with pytest.raises(riffle.RefusedError, match="another result alone than among others"):
        [dataset[start : start + batch] for start in (0, 8)]


def group_texts(rows):
    ids = [token for own in rows["input_ids"] for token in own]
    return {"input_ids": [ids[at : at + 8] for at in range(0, len(ids) - 7, 8)]}


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("length", [3, 9, 11, 30])
@pytest.mark.parametrize("first", [0, 40])
def test_a_batched_function_that_joins_rows_is_refused_at_the_first_row(cache, length, first):
    rows = [{"input_ids": list(range(n * length, (n + 1) * length))} for n in range(64)]
    dataset = riffle.load(rows).map(group_texts, batched=True, cache=cache)
    for _ in range(2):
        with pytest.raises(riffle.RefusedError, match=r"windows.*flat_map"):
            dataset[first]


def test_a_models_noise_between_batch_sizes_is_no_dependence():
    noisy = riffle.load(ROWS).map(lambda rows: {"x": np.array(rows["n"]) + 1e-5 * len(rows["n"])}, batched=True)
    assert noisy[:]["x"] == pytest.approx(range(200), abs=0.01)


def test_warm_works_after_torch_has_started_its_threads():
    import torch

    weights = torch.ones(512, 512)
    assert float((weights @ weights).exp().min()) > 0
    dataset = riffle.load(ROWS[:8]).map(lambda row: {"x": float((weights @ weights).sin().square().ceil().mean())})
    assert dataset.warm(2)["x"] == [1] * 8 and dataset.cache_info().misses == 0
