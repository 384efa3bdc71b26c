"""Take the options of all the stages, and refuse what cannot work before any of them starts."""

import os
from collections.abc import Mapping, Sequence
from functools import partial

from typing_extensions import Unpack

from riffle.annotators.quality import read_thresholds
from riffle.commands.annotate import settle
from riffle.commands.bucket import parse_selection
from riffle.commands.dedup import DedupSettings
from riffle.commands.run.chain import run_chain
from riffle.commands.run.settings import RunSettings
from riffle.engine.call import Call
from riffle.engine.launch import launch
from riffle.engine.options import Running
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, explaining_os_errors
from riffle.keys import Comparing, DocumentEnds, Hardware, Sharding, TextField
from riffle.steps.dedup.likeness import Likeness
from riffle.steps.shuffle.settings import ShuffleSettings
from riffle.steps.tokenize.settings import settle_tokenizer
from riffle.storage.places import place


@explaining_os_errors()
def run(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dedup: bool = False,
    normalize: bool = Comparing.normalize,
    near: bool = Comparing.near,
    threshold: float | None = None,
    profile: str | os.PathLike[str] = "lite",
    tokenizer: str | os.PathLike[str] | None = None,
    text_field: str = TextField.text_field,
    flatten: bool = False,
    device: str = Hardware.device,
    dtype: str = Hardware.dtype,
    calibrate: bool = False,
    weight: str = "rows",
    scores: str | Sequence[str] | None = None,
    thresholds: str | os.PathLike[str] | None = None,
    columns: str | Sequence[str] = "all",
    seed: int = Sharding.seed,
    lines_per_shard: int = Sharding.lines_per_shard,
    compression: str = Sharding.compression,
    repeat: str | Mapping[str, float] | None = None,
    holdout: float | None = None,
    tokenize: str | None = None,
    bos: bool = DocumentEnds.bos,
    eos: str | None = None,
    **running: Unpack[Running],
) -> Summary:
    """Write `annotated/`, `quality/CATEGORY/`, `shuffled/CATEGORY/` and `report.html` into `output`.

    `dedup` adds `deduped/`, `calibrate` adds `thresholds.json`, and `tokenize`, a format, adds `tokens/` and, with
    `holdout`, `holdout_tokens/`. With
    `repeat` there is one blend, in `shuffled/blend/`. The other options are those of the stages.
    """
    call, options = Call.writing("run", locals(), output)
    for option, is_given, needed, is_there in (
        ("--normalize", normalize, "--dedup", dedup),
        ("--near", near, "--dedup", dedup),
        ("--weight", weight != "rows", "--calibrate", calibrate),
        ("--scores", scores is not None, "--calibrate", calibrate),
        ("--no-bos", not bos, "--tokenize", tokenize),
        ("--eos", eos is not None, "--tokenize", tokenize),
        ("--tokenize", tokenize is not None, "--tokenizer", tokenizer),
    ):
        if is_given and not is_there:
            raise RefusedError(f"{option} needs {needed}. Add that, or leave {option} out.")
    if calibrate and thresholds is not None:
        raise RefusedError("--calibrate finds the thresholds that --thresholds would give. Choose one of them.")
    likeness = Likeness.of(Comparing(normalize=normalize, near=near, threshold=threshold))
    selection = parse_selection(columns)
    kept_text = "text" if selection == "training" else text_field
    settings = RunSettings(
        dedup=DedupSettings(text_field, likeness) if dedup else None,
        calibrate=weight if calibrate else None,
        scores=scores,
        thresholds={} if thresholds is None else read_thresholds(thresholds),
        thresholds_file=None if thresholds is None else place(thresholds),
        selection=selection,
        shuffle=ShuffleSettings.of(seed, lines_per_shard, compression, holdout, repeat, kept_text),
        tokenize=settle_tokenizer(tokenizer, tokenize, bos, eos, kept_text) if tokenizer and tokenize else None,
        annotate=settle(call.output / "annotated", profile, tokenizer, text_field, flatten, device, dtype, options),
    )
    call = call.with_planned(settings.describe() | settings.annotate.step.describe())
    return launch(call, options, settings.phases(), partial(run_chain, input, call.output, settings))
