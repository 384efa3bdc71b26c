"""The size of a shuffle's units, and the units that gather its shards."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from riffle.engine.regrouping import is_due
from riffle.engine.stage import Forecast, Unit
from riffle.formats.files.estimate import Volume
from riffle.keys import Sharding
from riffle.steps.shuffle import layout
from riffle.steps.shuffle.gather import Gather

# Of web text.
_COMPRESSED_SHARE = {"none": 1.0, "gzip": 0.41, "zstd": 0.39}
_UNITS_BEFORE_GROWING = 64
_SMALLEST_UNIT_BYTES = 16 << 20
_USUAL_UNIT_BYTES = 256 << 20
_SMALLEST_READ_BYTES = 256 << 10
_MOST_SHARDS_IN_UNIT = 256


def unit_bytes(total: int) -> int:
    """Small units keep all workers busy. But each gather reads from each scatter, so they grow with the corpus."""
    usual = min(max(total // _UNITS_BEFORE_GROWING, _SMALLEST_UNIT_BYTES), _USUAL_UNIT_BYTES)
    return max(usual, math.isqrt(total * _SMALLEST_READ_BYTES))


def gather_units(whole: Gather, order: Any) -> Iterator[Unit]:
    """For all the shards of `whole`'s section. Its `size` is that of all sections."""
    lines, total = whole.lines_per_shard, whole.total_rows
    shards = -(-len(whole.section) // lines)
    step = max(1, min(unit_bytes(whole.size) * -(-total // lines) // max(whole.size, 1), _MOST_SHARDS_IN_UNIT))
    for first in range(0, shards, step):
        gather = replace(whole, shards=range(first, min(first + step, shards)))
        gather = replace(gather, size=whole.size * len(gather.positions) // total)
        identity = [order, lines, whole.compression, first, gather.shards.stop, whole.folder]
        yield Unit(label=gather.shard_name(first), identity=identity, work=gather, size=gather.size)


def forecast_shuffle(pieces: int, settings: Sharding, volume: Volume) -> Forecast:
    shards, groups = -(-volume.rows // settings.lines_per_shard), -(-volume.bytes // unit_bytes(volume.bytes))
    copies = 1 + is_due(groups, groups)
    return Forecast(
        units=pieces + copies * min(pieces, groups) + min(shards, groups),
        files=shards,
        bytes=int(volume.bytes * _COMPRESSED_SHARE[settings.compression]),
        spill_bytes=copies * (volume.bytes + layout.FRAME_HEADER_BYTES * volume.rows),
    )


def warm_up(has_parquet: bool) -> None:
    from riffle.steps.shuffle import frames

    frames.warm_up()
    if has_parquet:
        from riffle.formats.jsonl.encode import encode_rows

        encode_rows(pa.RecordBatch.from_arrays([pa.nulls(1)], names=[""]))
