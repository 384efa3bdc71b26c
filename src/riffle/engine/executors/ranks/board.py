"""The files through which a leader hands out tasks and gets their results.

head               the round that is open, and how often tasks in it were opened again
ROUND/tasks        the pickled tasks, with an index
ROUND/taken/N      made exclusively by the member that takes task N, and holds its name
ROUND/results/N.M  from member M; the leader deletes it on reading
outcome            the summary or the error, once the job has ended
"""

import contextlib
import os
import pickle
import shutil
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import IO, Any

from riffle.engine.machine import Needs
from riffle.errors import RiffleError
from riffle.storage.atomic import PendingFile

_SPAN = struct.Struct("<2q")


@dataclass(frozen=True)
class Head:
    round: int
    tasks: int
    needs: Needs
    output: str | None
    warm_up: Callable[[], object] | None = None
    reopenings: int = 0


class Board:
    def __init__(self, folder: Path, own_file: Path) -> None:
        """`own_file` shows how this user's private files look on this file system."""
        self.folder = folder
        self._trusted = _ownership(own_file.stat())

    def post(self, head: Head, tasks: Sequence[tuple[str, bytes]] | None = None) -> None:
        if tasks is not None:
            for name in ("taken", "results"):
                (self.folder / str(head.round) / name).mkdir(parents=True)
            encoded = [pickle.dumps(task) for task in tasks]
            offsets = list(accumulate(map(len, encoded), initial=8 * (len(tasks) + 1)))
            self._write(f"{head.round}/tasks", struct.pack(f"<{len(offsets)}q", *offsets), *encoded)
        self._write("head", pickle.dumps(head))

    def close(self, round: int) -> None:
        (self.folder / "head").unlink(missing_ok=True)
        shutil.rmtree(self.folder / str(round), ignore_errors=True)

    def head(self) -> Head | None:
        return self._load("head")

    def take(self, round: int, index: int, member: str) -> tuple[str, bytes] | None:
        """The task's label and its pickle, unless it is taken or the round is over."""
        try:
            with open(self.folder / f"{round}/taken/{index}", "x") as mark:
                mark.write(member)
            with self._open(f"{round}/tasks") as file:
                start, end = _SPAN.unpack(os.pread(file.fileno(), _SPAN.size, 8 * index))
                return pickle.loads(os.pread(file.fileno(), end - start, start))
        except (FileExistsError, FileNotFoundError):
            return None

    def taken(self, round: int) -> set[int]:
        return set(map(int, self._names(f"{round}/taken")))

    def taker(self, round: int, index: int) -> str:
        with contextlib.suppress(OSError):
            return (self.folder / f"{round}/taken/{index}").read_text()
        return ""

    def reopen(self, round: int, index: int) -> None:
        (self.folder / f"{round}/taken/{index}").unlink(missing_ok=True)

    def report(self, round: int, index: int, member: str, result: object) -> None:
        with contextlib.suppress(FileNotFoundError):  # The round is over.
            if (self.folder / str(round)).exists():
                self._write(f"{round}/results/{index}.{member}", pickle.dumps(result))

    def collect(self, round: int) -> Iterator[tuple[int, Any]]:
        for name in self._names(f"{round}/results"):
            if (result := self._load(f"{round}/results/{name}")) is not None:
                (self.folder / f"{round}/results/{name}").unlink(missing_ok=True)
                yield int(name.partition(".")[0]), result

    def conclude(self, outcome: object) -> None:
        self._write("outcome", pickle.dumps(outcome))

    def outcome(self) -> Any:
        return self._load("outcome")

    def _names(self, folder: str) -> list[str]:
        try:
            return [name for name in os.listdir(self.folder / folder) if not name.startswith(".")]
        except FileNotFoundError:
            return []

    def _write(self, name: str, *parts: bytes) -> None:
        write_private(self.folder / name, *parts)

    def _load(self, name: str) -> Any:
        try:
            with self._open(name) as file:
                return pickle.load(file)
        except (OSError, EOFError, pickle.UnpicklingError):  # Absent, or replaced while it was read.
            return None

    def _open(self, name: str) -> IO[bytes]:
        """A pickle is code, and others may be able to write this folder. Only this user's files are read."""
        file = open(self.folder / name, "rb")  # noqa: SIM115
        if _ownership(os.fstat(file.fileno())) != self._trusted:
            file.close()
            raise RiffleError(f"{file.name} is not this user's own. Remove {self.folder}, then run again.")
        return file


def write_private(path: Path, *parts: bytes) -> None:
    with PendingFile(path, durable=False, mode=0o600) as file:
        for part in parts:
            file.write(part)
        file.replace()


def _ownership(status: os.stat_result) -> tuple[int, int]:
    return status.st_uid, status.st_mode & 0o022
