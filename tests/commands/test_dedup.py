import json
import random
import sys
import tracemalloc
from datetime import datetime
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import data_files, read_jsonl, read_lines, snapshot, write_bytes, write_jsonl, write_parquet
from xxhash import xxh3_128_digest

import riffle
from riffle.commands import dedup as stage
from riffle.commands.dedup import dedup
from riffle.engine.workspace import Workspace
from riffle.formats.files.pieces import split
from riffle.formats.jsonl.lines import Lines
from riffle.formats.jsonl.texts import texts_under
from riffle.steps.dedup import matching, signatures, verdicts
from riffle.steps.dedup.likeness import Likeness
from riffle.steps.dedup.normalizing import normalized


def read_file(path):
    return pq.read_table(path).to_pylist() if path.suffix == ".parquet" else read_jsonl(path)


def kept_rows(out):
    return [row for file in data_files(out) if file.relative_to(out).parts[0][0] != "_" for row in read_file(file)]


def dropped_rows(out):
    return [row for file in data_files(out / "_dropped") for row in read_jsonl(file)]


def by_dictionary(folder, key=lambda text: text):
    """The rows to keep, and the entries of `_dropped/`."""
    firsts, kept, dropped = {}, [], []
    for path in data_files(folder):
        file, unit = path.relative_to(folder).as_posix(), "row" if path.suffix == ".parquet" else "line"
        for number, row in enumerate(read_file(path), 1):
            here = {"file": file, "place": f"{unit} {number}"}
            first = firsts.setdefault(key(row["text"]), here)
            if first is here:
                kept.append(row)
            else:
                dropped.append({**here, "kept_file": first["file"], "kept_place": first["place"], "row": row})
    return kept, dropped


def write_texts(path, *texts):
    return write_jsonl(path, [{"text": text} for text in texts])


