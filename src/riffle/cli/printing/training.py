"""What `riffle train` prints."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from riffle.cli.text import align, shortened, size
from riffle.phrases import many

_Summary = Mapping[str, Any]
_LONGEST_NAME = 40
_DOMINANT_SHARE = 0.8


def describe_training(summary: _Summary) -> list[str]:
    what = f"{len(summary['classes'])} classes" if "classes" in summary else "a score"
    blank = f" Passed over {many(summary['rows_dropped'], 'blank text')}." * bool(summary["rows_dropped"])
    return [
        f"Learnt {what} from {summary['label']} in {many(summary['rows_out'], 'row')}, in {summary['seconds']:.1f} s."
        + blank,
        "",
        f"On {many(summary['rows_tried'], 'row')} that were held out"
        + ", a fifth at a time" * (summary["folds"] > 1)
        + ":",
        *(_of_classes(summary) if "classes" in summary else _of_score(summary)),
        "",
        *_advice(summary),
        f"Wrote {summary['output']} ({size(summary['bytes_out'])}), trained on all rows. In a recipe or a profile:",
        '  kind = "lite"',
        f"  model = {json.dumps(summary['output'], ensure_ascii=False)}",
        f'  column = "my_{summary["predicts"]}"',
    ]


def _advice(summary: _Summary) -> Iterator[str]:
    if not summary["beats_baseline"]:
        yield "That is no better than the guess. Check the labels, or add rows."
    if summary.get("may_be_classes"):
        yield "If these whole numbers stand for classes, pass --predict class."
    if summary.get("may_be_score"):
        yield "These numbers are stored as strings, so they became classes. For a score, pass --predict score."
    is_missed = any(own["rows"] and own["recall"] < 0.5 for own in summary.get("classes", {}).values())
    if is_missed and summary["baseline"]["accuracy"] > _DOMINANT_SHARE:
        yield "It misses most rows of a rare class. To rank by one, label it true or false and pass --predict score."


def _of_score(summary: _Summary) -> list[str]:
    rows = {"  The model": summary["quality"], "  Always the median": summary["baseline"]}
    figures = {"auc": ("AUC", ".3f"), "spearman": ("Spearman", ".3f"), "mean_error": ("Mean error", ".3g")}
    shown = {key: figure for key, figure in figures.items() if key in summary["quality"]}
    table = [[name, *(format(own[key], style) for key, (_, style) in shown.items())] for name, own in rows.items()]
    return align([["", *(title for title, _ in shown.values())], *table], "<" + ">" * len(shown))


def _of_classes(summary: _Summary) -> list[str]:
    guess = summary["baseline"]
    whole = [
        ["", "Accuracy"],
        ["  The model", _share(summary["quality"]["accuracy"])],
        [f"  Always {shortened(guess['class'], _LONGEST_NAME)}", _share(guess["accuracy"])],
    ]
    each = [
        [f"  {shortened(name, _LONGEST_NAME)}", f"{own['rows']:,}", _share(own["recall"]), _share(own["precision"])]
        for name, own in sorted(summary["classes"].items(), key=lambda item: -item[1]["rows"])
    ]
    return [*align(whole, "<>"), "", *align([["  Class", "Rows", "Recall", "Precision"], *each], "<>>>")]


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
