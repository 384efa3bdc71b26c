"""What lies within the documented limits works, and what lies past them is refused quickly."""

import gzip
import json
import subprocess
import sys

import forms
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import read_lines, read_rows, write_bytes, write_jsonl

import riffle

# The command, and then the most memory that it or a worker had. Its own ru_maxrss would count pytest's too.
MEASURED = r"""
import re, resource, sys
from riffle.cli.main import main
status = main(sys.argv[1:])
own = int(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
print(status, max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads memory in Linux's unit")
@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.gz", b'{"text": "', b"a"),
        ("a.json.gz", b'[{"text": [', b'{"a":"' + b"b" * 50 + b'"},'),
        ("a.csv.gz", b"id,text\n1,", b"a"),
    ],
    ids=["lines", "array", "table"],
)
def test_a_small_gzip_of_one_endless_record_is_refused_in_bounded_memory(tmp_path, out, name, start, filler):
    (tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(filler * ((4 << 20) // len(filler))) * 1000)
    words = ["run", tmp_path / name, out, "--on-error", "skip"]
    done = subprocess.run([sys.executable, "-c", MEASURED, *words], capture_output=True, text=True)
    status, kilobytes = map(int, done.stdout.split())
    assert "over the limit of 256 MB. Split it, or raise --max-record" in done.stderr
    assert (status, kilobytes < 1 << 20) == (1, True)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_the_limit_on_a_record_is_an_option(tmp_path, name):
    rows = [{"id": "1", "text": "short"}, {"id": "2", "text": "x" * (3 << 19)}]
    text = {"a.jsonl": "\n".join(map(json.dumps, rows)), "a.json": json.dumps(rows), "a.csv": forms.table(rows)}[name]
    with pytest.raises(riffle.DataError, match=r"line \d: the record is over the limit of 1 MB"):
        forms.read(write_bytes(tmp_path / name, text.encode()), max_record=1 << 20)
    assert forms.read(tmp_path / name, max_record=2 << 20)[0] == rows


def test_a_document_of_50_mb_comes_through(tmp_path, out):
    rows = [{"text": "a word\n" * 7_500_000}, {"text": "short"}]
    riffle.run(write_jsonl(tmp_path / "a.jsonl", rows), out)
    assert sorted(row["text"] for row in read_rows(out / "shuffled")) == [row["text"] for row in rows]


def test_a_row_group_of_over_2_gib_of_strings_is_read_in_small_batches(tmp_path):
    from riffle.formats.columns.fields import texts
    from riffle.formats.files.discovery import find_input
    from riffle.formats.files.pieces import split
    from riffle.formats.reader import PieceReader

    column = pa.DictionaryArray.from_arrays(np.zeros(2200, np.int32), ["x" * (1 << 20)])
    pq.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=False)
    (piece,) = split(find_input(tmp_path).files)
    sizes = [texts(batch, "text").nbytes for batch in PieceReader(piece).batches()]
    assert sum(sizes) > 2200 << 20
    assert max(sizes) < 32 << 20


@pytest.mark.parametrize("opening", ["", "["])
def test_nesting_works_up_to_the_limit_and_no_further(tmp_path, out, opening):
    def nested(levels):
        line = '{"text":"' + "[{" * 300 + '","deep":' + '[{"a":' * (levels // 2) + "1" + "}]" * (levels // 2) + "}"
        return line.encode(), write_bytes(tmp_path / "a.json", (opening + line + "]" * len(opening)).encode())

    line, path = nested(200)
    riffle.run(path, out)
    (written,) = (line for shard in out.glob("shuffled/*/*.jsonl") for line in read_lines(shard))
    assert written.startswith(line[:-1])
    for stage in (riffle.annotate, riffle.shuffle):
        with pytest.raises(riffle.DataError, match="line 1: nested more than 200 levels deep"):
            stage(nested(202)[1], tmp_path / stage.__name__)


def test_too_many_distinct_keys_are_refused(tmp_path, out):
    with pytest.raises(riffle.DataError, match="over 10,000 distinct keys"):
        riffle.annotate(write_jsonl(tmp_path / "a.jsonl", ({"text": "a", f"k{i}": i} for i in range(20_000))), out)


@pytest.mark.parametrize("count", [300, 1500])
def test_flattening_makes_no_columns_of_keys_that_differ_in_every_row(tmp_path, out, count):
    rows = [{"text": "a", "meta": {"n": i, f"k{i}": i}} for i in range(count)]
    riffle.annotate(write_jsonl(tmp_path / "a.jsonl", rows), out, flatten=True)
    found = [(row["meta.n"], json.loads(row["meta"])) for row in read_rows(out)]
    assert found == [(i, {f"k{i}": i}) for i in range(count)]
