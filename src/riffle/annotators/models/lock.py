"""The lock file: a JSON object from Hub id to a pinned revision, or to a local copy."""

import codecs
import os
from pathlib import Path
from typing import Literal

import msgspec

from riffle.errors import RefusedError
from riffle.storage.atomic import replace_file

LOCK_VARIABLE = "PRETRAINING_MODEL_MANIFEST"

Kind = Literal["transformers", "tokenizer", "fasttext"]


class Pin(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    revision: str | None = None
    kind: Kind | None = None
    filename: str | None = None
    path: str | None = None
    """A local copy to use instead. In the file it may be relative to the file's folder."""


def selected_lock() -> Path | None:
    return Path(name).expanduser() if (name := os.environ.get(LOCK_VARIABLE)) else None


def read_lock(path: Path) -> dict[str, Pin]:
    try:
        entries = msgspec.json.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8), type=dict[str, msgspec.Raw])
    except (OSError, ValueError, msgspec.DecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise RefusedError(
            f"Cannot read the lock file {path} ({cause}). Write one with `riffle models pull`, "
            f"and name it in {LOCK_VARIABLE}."
        ) from error
    return {model: _pin(entry, f"{path}, the entry {model!r}") for model, entry in entries.items()}


def _pin(entry: msgspec.Raw, where: str) -> Pin:
    try:
        pin = msgspec.json.decode(entry, type=Pin)
    except msgspec.ValidationError as error:
        raise RefusedError(f"{where}: {error}. An entry takes {', '.join(Pin.__struct_fields__)}.") from error
    if not pin.revision and not pin.path:
        raise RefusedError(f'{where} pins nothing. Give it a "revision" or a "path".')
    return pin


def anchored(pin: Pin, lock: Path) -> Pin:
    """The pin, with a path that holds from any folder."""
    if not pin.path:
        return pin
    return msgspec.structs.replace(pin, path=str(lock.absolute().parent / Path(pin.path).expanduser()))


def selected_pins() -> dict[str, Pin]:
    lock = selected_lock()
    return {model: anchored(pin, lock) for model, pin in read_lock(lock).items()} if lock else {}


def write_lock(path: Path, pins: dict[str, Pin]) -> None:
    replace_file(path, msgspec.json.format(msgspec.json.encode(pins), indent=2) + b"\n")
