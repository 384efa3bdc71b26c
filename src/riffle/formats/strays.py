"""Find an input's files, and mark those that describe the data rather than hold it."""

import os
from dataclasses import replace
from itertools import islice

from riffle.errors import DataError
from riffle.formats.discovery import Input, InputFile, find_input
from riffle.formats.faults import ReadFailedError
from riffle.formats.names import loose_name
from riffle.formats.pieces import Piece
from riffle.formats.reader import PieceReader, peek_all
from riffle.formats.reading import STRICT, Reading

_LARGEST_STRAY_BYTES = 16 << 20
_FILES_COMPARED = 8
# With more files of one object than this, those are the data.
_MOST_SUSPECTS = 2000


def open_input(source: str | os.PathLike[str], reading: Reading = STRICT, *, allow_empty: bool = False) -> Input:
    """A stray is a `.json` file of one object, most of whose keys the other files lack. --include turns this off."""
    found = find_input(source, reading, allow_empty=allow_empty)
    named = [f for f in found.files if f.name.lower().endswith(".json") and f.size <= _LARGEST_STRAY_BYTES]
    if reading.include or not 0 < len(named) <= _MOST_SUSPECTS or len(found.files) == 1:
        return found
    suspects = {file.name: keys for file in named if (keys := _keys_of_only_object(file)) is not None}
    others = [file for file in found.files if file.name not in suspects and file.size]
    compared = islice(peek_all(others[:: len(others) // _FILES_COMPARED + 1], skip_unreadable=True), _FILES_COMPARED)
    known = {loose_name(name) for _, peeked in compared for name in peeked.schema.names} if suspects else set()
    strays = {name for name, keys in suspects.items() if known and _is_unlike(keys, known)}
    return replace(found, files=[replace(file, is_stray=file.name in strays) for file in found.files])


def _is_unlike(keys: set[str], known: set[str]) -> bool:
    shared = keys & known
    return "text" not in shared and 2 * len(shared) <= min(len(keys), len(known))


def _keys_of_only_object(file: InputFile) -> set[str] | None:
    try:
        reader = PieceReader(Piece(file, 0, 0, file.size), glance=True)
        batches = [] if reader.is_parquet else list(islice(reader.lines(1 << 12), 2))
        if sum(map(len, batches)) == 1:
            return set(map(loose_name, reader.peek().schema.names))
    except ReadFailedError:
        raise
    except DataError:  # The unit that reads it will say so.
        pass
    return None
