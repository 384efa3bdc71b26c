"""WARC and WET: every page is a row, every other record is counted, and damage is named."""

import gzip
import io
import json
import sys
import zlib

import forms
import pyarrow as pa
import pytest
from helpers import cli, multiset, read_jsonl, read_rows

import riffle
from riffle.formats.crawl import main_text
from riffle.formats.crawl.charsets import decode_page
from riffle.formats.files import opening
from riffle.formats.files.pieces import split
from riffle.formats.reader import PieceReader, View

pytestmark = pytest.mark.usefixtures("cache")

DATE = "2024-05-18T01:58:10Z"
RUSSIAN = "Съешь же ещё этих мягких французских булок, да выпей чаю. Погода сегодня хорошая, и мы идём гулять в парк."
FRENCH = "Le café où nous étions était déjà fermé à cette heure-là."
CHINESE = "今天天气很好，我们一起去公园散步，然后回家吃饭。"
TEXTS = [f"Page {number} is about {FRENCH}\r\n\r\nWARC/1.0 is its format.\n" for number in range(4)]


def record(kind, block, number=0, length=None, **fields):
    own = {"WARC-Type": kind, "WARC-Target-URI": f"http://site/{number}", "WARC-Date": DATE}
    own |= {"WARC-Record-ID": f"<urn:{number}>", **{key.replace("_", "-"): value for key, value in fields.items()}}
    own["Content-Length"] = len(block) if length is None else length
    header = "".join(f"{key}: {value}\r\n" for key, value in own.items())
    return f"WARC/1.0\r\n{header}\r\n".encode() + block + b"\r\n\r\n"


def response(body, *headers, status=200, served="text/html", **fields):
    lines = [f"HTTP/1.1 {status} X", *([f"Content-Type: {served}"] if served else []), *headers, "", ""]
    return record("response", "\r\n".join(lines).encode() + body, **fields)


def page(text):
    return f"<html><body><nav><a href=/>Home</a></nav><main><p>{text}</p></main></body></html>"


def row(text, number=0):
    return {"text": text, "url": f"http://site/{number}", "id": f"<urn:{number}>", "date": DATE}


def members(records):
    return b"".join(map(gzip.compress, records))


WET = [record("conversion", text.encode(), n, Content_Type="text/plain") for n, text in enumerate(TEXTS)]
ROWS = [row(text, number) for number, text in enumerate(TEXTS)]
INFO = record("warcinfo", b"software: test")
WARC = [
    INFO,
    *(response(page(f"Page {n} of the crawl.").encode(), number=n) for n in range(3)),
    response(b"<html></html>", number=3),
    *(record(kind, b"x") for kind in ("request", "metadata", "revisit", "novelty")),
    *(response(page("No page.").encode(), status=status) for status in (301, 404, 503, 206)),
    response(b"p {}", served="text/css"),
    response(b"%PDF-1.4 mislabelled"),
    response(gzip.compress(b"x" * 99)[:10] + b"\xff" * 20, "Content-Encoding: gzip"),
    record("response", b"site. 60 IN A 192.0.2.1", Content_Type="text/dns"),
]
PAGES = [*(row(f"Page {n} of the crawl.", n) for n in range(3)), row("", 3)]
OTHERS = {"not HTML": 3, "error status": 2} | dict.fromkeys(
    ["warcinfo", "request", "metadata", "revisit", "other type", "redirect", "other status", "broken body"], 1
)


@pytest.fixture
def read(tmp_path):
    return lambda data, name="a.warc", **reading: forms.read(forms.write(tmp_path, {name: data}) / name, **reading)


@pytest.fixture
def without_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "resiliparse", None)
    main_text._extractor.cache_clear()


@pytest.mark.parametrize("name", ["a.warc.wet.gz", "part-0", "a.jsonl"])
@pytest.mark.parametrize("pack", [b"".join, members, lambda records: forms.zstd(b"".join(records)), b"\r\n".join])
def test_wet_is_read_in_any_container_under_any_name(read, without_extra, pack, name):
    assert read(pack([INFO, *WET]), name) == (ROWS, [])


def test_headers_are_read_as_other_writers_spell_them(read):
    header = b"WARC/0.18\nwarc-type:conversion\nWARC-TARGET-URI: <http://site/0> \nX: a\n b\nWarc-Record-Id: <urn:0>\n"
    assert read(header + f"WARC-Date: {DATE}\ncontent-length:  2 \n\nHi\n\n".encode()) == ([row("Hi")], [])


