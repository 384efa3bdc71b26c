"""JSON that carries its own checksum, so that a flipped bit cannot pass for a fact."""

import json
from typing import Any

from riffle.storage.identity import hash_value

_FORMAT_WITHOUT_SEAL = 1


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
