"""The names of the input files, in a spill, so that no unit that writes has to carry all of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.engine.workspace import Workspace
from riffle.steps.dedup.runs import BLOCK_ENTRIES, RunWriter, read_keys


@dataclass(frozen=True)
class FileNames:
    spill: str
    width: int

    @property
    def _entry(self) -> np.dtype[Any]:
        return np.dtype([("key", "<u8"), ("place", f"S{self.width}")])

    def write(self, places: list[bytes], workspace: Workspace) -> dict[str, Any]:
        runs = RunWriter(workspace.create(self.spill), len(places))
        runs.add(np.array(list(enumerate(places)), self._entry))
        workspace.keep(runs.finish(), len(places))
        return {}

    def read(self, output: Path, files: NDArray[np.uint64]) -> pa.Array:
        distinct, inverse = np.unique(files, return_inverse=True)
        found: list[bytes] = []
        for near in np.split(distinct, np.flatnonzero(np.diff(distinct // BLOCK_ENTRIES)) + 1):
            (entries,) = read_keys(output / self.spill, self._entry, range(int(near[0]), int(near[-1]) + 1))
            found += entries["place"][near - near[0]].tolist()
        return pa.array(found, pa.large_binary()).take(inverse)
