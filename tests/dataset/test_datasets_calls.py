"""The calls that training code makes of `datasets` mean the same in riffle, and stay lazy."""

import os
import pickle
import shutil

import datasets
import pytest
from helpers import write_bytes, write_jsonl, write_parquet
from hypothesis import given
from hypothesis import strategies as st

import riffle

pytestmark = pytest.mark.usefixtures("cache")

ROWS = [{"n": n, "text": f"row {n}", "tags": ["a"] * (n % 3)} for n in range(50)]


def join(rows, parts):
    return (riffle.concatenate if isinstance(rows, riffle.Dataset) else datasets.concatenate_datasets)(parts)


def doubled(batch):
    return {"twice": [2 * n for n in batch["n"]]}


CALLS = {
    "remove": lambda d: d.remove_columns("tags").remove_columns(["size"]),
    "select": lambda d: d.select_columns(["size", "n"]),
    "rename": lambda d: d.rename_column("text", "prompt").rename_columns({"n": "m", "size": "length"}),
    "map alone": lambda d: d.map(remove_columns="text"),
    "take": lambda d: d.skip(3).take(10).take(99),
    "shard": lambda d: d.shard(3, 1, contiguous=False),
    "options": lambda d: d.filter(lambda n: n % 3, input_columns="n", desc="Thirds", num_proc=2).map(
        lambda row: {"m": row["n"]}, desc="Copying", num_proc=2, load_from_cache_file=False
    ),
    "split": lambda d: d.train_test_split(0.13, seed=3)["test"],
    "split by counts": lambda d: d.train_test_split(test_size=7, train_size=0.5, seed=4)["train"],
    "split in order": lambda d: d.train_test_split(train_size=9, shuffle=False)["test"],
    "steps on splits": lambda d: d.train_test_split(seed=1).map(doubled, batched=True).remove_columns("n")["train"],
    "concatenate": lambda d: join(d, [d.skip(40), d.take(0), d.select([3, 1])]).map(doubled, batched=True),
    "other columns": lambda d: join(d, [d.take(2).remove_columns("tags"), d.take(2).rename_column("n", "m")]),
    "transform": lambda d: d.with_transform(len).with_transform(doubled).select([5, 2]),
    "of some columns": lambda d: d.with_transform(doubled, columns=["n"], output_all_columns=True),
    "filter after it": lambda d: d.with_transform(doubled).filter(lambda row: row["twice"] > 90),
    "map after it": lambda d: d.with_transform(doubled).map(lambda row: {"n": row["twice"] + 1}),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_the_rows_of_datasets(name):
    lazy, eager = (
        CALLS[name](rows.map(lambda row: {"size": len(row["text"])}))
        for rows in (riffle.load(ROWS), datasets.Dataset.from_list(ROWS))
    )
    assert list(lazy) == list(pickle.loads(pickle.dumps(lazy))) == list(eager)
    assert (lazy[:2], lazy.column_names, lazy.features) == (eager[:2], eager.column_names, eager.features)


def test_those_calls_compute_no_row():
    def fail(row):
        raise AssertionError

    rows = riffle.load(ROWS).map(fail, num_proc=2).rename_column("n", "m").remove_columns("tags").select_columns("m")
    split = rows.train_test_split(test_size=0.1)
    assert (len(split["train"]), len(riffle.concatenate([split["test"], rows.skip(48)]).with_transform(fail))) == (
        45,
        7,
    )
    rows.filter(fail).take(3).skip(1)
    assert len(rows.repeat(10**9).train_test_split(5)["test"]) == 5


def test_a_transform_runs_at_each_read_on_live_objects():
    state = {"epoch": 0}
    rows = riffle.load(ROWS).with_transform(lambda batch: {"epoch": [state["epoch"]] * len(batch["n"])})
    later = riffle.mix({"a": rows}).map(lambda row: {"next": row["epoch"] + 1})
    for state["epoch"] in range(2):
        assert (rows[0], later[0]["next"]) == ({"epoch": state["epoch"]}, state["epoch"] + 1)


def test_num_proc_is_the_workers_of_a_pass(tmp_path):
    def keep(row):
        (tmp_path / f"{os.getpid()}.pid").touch()
        return row["n"] % 2

    assert len(riffle.load({"n": range(5000)}).filter(keep, num_proc=2)) == 2500
    assert {path.stem for path in tmp_path.glob("*.pid")} - {str(os.getpid())}
    with pytest.raises(ZeroDivisionError, match="row 4000"):
        len(riffle.load({"n": range(5000)}).filter(lambda row: 1 / (row["n"] - 4000), num_proc=2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.map(dict, remove_columns="szie"), "Did you mean 'size'"),
        (lambda d: d.map(lambda row: {}, remove_columns="tags").map(dict, remove_columns="tags"), "names 'tags'"),
        (lambda d: d.filter(bool, input_columns="txet"), "input_columns names 'txet'"),
        (lambda d: d.select_columns("x"), "names 'x'"),
        (lambda d: d.rename_column("n", "size")[0], "Two columns would be named 'size'"),
        (lambda d: d.train_test_split(50), "from 1 to 49"),
        (lambda d: d.train_test_split(0.5, 0.6), "cannot give"),
        (lambda d: d.train_test_split()[0], "has the splits train, test"),
        (lambda d: d.train_test_split().select, "Choose one of train, test"),
        (lambda d: d.sort("n"), "argsort"),
        (lambda d: d.set_transform, "with_transform"),
        (lambda d: d.map(dict, with_rank=True), "same in every rank"),
        (lambda d: d.shuffle(generator=1), "seed="),
    ],
)
def test_a_mistake_or_a_call_that_riffle_lacks_says_what_to_do(call, message):
    with pytest.raises(riffle.RefusedError, match=message):
        call(riffle.load(ROWS).map(lambda row: {"size": 1}))


