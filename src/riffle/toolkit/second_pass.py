"""The shuffle's gather, as a job that needs only the piles."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from typing_extensions import Unpack

from riffle import permutation
from riffle.commands.shuffle.stage import SHUFFLE_PHASES
from riffle.engine.call import Call
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.output import files_in, plan_and_manifest
from riffle.engine.records import SPILLS
from riffle.engine.regrouping import share_of
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.engine.workspace import Workspace
from riffle.errors import DamagedSpillError, DataError, RefusedError, as_integer
from riffle.formats.files.discovery import Input, InputFile
from riffle.keys import Sharding
from riffle.permutation import Permutation
from riffle.steps.shuffle import layout
from riffle.steps.shuffle.gather import Gather, Runs, Spills
from riffle.steps.shuffle.layout import Blocks, scratch, spans_within
from riffle.steps.shuffle.plan import warm_up
from riffle.steps.shuffle.regroup import regroup_units, regrouping_of
from riffle.steps.shuffle.scatter import FrameWriter, run_bytes
from riffle.steps.shuffle.settings import ShuffleSettings
from riffle.storage.identity import derived_seed, hash_value
from riffle.storage.places import on_disk
from riffle.toolkit.first_pass import FIRST_PASS, FORMAT, PILE_PREFIX, PILES, Piles

_MOST_SHARDS_IN_UNIT = 256


def second_pass(
    base: str | os.PathLike[str],
    num_piles: int,
    *,
    lines_per_shard: int = Sharding.lines_per_shard,
    seed: int = Sharding.seed,
    **running: Unpack[Running],
) -> Summary:
    """Write the rows of `base/_piles/` to `base/_jsonl/`. A seed other than the first pass's shuffles them again."""
    call = Call.of("shuffle_2ndpass", locals(), on_disk(base, "The folder") / "_jsonl")
    options = Options.checked(**running)
    num_piles = as_integer("--num-piles", num_piles, minimum=1)
    settings = ShuffleSettings(seed=seed, lines_per_shard=lines_per_shard)

    def lead(executor: Executor) -> Summary:
        piles, source, rows = _open_piles(Path(base, PILES))
        if piles.num_piles != num_piles:
            raise RefusedError(f"--num-piles is {num_piles}, but pass 1 of {base} had {piles.num_piles}. Give that.")
        return Job(_stage(call.function, piles, source, rows, settings), call.output, executor, update=True).run()

    return launch(call, options, SHUFFLE_PHASES[1:], lead)


def _open_piles(folder: Path) -> tuple[Piles, Input, int]:
    plan, manifest = plan_and_manifest(folder)
    if plan is None or plan.stage != FIRST_PASS:
        raise RefusedError(
            f"{folder} holds no record of pass 1. Run `python -m shuffle.shuffle_1stpass` first; "
            "piles that the toolkit wrote cannot be used."
        )
    if manifest is None:
        raise RefusedError(f"Pass 1 of {folder.parent} is not complete. Wait for it, or run it again to finish it.")
    stored = manifest["summary"]["piles"]
    if (stored["format"], stored["layout"]) != (FORMAT, layout.VERSION):
        raise RefusedError(f"{folder} was written by another version of riffle. Run both passes with one version.")
    files, written = [], files_in(manifest)
    for pile in written:
        path = folder / pile.name
        if not path.is_file() or (status := path.stat()).st_size != pile.size:
            raise RefusedError(f"{path} is missing or cut short. Run pass 1 again to restore it.")
        files.append(InputFile(pile.name, path, pile.size, status.st_mtime_ns, ctime_ns=status.st_ctime_ns))
    return msgspec.convert(stored, Piles), Input(folder, (), files, []), sum(pile.rows for pile in written)


