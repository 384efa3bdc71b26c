"""Corpus steps that rank rows: a pass notes each row's group, weight and key, and the leader searches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.engine.batch_files import BatchReader, BatchWriter
from riffle.engine.executors.base import Advance, Executor, Task, Work
from riffle.engine.regrouping import share_of
from riffle.engine.sql import Sql
from riffle.engine.stage import Unit
from riffle.engine.steps import CorpusStep, Noted, Noter
from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.steps.quantiles import Histogram, Keys, Search, are_within
from riffle.storage.atomic import PendingFile

MOST_GROUPS = 100_000

# Results that arrive early wait for their turn, so this bounds the memory that they take.
_MOST_TASKS = 256
_FEWEST_ROWS_IN_TASK = 1 << 20
_ROWS_AT_ONCE = 1 << 18

_Floats = NDArray[np.float64]
Totals = dict[str, float]
"""The weight of each group."""
Cuts = dict[str, list[int]]
"""By group: 1 if the cut's own row is within, and the cut's words."""
Skipped = dict[str, list[int]]
"""By group, the first words of rows that do not count."""


@dataclass(frozen=True)
class Ranks:
    """Of the rows of a batch."""

    groups: pa.Array
    words: list[NDArray[np.uint64]]
    weights: list[_Floats]
    """One for all the words; or one for each, if each is ranked alone."""


@dataclass(frozen=True, kw_only=True)
class RankingStep(CorpusStep):
    is_led: ClassVar[bool] = True

    def ranks(self, batch: Batch) -> Ranks:
        raise NotImplementedError

    def decide(self, ranking: "Ranking") -> dict[str, Any]:
        """The result of its unit."""
        raise NotImplementedError

    def noter(self, file: PendingFile) -> Noter:
        return _Noter(self.ranks, BatchWriter(file))

    def units(self, noted: Noted, executor: Executor) -> list[Unit]:
        ranking = Ranking(self.name, noted, executor)
        return [Unit(label=f"the step {self.name}", identity=noted.prefix, work=lambda _: self.decide(ranking), size=1)]


class _Noter(Noter):
    def __init__(self, ranks: Callable[[Batch], Ranks], writer: BatchWriter) -> None:
        self._ranks, self._writer = ranks, writer

    def add(self, batch: Batch) -> None:
        ranks = self._ranks(batch)
        columns = {"group": ranks.groups, "index": batch.places["index"]}
        columns |= {f"word {at}": word for at, word in enumerate(ranks.words)}
        self._writer.write(pa.record_batch(columns | {f"weight {at}": own for at, own in enumerate(ranks.weights)}))

    def finish(self) -> int:
        self._writer.finish()
        return self._writer.rows


class Ranking:
    def __init__(self, name: str, noted: Noted, executor: Executor) -> None:
        self._name, self._noted, self._executor, self.scales = name, noted, executor, noted.scales

    def totals(self) -> Totals:
        totals: Totals = {}
        for own in self._passes("count the groups", _totals):
            totals |= {group: totals.get(group, 0) + weight for group, weight in own.items()}
            if len(totals) > MOST_GROUPS:
                raise RefusedError(
                    f"The step {self._name!r} meets over {MOST_GROUPS:,} groups. Choose a coarser column."
                )
        return dict(sorted(totals.items()))

    def cuts(self, shares: dict[str, Fraction], words: int) -> Cuts:
        """Where those shares of the groups end. Between rows with equal words, the earlier comes first."""
        parts, wholes = ([getattr(share, side) for share in shares.values()] for side in ("numerator", "denominator"))
        search = self.search(Search.start(words + 1, range(len(shares)), parts, wholes), list(shares), None)
        return cuts_by_group(search, shares)

    def search(self, search: Search, groups: Sequence[str], word: int | None, skipped: Skipped | None = None) -> Search:
        """By that word alone, or by all of them."""
        while not search.is_done:
            observe = partial(_observe, search.without_cuts(), pa.array(groups, pa.large_string()), word, skipped or {})
            search = search.narrow(sum(self._passes(f"pass {len(search.levels)}", observe), Histogram.empty()))
        return search

    def _passes(self, title: str, work: Callable[[Iterator[pa.RecordBatch]], Any]) -> Iterator[Any]:
        """In order, so that sums of floats do not depend on the workers."""
        noted = self._noted
        count = min(len(noted.files), _MOST_TASKS, noted.rows // _FEWEST_ROWS_IN_TASK + 1)
        lots = [[noted.files[at] for at in share_of(len(noted.files), count, lot)] for lot in range(count)]
        files = [[(noted.spills / name, origin.first_row) for name, origin in lot] for lot in lots]
        tasks = [Task(f"the step {self._name}", len(own), partial(_over, work, own)) for own in files]
        return self._executor.map(Work(f"{self._name}: {title}", tasks))


def _over(work: Callable[[Iterator[pa.RecordBatch]], Any], files: list[Any], advance: Advance) -> Any:
    def batches() -> Iterator[pa.RecordBatch]:
        held, rows = list[pa.RecordBatch](), 0
        for path, first_row in files:
            for (batch,) in BatchReader(path):
                held.append(batch.set_column(1, "index", pc.add(batch.column("index"), first_row)))
                if (rows := rows + len(batch)) >= _ROWS_AT_ONCE:
                    yield pa.concat_batches(held)
                    held, rows = [], 0
            advance(1)
        if held:
            yield pa.concat_batches(held)

    return work(batches())


def _totals(batches: Iterator[pa.RecordBatch]) -> Totals:
    totals: Totals = {}
    for batch in batches:
        groups = batch.column("group").dictionary_encode()
        sums = np.bincount(groups.indices.to_numpy(), batch.column("weight 0").to_numpy()).tolist()
        totals |= {
            name: totals.get(name, 0) + own for name, own in zip(groups.dictionary.to_pylist(), sums, strict=True)
        }
        if len(totals) > MOST_GROUPS:
            break
    return totals


def _observe(
    search: Search, groups: pa.Array, word: int | None, skipped: Skipped, batches: Iterator[pa.RecordBatch]
) -> Histogram:
    histogram = Histogram.empty()
    for batch in batches:
        names = (
            [*(n for n in batch.schema.names if n.startswith("word")), "index"] if word is None else [f"word {word}"]
        )
        keys = np.vstack([batch.column(name).to_numpy().astype(np.uint64) for name in names])
        weights = batch.column(f"weight {word or 0}").to_numpy()
        weights = np.where(are_skipped(batch.column("group"), keys[0], skipped), 0, weights)
        histogram += search.observe(group_numbers(batch.column("group"), groups), keys, weights)
    return histogram


def cuts_by_group(search: Search, groups: Iterable[str]) -> Cuts:
    return dict(zip(groups, np.vstack([search.is_nearer_above, search.cuts]).T.tolist(), strict=True))


def are_skipped(groups: pa.Array, words: NDArray[np.uint64], skipped: Skipped) -> NDArray[np.bool_]:
    found = np.isin(words, np.array([word for own in skipped.values() for word in own], np.uint64))
    for row in np.flatnonzero(found).tolist():
        found[row] = int(words[row]) in skipped.get(groups[row].as_py(), ())
    return found


def group_numbers(groups: pa.Array, known: pa.Array) -> NDArray[np.int64]:
    """-1 for one that is not known."""
    return pc.index_in(groups, known).fill_null(-1).to_numpy().astype(np.int64)


class CutTable:
    def __init__(self, cuts: Cuts, words: int) -> None:
        self._groups = pa.array(list(cuts), pa.large_string())
        self._cuts: Keys = np.array([*cuts.values(), [0] * (words + 2)], np.uint64).T

    def are_within(self, ranks: Ranks, indices: NDArray[np.int64]) -> NDArray[np.bool_]:
        """No row of a group without a cut is."""
        own = self._cuts[:, group_numbers(ranks.groups, self._groups)]
        return are_within(np.vstack([*ranks.words, indices.astype(np.uint64)]), own[1:], own[0] == 1)


def groups_of(batch: Batch, per: Sequence[Sql]) -> pa.Array:
    if not per:
        return pa.repeat(pa.scalar("", pa.large_string()), len(batch))
    return pc.binary_join_element_wise(*(sql.strings(batch) for sql in per), pa.scalar("\x1f", pa.large_string()))


def weights_of(batch: Batch, weight: Sql | None) -> _Floats:
    """NaN for a null."""
    weights = np.ones(len(batch)) if weight is None else weight.numbers(batch)
    if weight and len(wrong := np.flatnonzero((weights < 0) | np.isinf(weights))):
        raise batch.error(int(wrong[0]), f"the weight {weight.text!r} is negative or infinite. Choose another `weight`")
    return weights
