"""Finding, splitting and reading ordinary input, however it was saved."""

import csv
import gzip
import json
import random
from datetime import date
from itertools import pairwise

import forms
import pyarrow as pa
import pytest
from forms import CLEAN, FORMS, JSONL_FORMS, ROWS
from helpers import cli, make_rows, multiset, read_lines, read_rows, write_bytes, write_jsonl, write_parquet
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle
from riffle.formats.files.discovery import find_input
from riffle.formats.files.pieces import Piece, split
from riffle.formats.jsonl import arrays as json_records
from riffle.formats.reader import PieceReader, View


def cut_into(path, cuts):
    (file,) = find_input(path).files
    edges = sorted({0, file.size, *(cut % (file.size + 1) for cut in cuts)})
    return [Piece(file, index, start, end) for index, (start, end) in enumerate(pairwise(edges))]


@pytest.mark.parametrize("name", FORMS)
def test_every_form_loads_as_the_clean_file_does(tmp_path, cache, name):
    path = forms.write(tmp_path / "in", {name: FORMS[name]}) / name
    assert list(riffle.load(path.parent)) == ROWS
    assert forms.read(path, skip=True) == (ROWS, [])


def test_every_form_passes_through_run(tmp_path, out):
    empty = {"empty.jsonl": b"", "empty.jsonl.gz": gzip.compress(b""), "empty.csv": b"", "empty.json": b"[ ]"}
    summary = riffle.run(forms.write(tmp_path / "in", FORMS | empty), out)
    for name in FORMS:
        assert multiset(read_rows(out / "annotated" / name)) == multiset(ROWS), name
    assert multiset(read_rows(out / "shuffled")) == multiset(ROWS * len(FORMS))
    assert summary.repairs == {"title_lines": 4, "repeated_headers": 1, "tables_read_as_cp1252": 1}


def test_jsonl_that_is_only_shuffled_keeps_its_bytes(tmp_path, out):
    odd = '{"text":"a\u2028b\x85c\\f\\u0000",\t"n": 1.50, "x": NaN, "s": "\\ud83d"}\n'.encode()
    riffle.shuffle(forms.write(tmp_path / "in", JSONL_FORMS | {"odd.jsonl": odd}), out)
    assert sorted(read_lines(out / "part-000000.jsonl")) == sorted((CLEAN * len(JSONL_FORMS) + odd).split(b"\n")[:-1])


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(-1, 30), st.sampled_from(["\n", "\r\n", "\r"]))),
    st.lists(st.integers(0, 2000)),
    st.booleans(),
)
def test_any_split_of_jsonl_gives_each_line_once_with_its_number(tmp_path_factory, lines, cuts, ended):
    text = "".join(
        ("" if size < 0 else json.dumps({"i": i, "t": "x" * size})) + end for i, (size, end) in enumerate(lines)
    )
    path = write_bytes(tmp_path_factory.mktemp("split") / "a.jsonl", (text if ended else text.rstrip()).encode())
    batches = [lines for piece in cut_into(path, cuts) for lines in PieceReader(piece).lines(40)]
    read = [(lines.error(row, "").place, bytes(line).decode()) for lines in batches for row, line in enumerate(lines)]
    assert read == [(f"line {number}", line + "\n") for number, line in enumerate(text.splitlines(), 1) if line]


@given(st.integers(0, 60), st.integers(1, 20), st.lists(st.integers(0, 20_000)))
def test_any_split_of_parquet_gives_each_row_once(tmp_path_factory, rows, group, cuts):
    table = {"i": pa.array(range(rows), pa.int64())}
    path = write_parquet(tmp_path_factory.mktemp("split") / "a.parquet", table, row_group_size=group)
    batches = (batch for piece in cut_into(path, cuts) for batch in PieceReader(piece).batches())
    assert [i for batch in batches for i in batch.rows["i"].to_pylist()] == list(range(rows))


TRICKY = st.text('{}[]",\\ \né', max_size=6)
OBJECTS = st.dictionaries(
    TRICKY, TRICKY | st.lists(st.dictionaries(TRICKY, TRICKY, max_size=2), max_size=2), max_size=3
)


