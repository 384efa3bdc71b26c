"""Plan an annotation."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from riffle.annotators.base import load_scorer
from riffle.engine.call import Call
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.records import Record
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit, piece_unit
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.errors import RefusedError
from riffle.formats import fields
from riffle.formats.discovery import Input
from riffle.formats.estimate import Volume
from riffle.formats.parquet_write import SHARE_OF_JSONL
from riffle.formats.pieces import Piece, largest_piece, split
from riffle.formats.strays import open_input
from riffle.stages.annotate.parts import annotate_piece, annotate_rows, clash
from riffle.stages.annotate.settings import AnnotateSettings, settle
from riffle.stages.counting import count_phase
from riffle.stages.part_folders import require_room_for_parts
from riffle.stages.peeking import peek_files, require_text_field
from riffle.storage.identity import hash_value


def annotate(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    profile: str | os.PathLike[str] = "lite",
    tokenizer: str | os.PathLike[str] | None = None,
    text_field: str = "text",
    flatten: bool = False,
    device: str = "auto",
    dtype: str = "auto",
    **running: Unpack[Running],
) -> Summary:
    """Write each input file's rows, with the profile's columns added, to `output/NAME/part-NNNNNN.parquet`.

    `profile` is "lite", "fast", "full" or a TOML file. `tokenizer`, a Hub id or a path, adds a token count.
    `device` and `dtype` are for transformer classifiers.
    """
    call, options = Call.of("annotate", locals(), Path(output)), Options.checked(**running)
    settings = settle(call.output, profile, tokenizer, text_field, flatten, device, dtype, options)

    def lead(executor: Executor) -> Summary:
        source = open_input(input, options.reading)
        require_room_for_parts(source, call.output)
        return Job(
            annotate_stage(source, settings, peek_columns(source, settings, executor)), call.output, executor
        ).run()

    return launch(call.with_planned(settings.describe_annotators()), options, settings.steps(), lead)


def peek_columns(source: Input, settings: AnnotateSettings, executor: Executor) -> dict[Path, list[str]]:
    """The columns that the start of each file shows."""
    peeks = peek_files(source.files, executor, skip_unreadable=True)
    names = {key: settings.source_columns(peeked.schema) for key, peeked in {id(p): p for _, p in peeks}.items()}
    return {file.path: names[id(peeked)] for file, peeked in peeks}


def annotate_stage(source: Input, settings: AnnotateSettings, peeked: dict[Path, list[str]]) -> Stage:
    for path, names in peeked.items():
        if problem := clash(names, settings.columns):
            raise RefusedError(f"{path}: {problem[1]}.")

    require_text_field(settings.text_field, peeked)
    tops = {name.partition(".")[0] for names in peeked.values() for name in names}
    for name in settings.fields:
        if tops and name.partition(".")[0] not in tops and name not in fields.URL_FIELDS:
            listed = fields.list_names(sorted(tops))
            raise RefusedError(f"A template names {{{name}}}, but the input's fields are {listed}. Mend the profile.")

    pieces, identity = split(source.files), hash_value(settings.describe())
    if settings.unit_bytes:
        slices = partial(_slices, pieces, settings, identity)
        phases = [
            count_phase(pieces),
            Phase(name="annotate", units=lambda records: list(slices(records["count"])), needs=settings.needs()),
        ]
    else:
        units = [piece_unit(piece, identity, partial(annotate_piece, piece, settings)) for piece in pieces]
        phases = [Phase(name="annotate", units=lambda _: units, needs=settings.needs())]
    device = {"device": settings.device.kind, "dtype": settings.device.dtype} if settings.device else {}
    return Stage(
        name="annotate",
        input=source,
        settings=settings.describe(),
        phases=phases,
        summarize=lambda records: {
            **_count_rows(records),
            "columns": settings.columns,
            "labels": {a.column: list(a.labels) for a in settings.annotators if a.labels},
            "repairs": count_repairs([*records.get("count", ()), *records["annotate"]]),
            **device,
        },
        warm_up=None if settings.needs().new_interpreter else partial(_warm_up, settings),
        forecast=partial(_forecast, len(pieces), settings.unit_bytes),
    )


def _count_rows(records: Records) -> dict[str, Any]:
    # Of a count, only its rejects are not met again.
    counts = [replace(record, result={**record.result, "rows": 0}) for record in records.get("count", ())]
    return count_rows([*counts, *records["annotate"]], records["annotate"])


def _warm_up(settings: AnnotateSettings) -> None:
    load_scorer(settings.annotators)(pa.array(["warm up"], pa.large_string()))


def _forecast(pieces: int, unit_bytes: int | None, volume: Volume) -> Forecast:
    parts = max(pieces, volume.bytes // (unit_bytes or largest_piece()))
    return Forecast(units=pieces + parts * bool(unit_bytes), files=parts, bytes=int(volume.bytes * SHARE_OF_JSONL))


def _slices(pieces: list[Piece], settings: AnnotateSettings, identity: str, counts: list[Record]) -> Iterator[Unit]:
    """Cut by rows, which divides a compressed file or a large row group too. Skipping to a row costs little."""
    assert settings.unit_bytes
    parts: Counter[str] = Counter()
    for piece, record in zip(pieces, counts, strict=True):
        total, size = record.result["rows"], record.result["bytes"]
        slices = min(total, max(1, round(size / settings.unit_bytes)))
        for number in range(slices):
            rows = range(total * number // slices, total * (number + 1) // slices)
            part = parts[piece.file.name]
            parts[piece.file.name] += 1
            yield Unit(
                label=f"{piece.label}, part {part}",
                identity=[identity, piece.identity, record.read[0].checksum, part, rows.start, rows.stop],
                work=partial(annotate_rows, piece, rows, part, size // slices, settings),
                size=size // slices,
                inputs=(piece.file,),
            )
