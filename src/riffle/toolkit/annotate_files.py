"""`annotate.annotate_v2`: `annotate` into a hidden folder, then one Parquet file for each input.

Files go through in waves, so that finished ones appear as the job goes on and the hidden copy stays small.
"""

import contextlib
import dataclasses
import os
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from typing_extensions import Unpack

from riffle.annotators.base import Annotator
from riffle.annotators.encoder.annotator import EncoderAnnotator
from riffle.commands.annotate import AnnotateSettings, annotate_stage, settle
from riffle.engine.activity import ActivityWriter
from riffle.engine.call import Call
from riffle.engine.executors.base import Advance, Executor, Task, Work
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.ledger import Ledger
from riffle.engine.options import Options, Running
from riffle.engine.output import sweep_temporaries
from riffle.engine.plan import has_plan, load_plan, stage_of
from riffle.engine.receipts import Roster, Target, load_receipts, output_name, receipt_path
from riffle.engine.stage import Records
from riffle.engine.summary import Summary
from riffle.errors import DataError, RefusedError
from riffle.formats.columns.chats import first_message
from riffle.formats.files.discovery import Input, InputFile
from riffle.formats.files.pieces import split
from riffle.formats.parquet.write import PartWriter
from riffle.formats.reader import PieceReader
from riffle.keys import Hardware, TextField
from riffle.storage.atomic import PendingFile
from riffle.storage.identity import hash_value
from riffle.storage.places import local_side, on_disk
from riffle.toolkit.inputs import find_matches, hidden_notes

# For each rank. Between waves the models are loaded again, which is a small share of the time that this takes.
_WAVE_BYTES = 4 << 30
_FILES_IN_TASK = 64
_MOST_ERRORS_SHOWN = 50


def annotate_files(
    input_dir: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    glob: str = "**/*.jsonl",
    text_field: str = TextField.text_field,
    profile: str | os.PathLike[str] = "full",
    device: str = Hardware.device,
    dtype: str = Hardware.dtype,
    **running: Unpack[Running],
) -> Summary:
    """Annotate the files that have no finished output yet. Bad ones are named in an error, once the others are done."""
    call = Call.of("annotate_v2", locals(), on_disk(output_dir, "The output"))
    options = Options.checked(**running, _keep_going=True)
    output = Path(output_dir)
    if output.resolve().is_relative_to(on_disk(input_dir, "The input").resolve()):
        raise RefusedError(f"The output {output} lies inside the input {input_dir}. Choose a folder outside the input.")
    if output.exists() and not output.is_dir():
        raise RefusedError(f"--output-dir {output} is not a folder. Choose another.")
    if has_plan(output):
        raise RefusedError(f"{output} holds the output of `riffle {stage_of(output)}`. Use a new output folder.")
    # Runs with other globs may be at work in the same output.
    roster = Roster(input_dir=os.path.abspath(input_dir), glob=glob)

    def as_the_toolkits(annotator: Annotator) -> Annotator:
        """Its files lie beside ours in one output, and it looks for a URL in one place."""
        if profile == "full" and isinstance(annotator, EncoderAnnotator):
            return dataclasses.replace(annotator, template=annotator.template.replace("{url}", "{meta.url}"))
        return annotator

    staging = roster.staging_in(output)
    settings = settle(staging, profile, None, text_field, True, device, dtype, options, first_message, as_the_toolkits)

    def lead(executor: Executor) -> Summary:
        source, unusable = find_matches(Path(input_dir), glob)
        _require_distinct_names(source, output)
        run = _Run(source, output, roster, settings, executor)
        for error in unusable:
            run.fail(error)
        return run.finish()

    return launch(call.with_planned(settings.step.describe()), options, settings.phases(), lead)


def _require_distinct_names(source: Input, output: Path) -> None:
    taken: dict[str, InputFile] = {}
    for file in source.files:
        name = output_name(file.name)
        if (first := taken.setdefault(name, file)) is not file:
            raise RefusedError(f"{first.path} and {file.path} would both become {output / name}. Rename one of them.")


def _states(targets: list[Target], columns: list[str], advance: Advance) -> list[bool | DataError]:
    states: list[bool | DataError] = []
    for target in targets:
        try:
            states.append(target.is_finished(columns))
        except DataError as error:
            states.append(error)
        advance(target.source.size)
    return states


