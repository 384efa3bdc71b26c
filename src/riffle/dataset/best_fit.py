"""Choose which lengths go together in a pack.

A pack is planned as a pattern of lengths, and a pattern serves for many packs. So the time goes with the number of
different lengths, and hardly with the rows.

The packs of a sampler's stored state rest on this, so a change needs a new `VERSION`.
"""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

VERSION = 1

_FEWEST_PATTERNS = 256
_PAIRS_TRIED = 64
_FULL_ENOUGH = 0.999

_Pattern = tuple[list[int], int]
"""The lengths in a pack, and how many such packs there are."""


def best_fit(lengths: NDArray[np.unsignedinteger], size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows in the order of their packs, and how many each pack has. The lengths, from 1 to `size`, come shuffled.

    Fitting by falling length alone fills a pack with rows of one length, and leaves gaps that no row is short enough
    for. So packs take rows as they come, and are closed by one or two that fit exactly. Where that fails to fill them,
    the better of the two ways is taken.
    """
    lengths = lengths.astype(np.min_scalar_type(size))  # numpy sorts 16 bits in linear time.
    fewest = -(-int(lengths.sum(dtype=np.int64)) // size)
    patterns = list(_Stock(lengths).patterns(size, iter(lengths.data), fewest // _FEWEST_PATTERNS + 1))
    if _packs(patterns) * _FULL_ENOUGH > fewest:
        patterns = min(patterns, list(_Stock(lengths).patterns(size, None, len(lengths))), key=_packs)
    places = np.concatenate([np.array(own * copies, lengths.dtype) for own, copies in patterns])
    order = np.empty(len(lengths), np.int64)
    order[np.argsort(places, kind="stable")] = np.argsort(lengths, kind="stable")
    return order, np.repeat([len(own) for own, _ in patterns], [copies for _, copies in patterns])


def _packs(patterns: list[_Pattern]) -> int:
    return sum(copies for _, copies in patterns)


class _Stock:
    """The rows that are not packed yet, by their lengths."""

    def __init__(self, lengths: NDArray[np.unsignedinteger]) -> None:
        present, counts = np.unique(lengths, return_counts=True)
        self._present: list[int] = present.tolist()
        self._left: dict[int, int] = dict(zip(self._present, counts.tolist(), strict=True))
        self._reserve = int(lengths.mean())

    def patterns(self, size: int, drawn: Iterator[int] | None, most_copies: int) -> Iterator[_Pattern]:
        while self._present:
            pattern = [self._take(self._present[-1])]  # The longest are the hardest to place.
            room = size - pattern[0]
            for length in drawn or ():
                if length in self._left:
                    if room - length < self._reserve:
                        break
                    pattern.append(self._take(length))
                    room -= length
            while fitting := bisect_right(self._present, room):
                first = self._first_of_pair(room, fitting) if drawn else None
                pattern.append(self._take(first or self._present[fitting - 1]))
                room -= pattern[-1]
            needed = Counter(pattern)
            more = min(most_copies - 1, *(self._left.get(length, 0) // count for length, count in needed.items()))
            for length, count in needed.items() if more else ():
                self._take(length, count * more)
            yield pattern, more + 1

    def _first_of_pair(self, room: int, fitting: int) -> int | None:
        """Of two rows that fill the room, unless one does."""
        left, middle = self._left, bisect_left(self._present, room / 2)
        for length in () if room in left else self._present[middle : min(middle + _PAIRS_TRIED, fitting)]:
            if left.get(room - length, 0) > (2 * length == room):
                return length
        return None

    def _take(self, length: int, count: int = 1) -> int:
        self._left[length] -= count
        if not self._left[length]:
            del self._left[length], self._present[bisect_left(self._present, length)]
        return length
