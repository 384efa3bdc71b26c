"""Choose a seeded share of some files, in parts that can be read without the rest."""

from collections.abc import Iterator, Sequence
from typing import IO

from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece
from riffle.formats.streams.text import UnreadableError
from riffle.storage.identity import derived_seed

_PLAIN = (".jsonl", ".ndjson")
# The least that is taken of a file, and the most files. A packed file gives more, as its start packs worse.
_OF_PLAIN, _OF_PACKED = (4 << 10, 256), (32 << 10, 64)
_STRETCH_BYTES, _FEWEST_STRETCHES = 128 << 10, 16
_LEAST_OF_A_SOURCE = 64 << 10
_TRICKLE_BYTES = 2 << 10


def sampled(files: Sequence[InputFile], share: float, seed: int) -> list[Piece]:
    """Each file gives its share. Where that would be too little, files take turns to give more. At least one does."""
    budget, due, pieces = share * sum(file.size for file in files), _uniform(seed, "files"), []
    for file in (file for file in files if file.size):
        least, most_files = _OF_PLAIN if file.name.endswith(_PLAIN) else _OF_PACKED
        piece = _piece(file, max(share * file.size, least, budget / most_files), seed)
        if (due := due + share / piece.share) >= 1:
            pieces.append(piece)
            due -= 1
    if budget >= _LEAST_OF_A_SOURCE and pieces:
        return pieces
    chosen = [piece.file for piece in pieces] or [max(files, key=lambda file: file.size)]
    return [_piece(file, max(share * file.size, _LEAST_OF_A_SOURCE / len(chosen)), seed) for file in chosen]


def _piece(file: InputFile, size: float, seed: int) -> Piece:
    is_whole = size >= file.size or (file.may_be_text and not file.reading.lines)
    return Piece(file, 0, 0, file.size, 1 if is_whole else size / file.size, _uniform(seed, file.name))


def _uniform(seed: int, name: str) -> float:
    return derived_seed("sample", seed, name) % 2**32 / 2**32


def stretches(piece: Piece) -> Iterator[tuple[int, int]]:
    """Of a file that can be read from any place: evenly spaced ranges, or the piece's own."""
    size = piece.bytes_read
    count = max(size // _STRETCH_BYTES, min(size // _OF_PLAIN[0], _FEWEST_STRETCHES), 1) if piece.share < 1 else 1
    for number in range(count):
        start = piece.start + int((number * piece.size + piece.shift * (piece.size - size)) / count)
        yield start, start + size // count


class Trickle:
    """Gives a decompressor little at a time, so that the place in the file tells how much its output stands for."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.tell = file, file.tell
        self.has_enough = self.has_stopped = False

    def read(self, size: int) -> bytes:
        if self.has_enough:
            self.has_stopped = True
            raise UnreadableError("the sample ends")
        return self._file.read(min(size, _TRICKLE_BYTES))
