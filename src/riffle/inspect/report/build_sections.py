"""The sections that only a build has. Each is None where it has nothing to show."""

from collections.abc import Iterator, Mapping
from typing import Any

from riffle.inspect.report import charts
from riffle.inspect.report.charts import Axis
from riffle.inspect.report.fates import Commonest, Fates, Reason, RowFate
from riffle.inspect.report.markup import Fragment, Html, join, note, section, table, tag
from riffle.inspect.report.sketch import Sketch
from riffle.inspect.report.subject import Build
from riffle.inspect.report.wording import number, percent, size
from riffle.phrases import many

_MOST_OPEN_SOURCES = 4
_MOST_REASONS = 40
_LONGEST_NAME, _LONGEST_URL = 80, 200
_SPREAD_BINS = 40


def sample_notice(build: Build) -> Html | None:
    if not build.is_sample:
        return None
    caveat = (
        "Every figure here is of the sample. The rate of duplicates does not carry over to the whole input, "
        "where more pages meet their copies."
    )
    return tag("aside", tag("h2", "This build is of a sample"), tag("p", caveat), id="sample", class_="warns")


def funnel(build: Build) -> Html:
    counts = build.counts
    around = {
        "rows_rejected": "Bad records skipped before that",
        "rows_held_out": "Held out",
        "rows_repeated": "Added by repeats",
    }
    ends = [f"{label}: {counts[key]:,}. " for key, label in around.items() if counts[key]]
    remarks = [
        tag("li", tag("strong", own["step"]), " ", own["text"], class_="warning" if own["is_warning"] else None)
        for own in counts["funnel"]["remarks"]
    ]
    return section(
        "funnel",
        "What each step left",
        _funnel_table(counts["funnel"]["total"]),
        note(ends, f"The shards hold {many(counts['rows_out'], 'row')}."),
        tag("ul", remarks) if remarks else None,
    )


def _funnel_table(funnel: Mapping[str, Any]) -> Html:
    rows: list[list[Fragment]] = []
    before = funnel["rows"]
    for name, left in [(tag("em", "Read"), funnel), *funnel["steps"].items()]:
        dropped = before - left["rows"]
        rows.append(
            [
                name,
                charts.stacked_bar([("Left", "high", left["rows"]), ("Dropped", "low", dropped)], funnel["rows"]),
                _with_share(dropped, dropped, before) if dropped else None,
                _with_share(left["rows"], left["rows"], funnel["rows"]),
                _with_share(size(left["bytes"]), left["bytes"], funnel["bytes"]),
            ]
        )
        before = left["rows"]
    numbers = ((title, "number") for title in ("Dropped", "Rows left", "Text left"))
    return tag("div", table([("Step", "label"), ("", "bar"), *numbers], rows), class_="funnel")


def sources(build: Build) -> Html | None:
    funnels = build.counts["funnel"]["sources"]
    if len(funnels) < 2:
        return None
    blocks = []
    for name, own in funnels.items():
        last = [own, *own["steps"].values()][-1]
        kept = f" {last['rows']:,} of {many(own['rows'], 'row')} left, {size(last['bytes'])} of {size(own['bytes'])}"
        heading = tag("summary", tag("strong", name), kept)
        blocks.append(
            tag("details", heading, _funnel_table(own), open="" if len(funnels) <= _MOST_OPEN_SOURCES else None)
        )
    return section("sources", "Each source", blocks)


def reasons(build: Build, fates: Fates) -> Html | None:
    blocks = [_step(name, build, fates) for name, step in build.counts["steps"].items() if step["dropped"]]
    how = note("A row counts under the first rule that it broke. Open a reason for pages drawn at random.")
    return section("reasons", "Why rows were dropped", how, blocks) if blocks else None


def _step(name: str, build: Build, fates: Fates) -> Html:
    step, where = build.counts["steps"][name], build.settings.get(f"step {name}", {}).get("where")
    condition = note("It keeps a row where ", tag("code", where)) if where else None
    counted = list(step["dropped"].items())
    shown = [
        _reason((name, reason), rows, step["rows_in"], fates, is_open=not at)
        for at, (reason, rows) in enumerate(counted[:_MOST_REASONS])
    ]
    rest = [rows for _, rows in counted[_MOST_REASONS:]]
    more = note(f"And {many(sum(rest), 'row')} for {many(len(rest), 'other reason')}.") if rest else None
    return tag("article", tag("h3", name), condition, shown, more)


