"""The `Dataset` that users hold."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from riffle.dataset.cache.entry import Parts
from riffle.dataset.filtered import Filtered, Pass, is_held_out
from riffle.dataset.mapped import apply_map, outermost_maps
from riffle.dataset.orders import Order, Ordered, Repeated, Selected, Shard, Shuffled
from riffle.dataset.rows import Row, Rows
from riffle.dataset.step import Step, as_columns
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, as_integer

_MOST_ROWS_AHEAD = 256


class Dataset:
    """Rows that are computed when they are asked for. `load` and `mix` make one; its methods make others.

    It serves as a map-style dataset in PyTorch, with workers that are forked or spawned.
    """

    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return self._rows.summary()

    def __getitem__(self, index: Any) -> Any:
        """A row as a new dict. As in `datasets`, a slice or list gives a dict of lists, and a name a column."""
        if type(index) is int:
            return self._rows.get([index if 0 <= index < len(self._rows) else self._position(index)])[0]
        if isinstance(index, str):
            if index not in self.column_names:
                raise KeyError(f"there is no column {index!r}; the columns are {self.column_names}")
            return [row.get(index) for row in self]
        if isinstance(index, slice):
            return as_columns(self._rows.get(range(len(self))[index]))
        if isinstance(index, Iterable) and getattr(index, "ndim", None) != 0:
            return as_columns(self.__getitems__(index))
        return self[operator.index(index)]

    def __getitems__(self, indices: Iterable[int]) -> list[Row]:
        """Several rows at once. PyTorch's DataLoader fetches its batches with this."""
        size = len(self._rows)
        return self._rows.get([i if type(i) is int and 0 <= i < size else self._position(i) for i in indices])

    def __iter__(self) -> Iterator[Row]:
        start, size = 0, len(self)
        while start < size:
            # Reading ahead grows with what was taken, so a look at the first row computes only that.
            end = min(start + min(max(start // 4, 1), _MOST_ROWS_AHEAD), size)
            yield from self._rows.get(range(start, end))
            start = end

    def _position(self, index: int) -> int:
        if isinstance(index, bool):
            raise TypeError("rows are chosen by number, not by a mask; use filter")
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"row {index:,} is outside a dataset of {size:,} rows")
        return index % size

    def _riffle_parts(self) -> Parts:
        """How it counts in the key of a function that uses it."""
        return self._rows.parts()

    @property
    def column_names(self) -> list[str]:
        """After a `map`, the first row is computed for this, and tells which columns the function adds."""
        return self._rows.column_names()

    def map(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        batch_size: int = 1000,
        with_indices: bool = False,
        remove_columns: str | Sequence[str] | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        cache: bool = True,
    ) -> "Dataset":
        """Merge the dict that `fn` returns into each row, when that row is asked for.

        A batched function gets a dict of lists with only the rows asked for, at most `batch_size`, and must
        give each a result that does not depend on the others. `version` is added to the cache key, and
        stands in for whatever cannot be hashed.
        """
        removed = [remove_columns] if isinstance(remove_columns, str) else list(remove_columns or ())
        known = self._rows.known_columns()
        if known and (unknown := [name for name in removed if name not in known]):
            raise RefusedError(f"remove_columns names {unknown[0]!r}, but the columns are {known}.")
        step = Step(fn, batched, batch_size, with_indices, fn_kwargs, version, cache, removed)
        return Dataset(apply_map(self._rows, step))

    def filter(
        self,
        fn: Callable[..., Any],
        *,
        batched: bool = False,
        batch_size: int = 1000,
        with_indices: bool = False,
        fn_kwargs: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        cache: bool = True,
    ) -> "Dataset":
        """The rows for which `fn` is true. The first `len` or access makes one pass, shared and cached."""
        step = Step(fn, batched, batch_size, with_indices, fn_kwargs, version, cache)
        return self._ordered(Filtered(Pass(self._rows, step, f"filter({step.name})")))

    def holdout(self, fraction: float, *, key: str = "text") -> tuple["Dataset", "Dataset"]:
        """(train, held out), by a hash of the field `key`, so equal values stay together. It makes a pass."""
        if not 0 < fraction < 1:
            raise RefusedError(f"The fraction to hold out must be between 0 and 1, not {fraction!r}.")
        step = Step(partial(is_held_out, key=key, fraction=float(fraction)))
        tested = Pass(self._rows, step, f"holdout({fraction:g})")
        return self._ordered(Filtered(tested, keep=False)), self._ordered(Filtered(tested))

    def shuffle(self, seed: int = 0) -> "Dataset":
        return self._ordered(Shuffled(self._rows, operator.index(seed)))

    def select(self, indices: Iterable[int]) -> "Dataset":
        if isinstance(indices, range) and all(0 <= end < len(self) for end in (*indices[:1], *indices[-1:])):
            return self._ordered(Selected(indices))
        chosen = np.asarray(indices if hasattr(indices, "__len__") else list(indices))
        if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
            raise RefusedError("select takes a list of row numbers. To choose rows by a test, use filter.")
        for extreme in (chosen.min(), chosen.max()) if len(chosen) else ():
            self._position(extreme)
        return self._ordered(Selected(chosen.astype(np.int64) % max(len(self), 1)))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """One of `num_shards` contiguous parts."""
        num_shards = as_integer("num_shards", num_shards, minimum=1)
        if not 0 <= operator.index(index) < num_shards:
            raise RefusedError(f"The shard's index must be from 0 to {num_shards - 1}, not {index}.")
        return self._ordered(Shard(self._rows, num_shards, int(index)))

    def repeat(self, times: float, *, seed: int = 0) -> "Dataset":
        """Each row `floor(times)` times, then a seeded sample for the fraction, to the nearest row."""
        if not (math.isfinite(times) and times >= 0):
            raise RefusedError(f"repeat takes a number that is not negative, not {times!r}.")
        return self._ordered(Repeated(self._rows, Fraction(str(times)), operator.index(seed)))

    def _ordered(self, order: Order) -> "Dataset":
        return Dataset(Ordered(self._rows, order))

    def warm(self, workers: int | None = None) -> "Dataset":
        """Compute every row that is not cached yet, in that many processes. Returns this dataset."""
        from riffle.dataset.warm import warm

        warm(self._rows, workers)
        return self

    def cache_info(self) -> Summary:
        """Of the last `map`: this process's `hits` and `misses`, and the `rows_cached` by all processes."""
        maps = [(mapped, mapped.cache()) for mapped in outermost_maps(self._rows)]
        stored = {cache.stored.folder: cache.stored for _, cache in maps if cache}
        return Summary(
            hits=sum(mapped.hits for mapped, _ in maps),
            misses=sum(mapped.misses for mapped, _ in maps),
            rows_cached=sum(int(rows.present().sum()) for rows in stored.values()),
            folders=list(map(str, stored)),
        )

    def to_hf(self) -> Any:
        """A `datasets.Dataset` that still computes its rows on access, for trainers that insist on one."""
        from riffle.dataset.to_hf import to_hf

        return to_hf(self)
