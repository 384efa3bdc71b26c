"""Tell which rows are held out. That depends on a row's text alone, and not on the seed."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from riffle.engine.rejects import Rejects
from riffle.engine.stage import Phase, piece_unit
from riffle.engine.workspace import Workspace
from riffle.formats.lines import Lines
from riffle.formats.pieces import Piece
from riffle.formats.reader import PieceReader
from riffle.formats.stored_rows import read_documents
from riffle.stages.shuffle.settings import ShuffleSettings


def held_rows(texts: pa.Array, fraction: float) -> NDArray[np.bool_]:
    """As `Dataset.holdout` chooses them."""
    hashes = map(xxh3_64_intdigest, texts.view(pa.large_binary()).to_pylist())
    limit = fraction * 2**64
    return np.fromiter((value < limit for value in hashes), np.bool_, len(texts))


def marked_lines(
    reader: PieceReader, settings: ShuffleSettings
) -> Iterator[tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.bool_]]]:
    """As `PieceReader.json_lines`, and which of the lines are held out."""
    if settings.holdout:
        # The count has met the bad rows.
        for rows, texts in read_documents(reader, settings.text_field, lambda error: None):
            data, offsets = (
                (np.frombuffer(rows.data, np.uint8), rows.offsets) if isinstance(rows, Lines) else reader.encode(rows)
            )
            yield data, offsets, held_rows(texts, settings.holdout)
    else:
        yield from ((data, offsets, np.zeros(len(offsets) - 1, np.bool_)) for data, offsets in reader.json_lines())


def holding_count_phase(pieces: list[Piece], settings: ShuffleSettings) -> Phase:
    """As `count_phase`. Each record also has `held`, which is part of its `rows`."""
    identity = list(settings.describe()["--holdout"].values())
    return Phase(name="count", units=lambda _: [piece_unit(p, identity, partial(_count, p, settings)) for p in pieces])


def _count(piece: Piece, settings: ShuffleSettings, workspace: Workspace) -> dict[str, Any]:
    assert settings.holdout
    rejects = Rejects(workspace, piece.file, piece.index)
    reader = PieceReader(piece, workspace.advance, rejects)
    rows = held = size = 0
    for found, texts in read_documents(reader, settings.text_field, rejects):
        rows, size = rows + len(found), size + (len(found.data) if isinstance(found, Lines) else found.rows.nbytes)
        held += int(held_rows(texts, settings.holdout).sum())
    workspace.note_read(piece.file, reader.spans)
    counts = {"rows": rows, "held": held, "bytes": size, "repairs": dict(reader.repairs)}
    return counts | reader.labels() | rejects.finish()
