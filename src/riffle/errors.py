"""The errors that riffle raises, classed by what the caller should do."""

import contextlib
import errno
import os
from collections.abc import Collection, Iterator
from importlib import import_module
from numbers import Integral
from types import ModuleType

_OF_THE_PATH = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL),
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENXIO, errno.EOPNOTSUPP, errno.ENOSYS, None),
}


class RiffleError(Exception):
    """The run failed. Finished work is kept, so mend the cause and run it again."""


class RefusedError(RiffleError):
    """The request cannot work as given. Nothing was started."""


class DataError(RiffleError):
    """An input file cannot be used. `path` is that file."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path
        self.paths = [path]
        """Where the message joins the errors of several files: all of them."""


class VanishedError(RiffleError):
    """A file went while it was in use, as when a twin of this job has finished and tidied up. Planning again may do."""


class DamagedSpillError(VanishedError):
    """A temporary file of riffle's own is damaged. The engine makes it again.

    `path` is that file, or None where the damage cannot be traced to one.
    """

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class StoreError(OSError):
    """An object store has refused or failed. `strerror` has the cause and the remedy."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}" if self.filename else str(self.strerror)


class CacheWarning(UserWarning):
    """The cache cannot be used as it should. That costs time, and changes no row."""


def is_of_the_machine(error: BaseException | None) -> bool:
    """Whether a disk, a network or the system has failed. That says nothing of a path, or of what it holds."""
    return isinstance(error, OSError) and error.errno not in _OF_THE_PATH


def explain_os_error(error: OSError, work: str | None = None) -> RiffleError:
    if isinstance(error, StoreError):
        return (RefusedError if error.errno in (errno.EACCES, errno.ENXIO) else RiffleError)(str(error))
    place = error.filename or "the output"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RiffleError(
            f"The disk is full, or its quota is used up (writing {place}). Free some space, or move the shuffle's "
            "temporary files with --scratch; then run again to continue."
        )
    kind = VanishedError if error.errno == errno.ENOENT else RiffleError
    return kind(f"Failed on {work or place}: {error}. Mend that, then run again.")


@contextlib.contextmanager
def explaining_os_errors() -> Iterator[None]:
    """Around each public command. What the machine has caused is no refusal, as the same request may work next time."""
    try:
        yield
    except OSError as error:
        raise explain_os_error(error) from error
    except RefusedError as refusal:
        cause = refusal.__cause__
        while isinstance(cause, RefusedError):
            cause = cause.__cause__
        if is_of_the_machine(cause):
            raise RiffleError(str(refusal)) from cause
        raise


def import_extra(module: str, extra: str, needed_for: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise RefusedError(
            f"{needed_for} needs `{module}`. Run `pip install {module}`, or install riffle with the extra [{extra}]."
        ) from error


def seconds_in(variable: str, default: float) -> float:
    """What that environment variable says."""
    setting = os.environ.get(variable) or default
    with contextlib.suppress(ValueError):
        if float(setting) > 0:
            return float(setting)
    raise RefusedError(f"{variable} must be a number of seconds above 0, not {setting!r}.")


def as_integer(option: str, value: object, *, minimum: int | None = None) -> int:
    """Refuse an option that is not a whole number, or is too small. One of numpy's becomes an `int`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise RefusedError(f"{option} must be a whole number, not {value!r}.")
    if minimum is not None and int(value) < minimum:
        raise RefusedError(f"{option} must be at least {minimum}, not {value}.")
    return int(value)


def require_choice(option: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        listed = " or ".join(choices) if len(choices) == 2 else f"one of {', '.join(choices)}"
        raise RefusedError(f"{option} must be {listed}, not {value!r}.")
