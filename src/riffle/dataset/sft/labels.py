"""From tokens and the ranges to train on to the columns that a model takes."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

from riffle.errors import as_integer

IGNORED = -100
"""The label that PyTorch's cross entropy passes over."""

Span = tuple[int, int]
"""A half-open range, of characters or of tokens."""


class NoLabelsWarning(UserWarning):
    """A row has no token to train on. A batch of only such rows may have a loss of NaN."""


@dataclass(frozen=True)
class Layout:
    max_length: int | None
    shift_labels: bool

    def __post_init__(self) -> None:
        if self.max_length is not None:
            object.__setattr__(self, "max_length", as_integer("max_length", self.max_length, minimum=1))

    def columns(self, ids: list[int], trained: Iterable[Span]) -> dict[str, list[int]]:
        labels = [IGNORED] * len(ids)
        for start, end in trained:
            labels[start:end] = ids[start:end]
        # No position predicts the first token, so its label counts for nothing.
        had_labels = has_labels(labels[1:])
        if self.shift_labels:
            ids, labels = ids[:-1], labels[1:]
        ids, labels = ids[: self.max_length], labels[: self.max_length]
        if not has_labels(labels if self.shift_labels else labels[1:]):
            # The text is the same for every row, so that Python shows it once.
            cause = (
                f"max_length={self.max_length} cuts it off before its answer. Raise max_length, or"
                if had_labels
                else "it has no assistant turn or completion. Check its messages, or"
            )
            warnings.warn(f"A row has no labels: {cause} filter such rows out.", NoLabelsWarning, stacklevel=3)
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}


def has_labels(labels: list[int]) -> bool:
    return labels.count(IGNORED) < len(labels)