@given(st.lists(OBJECTS, max_size=4), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 9))
def test_json_that_spans_lines_is_read_however_it_falls_into_reads(tmp_path_factory, rows, indent, is_array, size):
    rows = [{"first": ""}, *rows]
    text = json.dumps(rows, indent=indent) if is_array else "\n".join(json.dumps(row, indent=indent) for row in rows)
    (piece,) = cut_into(write_bytes(tmp_path_factory.mktemp("tall") / "a.json", text.encode()), [])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_READ_BYTES", size)
        assert [json.loads(bytes(line)) for lines in PieceReader(piece).lines() for line in lines] == rows


@pytest.mark.parametrize(
    "text",
    [
        "name,text\nbob,hello\nann,there\n",
        "First name,The text\nbob,hello\n\nann,there\n",
        ",text\n0,hello\n1,there\n",
        ",text\nfirst,hello\nsecond,there\n",
        ",page text,lang\nfirst,hello,en\nsecond,there,fr\n",
        "Doc ID,,Body\na,b,hello\nc,d,there\n",
        "Doc ID,Type\r\r\nfirst,text\r\r\nsecond,image\r\r\n",
        'Body\n"A table:\nid,text\n1,a\n2,b\nends"\n',
        'text\n"a,b"\n"c,d"\n',
        "Review\nfine\ngood\n",
        "text,label\nhello,\nthere,good\nmore,bad\n",
    ],
)
def test_a_header_is_not_taken_for_a_title(tmp_path, text):
    expected = list(csv.DictReader(text.splitlines(keepends=True)))
    assert forms.read(write_bytes(tmp_path / "a.csv", text.encode()))[0] == expected


@pytest.mark.parametrize("title", ["", "Crawl of May\r\n", "# Made by Ann, in May, by hand\r\n"])
@pytest.mark.parametrize("other", ["", "#", "2024", "Is it good?", "Price, net, in EUR"])
@pytest.mark.parametrize("text", ["short", "a line\n" * 100])
def test_a_header_that_names_the_text_is_found_whatever_else_it_names(tmp_path, title, other, text):
    rows = [{other: "1,5", "Text": text, "lang": "en"}] * 3
    assert forms.read(write_bytes(tmp_path / "a.csv", (title + forms.table(rows, delimiter=";")).encode()))[0] == rows


def test_rows_below_a_title_that_is_in_doubt_are_not_read_as_one_column(tmp_path):
    with pytest.raises(riffle.DataError, match=r"line 2: a ragged row.*the header comes first"):
        forms.read(write_bytes(tmp_path / "a.csv", b"Crawl of May\n2023;2024\n1;2\n3;4\n"))


def test_tsv_that_was_written_without_quoting_keeps_its_quotes(tmp_path):
    texts = ['a 5" disk', '"Yes," she said', '"Whole"', '"Never closed', "plain", '""']
    rows = [{"text": text, "id": str(number)} for number, text in enumerate(texts)]
    bare = "text\tid\r\n" + "".join("\t".join(row.values()) + "\r\n" for row in rows)
    for text in (bare, forms.table(rows, delimiter="\t")):
        assert forms.read(write_bytes(tmp_path / "a.tsv", text.encode()))[0] == rows


def test_dates_that_python_cannot_hold_load_as_text(tmp_path, cache):
    days = pa.array([0, 3_000_000, None], pa.date32())
    path = write_parquet(tmp_path / "a.parquet", {"day": days})
    assert [row["day"] for row in riffle.load(path)] == [date(1970, 1, 1), "10183-09-21", None]


def test_a_dotted_text_field_may_be_a_key_in_one_row_and_a_path_in_the_next(tmp_path, out):
    riffle.annotate(
        write_jsonl(tmp_path / "a.jsonl", [{"a.b": "one"}, {"a": {"b": "two words"}}]), out, text_field="a.b"
    )
    assert [row["word_count"] for row in read_rows(out)] == [1, 2]


