"""The table `rows`: a line for each row that was read. Each pass spills those of the rows that end in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle.engine.batch_files import BatchReader, BatchWriter
from riffle.engine.loop import GIVEN
from riffle.engine.steps import Step
from riffle.engine.workspace import Workspace
from riffle.formats.batch import Batch, as_rows, columns_of, named
from riffle.formats.columns.schema import contains_json
from riffle.formats.parquet.write import PartWriter
from riffle.inspect.query import ROWS_VERSION
from riffle.recipe.schemas import SchemaTally, column_types, in_schema
from riffle.steps.mix import TOKENS
from riffle.storage.atomic import PendingFile

_EXCERPT_CHARACTERS = 300
# More, as an address that was cut in two would not be found.
_REDACTED_CHARACTERS = 1000
_TEXT = pa.large_string()
_OWN = {
    **{"source": _TEXT, "file": _TEXT, "row": pa.int64(), "dropped_by": _TEXT, "reason": _TEXT, "detail": _TEXT},
    **{"bytes": pa.int64(), "excerpt": _TEXT, "url": _TEXT, "copies": pa.int64()},
}


def _name_in_rows(column: str) -> str:
    return f"step_{column}" if column.lower() in _OWN else column


def _beginnings(texts: pa.Array, characters: int) -> pa.Array:
    from riffle.recipe.beginnings import beginnings  # Loads numba.

    return beginnings(texts, characters)


def warm_up_fates() -> None:
    _beginnings(pa.array([""], _TEXT), 0)


class FateWriter:
    def __init__(self, file: PendingFile, redacting: Sequence[Step]) -> None:
        self._writer, self.schemas, self._redacting = BatchWriter(file), SchemaTally(), redacting

    def drop(self, batch: Batch, steps: pa.Array, reasons: pa.Array, details: pa.Array | None) -> None:
        texts = batch.texts
        for step in self._redacting:
            texts = step.redacted(_beginnings(texts, _REDACTED_CHARACTERS))
        self._write(batch, texts, dropped_by=steps, reason=reasons, detail=details, copies=pa.repeat(0, len(batch)))

    def keep(self, batch: Batch) -> None:
        self._write(batch, batch.texts)

    def _write(self, batch: Batch, shown: pa.Array, **own: pa.Array | None) -> None:
        excerpts = _beginnings(shown, _EXCERPT_CHARACTERS)
        own |= {"row": pa.array(batch.places["record"]), "bytes": pc.binary_length(batch.texts), "excerpt": excerpts}
        found = {name: own[name] if name in own else batch.mark(name) for name in _OWN}
        for step in self._redacting if found["url"] is not None and found["url"].null_count < len(batch) else ():
            urls = found["url"]
            found["url"] = pc.if_else(pc.is_valid(urls), step.redacted(pc.fill_null(urls, "")), urls)
        columns = [named(n, pa.nulls(len(batch), _OWN[n]) if a is None else a.cast(_OWN[n])) for n, a in found.items()]
        for field, array in columns_of(batch.marks):
            if field.name.startswith(GIVEN) and (name := field.name.removeprefix(GIVEN)) != TOKENS:
                columns.append((field.with_name(_name_in_rows(name)), array))
        self.schemas.add(rows := as_rows(columns))
        self._writer.write(rows)

    def finish(self) -> tuple[PendingFile, int]:
        return self._writer.finish(), self._writer.rows


def rows_schema(tallies: list[dict[str, Any]], given: list[str]) -> pa.Schema:
    """`given` are the steps' columns, which may have reached no row."""
    declared = SchemaTally()
    declared.add(as_rows(named(name, pa.nulls(0, kind)) for name, kind in _OWN.items()))
    declared.add(as_rows(named(name, pa.nulls(0)) for name in ("source", *map(_name_in_rows, given))))
    seen = (column.seen for column in column_types([declared.result(), *tallies]).values())
    return pa.schema(pa.field(field.name, _TEXT) if contains_json(field) else field for field in seen)


@dataclass(frozen=True)
class JoinFates:
    """Those of one bundle."""

    spills: list[str]
    first_record: int
    schema: pa.Schema
    name: str

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        writer = PartWriter(partial(workspace.create, self.name), {"rows": ROWS_VERSION}, "zstd")
        at = self.schema.get_field_index("row")
        for (rows,) in (section for spill in self.spills for section in BatchReader(workspace.spills / spill)):
            rows = in_schema(rows, self.schema)
            writer.write(rows.set_column(at, "row", pc.add(rows.column(at), self.first_record)))
        workspace.keep(writer.finish(), writer.rows)
        return {}