def test_a_stray_byte_in_wet_is_replaced_and_counted(tmp_path, out):
    forms.write(tmp_path, {"a.wet": WET[0] + record("conversion", FRENCH.encode() + b"\xff", 1)})
    for stage in (riffle.shuffle, riffle.annotate):
        assert stage(tmp_path / "a.wet", out / stage.__name__).repairs == {"pages_with_stray_bytes": 1}
        assert multiset(read_rows(out / stage.__name__)) == multiset([ROWS[0], row(FRENCH + "\ufffd", 1)])


def test_what_warcio_writes_is_read_as_fastwarc_and_resiliparse_read_it(read):
    from fastwarc.warc import ArchiveIterator, WarcRecordType
    from resiliparse.extract.html2text import extract_plain_text
    from warcio.statusandheaders import StatusAndHeaders
    from warcio.warcwriter import WARCWriter

    writer = WARCWriter(file := io.BytesIO())
    for text in (FRENCH, RUSSIAN * 9000, CHINESE):
        headers = StatusAndHeaders("200 OK", [("Content-Type", "text/html")], protocol="HTTP/1.0")
        body = page(text).encode()
        own = writer.create_warc_record("http://site/", "response", io.BytesIO(body), len(body), http_headers=headers)
        writer.write_record(own)
    expected = [
        {"text": extract_plain_text(own.reader.read().decode(), main_content=True), "url": "http://site/"}
        | {"id": own.record_id, "date": own.headers["WARC-Date"]}
        for own in ArchiveIterator(io.BytesIO(file.getvalue()), record_types=WarcRecordType.response)
    ]
    assert len(expected) == 3 and read(file.getvalue()) == (expected, [])


def test_every_command_gives_the_pages_and_counts_the_other_records(tmp_path, out):
    folder = forms.write(tmp_path / "in", {"a.warc.gz": members(WARC)})
    recipe = {"source": {"web": {"path": str(folder)}}}
    summaries = [stage(folder, out / stage.__name__) for stage in (riffle.shuffle, riffle.annotate, riffle.run)]
    summaries += [riffle.dedup(folder, out / "dedup"), riffle.build(recipe, out / "build")]
    assert [(own.rows_in, own.rows_out, own.records_passed_over) for own in summaries] == [(4, 4, OTHERS)] * 5
    assert riffle.count(folder).records_passed_over == OTHERS
    assert riffle.report(folder, tmp_path / "report.html").records_passed_over == OTHERS
    assert riffle.shuffle(folder, out / "dry", dry_run=True).units_to_run
    assert list(riffle.load(folder)) == read_rows(out / "dedup") == PAGES
    assert multiset(read_rows(out / "shuffle")) == multiset(read_rows(out / "annotate")) == multiset(PAGES)
    assert multiset(read_rows(out / "build/data")) == multiset(own | {"source": "web"} for own in PAGES)
    assert "passed over 13 records with no document (not HTML: 3; " in cli("count", folder).stderr
    for words, shown in ((["-i", 1, "-n", 2], PAGES[1:3]), (["-i", -2], PAGES[2:3]), (["-n", 9], PAGES)):
        lines = cli("inspect", folder, *words, "--json").stdout.splitlines()
        assert multiset(map(json.loads, lines)) == multiset(shown)


@pytest.mark.parametrize("as_stored", [False, True])
def test_a_range_of_rows_has_its_texts(tmp_path, as_stored):
    (piece,) = split(opening.open_input(forms.write(tmp_path, {"a.warc": b"".join(WARC)})).files)
    (batch,) = PieceReader(piece).batches(View("text", as_stored=as_stored), range(1, 3))
    assert batch.texts.to_pylist() == [own["text"] for own in PAGES[1:3]]


def test_a_repeat_is_named_by_its_record(tmp_path, out):
    riffle.dedup(forms.write(tmp_path / "in", {"a.wet": INFO + WET[0] * 2}), out)
    (dropped,) = read_rows(out / "_dropped")
    assert (dropped["place"], dropped["kept_place"]) == ("record 3", "record 2")


def test_a_hive_folder_gives_its_column_to_pages(tmp_path):
    assert forms.read(forms.write(tmp_path, {"dump=x/a.wet": WET[0]}))[0] == [ROWS[0] | {"dump": "x"}]


