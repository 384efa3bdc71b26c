"""`riffle salvage`: examine every column of every row group, then write what is left."""

import contextlib
import os
from collections.abc import Iterator
from functools import reduce
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from riffle.engine.summary import Summary
from riffle.errors import DataError, RefusedError, RiffleError, explain_os_error, explaining_os_errors
from riffle.inspect.salvage.chunk import Chunk, Lost
from riffle.inspect.salvage.columns import StoredColumn, allowing_nulls, assemble, columns_of
from riffle.inspect.salvage.file import READ_ERRORS, ParquetBytes, cause_of, footer_problem
from riffle.inspect.salvage.pages import page_at
from riffle.storage.atomic import PendingFile
from riffle.storage.copies import temporary_copy
from riffle.storage.places import Named, Place, output_at, place

_TABLE_BYTES = 64 << 20


@explaining_os_errors()
def salvage(file: Named, output: Named | None = None, *, drop_bad_columns: bool = True) -> Summary:
    """Say which values of a Parquet file cannot be read, and write the others to `output`, which must be new.

    A lost value becomes null, or without `drop_bad_columns` costs its whole row group. `file` is only read.
    In a file without page checksums, damage that still decodes goes unnoticed.
    """
    path, target = place(file), None if output is None else output_at(output)
    _check_paths(path, target)
    with temporary_copy(path) as copy:  # Every byte is read, and a damaged page's many times.
        if not os.access(copy, os.R_OK):
            raise DataError(f"{path}: cannot be read. Check its permissions.", str(path))
        return _salvage(copy, target, Summary(stage="salvage", file=str(path), output=None), drop_bad_columns)


def _salvage(path: Path, target: Place | None, summary: Summary, drop_bad_columns: bool) -> Summary:
    try:
        source = ParquetBytes(path)
        sizes = [source.metadata.row_group(index).num_rows for index in range(source.metadata.num_row_groups)]
        columns = list(columns_of(source.schema))
        _check_footer(source, sizes)
    except READ_ERRORS as error:
        return Summary(summary, ok=False, verdict="no footer", problem=footer_problem(path, cause_of(error)))
    with contextlib.closing(source):
        groups = [
            RowGroup(source, index, first_row, columns, keep_parts=drop_bad_columns)
            for index, first_row in enumerate(accumulate(sizes[:-1], initial=0) if sizes else ())
        ]
        lost = sum(group.rows_lost for group in groups)
        is_damaged = any(group.damaged for group in groups) or not all(group.reads_whole(source) for group in groups)
        if target and (lost < sum(sizes) or not is_damaged):
            _write(source, groups, target)
            summary["output"] = str(target)
        summary |= {
            "ok": not is_damaged or summary["output"] is not None,
            "verdict": "damaged" if is_damaged else "sound",
            "rows_in": sum(sizes),
            "rows_out": sum(sizes) - lost,
            "rows_lost": lost,
            "values_lost": sum(group.values_lost for group in groups),
            "has_checksums": _has_checksums(source),
            "columns": [column.name for column in columns],
            "row_groups": [group.describe() for group in groups],
        }
    return summary


def _check_paths(path: Place, target: Place | None) -> None:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise RefusedError(f"{path} {problem}. Give one Parquet file.")
    if target and (target.is_symlink() or target.exists()):
        raise RefusedError(f"{target} exists, and salvage replaces nothing. Give a new name for the copy.")


def _check_footer(source: ParquetBytes, sizes: list[int]) -> None:
    """A footer has no checksum, so it can be damaged and still be read."""
    metadata = source.metadata
    widths = {metadata.row_group(index).num_columns for index in range(len(sizes))}
    # Some writers leave the total at 0.
    if min(sizes, default=0) < 0 or metadata.num_rows not in (0, sum(sizes)) or widths - {metadata.num_columns}:
        raise pa.ArrowInvalid("its counts of rows or columns disagree")


def _has_checksums(source: ParquetBytes) -> bool:
    metadata = source.metadata
    spans = (source.chunk_span(g, leaf) for g in range(metadata.num_row_groups) for leaf in range(metadata.num_columns))
    first = next(filter(None, (page_at(source.descriptor, *span) for span in spans)), None)
    return bool(first and first.has_checksum)


def _write(source: ParquetBytes, groups: list["RowGroup"], target: Place) -> None:
    kept = (group for group in groups if group.rows_lost < group.rows)
    damaged = {leaf for group in kept for chunk in group.damaged for leaf in chunk.column.leaves}
    schema = pa.schema(allowing_nulls(source.schema, damaged), source.schema.metadata)
    try:
        with PendingFile(target) as file:
            sink = pa.PythonFile(file, mode="w")
            with pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True) as writer:
                for table in (table for group in groups for table in group.tables(schema)):
                    writer.write_table(table, row_group_size=table.num_rows)
            if not file.publish_data():
                raise RiffleError(f"{target} appeared while it was being written. Give a new name for the copy.")
    except OSError as error:
        raise explain_os_error(error, str(target)) from error


class RowGroup:
    """What it has lost, and the rows that are left of it."""

    def __init__(
        self, source: ParquetBytes, index: int, first_row: int, columns: list[StoredColumn], *, keep_parts: bool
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

    @property
    def _rows_at_once(self) -> int:
        size = sum(chunk.decoded_bytes for chunk in self._chunks)
        return max(1, _TABLE_BYTES * self.rows // max(size, _TABLE_BYTES))

    def reads_whole(self, source: ParquetBytes) -> bool:
        """A wrong count of values may cost none of them, and still stop an ordinary reader."""
        try:
            batches = source.whole.iter_batches(self._rows_at_once, [self._index], use_threads=False)
            return sum(map(len, batches)) == self.rows
        except READ_ERRORS:
            return False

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
        start = 0
        for columns in zip(*(_in_steps(chunk, self._rows_at_once) for chunk in self._chunks), strict=True):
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
