"""Every file is read right, plainly not data, or refused by its cause."""

import csv
import gzip
import io
import json

import forms
import pyarrow as pa
import pyarrow.dataset
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from helpers import cli, multiset, read_rows, write_bytes, write_jsonl, write_parquet
from hypothesis import given
from hypothesis import strategies as st

import riffle

ROWS = [{"id": str(n), "text": f"Page {n} is here."} for n in range(5)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()

pytestmark = pytest.mark.usefixtures("cache")


def test_content_decides_what_is_data(tmp_path, out, capsys):
    files = {
        "a.jsonl.1": LINES,
        "b.00001.gz": gzip.compress(LINES),
        "c.txt": LINES,
        "d.dat": forms.table(ROWS).encode(),
    }
    beside = {
        "LICENSE.txt": b"Free.",
        "make.py": b"x = 1",
        "train.log": b'{"loss":1}',
        "SHA256SUMS": b"0a a",
        "e.cdx": b" CDX N b",
    }
    folder, table = forms.write(tmp_path / "in", files | beside), pa.Table.from_pylist(ROWS)
    pyarrow.feather.write_feather(table, folder / "e.feather", chunksize=2)
    with pa.ipc.new_stream(folder / "f", table.schema) as stream:
        stream.write_table(table, 2)
    assert riffle.shuffle(folder, out).files_ignored == len(beside)
    assert multiset(read_rows(out)) == multiset(riffle.load(folder)) == multiset(ROWS * 6)
    assert riffle.dedup(folder / "f", tmp_path / "deduped").rows_out == riffle.count(folder / "e.feather").TOTAL == 5
    assert json.loads(cli("inspect", folder / "f", "-i", 3, "--json").stdout) == ROWS[3]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("b.jsonl.lz4", pa.compress(LINES, "lz4", asbytes=True), "LZ4"),
        ("book.txt", b"It was a dark night.\n", "plain text"),
        ("b.warc.gz", gzip.compress(b"WARC/1.0\r\n"), "the web archive is cut short"),
        ("b.tfrecord", b"\x07\0\0\0abc", "binary data"),
        ("b.arrow", b"", "not a whole, valid Arrow file"),
        ("a.jsonl.bak", LINES, "a backup"),
    ],
)
def test_data_that_cannot_be_read_stops_the_job(tmp_path, out, name, data, cause):
    folder = forms.write(tmp_path / "in", {"a.jsonl": LINES, name: data})
    with pytest.raises(riffle.DataError, match=f"{name}.*{cause}"):
        riffle.shuffle(folder, out)
    assert riffle.shuffle(folder, out, exclude=name).rows_out == 5


def test_a_saved_dataset_gives_its_rows_and_not_the_caches_of_its_maps(tmp_path, out):
    datasets = pytest.importorskip("datasets")
    rows = [row | {"extra": {"n": 1} if number % 2 else [2]} for number, row in enumerate(ROWS)]
    features = datasets.Features(id=datasets.Value("string"), text=datasets.Value("string"), extra=datasets.Json())
    datasets.Dataset.from_list(rows, features).save_to_disk(tmp_path / "in", num_shards=2)
    datasets.load_from_disk(tmp_path / "in").map(lambda row: {"more": 1})
    assert list((tmp_path / "in").glob("cache-*.arrow"))
    riffle.run(tmp_path / "in", out, columns="id,text,extra")
    assert multiset({key: row[key] for key in rows[0]} for row in read_rows(out / "shuffled")) == multiset(rows)


def test_hive_folders_give_the_columns_that_arrow_gives(tmp_path, out):
    table = pa.table({"text": list("abcd"), "site": ["a/b é", "x", None, "x"], "year": [2020, 2021, 2021, 2020]})
    pq.write_to_dataset(table, tmp_path / "in", partition_cols=["site", "year"])
    expected = pyarrow.dataset.dataset(tmp_path / "in", partitioning="hive").to_table().to_pylist()
    write_jsonl(tmp_path / "in/site=y/year=1999/a.jsonl", [{"text": "e"}, {"text": "f", "site": "own"}])
    expected += [{"text": "e", "site": "y", "year": 1999}, {"text": "f", "site": "own", "year": 1999}]
    riffle.dedup(tmp_path / "in", tmp_path / "deduped")
    riffle.shuffle(tmp_path / "deduped", out)
    assert multiset(read_rows(out)) == multiset(riffle.load(tmp_path / "in")) == multiset(expected)


