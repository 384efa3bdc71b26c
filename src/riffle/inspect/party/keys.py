"""Wait for Enter or `q`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator

_END_OF_INPUT = b"\x04"


@contextlib.contextmanager
def keyboard() -> Iterator[Callable[[], bool]]:
    """Gives a function that waits, and says whether to go on. On a terminal `q` needs no Enter."""
    if not sys.stdin.isatty() or sys.platform == "win32":
        yield _read_line
        return
    import termios
    import tty

    descriptor = sys.stdin.fileno()
    before = termios.tcgetattr(descriptor)
    try:
        tty.setcbreak(descriptor, termios.TCSANOW)
        yield lambda: _read_key(descriptor)
    finally:
        termios.tcsetattr(descriptor, termios.TCSAFLUSH, before)


def _read_line() -> bool:
    line = sys.stdin.readline()
    return bool(line) and line.strip().lower() not in ("q", "quit")


def _read_key(descriptor: int) -> bool:
    while (key := os.read(descriptor, 1)) not in (b"\n", b"\r"):
        if key in (b"q", b"Q", _END_OF_INPUT, b""):
            return False
    return True