@pytest.mark.parametrize(("encoding", "text"), [("cp1251", "Привет, мир"), ("shift_jis", "表示するポイント")])
def test_a_code_page_is_detected_or_given_and_recorded(tmp_path, out, encoding, text):
    rows = [{"id": "1", "text": text}]
    files = {"a.csv": forms.table(rows).encode(encoding), "b.csv": forms.table(rows).encode()}
    riffle.shuffle(forms.write(tmp_path / "in", files), out)
    assert read_rows(out) == rows * 2
    riffle.shuffle(tmp_path / "in", out, encoding=encoding, update=True)
    assert read_rows(out) == rows * 2
    with pytest.raises(riffle.RefusedError, match="--encoding was"):
        riffle.shuffle(tmp_path / "in", out, encoding="cp1250")


@pytest.mark.parametrize(
    ("field", "rows"),
    [
        ("text", [{"Text": "a b"}, {"Text": "c"}]),
        ("text", [{" text ": "a b"}, {"text": "c"}]),
        ("text", [{"text": "a b", "Text": "no"}, {"text": "c", "Text": "no no no"}]),
        ("page.body", [{"Page": {"Body": "a b"}}, {"Page": {"Body": "c"}}]),
    ],
)
def test_the_text_is_found_as_people_name_it(tmp_path, out, field, rows):
    riffle.annotate(write_jsonl(tmp_path / "a.jsonl", rows), out, text_field=field)
    assert [row["word_count"] for row in read_rows(out)] == [2, 1]
    assert multiset(read_rows(out)) == multiset(rows)


def test_two_fields_that_could_be_the_text_are_not_guessed_between(tmp_path, out):
    with pytest.raises(riffle.DataError, match=r"line 1: several fields that could be 'text'"):
        riffle.annotate(write_jsonl(tmp_path / "a.jsonl", [{"Text": "a", "TEXT": "b"}]), out)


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


def test_a_search_passes_over_what_is_not_data_and_reports_other_types(tmp_path):
    for name in ["b/2.jsonl", "a.jsonl", "a.jsonl.gz", ".hidden.jsonl", "_rejected/x.jsonl", "document_counts.json"]:
        write_jsonl(tmp_path / name, ROWS)
    for name in ["README.md", "_SUCCESS", "b/crawl.wat", "LICENSE"]:
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    found = find_input(tmp_path)
    assert [file.name for file in found.files] == ["a.jsonl", "a.jsonl.gz", "b/2.jsonl"]
    assert found.ignored == ["LICENSE", "b/crawl.wat"]
    assert [file.name for file in find_input(tmp_path / "**/*.jsonl").files] == ["a.jsonl", "b/2.jsonl"]
    assert [file.name for file in find_input(tmp_path / "_rejected").files] == ["x.jsonl"]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({"exclude": "old"}, ["a.jsonl", "new/b.jsonl"]),
        ({"exclude": ["b.jsonl", "a.*"]}, ["old/c.json"]),
        ({"include": "**/*.jsonl", "exclude": "new/*"}, ["a.jsonl", "old/b.jsonl"]),
        ({"include": "*.log"}, ["new/d.log"]),
        ({"include": "new"}, ["new/b.jsonl"]),
    ],
)
def test_include_and_exclude_choose_the_files(tmp_path, out, options, names):
    for name in ["a.jsonl", "new/b.jsonl", "new/d.log", "old/b.jsonl", "old/c.json"]:
        write_jsonl(tmp_path / "in" / name, [{"name": name}])
    riffle.shuffle(tmp_path / "in", out, **options)
    assert sorted(row["name"] for row in read_rows(out)) == names


@pytest.mark.parametrize("stage", [riffle.run, riffle.shuffle])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_stray_file_of_statistics_is_named_with_the_option_that_leaves_it_out(corpus, out, stage, indent):
    (corpus / "stats.json").write_text(json.dumps({"documents": 300, "id": "may"}, indent=indent))
    (corpus / "one-page.json").write_text(json.dumps({"text": "a page of its own"}, indent=indent))
    with pytest.raises(riffle.DataError, match=r"stats\.json.*--exclude.*--include"):
        stage(corpus, out)
    assert stage(corpus, out, exclude="stats.json").rows_out == 301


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


def test_a_column_that_only_a_folder_names_can_be_read_alone(tmp_path):
    forms.write(tmp_path, {"lang=en/a.parquet": forms.parquet()})
    (batch,) = PieceReader(*split(find_input(tmp_path).files)).batches(View(columns=["lang"]))
    assert batch.rows["lang"].to_pylist() == ["en"] * len(forms.ROWS)
