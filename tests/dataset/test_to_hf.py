import ast
import pickle
import subprocess
import sys

import pytest

import riffle

datasets = pytest.importorskip("datasets")

SOURCE = [{"n": n, "meta": {"even": n % 2 == 0}} for n in range(50)]


def spell(row):
    return {"ids": list(range(row["n"] % 5 + 1)), "text": f"row {row['n']}"}


@pytest.fixture
def mapped(cache):
    return riffle.load(SOURCE).map(spell)


def test_it_is_a_real_dataset_that_computes_only_what_is_read(mapped):
    lazy = mapped.to_hf()
    assert isinstance(lazy, datasets.Dataset)
    assert (len(lazy), lazy.column_names) == (50, ["n", "meta", "ids", "text"])
    assert lazy.shuffle(seed=0).select(range(20)).remove_columns("meta")[3].keys() == {"n", "ids", "text"}
    assert mapped.cache_info().rows_cached <= 3


OPERATIONS = {
    "nothing": lambda d: d,
    "select": lambda d: d.select([7, 3, 3, 49]),
    "shuffle and shard": lambda d: d.shuffle(seed=1).shard(3, 1),
    "split": lambda d: d.train_test_split(0.2, seed=0)["test"],
    "remove_columns": lambda d: d.remove_columns(["meta", "ids"]),
    "select_columns": lambda d: d.select_columns(["text", "n"]),
    "swap names": lambda d: d.rename_columns({"n": "m", "ids": "tokens"}).rename_column("m", "ids"),
    "add_column": lambda d: d.shuffle(seed=2).add_column("place", list(range(50))),
    "filter": lambda d: d.shuffle(seed=3).filter(lambda row: len(row["ids"]) > 3),
    "map": lambda d: d.shuffle(seed=4).map(lambda row: {"size": len(row["ids"])}),
    "map over a column": lambda d: d.map(lambda row: {"n": 49 - row["n"], "ids": row["ids"][::-1]}),
    "map to another struct": lambda d: d.map(lambda row: {"meta": {"odd": row["n"] % 2}}),
    "batched map to a struct": lambda d: d.map(lambda b: {"n": [{"is": n} for n in b["n"]]}, batched=True),
    "map that returns its row": lambda d: d.map(lambda row: {**row, "text": row["text"].upper()}),
    "map to fewer rows": lambda d: d.map(lambda b: {"s": b["text"][::2]}, batched=True, remove_columns=d.column_names),
    "map in processes": lambda d: d.map(lambda row: {"size": len(row["ids"])}, num_proc=2),
    "concatenate": lambda d: datasets.concatenate_datasets([d.select([4, 2]), d.select([9])]),
    "pickle": lambda d: pickle.loads(pickle.dumps(d.select([5, 1]))),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_give_the_rows_of_an_eager_dataset(mapped, name):
    if name == "map in processes" and sys.version_info >= (3, 15):
        pytest.skip("dill 0.4, which `datasets` sends functions with, fails on this Python")
    lazy = OPERATIONS[name](mapped.to_hf())
    eager = OPERATIONS[name](datasets.Dataset.from_list(SOURCE).map(spell))
    assert list(lazy) == list(eager)
    assert lazy[:3] == eager[:3]
    assert lazy[-1] == eager[-1]
    for column in eager.column_names:
        assert list(lazy[column]) == list(eager[column])


class Heavy:
    """Stands for a tokenizer."""

    copies = 0

    def __call__(self, row):
        return {"twice": 2 * row["n"]}

    def __getstate__(self):
        Heavy.copies += 1
        return {}


def test_the_function_is_neither_copied_nor_hashed(cache):
    mapped = riffle.load(SOURCE).map(Heavy(), cache=False)
    before = Heavy.copies
    assert mapped.to_hf().select([8, 4]).remove_columns("meta")[1] == {"n": 4, "twice": 8}
    assert Heavy.copies == before


def test_an_empty_dataset_converts(mapped):
    assert list(mapped.select([]).to_hf()) == []


def test_spawned_loader_workers_read_it(mapped):
    torch = pytest.importorskip("torch")
    lazy = mapped.to_hf().select_columns(["n", "text"])
    loader = torch.utils.data.DataLoader(lazy, batch_size=25, num_workers=1, multiprocessing_context="spawn")
    assert [text for batch in loader for text in batch["text"]] == [f"row {n}" for n in range(50)]


def test_a_column_that_the_first_row_lacks_is_kept(cache):
    ragged = riffle.load([{"a": 1}, {"a": 2, "b": 3}]).map(lambda row: {"late": 0} if "b" in row else {})
    assert ragged.to_hf()[1] == {"a": 2, "b": 3, "late": 0}
    assert ragged.to_hf().to_dict() == {"a": [1, 2], "b": [None, 3], "late": [None, 0]}


def written(method, path):
    return lambda dataset: (getattr(dataset, method)(path), path.read_bytes())[1]


def test_methods_that_need_the_values_get_them(mapped, tmp_path):
    def saved(dataset):
        dataset.save_to_disk(folder := tmp_path / str(id(dataset)))
        return list(datasets.load_from_disk(folder))

    eager = datasets.Dataset.from_list(SOURCE).map(spell)
    for use in [
        written("to_json", tmp_path / "rows.jsonl"),
        written("to_csv", tmp_path / "rows.csv"),
        saved,
        lambda d: d.to_pandas()["text"].tolist(),
        lambda d: d.sort("text", reverse=True)[:4],
        lambda d: d.unique("text"),
        lambda d: d.flatten()[3],
        lambda d: d.features,
        lambda d: d.data.to_pydict(),
        lambda d: d.with_format("numpy")[4]["ids"].sum(),
        lambda d: list(d.to_iterable_dataset()),
    ]:
        assert use(mapped.to_hf()) == use(mapped.to_hf(lazy=False)) == use(eager)


def test_ranks_have_one_fingerprint_and_one_copy(cache, tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(
        "import riffle\n"
        "lazy = riffle.load([{'n': n} for n in range(9000)]).map(lambda row: {'m': -row['n']}).to_hf()\n"
        "print(lazy._fingerprint, sum(lazy['m']), lazy._fingerprint, lazy.cache_files)"
    )
    ranks = [subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    first, second = (rank.communicate()[0] for rank in ranks)
    assert first == second
    before, total, after, files = first.split(maxsplit=3)
    assert (before, int(total)) == (after, -sum(range(9000)))
    assert sorted(map(str, cache.rglob("*.arrow"))) == sorted(file["filename"] for file in ast.literal_eval(files))


def test_a_column_of_mixed_types_keeps_its_values(cache):
    values = ["42", 7, "null", 1e-15, None, {"a": [1]}]
    assert list(riffle.load([{"v": value} for value in values]).to_hf(lazy=False)["v"]) == values
