"""The reasons not to trust a corpus, or the page about it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from riffle.annotators.quality import FOREIGN_ADVICE
from riffle.formats.columns.fields import list_names
from riffle.inspect.report.subject import Subject
from riffle.inspect.report.tally import BUCKETS, ROWS, Score, Tally
from riffle.inspect.report.wording import number, percent, unit_of
from riffle.phrases import many, some_of

FEWEST_ROWS_TO_JUDGE = 100

# Cuts that fit put 5% in each bucket. They do not if the share under some cut is further than this from its due,
_LARGEST_GAP = 0.15
# or if the top bucket, which alone makes the category High, is outside this range.
_TOP_SHARES = (0.01, 0.125)
_MOST_EMPTY_SHARE = 0.01


@dataclass(frozen=True)
class Finding:
    headline: str
    detail: str

    def __str__(self) -> str:
        return f"{self.headline} {self.detail}"


def find_warnings(subject: Subject, tally: Tally, unread: Sequence[str]) -> list[Finding]:
    """`unread` names the files beside the input that are not data."""
    found = [
        *_harsh_steps(subject),
        *_losses(subject, unread),
        *_foreign_pages(subject),
        *_skips(tally),
        *_miscounts(subject, tally),
    ]
    if not tally.total:
        were_read = subject.build and subject.build.counts["funnel"]["total"]["rows"]
        advice = "The funnel shows where they went." if were_read else "Check that the input is the one you meant."
        return [Finding("There are no rows.", advice), *found]
    for name, score in tally.quality_scores.items():
        found += _score_faults(name, score, subject, tally)
    return [*found, *_text_faults(subject, tally)]


def can_judge_fit(score: Score, subject: Subject) -> bool:
    return score.sketch.size >= FEWEST_ROWS_TO_JUDGE and not subject.is_selection


def _harsh_steps(subject: Subject) -> Iterator[Finding]:
    for remark in subject.build.counts["funnel"]["remarks"] if subject.build else ():
        if remark["is_warning"]:
            yield Finding(f"The step {remark['step']} {remark['text']}", "Check its reasons and their sample pages.")


def _losses(subject: Subject, unread: Sequence[str]) -> Iterator[Finding]:
    history = subject.history
    if rejected := history.total("rows_rejected"):
        reasons = sorted(history.counter("rejected").items(), key=lambda pair: (-pair[1], pair[0]))
        commonest = f"The commonest reason: {reasons[0][0]}. " if reasons else ""
        yield Finding(f"{many(rejected, 'row')} rejected.", f"{commonest}See _rejected/ in the output.")
    if lost := history.names("files_rejected"):
        detail = f"No row comes from {some_of(lost)}. _rejected/ gives the cause and the remedy."
        yield Finding(f"{many(len(lost), 'input file')} rejected whole.", detail)
    if cut := [name for name in history.names("files_cut") if name not in lost]:
        detail = f"Rows after the damage are missing: {some_of(cut)}. Copy or download the data again."
        yield Finding(f"{many(len(cut), 'input file')} cut short.", detail)
    own = [] if history.steps else subject.source.empty_files
    if empty := [*history.names("files_empty"), *own]:
        yield Finding("Some input files have no bytes.", f"A download may have failed: {some_of(empty)}.")
    if names := [*history.names("files_unread"), *unread]:
        detail = f"Taken for documentation, code or the like: {some_of(names)}. To read any of them, pass --include."
        yield Finding(f"{many(len(names), 'file')} not read.", detail)


def _foreign_pages(subject: Subject) -> Iterator[Finding]:
    for name, pages in subject.history.counter("unscored_for_language").items():
        yield Finding(f"{many(pages, 'page')} in another language than English unscored by {name}.", FOREIGN_ADVICE)


def _skips(tally: Tally) -> Iterator[Finding]:
    if tally.skipped:
        reasons = "; ".join(f"{reason}: {rows:,}" for reason, rows in tally.skipped.most_common())
        yield Finding(
            f"{many(tally.skipped.total(), 'bad record')} skipped, in {many(len(tally.skipped_in), 'file')}.",
            f"See {some_of(list(tally.skipped_in))} ({reasons}). A bad file, or all after a cut, counts as one.",
        )


def _miscounts(subject: Subject, tally: Tally) -> Iterator[Finding]:
    if subject.holds_copies:
        detail = "The folder holds the outputs of several stages. Report on one of them, or on the OUTPUT of a run."
        yield Finding("Rows may be counted more than once.", detail)
    if (step := subject.step) and step.count("rows_out") != tally.total:
        yield Finding(
            f"{step.folder}/ has {many(tally.total, 'row')}, but riffle wrote {step.count('rows_out'):,}.",
            "`riffle verify` names the files that differ.",
        )
    if tally.rows_recategorized and not subject.judging.tries_cuts:
        yield Finding(
            f"{many(tally.rows_recategorized, 'row')} bucketed by other cuts or scores than those shown.",
            "The categories here are the stored ones. Pass the cuts that were used with --thresholds.",
        )


def _score_faults(name: str, score: Score, subject: Subject, tally: Tally) -> Iterator[Finding]:
    sketch = score.sketch
    missing, is_meant = tally.total - sketch.size, subject.build and subject.build.scores_only_some(name)
    if missing > subject.history.counter("unscored_for_language")[name] and not is_meant:
        yield Finding(
            f"{name} is missing or not finite in {many(missing, 'row')} ({percent(missing, tally.total)}).",
            "`riffle bucket` puts a missing score in the lowest bucket, and a row without any in Unscored. "
            "lite-v1 gives none to a page in another language than English.",
        )
    if len({cuts for cuts, _ in score.cuts}) > 1:
        detail = "Each file is judged by its own, and the first are drawn. Choose one set with --thresholds."
        yield Finding(f"The files store different thresholds for {name}.", detail)
    if sketch.size > 1 and sketch.least == sketch.greatest:
        detail = "No thresholds can sort by it. Check the model and the text field."
        yield Finding(f"{name} is {number(sketch.least)} in every row that has it.", detail)
    elif can_judge_fit(score, subject) and (misfit := _misfit(score, tally)):
        detail = f"{misfit} If you want this corpus's own best and worst, take cuts from it with `riffle calibrate`."
        yield Finding(f"The thresholds of {name} do not fit this corpus.", detail)


def _misfit(score: Score, tally: Tally) -> str | None:
    """Cuts may have been calibrated by words or tokens, so they fit if they do by any of the weights."""
    weighted = (score.buckets[weight] for weight in (ROWS, *tally.measures))
    faults = [_unevenness(counts / counts.sum(), score.sketch.size) for counts in weighted if counts.any()]
    return faults[0] if all(faults) else None


def _unevenness(shares: np.typing.NDArray[np.float64], rows: int) -> str | None:
    chance = 0.5 / math.sqrt(rows)  # The largest standard error that a share can have.
    due = np.arange(1, BUCKETS) / BUCKETS
    under = np.cumsum(shares)[:-1]
    worst = int(np.abs(under - due).argmax())
    gap = under[worst] - due[worst]
    if abs(gap) > _LARGEST_GAP + chance:
        side, found, expected = (
            (f"{worst} or lower", under[worst], due[worst])
            if gap > 0
            else (f"{worst + 1} or higher", 1 - under[worst], 1 - due[worst])
        )
        return f"{found:.0%} of the rows are in bucket {side}, where {expected:.0%} are expected."
    if not _TOP_SHARES[0] - chance / 5 <= shares[-1] <= _TOP_SHARES[1] + chance:
        return f"{shares[-1]:.1%} of the rows are in the top bucket, where 5% are expected."
    return None


def _text_faults(subject: Subject, tally: Tally) -> Iterator[Finding]:
    if lacking := tally.total - tally.rows_with_text_field:
        who = "No row has a" if lacking == tally.total else f"{many(lacking, 'row')} without a"
        yield Finding(
            f"{who} field {subject.judging.text_field!r}.",
            f"The fields are {list_names(list(tally.fields))}. Choose one with --text-field.",
        )
    for name, length in list(tally.measures.items())[:1]:
        if (empty := length.sketch.count_of_zeros()) > _MOST_EMPTY_SHARE * tally.total:
            yield Finding(
                f"{many(empty, 'row')} ({percent(empty, tally.total)}) with no {unit_of(name)}.",
                "The text is blank or missing there. Check how it was extracted.",
            )
