"""The units of the second pass."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from riffle.engine.stage import Unit
from riffle.engine.workspace import Workspace
from riffle.errors import DamagedSpillError, DataError
from riffle.permutation import Permutation
from riffle.steps.shuffle.gather import Gather, Runs, Spills
from riffle.steps.shuffle.layout import Blocks, scratch, spans_within
from riffle.steps.shuffle.scatter import FrameWriter, run_bytes
from riffle.storage.identity import derived_seed


class GatherShards(Gather):
    def shard_name(self, shard: int) -> str:
        return "part-{:05}-{:06}.jsonl".format(*divmod(shard, 10**6))


@dataclass(frozen=True, kw_only=True)
class ScatterAgain:
    """Takes a range of the first pass's order as its input."""

    piles: Spills
    positions: range
    total_rows: int
    seed: int
    spill: str
    size: int

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        from riffle.steps.shuffle import frames  # Loads numba, which a run with nothing to do is spared.

        file, memory = workspace.create(self.spill), workspace.memory // 2
        permutation = Permutation(self.total_rows, derived_seed("second pass", self.seed))
        writer = FrameWriter(file, self.total_rows, permutation.positions, run_bytes(workspace.memory))
        runs = Runs([Path(name) for name in self.piles], Blocks(self.total_rows))
        writer.notes.update(runs.notes if 0 in self.positions else {})
        for addresses, sizes in runs.windows(self.positions, memory):
            for start, end, size in spans_within(sizes):
                lines = scratch(size)
                frames.join_lines(addresses[start:end], sizes[start:end], lines)
                own, numbers = sizes[start:end], np.arange(end - start) + self.positions.start + writer.rows
                writer.add(lines, np.cumsum(own) - own, own, numbers)
            workspace.advance(self.size * len(sizes) // len(self.positions))
        writer.finish()
        workspace.keep(file, len(self.positions))
        return {}


def blaming_piles(unit: Unit) -> Unit:
    """The engine deletes a damaged spill and makes it again. Only the first pass can make a pile."""
    return dataclasses.replace(unit, work=partial(_blaming_piles, unit.work))


def _blaming_piles(work: Callable[[Workspace], dict[str, Any]], workspace: Workspace) -> dict[str, Any]:
    try:
        return work(workspace)
    except DamagedSpillError as error:
        place = error.path or "The folder _piles"
        raise DataError(f"{place} is damaged. Delete it, then run both passes again.", error.path) from error
