"""What a stage prints: when it is finished, after a dry run, and when its jobs are left in SLURM's queue."""

import os
import shlex
import textwrap
from collections.abc import Mapping
from typing import Any

from riffle.cli.printing.recipes import describe_funnel
from riffle.cli.printing.training import describe_training
from riffle.cli.text import align, size
from riffle.phrases import many
from riffle.storage.remote.stores import is_address

_Summary = Mapping[str, Any]
_VERBS = {
    "dedup": "deduplicated",
    "annotate": "annotated",
    "calibrate": "calibrated",
    "bucket": "bucketed",
    "shuffle": "shuffled",
    "tokenize": "tokenized",
}


def _build(summary: _Summary) -> list[str]:
    shards = {**summary, "output": os.path.join(summary["output"], "data")}
    tokens = {
        **summary,
        "bytes_out": summary.get("bytes_of_tokens"),
        "output": os.path.join(summary["output"], "tokens"),
    }
    return [
        _headline("Read", summary, "rows_in"),
        *describe_funnel(summary),
        *(["", *_groups(summary)] if summary["groups"] else ()),
        *_unscored(summary),
        "",
        _written(shards, "shard") if summary["rows_out"] else "No row is left to train on.",
        *_held_out(summary),
        *(_tokens(tokens | {"data_path": summary["data_path"] and "data_path.txt"}) if tokens["bytes_out"] else ()),
        _report(summary["report"]),
        *(_forecast(summary["forecast"]) if "forecast" in summary else ()),
    ]


def _forecast(forecast: _Summary) -> list[str]:
    seconds, tokens = forecast["processor_seconds"], forecast["tokens"]
    time = next(
        (f"{seconds / n:,.1f} {unit}" for n, unit in ((3600, "h"), (60, "min")) if seconds >= n), f"{seconds} s"
    )
    table = [
        ["  Rows", f"{forecast['rows']:,} of {forecast['rows_in']:,}"],
        ["  Tokens", "not counted: give [output] `token_files` or `shares`" if tokens is None else f"{tokens:,}"],
        *(["  Passes", f"{group}: {own:.2f}"] for group, own in forecast["passes"].items()),
        ["  Disk", f"{size(forecast['disk_bytes'])}, and {size(forecast['temporary_bytes'])} more while it runs"],
        ["  Processor time", time],
    ]
    heading = f"This was a sample of {100 * forecast['share']:.3g}% of the input. The forecast for all of it:"
    return ["", heading, *align(table, "<<"), *textwrap.wrap(forecast["note"], 100)]


def _groups(summary: _Summary) -> list[str]:
    groups = summary["groups"]
    total = {key: sum(own.get(key, 0) for own in groups.values()) for key in ("rows_out", "tokens")}
    columns = {
        "Rows": "{rows_out:,}",
        "Tokens": "{tokens:,}",
        "Share": "{reached:.1%}",
        "Asked": "{share:.1%}",
        "Passes": "{passes:.2f}",
    }
    first = next(iter(groups.values()))
    shown = list(columns) if "share" in first else ["Rows", "Passes"] if "passes" in first else ["Rows"]
    rows = [
        [
            name,
            *(columns[title].format(**own, reached=own.get("tokens", 0) / (total["tokens"] or 1)) for title in shown),
        ]
        for name, own in groups.items()
    ]
    last = ["Total", *(columns[title].format(**total) if title in ("Rows", "Tokens") else "" for title in shown)]
    return align([["Group", *shown], *rows, last], "<" + ">" * len(shown))


