"""Find the documents in a packed row, and lay them out so that a model keeps them apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.dataset.sft.labels import IGNORED
from riffle.errors import RiffleError

Row = Mapping[str, Any]
Integers = NDArray[np.int64]

_REPACK = "Pack the rows after the last step that changes their tokens."


@dataclass(frozen=True)
class Documents:
    """The tokens of one row, less its padding."""

    ids: Integers
    labels: Integers | None
    lengths: Integers

    @property
    def ends(self) -> Integers:
        return np.cumsum(self.lengths)

    def following(self) -> Integers:
        """Each token's successor in its document."""
        following = np.roll(self.ids, -1)
        following[self.ends - 1] = IGNORED
        return following

    def targets(self, shifted: bool) -> Integers:
        if shifted:
            return self.following() if self.labels is None else self.labels
        targets = (self.ids if self.labels is None else self.labels).copy()
        # Or the last token of the document before would be trained to predict it.
        targets[self.ends - self.lengths] = IGNORED
        return targets


def has(row: Row, column: str) -> bool:
    """A concatenation fills the columns that a row lacks with None."""
    return row.get(column) is not None


def is_packed(row: Row) -> bool:
    if not has(row, "input_ids"):
        return False
    if has(row, "seq_lengths") or _is_numbered(row):
        return True
    if not has(row, "position_ids"):
        return False
    if not (has(row, "attention_mask") and has(row, "labels")):
        return True
    # Some tokenizers give positions beside the mask, for a single document.
    return bool((np.diff(per_token(row, "position_ids")[unpadded(row)]) <= 0).any())


def _is_numbered(row: Row) -> bool:
    """Whether its attention_mask numbers the documents, as 1, 1, 2, 2."""
    return has(row, "attention_mask") and bool(np.asarray(row["attention_mask"]).max(initial=0) > 1)


def read_documents(row: Row) -> Documents:
    ids, kept = per_token(row, "input_ids"), unpadded(row)
    labels = per_token(row, "labels")[kept] if has(row, "labels") else None
    return Documents(ids[kept], labels, _lengths(row, kept))


def per_token(row: Row, column: str, kind: type | None = np.int64) -> NDArray[Any]:
    try:
        values, tokens = np.asarray(row[column]), len(row["input_ids"])
    except (TypeError, ValueError):
        values, tokens = np.asarray(None), 0
    if values.dtype.kind not in "biuf" or (column == "input_ids" and values.ndim != 1):
        raise RiffleError(f"A row's {column} must be one flat list of numbers, with no None in it. Mend that with map.")
    if values.shape != (tokens,):
        raise RiffleError(f"A row has {tokens} input_ids, but {column} of the shape {values.shape}. {_REPACK}")
    return values if kind is None else values.astype(kind, copy=False)


def unpadded(row: Row) -> NDArray[np.bool_]:
    if has(row, "attention_mask"):
        return np.asarray(per_token(row, "attention_mask") != 0)
    return np.ones(len(row["input_ids"]), bool)


def _lengths(row: Row, kept: NDArray[np.bool_]) -> Integers:
    lengths = np.array([np.count_nonzero(kept)], np.int64)
    if _is_numbered(row):
        numbers = per_token(row, "attention_mask")[kept]
        lengths = np.diff(np.flatnonzero(np.diff(numbers)) + 1, prepend=0, append=len(numbers))
    elif has(row, "position_ids") and is_packed(row) and kept.any():
        lengths = _from_positions(per_token(row, "position_ids")[kept])
    if not has(row, "seq_lengths"):
        return lengths[lengths > 0]
    stated = _from_seq_lengths(np.asarray(row["seq_lengths"], np.int64), kept)
    if len(lengths) > 1 and not np.array_equal(lengths, stated):
        raise RiffleError(
            f"A row has the seq_lengths {stated}, but its position_ids give {lengths}. Remove the column that is wrong."
        )
    return stated


def _from_positions(positions: Integers) -> Integers:
    # The first document may go on from the row before, so it can start at any position.
    starts = np.flatnonzero(np.diff(positions) != 1) + 1
    if len(wrong := starts[positions[starts] != positions.min()]):
        raise RiffleError(
            f"A packed row's position_ids go from {positions[wrong[0] - 1]} to {positions[wrong[0]]}. "
            "They must count up by one, and start again with each document."
        )
    return np.diff(starts, prepend=0, append=len(positions))


def _from_seq_lengths(lengths: Integers, kept: NDArray[np.bool_]) -> Integers:
    if lengths.ndim != 1 or (lengths < 0).any() or lengths.sum() not in (len(kept), kept.sum()):
        raise RiffleError(f"A row has {kept.sum()} tokens, which its seq_lengths {lengths} do not add up to. {_REPACK}")
    if lengths.sum() > kept.sum():  # They count the padding too.
        lengths = np.bincount(np.repeat(np.arange(len(lengths)), lengths)[kept])
    return lengths[lengths > 0]


def are_shifted(rows: Sequence[Documents]) -> bool:
    """Whether each label is the next token, and some label is not its own token.

    A run of one token fits both readings. If a batch trains on nothing else, it counts as not shifted: that may cost
    a document one label, where the other mistake would train across documents.
    """
    differs = False
    for row in rows:
        if row.labels is not None:
            trained, following = row.labels != IGNORED, row.following()
            if (trained & (following != IGNORED) & (row.labels != following)).any():
                return False
            differs |= bool((trained & (row.labels != row.ids)).any())
    return differs


def lay_out(rows: Sequence[Documents], targets: Sequence[Integers], pad_id: int, flatten: bool) -> dict[str, Any]:
    """The arguments of a model's `forward`."""
    import torch

    width = max((len(row.ids) for row in rows), default=0)
    nothing = np.empty(0, np.int64)
    ids, labels, pieces = [nothing], [nothing], [nothing]
    for row, target in zip(rows, targets, strict=True):
        padding = 0 if flatten else width - len(row.ids)
        ids += [row.ids, np.full(padding, pad_id)]
        labels += [target, np.full(padding, IGNORED)]
        pieces += [row.lengths, np.array([padding]) if padding else nothing]
    lengths = np.concatenate(pieces)
    edges = np.concatenate([[0], np.cumsum(lengths)])
    columns = {
        "input_ids": np.concatenate(ids),
        "labels": np.concatenate(labels),
        "position_ids": np.arange(edges[-1]) - np.repeat(edges[:-1], lengths),
        # Also without flatten: convolutions then keep to a document or raise, where they would cross it in silence.
        "seq_idx": np.repeat(np.arange(len(lengths), dtype=np.int32), lengths),
    }
    shape = (1, edges[-1]) if flatten else (len(rows), width)
    cumulative, longest = torch.from_numpy(edges.astype(np.int32)), int(lengths.max(initial=0))
    return {
        **{name: torch.from_numpy(column.reshape(shape)) for name, column in columns.items()},
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": longest,
        "max_length_k": longest,
        # transformers finds the documents in position_ids only if it has neither a cache nor an attention_mask.
        "use_cache": False,
    }
