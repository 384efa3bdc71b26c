import json
import pickle
import subprocess
import sys
from collections import Counter
from itertools import accumulate, pairwise

import numpy as np
import pytest
from helpers import write_jsonl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import riffle
from riffle.dataset import packing
from riffle.formats.tokens.read import MEGATRON_HEADER, MEGATRON_MAGIC

pytestmark = pytest.mark.usefixtures("cache")
quick = settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
LENGTHS = st.lists(st.integers(0, 40), max_size=60)


def documents(lengths):
    """No id comes twice."""
    return [list(range(start, end)) for start, end in pairwise(accumulate(lengths, initial=1))]


def dataset(lengths):
    return riffle.load({"input_ids": documents(lengths)})


def pieces(row):
    edges = list(accumulate(row["seq_lengths"], initial=0))
    assert list(row["position_ids"]) == [at for length in row["seq_lengths"] for at in range(length)]
    assert len(row["input_ids"]) == edges[-1] and min(row["seq_lengths"]) > 0
    return [list(row["input_ids"][start:end]) for start, end in pairwise(edges)]


def by_origin(ds, index, source):
    return [source(own)[slice(*own.span)] for own in ds.origin(index)]


def write_tokens(path, docs, sentences=False):
    ids = np.array([token for own in docs for token in own], "<u2")
    path.write_bytes(ids.tobytes())
    if path.suffix == ".ds":
        path.with_suffix(".ds.index").write_bytes(np.cumsum(list(map(len, docs))).astype("<u8").tobytes())
        return
    cut = [[len(own[at : at + 3]) for at in range(0, len(own), 3)] if sentences else [len(own)] for own in docs]
    sizes = np.array([size for own in cut for size in own], "<i4")
    tables = sizes, (2 * (sizes.cumsum() - sizes)).astype("<i8"), np.cumsum([0, *map(len, cut)]).astype("<i8")
    header = MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, 8, len(sizes), len(docs) + 1)
    path.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))


@quick
@given(LENGTHS, st.integers(1, 50), st.sampled_from(["cut", "split"]), st.integers(0, 3))
def test_packs_lose_double_and_reorder_no_token(lengths, size, overlong, seed):
    docs, packs = documents(lengths), dataset(lengths).pack(size, seed=seed, overlong=overlong)
    starts = [range(0, len(own), size)[: 1 if overlong == "cut" else None] for own in docs]
    expected = [own[at : at + size] for own, ats in zip(docs, starts, strict=True) for at in ats]
    assert sorted(piece for row in packs for piece in pieces(row)) == expected
    for index, row in enumerate(packs):
        assert len(row["input_ids"]) <= size
        assert by_origin(packs, index, lambda own: docs[own.row]) == pieces(row)


def test_rows_in_many_lots_are_all_packed(monkeypatch):
    monkeypatch.setattr(packing, "_ROWS_IN_A_LOT", 50)
    monkeypatch.setattr(packing, "_PACKS_IN_A_LOT", 5)
    lengths = np.random.default_rng(0).integers(0, 90, 700).tolist()
    packs = dataset(lengths).pack(64, overlong="split")
    assert sorted(token for row in packs for token in row["input_ids"]) == list(range(1, sum(lengths) + 1))


@pytest.mark.parametrize("size", [4096, 8193])
@pytest.mark.parametrize("shortest", [1, 300])
def test_packs_are_nearly_full_and_no_more_than_trl_makes(size, shortest):
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    lengths = np.random.default_rng(0).integers(shortest, 901, 6000).tolist()
    columns = {"input_ids": [[1] * length for length in lengths]}
    packs = len(riffle.load(columns).pack(size))
    assert sum(lengths) / packs / size > 0.995
    assert packs <= len(trl.pack_dataset(datasets.Dataset.from_dict(columns), size, map_kwargs={"batch_size": 6000}))


def test_the_seed_decides_the_packs():
    rows = dataset(list(range(1, 60)))
    assert list(rows.pack(100, seed=1)) == list(rows.pack(100, seed=1)) != list(rows.pack(100, seed=2))


