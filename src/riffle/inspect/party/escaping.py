"""Make data safe to print: nothing in it may act on a terminal."""

import re

import msgspec

# The overrides of writing direction can make text read as other text. Joiners and marks are left, as scripts need them.
_ACTIVE = "\x7f-\x9f\u2028-\u202e\u2066-\u2069"
_IN_TEXT = re.compile(f"[\0-\x08\x0b-\x1f{_ACTIVE}\ud800-\udfff]")
_IN_JSON = re.compile(f"[{_ACTIVE}]")


def safe_text(text: str) -> str:
    """Line breaks and tabs stay; other control characters are spelled out."""
    return _IN_TEXT.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def safe_line(text: str) -> str:
    return safe_text(text).replace("\n", "\\n")


def json_line(value: object) -> str:
    """NaN and infinity become null, as in riffle's shards."""
    return _IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", msgspec.json.encode(value).decode())
