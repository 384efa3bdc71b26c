"""A checksummed file of arrays, for things in the cache that many processes map."""

import io
import json
import math
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.errors import RefusedError
from riffle.storage.atomic import PendingFile
from riffle.storage.claims import Claim
from riffle.storage.identity import hash_spans

_HEADER_BYTES = 4096
_ALIGNMENT = 64
_CHECKSUM_BYTES = 32


def is_intact(path: Path) -> bool:
    try:
        with open(path, "rb") as file:
            end = file.seek(-_CHECKSUM_BYTES, io.SEEK_END)
            return file.read() == hash_spans(path, [(0, end)]).encode()
    except OSError:
        return False


def save_arrays(path: Path, **arrays: NDArray[Any]) -> None:
    """A JSON header, the arrays, and a checksum of all that."""
    header = {name: [array.dtype.str, array.shape] for name, array in arrays.items()}
    try:
        with PendingFile(path, durable=False) as file:
            file.write(json.dumps(header).encode().ljust(_HEADER_BYTES))
            for array in arrays.values():
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
                file.write(bytes(-file.size % _ALIGNMENT))
            file.write(file.checksum.encode())
            # Replacing an intact copy could crash a job on another node that has it mapped.
            if not file.publish() and not is_intact(path):
                file.replace()
    except OSError as error:
        raise RefusedError(f"Cannot write {path} ({error.strerror}). Free space, or set RIFFLE_CACHE.") from error


def made_once(path: Path, make: Callable[[], dict[str, NDArray[Any]]]) -> dict[str, NDArray[Any]]:
    """One process makes the arrays, while any others wait. All then map them."""
    if not is_intact(path):
        claim = Claim(path.parent, path.name)
        claim.wait()
        with claim:
            if not is_intact(path):
                save_arrays(path, **make())
    return map_arrays(path)


def map_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Read-only views of a file that `is_intact`."""
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    arrays, offset = {}, _HEADER_BYTES
    for name, (kind, shape) in json.loads(data[:_HEADER_BYTES]).items():
        arrays[name] = np.frombuffer(data, kind, math.prod(shape), offset).reshape(shape)
        offset += arrays[name].nbytes + -arrays[name].nbytes % _ALIGNMENT
    return arrays
