"""The single commands keep their units and their bytes, so that an earlier output needs no work done again."""

import json
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from helpers import ROOT, data_files
from xxhash import xxh3_64_hexdigest

import riffle

# For each command: its options, a hash of the names of its units, and one of its files.
PINNED = {
    "dedup": ({"normalize": True}, "dfc0ced4a76e60bc", "704f4cc255ab6582"),
    "annotate": ({"flatten": True, "tokenizer": "tokenizer.json"}, "69fab35f82d5d0ac", "5b0b43ff2b1c24ad"),
    "bucket": ({"thresholds": "cuts.json", "columns": "text,id"}, "c95df2497a3f5ec1", "77d6be4ca001e0af"),
    "shuffle": ({"holdout": 0.2, "repeat": "a=2.5", "lines_per_shard": 9}, "aec8872723c17efd", "7ae2a8b34b229ed3"),
    "tokenize": ({"tokenizer": "tokenizer.json", "format": "megatron"}, "937c3cb1e146dea8", "d96e2857ec9f27c4"),
}


def content(path):
    """Parquet's bytes name the library's version."""
    if path.suffix != ".parquet":
        return path.read_bytes().hex()
    file = pq.ParquetFile(path)
    return [str(file.schema_arrow), repr(file.metadata.metadata[b"riffle"]), file.read().to_pylist()]


def hashed(value):
    return xxh3_64_hexdigest(json.dumps(value).encode())


@pytest.mark.parametrize("command", PINNED)
def test_a_command_keeps_its_units_and_bytes(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ROOT / "tests/stored/1.tar.gz") as archive:
        Path("tokenizer.json").write_bytes(archive.extractfile("./tokenizer.json").read())
        rows = list(map(json.loads, archive.extractfile("./clean/a.jsonl")))
    for name in "ab":
        lines = [json.dumps({**row, "meta": {"n": n}, "own_score": n}) for n, row in enumerate(rows)]
        Path("in", name).mkdir(parents=True)
        Path("in", name, "rows.jsonl").write_text("\n".join([*lines[:5], "not JSON", "", *lines[5:]]))
    Path("cuts.json").write_text(json.dumps({"own_score": list(range(19))}))
    options, units, files = PINNED[command]
    if command == "dedup":
        monkeypatch.setattr("unicodedata.unidata_version", "any")
    getattr(riffle, command)("in", "out", on_error="skip", **options)
    records = sorted(path.as_posix() for path in Path("out/.riffle/records").glob("*/*") if path.parent.name != "list")
    written = [(path.as_posix(), content(path)) for path in data_files(Path("out")) if path.name != "data_path.txt"]
    assert (hashed(records), hashed(written)) == (units, files)
