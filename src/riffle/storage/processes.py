"""Tell whether the process that left a file behind has died."""

import contextlib
import os
import socket
from pathlib import Path

import xxhash

from riffle.storage.heartbeat import process_status


def _host() -> str:
    """Process ids mean something only within one boot of one machine, and one container."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return xxhash.xxh32_hexdigest(" ".join(parts).encode())


HOST = _host()


def start_ticks(pid: int) -> int:
    """When the process began, in clock ticks since the boot. 0 where the system does not tell."""
    status = process_status(pid)
    return int(status[19]) if len(status) > 19 else 0


def has_died(host: str, pid: int, started: int = 0) -> bool:
    """False for a process on another host, of which nothing is known. `started` tells it from a later one."""
    if host != HOST:
        return False
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return True
    except PermissionError:
        pass
    # It may be dead and not yet waited for.
    return process_status(pid)[:1] == [b"Z"] or (started != 0 and start_ticks(pid) not in (0, started))
