"""Rows with a function applied on access, and the results cached."""

import os
from collections.abc import Sequence
from typing import Any

from riffle.dataset.cache.codec import are_same
from riffle.dataset.cache.entry import Entry, Parts
from riffle.dataset.cache.row_codec import decode_row, encode_row
from riffle.dataset.cache.store import RowCache
from riffle.dataset.rows import Row, Rows, View, after
from riffle.dataset.step import CHECKED_HITS, Step, annotate, stale_error


def apply_map(rows: Rows, step: Step) -> Rows:
    """The function goes below any view, so that results are keyed by source row and survive a reordering."""
    done: dict[int, Rows] = {}

    def apply(rows: Rows) -> Rows:
        if id(rows) not in done:
            below = isinstance(rows, View) and not step.with_indices
            done[id(rows)] = rows.over(list(map(apply, rows.parents()))) if below else Mapped(rows, step)  # type: ignore[attr-defined]
        return done[id(rows)]

    return apply(rows)


class Mapped(Rows):
    def __init__(self, parent: Rows, step: Step) -> None:
        self._parent, self._step, self.cache_root = parent, step, parent.cache_root
        self._entry = Entry(self.cache_root, "map", self.title(), self.parts()) if step.cache else None
        self._cache: RowCache | None = None
        self._start_counting()

    def _start_counting(self) -> None:
        self._process = os.getpid()
        self.hits = self.misses = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cache": None, "_process": None}

    def __len__(self) -> int:
        return len(self._parent)

    def parents(self) -> Sequence[Rows]:
        return (self._parent,)

    def parts(self) -> Parts:
        return after(self._parent, "map", self._step.parts())

    def title(self) -> str:
        return f"{self._parent.title()}.map({self._step.name})"

    def name_row(self, index: int) -> str:
        return self._parent.name_row(index)

    def columns_judged_by(self, index: int) -> list[str]:
        (given,), (row,) = self._parent.get([index]), self.get([index])
        of_others = (name for name in self._parent.columns_judged_by(index) if name not in given)
        return list(dict.fromkeys([*row, *(name for name in of_others if name not in self._step.removed)]))

    def cache(self) -> RowCache | None:
        """This process's own."""
        if self._process != os.getpid():
            self._start_counting()
            if self._cache:
                self._cache.after_fork()
        if self._cache is None and self._entry:
            self._cache = RowCache(self._entry, len(self))
        return self._cache

    def get(self, indices: Sequence[int]) -> list[Row]:
        cache = self.cache()
        if cache is None:
            self.misses += len(indices)
            return self._step.map(indices, self._parent)
        frames: Sequence[bytes | None] = cache.get(indices) if self._step.is_unchanged() else [None] * len(indices)
        if self.hits < CHECKED_HITS:
            hits = [(index, frame) for index, frame in zip(indices, frames, strict=True) if frame]
            self._check(hits[: CHECKED_HITS - self.hits])
        self.hits += len(frames) - frames.count(None)
        if None not in frames:
            return list(map(decode_row, frames))  # type: ignore[arg-type]
        missing = list(dict.fromkeys(index for index, frame in zip(indices, frames, strict=True) if frame is None))
        computed = self._compute(missing)
        self.misses += len(missing)
        if matches_key(self):
            cache.put(missing, computed)
        # A miss is decoded too, so that a row has the same types whichever way it came.
        fresh = dict(zip(missing, computed, strict=True))
        return [decode_row(frame or fresh[index]) for index, frame in zip(indices, frames, strict=True)]

    def _compute(self, indices: list[int]) -> list[bytes]:
        frames = []
        for index, row in zip(indices, self._step.map(indices, self._parent), strict=True):
            try:
                frames.append(encode_row(row))
            except TypeError as error:
                annotate(error, f"from {self._step.name}, on {self.name_row(index)}")
                raise
        return frames

    def _check(self, hits: list[tuple[int, bytes]]) -> None:
        if hits and self._entry:
            for (index, frame), again in zip(hits, self._compute([index for index, _ in hits]), strict=True):
                if frame != again and not are_same(decode_row(frame), decode_row(again)):
                    raise stale_error(self._step, self.name_row(index), self._entry.short_key)


def matches_key(rows: Rows) -> bool:
    """Whether each function that these rows go through is still as it was when its key was taken."""
    own = rows._step.is_unchanged() if isinstance(rows, Mapped) else True
    return own and all(map(matches_key, rows.parents()))


def outermost_maps(rows: Rows) -> list[Mapped]:
    found = [rows] if isinstance(rows, Mapped) else [m for parent in rows.parents() for m in outermost_maps(parent)]
    return list({id(mapped): mapped for mapped in found}.values())