class _Run:
    def __init__(
        self, source: Input, output: Path, roster: Roster, settings: AnnotateSettings, executor: Executor
    ) -> None:
        self._source, self._output, self._staging = source, output, local_side(roster.staging_in(output))
        self._roster = dataclasses.replace(roster, files=[output_name(file.name) for file in source.files])
        self._settings, self._executor = settings, executor
        self._started = time.monotonic()
        self._errors: list[DataError] = []
        self._skipped = 0
        self._counts, self._repairs = Counter[str](), Counter[str]()

    def fail(self, error: DataError) -> None:
        self._errors.append(error)

    def finish(self) -> Summary:
        self._require_same_settings()
        sweep_temporaries(self._output)
        unfinished = self._unfinished()
        self._store_roster()
        for wave in self._waves(unfinished):
            self._join(self._annotate(wave))
            self._store_roster()
        if has_plan(self._staging):
            with contextlib.suppress(FileNotFoundError):  # A twin of this job is removing it too.
                Ledger(self._staging, []).remove_output()
        if self._errors:
            raise self._failure()
        rows = self._counts["rows"]
        return Summary.of(
            "annotate_v2",
            self._source,
            self._output,
            self._started,
            **{name: self._counts[name] for name in ("units_run", "units_reused", "files_out")},
            rows_in=rows,
            rows_out=rows,
            files_skipped=self._skipped,
            columns=self._settings.columns,
            repairs=dict(self._repairs),
            notes=hidden_notes(self._source),
        )

    def _store_roster(self) -> None:
        root = on_disk(self._source.root, "The input")
        paths = (Path(path) for error in self._errors for path in error.paths if path)
        names = {path: path.relative_to(root).as_posix() for path in paths if path.is_relative_to(root)}
        failed = {
            name if os.path.isdir(path) else output_name(name): os.path.realpath(path) for path, name in names.items()
        }
        dataclasses.replace(self._roster, failed=failed, errors=self._error_lines()).store(self._output)

    def _require_same_settings(self) -> None:
        """Of this run's files, and one model for each column in all of the folder. --update deletes the former."""
        now, own, receipts = _stamp(self._settings), set(self._roster.files), load_receipts(self._output)
        finished = {name: one.result["settings"] for name, one in receipts.items() if (self._output / name).exists()}
        others = {
            name: setting
            for name, then in finished.items()
            for setting, value in now.items()
            if then.get(setting) != value and (name in own or (setting.startswith("model of") and setting in then))
        }
        if kept := sorted(others.keys() - (own if self._executor.options.update else set())):
            remedy = "Pass --update to make them again" if own.issuperset(others) else "Delete them"
            raise RefusedError(
                f"{len(kept):,} of the files in {self._output}, such as {kept[0]}, were made with another "
                f"{others[kept[0]]}. {remedy}, or use a new output folder."
            )
        for name in others:
            (self._output / name).unlink(missing_ok=True)
        # Until the user says so, the receipt of a file that is gone tells of a loss.
        for name in receipts.keys() - finished.keys() - own if self._executor.options.update else ():
            receipt_path(self._output, name).unlink(missing_ok=True)

    def _unfinished(self) -> list[InputFile]:
        """An input that was touched is hashed, so this is work for the executor."""
        begun = [target for target in map(partial(Target, self._output), self._source.files) if target.path.exists()]
        groups = [begun[start : start + _FILES_IN_TASK] for start in range(0, len(begun), _FILES_IN_TASK)]
        tasks = [
            Task(str(g[0].path), sum(target.source.size for target in g), partial(_states, g, self._settings.columns))
            for g in groups
        ]
        states = [state for found in self._executor.map(Work("look for finished files", tasks)) for state in found]
        self._executor.stop_workers()  # The next are forked with their models already loaded.
        self._skipped = states.count(True)
        self._errors += [state for state in states if isinstance(state, DataError)]
        settled = {target.source.name for target, state in zip(begun, states, strict=True) if state}
        return [file for file in self._source.files if file.name not in settled]

    def _waves(self, files: list[InputFile]) -> Iterator[list[InputFile]]:
        """The first has all that a stopped run had begun, whose parts would otherwise be deleted."""
        begun = plan.inputs if (plan := load_plan(self._staging)) else {}
        wave: list[InputFile] = []
        size = 0
        for file in sorted(files, key=lambda file: file.name not in begun):
            if size >= _WAVE_BYTES * self._executor.options.rank.world and file.name not in begun:
                yield wave
                wave, size = [], 0
            wave.append(file)
            size += file.size
        if wave:
            yield wave

    def _annotate(self, files: list[InputFile]) -> dict[InputFile, list[Path]]:
        """The parts of each file that does not fail. After a failure the job goes on without that file."""
        while files:
            try:
                return self._annotate_all(files)
            except DataError as error:
                others = [file for file in files if str(file.path) not in error.paths]
                if len(others) == len(files):
                    raise
                self.fail(error)
                files = others
        return {}

    def _annotate_all(self, files: list[InputFile]) -> dict[InputFile, list[Path]]:
        # Nothing is peeked at, as a file's faults must come out as its own failure.
        stage = annotate_stage(dataclasses.replace(self._source, files=files), self._settings, {}, self._staging)
        parts: dict[InputFile, list[Path]] = {file: [] for file in files}

        def note_parts(records: Records) -> dict[str, Any]:
            for unit, record in zip(stage.phases[-1].units(records), records["annotate"], strict=True):
                parts[unit.inputs[0]] += [self._staging / part.name for part in record.written]
            return stage.summarize(records)

        job = Job(dataclasses.replace(stage, summarize=note_parts), self._staging, self._executor, update=True)
        summary = job.run()
        self._counts.update({name: summary[name] for name in ("units_run", "units_reused")})
        self._repairs.update(summary["repairs"])
        return parts

    def _join(self, parts: dict[InputFile, list[Path]]) -> None:
        tasks = [
            Task(
                str(file.path),
                sum(path.stat().st_size for path in paths),
                partial(_join_parts, Target(self._output, file), paths, self._settings),
            )
            for file, paths in parts.items()
        ]
        watch = ActivityWriter(self._staging, "", {}, "join", [task.label for task in tasks]) if tasks else None
        for _, result in self._executor.run(Work("write the files", tasks), watch):
            if isinstance(result, DataError):
                self.fail(result)
            else:
                self._counts.update(rows=result, files_out=1)
        self._executor.stop_workers()

    def _error_lines(self) -> list[str]:
        lines = [line for error in self._errors for line in str(error).splitlines()]
        more = len(lines) - _MOST_ERRORS_SHOWN
        return lines[:_MOST_ERRORS_SHOWN] + [f"And {more:,} more."] * (more > 0)

    def _failure(self) -> DataError:
        paths = list(dict.fromkeys(path for error in self._errors for path in error.paths))
        lines, done = self._error_lines(), self._counts["files_out"] + self._skipped
        lines.append(f"Failed files: {len(paths):,}. Finished: {done:,}, which the next run skips.")
        error = DataError("\n".join(lines), paths[0])
        error.paths = paths
        return error


