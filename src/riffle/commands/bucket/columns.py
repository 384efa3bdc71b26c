"""The choice of columns that `bucket` keeps."""

import json
from collections.abc import Collection, Sequence

import pyarrow as pa

from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.formats.columns import fields
from riffle.formats.columns.schema import is_json

Selection = str | tuple[str, ...]
""""all", "training", or names."""

TRAINING_SCORES = ("fineweb_edu_classifier_score", "fasttext_eli5_score", "fasttext_preselect_score")

# The schema that pretraining-data-toolkit hands to trainers, up to its bucket columns.
_TRAINING = {
    "text": pa.string(),
    "subset": pa.string(),
    "FormatClassifier": pa.int64(),
    "TopicClassifier": pa.int64(),
    **dict.fromkeys(TRAINING_SCORES, pa.float64()),
    "jais_token_count": pa.int64(),
    "meta.token_count": pa.int64(),
    "meta.lang": pa.string(),
    "meta.lang_score": pa.float64(),
}


def parse_selection(columns: str | Sequence[str]) -> Selection:
    if isinstance(columns, str) and columns in ("all", "training"):
        return columns
    names = [name.strip() for name in columns.split(",")] if isinstance(columns, str) else list(columns)
    if not names or not all(names):
        raise RefusedError(f"--columns must be all, training or names with commas between, not {columns!r}.")
    return tuple(dict.fromkeys(names))


def check_selection(selection: Selection, present: Collection[str]) -> None:
    unknown = [] if isinstance(selection, str) else [name for name in selection if name not in present]
    if unknown:
        raise RefusedError(
            f"--columns names {unknown[0]!r}, which no input file has. They have {fields.list_names(list(present))}."
        )


def select(batch: Batch, selection: Selection, added: Collection[str]) -> pa.RecordBatch:
    rows = batch.rows
    if selection == "all":
        return rows
    if selection == "training":
        return pa.RecordBatch.from_pydict({name: _training_column(batch, name) for name in _TRAINING})
    # Naming a column that `bucket` adds asks for the new one.
    return rows.select([name for name in selection if name in rows.schema.names and name not in added])


def _training_column(batch: Batch, name: str) -> pa.Array:
    if name == "text":  # Nulls in its place would drop every document without a word.
        return fields.texts(batch, name).cast(pa.string())
    field = batch.rows.schema.field(name) if name in batch.rows.schema.names else None
    if name in ("subset", "meta.lang") and field and (is_json(field) or pa.types.is_nested(field.type)):
        column = _spelled(field, batch.rows.column(name))
    else:
        column = fields.cast(batch, name, _TRAINING[name])
    return column.fill_null("unknown") if name == "subset" else column


def _spelled(field: pa.Field, column: pa.Array) -> pa.Array:
    """Strings as they are, and other values as JSON. Corpora give a language as a string here and a list there."""
    from riffle.formats.jsonl.encode import encode_values  # Loads numba, which other columns do not need.

    texts = encode_values(field, column).to_pylist()
    return pa.array([json.loads(text) if text and text.startswith('"') else text for text in texts], pa.string())
