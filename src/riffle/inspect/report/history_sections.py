"""The sections of the page that come from riffle's records. Each is None where it has nothing to show."""

import json
from collections import Counter
from typing import Any

from riffle.annotators.quality import ALL_CATEGORIES
from riffle.inspect.report.history import ANNOTATOR, FinishedStage, History
from riffle.inspect.report.markup import Fragment, Html, join, note, section, table, tag
from riffle.inspect.report.wording import percent, size
from riffle.phrases import many

_CHANGES = {
    "rows_rejected": "Rejected",
    "rows_dropped": "Dropped",
    "rows_held_out": "Held out",
    "rows_repeated": "Repeated",
}
_MOST_REASONS = 20


def steps(history: History) -> Html | None:
    if not history.steps:
        return None
    changes = {key: title for key, title in _CHANGES.items() if history.total(key)}
    counts = {"rows_in": "Rows in", **changes, "rows_out": "Rows out"}
    rows: list[list[Fragment]] = [
        [stage, *(history.total(key, stage) for key in counts)] for stage in history.by_stage()
    ]
    return section(
        "steps",
        "What each step removed",
        None if changes else note("Nothing: every row that came in went out."),
        table([("Step", "key"), *((title, "number") for title in counts.values())], rows),
    )


def training_files(history: History) -> Html | None:
    made = sorted((step for step in history.steps if step.stage in ("shuffle", "tokenize")), key=_best_first)
    if not made:
        return None
    has_tokens = any("tokens" in step.summary for step in made)
    columns = [("Folder", "name"), *((h, "number") for h in ("Rows", *["Tokens"] * has_tokens, "Files", "Size"))]
    rows = (
        [
            f"{step.folder}/",
            step.count("rows_out"),
            *[step.summary.get("tokens")] * has_tokens,
            step.count("files_out"),
            size(step.count("bytes_out")),
        ]
        for step in made
    )
    blends = (_blend(step) for step in made if step.stage == "shuffle" and step.summary.get("sources"))
    return section("files", "Files to train on", table(columns, rows), blends)


def _best_first(step: FinishedStage) -> tuple[str, int]:
    name = step.folder.rpartition("/")[2]
    return step.stage, ALL_CATEGORIES.index(name) if name in ALL_CATEGORIES else len(ALL_CATEGORIES)


def _blend(step: FinishedStage) -> Html:
    sources = step.summary["sources"]
    whole = sum(source.get("bytes", 0) for source in sources.values())
    rows = (
        [
            name,
            source.get("rows_in"),
            source.get("rows_out"),
            join(size(source.get("bytes", 0)), " ", tag("small", percent(source.get("bytes", 0), whole))),
        ]
        for name, source in sources.items()
    )
    columns = [("Source", "name"), ("Rows in", "number"), ("Rows out", "number"), ("Size", "number")]
    return join(tag("h3", f"What {step.folder}/ is made of"), table(columns, rows))


def rejected(history: History) -> Html | None:
    if not history.total("rows_rejected"):
        return None
    rows = _by_kind(history, "rejected")
    first = table([("File", "name"), ("Place", "key"), ("Reason", "name")], history.rejects)
    return section(
        "rejected",
        "Rejected rows",
        table([("Step", "key"), ("Reason", "name"), ("Rows", "number")], rows) if rows else None,
        join(tag("h3", "The first in _rejected/"), first) if history.rejects else None,
    )


def changed_values(history: History) -> Html | None:
    rows = _by_kind(history, "repairs")
    columns = [("Step", "key"), ("Kind", "name"), ("Values", "number")]
    return section("changed", "Values changed", table(columns, rows)) if rows else None


def _by_kind(history: History, key: str) -> list[list[Fragment]]:
    return [[stage, *pair] for stage in history.by_stage() for pair in _commonest(history.counter(key, stage))]


def _commonest(counts: Counter[str]) -> list[tuple[str, int]]:
    ranked = sorted((+counts).items(), key=lambda pair: (-pair[1], pair[0]))
    if rest := ranked[_MOST_REASONS:]:
        ranked[_MOST_REASONS:] = [(f"({many(len(rest), 'other')})", sum(count for _, count in rest))]
    return ranked


def settings(history: History) -> Html | None:
    models: dict[tuple[str, str], None] = {}
    options: dict[tuple[str, str, str], None] = {}
    for step in history.steps:
        for key, value in step.settings.items():
            if key.startswith(ANNOTATOR):
                described = {part: own for part, own in value.items() if part != "thresholds" and own is not None}
                models[key.removeprefix(ANNOTATOR), _plain(described)] = None
            elif key != "columns" and not key.startswith("thresholds of "):  # The models and scores show those.
                options[step.stage, key, _plain(value)] = None
    if not options and not models:
        return None
    return section(
        "settings",
        "Settings and models",
        table([("Column", "name"), ("Made by", "name")], models) if models else None,
        table([("Step", "label"), ("Setting", "name"), ("Value", "name")], options) if options else None,
    )


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_plain(item)}" for key, item in value.items()) or "none"
    return value if isinstance(value, str) and value.isprintable() else json.dumps(value, ensure_ascii=False)
