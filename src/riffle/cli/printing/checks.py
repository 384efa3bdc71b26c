"""What `riffle status`, `riffle verify` and `riffle salvage` print."""

from collections.abc import Iterator, Mapping
from typing import Any

from riffle.cli.text import align, size
from riffle.escaping import printable
from riffle.phrases import many
from riffle.storage.places import name_from, place

_Summary = Mapping[str, Any]
_COUNTS = ("done", "running", "failed", "missing")


def describe_status(summary: _Summary) -> list[str]:
    table = [["Folder", "Phase", *map(str.title, _COUNTS)]]
    for phase in summary["phases"]:
        counts = ["?" if phase[name] is None else f"{phase[name]:,}" for name in _COUNTS]
        table.append([name_from(place(summary["output"]), place(phase["output"])), phase["phase"], *counts])
    lines = [*align(table, "<<>>>>"), ""] if summary["phases"] else []
    for job in summary["slurm_jobs"]:
        waiting = f", {job['pending']:,} pending ({job['reason']})" if job["pending"] else ""
        lines.append(
            f"SLURM job {job['job']}, {job['phase']}: "
            + ("done" if job["done"] else f"{job['running']:,} running{waiting}")
        )
    lines += [line for error in summary["errors"] for line in f"Error: {error['error']}".split("\n")]
    if summary["complete"]:
        return [*lines, f"{summary['output']} is complete."]
    is_busy = summary["units_running"] or summary["slurm_jobs"]
    return [
        *lines,
        f"{summary['output']} is not complete. " + ("A run is at work." if is_busy else "Run its command again."),
    ]


def describe_verify(summary: _Summary) -> list[str]:
    lines = [f"{problem['file']}: {problem['problem']}" for problem in summary["problems"]]
    read = f"Checked {many(summary['files'], 'file')}, {size(summary['bytes'])}"
    if unchecked := summary["files_unchecked"]:
        read += f", but not {unchecked:,} that riffle did not write"
    if summary["ok"]:
        return [f"{read}: each {'of the others ' * bool(unchecked)}is as riffle wrote it."]
    if not lines:
        return [f"{read}: they are sound, but {summary['output']} is unfinished. Run its command again."]
    remedy = "Run the command that made it again; it redoes just those."
    if all(problem["problem"].startswith("lists") for problem in summary["problems"]):
        remedy = "Training would read the files of another folder."
    elif not summary["flagged"]:
        remedy = "Remove files that are not riffle's. To have others redone, verify again with permission to write."
    return [*lines, "", f"{read}: {many(len(lines), 'problem')}. {remedy}"]


def describe_salvage(summary: _Summary, *, verbose: bool = False) -> str:
    return "\n".join(map(printable, _salvage_lines(summary, verbose)))


def _salvage_lines(summary: _Summary, verbose: bool) -> Iterator[str]:
    if summary["verdict"] == "no footer":
        yield f"{summary['file']} cannot be opened. {summary['problem']}"
        return
    groups = summary["row_groups"]
    yield (
        f"{summary['file']}: {many(summary['rows_in'], 'row')} in {many(len(groups), 'row group')}, "
        f"{many(len(summary['columns']), 'column')}. Rows count from 0."
    )
    yield ""
    for group in groups:
        yield f"Row group {group['index']}, {_rows(group)}: {'DAMAGED' if group['damage'] else 'OK'}"
        damaged = {loss["column"] for loss in group["damage"]}
        yield from (f"  {column}: OK" for column in summary["columns"] if verbose and column not in damaged)
        yield from (f"  {loss['column']}, {_rows(loss)}: {loss['reason']}." for loss in group["damage"])
        yield from (f"  Dropped: {_rows(dropped)}." for dropped in group["dropped"])
    yield ""
    yield from _salvage_outcome(summary)
    if not summary["has_checksums"] and summary["rows_out"]:
        yield "The file has no page checksums, so damage that still decodes cannot be seen."


def _salvage_outcome(summary: _Summary) -> Iterator[str]:
    if summary["verdict"] == "sound":
        yield "Every value can be read."
    elif not summary["rows_lost"] and not summary["values_lost"]:
        yield "No value is lost, but a count in the file is wrong, which stops other readers."
    else:
        counts = {"whole row": summary["rows_lost"], "single value": summary["values_lost"]}
        yield f"Lost: {' and '.join(many(count, noun) for noun, count in counts.items() if count)}."
    nulls = ", with null for each lost value" * bool(summary["values_lost"])
    if summary["output"]:
        yield f"Wrote {many(summary['rows_out'], 'row')} to {summary['output']}{nulls}."
    elif summary["verdict"] == "damaged" and summary["rows_out"]:
        yield f"Name an output file to keep {many(summary['rows_out'], 'row')}{nulls}."
    elif summary["verdict"] == "damaged":
        yield "No row is left to write. Copy, download or write the file again."


def _rows(place: _Summary) -> str:
    first, rows = place["first_row"], place["rows"]
    return "no rows" if not rows else f"row {first:,}" if rows == 1 else f"rows {first:,} to {first + rows - 1:,}"
