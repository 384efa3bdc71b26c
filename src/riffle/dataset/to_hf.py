"""A `datasets.Dataset` that computes its rows on access, until a method needs all the values.

It then turns, in place, into an ordinary one over an Arrow copy. Only what is written out below stays lazy, so a method
of `datasets` that riffle has never heard of gets the right values too.
"""

import functools
import inspect
import operator
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import datasets
import numpy as np

from riffle.dataset.arrow_copy import arrow_copy
from riffle.dataset.loaders import Callers
from riffle.dataset.rows import Row, as_columns
from riffle.keys import as_names
from riffle.storage.identity import hash_value


def to_hf(dataset: Any, lazy: bool) -> Any:
    """`dataset` is one of riffle's."""
    made = LazyDataset(dataset)
    return made if lazy else _made_real(made)


def _made_real(lazy: Any) -> Any:
    if isinstance(lazy, LazyDataset):
        real = arrow_copy(lazy._lazy._rows, lazy._fingerprint)
        if transform := lazy._lazy._transform:
            real.set_transform(transform.function, transform.columns, transform.keeps_others)
        lazy.__class__, lazy.__dict__ = datasets.Dataset, dict(vars(real))
    return lazy


def _lazily(method: Callable[..., Any]) -> Callable[..., Any]:
    """Options that `method` lacks, such as the name of a cache file, are for `datasets` to handle."""

    @functools.wraps(method)
    def call(self: "LazyDataset", *arguments: Any, **options: Any) -> Any:
        try:
            inspect.signature(method).bind(self, *arguments, **options)
        except TypeError:
            return getattr(_made_real(self), method.__name__)(*arguments, **options)
        made = method(self, *arguments, **options)
        if isinstance(made, dict):
            return datasets.DatasetDict({name: LazyDataset(part) for name, part in made.items()})
        return LazyDataset(made)

    return call