def test_a_pack_joins_per_token_columns_and_leaves_out_padding_and_the_rest():
    padded = {"input_ids": [0, 0, 4, 5], "attention_mask": [0, 0, 1, 1], "weight": np.array([0, 0, 0.5, 1])}
    chat = {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "weight": [1, 1, 2], "scores": [7, 8, 9], "text": "abc"}
    assert list(riffle.load([padded | {"scores": [7]}, chat]).pack(5)) == [
        {
            "input_ids": [1, 2, 3, 4, 5],
            "labels": [-100, 2, 3, 4, 5],
            "weight": [1, 1, 2, 0.5, 1],
            "seq_lengths": [3, 2],
            "position_ids": [0, 1, 2, 0, 1],
        }
    ]


@pytest.mark.parametrize("edges", [{"seq_lengths": [2, 1]}, {"position_ids": [0, 1, 0]}, {"attention_mask": [1, 1, 2]}])
def test_rows_that_are_packed_already_keep_their_edges(edges):
    rows = riffle.load([{"input_ids": [1, 2, 3], **edges}, {"input_ids": [4]}])
    assert pieces(rows.pack(4)[0]) == pieces(rows.windows(4)[0]) == [[1, 2], [3], [4]]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": list(range(9))}, r"1 of 2 rows do not fit.*has 9: row 1 of .*overlong"),
        ({"text": "a"}, r"no input_ids.*row 1 of"),
        ({"input_ids": [[1, 2]]}, r"flat list.*row 1 of"),
        ({"input_ids": "12"}, r"flat list.*row 1 of"),
        ({"input_ids": [1, 2], "labels": [1]}, r"labels.*row 1 of"),
        ({"input_ids": [1, 2], "seq_lengths": [3]}, r"seq_lengths.*row 1 of"),
        ({"input_ids": [1, 2], "seq_lengths": [3, -1]}, r"seq_lengths.*row 1 of"),
        ({"input_ids": [1, 2], "seq_lengths": [2], "position_ids": [0, 0]}, r"position_ids.*row 1 of"),
        ({"input_ids": [1, 2], "labels": [None, 2]}, r"labels.*row 1 of"),
        ({"input_ids": [1, 2], "loss_mask": [0]}, r"loss_mask.*row 1 of"),
    ],
)
def test_a_row_that_cannot_be_packed_is_named(row, message):
    with pytest.raises(riffle.RiffleError, match=message):
        riffle.load([{"input_ids": [1]}, row]).pack(8)[0]


def test_a_row_without_labels_or_a_mask_is_trained_on_whole_as_the_others_are():
    rows = [{"input_ids": [1, 2, 3], "labels": [2, 3, -100], "loss_mask": [0, 1, 0]}, {"input_ids": [7, 8]}]
    (pack,) = riffle.load(rows).pack(5)
    assert (pack["labels"], pack["loss_mask"]) == ([2, 3, -100, 8, -100], [0, 1, 0, 1, 1])


def test_flat_map_takes_each_row_as_it_was_yielded():
    def each(row):
        for row["n"] in range(3):
            yield row

    assert riffle.load([{"n": 9}]).flat_map(each)["n"] == [0, 1, 2]


def test_a_row_whose_length_changes_after_the_pass_is_refused():
    reads = Counter()

    def growing(row):
        reads["all"] += 1
        return {"input_ids": [1] * reads["all"]}

    with pytest.raises(riffle.RiffleError, match=r"counted 1 in row 0.*random"):
        riffle.load([{"n": 1}]).map(growing, cache=False).pack(8)[0]


def check_windows(ds, docs, size, overlap, source):
    ids, firsts = [token for own in docs for token in own], {own[0] for own in docs if own}
    windows = ds.windows(size, overlap=overlap)
    expected = [ids[at : at + size] for at in range(0, len(ids) - size + 1, size - overlap)]
    assert [row["input_ids"].tolist() for row in windows] == expected
    for index, row in enumerate(windows):
        assert row.keys() == {"input_ids", "seq_lengths", "position_ids"}
        assert row["input_ids"].dtype == row["position_ids"].dtype == np.int64
        assert [piece[0] for piece in pieces(row)[1:]] == [token for token in expected[index][1:] if token in firsts]
        assert by_origin(windows, index, source) == pieces(row)


@quick
@given(LENGTHS, st.integers(2, 50), st.integers(0, 1))
def test_windows_are_the_joined_documents_cut(lengths, size, overlap):
    docs = documents(lengths)
    check_windows(dataset(lengths), docs, size, overlap, lambda own: docs[own.row])


