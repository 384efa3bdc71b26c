"""Values reach the shards unchanged, and Parquet's other types get their documented spelling."""

import csv
import datetime as dt
import json
import math
import struct
import uuid
from collections import Counter
from decimal import Decimal
from itertools import cycle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import (
    EXAMPLE_TEXTS,
    data_files,
    multiset,
    normalized,
    read_jsonl,
    read_rows,
    write_bytes,
    write_jsonl,
    write_parquet,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import riffle
from riffle.formats.files.discovery import find_input
from riffle.formats.files.pieces import split
from riffle.formats.jsonl.encode import encode_rows
from riffle.formats.jsonl.parse import JsonParser
from riffle.formats.parquet import write as parquet_write
from riffle.formats.reader import PieceReader
from riffle.storage.atomic import PendingFile

KEYS = st.sampled_from(["a", "b", "c", "", "é\n", "a.b"])
SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-5, 5),
    st.sampled_from([2**53 + 1, 2**63 - 1, 2**64 - 1, -(10**30), 2.5, 1e300, "2024-01-02", "null"]),
    st.floats(allow_nan=False, allow_infinity=False),
    st.text(max_size=40),
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=6
)


def lines_of(batch):
    return [json.loads(line) for line in encode_rows(batch).to_pylist()]


def exact(rows):
    """Unlike `==`, this tells true from 1."""
    return json.dumps(normalized(rows), sort_keys=True)


@settings(max_examples=400)
@given(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), min_size=1, max_size=8), st.integers(1, 80), st.booleans())
def test_any_records_survive_parquet_however_they_fall_into_batches(tmp_path_factory, rows, batch_bytes, segments):
    folder = tmp_path_factory.mktemp("drift")
    rows = [{"text": "", **row} for row in rows]
    source = write_jsonl(folder / "rows.jsonl", rows)
    writer = parquet_write.PartWriter(lambda: PendingFile(folder / "part.parquet", durable=False), {})
    parser = JsonParser(Counter())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet_write, "ROW_GROUP_BYTES", 1 if segments else 1 << 20)
        for lines in PieceReader(*split(find_input(source).files)).lines(batch_bytes):
            for batch, _ in parser.parse(lines):
                writer.write(batch)
        writer.finish().replace()
    (piece,) = split(find_input(folder / "part.parquet").files)
    assert exact([row for batch in PieceReader(piece).batches() for row in lines_of(batch.rows)]) == exact(rows)


def test_awkward_values_come_out_of_run_as_they_went_in(tmp_path, out):
    rows = [
        {"text": "a", "day": "2024-01-02", "big": 2**64 - 1, "id": 1, "tags": [], "m": {}, "f": 0.1, "n": 2**53 + 1},
        {"text": 'b\u2028\x00\x7f"\\', "day": "2024-01-02T03:04:05Z", "big": 10**40, "id": "x", "tags": [1], "n": None},
        {"text": "", "m": {"deep": {"list": [{"k": [1, "a", None]}]}}, "f": 2**53 + 1, "flag": True, "id": [1]},
        {"text": "d", "flag": 1, "keys\x00": {"\x00": 1}, "nested": json.loads('{"a":' * 150 + "1" + "}" * 150)},
    ]
    write_jsonl(tmp_path / "in/rows.jsonl", rows)
    riffle.run(tmp_path / "in", out)
    assert multiset(read_rows(out / "shuffled")) == multiset(rows)


def test_a_change_of_type_late_in_a_large_file_loses_nothing(tmp_path, out):
    rows = [{"text": "word " * 400, "id": 2**53 + i, "late": None, "meta": {"n": i}} for i in range(12_000)]
    rows[-2] |= {"id": 0.5, "late": {"a": [1]}, "new": "key", "meta": {"n": "many", "more": 1}}
    write_jsonl(tmp_path / "in/rows.jsonl", rows)
    riffle.run(tmp_path / "in", out)
    assert len(data_files(out / "annotated")) == 1
    assert multiset(read_rows(out / "shuffled")) == multiset(rows)


def test_objects_with_other_keys_in_every_row_do_not_widen_the_schema(tmp_path, out):
    rows = [{"text": "t", "counts": {f"word{i}": i}} for i in range(20_000)]
    riffle.run(write_jsonl(tmp_path / "rows.jsonl", rows), out)
    assert pq.read_metadata(*data_files(out / "annotated")).num_columns == 4
    assert multiset(read_rows(out / "shuffled")) == multiset(rows)


def test_what_json_forbids_is_repaired_and_counted(tmp_path, out):
    source = write_bytes(
        tmp_path / "rows.jsonl", b'{"text": "a\\ud83d", "x": NaN}\n{"text": "b", "x": [-Infinity, 1]}\n'
    )
    summary = riffle.run(source, out)
    assert summary.repairs == {"lone_surrogates": 1, "non_finite_numbers": 2}
    assert multiset(read_rows(out / "shuffled")) == multiset([{"text": "a\ufffd"}, {"text": "b", "x": [None, 1]}])


