"""One unit of a pass: run the steps, and spill the rows that stay, the fates and the small columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.engine.batch_files import BatchWriter
from riffle.engine.loop import Loop, in_parts, text_sizes
from riffle.engine.steps import CorpusStep, RowStep, chosen_rows
from riffle.engine.values import Shelf, Values
from riffle.engine.workspace import Workspace
from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.keys import Names
from riffle.recipe.fates import FateWriter
from riffle.recipe.kept_rows import KeptRows, write_kept
from riffle.recipe.rewriting import require_whole_rewrite
from riffle.recipe.schemas import SchemaTally
from riffle.recipe.sources import Bundle
from riffle.steps.mix import TOKENS, placement
from riffle.storage.identity import hash_value

_MOST_GROUPS = 2000


@dataclass(frozen=True, kw_only=True)
class PassUnit:
    rows: Bundle | KeptRows
    bundle: int
    source: str
    text_field: Names
    indices: range = range(0)
    steps: list[RowStep]
    after: CorpusStep | None
    redacting: list[RowStep]
    keeping: list[RowStep]
    is_last: bool
    columns: frozenset[str] | None
    shelf: Shelf
    prefix: str = ""

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        kept = BatchWriter(workspace.create(f"{self.prefix}.rows"))
        fates = FateWriter(workspace.create(f"{self.prefix}.fates"), self.redacting)
        keys = workspace.create(f"{self.prefix}.keys") if self.after else None
        noter, groups, size = self.after.noter(keys) if self.after and keys else None, _GroupTally(), 0
        keepers = [step.keeper(workspace, hash_value([self.prefix, step.name])) for step in self.keeping]
        text_bytes: list[int] = []

        def weighed(batch: Batch) -> Batch:
            text_bytes.append(int(text_sizes(batch).sum()))
            return batch

        with Values(workspace.output, self.shelf) as values:
            check = partial(require_whole_rewrite, self.source, self.text_field)
            loop = Loop(
                workspace,
                self.steps,
                values=values,
                rows=self.indices,
                dropped=fates.drop,
                weighs=True,
                exact=True,
                check=check,
            )
            for batch in loop.through(map(weighed, self._batches(loop, workspace))):
                write_kept(kept, batch, self.columns)
                size += batch.rows.nbytes
                if self.after and noter and ((chosen := chosen_rows(self.after, batch)) is None or len(chosen)):
                    noter.add(batch if chosen is None else batch.take(chosen))
                if self.is_last:
                    fates.keep(batch)
                    groups.add(batch)
                for keeper in keepers:
                    keeper.add(batch, *self._addresses(batch))
        for keeper in keepers:
            keeper.finish()
        for step in self.steps:
            step.review({self.source: loop.counts[step.name]}, is_whole=False)
        workspace.keep(kept.finish(), kept.rows)
        workspace.keep(*fates.finish())
        noted = noter.finish() if noter else 0
        if keys:
            workspace.keep(keys, noted)
        own = {"prefix": self.prefix, "bundle": self.bundle, "kept": kept.rows, "bytes": size, "noted": noted}
        own |= {"source": self.source, "text_bytes": sum(text_bytes)}
        own |= {"records": loop.reader.records_read} if isinstance(self.rows, Bundle) else {}
        return loop.result() | own | {"fates": fates.schemas.result()} | (groups.result() if self.is_last else {})

    def _addresses(self, batch: Batch) -> tuple[pa.Array, NDArray[np.int64]]:
        assert isinstance(self.rows, KeptRows)
        files = pc.binary_join_element_wise(batch.mark("source"), batch.mark("file"), pa.scalar("/", pa.large_string()))
        return files, batch.places["record"] + self.rows.first_record

    def _batches(self, loop: Loop, workspace: Workspace) -> Iterator[Batch]:
        if isinstance(self.rows, Bundle):
            return self.rows.batches(loop)
        parts = 4 if any(step.unit_bytes for step in self.steps) else 1
        return in_parts(self.rows.batches(workspace), self.rows.rows, self.rows.size, workspace.advance, parts)


class _GroupTally:
    """Of the rows that reach the output."""

    def __init__(self) -> None:
        self._schemas = SchemaTally()
        self._counts: dict[str, Any] = {}

    def add(self, batch: Batch) -> None:
        has_tokens = TOKENS in batch.rows.schema.names
        self._schemas.add(batch.rows.drop_columns([TOKENS] * has_tokens))
        groups, copies = placement(batch)
        tokens = batch.rows.column(TOKENS).to_numpy() if has_tokens else 0
        sums = [
            np.bincount(groups.indices.to_numpy(), own) for own in (copies > 0, copies, copies == 0, copies * tokens)
        ]
        for name, own in zip(groups.dictionary.to_pylist(), np.array(sums, np.int64).T, strict=True):
            self._counts[name] = self._counts.get(name, 0) + own
        require_few_groups(len(self._counts))

    def result(self) -> dict[str, Any]:
        keys = ("rows", "rows_out", "rows_held_out", "tokens")
        groups = {name: dict(zip(keys, own.tolist(), strict=True)) for name, own in self._counts.items()}
        return {"groups": groups, "shards": self._schemas.result()}


def require_few_groups(count: int) -> None:
    if count > _MOST_GROUPS:
        raise RefusedError(f"[output]: `group` has over {_MOST_GROUPS:,} values. Choose a coarser column.")