def test_splits_are_merged_only_by_choice(tmp_path):
    folder = forms.write(tmp_path / "in", {"train/a.jsonl": LINES * 2, "test/a.jsonl": LINES})
    with pytest.raises(riffle.RefusedError, match=r"the splits train \(train/a.jsonl\), test.*--split"):
        riffle.run(folder, tmp_path / "refused")
    choices = [(folder, {"split": "train"}), (folder, {"split": "all"}), (folder / "*/*.jsonl", {})]
    counts = [riffle.shuffle(source, tmp_path / str(n), **more).rows_out for n, (source, more) in enumerate(choices)]
    assert (counts, riffle.count(folder).TOTAL) == ([10, 15, 15], 15)
    write_bytes(folder / "more.jsonl", LINES)
    with pytest.raises(riffle.RefusedError, match=r"Cannot tell the split of .*more\.jsonl"):
        riffle.shuffle(folder, tmp_path / "refused", split="train")


@pytest.mark.parametrize(
    "text",
    [
        "3,Fees rise\n1,Bridge closed\n",
        "ham,ok\nspam,win\nham,later\n",
        "en,It rained all day.\nde,Es regnete den ganzen Tag.\n",
        "a,https://example.org/a\nb,https://example.org/b\n",
    ],
)
def test_a_table_without_a_header_is_refused_until_it_is_given_one(tmp_path, text):
    path, cells = write_bytes(tmp_path / "a.csv", text.encode()), list(csv.reader(text.splitlines()))
    with pytest.raises(riffle.DataError, match=r"no header.*--header"):
        riffle.load(path)
    assert list(riffle.load(path, header="label,text")) == [{"label": a, "text": b} for a, b in cells]
    assert list(riffle.load(path, header="none")) == [{"column1": a, "column2": b} for a, b in cells]
    assert list(riffle.load(path, header="first")) == list(csv.DictReader(text.splitlines()))


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_under_a_key_are_refused_until_it_is_named(tmp_path, out, indent):
    whole = {"version": 1.1, "meta": {"a": [1]}, "data": ROWS, "after": "]"}
    path = write_bytes(tmp_path / "a.json", json.dumps(whole, indent=indent).encode())
    with pytest.raises(riffle.DataError, match="5 rows under the key 'data'"):
        riffle.shuffle(path, out)
    assert list(riffle.load(path, rows_key="data")) == ROWS
    assert list(riffle.load(path, rows_key=".")) == [whole]
    with pytest.raises(riffle.DataError, match="no key 'rows', only 'version', 'meta', 'data'"):
        riffle.load(path, rows_key="rows")


@given(
    st.lists(st.text('ab ",', min_size=1).map("a{}b".format) | st.sampled_from(['"a b', '"a" b', "a\rb"]), max_size=6)
)
def test_a_tsv_that_was_joined_with_tabs_is_read_right_or_names_the_option(tmp_path_factory, texts):
    rows = [{"id": str(number), "text": text} for number, text in enumerate(texts)]
    data = "id\ttext\n" + "".join(f"{row['id']}\t{row['text']}\n" for row in rows)
    path = write_bytes(tmp_path_factory.mktemp("tsv") / "a.tsv", data.encode())
    assert forms.read(path)[0] == forms.read(path, quotes="text")[0] == rows


@given(st.lists(st.text('ab ",\t\n', min_size=1).map("a{}".format), max_size=6), st.sampled_from([0, 1]))
def test_a_tsv_that_was_quoted_is_read_right_or_names_the_option(tmp_path_factory, texts, quoting):
    rows, data = [{"id": str(number), "text": text} for number, text in enumerate(texts)], io.StringIO()
    csv.writer(data, delimiter="\t", quoting=quoting).writerows([["id", "text"], *map(dict.values, rows)])
    path = write_bytes(tmp_path_factory.mktemp("tsv") / "a.tsv", data.getvalue().encode())
    assert forms.read(path, quotes="csv")[0] == rows
    try:
        assert forms.read(path)[0] == rows
    except riffle.DataError as error:
        assert "--quotes csv" in str(error)


def test_ragged_rows_are_not_taken_for_a_header_below_a_title(tmp_path):
    with pytest.raises(riffle.DataError, match="line 3: a ragged row"):
        forms.read(write_bytes(tmp_path / "a.csv", b"id,body\n1,one\n2,a,text,b\n3,c,d,e\n"))


def chat(*contents, **more):
    return {"messages": [{"role": "user", "content": content} for content in contents] + [more] * bool(more)}


def test_chats_are_told_apart_by_all_of_their_messages(tmp_path, out):
    calls = [chat("Hi", role="assistant", tool_calls=[{"name": name, "arguments": {name: 1}}]) for name in "fg"]
    chats = [*(chat("Be brief.", f"Question {n}") for n in range(60)), *calls]
    write_jsonl(tmp_path / "in/a.jsonl", chats)
    write_parquet(tmp_path / "in/b.parquet", pa.Table.from_pylist(chats))
    assert riffle.dedup(tmp_path / "in", out, text_field="messages").rows_out == 62
    assert 10 < riffle.shuffle(out, tmp_path / "shards", holdout=0.5, text_field="messages").rows_held_out < 50


