"""`riffle annotate`: write each file's rows again, with the annotators' columns."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Unpack

from riffle.annotators.base import Annotator
from riffle.annotators.encoder.device import Device, check_choices
from riffle.annotators.profile import load_profile
from riffle.commands.counting import count_phase
from riffle.commands.parts import require_room_for_parts, write_parts
from riffle.commands.peeking import peek_names, require_text_field
from riffle.engine.call import Call, QueuedPhase
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.loop import Loop, in_parts
from riffle.engine.options import Options, Running
from riffle.engine.plan import earlier_settings
from riffle.engine.records import Record
from riffle.engine.regrouping import share_of
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit, piece_unit
from riffle.engine.steps import Change, Context, RowFunction, RowStep
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.engine.values import Shelf, ValueIndex, Values
from riffle.engine.workspace import Workspace
from riffle.errors import RefusedError, explaining_os_errors
from riffle.formats.batch import Batch, columns_of
from riffle.formats.columns import fields
from riffle.formats.columns.chats import ChatToText, describe_chats, whole_chat
from riffle.formats.files.discovery import Input
from riffle.formats.files.estimate import Volume
from riffle.formats.files.opening import open_input
from riffle.formats.files.options import IN_PLANS
from riffle.formats.files.pieces import Piece, largest_piece, split
from riffle.formats.parquet.write import SHARE_OF_JSONL, PartWriter
from riffle.formats.reader import View
from riffle.keys import Hardware, TextField
from riffle.steps.annotate import Annotate, count_unscored, device_for
from riffle.storage.identity import hash_value
from riffle.storage.places import Place

_UNIT_SIZE = "bytes in a unit"


@dataclass(frozen=True)
class AnnotateSettings:
    step: Annotate
    text_field: str
    flatten: bool
    unit_bytes: int | None
    """Set where the annotators are so slow that a piece of input is too much for one unit."""
    of_chat: ChatToText = whole_chat

    @property
    def columns(self) -> list[str]:
        return list(self.step.adds)

    @property
    def device(self) -> Device | None:
        return next((encoder.device for encoder in self.step.encoders), None)

    def describe(self) -> dict[str, Any]:
        return {
            "--text-field": self.text_field,
            **(describe_chats(self.text_field) if self.of_chat is whole_chat else {}),
            "--flatten": self.flatten,
            **({"--dtype": self.device.dtype} if self.device else {}),
            **({_UNIT_SIZE: self.unit_bytes} if self.unit_bytes else {}),
            "columns": self.columns,
            **self.step.describe(),
        }

    def notes(self) -> dict[str, Any]:
        """Stored in each part, so that the cuts and the names of classes go wherever the columns do."""
        return {"annotated": self.columns, **self.step.notes()}

    def phases(self) -> list[QueuedPhase]:
        scoring = QueuedPhase.of("annotate", "annotate", self.step.worker_needs, self.unit_bytes)
        return [*[QueuedPhase("annotate", "count")] * bool(self.unit_bytes), scoring]

    def source_columns(self, schema: pa.Schema) -> list[str]:
        return [part.name for field in schema for part in (fields.flattened(field) if self.flatten else [field])]


def settle(
    output: Place,
    profile: str | os.PathLike[str],
    tokenizer: str | os.PathLike[str] | None,
    text_field: str,
    flatten: bool,
    device: str,
    dtype: str,
    options: Options,
    of_chat: ChatToText = whole_chat,
    adapted: Callable[[Annotator], Annotator] = lambda annotator: annotator,
) -> AnnotateSettings:
    """What an earlier run chose for `output` is chosen again, so that the job can move to other hardware."""
    check_choices(device, dtype)
    step, earlier = Annotate.of(*map(adapted, load_profile(profile, tokenizer))), earlier_settings(output)
    step = step.on(device_for(device, dtype, earlier, options)) if step.encoders else step
    settings = AnnotateSettings(step, text_field, flatten, step.unit_bytes, of_chat)
    earlier = {name: value for name, value in earlier.items() if name not in IN_PLANS}
    resumed = replace(settings, unit_bytes=earlier.get(_UNIT_SIZE))
    return resumed if hash_value(resumed.describe()) == hash_value(earlier) else settings


@explaining_os_errors()
def annotate(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    profile: str | os.PathLike[str] = "lite",
    tokenizer: str | os.PathLike[str] | None = None,
    text_field: str = TextField.text_field,
    flatten: bool = False,
    device: str = Hardware.device,
    dtype: str = Hardware.dtype,
    **running: Unpack[Running],
) -> Summary:
    """Write each input file's rows, with the profile's columns added, to `output/NAME/part-NNNNNN.parquet`.

    `profile` is "lite", "fast", "full" or a TOML file. `tokenizer`, a Hub id or a path, adds a token count.
    `device` and `dtype` are for transformer classifiers.
    """
    call, options = Call.writing("annotate", locals(), output)
    settings = settle(call.output, profile, tokenizer, text_field, flatten, device, dtype, options)

    def lead(executor: Executor) -> Summary:
        source = open_input(input, options.reading)
        require_room_for_parts(source, call.output)
        peeked = peek_names(source, executor, settings.source_columns)
        return Job(annotate_stage(source, settings, peeked, call.output), call.output, executor).run()

    return launch(call.with_planned(settings.step.describe()), options, settings.phases(), lead)


def annotate_stage(source: Input, settings: AnnotateSettings, peeked: dict[Place, list[str]], output: Place) -> Stage:
    for path, names in peeked.items():
        if problem := clash(names, settings.columns):
            raise RefusedError(f"{path}: {problem[1]}.")

    require_text_field(settings.text_field, peeked)
    tops = {name.partition(".")[0] for names in peeked.values() for name in names}
    for name in settings.step.needs[1:]:
        if tops and name.partition(".")[0] not in tops and name not in fields.URL_FIELDS:
            listed = fields.list_names(sorted(tops))
            raise RefusedError(f"An annotator reads {{{name}}}, but the input's fields are {listed}. Mend the profile.")

    pieces, identity = split(source.files), hash_value(settings.describe())
    values = ValueIndex(output, settings.step.identities)
    if settings.unit_bytes:
        slices = partial(_slices, pieces, settings, identity, values)
        phases = [
            count_phase(pieces),
            Phase(
                name="annotate", units=lambda records: list(slices(records["count"])), needs=settings.step.worker_needs
            ),
        ]
    else:
        units = [
            piece_unit(piece, identity, partial(_annotate, piece, settings, values.shelf([piece]), None))
            for piece in pieces
        ]
        phases = [Phase(name="annotate", units=lambda _: units, needs=settings.step.worker_needs)]
    device = {"device": settings.device.kind, "dtype": settings.device.dtype} if settings.device else {}
    return Stage(
        name="annotate",
        input=source,
        settings=settings.describe(),
        phases=phases,
        summarize=lambda records: {
            **_count_rows(records),
            "columns": settings.columns,
            "labels": {a.column: list(a.labels) for a in settings.step.annotators if a.labels},
            "repairs": count_repairs([*records.get("count", ()), *records["annotate"]]),
            **count_unscored(records["annotate"]),
            **device,
        },
        warm_up=settings.step.warm_up,
        forecast=partial(_forecast, len(pieces), settings.unit_bytes),
    )


def _count_rows(records: Records) -> dict[str, Any]:
    # Of a count, only its rejects are not met again.
    counts = [replace(record, result={**record.result, "rows": 0}) for record in records.get("count", ())]
    return count_rows([*counts, *records["annotate"]], records["annotate"])


def _forecast(pieces: int, unit_bytes: int | None, volume: Volume) -> Forecast:
    parts = max(pieces, volume.bytes // (unit_bytes or largest_piece()))
    return Forecast(units=pieces + parts * bool(unit_bytes), files=parts, bytes=int(volume.bytes * SHARE_OF_JSONL))


def _slices(
    pieces: list[Piece], settings: AnnotateSettings, identity: str, values: ValueIndex, counts: list[Record]
) -> Iterator[Unit]:
    """Cut by rows, which divides a compressed file or a large row group too. Skipping to a row costs little."""
    assert settings.unit_bytes
    parts: Counter[str] = Counter()
    for piece, record in zip(pieces, counts, strict=True):
        total, size = record.result["rows"], record.result["bytes"]
        slices, shelf = min(total, max(1, round(size / settings.unit_bytes))), values.shelf([piece])
        for number in range(slices):
            rows = share_of(total, slices, number)
            part = parts[piece.file.name]
            parts[piece.file.name] += 1
            yield Unit(
                label=f"{piece.label}, part {part}",
                identity=[identity, piece.identity, record.read[0].checksum, part, rows.start, rows.stop],
                work=partial(_annotate, piece, settings, shelf, _Slice(rows, part, size // slices)),
                size=size // slices,
                inputs=(piece.file,),
            )


@dataclass(frozen=True)
class _Slice:
    rows: range
    part: int
    size: int
    """Its share of the progress bar."""


def _annotate(
    piece: Piece, settings: AnnotateSettings, shelf: Shelf, own: _Slice | None, workspace: Workspace
) -> dict[str, Any]:
    view, notes = View(settings.text_field, settings.of_chat), settings.notes()
    with Values(workspace.output, shelf) as values:
        loop = Loop(
            workspace, [_MakeRoom(flatten=settings.flatten, added=settings.columns), settings.step], values=values
        )
        if own:
            batches = in_parts(
                loop.read_counted(piece, view, own.rows, own.part), len(own.rows), own.size, workspace.advance
            )
        else:
            batches = loop.read([piece], view)
        part = own.part if own else None
        write_parts(loop.through(batches), workspace, piece, "parquet", lambda create: PartWriter(create, notes), part)
    return loop.result()


@dataclass(frozen=True, kw_only=True)
class _MakeRoom(RowStep):
    """Flattens the rows if asked to, and stops at a field that an annotator would overwrite."""

    flatten: bool
    added: list[str]

    def load(self, context: Context) -> RowFunction:
        return self._check

    def _check(self, batch: Batch) -> Change:
        rows = fields.flatten(batch) if self.flatten else batch.rows
        if problem := clash(rows.schema.names, self.added):
            first = pc.index(rows.column(rows.schema.names.index(problem[0])).is_valid(), True).as_py()
            raise batch.error(max(first, 0), problem[1])
        return Change(columns_of(rows), replaces_all=True) if self.flatten else Change()


def clash(source: list[str], added: Collection[str]) -> tuple[str, str] | None:
    """The name that would stand twice, and what to tell the user."""
    seen: set[str] = set()
    for name in source:
        if name in added:
            remedy = "Give the annotator another `column` in a profile of your own"
            return name, f"already has a field {name!r}, which an annotator would overwrite. {remedy}"
        if name in seen:
            return name, f"--flatten would make two columns named {name!r}. Leave --flatten out"
        seen.add(name)
    return None
