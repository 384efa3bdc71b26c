"""Claims: exclusively created files with a heartbeat. They avoid double work, and nothing more rests on them."""

import contextlib
import os
import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from riffle.errors import RefusedError
from riffle.storage.atomic import PendingFile
from riffle.storage.processes import HOST, has_died

# NFS can hide a change for 60 seconds.
_DEFAULT_TIMEOUT = 90.0
_GIVEN_UP = -1

HEARTBEAT_THREAD = "riffle-heartbeat"
"""Such a thread holds no lock that a forked child could need."""


def claim_timeout() -> float:
    setting = os.environ.get("RIFFLE_CLAIM_TIMEOUT") or _DEFAULT_TIMEOUT
    with contextlib.suppress(ValueError):
        if float(setting) > 0:
            return float(setting)
    raise RefusedError(f"RIFFLE_CLAIM_TIMEOUT must be a number of seconds above 0, not {setting!r}.")


@dataclass(frozen=True)
class _Holder:
    host: str
    pid: int
    token: str
    beats: int

    def encode(self, beats: int) -> bytes:
        # Of one length, so that a beat overwrites the one before.
        return f"v1 {self.host} {self.pid} {self.token} {beats:<12}\n".encode()


class Claim:
    """One process's view of the claim `name`. A takeover creates the next generation's file."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._name = folder, name
        self._timeout = claim_timeout()
        self._generation = 0
        self._watched: _Holder | None = None
        self._watched_since = 0.0
        self._own: _Holder | None = None

    def poll(self) -> Literal["ours", "held", "finished"]:
        """Take the claim if it is free or stale. "finished" means that the holder seen before has succeeded."""
        while True:
            holder, watched = self._read(), self._watched
            if watched and (holder is None or (watched.token and holder.token not in (watched.token, ""))):
                self._generation, self._watched = 0, None
                return "finished"
            if holder is None:
                if self._create():
                    return "ours"
                holder = self._read() or _Holder("", 0, "", 0)
            if not self._is_stale(holder):
                return "held"
            self._generation, self._watched = self._generation + 1, None

    def _is_stale(self, holder: _Holder) -> bool:
        # Only this host's clock is used: the holder is stale when its counter stops moving.
        if holder != self._watched:
            self._watched, self._watched_since = holder, time.monotonic()
        stalled = time.monotonic() - self._watched_since > self._timeout
        return stalled or holder.beats == _GIVEN_UP or has_died(holder.host, holder.pid)

    def revoke_if_stale(self) -> bool:
        """For a claim that nobody takes over. Returns whether it is gone."""
        holder = self._read()
        if holder and not self._is_stale(holder):
            return False
        self._path(self._generation).unlink(missing_ok=True)
        return True

    @property
    def holder(self) -> str:
        """A name for whoever held the claim at the last poll, which no later holder has."""
        holder = self._own or self._watched
        return holder.token if holder else ""

    def is_lost(self) -> bool:
        """Whether a claim that was ours has been revoked or taken over."""
        stored = self._read()
        return stored is None or stored.token not in (self.holder, "") or self._path(self._generation + 1).exists()

    def __enter__(self) -> None:
        """Hold a claim that `poll` gave as "ours". An exception leaves the work to another process."""

    def __exit__(self, error_type: type | None, *_: object) -> None:
        if self._own is None or os.getpid() != self._own.pid:  # A forked child is leaving its parent's block.
            return
        self._released.set()
        self._heart.join()
        if error_type:
            self._write(_GIVEN_UP)
        os.close(self._descriptor)
        for generation in () if error_type or self.is_lost() else range(self._generation + 1):
            with contextlib.suppress(OSError):
                self._path(generation).unlink()

    def _path(self, generation: int) -> Path:
        return self._folder / f"{self._name}.{generation}.claim"

    def _read(self) -> _Holder | None:
        try:
            _, host, pid, token, beats = self._path(self._generation).read_text().split()
            return _Holder(host, int(pid), token, int(beats))
        except FileNotFoundError:
            return None
        except (OSError, ValueError):  # If it is there, it goes stale unless it becomes readable.
            return _Holder("", 0, "", 0) if os.path.lexists(self._path(self._generation)) else None

    def _create(self) -> bool:
        own = _Holder(HOST, os.getpid(), secrets.token_hex(8), 0)
        with PendingFile(self._path(self._generation), durable=False) as file:
            file.write(own.encode(0))
            if not file.publish():
                return False
            self._own, self._descriptor = own, os.open(file.target, os.O_WRONLY)
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name=HEARTBEAT_THREAD, daemon=True)
        self._heart.start()
        return True

    def _beat(self) -> None:
        beats = 0
        while not self._released.wait(self._timeout / 10):
            beats += 1
            self._write(beats)

    def _write(self, beats: int) -> None:
        assert self._own
        with contextlib.suppress(OSError):
            os.pwrite(self._descriptor, self._own.encode(beats), 0)
            os.fsync(self._descriptor)  # Or NFS would keep it on this host.


def claim_names(folder: Path) -> set[str]:
    try:
        return {name.rsplit(".", 2)[0] for name in os.listdir(folder) if name.endswith(".claim")}
    except FileNotFoundError:
        return set()


def pause_seconds(waited: float) -> float:
    """Between polls: short at first, and longer in a long wait, to spare a shared file system."""
    return min(2.0, 0.005 + waited / 20)


def pause(waited: float) -> None:
    time.sleep(pause_seconds(waited))
