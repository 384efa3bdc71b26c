"""Bring an output up to date with a stage: refuse, resume or update it."""

import dataclasses
import os
import time
from pathlib import Path

from riffle.engine.ledger import Ledger
from riffle.engine.local import LocalExecutor
from riffle.engine.options import Options
from riffle.engine.output import (
    is_finished,
    mark_finished,
    mark_unfinished,
    open_output,
    require_finished,
    sweep_temporaries,
)
from riffle.engine.plan import Plan, refusal, setting_changes
from riffle.engine.progress import Progress
from riffle.engine.records import Record
from riffle.engine.stage import Phase, Records, Stage, Unit
from riffle.engine.summary import Summary
from riffle.engine.workspace import UnitTask
from riffle.errors import DamagedSpillError, DataError, RefusedError, RiffleError


@dataclasses.dataclass(frozen=True)
class _Work:
    phase: Phase
    units: list[Unit]
    records: list[Record | None]

    @property
    def missing(self) -> list[int]:
        return [index for index, record in enumerate(self.records) if record is None]


class Job:
    """Creating a job makes every check that can refuse it, and writes nothing."""

    def __init__(
        self, stage: Stage, output: Path, options: Options, *, part_of: Path | None = None, title: str | None = None
    ) -> None:
        """`part_of` is an output around this one, which is unfinished whenever this one is."""
        self._stage, self._output, self._options, self._part_of = stage, output, options, part_of
        self._title = title or stage.name
        self._started = time.monotonic()
        self._units_run: set[tuple[str, str]] = set()
        self._plan = Plan.of(stage.name, stage.settings, stage.input.files)
        self._ledger = Ledger(output, stage.input.files)
        require_finished(stage.input, within=part_of)
        self._stored = open_output(output, stage.name, stage.input)
        # After a false start, such as a wrong --text-field, there is nothing to protect.
        self.is_false_start = self._stored is not None and self._ledger.is_blank()
        self._changes = self._find_changes(self._stored) if self._stored and not self.is_false_start else []
        if self._changes and not options.update:
            raise refusal(output, self._changes)

    def _find_changes(self, stored: Plan) -> list[str]:
        # An error told the user to mend these files, so doing so needs no --update.
        mended = self._ledger.blamed_inputs()
        old, new = ({k: v for k, v in plan.inputs.items() if k not in mended} for plan in (stored, self._plan))
        kept = old.keys() & new.keys()
        resized = {name for name in kept if old[name][0] != new[name][0]}
        changed = resized | self._ledger.changed_files({name for name in kept - resized if old[name] != new[name]})
        return [
            *setting_changes(stored.settings, self._plan.settings),
            *(f"input file {name} changed" for name in sorted(changed)),
            *(f"input file {name} is new" for name in sorted(new.keys() - kept)),
            *(f"input file {name} is gone" for name in sorted(old.keys() - kept)),
        ]

    def run(self, executor: LocalExecutor | None = None) -> Summary:
        """Do what is missing. Jobs that share an executor share its workers."""
        if self._options.dry_run:
            return self._preview()
        if executor is None:
            with LocalExecutor(self._options, self._stage.needs) as own:
                return self.run(own)
        if self._stored != self._plan:
            self._mark_unfinished()
            begin(self._output, self._plan)
        try:
            return self._finish(*self._run_with_one_retry(executor))
        except BaseException as error:
            executor.close()
            sweep_temporaries(self._output)
            if isinstance(error, RiffleError):
                path = error.path if isinstance(error, DataError) else None
                self._ledger.note_failure({file.name for file in self._stage.input.files if str(file.path) == path})
            raise

    def _run_with_one_retry(self, executor: LocalExecutor) -> tuple[Records, int]:
        try:
            return self._run_phases(executor)
        except RiffleError as error:
            if isinstance(error, DamagedSpillError):
                self._remove_spills(only=error.path)
            elif not is_finished(self._output, self._plan):
                raise
            # Otherwise a twin of this job finished first, and tidied away the files in use here.
        return self._run_phases(executor)

    def _run_phases(self, executor: LocalExecutor) -> tuple[Records, int]:
        done: dict[str, list[Record]] = {}
        spilling: list[_Work] = []
        units = 0
        for phase in self._stage.phases:
            work = self._survey(phase, done)
            units += len(work.units)
            keys = [unit.key for unit in work.units]
            if work.missing and not phase.spills:
                self._mark_unfinished()
            self._ledger.remove_outdated(phase.name, dict(zip(keys, work.records, strict=True)))
            if phase.spills:
                spilling.append(work)
                continue
            for needed in (*spilling, work) if work.missing else ():
                self._run_missing(needed, executor)
            done[phase.name], spilling = list(filter(None, work.records)), []
        return done, units

    def _mark_unfinished(self) -> None:
        for output in filter(None, (self._part_of, self._output)):
            mark_unfinished(output)

    def _survey(self, phase: Phase, done: Records) -> _Work:
        units = phase.units(done)
        return _Work(phase, units, self._ledger.find(phase.name, [unit.key for unit in units]))

    def _run_missing(self, work: _Work, executor: LocalExecutor) -> None:
        phase, missing = work.phase, work.missing
        if not missing:
            return
        sweep_temporaries(self._output)
        units = [work.units[index] for index in missing]
        title = self._title if len(self._stage.phases) == 1 else f"{self._title}: {phase.name}"
        with Progress(title, [unit.size for unit in units], shown=self._options.progress) as progress:
            if executor.will_fork:
                self._stage.warm_up()
            for index, record in executor.run([(unit.label, self._task(phase, unit)) for unit in units], progress):
                work.records[missing[index]] = record
                self._units_run.add((phase.name, units[index].key))

    def _task(self, phase: Phase, unit: Unit) -> UnitTask:
        return UnitTask(
            output=self._output,
            plan_id=self._plan.id,
            phase=phase.name,
            key=unit.key,
            work=unit.work,
            inputs=unit.inputs,
            memory=self._options.memory,
            durable=not phase.spills,
        )

    def _finish(self, records: Records, units: int) -> Summary:
        counts = self._stage.summarize(records)
        if not is_finished(self._output, self._plan):
            files = [dataclasses.asdict(file) for done in records.values() for r in done for file in r.written]
            mark_finished(self._output, self._plan, {"summary": counts, "files": files})
        self._remove_spills()
        self._ledger.tidy()
        return self._summary(units_run=len(self._units_run), units_reused=units - len(self._units_run), **counts)

    def _remove_spills(self, only: str | None = None) -> None:
        self._ledger.remove_spills([phase.name for phase in self._stage.phases if phase.spills], only)

    def _preview(self) -> Summary:
        """What a run would do. The units after an unfinished phase depend on it, and are not counted."""
        done: dict[str, list[Record]] = {}
        works = []
        for phase in self._stage.phases:
            works.append(self._survey(phase, done))
            if not phase.spills and works[-1].missing:
                break
            done[phase.name] = list(filter(None, works[-1].records))
        to_run = sum(len(work.missing) for work in works) if works[-1].missing else 0
        return self._summary(
            dry_run=True,
            up_to_date=not to_run
            and not self._changes
            and bool(self._stored and is_finished(self._output, self._stored)),
            units_to_run=to_run,
            units_reused=sum(len(work.units) for work in works) - to_run,
            not_yet_planned=[phase.name for phase in self._stage.phases[len(works) :]],
            changes=self._changes,
            **({} if to_run else self._stage.summarize(done)),
        )

    def _summary(self, **fields: object) -> Summary:
        return Summary.of(self._stage.name, self._stage.input, self._output, self._started, **fields)


def begin(output: Path, plan: Plan) -> None:
    """Make `plan` the output's plan. From here on, units of any other plan cannot publish."""
    try:
        mark_unfinished(output)
        plan.save(output)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise RefusedError(f"Cannot write to {output} ({reason}). Choose another output folder.") from error
