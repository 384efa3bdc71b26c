"""What stands behind a `Dataset`: a tree of row providers, each indexable from zero."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from riffle import permutation
from riffle.dataset.cache.values import Segment
from riffle.functions.fingerprint import Parts
from riffle.functions.frozen import Frozen
from riffle.storage.identity import hash_value

Row = dict[str, Any]


@dataclass(frozen=True)
class SourceRow:
    """A row of a source that went into another row."""

    rows: "Rows"
    index: int
    mixed_as: tuple[str, ...] = ()
    """Its source's name in each mixture on the way, the last mixture first."""
    parts: tuple[int, ...] = ()
    """Which of the rows that each `flat_map` made."""
    span: tuple[int, int] | None = None
    """Which of its tokens."""


class Rows(ABC):
    cache_root: Path
    """Where the results of functions applied to these rows are kept."""
    workers: int | None = None
    """For a pass through these rows, if the user has said."""
    joins_tokens = False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get(self, indices: Sequence[int]) -> list[Row]:
        """New objects each time. The indices are in range."""

    @abstractmethod
    def parts(self) -> Parts:
        """All that decides what becomes of a row of a segment."""

    @abstractmethod
    def segments(self) -> list[Segment]:
        """The data that these rows come from, row for row."""

    @abstractmethod
    def title(self) -> str:
        """How they came about. It must not need any row, or the length."""

    def origins(self, index: int) -> list[SourceRow]:
        return [SourceRow(self, index)]

    def name_row(self, index: int) -> str:
        """Where a user can find the row, or the start of it."""
        origin = self.origins(index)[0]
        return origin.rows.name_row(origin.index)

    def place(self, index: int) -> dict[str, Any]:
        """Of a source's row, as `Dataset.origin` shows it."""
        return {"row": index}

    def stage_ends(self) -> list[int]:
        """Where the stages of a mixture end. Rows that are in no stages are one."""
        return [len(self)]

    def indexed_lengths(self) -> NDArray[np.uint32] | None:
        """The tokens of each row, if no row need be read for them."""
        return None

    def parents(self) -> Sequence["Rows"]:
        return ()

    def own_functions(self) -> list[Frozen]:
        return []

    def functions(self) -> list[Frozen]:
        """All that have a say in these rows."""
        return list(dict.fromkeys(function for rows in self.tree() for function in rows.own_functions()))

    def is_steady(self) -> bool:
        """Whether a row is the same at each read, so that what is made from it may be cached."""
        return all(f.is_cached for f in self.own_functions()) and all(rows.is_steady() for rows in self.parents())

    def identity(self) -> str:
        return hash_value([self.parts(), [(segment.identity, segment.rows) for segment in self.segments()]])

    def tree(self) -> Iterator["Rows"]:
        """These and all below them, the sources first."""
        for parent in self.parents():
            yield from parent.tree()
        yield self

    def summary(self) -> str:
        return f"Dataset({self.title()})"

    def known_columns(self) -> list[str] | None:
        """None where only a row can tell."""
        return None

    def inherited_columns(self) -> list[str]:
        """Those that are known without a row."""
        return list(dict.fromkeys(name for rows in self.parents() for name in rows.inherited_columns()))

    def column_names(self) -> list[str]:
        known = self.known_columns()
        return known if known is not None else self.columns_judged_by(0) if len(self) else self.inherited_columns()

    def columns_judged_by(self, index: int) -> list[str]:
        """Those of that row, and those that other rows bring from their source."""
        return self.known_columns() or list(self.get([index])[0])

    def stored_features(self) -> dict[str, Any]:
        """The types, as `datasets` has them, that the sources store with their columns."""
        return {name: kind for rows in self.parents()[::-1] for name, kind in rows.stored_features().items()}

    def repeats_rows(self) -> bool:
        """Whether a blend has made copies of rows, here and not only in a parent."""
        return False

    def distinct_rows(self) -> int:
        """The length before a last `repeat`."""
        return len(self)


class Derived(Rows):
    """One row for each of its parent's."""

    def __init__(self, parent: Rows) -> None:
        self._parent, self.cache_root = parent, parent.cache_root

    def __len__(self) -> int:
        return len(self._parent)

    def parents(self) -> Sequence[Rows]:
        return (self._parent,)

    def segments(self) -> list[Segment]:
        return self._parent.segments()

    def origins(self, index: int) -> list[SourceRow]:
        return self._parent.origins(index)

    def stage_ends(self) -> list[int]:
        return self._parent.stage_ends()


class Route(NamedTuple):
    """Of some rows that were asked for, those at `positions` are the parent's at `indices`."""

    parent: Rows
    positions: NDArray[np.int64]
    indices: NDArray[np.int64]


