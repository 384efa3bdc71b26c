"""Arrow rows as bytes, so that the shuffle's spills can hold them, and Parquet shards from those.

An array is a few streams of bytes: its validity, lengths and values, and those of its children. A row holds the size of
its part of each stream, and then those parts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.formats.parquet.write import ROW_GROUP_BYTES, PartWriter
from riffle.kernels.buffers import as_binaries, value_bytes
from riffle.storage.atomic import PendingFile

_Bytes = NDArray[np.uint8]
_Integers = NDArray[np.int64]
_SIZE = np.dtype("<u4")
_types = pa.types


def pack_rows(batch: pa.RecordBatch) -> pa.Array:
    """One large binary for each row."""
    streams = list(_streams(batch.to_struct_array(), np.arange(len(batch) + 1)))
    sizes = np.column_stack([np.diff(bounds) for _, bounds in streams]).astype(_SIZE)
    header = sizes.ravel().view(np.uint8), np.arange(len(batch) + 1) * sizes[0].nbytes
    parts = (as_binaries(*stream) for stream in (header, *streams))
    return pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))


def unpack_rows(data: _Bytes, sizes: _Integers, schema: pa.Schema) -> pa.RecordBatch:
    kind, rows = pa.struct(schema), len(sizes)
    count = sum(1 for _ in _streams(pa.nulls(0, kind), np.zeros(1, np.int64)))
    starts, header = np.cumsum(sizes) - sizes, count * _SIZE.itemsize
    own = np.lib.stride_tricks.sliding_window_view(data, header)[starts].view(_SIZE)
    parts = as_binaries(data, np.concatenate(([0], np.cumsum(np.column_stack([np.full(rows, header), own])))))
    streams = (value_bytes(parts.take(np.arange(rows) * (count + 1) + at + 1))[0] for at in range(count))
    return pa.RecordBatch.from_arrays(_array(kind, rows, streams).flatten(), schema=schema)


def _streams(array: pa.Array, bounds: _Integers) -> Iterator[tuple[_Bytes, _Integers]]:
    """Row `i` owns the values from `bounds[i]` up to the next. Each stream comes with its own such bounds."""
    array = array.storage if isinstance(array.type, pa.BaseExtensionType) else array
    kind = array.type
    if _types.is_null(kind):
        return
    yield _flags(array.is_valid()), bounds
    if _types.is_boolean(kind):
        yield _flags(array.fill_null(False)), bounds
    elif _types.is_struct(kind):
        for at in range(kind.num_fields):
            yield from _streams(array.field(at), bounds)
    elif _types.is_fixed_size_list(kind):
        size = kind.list_size
        yield from _streams(array.values.slice(array.offset * size, len(array) * size), bounds * size)
    elif width := _offset_type(kind):
        ends = np.frombuffer(array.buffers()[1] or bytes(8), width)[array.offset :][: len(array) + 1].astype(np.int64)
        yield np.diff(ends).astype(_SIZE).view(np.uint8), bounds * _SIZE.itemsize
        if _types.is_nested(kind):
            yield from _streams(array.values[ends[0] : ends[-1]], ends[bounds] - ends[0])
        else:
            yield np.frombuffer(array.buffers()[2] or b"", np.uint8), ends[bounds]
    else:
        yield np.frombuffer(array.buffers()[1] or b"", np.uint8), (array.offset + bounds) * kind.byte_width


def _array(kind: pa.DataType, length: int, streams: Iterator[_Bytes]) -> pa.Array:
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _array(kind.storage_type, length, streams))
    if _types.is_null(kind):
        return pa.nulls(length)
    buffers, children = [np.packbits(next(streams), bitorder="little")], None
    if _types.is_boolean(kind):
        buffers.append(np.packbits(next(streams), bitorder="little"))
    elif _types.is_struct(kind):
        children = [_array(field.type, length, streams) for field in kind]
    elif _types.is_fixed_size_list(kind):
        children = [_array(kind.value_type, length * kind.list_size, streams)]
    elif width := _offset_type(kind):
        buffers.append(ends := np.concatenate(([0], np.cumsum(next(streams).view(_SIZE)))).astype(width))
        if _types.is_nested(kind):
            children = [_array(kind.field(0).type, int(ends[-1]), streams)]
        else:
            buffers.append(next(streams))
    else:
        buffers.append(next(streams))
    return pa.Array.from_buffers(kind, length, list(map(pa.py_buffer, buffers)), children=children)


def _offset_type(kind: pa.DataType) -> Any:
    if _types.is_large_string(kind) or _types.is_large_binary(kind) or _types.is_large_list(kind):
        return np.int64
    return np.int32 if _types.is_string(kind) or _types.is_binary(kind) or _types.is_nested(kind) else None


def _flags(array: pa.Array) -> _Bytes:
    return array.to_numpy(zero_copy_only=False).view(np.uint8)


@dataclass(frozen=True)
class ParquetShards:
    schema: pa.Schema
    notes: dict[str, Any]

    def open(self, file: PendingFile, compression: str) -> "ParquetShard":
        return ParquetShard(self.schema, PartWriter(lambda: file, self.notes, compression))


class ParquetShard:
    """Writes the same bytes however the rows are cut into writes."""

    def __init__(self, schema: pa.Schema, writer: PartWriter) -> None:
        self._schema, self._writer = schema, writer
        self._data, self._sizes = bytearray(), np.zeros(0, np.int64)

    def write(self, data: memoryview, sizes: _Integers) -> None:
        self._data += data
        self._sizes = np.concatenate([self._sizes, sizes])
        while len(self._data) >= ROW_GROUP_BYTES:
            self._write_rows(int(np.cumsum(self._sizes).searchsorted(ROW_GROUP_BYTES)) + 1)

    def finish(self) -> None:
        if len(self._sizes):
            self._write_rows(len(self._sizes))
        self._writer.finish()

    def _write_rows(self, rows: int) -> None:
        sizes, self._sizes = np.split(self._sizes, [rows])
        data, self._data = self._data, self._data[int(sizes.sum()) :]
        self._writer.write(unpack_rows(np.frombuffer(data, np.uint8), sizes, self._schema))
        self._writer.flush()
