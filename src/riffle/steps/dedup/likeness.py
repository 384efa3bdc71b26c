"""When two texts count as one, and the entries by which they meet."""

import math
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from riffle.errors import RefusedError
from riffle.keys import Comparing

MIN_HASHES = 256
SKETCH_WORDS = MIN_HASHES * 2 // 64

HASHED = np.dtype([("key", "<u8"), ("rest", "<u8"), ("row", "<u8"), ("number", "<u8")])
"""The two halves of a text's hash, the row's index among those read with it, and its file and number in that."""
BANDED = np.dtype([("key", "<u8"), ("rest", "<u8", (SKETCH_WORDS,)), ("row", "<u8"), ("number", "<u8")])
"""The same with the hash of a band, and a sketch of the whole signature."""
NUMBER_BITS = 40
EARLIER, GUEST = np.uint64(1 << 62), np.uint64(1 << 63)
"""Flags of `row`: it is of an earlier corpus; it is there only to meet those, and is the first of nothing."""

_THRESHOLD, _LOWEST_THRESHOLD = 0.75, 0.4
_SHARE_FOUND_AT_THRESHOLD = 0.9
# A narrower band has too few keys for billions of rows.
_NARROWEST_BAND, _USUAL_BANDS = 4, 16


@dataclass(frozen=True)
class Likeness:
    normalize: bool = False
    threshold: float | None = None
    """None for exact copies alone."""

    @classmethod
    def of(cls, keys: Comparing) -> "Likeness":
        if keys.threshold is not None and not keys.near:
            raise RefusedError("--threshold is for near copies. Add --near, or leave it out.")
        threshold = _THRESHOLD if keys.threshold is None else keys.threshold
        if not isinstance(threshold, int | float) or not _LOWEST_THRESHOLD <= threshold <= 1:
            raise RefusedError(f"--threshold must be from {_LOWEST_THRESHOLD} to 1, such as 0.8, not {threshold!r}.")
        return cls(keys.normalize, float(threshold) if keys.near else None)

    @property
    def is_near(self) -> bool:
        return self.threshold is not None

    def describe(self) -> dict[str, Any]:
        """Each version of Unicode gives a few more letters a case."""
        return {"Unicode version": unicodedata.unidata_version} if self.normalize or self.is_near else {}

    @property
    def entry(self) -> np.dtype[Any]:
        return BANDED if self.is_near else HASHED

    @property
    def bands(self) -> tuple[int, int]:
        """How many, and the hashes in each: the widest of which the usual number find most pairs at the threshold."""
        if self.threshold is None:
            return 0, 0
        for width in range(MIN_HASHES // _USUAL_BANDS, _NARROWEST_BAND - 1, -1):
            missed = max(1 - self.threshold**width, 1e-9)
            if (needed := math.ceil(math.log(1 - _SHARE_FOUND_AT_THRESHOLD, missed))) <= _USUAL_BANDS + 1:
                break
        return min(max(needed, _USUAL_BANDS), MIN_HASHES // width), width

    @property
    def most_differing(self) -> int:
        """Of the pairs of bits in two sketches. One in four is equal by chance."""
        return math.floor(MIN_HASHES * 3 / 4 * (1 - (self.threshold or 1)) + 1e-9)
