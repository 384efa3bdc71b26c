"""The last step of every recipe: how often each row goes into the shards, or whether it is held out."""

import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.quality import ALL_CATEGORIES
from riffle.engine.records import Record
from riffle.engine.sql import Sql
from riffle.engine.steps import Change, Context, Noted, RowFunction, RowStep
from riffle.errors import RefusedError
from riffle.formats.batch import Batch, named
from riffle.formats.columns.fields import list_names
from riffle.formats.columns.hashes import held_rows, seeded_hashes
from riffle.steps.quantiles import Search
from riffle.steps.ranked import (
    Cuts,
    CutTable,
    Ranking,
    RankingStep,
    Ranks,
    Skipped,
    Totals,
    are_skipped,
    cuts_by_group,
    group_numbers,
)
from riffle.storage.identity import derived_seed

OUTPUT = "output"
TOKENS = "tokens, for the shares"
"""A column that is not written."""

# A document that would make a group miss its tokens by more than this share is passed over for the next ones.
_MOST_MISS = 0.0025
_MOST_SKIPPED = 8


@dataclass(frozen=True, kw_only=True)
class Placing(RowStep):
    """Marks each row with its `group` and its `copies`, of which a row that is held out has none."""

    group: Sql
    holdout: float | None
    seed: int
    passes: dict[str, float] | None = None
    """By group. Without them, each row goes in once."""
    cuts: Cuts = field(default_factory=dict)
    skipped: Skipped = field(default_factory=dict)

    def ranks(self, batch: Batch) -> tuple[Ranks, NDArray[np.bool_]]:
        """And which rows would be held out."""
        is_held = held_rows(batch.texts, self.holdout)
        has_tokens = TOKENS in batch.rows.schema.names
        weights = np.where(is_held, 0.0, batch.rows.column(TOKENS).to_numpy() if has_tokens else 1)
        hashes = [seeded_hashes(batch.texts, derived_seed("share", self.seed))] if self.passes is not None else []
        return Ranks(self.group.strings(batch), hashes, [weights]), is_held

    def load(self, context: Context) -> RowFunction:
        groups, table = pa.array(list(self.passes or ()), pa.large_string()), CutTable(self.cuts, 1)
        passes = np.array(list((self.passes or {}).values()))

        def place(batch: Batch) -> Change:
            ranks, is_held = self.ranks(batch)
            own, copies = np.ones(len(batch)), np.ones(len(batch), np.int64)
            if self.passes is not None:
                own = passes[group_numbers(ranks.groups, groups)]
                is_drawn = table.are_within(ranks, batch.places["index"] + context.rows.start)
                copies = own.astype(np.int64) + (is_drawn & ~are_skipped(ranks.groups, ranks.words[0], self.skipped))
            change = Change.dropping({"group left out": own == 0, "not drawn": (copies == 0) & ~is_held})
            return replace(change, marks=[named("group", ranks.groups), named("copies", copies * ~is_held)])

        return place


def placement(batch: Batch) -> tuple[pa.DictionaryArray, NDArray[np.int64]]:
    """The groups and copies that `Placing` has marked."""
    assert batch.marks is not None
    return batch.marks.column("group").dictionary_encode(), batch.marks.column("copies").to_numpy()