def test_a_job_that_rejects_every_record_fails_and_keeps_them(tmp_path, out):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": 1}, {"text": None}])
    with pytest.raises(riffle.RiffleError, match=r"No record of .* could be used"):
        riffle.annotate(source, out, on_error="skip")
    assert len(read_rows(out / "_rejected")) == 2 and not riffle.status(out).complete


def test_the_limit_on_a_record_holds_in_parquet(tmp_path, out):
    texts = pa.array([str(n) * 400_000 for n in range(5)]).dictionary_encode()
    assert riffle.shuffle(write_parquet(tmp_path / "a.parquet", {"text": texts}), out, max_record="1MB").rows_out == 5
    with pytest.raises(riffle.DataError, match="row 2: the record is over the limit of 1 MB"):
        riffle.load(write_parquet(tmp_path / "b.parquet", {"text": ["a", "b" * (2 << 20)]}), max_record="1MB")


def test_objects_with_many_rare_keys_keep_their_values(tmp_path, out):
    rows = [{"text": "a", "spans": [{f"k{(n + at) % 200}": n} for at in range(9)]} for n in range(400)]
    riffle.run(write_jsonl(tmp_path / "a.jsonl", rows), out, columns="text,spans")
    assert sorted(str(row["spans"]) for row in read_rows(out / "shuffled")) == sorted(str(r["spans"]) for r in rows)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("iso8859-2", "Zażył pięć tabletek, a później poszedł spać w środku dnia."),
        ("mac_roman", "Die Bäume blühen im Frühling, und die Vögel können schön singen."),
    ],
)
def test_a_rare_code_page_is_found_where_there_is_text_enough(tmp_path, encoding, text):
    write_bytes(tmp_path / "a.csv", ("id;text\n" + "".join(f"{n};{text}\n" for n in range(8))).encode(encoding))
    assert set(riffle.load(tmp_path / "a.csv")["text"]) == {text}


def test_documents_are_read_under_a_logs_name_and_beside_a_saved_dataset(tmp_path):
    pytest.importorskip("datasets").Dataset.from_dict({"text": ["saved"]}).save_to_disk(tmp_path / "in/saved")
    for name in ("saved/extra.jsonl", "chat.log", "_temporary/0/part-0.json"):
        write_jsonl(tmp_path / "in" / name, [{"text": name}])
    write_jsonl(tmp_path / "in/train.log", [{"loss": 1.5}])
    summary = riffle.shuffle(tmp_path / "in", tmp_path / "out")
    assert sorted(row["text"] for row in read_rows(tmp_path / "out")) == ["chat.log", "saved", "saved/extra.jsonl"]
    assert summary.ignored_examples == ["train.log"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "doc1\tHello world\ndoc2\tThe second.\n", "no header"),
        ("a.tsv", "Go.\tVa !\nThis is one.\tEn voici une.\n", "no header"),
        ("a.json", '{"info":{},"train":[{"text":"a"}],"test":[{"text":"b"}]}', "rows under the key 't"),
        ("a.json", '{"hits":{"hits":[{"text":"a"},{"text":"b"}]}}', "rows under the key 'hits.hits'"),
        ("a.json", '{"columns":["text"],"index":[0,1],"data":[["a page"],["another"]]}', "rows under the key 'data'"),
        ("_delta_log/0.json", '{"commitInfo":{}}', "a Delta table"),
        ("testset.jsonl", '{"text":"b"}', "has the splits"),
    ],
)
def test_what_would_give_wrong_rows_is_refused_by_its_cause(tmp_path, name, content, message):
    write_jsonl(tmp_path / "in/trainset.jsonl", [{"text": "a"}])
    write_bytes(tmp_path / "in" / name, content.encode())
    with pytest.raises(riffle.RiffleError, match=message):
        riffle.shuffle(tmp_path / "in", tmp_path / "out")


def test_a_tables_scores_are_numbers(tmp_path):
    write_bytes(tmp_path / "a.csv", b"text,lite_edu_score\na,4.5\nb,\n")
    categories = riffle.bucket(tmp_path / "a.csv", tmp_path / "out").categories
    assert (categories["High"], categories["Unscored"]) == (1, 1)


@pytest.mark.parametrize(
    ("table", "rows"), [("id,text\n1,a\nid,text\n2,text\n", 2), ("text\na\ntext\nb\n", 2), ("word\na\nword\n", 2)]
)
def test_the_header_of_a_table_that_was_appended_is_no_row(tmp_path, table, rows):
    (tmp_path / "a.csv").write_text(table)
    assert len(riffle.load(tmp_path / "a.csv", header="first")) == rows
