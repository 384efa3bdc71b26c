"""Keep the rows that pass a test. That takes one pass, which processes divide among them and cache.

The flags are stored by blocks of a source's rows, below any view: a bit for each row that was tested, and a bit for
each that passed. So a shuffle, a slice or another file costs only the rows that no pass has met.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from riffle.dataset.cache.codec import encode
from riffle.dataset.cache.entry import SharedTask, share
from riffle.dataset.cache.values import Segment
from riffle.dataset.cached_function import CachedFunction
from riffle.dataset.orders import Order
from riffle.dataset.rows import Row, Rows, View
from riffle.dataset.warm import in_workers, workers_asked_for
from riffle.errors import DataError
from riffle.storage.identity import hash_value

_BLOCK_ROWS = 1024
_MOST_TASKS = 1024
_ROWS_AT_ONCE = 256
_SECONDS_BEFORE_BAR = 2

_Flags = NDArray[np.bool_]


def _in_batches(test: Callable[[Sequence[int]], Iterable[bool]], indices: Sequence[int], bar: Any) -> _Flags:
    flags = np.zeros(len(indices), np.bool_)
    for start in range(0, len(indices), _ROWS_AT_ONCE):
        batch = indices[start : start + _ROWS_AT_ONCE]
        flags[start : start + len(batch)] = test(batch)
        bar.update(len(batch))
    return flags


class Pass:
    def __init__(
        self, rows: Rows, step: CachedFunction, title: str, label: str | None = None, workers: int | None = None
    ) -> None:
        self._rows, self._step, self.title = rows, step, title
        self._label, self._workers = label or title, workers or workers_asked_for(rows) or 1
        self._flags: _Flags | None = None

    def flags(self) -> _Flags:
        if self._flags is None:
            self._flags = self._make(self._workers)
        return self._flags

    def _make(self, workers: int) -> _Flags:
        size, sources = len(self._rows), dict[int, _SourcePass]()
        with tqdm(
            total=size, desc=self._label, unit=" rows", delay=_SECONDS_BEFORE_BAR, disable=None, leave=False
        ) as bar:
            if not self._step.frozen.is_cached:
                return _in_batches(partial(self._step.test, source=self._rows), range(size), bar)
            gather = self._ask(self._rows, np.ones(size, np.bool_), sources)
            bar.total = sum(int(source.wanted.sum()) for source in sources.values())
            tasks = [task for source in sources.values() for task in source.tasks(bar) if not task.load()]
            if min(workers, len(tasks)) > 1:
                # Whatever they fail to do is done here, where an error keeps its type.
                with contextlib.suppress(Exception):
                    in_workers(self.title, [self._help] * min(workers, len(tasks)))
            share(tasks)
        for source in sources.values():
            source.check()
        return gather()

    def _help(self) -> None:
        self._make(1)

    def _ask(self, rows: Rows, wanted: _Flags, sources: dict[int, "_SourcePass"]) -> Callable[[], _Flags]:
        """Tell each source which of its rows are in view. Gives a function for the flags, once they are there."""
        if not isinstance(rows, View) or self._step.calling.with_indices:
            if id(rows) not in sources:
                sources[id(rows)] = _SourcePass(rows, self._step, f"{rows.title()}.{self.title}")
            sources[id(rows)].wanted |= wanted
            return lambda: sources[id(rows)].flags
        routes = []
        for parent, positions, indices in rows.routes():
            of_parent = np.zeros(len(parent), np.bool_)
            of_parent[indices[wanted[positions]]] = True
            routes.append((positions, indices, self._ask(parent, of_parent, sources)))

        def gather() -> _Flags:
            flags = np.zeros(len(rows), np.bool_)
            for positions, indices, of_parent in routes:
                flags[positions] = of_parent()[indices]
            return flags

        return gather


class _SourcePass:
    def __init__(self, rows: Rows, step: CachedFunction, title: str) -> None:
        self._rows, self._step = rows, step
        self.wanted, self._tested, self.flags = np.zeros((3, len(rows)), np.bool_)
        self._blocks: list[slice] = []
        self._hits: list[int] = []
        segments, first = [], 0
        for segment in step.segments_over(rows):
            end = first + segment.rows
            blocks = [slice(start, min(start + _BLOCK_ROWS, end)) for start in range(first, end, _BLOCK_ROWS)]
            segments.append(Segment(f"{segment.identity} of {segment.rows}", len(blocks), segment.title))
            self._blocks += blocks
            first = end
        self._name = hash_value([segment.identity for segment in segments])[:16]
        self._values = step.values_over(rows, "filter", title, segments)

    def tasks(self, bar: Any) -> list[SharedTask]:
        size, tasks = -(-len(self._blocks) // _MOST_TASKS) or 1, []
        for first in range(0, len(self._blocks), size):
            numbers = [n for n in range(len(self._blocks))[first : first + size] if self.wanted[self._blocks[n]].any()]
            load, build = partial(self._load, numbers, bar), partial(self._build, numbers, bar)
            tasks += [SharedTask(self._values.entry, f"{self._name}-{first}", load, build)] * bool(numbers)
        return tasks

    def _missing(self, number: int) -> list[int]:
        block = self._blocks[number]
        return (np.flatnonzero(self.wanted[block] & ~self._tested[block]) + block.start).tolist()

    def _load(self, numbers: list[int], bar: Any) -> bool:
        for number, frame in zip(numbers, self._values.get(numbers), strict=True):
            if frame:
                block = self._blocks[number]
                bits = np.unpackbits(np.frombuffer(frame, np.uint8), count=2 * (block.stop - block.start))
                tested, flags = bits.view(np.bool_).reshape(2, -1)
                new = np.flatnonzero(tested & ~self._tested[block] & self.wanted[block]) + block.start
                self._hits = self._hits or new.tolist()
                bar.update(len(new))
                self._tested[block] |= tested
                self.flags[block] |= flags
        return not any(map(self._missing, numbers))

    def _build(self, numbers: list[int], bar: Any) -> None:
        self._values.refresh()  # Whoever held the claim before may just have finished.
        self._load(numbers, bar)
        for number in numbers:
            if missing := self._missing(number):
                self.flags[missing], self._tested[missing] = _in_batches(self._test, missing, bar), True
                bits = np.concatenate([self._tested[self._blocks[number]], self.flags[self._blocks[number]]])
                self._values.put([number], [np.packbits(bits).tobytes()], at_once=number == numbers[-1])

    def _test(self, indices: Sequence[int]) -> list[bool]:
        return self._step.compute(partial(self._step.test, source=self._rows), indices, operator.eq)

    def check(self) -> None:
        if checked := self._hits[: self._step.hits_to_check(len(self._hits))]:
            for index, again in zip(checked, self._test(checked), strict=True):
                if again != self.flags[index]:
                    raise self._step.stale_error(self._rows.name_row(index), self._values)


class Filtered(Order):
    def __init__(self, tested: Pass, keep: bool = True) -> None:
        self._pass, self._keep = tested, keep
        self._kept: NDArray[np.int64] | None = None

    def all_indices(self) -> NDArray[np.int64]:
        if self._kept is None:
            self._kept = np.flatnonzero(self._pass.flags() == self._keep)
        return self._kept

    def __len__(self) -> int:
        return len(self.all_indices())

    def indices(self, positions: Sequence[int]) -> list[int]:
        return self.all_indices()[list(positions)].tolist()

    def identity(self) -> object:
        return xxh3_128_hexdigest(self.all_indices().data)

    def title(self) -> str:
        return self._pass.title + ("" if self._keep else "[0]")


def is_held_out(row: Row, key: str, fraction: float) -> bool:
    """By a hash of the value alone, so a larger fraction holds out the same values and more."""
    value: object = row
    for name in [key] if key in row else key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if value is None:
        raise DataError(
            f"holdout needs the field {key!r} in every row, but this has {', '.join(row)}. Choose one with key="
        )
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else encode(_sorted(value))
    return xxh3_64_intdigest(data) < fraction * 2**64


def _sorted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value
