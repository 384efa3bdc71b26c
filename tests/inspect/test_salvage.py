"""Real Parquet files, damaged at known places."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import write_parquet

from riffle import DataError, RefusedError
from riffle.cli.printing.checks import describe_salvage
from riffle.formats.files.discovery import find_input
from riffle.formats.files.pieces import split
from riffle.formats.reader import PieceReader, View
from riffle.inspect.salvage import salvage

# Three row groups of 100 rows, each column in pages of 10.
PAGED = {"row_group_size": 100, "data_page_size": 1, "write_batch_size": 10, "use_dictionary": False}
META = pa.struct([pa.field("url", pa.string(), nullable=False), ("lang", pa.string())])
SCHEMA = pa.schema(
    [
        pa.field("id", pa.int64(), nullable=False),
        ("text", pa.string()),
        ("meta", META),
        ("tags", pa.list_(pa.string())),
    ],
    metadata={"made by": "a test"},
)
ID, TEXT, URL, LANG, TAGS = range(5)


def make_rows():
    return [
        {
            "id": i,
            "text": f"text {i:03} é",
            "meta": None if i % 10 == 9 else {"url": f"url {i:03}", "lang": f"lang {i % 3}"},
            "tags": [f"tag {i:03}"],
        }
        for i in range(300)
    ]


@pytest.fixture
def write(tmp_path):
    def write(**options):
        options = PAGED | {"compression": "none", "write_page_checksum": True, "write_statistics": False} | options
        return write_parquet(tmp_path / "a.parquet", pa.Table.from_pylist(make_rows(), SCHEMA), **options)

    return write


def overwrite(path, at, data):
    """`at` is an offset, or the bytes that stand there."""
    content = bytearray(path.read_bytes())
    at = content.index(at) if isinstance(at, bytes) else at
    content[at : at + len(data)] = data
    path.write_bytes(content)


def span(path, group, leaf):
    chunk = pq.read_metadata(path).row_group(group).column(leaf)
    return chunk.dictionary_page_offset or chunk.data_page_offset, chunk.total_compressed_size


def wipe(path, group, leaf):
    start, size = span(path, group, leaf)
    overwrite(path, start, bytes(size))


def losses(summary):
    return [(d["column"], d["first_row"], d["rows"]) for group in summary["row_groups"] for d in group["damage"]]


def without(column, rows):
    return [row | {column: None} if row["id"] in rows else row for row in make_rows()]


def read(path):
    return pq.read_table(path, page_checksum_verification=True).to_pylist()


@pytest.mark.parametrize("version", ["1.0", "2.0"])
def test_one_changed_byte_costs_one_page_and_the_original_is_untouched(write, out, version):
    path = write(data_page_version=version)
    overwrite(path, b"text 134", b"X")
    before = path.read_bytes(), path.stat().st_mtime_ns
    summary = salvage(path, out)
    assert losses(summary) == [("text", 130, 10)]
    assert read(out) == without("text", range(130, 140))
    assert (summary["ok"], summary["rows_out"], summary["rows_lost"], summary["values_lost"]) == (True, 300, 0, 10)
    assert pq.read_schema(out).equals(pq.read_schema(path)) and pq.read_schema(out).metadata == SCHEMA.metadata
    assert (path.read_bytes(), path.stat().st_mtime_ns) == before
    assert json.loads(json.dumps(summary)) == summary
    printed = describe_salvage(summary)
    assert "Row group 0, rows 0 to 99: OK" in printed and "  text, rows 130 to 139: " in printed
    assert "no page checksums" not in printed


def test_the_pages_after_a_damaged_header_keep_their_rows(write, out):
    path = write(write_page_checksum=False)
    end_of_page = path.read_bytes().index("text 129 é".encode()) + len("text 129 é".encode())
    overwrite(path, end_of_page, b"\xff" * 8)
    summary = salvage(path, out)
    assert losses(summary) == [("text", 130, 10)]
    assert read(out) == without("text", range(130, 140))
    assert "no page checksums" in describe_salvage(summary)


def test_a_damaged_dictionary_costs_only_the_pages_that_use_it(write, out):
    path = write(use_dictionary=True, dictionary_pagesize_limit=350)
    overwrite(path, b"text 105", b"X")
    ((column, first, rows),) = losses(salvage(path, out))
    assert (column, first) == ("text", 100) and 10 <= rows < 100
    assert read(out) == without("text", range(100, 100 + rows))


def test_invalid_text_costs_only_its_value(write, out):
    path = write(write_page_checksum=False)
    overwrite(path, b"text 007", b"\xff")
    overwrite(path, b"tag 250", b"\xff")
    assert losses(salvage(path, out)) == [("text", 7, 1), ("tags", 250, 1)]
    expected = without("text", [7])
    expected[250]["tags"] = None
    assert read(out) == expected


def test_a_field_of_a_struct_is_lost_alone_and_required_fields_become_nullable(write, out):
    path = write(compression="zstd")
    wipe(path, 0, ID)
    wipe(path, 2, URL)
    assert losses(salvage(path, out)) == [("id", 0, 100), ("meta.url", 200, 100)]
    expected = without("id", range(100))
    for row in expected[200:]:
        row["meta"] = row["meta"] and row["meta"] | {"url": None}
    assert read(out) == expected


def test_a_list_is_kept_up_to_the_damage(write, out):
    path = write()
    overwrite(path, b"tag 165", b"X")
    # Only the next page would show that row 159 has no more items.
    ((column, first, rows),) = losses(salvage(path, out))
    assert column == "tags" and first in (159, 160) and first + rows == 200
    assert read(out) == without("tags", range(first, 200))


def test_a_page_that_arrow_would_skip_moves_no_value(write, out):
    path = write()
    for leaf in (TEXT, TAGS):
        overwrite(path, span(path, 0, leaf)[0], b"\x15\x7e")
    assert losses(salvage(path, out)) == [("text", 0, 10), ("tags", 0, 100)]
    assert [row["text"] for row in read(out)] == [row["text"] for row in without("text", range(10))]


def test_rows_without_any_value_are_dropped(write, out, monkeypatch):
    monkeypatch.setattr("riffle.inspect.salvage.recover._TABLE_BYTES", 300)
    path = write()
    for leaf in (ID, URL, LANG, TAGS):
        wipe(path, 1, leaf)
    overwrite(path, b"text 150", b"X")
    summary = salvage(path, out)
    assert summary["row_groups"][1]["dropped"] == [{"first_row": 150, "rows": 10}]
    assert (summary["rows_out"], summary["rows_lost"], summary["values_lost"]) == (290, 10, 4 * 90)
    assert [row["text"] for row in read(out)] == [r["text"] for r in make_rows() if r["id"] not in range(150, 160)]
    assert pq.read_metadata(out).num_row_groups > 6


def test_without_drop_bad_columns_the_row_group_goes(write, out):
    path = write()
    overwrite(path, b"text 134", b"X")
    summary = salvage(path, out, drop_bad_columns=False)
    assert (summary["rows_out"], summary["rows_lost"], summary["values_lost"]) == (200, 100, 0)
    assert read(out) == make_rows()[:100] + make_rows()[200:]
    assert "Dropped: rows 100 to 199." in describe_salvage(summary)


def test_nothing_is_written_without_an_output_or_without_a_row(write, out, tmp_path):
    path = write()
    assert (salvage(path)["ok"], salvage(path)["verdict"]) == (True, "sound")
    for group in range(3):
        wipe(path, group, TEXT)
    assert (salvage(path)["ok"], salvage(path)["verdict"]) == (False, "damaged")
    assert not salvage(path, out, drop_bad_columns=False)["ok"]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("damage", "diagnosis"),
    [
        (lambda data: data[: len(data) // 2], "It has no footer: it ends after"),
        (lambda data: data[:-200] + b"\xff" * 192 + data[-8:], "Its footer is damaged"),
        (lambda data: b"", "It has no bytes"),
        (lambda data: b'{"text": "JSON"}\n', "neither the start nor the footer"),
    ],
)
def test_a_file_without_a_footer_gets_that_diagnosis(write, out, damage, diagnosis):
    path = write()
    path.write_bytes(damage(path.read_bytes()))
    summary = salvage(path, out)
    assert (summary["ok"], summary["verdict"], out.exists()) == (False, "no footer", False)
    assert diagnosis in describe_salvage(summary)


def test_a_footer_entry_on_which_arrow_would_abort_costs_its_column(write, out):
    path = write(write_statistics=True)
    overwrite(path, b"%\x02\x18\x04text", b"%\0")  # Required, though its statistics count nulls.
    assert losses(salvage(path, out)) == [("text", first, 100) for first in (0, 100, 200)]
    assert read(out) == without("text", range(300))
    with pytest.raises(DataError, match="rows 1 to 100: a damaged row group"):
        list(PieceReader(*split(find_input(path).files)).batches(View(columns=["text"])))


def test_an_output_that_exists_is_refused(write, tmp_path):
    path = write()
    (tmp_path / "dangling").symlink_to("nowhere")
    for output in (path, tmp_path / "dangling"):
        with pytest.raises(RefusedError, match="exists"):
            salvage(path, output)
    with pytest.raises(RefusedError, match="is not a file"):
        salvage(tmp_path)


def test_whatever_is_damaged_each_value_is_right_or_reported(write, tmp_path):
    path, rng = write(compression="snappy", use_dictionary=["meta.lang"]), random.Random(0)
    sound, end = path.read_bytes(), sum(span(path, 2, TAGS))
    for trial in range(40):
        path.write_bytes(sound)
        for _ in range(3):
            overwrite(path, rng.randrange(4, end - 64), rng.randbytes(rng.choice([1, 8, 64])))
        output = tmp_path / f"{trial}.parquet"
        expected = pa.Table.from_pylist(make_rows(), SCHEMA).flatten().to_pydict()
        for column, first, rows in losses(salvage(path, output)):
            expected[column][first : first + rows] = [None] * rows
        assert pq.read_table(output).flatten().to_pydict() == expected


def test_the_files_of_other_writers_are_sound_and_copied_exactly(shared, tmp_path):
    for path in sorted((shared / "parquet").glob("*.parquet")):
        summary = salvage(path, tmp_path / path.name)
        assert summary["verdict"] == "sound", path
        if path.name == "int96_from_spark.parquet":  # Arrow misreads it, so test_values.py has its values.
            continue
        files = (pq.ParquetFile(p, coerce_int96_timestamp_unit="us") for p in (path, tmp_path / path.name))
        original, copy = (file.read() for file in files)
        assert copy.schema.equals(original.schema), path
        # As text, NaN equals NaN.
        assert copy.equals(original) or str(copy.to_pydict()) == str(original.to_pydict()), path


def test_a_real_file_with_a_zeroed_block(shared, tmp_path, out):
    table = pq.read_table(max((shared / "web/fineweb").rglob("*.parquet"), key=lambda path: path.stat().st_size))
    path = write_parquet(tmp_path / "a.parquet", table, compression="zstd", **PAGED)
    start, size = span(path, 0, table.column_names.index("text"))
    overwrite(path, start + size * 9 // 10, bytes(4096))
    found = losses(salvage(path, out))
    lost = {row for _, first, rows in found for row in range(first, first + rows)}
    assert {column for column, _, _ in found} == {"text"} and len(lost) < table.num_rows // 4
    assert read(out) == [row | {"text": None} if i in lost else row for i, row in enumerate(table.to_pylist())]
