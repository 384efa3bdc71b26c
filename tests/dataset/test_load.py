import csv
import datetime as dt
import gzip
import http.server
import json
import os
import pickle
import random
import subprocess
import sys
import threading
from decimal import Decimal

import pyarrow as pa
import pytest
from helpers import cli, make_rows, read_rows, write_bytes, write_jsonl, write_parquet
from hypothesis import given
from hypothesis import strategies as st

import riffle

pytestmark = pytest.mark.usefixtures("cache")

ROWS = [{"text": f"row {i} é", "id": str(i)} for i in range(50)]


def test_every_format_in_one_folder_in_sorted_order(tmp_path):
    folder = tmp_path / "in"
    write_bytes(
        folder / "a.jsonl", b"\xef\xbb\xbf" + b"".join(b" %s \r\n\n" % json.dumps(r).encode() for r in ROWS[:10])
    )
    write_jsonl(folder / "b.jsonl.zst", ROWS[10:20])
    write_parquet(folder / "c.parquet", pa.Table.from_pylist(ROWS[20:30]), row_group_size=3)
    write_bytes(folder / "d.csv", ("text,id\n" + "".join(f"{r['text']},{r['id']}\n" for r in ROWS[30:40])).encode())
    write_bytes(folder / "e.json", json.dumps(ROWS[40:], indent=2).encode())
    write_bytes(folder / "f.jsonl", b"")
    for _ in ("cold", "warm"):
        dataset = riffle.load(folder)
        assert (list(dataset), dataset.column_names) == (ROWS, ["text", "id"])
    assert list(riffle.load(str(folder / "[ab].*"))) == ROWS[:20]
    assert list(pickle.loads(pickle.dumps(dataset))) == ROWS


def test_a_large_file_is_indexed_in_pieces_and_not_copied(tmp_path, cache):
    rows = make_rows(9000, random.Random(0), repeats=10)
    source = write_jsonl(tmp_path / "large.jsonl", rows)
    assert list(riffle.load(source)) == rows
    parts = list(cache.rglob("*.rows"))
    assert len(parts) > 1 and sum(part.stat().st_size for part in parts) < source.stat().st_size / 50


def test_indexing():
    dataset = riffle.load(ROWS)
    assert (dataset[-1], dataset["id"][:2]) == (ROWS[-1], ["0", "1"])
    assert dataset[1:3] == dataset[[1, 2]] == {"text": ["row 1 é", "row 2 é"], "id": ["1", "2"]}
    assert dataset.__getitems__([3, 3, -1]) == [ROWS[3], ROWS[3], ROWS[-1]]
    with pytest.raises(IndexError, match="row 50 is outside"):
        dataset[50]


def test_values_keep_their_types(tmp_path):
    row = {
        "at": dt.datetime(2024, 1, 2, 3, 4),
        "day": dt.date(2024, 1, 2),
        "d": Decimal("1.50"),
        "b": b"\xff",
        "n": None,
    }
    assert riffle.load(write_parquet(tmp_path / "a.parquet", pa.Table.from_pylist([row])))[0] == row
    rows = [{"day": "2024-01-02", "big": 10**30, "m": {}}, {"big": "x", "late": [1, "a"]}]
    for name in ("a.jsonl", "a.jsonl.gz"):
        dataset = riffle.load(write_jsonl(tmp_path / name, rows))
        assert (list(dataset), dataset.column_names) == (rows, ["day", "big", "m", "late"])


def test_outputs_of_stages_give_each_row_once_with_its_values(tmp_path, out):
    riffle.run(write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "m": {"id": 1}}, {"text": "b", "m": {"id": "x"}}]), out)
    assert list(riffle.load(out)) == read_rows(out / "shuffled")
    assert riffle.load(out / "annotated")["m"] == [{"id": 1}, {"id": "x"}]


CELLS = st.text(st.characters(codec="utf-8", exclude_characters="\0") | st.sampled_from(',;\t"\r\n'), max_size=8)


