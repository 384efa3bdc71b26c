"""The keys of `[output]`, and the steps that follow from them."""

import contextlib
import math
import re
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, Literal

from riffle.annotators.tokens.annotator import TokensAnnotator
from riffle.annotators.tokens.reference import special_ids, special_tokens
from riffle.engine.sql import Sql
from riffle.engine.steps import Step
from riffle.errors import RefusedError
from riffle.keys import DocumentEnds, Sharding, TokenFormat, found
from riffle.steps.annotate import Annotate
from riffle.steps.mix import OUTPUT, TOKENS, Mix, Placing
from riffle.steps.shuffle.settings import ShuffleSettings, parse_repeat
from riffle.steps.tokenize.settings import TokenizeSettings, settle_tokenizer

_COUNT = re.compile(r"(\d{1,3}(?:,\d{3})+|[\d_]+(?:\.\d+)?(?:e\+?\d+)?) *([kmbgt]?)(?: *tokens)?", re.IGNORECASE)
_POWERS = {"": 0, "k": 3, "m": 6, "b": 9, "g": 9, "t": 12}
_MOST_PASSES = 10_000


@dataclass(frozen=True, kw_only=True)
class Output(DocumentEnds, Sharding):
    format: Literal["jsonl", "parquet"] = "jsonl"
    group: Sql = field(default_factory=lambda: Sql.parse("source"))
    shares: dict[str, float | str] | None = None
    tokens: int | float | str | None = None
    max_repeat: float = 4
    repeat: dict[str, float] | str | None = None
    apart: bool = False
    tokenizer: str | None = None
    token_files: TokenFormat | None = None
    tokenizing: TokenizeSettings | None = found()
    steps: tuple[Step, ...] = found(())

    def prepared(self, folder: Path, sources: list[str]) -> "Output":
        self._require_sense()
        shares, tokens = _shares(self.shares or {}), None if self.tokens is None else _count(self.tokens)
        tokenizing = None
        if self.token_files:
            tokenizing = settle_tokenizer(self.tokenizer, self.token_files, self.bos, self.eos, "text", folder)
        # Without shares, all rows are one group.
        group = self.group if shares or self.repeat or self.apart else Sql.parse("source")
        if tokens and not shares:
            group, shares = Sql.parse("'all'"), {"all": Fraction(1)}
        group.step = OUTPUT
        steps: list[Step] = [place := Placing(name=OUTPUT, group=group, holdout=self.holdout, seed=self.seed)]
        if shares or self.repeat:
            amounts: dict[str, Any] = {"shares": shares, "tokens": tokens, "repeat": parse_repeat(self.repeat)}
            steps = [mix := Mix(name=OUTPUT, place=place, max_repeat=self.max_repeat, **amounts)]
            if group.text == "source":
                mix.require_groups(sources)
        if shares:
            counter = TokensAnnotator(column=TOKENS, model=str(self.tokenizer)).prepared(folder)
            if tokenizing:  # As the token files will hold them.
                counted = sum(map(len, special_ids(counter.tokenizer)))
                plain = tuple(sorted({tokenizing.eos, *special_tokens(counter.tokenizer)}))
                counter = replace(counter, extra=len(tokenizing.bos_ids) + 1 - counted, plain=plain)
            steps.insert(0, Annotate.of(counter, name=OUTPUT))
        shown: Any = {name: float(share) for name, share in shares.items()} if self.shares else None
        return replace(self, shares=shown, tokens=tokens, tokenizing=tokenizing, steps=tuple(steps))

    def _require_sense(self) -> None:
        ShuffleSettings(lines_per_shard=self.lines_per_shard, holdout=self.holdout)
        for key, is_given, needed, is_there in (
            ("shares", self.shares, "tokenizer", self.tokenizer),
            ("tokens", self.tokens, "tokenizer", self.tokenizer),
            ("token_files", self.token_files, "tokenizer", self.tokenizer),
            ("bos", not self.bos, "token_files", self.token_files),
            ("eos", self.eos, "token_files", self.token_files),
            ("tokens", self.tokens and self.apart, "shares", self.shares),
        ):
            if is_given and not is_there:
                raise RefusedError(f"`{key}` needs `{needed}`. Add that, or leave `{key}` out.")
        if self.repeat and (self.shares or self.tokens):
            raise RefusedError("`repeat` stands in place of `shares` and `tokens`. Choose one of them.")
        if not 1 <= self.max_repeat <= _MOST_PASSES:
            raise RefusedError(f"`max_repeat` must be from 1 to {_MOST_PASSES:,}, not {self.max_repeat}.")

    @property
    def mix(self) -> Mix | None:
        return self.steps[-1] if isinstance(self.steps[-1], Mix) else None


def _count(given: int | float | str) -> int:
    with contextlib.suppress(ValueError):
        if found := _COUNT.fullmatch(str(given).strip()):
            count = Fraction(re.sub("[,_]", "", found[1])) * 10 ** _POWERS[found[2].lower()]
            if count >= 1 and count.denominator == 1:
                return int(count)
    raise RefusedError(f'`tokens` must be a whole number above 0, such as "10B" or 500_000_000, not {given!r}.')


def _shares(given: dict[str, float | str]) -> dict[str, Fraction]:
    """Whole numbers are weights. Others must add up, so that a slip cannot pass."""
    try:
        shares = {
            n: Fraction(str(own).strip().removesuffix("%")) / 100 ** ("%" in str(own)) for n, own in given.items()
        }
    except ValueError as error:
        raise RefusedError(f"`shares` must be numbers, as in {{ web = 0.8, code = 0.2 }}: {error}.") from None
    total = sum(shares.values())
    is_whole = all(share.denominator == 1 for share in shares.values()) or math.isclose(total, 100, rel_tol=0.0101)
    if shares and (min(shares.values()) < 0 or not total or not (is_whole or math.isclose(total, 1, rel_tol=0.0101))):
        raise RefusedError(f"`shares` add up to {float(total):g}. Give shares of 0 or more that add up to 1.")
    return {name: share / total for name, share in shares.items()}
