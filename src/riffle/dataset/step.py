"""A user's function with its options: how it is called, keyed and sent to other processes."""

import contextlib
import inspect
import io
import pickle
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from multiprocessing.reduction import ForkingPickler
from typing import Any

from riffle.dataset.cache.entry import Parts
from riffle.dataset.key.binding import bound_now
from riffle.dataset.key.fingerprint import Vocabularies, fingerprint
from riffle.dataset.key.imported import Imported
from riffle.dataset.key.watch import Watch
from riffle.dataset.rows import Row, Rows
from riffle.errors import RefusedError, RiffleError, as_integer

_FromRow = Callable[[Row, Any], Any]
_FromBatch = Callable[[Row, Any, list[Row], Row], list[Any]]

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
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise RefusedError(f"Expected a function that is not async, not {function!r}.")
        batch_size = as_integer("batch_size", batch_size, minimum=1)
        self._original, self._function, self._kwargs = function, bound_now(function), dict(fn_kwargs or {})
        self._batched, self._batch_size, self.removed = batched, batch_size, frozenset(remove_columns)
        self.with_indices, self.cache = with_indices, cache
        self.name = _name_of(function)
        self._lenient = version is not None or not cache
        self._vocabularies: Vocabularies = {}
        self._function_parts: Parts | None = self._fingerprint() if cache else None
        self._watch = self._function_parts and Watch(self.name, self._function_parts, self._fingerprint)
        self._had_changed = False
        self._imported: Imported | None = None
        """In a copy, until its first call."""
        self._options = {
            "version": repr(version),
            "batched": str(batched),
            "with_indices": str(with_indices),
            "remove_columns": repr(sorted(self.removed)),
        }

    def parts(self) -> Parts:
        if self._function_parts is None:  # An uncached step needs a key only once a cached one follows it.
            self._function_parts = self._fingerprint()
        return {**self._function_parts, **self._options}

    def _fingerprint(self) -> Parts:
        return fingerprint(self._function, self._kwargs, lenient=self._lenient, vocabularies=self._vocabularies)

    def is_unchanged(self, *, look_now: bool = False) -> bool:
        """Whether the function is still as it was when its key was taken, as far as is known."""
        if self._watch and look_now:
            self._watch.check()
        return not (self._watch.saw_change if self._watch else self._had_changed)

    def __getstate__(self) -> dict[str, Any]:
        # A copy's fingerprint may differ from the original's, so the copy is not watched.
        state: dict[str, Any] = {
            "_had_changed": not self.is_unchanged(look_now=True),
            "_watch": None,
            "_vocabularies": {},
        }
        try:
            code = _dumps((sent := self._function, self._kwargs))
        except (pickle.PicklingError, TypeError, RuntimeError):
            # The copy goes with its globals. The original goes by name, if it can be imported.
            code = _dumps((sent := self._original, self._kwargs))
        if self.cache and not self._imported:
            own = self._watch.own if self._watch else ()
            state["_imported"] = Imported(sent, self._kwargs, self._vocabularies, own)
        return {**vars(self), **state, "_original": None, "_function": code, "_kwargs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._function, self._kwargs = pickle.loads(state["_function"])
        self._original = self._function

    def map(self, indices: Sequence[int], source: Rows) -> list[Row]:
        """The function's columns merged into each row, as `datasets` merges them."""
        return self._apply(indices, source, self._merge_row, self._merge_batch)

    def test(self, indices: Sequence[int], source: Rows) -> list[bool]:
        return self._apply(indices, source, _flag, self._flags)

    def _apply(self, indices: Sequence[int], source: Rows, from_row: _FromRow, from_batch: _FromBatch) -> list[Any]:
        rows = source.get(indices)
        with self._checks() if rows else contextlib.nullcontext():
            if not self._batched:
                return self._each(indices, rows, source, from_row)
            spans = (slice(start, start + self._batch_size) for start in range(0, len(rows), self._batch_size))
            return [result for span in spans for result in self._batch(indices[span], rows[span], source, from_batch)]

    def _checks(self) -> contextlib.AbstractContextManager[None]:
        """That the function about to be called is the one in the key."""
        if self._imported:
            return self._first_call_of_copy(self._imported)
        return self._watch.call() if self._watch and self._watch.is_active else contextlib.nullcontext()

    @contextlib.contextmanager
    def _first_call_of_copy(self, imported: Imported) -> Iterator[None]:
        with imported.first_call(self.name):
            yield
        self._imported = None

    def _each(self, indices: Sequence[int], rows: list[Row], source: Rows, finish: _FromRow) -> list[Any]:
        function, kwargs, results = self._function, self._kwargs, []
        for index, row in zip(indices, rows, strict=True):
            try:
                returned = function(row, index, **kwargs) if self.with_indices else function(row, **kwargs)
                results.append(finish(row, returned))
            except Exception as error:
                annotate(error, f"in {self.name}, on {source.name_row(index)}")
                raise
        return results

    def _batch(self, indices: Sequence[int], rows: list[Row], source: Rows, finish: _FromBatch) -> list[Any]:
        batch = as_columns(rows, source.known_columns() or ())
        given = dict(batch)
        try:
            returned = self._function(batch, *[list(indices)] * self.with_indices, **self._kwargs)
        except Exception as error:
            for index in indices if len(indices) > 1 else ():  # Alone, the row at fault raises under its own name.
                self._batch([index], source.get([index]), source, finish)
            place = "the batch that begins with " * (len(indices) > 1) + source.name_row(indices[0])
            annotate(error, f"in {self.name}, on {place}")
            raise
        return finish(batch, returned, rows, given)

    def _merge_row(self, row: Row, returned: Any) -> Row:
        if returned is not None and type(returned) is not dict and not isinstance(returned, Mapping):
            raise RiffleError(f"The function must return a dict of columns, not a {type(returned).__name__}")
        merged = {key: value for key, value in row.items() if key not in self.removed} if self.removed else row
        # A function that edits and returns its row does not thereby bring back the removed columns.
        if returned is not None and returned is not row:
            merged.update(returned)
        return merged

    def _merge_batch(self, batch: Row, returned: Any, rows: list[Row], given: Row) -> list[Row]:
        merged = self._merge_row(batch, returned)
        columns = {key: self._one_each(values, len(rows), f"column {key!r}") for key, values in merged.items()}
        # A None that only filled a gap must not stay, or a row would depend on its neighbours.
        untouched = {key for key, values in merged.items() if values is given.get(key)}
        return [
            {key: v[i] for key, v in columns.items() if key in row or key not in untouched or v[i] is not None}
            for i, row in enumerate(rows)
        ]

    def _flags(self, _: Row, returned: Any, rows: list[Row], given: Row) -> list[bool]:
        return [bool(flag) for flag in self._one_each(returned, len(rows), "its result")]

    def _one_each(self, values: Any, rows: int, what: str) -> list[Any]:
        is_sequence = hasattr(values, "__len__") and not isinstance(values, str | bytes | Mapping)
        if not is_sequence or len(values) != rows:
            found = f"has {len(values):,} values" if is_sequence else f"is a {type(values).__name__}"
            raise RiffleError(
                f"{self.name} was given {rows:,} rows, but {what} {found}. A batched function must return a list "
                "with one value for each row; to drop rows, use filter."
            )
        return list(values)


def _flag(_: Row, kept: Any) -> bool:
    if isinstance(kept, list) and kept and all(isinstance(item, bool) for item in kept):
        raise RiffleError("The function returned a list of booleans for one row. Pass batched=True")
    return bool(kept)


def as_columns(rows: list[Row], known: Sequence[str] = ()) -> dict[str, list[Any]]:
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(chain(*rows, known))}


def _dumps(value: object) -> bytes:
    """Plain pickle cannot send a lambda or a closure to a spawned worker."""
    import cloudpickle

    # With the rules by which shared memory reaches a process that is being started.
    shared = vars(ForkingPickler)["_extra_reducers"].items()
    extra = {
        kind: rule
        for kind, rule in shared
        if kind.__module__.partition(".")[0] not in ("builtins", "functools", "torch")
    }
    rules = ChainMap(extra, cloudpickle.Pickler.dispatch_table)
    type("Pickler", (cloudpickle.Pickler,), {"dispatch_table": rules})(file := io.BytesIO()).dump(value)
    return file.getvalue()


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
