"""Which pieces of the input make a part, and which parts make one of Megatron's prefixes."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece, split
from riffle.phrases import some_of

SMALLEST_PART_BYTES = 16 << 20
# Megatron cuts each prefix by `--split`, and never finishes if a share gets no document. This many serve one of 0.1%.
FEWEST_DOCUMENTS = 1024

# Megatron numbers a prefix's documents as int32.
_MOST_DOCUMENTS = 2**31 - 1
# Megatron holds 12 descriptors for each.
_MOST_PREFIXES = 32
# A part stops growing before a prefix does, since it is what one worker encodes at a time.
_MOST_GROWTH = 32
# The pieces of a large file grow by this much, and must still fit.
_PIECES_IN_A_PART = 8
_PACKED_NAME = re.compile(r"\.(parquet|gz|gzip|zst|zstd|bz2|xz|snappy)$", re.IGNORECASE)
_TEXT_IN_A_PACKED_BYTE = 3


@dataclass(frozen=True)
class TokenPart:
    folder: str
    """In the output, or `.` for none."""
    number: int
    pieces: tuple[Piece, ...]

    @property
    def prefix(self) -> str:
        """The name of its files, without a suffix."""
        return part_name(self.folder, self.number)

    @property
    def label(self) -> str:
        paths = {piece.file.name: piece.file.path for piece in self.pieces}
        return f"{self.prefix}, from {some_of(list(paths.values()), 1)}"

    @property
    def subfolder(self) -> str:
        """The immediate one, or `.` for none."""
        return self.folder.partition("/")[0]

    @property
    def text_bytes(self) -> int:
        return sum(map(_text_bytes, self.pieces))


def part_name(folder: str, number: int) -> str:
    return str(PurePosixPath(folder, f"part-{number:06}"))


def lay_out(files: Sequence[InputFile]) -> list[TokenPart]:
    """Each folder's files, in order, cut and joined into parts of about one size. Sorted by prefix."""
    size = _part_bytes(sum(file.size * _expansion(file) for file in files))
    folders: defaultdict[str, list[Piece]] = defaultdict(list)
    for file in files:
        folders[str(PurePosixPath(file.folder).parent)] += split([file], size // _PIECES_IN_A_PART // _expansion(file))
    parts = (
        TokenPart(folder, number, tuple(pieces[group]))
        for folder, pieces in folders.items()
        for number, group in enumerate(_groups(list(map(_text_bytes, pieces)), size))
    )
    return sorted(parts, key=lambda part: part.prefix)


def lay_out_evenly(folders: Sequence[int], uncut: int = 0) -> list[list[int]]:
    """For folders of so many bytes of text, the bytes of each part. No file is cut smaller than `uncut`."""
    size, parts = _part_bytes(sum(folders)), []
    piece = max(size // _PIECES_IN_A_PART, uncut)
    for whole, rest in (divmod(own, piece) for own in folders if own):
        pieces = [piece] * whole + [rest] * bool(rest)
        parts.append([sum(pieces[group]) for group in _groups(pieces, size)])
    return parts


def prefix_groups(sizes: Sequence[int], documents: Sequence[int], total: int) -> Iterator[slice]:
    """Which of a folder's parts make each prefix. `total` is the bytes of text in all folders.

    All prefixes but a folder's last hold a 32nd of that or more, unless Megatron could not number their documents.
    """
    size, start, held, left, counted, uncounted = _prefix_bytes(total), 0, 0, sum(sizes), 0, sum(documents)
    for end, (own, count) in enumerate(zip(sizes, documents, strict=True), 1):
        held, left, counted, uncounted = held + own, left - own, counted + count, uncounted - count
        # The margin is for a rest that is too small to stand alone.
        is_full = end < len(sizes) and counted + documents[end] > _MOST_DOCUMENTS - FEWEST_DOCUMENTS
        may_end = min(counted, uncounted) >= FEWEST_DOCUMENTS
        if end == len(sizes) or (may_end and (is_full or _is_enough(held, left, size))):
            yield slice(start, end)
            start, held, counted = end, 0, 0


def prefixes_of(folders: Collection[Sequence[int]], rows: int) -> Iterator[Sequence[int]]:
    """As `prefix_groups`, before any row is counted: the bytes of the parts of each."""
    total = sum(map(sum, folders))
    for sizes in folders:
        documents = [size * rows // max(total, 1) for size in sizes]
        yield from (sizes[group] for group in prefix_groups(sizes, documents, total))


def _prefix_bytes(total: int) -> int:
    """It grows by doubling, so that one more file seldom moves the cuts."""
    size = SMALLEST_PART_BYTES
    while total > size * _MOST_PREFIXES:
        size *= 2
    return size


def _part_bytes(total: int) -> int:
    return min(_prefix_bytes(total), SMALLEST_PART_BYTES * _MOST_GROWTH)


def _groups(sizes: Sequence[int], size: int) -> Iterator[slice]:
    start, held, left = 0, 0, sum(sizes)
    for end, own in enumerate(sizes, 1):
        held, left = held + own, left - own
        if end == len(sizes) or _is_enough(held, left, size):
            yield slice(start, end)
            start, held = end, 0


def _is_enough(held: int, left: int, size: int) -> bool:
    """A small rest joins the group before it."""
    return held >= size and left >= size // 4


def _text_bytes(piece: Piece) -> int:
    return piece.size * _expansion(piece.file)


def _expansion(file: InputFile) -> int:
    return _TEXT_IN_A_PACKED_BYTE if _PACKED_NAME.search(file.name) else 1
