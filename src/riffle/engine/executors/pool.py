"""Worker processes on this machine.

The standard library's pools do not serve: one hangs when a worker is killed, the other cannot say
which task died, and both leave workers behind when the parent is killed.
"""

import contextlib
import gc
import json
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

from riffle.engine.executors.worker import serve, with_traceback
from riffle.engine.machine import LIGHT, Needs, Share
from riffle.engine.options import Options
from riffle.errors import RiffleError
from riffle.storage.claims import HEARTBEAT_THREAD

Event = tuple[int, str, Any]
"""A task's index, then "advance" and a size, "done" and its result, or "failed" and an error."""

# These hold no lock that a worker needs. tqdm and fsspec, once used, leave theirs behind.
_HARMLESS_THREADS = (HEARTBEAT_THREAD, "tqdm_monitor", "fsspecIO")
_OWN_SIGNAL_SECONDS = 3
_START_WORKER = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[3]); from riffle.engine.executors.worker import main; main()"
)


@dataclass
class _Worker:
    pid: int
    connection: Connection
    slot: int
    task: int | None = None
    label: str = ""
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


class Pool:
    """Starts workers when tasks need them, and keeps them until it is closed."""

    def __init__(self, options: Options) -> None:
        self._options, self._needs, self._share = options, LIGHT, Share.of(options, LIGHT)
        self._workers: list[_Worker] = []

    def prepare(self, needs: Needs, warm_up: Callable[[], object] | None) -> None:
        """For tasks with those needs."""
        if needs != self._needs:
            self.close()
            self._needs, self._share = needs, Share.of(self._options, needs)
        # A lone worker has nobody to share with, and this process would hold a copy for nothing.
        if warm_up and not self._workers and self._share.workers > 1 and self.can_fork():
            warm_up()

    @property
    def running(self) -> list[int]:
        return [worker.task for worker in self._workers if worker.task is not None]

    @property
    def has_room(self) -> bool:
        return len(self.running) < self._share.workers

    def start(self, index: int, label: str, task: bytes) -> None:
        worker = next((worker for worker in self._workers if worker.task is None), None) or self._start_worker()
        worker.task, worker.label = index, label
        with contextlib.suppress(ConnectionError):  # `poll` notices its death.
            worker.connection.send((label, task))

    def poll(self, seconds: float) -> list[Event]:
        busy = [(worker, worker.task) for worker in self._workers if worker.task is not None]
        ready, events = wait([worker.connection for worker, _ in busy], seconds), []
        for worker, index in busy:
            kind, value = _receive(worker, worker.connection in ready)
            events.append((index, kind, value))
            worker.task = index if kind == "advance" else None
            if worker.exit_code is not None:
                self._workers.remove(worker)
                worker.connection.close()
        return events

    def can_fork(self) -> bool:
        """A fork spares the workers their imports."""
        threads = sum(thread.name not in _HARMLESS_THREADS for thread in threading.enumerate())
        return not self._needs.new_interpreter and sys.platform == "linux" and threads == 1

    def close(self) -> None:
        with _signals_held():
            workers, self._workers = self._workers, []
            for worker in workers:
                worker.kill()
        for worker in workers:
            worker.reap()
            worker.connection.close()

    def _start_worker(self) -> _Worker:
        slot = min(set(range(self._share.workers)) - {worker.slot for worker in self._workers})
        ours, theirs = Pipe()
        with theirs, _signals_held():
            pid = _fork(theirs, ours) if self.can_fork() else _spawn(theirs, self._environment(slot))
            self._workers.append(_Worker(pid, ours, slot))
        return self._workers[-1]

    def _environment(self, slot: int) -> dict[str, str]:
        threads, gpus = str(self._share.threads), self._share.gpus
        gpu = {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
        return {"OMP_NUM_THREADS": threads, "RAYON_NUM_THREADS": threads, **os.environ, **gpu}


def _receive(worker: _Worker, is_ready: bool) -> tuple[str, Any]:
    if is_ready:
        with contextlib.suppress(EOFError, OSError):
            kind, value = worker.connection.recv()
            return kind, with_traceback(*value) if kind == "failed" else value
    elif not worker.reap(os.WNOHANG):  # A process that it started could hold the connection open.
        return "advance", 0
    worker.kill()
    worker.reap()
    if worker.exit_code == -signal.SIGTERM:
        # A scheduler that preempts a task signals its processes in turn. That must not pass for a failed unit.
        time.sleep(_OWN_SIGNAL_SECONDS)
    return "failed", _death(worker.label, worker.exit_code or 0)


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
        gc.freeze()  # The caller's garbage may hold objects, such as DuckDB's, that crash when freed in a fork.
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
