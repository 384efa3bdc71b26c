"""One global order for each epoch, dealt out to the ranks."""

import operator
import os
import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any

from riffle import permutation
from riffle.errors import RefusedError, require_integer
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed

_STATE_FORMAT = 1
_INDICES_AT_ONCE = 1024


class Sampler:
    """A sampler for PyTorch's DataLoader, whose state resumes at any world size.

    Rank r of W takes positions r, r + W, ... of the epoch's order. All get equally many: the tail is padded
    with rows from the order's start, or cut with `drop_last`. The rank and world size come from
    `torch.distributed`, RANK and WORLD_SIZE, or `srun`, unless they are given.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise RefusedError("Give both rank and world_size, or neither.")
        self.rank, self.world_size = _find_rank() if rank is None or world_size is None else (rank, world_size)
        if not 0 <= self.rank < self.world_size:
            raise RefusedError(f"The rank {self.rank} is outside a world size of {self.world_size}.")
        self.seed, self.drop_last, self.epoch = operator.index(seed), drop_last, 0
        self._size = len(dataset)
        self._resumed = 0, 0
        """An epoch, and how many of its rows were consumed before the restart."""
        self._handed_out = 0

    @property
    def _start(self) -> int:
        return self._resumed[1] if self._resumed[0] == self.epoch else 0

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch. The epoch of a loaded state goes on where it stopped."""
        self.epoch, self._handed_out = operator.index(epoch), 0

    def __len__(self) -> int:
        left = self._size - self._start
        return left // self.world_size if self.drop_last else -(-left // self.world_size)

    def __iter__(self) -> Iterator[int]:
        order = Permutation(self._size, derived_seed("sampler", self.seed, self.epoch))
        first, self._handed_out = self._start + self.rank, 0
        places = range(first, first + len(self) * self.world_size, self.world_size)
        for start in range(0, len(places), _INDICES_AT_ONCE):
            for index in order.position_list(
                [place % self._size for place in places[start : start + _INDICES_AT_ONCE]]
            ):
                self._handed_out += 1
                yield index

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """`consumed` counts the rows of this epoch that all ranks together have trained on, across restarts.

        Without it the rows handed out are counted, which is too many if a loader's workers read ahead.
        """
        consumed = self._start + self._handed_out * self.world_size if consumed is None else operator.index(consumed)
        require_integer("consumed", consumed, minimum=0)
        if consumed < self._start:
            raise RefusedError(
                f"consumed is {consumed:,}, but this epoch resumed at row {self._start:,}. Count from the start of "
                "the epoch, not from the restart."
            )
        return {
            "format": _STATE_FORMAT,
            "order": permutation.VERSION,
            "size": self._size,
            "seed": self.seed,
            "epoch": self.epoch,
            "consumed": min(consumed, self._size),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the saved seed, epoch and place in it."""
        if not {"format", "order", "size", "seed", "epoch", "consumed"} <= state.keys():
            raise RefusedError(f"This is not the state of a riffle.Sampler: it has the keys {list(state)}.")
        if state["format"] > _STATE_FORMAT or state["order"] > permutation.VERSION:
            raise RefusedError("This sampler state was saved by a newer riffle. Upgrade riffle to load it.")
        if state["size"] != self._size or not 0 <= state["consumed"] <= self._size:
            raise RefusedError(
                f"The state was saved at row {state['consumed']:,} of {state['size']:,}, but this dataset has "
                f"{self._size:,} rows, so rows would be repeated or missed. Use the same dataset, or start a new epoch."
            )
        self.seed, self._resumed = int(state["seed"]), (int(state["epoch"]), int(state["consumed"]))
        self.set_epoch(self._resumed[0])


def _find_rank() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    names = ["RANK", "WORLD_SIZE"]
    # Without a step, SLURM's variables describe tasks that were never started.
    if not any(name in os.environ for name in names) and "SLURM_STEP_ID" in os.environ:
        names = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"]
    values = [os.environ.get(name) for name in names]
    if values == [None, None]:
        return 0, 1
    if not all(value and value.isdecimal() for value in values):
        found = " and ".join(f"{name}={value!r}" for name, value in zip(names, values, strict=True))
        raise RefusedError(f"Found {found}. Set both to whole numbers, or neither.")
    rank, world_size = (int(value or 0) for value in values)
    return rank, world_size
