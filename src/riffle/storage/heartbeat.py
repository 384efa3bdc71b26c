"""Keep a claim's counter moving from a process of its own, since a thread stops while its holder keeps the GIL.

It is run by its path, with no other module of riffle's, so that it starts in milliseconds:

    python heartbeat.py DESCRIPTOR OFFSET SECONDS HOLDER
"""

import contextlib
import os
import signal
import sys
import time

COUNTER_WIDTH = 12


def write_counter(descriptor: int, offset: int, count: int) -> None:
    with contextlib.suppress(OSError):
        os.pwrite(descriptor, f"{count:<{COUNTER_WIDTH}}".encode(), offset)
        os.fsync(descriptor)  # Or NFS would keep it on this host.


def process_status(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat from the state on, or none where that cannot be read."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _beat(descriptor: int, offset: int, seconds: float, holder: int) -> None:
    # Signals for the whole job are the holder's to handle.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    count = 0
    while os.getppid() == holder:
        if process_status(holder)[:1] != [b"T"]:  # A holder that was stopped must not hold up the other hosts.
            count += 1
            write_counter(descriptor, offset, count)
        time.sleep(seconds)


if __name__ == "__main__":
    _beat(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))
