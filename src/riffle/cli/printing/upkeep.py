"""What `riffle cache` and `riffle models` print."""

import shlex
from collections.abc import Mapping
from typing import Any

from riffle.cli.text import align, size
from riffle.phrases import many

_Summary = Mapping[str, Any]
_CHECKSUM_DIGITS = set("0123456789abcdef")


def _table(entries: list[_Summary]) -> list[str]:
    table = [["Key", "Kind", "Rows cached", "Files", "Size", "Last used", "Of"]]
    for entry in entries:
        rows = "" if entry["rows"] is None else f"{entry['rows_cached']:,} of {entry['rows']:,}"
        used = entry["last_used"][:16].replace("T", " ")
        table.append(
            [entry["key"], entry["kind"], rows, f"{entry['files']:,}", size(entry["bytes"]), used, entry["title"]]
        )
    return [*align(table, "<<>>><<"), ""] if entries else []


def _total(summary: _Summary) -> str:
    entries = summary["entries"]
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {size(sum(e['bytes'] for e in entries))}"


def _list(summary: _Summary) -> list[str]:
    return [*_table(summary["entries"]), f"{summary['cache_dir']} holds {_total(summary)}."]


def _why(summary: _Summary) -> list[str]:
    entry, other, changes = summary["entry"], summary["compared_with"], summary["changes"]
    lines = [f"{entry['key']}  {entry['title']}"]
    if changes:
        lines += ["last computed rows because:", *(f"  - {change}" for change in changes)]
    if other:
        lines += ["Its key differs from" if changes else "differs from", f"{other['key']}  {other['title']}", "in:"]
        lines += [f"  - {change['part']} {_change(change['was'], change['now'])}" for change in summary["differences"]]
    return (
        lines
        if changes or other
        else [*lines, f"is the first {entry['kind']} in this cache, so it had nothing to hit."]
    )


def _change(was: str | None, now: str | None) -> str:
    if was is None or now is None:
        return "is new" if was is None else "is gone"
    is_checksum = len(str(now)) >= 16 and set(str(now)[-16:]) <= _CHECKSUM_DIGITS
    return "changed" if is_checksum else f"was {was}, now {now}"


def _compact(summary: _Summary) -> list[str]:
    if not summary["entries"]:
        return ["Nothing to merge. The logs of running processes are left alone."]
    return [*_table(summary["entries"]), f"Merged {many(summary['files_merged'], 'file')}."]


def _prune(summary: _Summary) -> list[str]:
    return [*_table(summary["entries"]), f"{'Would remove' if summary['dry_run'] else 'Removed'} {_total(summary)}."]


def _models_table(summary: _Summary) -> list[str]:
    if not summary["models"]:
        return ["This profile needs no model from outside riffle."]
    rows = [
        [
            model["model"],
            model["column"],
            model["path"] or (model["revision"] or "")[:12],
            "yes" if model["pinned"] else "no",
            size(model["bytes"]) if model["present"] else "missing",
        ]
        for model in summary["models"]
    ]
    return align([["Model", "Column", "Revision or path", "Pinned", "On disk"], *rows], "<<<<>")


def _models_pull(summary: _Summary) -> list[str]:
    use = f"export {summary['variable']}={shlex.quote(summary['lock_file'])}"
    return [*_models_table(summary), "", "To use these revisions, with no further download:", f"  {use}"]


def _models_list(summary: _Summary) -> list[str]:
    lock = summary["lock_file"] or f"none ({summary['variable']} is not set)"
    missing = not all(model["present"] for model in summary["models"])
    remedy = "`riffle models pull`, with the same options, fetches what is missing."
    return [*_models_table(summary), "", f"Lock file: {lock}.", *[remedy] * missing]


BY_ACTION = {
    "cache list": _list,
    "cache why": _why,
    "cache compact": _compact,
    "cache prune": _prune,
    "models pull": _models_pull,
    "models list": _models_list,
}