def _stage(name: str, piles: Piles, source: Input, rows: int, settings: ShuffleSettings) -> Stage:
    size = sum(file.size for file in source.files)
    order = hash_value([piles.order, settings.seed, permutation.VERSION])
    kept = Spills(str(source.root.absolute() / PILE_PREFIX), len(source.files))
    spills, made = kept, {}
    if settings.seed != piles.seed:
        spills = Spills(f"{SPILLS}/{order}", kept.count)
        made["scatter"] = list(_scatters(kept, spills, rows, size, settings.seed))
    if regroups := regroup_units(spills, rows, size, f"{SPILLS}/{order}"):
        made["regroup"] = regroups
    made["gather"] = list(_gathers(spills, order, rows, size, settings.lines_per_shard))
    reads_piles = next(iter(made))
    made[reads_piles] = [replace(unit, work=partial(_blaming_piles, unit.work)) for unit in made[reads_piles]]
    phases = [Phase(name=own, units=partial(_given, units), spills=own != "gather") for own, units in made.items()]
    shards = -(-rows // settings.lines_per_shard)
    return Stage(
        name=name,
        input=source,
        settings={**settings.describe(), "piles": piles.order},
        phases=phases,
        summarize=lambda records: {
            **count_rows([], records["gather"]),
            "rows_in": rows,
            "repairs": count_repairs(records["gather"]),
        },
        warm_up=partial(warm_up, False),
        forecast=lambda _: Forecast(
            units=len(made["gather"]), files=shards, bytes=size, spill_bytes=size * (len(made) - 1)
        ),
    )


def _given(units: list[Unit], _: Records) -> list[Unit]:
    return units


def _scatters(piles: Spills, spills: Spills, rows: int, size: int, seed: int) -> Iterator[Unit]:
    for number, spill in enumerate(spills):
        positions = share_of(rows, spills.count, number)
        share = size // spills.count
        work = _ScatterAgain(piles=piles, positions=positions, total_rows=rows, seed=seed, spill=spill, size=share)
        yield Unit(label=f"part {number} of the second shuffle", identity=spill, work=work, size=share)


def _gathers(spills: Spills, order: str, rows: int, size: int, lines: int) -> Iterator[Unit]:
    """About as many as there are piles, whose size was chosen to suit both passes."""
    shards = -(-rows // lines)
    step = max(1, min(shards // max(spills.count, 1), _MOST_SHARDS_IN_UNIT))
    for first in range(0, shards, step):
        own = range(first, min(first + step, shards))
        share = size * len(own) // shards
        work = _GatherShards(
            shards=own,
            lines_per_shard=lines,
            section=range(rows),
            total_rows=rows,
            compression="none",
            spills=spills,
            regrouping=regrouping_of(spills, rows, f"{SPILLS}/{order}"),
            size=share,
        )
        yield Unit(label=work.shard_name(first), identity=[order, lines, first, own.stop], work=work, size=share)


class _GatherShards(Gather):
    def shard_name(self, shard: int) -> str:
        return "part-{:05}-{:06}.jsonl".format(*divmod(shard, 10**6))


@dataclass(frozen=True, kw_only=True)
class _ScatterAgain:
    """Takes a range of the first pass's order as its input."""

    piles: Spills
    positions: range
    total_rows: int
    seed: int
    spill: str
    size: int

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        from riffle.steps.shuffle import frames  # Loads numba, which a run with nothing to do is spared.

        file, memory = workspace.create(self.spill), workspace.memory // 2
        permutation = Permutation(self.total_rows, derived_seed("second pass", self.seed))
        writer = FrameWriter(file, self.total_rows, permutation.positions, run_bytes(workspace.memory))
        runs = Runs([Path(name) for name in self.piles], Blocks(self.total_rows))
        writer.notes.update(runs.notes if 0 in self.positions else {})
        for addresses, sizes in runs.windows(self.positions, memory):
            for start, end, size in spans_within(sizes):
                lines = scratch(size)
                frames.join_lines(addresses[start:end], sizes[start:end], lines)
                own, numbers = sizes[start:end], np.arange(end - start) + self.positions.start + writer.rows
                writer.add(lines, np.cumsum(own) - own, own, numbers)
            workspace.advance(self.size * len(sizes) // len(self.positions))
        writer.finish()
        workspace.keep(file, len(self.positions))
        return {}


def _blaming_piles(work: Callable[[Workspace], dict[str, Any]], workspace: Workspace) -> dict[str, Any]:
    """The engine deletes a damaged spill and makes it again. Only the first pass can make a pile."""
    try:
        return work(workspace)
    except DamagedSpillError as error:
        place = error.path or "The folder _piles"
        raise DataError(f"{place} is damaged. Delete it, then run both passes again.", error.path) from error
