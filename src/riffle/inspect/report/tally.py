"""What the pass keeps of the rows. Tallies of parts add up to that of the whole, in whole numbers only."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from riffle.annotators.quality import ALL_CATEGORIES, CATEGORIES
from riffle.annotators.thresholds import CUTS, Thresholds
from riffle.formats.bad_input import BadInputError
from riffle.formats.files.pieces import Piece
from riffle.inspect.report.sketch import Counts, Sketch

GROUPS = ALL_CATEGORIES
UNSCORED = len(CATEGORIES)
BUCKETS = CUTS + 1
SAMPLES_IN_GROUP = 3

WORDS, BYTES = "word_count", "bytes"
NO_LABEL = "(no label)"
ROWS = ""
"""Stands for the weight of one a row, among the names of length columns."""
TIE = ""
"""Stands for several scores, among the names of scores."""

_MOST_FIELDS = 200

ScoreCuts = tuple[Thresholds, str]
"""A score's thresholds, and where they came from."""


def _by_group() -> Counts:
    return np.zeros(len(GROUPS), np.int64)


def _by_bucket() -> Counts:
    return np.zeros(BUCKETS, np.int64)


@dataclass
class Score:
    sketch: Sketch = field(default_factory=Sketch)
    cuts: dict[ScoreCuts, None] = field(default_factory=dict)
    """Empty unless it is a quality score. Several where the files disagree."""
    buckets: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(_by_bucket))
    """The rows with a finite score, weighted by ROWS and by each length column."""

    def add(self, other: "Score") -> None:
        self.sketch += other.sketch
        self.cuts |= other.cuts
        for weight, counts in other.buckets.items():
            self.buckets[weight] += counts


@dataclass
class Length:
    sketch: Sketch = field(default_factory=Sketch)
    totals: Counts = field(default_factory=_by_group)

    def add(self, other: "Length") -> None:
        self.sketch += other.sketch
        self.totals += other.totals


@dataclass(frozen=True)
class DrawnRow:
    lot: int
    """Drawn from the row's place. The rows with the lowest lots are a uniform sample."""
    piece: Piece
    row: int
    """Within the piece."""
    numbers: dict[str, float]
    excerpt: str | None
    """None while the text has not been read."""
    address: str | None = None
    """In a build's input."""


@dataclass
class Tally:
    rows: Counts = field(default_factory=_by_group)
    scores: defaultdict[str, Score] = field(default_factory=lambda: defaultdict(Score))
    lengths: defaultdict[str, Length] = field(default_factory=lambda: defaultdict(Length))
    deciders: defaultdict[str, Counts] = field(default_factory=lambda: defaultdict(_by_group))
    """By score, or TIE: the rows to which it gave the highest bucket."""
    classes: defaultdict[tuple[str, str], Counts] = field(default_factory=lambda: defaultdict(_by_group))
    """By column and label."""
    samples: defaultdict[int, list[DrawnRow]] = field(default_factory=lambda: defaultdict(list))
    rows_with_text_field: int = 0
    rows_recategorized: int = 0
    """Whose stored category is not the one that the cuts give."""
    rows_in_piece: Counter[tuple[str, int]] = field(default_factory=Counter)
    """Only of files that have several pieces."""
    fields: dict[str, None] = field(default_factory=dict)
    skipped: Counter[str] = field(default_factory=Counter)
    """The bad records that this pass met, by reason."""
    skipped_in: dict[str, None] = field(default_factory=dict)
    passed_over: Counter[str] = field(default_factory=Counter)

    def note_skipped(self, file: str, error: BadInputError) -> None:
        self.skipped[error.reason] += error.rows
        self.skipped_in[file] = None

    def add(self, other: "Tally") -> None:
        self.skipped.update(other.skipped)
        self.skipped_in |= other.skipped_in
        self.passed_over.update(other.passed_over)
        self.rows += other.rows
        for name, score in other.scores.items():
            self.scores[name].add(score)
        for name, length in other.lengths.items():
            self.lengths[name].add(length)
        for name, counts in other.deciders.items():
            self.deciders[name] += counts
        for label, counts in other.classes.items():
            self.classes[label] += counts
        for group, samples in other.samples.items():
            self.offer(group, samples)
        self.rows_with_text_field += other.rows_with_text_field
        self.rows_recategorized += other.rows_recategorized
        self.rows_in_piece.update(other.rows_in_piece)
        self.note_fields(other.fields)

    def offer(self, group: int, samples: list[DrawnRow]) -> None:
        self.samples[group] = sorted([*self.samples[group], *samples], key=lambda s: s.lot)[:SAMPLES_IN_GROUP]

    def note_fields(self, names: dict[str, None]) -> None:
        self.fields = dict(islice((self.fields | names).items(), _MOST_FIELDS))

    @property
    def total(self) -> int:
        return int(self.rows.sum())

    @property
    def groups(self) -> list[int]:
        """Those worth a line: all five categories if any has a row, and the unscored if there are some."""
        return [*range(UNSCORED if self.rows[:UNSCORED].any() else 0), *[UNSCORED] * bool(self.rows[UNSCORED])]

    @property
    def quality_scores(self) -> dict[str, Score]:
        return {name: score for name, score in self.scores.items() if score.cuts}

    @property
    def measures(self) -> dict[str, Length]:
        """The length columns that cover the most rows, words first. A total over fewer would mislead."""
        most = max((length.sketch.size for length in self.lengths.values()), default=0)
        names = sorted(self.lengths, key=lambda name: (name != WORDS, name == BYTES, name))
        return {name: self.lengths[name] for name in names if self.lengths[name].sketch.size == most > 0}

    def row_in_file(self, sample: DrawnRow) -> int:
        """From 1, as errors count."""
        name = sample.piece.file.name
        return sum(self.rows_in_piece[name, index] for index in range(sample.piece.index)) + sample.row + 1
