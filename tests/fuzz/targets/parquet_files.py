"""Parquet with bytes overwritten: salvage gives each value right or reports it, and the reader fails only clearly."""

import functools
import io
import struct
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
from fuzz_inputs import picked, random_seeds

from riffle.errors import RiffleError
from riffle.formats.files.discovery import describe_file
from riffle.formats.files.options import Reading
from riffle.formats.files.pieces import split
from riffle.formats.reader import PieceReader, View
from riffle.inspect.salvage import salvage

TABLE = pa.Table.from_pylist(
    [{"id": n, "text": f"page {n}", "meta": {"lang": "ab"[n % 2]}, "tags": ["x"] * (n % 3)} for n in range(12)],
    metadata={"riffle": '{"format": 1, "labels": {}}'},
)
WRITERS = [("none", "1.0", False), ("snappy", "1.0", True), ("zstd", "2.0", False), ("none", "2.0", True)]


def seeds():
    # A last page that claims too many values, and a footer that claims too few.
    return [b"-*@4%", b"``A\x06\x00", *random_seeds(200, 10)]


@functools.cache
def _sound(compression, version, has_dictionary):
    options = {"row_group_size": 8, "data_page_size": 1, "write_batch_size": 3, "write_page_checksum": True}
    options |= {"compression": compression, "data_page_version": version, "use_dictionary": has_dictionary}
    pq.write_table(TABLE, sink := io.BytesIO(), **options)
    return sink.getvalue()


def check(data, folder):
    writer, changes = picked(data, WRITERS)
    damaged = bytearray(sound := _sound(*writer))
    for at, byte in struct.iter_unpack("<HB", changes[: min(len(changes) // 3, 4) * 3]):
        damaged[at % len(damaged)] = byte
    (path := folder / "a.parquet").write_bytes(damaged)
    (output := folder / "salvaged.parquet").unlink(missing_ok=True)
    with suppress(RiffleError):
        # In pieces, the reader also asks where each column lies.
        for piece in split([describe_file(path.name, path, Reading(skip=len(data) % 2))], 1500):
            list((reader := PieceReader(piece)).batches(View(columns=["text"] if len(data) % 3 else None)))
            reader.checksum()
    summary, footer = salvage(path, output), -8 - int.from_bytes(sound[-8:-4], "little")
    if not summary["output"]:
        return summary["verdict"]
    found = pq.ParquetFile(output).read()
    assert len(found) == summary["rows_out"]
    # No checksum covers the footer or a page's header, so damage that Arrow reads without complaint goes unseen.
    if summary["verdict"] == "sound":
        theirs = pq.ParquetFile(path, page_checksum_verification=True)
        batches = (batch for group in range(2) for batch in theirs.iter_batches(row_groups=[group]))
        assert found.to_pylist() == [row for batch in batches for row in batch.to_pylist()]
    elif damaged[footer:] == sound[footer:] and not summary["rows_lost"]:
        expected = TABLE.flatten().to_pydict()
        for loss in (loss for group in summary["row_groups"] for loss in group["damage"]):
            expected[loss["column"]][loss["first_row"] : loss["first_row"] + loss["rows"]] = [None] * loss["rows"]
        assert found.flatten().to_pydict() == expected, (found.flatten().to_pydict(), summary["row_groups"])
    return summary["verdict"]
