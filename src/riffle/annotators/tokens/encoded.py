"""The ids of several texts, in one array."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.uint32]


@dataclass(frozen=True)
class Encoded:
    ids: Ids
    lengths: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Sequence[Ids]) -> "Encoded":
        ids = np.concatenate(texts) if texts else np.empty(0, np.uint32)
        return cls(ids, np.fromiter(map(len, texts), np.int64, len(texts)))

    def by_text(self) -> list[Ids]:
        ends = np.cumsum(self.lengths).tolist()
        return [self.ids[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    def replacing(self, rows: Mapping[int, Ids]) -> "Encoded":
        return Encoded.of([rows.get(row, ids) for row, ids in enumerate(self.by_text())]) if rows else self
