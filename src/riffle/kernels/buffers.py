"""Arrow's strings as the arrays that kernels take, and back. It does not load numba."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


def value_bytes(values: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes of large strings or binaries, without a copy, and the offset of each value in them."""
    _, offsets, data = values.buffers()
    ends = np.frombuffer(offsets or bytes(8), np.int64)[values.offset : values.offset + len(values) + 1]
    own = np.frombuffer(data or b"", np.uint8)[ends[0] : ends[-1]]
    # Arrow's buffers may or may not be writable, and numba would compile once for each.
    own.flags.writeable = False
    return own, ends - ends[0]


def as_texts(data: Any, offsets: NDArray[np.int64]) -> pa.Array:
    """Large strings in any buffer, without a copy or a check."""
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])


def as_binaries(data: Any, offsets: NDArray[np.int64]) -> pa.Array:
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, *map(pa.py_buffer, (offsets, data))])
