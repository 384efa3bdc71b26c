"""Follow the brackets of JSON text without parsing it, in memory that its content cannot inflate."""

import numpy as np
from numpy.typing import NDArray

MAX_DEPTH = 200
"""Levels below a record's own object."""
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

_QUOTE = 2
_STEPS = bytes({**dict.fromkeys(b"{[", 1), **dict.fromkeys(b"}]", 255), 0x22: _QUOTE}.get(i, 0) for i in range(256))
_SCAN_BYTES = 1 << 18


class Nesting:
    """Takes a text in chunks, which may end anywhere."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def scan(self, chunk: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Where each bracket outside a string ends, and the depth after it."""
        chunk = (b"_" + chunk[1:] if self._escaped else chunk).replace(b"\\\\", b"__")
        self._escaped = chunk.endswith(b"\\")
        steps = np.frombuffer(chunk.replace(b'\\"', b"__").translate(_STEPS), np.int8)
        places = np.flatnonzero(steps)
        is_quote = steps[places] == _QUOTE
        in_string = np.logical_xor.accumulate(is_quote) ^ self._in_string
        self._in_string = bool(in_string[-1]) if len(places) else self._in_string
        places = places[~(is_quote | in_string)]
        depths = np.cumsum(steps[places], dtype=np.int64) + self.depth
        self.depth = int(depths[-1]) if len(depths) else self.depth
        return places + 1, depths


def is_too_deep(text: bytes | memoryview) -> bool:
    nesting = Nesting()
    chunks = (bytes(text[at : at + _SCAN_BYTES]) for at in range(0, len(text), _SCAN_BYTES))
    return any(nesting.scan(chunk)[1].max(initial=0) > MAX_DEPTH + 1 for chunk in chunks)


def crowded_lines(data: bytes | memoryview, offsets: NDArray[np.int64]) -> list[int]:
    """The lines with enough opening brackets that they may be too deep."""
    view = np.frombuffer(data, np.uint8)
    # The two opening brackets differ in one bit.
    found = (np.flatnonzero(view[at : at + _SCAN_BYTES] | 0x20 == 0x7B) + at for at in range(0, len(view), _SCAN_BYTES))
    counts = np.diff(np.searchsorted(np.concatenate([np.zeros(0, np.int64), *found]), offsets))
    return np.flatnonzero(counts > MAX_DEPTH + 1).tolist()
