"""A seeded bijection of range(size) that gives any element's position without the others."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

VERSION = 1
"""Part of every plan that depends on an order. Any change to the positions needs a new version."""

# A Feistel network on a few bits is measurably uneven, so small sizes sort random keys instead.
_LARGEST_TABLE = 1 << 16
_ROUNDS = 8
# Below this many indices, numpy's overhead on each operation exceeds the work.
_FEWEST_FOR_NUMPY = 32
_FIRST_ODD, _SECOND_ODD, _WORD = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, (1 << 64) - 1

_U64 = NDArray[np.uint64]


class Permutation:
    """Maps each index in range(size) to its own position, as a function of (size, seed) alone."""

    def __init__(self, size: int, seed: int) -> None:
        if not 0 <= size < 1 << 63:
            raise ValueError(f"size must be between 0 and 2**63 - 1, not {size}")
        self.size = size
        stream = hashlib.shake_128(f"riffle permutation {VERSION} {size} {seed}".encode())
        small = size <= _LARGEST_TABLE
        self._keys = np.frombuffer(stream.digest(8 * (size if small else _ROUNDS)), dtype="<u8")
        self._table = np.argsort(self._keys, kind="stable") if small else None

    def positions(self, indices: NDArray[np.integer]) -> NDArray[np.int64]:
        if len(indices) and not (indices.min() >= 0 and indices.max() < self.size):
            raise IndexError(f"an index is outside range({self.size})")
        if self._table is not None:
            return self._table[indices].astype(np.int64)
        positions = self._encrypt(indices.astype(np.uint64))
        # The network permutes the next power of two; following a cycle leads back into range.
        outside = np.flatnonzero(positions >= self.size)
        while len(outside):
            positions[outside] = self._encrypt(positions[outside])
            outside = outside[positions[outside] >= self.size]
        return positions.astype(np.int64)

    def position_list(self, indices: Sequence[int]) -> list[int]:
        """As `positions`, for indices known to be in range, and quick for a few."""
        if self._table is not None:
            return [self._table.item(index) for index in indices]
        if len(indices) >= _FEWEST_FOR_NUMPY:
            return self.positions(np.array(indices)).tolist()
        keys = self._keys.tolist()
        return [self._position(index, keys) for index in indices]

    def _position(self, value: int, keys: list[int]) -> int:
        """`_encrypt` and `_mix` in Python's integers."""
        bits = (self.size - 1).bit_length()
        high_bits, low_bits = bits // 2, bits - bits // 2
        while True:
            high, low = value >> low_bits, value & (1 << low_bits) - 1
            for key in keys:
                mixed = low + key & _WORD
                mixed = (mixed ^ mixed >> 30) * _FIRST_ODD & _WORD
                mixed = (mixed ^ mixed >> 27) * _SECOND_ODD & _WORD
                high, low, high_bits, low_bits = low, high ^ mixed >> 64 - high_bits, low_bits, high_bits
            value = high << low_bits | low
            if value < self.size:
                return value

    def _encrypt(self, values: _U64) -> _U64:
        bits = (self.size - 1).bit_length()
        high_bits, low_bits = bits // 2, bits - bits // 2
        high, low = values >> np.uint64(low_bits), values & np.uint64((1 << low_bits) - 1)
        for key in self._keys:
            high, low = low, high ^ (_mix(low + key) >> np.uint64(64 - high_bits))
            high_bits, low_bits = low_bits, high_bits
        return (high << np.uint64(low_bits)) | low


def _mix(values: _U64) -> _U64:
    """The SplitMix64 finalizer, less its last step, which changes only low bits."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(_FIRST_ODD)
    return (values ^ (values >> np.uint64(27))) * np.uint64(_SECOND_ODD)
