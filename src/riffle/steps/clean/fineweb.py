"""The measures of FineWeb's own filter, and those that every page gets."""

import numpy as np
from numpy.typing import NDArray

from riffle.kernels.characters import character_before, read_character
from riffle.kernels.hashing import hash_span
from riffle.kernels.jit import kernel
from riffle.kernels.operations import LANES, as_int, lanes_below, lowest_bit
from riffle.steps.clean.lexicon import SENTENCE_MARK, SPACELESS, Lexicon
from riffle.steps.clean.spans import Pieces, find, in_span, length, repeats, strip
from riffle.steps.clean.words import split_tokens

_SHORT_LINE = 30


@kernel
def measure(
    data: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    rows: NDArray[np.int64],
    lexicon: Lexicon,
    pieces: Pieces,
    most_breaks_per_token: float,
) -> NDArray[np.float64]:
    values, base = np.zeros((len(rows), 4)), as_int(data.ctypes.data)
    for number, row in enumerate(rows):
        start, end = base + offsets[row], base + offsets[row + 1]
        at, breaks, lines, finished, short, characters = start, -1, 0, 0, 0, 0
        while at <= end:
            stop = find(at, end, 0x0A)
            size, inner = length(at, stop), strip(at, stop, lexicon.classes)
            if inner[0] < inner[1]:
                pieces.hashes[lines], pieces.lengths[lines] = hash_span(at, stop), size
                finished += lexicon.classes[read_character(character_before(stop))[0]] & SENTENCE_MARK > 0
                lines, short = lines + 1, short + (size <= _SHORT_LINE)
            at, breaks, characters = stop + 1, breaks + 1, characters + size
        own = values[number]
        own[0], own[1], own[2] = finished / lines, short / lines, repeats(pieces, lines)[1] / characters
        enough = int(min(breaks / max(most_breaks_per_token, 1e-9) + 2, end - start))  # To show that it passes.
        own[3] = breaks / split_tokens(start, end, lexicon, pieces, enough)
    return values


@kernel
def survey(data: NDArray[np.uint8], offsets: NDArray[np.int64], classes: NDArray[np.uint16]) -> NDArray[np.int64]:
    """For each page, its bytes less the white space around it, and those in scripts without spaces."""
    sizes, base = np.zeros((2, len(offsets) - 1), np.int64), as_int(data.ctypes.data)
    for row in range(len(offsets) - 1):
        start, end = strip(base + offsets[row], base + offsets[row + 1], classes)
        sizes[0, row] = end - start
        for block in range(start, end, LANES):
            leads = ~lanes_below(block, 0xE0) & in_span(block, end)
            while leads:
                code, size = read_character(block + lowest_bit(leads))
                sizes[1, row] += size * (classes[code] & SPACELESS > 0)
                leads &= leads - 1
    return sizes
