"""Bring an output up to date with a stage: refuse, resume or update it."""

import contextlib
import dataclasses
import os
import time

from riffle.engine.activity import ActivityWriter
from riffle.engine.call import QueuedPhase
from riffle.engine.executors.base import Executor, Task, Work
from riffle.engine.ledger import Ledger, require_one_state
from riffle.engine.options import Options
from riffle.engine.output import (
    files_in,
    is_finished,
    list_output,
    load_manifest,
    mark_finished,
    mark_unfinished,
    open_output,
    require_finished,
    require_no_leftovers,
    sweep_store,
    sweep_temporaries,
)
from riffle.engine.plan import Plan, describe_commits, plan_id, plan_path, refusal, require_standing, setting_changes
from riffle.engine.records import SPILLS, Record
from riffle.engine.regrouping import regroups
from riffle.engine.spills import place_spills
from riffle.engine.stage import Phase, Records, Stage, Unit
from riffle.engine.summary import Summary, describe_forecast
from riffle.engine.workspace import UnitTask
from riffle.errors import (
    DamagedSpillError,
    DataError,
    RefusedError,
    RiffleError,
    StoreError,
    explain_os_error,
    is_of_the_machine,
)
from riffle.formats.files.estimate import estimate_volume
from riffle.storage.atomic import PendingFile
from riffle.storage.places import Place, afresh, is_on_disk, learn
from riffle.storage.remote.paths import RemotePath

_MOST_UNREAD_NAMES = 1000


class Paused(Exception):
    """A SLURM task has come to work that is for a later array."""

    def __init__(self, phase: str, units: int) -> None:
        self.phase, self.units = phase, units


def pause_before(phase: QueuedPhase, units: int, options: Options) -> None:
    if phase.name in options.later:
        raise Paused(phase.name, units)


@dataclasses.dataclass(frozen=True)
class _Survey:
    phase: Phase
    units: list[Unit]
    records: list[Record | None]

    @property
    def missing(self) -> list[int]:
        return [index for index, record in enumerate(self.records) if record is None]


