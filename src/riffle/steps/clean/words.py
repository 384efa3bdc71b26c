"""Cut text into tokens as spaCy does for English: at white space, then off both ends, then inside."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.characters import character_before, read_character
from riffle.kernels.hashing import hash_span
from riffle.kernels.jit import helper
from riffle.kernels.operations import LANES, lanes_below, lanes_between, lanes_equal, load_byte, lowest_bit
from riffle.steps.clean.lexicon import (
    BEFORE_FULL_STOP,
    CLOSES,
    DIGIT,
    LETTER,
    LONGEST_EXCEPTION,
    LOWER,
    NO_PUNCTUATION,
    NO_SYMBOL,
    OPENS,
    PICTURE,
    QUOTE,
    SENTENCE_MARK,
    UPPER,
    Lexicon,
    look_up,
)
from riffle.steps.clean.spans import SPACE, Pieces, find, in_span, three_bytes

_DOT, _COMMA, _DASH, _PLUS, _COLON, _AT, _DOLLAR = b".,-+:@$"
_ELLIPSIS, _EN_DASH, _EM_DASH, _APOSTROPHE, _DEGREE = map(ord, "…–—’°")
_ARITHMETIC, _JOINERS, _IN_SCHEME, _AFTER_HOST = map(tuple, (b"+-*^", b":<>=/", b"+-._", b"/?#"))
_AFTER_SCHEME, _US_DOLLAR = (int.from_bytes(mark, "little") for mark in (b"://", b"US$"))
_PLAIN_WORD = LETTER | NO_SYMBOL | NO_PUNCTUATION
_LONGEST_UNIT = 8


@helper
def split_tokens(at: int, end: int, lexicon: Lexicon, tokens: Pieces, enough: int) -> int:
    """Fill in their hashes, lengths and flags, and give their number. It may stop once it has `enough`."""
    total = 0
    for block in range(at, end + 1, LANES):
        # No word waits for the one before it, as the gaps of a block are found together.
        gaps = (lanes_equal(block, 0x20) | lanes_equal(block, 0x0A)) & in_span(block, end)
        gaps |= (end - block < LANES) << (end - block) % LANES
        while gaps:
            stop, gaps = block + lowest_bit(gaps), gaps & (gaps - 1)
            if stop > at:
                total = _add_run(at, stop, lexicon, tokens, total)
            at = stop + 1
        if total >= enough:
            break
    return total


@helper
def _add_run(at: int, end: int, lexicon: Lexicon, tokens: Pieces, total: int) -> int:
    # Nineteen in twenty are a plain word, perhaps with a comma or a full stop after it.
    mark, own = load_byte(end - 1), np.uint64(total)
    is_marked = (mark == _COMMA) | (mark == _DOT)
    stop = end - is_marked
    if (stop > at) & (lowest_bit(~(lanes_between(at, 0x61, 0x7A) | lanes_between(at, 0x41, 0x5A))) >= stop - at):
        key = hash_span(at, stop)
        if not look_up(lexicon.exceptions, key) and (mark != _DOT or _ends_sentence(at, stop, lexicon.exceptions)):
            tokens.hashes[own], tokens.lengths[own], tokens.flags[own] = key, stop - at, _PLAIN_WORD
            own += np.uint64(1)
            tokens.hashes[own], tokens.lengths[own] = hash_span(end - 1, end), 1
            tokens.flags[own] = SENTENCE_MARK * (mark == _DOT)
            return total + is_marked + 1
    while at < end:
        stop = space_after(at, end, lexicon.classes)
        for part in range(_cut(at, stop, lexicon, tokens.cuts) if stop > at else 0):
            _describe(at, tokens.cuts[part], lexicon.classes, tokens, total)
            at, total = tokens.cuts[part], total + 1
        at = stop + read_character(stop)[1]
    return total


@helper
def _ends_sentence(start: int, dot: int, exceptions: NDArray[np.uint64]) -> bool:
    return load_byte(dot - 1) >= 0x61 and not look_up(exceptions, hash_span(start, dot + 1))


@helper
def space_after(at: int, end: int, classes: NDArray[np.uint16]) -> int:
    while at < end:
        run = lowest_bit(lanes_below(at, 0x21) | ~lanes_below(at, 0x80))
        at += run
        if at < end and run < LANES:
            code, size = read_character(at)
            if classes[code] & SPACE:
                break
            at += size
    return min(at, end)


@helper
def _describe(at: int, end: int, classes: NDArray[np.uint16], tokens: Pieces, index: int) -> None:
    tokens.hashes[index] = hash_span(at, end)
    flags = characters = 0
    while at < end:
        code, size = read_character(at)
        at, flags, characters = at + size, flags | classes[code], characters + 1
    tokens.lengths[index], tokens.flags[index] = characters, flags & ~(SENTENCE_MARK * (characters > 1))


@helper
def _exception(start: int, end: int, lexicon: Lexicon) -> int:
    return look_up(lexicon.exceptions, hash_span(start, end)) if 1 < end - start <= LONGEST_EXCEPTION else 0


@helper
def _cut(first: int, last: int, lexicon: Lexicon, cuts: NDArray[np.int64]) -> int:
    """Fill in where each token of a run without spaces ends. Those off its end wait at the far end of `cuts`."""
    start, end, total, waiting = first, last, 0, last - first + 1
    while start < end and not _exception(start, end, lexicon):
        front, back = _front(start, end, lexicon.classes), 0
        if not (front and _exception(start + front, end, lexicon)):
            back = _back(start + front, end, lexicon)
            front = 0 if back and front and _exception(start, end - back, lexicon) else front
        if not front and not back:
            break
        if front:
            cuts[total], total, start = start + front, total + 1, start + front
        if back:
            cuts[waiting], waiting, end = end, waiting - 1, end - back
    ends = _exception(start, end, lexicon)
    if not ends and start < end:
        total = _cut_inside(start, end, lexicon.classes, cuts, total)
    while ends:
        cuts[total], total, ends = start + (ends & 0xFF), total + 1, ends >> 8
    for index in range(waiting + 1, last - first + 2):
        cuts[total], total = cuts[index], total + 1
    # Two that make a face or an abbreviation are one again.
    kept, start, index = 0, first, 0
    while index < total:
        index += index + 1 < total and 0 < _exception(start, cuts[index + 1], lexicon) < 256
        start = cuts[kept] = cuts[index]
        kept, index = kept + 1, index + 1
    return kept


@helper
def _run_of(byte: int, start: int, end: int) -> int:
    at = start
    while at < end and load_byte(at) == byte:
        at += 1
    return at - start


@helper
def _flags_before(at: int, start: int, classes: NDArray[np.uint16]) -> int:
    return classes[read_character(character_before(at))[0]] if at > start else 0


@helper
def _flags_at(at: int, end: int, classes: NDArray[np.uint16]) -> int:
    return classes[read_character(at)[0]] if at < end else 0


@helper
def _front(start: int, end: int, classes: NDArray[np.uint16]) -> int:
    """The bytes that come off."""
    code, size = read_character(start)
    if classes[code] & OPENS:
        return size
    if code == _DOT:
        dots = _run_of(_DOT, start, end)
        return dots if dots > 1 else 0
    if code == _PLUS:
        return 0 if _flags_at(start + 1, end, classes) & DIGIT else 1
    if end - start >= 3 and three_bytes(start) == _US_DOLLAR:
        return 3
    return 2 if end - start >= 2 and code in (65, 67) and load_byte(start + 1) == _DOLLAR else 0


@helper
def _back(start: int, end: int, lexicon: Lexicon) -> int:
    if start == end:
        return 0
    classes, at = lexicon.classes, character_before(end)
    code = read_character(at)[0]
    if classes[code] & CLOSES:
        return end - at
    before = character_before(at) if at > start else at
    previous = read_character(before)[0]
    if code == _DOT:
        while at > start and load_byte(at - 1) == _DOT:
            at -= 1
        if at < end - 1 or at == start:
            return end - at if at < end - 1 else 0
        is_degrees = before - 2 >= start and read_character(character_before(before))[0] == _DEGREE
        is_loud = classes[previous] & UPPER and (is_degrees or _flags_before(before, start, classes) & UPPER)
        return 1 if classes[previous] & BEFORE_FULL_STOP or is_loud else 0
    if code | 0x20 == 0x73 and previous in (0x27, _APOSTROPHE):
        return end - before
    for at in range(end - 1, max(end - 2 - _LONGEST_UNIT, start - 1), -1):
        if 0x30 <= load_byte(at) <= 0x39:
            return end - at - 1 if look_up(lexicon.units, hash_span(at + 1, end)) else 0
    return 0


@helper
def _cut_inside(first: int, end: int, classes: NDArray[np.uint16], cuts: NDArray[np.int64], total: int) -> int:
    start = at = first
    before = 0
    while at < end:
        code, size = read_character(at)
        joint = 0 if classes[code] & (LETTER | DIGIT) else _joint(at, end, before, classes)
        if joint and at > first:
            if start == first and _is_address(first, end, classes):
                break
            if at > start:
                cuts[total], total = at, total + 1
            cuts[total], total, start = at + joint, total + 1, at + joint
        at, before = at + (joint or size), classes[code]
    if start < end:
        cuts[total], total = end, total + 1
    return total


@helper
def _joint(at: int, end: int, before: int, classes: NDArray[np.uint16]) -> int:
    """The bytes of a mark that stands between two tokens. `before` has the flags of the character before it."""
    code, size = read_character(at)
    after, cased = _flags_at(at + size, end, classes), LOWER | UPPER
    if code == _DOT:
        dots = _run_of(_DOT, at, end)
        return dots if dots > 1 or (before & (LOWER | QUOTE) and after & (UPPER | QUOTE)) else 0
    if code == _ELLIPSIS or classes[code] & PICTURE:
        return size
    if code in _ARITHMETIC and before & DIGIT and (after & DIGIT or _run_of(_DASH, at + 1, min(at + 2, end))):
        return 1
    if code == _COMMA:
        return 1 if before & cased and after & cased else 0
    if code == _DASH:
        size = _run_of(_DASH, at, min(at + 3, end))
    elif code == _EM_DASH and at + 3 < end and read_character(at + 3)[0] == _EM_DASH:
        size = 6
    elif code not in _JOINERS and code not in (_EN_DASH, _EM_DASH, 0x7E):
        return 0
    return size if before & (cased | DIGIT) and _flags_at(at + size, end, classes) & cased else 0


@helper
def _is_address(start: int, end: int, classes: NDArray[np.uint16]) -> bool:
    """Of a page or a mailbox."""
    at = start
    while _flags_at(at, end, classes) & (LETTER | DIGIT) or (at < end and load_byte(at) in _IN_SCHEME):
        at += read_character(at)[1]
    at = at + 3 if at + 3 <= end and three_bytes(at) == _AFTER_SCHEME else start
    while at < end and not _is_host(at, end, classes):
        at = find(at, end, _AT) + 1
    return at < end


@helper
def _is_host(at: int, end: int, classes: NDArray[np.uint16]) -> bool:
    """With perhaps a port and a path after it."""
    dots = size = 0
    in_label = in_all = -1
    while at < end:
        code, width = read_character(at)
        if code == _DOT and size:
            dots, size, in_label = dots + 1, 0, -1
        elif code > 0xA0 or classes[code] & (LETTER | DIGIT) or (size and code in (_DASH, 0x5F)):
            size, in_label, in_all = size + 1, in_label & classes[code], in_all & classes[code]
        else:
            break
        at += width
    if at < end and load_byte(at) == _COLON and _flags_at(at + 1, end, classes) & DIGIT:
        at += 1
        while _flags_at(at, end, classes) & DIGIT:
            at += 1
    is_name, is_number = dots > 0 and size > 1 and in_label & LOWER > 0, dots == 3 and in_all & DIGIT > 0
    return (is_name or is_number) and (at == end or load_byte(at) in _AFTER_HOST)
