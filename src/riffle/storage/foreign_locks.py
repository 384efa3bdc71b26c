"""Libraries that take file locks, on file systems that have none."""

import contextlib
import errno
import fcntl
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def locks_that_may_fail() -> Iterator[None]:
    """For a library that works in a folder of this process's own. It would stop where a mount refuses locks."""
    lock = fcntl.flock

    def try_to_lock(*arguments: Any) -> None:
        try:
            lock(*arguments)
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise

    fcntl.flock = try_to_lock
    try:
        yield
    finally:
        fcntl.flock = lock
