"""Run tasks in worker processes on this machine."""

import pickle
from collections import deque
from collections.abc import Iterator
from typing import Any

from riffle.engine.executors.base import Executor, Failures, Work
from riffle.engine.executors.pool import Pool
from riffle.engine.options import Options
from riffle.engine.progress import Progress

_POLL_SECONDS = 0.1


class LocalExecutor(Executor):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._pool = Pool(options)

    def _run(self, work: Work[Any], progress: Progress, failures: Failures) -> Iterator[tuple[int, Any]]:
        pool, waiting = self._pool, deque(enumerate(work.tasks))
        pool.prepare(work.needs, work.warm_up)
        while failures.may_wait:
            while waiting and pool.has_room and failures.may_start_more:
                index, task = waiting.popleft()
                pool.start(index, task.label, pickle.dumps(task.run))
            progress.running = len(pool.running)
            if not pool.running:
                return
            for index, kind, value in pool.poll(_POLL_SECONDS):
                if kind == "advance":
                    progress.advance(index, value)
                elif kind == "done":
                    yield index, value
                else:
                    failures.add(index, value)
            progress.refresh()

    def renew_workers(self) -> None:
        if self._pool.can_fork():
            self._pool.close()

    def stop_workers(self) -> None:
        self._pool.close()
