"""Find a model's file, on disk or on the Hugging Face Hub, and identify it by content."""

import contextlib
import re
from dataclasses import dataclass
from pathlib import Path

from riffle.errors import RefusedError
from riffle.storage.atomic import replace_file
from riffle.storage.cache_folder import cache_folder
from riffle.storage.identity import hash_file, hash_value

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".bin", ".ftz", ".json")
_QUICK_TO_HASH_BYTES = 64 << 20


@dataclass(frozen=True)
class ModelFile:
    path: Path
    checksum: str

    def describe(self) -> str:
        """The folder is left out, so that a model may move."""
        return f"{self.path.name} (checksum {self.checksum[:16]})"


def find_model(model: str, file: str | None, folder: Path) -> ModelFile:
    """`model` is a file, a folder that holds `file`, or a Hub id. Paths are relative to `folder`."""
    local = Path(model).expanduser()
    local = next((path for path in (folder / local, local) if path.exists()), folder / local)
    if local.is_file():
        path = local
    elif not local.is_dir() and (not _HUB_ID.fullmatch(model) or model.endswith(_FILE_SUFFIXES)):
        raise RefusedError(f"The model {local} does not exist. Give a file, a folder or a Hub id.")
    elif file is None:
        raise RefusedError(f"The model {model!r} is not a file. Give its path, or name the file in it with `file`.")
    else:
        path = local / file if local.is_dir() else _download(model, file)
    try:
        return ModelFile(path.absolute(), _checksum(path))
    except OSError as error:
        raise RefusedError(f"Cannot read the model {path} ({error.strerror}). Check the path.") from error


def _download(repository: str, file: str) -> Path:
    import huggingface_hub

    # A cached copy needs no network, and does not change under a job when the repository does.
    with contextlib.suppress(ValueError):
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file), str):
            return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file))
    except Exception as error:  # The Hub client raises many types, some from its HTTP library.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0].rstrip(".")
        raise RefusedError(
            f"The model {repository!r} is not a local path, and {file} could not be downloaded from it on the "
            f"Hugging Face Hub ({cause}). Check the name and the connection, run `hf auth login` if it is gated, "
            "or give the path of a local copy."
        ) from error


def _checksum(path: Path) -> str:
    status = path.stat()
    if status.st_size <= _QUICK_TO_HASH_BYTES:
        return hash_file(path)
    # Hashing gigabytes at each start would cost seconds. Unlike the mtime, the ctime cannot be set back.
    stamp = [str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_folder("checksums") / hash_value(stamp)
    with contextlib.suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", remembered := note.read_text()):
            return remembered
    checksum = hash_file(path)
    with contextlib.suppress(OSError):
        replace_file(note, checksum.encode(), durable=False)
    return checksum
