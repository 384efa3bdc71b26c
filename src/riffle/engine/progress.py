"""Progress on stderr: a bar on a terminal, a line now and then in a log."""

import os
import sys
import time
from collections.abc import Callable

from riffle.errors import RiffleError

_BAR_SECONDS = 0.1
_LOG_SECONDS = 30.0
_CLEAR_LINE = "\r\x1b[K"
_BAR = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}B/{total_fmt}B, {rate_fmt}, {remaining} left"
_LOG = "{desc} {percentage:.0f}% of {total_fmt}B, {rate_fmt}, {remaining} left"


class Progress:
    """Follows a list of tasks, each with a size in bytes."""

    def __init__(
        self, title: str, sizes: list[int], *, shown: bool, watch: "Callable[[Progress], None] | None" = None
    ) -> None:
        """`watch` is called at each refresh, and at the end."""
        self.title, self._shown, self._watch = title, shown, watch or (lambda _: None)
        self._left = list(sizes)
        self.total, self.done, self.running, self.is_open = sum(sizes), 0, 0, True
        self.failures: dict[int, RiffleError] = {}
        self._on_terminal = shown and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._started = self._drawn = time.monotonic()

    def __enter__(self) -> "Progress":
        if self._on_terminal:
            self._draw()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.running, self.is_open = 0, False
        self._watch(self)
        if self._on_terminal:
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def advance(self, task: int, size: int) -> None:
        size = min(size, self._left[task])
        self._left[task] -= size
        self.done += size

    def finish(self, task: int) -> None:
        self.advance(task, self._left[task])

    def fail(self, task: int, error: RiffleError) -> None:
        self.failures[task] = error

    def say(self, message: str) -> None:
        """A line that stays, above the bar."""
        if self._shown:
            print(_CLEAR_LINE * self._on_terminal + message, file=sys.stderr, flush=True)

    def refresh(self) -> None:
        self._watch(self)
        if self._shown and time.monotonic() - self._drawn >= (_BAR_SECONDS if self._on_terminal else _LOG_SECONDS):
            self._draw()

    def _draw(self) -> None:
        # Only its formatting: a live tqdm bar starts a thread, which makes forking unsafe.
        from tqdm import tqdm

        self._drawn = time.monotonic()
        line = tqdm.format_meter(
            self.done,
            max(self.total, 1),
            self._drawn - self._started,
            ncols=min(os.get_terminal_size(sys.stderr.fileno()).columns or 80, 110) - 1 if self._on_terminal else None,
            prefix=self.title,
            ascii="utf" not in (sys.stderr.encoding or "").lower(),
            unit="B",
            unit_scale=True,
            bar_format=_BAR if self._on_terminal else _LOG,
        )
        print(_CLEAR_LINE + line if self._on_terminal else line + "\n", end="", file=sys.stderr, flush=True)
