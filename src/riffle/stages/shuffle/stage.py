"""Plan the shuffle's three phases."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from riffle import permutation
from riffle.engine.job import Job
from riffle.engine.ledger import SPILLS
from riffle.engine.options import DEFAULT_MEMORY, Options
from riffle.engine.records import Record
from riffle.engine.stage import Phase, Records, Stage, Unit
from riffle.engine.summary import Summary, count_rows
from riffle.errors import RefusedError, require_integer
from riffle.formats.compression import SUFFIXES
from riffle.formats.discovery import Input, find_input
from riffle.formats.pieces import Piece, split
from riffle.stages.counting import agreed_labels, count_phase
from riffle.stages.shuffle import layout
from riffle.stages.shuffle.gather import Gather
from riffle.stages.shuffle.scatter import LARGEST_RUN_BYTES, Scatter
from riffle.storage.identity import hash_value

# Units grow with the corpus: small ones keep all workers busy, large ones make fewer, larger reads.
_UNITS_BEFORE_GROWING = 64
_SMALLEST_UNIT_BYTES = 16 << 20
_MOST_SHARDS_IN_UNIT = 256


def shuffle(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    seed: int = 42,
    lines_per_shard: int = 100_000,
    compression: str = "none",
    workers: int | None = None,
    memory: int | str = DEFAULT_MEMORY,
    executor: str = "local",
    update: bool = False,
    dry_run: bool = False,
    progress: bool = False,
) -> Summary:
    """Shuffle all rows of `input` into `output/part-NNNNNN.jsonl`.

    The order depends only on the seed and on the rows, with files taken in sorted order. While it runs,
    the output folder also holds one uncompressed copy of the rows.
    """
    options = Options.checked(workers, memory, executor, update, dry_run, progress)
    settings = ShuffleSettings(seed, lines_per_shard, compression)
    return Job(shuffle_stage(find_input(input), settings), Path(output), options).run()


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

    def counted(records: Records) -> _Counted:
        return _Counted(pieces, records["count"], settings)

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
            "labels": agreed_labels(records["count"]),
        },
        warm_up=partial(_warm_up, source),
    )


def _warm_up(source: Input) -> None:
    from riffle.stages.shuffle import frames

    frames.warm_up()
    if any(file.name.endswith(".parquet") for file in source.files):
        from riffle.formats.json_encode import encode_rows

        encode_rows(pa.RecordBatch.from_arrays([pa.nulls(1)], names=[""]))


class _Counted:
    """Plans the later phases, once the rows of each piece are known."""

    def __init__(self, pieces: list[Piece], records: list[Record], settings: ShuffleSettings) -> None:
        self._pieces = [(piece, record) for piece, record in zip(pieces, records, strict=True) if record.result["rows"]]
        self._settings = settings
        self._rows = sum(record.result["rows"] for record in records)
        self._bytes = sum(record.result["bytes"] for record in records)
        self._unit_bytes = min(max(self._bytes // _UNITS_BEFORE_GROWING, _SMALLEST_UNIT_BYTES), LARGEST_RUN_BYTES)
        contents = [(piece.identity, record.read[0].checksum) for piece, record in self._pieces]
        self._order = hash_value([contents, settings.seed, permutation.VERSION])

    @cached_property
    def _scatters(self) -> list[Scatter]:
        scatters, first_row = [], 0
        for pieces in self._groups():
            rows = sum(rows for _, rows in pieces)
            spill = f"{SPILLS}/{hash_value([self._order, layout.VERSION, first_row, rows])}.runs"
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
        spills = [scatter.spill for scatter in self._scatters]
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
