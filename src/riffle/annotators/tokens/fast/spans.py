"""Move between texts and stretches of their bytes."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import as_texts
from riffle.kernels.jit import kernel
from riffle.kernels.operations import as_int, copy_bytes

Bytes = NDArray[np.uint8]
Places = NDArray[np.int64]


def cut_out(data: Bytes, starts: Places, ends: Places) -> pa.Array:
    """One text for each stretch. `data` is of `value_bytes`."""
    offsets = np.concatenate([[0], np.cumsum(ends - starts)])
    return as_texts(_gather(data, np.ascontiguousarray(starts), offsets), offsets)


@kernel
def _gather(data: Bytes, starts: Places, offsets: Places) -> Bytes:
    gathered = np.empty(offsets[-1], np.uint8)
    source, target = as_int(data.ctypes.data), as_int(gathered.ctypes.data)
    for span in range(len(starts)):
        copy_bytes(target + offsets[span], source + starts[span], offsets[span + 1] - offsets[span])
    return gathered
