"""Annotators as a step. Each value is looked up before it is computed, and stored afterwards."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.annotators.base import Annotator, load_starter
from riffle.annotators.encoder.annotator import EncoderAnnotator
from riffle.annotators.encoder.device import Device, choose_device, visible_gpus
from riffle.annotators.profile import read_profile
from riffle.annotators.python import PythonAnnotator
from riffle.annotators.quality import FOREIGN_ADVICE
from riffle.engine.launch import gpus_elsewhere
from riffle.engine.machine import Needs, granted_gpus
from riffle.engine.options import Options
from riffle.engine.records import Record
from riffle.engine.steps import Change, Context, RowFunction, RowStep, Step, Upstream, described
from riffle.errors import RefusedError, RiffleError
from riffle.formats.batch import Batch
from riffle.formats.columns.conform import loosened
from riffle.formats.columns.hashes import wide_hashes
from riffle.formats.files.pieces import largest_piece
from riffle.keys import found

_SMALLEST_UNIT_BYTES = 64 << 10
# torch itself, and the activations of a batch.
_ENCODER_BYTES = 1 << 30
# More threads share one matrix product less well; fewer make more copies of the weights, and longer units.
_ENCODER_THREADS = 4

_FOREIGN = "foreign pages in "
"""Before a column's name in the counts. Those of joined steps go under the first one's name."""

_Result = TypeVar("_Result")
_Rows = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Annotate(RowStep):
    drops: ClassVar[bool] = False

    profile: str
    annotators: tuple[Annotator, ...] = found(())

    @classmethod
    def of(cls, *annotators: Annotator, **keys: Any) -> "Annotate":
        return cls(profile="", annotators=annotators, **keys)

    def prepared(self, upstream: Upstream) -> Step:
        listed = [(annotator, upstream.folder) for annotator in self.annotators]
        listed = listed or read_profile(self.profile, None, upstream.folder)
        if any("text" in own.types and not isinstance(own, PythonAnnotator) for own, _ in listed):
            raise RefusedError("`column` names the column to write, so `text` would lose the text. Choose another.")
        return replace(self, annotators=tuple(annotator.prepared(folder) for annotator, folder in listed))

    def on(self, device: Device) -> "Annotate":
        placed = (replace(a, device=device) if isinstance(a, EncoderAnnotator) else a for a in self.annotators)
        return replace(self, annotators=tuple(placed))

    @property
    def encoders(self) -> list[EncoderAnnotator]:
        return [annotator for annotator in self.annotators if isinstance(annotator, EncoderAnnotator)]

    @property
    def identities(self) -> list[str]:
        return [annotator.identity for annotator in self.annotators]

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return {name: kind for annotator in self.annotators for name, kind in annotator.types.items()}

    @property
    def needs(self) -> list[str]:
        return list(dict.fromkeys(["text", *(name for annotator in self.annotators for name in annotator.fields)]))

    def describe(self) -> dict[str, Any]:
        own = {f"annotator {', '.join(a.types)}": {**a.describe(), "thresholds": a.thresholds} for a in self.annotators}
        return own | ({"only": described(self.only)} if self.only else {})

    def notes(self) -> dict[str, dict[str, Any]]:
        thresholds = {a.column: a.thresholds for a in self.annotators if a.thresholds}
        labels = {a.column: a.labels for a in self.annotators if a.labels}
        return {"thresholds": thresholds, **({"labels": labels} if labels else {})}

    def joined(self, following: RowStep) -> RowStep | None:
        """Models share their work on a text, and their values share its hash."""
        if not isinstance(following, Annotate) or following.only != self.only:
            return None
        used = [*following.needs, *following.adds, *(self.only.fields if self.only else ())]
        if {name.partition(".")[0].lower() for name in used} & {name.partition(".")[0].lower() for name in self.adds}:
            return None
        return replace(self, annotators=(*self.annotators, *following.annotators))

    @property
    def unit_bytes(self) -> int | None:
        cost = sum(1 / annotator.unit_bytes for annotator in self.annotators if annotator.unit_bytes)
        return min(max(2 ** round(-math.log2(cost)), _SMALLEST_UNIT_BYTES), largest_piece()) if cost else None

    @property
    def worker_needs(self) -> Needs:
        gpus = granted_gpus if any(isinstance(own, PythonAnnotator) and own.gpu for own in self.annotators) else None
        if not self.encoders:
            return Needs(new_interpreter=any(own.needs_new_interpreter for own in self.annotators), gpus=gpus)
        weights = sum(file.path.stat().st_size for encoder in self.encoders for file in encoder.weights)
        gpus = visible_gpus if self.encoders[0].device.kind == "cuda" else gpus
        return Needs(new_interpreter=True, memory=_ENCODER_BYTES + weights, threads=_ENCODER_THREADS, gpus=gpus)

    def warm_up(self) -> None:
        texts = pa.array(["warm up the kernels"], pa.large_string())  # So English that `lite` loads no other model.
        for alike in () if self.worker_needs.new_interpreter else _grouped(self._distinct, type):
            for annotator, values in zip(alike, load_starter(alike)(texts, {})(), strict=True):
                annotator.columns(values, texts)

    @property
    def _distinct(self) -> list[Annotator]:
        return list({annotator.identity: annotator for annotator in self.annotators}.values())

    def load(self, context: Context) -> RowFunction:
        identities = dict(zip(self.annotators, self.identities, strict=True))
        return partial(_start, identities, self._distinct, context)


def count_unscored(records: Iterable[Record]) -> dict[str, Any]:
    """For a summary: by column, the pages that got no score for their language, if there are any."""
    pages: Counter[str] = Counter()
    for counts in (own for record in records for own in record.result.get("counts", {}).values()):
        pages.update({key.removeprefix(_FOREIGN): n for key, n in counts.items() if key.startswith(_FOREIGN)})
    return {"unscored_for_language": dict(sorted(pages.items())), "advice": FOREIGN_ADVICE} if pages else {}


def device_for(device: str, dtype: str, earlier: dict[str, Any], options: Options) -> Device:
    """`auto` keeps the precision of an earlier plan, so that the job can move to other hardware."""
    return choose_device(device, earlier.get("--dtype", dtype) if dtype == "auto" else dtype, gpus_elsewhere(options))


@dataclass
class _Lookup:
    """Of one annotator, for one batch."""

    annotator: Annotator
    identity: str
    read: dict[str, list[Any]]
    keys: NDArray[np.uint64]
    found: list[tuple[_Rows, pa.Array]]
    missing: _Rows

    def values(self) -> pa.Array:
        rows, arrays = zip(*self.found, strict=True)
        return arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays).take(np.argsort(np.concatenate(rows)))


def _start(
    identities: dict[Annotator, str], distinct: list[Annotator], context: Context, batch: Batch
) -> Callable[[], Change]:
    of_texts, values, lookups = wide_hashes(batch.texts), context.values, {}
    for annotator in distinct:
        read, identity = annotator.read(batch), identities[annotator]
        keys = _keys(of_texts, read) if read else of_texts
        lookups[identity] = _Lookup(annotator, identity, read, keys, *values.find(identity, keys))
    lacking = [lookup for lookup in lookups.values() if len(lookup.missing)]
    groups = _grouped(lacking, lambda own: (type(own.annotator), own.missing.tobytes()))
    waits = [_placing_errors(batch, partial(_compute, group, batch.texts)) for group in groups]

    def finish() -> Change:
        computed: dict[str, pa.Array] = {}
        for group, wait in zip(groups, waits, strict=True):
            computed |= zip((own.identity for own in group), _placing_errors(batch, wait), strict=True)
        for group in _grouped(lacking, lambda own: (id(own.keys), own.missing.tobytes())):
            observed = {own.identity: own.annotator.observed() for own in group}
            values.add(
                group[0].keys[group[0].missing], {identity: computed[identity] for identity in observed}, observed
            )
        for own in lacking:
            own.found.append((own.missing, computed[own.identity]))
        made = (partial(a.columns, lookups[identity].values(), batch.texts) for a, identity in identities.items())
        columns = [column for own in made for column in _placing_errors(batch, own)]
        columns = columns if context.exact else [loosened(*column) for column in columns]
        english = {name for annotator in identities for name in annotator.english_columns}
        nulls = {_FOREIGN + field.name: array.null_count for field, array in columns if field.name in english}
        return Change(columns, counts=nulls)

    return finish


def _keys(of_texts: NDArray[np.uint64], read: dict[str, list[Any]]) -> NDArray[np.uint64]:
    rows = zip(of_texts.tolist(), *read.values(), strict=True)
    return wide_hashes(pa.array([ascii(row).encode() for row in rows], pa.large_binary()))


def _compute(group: Sequence[_Lookup], texts: pa.Array) -> Callable[[], list[pa.Array]]:
    rows = group[0].missing
    read = {name: [column[row] for row in rows] for own in group for name, column in own.read.items()}
    start = load_starter(tuple(own.annotator for own in group))
    return start(texts if len(rows) == len(texts) else pc.take(texts, rows), read)


def _grouped(items: Sequence[_Result], key: Callable[[_Result], object]) -> list[tuple[_Result, ...]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(map(tuple, groups.values()))


def _placing_errors(batch: Batch, work: Callable[[], _Result]) -> _Result:
    try:
        return work()
    except RiffleError as error:
        raise batch.error(0, f"in the batch that begins here, {error}".rstrip(".")) from error
