"""Decode a page. What it declares holds unless its bytes plainly say otherwise, and a few stray ones say nothing."""

import codecs
import contextlib
import re
from collections.abc import Iterator

from riffle.formats.streams.text import detected_encoding, utf8_evidence, wide_encoding

_IN_HEADER = re.compile(rb"""charset\s*=\s*["']?\s*([\w.:-]+)""", re.IGNORECASE)
_IN_PAGE = re.compile(
    rb"""<!--.{0,4096}?-->|<(?:meta\b[^<>]*?charset|\?xml\b[^<>]*?encoding)\s*=\s*["']?\s*([\w.:-]+)""",
    re.IGNORECASE | re.DOTALL,
)
_SEARCHED_BYTES = 1 << 16
_TAG = re.compile(rb"<[^<>]*>")
_LONG_RUN = re.compile(rb"[\x80-\xff]{4,}")
_SIGN_IN_WORD = re.compile("[¢-ª¬±-³¶¹¼-¾](?=[a-z])|(?<=[a-z])[¡-ª±³¶¹¼-¿]")
_ASCII = bytes(range(128))
_MARKUP = "<a b='\\u0041'>+AOk- ~{"
_FEW = 3
_LABELS = {"windows-874": "cp874", "windows-31j": "cp932", "windows-949": "cp949", "iso-8859-8-i": "iso8859-8"}
# As browsers do, since pages use the letters that Windows added to these.
_WIDER = {
    "ascii": "cp1252",
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "iso8859-11": "cp874",
    "tis-620": "cp874",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "big5": "cp950",
    "euc_kr": "cp949",
    "shift_jis": "cp932",
}
_TWO_BYTES_A_LETTER = ("gb18030", "cp950", "big5hkscs", "cp949", "cp932", "euc_jp")


def decode_page(body: bytes, content_type: bytes) -> tuple[str, bool]:
    """The text, and whether bytes that have no character became U+FFFD."""
    encoding = _encoding(body, content_type)
    try:
        return body.decode(encoding), False
    except UnicodeDecodeError:
        return body.decode(encoding, "replace"), True


def _encoding(body: bytes, content_type: bytes) -> str:
    if body.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    if wide := wide_encoding(body):
        return wide
    if body[:2] in (b"<\0", b"\0<"):
        return "utf-16-le" if body[0] else "utf-16-be"
    declared = _declared(body, content_type)
    if body.isascii():
        shifted = "iso2022_jp" if b"\x1b$B" in body else "utf-8"
        return next((name for name in declared if name.startswith("iso2022")), shifted) if b"\x1b" in body else "utf-8"
    valid, invalid = utf8_evidence(body)
    # Text in a code page is at most about a third valid by chance, but a few Chinese letters may be wholly so.
    if valid > _FEW and valid > 4 * invalid:
        return "utf-8"
    has_few_strays, names = False, list(declared)
    # Servers claim Latin-1 by default, so the page's own word counts first where the bytes bear it out.
    if len(set(names)) == 2 and names[0] == "cp1252" and _is_likelier_than_latin1(body, names[1]):
        names.reverse()
    for name in names:
        if name == "utf-8":
            if invalid <= valid:
                return name
            has_few_strays = invalid <= _FEW
        elif (invalid or name in _TWO_BYTES_A_LETTER) and _fits(body, name):
            return name
    if has_few_strays or invalid <= valid:
        return "utf-8"
    return _guessed(body)


def _is_likelier_than_latin1(body: bytes, encoding: str) -> bool:
    own, latin = body.decode(encoding, "replace"), body.decode("cp1252", "replace")
    if len(_SIGN_IN_WORD.findall(latin)) > _FEW + len(_SIGN_IN_WORD.findall(own)):
        return True
    return own != latin and own == body.decode(_guessed(body), "replace")


def _guessed(body: bytes) -> str:
    # Without the tags, which would repeat a wrong declaration to the detector.
    detected = detected_encoding(_TAG.sub(b"\n", body)) or "cp1252"
    return _WIDER.get(detected, detected)


def _declared(body: bytes, content_type: bytes) -> Iterator[str]:
    """By the server, and then by the page."""
    if found := _IN_HEADER.search(content_type):
        yield from _codec(found[1].decode())
    if label := next((found[1] for found in _IN_PAGE.finditer(body, 0, _SEARCHED_BYTES) if found[1]), None):
        yield from _codec(label.decode())


def _codec(label: str) -> list[str]:
    """None for a label that is unknown, or under which the page's tags could not be ASCII."""
    label = label.lower().removeprefix("x-")
    with contextlib.suppress(LookupError, ValueError):
        name = codecs.lookup(_LABELS.get(label, label)).name
        if _MARKUP.encode().decode(name, "replace") == _MARKUP:
            return [_WIDER.get(name, name)]
    return []


def _fits(body: bytes, encoding: str) -> bool:
    beyond_ascii = len(body.translate(None, _ASCII))
    # Servers claim Latin-1 by default, and any bytes fit that. But its languages have no words of accents alone.
    if encoding == "cp1252" and sum(map(len, _LONG_RUN.findall(body))) > max(beyond_ascii // 2, 4 * _FEW):
        return False
    return body.decode(encoding, "replace").count("\ufffd") <= max(_FEW, beyond_ascii // 50)
