"""Choose the steps for each kind of text. The rules for pages are tried on the sample first."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from riffle.annotators.language.model import identify
from riffle.phrases import some_of
from riffle.recipe.init.kinds import CHATS, CODE, ENOUGH_ROWS, LONG, PAGES, SHORT, Group
from riffle.steps.clean.rules import chosen_filters, chosen_limits
from riffle.steps.clean.step import ENGLISH, stop_word_table

_LARGE_SHARE, _MOST_DROPPED, _MOST_KEPT_LANGUAGES, _MOST_CLEANED_LANGUAGES = 0.05, 0.15, 8, 3
_SURE, _MOSTLY = 0.65, 0.9
_NO_LANGUAGE = "zxx"
_STOP_WORDS = 12
# A raw crawl is mostly junk. Rows without a URL were probably chosen by someone already.
_LEAST_KEPT_OF_CRAWL, _LEAST_KEPT = 0.25, 0.5
_FOR_ENGLISH = ({"rules": "fineweb"}, {"rules": "gopher"}, {"rules": ["gopher_repetition"]})
# As FineWeb-2 does: the length of words and the share of punctuation differ between languages.
_RELAXED = {"gopher_below_avg_threshold": False, "gopher_above_avg_threshold": 15, "gopher_below_alpha_threshold": 0.7}


@dataclass(frozen=True)
class RecipeTable:
    title: str
    keys: dict[str, Any]
    comments: Sequence[str] = ()


@dataclass
class Language:
    share: float = 0
    texts: list[str] = field(default_factory=list)
    sure_texts: int = 0
    has_own_file: bool = False


def languages_of(groups: Iterable[Group]) -> dict[str, Language]:
    """The commonest first. Shares are of the files' bytes, and within a file of its rows."""
    languages: dict[str, Language] = {}
    for sample, weight in (pair for group in groups for pair in zip(group.samples, group.weights(), strict=True)):
        codes, scores = (own.to_pylist() for own in identify(pa.array(sample.texts, pa.large_string())))
        for text, code, score in zip(sample.texts, codes, scores, strict=True):
            if code not in (None, _NO_LANGUAGE):
                language = languages.setdefault(code, Language())
                language.share += weight / len(codes)
                language.texts.append(text)
                language.sure_texts += score > _SURE
        code, rows = Counter(codes).most_common(1)[0]
        if code in languages and rows >= max(ENOUGH_ROWS // 4, len(codes) / 2):
            languages[code].has_own_file = True
    total = sum(language.share for language in languages.values())
    for language in languages.values():
        language.share /= total
    return dict(sorted(languages.items(), key=lambda pair: -pair[1].share))


def listed_shares(shares: Mapping[str, float], most: int = 6) -> str:
    return some_of([f"{code} {_percent(share)}" for code, share in shares.items()], most)


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}" if share >= 0.001 else "<0.1%"


