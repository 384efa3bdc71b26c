"""Plan the shuffle's three phases."""

import os
from collections import Counter
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from riffle.annotators.quality import ALL_CATEGORIES
from riffle.engine.call import Call, Step
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.plan import stage_of
from riffle.engine.stage import Forecast, Phase, Records, Stage
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.formats.discovery import Input, find_input, is_passed_over
from riffle.formats.estimate import Volume
from riffle.formats.pieces import split
from riffle.formats.strays import open_input
from riffle.stages.counting import agreed_labels, count_phase
from riffle.stages.peeking import peek_for_text
from riffle.stages.shuffle import layout
from riffle.stages.shuffle.counted import Counted, unit_bytes
from riffle.stages.shuffle.holdout import holding_count_phase
from riffle.stages.shuffle.settings import ShuffleSettings, parse_repeat

SHUFFLE_STEPS = [Step("shuffle", phase) for phase in ("count", "scatter", "gather")]

# Of web text.
_COMPRESSED_SHARE = {"none": 1.0, "gzip": 0.41, "zstd": 0.39}


def shuffle(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    seed: int = 42,
    lines_per_shard: int = 100_000,
    compression: str = "none",
    repeat: str | Mapping[str, float] | None = None,
    holdout: float | None = None,
    text_field: str = "text",
    **running: Unpack[Running],
) -> Summary:
    """Shuffle all rows of `input` into `output/part-NNNNNN.jsonl`.

    `repeat` says how often the rows of an immediate subfolder count, as in {"High": 3, "Low": 0}. Before that, the
    share `holdout` of the texts goes to `output/_holdout/`.

    The order depends only on the settings and on the rows, with files taken in sorted order. While it runs,
    the output folder or `scratch` also holds one uncompressed copy of the shards.
    """
    call, options = Call.of("shuffle", locals(), Path(output)), Options.checked(**running)
    settings = ShuffleSettings(seed, lines_per_shard, compression, parse_repeat(repeat), holdout, text_field)

    def lead(executor: Executor) -> Summary:
        source = open_input(input, options.reading)
        settings.require_sources(_subfolders(source) if settings.repeat else (), f"the subfolders of {input}")
        if settings.holdout:
            peek_for_text(source, text_field, executor)
        return Job(shuffle_stage(source, settings), call.output, executor).run()

    return launch(call, options, SHUFFLE_STEPS, lead)


def _subfolders(source: Input) -> list[str]:
    """Empty ones too, and the categories for which `bucket` made none; but none whose files the input leaves out."""
    if not source.pattern:
        return []
    names = {entry.name for entry in os.scandir(source.root) if entry.is_dir() and not is_passed_over(entry.name)}
    unread = names - {file.subfolder for file in source.files}
    names -= {name for name in unread if find_input(source.root / name, allow_empty=True).files}
    absent = [name for name in ALL_CATEGORIES if not (source.root / name).exists()]
    return sorted(names.union(absent if stage_of(source.root) == "bucket" else ()))


def shuffle_stage(source: Input, settings: ShuffleSettings, holdout_folder: str = "_holdout") -> Stage:
    pieces = split(source.files)

    def counted(records: Records) -> Counted:
        return Counted(pieces, records["count"], settings, holdout_folder)

    def summarize(records: Records) -> dict[str, Any]:
        notes = Counter[str](records["gather"][0].result["notes"] if records["gather"] else {})
        return {
            **count_rows(records["count"], records["gather"]),
            **counted(records).summarize(notes),
            "rows_held_out": sum(file.rows for record in records["gather"] for file in record.written if file.aside),
            "repairs": count_repairs([*records["count"], *records["gather"]]),
            "labels": agreed_labels(records["count"]),
        }

    return Stage(
        name="shuffle",
        input=source,
        settings=settings.describe(),
        phases=[
            holding_count_phase(pieces, settings) if settings.holdout else count_phase(pieces),
            Phase(name="scatter", units=lambda records: counted(records).scatter_units(), spills=True),
            Phase(name="gather", units=lambda records: counted(records).gather_units()),
        ],
        summarize=summarize,
        warm_up=partial(warm_up, any(file.name.endswith(".parquet") for file in source.files)),
        forecast=lambda volume: forecast_shuffle(len(pieces), settings, _blended(volume, source, settings)),
    )


def _blended(volume: Volume, source: Input, settings: ShuffleSettings) -> Volume:
    repeated = sum(file.size * settings.repeat.get(file.subfolder, 1) for file in source.files)
    times = repeated / max(sum(file.size for file in source.files), 1)
    return Volume(round(volume.rows * times), round(volume.bytes * times))


def forecast_shuffle(pieces: int, settings: ShuffleSettings, volume: Volume) -> Forecast:
    shards, groups = -(-volume.rows // settings.lines_per_shard), -(-volume.bytes // unit_bytes(volume.bytes))
    return Forecast(
        units=pieces + min(pieces, groups) + min(shards, groups),
        files=shards,
        bytes=int(volume.bytes * _COMPRESSED_SHARE[settings.compression]),
        spill_bytes=volume.bytes + layout.FRAME_HEADER_BYTES * volume.rows,
    )


def warm_up(has_parquet: bool) -> None:
    from riffle.stages.shuffle import frames

    frames.warm_up()
    if has_parquet:
        from riffle.formats.json_encode import encode_rows

        encode_rows(pa.RecordBatch.from_arrays([pa.nulls(1)], names=[""]))
