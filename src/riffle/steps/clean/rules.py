"""The rules of each filter, in the order in which they are tried and in which its kernel measures them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from riffle.errors import RefusedError
from riffle.phrases import suggestion

Limit = float | bool
"""False if the rule is off."""


@dataclass(frozen=True)
class Rule:
    name: str
    limit: Limit
    is_floor: bool = False
    """A value below the limit breaks it, rather than one above."""
    is_share: bool = True

    def is_broken_by(self, values: NDArray[np.float64], limit: Limit) -> NDArray[np.bool_]:
        """A rule without a threshold asks for some, or for none."""
        return values < limit if self.is_floor else values > (0 if limit is True else limit)


def _count(name: str, limit: Limit, *, is_floor: bool = False) -> Rule:
    return Rule(name, limit, is_floor, is_share=False)


EMPTY = _count("empty", True, is_floor=True)
STOP_WORDS = _count("gopher_enough_stop_words", 2, is_floor=True)
GOPHER_REPETITION = (
    Rule("dup_para_frac", 0.3),
    Rule("dup_para_char_frac", 0.2),
    Rule("dup_line_frac", 0.3),
    Rule("dup_line_char_frac", 0.2),
    *(Rule(f"top_{n}_gram", (24 - 2 * n) / 100) for n in range(2, 5)),
    *(Rule(f"duplicated_{n}_n_grams", (20 - n) / 100) for n in range(5, 11)),
)
GOPHER_QUALITY = (
    _count("gopher_short_doc", 50, is_floor=True),
    _count("gopher_long_doc", 100_000),
    _count("gopher_below_avg_threshold", 3, is_floor=True),
    _count("gopher_above_avg_threshold", 10),
    Rule("gopher_too_many_hashes", 0.1),
    Rule("gopher_too_many_ellipsis", 0.1),
    Rule("gopher_too_many_bullets", 0.9),
    Rule("gopher_too_many_end_ellipsis", 0.3),
    Rule("gopher_below_alpha_threshold", 0.8, is_floor=True),
    STOP_WORDS,
)
C4 = (_count("lorem_ipsum", True), _count("curly_bracket", True), _count("too_few_sentences", 5, is_floor=True), EMPTY)
_C4_LINES = (
    _count("too_long_word", 1000),
    _count("citations", True),
    _count("no_terminal_punct", False),
    _count("too_few_words", 3),
    _count("javascript", True),
    _count("policy", True),
)
FINEWEB_QUALITY = (
    Rule("line_punct_ratio", 0.12, is_floor=True),
    Rule("short_line_ratio", 0.67),
    Rule("char_dup_ratio", 0.01),
    _count("list_ratio", 0.3),
)

FILTERS = {
    "gopher_repetition": GOPHER_REPETITION,
    "gopher_quality": GOPHER_QUALITY,
    "c4": C4,
    "fineweb_quality": FINEWEB_QUALITY,
}
_CORPORA = {"fineweb": tuple(FILTERS), "gopher": ("gopher_repetition", "gopher_quality")}


def chosen_filters(rules: str | Sequence[str]) -> tuple[str, ...]:
    names = [_plain(name) for name in ([rules] if isinstance(rules, str) else rules)]
    known = [*_CORPORA, *FILTERS]
    if not names or (unknown := [name for name in names if name not in known]):
        problem = f"has no {unknown[0]!r}.{suggestion(unknown[0], known)}" if names else "is empty."
        raise RefusedError(f"`rules` {problem} Give fineweb, gopher, c4, or a list of {', '.join(FILTERS)}.")
    return tuple(dict.fromkeys(own for name in names for own in _CORPORA.get(name, [name])))


def chosen_limits(rules: str | Sequence[str], given: Mapping[str, Limit]) -> dict[str, Limit]:
    filters = chosen_filters(rules)
    known = {r.name: r for r in (EMPTY, *(r for own in filters for r in FILTERS[own]), *_C4_LINES * ("c4" in filters))}
    limits = {name: rule.limit for name, rule in known.items()}
    if filters == ("c4",) and isinstance(rules, str):  # The corpus C4 has this rule, which FineWeb leaves out.
        limits["no_terminal_punct"] = True
    for name, limit in ((_plain(name), limit) for name, limit in given.items()):
        if not (rule := known.get(name)):
            hint = suggestion(name, list(known))
            raise RefusedError(f"`set`: these filters have no rule {name!r}.{hint} They have {', '.join(known)}.")
        if isinstance(limit, bool):
            limits[name] = limit and (rule.limit or True)
        elif isinstance(rule.limit, bool):
            raise RefusedError(f"`set`: {name} is true or false, not {limit:g}.")
        elif not 0 <= limit <= (1 if rule.is_share else 2**53):
            wanted = "a share from 0 to 1" if rule.is_share else "a number from 0 up"
            raise RefusedError(f"`set`: {name} must be {wanted}, or false, not {limit:g}.")
        else:
            limits[name] = limit
    return limits


def _plain(name: str) -> str:
    return name.strip().lower().replace("-", "_")
