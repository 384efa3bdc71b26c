"""The step `block`."""

import gzip
import random
import shutil
from pathlib import Path

import pytest
from helpers import write_jsonl

import riffle
from riffle.steps.block.domain_list import DomainList

LIST = "example.com\nmünchen.de\nxn--strae-oqa.de\n8.8.4.4\n2606:4700::1\n*.xxx\n"
URLS = {
    **dict.fromkeys(
        [
            *("https://example.com", "HTTP://WWW.Example.COM/A", "http://a.b.example.com:8080/", "example.com:80/a"),
            *("ftp://me:p@ss@example.com/", "http://example.com./", "//example.com/a", "http:\\\\example.com\\a@b.org"),
            *(
                "http://example.com?a=b@c.org",
                "http://example.com#a",
                " <http://example.com/> ",
                "http://ex%61mple.com",
            ),
            *("http://example。com/", "http:/example.com", "http://" + "a." * 5000 + "example.com"),
        ],
        "example.com",
    ),
    **dict.fromkeys(["http://MÜNCHEN.de", "http://www.xn--mnchen-3ya.de", "mu\u0308nchen.de"], "xn--mnchen-3ya.de"),
    **dict.fromkeys(["http://8.8.4.4:80/", "http://134743044/", "http://[::ffff:8.8.4.4]/"], "8.8.4.4"),
    **{"http://straße.de": "xn--strae-oqa.de", "http://[2606:4700:0::1]:80/": "2606:4700::1", "http://a.xxx": "xxx"},
    **dict.fromkeys(
        [
            *(
                "http://notexample.com",
                "http://example.com.org",
                "http://example.com@b.org",
                "http://b.org/example.com",
            ),
            *(
                "b.org/?to=http://example.com",
                "http://strasse.de",
                "http://1.8.8.4.4",
                "/example.com",
                "http://[",
                "",
                None,
            ),
        ]
    ),
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("list.txt").write_text(LIST)


def build(rows, *before, running=None, **keys):
    write_jsonl(Path("a.jsonl"), [{"text": "page", **row} for row in rows])
    steps = [*before, {"kind": "block", "domains": "list.txt", **keys}]
    return riffle.build({"source": {"a": {"path": "a.jsonl"}}, "step": steps}, "out", workers=1, **(running or {}))


def details():
    return riffle.sql("out", "select detail from rows order by row")["detail"].to_pylist()


def test_a_domain_and_its_subdomains_are_dropped_however_the_url_is_spelled():
    step = build([{"url": url} for url in URLS]).steps["block"]
    assert dict(zip(URLS, details(), strict=True)) == URLS
    assert step["dropped"] == {"listed domain": sum(map(bool, URLS.values()))}
    assert step["without_url"] == 3
    assert step["lists"] == [{"file": "list.txt", "domains": 6, "lines_ignored": 0, "first_ignored": []}]


def test_random_hosts_are_dropped_as_a_set_of_suffixes_says():
    rng = random.Random(0)

    def name(labels):
        return ".".join("".join(rng.choices("ab", k=rng.randint(1, 3))) for _ in range(labels))

    listed, hosts = [name(rng.randint(2, 3)) for _ in range(200)], [name(rng.randint(1, 5)) for _ in range(2000)]
    Path("list.txt").write_text("\n".join(listed[:100]))
    Path("more.txt").write_text("\n".join(listed[100:]))
    build([{"url": f"http://{host}/"} for host in hosts], domains=["list.txt", "more.txt"])
    assert details() == [max((d for d in listed if f".{h}".endswith(f".{d}")), key=len, default=None) for h in hosts]


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_lists_are_read_as_they_come(encode):
    entries = [
        *("  A.org\t", "*.b.org", ".c.org.", "0.0.0.0 d.org", "127.0.0.1\te.org  f.org # ads", "||g.org^", '"h.org",'),
        *("https://me@i.org:8080/", "j.org#ads", "||k.org^$important", ":: l.org"),
    ]
    others = [
        "# z.org",
        "",
        "! z.org",
        "[Adblock Plus 2.0]",
        "127.0.0.1 localhost",
        "::1 ip6-loopback",
        "0.0.0.0 0.0.0.0",
    ]
    Path("list.txt").write_bytes(encode("\n".join(["Domain Name", *others, *entries])))
    step = build([{"url": f"http://www.{letter}.org"} for letter in "abcdefghijklz"]).steps["block"]
    assert details() == [*(f"{letter}.org" for letter in "abcdefghijkl"), None]
    assert step["lists"][0]["domains"] == 12


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "lists no domain"),
        (b"# none\n", "lists no domain"),
        (b"a.org\nb.org/ann\n", "list.txt, line 2: 'b.org/ann' has a path"),
        (b"a.org\n\ncom\n", r"line 3: 'com' is one word; a whole top-level domain is written \*.com"),
        (b"1,a.org\n2,b.org\n", "line 1: '1,a.org' is no domain. Mend or remove that line, and 1 more"),
        *((line, "line 1") for line in (b"a.org##.ad", b"@@||a.org^", b"ann@a.org", b"a.org b.org", b"1.2.3.0/24")),
        *((line, "line 1") for line in (b"||a.org^$image", b"m\xfcnchen.de", b"a*.org", b"a..org", b"999.1.1.1")),
        (gzip.compress(b"a.org\n" * 100, mtime=0)[:-9], "cut short"),
    ],
)
def test_a_file_that_is_no_list_of_domains_is_refused(content, message):
    Path("list.txt").write_bytes(content)
    with pytest.raises(riffle.RefusedError, match=message):
        build([{"url": "a.org"}])
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"domains": "no.txt"}, "Cannot read"), ({"domains": []}, "names no file"), ({"field": "link"}, "column 'link'")],
)
def test_a_missing_list_or_field_is_refused(keys, message):
    with pytest.raises(riffle.RefusedError, match=message):
        build([{"url": "a.org"}], **keys)


