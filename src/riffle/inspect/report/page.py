"""The whole page, and the summary that it carries for riffle to read back."""

import base64
import hashlib
import html
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from riffle._version import __version__
from riffle.inspect.report import build_sections, corpus_sections, history_sections
from riffle.inspect.report.fates import Fates
from riffle.inspect.report.findings import Finding, can_judge_fit
from riffle.inspect.report.markup import Fragment, Html, join, note, start_tag, tag, with_commands
from riffle.inspect.report.subject import Subject
from riffle.inspect.report.tally import UNSCORED, Tally
from riffle.inspect.report.wording import compact, percent, size, unit_of
from riffle.phrases import many
from riffle.storage.fetching import start_of
from riffle.storage.places import Place

_OPENING = '<!doctype html>\n<html lang="en"><head><meta charset="utf-8"><meta name="riffle-report" content="'
_SUMMARY = re.compile(re.escape(_OPENING) + '([^"]*)">.*</html>\n', re.DOTALL)


def is_report(path: Place) -> bool:
    return start_of(path, len(_OPENING)) == _OPENING.encode()


def read_summary(path: Place) -> dict[str, Any]:
    """Empty unless the file is a whole report."""
    try:
        found = _SUMMARY.fullmatch(path.read_text(encoding="utf-8"))
        return json.loads(html.unescape(found[1])) if found else {}
    except (OSError, ValueError):
        return {}


def render(subject: Subject, tally: Tally, fates: Fates, warnings: Sequence[Finding], summary: dict[str, Any]) -> bytes:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    # Should a string ever escape its escaping, it can still run nothing, load nothing and restyle nothing.
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    head = join(
        start_tag("meta", http_equiv="Content-Security-Policy", content=policy),
        start_tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"Corpus report: {subject.name}"),
        tag("style", Html(style)),
    )
    history = subject.history
    body = tag(
        "main",
        tag("header", tag("h1", "Corpus report"), note(_describe_source(subject))),
        _opening(subject, tally, fates, warnings),
        corpus_sections.scores(tally),
        corpus_sections.deciders(tally),
        corpus_sections.classes(tally),
        corpus_sections.lengths(tally),
        corpus_sections.samples(subject, tally),
        history_sections.rejected(history),
        history_sections.changed_values(history),
        history_sections.training_files(history),
        history_sections.settings(history),
        tag("footer", note(f"riffle {__version__}. Counts are exact; medians and other quantiles are within 0.1%.")),
    )
    return f'{_OPENING}{html.escape(json.dumps(summary))}">{head}</head>\n<body>{body}</body></html>\n'.encode()


def _opening(subject: Subject, tally: Tally, fates: Fates, warnings: Sequence[Finding]) -> Fragment:
    overview = [_verdict(subject, tally, warnings), _totals(subject, tally)]
    categories = corpus_sections.categories(subject, tally)
    if not (build := subject.build):
        return [overview, categories, history_sections.steps(subject.history)]
    return [
        build_sections.sample_notice(build),
        build_sections.funnel(build),
        overview,
        build_sections.sources(build),
        build_sections.reasons(build, fates),
        build_sections.shares(build),
        build_sections.commonest("domains", "domain", fates.domains),
        build_sections.commonest("languages", "language", fates.languages),
        categories if tally.groups != [UNSCORED] else None,
    ]


def _describe_source(subject: Subject) -> str:
    files = subject.source.files
    volume = f"{many(len(files), 'file')}, {size(sum(file.size for file in files))}"
    if subject.judging.is_of_fates:
        return "The output of riffle build. Totals, scores and lengths count each row that is trained on once."
    if subject.step:
        return f"The output of riffle run. Each row counts once, as it lies in {subject.step.folder}/ ({volume})."
    return f"{subject.name} ({volume})"


def _verdict(subject: Subject, tally: Tally, warnings: Sequence[Finding]) -> Html:
    if warnings:
        items = (tag("li", tag("strong", found.headline), " ", with_commands(found.detail)) for found in warnings)
        heading = tag("h2", many(len(warnings), "warning"))
        return tag("aside", heading, tag("ul", items), id="verdict", class_="warns")
    checked = ["No row was rejected." if subject.history.steps else "Every row could be read."]
    if scores := tally.quality_scores.values():
        if all(can_judge_fit(score, subject) for score in scores):
            checked.append("The thresholds fit this corpus.")
        else:
            reason = "these rows were chosen by category" if subject.is_selection else "there are too few rows"
            checked.append(f"Whether the thresholds fit was not checked: {reason}.")
    return tag("aside", tag("h2", "No warnings"), tag("p", " ".join(checked)), id="verdict")


def _totals(subject: Subject, tally: Tally) -> Html:
    figures = {"rows": compact(tally.total)}
    figures |= {unit_of(name): compact(int(length.totals.sum())) for name, length in tally.measures.items()}
    if tally.rows[:-1].any():
        figures["High or Medium-High"] = percent(int(tally.rows[:2].sum()), tally.total)
    if subject.step or subject.judging.is_of_fates:
        figures["rows in the shards"] = compact(subject.history.total("rows_out", "shuffle"))
    if tokens := subject.history.total("tokens", "tokenize"):
        figures["tokens to train on"] = compact(tokens)
    return tag("dl", (tag("div", tag("dt", label), tag("dd", value)) for label, value in figures.items()), id="totals")
