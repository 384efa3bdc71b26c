"""The `Dataset` that users hold, and several of them by their splits."""

import math
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from riffle.dataset import columns
from riffle.dataset.cache.values import count_stored
from riffle.dataset.cached_function import CachedFunction, Calling, name_of
from riffle.dataset.columns import require_columns
from riffle.dataset.filtered import Filtered, is_held_out
from riffle.dataset.joining import count_tokens
from riffle.dataset.mapped import Mapped, Transform, Transformed, outermost_maps
from riffle.dataset.orders import Indices, Order, Ordered, Repeated, Selected, Shuffled, as_given, shard_of, sliced
from riffle.dataset.packing import OVERLONG, FileWindows, Packed, Windows
from riffle.dataset.passes import CountingPass
from riffle.dataset.regrouped import Flattened, as_made, count_made
from riffle.dataset.rows import Row, Rows, SourceRow, as_columns, below_views, leaves
from riffle.dataset.sources.tokens import TokenSource
from riffle.dataset.unsupported import UnknownSplitError, missing_attribute, refuse_options
from riffle.dataset.warm import warm
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, as_integer, import_extra
from riffle.keys import as_names
from riffle.storage.identity import hash_value

_MOST_ROWS_AHEAD = 256
# Up to here a split has the very rows that `datasets` gives it, for 8 bytes a row.
_MOST_ROWS_SPLIT_BY_NUMPY = 1 << 24