def _reason(reason: Reason, rows: int, met: int, fates: Fates, *, is_open: bool) -> Html:
    sketch, pages = fates.spreads.get(reason), fates.samples.get(reason, [])
    heading = tag(
        "summary",
        tag("strong", reason[1]),
        f" {many(rows, 'row')}, {percent(rows, met)} of those that reached the step.",
        f" {_spread(sketch)}" if sketch else None,
    )
    chart = None
    if sketch and sketch.least < sketch.greatest:
        bars = charts.histogram(reason[1], sketch, Axis.for_scores(sketch, ()), most_bins=_SPREAD_BINS)
        chart = tag("figure", tag("figcaption", "Rows by the value that broke the rule"), bars)
    if any(page.repeats in fates.originals for page in pages):
        cards = [tag("div", _with_original(page, fates), class_="cards beside") for page in pages]
    else:
        cards = [tag("div", (_card(page, _detail(page)) for page in pages), class_="cards")]
    return tag("details", heading, chart, cards, open="" if is_open else None)


def _spread(sketch: Sketch) -> str:
    if sketch.least == sketch.greatest:
        return f"The value is {number(sketch.least)}."
    return f"Values from {number(sketch.least)} to {number(sketch.greatest)}, median {number(sketch.quantile(0.5))}."


def _with_original(page: RowFate, fates: Fates) -> Iterator[Html]:
    original = fates.originals.get(page.repeats) if page.repeats else None
    yield _card(page, "The copy" if original else _detail(page))
    if original:
        fate = f"dropped by {original.dropped_by}" if original.dropped_by else "kept"
        yield _card(original, f"The page that it repeats, {fate}")


def _detail(page: RowFate) -> str | None:
    try:
        return f"Value {float(page.detail):.6g}" if page.detail else None
    except ValueError:
        return page.detail


def _card(page: RowFate, fact: str | None) -> Html:
    source, file, row = page.address
    lines = "\n".join(line for line in page.excerpt.split("\n") if line.strip())
    is_cut = len(page.excerpt.encode()) < page.bytes
    facts = (tag("span", own) for own in (fact, size(page.bytes)) if own)
    caption = tag(
        "figcaption",
        tag("p", facts, class_="facts"),
        tag("p", _cut(page.url, _LONGEST_URL)) if page.url else None,
        tag("p", f"{source}/{file}, row {row}"),
    )
    return tag("figure", tag("blockquote", lines + "…" * is_cut or tag("em", "No text"), dir="auto"), caption)


def shares(build: Build) -> Html | None:
    groups = build.counts["groups"]
    first: Mapping[str, Any] = next(iter(groups.values()), {})
    if len(groups) < 2 and "passes" not in first:
        return None
    measure = "tokens" if "share" in first else "rows_out"
    whole = sum(own[measure] for own in groups.values())
    lines = [
        {
            "Rows": own["rows_out"],
            **({"Tokens": own["tokens"], "Asked": percent(own["share"], 1)} if "share" in own else {}),
            "Reached" if "share" in own else "Share": percent(own[measure], whole),
            **({"Passes": number(own["passes"])} if "passes" in own else {}),
        }
        for own in groups.values()
    ]
    rows = ([name, *line.values()] for name, line in zip(groups, lines, strict=True))
    return section(
        "shares", "Groups in the shards", table([("Group", "label"), *((h, "number") for h in lines[0])], rows)
    )


def commonest(key: str, noun: str, found: Commonest | None) -> Html | None:
    if found is None:
        return None

    def listing(caption: str, values: list[tuple[str, int, int]]) -> Html:
        rows = (
            [_cut(name, _LONGEST_NAME), *(_with_share(n, n, whole) for n, whole in zip(own, found.totals, strict=True))]
            for name, *own in values
        )
        listed = table([(noun.capitalize(), "label"), ("Read", "number"), ("Kept", "number")], rows)
        return tag("figure", tag("h3", caption), listed if values else note("None."))

    both = tag("div", listing("Before the steps", found.read), listing("After the steps", found.kept), class_="pair")
    read, kept = found.totals
    return section(key, f"Top {noun}s", note(f"Of the {many(read, 'row')} with a {noun}; {kept:,} kept."), both)


def _with_share(shown: Fragment, part: int, whole: int) -> Html:
    return join(shown, " ", tag("small", percent(part, whole) if whole else None))


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[:longest]}…"
