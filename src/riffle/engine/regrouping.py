"""One more level between many spills and their many readers, so that not each reader opens each spill.

The spills are taken in groups, and the keys in parts. A unit copies one part of the keys from one group's spills. A
reader then opens one file of each group. That costs a second copy of the data, so only large corpora get it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

MOST_MEETINGS = 10_000_000
"""Of spills times readers, without regrouping."""


def is_due(spills: int, readers: int) -> bool:
    return bool(spills) and spills * readers > MOST_MEETINGS


def regroups(phase: str) -> bool:
    """Such a phase is named to the user only once it has units, as only terabytes give it any."""
    return "regroup" in phase


def share_of(whole: int, parts: int, number: int) -> range:
    return range(whole * number // parts, whole * (number + 1) // parts)


@dataclass(frozen=True)
class Regrouping:
    """It names the files without a list of them, as each of many thousand units holds it."""

    prefix: str
    spills: int
    groups: int
    keys: int
    parts: int

    @classmethod
    def of(cls, prefix: str, spills: int, groups: int, keys: int, parts: int) -> "Regrouping":
        """With no group or part that is empty."""
        groups, parts = max(1, min(groups, spills)), max(1, min(parts, keys))
        return cls(f"{prefix}-{groups}x{parts}", spills, groups, keys, parts)

    def _name(self, group: int, part: int) -> str:
        return f"{self.prefix}/{part}/{group}.runs"

    def copies(self) -> Iterator[tuple[str, range, range]]:
        """For each unit: the file that it writes, the numbers of the spills that it reads, and its keys."""
        for group in range(self.groups):
            for part in range(self.parts):
                spills, keys = share_of(self.spills, self.groups, group), share_of(self.keys, self.parts, part)
                yield self._name(group, part), spills, keys

    def covering(self, keys: range) -> Iterator[tuple[range, list[str]]]:
        """Each part that has some of those keys: all of its own, and its files in the order of the spills."""
        for part in range(keys.start * self.parts // self.keys, self.parts):
            if (own := share_of(self.keys, self.parts, part)).start >= keys.stop:
                return
            if own.stop > keys.start:
                yield own, [self._name(group, part) for group in range(self.groups)]
