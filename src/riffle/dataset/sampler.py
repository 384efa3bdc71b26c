"""One global order for each epoch, dealt out to the ranks."""

import operator
import os
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any

from riffle import permutation
from riffle.dataset.loaders import Callers
from riffle.engine.rank import is_in_interactive_shell
from riffle.errors import RefusedError, as_integer
from riffle.permutation import Permutation
from riffle.storage.identity import derived_seed

_STATE_FORMAT = 2
_INDICES_AT_ONCE = 1024
_ROWS_IN_SIGNATURE = 256
_UNSIGNED = 0


@dataclass
class _Pass:
    start: int
    """The rows of its epoch that were consumed before a restart."""
    rank: int
    world_size: int
    callers: Callers | None
    """None until its first row is asked for."""
    handed_out: int = 0
    is_over: bool = False


class Sampler:
    """A sampler for PyTorch's DataLoader, whose state resumes at any world size.

    Rank r of W takes positions r, r + W, ... of the epoch's order. All get equally many: the tail is padded with rows
    from the order's start, or cut with `drop_last`. With `pad=False` some get one fewer, and no row comes twice. The
    rank and world size come from `torch.distributed`, RANK and WORLD_SIZE, or `srun`, unless they are given.

    The stages of a mixture keep their order, and each is shuffled by itself. A slice gives the indices at those places
    of this rank's pass.
    """

    def __init__(
        self,
        dataset: Sized,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        pad: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if (rank is None) != (world_size is None):
            raise RefusedError("Give both rank and world_size, or neither.")
        self._is_rank_given = rank is not None
        self._launched_as = _launchers_rank() if rank is None or world_size is None else (rank, world_size)
        if self._launched_as and not 0 <= self.rank < self.world_size:
            raise RefusedError(f"The rank {self.rank} is outside a world size of {self.world_size}.")
        self.seed, self.drop_last, self.pad, self.epoch = operator.index(seed), drop_last, pad, 0
        self._dataset, self._size, self.shuffle = dataset, len(dataset), bool(shuffle)
        self._stage_ends: list[int] = getattr(dataset, "_riffle_stage_ends", lambda: [self._size])()
        self._signatures: dict[int, int] = {}
        self._resumed: tuple[int, int] | None = None
        """An epoch, and how many of its rows were consumed before the restart. The next pass uses it up."""
        self._pass: _Pass | None = None
        self._is_epoch_chosen = self._is_loaders_state = False
        self._epochs_ahead = 0
        """Of accelerate's count of passes."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lightning deals out again, and shuffles, the rows of any sampler that is not a DistributedSampler."""
        theirs = sys.modules.get("torch.utils.data.distributed")
        is_asked = theirs and str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0].endswith("lightning")
        return theirs.DistributedSampler if theirs and is_asked else type(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": None}

    def _ranks(self) -> tuple[int, int]:
        """Asked anew each time, since a trainer may start the process group after the sampler is made."""
        distributed = None if self._is_rank_given else sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank(), distributed.get_world_size()
        if self._launched_as is None:
            raise RefusedError("WORLD_SIZE is set, but RANK is not. Set both, or start torch.distributed first.")
        return self._launched_as

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    num_replicas = world_size

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch. The epoch of a loaded state goes on where it stopped."""
        epoch = operator.index(epoch)
        if Callers.now().is_starting_a_pass:  # Its count starts at 0 again after a restart.
            self._epochs_ahead = self.epoch - epoch if self._is_epoch_chosen else self._epochs_ahead
            epoch, self._is_epoch_chosen = epoch + self._epochs_ahead, False
        else:
            self._is_epoch_chosen = True
        # Lightning starts a pass, and only then sets its epoch.
        if epoch != self.epoch or (self._pass and self._pass.is_over and not Callers.now().counts_whole_epochs):
            self._pass = None
        self.epoch = epoch

    @property
    def _pending_start(self) -> int:
        return self._resumed[1] if self._resumed and self._resumed[0] == self.epoch else 0

    def _share(self, callers: Callers) -> tuple[int, int]:
        """accelerate gets the whole order, since it divides that itself, and knows which ranks share their data."""
        is_whole = callers.dealer is not None or (callers.is_prepared and not self._is_rank_given)
        return (0, 1) if is_whole else self._ranks()

    def _places(self, start: int, rank: int, world_size: int) -> range:
        left = self._size - start
        end = left // world_size * world_size if self.drop_last else left + -left % world_size if self.pad else left
        return range(start + rank, start + end, world_size)

    def _places_of_pass(self) -> range:
        callers, running = Callers.now(), self._pass
        start = running.start if running and running.callers and not running.is_over else self._pending_start
        is_whole = callers.counts_whole_epochs or callers.skips or self._is_loaders_state
        return self._places(0 if is_whole else start, *self._share(callers))

    def __len__(self) -> int:
        return len(self._places_of_pass())

    def __getitem__(self, index: Any) -> Any:
        places, order = self._places_of_pass(), self._order()
        if isinstance(index, slice):
            return order(places[index])
        if not -len(places) <= index < len(places):
            raise IndexError(f"place {index:,} is outside this rank's pass of {len(places):,} rows")
        return order([places[index]])[0]

    def _order(self) -> Callable[[Sequence[int]], list[int]]:
        """From places in this epoch to indices."""
        firsts, seeds = [0, *self._stage_ends], ("sampler", self.seed, self.epoch)

        @lru_cache(maxsize=1)
        def of_stage(stage: int) -> Permutation:
            return Permutation(firsts[stage + 1] - firsts[stage], derived_seed(*seeds, *[stage] * (stage > 0)))

        def padded(at: int) -> int:
            """Past the end, the last stage starts again."""
            last = firsts[bisect_right(firsts, self._size - 1) - 1]
            return at if at < self._size else last + (at - last) % (self._size - last)

        def order(places: Sequence[int]) -> list[int]:
            indices = []
            for stage, own in groupby(map(padded, places), lambda at: bisect_right(firsts, at) - 1):
                within = [at - firsts[stage] for at in own]
                indices += [
                    firsts[stage] + at for at in (of_stage(stage).position_list(within) if self.shuffle else within)
                ]
            return indices

        return order

    def __iter__(self) -> Iterator[int]:
        # A loader may make iterators that it never uses. torchdata makes the one that resumes just after its state.
        self._pass = None
        if self._is_loaders_state and self._resumed:
            self._pass, self._resumed = _Pass(self._pending_start, 0, 1, None), None
        return self._indices(self._pass)

    def _begin(self, start: int | None) -> _Pass:
        callers = Callers.now()
        start, self._resumed = self._pending_start if start is None else start, None
        if callers.skips:  # What does the skipping hides this sampler from accelerate's `set_epoch`.
            start, self.epoch = 0, callers.passes_begun + self._epochs_ahead
        elif callers.lightnings_epoch and not start:  # Workers read ahead before it sets the epoch.
            self.epoch = callers.lightnings_epoch
        elif start >= self._size > 0 and callers.counts_whole_epochs:  # It has gone on to the next epoch.
            start, self.epoch = 0, self.epoch + 1
        elif start >= self._size > 0 and callers.of_accelerate:  # It does not count an empty pass.
            self._epochs_ahead += 1
        if not (self.pad or self.drop_last) and callers.would_repeat(self._size - start):
            raise RefusedError(
                "pad=False asks for each row once, but accelerate would fill the last batches with repeats. Give it "
                "DataLoaderConfiguration(even_batches=False); or leave pad=True, and use gather_for_metrics."
            )
        self._pass = _Pass(start, *self._share(callers), callers)
        return self._pass

    def _indices(self, resumed: _Pass | None) -> Iterator[int]:
        own = self._begin(resumed.start if resumed and resumed is self._pass else None)
        order = self._order()
        places = self._places(own.start, own.rank, own.world_size)
        own.is_over = not places
        for first in range(0, len(places), _INDICES_AT_ONCE):
            for index in order(places[first : first + _INDICES_AT_ONCE]):
                own.handed_out += 1
                own.is_over = own.handed_out == len(places)
                yield index

    def _signature(self, size: int) -> int:
        """Of the source rows at evenly spread places among the first so many.

        It outlasts a move, another format and a change to a map.
        """
        if size not in self._signatures:
            sample = getattr(self._dataset, "_riffle_sample", None)
            places, inner = range(0, size, size // _ROWS_IN_SIGNATURE + 1), [n for n in self._stage_ends if n < size]
            self._signatures[size] = derived_seed(sample(places), *inner) >> 65 if sample else _UNSIGNED
        return self._signatures[size]

    def state_dict(self, consumed: int | None = None) -> dict[str, int]:
        """`consumed` counts the rows of this epoch that all ranks together have trained on, across restarts.

        Without it, those that the loader has delivered are counted.
        """
        own = self._pass
        start = own.start if own else self._pending_start
        if consumed is None:
            consumed = start + (self._delivered(own) if own else 0)
        if (consumed := as_integer("consumed", consumed, minimum=0)) < start:
            raise RefusedError(
                f"consumed is {consumed:,}, but this epoch resumed at row {start:,}. Count from the start of the "
                "epoch, not from the restart."
            )
        return {
            "format": _STATE_FORMAT,
            "order": permutation.VERSION,
            "size": self._size,
            "dataset": self._signature(self._size),
            "seed": self.seed,
            "shuffle": int(self.shuffle),
            "epoch": self.epoch,
            "consumed": min(consumed, self._size),
        }

    def _delivered(self, own: _Pass) -> int:
        # torchdata keeps a state with each batch that it sends for, and gives out that of the last one delivered.
        if own.callers is None or "torchdata" in Callers.now().packages:
            return own.handed_out * own.world_size
        if (rows := own.callers.rows_delivered(own.handed_out, own.world_size)) is None:
            raise RefusedError(
                "This loader reads ahead, by an amount that riffle cannot tell. Pass consumed=, the rows of this epoch "
                "that all ranks have trained on; or save the state of a StatefulDataLoader."
            )
        return rows

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the saved seed, `shuffle`, epoch and place in it. Stages may have been appended since."""
        if not {"format", "order", "size", "seed", "epoch", "consumed"} <= state.keys():
            raise RefusedError(f"This is not the state of a riffle.Sampler: it has the keys {list(state)}.")
        if state["format"] > _STATE_FORMAT or state["order"] > permutation.VERSION:
            raise RefusedError("This sampler state was saved by a newer riffle. Upgrade riffle to load it.")
        remedy = "so rows would be repeated or missed. Use the same dataset, or start a new epoch"
        if (size := int(state["size"])) not in self._stage_ends or not 0 <= state["consumed"] <= size:
            raise RefusedError(
                f"The state was saved at row {state['consumed']:,} of {state['size']:,}, but this dataset has "
                f"{self._size:,} rows, {remedy}."
            )
        if (saved := int(state.get("dataset", _UNSIGNED))) and self._signature(size) not in (saved, _UNSIGNED):
            raise RefusedError(f"The state was saved for a dataset with other rows, shares or order, {remedy}.")
        self.seed, self._pass, epoch = int(state["seed"]), None, int(state["epoch"])
        self.shuffle = bool(state.get("shuffle", True))
        # torchdata loads its state only when the pass begins, by when the loop may have set a later epoch.
        self._is_loaders_state = "torchdata" in Callers.now().packages
        if not (self._is_loaders_state and self.epoch > epoch):
            self.epoch, self._is_epoch_chosen, self._resumed = epoch, True, (epoch, int(state["consumed"]))


def _launchers_rank() -> tuple[int, int] | None:
    """None if only the process group can tell, as in a process that Lightning has started."""
    names = ["RANK", "WORLD_SIZE"]
    if "RANK" not in os.environ and {"WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
        return None
    # Without a step, SLURM's variables describe tasks that were never started.
    is_task = "SLURM_STEP_ID" in os.environ and not is_in_interactive_shell(os.environ)
    if is_task and not any(name in os.environ for name in names):
        names = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS"]
    values = [os.environ.get(name) for name in names]
    if values == [None, None]:
        return 0, 1
    if not all(value and value.isdecimal() for value in values):
        found = " and ".join(f"{name}={value!r}" for name, value in zip(names, values, strict=True))
        raise RefusedError(f"Found {found}. Set both to whole numbers, or neither.")
    rank, world_size = (int(value or 0) for value in values)
    return rank, world_size
