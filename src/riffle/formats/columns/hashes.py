"""Hashes of texts."""

from itertools import repeat

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from riffle.kernels.buffers import views


def wide_hashes(texts: pa.Array) -> NDArray[np.uint64]:
    """The two halves of each one's XXH3-128. Of large strings or binaries."""
    digests = np.fromiter(map(xxh3_128_digest, views(texts)), "S16", len(texts))
    return digests.view(">u8").reshape(-1, 2).astype(np.uint64)


def seeded_hashes(texts: pa.Array, seed: int = 0) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh3_64_intdigest, views(texts), repeat(seed % 2**64)), np.uint64, len(texts))


def held_rows(texts: pa.Array, share: float | None) -> NDArray[np.bool_]:
    """Which are held out, as `Dataset.holdout` chooses them: by the text alone, whatever the seed."""
    if not share:
        return np.zeros(len(texts), np.bool_)
    return seeded_hashes(texts) < np.uint64(np.ceil(share * 2**64))