class StepChooser:
    def __init__(self, sources: Mapping[str, Group]) -> None:
        self._sources = sources
        self.notes: list[str] = []
        """What the steps lose or leave undone, for the summary."""

    def steps(self) -> Iterator[RecipeTable]:
        languages = languages_of(group for group in self._sources.values() if group.kind == PAGES)
        kept = self._kept(languages)
        if languages:
            yield self._step([PAGES], {"kind": "language"})
            yield from self._keep(languages, kept)
            yield from self._clean(languages, kept)
        kinds = {group.kind for group in self._sources.values()}
        if kinds & {PAGES, LONG}:
            yield self._step([PAGES, LONG], {"kind": "dedup", "near": True}, "Drops copies and near copies.")
        if kinds & {CHATS, SHORT, CODE}:
            why = "Exact copies only: texts that share a template, or differ only in signs, would pass for near copies."
            yield self._step([CHATS, SHORT, CODE], {"name": "exact_dedup", "kind": "dedup"}, why)
        if PAGES in kinds:
            yield self._step([PAGES], {"kind": "mask"}, "Replaces e-mail and IP addresses.")
        if "en" in kept:
            why = "Scores how educational an English page is, from 0 to 5. It drops nothing until a `keep` asks for it."
            yield self._step([PAGES], {"kind": "lite", "column": "edu"}, why, self._of_language("en", languages, kept))

    def _step(self, kinds: list[str], keys: dict[str, Any], comment: str = "", condition: str = "") -> RecipeTable:
        names = [name for name, group in self._sources.items() if group.kind in kinds]
        # Other sources have no `language`, so a condition on it leaves them out too.
        only = condition or (_among("source", names) if len(names) < len(self._sources) else "")
        return RecipeTable("[[step]]", keys | ({"only": only} if only else {}), [comment] if comment else [])

    @staticmethod
    def _kept(languages: Mapping[str, Language]) -> list[str]:
        return [code for code, own in languages.items() if own.share >= _LARGE_SHARE or own.has_own_file]

    @staticmethod
    def _drops_others(languages: Mapping[str, Language], kept: list[str]) -> bool:
        return len(kept) <= _MOST_KEPT_LANGUAGES and sum(languages[code].share for code in kept) >= 1 - _MOST_DROPPED

    def _of_language(self, code: str, languages: Mapping[str, Language], kept: list[str]) -> str:
        return "" if len(kept) == 1 and self._drops_others(languages, kept) else _among("language", [code])

    def _keep(self, languages: Mapping[str, Language], kept: list[str]) -> Iterator[RecipeTable]:
        if not self._drops_others(languages, kept):
            self.notes.append(
                "The pages are in many languages, and all are kept. To choose, add a `keep` on `language`."
            )
            keys = {"name": "has_words", "kind": "keep", "where": "language is not null"}
            yield self._step([PAGES], keys, "Drops pages without words, such as empty ones.")
            return
        where = _among("language", kept)
        # A language with close kin seldom scores that high.
        if all(languages[code].sure_texts >= _MOSTLY * len(languages[code].texts) for code in kept):
            where += f" and language_score > {_SURE}"
        others = {code: own.share for code, own in languages.items() if code not in kept}
        seen = f"in the sample, {listed_shares(others)}" if others else "the sample has none"
        self.notes.append(comment := f"Pages in languages other than {', '.join(kept)} are dropped: {seen}.")
        yield self._step([PAGES], {"name": "languages", "kind": "keep", "where": where}, comment)

    def _clean(self, languages: Mapping[str, Language], kept: list[str]) -> Iterator[RecipeTable]:
        pages = [sample for group in self._sources.values() if group.kind == PAGES for sample in group.samples]
        least = _LEAST_KEPT_OF_CRAWL if any(sample.has_urls for sample in pages) else _LEAST_KEPT
        cleaned = list[str]()
        for code in kept:
            texts = languages[code].texts
            tried = ((keys, _share_kept(texts, keys)) for keys in _rules_for(code, texts))
            if len(cleaned) < _MOST_CLEANED_LANGUAGES and (fit := next((p for p in tried if p[1] >= least), None)):
                cleaned.append(code)
                words = ", with their commonest words as stop words" * ("stop_words" in fit[0])
                comment = f"The rules for {code} keep {fit[1]:.0%} of its {len(texts):,} pages in the sample{words}."
                self.notes.append(comment)
                keys = {"name": f"clean_{code}", "kind": "clean", **fit[0]}
                yield self._step([PAGES], keys, comment, self._of_language(code, languages, kept))
        left = kept if self._drops_others(languages, kept) else list(languages)
        if shares := {code: languages[code].share for code in left if code not in cleaned}:
            self.notes.append(
                f"No rules were chosen for these pages, so they are not cleaned: {listed_shares(shares)}."
            )


def _among(column: str, names: list[str]) -> str:
    """The names are riffle's own, and need no escaping."""
    return f"{column} = {names[0]!r}" if len(names) == 1 else f"{column} in ({', '.join(map(repr, names))})"


def _rules_for(code: str, texts: list[str]) -> Iterator[dict[str, Any]]:
    if code == "en":
        yield from _FOR_ENGLISH
    elif len(texts) >= ENOUGH_ROWS:
        pages = Counter(word for text in texts for word in dict.fromkeys(text.split()[:1000]) if word[0].isalpha())
        words = [word for word, _ in pages.most_common(10 * _STOP_WORDS) if "," not in word and "." not in word]
        if len(words) >= _STOP_WORDS:
            yield {"rules": "gopher", "stop_words": words[:_STOP_WORDS], "set": _RELAXED}


def _share_kept(texts: list[str], keys: Mapping[str, Any]) -> float:
    """None of a script without spaces, which `clean` refuses."""
    from riffle.steps.clean.judge import Judgement  # Loads numba.

    words = stop_word_table(tuple(keys.get("stop_words", ENGLISH)))
    limits = chosen_limits(keys["rules"], keys.get("set", {}))
    judged = Judgement(pa.array(texts, pa.large_string()), chosen_filters(keys["rules"]), limits, words)
    return 0 if judged.is_spaceless.mean() > _LARGE_SHARE else judged.reasons.tolist().count(None) / len(texts)
