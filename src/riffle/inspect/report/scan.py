"""The pass over the input, shared out among workers: each adds the rows of its pieces to a tally."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from riffle.annotators import quality
from riffle.engine.executors.base import Advance, Executor, Task, Work, in_lots
from riffle.formats.batch import Batch
from riffle.formats.columns import fields
from riffle.formats.columns.names import holders
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import PIECE_BYTES, Piece, split
from riffle.formats.reader import PieceReader, View
from riffle.inspect.labels import labels_for
from riffle.inspect.report import values
from riffle.inspect.report.sketch import Counts, Floats, Sketch
from riffle.inspect.report.subject import Judging
from riffle.inspect.report.tally import (
    BUCKETS,
    BYTES,
    GROUPS,
    NO_LABEL,
    ROWS,
    SAMPLES_IN_GROUP,
    TIE,
    UNSCORED,
    WORDS,
    DrawnRow,
    ScoreCuts,
    Tally,
)
from riffle.storage.fetching import prefetch, prefetch_footers

# Tallies that arrive early wait for their turn, so this bounds the memory that they take.
_MOST_TASKS = 1024
# Opening a file costs about as much as reading this many bytes of it.
_BYTES_FOR_A_FILE = 1 << 20
_FETCHED_AT_ONCE = 32
_CATEGORY = "quality_category"
_MOST_OTHER_SCORES = 12
# Anything longer is no length, and could overflow a total.
_LONGEST = 2.0**40


def scan(files: Sequence[InputFile], judging: Judging, executor: Executor) -> Tally:
    pieces = split(files)
    costs = [piece.size + _BYTES_FOR_A_FILE for piece in pieces]
    tasks = [
        Task(_label(lot), sum(piece.size for piece in lot), partial(_count_pieces, lot, judging))
        for lot in in_lots(pieces, costs, max(PIECE_BYTES, sum(costs) // _MOST_TASKS))
    ]
    tally = Tally()
    for part in executor.map(Work("report", tasks)):
        tally.add(part)
    _read_excerpts(tally, judging.text_field, executor)
    return tally


def _label(pieces: Sequence[Piece]) -> str:
    return pieces[0].label if len(pieces) == 1 else f"the files from {pieces[0].label}"


def _count_pieces(pieces: Sequence[Piece], judging: Judging, advance: Advance) -> Tally:
    tally = Tally()
    for number, piece in enumerate(pieces):
        if not number % _FETCHED_AT_ONCE:
            coming = pieces[number : number + _FETCHED_AT_ONCE]
            prefetch(own.file.path for own in coming if not own.index)
            prefetch_footers(own.file.path for own in coming)
        _count_piece(piece, judging, tally, advance)
    return tally


def _read_excerpts(tally: Tally, text_field: str, executor: Executor) -> None:
    """The pass leaves out Parquet's text column where it can, so the few texts to show are read now."""
    wanted: dict[Piece, list[int]] = {}
    for sample in (s for samples in tally.samples.values() for s in samples if s.excerpt is None):
        wanted.setdefault(sample.piece, []).append(sample.row)
    if not wanted:
        return
    tasks = [Task(p.label, p.size, partial(_excerpts, p, rows, text_field)) for p, rows in wanted.items()]
    found = dict(zip(wanted, executor.map(Work("report: samples", tasks)), strict=True))
    for samples in tally.samples.values():
        samples[:] = [dataclasses.replace(s, excerpt=found[s.piece][s.row]) if s.piece in found else s for s in samples]


def _excerpts(piece: Piece, rows: list[int], text_field: str, advance: Advance) -> dict[int, str]:
    found: dict[int, str] = {}
    first = 0
    for batch in PieceReader(piece, advance).batches(View(columns=holders(text_field)), range(max(rows) + 1)):
        found |= {row: values.excerpt(batch, row - first, text_field) for row in rows if 0 <= row - first < len(batch)}
        first += len(batch)
    if len(found) < len(rows):
        raise piece.changed_since_counted()
    return found


