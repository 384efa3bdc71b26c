"""The walker of WARC records against warcio, and stored HTTP responses through the reader."""

import gzip
import io
import zlib
from contextlib import suppress

import forms
import pyarrow as pa
from fuzz_inputs import picked
from warcio.archiveiterator import WARCIterator

from riffle.errors import RiffleError
from riffle.formats.crawl.records import CrawlRecord, RecordWalker

PAGE = "<html><meta charset=utf-8><p>Grüße aus Köln</p></html>".encode()
RESPONSES = [
    b"Content-Type: text/html; charset=cp1251\r\n\r\n<html><p>\xcf\xf0\xe8\xe2\xe5\xf2</p></html>",
    b"Transfer-Encoding: chunked\r\n\r\n6\r\n%b\r\n%x;a\r\n%b\r\n0\r\n\r\n" % (PAGE[:6], len(PAGE) - 6, PAGE[6:]),
    b"Content-Encoding: gzip\r\n\r\n" + gzip.compress(PAGE, mtime=0),
    b"Content-Encoding: deflate\r\n\r\n" + zlib.compress(PAGE),
    b"Content-Encoding: br\r\n\r\n" + pa.compress(PAGE, "brotli", asbytes=True),
    b"Content-Encoding: zstd\r\n\r\n" + forms.zstd(PAGE),
    b"Content-Type: text/html\r\n\r\n" + PAGE.decode().encode("utf-16"),
    *(b"\r\n<html><meta charset=%b>\x1b$B\xa4\xa2+AOk-\\ud800" % name for name in (b"iso-2022-jp", b"gbk", b"utf-7")),
]


def _record(kind, block):
    fields = b"WARC-Type: %b\r\nWARC-Target-URI: http://a.org/\r\nContent-Length: %d" % (kind, len(block))
    return b"WARC/1.0\r\n%b\r\n\r\n%b\r\n\r\n" % (fields, block)


def seeds():
    for number, response in enumerate(b"HTTP/1.1 200 OK\r\n" + own for own in RESPONSES):
        yield b"\1\0" + response
        records = _record(b"warcinfo", b"a: b"), _record(b"response", response), _record(b"conversion", PAGE)
        yield bytes([0, number]) + b"".join(records)[: -number % 3 * -9 or None]


def check(data, folder):
    is_response, step, data = picked(data, [False, True], [1, 7, 130, 1 << 20])
    (path := folder / "a.warc").write_bytes(data := _record(b"response", data) if is_response else data)
    for skip in (False, True):
        with suppress(RiffleError):
            forms.read(path, skip=skip, extract=False)
    chunks = (data[at : at + step] for at in range(0, len(data), step))
    records = list(RecordWalker(chunks, 1 << 20))
    assert records == list(RecordWalker(iter([data]), 1 << 20))
    if not records:
        return "empty"
    if not all(isinstance(record, CrawlRecord) for record in records):
        return "damaged"
    try:
        theirs = [own.raw_stream.read() for own in WARCIterator(io.BytesIO(data), no_record_parse=True)]
    except Exception:  # It knows fewer versions, and no blank lines at the start.
        return "only ours"
    assert [record.block for record in records] == theirs
    return "equal"
