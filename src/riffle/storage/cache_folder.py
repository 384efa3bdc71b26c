"""Where riffle keeps what it can make again: prepared models, compiled kernels and mapped rows."""

import os
import tempfile
from pathlib import Path

import platformdirs

from riffle.errors import RefusedError


def preferred_cache() -> Path:
    return Path(os.environ.get("RIFFLE_CACHE") or platformdirs.user_cache_dir("riffle")).expanduser()


def cache_folder(*parts: str) -> Path:
    """A writable folder under RIFFLE_CACHE or the user's cache, else under the temporary folder."""
    preferred = preferred_cache().joinpath(*parts)
    if _can_write(preferred):
        return preferred.absolute()
    # Compute nodes often mount the home folder read-only.
    private = Path(tempfile.gettempdir(), f"riffle-{os.getuid()}")
    if _can_write(private, mode=0o700) and private.lstat().st_uid == os.getuid():
        fallback = private.joinpath(*parts)
        if _can_write(fallback):
            return fallback
    raise RefusedError(f"Cannot write to the cache folder {preferred}. Set RIFFLE_CACHE to a writable one.")


def _can_write(folder: Path, mode: int = 0o777) -> bool:
    try:
        folder.mkdir(mode=mode, parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
