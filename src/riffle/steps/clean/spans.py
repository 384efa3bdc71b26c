"""Python's string methods for spans of UTF-8, given by their addresses. All read up to two vectors past the end."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.characters import character_before, read_character
from riffle.kernels.jit import helper
from riffle.kernels.operations import (
    LANES,
    as_int,
    count_bits,
    lanes_below,
    lanes_between,
    lanes_equal,
    load_byte,
    load_word,
    lowest_bit,
)

SPACE = 1
"""The flag of white space, in a table of characters."""
ELLIPSIS, THREE_DOTS, BULLET = (int.from_bytes(mark.encode(), "little") for mark in ("…", "...", "•"))
_SMALL_TABLE = 1 << 16


class Pieces(NamedTuple):
    """Room for the tokens or lines of one page. Only the part that is used takes memory."""

    hashes: NDArray[np.uint64]
    lengths: NDArray[np.int32]
    flags: NDArray[np.uint16]
    firsts: NDArray[np.int32]
    """For each, the first that equals it."""
    slots: NDArray[np.int32]
    cuts: NDArray[np.int64]

    @classmethod
    def for_pages(cls, offsets: NDArray[np.int64]) -> "Pieces":
        most = int(np.diff(offsets).max(initial=0)) + 16
        sizes = {"slots": max(4 * most, min(8 * most, 4 * _SMALL_TABLE))}
        kinds = (np.uint64, np.int32, np.uint16, np.int32, np.int32, np.int64)
        return cls(*(np.empty(sizes.get(name, most), kind) for name, kind in zip(cls._fields, kinds, strict=True)))


@helper
def in_span(at: int, end: int) -> int:
    """The lanes at `at` that lie before `end`."""
    return (1 << min(end - at, LANES)) - 1


@helper
def three_bytes(at: int) -> int:
    return as_int(load_word(at)) & 0xFFFFFF


@helper
def length(start: int, end: int) -> int:
    total = end - start
    for at in range(start, end, LANES):
        total -= count_bits(lanes_between(at, 0x80, 0xBF) & in_span(at, end))
    return total


@helper
def count(start: int, end: int, byte: int) -> int:
    total = 0
    for at in range(start, end, LANES):
        total += count_bits(lanes_equal(at, byte) & in_span(at, end))
    return total


@helper
def find(start: int, end: int, byte: int) -> int:
    """`end` if it is absent."""
    while start < end and not lanes_equal(start, byte):
        start += LANES
    return min(start + lowest_bit(lanes_equal(start, byte)), end)


@helper
def strip(start: int, end: int, classes: NDArray[np.uint16]) -> tuple[int, int]:
    while start < end and classes[read_character(start)[0]] & SPACE:
        start += read_character(start)[1]
    while start < end and classes[read_character(character_before(end))[0]] & SPACE:
        end = character_before(end)
    return start, end


@helper
def line_at(start: int, end: int) -> tuple[int, int]:
    """Where it ends and the next begins, as for `splitlines`."""
    for block in range(start, end, LANES):
        found = (lanes_below(block, 0x1F) | lanes_equal(block, 0xC2) | lanes_equal(block, 0xE2)) & in_span(block, end)
        while found:
            at, found = block + lowest_bit(found), found & (found - 1)
            code, size = read_character(at)
            if 0x0A <= code <= 0x0D or 0x1C <= code <= 0x1E or code == 0x85 or 0x2028 <= code <= 0x2029:
                return at, at + size + (code == 0x0D and at + 1 < end and load_byte(at + 1) == 0x0A)
    return end, end


@helper
def find_firsts(hashes: NDArray[np.uint64], total: int, firsts: NDArray[np.int32], slots: NDArray[np.int32]) -> None:
    size = 4
    while size < (4 if total < _SMALL_TABLE else 2) * total:  # A sparse table is faster while it fits the cache.
        size *= 2
    slots[:size] = -1
    last = np.uint64(size - 1)
    for index in range(total):
        key = hashes[np.uint64(index)]
        slot = key >> np.uint64(32) & last
        # An empty slot, -1, stands for the piece itself, so that only a collision takes a branch.
        first = min(np.uint32(slots[slot]), np.uint32(index))
        while hashes[np.uint64(first)] != key:
            slot = slot + np.uint64(1) & last
            first = min(np.uint32(slots[slot]), np.uint32(index))
        slots[slot] = firsts[np.uint64(index)] = first


@helper
def repeats(pieces: Pieces, total: int) -> tuple[int, int]:
    """How many equal an earlier one, and their length."""
    find_firsts(pieces.hashes, total, pieces.firsts, pieces.slots)
    repeated = characters = 0
    for index in range(total):
        if pieces.firsts[index] != index:
            repeated, characters = repeated + 1, characters + pieces.lengths[index]
    return repeated, characters
