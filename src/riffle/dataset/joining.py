"""Take parts of rows of tokens, and join them with their labels, other per-token columns and edges."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.rows import Row
from riffle.dataset.sft.documents import Documents, are_shifted, has, per_token, read_documents, unpadded
from riffle.errors import DataError

_READ_AS_DOCUMENTS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths")


@dataclass(frozen=True)
class Tokens:
    documents: Documents
    others: dict[str, NDArray[Any]]
    """The further columns with a number for each token."""

    @classmethod
    def of(cls, row: Row) -> "Tokens":
        """Without padding. A row that is packed already keeps its edges."""
        if not has(row, "input_ids"):
            raise DataError(
                f"The row has no input_ids, only {', '.join(map(str, row))}. Tokenize it with map first, or load the "
                "folder of token files, such as OUTPUT/tokens"
            )
        documents, others = read_documents(row), {}
        for name, value in row.items():
            if name in _READ_AS_DOCUMENTS or value is None or isinstance(value, str | bytes | dict):
                continue
            if _is_mask(name):  # To leave it out would change what is trained on.
                others[name] = per_token(row, name, None)[unpadded(row)]
            elif (numbers := _numbers(value, len(row["input_ids"]))) is not None:
                others[name] = numbers[unpadded(row)]
        return cls(documents, others)

    def part(self, start: int, end: int) -> "Tokens":
        whole = self.documents
        if end - start == len(whole.ids):
            return self
        lengths = np.diff(whole.ends.clip(start, end), prepend=start)
        labels = None if whole.labels is None else whole.labels[start:end]
        documents = Documents(whole.ids[start:end], labels, lengths[lengths > 0])
        return Tokens(documents, {name: values[start:end] for name, values in self.others.items()})


def count_tokens(row: Row) -> int:
    """It checks the row too, so that the pass finds a bad one before training starts."""
    return len(Tokens.of(row).documents.ids)


def _is_mask(name: object) -> bool:
    return str(name).endswith(("_mask", "_masks"))


def _numbers(value: Any, count: int) -> NDArray[Any] | None:
    try:
        numbers = np.asarray(value) if len(value) == count else None
    except (TypeError, ValueError):
        return None
    return numbers if numbers is not None and numbers.ndim == 1 and numbers.dtype.kind in "biuf" else None


def joined(parts: Sequence[Tokens]) -> Row:
    """As arrays. A part without labels, or without a mask that others have, is trained on whole."""
    documents = [part.documents for part in parts]
    columns = {"input_ids": [own.ids for own in documents]}
    if not all(lacking := [own.labels is None for own in documents]):
        shifted = any(lacking) and are_shifted(documents)
        labels = [(own.following() if shifted else own.ids) if own.labels is None else own.labels for own in documents]
        columns["labels"] = labels
    for name, kind in {name: own.dtype for part in parts for name, own in part.others.items()}.items():
        if _is_mask(name) or all(name in part.others for part in parts):
            columns[name] = [part.others.get(name, np.ones(len(part.documents.ids), kind)) for part in parts]
    lengths = np.concatenate([own.lengths for own in documents]).tolist()
    row = {name: np.concatenate(values) for name, values in columns.items()}
    return row | {"seq_lengths": lengths, "position_ids": position_ids(lengths)}


def position_ids(lengths: list[int]) -> NDArray[np.int64]:
    rising = _rising(max(lengths).bit_length())
    # Several times as fast as numpy's concatenate.
    return np.frombuffer(bytearray().join([rising[:length] for length in lengths]), np.int64)


@lru_cache
def _rising(bits: int) -> memoryview:
    return np.arange(1 << bits, dtype=np.int64).data
