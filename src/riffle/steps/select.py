"""Choose, rename and compute columns."""

from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa
import pyarrow.compute as pc

from riffle.engine.sql import Sql
from riffle.engine.steps import Change, Context, RowFunction, RowStep, Step, Upstream
from riffle.errors import RefusedError
from riffle.formats.batch import Batch, named
from riffle.formats.columns.schema import is_json, is_string


@dataclass(frozen=True, kw_only=True)
class Select(RowStep):
    replaces_all: ClassVar[bool] = True
    drops: ClassVar[bool] = False

    columns: dict[str, Sql]

    def prepared(self, upstream: Upstream) -> Step:
        if "text" not in self.columns:
            raise RefusedError('`columns` leaves no text. Add text = "text".')
        if "source" in self.columns and self.columns["source"] != Sql.parse("source"):
            raise RefusedError("`source` always names the row's source. Give that column another name.")
        return self

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return dict.fromkeys(self.columns, pa.null()) | dict.fromkeys(("text", "source"), pa.large_string())

    @property
    def needs(self) -> list[str]:
        return []

    def describe(self) -> dict[str, object]:
        return super().describe() | {"order": list(self.columns)}

    def load(self, context: Context) -> RowFunction:
        return self._select

    def _select(self, batch: Batch) -> Change:
        columns = {name: sql.column(batch, name) for name, sql in self.columns.items()}
        field, texts = columns["text"]
        if texts.null_count or not is_string(field.type) or is_json(field):
            row = max(pc.index(texts.is_null(), True).as_py(), 0)
            raise batch.error(row, f"the step {self.name!r} gives it a text that is null or no string. Mend `columns`")
        columns["text"] = named("text", texts.cast(pa.large_string()))
        columns["source"] = named("source", batch.rows.column("source"))
        passed_on = ["text", "source", *(name for name, sql in self.columns.items() if sql.is_field)]
        return Change(list(columns.values()), replaces_all=True, passed_on=passed_on)
