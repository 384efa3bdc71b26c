"""Attention in float32 with AVX-512, in blocks that stay in the first cache.

A vector holds one number for each of 64 queries. So the softmax never works across a vector, and both products are
the same loop.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.encoder.vectors import (
    FLOATS,
    add,
    divide,
    larger,
    load,
    load_repeated,
    multiply,
    multiply_add,
    power_of_two,
    repeat,
    store,
    subtract,
)
from riffle.kernels.jit import helper, inline, kernel
from riffle.kernels.operations import prefetch

ROWS = 4
"""Of a product, at once. A head's width must be a multiple of it."""
_KEYS = 64
_AHEAD = 8

_Floats = NDArray[np.float32]


@kernel
def attend_with_head(
    queries: _Floats, keys: _Floats, values: _Floats, bounds: NDArray[np.int32], head: int, out: _Floats
) -> None:
    """The arrays are (tokens, heads, width), and `bounds` are those of the documents in them."""
    width, longest = queries.shape[2], 0
    for document in range(len(bounds) - 1):
        longest = max(longest, bounds[document + 1] - bounds[document])
    own_keys, own_values = _zeros((longest + ROWS) * width), _zeros(longest * width)
    asking, mixed, scores = _zeros(width * FLOATS), _zeros(width * FLOATS), _zeros(_KEYS * FLOATS)
    scale = repeat(1 / (math.log(2) * math.sqrt(width)))
    for document in range(len(bounds) - 1):
        start, end = bounds[document], bounds[document + 1]
        for token in range(start, end):
            _fetch_ahead(keys, token, head)
            _fetch_ahead(values, token, head)
            _copy(keys[token, head], 0, 1, own_keys, (token - start) * width, 1, width)
            _copy(values[token, head], 0, 1, own_values, (token - start) * width, 1, width)
        for first in range(start, end, FLOATS):
            last = min(first + FLOATS, end)
            for token in range(first, last):
                _fetch_ahead(queries, token, head)
                _copy(queries[token, head], 0, 1, asking, token - first, FLOATS, width)
            for column in range(width):
                store(asking, column * FLOATS, multiply(load(asking, column * FLOATS), scale))
            _mix(asking, own_keys, own_values, end - start, width, scores, mixed)
            for token in range(first, last):
                _fetch_ahead(out, token, head)
                _copy(mixed, token - first, FLOATS, out[token, head], 0, 1, width)


@inline
def _zeros(size: int) -> _Floats:
    """From the start of a cache line, as a load across two takes twice as long."""
    spare = np.zeros(size + 16, np.float32)
    return spare[-np.int64(spare.ctypes.data) % 64 // 4 :]


@helper
def _fetch_ahead(array: _Floats, token: int, head: int) -> None:
    """A head's rows lie too far apart for the processor to see the next ones coming."""
    address = np.int64(array.ctypes.data) + (token + _AHEAD) * array.strides[0] + head * array.strides[1]
    for line in range(0, array.strides[1], 64):
        prefetch(address + line)


@helper
def _copy(source: _Floats, start: int, step: int, target: _Floats, place: int, stride: int, count: int) -> None:
    for number in range(count):  # Unsigned, or numba would test each index for counting from the end.
        target[np.uint64(place + number * stride)] = source[np.uint64(start + number * step)]


@helper
def _mix(
    asking: _Floats, keys: _Floats, values: _Floats, tokens: int, width: int, scores: _Floats, out: _Floats
) -> None:
    """What has been summed so far shrinks whenever a block of keys brings a higher score."""
    zero = repeat(0.0)
    highest, total = repeat(-np.inf), zero
    for column in range(width):
        store(out, column * FLOATS, zero)
    for first in range(0, tokens, _KEYS):
        count, before = min(_KEYS, tokens - first), highest
        for key in range(0, count, ROWS):
            _add_products(keys, (first + key) * width, width, 1, asking, width, (zero, zero, zero, zero), scores, key)
        for key in range(count):
            highest = larger(highest, load(scores, key * FLOATS))
        kept = power_of_two(subtract(before, highest))
        total = multiply(total, kept)
        for key in range(count):
            weight = power_of_two(subtract(load(scores, key * FLOATS), highest))
            store(scores, key * FLOATS, weight)
            total = add(total, weight)
        for column in range(0, width, ROWS):
            sums = (
                multiply(load(out, column * FLOATS), kept),
                multiply(load(out, (column + 1) * FLOATS), kept),
                multiply(load(out, (column + 2) * FLOATS), kept),
                multiply(load(out, (column + 3) * FLOATS), kept),
            )
            _add_products(values, first * width + column, 1, width, scores, count, sums, out, column)
    for column in range(width):
        store(out, column * FLOATS, divide(load(out, column * FLOATS), total))


@helper
def _add_products(
    matrix: _Floats, at: int, down: int, across: int, vectors: _Floats, count: int, sums: Any, out: _Floats, row: int
) -> None:
    """Four rows of `matrix`, from `at` and with those two strides, times `count` vectors."""
    a, b, c, d = sums
    for number in range(count):
        vector, place = load(vectors, number * FLOATS), at + number * across
        a = multiply_add(load_repeated(matrix, place), vector, a)
        b = multiply_add(load_repeated(matrix, place + down), vector, b)
        c = multiply_add(load_repeated(matrix, place + 2 * down), vector, c)
        d = multiply_add(load_repeated(matrix, place + 3 * down), vector, d)
    store(out, row * FLOATS, a)
    store(out, (row + 1) * FLOATS, b)
    store(out, (row + 2) * FLOATS, c)
    store(out, (row + 3) * FLOATS, d)