@given(st.lists(st.tuples(CELLS, CELLS).filter(any), max_size=5), st.sampled_from(",;\t"), st.booleans())
def test_csv_cells_stay_strings(tmp_path_factory, rows, delimiter, marked):
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with open(path, "w", newline="", encoding="utf-8-sig" if marked else "utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([("a,;\t", "b"), ("007", ""), *rows])
    assert [(row["a,;\t"], row["b"]) for row in riffle.load(path)] == [("007", ""), *rows]


def test_a_real_json_array(shared, monkeypatch):
    monkeypatch.setattr("riffle.formats.jsonl.arrays._READ_BYTES", 777)
    path = shared / "chat/glaive_toolcall_en_demo.json"
    assert list(riffle.load(path)) == json.loads(path.read_bytes())


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"a": 1}\nnope\n', "line 2: not valid JSON"),
        ("a.csv", b'a,b\n"x\ny",2\n1,2,3\n', "line 4: a ragged row"),
        ("a.csv", b'a,b\n1,"open\n', "line 2: not valid CSV"),
        ("a.csv", b"text\nHello, world\nGood, day\n", "line 2: a ragged row"),
        ("a.tsv", b'id\ttext\n1\t"open\n2\tmiddle\n3\tclose"\n', "line 2: a quote that encloses"),
        ("a.csv", b"a,a\n1,2\n", "2 columns named 'a'"),
        ("a.json", b'[{"a": 1},\n 2]', "line 2: expected a JSON object"),
        ("a.json", b'[{"a": 1},\n{"a": 2}', "line 2: .*cut short"),
        ("a.json", b'[{"a": 1}]\n[{"a": 2}]', "line 1: expected a JSON object, found an array"),
        ("a.csv.gz", gzip.compress(b"a\n1\n", mtime=0)[:-5], "cut short"),
    ],
)
def test_bad_input_is_named(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    for read in (riffle.load, riffle.count):
        with pytest.raises(riffle.DataError, match=f"{name}.*{message}"):
            read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_an_edit_that_keeps_size_and_time_is_seen_by_the_next_load(tmp_path, name):
    path = write_jsonl(tmp_path / name, [{"a": 1}])
    before = path.stat()
    assert riffle.load(path)[0] == {"a": 1}
    os.utime(write_jsonl(path, [{"a": 2}]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert riffle.load(path)[0] == {"a": 2}


def test_a_file_edited_under_an_open_dataset_is_an_error_not_a_wrong_row(tmp_path):
    dataset = riffle.load(write_jsonl(tmp_path / "a.jsonl", ROWS))
    write_jsonl(tmp_path / "a.jsonl", ROWS[::-1])
    for _ in range(2):
        with pytest.raises(riffle.DataError, match="changed since it was loaded"):
            dataset[3]


def test_a_list_is_copied_and_rows_are_fresh():
    rows = [{"a": [1]}]
    dataset = riffle.load(rows)
    rows[0]["a"].append(2)
    dataset[0]["a"].append(3)
    assert dataset[0] == {"a": [1]}


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("absent.jsonl", {}, "does not exist"),
        ({1}, {}, "Cannot load a set"),
        ({"train": "a.jsonl"}, {}, "holds a str.*data_files"),
        ({"a": [1], "b": []}, {}, "'a' has 1, 'b' has 0"),
        ([], {"split": "x"}, "no split 'x'"),
        ([], {"subset": "x"}, "does not apply"),
        ("a/b", {"streaming": True}, "lazy"),
    ],
)
def test_refusals(source, options, message):
    with pytest.raises(riffle.RefusedError, match=message):
        riffle.load(source, **options)


@pytest.fixture
def dataset_folder(tmp_path):
    write_jsonl(tmp_path / "hub/train.jsonl", ROWS[:40])
    write_jsonl(tmp_path / "hub/test.jsonl", ROWS[40:])
    return tmp_path / "hub"


def test_datasets_objects_and_folders(dataset_folder, tmp_path, cache):
    import datasets

    assert list(riffle.load(dataset_folder, split="test")) == ROWS[40:]
    assert not list(cache.rglob("*.tmp"))
    with pytest.raises(riffle.RiffleError, match="validation"):
        riffle.load(dataset_folder, split="validation")
    eager = datasets.Dataset.from_list(ROWS).shuffle(seed=0)
    eager.save_to_disk(tmp_path / "saved")
    assert list(riffle.load(eager)) == list(riffle.load(tmp_path / "saved")) == list(eager)


def test_a_warm_start_with_a_pinned_revision_makes_no_request(dataset_folder, monkeypatch):
    import datasets

    # The Hub cannot be reached from the tests, so the first load gets its files from a folder.
    load_dataset, commit = datasets.load_dataset, "a" * 40
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, subset, revision, **rest: load_dataset(str(dataset_folder), **rest)
    )
    assert list(riffle.load("someone/rows", split="train", revision=commit)) == ROWS[:40]

    requests = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"id": "someone/rows", "sha": commit}).encode())

    def length(revision, **env):
        code = f"import riffle; print(len(riffle.load('someone/rows', split='train', revision={revision!r})))"
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        return subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert (length(commit).stdout, requests) == ("40\n", [])
            assert length("main").stdout == "40\n"
            assert "/api/datasets/someone/rows/revision/main" in requests
            offline = length("main", HF_HUB_OFFLINE="1")
            assert offline.stdout == "40\n" and commit in offline.stderr
        finally:
            server.shutdown()


