"""Which pieces of the input go into which token file."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece, split

SMALLEST_PART_BYTES = 16 << 20

# Parts grow with the input: a trainer opens every one, and a part is also what one worker does at a time.
_PARTS_BEFORE_GROWING = 32
_MOST_GROWTH = 32
# The pieces of a large file grow by this much, and must still fit.
_PIECES_IN_A_PART = 8
_PACKED_NAME = re.compile(r"\.(parquet|gz|gzip|zst|zstd|bz2|xz|snappy)$", re.IGNORECASE)
_TEXT_IN_A_PACKED_BYTE = 3


@dataclass(frozen=True)
class TokenPart:
    prefix: str
    """The name of its files in the output, without a suffix."""
    pieces: tuple[Piece, ...]

    @property
    def label(self) -> str:
        others = len({piece.file.name for piece in self.pieces}) - 1
        return f"{self.prefix}, from {self.pieces[0].file.path}" + (f" and {others:,} more" if others else "")

    @property
    def subfolder(self) -> str:
        """The immediate one, or `.` for none."""
        return self.prefix.partition("/")[0] if "/" in self.prefix else "."


def lay_out(files: Sequence[InputFile]) -> list[TokenPart]:
    """Each folder's files, in order, cut and joined into parts of about one size. Sorted by prefix."""
    total, size = sum(file.size * _expansion(file) for file in files), SMALLEST_PART_BYTES
    while size < SMALLEST_PART_BYTES * _MOST_GROWTH and total > size * _PARTS_BEFORE_GROWING:
        size *= 2
    folders: defaultdict[PurePosixPath, list[Piece]] = defaultdict(list)
    for file in files:
        folders[PurePosixPath(file.folder).parent] += split([file], size // _PIECES_IN_A_PART // _expansion(file))
    parts = (
        TokenPart(str(folder / f"part-{number:06}"), tuple(group))
        for folder, pieces in folders.items()
        for number, group in enumerate(_groups(pieces, size))
    )
    return sorted(parts, key=lambda part: part.prefix)


def _groups(pieces: list[Piece], size: int) -> Iterator[list[Piece]]:
    """A small rest joins the group before it."""
    sizes = [piece.size * _expansion(piece.file) for piece in pieces]
    start, held, left = 0, 0, sum(sizes)
    for end, own in enumerate(sizes, 1):
        held, left = held + own, left - own
        if end == len(pieces) or (held >= size and left >= size // 4):
            yield pieces[start:end]
            start, held = end, 0


def _expansion(file: InputFile) -> int:
    return _TEXT_IN_A_PACKED_BYTE if _PACKED_NAME.search(file.name) else 1