def test_html_is_left_on_request_and_nothing_stale_is_served(tmp_path, out, monkeypatch):
    folder, html = forms.write(tmp_path / "in", {"a.warc": WARC[1]}), page("Page 0 of the crawl.")
    assert [riffle.load(folder, extract=extract)[0]["text"] for extract in (True, False)] == [PAGES[0]["text"], html]
    riffle.build({"source": {"web": {"path": str(folder), "extract": False}}}, tmp_path / "built")
    assert read_rows(tmp_path / "built/data")[0]["text"] == html
    riffle.shuffle(folder, out)
    assert "--no-extract is new" in cli("shuffle", folder, out, "--no-extract", status=2).stderr
    monkeypatch.setattr(opening, "extractor_version", lambda: "99")
    with pytest.raises(riffle.RefusedError, match=r'resiliparse was .*, now "99"'):
        riffle.shuffle(folder, out)
    assert not riffle.shuffle(folder, out, update=True).units_reused
    riffle.shuffle(folder, out, extract=False, update=True)
    assert read_rows(out) == [row(html)]


@pytest.mark.parametrize("name", ["a.warc.gz", "part-0"])
def test_html_without_the_extra_is_refused_before_any_work(tmp_path, out, without_extra, name):
    folder = forms.write(tmp_path / "in", {name: members(WARC)})
    with pytest.raises(riffle.RefusedError, match=r"resiliparse.*\[crawl\]"):
        riffle.shuffle(folder, out)
    assert not out.exists()
    assert riffle.shuffle(folder, out, extract=False).rows_out == len(PAGES)


def chunked(body):
    parts = [body[at : at + 50] for at in range(0, len(body), 50)]
    return b"".join(b"%X;a=b\r\n%s\r\n" % (len(part), part) for part in parts) + b"0\r\n\r\n"


CODINGS = [
    (chunked, ["Transfer-Encoding: chunked"]),
    (gzip.compress, ["Content-Encoding: gzip"]),
    (gzip.compress, []),
    (lambda body: gzip.compress(body) + b"<!-- cached -->", ["content-encoding: X-GZIP"]),
    (lambda body: chunked(gzip.compress(body)), ["Transfer-Encoding: chunked", "Content-Encoding: gzip"]),
    (zlib.compress, ["Content-Encoding: deflate"]),
    (lambda body: zlib.compress(body)[2:-4], ["Content-Encoding: deflate"]),
    (lambda body: pa.compress(body, "brotli", asbytes=True), ["Content-Encoding: br"]),
    (forms.zstd, ["Content-Encoding: zstd"]),
]


@pytest.mark.parametrize(("encode", "headers"), CODINGS)
@pytest.mark.parametrize("start", ["", "\n", "\ufeff", "cafe\r\n", "3", ";"])
def test_a_body_is_decoded_whether_or_not_the_crawler_did_so(read, encode, headers, start):
    html = start + page(FRENCH * 9)
    stored = response(encode(html.encode()), *headers) + response(html.encode(), *headers)
    assert read(stored, extract=False) == ([row(html.removeprefix("\ufeff"))] * 2, [])


@pytest.mark.parametrize(("encode", "headers"), CODINGS)
def test_a_body_that_the_crawler_cut_gives_its_start(read, encode, headers):
    html = page(" ".join(map(str, range(40_000))))
    (found,), _ = read(response(encode(html.encode())[:-900], *headers, WARC_Truncated="length"), extract=False)
    assert html.startswith(found["text"]) and len(found["text"]) > len(html) / 2


@pytest.mark.parametrize(("encode", "headers"), CODINGS[1:])
def test_a_bomb_is_a_bad_record(read, encode, headers):
    data = response(encode(b" " * (3 << 20)), *headers) + WARC[1]
    rows, (error,) = read(data, skip=True, max_record=1 << 20)
    assert rows == PAGES[:1] and "record 1: a page that unpacks" in str(error) and "--max-record" in str(error)


def test_only_a_page_is_held_to_the_limit(read):
    body = b"x" * (3 << 20)
    assert read(response(body, served="video/mp4") + WARC[1], max_record=1 << 20) == (PAGES[:1], [])
    with pytest.raises(riffle.DataError, match=r"record 1: .*--max-record"):
        read(response(body), max_record=1 << 20, skip=True)
    with pytest.raises(riffle.DataError, match="cut short"):
        read(response(body, served="video/mp4")[:-999], max_record=1 << 20)


