"""Join columns of text into JSON objects, escaping strings on the way."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import as_texts
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import (
    LANES,
    as_int,
    copy_bytes,
    copy_lanes,
    count_bits,
    lanes_below,
    lanes_equal,
    load_byte,
    load_word,
    lowest_bit,
    store_byte,
    store_word,
)

_QUOTE, _BACKSLASH, _SPACE = ord('"'), ord("\\"), ord(" ")
_NULL = np.uint64(int.from_bytes(b"null", "little"))
_OFFSETS, _DATA, _DATA_END, _VALID, _FIRST, _IS_STRING, _PREFIX, _PREFIX_SIZE = range(8)


def _escape_table() -> NDArray[np.uint64]:
    """For each byte, its spelling in a JSON string, with the length in the top byte."""
    short = {0x08: b"\\b", 0x09: b"\\t", 0x0A: b"\\n", 0x0C: b"\\f", 0x0D: b"\\r", 0x22: b'\\"', 0x5C: b"\\\\"}
    spellings = [short.get(byte, b"\\u%04x" % byte if byte < _SPACE else bytes([byte])) for byte in range(256)]
    return np.array([int.from_bytes(text, "little") | len(text) << 56 for text in spellings], np.uint64)


_ESCAPES = _escape_table()


@dataclass(frozen=True)
class Cell:
    """One value of each row, and the bytes that go before it."""

    prefix: bytes
    texts: pa.Array
    """A large string array. Its nulls are written as `null`."""
    is_string: bool
    """Whether the texts need quoting and escaping, or are JSON already."""


def join_cells(cells: Sequence[Cell], suffix: bytes, rows: int) -> pa.Array:
    """A large string array: for each row, its cells and then `suffix`."""
    prefixes = [np.frombuffer(cell.prefix, np.uint8) for cell in cells]
    columns = np.zeros((len(cells), 8), np.int64)
    for column, cell, prefix in zip(columns, cells, prefixes, strict=True):
        valid, offsets, data = cell.texts.buffers()
        column[:] = (
            offsets.address if offsets else 0,
            data.address if data else 0,
            data.address + data.size if data else 0,
            valid.address if cell.texts.null_count else 0,
            cell.texts.offset,
            cell.is_string,
            prefix.ctypes.data,
            len(prefix),
        )
    ends = np.zeros(rows + 1, np.int64)
    out = pa.allocate_buffer(_most_bytes(columns, rows) + rows * len(suffix) + 2 * LANES)
    _join(columns, np.frombuffer(suffix, np.uint8), out.address, ends)
    return as_texts(out, ends)


@inline
def _offset(columns: NDArray[np.int64], column: int, row: int) -> int:
    return as_int(load_word(columns[column, _OFFSETS] + 8 * (columns[column, _FIRST] + row)))


@inline
def _escaped_lanes(address: int) -> int:
    return lanes_below(address, _SPACE) | lanes_equal(address, _QUOTE) | lanes_equal(address, _BACKSLASH)


@kernel
def _most_bytes(columns: NDArray[np.int64], rows: int) -> int:
    """A bound on the size of the cells: an escape adds at most five bytes, quotes or `null` four."""
    total = 0
    for column in range(len(columns) if rows else 0):
        at = columns[column, _DATA] + _offset(columns, column, 0)
        end = columns[column, _DATA] + _offset(columns, column, rows)
        total += end - at + rows * (columns[column, _PREFIX_SIZE] + 4)
        if columns[column, _IS_STRING]:
            while at + LANES <= end:
                total += 5 * count_bits(_escaped_lanes(at))
                at += LANES
            total += 5 * LANES
    return total


@inline
def _write_string(out: int, at: int, end: int, readable_end: int) -> int:
    """Writes up to LANES bytes past the string's end."""
    store_byte(out, _QUOTE)
    out += 1
    while at < end:
        if at + LANES <= readable_end:
            copy_lanes(out, at)
            escaped = _escaped_lanes(at)
            if escaped == 0 and at + LANES <= end:
                at += LANES
                out += LANES
                continue
            plain = min(lowest_bit(escaped), end - at)
            at += plain
            out += plain
            if at == end:
                break
        spelling = _ESCAPES[load_byte(at)]
        store_word(out, spelling)
        out += as_int(spelling >> np.uint64(56))
        at += 1
    store_byte(out, _QUOTE)
    return out + 1


@kernel
def _join(columns: NDArray[np.int64], suffix: NDArray[np.uint8], start: int, ends: NDArray[np.int64]) -> None:
    out = start
    for row in range(len(ends) - 1):
        for column in range(len(columns)):
            copy_bytes(out, columns[column, _PREFIX], columns[column, _PREFIX_SIZE])
            out += columns[column, _PREFIX_SIZE]
            bit = columns[column, _FIRST] + row
            if columns[column, _VALID] and not load_byte(columns[column, _VALID] + (bit >> 3)) >> (bit & 7) & 1:
                store_word(out, _NULL)
                out += 4
                continue
            at = columns[column, _DATA] + _offset(columns, column, row)
            end = columns[column, _DATA] + _offset(columns, column, row + 1)
            if columns[column, _IS_STRING]:
                out = _write_string(out, at, end, columns[column, _DATA_END])
            else:
                copy_bytes(out, at, end - at)
                out += end - at
        for byte in suffix:
            store_byte(out, byte)
            out += 1
        ends[row + 1] = out - start
