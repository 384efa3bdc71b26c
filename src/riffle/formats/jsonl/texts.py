"""Kernels that find the ends of lines of JSON, and check each and take one string from it, in a single pass.

That accepts only strict JSON of modest depth. The shared parser judges all that it declines.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.formats.jsonl.lines import Lines
from riffle.kernels.buffers import as_binaries, as_texts, value_bytes
from riffle.kernels.jit import inline, kernel
from riffle.kernels.operations import (
    LANES,
    as_int,
    copy_lanes,
    count_bits,
    lanes_below,
    lanes_equal,
    load_byte,
    lowest_bit,
    store_byte,
)

_Bytes = NDArray[np.uint8]

_QUOTE, _BACKSLASH, _SPACE, _TAB, _LINE_FEED, _COMMA, _COLON = b'"\\ \t\n,:'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _E, _U = b"-+.09eu"
_LOWER_CASE = 0x20
_WANTS_KEY, _WANTS_COLON, _WANTS_VALUE, _WANTS_COMMA = range(4)
# The kinds of the open brackets are the bits of one integer.
_MOST_DEPTH = 62
_INVALID = -1

_WORDS = np.frombuffer(b"true\0\0false\0null\0\0", np.uint8).reshape(3, 6)
_ESCAPED = np.array([dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)).get(i, 0) for i in range(256)], np.uint8)
_HEX = np.array([int(chr(i), 16) if i in b"0123456789abcdefABCDEF" else _INVALID for i in range(256)], np.int64)
_ABOVE_CR = ord("\r") + 1


def texts_under(key: str, lines: Lines) -> pa.Array | None:
    """Each line's string under that very key; or None, if a line needs a closer look."""
    return found[0] if (found := _texts_and_spans(key, lines)) else None


def split_off_texts(key: str, lines: Lines) -> tuple[pa.Array, Lines] | None:
    """As `texts_under`, and the lines with an empty string in place of each text."""
    if not (found := _texts_and_spans(key, lines)):
        return None
    bounds = np.concatenate(([0], found[1], [len(lines.data)]))
    parts = as_binaries(lines.data, bounds)
    rest, cut = value_bytes(parts.take(np.arange(0, len(parts), 2)))[0], np.cumsum(np.diff(bounds)[1::2])
    return found[0], Lines(rest.data, lines.offsets - np.concatenate(([0], cut)), lines.error, lines.places)


def _texts_and_spans(key: str, lines: Lines) -> tuple[pa.Array, NDArray[np.int64]] | None:
    """The spans are where each text begins and ends, within its quotes."""
    out, ends = pa.allocate_buffer(len(lines.data) + LANES), np.zeros(len(lines) + 1, np.int64)
    data, wanted = pa.py_buffer(lines.data), np.frombuffer(key.encode(errors="surrogatepass"), np.uint8)
    spans = np.zeros(2 * len(lines), np.int64)
    if (
        not _take_texts(data.address, data.address + data.size, wanted, out.address, ends, spans)
        or not lines.are_utf8()
    ):
        return None
    return as_texts(out, ends), spans - data.address


@inline
def _four_hex_digits(at: int) -> int:
    value = 0
    for place in range(4):
        digit = _HEX[load_byte(at + place)]
        if digit == _INVALID:
            return _INVALID
        value = value << 4 | digit
    return value


@inline
def _store_character(out: int, code: int) -> int:
    if code < 0x80:
        store_byte(out, code)
        return out + 1
    more = 1 if code < 0x800 else 2 if code < 0x10000 else 3
    store_byte(out, 0xFF80 >> more | code >> 6 * more)
    for place in range(1, more + 1):
        store_byte(out + place, 0x80 | code >> 6 * (more - place) & 0x3F)
    return out + more + 1


@inline
def _unescape(at: int, readable_end: int, out: int) -> tuple[int, int]:
    """From after an opening quote. Gives where the string ends in each buffer, and writes up to LANES bytes more."""
    while True:
        if at + LANES <= readable_end:
            copy_lanes(out, at)
            special = lanes_below(at, _SPACE) | lanes_equal(at, _QUOTE) | lanes_equal(at, _BACKSLASH)
            if special == 0:
                at, out = at + LANES, out + LANES
                continue
            at, out = at + lowest_bit(special), out + lowest_bit(special)
        code = load_byte(at)
        if code == _QUOTE:
            return at + 1, out
        if code < _SPACE:
            return _INVALID, out
        if code != _BACKSLASH:
            store_byte(out, code)
            at, out = at + 1, out + 1
        elif load_byte(at + 1) != _U:
            code = as_int(_ESCAPED[load_byte(at + 1)])
            if code == 0:
                return _INVALID, out
            store_byte(out, code)
            at, out = at + 2, out + 1
        else:
            code, at = _four_hex_digits(at + 2), at + 6
            if 0xD800 <= code < 0xDC00 and load_byte(at) == _BACKSLASH and load_byte(at + 1) == _U:
                low, at = _four_hex_digits(at + 2) - 0xDC00, at + 6
                code = 0x10000 + (code - 0xD800 << 10) + low if 0 <= low < 0x400 else _INVALID
            if code == _INVALID or 0xD800 <= code < 0xE000:
                return _INVALID, out
            out = _store_character(out, code)


