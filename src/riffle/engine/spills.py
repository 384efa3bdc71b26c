"""A stage's temporary files. With `--scratch` their folder is a link to one elsewhere.

Most are not synced, so all that is read of them is checked. All but token files end in a footer: JSON, its size, its
checksum, and eight bytes that name the kind of file.
"""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from riffle.engine.records import BOOKKEEPING, SPILLS
from riffle.errors import DamagedSpillError, RefusedError, RiffleError, is_of_the_machine
from riffle.storage.atomic import replace_file
from riffle.storage.folders import remove_tree
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, local_side
from riffle.storage.remote.paths import RemotePath
from riffle.storage.sealed import footer_before, sealed_footer

_LAST_USED = f"{BOOKKEEPING}/scratch"
_PREFIX = "riffle-spills-"


def place_spills(output: Place, scratch: Path | None) -> None:
    """Spills that lie in another place are deleted, and so are made again."""
    if isinstance(output, RemotePath):
        _claim_local_side(output)
        return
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
            if is_of_the_machine(error):
                raise
            raise RefusedError(f"Cannot use {scratch} as --scratch ({error.strerror}). Choose another.") from error


def _claim_local_side(output: RemotePath) -> None:
    """Once a run has used another folder, the records no longer describe the spills in this one."""
    mark, own = output / _LAST_USED, local_side(output) / SPILLS / "mark"
    with contextlib.suppress(FileNotFoundError):
        if mark.read_bytes() == own.read_bytes():
            return
    remove_tree(own.parent)
    replace_file(own, token := secrets.token_hex(16).encode())
    replace_file(mark, token)


def require_spills_in_reach(output: Place) -> None:
    link = local_side(output) / SPILLS
    if link.is_symlink() and not link.exists():
        raise RiffleError(f"This node does not see {link.readlink()}. --scratch must be shared by all nodes.")


def remove_spill_folder(output: Place) -> None:
    if isinstance(output, RemotePath):
        (output / _LAST_USED).unlink(missing_ok=True)
        remove_tree(output / SPILLS)  # An unfinished output that was copied from a disk brings its own.
    link = local_side(output) / SPILLS
    if not link.is_symlink():
        remove_tree(link)
        return
    with contextlib.suppress(FileNotFoundError):
        if (target := link.readlink()).name.startswith(_PREFIX):
            remove_tree(target)
        link.unlink()


def footer(content: Any, magic: bytes) -> bytes:
    return sealed_footer(json.dumps(content).encode()) + magic


def read_footer(path: Path, magic: bytes) -> Any:
    with open_spill(path) as file:
        return footer_in(file, magic)


def footer_in(file: BinaryIO, magic: bytes) -> Any:
    def read(offset: int, size: int) -> bytes:
        return read_into(file, offset, bytearray(size))

    end = file.seek(0, os.SEEK_END) - len(magic)
    if read(end, len(magic)) != magic or (text := footer_before(end, read)) is None:
        raise EOFError
    return json.loads(text)


@contextlib.contextmanager
def open_spill(path: Path) -> Iterator[BinaryIO]:
    with reading_spill(path), open(path, "rb", buffering=0) as file:
        yield file


@contextlib.contextmanager
def reading_spill(path: Path) -> Iterator[None]:
    """Within it, EOFError stands for any damage."""
    try:
        yield
    except (FileNotFoundError, EOFError):
        raise DamagedSpillError(
            f"The temporary file {path} is missing or damaged. Check the disk.", str(path)
        ) from None


def read_into(file: BinaryIO, offset: int, buffer: Any) -> Any:
    if offset < 0:
        raise EOFError
    file.seek(offset)
    left = memoryview(buffer)
    left = left.cast("B") if left.nbytes else left
    while len(left):
        if not (size := file.readinto(left)):  # type: ignore[attr-defined]
            raise EOFError
        left = left[size:]
    return buffer
