"""What a summary says about the input besides its rows: repairs, and all that was not read."""

import os
from collections.abc import Mapping
from typing import Any

from riffle.cli.text import many

_Summary = Mapping[str, Any]
_MOST_NAMES = 5
_REPAIRS = {
    "non_finite_numbers": "NaN or Infinity, which JSON lacks, became null",
    "lone_surrogates": "half a surrogate pair became U+FFFD",
    "title_lines": "a line above a table's header was passed over",
    "pages_with_stray_bytes": "a page had bytes that its encoding lacks, which became U+FFFD",
}


def input_notes(summary: _Summary) -> list[str]:
    notes = [f"{_repair(kind)}, {many(times, 'time')}." for kind, times in summary.get("repairs", {}).items()]
    if rejected := summary.get("rows_rejected"):
        reasons = "; ".join(f"{reason}: {rows:,}" for reason, rows in summary.get("rejected", {}).items())
        where = f" into {os.path.join(summary['output'], '_rejected')} ({reasons})" if reasons else ""
        notes.append(f"skipped {many(rejected, 'bad record')}{where}.")
    notes += record_notes(summary)
    if lost := summary.get("files_rejected"):
        notes.append(f"skipped all of {many(len(lost), 'file')}: {_some(lost)}")
    if cut := [name for name in summary.get("files_cut", ()) if name not in (lost or ())]:
        notes.append(f"kept what could be read of {many(len(cut), 'cut or damaged file')}: {_some(cut)}")
    if empty := summary["files_empty"]:
        notes.append(f"these have no bytes, as after a failed download: {', '.join(empty)}")
    if ignored := summary["files_ignored"]:
        examples = _some(summary["ignored_examples"])
        notes.append(f"passed over {many(ignored, 'file')} of documentation, code or the like: {examples}")
    return notes


def record_notes(summary: _Summary) -> list[str]:
    others = summary.get("records_passed_over", {})
    kinds = "; ".join(f"{kind}: {records:,}" for kind, records in others.items())
    return [f"passed over {many(sum(others.values()), 'record')} with no document ({kinds})."] if others else []


def _repair(kind: str) -> str:
    what, _, encoding = kind.partition("s_read_as_")
    return _REPAIRS.get(kind) or f"a {what} that is not UTF-8 was read as {encoding} (--encoding names another)"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
