"""Finding, splitting and reading input, and what happens when it is bad."""

import bz2
import gzip
import json
import lzma
import random
import re
from itertools import pairwise

import pyarrow as pa
import pytest
from helpers import cli, data_files, make_rows, multiset, read_lines, read_rows, write_bytes, write_jsonl, write_parquet
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle
from riffle.formats.discovery import find_input
from riffle.formats.pieces import Piece
from riffle.formats.reader import PieceReader

ROWS = [{"text": f"page {i} é\u2028\x85", "id": i} for i in range(40)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def cut_into(path, cuts):
    (file,) = find_input(path).files
    edges = sorted({0, file.size, *(cut % (file.size + 1) for cut in cuts)})
    return [Piece(file, index, start, end) for index, (start, end) in enumerate(pairwise(edges))]


FORMS = {
    "a.jsonl": CLEAN,
    "no-last-newline.jsonl": CLEAN[:-1],
    "windows.jsonl": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "blank-lines.ndjson": b"\n" + CLEAN.replace(b"\n", b" \n\t\n"),
    "members.json.gz": gzip.compress(CLEAN[:100]) + gzip.compress(CLEAN[100:]),
    "frames.jsonl.zst": zstd(CLEAN[:100]) + zstd(CLEAN[100:]),
    "UPPER.JSONL.ZSTD": zstd(CLEAN),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "really-gzip.jsonl": gzip.compress(CLEAN),
    "really-plain.jsonl.gz": CLEAN,
    "odd [name] é $x.json": CLEAN,
}


def test_every_form_of_jsonl_gives_the_same_rows(tmp_path):
    (tmp_path / "in").mkdir()
    for name, data in {**FORMS, "empty.jsonl": b"", "empty.jsonl.gz": gzip.compress(b"")}.items():
        (tmp_path / "in" / name).write_bytes(data)
    riffle.annotate(tmp_path / "in", tmp_path / "annotated")
    for name in FORMS:
        assert multiset(read_rows(tmp_path / "annotated" / name)) == multiset(ROWS), name
    riffle.shuffle(tmp_path / "in", tmp_path / "shards")
    assert sorted(read_lines(tmp_path / "shards/part-000000.jsonl")) == sorted(CLEAN.split(b"\n")[:-1] * len(FORMS))


@settings(max_examples=200)
@given(st.lists(st.integers(-1, 30)), st.lists(st.integers(0, 2000)), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_any_split_of_jsonl_gives_each_line_once(tmp_path_factory, lengths, cuts, newline, ended):
    lines = ["" if length < 0 else json.dumps({"i": i, "t": "x" * length}) for i, length in enumerate(lengths)]
    path = write_bytes(tmp_path_factory.mktemp("split") / "a.jsonl", (newline.join(lines) + newline * ended).encode())
    read = b"".join(bytes(data) for piece in cut_into(path, cuts) for data, _ in PieceReader(piece).json_lines())
    assert read.decode().splitlines() == list(filter(None, lines))


@given(st.integers(0, 60), st.integers(1, 20), st.lists(st.integers(0, 20_000)))
def test_any_split_of_parquet_gives_each_row_once(tmp_path_factory, rows, group, cuts):
    table = {"i": pa.array(range(rows), pa.int64())}
    path = write_parquet(tmp_path_factory.mktemp("split") / "a.parquet", table, row_group_size=group)
    batches = (batch for piece in cut_into(path, cuts) for batch in PieceReader(piece).batches())
    assert [i for batch in batches for i in batch.rows["i"].to_pylist()] == list(range(rows))


@settings(max_examples=600)
@given(
    st.integers(0, 10**6), st.lists(st.sampled_from(list(b'{}[]",:\\ \n1-.etn\x00\xff')), max_size=2), st.integers(0, 2)
)
def test_damaged_jsonl_is_judged_as_the_standard_library_judges_it(tmp_path_factory, place, inserted, removed):
    # The first 40 lines give the schema, so that the damage meets the fast parser.
    line = b'{"t":"a\\nb","n":-12,"f":1.5e3,"m":{"l":[true,null]}}\n'
    place %= 2 * len(line)
    data = line * 40 + (line * 2)[:place] + bytes(inserted) + (line * 2)[place + removed :]
    (piece,) = cut_into(write_bytes(tmp_path_factory.mktemp("damage") / "a.jsonl", data), [])
    try:
        expected = [json.loads(text.decode()) for text in data.split(b"\n") if text.strip(b" ")]
    except ValueError:
        expected = [None]
    if all(isinstance(row, dict) for row in expected):
        assert PieceReader(piece).count()[0] == len(expected)
        assert multiset(json.loads(line) for b in PieceReader(piece).batches() for line in encoded(b)) == multiset(
            expected
        )
    else:
        for read in (PieceReader.count, lambda reader: list(reader.batches())):
            with pytest.raises(riffle.DataError, match=r"line 4[1-4]"):
                read(PieceReader(piece))


def encoded(batch):
    from riffle.formats.json_encode import encode_rows

    return encode_rows(batch.rows).to_pylist()


def test_a_large_file_is_split_and_a_late_bad_line_keeps_the_work_before_it(tmp_path, out):
    rows = make_rows(12_000, random.Random(1), repeats=15)
    rows[5]["text"] = "long " * 1_500_000
    source = write_jsonl(tmp_path / "large.jsonl", rows)
    clean = source.read_bytes()
    source.write_bytes(clean + b"\n{oops\n")
    with pytest.raises(riffle.DataError, match=r"large\.jsonl, line 12002: not valid JSON"):
        riffle.annotate(source, out, workers=1)
    source.write_bytes(clean)
    summary = riffle.annotate(source, out)
    assert summary.units_run == 1
    assert summary.units_reused >= 2
    assert [(row["id"], row["text"]) for row in read_rows(out)] == [(row["id"], row["text"]) for row in rows]


BAD_LINES = {
    b'{"text": "cut': "not valid JSON",
    b'{"text": "a"} {"text": "b"}': "not valid JSON",
    b'{"text": "a", "m": {}\n, "b": {}}': "not valid JSON",
    b"[1, 2]": "expected a JSON object, found an array",
    b'{"text": "caf\xe9"}': "not valid UTF-8",
    b"<html>": "not valid JSON",
    b'{"a":' * 5000 + b"1" + b"}" * 5000: "nested more than 200",
}


@pytest.mark.parametrize("stage", [riffle.annotate, riffle.shuffle])
@pytest.mark.parametrize("line", BAD_LINES, ids=lambda line: str(line[:20]))
def test_a_bad_line_is_named(tmp_path, out, stage, line):
    source = write_bytes(tmp_path / "bad.jsonl.gz", CLEAN + b"\n" + line + b"\n" + CLEAN)
    with pytest.raises(riffle.DataError, match=rf"bad\.jsonl\.gz, line 42: {BAD_LINES[line]}"):
        stage(source, out)
    assert not data_files(out)


@pytest.mark.parametrize("stage", [riffle.annotate, riffle.shuffle])
@pytest.mark.parametrize("name", ["members.json.gz", "frames.jsonl.zst", "a.jsonl.bz2", "a.jsonl.xz", "a.parquet"])
def test_a_cut_file_is_never_done(tmp_path, out, stage, name):
    source = tmp_path / name
    whole = FORMS.get(name) or write_parquet(source, pa.Table.from_pylist(ROWS)).read_bytes()
    for size in (len(whole) - 1, len(whole) - 30, 10):
        source.write_bytes(whole[:size])
        with pytest.raises(riffle.DataError, match=re.escape(name)):
            stage(source, out)


def test_an_empty_parquet_file_is_an_error_not_zero_rows(tmp_path):
    with pytest.raises(riffle.DataError, match="not a whole, valid Parquet file"):
        riffle.count(write_bytes(tmp_path / "a.parquet", b""))


def test_invalid_utf8_in_parquet_is_named(tmp_path, out):
    source = write_parquet(tmp_path / "a.parquet", {"text": pa.array([b"ok", b"\xff"]).view(pa.string())})
    with pytest.raises(riffle.DataError, match="row 2: column 'text' holds invalid UTF-8"):
        riffle.shuffle(source, out)


def test_a_bad_line_exits_with_one_and_the_rerun_keeps_finished_work(corpus, out):
    write_bytes(corpus / "z.jsonl", b'{"text": "fine"}\nnope\n')
    assert "z.jsonl, line 2" in cli("run", corpus, out, status=1).stderr
    write_jsonl(corpus / "z.jsonl", [{"text": "fine"}])
    annotated = json.loads(cli("run", corpus, out, "--json").stdout)["stages"]["annotate"]
    assert (annotated["units_reused"], annotated["units_run"], annotated["rows_out"]) == (3, 1, 301)


def test_a_search_passes_over_what_is_not_data_and_reports_other_types(tmp_path):
    for name in ["b/2.jsonl", "a.jsonl", "a.jsonl.gz", ".hidden.jsonl", "_rejected/x.jsonl", "document_counts.json"]:
        write_jsonl(tmp_path / name, ROWS)
    for name in ["README.md", "_SUCCESS", "b/crawl.warc"]:
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    found = find_input(tmp_path)
    assert [file.name for file in found.files] == ["a.jsonl", "a.jsonl.gz", "b/2.jsonl"]
    assert found.ignored == ["b/crawl.warc"]
    assert [file.name for file in find_input(tmp_path / "**/*.jsonl").files] == ["a.jsonl", "b/2.jsonl"]
    assert [file.name for file in find_input(tmp_path / "_rejected").files] == ["x.jsonl"]


def test_a_hidden_file_that_is_pointed_at_reaches_the_shards(tmp_path, out):
    assert riffle.run(write_jsonl(tmp_path / ".a.jsonl", ROWS), out).rows_out == len(ROWS)


def test_input_without_data_is_refused(tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/notes.txt").touch()
    for source, message in [("in", r"no data files.*notes\.txt"), ("absent", "does not exist"), ("*.gz", "no data")]:
        with pytest.raises(riffle.RefusedError, match=message):
            riffle.run(tmp_path / source, out)
    assert not out.exists()


def test_count_gives_rows_for_each_subfolder(corpus):
    write_parquet(corpus / "tables/x/a.parquet", {"a": [1, 2]})
    (corpus / "empty").mkdir()
    assert cli("count", corpus).stdout == ".\t200\ndeep\t100\nempty\t0\ntables\t2\nTOTAL\t302\n"
