"""The step `clean`: its keys, and its refusal of pages that the rules were not made for."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.annotators.language.model import plainly_foreign
from riffle.engine.steps import Change, Context, RowFunction, RowStep, Step, Upstream
from riffle.errors import RefusedError
from riffle.formats.batch import Batch, named
from riffle.keys import Names, found
from riffle.steps.clean.rules import STOP_WORDS, Limit, chosen_filters, chosen_limits

ENGLISH = ("the", "be", "to", "of", "and", "that", "have", "with")
_PAGES, _SPACELESS = "pages", "without spaces"
# A part of the input stops the build only if this many of its pages are unsuited: a source, or a unit.
_MANY_IN_SOURCE, _MANY_IN_UNIT = 50, 5000
_LONGEST_PAGE = 1 << 29
# Raised when the same rules may give other verdicts.
_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Clean(RowStep):
    rules: Names = "fineweb"
    set: dict[str, Limit] = field(default_factory=dict)
    stop_words: tuple[str, ...] | None = None
    limits: tuple[tuple[str, Limit], ...] = found(())

    def prepared(self, upstream: Upstream) -> Step:
        limits = chosen_limits(self.rules, self.set)
        if self.stop_words is not None:
            if spaced := [word for word in self.stop_words if len(word.split()) != 1 or "," in word]:
                raise RefusedError(f'`stop_words` is a list of single words, as ["der", "und"], not {spaced[0]!r}.')
            if len({*self.stop_words}) < limits.get(STOP_WORDS.name, 0):
                raise RefusedError(
                    f"`stop_words` has too few for any page to pass. Give more, or lower {STOP_WORDS.name} in `set`."
                )
        words = self.stop_words and tuple(sorted({word.strip() for word in self.stop_words}))
        return replace(self, limits=tuple(limits.items()), stop_words=words)

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return {"text": pa.large_string()} if "c4" in chosen_filters(self.rules) else {}

    def describe(self) -> dict[str, Any]:
        own = {"rules": list(chosen_filters(self.rules)), "set": dict(self.limits), "version": _VERSION}
        return super().describe() | own

    def warm_up(self) -> None:
        self._clean(pa.array(["Der Ofen wird warm."], pa.large_string()))

    def load(self, context: Context) -> RowFunction:
        return self._judge

    def _judge(self, batch: Batch) -> Change:
        sizes = pc.binary_length(batch.texts).to_numpy()
        if sizes.max() > _LONGEST_PAGE:
            raise batch.error(int(sizes.argmax()), f"`clean` takes pages of up to {_LONGEST_PAGE >> 20} MB. Split it")
        return self._clean(batch.texts)

    def _clean(self, texts: pa.Array) -> Change:
        from riffle.steps.clean.judge import Judgement  # Loads numba.

        stop_words = stop_word_table(self.stop_words or ENGLISH)
        judged = Judgement(texts, chosen_filters(self.rules), dict(self.limits), stop_words)
        counts = Counter({_PAGES: int((~judged.is_blank).sum()), _SPACELESS: int(judged.is_spaceless.sum())})
        doubtful = texts.filter(judged.lacks_stop_words & ~judged.is_spaceless)
        counts.update(plainly_foreign(doubtful).drop_null().to_pylist())
        return Change(
            [named("text", judged.texts())] if self.adds else [],
            reasons=pa.array(judged.reasons, pa.string()),
            details=pa.array(judged.values.round(6), from_pandas=True),
            counts=counts,
        )

    def review(self, counts: Mapping[str, Counter[str]], is_whole: bool) -> None:
        for source, own in counts.items():
            _require_suited(
                self.name, own, f" from the source {source!r}", _MANY_IN_SOURCE if is_whole else _MANY_IN_UNIT
            )
        if is_whole:
            _require_suited(self.name, sum(counts.values(), Counter[str]()), "", 1)


@lru_cache(maxsize=16)
def stop_word_table(stop_words: tuple[str, ...]) -> NDArray[np.uint64]:
    from riffle.steps.clean.lexicon import word_table

    return word_table({word: number for number, word in enumerate(stop_words, 1)})


def _require_suited(step: str, counts: Counter[str], origin: str, fewest: int) -> None:
    unsuited = Counter({kind: pages for kind, pages in counts.items() if kind != _PAGES})
    if 2 * unsuited.total() <= counts[_PAGES] or unsuited.total() < fewest:
        return
    met = f"{unsuited.total():,} of {counts[_PAGES]:,} pages that reach the step {step!r}{origin} are"
    if 2 * unsuited[_SPACELESS] > unsuited.total():
        raise RefusedError(
            f"{met} in a script without spaces between words, as Chinese, Japanese and Thai are, or in another foreign "
            "one. Its rules count words, and would drop nearly all of them. Let them pass it with `only`, or drop them "
            "first with the steps `language` and `keep`."
        )
    languages = ", ".join(f"{kind}: {n:,}" for kind, n in sorted((+unsuited).items(), key=lambda p: (-p[1], p[0]))[:4])
    raise RefusedError(
        f"{met} in a language whose stop words it lacks ({languages}), so it would drop them. Give `stop_words` of "
        "their language, let them pass it with `only`, or drop them first with the steps `language` and `keep`."
    )
