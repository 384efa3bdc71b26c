"""Fill the cache ahead of time, in several processes."""

from collections.abc import Callable
from functools import partial

from riffle.dataset.mapped import outermost_maps
from riffle.dataset.rows import Rows
from riffle.engine.executors.base import Task, Work
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.machine import granted_cpus
from riffle.engine.options import Options
from riffle.errors import as_integer

_ROWS_AT_ONCE = 256


def warm(rows: Rows, workers: int | None) -> None:
    workers = granted_cpus() if workers is None else workers
    workers = as_integer("workers", workers, minimum=1)
    maps = outermost_maps(rows)
    caches = [cache for mapped in maps if (cache := mapped.cache())]
    if not caches or all(cache.stored.present().all() for cache in caches):
        return
    workers = min(workers, len(rows))  # A filter's pass is made here, once.
    if workers <= 1:
        _read_share(rows, 0, 1, lambda _: None)
        return
    tasks = [Task(rows.title(), 0, partial(_read_share, rows, worker, workers)) for worker in range(workers)]
    with LocalExecutor(Options(workers=workers)) as executor:
        list(executor.run(Work("warm", tasks)))
    for cache in caches:
        cache.refresh()


def _read_share(rows: Rows, worker: int, workers: int, _: Callable[[int], None]) -> None:
    step = min(_ROWS_AT_ONCE, len(rows) // workers + 1)
    for start in range(worker * step, len(rows), workers * step):
        rows.get(range(start, min(start + step, len(rows))))
