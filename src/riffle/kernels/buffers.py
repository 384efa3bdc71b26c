"""Arrow's strings as the arrays that kernels take, and back. It does not load numba."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

SLACK = 64
"""The bytes that a kernel may read past the end of padded texts."""


def value_bytes(values: pa.Array, beyond: int = 0) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes of large strings or binaries, and the offset of each. Copied only if there is no room `beyond` them."""
    _, offsets, data = values.buffers()
    ends = np.frombuffer(offsets or bytes(8), np.int64)[values.offset : values.offset + len(values) + 1]
    own = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1] + beyond]
    if len(own) < ends[-1] - ends[0] + beyond:
        own = np.concatenate([own, np.zeros(beyond, np.uint8)])
    # Arrow's buffers may or may not be writable, and numba would compile once for each.
    own.flags.writeable = False
    return own, ends - ends[0]


def padded(texts: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    return value_bytes(texts, SLACK)


def views(values: pa.Array, rows: Any = slice(None)) -> Iterator[memoryview]:
    data, offsets = value_bytes(values)
    return map(data.data.__getitem__, map(slice, offsets[:-1][rows].tolist(), offsets[1:][rows].tolist()))


def joined(values: Sequence[bytes | memoryview]) -> tuple[bytes, NDArray[np.int64]]:
    """Padded, and with their offsets. Arrow's builders would copy them again each time that they grow."""
    ends = np.cumsum(np.fromiter(chain([0], map(len, values)), np.int64, len(values) + 1))
    return b"".join([*values, bytes(SLACK)]), ends


def as_texts(data: Any, offsets: NDArray[np.int64]) -> pa.Array:
    """Large strings in any buffer, without a copy or a check."""
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])


def as_binaries(data: Any, offsets: NDArray[np.int64]) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])
