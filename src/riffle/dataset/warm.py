"""Fill the cache ahead of time, in several processes."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from riffle.dataset.cache.values import count_stored
from riffle.dataset.mapped import outermost_maps
from riffle.dataset.rows import Rows
from riffle.engine.executors.base import Task, Work
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.machine import granted_cpus
from riffle.engine.options import Options
from riffle.errors import as_integer

_ROWS_AT_ONCE = 256


def workers_asked_for(rows: Rows) -> int | None:
    return max(filter(None, (below.workers for below in rows.tree())), default=None)


def own_cpus() -> int:
    """This process's part of those that the ranks on its machine share."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, granted_cpus() // (int(ranks) if ranks.isdecimal() and int(ranks) else 1))


def in_workers(title: str, works: Sequence[Callable[[], object]], watch: Callable[[], None] = lambda: None) -> None:
    tasks = [Task(title, 0, partial(_in_worker, work)) for work in works]
    with LocalExecutor(Options(workers=len(works))) as executor:
        list(executor.run(Work(title, tasks), lambda _: watch()))


def _in_worker(work: Callable[[], object], _: Callable[[int], None]) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # Its threads do not survive a fork, and it would wait for them.
    work()


def warm(rows: Rows, workers: int | None) -> None:
    workers = (workers_asked_for(rows) or granted_cpus()) if workers is None else workers
    workers = as_integer("workers", workers, minimum=1)
    stored = [values for mapped in outermost_maps(rows) if (values := mapped.values())]
    if count_stored(stored) == sum({(v.entry.folder, s.key): s.rows for v in stored for s in v.segments}.values()):
        return
    workers = min(workers, len(rows))  # A filter's pass is made here, once.
    if workers <= 1:
        _read_share(rows, 0, 1)
        return
    in_workers(rows.title(), [partial(_read_share, rows, worker, workers) for worker in range(workers)])
    for values in {values.entry.folder: values for values in stored}.values():
        values.refresh()


def _read_share(rows: Rows, worker: int, workers: int) -> None:
    step = min(_ROWS_AT_ONCE, len(rows) // workers + 1)
    for start in range(worker * step, len(rows), workers * step):
        rows.get(range(start, min(start + step, len(rows))))
    for function in rows.functions():
        function.shared_state.check()  # Rows may be waiting for it.