class RowView(Rows):
    """Rows of its parents, unchanged, in an order that does not depend on how they are mapped later."""

    @abstractmethod
    def over(self, parents: Sequence[Rows]) -> "RowView":
        """The same view of other parents of the same lengths."""

    @abstractmethod
    def routes(self, indices: NDArray[np.int64]) -> list[Route]: ...

    @abstractmethod
    def order_identity(self) -> object: ...

    def parts(self) -> Parts:
        return {"the steps before": hash_value([function.parts for function in self.functions()])}

    def segments(self) -> list[Segment]:
        identity = [permutation.VERSION, self.order_identity(), [parent.identity() for parent in self.parents()]]
        return [Segment(hash_value(identity), len(self), self.title())]

    def known_columns(self) -> list[str] | None:
        known = [parent.known_columns() for parent in self.parents()]
        return None if None in known else list(dict.fromkeys(name for names in known for name in names or ()))


class Joined(RowView):
    """Its parents, end to end."""

    def __init__(self, parents: Sequence[Rows]) -> None:
        self._parents, self.cache_root = parents, parents[0].cache_root

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate(map(len, self._parents), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, indices: Sequence[int]) -> list[tuple[int, int]]:
        """For each, its parent's number and its index there."""
        starts = self._starts
        return [(parent := bisect_right(starts, at) - 1, at - starts[parent]) for at in indices]

    def _located(self, indices: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The same, for many."""
        starts = np.array(self._starts)
        return (parents := starts.searchsorted(indices, "right") - 1), indices - starts[parents]

    def get(self, indices: Sequence[int]) -> list[Row]:
        located = self._locate(indices)
        wanted: dict[int, list[int]] = {}
        for parent, index in located:
            wanted.setdefault(parent, []).append(index)
        rows = {parent: iter(self._parents[parent].get(own)) for parent, own in wanted.items()}
        return [next(rows[parent]) for parent, _ in located]

    def routes(self, indices: NDArray[np.int64]) -> list[Route]:
        parents, own = self._located(indices)
        return [Route(self._parents[parent], positions, own[positions]) for parent, positions in grouped(parents)]

    def stage_ends(self) -> list[int]:
        """A part that has stages keeps them, apart from the rows around it."""
        own = ((start, parent.stage_ends()) for start, parent in zip(self._starts, self._parents, strict=False))
        return sorted({start + end for start, ends in own if len(ends) > 1 for end in (0, *ends)} - {0} | {len(self)})

    def order_identity(self) -> object:
        return "joined"

    def title(self) -> str:
        more = len(self._parents) - 1
        return f"concatenate({self._parents[0].title()}{f' and {more:,} more' * bool(more)})"

    def origins(self, index: int) -> list[SourceRow]:
        ((parent, own),) = self._locate([index])
        return self._parents[parent].origins(own)

    def columns_judged_by(self, index: int) -> list[str]:
        return list(dict.fromkeys(name for parent in self._parents for name in parent.column_names()))

    def parents(self) -> Sequence[Rows]:
        return self._parents

    def over(self, parents: Sequence[Rows]) -> "Joined":
        return Joined(parents)


def grouped(values: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.int64]]]:
    """Each value, with the places that have it."""
    order = np.argsort(values, kind="stable")
    rising = values[order]
    for start, end in pairwise([0, *(np.flatnonzero(rising[1:] != rising[:-1]) + 1).tolist(), len(values)]):
        yield from [(int(rising[start]), order[start:end])] if start < end else ()


def below_views(rows: Rows, derive: Callable[[Rows], Rows]) -> Rows:
    """Derive from the sources and not from a view of them, so that results survive a reordering."""
    done: dict[int, Rows] = {}

    def apply(rows: Rows) -> Rows:
        if id(rows) not in done:
            done[id(rows)] = rows.over(list(map(apply, rows.parents()))) if isinstance(rows, RowView) else derive(rows)
        return done[id(rows)]

    return apply(rows)


def leaves(rows: Rows) -> list[Rows]:
    """What lies below the views."""
    return [leaf for parent in rows.parents() for leaf in leaves(parent)] if isinstance(rows, RowView) else [rows]


def after(parent: Rows, operation: str, parts: Parts) -> Parts:
    """The parent's parts, and those of one more operation under a name of its own."""
    earlier = parent.parts()
    number = len({name.partition(":")[0] for name in earlier if name.startswith(f"{operation} ") and ":" in name}) + 1
    return {**earlier, **{f"{operation} {number}: {name}": part for name, part in parts.items()}}


def as_columns(rows: list[Row], known: Sequence[str] = ()) -> dict[str, list[Any]]:
    names = dict.fromkeys([*(name for row in rows for name in row), *known])
    return {name: [row.get(name) for row in rows] for name in names}
