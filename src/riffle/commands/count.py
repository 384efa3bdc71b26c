"""Count the rows in each immediate subfolder."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from typing_extensions import Unpack

from riffle.engine.executors.base import Task, Work, in_lots
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.options import Options
from riffle.engine.output import require_finished
from riffle.engine.summary import Summary, describe_input
from riffle.errors import explaining_os_errors
from riffle.formats.files.discovery import Input, is_passed_over
from riffle.formats.files.opening import open_input
from riffle.formats.files.options import ReadingKeywords
from riffle.formats.files.pieces import Piece, split
from riffle.formats.reader import PieceReader
from riffle.storage.fetching import prefetch, prefetch_footers
from riffle.storage.folders import entries
from riffle.storage.places import place

_FILES_OF_A_TASK, _BYTES_OF_A_TASK = 64, 1 << 20

_Counts = tuple[int, int, Counter[str]]
"""The rows, those that were skipped, and the records that are none."""


@explaining_os_errors()
def count(
    input: str | os.PathLike[str],
    *,
    workers: int | None = None,
    progress: bool = False,
    **reads: Unpack[ReadingKeywords],
) -> Summary:
    """Rows under `per_subdir`, by name, and under `TOTAL`. Files in `input` itself count under "."."""
    options = Options.checked(workers=workers, memory="64MB", progress=progress, **reads)
    source = open_input(input, options.reading, is_merged=False)
    require_finished(source)
    return count_input(input, source, options)


def count_input(input: str | os.PathLike[str], source: Input, options: Options) -> Summary:
    folders = entries(source.root) if source.pattern == ("**",) and source.root == place(input) else ()
    rows = {folder.name: 0 for folder, is_inner in folders if is_inner and not is_passed_over(folder.name)}
    pieces = split(source.files)
    with LocalExecutor(options) as executor:
        counts = [own for lot in executor.map(Work("count", list(_tasks(pieces)))) for own in lot]
    for piece, (found, _, _) in zip(pieces, counts, strict=True):
        name = piece.file.subfolder
        rows[name] = rows.get(name, 0) + found
    return Summary(
        stage="count",
        per_subdir=dict(sorted(rows.items())),
        TOTAL=sum(rows.values()),
        rows_rejected=sum(rejected for _, rejected, _ in counts),
        records_passed_over=dict(sum((others for _, _, others in counts), Counter[str]()).most_common()),
        **describe_input(source),
    )


def _tasks(pieces: list[Piece]) -> Iterator[Task[list[_Counts]]]:
    for lot in in_lots(pieces, (piece.size for piece in pieces), _BYTES_OF_A_TASK, _FILES_OF_A_TASK):
        yield Task(lot[-1].label, sum(piece.size for piece in lot), partial(_count_all, lot))


def _count_all(pieces: Sequence[Piece], advance: Callable[[int], None]) -> list[_Counts]:
    if len(pieces) > 1:
        prefetch(piece.file.path for piece in pieces if not piece.index and piece.file.path.suffix != ".parquet")
        prefetch_footers(piece.file.path for piece in pieces)
    return [_count(piece, advance) for piece in pieces]


def _count(piece: Piece, advance: Callable[[int], None]) -> _Counts:
    rejected = Counter[str]()
    reader = PieceReader(piece, advance, lambda error: rejected.update(rows=error.rows))
    return reader.count(is_sized=False)[0], rejected["rows"], reader.passed_over
