"""Ask the real planners about corpora too large to make: python -m benchmarks.scale"""

import math
from collections.abc import Iterator
from pathlib import Path

from riffle.cli.text import size
from riffle.commands.shuffle.counted import Counted
from riffle.engine.records import Read, Record
from riffle.engine.regrouping import Regrouping
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece, largest_piece
from riffle.steps.dedup.likeness import Likeness
from riffle.steps.dedup.matching import ALL_HASHES, divide, entries_at_once
from riffle.steps.dedup.verdicts import Matches
from riffle.steps.shuffle.gather import window_bytes
from riffle.steps.shuffle.layout import Blocks
from riffle.steps.shuffle.scatter import run_bytes
from riffle.steps.shuffle.settings import ShuffleSettings
from riffle.steps.tokenize.layout import lay_out_evenly, prefixes_of

ROW_BYTES, MEMORY = 4000, 1 << 30
PIECE_ROWS = largest_piece() // ROW_BYTES


def shuffle(total: int) -> tuple[int, float]:
    """The opens, and the bytes of a usual read in the phase where they are fewest."""
    step, run = largest_piece(), run_bytes(MEMORY)
    pieces = [Piece(InputFile(f"{n}", Path(f"{n}"), step, 0), 0, 0, step) for n in range(total // step)]
    record = Record([], [Read("", step, 0, [], "")], {"rows": PIECE_ROWS, "bytes": step})
    counted = Counted(pieces, [record] * len(pieces), ShuffleSettings())
    scatters, regroups, gathers = counted.scatter_units(), counted.regroup_units(), counted.gather_units()
    opens = 2 * len(pieces) + len(scatters) + sum(1 + len(unit.work.numbers) for unit in regroups)
    regrouping, blocks = gathers[0].work.regrouping, Blocks(gathers[0].work.total_rows)
    files, parts = (regrouping.groups, regrouping.parts) if regrouping else (len(scatters), 1)
    runs = sum(math.ceil(unit.size / run) for unit in regroups or scatters) // parts
    window = min(window_bytes(MEMORY, runs), gathers[0].size)
    for unit in gathers:
        wanted = range(unit.work.positions.start // blocks.rows, -(-unit.work.positions.stop // blocks.rows))
        met = len(list(regrouping.covering(wanted))) if regrouping else 1
        # Each file is opened for its footer, for its offsets, and once a window.
        opens += files * (3 * met - 1 + math.ceil(unit.size / window))
    return opens, min(window / runs, run / parts)


def _opens(regrouping: Regrouping | None, spills: int, wanted: Iterator[range]) -> int:
    """By the regrouping, and by readers of those ranges of keys."""
    if regrouping is None:
        return spills * sum(1 for _ in wanted)
    copying = sum(1 + len(numbers) for _, numbers, _ in regrouping.copies())
    return copying + sum(len(names) for keys in wanted for _, names in regrouping.covering(keys))


def dedup(total: int, likeness: Likeness) -> int:
    pieces = total // largest_piece()
    rows = pieces * PIECE_ROWS
    entries = rows * (1 + likeness.bands[0])
    matches = Matches.of("", entries, [b""], likeness, pieces=pieces, rows=rows)
    windows = math.ceil(entries / matches.partitions / entries_at_once(MEMORY, likeness))
    hashes = (own for part in divide(ALL_HASHES, matches.partitions) for own in divide(part, windows))
    step = min(PIECE_ROWS, matches.rows_at_once(MEMORY))
    judged = (range(at, min(at + step, rows)) for at in range(0, rows, step))
    # A piece is read twice, and has its hashes, its part and the list of names.
    own = 5 * pieces + matches.partitions
    return (
        own
        + _opens(matches.regrouped_hashes, pieces, hashes)
        + _opens(matches.regrouped_repeats, matches.partitions, judged)
    )


def table() -> list[str]:
    lines = [
        "| Corpus | Opens in the shuffle | Its usual read | Opens in exact dedup | In near dedup | Megatron prefixes |",
        "|---|---|---|---|---|---|",
    ]
    for terabytes in (1, 10, 100):
        opens, usual = shuffle(total := terabytes * 10**12)
        exact, near = (dedup(total, Likeness(threshold=threshold)) for threshold in (None, 0.75))
        millions = [f"{count / 1e6:,.1f} million" for count in (opens, exact, near)]
        prefixes = list(prefixes_of(lay_out_evenly([total]), total // ROW_BYTES))
        cells = [f"{terabytes} TB", millions[0], size(usual), *millions[1:], str(len(prefixes))]
        lines.append(f"| {' | '.join(cells)} |")
    return lines


if __name__ == "__main__":
    print(*table(), sep="\n")
