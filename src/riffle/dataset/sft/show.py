"""Print what a row trains on."""

from collections.abc import Mapping
from itertools import groupby
from operator import itemgetter
from typing import Any

from riffle.dataset.sft.labels import IGNORED
from riffle.dataset.sft.tokens import decode
from riffle.errors import RefusedError


def show(row: Mapping[str, Any], tokenizer: Any) -> None:
    """Print a line for each run of trained or ignored tokens, with their number and their text."""
    if "input_ids" not in row or "labels" not in row:
        raise RefusedError(f"show needs a row with input_ids and labels, not one with {list(row)}. Map it first.")
    ids, labels = list(map(int, row["input_ids"])), list(map(int, row["labels"]))
    if any(label not in (IGNORED, token) for token, label in zip(ids, labels, strict=True)):
        # They are shifted: each label is the next token, and the last one is not among the ids.
        ids, labels = ids + [label for label in labels[-1:] if label != IGNORED], [IGNORED, *labels]
    is_trained = [label != IGNORED for label in labels]
    for trained, run in groupby(zip(is_trained, ids, strict=False), key=itemgetter(0)):
        tokens = [token for _, token in run]
        # `repr` shows the white space at the edges, and keeps escape codes in the data from acting.
        print(f"{'trained' if trained else 'ignored'} {len(tokens):5}  {decode(tokenizer, tokens)!r}")
    if not any(is_trained):
        print("This row has no labels.")
