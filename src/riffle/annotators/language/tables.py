"""py3langid's model, naive Bayes over byte n-grams, as tables that are kept in the cache and mapped.

The library finds the longest n-gram that ends at each byte with an automaton of 39 MB. A hash table of 1 MB finds the
same ones.
"""

import contextlib
import importlib.util
from collections import defaultdict
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.models.files import ModelFile
from riffle.errors import RefusedError
from riffle.storage.array_file import is_intact, map_arrays, save_arrays
from riffle.storage.cache_folder import cache_folder, preferred_cache

SHORTEST, LONGEST = 2, 6
BUCKET_BITS, FEATURE_BITS = 15, 17
COLUMNS = 144
"""Of the costs: the classes, and zeros that fill the last vector."""
ODD = 0x9E3779B97F4A7C15
WEIGHT_STEP = 2.0**-9
"""Every weight, a float16 from -16 to -2, is a multiple of this. So integers hold them exactly."""

_VERSION = 2
_ROWS_AT_ONCE = 1 << 12

Tables = dict[str, NDArray[Any]]


@cache
def model_file() -> ModelFile:
    package = importlib.util.find_spec("py3langid")
    if package is None or package.origin is None:
        raise RefusedError("Telling languages apart needs py3langid. Run `pip install 'py3langid>=0.4,<0.5'`.")
    return ModelFile.at(Path(package.origin).with_name("data") / "model.npz.xz")


@cache
def load_tables() -> Tables:
    name = f"{model_file().checksum}.v{_VERSION}"
    if is_intact(stored := preferred_cache() / "languages" / name):
        return map_arrays(stored)
    built = None
    with contextlib.suppress(RefusedError):  # A cache that cannot be written costs only time.
        if not is_intact(stored := cache_folder("languages") / name):
            save_arrays(stored, **(built := _build()))
        return map_arrays(stored)
    return built or _build()


def _build() -> Tables:
    from py3langid.modelio import load_model

    weights, priors, classes, moves, rows, outputs = load_model(model_file().path)
    keys = _feature_keys(np.asarray(moves).reshape(-1, 256), np.asarray(rows), np.asarray(outputs))
    del moves
    costs = np.zeros((len(weights), COLUMNS), np.uint16)
    for first in range(0, len(weights), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        costs[rows, : len(classes)] = weights[rows].astype(np.float32) / -WEIGHT_STEP
    tables = {**_perfect_hash(keys), "costs": costs, "priors": priors, "classes": np.array(classes)}
    for table in tables.values():
        table.flags.writeable = False  # As when they are mapped, or numba would compile again.
    return tables


def _feature_keys(moves: NDArray[Any], rows: NDArray[Any], outputs: NDArray[Any]) -> dict[int, int]:
    """Each feature's bytes, after a byte of 1: the shortest way to a state that gives the feature."""
    keys: dict[int, int] = {}
    ways, states = {0: 1}, [0]
    is_new = np.arange(len(rows)) > 0
    for state in states:
        targets = moves[rows[state]]
        for byte in np.flatnonzero(is_new[targets]).tolist():
            target = int(targets[byte])
            ways[target], is_new[target] = ways[state] << 8 | byte, False
            states.append(target)
            keys.setdefault(int(outputs[target]), ways[target])
    keys.pop(-1, None)
    return keys


def _perfect_hash(keys: dict[int, int]) -> Tables:
    """A bucket's seed sends its keys to free slots. A slot holds a hash's upper bits, and its feature."""
    buckets, slots, seeds = defaultdict(list), [0] * (1 << FEATURE_BITS), np.zeros(1 << BUCKET_BITS, np.uint16)
    for feature, key in keys.items():
        mixed = key * ODD % 2**64
        mixed = (mixed ^ mixed >> 32) * ODD % 2**64
        buckets[mixed >> (64 - BUCKET_BITS)].append((mixed, feature))
    for bucket, members in sorted(buckets.items(), key=lambda pair: -len(pair[1])):
        for seed in count():
            places = [(mixed ^ seed) * ODD % 2**64 >> (64 - FEATURE_BITS) for mixed, _ in members]
            if not any(map(slots.__getitem__, places)) and len({*places}) == len(places):
                break
        seeds[bucket] = seed
        for place, (mixed, feature) in zip(places, members, strict=True):
            slots[place] = mixed >> FEATURE_BITS << FEATURE_BITS | feature
    return {"slots": np.array(slots, np.uint64), "seeds": seeds}
