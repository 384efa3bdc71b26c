"""Make a batch of tensors from rows, packed or not."""

import sys
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from riffle.dataset.sft.documents import Integers, Row, are_shifted, has, is_packed, lay_out, read_documents
from riffle.dataset.sft.labels import IGNORED, NoLabelsWarning
from riffle.dataset.sft.leaks import objection_to
from riffle.dataset.sft.tokens import require_tokenizer
from riffle.errors import RefusedError, RiffleError


@dataclass(frozen=True)
class Collate:
    pad_id: int
    flatten: bool
    shift_labels: bool | None
    objection: str | None
    """Why the model must not get packed rows. Only a batch shows whether the rows are packed."""

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        packed = [is_packed(row) for row in rows]
        if not any(packed) and any(map(is_packed, _rows_before_trainer())):
            raise RefusedError(
                self.objection
                or "Trainer removed both seq_lengths and position_ids from packed rows, as the model's forward names "
                "neither, so their documents would see each other. Train on rows that are not packed. Or set "
                "remove_unused_columns=False, and pass model= to collate, which checks that it keeps them apart."
            )
        for row, has_edges in zip(rows, packed, strict=True):
            if not has_edges:
                _require_labels(row)
        if not (self.flatten or any(packed)):
            return self._padded(rows)
        if self.objection:
            raise RefusedError(self.objection)
        documents = [read_documents(row) for row in rows]
        shifted = are_shifted(documents) if self.shift_labels is None else self.shift_labels
        for row in (row for row in rows if not has(row, "labels")):
            if masks := [mask for mask in ("completion_mask", "assistant_masks", "loss_mask") if has(row, mask)]:
                raise RiffleError(
                    f"A packed row has {masks[0]} but no labels. Give it labels, with -100 where that is 0."
                )
            if shifted and self.shift_labels is None:  # A batch of such rows alone would not show the shift.
                raise RefusedError("Some rows have shifted labels, and others none. Pass shift_labels=True to collate.")
        targets = [row.targets(shifted) for row in documents]
        _warn_of_empty(targets, len(rows))
        return lay_out(documents, targets, self.pad_id, self.flatten)

    def _padded(self, rows: Sequence[Row]) -> dict[str, Any]:
        import torch

        shape = len(rows), max((len(row["input_ids"]) for row in rows), default=0)
        padding = {"input_ids": self.pad_id, "attention_mask": 0, "labels": IGNORED}
        batch = {name: np.full(shape, value, np.int64) for name, value in padding.items()}
        for number, row in enumerate(rows):
            length = len(row["input_ids"])
            for name, column in batch.items():
                column[number, :length] = row[name] if has(row, name) else 1
        _warn_of_empty(batch["labels"], len(rows))
        return {name: torch.from_numpy(column) for name, column in batch.items()}


def _rows_before_trainer() -> Sequence[Row]:
    """The rows as the loader read them, if Trainer's wrapper called the collator. Else none.

    A pack without its edges looks like any other row, and the wrapper has no hook, so only the stack can tell.
    """
    caller = sys._getframe(1).f_back
    if caller and caller.f_back and hasattr(caller.f_locals.get("self"), "signature_columns"):
        rows = caller.f_back.f_locals.get("data")
        return [row for row in rows if isinstance(row, dict)] if isinstance(rows, list) else ()
    return ()


def _require_labels(row: Row) -> None:
    if not (has(row, "input_ids") and has(row, "labels") and len(row["input_ids"]) == len(row["labels"])):
        raise RiffleError(
            f"A row needs input_ids and as many labels, but one has the columns {[c for c in row if has(row, c)]}. "
            "Map the dataset with riffle.sft.chat or riffle.sft.completion first. "
            "A window needs no labels, as long as it has its seq_lengths or position_ids."
        )


def _warn_of_empty(labels: Iterable[Integers], rows: int) -> None:
    # Rows from the cache never pass through the function that would have reported them.
    if empty := sum(bool((row == IGNORED).all()) for row in labels):
        warnings.warn(
            f"{empty} of the {rows} rows in a batch have no labels. Raise max_length, or filter them out.",
            NoLabelsWarning,
            stacklevel=3,
        )


def collate(tokenizer: Any, *, model: Any = None, flatten: bool = False, shift_labels: bool | None = None) -> Collate:
    """A `collate_fn` that pads on the right, keeps the documents of packed rows apart, and leaves other columns out.

    Padding is masked by its position, so EOS is trained on even where it is the pad token too. `flatten` joins the
    batch into one row, with no padding. `model` is tried on two tiny documents, and is not kept: if one sees the other,
    `flatten` is refused at once, and packed rows when they come. `shift_labels` says whether the labels of joined
    documents are the next tokens; by default each batch shows that.
    """
    require_tokenizer(tokenizer)
    candidates = tokenizer.pad_token_id, tokenizer.eos_token_id
    # Any id will do, as it is masked. SentencePiece gives -1 for a token that it lacks.
    pad_id = next((token for token in candidates if token is not None and token >= 0), 0)
    objection = None if model is None else objection_to(model, flatten)
    if objection and flatten:
        raise RefusedError(objection)
    return Collate(pad_id, flatten, shift_labels, objection)
