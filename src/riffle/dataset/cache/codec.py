"""Rows as msgpack, with extensions for arrays and the types of Parquet.

Never pickle: other users may write to the cache, and reading it must not run their code.
"""

import datetime as dt
import decimal
import math
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgpack
import numpy as np

_ARRAY, _SCALAR, _TENSOR, _INTEGER, _DECIMAL, _UUID, _DATETIME, _DATE, _TIME, _DURATION = range(1, 11)


def encode(value: Any) -> bytes:
    """Raises TypeError for a value that cannot be stored. Tuples come back as lists, mappings as dicts."""
    return msgpack.packb(value, default=_extend, unicode_errors="surrogatepass", buf_size=1 << 14)


def decode(data: bytes) -> Any:
    try:
        return msgpack.unpackb(data, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass")
    except TypeError:  # A key was a tuple, and as a list cannot be one.
        return msgpack.unpackb(
            data, ext_hook=_restore, strict_map_key=False, unicode_errors="surrogatepass", object_pairs_hook=_by_tuples
        )


def _by_tuples(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    def as_key(key: Any) -> Any:
        return tuple(map(as_key, key)) if isinstance(key, list) else key

    return {as_key(key): value for key, value in pairs}


def _extend(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "OVT":
            return value.tolist()
        return _extension(
            _ARRAY if isinstance(value, np.ndarray) else _SCALAR, value.dtype.str, value.shape, value.tobytes()
        )
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        data = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return _extension(_TENSOR, str(value.dtype).removeprefix("torch."), tuple(value.shape), data.numpy().tobytes())
    if isinstance(value, dt.timedelta):
        return _extension(_DURATION, value.days, value.seconds, value.microseconds)
    if isinstance(value, dt.datetime):
        return _extension(_DATETIME, dt.datetime.isoformat(value))
    for kind, code in (
        (int, _INTEGER),
        (decimal.Decimal, _DECIMAL),
        (uuid.UUID, _UUID),
        (dt.date, _DATE),
        (dt.time, _TIME),
    ):
        if isinstance(value, kind):
            return _extension(code, str(value))
    raise TypeError(
        f"a row cannot hold a {type(value).__name__}. Return numbers, strings, bytes, dates, lists, dicts, "
        "arrays or tensors, or pass cache=False"
    )


def _extension(code: int, *parts: Any) -> Any:
    return msgpack.ExtType(code, msgpack.packb(parts))


def _array(kind: str, shape: list[int], data: bytes) -> Any:
    return np.frombuffer(data, kind).reshape(shape).copy()


def _tensor(kind: str, shape: list[int], data: bytes) -> Any:
    import torch

    dtype = getattr(torch, kind)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape) if data else torch.empty(shape, dtype=dtype)


_RESTORE: dict[int, Callable[..., Any]] = {
    _ARRAY: _array,
    _SCALAR: lambda *parts: _array(*parts)[()],
    _TENSOR: _tensor,
    _INTEGER: int,
    _DECIMAL: decimal.Decimal,
    _UUID: uuid.UUID,
    _DATETIME: dt.datetime.fromisoformat,
    _DATE: dt.date.fromisoformat,
    _TIME: dt.time.fromisoformat,
    _DURATION: dt.timedelta,
}


def _restore(code: int, data: bytes) -> Any:
    return _RESTORE[code](*msgpack.unpackb(data))


def are_same(first: Any, second: Any, tolerance: float = 0) -> bool:
    """Of decoded values. NaN equals NaN, and the order of keys does not count. `tolerance` is for floats."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(are_same(v, second[k], tolerance) for k, v in first.items())
    if encode(first) == encode(second):
        return True
    first, second = (value.tolist() if tolerance and hasattr(value, "tolist") else value for value in (first, second))
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=tolerance, abs_tol=tolerance)
    both_lists = isinstance(first, list) and isinstance(second, list) and len(first) == len(second)
    return both_lists and all(are_same(one, other, tolerance) for one, other in zip(first, second, strict=True))
