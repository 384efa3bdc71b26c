"""Within a range of hashes, find each row whose hash came earlier."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from riffle.engine.workspace import Workspace
from riffle.steps.dedup.hashing import HASHED
from riffle.steps.dedup.runs import Entries, RunWriter, by_key, read_keys

ALL_HASHES = range(1 << 64)

REPEAT = np.dtype([("key", "<u8"), ("file", "<u8"), ("number", "<u8")])
"""A row's index in the whole input; the index of the file, and the line or row in it, that it repeats."""
IS_FIRST = np.uint64(2**64 - 1)
"""In place of a file: the row is the first of a group, and the number is the group's size."""

_PLACED = np.dtype([*HASHED.descr, ("file", "<u8"), ("copies", "<u8")])
# The firsts and as many new entries, each in three copies while they are sorted, and the repeats among them.
_BYTES_PER_HASH = 400


@dataclass(frozen=True)
class Hashed:
    """The hashes of one piece, and where that lies in the input."""

    name: str
    file: int
    rows_before: int
    """In the whole input."""
    lines_before: int
    """In its file."""


@dataclass(frozen=True, kw_only=True)
class Match:
    pieces: list[Hashed]
    hashes: range
    rows: int
    """Its share of all rows. It has about as many distinct hashes at most, however many repeats."""
    spill: str
    with_sizes: bool = False

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        at_once = workspace.memory // _BYTES_PER_HASH
        repeats = RunWriter(workspace.create(self.spill), at_once)
        windows = divide(self.hashes, -(-self.rows // at_once))
        for window in windows:
            # Only the first entry of each hash stays in memory, so a text may be repeated any number of times.
            firsts = np.empty(0, _PLACED)
            for later in self._read(workspace.output, window, at_once):
                firsts, found = _split_off_repeats(np.concatenate([firsts, later]))
                repeats.add(found)
            if self.with_sizes:
                repeats.add(_sizes(firsts[firsts["copies"] > 1]))
            workspace.advance(self.rows * HASHED.itemsize // len(windows))
        workspace.keep(repeats.finish(), repeats.entries)
        return {}

    def _read(self, output: Path, window: range, at_once: int) -> Iterator[Entries]:
        """Entries with the same hash come in the order of the input."""
        waiting, held = [], 0
        for piece in self.pieces:
            for stored in read_keys(output / piece.name, HASHED, window):
                placed = np.empty(len(stored), _PLACED)
                placed["key"], placed["rest"], placed["file"] = stored["key"], stored["rest"], piece.file
                placed["row"] = stored["row"] + piece.rows_before
                placed["number"] = stored["number"] + piece.lines_before
                placed["copies"] = 1
                waiting.append(placed)
                if (held := held + len(placed)) >= at_once:
                    joined, waiting, held = np.concatenate(waiting), [], 0
                    yield joined
        if held:
            yield np.concatenate(waiting)


def divide(hashes: range, parts: int) -> list[range]:
    bounds = (hashes.start + (hashes.stop - hashes.start) * part // parts for part in range(parts + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _split_off_repeats(entries: Entries) -> tuple[Entries, Entries]:
    """The first entry of each hash, and a REPEAT for each of the others."""
    entries = by_key(entries)
    same_key = entries["key"][1:] == entries["key"][:-1]
    # Among billions of texts, a few pairs share half of their hash.
    if (same_key & (entries["rest"][1:] != entries["rest"][:-1])).any():
        entries = entries.take(np.lexsort((entries["rest"], entries["key"])))
    is_first = np.concatenate(([True], ~same_key | (entries["rest"][1:] != entries["rest"][:-1])))
    firsts, repeated = entries.take(np.flatnonzero(is_first)), np.flatnonzero(~is_first)
    firsts["copies"] = np.add.reduceat(entries["copies"], np.flatnonzero(is_first))
    kept = repeated - np.arange(1, len(repeated) + 1)  # Which of the firsts stands last before each.
    repeats = np.empty(len(repeated), REPEAT)
    repeats["key"] = entries["row"][repeated]
    repeats["file"], repeats["number"] = firsts["file"][kept], firsts["number"][kept]
    return firsts, repeats


def _sizes(firsts: Entries) -> Entries:
    sizes = np.empty(len(firsts), REPEAT)
    sizes["key"], sizes["file"], sizes["number"] = firsts["row"], IS_FIRST, firsts["copies"]
    return sizes
