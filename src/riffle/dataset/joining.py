"""The tokens of rows: their per-token columns, the edges of the documents in them, and parts of them joined."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, pairwise
from numbers import Number
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.rows import Row
from riffle.errors import DataError

_OF_THE_LAYOUT = ("attention_mask", "position_ids", "seq_lengths")


@dataclass(frozen=True)
class Tokens:
    columns: dict[str, list[Any]]
    """Those with a value for each token."""
    lengths: list[int]
    """Of its documents."""
    others: frozenset[str] = frozenset()
    """The row's further columns that have a value."""

    @classmethod
    def of(cls, row: Row) -> "Tokens":
        """Without padding. A row that is packed already keeps its edges."""
        ids, mask, lengths = _ids(row), _listed(row.get("attention_mask")), _listed(row.get("seq_lengths"))
        lists = {name: _listed(value) for name, value in row.items() if name != "seq_lengths"}
        columns = {name: own for name, own in lists.items() if own and len(own) == len(ids) and _is_numbers(own)}
        if mask and not all(mask):
            columns = {name: [v for v, real in zip(own, mask, strict=True) if real] for name, own in columns.items()}
        size, positions = count_tokens(row), columns.get("position_ids")
        if not lengths:
            starts = [at for at, (a, b) in enumerate(pairwise(positions or ()), 1) if b != a + 1]
            lengths = [end - start for start, end in pairwise([0, *starts, size])]
        own = {name: values for name, values in columns.items() if name not in _OF_THE_LAYOUT}
        return cls(own, lengths, frozenset(name for name, value in row.items() if value is not None) - own.keys())

    def part(self, start: int, end: int) -> "Tokens":
        edges = [start, *(edge for edge in accumulate(self.lengths) if start < edge < end), end]
        columns = {name: values[start:end] for name, values in self.columns.items()}
        return Tokens(columns, [b - a for a, b in pairwise(edges)], self.others)


def count_tokens(row: Row) -> int:
    """It checks the row too, so that the pass finds a bad one before training starts."""
    size, mask = len(_ids(row)), _listed(row.get("attention_mask"))
    for name in ("labels", "attention_mask", "position_ids"):
        if row.get(name) is not None and len(_listed(row[name])) != size:
            raise DataError(f"The row has {size:,} input_ids, but its {name} is no list of as many. Mend or remove it")
    size -= mask.count(0)
    if (lengths := _listed(row.get("seq_lengths"))) and sum(lengths) != size:
        raise DataError(f"The row has {size:,} tokens, but its seq_lengths add up to {sum(lengths):,}. Mend them")
    return size


def _ids(row: Row) -> list[int]:
    if (given := row.get("input_ids")) is None:
        raise DataError(f"The row has no input_ids, only {', '.join(map(str, row))}. Tokenize it with map first")
    ids = _listed(given)
    if not hasattr(given, "__len__") or len(ids) != len(given) or (ids and not hasattr(ids[0], "__index__")):
        raise DataError("The row's input_ids must be one flat list of integers. Tokenize it without return_tensors")
    return ids


def _listed(value: Any) -> list[Any]:
    """Empty for what is no sequence."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value if isinstance(value, list) else list(value) if isinstance(value, tuple) else []


def _is_numbers(values: list[Any]) -> bool:
    return isinstance(values[0], Number | np.bool_)


def joined(parts: Sequence[Tokens]) -> Row:
    """A part without labels is trained on whole. Columns that are not per token are left out."""
    row = Row()
    for name in dict.fromkeys(name for part in parts for name in part.columns):
        if any(name in part.others for part in parts):  # A list that had a row's length by chance.
            continue
        if name != "labels" and any(name not in part.columns for part in parts):
            raise DataError(
                f"Only some of the rows to be joined have the per-token column {name!r}. Give it to all with map, or "
                "drop it with remove_columns."
            )
        row[name] = []
        for part in parts:
            row[name] += part.columns.get(name, part.columns["input_ids"])
    lengths = [length for part in parts for length in part.lengths]
    return row | {"seq_lengths": lengths, "position_ids": position_ids(lengths).tolist()}


def position_ids(lengths: list[int]) -> NDArray[np.int64]:
    rising = _rising(max(lengths).bit_length())
    return np.concatenate([rising[:length] for length in lengths])


@lru_cache
def _rising(bits: int) -> NDArray[np.int64]:
    return np.arange(1 << bits, dtype=np.int64)
