"""The ids of several texts, in one array."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Ids = NDArray[np.uint32]

UNFIT = 0xFFFFFFFF
"""In place of an id: the fast path leaves this text to `tokenizers`."""


@dataclass(frozen=True)
class Encoded:
    ids: Ids
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Sequence[Ids]) -> "Encoded":
        ids = np.concatenate(texts) if texts else np.empty(0, np.uint32)
        return cls(ids, np.fromiter(map(len, texts), np.int64, len(texts)))

    @classmethod
    def joined(cls, some: Sequence["Encoded"]) -> "Encoded":
        return cls(np.concatenate([one.ids for one in some]), np.concatenate([one.lengths for one in some]))

    def rows_where(self, is_chosen: NDArray[np.bool_]) -> list[int]:
        """The texts that have one of the chosen places in `ids`."""
        return np.unique(np.searchsorted(np.cumsum(self.lengths), np.flatnonzero(is_chosen), side="right")).tolist()

    def unfit_where(self, is_unfit: NDArray[np.bool_]) -> "Encoded":
        return self.replacing(dict.fromkeys(np.flatnonzero(is_unfit).tolist(), np.array([UNFIT], np.uint32)))

    def by_text(self) -> list[Ids]:
        ends = np.cumsum(self.lengths).tolist()
        return [self.ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def replacing(self, rows: Mapping[int, Ids]) -> "Encoded":
        return Encoded.of([rows.get(row, ids) for row, ids in enumerate(self.by_text())]) if rows else self


EncodeTexts = Callable[[pa.Array], Encoded]
"""It takes large strings without nulls."""
