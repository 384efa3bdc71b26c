"""Decode the 96-bit timestamps of Spark, Hive and older pyarrow, as microseconds.

Arrow's own decoding overflows in silence. In nanoseconds it does so outside the years 1677 to 2262. In any other unit
it takes the day and the time for unsigned, which puts an older pyarrow's dates before 1970 some 584 years late.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

_STORED = np.dtype([("nanoseconds", "<i8"), ("day", "<i4")])
_JULIAN_EPOCH, _DAY = 2_440_588, 86_400_000_000
_MOST_DAYS = 2**63 // _DAY
# In the footer's Thrift, a column's type, any length, its repetition, and the tag of its name.
_INT96_COLUMN = re.compile(rb"\x15\x06(?:\x15[\x80-\xff]*[\x00-\x7f]\x15|\x25)(?=[\x00\x02\x04]\x18)")
_COLUMN_OF_12_BYTES = b"\x15\x0e\x15\x18\x15"


def with_int96_decoded(file: pq.ParquetFile, reopen: Callable[[pq.FileMetaData], pq.ParquetFile]) -> pq.ParquetFile:
    """The two types are stored alike, so under an edited footer Arrow hands over the bytes."""
    if count := sum(column.physical_type == "INT96" for column in file.schema):
        file.metadata.write_metadata_file(sink := pa.BufferOutputStream())
        # The schema comes first in a footer.
        footer = _INT96_COLUMN.sub(_COLUMN_OF_12_BYTES, sink.getvalue().to_pybytes()[4:-8], count)
        edited = pq.read_metadata(pa.BufferReader(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1"))
        file.reader = _Reader(file.reader, reopen(edited).reader)
    return file


class _Reader:
    """Arrow's reader, but for its batches."""

    def __init__(self, typed: Any, raw: Any) -> None:
        self._typed, self._raw, self.set_batch_size = typed, raw, raw.set_batch_size
        self._is_sparks = b"org.apache.spark.version" in (typed.metadata.metadata or {})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._typed, name)

    def iter_batches(self, size: int, row_groups: Any, column_indices: Any, **more: Any) -> Iterator[pa.RecordBatch]:
        schema = self._typed.read_row_groups([], column_indices, **more).schema
        for batch in self._raw.iter_batches(size, row_groups, column_indices, **more):
            yield pa.RecordBatch.from_arrays(list(map(self._decoded, batch.columns, schema.types)), schema=schema)

    def _decoded(self, array: pa.Array, kind: pa.DataType) -> pa.Array:
        if array.type == kind:
            return array
        if isinstance(kind, pa.BaseExtensionType):
            return kind.wrap_array(self._decoded(array, kind.storage_type))
        buffers, children = array.buffers()[: kind.num_buffers], None
        if pa.types.is_timestamp(kind):
            buffers[1] = pa.py_buffer(self._microseconds(array))
        else:
            inner = map(array.field, range(kind.num_fields)) if pa.types.is_struct(kind) else [array.values]
            children = [self._decoded(own, kind.field(at).type) for at, own in enumerate(inner)]
        return pa.Array.from_buffers(kind, len(array), buffers, children=children)

    def _microseconds(self, array: pa.Array) -> Any:
        stored = np.frombuffer(array.buffers()[1] or b"", _STORED, len(array))
        days, time = stored["day"].astype(np.int64) - _JULIAN_EPOCH, stored["nanoseconds"] // 1000
        # Spark's last 6,700 years wrap around as it writes them, and back again here.
        least = -_MOST_DAYS - _JULIAN_EPOCH if self._is_sparks else 1 - _MOST_DAYS
        is_wrong = (days < least) | (days >= _MOST_DAYS) | (abs(time) > _DAY)
        if (is_wrong & array.is_valid().to_numpy(zero_copy_only=False)).any():
            raise pa.ArrowInvalid("a 96-bit timestamp is no time within 292,000 years of 1970")
        return days * _DAY + time
