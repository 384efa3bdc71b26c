"""The first phase: store a hash of each text of a piece."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from riffle.engine.plan import BOOKKEEPING
from riffle.engine.rejects import Rejects
from riffle.engine.workspace import Workspace
from riffle.formats.faults import bad_input
from riffle.formats.lines import Lines
from riffle.formats.pieces import Piece
from riffle.formats.reader import PieceReader
from riffle.formats.stored_rows import numbers_of, read_documents
from riffle.stages.dedup.runs import RunWriter

HASHES = f"{BOOKKEEPING}/hashes"
"""They outlast the job, so that --update need not parse the files that it has seen."""

HASHED = np.dtype([("key", "<u8"), ("rest", "<u8"), ("row", "<u8"), ("number", "<u8")])
"""The two halves of the hash, the row's index among those of its piece, and its number as `numbers_of` gives it."""

# Fixed, so that the file is the same for any --memory.
_RUN_ENTRIES = 1 << 18


def hash_piece(piece: Piece, text_field: str, normalize: bool, name: str, workspace: Workspace) -> dict[str, Any]:
    rejects = Rejects(workspace, piece.file, piece.index)
    reader = PieceReader(piece, workspace.advance, rejects)
    runs = RunWriter(workspace.create(name), _RUN_ENTRIES)
    for rows, texts in read_documents(reader, text_field, rejects, only_texts=True):
        entries = np.empty(len(texts), HASHED)
        entries["key"], entries["rest"] = _hashes(texts, normalize).T
        entries["row"], entries["number"] = np.arange(runs.entries, runs.entries + len(texts)), numbers_of(rows)
        runs.add(entries)
    workspace.keep(runs.finish(), runs.entries)
    workspace.note_read(piece.file, reader.spans)
    # The other columns may have bad rows that a later run is asked to skip.
    unread = {"unread": True} if reader.is_columnar and not piece.file.reading.skip else {}
    counts = {"rows": runs.entries, "lines": reader.lines_read, "is_parquet": reader.is_columnar}
    return counts | {"repairs": dict(reader.repairs)} | unread | rejects.finish()


def _hashes(texts: pa.Array, normalize: bool) -> NDArray[np.uint64]:
    """The two halves of each text's XXH3-128."""
    if normalize:
        from riffle.stages.dedup.normalizing import normalized  # Loads numba.

        texts = normalized(texts)
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1].tolist()
    digests = map(xxh3_128_digest, map(memoryview(data).__getitem__, map(slice, bounds, bounds[1:])))
    return np.fromiter(digests, "S16", len(texts)).view(">u8").reshape(-1, 2)


def warm_up(normalize: bool) -> None:
    from riffle.formats.json_texts import texts_under
    from riffle.formats.line_ends import control_bytes

    lines = Lines.joined([b'{"text":"warm up"}'], lambda row, problem: bad_input(Path(), "", problem))
    control_bytes(np.frombuffer(lines.data, np.uint8))
    _hashes(texts_under("text", lines), normalize)
