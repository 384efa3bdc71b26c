"""A stage's temporary files. With `--scratch` their folder is a link to one elsewhere.

Most are not synced, so all that is read of them is checked. All but token files end in a footer: JSON, its size, its
checksum, and eight bytes that name the kind of file.
"""

import contextlib
import json
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_64_intdigest

from riffle.engine.plan import BOOKKEEPING
from riffle.errors import DamagedSpillError, RefusedError, RiffleError
from riffle.storage.identity import hash_value

SPILLS = f"{BOOKKEEPING}/spills"

_PREFIX = "riffle-spills-"
_TRAILER = struct.Struct("<2Q8s")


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


def footer(content: Any, magic: bytes) -> bytes:
    text = json.dumps(content).encode()
    return text + _TRAILER.pack(len(text), xxh3_64_intdigest(text), magic)


def read_footer(path: Path, magic: bytes) -> Any:
    with open_spill(path) as file:
        return footer_in(file, magic)


def footer_in(file: BinaryIO, magic: bytes) -> Any:
    end = file.seek(0, os.SEEK_END) - _TRAILER.size
    size, checksum, found = _TRAILER.unpack(read_into(file, end, bytearray(_TRAILER.size)))
    if (
        found != magic
        or size > end
        or xxh3_64_intdigest(text := read_into(file, end - size, bytearray(size))) != checksum
    ):
        raise EOFError
    return json.loads(text)


@contextlib.contextmanager
def open_spill(path: Path) -> Iterator[BinaryIO]:
    """Within it, EOFError stands for any damage."""
    try:
        with open(path, "rb", buffering=0) as file:
            yield file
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
