"""The step `mask`."""

import ipaddress
import random
from collections import Counter

import pyarrow as pa
import pytest
from helpers import read_rows, write_jsonl, write_parquet

import riffle
from riffle.steps.mask.step import Mask

EMAIL, IP, IP6 = "email@example.com", "192.0.2.1", "2001:db8::1"
EMAILS = [
    *(
        "ann@mail.org",
        "ANN.LEE@MAIL.CO.UK",
        "ann+tag@a-b.museum",
        "o'brien@x.ie",
        "o\u2019neil@x.ie",
        "r&d@x.io",
        "1@163.com",
    ),
    *(
        "josé@correo.es",
        "jose\u0301@münchen.de",
        "иван@почта.рф",
        "ann@xn--80a1acny.xn--p1ai",
        "ann@例子.中国",
        "ann@2x.co.uk",
    ),
    *(
        "ann\uff20mail.jp",
        "ann%40mail.org",
        "ann@[8.8.8.8]",
        '"ann lee"@mail.org',
        "{ann, bo}@uni.edu",
        "an...@gmail.com",
    ),
    *("a**@mail.ru", "ann_lee-2@mail.org", "a" * 500 + "@mail.org", "ann@8.8.8.8.nip.io"),
]
PLACES = [
    *(
        "{}",
        "Ask {}.",
        "({})",
        "<{}>",
        "'{}'",
        '"{}",',
        "[{}](x)",
        "mailto:{}?subject=x",
        "联系{}谢谢",
        "{}으로",
        "«{}»",
    ),
    *(
        "http://x.org/?to={}&a=1",
        "**{}**",
        "_{}_",
        "wait...{}...",
        "a\n{}\nb",
        "😀{}😀",
        r"a\n{}\n",
        "to%3A{}",
        "{}:8080",
    ),
]
STAY = [
    *(
        "logo@2x.png",
        "a/icon@3x.min.WEBP",
        "clip@2x.mp4",
        "art@2x.zip",
        "me@home.jpg",
        "pkg@1.2.3",
        "pkg@1.2.3-rc.next",
    ),
    *(
        "@ann",
        "see @ann.lee",
        "谢谢@ann.lee",
        "medium.com/@ann.lee",
        "ann@localhost",
        "git@github.com:a/b.git",
        "a @ b.com",
    ),
    *("getty@tty1.service", "999.8.8.8", "8.8.8.256", "1.2.3.4.5", "1.000.000.000", "100.000.000.000", "1.2.3"),
    *(
        "version 1.2.3.4",
        "Version: 1.2.3.4",
        "v1.2.3.4",
        "Chrome/120.0.0.0",
        "scipy==1.2.3.4",
        "pip==1.2.3.4",
        "§ 1.2.3.4",
    ),
    *("section 1.2.3.4", 'AssemblyVersion("1.0.0.0")', "lib-1.2.3.4.jar", "10.0.0.1", "127.0.0.1", "192.168.1.1:80"),
    *("172.16.0.1", "255.255.255.0", "224.0.0.1", "0.0.0.0", "a::b", "::1", "fe80::1", "2001:db8::7", "12:30:45"),
    *("x[2000::2]", "2019:12:31 10:00:00", "20:1a:2b:3c:4d:5e", "", EMAIL, IP, IP6),
]
CHAT = [{"role": "user", "content": "I am\nann@mail.org"}, {"role": "assistant", "content": "At 8.8.8.8?"}]
MASKED_CHAT = [{"role": "user", "content": f"I am\n{EMAIL}"}, {"role": "assistant", "content": f"At {IP}?"}]


def masked(texts):
    return Mask().masked(pa.array(texts, pa.large_string()), Counter()).to_pylist()


def build(path, out, *steps, **source):
    summary = riffle.build({"source": {"a": {"path": path, **source}}, "step": list(steps)}, out, workers=1)
    return summary, sorted(read_rows(out / "data"), key=lambda row: row["id"])


@pytest.mark.parametrize("place", PLACES)
def test_an_address_is_masked_whole_wherever_it_stands(place):
    cases = dict.fromkeys(EMAILS, EMAIL) | dict.fromkeys(["8.8.8.8", "203.045.012.001"], IP)
    cases |= dict.fromkeys(["2606:4700:4700::1111", "2A00:1450:4001:081b:0:0:0:200E"], IP6)
    if place == "{}:8080":
        del cases["2606:4700:4700::1111"]  # The port reads as a group.
    assert dict(zip(cases, masked(list(map(place.format, cases))), strict=True)) == {
        address: place.format(own) for address, own in cases.items()
    }


