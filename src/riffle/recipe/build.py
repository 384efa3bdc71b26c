"""`riffle build`: a recipe as the phases of one job."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from riffle.annotators.encoder.device import check_choices
from riffle.engine.call import Call, QueuedPhase
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.output import outputs_within
from riffle.engine.plan import earlier_settings
from riffle.engine.source import joined_input
from riffle.engine.sql import closing_duckdb
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit
from riffle.engine.steps import Step, Upstream
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, RiffleError, explaining_os_errors
from riffle.formats.files.estimate import Volume
from riffle.formats.files.options import ReadingKeywords, parse_size
from riffle.formats.files.pieces import split
from riffle.formats.reader import warm_up_as_stored
from riffle.inspect.query import ROWS
from riffle.inspect.report.write import require_room_for_report, write_build_report
from riffle.keys import Hardware
from riffle.recipe.card import require_room_for_card, write_card
from riffle.recipe.check import checked
from riffle.recipe.fates import JoinFates, rows_schema, warm_up_fates
from riffle.recipe.file import Document, Recipe, blaming, read_recipe
from riffle.recipe.passes import Pass, PassPlanner, divide
from riffle.recipe.sample import Sample
from riffle.recipe.shards import Shards, prefix_units, tokenize_units
from riffle.recipe.sources import bundles, fields_read
from riffle.recipe.summary import summarize
from riffle.steps.annotate import device_for
from riffle.steps.shuffle import plan as shuffle
from riffle.steps.tokenize.forecast import forecast_tokens_of_shards
from riffle.steps.tokenize.listing import listing_units, published, tokens_by_prefix
from riffle.steps.tokenize.parts import load_encoder
from riffle.steps.tokenize.settings import TokenizeSettings
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, place
from riffle.storage.remote.stores import accessing

_SOURCE_FLAG = re.compile(f"--({'|'.join(['text_field', *ReadingKeywords.__annotations__]).replace('_', '-')})")
# Of web text: the table `rows`, and the annotators' values.
_BESIDE_SHARDS = 0.06
_SMALLEST_SAMPLE = 1 << 10


@explaining_os_errors()
def build(
    recipe: str | os.PathLike[str] | Mapping[str, Any],
    output: str | os.PathLike[str],
    *,
    sample: int | str | None = None,
    reuse: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] = (),
    device: str = Hardware.device,
    dtype: str = Hardware.dtype,
    **running: Unpack[Running],
) -> Summary:
    """Write `data/`, `README.md` and `report.html` into `output`, and the token files and holdout that it asks for.

    `recipe` is the path of a TOML file, or the same as a dict. The reading options hold for sources that lack that key.
    `sample`, a size such as "100MB", builds on a part of each source, and gives a `forecast` of the whole.
    `reuse` names other outputs, whose values are not computed again.
    """
    parameters, document = dict(locals()), Document.of(recipe)
    with accessing(document.stores):
        return _build(document, *Call.writing("build", parameters, output), sample, reuse, device, dtype)


def _build(
    document: Document,
    call: Call,
    options: Options,
    sample: int | str | None,
    reuse: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    device: str,
    dtype: str,
) -> Summary:
    check_choices(device, dtype)
    size = None if sample is None else parse_size("--sample", sample, _SMALLEST_SAMPLE)
    reused = _reused([reuse] if isinstance(reuse, str | os.PathLike) else reuse or ())
    with closing_duckdb(), _naming_keys():
        read = read_recipe(document, call.output)
    if read.has_encoders:
        read = read.on(device_for(device, dtype, earlier_settings(call.output), options))
    passes = divide([*read.steps, *read.output.steps])

    def lead(executor: Executor) -> Summary:
        job = Job(_Build(read, call.output, size, reused, executor).stage(), call.output, executor)
        if job.changes or not job.is_finished:
            require_room_for_card(call.output / "README.md")
        require_room_for_report(call.output / "report.html")
        return job.run()

    with _naming_keys():
        return launch(call.with_planned(read.describe()), options, list(_queued(passes, read)), lead)


def _reused(given: Iterable[str | os.PathLike[str]]) -> list[Place]:
    """An unfinished output has values too."""
    found = {path: outputs_within(place(path)) for path in given}
    if absent := [path for path, outputs in found.items() if not outputs]:
        raise RefusedError(f"--reuse names {absent[0]}, which is no output of riffle's. Give an earlier OUTPUT folder.")
    return [own for outputs in found.values() for own in outputs]


@contextlib.contextmanager
def _naming_keys() -> Iterator[None]:
    try:
        yield
    except RiffleError as error:
        if flag := _SOURCE_FLAG.search(str(error)):
            key = f"a source's key `{flag[1].replace('-', '_')}`"
            error.args = (f"{error}\nIn a recipe, {flag[0]} is {key}. In `against`, it goes in a table with `path`.",)
        raise


def _queued(passes: list[Pass], recipe: Recipe) -> Iterator[QueuedPhase]:
    for own in passes:
        yield QueuedPhase.of("build", own.name, own.needs, own.unit_bytes)
        yield from (QueuedPhase("build", name) for name in own.phases_after)
    for name in (
        "rows",
        "scatter",
        "regroup",
        "gather",
        *("tokenize", "join", "list") * bool(recipe.output.tokenizing),
    ):
        yield QueuedPhase("build", name)


class _Build:
    def __init__(
        self, recipe: Recipe, output: Place, sample: int | None, reused: list[Place], executor: Executor
    ) -> None:
        members = []
        for name, source in recipe.sources.items():
            with blaming(f"{recipe.title}, [source.{name}]"):
                members += [
                    (f"{name}/{prefix}", own) for prefix, own in source.open(recipe.folder, executor.options.reads())
                ]
        self._input = joined_input(members, Path(recipe.title), executor.options.reading)
        with closing_duckdb():
            recipe = checked(recipe, self._input)
        self._sample = Sample(sample, self._input) if sample else None
        self._recipe = recipe = self._sample.scaled(recipe) if self._sample else recipe
        pieces = self._sample.pieces(recipe.output.seed) if self._sample else split(self._input.files)
        self._output, self._executor, self._tokenizing = output, executor, recipe.output.tokenizing
        self._steps: list[Step] = [*recipe.steps, *recipe.output.steps]
        own = bundles(pieces, recipe.sources, recipe.added, fields_read(recipe.steps), takes_chats=not self._tokenizing)
        self._planner = PassPlanner(divide(self._steps), own, self._input, output, reused, executor)

    @property
    def _settings(self) -> dict[str, Any]:
        """Two samples have the same rows only if their `--sample` is the same."""
        own = self._sample and {
            "bytes": self._sample.size,
            "share": self._sample.share,
            "seed": self._recipe.output.seed,
        }
        return self._recipe.describe() | ({"--sample": own} if own else {})

    def stage(self) -> Stage:
        phases = [
            *self._planner.phases(),
            Phase(name="rows", units=self._rows_units, is_read_again=True),
            Phase(name="scatter", units=lambda records: self._shards(records).scatter_units(), spills=True),
            Phase(name="regroup", units=lambda records: self._shards(records).regroup_units(), spills=True),
            Phase(
                name="gather",
                units=lambda records: self._shards(records).gather_units(),
                is_read_again=bool(self._tokenizing),
            ),
        ]
        if settings := self._tokenizing:
            join = Phase(name="join", units=lambda done: list(prefix_units(done["tokenize"], settings)))
            tokenize = Phase(
                name="tokenize",
                units=lambda done: list(tokenize_units(done["gather"], settings, self._output)),
                feeds=join,
            )
            phases += tokenize, join, Phase(name="list", units=self._listing_units)
        return Stage(
            name="build",
            input=self._input,
            consulted=[own for own, _ in self._planner.consulted.values() if own.files],
            settings=self._settings,
            phases=phases,
            summarize=self._summarize,
            forecast=self._forecast,
            warm_up=partial(
                _warm_up,
                [step for own in self._planner.passes for step in own.for_workers],
                self._tokenizing,
                len(self._planner.bundles) > len(self._recipe.sources),
            ),
            conclude=self._conclude,
        )

    def _rows_units(self, records: Records) -> list[Unit]:
        planner, by_bundle = self._planner, defaultdict(list)
        for done in (done for own in planner.passes for done in planner.done(own, records)):
            by_bundle[done.bundle].append(done)
        given = [name for name in self._recipe.added if name not in ("source", "file")]
        schema = rows_schema([done.result["fates"] for parts in by_bundle.values() for done in parts], given)
        units, shape = [], hash_value(schema.serialize().to_pybytes().hex())
        for (number, parts), origin in zip(by_bundle.items(), planner.origins(records), strict=True):
            if rows := parts[0].result["rows"]:
                name = f"{ROWS}/part-{number:06}.parquet"
                work = JoinFates([done.spill("fates") for done in parts], origin.first_record, schema, name)
                identity = [name, origin.first_record, shape, [done.checksums for done in parts]]
                units.append(
                    Unit(label=f"the fates of {planner.bundles[number].label}", identity=identity, work=work, size=rows)
                )
        return units

    def _shards(self, records: Records) -> Shards:
        last: dict[str, Any] = {"source": None}
        for step in self._recipe.steps:
            if step.replaces_all and not step.only:
                last = dict.fromkeys(step.adds)
            last |= {name: None for name in step.adds if name != "text"}
        return Shards(self._planner, records, self._recipe.output, list(last), self._notes(records))

    def _notes(self, records: Records) -> dict[str, Any]:
        planner = self._planner
        steps = Upstream(
            Path(), [step for own in planner.passes for step in (*planner.verdicts(own, records), *own.steps)]
        )
        return {"thresholds": steps.thresholds(), "labels": steps.labels()}

    def _listing_units(self, records: Records) -> list[Unit]:
        assert self._tokenizing
        tokens = tokens_by_prefix(published(records, self._tokenizing))
        folders = dict.fromkeys(
            f"{own}/" for prefix in tokens for own in (prefix.partition("/")[0], prefix.rpartition("/")[0])
        )
        return listing_units(tokens, self._tokenizing, self._output.resolve(), list(folders))

    def _summarize(self, records: Records) -> dict[str, Any]:
        counts = summarize(self._recipe, self._planner.passes, records, self._shards(records), self._output.resolve())
        if self._sample:
            counts["forecast"] = self._sample.forecast(self._recipe, self._planner, records, counts, self._output)
        return counts | self._notes(records)

    def _forecast(self, volume: Volume) -> Forecast:
        """As if no row were dropped or repeated."""
        count, share = len(self._planner.bundles), self._sample.share if self._sample else 1
        volume = Volume(round(share * volume.rows), round(share * volume.bytes))
        parts = [shuffle.forecast_shuffle(count, self._recipe.output, volume)]
        output = self._recipe.output
        # Other groups than sources are not known yet.
        shares = self._planner.sizes.values() if output.apart else [1]
        parts += forecast_tokens_of_shards(self._tokenizing, output, volume, shares) if self._tokenizing else []
        return Forecast(
            units=count * len(self._planner.passes) + sum(own.units for own in parts),
            files=sum(own.files for own in parts),
            bytes=sum(own.bytes for own in parts) + int(_BESIDE_SHARDS * volume.bytes),
            spill_bytes=sum(own.spill_bytes for own in parts) + volume.bytes,
        )

    def _conclude(self, records: Records, counts: dict[str, Any]) -> dict[str, Any]:
        write_card(self._output / "README.md", self._recipe, counts, self._shards(records).columns)
        fates = hash_value([file.checksum for record in records["rows"] for file in record.written])
        return {"report": write_build_report(self._output, self._settings, counts, fates, self._executor)}


def _warm_up(steps: list[Step], tokenizing: TokenizeSettings | None, is_large: bool) -> None:
    for step in steps:
        step.warm_up()
    if is_large:  # Only large batches go through that kernel.
        warm_up_as_stored()
    warm_up_fates()
    shuffle.warm_up(True)
    if tokenizing:
        load_encoder(tokenizing.model, tokenizing.eos)
