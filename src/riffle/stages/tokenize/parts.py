"""The work of one unit: read texts, encode them, and write them as a part."""

import os
from collections import Counter
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from riffle.annotators.models.files import ModelFile, as_planned
from riffle.annotators.tokens.reference import special_tokens
from riffle.engine.rejects import Rejects
from riffle.engine.summary import BAD_FILES
from riffle.engine.workspace import Workspace
from riffle.formats.batch import Batch
from riffle.formats.chats import no_text
from riffle.formats.names import holders
from riffle.formats.reader import PieceReader
from riffle.formats.token_write import MOST_TOKENS_IN_A_DOCUMENT, WRITERS, TokenWriter
from riffle.stages.tokenize.layout import Part
from riffle.stages.tokenize.settings import TokenizeSettings

if TYPE_CHECKING:
    from riffle.annotators.tokens.encoder import TokenEncoder


@lru_cache(maxsize=1)
def load_encoder(model: ModelFile, eos: str) -> "TokenEncoder":
    """A worker loads it once and keeps it."""
    from riffle.annotators.tokens.encoder import TokenEncoder  # Loads numba.

    with as_planned(model):
        encoder = TokenEncoder(model, skips_offsets=True, plain={eos, *special_tokens(model)})
    if encoder.is_fast:
        encoder.encode(pa.array(["warm up"], pa.large_string()))
    return encoder


def tokenize_part(part: Part, settings: TokenizeSettings, workspace: Workspace) -> dict[str, Any]:
    """A part without rows gets no files, since Megatron cannot map an empty one."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The other cores have workers of their own.
    writer, repairs, notes = None, Counter[str](), _Notes()
    columns = holders(settings.text_field)
    for piece in part.pieces:
        rejects = Rejects(workspace, piece.file, piece.index)
        reader = PieceReader(piece, workspace.advance, rejects)
        for batch, texts in reader.documents(settings.text_field, columns, of_chat=no_text):
            writer = writer or WRITERS[settings.format](workspace.create, part.prefix, settings.width)
            _write(batch, texts, settings, writer)
        workspace.note_read(piece.file, reader.spans)
        repairs += reader.repairs
        notes.add(reader, rejects.finish())
    if writer:
        ids, index = writer.finish()
        workspace.keep(ids, writer.documents)
        workspace.keep(index, 0)
    counts = {"rows": writer.documents if writer else 0, "tokens": writer.tokens if writer else 0}
    return {**counts, "prefix": writer and writer.prefix, "repairs": dict(repairs), **notes.result()}


def _write(batch: Batch, texts: pa.Array, settings: TokenizeSettings, writer: TokenWriter) -> None:
    encoded, before = load_encoder(settings.model, settings.eos).encode(texts), settings.bos_ids
    lengths = encoded.lengths + len(before) + 1
    if lengths.max(initial=0) > MOST_TOKENS_IN_A_DOCUMENT:
        raise batch.error(int(lengths.argmax()), f"the text has over {MOST_TOKENS_IN_A_DOCUMENT:,} tokens. Split it")
    ids = encoded.ids.astype(f"u{settings.width}", copy=False)
    ends = np.cumsum(encoded.lengths)
    places = np.column_stack([*[ends - encoded.lengths] * len(before), ends]).ravel()
    writer.write(np.insert(ids, places, np.tile([*before, settings.eos_id], len(ends))), lengths)


class _Notes:
    """What the engine must know of bad input, over all the pieces of a part."""

    def __init__(self) -> None:
        self._reasons: Counter[str] = Counter()
        self._bad_files = {key: list[str]() for key in BAD_FILES}
        self._files: dict[str, None] = {}
        self._left_columns_unread = False

    def add(self, reader: PieceReader, rejected: dict[str, Any]) -> None:
        # Damage to another column than the text's shows only to a run that skips bad rows.
        self._left_columns_unread |= reader.is_columnar and not reader.piece.file.reading.skip
        if rejected:
            self._reasons.update(rejected["rejected"])
            for key, names in self._bad_files.items():
                names += rejected[key]
            self._files[reader.piece.file.name] = None

    def result(self) -> dict[str, Any]:
        rejected = {"rejected": dict(self._reasons), **self._bad_files, "rejected_in": list(self._files)}
        return (rejected if self._files else {}) | ({"unread": True} if self._left_columns_unread else {})
