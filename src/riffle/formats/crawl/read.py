"""Read the pages of a WARC or WET file as rows, and count its other records."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from functools import lru_cache

import msgspec
import pyarrow as pa

from riffle.formats.batch import Batch
from riffle.formats.crawl.charsets import decode_page
from riffle.formats.crawl.http import BombError, BrokenBodyError, Response, is_binary
from riffle.formats.crawl.main_text import main_text
from riffle.formats.crawl.records import CrawlRecord, Damage, RecordWalker
from riffle.formats.files.options import Reading
from riffle.formats.jsonl.converted import Converted, ConvertedRow, RefusedRecordError
from riffle.formats.jsonl.lines import Lines
from riffle.kernels.buffers import as_binaries, joined

_FIELDS = ("text", "url", "id", "date")
_HTML = re.compile(rb"\s*(text/html|application/xhtml)", re.IGNORECASE)
_PLAIN = re.compile(rb"\s*(text/plain|\Z)", re.IGNORECASE)
_UNTYPED = re.compile(rb"\s*(application/http|\Z)", re.IGNORECASE)
_OPENS_HTML = re.compile(rb"<(!doctype html|html|head|body|title|div|p|h1)[\s>]", re.IGNORECASE)
_SNIFFED_BYTES = 1024
_MAY_HOLD_HTML = ("response", "resource", "conversion")
_NEVER_PAGES = ("warcinfo", "request", "metadata", "revisit", "continuation")
_STATUSES = {3: "redirect", 4: "error status", 5: "error status"}
_TEXT, _NOT_HTML = "text", "not HTML"


class _NoPageError(Exception):
    """Its argument is what the record is instead."""


def crawl_records(
    chunks: Iterator[bytes],
    reading: Reading,
    repairs: Counter[str],
    passed_over: Counter[str],
    needed: Container[int] | None,
) -> Iterator[ConvertedRow]:
    """HTML whose row is not `needed` gives an empty text, which saves most of the work."""
    rows = 0
    for number, record in enumerate(RecordWalker(chunks, reading.max_record), 1):
        if isinstance(record, Damage):
            yield ConvertedRow(number, record.original, record.problem, record.is_cut)
            continue
        text, kind = record.block, _kind(record.type, record.content_type)
        try:
            if kind != _TEXT:
                body, content_type = _html(record, kind, reading.max_record)
                html = _decoded(body, content_type, repairs) if needed is None or rows in needed else ""
                text = (main_text(html) if html and reading.extract else html).encode()
        except _NoPageError as error:
            passed_over[error.args[0]] += 1
            continue
        except BombError:
            problem = f"a page that unpacks to too much (over {reading.max_record >> 20} MB). Raise --max-record"
            yield ConvertedRow(number, record.header + record.block, problem)
            continue
        if not record.is_whole:
            raise RefusedRecordError(number, reading.too_long())
        url = record.url.strip()
        if url[:1] == b"<":  # Wget follows a slip in the standard.
            url = url[1:].removesuffix(b">")
        yield ConvertedRow(number, text, None, False, (url, record.id.strip(), record.date.strip()))
        rows += 1


@lru_cache(maxsize=256)
def _kind(record_type: bytes, content_type: bytes) -> str:
    name = record_type.strip().lower().decode(errors="replace")
    if name == "conversion" and _PLAIN.match(content_type):
        return _TEXT
    return name if name in (*_MAY_HOLD_HTML, *_NEVER_PAGES) else "other type"


def _html(record: CrawlRecord, kind: str, limit: int) -> tuple[bytes, bytes]:
    """The page, and the type that it was served with."""
    if kind not in _MAY_HOLD_HTML:
        raise _NoPageError(kind)
    response = Response.parse(record.block) if kind == "response" else None
    response = response or Response(200, {b"content-type": record.content_type}, record.block)
    if response.status not in (200, 203):
        raise _NoPageError(_STATUSES.get(response.status // 100, "other status"))
    served = response.fields.get(b"content-type", b"")
    is_named_html = _HTML.match(served) or _HTML.match(record.payload_type)
    if not is_named_html and not _UNTYPED.match(served):
        raise _NoPageError(_NOT_HTML)
    try:
        body = response.body(limit)
    except BrokenBodyError:
        raise _NoPageError("broken body") from None
    if is_binary(body) or not (is_named_html or _OPENS_HTML.search(body, 0, _SNIFFED_BYTES)):
        raise _NoPageError(_NOT_HTML)
    return body, served


def _decoded(body: bytes, content_type: bytes, repairs: Counter[str]) -> str:
    text, has_strays = decode_page(body, content_type)
    repairs.update({"pages_with_stray_bytes": 1} if has_strays else {})
    return text


def pages_as_lines(pages: Converted, repairs: Counter[str]) -> Lines:
    lines = [msgspec.json.encode(dict(zip(_FIELDS, _strings(page, repairs), strict=True))) for page in pages.rows]
    return Lines.joined(lines, pages.error, pages.places)


def pages_as_batch(pages: Converted, repairs: Counter[str]) -> Batch:
    """Without the way through JSON, which would take as long as all the rest."""
    columns = [[page.data for page in pages.rows], *zip(*(page.cells for page in pages.rows), strict=True)]
    try:
        arrays = [as_binaries(*joined(column)).cast(pa.large_string()) for column in columns]
    except pa.ArrowInvalid:
        mended = zip(*(_strings(page, repairs) for page in pages.rows), strict=True)
        arrays = [pa.array(column, pa.large_string()) for column in mended]
    return Batch(pa.RecordBatch.from_arrays(arrays, _FIELDS), pages.error, pages.places)


def _strings(page: ConvertedRow, repairs: Counter[str]) -> list[str]:
    """WET's text is UTF-8 by its standard, and is first checked here."""
    try:
        text = page.data.decode()
    except UnicodeDecodeError:
        text = _decoded(page.data, b"charset=utf-8", repairs)
    return [text, *(cell.decode(errors="replace") for cell in page.cells)]
