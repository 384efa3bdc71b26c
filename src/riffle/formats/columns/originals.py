"""Give the objects and lists that SQL only passed on the keys and types that they came with."""

from collections.abc import Sequence
from typing import Any

import msgspec

_encode = msgspec.json.Encoder().encode


def with_originals(result: Any, pairs: Sequence[tuple[Any, Any]]) -> Any:
    """`pairs` are the fields of one row: each as SQL saw it, and as it is."""
    originals: dict[bytes, list[Any]] = {}
    for seen, exact in pairs:
        _note(seen, exact, originals)
    return _restored(result, originals)


def _note(seen: Any, exact: Any, originals: dict[bytes, list[Any]]) -> None:
    if isinstance(seen, dict) and isinstance(exact, dict):
        inner = [(seen.get(key), item) for key, item in exact.items()]
    elif isinstance(seen, list) and isinstance(exact, list):
        inner = list(zip(seen, exact, strict=True))
    else:
        return
    originals.setdefault(_encode(seen), []).append(exact)
    for pair in inner:
        _note(*pair, originals)


def _restored(value: Any, originals: dict[bytes, list[Any]]) -> Any:
    if not isinstance(value, dict | list):
        return value
    # Those that SQL cannot tell apart, such as {"id": 7} and {"id": "7"}, are given back in turn.
    if alike := originals.get(_encode(value)):
        return alike.pop(0) if len(alike) > 1 else alike[0]
    if isinstance(value, dict):
        return {key: _restored(item, originals) for key, item in value.items()}
    return [_restored(item, originals) for item in value]
