"""Choose the text for a summary, add notes on all of the input that gave no row, and make both safe for a terminal."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from riffle.cli.printing.checks import describe_salvage, describe_status, describe_verify
from riffle.cli.printing.diff import describe_diff
from riffle.cli.printing.recipes import describe_init
from riffle.cli.printing.stages import BY_STAGE, describe_detached, describe_dry_run
from riffle.cli.printing.upkeep import BY_ACTION
from riffle.escaping import printable
from riffle.phrases import many

_Summary = Mapping[str, Any]
_WITHOUT_NOTES: dict[str, Callable[[_Summary], Iterable[str]]] = {
    **BY_ACTION,
    "status": describe_status,
    "verify": describe_verify,
    "salvage": lambda summary: describe_salvage(summary).split("\n"),
}
_MOST_NAMES = 5
_REPAIRS = {
    "non_finite_numbers": "NaN or Infinity, which JSON lacks, became null",
    "lone_surrogates": "half a surrogate pair became U+FFFD",
    "repeated_headers": "a row that repeats its table's header was passed over",
    "title_lines": "a line above a table's header was passed over",
    "pages_with_stray_bytes": "a page had bytes that its encoding lacks, which became U+FFFD",
}


def render(summary: _Summary) -> tuple[list[str], list[str]]:
    """The lines for stdout, and notes for stderr."""
    if summary["stage"] == "count":  # Its tabs must stay.
        rows = [*summary["per_subdir"].items(), ("TOTAL", summary["TOTAL"])]
        return [f"{printable(name)}\t{count}" for name, count in rows], list(map(printable, input_notes(summary)))
    lines, notes = _describe(summary)
    return list(map(printable, lines)), list(map(printable, notes))


def _describe(summary: _Summary) -> tuple[Iterable[str], list[str]]:
    stage = summary["stage"]
    if describe := _WITHOUT_NOTES.get(stage):
        return describe(summary), []
    if stage == "init":
        return describe_init(summary), input_notes(summary)
    if stage == "diff":
        return describe_diff(summary), summary["notes"]
    if stage == "report":
        wrote = f"Wrote {summary['file']}, on {many(summary['rows'], 'row')}."
        return [wrote], [*summary["warnings"], *_record_notes(summary)]
    if summary.get("detached"):
        return describe_detached(summary), []
    return (describe_dry_run if summary.get("dry_run") else BY_STAGE[stage])(summary), input_notes(summary)


def input_notes(summary: _Summary) -> list[str]:
    notes = [f"{_repair(kind)}, {many(times, 'time')}." for kind, times in summary.get("repairs", {}).items()]
    if rejected := summary.get("rows_rejected"):
        reasons = "; ".join(f"{reason}: {rows:,}" for reason, rows in summary.get("rejected", {}).items())
        where = f" into {os.path.join(summary['output'], '_rejected')} ({reasons})" if reasons else ""
        notes.append(f"skipped {many(rejected, 'bad record')}{where}.")
    notes += _record_notes(summary)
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


def _record_notes(summary: _Summary) -> list[str]:
    others = summary.get("records_passed_over", {})
    kinds = "; ".join(f"{kind}: {records:,}" for kind, records in others.items())
    return [f"passed over {many(sum(others.values()), 'record')} with no document ({kinds})."] if others else []


def _repair(kind: str) -> str:
    what, _, encoding = kind.partition("s_read_as_")
    return _REPAIRS.get(kind) or f"a {what} that is not UTF-8 was read as {encoding} (--encoding names another)"


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)