def plant(folder, texts, count):
    """Rows drawn with replacement, in three formats."""
    rows = [{"id": i, "text": text} for i, text in enumerate(random.Random(0).choices(texts, k=count))]
    write_jsonl(folder / "a.jsonl", rows[: count // 2])
    write_parquet(
        folder / "b.parquet", pa.Table.from_pylist(rows[count // 2 : -count // 4]), row_group_size=count // 20
    )
    write_jsonl(folder / "c/d.jsonl.zst", rows[-count // 4 :])
    return folder


@pytest.fixture
def small_units(monkeypatch):
    """Small inputs get several pieces, runs and partitions. Only forked workers see the size of a run."""
    monkeypatch.setattr(stage, "split", lambda files: split(files, 100_000))
    monkeypatch.setattr(verdicts, "_PARTITIONS_BEFORE_GROWING", 3)
    monkeypatch.setattr(verdicts, "_SMALLEST_PARTITION_ROWS", 100)
    monkeypatch.setattr(signatures, "_RUN_ENTRIES", 100)


@pytest.fixture
def planted(tmp_path):
    return plant(tmp_path / "in", [f"text {number}" for number in range(150)], 200)


def test_real_pages_equal_a_dictionary(web_texts, tmp_path, out, small_units):
    source = plant(tmp_path / "in", web_texts[::8], 1000)
    summary, (kept, dropped) = dedup(source, out), by_dictionary(source)
    assert (kept_rows(out), dropped_rows(out)) == (kept, dropped)
    assert len(dropped) > 100
    assert (summary.rows_in, summary.rows_out, summary.rows_dropped) == (1000, len(kept), len(dropped))
    assert len(data_files(out / "a.jsonl")) > 1
    assert not (out / ".riffle/spills").exists()
    assert riffle.verify(out).ok


def test_workers_that_start_afresh_follow_the_planned_partitions(planted, out, small_units, monkeypatch):
    monkeypatch.setattr("riffle.engine.executors.pool.Pool.can_fork", lambda _: False)
    dedup(planted, out)
    assert (kept_rows(out), dropped_rows(out)) == by_dictionary(planted)


def test_files_have_the_same_bytes_for_any_workers_and_memory(tmp_path, small_units):
    source = plant(tmp_path / "in", [*map(str, range(30_000)), *["again"] * 10_000], 30_000)
    for workers, memory in [(1, "1GB"), (3, "1MB")]:
        dedup(source, tmp_path / memory, workers=workers, memory=memory)
    assert snapshot(tmp_path / "1GB") == snapshot(tmp_path / "1MB")
    assert (kept_rows(tmp_path / "1MB"), dropped_rows(tmp_path / "1MB")) == by_dictionary(source)


def test_matching_keeps_to_its_memory_when_all_rows_are_one_text(tmp_path, out):
    rows, memory = 1000, 1 << 20
    dedup(write_texts(tmp_path / "a.jsonl", *["same"] * rows), out)
    (hashes,) = (out / stage.HASHES).iterdir()
    pieces = [matching.Hashed(str(hashes), 0, rows * copy, 0) for copy in range(300)]
    read = partial(matching.read_pieces, pieces, Likeness())
    match = matching.Match(read=read, hashes=matching.ALL_HASHES, rows=rows, spill="spill", likeness=Likeness())
    workspace = Workspace(out, memory, lambda size: None)
    tracemalloc.start()
    match(workspace)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert workspace.kept[0][1].rows == 300 * rows - 1
    assert peak < memory


@pytest.mark.usefixtures("in_this_process")
def test_texts_that_share_half_a_hash_are_told_apart(planted, out, monkeypatch):
    monkeypatch.setattr(
        "riffle.formats.columns.hashes.xxh3_128_digest", lambda text: bytes(8) + xxh3_128_digest(text)[8:]
    )
    dedup(planted, out)
    assert (kept_rows(out), dropped_rows(out)) == by_dictionary(planted)


def test_kept_lines_keep_their_bytes_and_escapes_do_not_matter(tmp_path, out):
    kept = [b'{ "n":1.50, "text" : "\\u00e9/\\n\\ud83d\\ude00" }', b'{"text":""}', b'{"text":"x","n":1e400}']
    same = ['{"te\\u0078t":"é\\/\\u000A😀"}'.encode(), b'{"text":"first","text":""}']
    write_bytes(tmp_path / "in/a.jsonl", b"\n".join([*kept, *same]))
    write_bytes(tmp_path / "in/b.jsonl", b'{"Text":"x"}\n{"text":"y","n":NaN}\n')
    write_bytes(tmp_path / "in/c.csv", b"id,text\n1,y\n")
    write_parquet(tmp_path / "in/d.parquet", {"text": pa.array(["é/\n😀"]).dictionary_encode()})
    summary = dedup(tmp_path / "in", out)
    assert read_lines(out / "a.jsonl/part-000000.jsonl") == kept
    assert read_lines(out / "b.jsonl/part-000000.jsonl") == [b'{"text":"y","n":NaN}']
    assert (summary.files_out, summary.rows_dropped, summary.repairs) == (2, 5, {})
    assert read_lines(out / "_dropped/a.jsonl/part-000000.jsonl")[0].endswith(b'"row":' + same[0] + b"}")


def test_places_count_blank_lines_and_records_that_span_lines(tmp_path, out, small_units):
    filler = b"".join(b'{"text":"%0100d"}\r\n\r\n' % number for number in range(1500))
    write_bytes(tmp_path / "in/a.jsonl", filler + b'{"text":"x"}\n\n{"text":"x"}')
    write_bytes(tmp_path / "in/b.json", b'[\n{\n"text":"y"\n},\n{\n"text":"x"\n}]')
    write_bytes(tmp_path / "in/c.csv", b'id,text\n1,"two\nlines"\n2,y\n')
    dedup(tmp_path / "in", out)
    assert [list(entry.values())[:4] for entry in dropped_rows(out)] == [
        ["a.jsonl", "line 3003", "a.jsonl", "line 3001"],
        ["b.json", "line 5", "a.jsonl", "line 3001"],
        ["c.csv", "line 4", "b.json", "line 2"],
    ]


@pytest.mark.usefixtures("in_this_process")
def test_a_repeat_names_its_first_among_many_files(tmp_path, out, monkeypatch):
    monkeypatch.setattr("riffle.steps.dedup.verdicts.BLOCK_ENTRIES", 4)
    for number in range(10):
        write_texts(tmp_path / "in" / f'{"é" * number}".jsonl', str(number))
    write_texts(tmp_path / "in/ü.jsonl", "9", "0", "5", "7", "9")
    dedup(tmp_path / "in", out)
    assert dropped_rows(out) == by_dictionary(tmp_path / "in")[1]


def test_parquet_keeps_its_types_and_notes(tmp_path, out):
    columns = {
        "text": ["a", "b", "a"],
        "when": pa.array([datetime(2024, 1, day) for day in (1, 2, 3)], pa.timestamp("ms")),
        "price": [Decimal("1.50")] * 3,
        "score": pa.array([0.5, 1.5, float("nan")], pa.float32()),
        "meta": [{"tags": ["x"]}, None, {"tags": []}],
    }
    notes = {"format": 1, "thresholds": {"score": list(range(19))}}
    table = pa.table(columns).replace_schema_metadata({"riffle": json.dumps(notes)})
    summary = dedup(write_parquet(tmp_path / "a.parquet", table), out)
    written = pq.read_table(out / "a.parquet/part-000000.parquet")
    assert written.equals(table[:2])
    assert json.loads(written.schema.metadata[b"riffle"]) == notes
    assert dropped_rows(out)[0]["row"]["when"] == "2024-01-03T00:00:00"
    assert summary.repairs == {"non_finite_numbers": 1}


@pytest.mark.usefixtures("in_this_process")
def test_a_large_compressed_file_becomes_several_parts(tmp_path, out, monkeypatch):
    monkeypatch.setattr("riffle.commands.parts.largest_piece", lambda: 1 << 20)
    write_texts(tmp_path / "in/a.jsonl.zst", *(f"{number % 70:0100000}" for number in range(100)))
    dedup(tmp_path / "in", out)
    assert [file.name for file in data_files(out / "a.jsonl.zst")] == ["part-000000.jsonl", "part-000001.jsonl"]
    assert (kept_rows(out), dropped_rows(out)) == by_dictionary(tmp_path / "in")


@pytest.mark.parametrize(
    ("field", "wrap"),
    [("a.b", lambda text: {"a": {"b": text}}), ("messages", lambda text: {"messages": [{"content": text}]})],
)
def test_the_text_may_lie_within_a_field(tmp_path, out, field, wrap):
    rows = [{"text": "same", **wrap(text)} for text in "xyxzy"]
    write_jsonl(tmp_path / "in/a.jsonl", rows[:3])
    write_parquet(tmp_path / "in/b.parquet", pa.Table.from_pylist(rows[3:]))
    dedup(tmp_path / "in", out, text_field=field)
    assert kept_rows(out) == [rows[0], rows[1], rows[3]]


def test_normalize_ignores_case_and_the_kind_and_amount_of_white_space(tmp_path):
    distinct = ["Straße  der\tΟΔΟΣ", "Straßeder ΟΔΟΣ", "Strase der ΟΔΟΣ", "", "é", "e\u0301"]
    source = write_texts(tmp_path / "a.jsonl", *distinct, "\n STRASSE der\u00a0οδος\u3000", " \n", "É")
    assert dedup(source, tmp_path / "exact").rows_dropped == 0
    dedup(source, tmp_path / "out", normalize=True)
    assert [row["text"] for row in kept_rows(tmp_path / "out")] == distinct


def test_every_character_is_normalized_as_python_does():
    characters = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
    texts = ["".join(characters[at : at + 50]) for at in range(0, len(characters), 50)]
    rng = random.Random(0)
    texts += ["".join(rng.choices("aZ \nΐ\u2003中", k=number % 8)) for number in range(400)]
    found = normalized(pa.array(["before", *texts], pa.large_string())[1:])
    assert found.to_pylist() == [" ".join(text.casefold().split()) for text in texts]


def strict_text(line):
    """What Python's parser finds under `text`, if the line is strict JSON with that key once."""

    def refuse(constant):
        raise ValueError(constant)

    try:
        pairs = json.loads(line.decode(), object_pairs_hook=tuple, parse_constant=refuse)
        json.dumps(pairs, ensure_ascii=False).encode()
        (text,) = (value for key, value in pairs if key == "text")
    except (ValueError, TypeError):
        return None
    return text if line[:1] + line[-1:] == b"{}" and isinstance(text, str) else None


def test_the_fast_reader_agrees_with_pythons_parser_on_mangled_lines():
    row = {
        "n": [0, -1.5e-30, True, False, None, {}, []],
        "meta": {"text": "no"},
        "text": 'é中😀\0"\\/\b\f\n\r\t' + "x" * 33,
    }
    lines = [json.dumps(row).encode(), json.dumps(row, ensure_ascii=False).encode(), b'{"text":"","a":[1E+2,{"":10}]}']
    rng, accepted = random.Random(0), 0
    for _ in range(10_000):
        line = bytearray(rng.choice(lines))
        for at in rng.sample(range(len(line)), rng.randint(1, 2)):
            line[at : at + rng.randint(0, 2)] = rng.choices(b'{}[]",:\\ \t\0-+.019eEudDcn\xff', k=rng.randint(0, 1))
        found = texts_under("text", Lines.joined([lines[2], bytes(line)], None))
        assert (found and found[1].as_py()) == strict_text(line), line
        accepted += found is not None
    assert 1000 < accepted < 9000


def test_a_mistyped_text_field_fails_before_anything_is_deleted(planted, out):
    dedup(planted, out)
    before = snapshot(out)
    with pytest.raises(riffle.DataError, match=r"a\.jsonl.*no field 'txet'.*--text-field"):
        dedup(planted, out, text_field="txet", update=True)
    assert snapshot(out) == before


@pytest.mark.parametrize(
    "bad",
    [b'{"text": "b", "n": }', b'{"text": 7}', b'{"text": "b", "n": %b}' % (b"[" * 300 + b"]" * 300)],
    ids=["not JSON", "no text", "too deep"],
)
def test_a_bad_line_stops_the_job_or_is_set_aside(tmp_path, out, bad):
    source = write_bytes(tmp_path / "a.jsonl", b'{"text": "a"}\n%b\n{"text": "b"}\n{"text": "b"}\n' % bad)
    with pytest.raises(riffle.DataError, match=r"(?s)a\.jsonl, line 2.*--on-error skip"):
        dedup(source, out)
    summary = dedup(source, out, on_error="skip")
    assert (summary.rows_in, summary.rows_out, summary.rows_dropped, summary.rows_rejected) == (4, 2, 1, 1)
    assert kept_rows(out) == [{"text": "a"}, {"text": "b"}]
    assert [(entry["place"], entry["kept_place"]) for entry in dropped_rows(out)] == [("line 4", "line 3")]
    assert [entry["place"] for entry in read_jsonl(out / "_rejected/a.jsonl/part-000000.jsonl")] == ["line 2"]


def test_a_bad_value_beside_the_text_of_parquet_can_be_skipped_later(tmp_path, out):
    other = pa.array([b"\xff", b"", b""]).view(pa.string())
    source = write_parquet(tmp_path / "a.parquet", {"text": ["a", "a", "a"], "other": other})
    with pytest.raises(riffle.DataError, match="row 1"):
        dedup(source, out)
    summary = dedup(source, out, on_error="skip")
    assert (summary.rows_out, summary.rows_rejected) == (1, 1)
    assert [(entry["place"], entry["kept_place"]) for entry in dropped_rows(out)] == [("row 3", "row 2")]


def test_an_input_without_rows(tmp_path, out):
    summary = dedup(write_texts(tmp_path / "a.jsonl"), out)
    assert (summary.rows_in, summary.rows_dropped, data_files(out)) == (0, 0, [])


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: write_texts(folder / "0.jsonl", "text 3", "text 77", "new"),
        lambda folder: write_texts(folder / "a.jsonl", "text 5"),
        lambda folder: write_bytes(folder / "a.jsonl", b"\n" + (folder / "a.jsonl").read_bytes()),
        lambda folder: write_bytes(folder / "a.jsonl", (folder / "a.jsonl").read_bytes().replace(b'"id"', b'"no"')),
        lambda folder: (folder / "a.jsonl").unlink(),
    ],
    ids=["added", "changed", "moved down", "same texts", "removed"],
)
def test_update_ends_equal_to_a_fresh_run(planted, tmp_path, out, change):
    dedup(planted, out)
    change(planted)
    with pytest.raises(riffle.RefusedError, match="--update"):
        dedup(planted, out)
    dedup(planted, out, update=True)
    dedup(planted, tmp_path / "fresh")
    assert snapshot(out) == snapshot(tmp_path / "fresh")


def test_only_what_is_missing_is_done(planted, out):
    assert dedup(planted, out, dry_run=True).units_to_run == 3
    first = dedup(planted, out)
    again = dedup(planted, out)
    assert (again.units_run, again.rows_out, again.rows_dropped) == (0, first.rows_out, first.rows_dropped)
    assert dedup(planted, out, dry_run=True).up_to_date

    before, untouched = snapshot(out), (out / "a.jsonl/part-000000.jsonl").stat().st_mtime_ns
    (out / "_dropped/b.parquet/part-000000.jsonl").unlink()
    dedup(planted, out)
    assert snapshot(out) == before

    write_texts(planted / "z.jsonl", "text 3", "new")
    assert dedup(planted, out, update=True).units_reused == 6
    assert (out / "a.jsonl/part-000000.jsonl").stat().st_mtime_ns == untouched
    assert (kept_rows(out), dropped_rows(out)) == by_dictionary(planted)


@pytest.mark.parametrize(
    ("pattern", "place"),
    [*(("spills/*-0.runs", at) for at in (0, -70, -60)), ("spills/*-places.runs", 20), ("hashes/*", 9)],
)
def test_a_damaged_spill_is_noticed_and_made_again(planted, out, pattern, place):
    dedup(planted, out)
    clean, part = snapshot(out), out / "a.jsonl/part-000000.jsonl"
    # Without its record, a file in the part's place stops the run after the spills are written.
    for record in (out / ".riffle/records/write").iterdir():
        record.unlink()
    part.write_text("mine")
    with pytest.raises(riffle.RiffleError, match="is in the way"):
        dedup(planted, out, workers=1)
    part.unlink()

    spill = min((out / ".riffle").glob(pattern))
    data = bytearray(spill.read_bytes())
    data[place] ^= 0x10
    spill.write_bytes(data)
    if pattern.startswith("hashes"):
        next((out / ".riffle").glob("spills/*-0.runs")).unlink()
    assert dedup(planted, out).units_run == (5 if pattern.startswith("hashes") else 4)
    assert snapshot(out) == clean