def test_hasattr_is_false_for_what_riffle_lacks_and_hides_no_error():
    assert not hasattr(riffle.load(ROWS), "set_epoch")
    with pytest.raises(AttributeError, match="'dict' object has no attribute 'typo'"):
        _ = riffle.load(ROWS).map(lambda row: row.typo).column_names


def test_features_keep_what_the_files_state_while_the_values_fit(tmp_path):
    features = datasets.Features({"label": datasets.ClassLabel(names=["no", "yes"]), "x": datasets.Value("float32")})
    datasets.Dataset.from_dict({"label": [0, 1], "x": [0.5, 1]}, features).to_parquet(tmp_path / "a.parquet")
    mapped = riffle.load(tmp_path / "a.parquet").rename_column("label", "y").map(lambda row: {"x": "text"})
    assert mapped.features == {"y": features["label"], "x": datasets.Value("string")}
    rare = riffle.load([{"a": None}] * 3001 + [{"a": 1.5}, {}, {}])
    assert rare.features == {"a": datasets.Value("float64")}


LAYOUTS = [
    ["train.jsonl", "test.jsonl"],
    ["train.jsonl", "test.jsonl", "validation.jsonl"],
    ["my_train_1.jsonl", "my_train_2.jsonl", "dev.jsonl", "eval-set.jsonl"],
    ["train/a.jsonl", "train/b.jsonl", "valid/a.jsonl"],
    [f"data/{name}-0000{n}-of-00002.jsonl" for name in ("train_sft", "test_sft") for n in (0, 1)],
]


@pytest.mark.parametrize("names", LAYOUTS)
def test_a_folder_has_the_splits_that_datasets_finds_and_is_refused_without_one(tmp_path, names):
    for name in names:
        write_jsonl(tmp_path / "in" / name, [{"file": name}])
    eager = datasets.load_dataset(str(tmp_path / "in"), cache_dir=tmp_path / "theirs")
    assert {split: list(riffle.load(tmp_path / "in", split=split)) for split in eager} == {
        split: list(rows) for split, rows in eager.items()
    }
    assert list(riffle.load(tmp_path / "in", split="all")) == [row for rows in eager.values() for row in rows]
    for source in (tmp_path / "in", [tmp_path / "in"]):
        with pytest.raises(riffle.RefusedError) as refusal:
            riffle.load(source)
        assert all(split in str(refusal.value) for split in eager)
    assert len(riffle.load(tmp_path / "in", split="all")) == len(riffle.load(f"{tmp_path}/in/**/*.jsonl")) == len(names)


def test_test_files_with_no_training_split_are_data_and_capitals_hide_no_split(tmp_path):
    for name in ("a/pages.jsonl", "a/test1.jsonl", "a/contest.jsonl", "b/Train.jsonl", "b/TEST.jsonl"):
        write_jsonl(tmp_path / name, [{"day": "1969-07-20"}])
    assert len(riffle.load(tmp_path / "a")) == 3
    assert list(riffle.load(tmp_path / "b", split="train")) == [{"day": "1969-07-20"}]
    with pytest.raises(riffle.RefusedError, match="train, test"):
        riffle.load(tmp_path / "b")


def test_the_training_split_has_only_the_files_named_so(tmp_path):
    for name in ("train", "holdout"):
        write_jsonl(tmp_path / f"in/{name}.jsonl", [{"from": name}])
    assert riffle.load(tmp_path / "in", split="train", trust_remote_code=False)["from"] == ["train"]


def test_concatenating_in_a_loop_and_selecting_nothing():
    joined = riffle.load(ROWS[:1])
    for _ in range(400):
        joined = riffle.concatenate([joined, riffle.load(ROWS[1:2])])
    assert list(joined) == ROWS[:1] + ROWS[1:2] * 400
    assert joined[5:5] == {"n": [], "text": [], "tags": []}
    assert riffle.load(ROWS).select([]).features == datasets.Dataset.from_list(ROWS).features


CARD = """---
configs:
- config_name: en
  data_files:
  - {split: train, path: en/first*}
  - {split: held, path: [en/second.jsonl]}
- config_name: de
  data_dir: de
---
"""


