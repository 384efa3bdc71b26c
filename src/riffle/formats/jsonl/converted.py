"""Batch the records of layouts that are turned into lines of JSON: tables, arrays and tall objects."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from riffle.formats.bad_input import BadInputError, Reject, bad_input
from riffle.formats.jsonl.lines import Lines, places_of


@dataclass(frozen=True)
class ConvertedRow:
    line: int
    """On which it begins."""
    data: bytes
    """One line of JSON; or, with a problem, the record as it stands."""
    problem: str | None = None
    is_cut: bool = False


class RefusedRecordError(Exception):
    """Reading cannot go on, even past bad records. Its arguments are a line number and the problem there."""


def batch_records(records: Iterator[ConvertedRow], path: Path, reject: Reject, batch_bytes: int) -> Iterator[Lines]:
    batch, size = dict[int, ConvertedRow](), 0
    try:
        for number, record in enumerate(records):
            if not record.problem:
                batch[number] = record
                size += len(record.data)
            if batch and (size >= batch_bytes or record.is_cut):
                yield _lines(batch, path)
                batch, size = {}, 0
            if record.problem:
                reject(_error(path, record, record.problem))
    except RefusedRecordError as error:
        raise bad_input(path, f"line {error.args[0]}", error.args[1]) from None
    if batch:
        yield _lines(batch, path)


def _lines(batch: dict[int, ConvertedRow], path: Path) -> Lines:
    records = list(batch.values())
    places = places_of([record.line for record in records], list(batch))
    return Lines.joined([record.data for record in records], lambda row, why: _error(path, records[row], why), places)


def _error(path: Path, record: ConvertedRow, problem: str) -> BadInputError:
    return bad_input(path, f"line {record.line}", problem, record.data, is_cut=record.is_cut)