def _join_parts(target: Target, parts: list[Path], settings: AnnotateSettings, advance: Advance) -> int | DataError:
    """The number of rows. A failure is returned, as it must not stop the other files."""
    with contextlib.ExitStack() as files:

        def create() -> PendingFile:
            return files.enter_context(PendingFile(target.path))

        writer = PartWriter(create, settings.notes(), compression="zstd")
        try:
            for batch in _batches(parts, advance):
                writer.write(batch)
            file = writer.finish() if writer.rows else _write_empty(create(), settings)
            target.publish(file, writer.rows, _stamp(settings))
        except DataError as error:
            return error
    return writer.rows


def _stamp(settings: AnnotateSettings) -> dict[str, Any]:
    """What decides the values, less what follows the hardware."""
    models = {f"model of {a.column}": hash_value(a.describe())[:16] for a in settings.step.annotators}
    return {"--text-field": settings.text_field, **models}


def _batches(parts: list[Path], advance: Advance) -> Iterator[pa.RecordBatch]:
    for piece in split(InputFile(part.name, part, part.stat().st_size, 0) for part in parts):
        yield from (batch.rows for batch in PieceReader(piece, advance).batches())


def _write_empty(file: PendingFile, settings: AnnotateSettings) -> PendingFile:
    added = [(name, pa.float32() if name.endswith("_score") else pa.int64()) for name in settings.columns]
    schema = pa.schema([("text", pa.large_string()), *added])
    pq.ParquetWriter(pa.PythonFile(file, mode="w"), schema, compression="zstd").close()
    return file
