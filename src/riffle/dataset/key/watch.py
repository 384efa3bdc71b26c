"""Notice when something in a function's key is changed from outside, after the key was taken."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator

from riffle.dataset.cache.entry import Parts
from riffle.errors import CacheWarning, RefusedError

# Enough for a look at a first row, then a change of settings, then training. Each check hashes it all again.
_CALLS_WATCHED, _CALLS_IF_SLOW = 4, 2
_SECONDS_ALLOWED = 0.2


class Watch:
    """What the function changes itself, such as a memo or a counter, is its own affair."""

    def __init__(self, name: str, parts: Parts, take_parts: Callable[[], Parts]) -> None:
        self._name, self._last, self._take_parts = name, parts, take_parts
        self.own: set[str] = set()
        self._calls, self._seconds = 0, 0.0
        self.saw_change = False

    @property
    def is_active(self) -> bool:
        calls = _CALLS_WATCHED if self._seconds < _SECONDS_ALLOWED else _CALLS_IF_SLOW
        return self._calls < calls and not self.saw_change

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        from_outside = self._changes()
        try:
            yield
        finally:
            self._calls += 1
            self.own.update(self._changes())
            self._judge(from_outside)

    def check(self) -> None:
        """Between calls."""
        if self.is_active:
            self._judge(self._changes())

    def _changes(self) -> list[str]:
        """Since the last look."""
        started, before = time.monotonic(), self._last
        with contextlib.suppress(RefusedError):
            self._last = self._take_parts()
        self._seconds += time.monotonic() - started
        return [name for name, part in before.items() if self._last.get(name) != part]

    def _judge(self, from_outside: list[str]) -> None:
        if changed := [name for name in from_outside if name not in self.own]:
            self.saw_change = True
            warnings.warn(
                f"{changed[-1]} changed after {self._name} was given to map or filter, so its results will not be "
                "cached. Finish setting things up before that call.",
                CacheWarning,
                stacklevel=2,
            )
