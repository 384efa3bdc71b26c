"""Labelled texts as terms, on disk in small blocks, so that they can be read in any order with little memory."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.annotators.lite.terms import STATISTICS, Terms
from riffle.commands.train.labels import Census, LabelReader, names_an_id
from riffle.engine.executors.base import Advance
from riffle.engine.rejects import RejectTally
from riffle.formats.batch import Batch
from riffle.formats.columns import fields
from riffle.formats.columns.hashes import wide_hashes
from riffle.formats.columns.names import holders, spellings
from riffle.formats.files.pieces import Piece
from riffle.formats.parquet.write import read_notes
from riffle.formats.reader import PieceReader, View
from riffle.inspect.labels import class_label_features, labels_for
from riffle.kernels.buffers import as_binaries

FOLDS = 5

_ROWS_IN_A_BLOCK = 32
_BLOCKS_AT_ONCE = 64
_SCHEMA = pa.schema(
    {
        "terms": pa.large_list(pa.uint32()),
        "statistics": pa.list_(pa.float32(), STATISTICS),
        "label": pa.string(),
        "fold": pa.uint8(),
    }
)


@dataclass(frozen=True)
class Spilled:
    path: Path
    blocks: NDArray[np.int64]
    """Where each begins and ends in the file."""
    census: Census
    result: dict[str, Any]
    """Of its reading, as a unit's record has it."""
    folds: NDArray[np.int64]
    """The rows of each."""


def spill(
    pieces: list[Piece], label: str, text_field: str, predict: str | None, path: Path, advance: Advance
) -> Spilled:
    source, folds, ends = _LabelledRows(Census(label), text_field, predict), np.zeros(FOLDS, np.int64), [0]
    with open(path, "wb") as file:
        for block in _blocks(rows for piece in pieces for rows in source.read(piece, advance)):
            ends.append(ends[-1] + file.write(block.serialize()))
            folds += np.bincount(block["fold"], minlength=FOLDS)
    return Spilled(path, np.column_stack([ends[:-1], ends[1:]]).astype(np.int64), source.census, source.result(), folds)


def _blocks(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """They do not depend on how a format batches its rows."""
    left = pa.RecordBatch.from_pylist([], _SCHEMA)
    for batch in batches:
        left = pa.concat_batches([left, batch])
        while len(left) >= _ROWS_IN_A_BLOCK:
            yield left[:_ROWS_IN_A_BLOCK]
            left = left[_ROWS_IN_A_BLOCK:]
    yield from [left] * bool(len(left))


class _LabelledRows:
    def __init__(self, census: Census, text_field: str, predict: str | None) -> None:
        self.census, self._text_field, self._predict = census, text_field, predict
        self._rows, self._repairs, self._rejects = 0, Counter[str](), RejectTally()

    def result(self) -> dict[str, Any]:
        return {"rows": self._rows, "repairs": self._repairs, **self._rejects.result()}

    def read(self, piece: Piece, advance: Advance) -> Iterator[pa.RecordBatch]:
        census, text_field = self.census, self._text_field
        reader = PieceReader(piece, advance, partial(self._rejects.add, piece.file.name))
        footer = reader.footer()
        stored = class_label_features(footer) | labels_for(read_notes(footer).get("labels"))
        names = next((stored[name] for name in spellings(census.name, stored)), ())
        predict = self._predict or ("class" if names_an_id(census.name) else None)
        reading = LabelReader(predict, names, reader.has_only_strings)
        for batch in reader.batches(View(text_field, columns=holders(text_field, census.name))):
            terms, labels = Terms.of(batch.texts), _labels(batch, reading, census.name, piece.file.reading.skip)
            is_labelled = np.array([label is not None for label in labels])
            kept = np.flatnonzero(is_labelled & ~terms.is_blank)
            self._rows += int(is_labelled.sum())
            self._rejects.reasons["no label"] += int((~is_labelled).sum())
            census.add(_census(census.name, batch, {row: labels[row] for row in kept.tolist()}))
            counted = pa.LargeListArray.from_arrays(terms.offsets, terms.counted)
            # By what the model sees, so that no copy of a held-out text is learnt from.
            seen = as_binaries(terms.counted, terms.offsets * terms.counted.itemsize)
            folds = wide_hashes(seen)[:, 0] % FOLDS
            statistics = pa.FixedSizeListArray.from_arrays(terms.statistics.ravel(), STATISTICS)
            columns = [counted, statistics, pa.array(map(str, labels)), pa.array(folds, pa.uint8())]
            yield pa.record_batch(columns, schema=_SCHEMA).take(kept)
        self._repairs.update(reader.repairs)


def _census(name: str, batch: Batch, labels: dict[int, Any]) -> Census:
    firsts = {type(label): (row, label) for row, label in reversed(labels.items())}
    return Census(
        name,
        Counter(label for label in labels.values() if isinstance(label, str)),
        {label for label in labels.values() if isinstance(label, float)},
        {kind: (label, str(batch.error(row, "")).removesuffix(": .")) for kind, (row, label) in firsts.items()},
    )


def _labels(batch: Batch, reading: LabelReader, name: str, skips: bool) -> list[float | str | None]:
    labels = list[float | str | None]()
    for row, value in enumerate(fields.values(batch, name)):
        try:
            labels.append(reading.label(value))
        except ValueError as problem:
            if not skips:
                remedy = "Fix that row, or pass --on-error skip"
                raise batch.error(row, f"the label {name!r} {problem}. {remedy}") from None
            labels.append(None)
    return labels


@dataclass(frozen=True)
class ExampleLot:
    terms: Terms
    labels: NDArray[np.float64] | NDArray[np.int64]
    folds: NDArray[np.uint8]
    blocks: list[tuple[int, int]]
    """The place of each one's first row, were all blocks full, and its rows."""
    size: int


@dataclass(frozen=True)
class Examples:
    paths: list[Path]
    blocks: NDArray[np.int64]
    """Each one's file, start and end."""
    census: Census

    @classmethod
    def of(cls, spills: Sequence[Spilled], census: Census) -> "Examples":
        blocks = [np.insert(own.blocks, 0, number, axis=1) for number, own in enumerate(spills)]
        return cls([own.path for own in spills], np.concatenate(blocks), census)

    @property
    def size(self) -> int:
        return int((self.blocks[:, 2] - self.blocks[:, 1]).sum())

    def chunks(self, draw: np.random.RandomState) -> Iterator[ExampleLot]:
        """All rows, each chunk from blocks all over the input."""
        order = draw.permutation(len(self.blocks))
        for start in range(0, len(order), _BLOCKS_AT_ONCE):
            numbers = np.sort(order[start : start + _BLOCKS_AT_ONCE]).tolist()
            blocks = [self._block(*self.blocks[number]) for number in numbers]
            rows = pa.concat_batches(blocks)
            statistics = rows["statistics"].values.to_numpy().reshape(-1, STATISTICS)
            # Kernels are compiled for arrays that can be written.
            terms = Terms(rows["terms"].values.to_numpy().copy(), rows["terms"].offsets.to_numpy().copy(), statistics)
            places = [(number * _ROWS_IN_A_BLOCK, len(block)) for number, block in zip(numbers, blocks, strict=True)]
            yield ExampleLot(terms, self.census.decode(rows["label"]), rows["fold"].to_numpy(), places, rows.nbytes)

    def _block(self, file: int, start: int, end: int) -> pa.RecordBatch:
        with pa.OSFile(os.fsencode(self.paths[file])) as opened:
            return pa.ipc.read_record_batch(pa.py_buffer(opened.read_at(end - start, start)), _SCHEMA)
