"""Tell the languages of texts. numba and the model are loaded when they are first needed."""

from collections.abc import Callable
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.base import scores
from riffle.annotators.language.tables import load_tables
from riffle.kernels.buffers import value_bytes

VERSION = 1
"""Raised when the same model may give a text another value."""

_Floats = NDArray[np.float32]

_FIRST_BYTES, _MOST_BYTES = 1 << 9, 1 << 13
_ROWS_AT_ONCE = 1 << 10
_SURE = 0.9
_NO_LANGUAGE = "zxx"
# Nigerian Pidgin is what the model makes of much informal English.
_NOT_FOREIGN = ("en", "pcm", _NO_LANGUAGE)
_PLAIN_ODDS = 20
# The model takes all languages to be about as common. On the web these are far rarer than their close kin, such as
# Spanish, Chinese and Arabic, whose pages they would take.
_RARE_KIN, _RARITY = ("an", "ary", "arz", "ext", "gcf", "gcr", "grc", "hbo", "pcm", "wuu", "yue"), 10


def identify(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """The likeliest language of each text, and its probability. Null for a text without letters or features."""
    best, score = _judged(texts, lambda probabilities: probabilities.max(axis=1))
    return _codes(best, np.isnan(score)), scores(score)


def plainly_foreign(texts: pa.Array) -> pa.Array:
    """The ISO 639 code of each text that is plainly not English, and null for the others."""
    from riffle.annotators.language.reading import has_english_words

    is_open = ~has_english_words(*value_bytes(texts))
    if not is_open.any():
        return pa.nulls(len(texts), pa.string())
    best, odds = _judged(texts.filter(is_open), _odds_against_english)
    return _codes(best, ~(odds >= _PLAIN_ODDS)).take(pa.array(np.cumsum(is_open) - 1, mask=~is_open))


def _odds_against_english(probabilities: _Floats) -> _Floats:
    english = probabilities[:, np.isin(_languages(), _NOT_FOREIGN)].max(axis=1)
    return probabilities.max(axis=1) / np.maximum(english, 1e-30)


@cache
def _languages() -> NDArray[np.str_]:
    return np.unique(load_tables()["classes"])


@cache
def _classes() -> tuple[NDArray[np.int64], ...]:
    """The rare ones, and the first of each language. One with two scripts has two: the seconds, and their languages."""
    classes = load_tables()["classes"]
    _, firsts, languages = np.unique(classes, return_index=True, return_inverse=True)
    seconds = np.delete(np.arange(len(classes)), firsts)
    return np.flatnonzero(np.isin(classes, _RARE_KIN)), firsts, seconds, languages[seconds]


def _codes(best: NDArray[np.int64], is_null: NDArray[np.bool_]) -> pa.Array:
    return pa.array(_languages().tolist(), pa.string()).take(pa.array(best, mask=is_null))


def _judged(texts: pa.Array, measure: Callable[[_Floats], _Floats]) -> tuple[NDArray[np.int64], _Floats]:
    """Each text's likeliest language, and a measure of its probabilities. More is read where a first look is unsure."""
    best, measured = np.empty(len(texts), np.int64), np.empty(len(texts), np.float32)
    for first in range(0, len(texts), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        probabilities = _probabilities(texts[rows], _FIRST_BYTES)
        is_sure = (probabilities.max(axis=1) >= _SURE) & (_languages()[probabilities.argmax(axis=1)] != _NO_LANGUAGE)
        if (has_more := ~is_sure & (np.diff(value_bytes(texts[rows])[1]) > _FIRST_BYTES)).any():
            probabilities[has_more] = _probabilities(texts[rows].filter(has_more), _MOST_BYTES)
        best[rows], measured[rows] = probabilities.argmax(axis=1), measure(probabilities)
    return best, measured


def _probabilities(texts: pa.Array, most_bytes: int) -> _Floats:
    """For each text and language. NaN where there is nothing to go by."""
    from riffle.annotators.language.reading import excerpts
    from riffle.annotators.language.scoring import log_likelihoods

    tables, (data, offsets) = load_tables(), value_bytes(excerpts(texts, most_bytes))
    logs = log_likelihoods(data, offsets, (tables["seeds"], tables["slots"]), tables["costs"])
    logs = logs[:, : len(tables["priors"])]
    logs[logs[:, 0] == 0] = np.nan
    # Overlapping n-grams make naive Bayes far too sure. This is the library's remedy.
    logs = logs + tables["priors"]
    logs /= np.sqrt(np.diff(offsets).clip(min=1), dtype=np.float32)[:, None]
    logs -= logs.max(axis=1, keepdims=True)
    odds = np.exp(logs, out=logs)
    rare, firsts, seconds, doubled = _classes()
    odds[:, rare] /= _RARITY
    others, odds = odds[:, seconds], odds.take(firsts, axis=1)
    odds[:, doubled] += others
    probabilities: _Floats = odds / odds.sum(axis=1, keepdims=True)
    return probabilities
