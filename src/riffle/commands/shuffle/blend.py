"""Number the rows of a blend. The permutation then turns each number into a position.

The sources follow one another. Within one come all its rows once for each whole copy, and then its sample.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from riffle.engine.records import Record
from riffle.formats.files.pieces import Piece
from riffle.steps.shuffle.scatter import permutation_of
from riffle.steps.shuffle.settings import ShuffleSettings
from riffle.storage.identity import derived_seed

_Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Subfolder:
    name: str
    rows: int
    """Without those held out."""
    times: Fraction
    first_number: int

    @property
    def rows_out(self) -> int:
        return math.floor(self.times * self.rows + Fraction(1, 2))

    def copies(self, rows: _Integers, seed: int) -> Iterator[tuple[_Integers | slice, _Integers]]:
        """For each copy: which of these rows of the source it has, and their numbers."""
        whole = math.floor(self.times)
        for copy in range(whole):
            yield slice(None), self.first_number + copy * self.rows + rows
        if sampled := self.rows_out - whole * self.rows:
            ranks = permutation_of(self.rows, derived_seed("sample", seed, self.name)).positions(rows)
            chosen = np.flatnonzero(ranks < sampled)
            yield chosen, self.first_number + whole * self.rows + ranks[chosen]


@dataclass(frozen=True)
class PieceRows:
    """The rows of one piece."""

    piece: Piece
    source: Subfolder
    first_row: int
    """In its source."""
    rows: int
    first_held: int
    held: int
    bytes: int
    """About what it adds to the shards."""


def share_out(pieces: list[Piece], counts: list[Record], settings: ShuffleSettings) -> list[PieceRows]:
    shares, number, all_held = [], 0, 0
    for name, group in groupby(zip(pieces, counts, strict=True), lambda pair: pair[0].file.subfolder):
        results = [(piece, record.result) for piece, record in group]
        kept = sum(result["rows"] - result.get("held", 0) for _, result in results)
        source, row = Subfolder(name, kept, settings.repeat.get(name, Fraction(1)), number), 0
        for piece, result in results:
            held = result.get("held", 0)
            rows = result["rows"] - held
            size = result["bytes"] * (rows * source.times + held) // max(result["rows"], 1)
            shares.append(PieceRows(piece, source, row, rows, all_held, held, int(size)))
            row, all_held = row + rows, all_held + held
        number += source.rows_out
    return shares
