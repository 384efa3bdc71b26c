"""Divide a recipe's steps into passes over the rows, and plan the units of each."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from riffle.engine.executors.base import Executor
from riffle.engine.machine import LIGHT, Needs
from riffle.engine.records import SPILLS, Record
from riffle.engine.stage import Phase, Records, Unit
from riffle.engine.steps import CorpusStep, Noted, Origin, RowStep, Step
from riffle.engine.values import ValueIndex
from riffle.errors import RefusedError
from riffle.formats.files.discovery import Input
from riffle.recipe.kept_rows import KeptRows
from riffle.recipe.pass_unit import PassUnit
from riffle.recipe.sources import Bundle, source_of
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, local_side

_UNIT_BYTES = 64 << 20
# Raised when the same steps may leave other spills or results.
_VERSION = 4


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
    def name_consulting(self) -> str:
        return f"{self.name_after}-against"

    @property
    def phases_after(self) -> list[str]:
        if not (step := self.after):
            return []
        before, after = ([f"{self.name_after}-{name}" for name in names] for names in step.phases_around)
        return [*[self.name_consulting] * step.consults, *before, self.name_after, *after]

    @property
    def for_workers(self) -> list[Step]:
        return [*self.steps, *([self.after.for_workers()] if self.after else ())]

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
            last.steps += filter(None, [step.row_work])
            passes.append(Pass(last.number + 1, before=step))
            continue
        assert isinstance(step, RowStep)
        if step.unit_bytes and not (last.steps and all(own.unit_bytes for own in last.steps)):
            passes.append(last := Pass(last.number + 1))
        joined = last.steps[-1].joined(step) if last.steps else None
        last.steps[len(last.steps) - bool(joined) :] = [joined or step]
    return passes


@dataclass(frozen=True)
class PassedBundle:
    """A finished unit of a pass."""

    bundle: int
    result: dict[str, Any]
    checksums: list[str]

    def spill(self, kind: str) -> str:
        return f"{self.result['prefix']}.{kind}"


class PassPlanner:
    def __init__(
        self,
        passes: list[Pass],
        bundles: list[Bundle],
        source: Input,
        output: Place,
        reused: list[Place],
        executor: Executor,
    ) -> None:
        self.passes, self.bundles = passes, bundles
        self._names = [piece.file.name for bundle in bundles for piece in bundle.pieces if not piece.index]
        self.sizes = Counter[str]()
        for file in source.files:
            self.sizes[source_of(file)] += file.size
        self._output, self._reused, self._executor = output, reused, executor
        self.consulted = {own.number: own.after.consulted(output) for own in passes if own.after and own.after.consults}

    def phases(self) -> Iterator[Phase]:
        for own in self.passes:
            units, review = partial(self._units, own), partial(self._review, own)
            yield Phase(name=own.name, units=units, leaves_spills=True, needs=own.needs, review=review)
            for name in own.phases_after:
                is_led = bool(own.after and own.after.is_led)
                yield Phase(name=name, units=partial(self._corpus_units, own, name), is_led=is_led)

    def _review(self, own: Pass, records: list[Record]) -> None:
        by_source = defaultdict(list)
        for record in records:
            by_source[self.bundles[record.result["bundle"]].source].append(record)
        for name in {bundle.source for bundle in self.bundles if bundle.is_sample and own.number == 1}:
            if not any(record.result["rows"] for record in by_source[name]):
                raise RefusedError(f"The sample holds no whole record of the source {name!r}. Raise --sample.")
        for step in own.steps:
            step.review({name: summed("counts", step.name, made) for name, made in by_source.items()}, is_whole=True)

    def scales(self, records: Records) -> dict[str, float]:
        covered = Counter[str]()
        for bundle, record in zip(self.bundles, records[self.passes[0].name], strict=True):
            covered[bundle.source] += record.result.get("covered", 0)
        return {name: size / covered[name] if covered[name] else 1 for name, size in self.sizes.items()}

    def done(self, own: Pass, records: Records) -> list[PassedBundle]:
        return [PassedBundle(r.result["bundle"], r.result, _checksums(r)) for r in records[own.name]]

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
        if own.number == 1 or any(step.replaces_all or step.rewrites_any for step in since):
            return None
        return frozenset(name for step in since for name in step.adds)

    def _noted(self, own: Pass, records: Records) -> Noted:
        origins, parts = self.origins(records), [done for done in self.done(own, records) if done.result["noted"]]
        files = [(done.spill("keys"), origins[done.bundle]) for done in parts]
        identity = [[done.checksums, done.result["prefix"], vars(origins[done.bundle])] for done in parts]
        consulted = records.get(own.name_consulting, [])
        identity += [[_checksums(record), record.result] for record in consulted]
        prefix = f"{SPILLS}/{hash_value([own.after and own.after.describe(), identity, self._names])}"
        noted, read = sum(done.result["noted"] for done in parts), records[self.passes[0].name]
        rows_read = sum(record.result["rows"] for record in read)
        return Noted(
            local_side(self._output), files, noted, self._names, rows_read, self.scales(records), consulted, prefix
        )

    def _corpus_units(self, own: Pass, phase: str, records: Records) -> list[Unit]:
        assert own.after
        if phase == own.name_consulting:
            return self.consulted[own.number][1]
        noted = self._noted(own, records)
        if phase == own.name_after:
            return own.after.units(noted, self._executor)
        return own.after.units_around(phase.removeprefix(f"{own.name_after}-"), noted)

    def _pass_unit(self, number: int, **keys: Any) -> PassUnit:
        bundle = self.bundles[number]
        return PassUnit(bundle=number, source=bundle.source, text_field=bundle.text_field, **keys)

    def _units(self, own: Pass, records: Records) -> list[Unit]:
        identities = (name for step in own.steps for name in step.identities)
        values, is_last = ValueIndex(self._output, identities, self._reused), own is self.passes[-1]
        shelves = [values.shelf(bundle.pieces, len(bundle.source) + 1) for bundle in self.bundles]
        steps = [[step.name, step.describe(), step.identities] for step in (*own.steps, own.after) if step]
        redacting = [step for one in self.passes for step in one.steps if step.redacts]
        keeping = [step for one in self.passes for step in one.steps if step.keeps and is_last]
        common = [_VERSION, own.number, is_last, steps, [step.describe() for step in (*redacting, *keeping)]]
        run = partial(
            self._pass_unit,
            after=own.after and own.after.for_workers(),
            redacting=redacting,
            keeping=keeping,
            is_last=is_last,
            columns=self._columns(own),
        )
        if own.number == 1:
            return [
                _unit(
                    bundle.label,
                    [common, number, bundle.identity],
                    run(number, rows=bundle, steps=own.steps, shelf=shelves[number]),
                )
                for number, bundle in enumerate(self.bundles)
            ]
        earlier, origins = self.passes[own.number - 2], self.origins(records)
        common += [self._noted(earlier, records).prefix] if own.before else []
        run, units = partial(run, steps=[*self.verdicts(own, records), *own.steps]), []
        for number, kept, checksums in self._cut(earlier, records, own.unit_bytes or _UNIT_BYTES):
            first = origins[number].first_row
            indices = range(first, first + records[self.passes[0].name][number].result["rows"])
            work = run(number, rows=kept, shelf=shelves[number], indices=indices)
            units.append(_unit(f"rows of {self.bundles[number].label}", [common, number, first, checksums], work))
        return units


def summed(key: str, step: str, records: Iterable[Record]) -> Counter[str]:
    """A step's "drops" or "counts"."""
    total: Counter[str] = Counter()
    for record in records:
        total.update(record.result.get(key, {}).get(step, {}))
    return total


def _checksums(record: Record) -> list[str]:
    return [file.checksum for file in record.written if file.name.startswith(SPILLS)]


def _unit(label: str, identity: Any, work: PassUnit) -> Unit:
    key, pieces = hash_value(identity), work.rows.pieces if isinstance(work.rows, Bundle) else []
    size = work.rows.size if isinstance(work.rows, KeptRows) else sum(piece.size for piece in pieces)
    work = replace(work, prefix=f"{SPILLS}/{key}")
    return Unit(label=label, identity=key, work=work, size=size, inputs=tuple(piece.file for piece in pieces))
