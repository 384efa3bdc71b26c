"""A user's function with its options: how it is called, keyed and sent to other processes."""

import pickle
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from riffle.dataset.cache.entry import Parts
from riffle.dataset.key.binding import bound_now
from riffle.dataset.key.fingerprint import Vocabularies, fingerprint
from riffle.errors import CacheWarning, RefusedError, RiffleError, require_integer

Row = dict[str, Any]

CHECKED_HITS = 3
"""How many cached results each process computes again, to catch what no hash can see."""


class Step:
    def __init__(
        self,
        function: Callable[..., Any],
        batched: bool = False,
        batch_size: int = 1,
        with_indices: bool = False,
        fn_kwargs: Mapping[str, Any] | None = None,
        version: object = None,
        cache: bool = True,
        remove_columns: Sequence[str] = (),
    ) -> None:
        if not callable(function):
            raise RefusedError(f"Expected a function, not {function!r}.")
        require_integer("batch_size", batch_size, minimum=1)
        self._original, self._function, self._kwargs = function, bound_now(function), dict(fn_kwargs or {})
        self._batched, self._batch_size, self._removed = batched, batch_size, frozenset(remove_columns)
        self.with_indices, self.cache = with_indices, cache
        self.name = _name_of(function)
        self._lenient = version is not None or not cache
        self._vocabularies: Vocabularies = {}
        self._function_parts: Parts | None = self._fingerprint() if cache else None
        self._is_unchanged: bool | None = None
        self._options = {
            "version": repr(version),
            "batched": str(batched),
            "with_indices": str(with_indices),
            "remove_columns": repr(sorted(self._removed)),
        }

    def parts(self) -> Parts:
        if self._function_parts is None:  # An uncached step needs a key only once a cached one follows it.
            self._function_parts = self._fingerprint()
        return {**self._function_parts, **self._options}

    def _fingerprint(self) -> Parts:
        return fingerprint(self._function, self._kwargs, lenient=self._lenient, vocabularies=self._vocabularies)

    def is_unchanged(self) -> bool:
        """Whether, when first needed, the function still matched its key. If not, its results are not stored."""
        if self._is_unchanged is None and self._function_parts is not None:
            try:
                now = self._fingerprint()
            except RefusedError:
                now = {}
            changed = [name for name, part in self._function_parts.items() if now.get(name) != part]
            self._is_unchanged, self._vocabularies = not changed, {}
            if changed:
                warnings.warn(
                    f"{changed[0]} changed after {self.name} was given to map or filter, and before its first row. "
                    "Its results will not be cached. Finish setting things up before that call.",
                    CacheWarning,
                    stacklevel=2,
                )
        return self._is_unchanged is not False

    def __getstate__(self) -> dict[str, Any]:
        import cloudpickle  # Plain pickle cannot send a lambda or a closure to a spawned worker.

        self.is_unchanged()
        try:
            code = cloudpickle.dumps((self._function, self._kwargs))
        except (pickle.PicklingError, TypeError, RuntimeError):
            # The copy goes with its globals. The original goes by name, if it can be imported.
            code = cloudpickle.dumps((self._original, self._kwargs))
        return {**vars(self), "_original": None, "_function": code, "_kwargs": None, "_vocabularies": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._function, self._kwargs = pickle.loads(state["_function"])
        self._original = self._function

    def map(
        self, indices: Sequence[int], fetch: Callable[[Sequence[int]], list[Row]], name: Callable[[int], str]
    ) -> list[Row]:
        """The function's columns merged into each row, as `datasets` merges them."""
        return self._apply(indices, fetch, name, self._merge_row, self._merge_batch)

    def test(
        self, indices: Sequence[int], fetch: Callable[[Sequence[int]], list[Row]], name: Callable[[int], str]
    ) -> list[bool]:
        return self._apply(indices, fetch, name, lambda _, kept: bool(kept), self._flags)

    def _apply(
        self,
        indices: Sequence[int],
        fetch: Callable[[Sequence[int]], list[Row]],
        name: Callable[[int], str],
        from_row: Callable[[Row, Any], Any],
        from_batch: Callable[[Row, Any, int], list[Any]],
    ) -> list[Any]:
        function, kwargs, results = self._function, self._kwargs, []
        if not self._batched:
            for index, row in zip(indices, fetch(indices), strict=True):
                try:
                    results.append(
                        from_row(row, function(row, index, **kwargs) if self.with_indices else function(row, **kwargs))
                    )
                except Exception as error:
                    annotate(error, f"in {self.name}, on {name(index)}")
                    raise
            return results
        for start in range(0, len(indices), self._batch_size):
            own = list(indices[start : start + self._batch_size])
            batch = as_columns(fetch(own))
            try:
                returned = function(batch, list(own), **kwargs) if self.with_indices else function(batch, **kwargs)
            except Exception as error:
                if len(own) > 1:  # Alone, the row at fault raises under its own name.
                    for index in own:
                        self._apply([index], fetch, name, from_row, from_batch)
                annotate(error, f"in {self.name}, on {'the batch that begins with ' * (len(own) > 1)}{name(own[0])}")
                raise
            results += from_batch(batch, returned, len(own))
        return results

    def _merge_row(self, row: Row, returned: Any) -> Row:
        if returned is not None and type(returned) is not dict and not isinstance(returned, Mapping):
            raise RiffleError(f"The function must return a dict of columns, not a {type(returned).__name__}")
        merged = {key: value for key, value in row.items() if key not in self._removed} if self._removed else row
        # A function that edits and returns its row does not thereby bring back the removed columns.
        if returned is not None and returned is not row:
            merged.update(returned)
        return merged

    def _merge_batch(self, batch: Row, returned: Any, rows: int) -> list[Row]:
        columns = {
            key: self._one_each(values, rows, f"column {key!r}")
            for key, values in self._merge_row(batch, returned).items()
        }
        return [{key: values[row] for key, values in columns.items()} for row in range(rows)]

    def _flags(self, _: Row, returned: Any, rows: int) -> list[bool]:
        return [bool(flag) for flag in self._one_each(returned, rows, "its result")]

    def _one_each(self, values: Any, rows: int, what: str) -> list[Any]:
        is_sequence = hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping)
        if not is_sequence or len(values) != rows:
            found = f"has {len(values):,} values" if is_sequence else f"is a {type(values).__name__}"
            raise RiffleError(
                f"{self.name} was given {rows:,} rows, but {what} {found}. A batched function must return a list "
                "with one value for each row; to drop rows, use filter."
            )
        return list(values)


def as_columns(rows: list[Row]) -> dict[str, list[Any]]:
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}


def annotate(error: Exception, place: str) -> None:
    """Add the place to the message, keeping the type, so that the user's handlers still work."""
    if len(error.args) <= 1 and all(isinstance(message, str) for message in error.args):
        error.args = (" ".join([*error.args, f"({place})"]),)
    if place not in str(error):
        error.__notes__ = [*getattr(error, "__notes__", ()), f"Raised {place}."]


def stale_error(step: Step, place: str, key: str) -> RiffleError:
    return RiffleError(
        f"{step.name} now gives another result for {place} than the cache holds. Either it is random, or depends on "
        "the other rows of its batch: then pass cache=False. Or it reads something that its key cannot see, such as "
        f"a file: then pass a new version=, or run `riffle cache prune {key}`."
    )


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)
