"""Plan the shuffle of the rows that the last pass kept, and the token files of its shards."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa

from riffle import permutation
from riffle.engine.executors.base import in_lots
from riffle.engine.records import SPILLS, Record
from riffle.engine.stage import Records, Unit
from riffle.engine.workspace import Workspace
from riffle.formats.batch import Batch, columns_of
from riffle.formats.columns.schema import as_published, count_leaves, is_json, is_string
from riffle.formats.files.discovery import describe_file, is_passed_over
from riffle.formats.files.options import Reading
from riffle.formats.reader import as_lines
from riffle.kernels.buffers import value_bytes
from riffle.recipe.kept_rows import KeptRows
from riffle.recipe.output import Output
from riffle.recipe.pass_unit import require_few_groups
from riffle.recipe.passes import PassPlanner
from riffle.recipe.schemas import ColumnType, column_types, for_jsonl, in_schema
from riffle.steps.mix import placement
from riffle.steps.shuffle import layout
from riffle.steps.shuffle.gather import Gather, Spills
from riffle.steps.shuffle.parquet_shards import ParquetShards, pack_rows
from riffle.steps.shuffle.plan import gather_units, unit_bytes
from riffle.steps.shuffle.regroup import regroup_units, regrouping_of
from riffle.steps.shuffle.scatter import FrameWriter, positions_in, run_bytes
from riffle.steps.tokenize.join import join_units
from riffle.steps.tokenize.layout import lay_out
from riffle.steps.tokenize.parts import token_unit
from riffle.steps.tokenize.settings import TokenizeSettings
from riffle.storage.identity import derived_seed, hash_value
from riffle.storage.places import Place

DATA, HOLDOUT = "data", "_holdout"
TOKEN_FOLDERS = {DATA: "tokens", HOLDOUT: "holdout_tokens"}

_LONGEST_FOLDER_NAME = 120
_MOST_CELLS = 1 << 21
# Its lines have been held to the input's limit, and may have grown since.
_OF_SHARDS = Reading(max_record=1 << 40)


def folder_of(group: str) -> str:
    """A name that is one folder, and that no search passes over."""
    name = "".join(own if own.isalnum() or own in "-_.+=" else quote(own, safe="") for own in group)
    if len(name.encode()) > _LONGEST_FOLDER_NAME:
        name = f"{name[: _LONGEST_FOLDER_NAME // 4]}%{hash_value(group)[:16]}"
    return f"%{name}" if not name or is_passed_over(name) else name


class Shards:
    def __init__(
        self, planner: PassPlanner, records: Records, output: Output, added: list[str], notes: dict[str, Any]
    ) -> None:
        last, self._output, self._notes = planner.passes[-1], output, notes
        parts = [done for done in planner.done(last, records) if done.result["kept"]]
        self.groups: dict[str, Counter[str]] = {}
        self._rows: list[Counter[str]] = []
        """For each part, by folder."""
        for done in parts:
            self._rows.append(Counter())
            for group, counts in done.result["groups"].items():
                self.groups.setdefault(group, Counter()).update(counts)
                below = f"/{folder_of(group)}" * output.apart
                self._rows[-1].update({DATA + below: counts["rows_out"], HOLDOUT + below: counts["rows_held_out"]})
        require_few_groups(len(self.groups))
        totals = sum(self._rows, Counter[str]())
        folders = sorted(totals, key=lambda folder: (folder.startswith(HOLDOUT), folder))
        ends = accumulate(totals[folder] for folder in folders)
        self._sections = {folder: range(end - totals[folder], end) for folder, end in zip(folders, ends, strict=True)}
        self._kept = planner.each_kept(last, records)
        self._sizes = [
            done.result["bytes"] * rows.total() // done.result["kept"]
            for done, rows in zip(parts, self._rows, strict=True)
        ]
        self.columns = _ordered(column_types([done.result["shards"] for done in parts]), added)
        self._schema = pa.schema(column.stored for column in self.columns.values())
        shape = [output.seed, output.apart, output.format, permutation.VERSION, layout.VERSION]
        self._order = hash_value(
            [
                [done.checksums for done in (*planner.done(planner.passes[0], records), *parts)],
                shape,
                self._schema.names,
            ]
        )
        self._lots = list(in_lots(range(len(parts)), self._sizes, unit_bytes(sum(self._sizes))))
        self._total_rows = totals.total()
        self._spills = Spills(f"{SPILLS}/{self._order}", len(self._lots))

    def scatter_units(self) -> list[Unit]:
        sections = {
            name: (rows, derived_seed("build", self._output.seed, name)) for name, rows in self._sections.items()
        }
        units, firsts = [], {name: rows.start for name, rows in self._sections.items()}
        for number, lot in enumerate(self._lots):
            spill, kept = Spills.name(self._spills.prefix, number), [self._kept[at] for at in lot]
            work = _Scatter(kept, sections, dict(firsts), self._schema, self._output.apart, self._output.format, spill)
            units.append(
                Unit(
                    label=f"the shuffle of {kept[0].paths[0]}",
                    identity=spill,
                    work=work,
                    size=sum(k.size for k in kept),
                )
            )
            for name, rows in (pair for at in lot for pair in (+self._rows[at]).items()):
                firsts[name] += rows
        return units

    def regroup_units(self) -> list[Unit]:
        return regroup_units(self._spills, self._total_rows, sum(self._sizes))

    def gather_units(self) -> list[Unit]:
        whole = Gather(
            lines_per_shard=self._output.lines_per_shard,
            section=range(0),
            total_rows=self._total_rows,
            parquet=ParquetShards(_published(self._schema), self._notes) if self._output.format == "parquet" else None,
            compression=self._output.compression,
            spills=self._spills,
            regrouping=regrouping_of(self._spills, self._total_rows),
            size=sum(self._sizes),
        )
        order = [self._order, self._notes if whole.parquet else None]
        gathers = (replace(whole, section=rows, folder=folder) for folder, rows in self._sections.items())
        return [unit for gather in gathers for unit in gather_units(gather, order)]


def _published(schema: pa.Schema) -> pa.Schema:
    return pa.schema(map(as_published, schema))


def _ordered(columns: dict[str, ColumnType], added: list[str]) -> dict[str, ColumnType]:
    """`added` come last, in their order, and are there even if they reached no row."""
    last = {name: columns.get(name) or ColumnType(empty := pa.field(name, pa.null()), empty) for name in added}
    return {name: column for name, column in columns.items() if name not in last} | last


@dataclass(frozen=True)
class _Scatter:
    kept: list[KeptRows]
    sections: dict[str, tuple[range, int]]
    firsts: dict[str, int]
    """By folder, the number of the first of these rows."""
    schema: pa.Schema
    apart: bool
    format: str
    spill: str

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        file, sections, firsts = workspace.create(self.spill), list(self.sections.values()), dict(self.firsts)
        runs = FrameWriter(file, sections[-1][0].stop, partial(positions_in, sections), run_bytes(workspace.memory))
        for kept in self.kept:
            for whole in kept.batches(workspace):
                for batch in _narrow_enough(whole, self.schema):
                    self._add(runs, batch, *value_bytes(self._encoded(batch, runs.notes)), firsts)
                workspace.advance(kept.size * len(whole) // kept.rows)
        runs.finish()
        workspace.keep(file, runs.rows)
        return {}

    def _encoded(self, batch: Batch, repairs: Counter[str]) -> pa.Array:
        from riffle.formats.jsonl.encode import count_non_finite  # Loads numba.

        is_jsonl = self.format == "jsonl"  # Then `as_lines` counts those that are not yet text.
        as_text = {own.name for own in self.schema if is_string(own.type) and not (is_jsonl and is_json(own))}
        spelled = (array for own, array in columns_of(batch.rows) if own.name in as_text)
        repairs += Counter(non_finite_numbers=sum(map(count_non_finite, spelled)))
        if is_jsonl:
            return as_lines(replace(batch, rows=for_jsonl(batch.rows, self.schema)), repairs)
        rows = in_schema(batch.rows, self.schema)
        columns = [own.cast(pa.json_()) if is_json(field) else own for field, own in columns_of(rows)]
        return pack_rows(pa.RecordBatch.from_arrays(columns, schema=_published(self.schema)))

    def _add(self, runs: FrameWriter, batch: Batch, data: Any, offsets: Any, firsts: dict[str, int]) -> None:
        """A row's copies have neighbouring numbers, so that none depends on where a batch ends."""
        groups, copies = placement(batch)
        names, sizes = groups.dictionary.to_pylist(), np.diff(offsets)
        sections = 2 * groups.indices.to_numpy() * self.apart + (copies == 0)
        for section in np.unique(sections).tolist():
            folder = (DATA, HOLDOUT)[section % 2] + f"/{folder_of(names[section // 2])}" * self.apart
            rows = np.flatnonzero(sections == section)
            times = copies[rows].clip(min=1)
            numbers, firsts[folder] = firsts[folder] + np.cumsum(times) - times, firsts[folder] + int(times.sum())
            for copy in range(times.max()):
                own = rows[times > copy]
                runs.add(data, offsets[own], sizes[own], numbers[times > copy] + copy)


def _narrow_enough(batch: Batch, schema: pa.Schema) -> Iterator[Batch]:
    """Every row gets a cell for every field of every source."""
    step = _MOST_CELLS // count_leaves(schema) + 1
    return (batch.part(start, start + step) for start in range(0, len(batch), step))


def tokenize_units(gathers: list[Record], settings: TokenizeSettings, output: Place) -> Iterator[Unit]:
    for folder, made in TOKEN_FOLDERS.items():
        shards = {f.name: f for record in gathers for f in record.written if f.name.startswith(f"{folder}/")}
        files = [describe_file(name.removeprefix(f"{folder}/"), output / name, _OF_SHARDS) for name in shards]
        for part in lay_out(files):
            unit = token_unit(replace(part, folder=Path(made, part.folder).as_posix()), settings, settings.describe())
            checksums = {file.name: shards[f"{folder}/{file.name}"].checksum for file in unit.inputs}
            yield replace(unit, identity=[*unit.identity, checksums], own_checksums=checksums)


def prefix_units(parts: list[Record], settings: TokenizeSettings) -> Iterator[Unit]:
    for made in TOKEN_FOLDERS.values() if settings.is_joined else ():
        yield from join_units([own for own in parts if own.result["folder"].partition("/")[0] == made], settings)
