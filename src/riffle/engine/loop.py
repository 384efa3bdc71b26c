"""The one loop: read pieces, run row steps on them, and account for every row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from riffle.engine.rejects import Rejects
from riffle.engine.steps import Change, Context, RowFunction, RowStep, chosen_rows
from riffle.engine.values import Values
from riffle.engine.workspace import Workspace
from riffle.formats.batch import Batch, Column, as_rows, columns_of, named, with_columns
from riffle.formats.columns.conform import interleave
from riffle.formats.files.pieces import Piece
from riffle.formats.jsonl.lines import BATCH_BYTES, Lines
from riffle.formats.jsonl.parse import REPAIRS_OF_VALUES
from riffle.formats.reader import PieceReader, View, parse_lines

GIVEN = "given "
"""Before the name of each mark that keeps what a step gave a row, whatever later steps do to that column."""

Dropped = Callable[[Batch, pa.Array, pa.Array, pa.Array | None], None]
"""Takes the rows that are dropped, as they reached the step but with its marks, and the steps, reasons and details."""


class Loop:
    """Of one unit. Whoever iterates over its batches is the sink."""

    def __init__(
        self,
        workspace: Workspace,
        steps: Sequence[RowStep] = (),
        *,
        values: Values | None = None,
        rows: range = range(0),
        dropped: Dropped | None = None,
        weighs: bool = False,
        exact: bool = False,
        check: Callable[[RowStep, Batch, Batch], None] = lambda step, met, left: None,
    ) -> None:
        """With `weighs` it counts the bytes of text that each step drops, and by which it makes the rest grow."""
        self._workspace, self._steps, self._on_drop, self._check = workspace, steps, dropped, check
        self._context = Context(workspace, values or Values(workspace.output), rows, exact)
        self._rejects = Rejects(workspace)
        self._left_columns_unread = False
        self._dropped: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._sizes = defaultdict[str, Counter[str]](Counter) if weighs else None
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        """By the step's name."""
        self.repairs: Counter[str] = Counter()
        self._passed_over: Counter[str] = Counter()
        self.rows_read = self._covered = 0
        self.reader: PieceReader
        """Of the latest piece."""

    def read(self, pieces: Iterable[Piece], view: View) -> Iterator[Batch]:
        """Small files share batches."""
        readers = (self._open(piece) for piece in pieces)
        for gives_arrow, alike in groupby(enumerate(readers), lambda pair: pair[1].gives_arrow(view)):
            if gives_arrow:
                batches = self._of_files(alike, lambda reader: reader.batches(view), view.columns is not None)
            else:
                lines = self._of_files(alike, lambda reader: reader.lines(scan=view.scan), False)
                batches = parse_lines(_joined(lines), view, self.repairs, self._rejects)
            yield from map(self._numbered, batches)

    def read_counted(self, piece: Piece, view: View, rows: range, part: int) -> Iterator[Batch]:
        """Some rows of a piece, whose bad lines a count has dealt with. The unit's identity has its checksum."""
        self._rejects.expect(piece.file, f"{part:06}-text")
        self.reader = PieceReader(piece, reject=self._rejects)
        yield from map(self._numbered, self.reader.batches(view, rows))
        if self.rows_read + self._rejects.rows != len(rows):
            raise piece.changed_since_counted()
        if self._rejects.rows:  # So that the record names the file.
            self._workspace.note_read(piece.file, [])
        self.repairs.update({kind: n for kind, n in self.reader.repairs.items() if kind in REPAIRS_OF_VALUES})

    def read_again(self, piece: Piece, view: View, rows: int) -> Iterator[Batch]:
        """All of a piece, which an earlier phase has answered for."""
        self.reader = PieceReader(piece, self._workspace.advance)
        yield from map(self._numbered, self.reader.batches(view))
        if self.rows_read != rows:
            raise piece.changed_since_counted()

    def count(self, piece: Piece) -> int:
        """Without making batches. Gives about the bytes of the rows."""
        rows, size = self._open(piece).count()
        self.rows_read += rows
        self._close(self.reader, True)
        return size

    def through(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """The rows that every step keeps."""
        for step in self._steps:
            batches = self._changed(step, step.load(self._context), batches)
        return iter(batches)

    def result(self) -> dict[str, Any]:
        """For the unit's record."""
        rare = {
            # Damage to another column shows only to a run that skips bad rows.
            "unread": self._left_columns_unread,
            "covered": self._covered,
            "passed_over": dict(self._passed_over),
            "observed": self._context.values.observed,
            "drops": {name: dict(reasons) for name, reasons in self._dropped.items()},
            "sizes": {name: dict(own) for name, own in (self._sizes or {}).items() if any(own.values())},
            "counts": {name: dict(+own) for name, own in self.counts.items() if +own},
        }
        counts = {"rows": self.rows_read, "repairs": dict(self.repairs)}
        return counts | {key: value for key, value in rare.items() if value} | self._rejects.finish()

    def _open(self, piece: Piece) -> PieceReader:
        self._rejects.expect(piece.file, f"{piece.index:06}")
        self.reader = PieceReader(piece, self._workspace.advance, self._rejects)
        return self.reader

    def _close(self, reader: PieceReader, is_partial: bool) -> None:
        self._workspace.note_read(reader.piece.file, reader.spans, reader.checksum())
        self._left_columns_unread |= is_partial and reader.is_columnar and not reader.piece.file.reading.skip
        self.repairs.update(reader.repairs)
        self._passed_over.update(reader.passed_over)
        self._covered += reader.covered

    def _of_files(
        self, readers: Iterable[tuple[int, PieceReader]], read: Callable[[PieceReader], Iterator[Any]], is_partial: bool
    ) -> Iterator[Any]:
        for number, reader in readers:
            for rows in read(reader):
                rows.places["file"] = number
                yield rows
            self._close(reader, is_partial)

    def _numbered(self, batch: Batch) -> Batch:
        batch.places["index"] = np.arange(self.rows_read, self.rows_read + len(batch))
        self.rows_read += len(batch)
        return batch

    def _changed(self, step: RowStep, function: RowFunction, batches: Iterable[Batch]) -> Iterator[Batch]:
        started = (_start(step, function, batch) for batch in batches)
        for batch, chosen, waiting in _one_ahead(started) if step.unit_bytes else started:
            change = waiting if isinstance(waiting, Change) else waiting()
            self.counts[step.name].update(change.counts)
            left, rows, names = _with_change(batch, change, chosen), np.zeros(0, np.int64), pa.array([], pa.string())
            if change.reasons is not None and change.reasons.null_count < len(change.reasons):
                rows, names = self._drop(step, replace(batch, marks=left.marks), change, chosen)
                left = left.without(rows)
            if self._sizes is not None:
                _weigh(self._sizes, step, batch, left, rows, names)
            if len(left):
                self._check(step, batch, left)
                yield left

    def _drop(
        self, step: RowStep, batch: Batch, change: Change, chosen: NDArray[np.int64] | None
    ) -> tuple[NDArray[np.int64], pa.Array]:
        """Gives the rows that go, and for each the name of its step."""
        assert change.reasons is not None
        own = np.flatnonzero(change.reasons.is_valid().to_numpy(zero_copy_only=False))
        rows, reasons = own if chosen is None else chosen[own], change.reasons.take(own)
        names = pa.repeat(step.name, len(own)) if change.dropped_by is None else change.dropped_by.take(own)
        for pair in pc.value_counts(pc.binary_join_element_wise(names, reasons, "\0")).to_pylist():
            name, _, reason = pair["values"].rpartition("\0")
            self._dropped[name][reason] += pair["counts"]
        if self._on_drop:
            self._on_drop(
                batch.take(rows), names, reasons, None if change.details is None else change.details.take(own)
            )
        return rows, names


def text_sizes(batch: Batch) -> NDArray[np.int64]:
    return pc.binary_length(batch.texts).to_numpy()


def _weigh(
    sizes: dict[str, Counter[str]], step: RowStep, met: Batch, left: Batch, rows: NDArray[np.int64], names: pa.Array
) -> None:
    """A dropped row weighs what it did when it reached the step."""
    before, steps = text_sizes(met), names.dictionary_encode()
    dropped = np.bincount(steps.indices.to_numpy(), before[rows]).astype(np.int64)
    for name, size in zip(steps.dictionary.to_pylist(), dropped.tolist(), strict=True):
        sizes[name]["dropped"] += size
    sizes[step.name]["grown"] += int(text_sizes(left).sum() + dropped.sum() - before.sum())


def in_parts(
    batches: Iterable[Batch], rows: int, size: int, advance: Callable[[int], None], parts: int = 4
) -> Iterator[Batch]:
    """Parts show progress, and let a slow model work while the next is prepared. `rows` make `size` of the bar."""
    step = -(-rows // parts)
    for batch in batches:
        for start in range(0, len(batch), step):
            yield (part := batch.part(start, start + step))
            advance(size * len(part) // rows)


def _joined(batches: Iterable[Lines]) -> Iterator[Lines]:
    """Never two of one file, so that a file's batches are the same alone as among others."""
    waiting, size = list[Lines](), 0
    for lines in batches:
        if waiting and lines.places["file"][0] == waiting[-1].places["file"][0]:
            yield Lines.concatenated(waiting)
            waiting, size = [], 0
        waiting.append(lines)
        if (size := size + len(lines.data)) >= BATCH_BYTES // 2:
            yield Lines.concatenated(waiting)
            waiting, size = [], 0
    if waiting:
        yield Lines.concatenated(waiting)


def _start(
    step: RowStep, function: RowFunction, batch: Batch
) -> tuple[Batch, NDArray[np.int64] | None, Change | Callable[[], Change]]:
    chosen = chosen_rows(step, batch)
    return (
        batch,
        chosen,
        function(batch) if chosen is None else function(batch.take(chosen)) if len(chosen) else Change(),
    )


def _one_ahead(started: Iterable[Any]) -> Iterator[Any]:
    """Each batch is started before the one before it is waited for."""
    before = None
    for own in started:
        if before:
            yield before
        before = own
    if before:
        yield before


def _with_change(batch: Batch, change: Change, chosen: NDArray[np.int64] | None) -> Batch:
    columns = list(change.columns) if chosen is None else _for_all_rows(batch, change, chosen)
    if columns:
        is_whole = change.replaces_all and chosen is None
        batch = replace(batch, rows=as_rows(columns) if is_whole else with_columns(batch.rows, columns))
    made = {field.name for field, _ in change.columns}.difference(change.passed_on)
    given = [] if batch.marks is None else [own for own in columns if own[0].name in made]
    marks = [*change.marks, *((field.with_name(GIVEN + field.name), array) for field, array in given)]
    return batch.with_marks(marks) if marks else batch


def _for_all_rows(batch: Batch, change: Change, chosen: NDArray[np.int64]) -> list[Column]:
    """The rows that the step passed over keep what they have, or get null."""
    others = np.delete(np.arange(len(batch)), chosen)
    old = {field.name: (field, array) for field, array in columns_of(batch.rows)}
    new = {name: named(name, pa.nulls(len(chosen))) for name in old if change.replaces_all}
    new |= {field.name: (field, array) for field, array in change.columns}
    kept = {name: old.get(name) or named(name, pa.nulls(len(batch))) for name in new}
    return [interleave([(chosen, new[name]), (others, (f, a.take(others)))]) for name, (f, a) in kept.items()]