@dataclass(frozen=True)
class _Columns:
    """The role of each column that the report reads."""

    quality: dict[str, ScoreCuts]
    other_scores: list[str]
    lengths: list[str]
    classes: dict[str, tuple[str, ...]]
    has_category: bool
    has_text: bool

    @classmethod
    def among(
        cls, names: Sequence[str], cuts: dict[str, ScoreCuts], labels: dict[str, tuple[str, ...]], text_field: str
    ) -> "_Columns":
        # The objects of a source may have any keys, and their numbers are not about the document as it is now.
        plain = [name for name in names if "." not in name and name not in cuts]
        return cls(
            quality={name: cuts[name] for name in names if name in cuts},
            other_scores=[name for name in plain if f"_{name}".endswith("_score")][:_MOST_OTHER_SCORES],
            lengths=[name for name in plain if name == WORDS or f"_{name}".endswith("_token_count")],
            classes={name: labels[name] for name in names if name in labels},
            has_category=_CATEGORY in names,
            has_text=any(column in names for column in holders(text_field)),
        )

    @property
    def counts_words(self) -> bool:
        """A bare `token_count` comes from the source, and other files of the corpus may well lack it."""
        return self.has_text and not set(self.lengths) - {"token_count"}

    def to_read(self, text_field: str) -> list[str]:
        names = [*self.quality, *self.other_scores, *self.lengths, *self.classes, _CATEGORY]
        return holders(*names, text_field) if self.counts_words else holders(*names)


def _count_piece(piece: Piece, judging: Judging, tally: Tally, advance: Advance) -> None:
    reader = PieceReader(piece, advance, partial(tally.note_skipped, piece.file.name))
    peek = PieceReader(piece).peek() if reader.is_columnar else None
    notes = peek.notes if peek else {}
    stored = {score: (tuple(cuts), "stored") for score, cuts in notes.get("thresholds", {}).items()}
    cuts = {**judging.default_cuts, **stored, **judging.overriding_cuts}
    labels = labels_for({**judging.labels, **notes.get("labels", {})})
    fixed = _Columns.among(fields.names_within(peek.schema), cuts, labels, judging.text_field) if peek else None
    seed, done = xxhash.xxh3_64_intdigest(ascii((piece.file.name, piece.index)).encode()), 0
    wanted = fixed.to_read(judging.text_field) if fixed else None
    if fixed and judging.is_of_fates:
        fixed, wanted = replace(fixed, lengths=[*fixed.lengths, BYTES]), None
    for batch in reader.batches(View(columns=wanted)):
        if judging.is_of_fates and not len(batch := batch.take(np.flatnonzero(batch.rows.column("copies").to_numpy()))):
            continue
        schema = peek.schema if peek else batch.rows.schema
        columns = fixed or _Columns.among(fields.names_within(schema), cuts, labels, judging.text_field)
        tally.note_fields(dict.fromkeys(schema.names))
        groups, numbers = _count_batch(batch, columns, judging, tally)
        if columns.has_text:
            tally.rows_with_text_field += len(batch)
            text_field = judging.text_field if not wanted or columns.counts_words else None
            _draw_samples(
                batch, piece, done, _lots(seed, done, len(batch)), groups, numbers, text_field, judging, tally
            )
        done += len(batch)
    tally.passed_over.update(reader.passed_over)
    if piece.size != piece.file.size:
        tally.rows_in_piece[piece.file.name, piece.index] = done


