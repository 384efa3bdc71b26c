"""Cut input files into pieces that workers read independently.

They never depend on workers or memory, so those cannot change an output.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

from riffle.errors import DataError
from riffle.formats.bad_input import unreadable
from riffle.formats.files.discovery import InputFile, named_format
from riffle.formats.files.identify import identify
from riffle.formats.table import FORMATS, LAYOUT_OF_SUFFIX
from riffle.storage.fetching import each

PIECE_BYTES = 32 << 20

# Pieces of a large file grow, so that a large corpus does not turn into many small parts.
_PIECES_BEFORE_GROWING = 16
_MOST_GROWTH = 8


@dataclass(frozen=True)
class Piece:
    """The lines or row groups of a file that begin within a range of its bytes."""

    file: InputFile
    index: int
    start: int
    end: int
    share: float = 1
    """Of a sample: how much of the range is read."""
    shift: float = 0
    """From 0 to 1: where those parts lie."""

    @classmethod
    def whole(cls, file: InputFile) -> "Piece":
        return cls(file, 0, 0, file.size)

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def bytes_read(self) -> int:
        return round(self.size * self.share)

    @property
    def label(self) -> str:
        whole = self.size == self.file.size
        return str(self.file.path) + ("" if whole else f" (bytes {self.start:,} to {self.end:,})")

    @property
    def identity(self) -> tuple[object, ...]:
        """All that decides its rows, but for the file's bytes."""
        file = self.file
        options = {option: value for option, value in file.describe().items() if option != "--encoding"}
        version = FORMATS[LAYOUT_OF_SUFFIX.get(named_format(file.name) or "", "other")].version
        rare = (
            file.reading.encoding,
            file.is_stray,
            options,
            file.partition,
            version,
            self.share < 1 and (self.share, self.shift),
        )
        return file.name, self.index, self.start, self.end, *filter(None, rare)

    @property
    def is_sequential(self) -> bool:
        """Whether its file can only be read from its start, and so is one piece however large."""
        return not _can_seek(self.file)

    def changed_since_counted(self) -> DataError:
        path = str(self.file.path)
        return DataError(f"{path}: changed after its rows were counted. Run again with --update.", path)


def largest_piece(piece_bytes: int = PIECE_BYTES) -> int:
    return piece_bytes * _MOST_GROWTH


def split(files: Iterable[InputFile], piece_bytes: int = PIECE_BYTES) -> list[Piece]:
    """Each file's pieces depend on that file alone. One that must be read from its start is one piece."""
    files = list(files)
    large = [file for file in files if file.size > piece_bytes]
    seeking = {file.name for file in compress(large, each(large[-1].path, _can_seek, large) if large else ())}
    return [piece for file in files for piece in _split_file(file, piece_bytes, file.name in seeking)]


def _split_file(file: InputFile, piece_bytes: int, is_cut: bool) -> list[Piece]:
    if not is_cut:
        return [Piece.whole(file)]
    step = piece_bytes
    while step < largest_piece(piece_bytes) and file.size > step * _PIECES_BEFORE_GROWING:
        step *= 2
    starts = range(0, file.size, step)
    return [Piece(file, index, start, min(start + step, file.size)) for index, start in enumerate(starts)]


def _can_seek(file: InputFile) -> bool:
    try:
        return identify(file).can_seek
    except OSError as error:  # To guess would cut the file otherwise than its reader does.
        raise unreadable(file.path, error) from error