@given(st.lists(st.none() | st.text() | st.text('a"\\\n\x01é', min_size=30, max_size=200)), st.integers(0, 3))
def test_strings_are_spelled_as_the_standard_library_spells_them(texts, start):
    batch = pa.record_batch({"t": pa.array(texts, pa.string())}).slice(start)
    expected = [json.dumps({"t": text}, ensure_ascii=False, separators=(",", ":")) + "\n" for text in texts[start:]]
    assert encode_rows(batch).to_pylist() == expected


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_floats_stay_the_same_floats(numbers):
    assert [repr(row["x"]) for row in lines_of(pa.record_batch({"x": numbers}))] == list(map(repr, numbers))


MOMENT = dt.datetime(2024, 1, 2, 3, 4, 5)
SPELLINGS = [
    (pa.timestamp("us"), MOMENT, "2024-01-02T03:04:05"),
    (pa.timestamp("us"), MOMENT.replace(microsecond=1200), "2024-01-02T03:04:05.001200"),
    (pa.timestamp("ns"), 1, "1970-01-01T00:00:00.000000001"),
    (pa.timestamp("ms", "Asia/Tokyo"), 1500, "1970-01-01T00:00:01.500Z"),
    (pa.timestamp("ms", "UTC"), 0, "1970-01-01T00:00:00Z"),
    (pa.timestamp("us"), 10**18, "33658-09-27T01:46:40"),
    (pa.date32(), dt.date(2024, 1, 2), "2024-01-02"),
    (pa.time64("us"), dt.time(3, 4, 5), "03:04:05"),
    (pa.time32("ms"), 1500, "00:00:01.500"),
    (pa.duration("ms"), -1500, "-PT1.500S"),
    (pa.decimal128(20, 10), Decimal("0.00000001"), "0.0000000100"),
    (pa.binary(), b"\xff\x00a", "/wBh"),
    (pa.binary(2), b"hi", "aGk="),
    (pa.float64(), float("nan"), None),
    (pa.float32(), float("-inf"), None),
    (pa.float32(), 0.1, float(np.float32(0.1))),
    (pa.float16(), np.float16(1.5), 1.5),
    (pa.uint64(), 2**64 - 1, 2**64 - 1),
    (pa.uuid(), uuid.UUID(int=1).bytes, "00000000-0000-0000-0000-000000000001"),
    (pa.string_view(), "view", "view"),
    (pa.dictionary(pa.int32(), pa.string()), 'a"b', 'a"b'),
    (pa.map_(pa.string(), pa.date32()), [("k", 0), ("n", None)], {"k": "1970-01-01", "n": None}),
    (pa.map_(pa.int32(), pa.string()), [(1, "a")], {"1": "a"}),
    (pa.list_(pa.struct({"b": pa.binary()})), [{"b": b"x"}, None], [{"b": "eA=="}, None]),
    (pa.large_list(pa.float64()), [1.0, float("nan")], [1.0, None]),
]
if int(pa.__version__.partition(".")[0]) >= 26:  # Earlier ones cannot read a null among lists of a fixed size.
    SPELLINGS.append((pa.list_(pa.int8(), 2), [1, 2], [1, 2]))


@pytest.mark.parametrize("command", [riffle.shuffle, riffle.run])
def test_each_parquet_type_has_its_documented_spelling(tmp_path, out, command):
    columns = {f"c{i}": pa.array([value, None, value], kind) for i, (kind, value, _) in enumerate(SPELLINGS)}
    command(write_parquet(tmp_path / "types.parquet", {"text": ["0", "1", "2"], **columns}), out)
    rows = sorted((row for file in out.rglob("*.jsonl") for row in read_jsonl(file)), key=lambda row: row["text"])
    spelled = [spelling for *_, spelling in SPELLINGS]
    assert [[row[name] for name in columns] for row in rows] == [spelled, [None] * len(spelled), spelled]


def test_every_file_of_the_parquet_project_is_shuffled_whole(shared, out):
    riffle.shuffle(shared / "parquet", out, include="*.parquet", lines_per_shard=10**6)
    expected, scalars = Counter(), Counter()
    for file in shared.glob("parquet/*.parquet"):
        table = pq.ParquetFile(file).read()
        expected[tuple(table.schema.names)] += table.num_rows
        for field in table.schema:
            if pa.types.is_integer(field.type) or pa.types.is_string(field.type):
                scalars.update((field.name, value) for value in table[field.name].to_pylist())
    rows = read_rows(out)
    assert Counter(map(tuple, rows)) == expected
    assert not scalars - Counter(pair for row in rows for pair in row.items() if not isinstance(pair[1], list | dict))


