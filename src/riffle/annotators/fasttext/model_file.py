"""Read the layout of a fastText `.bin` or `.ftz` file."""

import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from riffle.errors import RefusedError

_MAGIC = 793712314
_NEWEST_VERSION = 12
_SOFTMAX = _SUPERVISED = 3
_HEADER = struct.Struct("<2i12id3i2q")
_MATRIX_SHAPE = struct.Struct("<2q")
# A word, its terminator, its count and its type.
_ENTRY = re.compile(rb"([^\0]*)\0.{9}", re.DOTALL)


@dataclass(frozen=True)
class ModelLayout:
    path: Path
    dimension: int
    word_ngrams: int
    buckets: int
    words: list[bytes]
    labels: list[str]
    matrices: tuple[int, int] | None
    """Where the numbers of the input and output matrices begin, if the model is one for the kernel:
    softmax over whole words and word n-grams, not quantized."""

    def read_rows(self, offset: int, first: int, count: int) -> np.typing.NDArray[np.float32]:
        start = offset + 4 * first * self.dimension
        return np.fromfile(self.path, "<f4", count * self.dimension, offset=start).reshape(count, self.dimension)


def read_layout(path: Path) -> ModelLayout:
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(path, data)
    except (ValueError, IndexError, struct.error) as error:
        cause = error if type(error) is ValueError else "it is cut short"
        raise RefusedError(f"{path} is not a usable fastText classifier: {cause}. Copy or download it again.") from None


def _parse(path: Path, data: mmap.mmap) -> ModelLayout:
    if data[:4] != struct.pack("<i", _MAGIC):
        raise ValueError("it is a Git LFS pointer" if data[:7] == b"version" else "it does not begin as one")
    _, version, dimension, *_, ngrams, loss, model, buckets, _, maxn, _, _, size, words, labels, _, pruned = (
        _HEADER.unpack_from(data)
    )
    if version > _NEWEST_VERSION:
        raise ValueError(f"its format version is {version}")
    if model != _SUPERVISED:
        raise ValueError("it holds word vectors, and has no labels")
    if min(dimension, labels) < 1 or min(buckets, words) < 0 or size != words + labels or (ngrams > 1 and not buckets):
        raise ValueError("its header is damaged")

    entries, at = [], _HEADER.size
    for _ in range(size):
        entry = _ENTRY.match(data, at)
        if entry is None:
            raise ValueError("it is cut short")
        entries.append(entry[1])
        at = entry.end()
    at += 8 * max(pruned, 0)

    matrices = None
    if not data[at]:  # Not quantized.
        starts = []
        for rows in (words + (buckets if pruned < 0 else pruned), labels):
            if _MATRIX_SHAPE.unpack_from(data, at + 1) != (rows, dimension):
                raise ValueError("a matrix does not have the shape that its header gives")
            starts.append(at + 1 + _MATRIX_SHAPE.size)
            at = starts[-1] + 4 * rows * dimension
        if at > len(data):
            raise ValueError("it is cut short")
        # Classifiers of version 11 never used character n-grams, whatever their header says.
        usual_labels = all(label.startswith(b"__label__") for label in entries[words:])
        if loss == _SOFTMAX and pruned < 0 and (maxn <= 0 or version == 11) and usual_labels:
            matrices = starts[0], starts[1]
    names = [label.decode(errors="replace") for label in entries[words:]]
    return ModelLayout(path, dimension, ngrams, buckets, entries[:words], names, matrices)
