"""What a stage returns, and what `--json` prints."""

import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from riffle.engine.records import Record
from riffle.formats.discovery import Input

UNIT_COUNTS = ("units_run", "units_reused")
ROW_COUNTS = ("rows_in", "rows_repeated", "rows_out", "rows_rejected", "rows_dropped", "rows_held_out")

_MOST_NAMES = 20


class Summary(dict[str, Any]):
    """A dictionary of plain JSON values, whose keys can also be read as attributes.

    Row counts cover the whole output, reused units included, and
    `rows_in + rows_repeated == rows_out + rows_rejected + rows_dropped + rows_held_out`.
    """

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"this summary has no {name!r}; it has {', '.join(self)}") from None

    @classmethod
    def of(cls, stage: str, source: Input, output: Path, started: float, **fields: Any) -> "Summary":
        return cls(
            {"stage": stage, "output": str(output), **dict.fromkeys(UNIT_COUNTS + ROW_COUNTS, 0), **fields},
            **describe_input(source),
            seconds=round(time.monotonic() - started, 3),
        )


def describe_input(source: Input) -> dict[str, Any]:
    return {
        "files_in": len(source.files),
        "bytes_in": sum(file.size for file in source.files),
        "files_empty": [file.name for file in source.files if not file.size][:_MOST_NAMES],
        "files_ignored": len(source.ignored),
        "ignored_examples": source.ignored[:_MOST_NAMES],
    }


def count_rows(readers: Iterable[Record], writers: Iterable[Record]) -> dict[str, int]:
    """Rows in, from the units that read the input, and rows out, from the files written."""
    written = [file for record in writers for file in record.written]
    return {
        "rows_in": sum(record.result["rows"] for record in readers),
        "rows_out": sum(file.rows for file in written),
        "files_out": len(written),
        "bytes_out": sum(file.size for file in written),
    }


def count_repairs(records: Iterable[Record]) -> dict[str, int]:
    total: Counter[str] = Counter()
    for record in records:
        total.update(record.result["repairs"])
    return dict(total)
