"""Tell from the call stack what is drawing on a sampler.

accelerate deals a sampler's rows out to the ranks again, and loaders read ahead, but none of them tells the sampler.
Nothing is imported to find out.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

_ACCELERATE = "accelerate.data_loader"
_OF_ITERATORS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_TRAINERS = {"lightning", "pytorch_lightning", "transformers"}


@dataclass
class Callers:
    packages: set[str] = field(default_factory=set)
    of_accelerate: dict[str, Any] = field(default_factory=dict)
    """Its loaders and batch samplers, by the name of their class."""
    is_starting_a_pass: bool = False
    """Whether accelerate's loader is, which sets the epoch to its own count of passes."""
    lightnings_epoch: int | None = None
    iterator: dict[str, Any] | None = None
    """The attributes of the DataLoader's. The iterator itself is not kept, so that its workers can end."""

    @classmethod
    def now(cls) -> "Callers":
        callers, frame = cls(), inspect.currentframe()
        while frame := frame and frame.f_back:
            module = str(frame.f_globals.get("__name__"))
            callers.packages.add(module.partition(".")[0])
            if module.endswith(".loops.fit_loop") and hasattr(loop := frame.f_locals.get("self"), "epoch_progress"):
                callers.lightnings_epoch = getattr(loop, "epoch_progress").current.processed  # noqa: B009
            owner = frame.f_locals.get("self") if module in (_ACCELERATE, *_OF_ITERATORS) else None
            if module == _ACCELERATE:
                callers.of_accelerate.setdefault(type(owner).__name__, owner)
                callers.is_starting_a_pass |= frame.f_code.co_name == "__iter__"
            elif callers.iterator is None and hasattr(owner, "_index_sampler") and hasattr(owner, "_next_index"):
                callers.iterator = vars(owner)
        return callers

    @property
    def dealer(self) -> Any:
        """What divides the whole order among the ranks, if anything does."""
        shard = self.of_accelerate.get("BatchSamplerShard")
        return (
            shard if shard is not None and shard.num_processes > 1 else self.of_accelerate.get("DataLoaderDispatcher")
        )

    @property
    def is_prepared(self) -> bool:
        return "DataLoaderShard" in self.of_accelerate

    @property
    def skips(self) -> bool:
        """Whether a resume passes over the first batches already, as `Trainer`'s does."""
        return bool(getattr(self.of_accelerate.get("SkipBatchSampler"), "skip_batches", 0))

    @property
    def passes_begun(self) -> int:
        """By accelerate's count."""
        return max(getattr(loader, "iteration", 0) for loader in self.of_accelerate.values())

    @property
    def counts_whole_epochs(self) -> bool:
        """Whether it takes the length once, for every epoch, and keeps its own count of steps."""
        return not _TRAINERS.isdisjoint(self.packages)

    def would_repeat(self, rows: int) -> bool:
        """Whether accelerate would make the ranks' batches even with rows that they have had."""
        shard = self.dealer
        if not getattr(shard, "even_batches", False) or shard.drop_last:
            return False
        return rows % ((shard.batch_size or 1) * (1 if shard.split_batches else shard.num_processes)) != 0

    def rows_delivered(self, handed_out: int, world_size: int) -> int | None:
        """By all ranks, in this pass, to the loop that asked for them. None if that cannot be told."""
        state, prepared = self.iterator, self.of_accelerate.get("DataLoaderShard")
        if state is None:
            return None if self.of_accelerate else handed_out * world_size
        batches = state["_index_sampler"]
        while hasattr(batches, "batch_sampler"):
            batches = batches.batch_sampler
        is_plain = not state.get("_auto_collation") or type(batches).__name__ == "BatchSampler"
        if is_plain and not state.get("_num_workers") and not self.of_accelerate:
            return handed_out * world_size
        is_known = "_num_yielded" in state and "_sampler_iter_yielded" not in state and state.get("_in_order", True)
        if not (is_plain and is_known) or "DataLoaderDispatcher" in self.of_accelerate:
            return None
        # accelerate holds one batch back, to know which is the last.
        count = max(state["_num_yielded"] - (prepared is not None and not prepared.end_of_dataloader), 0)
        count += getattr(self.of_accelerate.get("SkipBatchSampler"), "skip_batches", 0)
        ranks = world_size if self.dealer is None or self.dealer.split_batches else self.dealer.num_processes
        return count * getattr(batches, "batch_size", 1) * ranks
