"""Drop the rows that fail a condition, or that are not among the best."""

import contextlib
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from riffle.engine.records import Record
from riffle.engine.sql import Condition, Sql
from riffle.engine.steps import Change, Context, Noted, RowFunction, RowStep, Step, Upstream
from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.formats.columns.hashes import seeded_hashes
from riffle.steps.ranked import Cuts, CutTable, Ranking, RankingStep, Ranks, groups_of, weights_of
from riffle.steps.ranking import sortable

NULL = "null"
_WORDS = 2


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

    def load(self, context: Context) -> RowFunction:
        return self._judge

    def _judge(self, batch: Batch) -> Change:
        verdicts = self.where.verdicts(batch)
        return Change.dropping({NULL: verdicts.is_null(), "false": ~np.asarray(verdicts.fill_null(True))})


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
        values, weights = self.by.numbers(batch), weights_of(batch, self.weight)
        is_null = np.isnan(values) | np.isnan(weights)
        words = [~sortable(values), seeded_hashes(batch.texts, 1)]  # The holdout has the seed 0.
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
