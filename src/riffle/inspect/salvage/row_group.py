"""What a row group has lost, and the rows that are left of it."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa

from riffle.inspect.salvage.chunk import Chunk, Lost
from riffle.inspect.salvage.columns import Column, assemble
from riffle.inspect.salvage.file import ParquetBytes

_TABLE_BYTES = 64 << 20


class RowGroup:
    def __init__(
        self, source: ParquetBytes, index: int, first_row: int, columns: list[Column], *, keep_parts: bool
    ) -> None:
        """Without `keep_parts`, any damage costs the whole row group."""
        self._index, self._first_row = index, first_row
        self.rows: int = source.metadata.row_group(index).num_rows
        self._chunks = [Chunk(source, index, column) for column in columns]
        self.damaged = [chunk for chunk in self._chunks if chunk.losses]
        lost = ([rows for rows, _ in chunk.losses] for chunk in self._chunks)
        self._dropped = [] if not self.damaged else reduce(_common, lost) if keep_parts else [range(self.rows)]
        self.rows_lost = sum(map(len, self._dropped))

    @property
    def values_lost(self) -> int:
        """In the rows that are kept."""
        lost = [[rows for rows, _ in chunk.losses] for chunk in self.damaged]
        return sum(sum(map(len, ranges)) - sum(map(len, _common(ranges, self._dropped))) for ranges in lost)

    def describe(self) -> dict[str, Any]:
        return {
            "index": self._index,
            **self._place(range(self.rows)),
            "damage": [
                {"column": chunk.column.name, **self._place(rows), "reason": reason}
                for chunk in self.damaged
                for rows, reason in chunk.losses
            ],
            "dropped": [self._place(rows) for rows in _joined(self._dropped)],
        }

    def _place(self, rows: range) -> dict[str, int]:
        return {"first_row": self._first_row + rows.start, "rows": len(rows)}

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        if self.rows_lost == self.rows:
            return
        step = max(1, _TABLE_BYTES * self.rows // (sum(chunk.decoded_bytes for chunk in self._chunks) + 1))
        start = 0
        for columns in zip(*(_in_steps(chunk, step) for chunk in self._chunks), strict=True):
            table = pa.Table.from_arrays(assemble(schema, columns), schema=schema)
            kept = np.ones(table.num_rows, bool)
            for rows in _common(self._dropped, [range(start, start + table.num_rows)]):
                kept[rows.start - start : rows.stop - start] = False
            start += table.num_rows
            edges = np.flatnonzero(np.diff(kept, prepend=False, append=False)).reshape(-1, 2)
            if len(edges):
                yield pa.concat_tables(table[first:end] for first, end in edges)


def _in_steps(chunk: Chunk, step: int) -> Iterator[pa.Array]:
    waiting, rows = [], 0
    for stretch in chunk.stretches():
        at = 0
        while at < len(stretch):
            taken = min(len(stretch) - at, step - rows)
            waiting.append(pa.nulls(taken, chunk.column.type) if isinstance(stretch, Lost) else stretch[at:][:taken])
            at, rows = at + taken, rows + taken
            if rows == step:
                yield pa.concat_arrays(waiting)
                waiting, rows = [], 0
    if waiting:
        yield pa.concat_arrays(waiting)


def _common(first: list[range], second: list[range]) -> list[range]:
    """Both are sorted."""
    found, i, j = [], 0, 0
    while i < len(first) and j < len(second):
        if both := range(max(first[i].start, second[j].start), min(first[i].stop, second[j].stop)):
            found.append(both)
        i, j = (i + 1, j) if first[i].stop < second[j].stop else (i, j + 1)
    return found


def _joined(ranges: list[range]) -> list[range]:
    joined: list[range] = []
    for rows in ranges:
        start = joined.pop().start if joined and joined[-1].stop == rows.start else rows.start
        joined.append(range(start, rows.stop))
    return joined
