"""Run work on torch's own threads. They spin between its operations, and would slow any others down."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence

import torch

from riffle.annotators.encoder.prefixes import Ids

_WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Of whichever OpenMP library torch is linked with.
_PARALLEL = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)

HAS_THREADS = _PARALLEL is not None

# A product of fewer tokens waits for its weights, and one of more leaves the cache.
_FEWEST_TOKENS, _MOST_TOKENS = 256, 1024
# A longer document keeps all threads busy, and takes much memory.
_LONG_TOKENS = 2048


def in_parallel(work: Callable[[int], None], count: int) -> None:
    """Call `work` with each number below `count`. Within it, torch and this function use only the calling thread."""
    assert _PARALLEL is not None
    waiting, done = iter(range(count)), set()

    def take(_: object) -> None:
        with contextlib.suppress(Exception):
            for number in waiting:
                work(number)
                done.add(number)

    _PARALLEL(_WORK(take), None, torch.get_num_threads(), 0)
    # No exception gets out of a callback, so what failed is tried again here.
    for number in set(range(count)) - done:
        work(number)


class SideBySide:
    """Gives each thread batches of its own. That beats sharing each operation, where all wait for the slowest."""

    def __init__(self, logits: Callable[[Sequence[Ids]], torch.Tensor]) -> None:
        self._logits = logits

    def cost(self, longest: int, tokens: int, documents: int) -> int:
        """It takes any number, and cuts them up itself."""
        return 0

    def logits(self, documents: Sequence[Ids]) -> torch.Tensor:
        """Of documents with the longest first."""
        shared, own = _batches(documents, torch.get_num_threads())
        results = dict(enumerate(map(self._logits, shared), -len(shared)))
        in_parallel(lambda number: results.update({number: self._logits(own[number])}), len(own))
        return torch.cat([results[number] for number in sorted(results)])


def _batches(documents: Sequence[Ids], threads: int) -> tuple[list[list[Ids]], list[list[Ids]]]:
    """Those for all threads, and those for one. The latter shrink, so that the threads end together."""
    shared: list[list[Ids]] = []
    own: list[list[Ids]] = []
    left, room = sum(map(len, documents)), 0
    for ids in documents:
        if not own and len(ids) > min(_LONG_TOKENS, left // threads):
            shared.append([ids])
        elif len(ids) <= room:
            own[-1].append(ids)
            room -= len(ids)
        else:
            own.append([ids])
            room = min(max(left // (2 * threads), _FEWEST_TOKENS), _MOST_TOKENS) - len(ids)
        left -= len(ids)
    return shared, own
