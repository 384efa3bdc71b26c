"""Kernels over frames. A frame is a row's position, length and checksum, then its JSON line."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import as_int, copy_bytes, load_byte, load_word, store_word
from riffle.steps.shuffle.layout import FRAME_HEADER_BYTES as HEADER_BYTES

_Bytes = NDArray[np.uint8]
_Integers = NDArray[np.int64]
_ODD = np.uint64(0x9E3779B97F4A7C15)


@inline
def _absorb(state: np.uint64, word: np.uint64) -> np.uint64:
    state = (state ^ word) * _ODD
    return state ^ (state >> np.uint64(29))


@inline
def _checksum(position: int, at: int, size: int) -> np.uint64:
    """Spills are not synced, so this is what catches pages that a crash lost."""
    a, b, c, d = np.uint64(position), np.uint64(size), _ODD, _ODD
    end = at + size
    while at + 32 <= end:
        a, b = _absorb(a, load_word(at)), _absorb(b, load_word(at + 8))
        c, d = _absorb(c, load_word(at + 16)), _absorb(d, load_word(at + 24))
        at += 32
    while at + 8 <= end:
        a = _absorb(a, load_word(at))
        at += 8
    while at < end:
        b = _absorb(b, np.uint64(load_byte(at)))
        at += 1
    return _absorb(_absorb(_absorb(_absorb(_ODD, a), b), c), d)


@kernel
def write_frames(positions: _Integers, addresses: _Integers, sizes: _Integers, out: _Bytes) -> None:
    """Frame the lines at those addresses, one after another."""
    at = as_int(out.ctypes.data)
    for row in range(len(positions)):
        copy_bytes(at + HEADER_BYTES, addresses[row], sizes[row])
        store_word(at, np.uint64(positions[row]))
        store_word(at + 8, np.uint64(sizes[row]))
        store_word(at + 16, _checksum(positions[row], at + HEADER_BYTES, sizes[row]))
        at += HEADER_BYTES + sizes[row]


@kernel
def place_frames(frames: _Bytes, first: int, addresses: _Integers, sizes: _Integers) -> bool:
    """Note each frame's line under its position less `first`. False if a frame is damaged or doubled."""
    at = as_int(frames.ctypes.data)
    end = at + len(frames)
    while at + HEADER_BYTES <= end:
        position, size, line = as_int(load_word(at)), as_int(load_word(at + 8)), at + HEADER_BYTES
        slot = position - first
        if not (0 < size <= end - line and 0 <= slot < len(sizes)) or sizes[slot]:
            return False
        if _checksum(position, line, size) != load_word(at + 16):
            return False
        addresses[slot], sizes[slot] = line, size
        at = line + size
    return at == end


@kernel
def list_frames(frames: _Bytes, first: int, end: int, listed: _Integers) -> int:
    """Note each frame's position, and its line's offset and size. Gives their number, or -1 if one is damaged."""
    base, at, count = as_int(frames.ctypes.data), 0, 0
    while at + HEADER_BYTES <= len(frames):
        position, size, line = as_int(load_word(base + at)), as_int(load_word(base + at + 8)), at + HEADER_BYTES
        if not (0 < size <= len(frames) - line and first <= position < end):
            return -1
        if _checksum(position, base + line, size) != load_word(base + at + 16):
            return -1
        listed[0, count], listed[1, count], listed[2, count] = position, line, size
        at, count = line + size, count + 1
    return count if at == len(frames) else -1


@kernel
def join_lines(addresses: _Integers, sizes: _Integers, out: _Bytes) -> None:
    at = as_int(out.ctypes.data)
    for row in range(len(sizes)):
        copy_bytes(at, addresses[row], sizes[row])
        at += sizes[row]


def warm_up() -> None:
    nothing, no_bytes = np.zeros(0, np.int64), np.zeros(0, np.uint8)
    write_frames(nothing, nothing, nothing, no_bytes)
    place_frames(no_bytes, 0, nothing, nothing)
    join_lines(nothing, nothing, no_bytes)
