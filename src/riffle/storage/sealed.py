"""JSON and footers that carry their own checksum, so that a flipped bit cannot pass for a fact."""

import json
import struct
from collections.abc import Callable
from typing import Any

from xxhash import xxh3_64_intdigest

from riffle.storage.identity import hash_value

_FORMAT_WITHOUT_SEAL = 1
_TRAILER = struct.Struct("<2Q")


def seal(contents: dict[str, Any]) -> bytes:
    plain = json.loads(json.dumps(contents))
    return json.dumps({**plain, "seal": hash_value(plain)}).encode()


def unseal(data: bytes) -> dict[str, Any]:
    """Raises ValueError if it is damaged."""
    contents = json.loads(data)
    if not isinstance(contents, dict):
        raise ValueError("not an object")
    if contents.get("format") != _FORMAT_WITHOUT_SEAL and contents.pop("seal", None) != hash_value(contents):
        raise ValueError("its checksum is wrong")
    return contents


def sealed_footer(footer: bytes, item_bytes: int = 1) -> bytes:
    """With the number of its items, and its checksum."""
    return footer + _TRAILER.pack(len(footer) // item_bytes, xxh3_64_intdigest(footer))


def footer_before(end: int, read: Callable[[int, int], bytes], item_bytes: int = 1) -> bytes | None:
    """None if it is damaged. `read` takes an offset and a size."""
    if (end := end - _TRAILER.size) >= 0 and len(trailer := read(end, _TRAILER.size)) == _TRAILER.size:
        items, checksum = _TRAILER.unpack(trailer)
        if (size := items * item_bytes) <= end and xxh3_64_intdigest(footer := read(end - size, size)) == checksum:
            return footer
    return None
