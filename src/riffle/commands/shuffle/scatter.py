"""Turn the rows of some pieces into JSON lines, once, and spill them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from riffle.commands.shuffle.blend import PieceRows
from riffle.engine.loop import Loop
from riffle.engine.workspace import Workspace
from riffle.formats.columns.hashes import held_rows
from riffle.formats.jsonl.lines import value_bytes
from riffle.formats.reader import View, as_lines
from riffle.steps.shuffle.layout import NON_FINITE
from riffle.steps.shuffle.scatter import FrameWriter, positions_in, run_bytes
from riffle.steps.shuffle.settings import ShuffleSettings
from riffle.storage.identity import derived_seed

# The reader's buffer has room for the rest of a line, which for a small file is many times its size.
_SMALL_BATCH_BYTES = 1 << 19


@dataclass(frozen=True, kw_only=True)
class Scatter:
    """Rows that are held out take the positions after all the others."""

    shares: list[PieceRows]
    total_rows: int
    total_held: int
    settings: ShuffleSettings
    spill: str

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        file, seed, total = workspace.create(self.spill), self.settings.seed, self.total_rows + self.total_held
        sections = [(range(self.total_rows), seed), (range(self.total_rows, total), derived_seed("holdout", seed))]
        runs = FrameWriter(file, total, partial(positions_in, sections), run_bytes(workspace.memory))
        for share in self.shares:
            self._scatter(share, runs, Loop(workspace))
        runs.finish()
        workspace.keep(file, runs.rows)
        return {}

    def _scatter(self, share: PieceRows, runs: FrameWriter, loop: Loop) -> None:
        settings, row, held_row = self.settings, share.first_row, share.first_held
        view = View(settings.text_field if settings.holdout else None, as_stored=True)
        for batch in loop.read_again(share.piece, view, share.rows + share.held):
            data, offsets = value_bytes(as_lines(batch, loop.repairs))
            data, starts, sizes = (
                data.copy() if len(data) < _SMALL_BATCH_BYTES else data,
                offsets[:-1],
                np.diff(offsets),
            )
            is_held = held_rows(batch.texts, settings.holdout) if settings.holdout else np.zeros(len(batch), np.bool_)
            kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
            rows, rows_held = np.arange(row, row + len(kept)), np.arange(held_row, held_row + len(held))
            row, held_row = row + len(kept), held_row + len(held)
            if row > share.first_row + share.rows or held_row > share.first_held + share.held:
                raise share.piece.changed_since_counted()
            for chosen, numbers in share.source.copies(rows, settings.seed):
                lines = kept[chosen]
                runs.add(data, starts[lines], sizes[lines], numbers)
                if settings.repeat:
                    runs.notes[f"/{share.source.name}"] += int(sizes[lines].sum())
            if len(held):
                runs.add(data, starts[held], sizes[held], self.total_rows + rows_held)
        runs.notes[NON_FINITE] += loop.repairs[NON_FINITE]
