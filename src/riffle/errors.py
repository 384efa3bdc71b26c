"""The errors that riffle raises, classed by what the caller should do."""


class RiffleError(Exception):
    """The run failed. Finished work is kept, so mend the cause and run it again."""


class RefusedError(RiffleError):
    """The request cannot work as given. Nothing was started."""


class DataError(RiffleError):
    """An input file cannot be used. `path` is that file."""

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


class DamagedSpillError(RiffleError):
    """A temporary file of riffle's own is damaged. The engine makes it again.

    `path` is that file, or None where the damage cannot be traced to one.
    """

    def __init__(self, message: str, path: str | None = None) -> None:
        super().__init__(message)
        self.path = path


def require_integer(option: str, value: object, *, minimum: int | None = None) -> None:
    """Refuse an option that is not a whole number, or is too small."""
    if isinstance(value, bool) or not isinstance(value, int):
        raise RefusedError(f"{option} must be a whole number, not {value!r}.")
    if minimum is not None and value < minimum:
        raise RefusedError(f"{option} must be at least {minimum}, not {value}.")
