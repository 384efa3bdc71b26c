"""Summaries as text for people."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from riffle.cli import render_cache, render_models, render_state
from riffle.cli.render_salvage import describe_salvage
from riffle.cli.text import align, many, printable, size

_Summary = Mapping[str, Any]
_MOST_NAMES = 5
_VERBS = {
    "dedup": "deduplicated",
    "annotate": "annotated",
    "calibrate": "calibrated",
    "bucket": "bucketed",
    "shuffle": "shuffled",
    "tokenize": "tokenized",
}
_REPAIRS = {
    "non_finite_numbers": "NaN or Infinity, which JSON lacks, became null",
    "lone_surrogates": "half a surrogate pair became U+FFFD",
    "title_lines": "a line above a table's header was passed over",
    "tables_read_as_cp1252": "a table that is not UTF-8 was read as Windows-1252 (--encoding names another)",
}


def render(summary: _Summary) -> tuple[list[str], list[str]]:
    """The lines for stdout, and notes for stderr."""
    if action := (render_cache.BY_COMMAND | render_models.BY_COMMAND | render_state.BY_COMMAND).get(summary["stage"]):
        return [printable(line) for line in action(summary)], []
    if summary["stage"] == "salvage":
        return describe_salvage(summary).split("\n"), []
    if summary["stage"] == "report":
        wrote = f"Wrote {summary['file']}, on {many(summary['rows'], 'row')}."
        return [printable(wrote)], list(map(printable, summary["warnings"]))
    if summary.get("detached"):
        return [printable(line) for line in _detached(summary)], []
    notes = [printable(note) for note in _notes(summary)]
    if summary["stage"] == "count":
        rows = [*summary["per_subdir"].items(), ("TOTAL", summary["TOTAL"])]
        return [f"{printable(name)}\t{count}" for name, count in rows], notes
    describe = _dry_run if summary.get("dry_run") else _BY_STAGE[summary["stage"]]
    return [printable(line) for line in describe(summary)], notes


def _notes(summary: _Summary) -> list[str]:
    notes = [f"{_REPAIRS[kind]}, {many(times, 'time')}." for kind, times in summary.get("repairs", {}).items()]
    if rejected := summary.get("rows_rejected"):
        reasons = "; ".join(f"{reason}: {rows:,}" for reason, rows in summary.get("rejected", {}).items())
        where = f" into {os.path.join(summary['output'], '_rejected')} ({reasons})" if reasons else ""
        notes.append(f"skipped {many(rejected, 'bad record')}{where}.")
    if cut := summary.get("files_cut"):
        notes.append(f"kept what could be read of {many(len(cut), 'cut or damaged file')}: {_some(cut)}")
    if empty := summary["files_empty"]:
        notes.append(f"these have no bytes, as after a failed download: {', '.join(empty)}")
    if ignored := summary["files_ignored"]:
        examples = _some(summary["ignored_examples"])
        notes.append(f"passed over {many(ignored, 'file')} of a type that riffle does not read: {examples}")
    return notes


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + ", ..." * (len(names) > _MOST_NAMES)


def _run(summary: _Summary) -> list[str]:
    stages = summary["stages"]
    *verbs, last = (_VERBS[name] for name in stages)
    warnings = len(summary["report"]["warnings"])
    return [
        _headline(f"{', '.join(verbs)} and {last}".capitalize(), summary, "rows_in"),
        *(_dropped(stages["dedup"], summary["output"]) if "dedup" in stages else ()),
        "",
        *(_blend(summary) if "sources" in summary else _categories(summary)),
        "",
        *([_written(stages["shuffle"]["categories"]["blend"], "shard")] if "sources" in summary else ()),
        *_held_out(summary),
        *(_tokens(stages["tokenize"]) if "tokenize" in stages else ()),
        f"Report: {summary['report']['file']}" + f" ({many(warnings, 'warning')})" * bool(warnings),
    ]


def _categories(summary: _Summary) -> list[str]:
    shuffled = summary["stages"]["shuffle"]
    table = [[*row, "", "", ""] for row in _category_rows(summary["categories"])]
    table[0][3:] = "Shards", "Size", "Folder"
    for row in table[1:]:
        if part := shuffled if row[0] == "Total" else shuffled["categories"].get(row[0]):
            row[3:] = f"{part['files_out']:,}", size(part["bytes_out"]), part["output"]
    return align(table, "<>>>><")


def _blend(summary: _Summary) -> list[str]:
    sources = summary["sources"]
    names = [name for name in summary.get("categories", sources) if name in sources]
    total = {key: sum(source[key] for source in sources.values()) for key in ("rows_in", "rows_out", "bytes")}
    table = [["Source", "Rows in", "Repeat", "Rows out", "Size", "Share"]]
    for name, source in [*((name, sources[name]) for name in names), ("Total", total)]:
        repeat, share = f"{source['repeat']:g}" if "repeat" in source else "", source["bytes"] / (total["bytes"] or 1)
        table.append(
            [name, f"{source['rows_in']:,}", repeat, f"{source['rows_out']:,}", size(source["bytes"]), f"{share:.1%}"]
        )
    return align(table, "<>>>>>")


def _held_out(summary: _Summary) -> list[str]:
    held = summary["rows_held_out"]
    return [f"Held out {many(held, 'row')}, in {os.path.join(summary['output'], '_holdout')}."] * bool(held)


def _dropped(summary: _Summary, output: str) -> list[str]:
    dropped = summary["rows_dropped"]
    where = f", listed in {os.path.join(output, '_dropped')}" * bool(dropped)
    return [f"Dropped {many(dropped, 'repeated row')}{where}."]


def _tokens(summary: _Summary) -> list[str]:
    tokens = many(summary["tokens"], "token")
    lines = [f"{summary['output']} holds {tokens} for {summary['format']}, {size(summary['bytes_out'])}."]
    if summary["data_path"]:
        how = " Its paths are quoted, so paste them into a shell." * summary["data_path_is_quoted"]
        lines.append(f"For --data-path: {os.path.join(summary['output'], summary['data_path'])}.{how}")
    return lines


def _dedup(summary: _Summary) -> list[str]:
    kept = f"{summary['output']} holds the other {summary['rows_out']:,}, in {many(summary['files_out'], 'file')}."
    return [_headline("Compared", summary, "rows_in"), *_dropped(summary, summary["output"]), kept]


def _tokenize(summary: _Summary) -> list[str]:
    return [_headline("Tokenized", summary), *_tokens(summary)]


def _annotate(summary: _Summary) -> list[str]:
    return [
        _headline("Annotated", summary),
        f"Added {', '.join(summary['columns'])}.",
        *([f"The encoders ran on {summary['device']}, in {summary['dtype']}."] if "device" in summary else []),
        _written(summary, "Parquet file"),
    ]


def _bucket(summary: _Summary) -> list[str]:
    scores = ", ".join(f"{score} (cuts: {origin})" for score, origin in summary["scores"].items())
    return [
        _headline("Bucketed", summary),
        f"Scores: {scores or 'none'}.",
        "",
        *align(_category_rows(summary["categories"]), "<>>"),
        "",
        _written(summary, "Parquet file"),
    ]


def _shuffle(summary: _Summary) -> list[str]:
    blend = ["", *_blend(summary), ""] if "sources" in summary else []
    return [_headline("Shuffled", summary), *blend, _written(summary, "shard"), *_held_out(summary)]


def _calibrate(summary: _Summary) -> list[str]:
    table = [["Score", "5%", "25%", "50%", "75%", "95%"]]
    table += [[name, *(f"{cuts[i]:.4g}" for i in (0, 4, 9, 14, 18))] for name, cuts in summary["thresholds"].items()]
    return [
        f"Calibrated on {many(summary['rows_in'], 'row')}, by {summary['weight']}, in {summary['seconds']:.1f} s.",
        "",
        *align(table, "<>>>>>"),
        "",
        f"Wrote {summary['output']}. Pass it to `riffle bucket` or `riffle run` as --thresholds.",
    ]


def _dry_run(summary: _Summary) -> list[str]:
    lines = [
        "Dry run: nothing was written.",
        f"Input: {many(summary['files_in'], 'file')}, {size(summary['bytes_in'])}.",
        *(f"Change: {change}" for change in summary["changes"]),
        f"Would run {many(summary['units_to_run'], 'unit')} and reuse {summary['units_reused']:,}.",
    ]
    if summary["not_yet_planned"]:
        lines.append(f"Then comes what depends on them: {', '.join(summary['not_yet_planned'])}.")
    return lines + (_forecast(summary) if "forecast" in summary else [])


def _forecast(summary: _Summary) -> list[str]:
    forecast, free, in_scratch = summary["forecast"], summary["free_bytes"], summary["scratch_free_bytes"]
    spills = forecast["spill_bytes"]
    disks = [("the output's disk", forecast["bytes"] + (spills if in_scratch is None else 0), free)]
    disks += [("--scratch", spills, in_scratch)] * (in_scratch is not None)
    lines = [
        f"The whole job, estimated: {many(forecast['units'], 'unit')}, {many(forecast['files'], 'file')}, "
        f"{size(forecast['bytes'])}" + (f", and {size(spills)} of temporary files." if spills else ".")
    ]
    for disk, needed, available in disks:
        warning = " That may not be enough." * (needed > available and not summary["units_reused"])
        lines.append(f"It needs up to {size(needed)} on {disk}, which has {size(available)} free.{warning}")
    return lines


def _detached(summary: _Summary) -> list[str]:
    jobs = [f"SLURM job {job}: {phase}" for job, phase in zip(summary["slurm_jobs"], summary["phases"], strict=True)]
    return [*jobs, f"Logs: {summary['logs']}", f"Follow it with: riffle status {shlex.quote(summary['output'])}"]


_BY_STAGE = {
    "dedup": _dedup,
    "tokenize": _tokenize,
    "run": _run,
    "annotate": _annotate,
    "bucket": _bucket,
    "shuffle": _shuffle,
    "calibrate": _calibrate,
}


def _category_rows(categories: Mapping[str, int]) -> list[list[str]]:
    total = sum(categories.values())
    counts = [*categories.items(), ("Total", total)]
    return [
        ["Category", "Rows", "Share"],
        *([name, f"{rows:,}", f"{rows / (total or 1):.1%}"] for name, rows in counts),
    ]


def _headline(verb: str, summary: _Summary, rows: str = "rows_out") -> str:
    return (
        f"{verb} {many(summary[rows], 'row')} from {many(summary['files_in'], 'file')} in "
        f"{summary['seconds']:.1f} s ({many(summary['units_run'], 'unit')} run, {summary['units_reused']:,} reused)."
    )


def _written(summary: _Summary, noun: str) -> str:
    return f"{summary['output']} holds {many(summary['files_out'], noun)}, {size(summary['bytes_out'])}."