def test_what_only_looks_like_an_address_stays():
    assert masked(STAY) == STAY


@pytest.mark.parametrize(
    "place",
    [
        *("http://{}/a", "root@{}", "ping -v {}", "ip.addr=={}", "IP{}", "TCP/{}", "x.org/Whois/{}", "ClientIP=={}"),
        *("IPv4:{}", "::ffff:{}", "{}/24", "{0}-{0}", "conversion: {}", "the new version\n{}", "host-{}.isp.net"),
    ],
)
def test_a_context_that_marks_no_version_hides_no_address(place):
    assert masked([place.format("8.8.4.4")]) == [place.format(IP)]


def test_names_in_han_and_addresses_in_file_names_are_masked():
    assert masked(["致: 张三@例子.中国", "ann@mail.org.pdf"]) == [f"致: {EMAIL}", f"{EMAIL}.pdf"]


def test_public_is_what_the_standard_library_says():
    rng = random.Random(0)
    firsts = [0, 10, 100, 127, 169, 172, 192, 198, 203, 223, 224, 240]
    addresses = [ipaddress.ip_address(rng.choice(firsts) << 24 | rng.getrandbits(24)) for _ in range(5000)]
    for _ in range(2000):
        groups = [rng.randrange(0x2400, 0x3000), 1, *(rng.choice([0, rng.getrandbits(16)]) for _ in range(6))]
        addresses.append(ipaddress.ip_address(":".join(f"{group:x}" for group in groups)))
    expected = [{4: IP, 6: IP6}[a.version] if a.is_global and not a.is_multicast else str(a) for a in addresses]
    assert masked(list(map(str, addresses))) == expected


def test_masking_twice_changes_nothing_and_no_text_depends_on_another():
    rng = random.Random(0)
    parts = [*EMAILS[:12], *STAY, "8.8.8.8", "2606:4700::1", *" \n.,@:-/('中" * 6]
    texts = ["".join(rng.choices(parts, k=rng.randint(1, 5))) for _ in range(3000)]
    once = masked(texts)
    assert masked(once) == once
    assert [masked([text])[0] for text in texts[:300]] == once[:300]


@pytest.mark.parametrize("unit", ["@", "1.", "a", "a@", "a.", "@a.", "2abc:", "%40", "中"])
def test_a_long_run_does_not_hide_the_addresses_after_it(unit):
    run = unit * 100_000
    assert masked([f"{run} ann@mail.org 8.8.8.8"])[0].endswith(f" {EMAIL} {IP}")


def test_every_plain_address_that_datatrove_finds_in_real_pages_is_masked(web_texts):
    pii = pytest.importorskip("datatrove.pipeline.formatters.pii")
    pattern = pii.PIIFormatter().emails_replacer.regex
    left = {found for text in masked([text for text in web_texts if "@" in text]) for found in pattern.findall(text)}
    assert {address.rpartition("/")[2] for address in left} == {EMAIL}


@pytest.mark.parametrize(
    ("keys", "text", "counts"),
    [
        ({}, f"{EMAIL} {EMAIL} {IP}", {"email": 2, "ip": 1}),
        ({"what": "IP"}, f"a@b.org c@d.org {IP}", {"ip": 1}),
        ({"what": ["email"]}, f"{EMAIL} {EMAIL} 8.8.8.8", {"email": 2}),
    ],
)
def test_a_build_masks_what_is_asked_and_counts_it(tmp_path, out, keys, text, counts):
    texts = ["plain", "a@b.org c@d.org 8.8.8.8", "e@f.org", EMAIL]
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": n, "text": own} for n, own in enumerate(texts)])
    summary, rows = build(path, out, {"kind": "mask", "only": "id != 2", **keys})
    assert [row["text"] for row in rows] == ["plain", text, "e@f.org", EMAIL]
    assert summary.steps["mask"]["masked"] == counts


@pytest.mark.parametrize("what", ["phone", []])
def test_an_unknown_kind_is_refused(corpus, out, what):
    with pytest.raises(riffle.RefusedError, match='`what` must be "email", "ip"'):
        build(corpus, out, {"kind": "mask", "what": what})


