"""The folder of a stage's temporary files. With `--scratch` it is a link to a folder elsewhere."""

import contextlib
import shutil
from pathlib import Path

from riffle.engine.plan import BOOKKEEPING
from riffle.errors import RefusedError, RiffleError
from riffle.storage.identity import hash_value

SPILLS = f"{BOOKKEEPING}/spills"

_PREFIX = "riffle-spills-"


def place_spills(output: Path, scratch: Path | None) -> None:
    """Spills that lie in another place are deleted, and so are made again."""
    link = output / SPILLS
    target = scratch and scratch.resolve() / f"{_PREFIX}{hash_value(str(output.resolve()))[:16]}"
    if (link.readlink() if link.is_symlink() else None) != target:
        remove_spill_folder(output)
    if target:
        try:
            target.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(target)
        except OSError as error:
            raise RefusedError(f"Cannot use {scratch} as --scratch ({error.strerror}). Choose another.") from error


def require_spills_in_reach(output: Path) -> None:
    link = output / SPILLS
    if link.is_symlink() and not link.exists():
        raise RiffleError(f"This node does not see {link.readlink()}. --scratch must be shared by all nodes.")


def remove_spill_folder(output: Path) -> None:
    link = output / SPILLS
    if not link.is_symlink():
        shutil.rmtree(link, ignore_errors=True)
        return
    with contextlib.suppress(FileNotFoundError):
        if (target := link.readlink()).name.startswith(_PREFIX):
            shutil.rmtree(target, ignore_errors=True)
        link.unlink()
