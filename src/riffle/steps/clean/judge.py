"""Run the filters' kernels on a batch, and find the first rule that each page breaks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.kernels.buffers import as_texts, padded
from riffle.steps.clean import c4, fineweb, gopher
from riffle.steps.clean.lexicon import lexicon
from riffle.steps.clean.rules import EMPTY, FILTERS, GOPHER_REPETITION, STOP_WORDS, Limit, Rule
from riffle.steps.clean.spans import Pieces


class Judgement:
    def __init__(
        self, texts: pa.Array, filters: Sequence[str], limits: Mapping[str, Limit], stop_words: NDArray[np.uint64]
    ) -> None:
        self._limits, self._stop_words = limits, stop_words
        self._data, self._offsets = padded(texts)
        self._pieces = Pieces.for_pages(self._offsets)
        self._left = np.arange(len(texts))
        self._gopher: NDArray[np.float64] | None = None
        self.reasons, self.values = np.full(len(texts), None), np.full(len(texts), np.nan)
        self.lacks_stop_words = np.zeros(len(texts), np.bool_)
        sizes, spaceless = fineweb.survey(self._data, self._offsets, lexicon().classes)
        self.is_blank, self.is_spaceless = sizes == 0, 2 * spaceless > sizes
        self._apply([EMPTY], sizes[:, None])
        for name in filters:
            self._apply(FILTERS[name], self._measure(name))

    def texts(self) -> pa.Array:
        """Of the pages that are kept. The others' are anything."""
        return as_texts(self._data, self._offsets)

    def _measure(self, name: str) -> NDArray[np.float64]:
        pages = (self._data, self._offsets, self._left, lexicon(), self._pieces)
        if name == "fineweb_quality":
            return fineweb.measure(*pages, math.inf if (own := self._limits["list_ratio"]) is False else float(own))
        if name == "c4":
            limits = c4.Limits(*(math.ceil(self._limits[rule]) for rule in c4.Limits._fields))
            data, offsets, values = c4.rewrite(*pages, limits)
            self._data, self._offsets = padded(as_texts(data, offsets))
            self._gopher = None
            return values
        if self._gopher is None:
            enough = math.ceil(self._limits.get(STOP_WORDS.name, 0))
            self._gopher = gopher.measure(*pages, self._stop_words, enough)
            self.lacks_stop_words[self._left] = self._gopher[:, -1] < enough
        return np.hsplit(self._gopher, [len(GOPHER_REPETITION)])[name == "gopher_quality"]

    def _apply(self, rules: Sequence[Rule], values: NDArray[np.float64]) -> None:
        """A value is NaN where its rule would divide by zero, and then breaks none."""
        broken = np.zeros(values.shape, np.bool_)
        for number, rule in enumerate(rules):
            if (limit := self._limits[rule.name]) is not False:
                broken[:, number] = rule.is_broken_by(values[:, number], limit)
        is_dropped, first = broken.any(axis=1), broken.argmax(axis=1)
        rows = self._left[is_dropped]
        self.reasons[rows] = np.array([rule.name for rule in rules], object)[first[is_dropped]]
        self.values[rows] = values[is_dropped, first[is_dropped]]
        self._left = self._left[~is_dropped]
        self._gopher = None if self._gopher is None else self._gopher[~is_dropped]
