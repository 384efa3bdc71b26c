"""The same rows, saved in each way that people save them."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq

ROWS = [{"id": f"{i:03}", "text": f'page {i}, "café" {{[\\\n\ttwo; lines' * (i != 7)} for i in range(40)]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
TALL = "\n".join(json.dumps(row, indent=2, ensure_ascii=False) for row in ROWS).encode()
ARRAY = json.dumps(ROWS, indent=1, ensure_ascii=False).encode()


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def long_window(data):
    from riffle.formats.streams.compression import zstd

    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    return compressor.compress(data) + compressor.flush()


def table(rows=ROWS, **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **dialect).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return text.getvalue()


def parquet(rows=ROWS, **options):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


JSONL_FORMS = {
    "a.jsonl": CLEAN,
    "no-last-newline.jsonl": CLEAN[:-1],
    "windows.jsonl": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "joined-marks.jsonl": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\n\xef\xbb\xbf", 3),
    "old-mac.jsonl": CLEAN.replace(b"\n", b"\r"),
    "mixed-ends.jsonl": CLEAN.replace(b"\n", b"\r", 5),
    "blank-lines.ndjson": b"\n" + CLEAN.replace(b"\n", b" \n\t\n"),
    "utf-16.jsonl": CLEAN.decode().replace("}\n", "}\r\n").encode("utf-16"),
    "utf-16-be.jsonl.gz": gzip.compress(b"\xfe\xff" + CLEAN.decode().encode("utf-16-be")),
    "members.json.gz": gzip.compress(CLEAN[:100]) + gzip.compress(b"") + gzip.compress(CLEAN[100:]),
    "padded.jsonl.gz": gzip.compress(CLEAN) + bytes(512),
    "last-newline.jsonl.gz": gzip.compress(CLEAN) + b"\n",
    "frames.jsonl.zst": zstd(CLEAN[:100]) + zstd(CLEAN[100:]),
    "skippable.jsonl.zst": b"\x50\x2a\x4d\x18\x01\0\0\0x" + zstd(CLEAN),
    "long-window.jsonl.zst": long_window(CLEAN),
    "UPPER.JSONL.ZSTD": zstd(CLEAN),
    "a.jsonl.bz2": bz2.compress(CLEAN[:100]) + bz2.compress(CLEAN[100:]),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "really-gzip.jsonl": gzip.compress(CLEAN),
    "really-plain.jsonl.gz": CLEAN,
    "really-jsonl.csv": CLEAN,
    "really-jsonl.parquet": CLEAN,
    "part-00000": CLEAN,
    "shard.gz": gzip.compress(CLEAN),
    "lang en/odd [name] é $x.json": CLEAN,
}
OTHER_FORMS = {
    "array.json": ARRAY,
    "flat-array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "array.jsonl": b"\xef\xbb\xbf[\r\n" + CLEAN.strip().replace(b"\n", b",\r\n") + b"\r\n]\r\n",
    "utf-16-array.json": ARRAY.decode().encode("utf-16"),
    "tall.json": TALL,
    "tall-after-flat.jsonl": CLEAN[: CLEAN.index(b"\n") + 1] + TALL[TALL.index(b"\n{") :],
    "hanging.json": CLEAN.replace(b'", "text"', b'",\n "text"'),
    "comma.csv": table().encode(),
    "semicolon.csv": table(delimiter=";").encode("utf-8-sig"),
    "tabs.tsv.gz": gzip.compress(table(delimiter="\t").encode()),
    "tabs.csv": table(delimiter="\t", quoting=csv.QUOTE_ALL).encode("utf-16"),
    "commas.tsv": table().encode(),
    "old-mac.csv": table(lineterminator="\r", quoting=csv.QUOTE_ALL).encode(),
    "sep.csv": ("sep=;\r\n" + table(delimiter=";")).encode(),
    "title.csv": ("Crawl of May\r\n" + table(delimiter=";")).encode(),
    "padded-title.csv": ("Pages,\r\nExported 2024-05-01,\r\n,\r\n" + table()).encode(),
    "title-with-a-comma.csv": ("Pages, as of May\r\n\r\n" + table()).encode(),
    "empty-rows.csv": ("\r\n" + table().replace("\r\n", "\r\n,\r\n\r\n  \r\n", 3)).encode(),
    "empty-columns.csv": table(lineterminator="\v").replace("\v", ",,\r\n").encode(),
    "spaced.csv": table(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", ").encode(),
    "joined.csv": b"".join(table(part, quoting=csv.QUOTE_ALL).encode("utf-8-sig") for part in (ROWS[:9], ROWS[9:])),
    "windows-1252.csv": table().encode("cp1252"),
    "really-csv.jsonl": table().encode(),
    "a.parquet": parquet(),
    "a.parquet.gzip": parquet(compression="gzip"),
    "really-parquet.jsonl": parquet(),
}
FORMS = JSONL_FORMS | OTHER_FORMS


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read(path, skip=False, **reading):
    """The rows of one file, and what was rejected."""
    from riffle.formats.columns.python_rows import python_rows
    from riffle.formats.files.discovery import find_input
    from riffle.formats.files.options import Reading
    from riffle.formats.files.pieces import split
    from riffle.formats.reader import PieceReader

    rejected = []
    pieces = split(find_input(path, Reading(skip=skip, **reading)).files)
    batches = [batch for piece in pieces for batch in PieceReader(piece, reject=rejected.append).batches()]
    return [row for batch in batches for row in python_rows(batch.rows)], rejected