class LazyDataset(datasets.Dataset):  # type: ignore[misc]
    def __init__(self, dataset: Any, fingerprint: str | None = None) -> None:
        self._lazy, self._split, self._indexes = dataset, None, dict[str, Any]()
        # Rows that may differ at each read must not meet what `datasets` has cached for others.
        identity = self._lazy._riffle_identity() or secrets.token_hex(16)
        self._fingerprint = fingerprint or hash_value(identity)[:16]
        self._later_columns: dict[str, None] = {}
        """Those that the first row lacks, as far as rows have been read."""

    def __getattr__(self, name: str) -> Any:
        if name not in ("_data", "_info", "_indices") and not name.startswith(("_format_", "_output_all")):
            raise AttributeError(f"'Dataset' object has no attribute {name!r}")
        return getattr(_made_real(self), name)

    def __del__(self) -> None:
        pass

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyDataset, (self._lazy, self._fingerprint)

    def __deepcopy__(self, _: object) -> "LazyDataset":
        return LazyDataset(self._lazy, self._fingerprint)

    def __repr__(self) -> str:
        return f"Dataset({{\n    features: {self.column_names},\n    num_rows: {len(self)}\n}})"

    def _riffle_identity(self) -> str | None:
        return self._lazy._riffle_identity()

    def _riffle_sample(self, indices: Iterable[int]) -> Any:
        return self._lazy._riffle_sample(indices)

    def _riffle_stage_ends(self) -> list[int]:
        return self._lazy._riffle_stage_ends()

    @property
    def _rows(self) -> Any:
        return self._lazy._rows

    def __len__(self) -> int:
        return len(self._lazy)

    @property
    def num_rows(self) -> int:
        return len(self)

    @functools.cached_property
    def _first_columns(self) -> list[str]:
        return self._lazy.column_names

    @property
    def column_names(self) -> list[str]:
        return [*self._first_columns, *self._later_columns]

    @property
    def num_columns(self) -> int:
        return len(self.column_names)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.num_columns

    @property
    def cache_files(self) -> list[dict[str, str]]:
        return []

    @property
    def format(self) -> dict[str, Any]:
        transform = self._lazy._transform
        return {
            "type": transform and "custom",
            "format_kwargs": {"transform": transform.function} if transform else {},
            "columns": (transform and transform.columns) or self.column_names,
            "output_all_columns": bool(transform and transform.keeps_others),
        }

    def __getitems__(self, keys: Iterable[int]) -> list[Row]:
        return self._filled(self._lazy.__getitems__(keys))

    def _filled(self, rows: list[Row]) -> list[Row]:
        if self._lazy._transform:
            return rows
        self._later_columns |= {name: None for row in rows for name in row if name not in self._first_columns}
        return [{name: row.get(name) for name in self.column_names} for row in rows]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return _made_real(self)[key]
        if not isinstance(key, slice | Iterable) or getattr(key, "ndim", None) == 0:
            return self.__getitems__([operator.index(key)])[0]
        if self._lazy._transform:
            return self._lazy[key]
        return as_columns(
            self.__getitems__(range(len(self))[key] if isinstance(key, slice) else key), self.column_names
        )

    def __iter__(self) -> Iterator[Row]:
        view = LazyDataset(self._lazy, self._fingerprint)  # This one may turn real meanwhile.
        return (view._filled([row])[0] for row in view._lazy)

    @_lazily
    def select(self, indices: Iterable[int]) -> Any:
        return self._lazy.select(indices)

    @_lazily
    def shuffle(self, seed: int | None = None, generator: Any = None) -> Any:
        return self._lazy.select((generator or np.random.default_rng(_seed(seed))).permutation(len(self)))

    @_lazily
    def train_test_split(
        self, test_size: Any = None, train_size: Any = None, shuffle: bool = True, *, seed: int | None = None
    ) -> Any:
        return self._lazy.train_test_split(test_size, train_size, shuffle, seed=_seed(seed))

    @_lazily
    def shard(self, num_shards: int, index: int, contiguous: bool = True) -> Any:
        return self._lazy.shard(num_shards, index, contiguous)

    @_lazily
    def take(self, n: int) -> Any:
        return self._lazy.take(n)

    @_lazily
    def skip(self, n: int) -> Any:
        return self._lazy.skip(n)

    @_lazily
    def remove_columns(self, column_names: Any) -> Any:
        names, edges = as_names(column_names), {"seq_lengths", "position_ids"}.intersection(self.column_names)
        # A trainer removes what the model does not name. Without any edges, a pack would pass for one document.
        keeps_edges = edges <= set(names) and "transformers" in Callers.now().packages
        return self._lazy.remove_columns([name for name in names if not (keeps_edges and name in edges)])

    @_lazily
    def select_columns(self, column_names: Any) -> Any:
        return self._lazy.select_columns(column_names)

    @_lazily
    def rename_column(self, original_column_name: str, new_column_name: str) -> Any:
        return self._lazy.rename_column(original_column_name, new_column_name)

    @_lazily
    def rename_columns(self, column_mapping: Any) -> Any:
        return self._lazy.rename_columns(column_mapping)

    @_lazily
    def with_transform(self, transform: Any, columns: Any = None, output_all_columns: bool = False) -> Any:
        return self._lazy.with_transform(transform, columns, output_all_columns)


def _seed(seed: int | None) -> int:
    """As `datasets` takes one, from the state that `set_seed` gives numpy."""
    if seed is None:
        _, words, position, *_ = np.random.get_state()
        seed = int(words[position if position < len(words) else 0])  # type: ignore[operator, index]
        np.random.random()
    return seed


def _on_the_values(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **options: getattr(_made_real(self), name)(*arguments, **options)


# Before they begin, since they first make a fingerprint of their own from the dataset's.
for _name, _ in inspect.getmembers(datasets.Dataset, inspect.isfunction):
    _is_method = inspect.isfunction(inspect.getattr_static(datasets.Dataset, _name))
    if _is_method and not _name.startswith("__") and _name not in vars(LazyDataset):
        setattr(LazyDataset, _name, _on_the_values(_name))
