"""The measures of Gopher's two filters, which share the page's tokens."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.hashing import ODD, hash_span, mixed
from riffle.kernels.jit import helper, kernel
from riffle.kernels.operations import LANES, as_int, lanes_equal, load_byte, lowest_bit
from riffle.steps.clean.lexicon import LETTER, NO_SYMBOL, Lexicon, look_up
from riffle.steps.clean.rules import GOPHER_QUALITY, GOPHER_REPETITION
from riffle.steps.clean.spans import (
    BULLET,
    ELLIPSIS,
    THREE_DOTS,
    Pieces,
    count,
    find,
    find_firsts,
    in_span,
    length,
    line_at,
    repeats,
    strip,
    three_bytes,
)
from riffle.steps.clean.words import split_tokens

_REPETITION, _QUALITY = len(GOPHER_REPETITION), len(GOPHER_QUALITY)
_LONGEST_TOP_GRAM, _LONGEST_GRAM = 4, 10


@kernel
def measure(
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    rows: NDArray[np.int64],
    lexicon: Lexicon,
    pieces: Pieces,
    stop_words: NDArray[np.uint64],
    enough_stop_words: int,
) -> NDArray[np.float64]:
    """For each of those rows, the values of the repetition rules and then of the quality rules.

    `stop_words` is a table of their numbers, from 1.
    """
    values, base, most = np.zeros((len(rows), _REPETITION + _QUALITY)), as_int(data.ctypes.data), len(pieces.hashes)
    grams, places, times = np.empty(most, np.uint64), np.empty(most, np.int32), np.empty(most, np.int32)
    last_met = np.full(stop_words.shape[1], -1)
    for number, row in enumerate(rows):
        start, end, own = base + offsets[row], base + offsets[row + 1], values[number]
        characters, inner = length(start, end), strip(start, end, lexicon.classes)
        own[0], own[1] = _repeated_blocks(inner[0], inner[1], 2, characters, pieces)
        own[2], own[3] = _repeated_blocks(start, end, 1, characters, pieces)
        tokens = split_tokens(start, end, lexicon, pieces, most)
        _quality(start, end, lexicon.classes, pieces, tokens, own[_REPETITION:])
        for index in range(tokens):
            word = look_up(stop_words, pieces.hashes[index])
            if word and last_met[word] != row:
                last_met[word] = row
                own[-1] += 1
                if own[-1] >= enough_stop_words:
                    break
        _repeated_grams(pieces, tokens, grams, places, times, own[4:])
        for index in range(4, _REPETITION):
            own[index] /= characters
    return values


@helper
def _repeated_blocks(start: int, end: int, breaks: int, characters: int, pieces: Pieces) -> tuple[float, float]:
    """Their share of the blocks and of the text. That many line breaks, or more, end a block."""
    total, at = 0, start
    while at <= end:
        at = stop = find(at, end, 0x0A)
        while at < end and load_byte(at) == 0x0A:
            at += 1
        if stop == end or at - stop >= breaks:
            pieces.hashes[total], pieces.lengths[total] = hash_span(start, stop), length(start, stop)
            total, start, at = total + 1, at, at + (stop == end)
    repeated, size = repeats(pieces, total)
    return repeated / total, size / characters


@helper
def _repeated_grams(
    tokens: Pieces,
    total: int,
    grams: NDArray[np.uint64],
    places: NDArray[np.int32],
    times: NDArray[np.int32],
    characters: NDArray[np.float64],
) -> None:
    """For each N from 2: the characters in the commonest N-gram, or in the repeated ones.

    An N-gram can repeat only where its first N - 1 tokens do, so each round keeps just those places.
    """
    firsts, left = tokens.firsts, total
    for index in range(total):
        grams[index], places[index] = tokens.hashes[index] * ODD, index
    for size in range(2, min(_LONGEST_GRAM, total) + 1):
        left -= left > 0 and places[left - 1] + size > total
        for index in range(left):
            grams[index] = mixed(grams[index], tokens.hashes[np.uint64(places[index] + size - 1)])
            times[index] = 0
        find_firsts(grams, left, firsts, tokens.slots)
        if size > _LONGEST_TOP_GRAM:
            passed = 0
            for index in range(left):  # The tokens of a repeat are passed over, and so begin no first occurrence.
                place = places[index]
                if place >= passed:
                    if times[firsts[index]]:
                        characters[size - 2] += _span(tokens, place, size)
                        passed = place + size
                    times[firsts[index]] = 1
            times[:left] = 0
        for index in range(left):
            times[np.uint64(firsts[index])] += 1
        kept, best, most = 0, 0, 1
        for index in range(left):
            if times[index] > most:
                best, most = places[index], times[index]
            grams[kept], places[kept] = grams[index], places[index]
            kept += times[np.uint64(firsts[index])] > 1
        left = kept
        if size <= _LONGEST_TOP_GRAM:
            characters[size - 2] = (_span(tokens, best, size) + size - 1) * most


@helper
def _span(tokens: Pieces, first: int, size: int) -> int:
    characters = 0
    for index in range(first, first + size):
        characters += tokens.lengths[index]
    return characters


@helper
def _quality(
    start: int, end: int, classes: NDArray[np.uint16], tokens: Pieces, total: int, values: NDArray[np.float64]
) -> None:
    words = characters = with_letters = 0
    for index in range(total):
        is_word = tokens.flags[index] & NO_SYMBOL > 0
        words, characters = words + is_word, characters + is_word * tokens.lengths[index]
        with_letters += tokens.flags[index] & LETTER > 0
    values[0] = values[1] = words
    values[2] = values[3] = characters / words
    values[4], values[5] = count(start, end, 0x23) / total, _ellipses(start, end) / total
    lines = bullets = trailing = 0
    while start < end:
        stop, following = line_at(start, end)
        first, last = strip(start, stop, classes)
        bullets += first < last and (load_byte(first) == 0x2D or three_bytes(first) == BULLET)
        trailing += last - first >= 3 and three_bytes(last - 3) in (ELLIPSIS, THREE_DOTS)
        lines, start = lines + 1, following
    values[6], values[7], values[8] = bullets / lines, trailing / lines, with_letters / total


@helper
def _ellipses(start: int, end: int) -> int:
    total, passed = 0, start
    for block in range(start, end - 2, LANES):
        dots = lanes_equal(block, 0x2E) & lanes_equal(block + 1, 0x2E) & lanes_equal(block + 2, 0x2E)
        found = (dots | lanes_equal(block, 0xE2) & lanes_equal(block + 2, 0xA6)) & in_span(block, end - 2)
        while found:
            at, found = block + lowest_bit(found), found & (found - 1)
            if at >= passed and three_bytes(at) in (ELLIPSIS, THREE_DOTS):
                total, passed = total + 1, at + 3
    return total
