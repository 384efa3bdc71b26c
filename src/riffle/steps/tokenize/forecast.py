"""What token files will come of some input, before any is made."""

from collections.abc import Collection, Iterator, Sequence

from riffle.engine.stage import Forecast
from riffle.formats.files.estimate import Volume
from riffle.keys import Sharding
from riffle.steps.tokenize.layout import lay_out_evenly, prefixes_of
from riffle.steps.tokenize.settings import TokenizeSettings

# Of English web pages as JSONL.
_BYTES_IN_A_TOKEN = 4.5
_INDEX_BYTES_OF_A_ROW = {"megatron": 20, "datatrove": 8}


def forecast_tokens(settings: TokenizeSettings, folders: Collection[Sequence[int]], volume: Volume) -> Forecast:
    """`folders` has the bytes of text in each of their parts."""
    size = volume.bytes / _BYTES_IN_A_TOKEN * settings.width + volume.rows * _INDEX_BYTES_OF_A_ROW[settings.format]
    parts = sum(map(len, folders))
    if not settings.is_joined:
        return Forecast(units=parts + 1, files=3 * parts, bytes=int(size))
    prefixes = list(prefixes_of(folders, volume.rows))
    copied = sum(sum(own) for own in prefixes if len(own) > 1) / max(sum(map(sum, folders)), 1)
    return Forecast(
        units=parts + len(prefixes) + 1, files=2 * len(prefixes) + 1, bytes=int(size), spill_bytes=int(size * copied)
    )


def forecast_tokens_of_shards(
    settings: TokenizeSettings, sharding: Sharding, volume: Volume, shares: Collection[float] = (1,)
) -> Iterator[Forecast]:
    """That of the rows to train on, in folders of those shares, then that of the holdout."""
    uncut = volume.bytes * sharding.lines_per_shard // max(volume.rows, 1) if sharding.compression != "none" else 0
    held = sharding.holdout or 0
    for kept in filter(None, (1 - held, held)):
        own = Volume(round(volume.rows * kept), round(volume.bytes * kept))
        folders = [round(own.bytes * share / (sum(shares) or 1)) for share in shares]
        yield forecast_tokens(settings, lay_out_evenly(folders, uncut), own)