def _run(summary: _Summary) -> list[str]:
    stages = summary["stages"]
    *verbs, last = (_VERBS[name] for name in stages if name in _VERBS)
    return [
        _headline(f"{', '.join(verbs)} and {last}".capitalize(), summary, "rows_in"),
        *(_dropped(stages["dedup"], summary["output"]) if "dedup" in stages else ()),
        "",
        *(_blend(summary) if "sources" in summary else _categories(summary)),
        *_unscored(summary),
        "",
        *([_written(stages["shuffle"]["categories"]["blend"], "shard")] if "sources" in summary else ()),
        *_held_out(summary),
        *(_tokens(stages["tokenize"]) if "tokenize" in stages else ()),
        # A holdout is used whole, so no split can leave it empty.
        *(_tokens(stages["holdout_tokens"] | {"small_prefixes": {}}) if "holdout_tokens" in stages else ()),
        _report(summary["report"]),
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


def _unscored(summary: _Summary) -> list[str]:
    pages = summary.get("unscored_for_language", {})
    lines = [
        f"Left {many(n, 'page')} in another language than English unscored by {name}." for name, n in pages.items()
    ]
    return ["", *lines, *textwrap.wrap(summary["advice"], 100, break_on_hyphens=False)] if pages else []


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
        listing = os.path.join(summary["output"], summary["data_path"])
        lines.append(
            f"Paste the content of {listing} after Megatron's --data-path: its paths need their quotes."
            if summary["data_path_is_quoted"]
            else f"Give Megatron --data-args-path {listing}"
        )
    if small := summary["small_prefixes"]:
        prefix, documents = min(small.items(), key=lambda pair: pair[1])
        others = ", and is not the only small prefix" * (len(small) > 1)
        lines += textwrap.wrap(
            f"{prefix} has only {many(documents, 'document')}{others}. Megatron hangs if a share of --split gets none "
            "of them: use --split 100,0,0, or --train-data-path with other files to validate on.",
            100,
            break_on_hyphens=False,
            break_long_words=False,
        )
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
        *_unscored(summary),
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


def _report(report: _Summary) -> str:
    warnings = len(report["warnings"])
    return f"Report: {report['file']}" + f" ({many(warnings, 'warning')})" * bool(warnings)


def _written(summary: _Summary, noun: str) -> str:
    return f"{summary['output']} holds {many(summary['files_out'], noun)}, {size(summary['bytes_out'])}."


def describe_dry_run(summary: _Summary) -> list[str]:
    lines = [
        "Dry run: nothing was written.",
        f"Input: {many(summary['files_in'], 'file')}, {size(summary['bytes_in'])}.",
        *(f"Change: {change}" for change in summary["changes"]),
        f"Would run {many(summary['units_to_run'], 'unit')} and reuse {summary['units_reused']:,}.",
    ]
    if summary["not_yet_planned"]:
        lines.append(f"Then comes what depends on them: {', '.join(summary['not_yet_planned'])}.")
    return lines + (_estimate(summary) if "forecast" in summary else [])


def _estimate(summary: _Summary) -> list[str]:
    forecast, free, in_scratch = summary["forecast"], summary["free_bytes"], summary["scratch_free_bytes"]
    spills = forecast["spill_bytes"]
    disks = [("the output's disk", forecast["bytes"] + (spills if in_scratch is None else 0), free)]
    disks += [("--scratch", spills, in_scratch)] * (in_scratch is not None)
    lines = [
        f"The whole job, estimated: {many(forecast['units'], 'unit')}, {many(forecast['files'], 'file')}, "
        f"{size(forecast['bytes'])}" + (f", and {size(spills)} of temporary files." if spills else ".")
    ]
    for disk, needed, available in (own for own in disks if own[1] and own[2] is not None):
        warning = " That may not be enough." * (needed > available and not summary["units_reused"])
        lines.append(f"It needs up to {size(needed)} on {disk}, which has {size(available)} free.{warning}")
    return lines


def describe_detached(summary: _Summary) -> list[str]:
    jobs = [f"SLURM job {job}: {phase}" for job, phase in zip(summary["slurm_jobs"], summary["phases"], strict=True)]
    jobs += [f"Submitted when it is due: {phase}" for phase in summary["later_phases"]]
    # Of an output in a store the jobs are noted in --scratch, which `status` does not know.
    output = summary["output"]
    command = "the same command, without --detach" if is_address(output) else f"riffle status {shlex.quote(output)}"
    return [*jobs, f"Logs: {summary['logs']}", f"Follow it with: {command}"]


BY_STAGE = {
    "build": _build,
    "dedup": _dedup,
    "tokenize": _tokenize,
    "run": _run,
    "annotate": _annotate,
    "bucket": _bucket,
    "shuffle": _shuffle,
    "calibrate": _calibrate,
    "train": describe_training,
}