def test_a_few_odd_lines_of_a_long_list_are_ignored_and_named():
    Path("list.txt").write_text("".join(f"site{n}.org\n" for n in range(150_000)) + "com\nb.com/ann\n")
    summary = build([{"url": "b.com/bo"}, {"url": "site149999.org"}])
    assert details() == [None, "site149999.org"]
    assert summary.steps["block"]["lists"][0]["first_ignored"] == [150_001, 150_002]


def test_the_url_is_found_in_the_metadata_or_in_a_named_field():
    url = "http://example.com"
    rows = [{"url": url}, {"url": "", "meta": {"url": url}}, {"metadata": {"url": url}}, {"meta": 3, "link": url}]
    build(rows)
    assert details() == ["example.com"] * 3 + [None]
    build(rows, field="link", running={"update": True})
    assert details() == [None] * 3 + ["example.com"]


def test_a_url_that_is_no_string_is_named():
    with pytest.raises(riffle.DataError, match="'url' is not a string"):
        build([{"url": "a.org"}, {"url": ["example.com"]}])


def test_the_url_is_the_one_that_earlier_steps_left():
    rows = [{"url": "example.com", "link": "a.org"}, {"url": "a.org", "link": "example.com"}, {"url": "example.com"}]
    build(rows, {"kind": "select", "columns": {"text": "text", "url": "link"}})
    assert details() == [None, "example.com", "example.com"]


def test_a_list_counts_by_its_content():
    rows = [{"url": "example.com"}, {"url": "a.org"}]
    build(rows)
    moved = Path("list.txt").rename("moved.txt").absolute()
    assert build(rows, domains=moved).units_run == 0
    assert str(moved.parent) not in Path("out/README.md").read_text()
    moved.write_text("a.org")
    with pytest.raises(riffle.RefusedError, match="--update"):
        build(rows, domains=moved)
    build(rows, domains=moved, running={"update": True})
    assert details() == [None, "a.org"]


def test_a_worker_uses_the_planned_list_or_fails(cache):
    Path("list.txt").write_text("planned.org")
    planned = DomainList.at(Path("list.txt"))
    shutil.copy("list.txt", "kept.txt")
    Path("list.txt").write_text("other.org\nanother.org")
    with pytest.raises(riffle.RefusedError, match="has changed since the job was planned"):
        planned.load()
    DomainList.at(Path("kept.txt")).load()
    assert planned.summary()["domains"] == 1