def test_the_subsets_of_a_card(tmp_path):
    for name in ("en/first.jsonl", "en/second.jsonl", "de/train.jsonl", "de/test.jsonl"):
        write_jsonl(tmp_path / "in" / name, [{"file": name}])
    write_bytes(tmp_path / "in/README.md", CARD.encode())
    for subset, split in [("en", "train"), ("en", "held"), ("de", "test")]:
        eager = datasets.load_dataset(str(tmp_path / "in"), subset, split=split, cache_dir=tmp_path / "theirs")
        assert list(riffle.load(tmp_path / "in", name=subset, split=split)) == list(eager)
    with pytest.raises(riffle.RefusedError, match="subsets en, de"):
        riffle.load(tmp_path / "in", split="train")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, eager = tmp_path_factory.mktemp("sources"), datasets.Dataset.from_list(ROWS)
    splits = datasets.DatasetDict(train=eager, test=eager.take(2))
    eager.save_to_disk(folder / "saved", num_shards=3)
    splits.save_to_disk(folder / "splits")
    file = write_jsonl(folder / "in/rows.jsonl", ROWS)
    theirs = datasets.load_dataset_builder(str(folder / "in"), cache_dir=str(folder / "theirs"))
    theirs.download_and_prepare()
    return theirs, [ROWS, eager, splits, folder / "saved", folder / "splits", file, file.parent, [file]]


@given(st.none() | st.integers(-60, 60), st.none() | st.integers(-60, 60), st.sampled_from(["", "%"]))
def test_a_slice_of_any_source_has_the_rows_that_datasets_gives(sources, start, end, unit):
    theirs, ours = sources
    split = "train[{}:{}]+train[:1]".format(*("" if at is None else f"{at}{unit}" for at in (start, end)))
    expected = list(theirs.as_dataset(split))
    assert all(list(riffle.load(source, split=split)) == expected for source in ours)


def test_lists_of_paths_data_files_and_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "in/z.jsonl", ROWS[:9])
    write_parquet(tmp_path / "in/test.parquet", {name: [row[name] for row in ROWS[9:]] for name in ROWS[0]})
    assert list(riffle.load(["in/z.jsonl", tmp_path / "in/test.parquet"])) == ROWS
    assert list(riffle.load("json", data_files=["z*", "t*"], data_dir="in").shuffle().take(99)["train"]) != ROWS
    assert list(riffle.load("json", data_files=["in/z*", "in/t*"])["train"]) == ROWS
    both = riffle.load("in", data_files={"train": "z.jsonl", "validation": ["test.parquet"]})
    assert {name: list(rows) for name, rows in both.items()} == {"train": ROWS[:9], "validation": ROWS[9:]}
    assert list(riffle.load(datasets.Dataset.from_list(ROWS)[:])) == ROWS


def test_a_saved_dataset_that_is_cut_between_batches_is_refused(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    (file,) = tmp_path.glob("saved/*.arrow")
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(riffle.DataError, match="not a whole, valid Arrow file"):
        riffle.load(tmp_path / "saved")


@pytest.fixture
def repository(tmp_path):
    write_jsonl(tmp_path / "hub/train.jsonl", ROWS[:40])
    write_jsonl(tmp_path / "hub/test.jsonl", ROWS[40:])
    return tmp_path / "hub"


def test_a_hub_dataset_is_built_once_for_all_splits_with_no_locks_and_keeps_no_token(repository, monkeypatch, cache):
    def no_locks(*_):
        raise OSError(37, "No locks available")

    def from_folder(name, subset, revision, token, **rest):
        builds.append(token)
        return load_dataset(str(repository), **rest)

    builds, load_dataset, options = [], datasets.load_dataset, {"revision": "a" * 40, "token": "made-up-token"}
    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    monkeypatch.setattr("fcntl.flock", no_locks)
    whole = riffle.load("someone/rows", **options)
    assert (list(whole["train"]), list(riffle.load("someone/rows", split="test[1:]", **options))) == (
        ROWS[:40],
        ROWS[41:],
    )
    assert builds == ["made-up-token"] and whole["test"].features == datasets.Dataset.from_list(ROWS).features
    stored = b"".join(path.read_bytes() for path in cache.rglob("*") if path.is_file())
    assert b"made-up-token" not in stored + pickle.dumps(whole)


@pytest.mark.filterwarnings("ignore::riffle.CacheWarning")
def test_offline_a_hub_dataset_comes_from_the_cache_of_datasets(repository, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "theirs")
    for commit, rows in (("a", ROWS[:3]), ("b", ROWS)):
        write_jsonl(repository / "train.jsonl", rows)
        builder = datasets.load_dataset_builder(str(repository), cache_dir=str(tmp_path / commit))
        builder.download_and_prepare(max_shard_size=100)
        shutil.copytree(builder.cache_dir, tmp_path / "theirs/someone___hub/default/0.0.0" / (commit * 40))
    assert list(riffle.load("someone/Hub")["train"]) == ROWS
    assert list(riffle.load("someone/Hub", split="train", revision="a" * 40)) == ROWS[:3]
    with pytest.raises(riffle.RefusedError, match=r"is in no cache.*where the Hub can be reached"):
        riffle.load("someone/other")
