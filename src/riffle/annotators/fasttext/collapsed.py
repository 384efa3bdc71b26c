"""A fastText model with its two matrices multiplied out, kept in the cache and mapped into each worker.

The model is linear up to the softmax, so a word or n-gram needs only its effect on each other label's
logit, less that on the wanted label's. With two labels that is one number in place of a hundred.
"""

import io
import json
import mmap
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.fasttext.model_file import ModelLayout
from riffle.errors import RefusedError
from riffle.storage.atomic import PendingFile
from riffle.storage.cache_folder import cache_folder
from riffle.storage.identity import hash_spans, hash_value

_VERSION = 1
_HEADER_BYTES = 256
_CHECKSUM_BYTES = 32
_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class CollapsedModel:
    vocabulary: NDArray[np.float32]
    """An open-addressed table. A slot holds a word's 64-bit key, or zero, and then its weights."""
    ngram_weights: NDArray[np.float32]
    word_ngrams: int


def cache_path(model_checksum: str, label: str) -> Path:
    return cache_folder("fasttext") / f"{hash_value([model_checksum, label])}.v{_VERSION}"


def is_intact(path: Path) -> bool:
    """A file is a JSON header, the two arrays, and a checksum of all that."""
    try:
        with open(path, "rb") as file:
            end = file.seek(-_CHECKSUM_BYTES, io.SEEK_END)
            return file.read() == hash_spans(path, [(0, end)]).encode()
    except OSError:
        return False


def collapse(layout: ModelLayout, label: str, path: Path) -> None:
    from riffle.annotators.fasttext.kernel import build_vocabulary

    weights = _multiply(layout, layout.labels.index(label))
    vocabulary = build_vocabulary(layout.words, weights[: len(layout.words)])
    ngram_weights = weights[len(layout.words) :]
    header = {"slots": len(vocabulary), "buckets": layout.buckets, "width": weights.shape[1]}
    try:
        with PendingFile(path, durable=False) as file:
            file.write(json.dumps({**header, "word_ngrams": layout.word_ngrams}).encode().ljust(_HEADER_BYTES))
            file.write(vocabulary.tobytes())
            file.write(ngram_weights.tobytes())
            file.write(file.checksum.encode())
            # Replacing an intact copy could crash a job on another node that has it mapped.
            if not file.publish() and not is_intact(path):
                file.replace()
    except OSError as error:
        raise RefusedError(f"Cannot write {path} ({error.strerror}). Free space, or set RIFFLE_CACHE.") from error


def _multiply(layout: ModelLayout, label: int) -> NDArray[np.float32]:
    assert layout.matrices is not None
    inputs, outputs = layout.matrices
    output = layout.read_rows(outputs, 0, len(layout.labels)).astype(np.float64)
    differences = np.delete(output, label, axis=0) - output[label]
    weights = np.empty((len(layout.words) + layout.buckets, len(differences)), np.float32)
    for first in range(0, len(weights), _ROWS_AT_ONCE):
        rows = layout.read_rows(inputs, first, min(_ROWS_AT_ONCE, len(weights) - first))
        # In double precision, so that the order in which a machine adds does not show in the result.
        weights[first : first + len(rows)] = rows.astype(np.float64) @ differences.T
    if not np.isfinite(weights).all():
        raise RefusedError(f"{layout.path} has weights that are not numbers. Copy it again, or train it again.")
    return weights


def load_collapsed(path: Path) -> CollapsedModel:
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    header = json.loads(data[:_HEADER_BYTES])
    slots, buckets, width = header["slots"], header["buckets"], header["width"]
    vocabulary = np.ndarray((slots, 2 + width), np.float32, data, _HEADER_BYTES)
    ngram_weights = np.ndarray((buckets, width), np.float32, data, _HEADER_BYTES + vocabulary.nbytes)
    return CollapsedModel(vocabulary, ngram_weights, header["word_ngrams"])
