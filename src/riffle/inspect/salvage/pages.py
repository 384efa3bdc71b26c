"""Find the pages of a column chunk, which Arrow gives no way to do.

Each page follows a header in Thrift's compact protocol: parquet.thrift, `PageHeader`.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_TYPE, _STORED_SIZE, _CHECKSUM, _VALUES = 1, 3, 4, 1
_DETAILS = {_DATA: 5, _DICTIONARY: 7, _DATA_V2: 8}
# The type of a data page, then the tag of the next field.
_DATA_PAGE_START = re.compile(rb"\x15[\x00\x06]\x15")
_HEADER_BYTES = 1 << 16
_SEARCH_BYTES = 1 << 20
_DEEPEST_HEADER = 4


@dataclass(frozen=True)
class Page:
    start: int
    end: int
    values: int
    is_dictionary: bool
    has_checksum: bool


def page_at(descriptor: int, start: int, limit: int) -> Page | None:
    """None unless a header stands there whose page ends by `limit`."""
    try:
        reader = _Thrift(os.pread(descriptor, _HEADER_BYTES, start))
        header = reader.struct()
        end, values = start + reader.at + header[_STORED_SIZE], header[_DETAILS[header[_TYPE]]][_VALUES]
        is_plausible = start + reader.at <= end <= limit and values >= 0
    except (IndexError, KeyError, TypeError, ValueError, OSError):
        return None
    return Page(start, end, values, header[_TYPE] == _DICTIONARY, _CHECKSUM in header) if is_plausible else None


def pages_from(descriptor: int, start: int, limit: int) -> list[Page]:
    """Up to `limit`, or to the first damaged header."""
    pages = []
    while start < limit and (page := page_at(descriptor, start, limit)):
        pages.append(page)
        start = page.end
    return pages


def last_pages(descriptor: int, start: int, limit: int) -> list[Page]:
    """The longest row of data pages after `start` that ends exactly at `limit`, which chance does not bring about."""
    for candidate in _candidates(descriptor, start, limit):
        pages = pages_from(descriptor, candidate, limit) if candidate >= start else []
        if pages and pages[-1].end == limit:
            return pages
        start = max(start, pages[-1].start) if pages else start
    return []


def _candidates(descriptor: int, start: int, limit: int) -> Iterator[int]:
    for offset in range(start, limit, _SEARCH_BYTES):
        try:
            block = os.pread(descriptor, min(_SEARCH_BYTES + 2, limit - offset), offset)
        except OSError:  # A bad sector.
            continue
        yield from (offset + found.start() for found in _DATA_PAGE_START.finditer(block))


class _Thrift:
    """Reads the few types that a page header uses."""

    def __init__(self, data: bytes) -> None:
        self._data, self.at = data, 0

    def struct(self, depth: int = 0) -> dict[int, Any]:
        fields, number = dict[int, Any](), 0
        while tag := self._byte():
            number = number + (tag >> 4) if tag >> 4 else self._signed()
            fields[number] = self._value(tag & 15, depth)
        return fields

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (1, 2):
            return kind == 1
        if kind in (4, 5, 6):
            return self._signed()
        if kind == 8:
            length = self._unsigned()
            self.at += length
            return None
        if kind == 12 and depth < _DEEPEST_HEADER:
            return self.struct(depth + 1)
        raise ValueError(f"no page header has a field of type {kind}")

    def _byte(self) -> int:
        self.at += 1
        return self._data[self.at - 1]

    def _unsigned(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._byte()
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise ValueError("an integer has over 64 bits")

    def _signed(self) -> int:
        value = self._unsigned()
        return value >> 1 ^ -(value & 1)
