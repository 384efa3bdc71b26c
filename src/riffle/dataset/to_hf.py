"""A `datasets.Dataset` whose rows are still computed on access.

Its table has the real column names, but each cell holds only a row number, and a transform puts the value in
its place. So whatever `datasets` does to the table moves the numbers along, and a column that an eager `map`
wrote passes through as it is. The price is 8 bytes a row.
"""

import contextlib
import uuid
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from riffle.errors import RiffleError, import_extra

if TYPE_CHECKING:
    from riffle.dataset.dataset import Dataset

_LAZY_CELL = "riffle row "


class _Lookup:
    def __init__(self, dataset: "Dataset") -> None:
        self._dataset = dataset
        # Random, so that `datasets` never serves a result that it cached for other rows.
        self.identity = uuid.uuid4().hex[:16]
        self.columns = {f"{_LAZY_CELL}{self.identity} {name}": name for name in dataset.column_names}
        """By the name of a cell's one field, which stays right when the column is renamed."""

    def __call__(self, batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
        places = {name: [self._place(cell) for cell in cells] for name, cells in batch.items()}
        numbers = list(dict.fromkeys(place[0] for column in places.values() for place in column if place))
        rows = dict(zip(numbers, self._dataset.__getitems__(numbers), strict=True))
        if unlisted := set().union(*rows.values()).difference(self.columns.values()):
            warnings.warn(
                f"to_hf leaves out the column {min(unlisted)!r}, which the first row lacks. Have the function return "
                "it for every row, if only as None.",
                stacklevel=2,
            )
        return {
            name: [rows[at[0]].get(at[1]) if at else cell for cell, at in zip(cells, places[name], strict=True)]
            for name, cells in batch.items()
        }

    def _place(self, cell: Any) -> tuple[int, str] | None:
        """The row and column that the cell stands for. None if it is a value."""
        if not isinstance(cell, dict) or not any(field.startswith(_LAZY_CELL) for field in cell):
            return None
        (field, number), *others = cell.items()
        if others or field not in self.columns or number is None:
            raise RiffleError(
                "This cell no longer leads to its row. Join and map datasets with riffle first, and call to_hf last."
            )
        return number, self.columns[field]

    def __deepcopy__(self, memo: object) -> "_Lookup":
        return self  # `datasets` copies its format in most methods, and with it would copy the tokenizer.


def to_hf(dataset: "Dataset") -> Any:
    datasets = import_extra("datasets", "datasets", "to_hf")
    _fingerprint_by_identity()
    lookup = _Lookup(dataset)
    numbers = pa.array(np.arange(len(dataset), dtype=np.int64))
    table = pa.table({name: pa.StructArray.from_arrays([numbers], [field]) for field, name in lookup.columns.items()})
    return datasets.Dataset(table, fingerprint=lookup.identity).with_transform(lookup)


def _fingerprint_by_identity() -> None:
    """`datasets` hashes the transform at each `select`. Only its hashing uses this; workers get the whole."""
    with contextlib.suppress(ImportError):  # The module is private. Without it, hashing is merely slow.
        from datasets.utils._dill import pklregister

        pklregister(_Lookup)(lambda pickler, lookup: pickler.save(lookup.identity))
