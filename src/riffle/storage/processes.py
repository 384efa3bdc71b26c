"""Tell whether the process that left a file behind has died."""

import contextlib
import os
import socket
from pathlib import Path

import xxhash


def _host() -> str:
    """Process ids mean something only within one boot of one machine, and one container."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return xxhash.xxh32_hexdigest(" ".join(parts).encode())


HOST = _host()


def has_died(host: str, pid: int) -> bool:
    """False for a process on another host, of which nothing is known."""
    if host != HOST:
        return False
    try:
        os.kill(pid, 0)
    except (ProcessLookupError, OverflowError):
        return True
    except PermissionError:
        pass
    with contextlib.suppress(OSError, IndexError):  # It may be dead and not yet waited for.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"Z"
    return False
