"""Join the parts that `annotate` wrote of one input into the one file that the toolkit writes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from riffle.commands.annotate.settings import AnnotateSettings
from riffle.engine.executors.base import Advance
from riffle.engine.receipts import Target
from riffle.errors import DataError
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import split
from riffle.formats.parquet.write import PartWriter
from riffle.formats.reader import PieceReader
from riffle.storage.atomic import PendingFile
from riffle.storage.identity import hash_value


def join_parts(target: Target, parts: list[Path], settings: AnnotateSettings, advance: Advance) -> int | DataError:
    """The number of rows. A failure is returned, as it must not stop the other files."""
    with contextlib.ExitStack() as files:

        def create() -> PendingFile:
            return files.enter_context(PendingFile(target.path))

        writer = PartWriter(create, settings.notes(), compression="zstd")
        try:
            for batch in _batches(parts, advance):
                writer.write(batch)
            file = writer.finish() if writer.rows else _write_empty(create(), settings)
            target.publish(file, writer.rows, stamp(settings))
        except DataError as error:
            return error
    return writer.rows


def stamp(settings: AnnotateSettings) -> dict[str, Any]:
    """What decides the values, less what follows the hardware."""
    models = {f"model of {a.column}": hash_value(a.describe())[:16] for a in settings.step.annotators}
    return {"--text-field": settings.text_field, **models}


def _batches(parts: list[Path], advance: Advance) -> Iterator[pa.RecordBatch]:
    for piece in split(InputFile(part.name, part, part.stat().st_size, 0) for part in parts):
        yield from (batch.rows for batch in PieceReader(piece, advance).batches())


def _write_empty(file: PendingFile, settings: AnnotateSettings) -> PendingFile:
    added = [(name, pa.float32() if name.endswith("_score") else pa.int64()) for name in settings.columns]
    schema = pa.schema([("text", pa.large_string()), *added])
    pq.ParquetWriter(pa.PythonFile(file, mode="w"), schema, compression="zstd").close()
    return file
