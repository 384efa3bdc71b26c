"""The passages by which an item is known, and the search for them.

A passage is the letters of 13 words of an item, or of all of a shorter one. It has no spaces, so `80,000` is found as
`80000` and as `80 000`. Its first bytes are its anchor, which tells the search what lengths to try.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.hashing import hash_span
from riffle.kernels.jit import helper, kernel
from riffle.kernels.operations import as_int
from riffle.steps.plain_words import IDEOGRAPH, LETTER, NUMERAL, SYLLABLE, PlainWords

ROW_BITS, FIELD_BITS = 32, 10
"""An item is its file, its field and its row."""
IS_SHARED = 1 << 62
"""Other items have that passage too."""

_ANCHOR_BYTES, _MOST_BYTES = 16, 255
_LENGTH = np.uint64(_MOST_BYTES)
# In quarters of a word, as a word of Chinese has about two characters, and one of Thai four.
_WEIGHTS = np.zeros(IDEOGRAPH + 1, np.int64)
_WEIGHTS[[NUMERAL, LETTER, SYLLABLE, IDEOGRAPH]] = 4, 4, 1, 2
_USUAL, _LEAST_OF_TASK, _LEAST_OF_OTHERS, _LEAST_IN_LETTERS = (4 * words for words in (13, 5, 8, 4))


class Index(NamedTuple):
    marks: NDArray[np.uint8]
    """A bit for the first bits of each anchor's hash. It settles most words without a search."""
    anchors: NDArray[np.uint64]
    """Sorted: the hash of an anchor, with a passage's length in its lowest byte."""
    keys: NDArray[np.uint64]
    """Sorted: the hash of a passage, once for each file that has it."""
    items: NDArray[np.int64]


@kernel
def passages(
    words: PlainWords, is_task: NDArray[np.bool_]
) -> tuple[NDArray[np.uint64], NDArray[np.uint64], NDArray[np.int64]]:
    """Their anchors and keys, and the text that each is of."""
    most, base, total = len(words.kinds), as_int(words.letters.ctypes.data), 0
    anchors, keys, texts = np.empty(most, np.uint64), np.empty(most, np.uint64), np.empty(most, np.int64)
    for text in range(len(is_task)):
        first, end = words.firsts[text], words.firsts[text + 1]
        least = _LEAST_OF_TASK if is_task[text] else _LEAST_OF_OTHERS
        for start in range(first, end):
            stop, weight, in_letters = start, 0, 0
            while stop < end and weight < _USUAL:
                kind, size = words.kinds[stop], words.starts[stop + 1] - words.starts[stop]
                weight, stop = weight + _WEIGHTS[kind], stop + 1
                in_letters += _WEIGHTS[kind] * (kind != NUMERAL and size > 1)
            at, size = base + words.starts[start], min(words.starts[stop] - words.starts[start], _MOST_BYTES)
            if (
                weight >= (least if start == first else _USUAL)
                and in_letters >= _LEAST_IN_LETTERS
                and size >= _ANCHOR_BYTES
            ):
                anchors[total] = hash_span(at, at + _ANCHOR_BYTES) & ~_LENGTH | np.uint64(size)
                keys[total], texts[total], total = hash_span(at, at + size), text, total + 1
    return anchors[:total], keys[:total], texts[:total]


def marks_of(anchors: NDArray[np.uint64]) -> NDArray[np.uint8]:
    marks = np.zeros(min(4 << len(anchors).bit_length(), 1 << 29), np.uint8)
    bits = anchors >> np.uint64(32) & np.uint64(8 * len(marks) - 1)
    np.bitwise_or.at(marks, bits >> np.uint64(3), np.uint8(1) << (bits & np.uint64(7)).astype(np.uint8))
    return marks


@helper
def _first_from(values: NDArray[np.uint64], wanted: np.uint64) -> int:
    low, high = 0, len(values)
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if values[middle] < wanted else (low, middle)
    return low


@kernel
def search(words: PlainWords, index: Index, files: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each text an item that it holds, or -1; and for each file, the texts that hold one of its items."""
    found, hits, last_hit = np.full(len(words.firsts) - 1, -1), np.zeros(files, np.int64), np.full(files, -1)
    base, starts, bits = as_int(words.letters.ctypes.data), words.starts, np.uint64(8 * len(index.marks) - 1)
    for text in range(len(found)):
        end = starts[words.firsts[text + 1]]
        for word in range(words.firsts[text], words.firsts[text + 1]):
            start = starts[np.uint64(word)]
            anchor = hash_span(base + start, base + start + _ANCHOR_BYTES) & ~_LENGTH
            bit = anchor >> np.uint64(32) & bits
            if not index.marks[bit >> np.uint64(3)] >> (bit & np.uint64(7)) & np.uint64(1):
                continue
            place, stop = _first_from(index.anchors, anchor), word
            while place < len(index.anchors) and index.anchors[place] & ~_LENGTH == anchor:
                size, place = as_int(index.anchors[place] & _LENGTH), place + 1
                if start + size > end:
                    break
                while starts[stop] < start + size:
                    stop += 1
                if starts[stop] > start + size and size < _MOST_BYTES:  # India is not Indiana.
                    continue
                key = hash_span(base + start, base + start + size)
                at = _first_from(index.keys, key)
                while at < len(index.keys) and index.keys[at] == key:
                    item, at = index.items[at], at + 1
                    file = (item & ~IS_SHARED) >> ROW_BITS + FIELD_BITS
                    hits[file], last_hit[file] = hits[file] + (last_hit[file] != text), text
                    if found[text] < 0 or (found[text] & IS_SHARED and not item & IS_SHARED):
                        found[text] = item
    return found, hits
