"""A user's function as it was when it was handed over."""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from riffle.errors import RefusedError, RiffleError
from riffle.functions.changes import Draws, OwnState, Shared, SharedState
from riffle.functions.copying import Copier, is_importable
from riffle.functions.fingerprint import Checksums, Parts, Walk
from riffle.functions.libraries import PYTHON, library_version
from riffle.functions.reads import ChangedError, Reads
from riffle.storage.identity import hash_value
from riffle.storage.stamps import wait_past

# Such as `read_parquet`, `from_file` and `load_model`, behind which compiled code opens the file.
_MAY_OPEN_FILES = re.compile(
    r"(read|open|load)_(?!text|bytes)\w+|load|Load\w*|from_file|safe_open|(Parquet|OS)?File|\w*(Processor|Session|Model)"
)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Frozen:
    """A copy of the function and of what it reaches, so that it gives later what it would have given at once.

    `named` holds the function, its arguments and whatever else runs with it, and `copies` then has the same keys.
    With `is_cached`, it has a key in `parts`, and `reads` has what its results depend on besides. `version` is added
    to the key, and answers for whatever cannot be hashed.
    """

    def __init__(
        self,
        name: str,
        named: dict[str, Any],
        *,
        is_cached: bool = True,
        version: object = None,
        depends: Iterable[str | os.PathLike[str]] = (),
        is_of_stage: bool = False,
    ) -> None:
        self.name, self.is_cached, self.reads = name, is_cached, Reads()
        self.reads.may_wait_for_files = self._is_of_stage = is_of_stage
        checksums: Checksums = {}
        walk = Walk(checksums if is_cached else None)
        for title, value in named.items():
            walk.part(title, value)
        walk.finish()
        self.has_unhashed = bool(walk.unhashed)
        if is_cached and walk.unhashed and version is None:
            raise RefusedError(
                f'Cannot make a cache key: {walk.unhashed[0]}, which cannot be hashed. Pass version="1", and change '
                "that whenever this value would change the results; or pass cache=False."
            )
        if is_cached and walk.reach.unseeded:
            raise self._random(f"{walk.reach.unseeded[0]}() without a seed")
        if any(map(_MAY_OPEN_FILES.fullmatch, walk.reach.names)):
            self.reads.named_files = sorted(walk.reach.paths)
        paths = sorted(os.path.normpath(os.path.expanduser(path)) for path in depends)
        options = {"version": hash_value(repr(version)), "depends": hash_value(paths)}
        self._dtype = (
            sys.modules["torch"].get_default_dtype() if "torch" in walk.libraries.keys() & sys.modules else None
        )
        self.parts: Parts = {"Python": PYTHON, **walk.parts, **options, "torch's default dtype": str(self._dtype)}
        self.datasets = walk.reach.datasets
        """riffle's own, which the function reads from."""
        copier = Copier(walk.reach, is_cached)
        self.copies = copier.copy_all(named)
        self._imports, self._originals, self._places = copier.imports, copier.originals, copier.places
        self._names, self._libraries = walk.reach.names, walk.libraries
        self._differing: str | None = None
        self._watch(copier.mutable, copier.shared if is_cached else [], checksums)
        if is_cached:
            for path in paths:
                self._depend_on(path)
            wait_past(self.reads.since)

    def _watch(self, mutable: list[object], shared: list[Shared], checksums: Checksums) -> None:
        self._mutable, self._shared = mutable, shared
        self._own_state, self._draws = OwnState(mutable), Draws(mutable)
        self.shared_state = SharedState(shared, checksums, self._changed)
        self._trial, self._has_counted = threading.RLock(), False

    def _depend_on(self, path: str) -> None:
        try:
            self.reads.depend_on(path)
        except OSError as error:
            raise RefusedError(f"depends names {path}, which cannot be read ({error.strerror}). Check it.") from error
        except ChangedError as error:
            raise self._changed(error.args[0]) from None

    def _changed(self, what: str) -> RiffleError:
        return RiffleError(
            f"{what} has changed since {self.name} was handed to riffle, so later results would not match earlier "
            "ones. Undo the change, or start again to use it throughout."
            + " If it is meant to change, pass cache=False."
            * (not self._is_of_stage)
        )

    def _random(self, source: str) -> RefusedError:
        return RefusedError(
            f"{self.name} draws on {source}, so its results would depend on the order in which rows are read. "
            + (
                "Give each text a generator of its own, as in random.Random(text)."
                if self._is_of_stage
                else "The cache would keep them whatever the seed. Pass cache=False; or give each row a generator of "
                "its own, as in random.Random(index) with with_indices=True."
            )
        )

    def call(self, work: Callable[[], _Result]) -> _Result:
        """Run `work`, which calls the copies."""
        if self._dtype and (now := (torch := sys.modules["torch"]).get_default_dtype()) != self._dtype:
            torch.set_default_dtype(self._dtype)  # A trainer may set its own after the data is ready.
            try:
                return self.call(work)
            finally:
                torch.set_default_dtype(now)
        if not self.is_cached:
            return work()
        if self._differing:  # Not raised on unpickling, where a pool would lose its worker and wait for ever.
            raise RiffleError(
                f"{self._differing} differs between this worker, which loaded it anew, and the process that handed "
                f"{self.name} to riffle, so their results would differ too. If it is set after its import, pass the "
                "value in fn_kwargs. If its file was edited, start the job again."
            )
        try:
            if not self._shared:
                return self.reads.during(work)
            with self.shared_state.call():
                return self.reads.during(work)
        except ChangedError as error:
            raise self._changed(error.args[0]) from None

    def repeatable(
        self,
        compute: Callable[[Sequence[_Item]], list[_Result]],
        items: Sequence[_Item],
        are_same: Callable[[_Result, _Result], bool],
    ) -> list[_Result]:
        """What `compute` gives for the items, by way of `call`. Refuses results that hang on chance or on the order."""
        before = self._draws.positions()
        results = compute(items)
        moved, changed = self._draws.moved_since(before), self._own_state.changed()
        if not (moved or changed or self._has_counted):
            return results
        # Loading a model on first use does both, and so does no harm. Only another try tells.
        with self._trial:
            before = self._draws.positions()
            is_same = all(map(are_same, results, compute(items)))
            if (moving := self._draws.moved_since(before)) and is_same:
                moving -= self._draws.moved_by_others()
            if drawn := moving or (set() if is_same or changed else moved):
                raise self._random(min(drawn))
            # What one call counted may show only in the next.
            has_counted, self._has_counted = self._has_counted, bool(changed) and self._own_state.is_plain(changed)
            if is_same and (self._has_counted or (has_counted and not changed)):
                is_same = all(are_same(results[at], again) for at, again in self._from_other_states(compute, items))
            if not is_same:
                raise RefusedError(
                    f"{self.name} keeps state, and its result for a row depends on the rows that it saw before. riffle "
                    "computes rows in any order, in many processes. Build the state beforehand"
                    + (
                        "."
                        if self._is_of_stage
                        else "; in a map, use with_indices=True; for a filter, pass cache=False for one pass in order."
                    )
                )
            self._own_state.note_trial(changed)
        return results

    def _from_other_states(
        self, compute: Callable[[Sequence[_Item]], list[_Result]], items: Sequence[_Item]
    ) -> list[tuple[int, _Result]]:
        """Each with its item's place: from the first state in reverse order, and the first item at other counts."""
        state, saved = self._own_state, self._own_state.save()
        try:
            state.reset()
            found = list(enumerate(compute(items[::-1])[::-1]))
            if self._has_counted:
                state.reset()
                compute(items[:1])
                found += [(0, compute(items[:1])[0]) for _ in state.at_other_counts()]
            return found
        finally:
            state.reset(saved)

    def __getstate__(self) -> dict[str, Any]:
        from riffle.functions.pickling import dumps

        extras = [*self._mutable, *(one.value for one in self._shared), *(value for value, _ in self._places)]
        return {
            **{
                name: getattr(self, name)
                for name in ("name", "is_cached", "parts", "datasets", "_names", "_libraries", "_dtype")
            },
            "reads": self.reads.for_another_process(self._names),
            "pickled": dumps((self.copies, self._imports, list(self._imports.modules.values())), self._places, extras),
            "counts": (len(self._mutable), [(one.name, one.attributes) for one in self._shared]),
            "places": [place for _, place in self._places],
            "expected": self._expected_of_imports(),
        }

    def _expected_of_imports(self) -> Parts:
        """Of the shared classes that the worker will import for itself."""
        self.shared_state.check()
        parts = SharedState(list(filter(_is_imported, self._shared)), {}, self._changed).expected
        return {name: part for name, part in parts.items() if name not in self.shared_state.own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from riffle.functions.pickling import loads

        pickled, (mutable, shared), places, expected = map(state.pop, ("pickled", "counts", "places", "expected"))
        vars(self).update(state, _originals=[], _is_of_stage=False)
        loaded, differing = [], []
        try:  # An object may load its file again when it is unpickled.
            self.reads.for_another_process(os.environ).during(lambda: loaded.append(loads(pickled)))
        except ChangedError as error:
            differing.append(error.args[0])
        (self.copies, self._imports, _), extras = loaded[0]
        values, placed = extras[mutable:], extras[mutable + len(shared) :]
        kept = [Shared(n, value, read) for (n, read), value in zip(shared, values, strict=False) if value is not None]
        self._places = list(zip(placed, places, strict=True))
        self._watch([one for one in extras[:mutable] if one is not None], kept, {})
        here = SharedState(list(filter(_is_imported, kept)), {}, self._changed).expected
        differing += [name for name, part in expected.items() if here.get(name) != part]
        differing += [f"library {top}" for top, version in self._libraries.items() if library_version(top) != version]
        self._differing = differing[0] if differing else None


def _is_imported(shared: Shared) -> bool:
    return is_importable(shared.value) and shared.value.__module__ not in ("__main__", "__mp_main__")
