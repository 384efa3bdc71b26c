"""C4's filter: it removes lines and citations, and measures what is left."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.characters import read_character
from riffle.kernels.jit import helper, kernel
from riffle.kernels.operations import (
    LANES,
    as_int,
    copy_bytes,
    lanes_equal,
    load_byte,
    lowest_bit,
    store_byte,
)
from riffle.steps.clean.lexicon import DIGIT_OF_ANY_SCRIPT, NO_PUNCTUATION, SENTENCE_MARK, Lexicon
from riffle.steps.clean.spans import THREE_DOTS, Pieces, find, in_span, length, line_at, strip, three_bytes
from riffle.steps.clean.words import space_after, split_tokens

_LOREM, _JAVASCRIPT, _EDIT, _CITATION = (
    np.frombuffer(phrase, np.uint8) for phrase in (b"lorem ipsum", b"javascript", b"[edit]", b"[citation needed]")
)
_POLICIES = np.frombuffer(
    b"terms of use,privacy policy,cookie policy,uses cookies,use of cookies,use cookies,", np.uint8
)
_POLICY_ENDS = np.flatnonzero(ord(",") == _POLICIES)
_FINAL_MARKS = tuple(b".?!\"'")


class Limits(NamedTuple):
    """By the names of the rules. Each is 0 if it is off."""

    too_long_word: int
    citations: int
    no_terminal_punct: int
    too_few_words: int
    lorem_ipsum: int
    javascript: int
    curly_bracket: int
    policy: int
    too_few_sentences: int


@kernel
def rewrite(
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    rows: NDArray[np.int64],
    lexicon: Lexicon,
    pieces: Pieces,
    limits: Limits,
) -> tuple[NDArray[np.uint8], NDArray[np.int64], NDArray[np.float64]]:
    """The new texts, padded, and the values of the rules for each of `rows`. Any other row becomes empty."""
    made, ends = np.empty(len(data) + len(rows), np.uint8), np.zeros(len(offsets), np.int64)
    values, base, target = np.zeros((len(rows), 4)), as_int(data.ctypes.data), as_int(made.ctypes.data)
    written = target
    for number, row in enumerate(rows):
        end = _keep_lines(base + offsets[row], base + offsets[row + 1], written, lexicon, limits, values[number])
        if values[number, 2] < limits.too_few_sentences:
            values[number, 2] += _later_sentences(written, end, lexicon, pieces)
        start, end = strip(written, end, lexicon.classes)
        for at in range(end - start if start > written else 0):
            store_byte(written + at, load_byte(start + at))
        written += end - start
        ends[row + 1], values[number, 3] = written - target, end - start
    for row in range(1, len(ends)):
        ends[row] = max(ends[row], ends[row - 1])
    return made, ends, values


@helper
def _keep_lines(at: int, end: int, written: int, lexicon: Lexicon, limits: Limits, values: NDArray[np.float64]) -> int:
    """Each with a line break after it. The values are the number of a line that drops the page, and the lines kept."""
    number = 0
    while at < end:
        stop, following = line_at(at, end)
        first, last = strip(at, stop, lexicon.classes)
        at, number = following, number + 1
        if not _has_fair_words(first, last, lexicon.classes, limits):
            continue
        stop = _copy(first, last, written, lexicon.classes, limits.citations)
        if limits.no_terminal_punct and not _is_finished(written, stop):
            continue
        if limits.lorem_ipsum and _mentions(written, stop, _LOREM):
            values[0] = number
            break
        if limits.javascript and _mentions(written, stop, _JAVASCRIPT):
            continue
        if limits.curly_bracket and find(written, stop, 0x7B) < stop:
            values[1] = number
            break
        if not (limits.policy and _mentions_policy(written, stop)):
            store_byte(stop, 0x0A)
            written, values[2] = stop + 1, values[2] + 1
    return written


@helper
def _has_fair_words(at: int, end: int, classes: NDArray[np.uint16], limits: Limits) -> bool:
    words, longest = 0, limits.too_long_word
    while at < end and (words < limits.too_few_words or 0 < longest < end - at):
        spaces = lanes_equal(at + longest - LANES, 0x20) if words >= limits.too_few_words and longest >= LANES else 0
        if spaces:
            at += longest - LANES + lowest_bit(spaces) + 1  # No word before that space can be too long.
            continue
        stop = space_after(at, end, classes)
        if 0 < longest < stop - at and longest < length(at, stop):
            return False
        words, at = words + (stop > at), stop + read_character(stop)[1]
    return words >= limits.too_few_words


@helper
def _copy(at: int, end: int, written: int, classes: NDArray[np.uint16], without_citations: int) -> int:
    while at < end:
        citation = _citation(at, end, classes) if without_citations else 0
        stop = at if citation else find(at + 1, end, 0x5B)
        copy_bytes(written, at, stop - at)
        written, at = written + stop - at, stop + citation
    return written


@helper
def _citation(start: int, end: int, classes: NDArray[np.uint16]) -> int:
    """Its bytes, or 0."""
    if load_byte(start) != 0x5B:
        return 0
    at = start + 1
    while at < end and classes[read_character(at)[0]] & DIGIT_OF_ANY_SCRIPT:
        at += read_character(at)[1]
    if at < end and load_byte(at) == 0x5D:
        return at + 1 - start
    if _begins_with(start, end, _EDIT, False):
        return len(_EDIT)
    return len(_CITATION) if _begins_with(start, end, _CITATION, False) else 0


@helper
def _is_finished(start: int, end: int) -> bool:
    return (
        end > start and load_byte(end - 1) in _FINAL_MARKS and (end - start < 3 or three_bytes(end - 3) != THREE_DOTS)
    )


@helper
def _begins_with(start: int, end: int, phrase: NDArray[np.uint8], in_any_case: bool) -> bool:
    for index in range(len(phrase) if end - start >= len(phrase) else 0):
        byte = load_byte(start + index)
        if byte + 0x20 * (in_any_case and 0x41 <= byte <= 0x5A) != phrase[index]:
            return False
    return end - start >= len(phrase)


@helper
def _mentions(start: int, end: int, phrase: NDArray[np.uint8]) -> bool:
    last = len(phrase) - 1
    for block in range(start, end - last, LANES):
        found = in_span(block, end - last)
        for index in (0, 1, last):
            found &= lanes_equal(block + index, phrase[index]) | lanes_equal(block + index, phrase[index] - 0x20)
        while found:
            if _begins_with(block + lowest_bit(found), end, phrase, True):
                return True
            found &= found - 1
    return False


@helper
def _mentions_policy(start: int, end: int) -> bool:
    first = 0
    for last in _POLICY_ENDS:
        if _mentions(start, end, _POLICIES[first:last]):
            return True
        first = last + 1
    return False


@helper
def _later_sentences(at: int, end: int, lexicon: Lexicon, tokens: Pieces) -> int:
    """Those that do not begin a line."""
    sentences = 0
    while at < end:
        stop, has_ended = find(at, end, 0x0A), False
        for index in range(split_tokens(at, stop, lexicon, tokens, stop - at)):
            flags = tokens.flags[index]
            if has_ended and flags & NO_PUNCTUATION:
                sentences, has_ended = sentences + 1, False
            has_ended = has_ended or flags & SENTENCE_MARK > 0
        at = stop + 1
    return sentences