@pytest.mark.parametrize("before", [[], [{"kind": "dedup"}]])
@pytest.mark.parametrize("form", ["typed", "mixed", "nested", "parquet"])
def test_the_chat_that_a_text_was_made_from_is_masked_too(tmp_path, out, form, before):
    other = [{"role": "user", "content": [{"text": "bo@mail.org"}] if form == "mixed" else "bo@mail.org"}]
    rows = [{"id": 0, "messages": CHAT}, {"id": 1, "messages": other}]
    if form == "nested":
        rows = [{"id": row["id"], "talk": {"messages": row["messages"]}} for row in rows]
    if form == "parquet":
        path = write_parquet(tmp_path / "a.parquet", pa.Table.from_pylist(rows))
    else:
        path = write_jsonl(tmp_path / "a.jsonl", rows)
    field = "talk.messages" if form == "nested" else "messages"
    summary, written = build(path, out, *before, {"kind": "mask"}, text_field=field)
    assert summary.steps["mask"]["masked"] == {"email": 2, "ip": 1}
    assert form == "mixed" or written[0].get("talk", written[0])["messages"] == MASKED_CHAT
    shown = str(written) + str(riffle.sql(out, "from rows").to_pylist()) + (out / "report.html").read_text()
    assert "mail.org" not in shown
    assert "8.8.8.8" not in shown


def test_rows_that_are_dropped_before_it_leave_no_address_in_the_output(tmp_path):
    texts = [f"{'x' * lead} ann.lee@post.org at 8.8.4.4" for lead in (1, 1, 2, 290)]
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text} for text in texts])
    steps = [{"kind": "keep", "where": "length(text) < 100"}, {"kind": "dedup"}, {"kind": "mask"}]
    riffle.build({"source": {"web": {"path": source}}, "step": steps}, tmp_path / "out")
    excerpts = riffle.sql(tmp_path / "out", "select excerpt from rows order by row")[0].to_pylist()
    assert excerpts == [f"{'x' * lead} email@example.com at 192.0.2.1"[:300] for lead in (1, 1, 2, 290)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/wiki/Special:Contributions/81.2.69.160", "/wiki/Special:Contributions/192.0.2.1"),
        ("User/81.2.69.160", "User/192.0.2.1"),
        ("81.2.69.160.443 > 8.8.8.8.53: reply", "192.0.2.1.443 > 192.0.2.1.53: reply"),
        ("Mozilla/5.0 (X11) Whale/3.21.192.18", "Mozilla/5.0 (X11) Whale/3.21.192.18"),
        ("Mail ann@post.com.Thanks again", "Mail email@example.com.Thanks again"),
    ],
)
def test_what_stands_around_an_address_decides(text, expected, tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": text, "url": "http://x.org/?to=ann@post.org"}])
    riffle.build({"source": {"web": {"path": source}}, "step": [{"kind": "mask"}]}, tmp_path / "out")
    (row,) = riffle.sql(tmp_path / "out", "select excerpt, url from rows").to_pylist()
    assert row == {"excerpt": expected, "url": "http://x.org/?to=email@example.com"}


@pytest.mark.parametrize(
    ("address", "placeholder"),
    [
        *((own, EMAIL) for own in ("a@b.org", "a\uff20b.org", "a%40b.org")),
        *((own, IP) for own in ("8.8.8.8", "81.28.18.8", "181.128.118.188")),
        *((own, IP6) for own in ("2a0F:1::", "3aBc:ffff::1", "2a00:12:3:4:5:6:7:8", "2600:abc::")),
    ],
)
def test_an_address_is_found_wherever_it_lies_among_the_vectors(address, placeholder):
    texts = pa.array(["passed over", *(" " * spaces + address for spaces in range(70))], pa.large_string())
    assert Mask().redacted(texts[1:]).to_pylist() == [" " * spaces + placeholder for spaces in range(70)]


@pytest.mark.parametrize("sign", ["&#64;", "&#064;", "&#x40;", "&commat;", "&amp;#64;"])
def test_an_address_with_entities_is_masked(sign):
    texts = [f"{' ' * lead}ann{sign}x{dot}org" for lead in range(70) for dot in (".", "&#46;")]
    assert {text.strip() for text in masked(texts)} == {EMAIL}
