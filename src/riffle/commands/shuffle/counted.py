"""Plan the scatter and the gather once the rows of each piece are known, and scatter them as JSON lines."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from riffle import permutation
from riffle.commands.shuffle.blend import PieceRows, share_out
from riffle.engine.executors.base import in_lots
from riffle.engine.loop import Loop
from riffle.engine.records import SPILLS, Record
from riffle.engine.stage import Unit
from riffle.engine.workspace import Workspace
from riffle.formats.columns.hashes import held_rows
from riffle.formats.files.pieces import Piece
from riffle.formats.reader import View, as_lines
from riffle.kernels.buffers import value_bytes
from riffle.steps.shuffle import layout
from riffle.steps.shuffle.gather import Gather, Spills
from riffle.steps.shuffle.layout import NON_FINITE
from riffle.steps.shuffle.plan import gather_units, unit_bytes
from riffle.steps.shuffle.regroup import regroup_units, regrouping_of
from riffle.steps.shuffle.scatter import FrameWriter, positions_in, run_bytes
from riffle.steps.shuffle.settings import ShuffleSettings
from riffle.storage.identity import derived_seed, hash_value

# The reader's buffer has room for the rest of a line, which for a small file is many times its size.
_SMALL_BATCH_BYTES = 1 << 19


class Counted:
    def __init__(
        self, pieces: list[Piece], records: list[Record], settings: ShuffleSettings, holdout_folder: str = "_holdout"
    ) -> None:
        self._settings, self._holdout_folder = settings, holdout_folder
        self._all = share_out(pieces, records, settings)
        self._sources = list(dict.fromkeys(share.source for share in self._all))
        used = [(s, r) for s, r in zip(self._all, records, strict=True) if s.held or (s.rows and s.source.rows_out)]
        self._shares = [share for share, _ in used]
        self._rows = sum(source.rows_out for source in self._sources)
        self._held = sum(share.held for share in self._shares)
        self._bytes = sum(share.bytes for share in self._shares)
        self._unit_bytes = unit_bytes(self._bytes)
        contents = [(share.piece.identity, record.read[0].checksum, share.rows) for share, record in used]
        blend = [settings.describe().get(name) for name in ("--repeat", "--holdout")]
        self._order = hash_value([contents, settings.seed, permutation.VERSION, blend])
        self._spill_prefix = f"{SPILLS}/{hash_value([self._order, layout.VERSION, self._unit_bytes])}"

    @cached_property
    def _groups(self) -> list[list[PieceRows]]:
        # A small sample of a piece still takes reading all of it.
        sizes = (max(share.bytes, share.piece.size) for share in self._shares)
        return list(map(list, in_lots(self._shares, sizes, self._unit_bytes)))

    def scatter_units(self) -> list[Unit]:
        units = []
        for number, shares in enumerate(self._groups):
            spill = Spills.name(self._spill_prefix, number)
            work = Scatter(
                shares=shares, total_rows=self._rows, total_held=self._held, settings=self._settings, spill=spill
            )
            files, size = tuple(share.piece.file for share in shares), sum(share.piece.size for share in shares)
            units.append(
                Unit(label=f"the shuffle of {files[0].path}", identity=spill, work=work, size=size, inputs=files)
            )
        return units

    @cached_property
    def _spills(self) -> Spills:
        return Spills(self._spill_prefix, len(self._groups))

    def regroup_units(self) -> list[Unit]:
        return regroup_units(self._spills, self._rows + self._held, self._bytes)

    def gather_units(self) -> list[Unit]:
        held = range(self._rows, self._rows + self._held)
        return [*self._gathers(range(self._rows), None), *self._gathers(held, self._holdout_folder)]

    def _gathers(self, section: range, aside: str | None) -> Iterator[Unit]:
        whole = Gather(
            lines_per_shard=self._settings.lines_per_shard,
            section=section,
            total_rows=self._rows + self._held,
            folder=aside,
            compression=self._settings.compression,
            spills=self._spills,
            regrouping=regrouping_of(self._spills, self._rows + self._held),
            size=self._bytes,
        )
        return gather_units(whole, self._order)

    def summarize(self, notes: Counter[str]) -> dict[str, Any]:
        """`notes` are those of the scatter."""
        changes = [source.rows_out - source.rows for source in self._sources]
        sources: dict[str, Counter[str]] = {}
        for share in self._all:
            sources.setdefault(share.source.name, Counter()).update(
                rows_in=share.rows + share.held, rows_held_out=share.held
            )
        for source in self._sources:
            sources[source.name].update(rows_out=source.rows_out)
        described = {
            name: {"repeat": float(self._settings.repeat.get(name, 1)), **counts, "bytes": notes[f"/{name}"]}
            for name, counts in sources.items()
        }
        return {
            "rows_repeated": sum(change for change in changes if change > 0),
            "rows_dropped": -sum(change for change in changes if change < 0),
            **({"sources": described} if self._settings.repeat else {}),
        }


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
