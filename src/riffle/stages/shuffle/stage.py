"""Plan the shuffle's three phases."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from typing_extensions import Unpack

from riffle import permutation
from riffle.engine.call import Call, Step
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.records import Record
from riffle.engine.spills import SPILLS
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.errors import RefusedError, require_integer
from riffle.formats.compression import SUFFIXES
from riffle.formats.discovery import Input
from riffle.formats.estimate import Volume
from riffle.formats.pieces import Piece, split
from riffle.formats.strays import open_input
from riffle.stages.counting import agreed_labels, count_phase
from riffle.stages.shuffle import layout
from riffle.stages.shuffle.gather import Gather, Spills
from riffle.stages.shuffle.scatter import Scatter
from riffle.storage.identity import hash_value

SHUFFLE_STEPS = [Step("shuffle", phase) for phase in ("count", "scatter", "gather")]

_UNITS_BEFORE_GROWING = 64
_SMALLEST_UNIT_BYTES = 16 << 20
_USUAL_UNIT_BYTES = 256 << 20
_SMALLEST_READ_BYTES = 256 << 10
_MOST_SHARDS_IN_UNIT = 256
# Of web text.
_COMPRESSED_SHARE = {"none": 1.0, "gzip": 0.41, "zstd": 0.39}


def shuffle(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    seed: int = 42,
    lines_per_shard: int = 100_000,
    compression: str = "none",
    **running: Unpack[Running],
) -> Summary:
    """Shuffle all rows of `input` into `output/part-NNNNNN.jsonl`.

    The order depends only on the seed and on the rows, with files taken in sorted order. While it runs,
    the output folder or `scratch` also holds one uncompressed copy of the rows.
    """
    call, options = Call.of("shuffle", locals(), Path(output)), Options.checked(**running)
    settings = ShuffleSettings(seed, lines_per_shard, compression)

    def lead(executor: Executor) -> Summary:
        return Job(shuffle_stage(open_input(input, options.reading), settings), call.output, executor).run()

    return launch(call, options, SHUFFLE_STEPS, lead)


@dataclass(frozen=True)
class ShuffleSettings:
    seed: int
    lines_per_shard: int
    compression: str

    def __post_init__(self) -> None:
        require_integer("--seed", self.seed)
        require_integer("--lines-per-shard", self.lines_per_shard, minimum=1)
        if self.compression not in SUFFIXES:
            raise RefusedError(f"--compression must be one of {', '.join(SUFFIXES)}, not {self.compression!r}.")

    def describe(self) -> dict[str, Any]:
        return {
            "--seed": self.seed,
            "--lines-per-shard": self.lines_per_shard,
            "--compression": self.compression,
            "permutation version": permutation.VERSION,
        }


def shuffle_stage(source: Input, settings: ShuffleSettings) -> Stage:
    pieces = split(source.files)

    def counted(records: Records) -> Counted:
        return Counted(pieces, records["count"], settings)

    return Stage(
        name="shuffle",
        input=source,
        settings=settings.describe(),
        phases=[
            count_phase(pieces),
            Phase(name="scatter", units=lambda records: counted(records).scatter_units(), spills=True),
            Phase(name="gather", units=lambda records: counted(records).gather_units()),
        ],
        summarize=lambda records: {
            **count_rows(records["count"], records["gather"]),
            "repairs": count_repairs([*records["count"], *records["gather"]]),
            "labels": agreed_labels(records["count"]),
        },
        warm_up=partial(warm_up, any(file.name.endswith(".parquet") for file in source.files)),
        forecast=partial(forecast_shuffle, len(pieces), settings),
    )


def forecast_shuffle(pieces: int, settings: ShuffleSettings, volume: Volume) -> Forecast:
    shards, groups = -(-volume.rows // settings.lines_per_shard), -(-volume.bytes // unit_bytes(volume.bytes))
    return Forecast(
        units=pieces + min(pieces, groups) + min(shards, groups),
        files=shards,
        bytes=int(volume.bytes * _COMPRESSED_SHARE[settings.compression]),
        spill_bytes=volume.bytes + layout.FRAME_HEADER_BYTES * volume.rows,
    )


def unit_bytes(total: int) -> int:
    """Small units keep all workers busy. But each gather reads from each scatter, so they grow with the corpus."""
    usual = min(max(total // _UNITS_BEFORE_GROWING, _SMALLEST_UNIT_BYTES), _USUAL_UNIT_BYTES)
    return max(usual, math.isqrt(total * _SMALLEST_READ_BYTES))


def warm_up(has_parquet: bool) -> None:
    from riffle.stages.shuffle import frames

    frames.warm_up()
    if has_parquet:
        from riffle.formats.json_encode import encode_rows

        encode_rows(pa.RecordBatch.from_arrays([pa.nulls(1)], names=[""]))


class Counted:
    """Plans the later phases, once the rows of each piece are known."""

    def __init__(self, pieces: list[Piece], records: list[Record], settings: ShuffleSettings) -> None:
        self._pieces = [(piece, record) for piece, record in zip(pieces, records, strict=True) if record.result["rows"]]
        self._settings = settings
        self._rows = sum(record.result["rows"] for record in records)
        self._bytes = sum(record.result["bytes"] for record in records)
        self._unit_bytes = unit_bytes(self._bytes)
        contents = [(piece.identity, record.read[0].checksum, record.result["rows"]) for piece, record in self._pieces]
        self._order = hash_value([contents, settings.seed, permutation.VERSION])
        self._spill_prefix = f"{SPILLS}/{hash_value([self._order, layout.VERSION, self._unit_bytes])}"

    @cached_property
    def _scatters(self) -> list[Scatter]:
        scatters, first_row = list[Scatter](), 0
        for pieces in self._groups():
            rows = sum(rows for _, rows in pieces)
            spill = Spills.name(self._spill_prefix, len(scatters))
            scatters.append(
                Scatter(
                    pieces=pieces, first_row=first_row, total_rows=self._rows, seed=self._settings.seed, spill=spill
                )
            )
            first_row += rows
        return scatters

    def _groups(self) -> Iterator[list[tuple[Piece, int]]]:
        group, size = [], 0
        for piece, record in self._pieces:
            group.append((piece, record.result["rows"]))
            size += record.result["bytes"]
            if size >= self._unit_bytes:
                yield group
                group, size = [], 0
        if group:
            yield group

    def scatter_units(self) -> list[Unit]:
        return [
            Unit(
                label=f"the shuffle of {scatter.pieces[0][0].file.path}",
                identity=scatter.spill,
                work=scatter,
                size=sum(piece.size for piece, _ in scatter.pieces),
                inputs=tuple(piece.file for piece, _ in scatter.pieces),
            )
            for scatter in self._scatters
        ]

    def gather_units(self) -> list[Unit]:
        lines, compression = self._settings.lines_per_shard, self._settings.compression
        shards = -(-self._rows // lines)
        step = max(1, min(self._unit_bytes * shards // max(self._bytes, 1), _MOST_SHARDS_IN_UNIT))
        spills = Spills(self._spill_prefix, len(self._scatters))
        units = []
        for first in range(0, shards, step):
            end = min(first + step, shards)
            gather = Gather(
                shards=range(first, end),
                lines_per_shard=lines,
                total_rows=self._rows,
                compression=compression,
                spills=spills,
                size=self._bytes * (min(end * lines, self._rows) - first * lines) // self._rows,
            )
            identity = [self._order, lines, compression, first, end]
            units.append(Unit(label=gather.shard_name(first), identity=identity, work=gather, size=gather.size))
        return units
