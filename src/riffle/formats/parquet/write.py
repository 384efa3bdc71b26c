"""Write batches whose schemas may drift as one Parquet file, in bounded memory."""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from riffle.errors import RiffleError
from riffle.formats.columns.conform import in_one_schema
from riffle.formats.columns.schema import from_published, is_string
from riffle.storage.atomic import PendingFile

NOTES_VERSION = 1
SHARE_OF_JSONL = 0.62
"""The size of parts beside that of the same web pages as JSONL."""

_NOTES_KEY = b"riffle"
ROW_GROUP_BYTES = 8 << 20
_LONG_TEXT_BYTES = 64


def read_notes(metadata: dict[bytes, bytes]) -> dict[str, Any]:
    """What riffle stored in a Parquet file's footer beside the rows. Raises ValueError if that is damaged."""
    notes = json.loads(metadata.get(_NOTES_KEY, b"{}"))
    if not isinstance(notes, dict) or not isinstance(version := notes.get("format", NOTES_VERSION), int):
        raise ValueError("riffle's notes in its footer are damaged")
    if version > NOTES_VERSION:
        raise RiffleError("This Parquet file was written by a newer riffle. Upgrade riffle to read it.")
    return notes


class PartWriter:
    """A Parquet file has one schema, but the last row may bring a new key or type.

    When the schema widens after rows were written, a new segment starts, and `finish` merges the
    segments. So a file that drifts late is written twice, and any other once.
    """

    def __init__(self, create: Callable[[], PendingFile], notes: dict[str, Any], compression: str = "lz4") -> None:
        # On web text zstd makes parts 30% smaller, but takes 1.5 times as long to write and 3 times to read.
        self._create, self._compression = create, compression
        self._metadata = {_NOTES_KEY: json.dumps({"format": NOTES_VERSION, **notes})}
        self._schema = pa.schema([])
        self._waiting: list[pa.RecordBatch] = []
        self._waiting_bytes = 0
        self._segments: list[tuple[PendingFile, pa.Schema]] = []
        self._writer: pq.ParquetWriter | None = None
        self.rows = 0

    def write(self, batch: pa.RecordBatch) -> None:
        if batch.num_rows:
            self.rows += batch.num_rows
            self._waiting.append(batch)
            self._waiting_bytes += batch.nbytes
        if self._waiting_bytes >= ROW_GROUP_BYTES:
            self.flush()

    def finish(self) -> PendingFile:
        """The file, ready to publish. There must have been a row."""
        self.flush()
        self._end_segment()
        while len(self._segments) > 1:
            segments, self._segments = self._segments, []
            for file, schema in segments:
                for batch in _read_back(file, schema):
                    self._waiting.append(batch)
                    self.flush()
                file.discard()
            self._end_segment()
        return self._segments[0][0]

    def flush(self) -> None:
        if not self._waiting:
            return
        batches = in_one_schema(self._waiting, self._schema)
        self._schema, self._waiting, self._waiting_bytes = batches[0].schema, [], 0
        if self._writer and not self._segments[-1][1].equals(self._schema, check_metadata=True):
            self._end_segment()
        table = pa.Table.from_batches(batches, self._schema)
        if self._writer is None:
            self._writer = self._start_segment(table)
        self._writer.write_table(table, row_group_size=table.num_rows)

    def _start_segment(self, sample: pa.Table) -> pq.ParquetWriter:
        file = self._create()
        self._segments.append((file, self._schema))
        # Dictionaries and statistics cost time on documents and save nothing.
        short = [
            field.name
            for field, column in zip(sample.schema, sample.columns, strict=True)
            if not is_string(from_published(field).type) or column.nbytes < _LONG_TEXT_BYTES * sample.num_rows
        ]
        return pq.ParquetWriter(
            pa.PythonFile(file, mode="w"),
            self._schema.with_metadata(self._metadata),
            compression=self._compression,
            use_dictionary=short,
            write_statistics=short,
            write_page_checksum=True,
            write_batch_size=64,
        )

    def _end_segment(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
            self._segments[-1][0].flush()


def _read_back(file: PendingFile, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(os.fsencode(file.path)) as source:
        segment = pq.ParquetFile(source)
        for index in range(segment.num_row_groups):
            # Parquet renames the items of lists. A cast would put that right too, but breaks on null types.
            for batch in segment.read_row_group(index, use_threads=False).to_batches():
                yield pa.RecordBatch.from_arrays(batch.columns, schema=schema)
