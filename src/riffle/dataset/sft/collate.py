"""Pad rows into a batch of tensors."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from riffle.dataset.sft.labels import IGNORED, NoLabelsWarning
from riffle.dataset.sft.tokens import require_tokenizer
from riffle.errors import RiffleError


@dataclass(frozen=True)
class Collate:
    pad_id: int

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        import torch

        for row in rows:
            if "input_ids" not in row or "labels" not in row or len(row["input_ids"]) != len(row["labels"]):
                raise RiffleError(
                    f"A row needs input_ids and as many labels, but one has the columns {list(row)}. "
                    "Map the dataset with riffle.sft.chat or riffle.sft.completion first."
                )
        shape = len(rows), max((len(row["input_ids"]) for row in rows), default=0)
        padding = {"input_ids": self.pad_id, "attention_mask": 0, "labels": IGNORED}
        batch = {name: np.full(shape, value, np.int64) for name, value in padding.items()}
        for number, row in enumerate(rows):
            length = len(row["input_ids"])
            for name, column in batch.items():
                column[number, :length] = row.get(name, 1)
        # Rows from the cache never pass through the function that would have reported them.
        if empty := int((batch["labels"] == IGNORED).all(axis=1).sum()):
            warnings.warn(
                f"{empty} of the {len(rows)} rows in a batch have no labels. Raise max_length, or filter them out.",
                NoLabelsWarning,
                stacklevel=2,
            )
        return {name: torch.from_numpy(column) for name, column in batch.items()}


def collate(tokenizer: Any) -> Collate:
    """A `collate_fn` that pads on the right and leaves other columns out.

    Padding is masked by its position, so EOS is trained on even where it is the pad token too.
    """
    require_tokenizer(tokenizer)
    candidates = tokenizer.pad_token_id, tokenizer.eos_token_id
    # Any id will do, as it is masked. SentencePiece gives -1 for a token that it lacks.
    return Collate(next((token for token in candidates if token is not None and token >= 0), 0))
