"""Plan the token files."""

import os
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from riffle.engine.call import Call, Step
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.formats.discovery import Input
from riffle.formats.estimate import Volume
from riffle.formats.strays import open_input
from riffle.formats.token_write import needs_quotes
from riffle.stages.peeking import peek_for_text
from riffle.stages.tokenize.layout import Part, lay_out
from riffle.stages.tokenize.listing import DATA_PATH, listing_units
from riffle.stages.tokenize.parts import load_encoder, tokenize_part
from riffle.stages.tokenize.settings import TokenizeSettings, settle_tokenizer
from riffle.storage.identity import hash_value

__all__ = ["TOKENIZE_STEPS", "TokenizeSettings", "forecast_tokens", "settle_tokenizer", "tokenize", "tokenize_stage"]

TOKENIZE_STEPS = [Step("tokenize", "tokenize"), Step("tokenize", "list")]

# Of English web pages as JSONL.
_BYTES_IN_A_TOKEN = 4.5
_INDEX_BYTES_OF_A_ROW = {"megatron": 20, "datatrove": 8}


def tokenize(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    tokenizer: str | os.PathLike[str],
    format: str = "megatron",
    bos: bool = True,
    eos: str | None = None,
    text_field: str = "text",
    **running: Unpack[Running],
) -> Summary:
    """Write each document's ids, then one end-of-text token, to `output/SUBFOLDER/part-NNNNNN*`.

    `tokenizer` is a Hub id, a folder or a `tokenizer.json`. `format` is "megatron" or "datatrove".
    `eos` is the end-of-text token, in place of the tokenizer's own. `bos` keeps what it puts before a text.
    """
    call, options = Call.of("tokenize", locals(), Path(output)), Options.checked(**running)
    settings = settle_tokenizer(tokenizer, format, bos, eos, text_field)

    def lead(executor: Executor) -> Summary:
        stage = tokenize_stage(open_input(input, options.reading), settings, executor, call.output)
        return Job(stage, call.output, executor).run()

    return launch(call.with_planned(settings.describe()), options, TOKENIZE_STEPS, lead)


def tokenize_stage(source: Input, settings: TokenizeSettings, executor: Executor, output: Path) -> Stage:
    peek_for_text(source, settings.text_field, executor)
    parts, identity, place = lay_out(source.files), hash_value(settings.describe()), output.resolve()
    units = [_unit(part, settings, identity) for part in parts]
    return Stage(
        name="tokenize",
        input=source,
        settings=settings.describe(),
        phases=[
            Phase(name="tokenize", units=lambda _: units),
            Phase(name="list", units=lambda records: listing_units(_tokens(records), settings, place)),
        ],
        summarize=partial(_summarize, parts, settings, place),
        warm_up=partial(load_encoder, settings.model, settings.eos),
        forecast=partial(forecast_tokens, settings, len(parts)),
    )


def _unit(part: Part, settings: TokenizeSettings, identity: str) -> Unit:
    return Unit(
        label=part.label,
        identity=[identity, part.prefix, [piece.identity for piece in part.pieces]],
        work=partial(tokenize_part, part, settings),
        size=sum(piece.size for piece in part.pieces),
        inputs=tuple(dict.fromkeys(piece.file for piece in part.pieces)),
    )


def _tokens(records: Records) -> dict[str, int]:
    """By prefix, of the parts that have files."""
    return {record.result["prefix"]: record.result["tokens"] for record in records["tokenize"] if record.result["rows"]}


def _summarize(parts: list[Part], settings: TokenizeSettings, output: Path, records: Records) -> dict[str, Any]:
    tokens, by_subfolder = _tokens(records), Counter[str]()
    for part, record in zip(parts, records["tokenize"], strict=True):
        by_subfolder[part.subfolder] += record.result["tokens"]
    is_listed = settings.format == "megatron" and bool(tokens)
    return {
        **count_rows(records["tokenize"], [*records["tokenize"], *records["list"]]),
        "repairs": count_repairs(records["tokenize"]),
        "tokens": sum(tokens.values()),
        "tokens_per_subdir": dict(+by_subfolder),
        "format": settings.format,
        "token_bytes": settings.width,
        "tokenizer": settings.name,
        "vocabulary": settings.vocabulary,
        "bos_ids": list(settings.bos_ids),
        "eos": settings.eos,
        "eos_id": settings.eos_id,
        "data_path": DATA_PATH if is_listed else None,
        "data_path_is_quoted": is_listed and any(needs_quotes(output / prefix) for prefix in tokens),
    }


def forecast_tokens(settings: TokenizeSettings, parts: int, volume: Volume) -> Forecast:
    size = volume.bytes / _BYTES_IN_A_TOKEN * settings.width + volume.rows * _INDEX_BYTES_OF_A_ROW[settings.format]
    files = 2 * parts + 1 if settings.format == "megatron" else 3 * parts
    return Forecast(units=parts + 1, files=files, bytes=int(size))