def test_sparks_96_bit_timestamps_are_those_that_the_parquet_project_lists(shared, out):
    listed = [1704141296123456, 1704070800000000, 253402225200000000, 1735599600000000, None, 9089380393200000000]
    riffle.shuffle(shared / "parquet/int96_from_spark.parquet", out / "shuffled")
    found = [row["a"] and int(np.datetime64(row["a"], "us").astype(int)) for row in read_rows(out / "shuffled")]
    assert Counter(found) == Counter(listed)
    riffle.salvage(shared / "parquet/int96_from_spark.parquet", out / "copy.parquet")
    assert pq.read_table(out / "copy.parquet")["a"].cast(pa.int64()).to_pylist() == listed


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_96_bit_timestamps_keep_their_values_at_any_depth(tmp_path, cache, use_dictionary):
    times = [dt.datetime(1, 1, 1), dt.datetime(1969, 12, 31, 23), None, dt.datetime(9999, 12, 31, 1, 2, 3, 4)] * 9
    rows = [{"t": t, "deep": t and {"n": 1, "list": [t, None]}, "id": b"twelve bytes"} for t in times]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(2, "id", table["id"].cast(pa.binary(12)))
    table = table.append_column("map", pa.array([[("k", t)] for t in times], pa.map_(pa.string(), table["t"].type)))
    path = tmp_path / "a.parquet"
    pq.write_table(table, path, use_deprecated_int96_timestamps=True, use_dictionary=use_dictionary, compression="none")
    # Older pyarrow counts back from the next midnight, before 1970.
    hour, usual = 3600 * 10**9, path.read_bytes()
    path.write_bytes(usual.replace(struct.pack("<qi", 23 * hour, 2440587), struct.pack("<qi", -hour, 2440588)))
    assert path.read_bytes() != usual
    (piece,) = split(find_input(path).files)
    assert [row for batch in PieceReader(piece).batches() for row in batch.rows.to_pylist()] == table.to_pylist()


@pytest.mark.parametrize("seconds", [10**13, -93 * 10**11])
def test_a_96_bit_timestamp_that_microseconds_cannot_hold_is_refused(tmp_path, out, seconds):
    table = pa.table({"t": pa.array([0, seconds], pa.timestamp("s"))})
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(riffle.DataError, match=r"a.parquet, rows 1 to 2: .*96-bit timestamp"):
        riffle.shuffle(tmp_path / "a.parquet", out)


def test_the_parquet_projects_files_have_the_values_that_it_expects(shared, cache):
    expectations = sorted(shared.glob("parquet/*_expect.csv"))
    assert len(expectations) == 4
    for path in expectations:
        rows = riffle.load(path.with_name(path.name.replace("_expect.csv", ".parquet")))
        with open(path, newline="") as file:
            expected = list(csv.reader(file))[1:]
        assert [["" if value is None else str(value) for value in row.values()] for row in rows] == expected


@settings(max_examples=6)
@given(st.lists(st.lists(st.dictionaries(KEYS, VALUES, max_size=3), max_size=6), min_size=12, max_size=12))
def test_any_records_come_out_of_run_as_they_went_in(tmp_path_factory, files):
    folder, texts = tmp_path_factory.mktemp("any"), cycle(EXAMPLE_TEXTS)
    files = [[{"text": next(texts), **row} for row in rows] for rows in files]
    for number, rows in enumerate(files):
        write_jsonl(folder / f"in/{number}.jsonl", rows)
    riffle.run(folder / "in", folder / "out")
    assert multiset(read_rows(folder / "out/shuffled")) == multiset(row for rows in files for row in rows)


def test_floats_of_parquet_that_json_lacks_are_counted(tmp_path, out):
    table = {"x": [1.0, math.nan], "deep": [{"list": [math.inf, None]}, None]}
    assert riffle.shuffle(write_parquet(tmp_path / "a.parquet", table), out).repairs == {"non_finite_numbers": 2}


def test_always_null_fields_in_lists_survive_a_late_change_of_schema(tmp_path, out):
    rows = [{"text": "word " * 200, "links": [{"url": "u", "title": None}] * 2, "x": [None, None]}] * 16_000
    rows[-1] = rows[-1] | {"late": 1}
    riffle.run(write_jsonl(tmp_path / "rows.jsonl", rows), out)
    assert multiset(read_rows(out / "shuffled")) == multiset(rows)


def test_narrow_dictionaries_and_nested_views_pass_through(tmp_path, out):
    schema = pa.schema({"text": pa.dictionary(pa.int8(), pa.string()), "tags": pa.list_(pa.string_view())})
    rows = [{"text": str(i), "tags": ["view"]} for i in range(300)]
    with pq.ParquetWriter(tmp_path / "a.parquet", schema) as writer:
        for start in (0, 100, 200):
            writer.write_table(pa.Table.from_pylist(rows[start : start + 100], schema))
    riffle.run(tmp_path / "a.parquet", out)
    assert multiset(read_rows(out / "shuffled")) == multiset(rows)


def test_batches_stay_small_where_a_file_is_far_smaller_than_its_rows(tmp_path):
    repeated = pa.DictionaryArray.from_arrays([0] * 400, ["word " * 100_000])
    write_parquet(tmp_path / "repeated.parquet", {"text": repeated}, store_schema=False)
    write_jsonl(tmp_path / "sparse.jsonl", [{f"key{i % 500}": i} for i in range(20_000)])
    for piece, rows in zip(split(find_input(tmp_path).files), (400, 20_000), strict=True):
        sizes = [(batch.rows.num_rows, batch.rows.nbytes) for batch in PieceReader(piece).batches()]
        assert sum(count for count, _ in sizes) == rows
        assert max(size for _, size in sizes) < 20 << 20