def test_each_remedy_that_an_error_names_is_an_option(tmp_path):
    folder, long = tmp_path / "in", {"text": "x" * (2 << 20)}
    write_bytes(folder / "a.csv", "text\nПривет мир\n".encode("cp1251"))
    write_jsonl(folder / "b.jsonl", [long])
    write_jsonl(folder / "stats.json", [{"rows": 2}])
    remedies = {"encoding": "cp1251", "max_record": "3MB", "exclude": "stats.json"}
    for name, wrong in {"max_record": "1MB", "exclude": None}.items():
        with pytest.raises(riffle.DataError, match=f"--{name.replace('_', '-')}"):
            riffle.load(folder, **remedies | {name: wrong})
    assert list(riffle.load(folder, **remedies)) == [{"text": "Привет мир"}, long]
    assert list(riffle.load(folder, include="b.*")) == [long]


def test_another_encoding_does_not_get_the_copy_of_the_first(tmp_path):
    data = "text\nŁódź\n".encode("cp1250")
    path = write_bytes(tmp_path / "a.csv", data)
    for encoding in (None, "cp1250", "cp1251"):
        assert riffle.load(path, encoding=encoding)[0]["text"] == data.decode(encoding or "cp1250").split()[1]


def test_options_for_files_are_refused_for_other_sources():
    for source in (ROWS, "some/name"):
        with pytest.raises(riffle.RefusedError, match="do not apply to a"):
            riffle.load(source, exclude="*.json")


@pytest.mark.parametrize("encoding", ["iso2022_jp", "iso2022_kr", "hz", "utf-7", "utf-16", "cp037", "rot13", "none"])
def test_an_encoding_that_would_not_be_applied_is_refused(tmp_path, encoding):
    with pytest.raises(riffle.RefusedError, match="must be a code page"):
        riffle.load(write_bytes(tmp_path / "a.csv", b"text\na\n"), encoding=encoding)


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "big5", "euc_jp"])
def test_a_source_of_a_mixture_takes_the_reading_options(tmp_path, encoding):
    write_bytes(tmp_path / "in/a.csv", "text\n日本\n".encode(encoding))
    write_bytes(tmp_path / "in/b.jsonl", b"bad")
    (tmp_path / "mix.yaml").write_text(f"sources: [{{name: a, path: in, encoding: {encoding}, exclude: [b.jsonl]}}]")
    assert [row["text"] for row in riffle.load_mixture(tmp_path / "mix.yaml")] == ["日本"]


def test_an_integer_that_python_refuses_names_its_file(tmp_path):
    dataset = riffle.load(write_bytes(tmp_path / "a.jsonl", b'{"n": 1}\n{"n": ' + b"7" * 5000 + b"}\n"))
    with pytest.raises(riffle.DataError, match=r"a\.jsonl, the line at byte 9: an integer with too many digits"):
        dataset[1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_source_that_was_only_touched_outlasts_a_prune(tmp_path, name):
    dataset = riffle.load(path := write_jsonl(tmp_path / name, ROWS))
    os.utime(path, (1e9, 1e9))
    cli("cache", "prune", "--all")
    assert list(pickle.loads(pickle.dumps(dataset))) == ROWS


def test_json_columns_of_datasets_are_values_from_any_source(tmp_path):
    import datasets

    rows = [{"meta": {"year": 1990}, "turns": [{"call": [1, "a"]}]}, {"meta": None, "turns": [{"call": {"b": 2}}]}]
    features = datasets.Features({"meta": datasets.Json(), "turns": datasets.List({"call": datasets.Json()})})
    eager = datasets.Dataset.from_list(rows, features=features)
    eager.to_parquet(tmp_path / "a.parquet")
    eager.save_to_disk(tmp_path / "saved")
    for source in (eager, tmp_path / "a.parquet", tmp_path / "saved"):
        assert (list(riffle.load(source)), riffle.load(source).features) == (rows, features)
