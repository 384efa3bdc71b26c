"""Views that reorder, select or repeat. Each order is a function of the seed and the index."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np
import xxhash
from numpy.typing import NDArray

from riffle import permutation
from riffle.dataset.cache.entry import Parts
from riffle.dataset.rows import Row, Rows, View, after
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed


class Order(ABC):
    """It is tied to the rows that it was made for, and asks for their length only when it must."""

    operation: str

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def indices(self, positions: Sequence[int]) -> list[int]: ...

    @abstractmethod
    def parts(self) -> Parts: ...

    def title(self) -> str:
        return f"{self.operation}({', '.join(self.parts().values())})"


class Ordered(View):
    def __init__(self, parent: Rows, order: Order) -> None:
        self._parent, self._order, self.cache_root = parent, order, parent.cache_root

    def __len__(self) -> int:
        return len(self._order)

    def get(self, indices: Sequence[int]) -> list[Row]:
        return self._parent.get(self._order.indices(indices))

    def parts(self) -> Parts:
        return after(self._parent, self._order.operation, {**self._order.parts(), "order": f"v{permutation.VERSION}"})

    def title(self) -> str:
        return f"{self._parent.title()}.{self._order.title()}"

    def name_row(self, index: int) -> str:
        return self._parent.name_row(self._order.indices([index])[0])

    def columns_judged_by(self, index: int) -> list[str]:
        return self._parent.columns_judged_by(self._order.indices([index])[0])

    def parents(self) -> Sequence[Rows]:
        return (self._parent,)

    def over(self, parents: Sequence[Rows]) -> "Ordered":
        return Ordered(parents[0], self._order)

    def distinct_rows(self) -> int:
        return len(self._parent if isinstance(self._order, Repeated) else self)


class Shuffled(Order):
    operation = "shuffle"

    def __init__(self, rows: Rows, seed: int) -> None:
        self._rows, self._seed = rows, seed

    @cached_property
    def _permutation(self) -> Permutation:
        return Permutation(len(self._rows), derived_seed("shuffle", self._seed))

    def __len__(self) -> int:
        return len(self._rows)

    def indices(self, positions: Sequence[int]) -> list[int]:
        return self._permutation.position_list(positions)

    def parts(self) -> Parts:
        return {"seed": str(self._seed)}


class Selected(Order):
    operation = "select"

    def __init__(self, indices: range | NDArray[np.int64]) -> None:
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    def indices(self, positions: Sequence[int]) -> list[int]:
        return [int(self._indices[position]) for position in positions]

    def parts(self) -> Parts:
        chosen = self._indices
        return {"indices": repr(chosen) if isinstance(chosen, range) else xxhash.xxh3_128_hexdigest(chosen.tobytes())}

    def title(self) -> str:
        return f"select({len(self):,} rows)"


class Shard(Order):
    """Contiguous. The first shards get one row more where they cannot be equal, as in `datasets`."""

    operation = "shard"

    def __init__(self, rows: Rows, count: int, index: int) -> None:
        self._rows, self._count, self._index = rows, count, index

    @cached_property
    def _range(self) -> range:
        each, extra = divmod(len(self._rows), self._count)
        return range(*(each * index + min(index, extra) for index in (self._index, self._index + 1)))

    def __len__(self) -> int:
        return len(self._range)

    def indices(self, positions: Sequence[int]) -> list[int]:
        return [self._range[position] for position in positions]

    def parts(self) -> Parts:
        return {"shards": str(self._count), "index": str(self._index)}


class Repeated(Order):
    """Whole passes in order, then a seeded sample without repeats."""

    operation = "repeat"

    def __init__(self, rows: Rows, times: Fraction, seed: int) -> None:
        self._rows, self._times, self._seed = rows, times, seed

    @cached_property
    def _sample(self) -> Permutation:
        return Permutation(len(self._rows), derived_seed("repeat", self._seed))

    def __len__(self) -> int:
        return math.floor(self._times * len(self._rows) + Fraction(1, 2))

    def indices(self, positions: Sequence[int]) -> list[int]:
        size = len(self._rows)
        whole = math.floor(self._times) * size
        rest = [position - whole for position in positions if position >= whole]
        sampled = iter(self._sample.position_list(rest) if rest else ())
        return [position % size if position < whole else next(sampled) for position in positions]

    def parts(self) -> Parts:
        return {"times": str(self._times), "seed": str(self._seed)}

    def title(self) -> str:
        return f"repeat({float(self._times):g})"