_Names = str | Iterable[str]
_Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class Dataset:
    """Rows that are computed when they are asked for. `load` and `mix` make one; its methods make others.

    It serves as a map-style dataset in PyTorch, with workers that are forked or spawned.
    """

    def __init__(self, rows: Rows, split: str | None = None, transform: Transform | None = None) -> None:
        """`split` is the name of the only one, where the user chose none and so may still ask for it."""
        self._rows, self._split, self._transform = rows, split, transform
        self._shown = Transformed(rows, transform) if transform else rows

    def _with(self, rows: Rows) -> "Dataset":
        return Dataset(rows, self._split, self._transform)

    def _without_split(self) -> "Dataset":
        return Dataset(self._rows, None, self._transform)

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return self._shown.summary()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if isinstance(member := getattr(type(self), name, None), property):
                return member.fget(self)  # It has raised an AttributeError of its own, which must be seen.
            raise missing_attribute("Dataset", name)

    def __getitem__(self, index: Any) -> Any:
        """A row as a new dict. As in `datasets`, a slice or list gives a dict of lists, and a name a column."""
        if type(index) is int:
            return self._shown.get([index if 0 <= index < len(self._rows) else self._position(index)])[0]
        if isinstance(index, str):
            return self._named(index)
        if isinstance(index, slice):
            return self._batch(range(len(self))[index])
        if isinstance(index, Iterable) and getattr(index, "ndim", None) != 0:
            return self._batch(list(map(self._position, index)))
        return self[operator.index(index)]

    def _batch(self, indices: Sequence[int]) -> Row:
        rows = self._shown
        return (
            rows.batch(indices)
            if isinstance(rows, Transformed)
            else as_columns(rows.get(indices), () if indices else self.column_names)
        )

    def _named(self, name: str) -> Any:
        if name == self._split and name not in self._rows.inherited_columns():
            return self._without_split()
        if name not in (present := self._shown.column_names()):
            split = f", and the only split is {self._split!r}" if self._split else ""
            raise KeyError(f"there is no column {name!r}; the columns are {present}{split}")
        return [row.get(name) for row in self]

    def __contains__(self, item: object) -> bool:
        return item == self._split if isinstance(item, str) else any(row == item for row in self)

    def __getitems__(self, indices: Iterable[int]) -> list[Row]:
        """Several rows at once. PyTorch's DataLoader fetches its batches with this."""
        size = len(self._rows)
        return self._shown.get([i if type(i) is int and 0 <= i < size else self._position(i) for i in indices])

    def __iter__(self) -> Iterator[Row]:
        start, size = 0, len(self)
        while start < size:
            # Reading ahead grows with what was taken, so a look at the first row computes only that. A transform
            # may pad to the longest row, so it gets them singly, as from `datasets`.
            end = min(start + min(max(start // 4, 1), 1 if self._transform else _MOST_ROWS_AHEAD), size)
            yield from self._shown.get(range(start, end))
            start = end

    def _position(self, index: int) -> int:
        if isinstance(index, bool):
            raise TypeError("rows are chosen by number, not by a mask; use filter")
        index, size = operator.index(index), len(self)
        if not -size <= index < size:
            raise IndexError(f"row {index:,} is outside a dataset of {size:,} rows")
        return index % size

    def _riffle_identity(self) -> str | None:
        """How it counts in the key of a function that uses it. None if its rows may differ from read to read."""
        return hash_value([self._rows.identity(), self._split]) if self._shown.is_steady() else None

    def _riffle_sample(self, indices: Iterable[int]) -> list[Any]:
        """The source rows behind those, for a sampler's state. Stored states rest on this, so it must not change."""
        return [_sample_of(self._rows.origins(index)) for index in indices]

    def _riffle_stage_ends(self) -> list[int]:
        return self._rows.stage_ends()

    def origin(self, index: int) -> list[Summary]:
        """The rows of the sources that went into that row, in its order.

        Each has `file`, `row` (from 0) and `line` (from 1), which are None where they do not apply. It may also have
        `source`, its name in a mixture; `part`, of a `flat_map`; `span`, the tokens that a pack or window took from it;
        and, for token files that riffle wrote, the `shard` and `shard_row` that hold the text.
        """
        return [_described(origin) for origin in self._rows.origins(self._position(index))]

    @property
    def column_names(self) -> list[str]:
        """After a `map`, the first row is computed for this, and tells which columns the function adds."""
        return self._rows.column_names()

    @property
    def features(self) -> Any:
        """A `datasets.Features`. Where no file states a column's type, a sample of the rows tells it."""
        return columns.features(self._rows)

    def map(
        self,
        fn: Callable[..., Any] | None = None,
        *,
        remove_columns: _Names | None = None,
        num_proc: int | None = None,
        desc: str | None = None,
        **options: Any,
    ) -> "Dataset":
        """Merge the dict that `fn` returns into each row, when that row is asked for.

        `fn` is frozen now, with all that it reaches. The other options are those of `filter`.
        """
        removed = as_names(remove_columns)
        if fn is None and not options:
            return self.remove_columns(removed)
        require_columns(self._rows, "remove_columns", removed)
        return self._with(self._mapped("map", fn, removed, num_proc, options))

    def _mapped(self, method: str, fn: Any, removed: list[str], num_proc: int | None, options: Row) -> Rows:
        sources = [self._rows] if options.get("with_indices") else leaves(self._rows)
        step = self._step(method, fn, removed, any(rows.is_steady() for rows in sources), **options)
        derive = partial(Mapped, step=step, workers=_workers(num_proc))
        return derive(self._rows) if step.calling.with_indices else below_views(self._rows, derive)

    def flat_map(
        self, fn: Callable[..., Any], *, num_proc: int | None = None, desc: str | None = None, **options: Any
    ) -> "Dataset":
        """The rows in the list that `fn` makes of each row. The first `len` or access makes a shared, cached pass.

        The options are those of `filter`, less `batched`.
        """
        if options.get("batched"):
            raise RefusedError("flat_map gives its function one row at a time. Leave out batched=True.")
        options.pop("remove_columns", None)  # Only what `fn` returns is kept anyway.
        if not callable(fn):
            raise RefusedError(f"flat_map takes a function, not {fn!r}.")
        lists = self._mapped("flat_map", fn, [], num_proc, options)
        step = CachedFunction(count_made, Calling(counts="rows"), cache=lists.is_steady(), name="flat_map")
        return Dataset(
            Flattened(lists, CountingPass(lists, step, f"flat_map({name_of(fn)})", desc), self._rows), self._split
        )

    def pack(self, length: int, *, seed: int = 0, overlong: str = "refuse", num_proc: int | None = None) -> "Dataset":
        """Whole rows of `input_ids`, put together in shuffled packs of at most `length` tokens.

        A longer row is refused, or with `overlong` it is "cut" or "split". The first `len` or access makes one pass
        for the lengths, shared and cached.
        """
        length, seed = as_integer("length", length, minimum=1), operator.index(seed or 0)
        if overlong not in OVERLONG:
            raise RefusedError(f"overlong must be {', '.join(map(repr, OVERLONG[:-1]))} or 'split', not {overlong!r}.")
        title = f"pack({length}{f', seed={seed}' * bool(seed)}{f', overlong={overlong!r}' * (overlong != 'refuse')})"
        return Dataset(Packed(self._shown, self._token_pass(title, num_proc), length, seed, overlong), self._split)

    def windows(self, length: int, *, overlap: int = 0, num_proc: int | None = None) -> "Dataset":
        """The rows' `input_ids` end to end, cut into arrays of `length`, of which neighbours share `overlap`.

        The last, short one is left out. Token files need no pass; other rows need that of `pack`.
        """
        length, overlap = as_integer("length", length, minimum=1), as_integer("overlap", overlap, minimum=0)
        if overlap >= length:
            raise RefusedError(f"overlap must be less than the length {length:,}, not {overlap:,}.")
        counting = self._token_pass(f"windows({length}{f', overlap={overlap}' * bool(overlap)})", num_proc)
        kind = FileWindows if isinstance(self._shown, TokenSource) else Windows
        return Dataset(kind(self._shown, counting, length, overlap), self._split)

    def _token_pass(self, title: str, num_proc: int | None) -> CountingPass:
        rows, name = self._shown, title.partition("(")[0]
        step = CachedFunction(count_tokens, Calling(counts="tokens"), cache=rows.is_steady(), name=name)
        return CountingPass(rows, step, title, workers=_workers(num_proc))

    def filter(
        self,
        fn: Callable[..., Any] | None = None,
        *,
        num_proc: int | None = None,
        desc: str | None = None,
        **options: Any,
    ) -> "Dataset":
        """The rows for which `fn` is true. The first `len` or access makes one pass, shared and cached.

        Options: `batched`, `batch_size`, `with_indices`, `input_columns`, `fn_kwargs`; `version`, which is added to the
        cache's key and answers for whatever cannot be hashed; `depends`, the files that compiled code opens for
        `fn`; and `cache=False`, or `load_from_cache_file=False`. A batched function gets only the rows asked for, and
        must give each a result that does not depend on the others.
        """
        step = self._step("filter", fn, [], self._rows.is_steady(), **options)
        return self._ordered(Filtered(CountingPass(self._rows, step, f"filter({step.name})", desc, _workers(num_proc))))

    def _step(
        self,
        method: str,
        fn: Any,
        removed: list[str],
        can_cache: bool,
        /,
        *,
        batched: bool = False,
        batch_size: int | None = 1000,
        with_indices: bool = False,
        input_columns: _Names | None = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        version: str | int | None = None,
        depends: _Paths = (),
        cache: bool = True,
        load_from_cache_file: bool | None = None,
        **others: Any,
    ) -> CachedFunction:
        refuse_options(method, others)
        require_columns(self._shown, "input_columns", inputs := as_names(input_columns))
        calling = Calling(
            batched=bool(batched),
            batch_size=sys.maxsize if batch_size is None else as_integer("batch_size", batch_size, minimum=1),
            with_indices=bool(with_indices),
            input_columns=tuple(inputs),
            removed=frozenset(removed),
            merges=method != "flat_map",
        )
        return CachedFunction(
            fn if calling.merges else partial(as_made, fn),
            calling,
            name=name_of(fn),
            fn_kwargs=fn_kwargs,
            transform=self._transform.as_function() if self._transform else None,
            version=version,
            cache=bool(cache) and can_cache and (load_from_cache_file is None or bool(load_from_cache_file)),
            depends=[depends] if isinstance(depends, str | os.PathLike) else depends or (),
        )

    def holdout(self, fraction: float, *, key: str = "text") -> tuple["Dataset", "Dataset"]:
        """(train, held out), by a hash of the field `key`, so equal values stay together. It makes a pass."""
        if not 0 < fraction < 1:
            raise RefusedError(f"The fraction to hold out must be between 0 and 1, not {fraction!r}.")
        step = CachedFunction(
            partial(is_held_out, key=key, fraction=float(fraction)), Calling(), cache=self._rows.is_steady()
        )
        tested = CountingPass(self._rows, step, f"holdout({fraction:g})")
        return self._ordered(Filtered(tested, keep=False)), self._ordered(Filtered(tested))

    def train_test_split(
        self,
        test_size: float | None = None,
        train_size: float | None = None,
        shuffle: bool = True,
        *,
        seed: int | None = None,
        **others: Any,
    ) -> "Splits":
        """Each size is a count or a fraction, as in `datasets`. No row is read. The seed is 0 by default."""
        refuse_options("train_test_split", others)
        if any(rows.repeats_rows() for rows in self._rows.tree()):
            raise RefusedError(
                "These rows were repeated, so train_test_split would put copies on both sides. Split before repeating, "
                "or use holdout(0.1), which keeps equal texts together. A recipe's [output] takes `holdout` too."
            )
        size, seed = len(self), operator.index(seed or 0)
        train, test = _split_sizes(size, train_size, 0.25 if test_size is None and train_size is None else test_size)
        whole = self._without_split()
        if not shuffle:
            return Splits(train=whole.take(train), test=whole.skip(train).take(test))
        is_small = size <= _MOST_ROWS_SPLIT_BY_NUMPY
        whole = whole.select(np.random.default_rng(seed).permutation(size)) if is_small else whole.shuffle(seed)
        return Splits(train=whole.skip(test).take(train), test=whole.take(test))

    def with_transform(
        self, transform: Callable[[Row], Any] | None, columns: _Names | None = None, output_all_columns: bool = False
    ) -> "Dataset":
        """Show the rows as `transform` makes them from a dict of lists, at each read. It is neither frozen nor cached.

        It replaces an earlier one, and None removes it.
        """
        if transform is not None and not callable(transform):
            raise RefusedError(f"with_transform takes a function, not {transform!r}.")
        require_columns(self._rows, "columns", as_names(columns))
        shown = None if columns is None else as_names(columns)
        return Dataset(self._rows, self._split, transform and Transform(transform, shown, output_all_columns))

    def remove_columns(self, column_names: _Names) -> "Dataset":
        return self._with(columns.remove_columns(self._rows, as_names(column_names)))

    def select_columns(self, column_names: _Names) -> "Dataset":
        return self._with(columns.select_columns(self._rows, as_names(column_names)))

    def rename_column(self, original_column_name: str, new_column_name: str) -> "Dataset":
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> "Dataset":
        return self._with(columns.rename_columns(self._rows, dict(column_mapping)))

    def shuffle(self, seed: int | None = 0, **others: Any) -> "Dataset":
        refuse_options("shuffle", others)
        return self._ordered(Shuffled(self._rows, operator.index(seed or 0)))

    def select(self, indices: Iterable[int], **others: Any) -> "Dataset":
        refuse_options("select", others)
        chosen: Indices
        if isinstance(indices, range) and all(0 <= end < len(self) for end in (*indices[:1], *indices[-1:])):
            chosen = indices
        else:
            chosen = np.asarray(indices if hasattr(indices, "__len__") else list(indices))
            if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "iu"):
                raise RefusedError("select takes a list of row numbers. To choose rows by a test, use filter.")
            for extreme in (chosen.min(), chosen.max()) if len(chosen) else ():
                self._position(extreme)
            chosen = chosen.astype(np.int64) % max(len(self), 1)
        return self._selected(f"select({len(chosen):,} rows)", partial(as_given, chosen))

    def take(self, n: int) -> "Dataset":
        """The first `n` rows, or all if there are fewer."""
        return self._selected(f"take({n})", partial(sliced, slice(as_integer("n", n, minimum=0))))

    def skip(self, n: int) -> "Dataset":
        return self._selected(f"skip({n})", partial(sliced, slice(as_integer("n", n, minimum=0), None)))

    def shard(self, num_shards: int, index: int, contiguous: bool = True, **others: Any) -> "Dataset":
        """One of `num_shards` parts: a run of rows, or else every so many."""
        refuse_options("shard", others)
        count, index = as_integer("num_shards", num_shards, minimum=1), operator.index(index)
        if not 0 <= index < count:
            raise RefusedError(f"The shard's index must be from 0 to {count - 1}, not {index}.")
        choose = partial(shard_of, count, index) if contiguous else partial(sliced, slice(index, None, count))
        return self._selected(f"shard({count}, {index})", choose)

    def repeat(self, times: float, *, seed: int = 0) -> "Dataset":
        """Each row `floor(times)` times, then a seeded sample for the fraction, to the nearest row."""
        if not (math.isfinite(times) and times >= 0):
            raise RefusedError(f"repeat takes a number that is not negative, not {times!r}.")
        return self._ordered(Repeated(self._rows, Fraction(str(times)), operator.index(seed)))

    def _selected(self, title: str, choose: Callable[[int], Indices]) -> "Dataset":
        return self._ordered(Selected(self._rows, title, choose))

    def _ordered(self, order: Order) -> "Dataset":
        return self._with(Ordered(self._rows, order))

    def warm(self, workers: int | None = None) -> "Dataset":
        """Compute every row that is not cached yet, in that many processes. Returns this dataset."""
        warm(self._rows, workers)
        return self

    def cache_info(self) -> Summary:
        """Of the last `map`: this process's `hits` and `misses`, and the `rows_cached` by all processes."""
        maps = outermost_maps(self._rows)
        stored = [values for mapped in maps if (values := mapped.values())]
        return Summary(
            hits=sum(mapped.hits for mapped in maps),
            misses=sum(mapped.misses for mapped in maps),
            rows_cached=count_stored(stored),
            folders=list(dict.fromkeys(str(values.entry.folder) for values in stored)),
        )

    def to_hf(self, lazy: bool = True) -> Any:
        """A `datasets.Dataset`, for trainers that insist on one.

        It computes its rows on access until a method needs all the values, or else at once without `lazy`. They then
        go into an Arrow copy that all ranks share.
        """
        import_extra("datasets", "datasets", "to_hf")
        from riffle.dataset.to_hf import to_hf

        return to_hf(self._without_split(), lazy)


class Splits(dict[str, Dataset]):
    """Datasets by the names of their splits. As with a `DatasetDict`, a step is taken on each."""

    _ON_EACH = (
        *("map", "filter", "flat_map", "pack", "windows", "shuffle", "with_transform", "warm"),
        *("remove_columns", "select_columns", "rename_column", "rename_columns"),
    )

    def __missing__(self, key: object) -> Dataset:
        raise UnknownSplitError(f"This has the splits {', '.join(self)}, and no {key!r}. Choose one, as with split=.")

    @property
    def column_names(self) -> dict[str, list[str]]:
        return {name: dataset.column_names for name, dataset in self.items()}

    def __getattr__(self, method: str) -> Callable[..., "Splits"]:
        if method not in self._ON_EACH:
            raise missing_attribute("dict of splits", method, f"Choose one of {', '.join(self)} first")
        return lambda *args, **options: Splits({k: getattr(v, method)(*args, **options) for k, v in self.items()})


def _described(origin: SourceRow) -> Summary:
    place = {"file": None, "row": None, "line": None} | origin.rows.place(origin.index)
    source, part = (
        "/".join(origin.mixed_as) or None,
        origin.parts[0] if len(origin.parts) == 1 else origin.parts or None,
    )
    given = {"source": source, **place, "part": part, "span": origin.span}
    return Summary({key: value for key, value in given.items() if value is not None or key in place})


def _sample_of(origins: list[SourceRow]) -> Any:
    first = origins[0]
    row = _as_json(first.rows.get([first.index])[0]) if first.rows.is_steady() else first.index
    return [row, [[own.parts, own.span] for own in origins]] if first.parts or first.span else row


def _as_json(value: Any) -> Any:
    """What of a value stays the same in any format: Parquet adds nulls, and may turn 1 into 1.0."""
    if isinstance(value, dict):
        return {str(key): _as_json(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple) or hasattr(value, "tolist"):
        value = value.tolist() if hasattr(value, "tolist") else value
        return list(map(_as_json, value)) if isinstance(value, list | tuple) else _as_json(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float) else value.hex() if isinstance(value, bytes) else None


def _workers(num_proc: int | None) -> int | None:
    return as_integer("num_proc", num_proc, minimum=1) if num_proc else None


def _split_sizes(size: int, train_size: float | None, test_size: float | None) -> tuple[int, int]:
    def count(option: str, given: Any, rounded: Callable[[float], int]) -> int | None:
        is_count = hasattr(given, "__index__")
        if given is not None and not (hasattr(given, "__float__") and 0 < given < (size if is_count else 1)):
            raise RefusedError(f"{option} must be a fraction, or a count from 1 to {size - 1:,}, not {given!r}.")
        return None if given is None else int(given) if is_count else rounded(given * size)

    train, test = count("train_size", train_size, math.floor), count("test_size", test_size, math.ceil)
    train = size - (test or 0) if train is None else train
    test = size - train if test is None else test
    if train + test > size or (size and not train):
        raise RefusedError(f"{size:,} rows cannot give {train:,} to train on and {test:,} to test. Change the sizes.")
    return train, test