def test_a_page_is_known_without_its_served_type(read):
    body = page("Page 0 of the crawl.").encode()
    stored = [
        response(body, served=None),
        response(body, served="text/plain", WARC_Identified_Payload_Type="application/xhtml+xml"),
        record("resource", body, Content_Type="text/html"),
        record("response", b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\n\r\n" + body),
        response(b"no markup", served=None),
    ]
    assert read(b"".join(stored)) == (PAGES[:1] * 4, [])


def test_tags_past_a_browsers_depth_are_dropped_and_their_text_is_kept():
    deep = "<div>" * 50_000 + "one<b>two</b></div><div>three<script>'<div>'</script>" + "</div>" * 50_000 + "four"
    assert main_text._flattened(deep).count("<div>") == 513
    assert main_text.main_text(deep).split() == ["onetwo", "three", "four"]
    assert main_text._flattened("<div/>" * 999).count("<div/>") == 512
    wide = "<ul>" + "<li><img src=a><div><span>one</div>" * 2000 + "<svg>" + "<path/>" * 2000
    assert main_text._flattened(wide) == wide


@pytest.mark.parametrize(
    ("text", "encoding", "served", "meta"),
    [
        (FRENCH, "utf-8-sig", "cp1251", ""),
        (FRENCH, "utf-16", "utf-8", ""),
        (FRENCH, "utf-8", "utf-16", ""),
        (FRENCH, "utf-8", "iso-8859-1", ""),
        ("é", "utf-8", "", "latin1"),
        (FRENCH + "’", "cp1252", "iso-8859-1", "koi8-r"),
        (FRENCH, "cp1252", "utf-8", ""),
        (FRENCH, "cp1252", "rot13", "hex"),
        (RUSSIAN, "koi8-r", "", "KOI8-R"),
        (RUSSIAN, "cp1251", "iso-8859-1", "windows-1251"),
        (RUSSIAN, "cp1251", "utf-8", "utf-8"),
        (RUSSIAN, "cp1251", "", ""),
        (CHINESE + "镕", "gbk", "gb2312", ""),
        ("联通", "gbk", "gbk", ""),
        ("日本語①", "cp932", "x-sjis", ""),
        ("日本語", "iso-2022-jp", "", "ISO-2022-JP"),
    ],
)
def test_a_page_is_decoded_as_its_author_meant(text, encoding, served, meta):
    html = f'<!-- <meta charset="cp866"> --><meta content="text/html; charset={meta}"><p>{text}</p>'
    assert decode_page(html.encode(encoding), f"text/html; charset={served}".encode()) == (html, False)


@pytest.mark.parametrize("stray", [b"\xff", "語".encode()[:1]])
@pytest.mark.parametrize(
    ("text", "encoding", "served"),
    [(FRENCH, "utf-8", ""), (RUSSIAN, "utf-8", "cp1251"), ("Plain", "utf-8", "utf-8"), (CHINESE, "gbk", "gbk")],
)
def test_a_stray_byte_does_not_change_a_pages_encoding(text, encoding, served, stray):
    assert decode_page(text.encode(encoding) + stray, f"charset={served}".encode()) == (text + "\ufffd", True)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_cut_within_a_record_is_named(read, pack):
    first, second = pack(WET[0]), pack(WET[1])
    for size in range(1, len(second)):
        with pytest.raises(riffle.DataError, match=r"a.warc, record [23]: .* cut short.*download the file again"):
            read(first + second[:size])
        rows, (error,) = read(first + second[:size], skip=True)
        assert rows in (ROWS[:1], ROWS[:2]) and error.is_cut and not error.is_whole_file


def test_no_flipped_byte_of_gzip_alters_a_row(read):
    sound = members(WET[:2])
    for at in range(len(sound)):
        rows, errors = read(sound[:at] + bytes([sound[at] ^ 16]) + sound[at + 1 :], skip=True)
        assert rows == ROWS[: len(rows)] and (errors or len(rows) == 2)


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        *((record("conversion", b"Some text.\n", length=11 + off), "Content-Length") for off in (-9, -1, 1, 2, 4, 99)),
        *((record("conversion", b"Text", length=length), "Content-Length") for length in (10**6, 10**15)),
        *((record("conversion", b"Text", length=length), "damaged header") for length in ("", "-4", "4x")),
        (WET[1].replace(b"WARC-Type", b"WARC-Typo"), "damaged header"),
        (WET[1][:50], "damaged header"),
        (WET[1][:50] + bytes(len(WET[1])) + WET[1][50:], "damaged header"),
        (WET[1][:-30], "Content-Length"),
        (b"X" + WET[1][1:], "no WARC record"),
        pytest.param(b"\0garbage" * 300_000, "no WARC record", id="garbage"),
    ],
)
@pytest.mark.parametrize("pack", [b"".join, members])
def test_damage_between_sound_records_loses_none_of_them(read, pack, damaged, cause):
    data = pack([WET[0], damaged, *WET[2:]])
    with pytest.raises(riffle.DataError, match=rf"a.warc, record 2: .*{cause}.*byte {len(WET[0])}.*again"):
        read(data)
    rows, (error,) = read(data, skip=True)
    assert rows == [ROWS[0], *ROWS[2:]] and error.original == damaged and not error.is_cut


