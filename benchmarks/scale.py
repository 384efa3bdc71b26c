"""Ask the shuffle's real planner about corpora too large to make: python -m benchmarks.scale"""

import math
from pathlib import Path

from riffle.cli.text import size
from riffle.commands.shuffle.counted import Counted
from riffle.engine.records import Read, Record
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece, largest_piece
from riffle.steps.shuffle.gather import window_bytes
from riffle.steps.shuffle.scatter import run_bytes
from riffle.steps.shuffle.settings import ShuffleSettings

ROW_BYTES = 4000
RANKS = (64, 512, 2048)


def plan(total: int) -> tuple[int, list[int], list[int]]:
    """The number of pieces, and the bytes of each scatter and of each gather."""
    step = largest_piece()
    pieces = [Piece(InputFile(f"{n}", Path(f"{n}"), step, 0), 0, 0, step) for n in range(total // step)]
    record = Record([], [Read("", step, 0, [], "")], {"rows": step // ROW_BYTES, "bytes": step})
    counted = Counted(pieces, [record] * len(pieces), ShuffleSettings())
    return len(pieces), [unit.size for unit in counted.scatter_units()], [unit.size for unit in counted.gather_units()]


def table() -> list[str]:
    lines = [
        "| Corpus | `--memory` | Spills + shards | Gathers for each of 64, 512, 2,048 ranks | Opens | Usual read "
        "| Smallest read | Data held |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for terabytes in (1, 10, 100):
        total = terabytes * 10**12
        pieces, scatters, gathers = plan(total)
        for gigabytes in (1, 16):
            memory = gigabytes << 30
            runs = sum(math.ceil(scatter / run_bytes(memory)) for scatter in scatters)
            window = min(window_bytes(memory, runs), gathers[0])
            # A gather opens each spill for its footer, for its offsets, and once a window.
            opens = 2 * pieces + len(scatters) * sum(2 + math.ceil(gather / window) for gather in gathers)
            usual = window * min(run_bytes(memory), scatters[0]) / total
            smallest = (gathers[0] % window or window) * (scatters[0] % run_bytes(memory) or run_bytes(memory)) / total
            cells = [
                f"{terabytes} TB",
                f"{gigabytes}GB",
                f"{len(scatters):,} + {total // ROW_BYTES // 100_000:,}",
                ", ".join(f"{len(gathers) / ranks:.1f}" for ranks in RANKS),
                f"{opens / 1e6:,.0f} million",
                *map(size, (usual, max(smallest, ROW_BYTES), max(window, min(run_bytes(memory), scatters[0])))),
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return lines


if __name__ == "__main__":
    print(*table(), sep="\n")
