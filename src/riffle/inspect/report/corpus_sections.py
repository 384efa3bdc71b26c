"""The sections of the page that come from the rows. Each is None where it has nothing to show."""

import math
from collections.abc import Iterable

from riffle.inspect.report import charts
from riffle.inspect.report.charts import Axis
from riffle.inspect.report.markup import Fragment, Html, join, note, section, table, tag, with_commands
from riffle.inspect.report.sketch import Counts, Sketch
from riffle.inspect.report.subject import Subject
from riffle.inspect.report.tally import GROUPS, NO_LABEL, ROWS, TIE, UNSCORED, DrawnRow, Score, Tally
from riffle.inspect.report.wording import number, percent, unit_of
from riffle.phrases import many

_ORIGINS = {
    "recipe": "from the recipe",
    "built in": "built in",
    "stored": "stored with the data",
    "--thresholds": "from a thresholds file",
}
_CLASS_TITLES = {"TopicClassifier": "Topics", "FormatClassifier": "Formats"}
_MOST_LABELS = 30
_SERIES_COLOURS = 4
# Finer bins would fall between the small whole numbers, and stay empty.
_LENGTH_BINS_IN_DECADE = 6


def categories(subject: Subject, tally: Tally) -> Html | None:
    if not tally.total:
        return None
    if tally.groups == [UNSCORED]:
        remedy = with_commands("`riffle annotate` or `riffle run` adds one.")
        return section("categories", "Categories", note("No row has a quality score with thresholds. ", remedy))
    amounts = {"rows": tally.rows, **{unit_of(name): length.totals for name, length in tally.measures.items()}}
    columns: list[tuple[Fragment, str]] = [("Category", "key"), ("", "bar wide")]
    columns += [(unit[:1].upper() + unit[1:] if " " not in unit else unit, "number") for unit in amounts]
    rows: list[list[Fragment]] = [
        [
            _group_name(group),
            charts.stacked_bar(_by_group(tally.rows, [group]), int(tally.rows.max())),
            *(_with_share(int(counts[group]), int(counts.sum())) for counts in amounts.values()),
        ]
        for group in tally.groups
    ]
    rows.append(["Total", None, *(join(int(counts.sum()), " ", tag("small")) for counts in amounts.values())])
    remark = None
    if subject.judging.tries_cuts and tally.rows_recategorized:
        moved = many(tally.rows_recategorized, "row")
        remark = note(f"As the thresholds given to this report would sort them: {moved} would change category.")
    return section("categories", "Categories", remark, table(columns, rows, total=True))


def scores(tally: Tally) -> Html | None:
    shown = [(name, score) for name, score in tally.scores.items() if score.sketch.size]
    ranked = [_quality_score(name, score, tally) for name, score in shown if score.cuts]
    others = [
        tag(
            "figure",
            tag("h3", name),
            note(_spread(score.sketch, tally), " It has no thresholds."),
            charts.histogram(name, score.sketch, Axis.for_scores(score.sketch, ())),
        )
        for name, score in shown
        if not score.cuts
    ]
    if others and ranked:
        folded = tag("details", tag("summary", many(len(others), "other score")), _pair(others))
        return section("scores", "Scores", _group_legend(range(UNSCORED)), ranked, folded)
    if ranked:
        return section("scores", "Scores", _group_legend(range(UNSCORED)), ranked)
    return section("scores", "Scores", _pair(others)) if others else None


def _quality_score(name: str, score: Score, tally: Tally) -> Html:
    cuts, origin = next(iter(score.cuts))
    values = charts.histogram(name, score.sketch, Axis.for_scores(score.sketch, cuts), cuts)
    buckets = charts.bucket_chart(name, score.buckets[ROWS])
    return tag(
        "article",
        tag("h3", name),
        note(_spread(score.sketch, tally)),
        _pair(
            tag("figure", tag("figcaption", "Rows by score, with the 19 cuts"), values),
            tag("figure", tag("figcaption", "Rows by bucket, and the 5% that each is due"), buckets),
        ),
        tag("details", tag("summary", f"The cuts, {_ORIGINS[origin]}"), note(", ".join(f"{c:.6g}" for c in cuts))),
    )


def _spread(sketch: Sketch, tally: Tally) -> str:
    some = f" In {sketch.size:,} of {many(tally.total, 'row')}." * (sketch.size < tally.total)
    return f"From {number(sketch.least)} to {number(sketch.greatest)}, median {number(sketch.quantile(0.5))}.{some}"


