"""The step `dedup`."""

from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from riffle.engine.executors.base import Executor
from riffle.engine.plan import is_of_run
from riffle.engine.records import Record
from riffle.engine.source import joined_input, listed_sources, titles_of
from riffle.engine.sql import Sql
from riffle.engine.stage import Unit
from riffle.engine.steps import CorpusStep, Noted, Noter, RowStep, Step, Upstream
from riffle.errors import RefusedError
from riffle.formats.files.discovery import Input
from riffle.keys import Comparing, found
from riffle.steps.dedup.earlier import Earlier, earlier_entries, earlier_units, find_earlier
from riffle.steps.dedup.likeness import Likeness
from riffle.steps.dedup.matching import Hashed
from riffle.steps.dedup.rewritten import rewrites_of
from riffle.steps.dedup.signatures import EntryWriter, Sign
from riffle.steps.dedup.verdicts import DropRepeats, Matches
from riffle.storage.atomic import PendingFile
from riffle.storage.places import Place


@dataclass(frozen=True, kw_only=True)
class Dedup(Comparing, CorpusStep):
    per: tuple[Sql, ...] = ()
    column: str | None = None
    against: tuple[Any, ...] = ()
    as_stored: bool = False
    earlier: tuple[Earlier, ...] = found(())
    masks: tuple[Step, ...] = found(())

    def prepared(self, upstream: Upstream) -> Step:
        likeness, listed = Likeness.of(self), listed_sources(self.against, upstream.folder)
        earlier = [own for pair in listed for own in find_earlier(*pair, likeness, upstream)]
        if not self.as_stored:
            _require_comparable(earlier, upstream)
        # Two steps must not give different files one name.
        before = [own for step in upstream.steps if isinstance(step, Dedup) for own in step.earlier]
        titles = titles_of([own.path.parent if is_of_run(own.path) else own.path for own in (*before, *earlier)])
        titled = (replace(own, title=title) for own, title in zip(earlier, titles[len(before) :], strict=True))
        return replace(self, earlier=tuple(titled), masks=tuple(step for step in upstream.steps if step.redacts))

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return {self.column: pa.int64()} if self.column else {}

    @property
    def row_work(self) -> Sign:
        return Sign(name=self.name, likeness=Likeness.of(self))

    @property
    def consults(self) -> bool:
        return bool(self.against)

    @property
    def phases_around(self) -> tuple[list[str], list[str]]:
        return ["regroup-hashes"], ["regroup-repeats", *["end"] * bool(self.near and self.column)]

    def describe(self) -> dict[str, Any]:
        likeness, against = (
            Likeness.of(self),
            {own.title: own.describe() for own in self.earlier},
        )
        return (
            super().describe()
            | likeness.describe()
            | {"threshold": likeness.threshold, "against": against, "its order": list(against)}
        )

    def for_workers(self) -> CorpusStep:
        return replace(self, earlier=(), masks=())

    def noter(self, file: PendingFile) -> Noter:
        return EntryWriter(file, self.row_work, "record", self.per, meets_earlier=self.consults)

    def consulted(self, output: Place) -> tuple[Input, list[Unit]]:
        members = [own.inputs() for own in self.earlier]
        units = earlier_units(
            list(self.earlier), [joined_input(own, output) for own in members], self.row_work, self.masks
        )
        return joined_input([member for own in members for member in own], output), list(units)

    def units(self, noted: Noted, executor: Executor) -> list[Unit]:
        return self._matches(noted).units(_hashed(noted), _spelled(noted))

    def units_around(self, phase: str, noted: Noted) -> list[Unit]:
        matches = self._matches(noted)
        if phase == "regroup-hashes":
            return matches.regroup_hashes(_hashed(noted))
        return matches.regroup_repeats() if phase == "regroup-repeats" else matches.size_units(noted.rows_read)

    def verdicts(self, noted: Noted, records: list[Record]) -> RowStep:
        return DropRepeats(name=self.name, only=self.only, matches=self._matches(noted), column=self.column)

    def _matches(self, noted: Noted) -> Matches:
        entries = noted.rows and noted.rows + sum(record.result["noted"] for record in noted.consulted)
        return Matches.of(
            noted.prefix,
            entries,
            _spelled(noted),
            Likeness.of(self),
            pieces=len(noted.consulted) + len(noted.files),
            rows=noted.rows_read,
            with_sizes=bool(self.column),
        )


def _require_comparable(earlier: list[Earlier], upstream: Upstream) -> None:
    done = rewrites_of(step.describe() for step in upstream.steps)
    for corpus in earlier:
        if lacking := " and ".join(f"`{kind}`" for kind in sorted(corpus.rewritten - done)):
            raise RefusedError(
                f"The texts of {corpus.path} were rewritten by {lacking}, and these rows are not, so copies would be "
                f"missed. Put {lacking} before this step, or add `as_stored = true` to compare them as they are."
            )


def _hashed(noted: Noted) -> list[Hashed]:
    earlier, names = earlier_entries(noted.consulted)
    own = [Hashed(name, len(names) + at.first_file, at.first_row, at.first_record) for name, at in noted.files]
    return [*earlier, *own]


def _spelled(noted: Noted) -> list[bytes]:
    names = [*earlier_entries(noted.consulted)[1], *noted.input_names]
    return [f"{name}, row ".encode(errors="replace") for name in names]
