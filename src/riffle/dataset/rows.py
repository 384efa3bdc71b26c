"""What stands behind a `Dataset`: a tree of row providers, each indexable from zero."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from riffle.dataset.cache.entry import Parts

Row = dict[str, Any]


class Rows(ABC):
    cache_root: Path
    """Where the results of functions applied to these rows are kept."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def get(self, indices: Sequence[int]) -> list[Row]:
        """New objects each time. The indices are in range."""

    @abstractmethod
    def parts(self) -> Parts:
        """All that decides these rows and their order."""

    @abstractmethod
    def title(self) -> str:
        """How they came about. It must not need any row, or the length."""

    @abstractmethod
    def name_row(self, index: int) -> str:
        """Where a user can find the row."""

    def summary(self) -> str:
        return f"Dataset({self.title()})"

    def known_columns(self) -> list[str] | None:
        """None where only a row can tell."""
        return None

    def column_names(self) -> list[str]:
        known = self.known_columns()
        return known if known is not None else self.columns_judged_by(0) if len(self) else []

    def columns_judged_by(self, index: int) -> list[str]:
        """Those of that row, and those that other rows bring from their source."""
        return self.known_columns() or list(self.get([index])[0])

    def distinct_rows(self) -> int:
        """The length before a last `repeat`."""
        return len(self)

    def parents(self) -> Sequence["Rows"]:
        return ()


class View(Rows):
    """Rows of its parents, unchanged, in an order that does not depend on how they are mapped later."""

    @abstractmethod
    def over(self, parents: Sequence[Rows]) -> "View":
        """The same view of other parents of the same lengths."""

    def known_columns(self) -> list[str] | None:
        known = [parent.known_columns() for parent in self.parents()]
        return None if None in known else list(dict.fromkeys(name for names in known for name in names or ()))


def after(parent: Rows, operation: str, parts: Parts) -> Parts:
    """The parent's parts, and those of one more operation under a name of its own."""
    earlier = parent.parts()
    number = len({name.partition(":")[0] for name in earlier if name.startswith(f"{operation} ") and ":" in name}) + 1
    return {**earlier, **{f"{operation} {number}: {name}": part for name, part in parts.items()}}