@inline
def _past_digits(start: int) -> int:
    at = start
    while _ZERO <= load_byte(at) <= _NINE:
        at += 1
    return at if at > start else _INVALID


@inline
def _past_number_or_word(at: int) -> int:
    for word in range(len(_WORDS)):
        size = 0
        while _WORDS[word, size] != 0 and load_byte(at + size) == _WORDS[word, size]:
            size += 1
        if _WORDS[word, size] == 0:
            return at + size
    at += load_byte(at) == _MINUS
    at = at + 1 if load_byte(at) == _ZERO else _past_digits(at)
    if at != _INVALID and load_byte(at) == _POINT:
        at = _past_digits(at + 1)
    if at != _INVALID and load_byte(at) | _LOWER_CASE == _E:
        at = _past_digits(at + 1 + (load_byte(at + 1) == _PLUS or load_byte(at + 1) == _MINUS))
    return at


@inline
def _is_key(at: int, end: int, key: _Bytes) -> bool:
    same = 0
    while same < len(key) == end - at and load_byte(at + same) == key[same]:
        same += 1
    return same == end - at == len(key)


@kernel
def _take_texts(
    at: int, readable_end: int, key: _Bytes, start: int, ends: NDArray[np.int64], spans: NDArray[np.int64]
) -> bool:
    """No token holds a line feed, and each line ends in one, so no step passes the end of its line."""
    for row in range(len(ends) - 1):
        if load_byte(at) != _OPEN_OBJECT:
            return False
        out, at = start + ends[row], at + 1
        depth, objects, wants = 1, 1, _WANTS_KEY
        just_opened, is_text, has_text = True, False, False
        while depth:
            byte, in_object = load_byte(at), objects & 1
            at += 1
            if byte == _SPACE or byte == _TAB:  # noqa: SIM109 - numba would loop over a tuple
                continue
            may_close, just_opened = just_opened or wants == _WANTS_COMMA, False
            if may_close and byte == (_CLOSE_OBJECT if in_object else _CLOSE_ARRAY):
                depth, objects, wants = depth - 1, objects >> 1, _WANTS_COMMA
            elif wants == _WANTS_COMMA and byte == _COMMA:
                wants = _WANTS_KEY if in_object else _WANTS_VALUE
            elif wants == _WANTS_COLON and byte == _COLON:
                wants = _WANTS_VALUE
            elif byte == _QUOTE and (wants == _WANTS_KEY or wants == _WANTS_VALUE):  # noqa: SIM109
                # Every string is written past the texts, and only a text is left there.
                opening = at
                at, end = _unescape(at, readable_end, out)
                if wants == _WANTS_KEY:
                    wants, is_text = _WANTS_COLON, depth == 1 and _is_key(out, end, key)
                elif is_text:
                    if has_text:
                        return False
                    wants, is_text, has_text, out = _WANTS_COMMA, False, True, end
                    spans[2 * row], spans[2 * row + 1] = opening, at - 1
                else:
                    wants = _WANTS_COMMA
            elif wants != _WANTS_VALUE or is_text:
                return False
            elif byte == _OPEN_OBJECT:
                depth, objects, wants, just_opened = depth + 1, objects << 1 | 1, _WANTS_KEY, True
            elif byte == _OPEN_ARRAY:
                depth, objects, just_opened = depth + 1, objects << 1, True
            else:
                at, wants = _past_number_or_word(at - 1), _WANTS_COMMA
            if at == _INVALID or depth > _MOST_DEPTH:
                return False
        if not has_text or load_byte(at) != _LINE_FEED:
            return False
        ends[row + 1], at = out - start, at + 1
    return True


def control_bytes(data: _Bytes) -> NDArray[np.int64]:
    """As that of `lines.py`. In numpy this search takes a quarter of the time of `dedup`."""
    found = np.empty(len(data) // 256, np.int64)
    while (count := _find(data.ctypes.data, len(data), found)) > len(found):
        found = np.empty(count, np.int64)
    return found[:count]


@kernel
def _find(start: int, size: int, found: NDArray[np.int64]) -> int:
    """Counts them all, and notes them if they fit."""
    count, whole = 0, size - size % LANES
    for at in range(0, size, LANES):
        lanes = lanes_below(start + at, _ABOVE_CR) if at < whole else 0
        for lane in range(0 if at < whole else size - at):
            lanes |= (load_byte(start + at + lane) < _ABOVE_CR) << lane
        while lanes and count < len(found):
            found[count] = at + lowest_bit(lanes)
            count, lanes = count + 1, lanes & lanes - 1
        count += count_bits(lanes)
    return count
