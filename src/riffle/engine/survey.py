"""Run a function over the pieces of an input, for commands that write no output folder."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from riffle.engine.local import LocalExecutor
from riffle.engine.options import Options
from riffle.engine.progress import Progress
from riffle.formats.pieces import Piece

_Result = TypeVar("_Result")


def map_pieces(
    title: str, tasks: Sequence[tuple[Piece, Callable[[Callable[[int], None]], _Result]]], options: Options
) -> Iterator[_Result]:
    """Yield the results in the order of the tasks, whichever ends first."""
    early: dict[int, _Result] = {}
    due = 0
    sizes = [piece.size for piece, _ in tasks]
    with LocalExecutor(options) as executor, Progress(title, sizes, shown=options.progress) as progress:
        for index, result in executor.run([(piece.label, task) for piece, task in tasks], progress):
            early[index] = result
            while due in early:
                yield early.pop(due)
                due += 1
