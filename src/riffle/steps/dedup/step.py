"""The step, and the verdicts that its matches give."""

import unicodedata
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.engine.executors.base import Executor
from riffle.engine.records import Record
from riffle.engine.sql import Sql
from riffle.engine.stage import Unit
from riffle.engine.steps import Change, Context, CorpusStep, Noted, Noter, RowFunction, RowStep
from riffle.formats.batch import Batch, named
from riffle.keys import Comparing
from riffle.steps.dedup.hashing import HASHED, NUMBER_BITS, HashNoter, text_hashes
from riffle.steps.dedup.matching import ALL_HASHES, IS_FIRST, REPEAT, Hashed, Match, divide
from riffle.steps.dedup.places import FileNames
from riffle.steps.dedup.runs import Entries, by_key, read_keys
from riffle.storage.atomic import PendingFile

# Small partitions keep all workers busy. But each reads from every piece, so they grow with the corpus.
_PARTITIONS_BEFORE_GROWING = 64
_SMALLEST_PARTITION_ROWS = 1 << 17
_LARGEST_PARTITION_ROWS = 1 << 23
# A repeat in three copies, while those of a window are sorted.
_BYTES_PER_ROW = 100


@dataclass(frozen=True, kw_only=True)
class Dedup(Comparing, CorpusStep):
    per: tuple[Sql, ...] = ()
    column: str | None = None

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return {self.column: pa.int64()} if self.column else {}

    def describe(self) -> dict[str, Any]:
        return super().describe() | unicode_version(self.normalize)

    def warm_up(self) -> None:
        text_hashes(pa.array(["warm up"], pa.large_string()), self.normalize)

    def noter(self, file: PendingFile) -> Noter:
        return HashNoter(file, self.normalize, "record", self.per)

    def units(self, noted: Noted, executor: Executor) -> list[Unit]:
        hashed = [Hashed(name, own.first_file, own.first_row, own.first_record) for name, own in noted.files]
        return _matches(noted).units(hashed, _spelled(noted), with_sizes=bool(self.column))

    def verdicts(self, noted: Noted, records: list[Record]) -> RowStep:
        return DropRepeats(name=self.name, only=self.only, matches=_matches(noted), column=self.column)


def unicode_version(normalize: bool) -> dict[str, str]:
    """Each version gives a few more letters a case."""
    return {"Unicode version": unicodedata.unidata_version} if normalize else {}


def partitions(rows: int) -> int:
    return -(-rows // min(max(rows // _PARTITIONS_BEFORE_GROWING, _SMALLEST_PARTITION_ROWS), _LARGEST_PARTITION_ROWS))


@dataclass(frozen=True)
class Matches:
    """The spills that hold the repeats, without a list of them in each of many thousand units."""

    prefix: str
    rows: int
    partitions: int
    names: FileNames

    @classmethod
    def of(cls, prefix: str, rows: int, spelled: list[bytes]) -> "Matches":
        """`spelled` has, for each file, what stands before a row's number in the detail of its repeats."""
        names = FileNames(f"{prefix}-places.runs", max(map(len, spelled), default=0))
        return cls(prefix, rows, partitions(rows), names)

    @property
    def spills(self) -> list[str]:
        return [f"{self.prefix}-{partition}.runs" for partition in range(self.partitions)]

    def units(self, hashed: list[Hashed], spelled: list[bytes], *, with_sizes: bool = False) -> list[Unit]:
        if not (spills := self.spills):
            return []
        rows = -(-self.rows // len(spills))
        units = [
            Unit(
                label=f"partition {number} of the hashes",
                identity=spill,
                work=Match(pieces=hashed, hashes=hashes, rows=rows, spill=spill, with_sizes=with_sizes),
                size=rows * HASHED.itemsize,
            )
            for number, (spill, hashes) in enumerate(zip(spills, divide(ALL_HASHES, len(spills)), strict=True), 1)
        ]
        list_files = partial(self.names.write, spelled)
        return [*units, Unit(label="the list of input files", identity=self.names.spill, work=list_files, size=0)]


def _spelled(noted: Noted) -> list[bytes]:
    return [f"{name}, row ".encode(errors="replace") for name in noted.input_names]


def _matches(noted: Noted) -> Matches:
    return Matches.of(noted.prefix, noted.rows, _spelled(noted))


@dataclass(frozen=True, kw_only=True)
class DropRepeats(RowStep):
    matches: Matches
    column: str | None = None

    def load(self, context: Context) -> RowFunction:
        output = context.workspace.output
        repeats = _Repeats(output, self.matches, context.rows, context.workspace.memory // _BYTES_PER_ROW)

        def judge(batch: Batch) -> Change:
            indices = batch.places["index"] + context.rows.start
            found = repeats.within(int(indices[0]), int(indices[-1]) + 1)
            rows, is_first = indices.searchsorted(found["key"].astype(np.int64)), found["file"] == IS_FIRST
            sizes, entries = np.ones(len(batch), np.int64), np.full(len(batch), -1)
            sizes[rows[is_first]], entries[rows[~is_first]] = found["number"][is_first], np.arange((~is_first).sum())
            columns = [named(self.column, pa.array(sizes, mask=entries >= 0))] if self.column else []
            if is_first.all():
                return Change(columns)
            entry = pa.array(entries, mask=entries < 0)
            reasons = pa.repeat("repeat", len(found)).take(entry)
            return Change(columns, reasons, _places(output, self.matches, found[~is_first]).take(entry))

        return judge


def _places(output: Path, matches: Matches, repeats: Entries) -> pa.Array:
    """Of the rows that they repeat."""
    names = matches.names.read(output, repeats["file"] + (repeats["number"] >> np.uint64(NUMBER_BITS)))
    numbers = digits(repeats["number"] & np.uint64((1 << NUMBER_BITS) - 1))
    return pc.binary_join_element_wise(names, numbers, pa.scalar(b"", pa.large_binary())).view(pa.large_string())


def digits(numbers: NDArray[Any]) -> pa.Array:
    return pa.array(numbers.astype(np.int64)).cast(pa.large_string()).view(pa.large_binary())


class _Repeats:
    """Those among `rows`, in order. They are read for `window` rows at a time."""

    def __init__(self, output: Path, matches: Matches, rows: range, window: int) -> None:
        self._spills = [output / spill for spill in matches.spills]
        self._read_to, self._end, self._window = rows.start, rows.stop, window
        self._held = np.empty(0, REPEAT)

    def within(self, start: int, end: int) -> Entries:
        """Each call must ask for later rows."""
        if end > self._read_to:
            first = max(start, self._read_to)
            window = range(first, max(end, min(first + self._window, self._end)))
            # Copied, so that the rest of their blocks is freed.
            read = (run.copy() for spill in self._spills for run in read_keys(spill, REPEAT, window))
            self._held, self._read_to = by_key(np.concatenate([self._held, *read])), window.stop
        _, given, self._held = np.split(self._held, self._held["key"].searchsorted(np.array([start, end], np.uint64)))
        return given
