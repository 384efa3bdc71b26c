"""Run tasks on a Ray cluster that is already up."""

import logging
import os
import pickle
import re
import socket
import time
import traceback
from collections import deque
from collections.abc import Iterator
from typing import Any

from riffle.engine.executors.base import Executor, Failures, Work
from riffle.engine.executors.worker import explain, with_traceback
from riffle.engine.machine import Needs
from riffle.engine.options import Options
from riffle.engine.progress import Progress
from riffle.errors import RefusedError, RiffleError, import_extra

_POLL_SECONDS = 0.2
_RETRIES = 5
# A job script may start the head and riffle together.
_SECONDS_FOR_HEAD = 30
_HOST_AND_PORT = re.compile(r"\[?([^/\[\]]+)\]?:(\d+)")


def connect() -> Any:
    """The `ray` module, connected. A connection that the calling program made is used as it is."""
    ray: Any = import_extra("ray", "ray", "--executor ray")
    if not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS") or "auto"
        try:
            _wait_for_head(address)
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError) as error:
            raise RefusedError(
                f"Found no Ray cluster at {address!r}. Start one with `ray start --head`, "
                "or give its address in RAY_ADDRESS."
            ) from error
    return ray


def _wait_for_head(address: str) -> None:
    """Ray itself goes on trying a wrong address for many minutes."""
    found, deadline = _HOST_AND_PORT.fullmatch(address), time.monotonic() + _SECONDS_FOR_HEAD
    while found:
        try:
            socket.create_connection((found[1], int(found[2])), _SECONDS_FOR_HEAD).close()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)


def cluster_has_gpus() -> bool:
    return connect().cluster_resources().get("GPU", 0) > 0


class RayExecutor(Executor):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._ray = connect()
        self._running: dict[Any, int] = {}

    def _run(self, work: Work[Any], progress: Progress, failures: Failures) -> Iterator[tuple[int, Any]]:
        ray, waiting, running = self._ray, deque(enumerate(work.tasks)), self._running
        resources = self._resources(work.needs)
        # Without max_calls, Ray would end a worker after each task on a GPU, and its models with it.
        remote = ray.remote(max_calls=0, max_retries=_RETRIES, **resources)(_run_remotely)
        while failures.may_wait:
            slots = self.options.workers or self._slots(resources)
            # Twice as many wait in Ray's queue, so that no worker idles and an autoscaler sees the demand.
            while waiting and len(running) < slots * (1 if self.options.workers else 2) and failures.may_start_more:
                index, task = waiting.popleft()
                running[remote.remote(os.getcwd(), task.label, pickle.dumps(task.run))] = index
            progress.running = min(len(running), slots)
            if not running:
                return
            ray.wait(list(running), timeout=_POLL_SECONDS)
            for reference in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
                index = running.pop(reference)
                kind, value = self._outcome(reference, work.tasks[index].label)
                if kind == "done":
                    yield index, value
                else:
                    failures.add(index, value)
            progress.refresh()

    def _resources(self, needs: Needs) -> dict[str, float]:
        """No more CPUs than a fitting node has, or the tasks would wait for ever."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        fitting = [node for node in nodes if node.get("CPU") and (node.get("GPU") or not needs.gpus)]
        most = max((node["CPU"] // (node["GPU"] if needs.gpus else 1) for node in fitting), default=needs.threads)
        return {"num_cpus": max(1, min(needs.threads, most)), "num_gpus": 1 if needs.gpus else 0}

    def _slots(self, resources: dict[str, float]) -> int:
        total = self._ray.cluster_resources()
        return max(
            1, int(total.get("GPU", 0) if resources["num_gpus"] else total.get("CPU", 0) / resources["num_cpus"])
        )

    def _outcome(self, reference: Any, label: str) -> tuple[str, Any]:
        try:
            kind, value = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            return "failed", RiffleError(
                f"Ray could not run {label} ({cause}). Check that every node has this version of riffle and enough "
                "memory, then run again."
            )
        return kind, with_traceback(*value) if kind == "failed" else value

    def stop_workers(self) -> None:
        while self._running:
            self._ray.cancel(self._running.popitem()[0], force=True)


def _run_remotely(folder: str, label: str, task: bytes) -> tuple[str, Any]:
    try:
        if os.path.isdir(folder):  # Relative paths mean what they meant to the user.
            os.chdir(folder)
        return "done", pickle.loads(task)(lambda size: None)
    except Exception as error:
        return "failed", (explain(label, error), traceback.format_exc())
