"""The summary of a run, from those of its stages."""

from collections import Counter
from typing import Any

from riffle.commands.bucket import forecast_bucket
from riffle.commands.run.settings import RunSettings
from riffle.commands.shuffle.stage import SHUFFLE_PHASES
from riffle.engine.call import QueuedPhase
from riffle.engine.stage import Forecast, Stage
from riffle.engine.summary import BAD_FILES, ROW_COUNTS, UNIT_COUNTS, Summary
from riffle.errors import RiffleError
from riffle.formats.files.discovery import Input
from riffle.formats.files.estimate import Volume, estimate_volume
from riffle.steps.shuffle.plan import forecast_shuffle
from riffle.steps.tokenize.forecast import forecast_tokens_of_shards
from riffle.storage.places import Place

_SET_ASIDE = ("rows_rejected", "rows_dropped", "rows_held_out")
_PASSED_ON = (
    ("annotate", "unscored_for_language"),
    ("annotate", "advice"),
    ("shuffle", "sources"),
    ("tokenize", "tokens"),
)
# The built-in cuts put a twentieth of web pages in each bucket.
_USUAL_SHARES = {"High": 0.05, "Medium-High": 0.05, "Medium": 0.3, "Medium-Low": 0.25, "Low": 0.35}


def is_pending(summary: Summary) -> bool:
    return bool(summary.get("dry_run")) and not summary["up_to_date"]


def of_shuffles(output: Place, shuffles: dict[str, Summary]) -> Summary:
    parts = shuffles.values()
    summed = (*UNIT_COUNTS, *ROW_COUNTS, "files_out", "bytes_out", "seconds")
    summary = Summary(stage="shuffle", output=str(output), categories=shuffles)
    summary |= {key: round(sum(part.get(key, 0) for part in parts), 3) for key in summed}
    summary["repairs"] = _add(list(parts), "repairs")
    if blends := [part["sources"] for part in parts if "sources" in part]:
        (summary["sources"],) = blends
    if pending := [part["next_phase"] for part in parts if is_pending(part)]:
        summary.update(
            dry_run=True,
            up_to_date=False,
            next_phase=min(pending, key=[phase.name for phase in SHUFFLE_PHASES].index),
            units_to_run=sum(part["units_to_run"] for part in parts),
            not_yet_planned=["shuffle"] * any(part["not_yet_planned"] for part in parts),
        )
    return summary


def reconcile(stages: dict[str, Summary]) -> dict[str, Any]:
    """The counts of the whole job, once each stage is seen to have taken all that the one before gave."""
    summaries = list(stages.values())
    rows = summaries[0]["rows_in"]
    for name, summary in stages.items():
        accounted = summary["rows_out"] + sum(summary[key] for key in _SET_ASIDE) - summary["rows_repeated"]
        if not rows == summary["rows_in"] == accounted:
            raise RiffleError(
                f"{name} was given {rows:,} rows, but read {summary['rows_in']:,} and accounts for {accounted:,}. "
                "Remove any data files that were put into the output, then run again."
            )
        rows = summary["rows_out"]
    return {
        **{key: sum(summary[key] for summary in summaries) for key in (*UNIT_COUNTS, "rows_repeated", *_SET_ASIDE)},
        **{key: summaries[0][key] for key in ("rows_in", "rejected", "records_passed_over", *BAD_FILES)},
        "rows_out": rows,
        "categories": stages["bucket"]["categories"],
        "repairs": _add(summaries, "repairs"),
        **{key: stages[name][key] for name, key in _PASSED_ON if key in stages.get(name, ())},
    }


def _add(summaries: list[Summary], key: str) -> dict[str, int]:
    return dict(sum((Counter(summary.get(key, {})) for summary in summaries), Counter[str]()))


def preview(stages: dict[str, Summary], phases: list[QueuedPhase]) -> dict[str, Any]:
    """The counts of a dry run."""
    last, names = list(stages.values())[-1], list(dict.fromkeys(phase.stage for phase in phases))
    later = names[names.index(last["stage"]) + (not last.get("not_yet_planned")) :]
    return {
        "dry_run": True,
        "next_phase": last["next_phase"] if is_pending(last) else None,
        **{key: sum(summary.get(key, 0) for summary in stages.values()) for key in ("units_to_run", "units_reused")},
        "not_yet_planned": later if is_pending(last) else [],
    }


def forecasts(settings: RunSettings, source: Input, leading: Stage, annotation: Stage) -> list[Forecast]:
    """As if no row were a repeat of another."""
    volume = estimate_volume(source.files)
    annotated = annotation.forecast(volume)
    bucketed = forecast_bucket(annotated.files, volume)
    times = sum(share * settings.shuffle.repeat.get(name, 1) for name, share in _USUAL_SHARES.items())
    blended = Volume(round(volume.rows * times), round(volume.bytes * times))
    shuffled = forecast_shuffle(bucketed.files, settings.shuffle, blended)
    shares = [1.0] if settings.shuffle.repeat else _USUAL_SHARES.values()
    return [
        *([leading.forecast(volume)] if settings.dedup else ()),
        *(annotated, bucketed, shuffled),
        *(forecast_tokens_of_shards(settings.tokenize, settings.shuffle, blended, shares) if settings.tokenize else ()),
    ]