def _count_batch(batch: Batch, columns: _Columns, judging: Judging, tally: Tally) -> tuple[Counts, dict[str, Floats]]:
    """Gives each row's group, and the numbers to show beside a sample."""
    scores = {name: values.numbers(batch, name) for name in (*columns.quality, *columns.other_scores)}
    lengths = {name: values.numbers(batch, name) for name in columns.lengths}
    if columns.counts_words:
        lengths[WORDS] = values.word_counts(batch, judging.text_field)
    lengths = {name: np.where((found >= 0) & (found < _LONGEST), found, np.nan) for name, found in lengths.items()}
    weights = {ROWS: np.ones(len(batch)), **{name: np.nan_to_num(found) for name, found in lengths.items()}}
    buckets = {name: quality.buckets(scores[name], cuts) for name, (cuts, _) in columns.quality.items()}
    groups = _categorize(batch, columns, buckets, scores, judging, tally)

    tally.rows += _count(groups, len(GROUPS))
    for name, found in scores.items():
        tally.scores[name].sketch += Sketch.of(found)
    for name, cuts in columns.quality.items():
        score, finite = tally.scores[name], np.isfinite(scores[name])
        score.cuts[cuts] = None
        for weight, amounts in weights.items():
            score.buckets[weight] += _count(buckets[name], BUCKETS, amounts * finite)
    for name, found in lengths.items():
        tally.lengths[name].sketch += Sketch.of(found)
        tally.lengths[name].totals += _count(groups, len(GROUPS), weights[name])
    for name, labels in columns.classes.items():
        _count_classes(name, labels, values.class_ids(batch, name, labels), groups, tally)
    return groups, {**{name: scores[name] for name in columns.quality}, **lengths}


def _categorize(
    batch: Batch,
    columns: _Columns,
    buckets: dict[str, NDArray[np.int32]],
    scores: dict[str, Floats],
    judging: Judging,
    tally: Tally,
) -> Counts:
    stored = values.stored_groups(batch, _CATEGORY) if columns.has_category else np.full(len(batch), UNSCORED)
    if not buckets:
        return stored
    stacked = np.stack(list(buckets.values()))
    final = stacked.max(axis=0)
    computed = np.where(np.isnan([scores[name] for name in buckets]).all(axis=0), UNSCORED, quality.categories(final))
    tally.rows_recategorized += int(((stored != computed) & (stored != UNSCORED)).sum())
    groups = computed if judging.tries_cuts else np.where(stored == UNSCORED, computed, stored)
    is_highest = stacked == final
    is_tie = is_highest.sum(axis=0) > 1
    for name, decided in (*zip(buckets, is_highest & ~is_tie, strict=True), (TIE, is_tie)):
        tally.deciders[name] += _count(groups[decided], len(GROUPS))
    return groups


def _count_classes(column: str, labels: tuple[str, ...], ids: Floats, groups: Counts, tally: Tally) -> None:
    names = (*labels, NO_LABEL)
    known = np.where((ids >= 0) & (ids < len(labels)), ids, len(labels)).astype(np.int64)
    table = _count(known * len(GROUPS) + groups, len(names) * len(GROUPS)).reshape(len(names), -1)
    for index in np.flatnonzero(table.any(axis=1)):
        tally.classes[column, names[index]] += table[index]


def _count(indices: Counts | NDArray[np.int32], size: int, weights: Floats | None = None) -> Counts:
    return np.bincount(indices, weights, size).astype(np.int64)


def _lots(seed: int, first: int, size: int) -> NDArray[np.uint64]:
    """The SplitMix64 sequence from that seed, which can be entered anywhere."""
    lots = np.arange(first, first + size, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        lots = (lots ^ (lots >> np.uint64(shift))) * np.uint64(factor)
    return lots


def _draw_samples(
    batch: Batch,
    piece: Piece,
    first: int,
    lots: NDArray[np.uint64],
    groups: Counts,
    numbers: dict[str, Floats],
    text_field: str | None,
    judging: Judging,
    tally: Tally,
) -> None:
    """`text_field` is None if the batch was read without its text."""
    for group in np.unique(groups).tolist():
        held = tally.samples[group]
        is_better = lots < np.uint64(held[-1].lot) if len(held) == SAMPLES_IN_GROUP else True
        rows = np.flatnonzero((groups == group) & is_better)
        for row in rows[np.argsort(lots[rows])[:SAMPLES_IN_GROUP]].tolist():
            excerpt = None if text_field is None else values.excerpt(batch, row, text_field)
            own = {name: float(found[row]) for name, found in numbers.items()}
            fate = batch.rows[row : row + 1].to_pylist()[0] if judging.is_of_fates else None
            address = fate and f"{fate['source']}/{fate['file']}, row {fate['row']}"
            tally.offer(group, [DrawnRow(int(lots[row]), piece, first + row, own, excerpt, address)])
