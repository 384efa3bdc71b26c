"""Write a report: on request, or at the end of a run."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from typing_extensions import Unpack

from riffle._version import __version__
from riffle.annotators.quality import read_thresholds
from riffle.engine.executors.base import Executor
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.machine import granted_cpus
from riffle.engine.options import Options
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, explain_os_error
from riffle.formats.columns.fields import list_names
from riffle.formats.files.discovery import is_data_name
from riffle.formats.files.options import ReadingKeywords
from riffle.inspect.report import page
from riffle.inspect.report.fates import Fates, read_fates
from riffle.inspect.report.findings import find_warnings
from riffle.inspect.report.history import History
from riffle.inspect.report.scan import scan
from riffle.inspect.report.subject import Build, Subject, build_subject, find_subject, run_history, run_subject
from riffle.inspect.report.tally import GROUPS, Tally
from riffle.storage.atomic import replace_file
from riffle.storage.folders import nearest_existing
from riffle.storage.identity import hash_value
from riffle.storage.places import Named, Place, local_side, name_from, output_at


def report(
    input: Named,
    file: Named,
    *,
    text_field: str = "text",
    thresholds: Named | None = None,
    workers: int | None = None,
    progress: bool = False,
    **reads: Unpack[ReadingKeywords],
) -> Summary:
    """Write to `file` one HTML page about `input`: any readable data, or the OUTPUT of a run or a build.

    `thresholds` is a JSON file of cuts to try in place of the stored ones. The summary has `file`, `rows`,
    `categories` and `warnings`.
    """
    target, options = output_at(file), Options.checked(workers=workers, progress=progress, **reads)
    given = {} if thresholds is None else read_thresholds(thresholds)
    try:
        _check_target(target)
        subject = find_subject(input, options.reading, text_field, given)
        with LocalExecutor(options) as executor:
            tally = scan(subject.source.files, subject.judging, executor)
        if given and tally.total and not given.keys() & tally.scores.keys():
            raise RefusedError(
                f"{thresholds} has cuts for {list_names(list(given))}, but the columns are "
                f"{list_names(list(tally.fields))}. Make a file for these with `riffle calibrate`."
            )
        is_default = subject.step and not given and text_field == "text"
        return _write(subject, tally, target, _identity(subject.history) if is_default else None, options)
    except OSError as error:
        raise explain_os_error(error) from error


def write_run_report(root: Place, executor: Executor) -> Summary:
    """Write `root/report.html`, unless it is current. The stages must be finished; the run itself need not be."""
    history = run_history(root)
    return _unless_current(root, _identity(history), partial(run_subject, root, history, "text", {}), executor)


def write_build_report(
    root: Place, settings: dict[str, Any], counts: dict[str, Any], fates: str, executor: Executor
) -> Summary:
    """As `write_run_report`. `fates` is a checksum of the table `rows`."""
    history = History.of_build(root, settings, counts, fates)
    identity = hash_value([_identity(history), settings, counts["funnel"], counts["groups"]])
    return _unless_current(root, identity, partial(build_subject, root, history, Build(settings, counts), {}), executor)


def _unless_current(root: Place, identity: str, find: Callable[[], Subject], executor: Executor) -> Summary:
    if (stored := page.read_summary(target := root / "report.html")).get("of") == identity:
        return _summary(target, stored)
    subject = find()
    return _write(subject, scan(subject.source.files, subject.judging, executor), target, identity, executor.options)


def require_room_for_report(target: Place) -> None:
    if target.exists() and target.stat().st_size and not (target.is_file() and page.is_report(target)):
        raise RefusedError(f"{target} exists, and is not a report of riffle's. Remove it, or choose another name.")


def _check_target(target: Place) -> None:
    if is_data_name(target.name):
        raise RefusedError(f"{target} is named like a data file. Give the page a name such as report.html.")
    if target.exists() and not target.is_file():
        raise RefusedError(f"{target} is a folder or a device. Give the name of an HTML file to write.")
    require_room_for_report(target)
    nearest = nearest_existing(local_side(target).absolute().parent)
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise RefusedError(f"Cannot write {target}: {nearest} is not a folder that you may write to. Choose another.")


def _identity(history: History) -> str:
    """Of all that decides the page of a run."""
    return hash_value([__version__, dataclasses.asdict(history)])


def _write(subject: Subject, tally: Tally, target: Place, identity: str | None, options: Options) -> Summary:
    # An earlier report in the input's folder is not data that went unread.
    own = name_from(subject.source.root, target)
    warnings = find_warnings(subject, tally, [name for name in subject.source.ignored if name != own])
    stored = {
        "of": identity,
        "rows": tally.total,
        "categories": {GROUPS[group]: int(tally.rows[group]) for group in tally.groups},
        "records_passed_over": dict(
            (tally.passed_over or subject.history.counter("records_passed_over")).most_common()
        ),
        "warnings": list(map(str, warnings)),
    }
    build, threads = subject.build, options.workers or granted_cpus()
    fates = read_fates(subject.source.files, build.language_columns, threads) if build else Fates()
    replace_file(target, page.render(subject, tally, fates, warnings, stored))
    return _summary(target, stored)


def _summary(target: Place, stored: dict[str, Any]) -> Summary:
    return Summary(stage="report", file=str(target), **{key: value for key, value in stored.items() if key != "of"})
