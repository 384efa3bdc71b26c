"""The layout of a spill file, which scatter writes and gather reads.

    spill     = run... , footer
    footer    = the offset of each run's directory, and counts for the summary
    run       = frames in order of position , directory
    directory = for each block, and one past the last, the offset of its first frame

A block is a fixed range of positions. A regrouped spill lists only its own blocks. All numbers are 64-bit.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

VERSION = 1
FRAME_HEADER_BYTES = 24
MAGIC = b"rifrun%02d" % VERSION
NON_FINITE = "non_finite_numbers"

# Enough blocks that a window can follow --memory closely, and few enough that directories stay small.
_USUAL_BLOCKS = 1 << 14
_MOST_BLOCK_ROWS = 1 << 14
# Writes of this size pass through the processor's cache.
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Blocks:
    total_rows: int

    @property
    def rows(self) -> int:
        return min(_MOST_BLOCK_ROWS, self.total_rows // _USUAL_BLOCKS + 1)

    @property
    def count(self) -> int:
        return -(-self.total_rows // self.rows)

    def first_position(self, block: int) -> int:
        return min(block * self.rows, self.total_rows)


def scratch(size: int) -> NDArray[np.uint8]:
    """Uninitialized bytes from Arrow's pool, which reuses pages rather than faulting in new ones."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def spans_within(sizes: NDArray[np.int64], limit: int = _CHUNK_BYTES) -> Iterator[tuple[int, int, int]]:
    """Cut a list into (start, end, total size) of at most `limit`, or of one larger item."""
    ends = np.cumsum(sizes)
    start = before = 0
    while start < len(sizes):
        end = max(start + 1, int(np.searchsorted(ends, before + limit, side="right")))
        yield start, end, int(ends[end - 1]) - before
        start, before = end, int(ends[end - 1])
