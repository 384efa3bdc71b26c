"""Find records by their index, counted through the files in sorted order."""

import sys
from collections.abc import Iterator
from itertools import chain

from riffle.errors import RiffleError
from riffle.formats.files.discovery import InputFile
from riffle.inspect.party.catalog import OPENED_AT_ONCE, Catalog
from riffle.inspect.party.records import ShownRow
from riffle.phrases import many


def records_from(catalog: Catalog, index: int) -> Iterator[ShownRow]:
    """The record at `index`, which counts from the end if it is negative, and all that follow."""
    position, records = _from_start(catalog, index) if index >= 0 else _from_end(catalog, index)
    yield from records
    for file in catalog.files[position + 1 :]:
        yield from catalog.open(file).read(_from(0))


def _from(number: int) -> range:
    return range(number, sys.maxsize)


def _visiting(catalog: Catalog, positions: range) -> Iterator[tuple[int, InputFile]]:
    """Once the first was not enough, those that must be counted are opened several at a time."""
    for done, position in enumerate(positions):
        if done % OPENED_AT_ONCE == 1:
            coming = (catalog.files[own] for own in positions[done : done + OPENED_AT_ONCE])
            catalog.open_ahead([file for file in coming if catalog.manifests.rows(file) is None])
        yield position, catalog.files[position]


def _from_start(catalog: Catalog, index: int) -> tuple[int, Iterator[ShownRow]]:
    passed = 0
    for position, file in _visiting(catalog, range(len(catalog.files))):
        rows = catalog.manifests.rows(file)
        if rows is None or index - passed < rows:
            # Reading comes before counting, so that an early record of a large file does not wait for the rest.
            records = catalog.open(file).read(_from(index - passed))
            if first := next(records, None):
                return position, chain([first], records)
            rows = catalog.open(file).count()
        passed += rows
    raise _out_of_range(catalog, index, passed)


def _from_end(catalog: Catalog, index: int) -> tuple[int, Iterator[ShownRow]]:
    passed = 0
    for position, file in _visiting(catalog, range(len(catalog.files))[::-1]):
        rows, left = catalog.manifests.rows(file), -index - passed
        if rows is not None and left <= rows:
            return position, catalog.open(file).last_of(rows, left)
        if rows is None:
            rows = catalog.open(file).count_up_to(min(left, sys.maxsize))
            if rows == left:
                return position, catalog.open(file).last(left)
        passed += rows
    raise _out_of_range(catalog, index, passed)


def no_records(catalog: Catalog) -> RiffleError:
    return RiffleError(f"{catalog.source} has no records. Check that it was written or copied whole.")


def _out_of_range(catalog: Catalog, index: int, total: int) -> RiffleError:
    if not total:
        return no_records(catalog)
    return RiffleError(
        f"The index {index} is out of range: {catalog.source} has {many(total, 'record')}. "
        f"Give one from {-total} to {total - 1}."
    )