def deciders(tally: Tally) -> Html | None:
    names = list(tally.quality_scores)
    if not names:
        return None
    title = "Which score decided the category"
    if len(names) == 1:
        return section("deciders", title, note(f"{names[0]} is the only quality score, so it decided every row."))
    series = [(name, name, f"series-{index % _SERIES_COLOURS}") for index, name in enumerate(names)]
    series.append((TIE, "A tie", "unscored"))
    rows = []
    for group in range(UNSCORED):
        parts = [(label, colour, int(tally.deciders[name][group])) for name, label, colour in series]
        whole = sum(count for *_, count in parts)
        rows.append([GROUPS[group], charts.stacked_bar(parts, whole), *(percent(part[2], whole) for part in parts)])
    dots = [(tag("span", charts.swatch("", c), title=label, aria_label=label), "number") for _, label, c in series]
    return section(
        "deciders",
        title,
        note("A row takes the highest bucket that any of its scores gives it."),
        charts.legend((label, colour) for _, label, colour in series),
        table([("Category", "key"), ("", "bar wide"), *dots], rows),
    )


def classes(tally: Tally) -> Html | None:
    columns = dict.fromkeys(column for column, label in tally.classes if label != NO_LABEL)
    if not columns:
        return None
    legend = _group_legend(tally.groups) if tally.groups != [UNSCORED] else None
    return section("classes", "Classes by category", legend, _pair(_class_table(column, tally) for column in columns))


def _class_table(column: str, tally: Tally) -> Html:
    counted = [(label, counts) for (own, label), counts in tally.classes.items() if own == column]
    counted.sort(key=lambda pair: (-pair[1].sum(), pair[0]))
    if rest := counted[_MOST_LABELS:]:
        counted[_MOST_LABELS:] = [(f"({len(rest):,} more)", sum((counts for _, counts in rest[1:]), rest[0][1]))]
    rows = (
        [label, _with_share(total, tally.total), charts.stacked_bar(_by_group(counts, tally.groups), total)]
        for label, counts in counted
        for total in [int(counts.sum())]
    )
    headings = [(_CLASS_TITLES.get(column, column), "name"), ("Rows", "number"), ("Categories", "bar")]
    return tag("figure", table(headings, rows))


def lengths(tally: Tally) -> Html | None:
    blocks = []
    for name, length in tally.measures.items():
        sketch, unit = length.sketch, unit_of(name)
        axis = Axis.for_lengths(sketch)
        bins = round(math.log10(axis.high / axis.low)) * _LENGTH_BINS_IN_DECADE
        figures = {
            "Shortest": sketch.least,
            "10% are at most": sketch.quantile(0.1),
            "Median": sketch.quantile(0.5),
            "Mean": int(length.totals.sum()) / sketch.size,
            "90% are at most": sketch.quantile(0.9),
            "Longest": sketch.greatest,
        }
        caption = f"Rows by {unit}" + f", known for {sketch.size:,} of them" * (sketch.size < tally.total)
        chart = tag("figure", tag("figcaption", caption), charts.histogram(unit, sketch, axis, most_bins=bins))
        listed = table([("Length", "key"), (unit, "number")], ([key, round(value)] for key, value in figures.items()))
        blocks.append(_pair(chart, listed))
    return section("lengths", "Document lengths", blocks) if blocks else None


def samples(subject: Subject, tally: Tally) -> Html | None:
    folder = f"{subject.step.folder}/" if subject.step else ""
    blocks = [
        join(
            tag("h3", _group_name(group)) if tally.groups != [UNSCORED] else None,
            tag("div", (_sample(sample, folder, tally) for sample in tally.samples[group]), class_="cards"),
        )
        for group in tally.groups
        if tally.samples[group]
    ]
    return section("samples", "Sample documents", note("Drawn at random, and cut short."), blocks) if blocks else None


def _sample(sample: DrawnRow, folder: str, tally: Tally) -> Html:
    known = {name: value for name, value in sample.numbers.items() if math.isfinite(value)}
    facts = [f"{name} {number(value)}" for name, value in known.items() if name in tally.scores]
    facts += [f"{value:,.0f} {unit_of(name)}" for name, value in known.items() if name in tally.measures]
    lines = (line for line in (sample.excerpt or "").split("\n") if line.strip())
    return tag(
        "figure",
        tag("blockquote", "\n".join(lines) or tag("em", "No text"), dir="auto"),
        tag(
            "figcaption",
            tag("p", (tag("span", fact) for fact in facts), class_="facts"),
            tag("p", sample.address or join(f"{folder}{sample.piece.file.name}, row ", tally.row_in_file(sample))),
        ),
    )


def _pair(*children: Fragment) -> Html:
    """Side by side, where there is room."""
    return tag("div", *children, class_="pair")


def _with_share(part: int, whole: int) -> Html:
    return join(part, " ", tag("small", percent(part, whole)))


def _group_name(group: int) -> Html:
    return charts.swatch(GROUPS[group], charts.colour_of(group))


def _group_legend(groups: Iterable[int]) -> Html:
    return charts.legend((GROUPS[group], charts.colour_of(group)) for group in groups)


def _by_group(counts: Counts, groups: Iterable[int]) -> list[tuple[str, str, int]]:
    return [(GROUPS[group], charts.colour_of(group), int(counts[group])) for group in groups]
