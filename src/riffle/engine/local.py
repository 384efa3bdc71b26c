"""Run tasks in worker processes on this machine.

The standard library's pools do not serve: one hangs when a worker is killed, the other cannot say
which task died, and both leave workers behind when the parent is killed.
"""

import contextlib
import json
import os
import pickle
import signal
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

from riffle.engine.options import LIGHT, Needs, Options, granted_cpus
from riffle.engine.progress import Progress
from riffle.engine.worker import serve
from riffle.errors import RiffleError

_Result = TypeVar("_Result")
Task = tuple[str, Callable[[Callable[[int], None]], _Result]]
"""A label for errors, and a picklable function that is given a way to report progress."""

_POLL_SECONDS = 0.1
# After a failure, tasks that are under way get this long to finish, so that their work is kept.
_GRACE_SECONDS = 5.0
_START_WORKER = "import json, sys; sys.path[:] = json.loads(sys.argv[3]); from riffle.engine.worker import main; main()"


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of the error that it raised."""


@dataclass
class _Worker:
    pid: int
    connection: Connection
    task: int | None = None
    exit_code: int | None = None

    def reap(self, options: int = 0) -> bool:
        """Whether the process has ended."""
        if self.exit_code is None:
            try:
                pid, status = os.waitpid(self.pid, options)
                self.exit_code = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # The host program ignores SIGCHLD.
                self.exit_code = 1
        return self.exit_code is not None

    def kill(self) -> None:
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # Only a new interpreter leads a group.


class LocalExecutor:
    """Starts workers when tasks need them, and keeps them until it is closed."""

    def __init__(self, options: Options, needs: Needs = LIGHT) -> None:
        self._most_workers, self._may_fork = options.workers_here(needs), not needs.new_interpreter
        self._gpus = needs.gpus() if needs.gpus else ()
        self._workers: list[_Worker] = []

    def __enter__(self) -> "LocalExecutor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def will_fork(self) -> bool:
        """Whether the next tasks go to new copies of this process, which spares them its imports."""
        return not self._workers and self._can_fork()

    def _can_fork(self) -> bool:
        return self._may_fork and sys.platform == "linux" and threading.active_count() == 1

    def run(self, tasks: Sequence[Task[_Result]], progress: Progress) -> Iterator[tuple[int, _Result]]:
        """Yield each task's index and result as it ends. Raises the error of the first that failed."""
        while len(self._workers) < min(self._most_workers, len(tasks)):
            self._start_worker()
        waiting = deque(range(len(tasks)))
        failures: dict[int, RiffleError] = {}
        deadline = float("inf")
        while time.monotonic() < deadline:
            for worker in self._workers:
                if worker.task is None and waiting and not failures:
                    worker.task = waiting.popleft()
                    label, task = tasks[worker.task]
                    with contextlib.suppress(ConnectionError):  # Its death is noticed below.
                        worker.connection.send((label, pickle.dumps(task)))
            busy = [(worker, worker.task) for worker in self._workers if worker.task is not None]
            if not busy:
                break
            ready = wait([worker.connection for worker, _ in busy], _POLL_SECONDS)
            for worker, index in busy:
                kind, value = _receive(worker, worker.connection in ready, tasks[index][0])
                if kind == "advance":
                    progress.advance(index, value)
                elif kind == "done":
                    worker.task = None
                    progress.finish(index)
                    yield index, value
                else:
                    worker.task, failures[index] = None, value
                    deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            progress.refresh()
        if failures:
            self.close()
            raise failures[min(failures)]

    def close(self) -> None:
        with _signals_held():
            workers, self._workers = self._workers, []
            for worker in workers:
                worker.kill()
        for worker in workers:
            worker.reap()
            worker.connection.close()

    def _start_worker(self) -> None:
        ours, theirs = Pipe()
        with theirs, _signals_held():
            pid = _fork(theirs, ours) if self._can_fork() else _spawn(theirs, self._next_environment())
            self._workers.append(_Worker(pid, ours))

    def _next_environment(self) -> dict[str, str]:
        threads = str(max(1, granted_cpus() // self._most_workers))
        gpu = {"CUDA_VISIBLE_DEVICES": self._gpus[len(self._workers) % len(self._gpus)]} if self._gpus else {}
        return {"OMP_NUM_THREADS": threads, "RAYON_NUM_THREADS": threads, **os.environ, **gpu}


def _receive(worker: _Worker, is_ready: bool, label: str) -> tuple[str, Any]:
    if is_ready:
        with contextlib.suppress(EOFError, OSError):
            kind, value = worker.connection.recv()
            if kind == "failed":
                value, text = value
                value.__cause__ = WorkerTraceback("\n" + text)
            return kind, value
        worker.kill()
    elif not worker.reap(os.WNOHANG):  # A process that it started could hold the connection open.
        return "advance", 0
    worker.reap()
    return "failed", _death(label, worker.exit_code or 0)


def _death(label: str, exit_code: int) -> RiffleError:
    if exit_code == -signal.SIGKILL:
        cause = "was killed (SIGKILL), most likely for lack of memory. Lower --workers or --memory, then run again"
    elif exit_code < 0:
        cause = f"died ({signal.strsignal(-exit_code)}). Run again to resume"
    else:
        cause = f"died (exit status {exit_code}). Run again to resume"
    return RiffleError(f"The worker on {label} {cause}.")


@contextlib.contextmanager
def _signals_held() -> Iterator[None]:
    """Put off Ctrl-C, so that no worker is lost track of, or gets it before it has its own handler."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _fork(theirs: Connection, ours: Connection) -> int:
    parent = os.getpid()
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings():
        # Python warns of native threads too. Those of Arrow and numpy handle a fork.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        ours.close()
        serve(theirs, parent)
    return pid


def _spawn(theirs: Connection, environment: dict[str, str]) -> int:
    """Unlike multiprocessing, this does not import the user's script again, so that needs no guard."""
    os.set_inheritable(theirs.fileno(), True)
    search_path = json.dumps([os.fspath(folder) for folder in sys.path])
    arguments = [sys.executable, "-c", _START_WORKER, str(theirs.fileno()), str(os.getpid()), search_path]
    # In a group of its own, so that what a user's function starts is stopped along with it.
    return os.posix_spawn(sys.executable, arguments, environment, setpgroup=0)
