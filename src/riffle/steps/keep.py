"""Drop the rows that fail a condition, or that are not among the best."""

import contextlib
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from riffle.engine.records import Record
from riffle.engine.sql import Condition, Sql, first_failing
from riffle.engine.steps import Change, Context, Noted, RowFunction, RowStep, Step, Upstream
from riffle.errors import DataError, RefusedError
from riffle.formats.batch import Batch
from riffle.formats.columns.hashes import seeded_hashes
from riffle.keys import found
from riffle.steps.quantiles import sortable
from riffle.steps.ranked import Cuts, CutTable, Ranking, RankingStep, Ranks, groups_of, weights_of

NULL = "null"
_WORDS = 3


@dataclass(frozen=True, kw_only=True)
class Keep(Step):
    where: Condition | None = None
    top: float | str | None = None
    by: Sql | None = None
    per: tuple[Sql, ...] = ()
    weight: Sql | None = None

    def prepared(self, upstream: Upstream) -> Step:
        if self.where and self.top is None and not (self.by or self.per or self.weight):
            return Where(name=self.name, only=self.only, where=self.where)
        if self.where or self.top is None or not self.by:
            raise RefusedError("Give either `where`, or `top` with `by` and perhaps `per` and `weight`.")
        return Top(name=self.name, only=self.only, top=_share(self.top), by=self.by, per=self.per, weight=self.weight)


def _share(given: float | str) -> float:
    with contextlib.suppress(ValueError):
        share = Fraction(str(given).strip().removesuffix("%")) / (100 if "%" in str(given) else 1)
        if 0 < share <= 1:
            return float(share)
    raise RefusedError(f'`top` must be a share above 0 and up to 1, such as 0.1 or "10%", not {given!r}.')


@dataclass(frozen=True, kw_only=True)
class Where(RowStep):
    where: Condition
    following: tuple["Where", ...] = found(())

    def describe(self) -> dict[str, Any]:
        return super().describe() | {f"then {step.name}": step.describe() for step in self.following}

    def joined(self, following: RowStep) -> RowStep | None:
        """Neighbours share one query, and copy the rows that they keep once."""
        is_alike = isinstance(following, Where) and following.only == self.only
        return replace(self, following=(*self.following, following)) if is_alike else None  # type: ignore[arg-type]

    def load(self, context: Context) -> RowFunction:
        return self._judge

    def _judge(self, batch: Batch) -> Change:
        steps = (self, *self.following)
        try:
            fates = first_failing([step.where for step in steps], batch)
        except DataError:  # The rows at fault may be dropped before they reach that step.
            fates = np.full(len(batch), -1)
            for number, step in enumerate(steps):
                if len(left := np.flatnonzero(fates < 0)):
                    own = first_failing([step.where], batch.take(left))
                    fates[left] = np.where(own < 0, own, own + 2 * number)
        numbers, are_null = (pa.array(own, mask=fates < 0) for own in np.divmod(fates, 2))
        names = pa.array([step.name for step in steps])
        return Change(reasons=pa.array(["false", NULL]).take(are_null), dropped_by=names.take(numbers))


@dataclass(frozen=True, kw_only=True)
class Top(RankingStep):
    top: float
    by: Sql
    per: tuple[Sql, ...]
    weight: Sql | None

    def ranks(self, batch: Batch) -> Ranks:
        return self.judged(batch)[0]

    def judged(self, batch: Batch) -> tuple[Ranks, Any, Any]:
        """With the values, and whether a row cannot be ranked."""
        (values, rests), weights = self.by.exact_numbers(batch), weights_of(batch, self.weight)
        is_null = np.isnan(values) | np.isnan(weights)
        words = [~sortable(values), ~sortable(rests), seeded_hashes(batch.texts, 1)]  # The holdout has the seed 0.
        return Ranks(groups_of(batch, self.per), words, [np.where(is_null, 0, weights)]), values, is_null

    def decide(self, ranking: Ranking) -> dict[str, Any]:
        groups = ranking.totals() if self.per else [""]
        return {"cuts": ranking.cuts(dict.fromkeys(groups, Fraction(repr(self.top))), _WORDS)}

    def verdicts(self, noted: Noted, records: list[Record]) -> RowStep:
        return _Best(name=self.name, only=self.only, step=self, cuts=records[0].result["cuts"])


@dataclass(frozen=True, kw_only=True)
class _Best(RowStep):
    step: Top
    cuts: Cuts

    def load(self, context: Context) -> RowFunction:
        table = CutTable(self.cuts, _WORDS)

        def judge(batch: Batch) -> Change:
            ranks, values, is_null = self.step.judged(batch)
            is_best = table.are_within(ranks, batch.places["index"] + context.rows.start) | (self.step.top == 1)
            return Change.dropping({NULL: is_null, "below the top": ~is_best}, values)

        return judge
