"""Guess an input's rows and size as JSONL, from the starts of a few files."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from riffle.formats.bad_input import passing_over_bad_files
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece
from riffle.formats.reader import PieceReader

_FILES_OF_A_TYPE = 4
_SAMPLE_BYTES = 8 << 20


@dataclass(frozen=True)
class Volume:
    rows: int
    bytes: int


def estimate_volume(files: Sequence[InputFile]) -> Volume:
    by_type = defaultdict(list)
    for file in files:
        by_type[file.path.suffix.lower()].append(file)
    rows = size = 0.0
    for group in by_type.values():
        samples = [_sample(file) for file in group[:: -(-len(group) // _FILES_OF_A_TYPE)]]
        scale = sum(file.size for file in group) / max(sum(read for read, _, _ in samples), 1)
        rows += scale * sum(found for _, found, _ in samples)
        size += scale * sum(made for _, _, made in samples)
    return Volume(round(rows), round(size))


def _sample(file: InputFile) -> tuple[int, int, int]:
    """Bytes read, and the rows and bytes of JSON that they gave."""
    steps: list[int] = []
    rows = made = 0
    with passing_over_bad_files():
        for _, offsets in PieceReader(Piece.whole(file), steps.append, glance=True).json_lines():
            # Progress is reported after each batch, so it covers those before this one.
            if made >= _SAMPLE_BYTES:
                break
            rows, made = rows + len(offsets) - 1, made + int(offsets[-1] - offsets[0])
    return sum(steps), rows, made
