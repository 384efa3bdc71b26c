"""A worker process: it takes tasks from a connection and sends back progress and results."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from riffle.errors import RiffleError, explain_os_error

_PARENT_CHECK_SECONDS = 0.1


class WorkerTraceback(Exception):
    """Carries a worker's traceback, as the cause of the error that it raised."""


def with_traceback(error: RiffleError, text: str) -> RiffleError:
    error.__cause__ = WorkerTraceback("\n" + text)
    return error


def serve(connection: Connection, parent: int) -> NoReturn:
    try:
        # The parent stops its workers. Ignoring the signal would pass on to any process started here.
        signal.signal(signal.SIGINT, lambda *_: None)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT, signal.SIGTERM])
        os.dup2(2, 1)  # Whatever a user's function prints must not mix with --json.
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        while True:
            label, task = connection.recv()
            try:
                reply = "done", pickle.loads(task)(lambda size: connection.send(("advance", size)))
            except BaseException as error:
                reply = "failed", (explain(label, error), traceback.format_exc())
            sys.stdout.flush()
            connection.send(reply)
    finally:
        os._exit(1)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK_SECONDS)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def explain(label: str, error: BaseException) -> RiffleError:
    if isinstance(error, RiffleError):
        return error
    if isinstance(error, MemoryError):
        return RiffleError(f"Ran out of memory on {label}. Lower --workers or --memory, then run again.")
    if isinstance(error, OSError):
        return explain_os_error(error, label)
    return RiffleError(f"Failed on {label}: {type(error).__name__}: {error}. Pass --debug for the traceback.")


def main() -> NoReturn:
    """The entry of a worker that is a new interpreter."""
    descriptor, parent = map(int, sys.argv[1:3])
    os.set_inheritable(descriptor, False)
    serve(Connection(descriptor), parent)