def test_a_stage_that_skips_lists_the_cut_file(tmp_path, out):
    folder = forms.write(tmp_path / "in", {"a.wet": b"".join(WET)[:-20] + bytes(5000), "b.wet": WET[0][:99]})
    summary = riffle.annotate(folder, out, on_error="skip")
    assert (summary.rows_out, summary.files_cut, summary.files_rejected) == (3, ["a.wet", "b.wet"], ["b.wet"])
    (rejected,) = read_jsonl(out / "_rejected/a.wet/part-000000.jsonl")
    assert (rejected["place"], rejected["reason"]) == ("record 4", "the web archive is cut short")


@pytest.mark.parametrize(
    ("warc", "wet"),
    [
        ("segments/1/warc/a.warc.gz", "segments/1/wet/a.warc.wet.gz"),
        ("a.warc", "WETs/a.wet.gz"),
        ("html/CC-MAIN-1.warc.gz", "text/CC-MAIN-1.warc.wet.gz"),
    ],
)
def test_a_wet_file_beside_its_own_warc_file_asks_for_a_choice(tmp_path, out, warc, wet):
    folder = forms.write(tmp_path / "in", {warc: members(WARC), wet: members(WET)})
    recipe = {"source": {"web": {"path": [str(folder / warc), str(folder / wet)]}}}
    for read in (
        riffle.load,
        riffle.count,
        lambda f: riffle.shuffle(f / "**/*", out),
        lambda _: riffle.build(recipe, out),
    ):
        with pytest.raises(riffle.RefusedError, match="hold the same pages"):
            read(folder)
    assert list(riffle.load(folder, include="*.wet*")) == ROWS
    assert list(riffle.load(folder, exclude="*.wet*")) == PAGES


def test_twins_that_were_put_side_by_side_are_both_read(tmp_path):
    folder = forms.write(tmp_path, {"a.warc.gz": members(WARC), "a.warc.wet.gz": members(WET)})
    with pytest.warns(UserWarning, match="each comes twice"):
        assert list(riffle.load(folder)) == [*PAGES, *ROWS]


def test_files_of_one_name_in_two_crawls_are_both_read(tmp_path):
    folder = forms.write(tmp_path, {"2023/warc/0.warc.gz": members(WARC), "2024/wet/0.warc.wet.gz": members(WET)})
    assert list(riffle.load(folder)) == [*PAGES, *ROWS]


def test_a_crawls_lists_and_indexes_are_passed_over(tmp_path):
    beside = dict.fromkeys(["wet.paths.gz", "a.cdx", "cdx-00000.gz", "wat/b.warc.wat.gz"], gzip.compress(b"x y"))
    folder = forms.write(tmp_path / "in", beside | {"a.warc.gz": members(WARC), "b.warc.wet.gz": members(WET)})
    assert list(riffle.load(folder)) == [*PAGES, *ROWS]
    assert set(riffle.count(folder).ignored_examples) == set(beside)
    assert list(riffle.load(folder, include="*.wet*")) == list(riffle.load(folder / "**/*.wet.gz")) == ROWS


def test_a_url_may_end_as_a_record_begins(tmp_path):
    url = "http://site/wiki/WARC/1.0"
    folder = forms.write(tmp_path, {"a.wet": record("conversion", b"A page.", WARC_Target_URI=url) + WET[0]})
    assert [own["url"] for own in riffle.load(folder)] == [url, ROWS[0]["url"]]


@pytest.mark.parametrize(
    ("text", "encoding", "served", "tag"),
    [
        (
            "Wczoraj wieczorem poszliśmy nad rzekę, żeby łowić ryby, choć padał śnieg.",
            "iso-8859-2",
            "iso-8859-1",
            "iso-8859-2",
        ),
        (
            "Hier soir, nous sommes allés à la rivière pour pêcher près du château.",
            "cp1252",
            "iso-8859-1",
            "iso-8859-2",
        ),
        ("これは日本語のページです。", "iso-2022-jp", "", ""),
    ],
)
def test_the_bytes_decide_between_a_servers_default_and_the_page(text, encoding, served, tag, tmp_path):
    body = f'<meta charset="{tag}">{page(text)}'.encode(encoding)
    folder = forms.write(tmp_path, {"a.warc": response(body, served=f"text/html; charset={served}")})
    assert riffle.load(folder)[0]["text"] == text
