"""Divide a recipe's steps into passes over the rows, and plan the units of each."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from riffle.engine.batch_files import BatchWriter
from riffle.engine.executors.base import Executor
from riffle.engine.loop import Loop, in_parts
from riffle.engine.machine import LIGHT, Needs
from riffle.engine.records import Record
from riffle.engine.spills import SPILLS
from riffle.engine.stage import Phase, Records, Unit
from riffle.engine.steps import CorpusStep, Noted, Origin, RowStep, Step, chosen_rows
from riffle.engine.values import Shelf, ValueIndex, Values
from riffle.engine.workspace import Workspace
from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.formats.files.discovery import Input
from riffle.recipe.fates import FateWriter
from riffle.recipe.kept_rows import KeptRows, write_kept
from riffle.recipe.schemas import SchemaTally
from riffle.recipe.sources import Bundle
from riffle.steps.annotate import Annotate
from riffle.steps.mix import TOKENS
from riffle.storage.identity import hash_value

MOST_GROUPS_WRITTEN = 2000

_UNIT_BYTES = 64 << 20
# Raised when the same steps may leave other spills or results.
_VERSION = 1


@dataclass
class Pass:
    number: int
    before: CorpusStep | None = None
    """Its verdicts come first."""
    steps: list[RowStep] = field(default_factory=list)
    after: CorpusStep | None = None
    """The pass leaves it its small columns."""

    @property
    def name(self) -> str:
        return f"pass-{self.number}"

    @property
    def name_after(self) -> str:
        return f"{type(self.after).__name__.lower()}-{self.number}"

    @property
    def unit_bytes(self) -> float | None:
        cost = sum(1 / step.unit_bytes for step in self.steps if step.unit_bytes)
        return 1 / cost if cost else None

    @property
    def needs(self) -> Needs:
        own = [step.worker_needs for step in self.steps if step.worker_needs != LIGHT]
        most = max(own, key=lambda needs: (needs.gpus is not None, needs.threads), default=LIGHT)
        return replace(most, memory=sum(needs.memory for needs in own))


def divide(steps: Sequence[Step]) -> list[Pass]:
    """A slow step starts a pass, whose units are cut by the rows that reach it. Only that pass needs its hardware."""
    passes = [Pass(1)]
    for step in steps:
        last = passes[-1]
        if isinstance(step, CorpusStep):
            last.after = step
            passes.append(Pass(last.number + 1, before=step))
            continue
        assert isinstance(step, RowStep)
        if step.unit_bytes and not (last.steps and all(own.unit_bytes for own in last.steps)):
            passes.append(last := Pass(last.number + 1))
        joined = last.steps[-1].joined(step) if last.steps else None
        last.steps[len(last.steps) - bool(joined) :] = [joined or step]
    return passes


@dataclass(frozen=True)
class Done:
    """A finished unit of a pass."""

    bundle: int
    result: dict[str, Any]
    checksums: list[str]

    def spill(self, kind: str) -> str:
        return f"{self.result['prefix']}.{kind}"


class PassPlanner:
    def __init__(
        self, passes: list[Pass], bundles: list[Bundle], source: Input, output: Path, executor: Executor
    ) -> None:
        self.passes, self.bundles = passes, bundles
        self._names, self._output, self._executor = [file.name for file in source.files], output, executor

    def phases(self) -> Iterator[Phase]:
        for own in self.passes:
            yield Phase(name=own.name, units=partial(self._units, own), leaves_spills=True, needs=own.needs)
            if own.after:
                yield Phase(name=own.name_after, units=partial(self._corpus_units, own), is_led=own.after.is_led)

    def done(self, own: Pass, records: Records) -> list[Done]:
        return [Done(r.result["bundle"], r.result, _checksums(r)) for r in records[own.name]]

    def origins(self, records: Records) -> list[Origin]:
        """Of each bundle."""
        origins, row, files, record = [], 0, 0, 0
        for bundle, first in zip(self.bundles, records[self.passes[0].name], strict=True):
            goes_on = bool(bundle.pieces[0].index)
            origins.append(Origin(row, files - goes_on, record := record * goes_on))
            row, files, record = (
                row + first.result["rows"],
                files - goes_on + len(bundle.pieces),
                record + first.result["records"],
            )
        return origins

    def verdicts(self, own: Pass, records: Records) -> list[RowStep]:
        earlier = self.passes[own.number - 2]
        return [own.before.verdicts(self._noted(earlier, records), records[earlier.name_after])] if own.before else []

    def _cut(self, own: Pass, records: Records, unit_bytes: float) -> Iterator[tuple[int, KeptRows, list[str]]]:
        """What that pass kept, in parts of about that size: each with its bundle and the checksums of its spills."""
        by_bundle, bases = defaultdict(list), self.done(self.passes[0], records)
        having = (done for done in self.done(own, records) if done.result["kept"])
        for done, kept in zip(having, self.each_kept(own, records), strict=True):
            by_bundle[done.bundle].append((done, kept))
        for number, parts in by_bundle.items():
            bounds, size = [0, *accumulate(kept.rows for _, kept in parts)], sum(kept.size for _, kept in parts)
            count = min(bounds[-1], max(1, round(size / unit_bytes)))
            for start, stop in pairwise(bounds[-1] * at // count for at in range(count + 1)):
                met = range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop))
                spills = [
                    (parts[i][0].spill("rows"), range(max(start - bounds[i], 0), min(stop, bounds[i + 1]) - bounds[i]))
                    for i in met
                ]
                checksums = [
                    *bases[number].checksums,
                    *(c for i in met for c in parts[i][0].checksums),
                    f"{start} {stop}",
                ]
                yield number, replace(parts[0][1], spills=spills, size=size // count), checksums

    def each_kept(self, own: Pass, records: Records) -> list[KeptRows]:
        """What each unit of that pass kept, if any."""
        origins, bases = self.origins(records), self.done(self.passes[0], records)
        return [
            KeptRows(
                None if self._columns(own) is None else bases[done.bundle].spill("rows"),
                [(done.spill("rows"), range(done.result["kept"]))],
                done.result["bytes"],
                self.bundles[done.bundle].paths,
                origins[done.bundle].first_record,
            )
            for done in self.done(own, records)
            if done.result["kept"]
        ]

    def _columns(self, own: Pass) -> frozenset[str] | None:
        """Those that it spills beside the base; None for all."""
        since = [step for later in self.passes[1 : own.number] for step in (later.before, *later.steps) if step]
        if own.number == 1 or any(step.replaces_all for step in since):
            return None
        return frozenset(name for step in since for name in step.adds)

    def _noted(self, own: Pass, records: Records) -> Noted:
        origins, parts = self.origins(records), [done for done in self.done(own, records) if done.result["noted"]]
        files = [(done.spill("keys"), origins[done.bundle]) for done in parts]
        identity = [[done.checksums, done.result["prefix"], vars(origins[done.bundle])] for done in parts]
        prefix = f"{SPILLS}/{hash_value([own.after and own.after.describe(), identity, self._names])}"
        return Noted(self._output, files, sum(done.result["noted"] for done in parts), self._names, prefix)

    def _corpus_units(self, own: Pass, records: Records) -> list[Unit]:
        assert own.after
        return own.after.units(self._noted(own, records), self._executor)

    def _units(self, own: Pass, records: Records) -> list[Unit]:
        identities = (name for step in own.steps if isinstance(step, Annotate) for name in step.identities)
        values, is_last = ValueIndex(self._output, identities), own is self.passes[-1]
        shelves = [values.shelf(bundle.pieces, len(bundle.source) + 1) for bundle in self.bundles]
        steps = [
            [step.name, step.describe(), getattr(step, "identities", ())] for step in (*own.steps, own.after) if step
        ]
        common = [_VERSION, own.number, is_last, steps]
        run = partial(_RunPass, after=own.after, is_last=is_last, columns=self._columns(own))
        if own.number == 1:
            return [
                _unit(
                    bundle.label,
                    [common, number, bundle.identity],
                    run(rows=bundle, bundle=number, steps=own.steps, shelf=shelves[number]),
                )
                for number, bundle in enumerate(self.bundles)
            ]
        earlier, origins = self.passes[own.number - 2], self.origins(records)
        common += [self._noted(earlier, records).prefix] if own.before else []
        run, units = partial(run, steps=[*self.verdicts(own, records), *own.steps]), []
        for number, kept, checksums in self._cut(earlier, records, own.unit_bytes or _UNIT_BYTES):
            first = origins[number].first_row
            indices = range(first, first + records[self.passes[0].name][number].result["rows"])
            work = run(rows=kept, bundle=number, shelf=shelves[number], indices=indices)
            units.append(_unit(f"rows of {self.bundles[number].label}", [common, number, first, checksums], work))
        return units


def _checksums(record: Record) -> list[str]:
    return [file.checksum for file in record.written if file.name.startswith(SPILLS)]


def _unit(label: str, identity: Any, work: "_RunPass") -> Unit:
    key, pieces = hash_value(identity), work.rows.pieces if isinstance(work.rows, Bundle) else []
    size = work.rows.size if isinstance(work.rows, KeptRows) else sum(piece.size for piece in pieces)
    work = replace(work, prefix=f"{SPILLS}/{key}")
    return Unit(label=label, identity=key, work=work, size=size, inputs=tuple(piece.file for piece in pieces))


@dataclass(frozen=True, kw_only=True)
class _RunPass:
    rows: Bundle | KeptRows
    bundle: int
    indices: range = range(0)
    steps: list[RowStep]
    after: CorpusStep | None
    is_last: bool
    columns: frozenset[str] | None
    shelf: Shelf
    prefix: str = ""

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        kept, fates = (
            BatchWriter(workspace.create(f"{self.prefix}.rows")),
            FateWriter(workspace.create(f"{self.prefix}.fates")),
        )
        keys = workspace.create(f"{self.prefix}.keys") if self.after else None
        noter, groups, size = self.after.noter(keys) if self.after and keys else None, _GroupTally(), 0
        with Values(workspace.output, self.shelf) as values:
            loop = Loop(workspace, self.steps, values=values, rows=self.indices, dropped=fates.drop)
            for batch in loop.through(self._batches(loop, workspace)):
                write_kept(kept, batch, self.columns)
                size += batch.rows.nbytes
                if self.after and noter and ((chosen := chosen_rows(self.after, batch)) is None or len(chosen)):
                    noter.add(batch if chosen is None else batch.take(chosen))
                if self.is_last:
                    fates.keep(batch)
                    groups.add(batch)
        workspace.keep(kept.finish(), kept.rows)
        workspace.keep(*fates.finish())
        noted = noter.finish() if noter else 0
        if keys:
            workspace.keep(keys, noted)
        own = {"prefix": self.prefix, "bundle": self.bundle, "kept": kept.rows, "bytes": size, "noted": noted}
        own |= {"records": loop.reader.records_read} if isinstance(self.rows, Bundle) else {}
        return loop.result() | own | {"fates": fates.schemas.result()} | (groups.result() if self.is_last else {})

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
        has_tokens, marks = TOKENS in batch.rows.schema.names, batch.marks
        self._schemas.add(batch.rows.drop_columns([TOKENS] * has_tokens))
        groups, copies = marks.column("group").dictionary_encode(), marks.column("copies").to_numpy()  # type: ignore[union-attr]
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
    if count > MOST_GROUPS_WRITTEN:
        raise RefusedError(f"[output]: `group` has over {MOST_GROUPS_WRITTEN:,} values. Choose a coarser column.")
