"""Stop a step that rewrites `text` in a row whose chat or fields would reach the trainer unchanged."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from riffle.engine.steps import RowStep
from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.formats.columns import fields
from riffle.formats.columns.chats import USUAL_COLUMNS, is_chat
from riffle.formats.columns.names import holders
from riffle.keys import Names, as_names

_OF_PREFERENCES = ("chosen", "rejected")


def require_whole_rewrite(source: str, text_field: Names, step: RowStep, before: Batch, after: Batch) -> None:
    """`before` has the rows that the step met, and `after` those that it kept."""
    if "text" not in step.adds or step.rewrites_any or step.replaces_all:
        return
    # A single field that is no chat has become `text`.
    joined = () if isinstance(text_field, str) else text_field
    named = [prefix + name for name in as_names(text_field) for prefix in ("", "input_")]
    names = [name for name in (*named, *USUAL_COLUMNS, *_OF_PREFERENCES) if _is_beside_text(name, after.rows.schema)]
    if not names:
        return
    old = before.texts.take(before.places["index"].searchsorted(after.places["index"]))
    changed = after.take(np.flatnonzero(pc.not_equal(old, after.texts).to_numpy(zero_copy_only=False)))
    if left := _left_behind(changed, names, joined) if len(changed) else None:
        raise RefusedError(
            f"The step {step.name!r} rewrites `text`, but the source {source!r} has the same words in {left!r}, which "
            "would be trained on unchanged. Rewrite that field with a `map` after riffle.load, let the source pass "
            'the step with `only`, or keep the text alone with an earlier `select` of { text = "text" }.'
        )


def _is_beside_text(name: str, schema: pa.Schema) -> bool:
    return "text" not in holders(name.lower()) and fields.has_field(schema, name)


def _left_behind(batch: Batch, names: Sequence[str], joined: Sequence[str]) -> str | None:
    for name in names:
        is_joined = name in joined or name.removeprefix("input_") in joined
        if any(value if is_joined else is_chat(value) for value in fields.values(batch, name)):
            return name
    return None