@dataclass(frozen=True, kw_only=True)
class Mix(RankingStep):
    place: Placing
    shares: dict[str, Fraction]
    tokens: int | None
    max_repeat: float
    repeat: dict[str, Fraction]
    sampled: float = 1
    """The share of the input that is built."""

    def describe(self) -> dict[str, Any]:
        amounts = [{group: str(own) for group, own in by_group.items()} for by_group in (self.shares, self.repeat)]
        return {
            **self.place.describe(),
            "sampled": self.sampled,
            "amounts": amounts,
            "tokens": self.tokens,
            "max_repeat": self.max_repeat,
        }

    def ranks(self, batch: Batch) -> Ranks:
        return replace(self.place, passes={}).ranks(batch)[0]

    def decide(self, ranking: Ranking) -> dict[str, Any]:
        totals = ranking.totals()
        if self.shares:
            passes, whole = self._passes_in_sample(totals, ranking.scales)
        else:
            self.require_groups([*totals, *ALL_CATEGORIES * (self.place.group.text == "quality_category")])
            passes = {group: self.repeat.get(group, Fraction(1)) for group in totals}
            whole = passes
        wanted = {group: own * int(totals[group]) for group, own in passes.items() if own % 1 and totals[group]}
        found = {"passes": {group: float(passes[group]) for group in totals}, **self._draw(ranking, wanted, totals)}
        return found | {"passes_in_whole": {group: round(float(own), 6) for group, own in whole.items()}}

    def _passes_in_sample(self, totals: Totals, scales: dict[str, float]) -> tuple[dict[str, Fraction], ...]:
        """And in the whole build. A source that gave more than its share is passed over less often, to keep the mix."""
        if self.sampled == 1:
            return (self.passes_for_shares(totals),) * 2
        by_group = scales if self.place.group.text == "source" else {}
        scale = {group: by_group.get(group, 1 / self.sampled) for group in totals}
        whole = self.passes_for_shares({group: own * scale[group] for group, own in totals.items()}, "about ")
        return {group: own * Fraction(scale[group] * self.sampled) for group, own in whole.items()}, whole

    def _draw(self, ranking: Ranking, wanted: dict[str, Fraction], totals: Totals) -> dict[str, Any]:
        """Where each group's last, partial pass ends."""
        cuts, skipped, misses = Cuts(), Skipped(), dict.fromkeys(wanted, math.inf)
        trying: Skipped = {group: [] for group in wanted}
        for _ in range(1 + _MOST_SKIPPED * bool(self.shares)):
            parts = [float(wanted[group] % int(totals[group])) for group in trying]
            search = ranking.search(Search.start(2, range(len(parts)), parts), list(trying), None, trying)
            for (group, cut), miss in zip(cuts_by_group(search, trying).items(), search.misses, strict=True):
                if miss < misses[group]:
                    cuts[group], skipped[group], misses[group] = cut, trying[group], miss
                trying[group] = [*trying[group], cut[1]]
            trying = {group: own for group, own in trying.items() if misses[group] > _MOST_MISS * wanted[group]}
        return {"cuts": cuts, "skipped": skipped}

    def require_groups(self, groups: list[str]) -> None:
        key, named = ("shares", self.shares) if self.shares else ("repeat", self.repeat)
        listed = f"The values of {self.place.group.text} are {list_names(list(dict.fromkeys(groups)))}."
        if unknown := [group for group, amount in named.items() if amount and group not in groups]:
            raise RefusedError(f"[output]: `{key}` names {unknown[0]!r}, which no row has. {listed}")
        if unnamed := [group for group in groups if self.shares and group not in named]:
            raise RefusedError(f"[output]: `shares` does not name {unnamed[0]!r}. Give it a share, or 0. {listed}")

    def passes_for_shares(self, totals: Totals, at_most: str = "") -> dict[str, Fraction]:
        self.require_groups(list(totals))
        most = {group: int(totals[group]) / share for group, share in self.shares.items() if share}
        scarcest = min(most, key=most.__getitem__)
        limit = math.floor(most[scarcest] * Fraction(repr(self.max_repeat)))
        if not limit or (self.tokens or 0) > limit:
            has = f"{scarcest!r} has {at_most}{int(totals[scarcest]):,} tokens to train on"
            remedy = f"Lower `tokens` to {limit:,} or less, lower that share, or raise `max_repeat`"
            raise RefusedError(
                f"[output]: {has}, and its share of `tokens` is {round((self.tokens or 0) * self.shares[scarcest]):,}: "
                f"more than {self.max_repeat:g} passes. {remedy}."
                if limit
                else f"[output]: {has}. Give it the share 0 in `shares`."
            )
        total = Fraction(self.tokens or most[scarcest])
        return {group: total / most[group] if group in most else Fraction(0) for group in totals}

    def verdicts(self, noted: Noted, records: list[Record]) -> RowStep:
        return replace(self.place, **{key: records[0].result[key] for key in ("passes", "cuts", "skipped")})