class Job:
    """Creating a job makes every check that can refuse it, and writes nothing."""

    def __init__(
        self,
        stage: Stage,
        output: Place,
        executor: Executor,
        *,
        part_of: tuple[Place, str] | None = None,
        title: str | None = None,
        update: bool = False,
    ) -> None:
        """`part_of` is an output around this one, with its plan's id. That is unfinished whenever this one is."""
        self._stage, self._output, self._executor, self._part_of = stage, output, executor, part_of and part_of[0]
        self._options = options = executor.options
        self._units: dict[str, int | None] = dict.fromkeys(phase.name for phase in stage.phases)
        self._title = title or stage.name
        self._started = time.monotonic()
        self._units_run: set[tuple[str, str]] = set()
        read = [stage.input, *stage.consulted]
        self._files = [file for own in read for file in own.files]
        self._plan = Plan.of(stage.name, stage.settings | stage.input.describe() | describe_commits(read), self._files)
        self._waits = not all(map(is_on_disk, (output, *(file.path for file in self._files))))
        self._around = (part_of,) if part_of else ()
        self._ledger = Ledger(output, self._files, executor, self._require_charge)
        self._checksums = {k: v for own in read for k, v in require_finished(own, within=self._part_of).items()}
        self._stored = open_output(output, stage.name, *read)
        # After a false start, such as a wrong --text-field, there is nothing to protect.
        self.is_false_start = self._stored is not None and self._ledger.is_false_start()
        self.changes = self._find_changes(self._stored) if self._stored and not self.is_false_start else []
        if self.changes and not (update or options.update):
            raise refusal(output, self.changes)

    @property
    def is_finished(self) -> bool:
        return self._stored is not None and is_finished(self._output, self._stored)

    def _find_changes(self, stored: Plan) -> list[str]:
        # An error told the user to mend these files, so doing so needs no --update.
        mended = self._ledger.blamed_inputs()
        old, new = ({k: v for k, v in plan.inputs.items() if k not in mended} for plan in (stored, self._plan))
        kept = old.keys() & new.keys()
        resized = {name for name in kept if old[name][0] != new[name][0]}
        changed = resized | self._ledger.changed_files(kept - resized)
        return [
            *setting_changes(stored.settings, self._plan.settings),
            *(f"--on-error was skip, now fail, and {name} has bad rows" for name in self._unwanted_skips(stored)),
            *(f"the {read}, which a function read, changed" for read in self._ledger.changed_reads()),
            *(f"input file {name} changed" for name in sorted(changed)),
            *(f"input file {name} is new" for name in sorted(new.keys() - kept)),
            *(f"input file {name} is gone" for name in sorted(old.keys() - kept)),
        ]

    def _unwanted_skips(self, stored: Plan) -> list[str]:
        manifest = load_manifest(self._output, stored)
        strict = {file.name for file in self._files if not file.reading.skip}
        if not strict or (manifest and not manifest["summary"].get("rows_rejected")):
            return []
        return sorted(self._ledger.skipped_in() & strict)

    def run(self) -> Summary:
        """Do what is missing."""
        if self._options.dry_run:
            return self._preview()
        if self._stored != self._plan:
            self._executor.require_lead()
            require_standing(self._around)
            self._begin()
        try:
            return self._finish(self._run_with_one_retry())
        except Paused:
            raise
        except BaseException as error:
            self._executor.stop_workers()
            with contextlib.suppress(OSError):  # A disk that is failing must not hide the first error.
                sweep_temporaries(self._output)
                if isinstance(error, RiffleError) and plan_id(self._output) == self._plan.id:
                    paths = error.paths if isinstance(error, DataError) else ()
                    blamed = {file.name for file in self._files if str(file.path) in paths}
                    self._ledger.note_failure(blamed, str(error), is_refusal=isinstance(error, RefusedError))
            if getattr(error, "can_be_skipped", False) and self._could_skip:
                error.args = (f"{error}\nOr pass --on-error skip, to set bad input aside and go on.",)
            raise

    def _begin(self) -> None:
        manifest = load_manifest(self._output, self._stored) if self._stored else None
        begin(self._output, self._plan, self._stored, of_run=bool(self._around), origin=self._stage.input.root)
        self._ledger.remove_unrecorded(files_in(manifest))
        self._mark_unfinished()

    def _require_charge(self) -> None:
        """Before anything is deleted or declared: that no other run or leader has taken this one's place."""
        self._executor.require_lead()
        require_standing([*self._around, (self._output, self._plan.id)])

    @property
    def _could_skip(self) -> bool:
        """Only where the input was opened with the user's own options."""
        return self._stage.input.reading is self._options.reading and not self._options.reading.skip

    def _run_with_one_retry(self) -> Records:
        try:
            return self._run_phases()
        except RiffleError as error:
            if isinstance(error, DamagedSpillError):
                self._remove_spills(only=error.path)
            elif not is_finished(afresh(self._output), self._plan):
                raise
            # Otherwise a twin of this job finished first, and tidied away the files in use here.
        list_output(self._part_of or self._output)
        return self._run_phases()

    def _run_phases(self) -> Records:
        done: dict[str, list[Record]] = {}
        spilling: list[_Survey] = []
        for gone in (name for name in self._ledger.phases() if name not in self._units):
            self._ledger.remove_outdated(gone, {})
        self._ledger.needs_spills = False
        if any(phase.leaves_spills for phase in self._stage.phases) and self._reads_spills(self._survey_ahead()[0]):
            self._mark_unfinished()
            self._place_spills()
        for phase in self._stage.phases:
            work = self._survey(phase, done)
            if work.missing and not phase.spills:
                self._mark_unfinished()
            self._remove_outdated(work)
            if phase.spills:
                spilling.append(work)
                continue
            if phase.feeds and work.missing:
                place_spills(self._output, self._options.scratch)
                self._run_missing(work)
                work = self._survey(phase, done)  # Only now is it known which other spills the next phase reads.
                self._remove_outdated(work)
            if spilling and work.missing:
                self._place_spills()
                spilling = [self._survey(earlier.phase, done) for earlier in spilling]
                for earlier in spilling:
                    self._remove_outdated(earlier)
            for needed in (*spilling, work) if work.missing else ():
                self._run_missing(needed)
            done[phase.name], spilling = list(filter(None, work.records)), []
            phase.review(done[phase.name])
        return done

    def _remove_outdated(self, work: _Survey) -> None:
        valid = {unit.key: record for unit, record in zip(work.units, work.records, strict=True)}
        self._ledger.remove_outdated(work.phase.name, valid)

    def _place_spills(self) -> None:
        place_spills(self._output, self._options.scratch)
        self._ledger.needs_spills = True

    def _reads_spills(self, works: list[_Survey]) -> bool:
        """Whether the last of them has work left, and is no later than the last phase that reads spills."""
        return bool(works[-1].missing) and any(phase.spills for phase in self._stage.phases[max(len(works) - 2, 0) :])

    def _survey_ahead(self) -> tuple[list[_Survey], Records]:
        """Up to the first phase that has work left, as the units after it depend on that."""
        works, done = [], dict[str, list[Record]]()
        for phase in self._stage.phases:
            works.append(self._survey(phase, done))
            if not phase.spills and works[-1].missing:
                break
            done[phase.name] = list(filter(None, works[-1].records))
        return works, done

    def _mark_unfinished(self) -> None:
        self._require_charge()
        if manifest := load_manifest(self._output, self._plan):
            self._ledger.remove_unrecorded(files_in(manifest))
        for output in filter(None, (self._part_of, self._output)):
            mark_unfinished(output)

    def _survey(self, phase: Phase, done: Records) -> _Survey:
        units = phase.units(done)
        self._units[phase.name] = len(units)
        if phase.feeds:
            self._ledger.needs_spills, self._ledger.wanted_spills = False, set()
        work = _Survey(phase, units, self._ledger.find(phase.name, [unit.key for unit in units]))
        if phase.feeds and not work.missing:
            fed = self._survey(phase.feeds, {**done, phase.name: list(filter(None, work.records))})
            self._ledger.wanted_spills = {name for index in fed.missing for name in fed.units[index].spills}
            work = _Survey(
                phase, units, [own if own and self._ledger.has_its_files(own) else None for own in work.records]
            )
        return work

    def _run_missing(self, work: _Survey) -> None:
        phase, missing = work.phase, work.missing
        if not missing:
            return
        pause_before(QueuedPhase(self._stage.name, phase.name), len(missing), self._options)
        if not self._units_run:
            sweep_temporaries(self._output)
        units = [work.units[index] for index in missing]
        title = self._title if len(self._stage.phases) == 1 else f"{self._title}: {phase.name}"
        tasks = [Task(unit.label, unit.size, self._task(phase, unit)) for unit in units]
        watch = ActivityWriter(self._output, self._plan.id, self._units, phase.name, [unit.label for unit in units])
        needs = dataclasses.replace(phase.needs, waits=self._waits)
        due = Work(title, tasks, needs, self._stage.warm_up, str(self._output))
        for index, done in self._executor.run_here(due) if phase.is_led else self._executor.run(due, watch):
            work.records[missing[index]] = done.record
            learn(self._output, done.changes)
            self._units_run.add((phase.name, units[index].key))

    def _task(self, phase: Phase, unit: Unit) -> UnitTask:
        return UnitTask(
            output=self._output,
            plans=(*self._around, (self._output, self._plan.id)),
            phase=phase.name,
            key=unit.key,
            work=unit.work,
            inputs=unit.inputs,
            checksums=unit.own_checksums
            or {f.name: self._checksums[f.name] for f in unit.inputs if f.name in self._checksums},
            size=unit.size,
            reads_output=unit.own_checksums is not None,
            memory=self._options.memory,
            top="../" * (len(self._output.parts) - len((self._part_of or self._output).parts)),
            is_read_again=phase.is_read_again,
        )

    def _finish(self, records: Records) -> Summary:
        counts, units = self._stage.summarize(records), sum(filter(None, self._units.values()))
        if counts["rows_rejected"] == counts["rows_in"] > 0:
            reasons = "; ".join(f"{reason}: {rows:,}" for reason, rows in counts["rejected"].items())
            raise RiffleError(
                f"No record of {self._stage.input.root} could be used ({reasons}). They are in "
                f"{(self._part_of or self._output) / '_rejected'}. Mend the input or the options, then run again."
            )
        empty = self._stage.input.empty_files[:_MOST_UNREAD_NAMES]
        stored = counts | {"files_unread": self._stage.input.ignored[:_MOST_UNREAD_NAMES], "files_empty": empty}
        manifest = load_manifest(self._output, self._plan)
        self._require_charge()
        counts |= self._stage.conclude(records, stored)
        if manifest is None or manifest["summary"].get("files_unread") != stored["files_unread"]:
            files = [
                vars(f) for done in records.values() for r in done for f in r.written if not f.name.startswith(SPILLS)
            ]
            require_one_state(record for done in records.values() for record in done)
            require_no_leftovers(self._output, {file["name"] for file in files})
            mark_finished(
                self._output,
                self._plan,
                {"summary": stored, "units": self._units, "spill_phases": self._spill_phases, "files": files},
            )
        self._remove_spills()
        self._ledger.tidy()
        if not self._part_of:
            self._executor.renew_workers()  # Their memory is free for the sweep's library.
            sweep_store(self._output, had_work=manifest is None)
        return self._summary(units_run=len(self._units_run), units_reused=units - len(self._units_run), **counts)

    @property
    def _spill_phases(self) -> list[str]:
        return [phase.name for phase in self._stage.phases if phase.spills]

    def _remove_spills(self, only: str | None = None) -> None:
        self._require_charge()
        self._ledger.remove_spills(self._spill_phases, only)

    def _preview(self) -> Summary:
        """What a run would do."""
        works, done = self._survey_ahead()
        if self._reads_spills(works):
            self._ledger.needs_spills = True
            works, done = self._survey_ahead()
        to_run = sum(len(work.missing) for work in works) if works[-1].missing else 0
        first = next((work.phase.name for work in works if work.missing and to_run), self._stage.phases[-1].name)
        forecast = self._stage.forecast(estimate_volume(self._stage.input.files))
        counts = {} if to_run else self._stage.summarize(done)
        return self._summary(
            dry_run=True,
            next_phase=QueuedPhase(self._stage.name, first).name,
            up_to_date=not to_run and not self.changes and self.is_finished,
            units_to_run=to_run,
            units_reused=sum(len(work.units) for work in works) - to_run,
            not_yet_planned=[own.name for own in self._stage.phases[len(works) :] if not regroups(own.name)],
            changes=self.changes,
            **counts | describe_forecast([forecast], self._output, self._options.scratch),
        )

    def _summary(self, **fields: object) -> Summary:
        return Summary.of(self._stage.name, self._stage.input, self._output, self._started, **fields)


def begin(output: Place, plan: Plan, before: Plan | None, *, of_run: bool = False, origin: Place | None = None) -> None:
    """Make `plan` the output's plan, in place of `before`. From here on, units of any other plan cannot publish."""
    try:
        with PendingFile(plan_path(output)) as file:
            file.write(plan.encode(of_run=of_run, origin=origin))
            file.seal()
            if before and plan_id(output) == before.id:
                mark_unfinished(output)
                file.replace()
            elif not file.publish():
                require_standing([(output, plan.id)])
    except OSError as error:
        if isinstance(error, StoreError) or is_of_the_machine(error):
            raise explain_os_error(error, str(output)) from error
        reason = os.strerror(error.errno) if error.errno else error
        if isinstance(output, RemotePath):
            raise RefusedError(f"Cannot use {output.scratch} as --scratch ({reason}). Choose another.") from error
        raise RefusedError(f"Cannot write to {output} ({reason}). Choose another output folder.") from error
