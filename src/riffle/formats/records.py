"""Batch the records of layouts that are turned into lines of JSON: tables, arrays and tall objects."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from riffle.formats.faults import BadInputError, Reject, bad_input
from riffle.formats.lines import Lines


@dataclass(frozen=True)
class Record:
    line: int
    """On which it begins."""
    data: bytes
    """One line of JSON; or, with a problem, the record as it stands."""
    problem: str | None = None
    is_cut: bool = False


class RefusedRecordError(Exception):
    """Reading cannot go on, even past bad records. Its arguments are a line number and the problem there."""


def batch_records(records: Iterator[Record], path: Path, reject: Reject, batch_bytes: int) -> Iterator[Lines]:
    batch, size = list[Record](), 0
    try:
        for record in records:
            if not record.problem:
                batch.append(record)
                size += len(record.data)
            if batch and (size >= batch_bytes or record.is_cut):
                yield _lines(batch, path)
                batch, size = [], 0
            if record.problem:
                reject(_error(path, record, record.problem))
    except RefusedRecordError as error:
        raise bad_input(path, f"line {error.args[0]}", error.args[1]) from None
    if batch:
        yield _lines(batch, path)


def _lines(batch: list[Record], path: Path) -> Lines:
    lines, numbers = [record.data for record in batch], np.array([record.line for record in batch], np.int64)
    return Lines.joined(lines, lambda row, problem: _error(path, batch[row], problem), None, numbers)


def _error(path: Path, record: Record, problem: str) -> BadInputError:
    return bad_input(path, f"line {record.line}", problem, record.data, is_cut=record.is_cut)
