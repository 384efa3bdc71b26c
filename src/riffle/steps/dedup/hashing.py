"""Note a hash of each text."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.engine.sql import Sql
from riffle.engine.steps import Noter
from riffle.formats.batch import Batch
from riffle.formats.columns.hashes import wide_hashes
from riffle.steps.dedup.runs import RunWriter
from riffle.steps.ranked import groups_of
from riffle.storage.atomic import PendingFile

HASHED = np.dtype([("key", "<u8"), ("rest", "<u8"), ("row", "<u8"), ("number", "<u8")])
"""The two halves of the hash, the row's index among those read with it, and its file and number in that."""
NUMBER_BITS = 40

# Fixed, so that the file is the same for any --memory.
_RUN_ENTRIES = 1 << 18


class HashNoter(Noter):
    def __init__(self, file: PendingFile, normalize: bool, number: str, per: Sequence[Sql] = ()) -> None:
        """`number` is the field of a row's place by which its repeats name it."""
        self._runs, self._normalize, self._number, self._per = RunWriter(file, _RUN_ENTRIES), normalize, number, per

    def add(self, batch: Batch) -> None:
        entries, hashes, places = np.empty(len(batch), HASHED), text_hashes(batch.texts, self._normalize), batch.places
        if self._per:  # Not a plain sum, in which a text and a group could change places.
            hashes += np.uint64(3) * wide_hashes(groups_of(batch, self._per))
        entries["key"], entries["rest"] = hashes.T
        entries["row"], entries["number"] = places["index"], places["file"] << NUMBER_BITS | places[self._number]
        self._runs.add(entries)

    def finish(self) -> int:
        self._runs.finish()
        return self._runs.entries


def text_hashes(texts: pa.Array, normalize: bool) -> NDArray[np.uint64]:
    if normalize:
        from riffle.steps.dedup.normalizing import normalized  # Loads numba.

        texts = normalized(texts)
    return wide_hashes(texts)
