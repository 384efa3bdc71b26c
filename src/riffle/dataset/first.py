"""Let one process run a block first, for other people's code that races."""

import contextlib
import os
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

from riffle.errors import CacheWarning
from riffle.storage.claims import ExclusiveClaim, pause
from riffle.storage.identity import hash_value

_inside = threading.local()


@contextlib.contextmanager
def main_process_first(cache_dir: str | os.PathLike[str], *, key: str = "default") -> Iterator[None]:
    """Whoever gets the claim on this folder and key runs the block; those who waited then run it together.

    If the holder dies or raises, one of the others takes over. So does one on another host, if the holder gives no
    sign of life for RIFFLE_CLAIM_TIMEOUT seconds; a holder that was displaced so raises when it leaves the block.
    """
    folder, name = Path(cache_dir).expanduser().resolve(), f".riffle-{hash_value(str(key))[:16]}"
    entered: set[tuple[Path, str]] = vars(_inside).setdefault("blocks", set())
    with contextlib.ExitStack() as stack:
        if (folder, name) not in entered:
            if claim := _wait_for_turn(folder, name):
                stack.enter_context(claim)
            entered.add((folder, name))
            stack.callback(entered.discard, (folder, name))
        yield


def _wait_for_turn(folder: Path, name: str) -> ExclusiveClaim | None:
    claim, started = ExclusiveClaim(folder, name), time.monotonic()
    try:
        while (state := claim.poll()) == "held":
            pause(time.monotonic() - started)
    except OSError as error:
        message = f"Cannot write to {folder} ({error.strerror}), so this process does not wait for the others."
        warnings.warn(message, CacheWarning, stacklevel=4)
        return None
    return claim if state == "ours" else None
