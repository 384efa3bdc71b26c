"""Prepare data files for random access."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from riffle.dataset.cache.entry import Entry
from riffle.dataset.sources.prepared import Chunk, Part
from riffle.errors import DataError
from riffle.formats.discovery import InputFile
from riffle.formats.json_parse import decode_rows, line_keys
from riffle.formats.pieces import Piece, split
from riffle.formats.python_rows import python_rows
from riffle.formats.reader import PieceReader


def file_parts(files: list[InputFile], root: Path) -> list[Part]:
    parts = []
    for file in files:
        file = replace(file, path=file.path.absolute())
        key = {"file": stamp(file.path) + " stray" * file.is_stray, **file.reading.describe()}
        entry = Entry(root, "source", str(file.path), key)
        parts += [Part(entry, f"{piece.index}.rows", partial(_read, piece), file.path) for piece in split([file])]
    return parts


def stamp(path: Path) -> str:
    """Unlike the modification time, the change time cannot be set back by a copy or an archive."""
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _read(piece: Piece) -> Iterator[Chunk]:
    reader = PieceReader(piece)
    if reader.is_parquet:
        yield from (Chunk.copy_of(python_rows(batch.rows)) for batch in reader.batches())
    else:
        for lines in reader.lines():
            if not reader.is_sequential and lines.starts is not None:
                yield Chunk([line[:-1] for line in lines], line_keys(lines), lines.starts.tolist())
            else:
                yield Chunk.copy_of(decode_rows(lines))
    status, file = piece.file.path.stat(), piece.file
    if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
        raise DataError(
            f"{file.path} has changed since it was loaded. Load it again when it is complete.", str(file.path)
        )
