"""Cut quality scores into buckets, and give each row the category of its best."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators import quality
from riffle.annotators.profile import built_in_thresholds
from riffle.annotators.thresholds import CUTS, Thresholds, checked_thresholds
from riffle.engine.records import Record
from riffle.engine.sql import Sql
from riffle.engine.steps import Change, Context, Noted, RowFunction, RowStep, Step, Upstream
from riffle.errors import RefusedError
from riffle.formats.batch import Batch, named
from riffle.formats.columns import fields
from riffle.formats.files.discovery import InputFile
from riffle.formats.reader import Peek
from riffle.steps.quantiles import Search, as_floats, sortable
from riffle.steps.ranked import Ranking, RankingStep, Ranks, group_numbers, groups_of, weights_of
from riffle.storage.places import below


def bucket_columns(scores: Iterable[str]) -> dict[str, pa.DataType]:
    buckets = dict.fromkeys([*map(quality.bucket_column, scores), "final_bucket"], pa.int32())
    return buckets | {"quality_category": pa.string()}


def require_own_buckets(scores: Sequence[str]) -> None:
    if len(bucket_columns(scores)) < len(scores) + 2:
        raise RefusedError(f"Two of the scores {fields.list_names([*scores])} would share a bucket column. Rename one.")


def search_for_cuts(groups: int) -> Search:
    parts = np.tile(np.arange(1, CUTS + 1), groups)
    return Search.start(1, np.repeat(np.arange(groups), CUTS), parts, np.full(len(parts), CUTS + 1))


def cuts_found(search: Search) -> list[list[float] | None]:
    """For each group. Where many rows share a score, cuts coincide; parting them by the least step moves no row."""
    rows = zip(as_floats(search.cuts[0]).reshape(-1, CUTS).tolist(), search.is_found[::CUTS], strict=True)
    return [
        list(accumulate(cuts, lambda a, b: max(b, math.nextafter(a, math.inf)))) if ok else None for cuts, ok in rows
    ]


@dataclass(frozen=True, kw_only=True)
class Bucket(Step):
    scores: tuple[str, ...] = ()
    thresholds: str | dict[str, Any] | tuple[float, ...] | None = None
    calibrate: bool = False
    weight: Sql | None = None
    per: tuple[Sql, ...] = ()

    def prepared(self, upstream: Upstream) -> Step:
        if self.calibrate and self.thresholds:
            raise RefusedError("`calibrate` finds the thresholds that `thresholds` would give. Choose one of them.")
        if not self.calibrate and (self.weight or self.per):
            raise RefusedError("`weight` and `per` need calibrate = true. Add that, or leave them out.")
        own, given = upstream.notes("thresholds"), self._given(upstream)
        if not (scores := list(dict.fromkeys(self.scores or [*own, *given]))):
            raise RefusedError("No step before it gives a score with thresholds. Name the columns with `scores`.")
        if unused := [score for score in given if score not in scores and not isinstance(self.thresholds, str)]:
            raise RefusedError(f"`thresholds` has cuts for {unused[0]!r}, which is not among `scores`. Add it there.")
        require_own_buckets(scores)
        if self.calibrate:
            weight = None if self.weight and self.weight.text == "rows" else self.weight
            return Calibrate(name=self.name, only=self.only, scores=tuple(scores), weight=weight, per=self.per)
        added = {column for step in upstream.steps for column in step.adds}
        known = {score: cuts for score, cuts in built_in_thresholds().items() if score in added} | own | given
        for score in scores:
            known |= {} if score in given else self._of_shared_column(score, upstream)
        return Sort(name=self.name, only=self.only, thresholds={score: known.get(score, ()) for score in scores})

    def _of_shared_column(self, score: str, upstream: Upstream) -> dict[str, Thresholds]:
        """Where several models fill it, the cuts of one do not hold for the rows of another."""
        filling = [step for step in upstream.steps if step.only and score in step.adds]
        steps = [step for step in filling if step.only == self.only] or filling
        found = {cuts for step in steps if (cuts := step.notes().get("thresholds", {}).get(score))}
        if len(found) > 1:
            raise RefusedError(
                f"Models with different thresholds fill {score!r}. Give `thresholds` or calibrate = true, or have a "
                "`bucket` step for each model, with the same `only`."
            )
        return {score: found.pop()} if found else {}

    def _given(self, upstream: Upstream) -> dict[str, Thresholds]:
        if isinstance(self.thresholds, str):
            return quality.read_thresholds(below(upstream.folder, self.thresholds))
        if isinstance(self.thresholds, tuple) and not self.scores:
            raise RefusedError("`thresholds` does not say which score it is for. Name that with `scores`.")
        given = dict.fromkeys(self.scores, self.thresholds) if isinstance(self.thresholds, tuple) else self.thresholds
        return {
            score: checked_thresholds(cuts, f"The thresholds of {score!r}") for score, cuts in (given or {}).items()
        }


@dataclass(frozen=True, kw_only=True)
class Sort(RowStep):
    """By thresholds that are known."""

    drops: ClassVar[bool] = False

    thresholds: dict[str, Thresholds]
    """Empty for a score whose cuts the input must bring."""

    def informed(self, peeks: Sequence[tuple[InputFile, Peek]]) -> Step:
        given = {score: cuts for score, cuts in self.thresholds.items() if cuts}
        known = quality.known_thresholds(peeks, given) if len(given) < len(self.thresholds) else {}
        if lacking := [score for score in self.thresholds if score not in given and score not in known]:
            raise RefusedError(f"The score {lacking[0]!r} has no thresholds. Give `thresholds`, or calibrate = true.")
        return replace(self, thresholds={score: given.get(score) or known[score][0] for score in self.thresholds})

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return bucket_columns(self.thresholds)

    @property
    def needs(self) -> list[str]:
        return list(self.thresholds)

    def notes(self) -> dict[str, dict[str, Any]]:
        return {"thresholds": {score: cuts for score, cuts in self.thresholds.items() if cuts}}

    def load(self, context: Context) -> RowFunction:
        return self.sort

    def sort(self, batch: Batch) -> Change:
        scores = {score: fields.numbers(batch, score) for score in self.thresholds}
        return _change(scores, {score: quality.buckets(scores[score], cuts) for score, cuts in self.thresholds.items()})


@dataclass(frozen=True, kw_only=True)
class Calibrate(RankingStep):
    drops: ClassVar[bool] = False

    scores: tuple[str, ...]
    weight: Sql | None
    per: tuple[Sql, ...]

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return bucket_columns(self.scores)

    @property
    def needs(self) -> list[str]:
        return list(self.scores)

    def ranks(self, batch: Batch) -> Ranks:
        weights, values = weights_of(batch, self.weight), [fields.numbers(batch, score) for score in self.scores]
        if self.weight and len(null := np.flatnonzero(np.isnan(weights) & np.isfinite(values).any(axis=0))):
            raise batch.error(int(null[0]), f"the weight {self.weight.text!r} is null. Choose one that every row has")
        counted = [np.where(np.isfinite(own), weights, 0) for own in values]
        return Ranks(groups_of(batch, self.per), list(map(sortable, values)), counted)

    def decide(self, ranking: Ranking) -> dict[str, Any]:
        groups = list(ranking.totals()) if self.per else [""]
        cuts = (cuts_found(ranking.search(search_for_cuts(len(groups)), groups, at)) for at in range(len(self.scores)))
        return {"groups": groups, "thresholds": dict(zip(self.scores, cuts, strict=True))}

    def verdicts(self, noted: Noted, records: list[Record]) -> RowStep:
        found = records[0].result
        return _SortGroups(
            name=self.name, only=self.only, per=self.per, groups=found["groups"], cuts=found["thresholds"]
        )


@dataclass(frozen=True, kw_only=True)
class _SortGroups(RowStep):
    per: tuple[Sql, ...]
    groups: list[str]
    cuts: dict[str, list[list[float] | None]]

    def notes(self) -> dict[str, dict[str, Any]]:
        return {"thresholds": {score: None if self.per else own[0] for score, own in self.cuts.items()}}

    def load(self, context: Context) -> RowFunction:
        groups = pa.array(self.groups, pa.large_string())
        tables = {score: np.array([cuts or [math.inf] * CUTS for cuts in own]) for score, own in self.cuts.items()}

        def sort(batch: Batch) -> Change:
            own, scores = (
                group_numbers(groups_of(batch, self.per), groups),
                {s: fields.numbers(batch, s) for s in tables},
            )
            return _change(
                scores, {s: (tables[s][own] < scores[s][:, None]).sum(axis=1, dtype=np.int32) for s in tables}
            )

        return sort


def _change(scores: Mapping[str, NDArray[np.float64]], buckets: Mapping[str, NDArray[np.int32]]) -> Change:
    is_unscored, final = np.isnan(list(scores.values())).all(axis=0), np.maximum.reduce(list(buckets.values()))
    categories = np.where(is_unscored, len(quality.CATEGORIES), quality.categories(final))
    arrays = [*buckets.values(), pa.array(final, mask=is_unscored), pa.array(quality.ALL_CATEGORIES).take(categories)]
    return Change([named(name, array) for name, array in zip(bucket_columns(scores), arrays, strict=True)])