@pytest.mark.parametrize(("suffix", "sentences"), [(".bin", False), (".bin", True), (".ds", False)])
@pytest.mark.parametrize("size", [7, 2500])
def test_token_files_give_windows_and_packs_in_place(tmp_path, cache, suffix, sentences, size):
    docs = documents([*np.random.default_rng(size).integers(0, 9, 1300).tolist(), 3000, 0, 0, 0, 0, 5, 0])
    files = {str(tmp_path / f"{at:04}{suffix}"): docs[at:end] for at, end in pairwise([0, 1024, 1302, 1304, 1307])}
    for name, own in files.items():
        write_tokens(tmp_path / name, own, sentences)
    tokens = riffle.load(tmp_path / f"*{suffix}")
    for view in (tokens, tokens.shuffle(1), riffle.concatenate([tokens.skip(900), tokens.take(5)])):
        check_windows(view, view["input_ids"], size, 1, lambda own: files[own.file][own.row])
    assert list(tokens.pack(size, overlong="split")) == list(dataset(map(len, docs)).pack(size, overlong="split"))
    assert len(list(cache.glob("*/count-*"))) == 1  # That of the list.
    assert pickle.loads(pickle.dumps(tokens.windows(size)))[1]["input_ids"][0] == size + 1


def test_windows_of_a_token_file_that_changed_are_refused(tmp_path):
    write_tokens(tmp_path / "a.bin", documents([5, 5]))
    windows = riffle.load(tmp_path / "a.bin").windows(4)
    assert windows[0]["seq_lengths"] == [4]
    write_tokens(tmp_path / "a.bin", documents([2, 9]))
    with pytest.raises(riffle.DataError, match="has changed"):
        windows[0]


@quick
@given(LENGTHS, st.integers(1, 30))
def test_origin_leads_through_windows_of_packs(lengths, size):
    docs, windows = documents(lengths), dataset(lengths).shuffle(1).pack(40).windows(size)
    assert len(windows) == sum(lengths) // size
    assert all(by_origin(windows, n, lambda own: docs[own.row]) == pieces(row) for n, row in enumerate(windows))


@quick
@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.booleans())
def test_flat_map_gives_the_rows_of_a_loop(counts, cache):
    source = riffle.load([{"n": n, "count": count} for n, count in enumerate(counts)]).shuffle(2)
    made = source.flat_map(lambda row: ({"of": [row["n"], k]} for k in range(row["count"])), cache=cache)
    expected = [[row["n"], k] for row in source for k in range(row["count"])]
    for index in range(len(made)):
        made[index]["of"].clear()
    assert list(made) == [{"of": own} for own in expected]
    assert [[own.row, own.part] for index in range(len(made)) for own in made.origin(index)] == expected
    assert [row["x"] for row in made.map(lambda row: {"x": sum(row["of"])})] == list(map(sum, expected))


@pytest.mark.parametrize("made", [None, {"a": [1]}, "text", ["text"]])
def test_flat_map_refuses_what_is_no_list_of_rows(made):
    with pytest.raises(riffle.RiffleError, match=r"list of dicts.*row 0"):
        len(riffle.load([{"n": 1}]).flat_map(lambda row: made))


RANK = """
import json, os, sys, time, riffle
def tokens(row):
    with open("calls", "a") as calls:
        calls.write(f"{row['n']} {os.getpid()}\\n")
    time.sleep(0.0003)
    return {"input_ids": [row["n"]] * (row["n"] % 17 + 1)}
packs = riffle.load("rows.jsonl").map(tokens).pack(64, num_proc=int(sys.argv[1]))
print(json.dumps([[own.row for own in packs.origin(index)] for index in range(len(packs))]))
"""


@pytest.mark.parametrize("workers", [[1, 1], [2]])
def test_ranks_and_cores_divide_the_pass_and_agree_on_the_packs(tmp_path, workers):
    rows = [{"n": n} for n in range(6000)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, str(n)], cwd=tmp_path, stdout=-1) for n in workers]
    alone = dataset([row["n"] % 17 + 1 for row in rows]).pack(64)
    expected = [[own.row for own in alone.origin(index)] for index in range(len(alone))]
    assert [json.loads(rank.communicate()[0]) for rank in ranks] == [expected] * len(workers)
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    assert len(rows) <= len(calls) < len(rows) + 50
    assert sum(count > 1000 for count in Counter(process for _, process in calls).values()) == 2
