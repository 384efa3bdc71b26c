"""Cut a long text where that changes no id. `tokenizers` needs over a hundred times a text's size in memory."""

import re
from collections.abc import Callable, Iterator
from itertools import islice

LONG_BYTES = 1 << 20

_PART_CHARACTERS = 1 << 18
_CONTEXT_CHARACTERS = 512
_TRIES = 8
_END_OF_WORD = re.compile(r"(?<=\w)[ \n,，。]")

Encode = Callable[[str], list[int]]


def parts_of(text: str, encode: Encode) -> Iterator[str]:
    """Texts whose ids, joined, are those of `text`. A stretch in which no word ends stays whole."""
    start = 0
    for near in range(_PART_CHARACTERS, len(text) - _PART_CHARACTERS // 2, _PART_CHARACTERS):
        if cut := _find_cut(text, near, encode):
            yield text[start : cut[0]]
            start = cut[1]
    yield text[start:]


def _find_cut(text: str, near: int, encode: Encode) -> tuple[int, int] | None:
    """Where one part ends and the next begins, as tried on the text around that place."""
    for found in islice(_END_OF_WORD.finditer(text, near, near + _PART_CHARACTERS // 4), _TRIES):
        end = found.start()
        first, last = end - _CONTEXT_CHARACTERS, end + _CONTEXT_CHARACTERS
        whole, before = encode(text[first:last]), encode(text[first:end])
        # Some tokenizers put a space before every text, which then stands for the one that is left out.
        for start in (end, end + 1) if found[0] == " " else (end,):
            if before + encode(text[start:last]) == whole:
                return end, start
    return None
