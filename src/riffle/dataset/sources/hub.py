"""Data that the `datasets` library finds: on the Hugging Face Hub, or in a folder laid out for it."""

import contextlib
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from riffle.dataset.cache.entry import Entry
from riffle.dataset.sources.files import stamp
from riffle.dataset.sources.prepared import Chunk, Part
from riffle.errors import CacheWarning, RefusedError, RiffleError, import_extra
from riffle.formats.python_rows import python_rows
from riffle.storage.atomic import remove_temporaries, temporary_path
from riffle.storage.identity import hash_value

_COMMIT = re.compile("[0-9a-f]{40}")
_ROWS_AT_ONCE = 1000


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    return (folder / "dataset_dict.json").exists() or all(
        (folder / f).exists() for f in ("state.json", "dataset_info.json")
    )


def hub_part(name: str, subset: str | None, split: str | None, revision: str | None, root: Path) -> Part:
    commit = revision if revision and _COMMIT.fullmatch(revision) else _resolve(name, revision, root)
    return _part(name, commit, subset, split, root, commit)


def folder_part(folder: Path, subset: str | None, split: str | None, root: Path) -> Part:
    walk = ((parent, name) for parent, _, names in os.walk(folder, followlinks=False) for name in names)
    paths = (Path(parent, name) for parent, name in walk)
    visible = (p for p in paths if p.exists() and not any(part.startswith(".") for part in p.relative_to(folder).parts))
    stamps = sorted(stamp(path) for path in visible if not path.resolve().is_relative_to(root.resolve()))
    return _part(str(folder.absolute()), hash_value(stamps), subset, split, root, None)


def _part(name: str, state: str, subset: str | None, split: str | None, root: Path, commit: str | None) -> Part:
    title = "/".join(filter(None, [name, subset])) + (f" ({split})" if split else "")
    entry = Entry(
        root, "source", title, {"dataset": name, "state": state, "subset": repr(subset), "split": repr(split)}
    )
    return Part(entry, "0.rows", partial(_read, name, subset, split, commit, entry.folder))


def _resolve(name: str, revision: str | None, root: Path) -> str:
    """The commit that a branch or tag stands at. Without the network, the one that it stood at last."""
    import huggingface_hub

    entry = Entry(root, "source", f"{name} (last commit)", {"dataset": name, "revision": revision or "main"})
    try:
        commit = str(huggingface_hub.HfApi().dataset_info(name, revision=revision, timeout=30).sha)
    except Exception as error:  # The Hub client raises many types, some from its HTTP library.
        with contextlib.suppress(OSError, ValueError):
            if _COMMIT.fullmatch(last := (entry.folder / "commit").read_text()):
                message = f"Cannot reach {name} on the Hub, so its commit {last} is used. Pin that with revision=."
                warnings.warn(message, CacheWarning, stacklevel=2)
                return last
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise RefusedError(
            f"{name!r} is not a local path, and could not be found on the Hugging Face Hub ({cause}). Check the "
            "name and the connection, and run `hf auth login` if it is gated."
        ) from error
    entry.note_use()
    entry.store("commit", lambda file: file.write(commit.encode()), replace=True)
    return commit


def _read(name: str, subset: str | None, split: str | None, commit: str | None, folder: Path) -> Iterator[Chunk]:
    datasets = import_extra("datasets", "datasets", f"Loading {name}")
    with _private_folder(folder) as private:
        try:
            if commit is None and is_saved_dataset(Path(name)):
                loaded = datasets.load_from_disk(name)
            else:
                loaded = datasets.load_dataset(name, subset, split=split, revision=commit, cache_dir=str(private))
        except Exception as error:
            if isinstance(error, OSError) and error.errno:
                raise  # Perhaps a full cache, for which there is another way.
            raise RiffleError(f"`datasets` could not load {name}: {error.__cause__ or error}") from error
        for table in _choose_split(loaded, name, split).with_format("arrow").iter(_ROWS_AT_ONCE):
            yield from (Chunk.copy_of(python_rows(batch)) for batch in table.to_batches())


def _choose_split(loaded: Any, name: str, split: str | None) -> Any:
    if not isinstance(loaded, dict):
        return loaded
    split = split or (next(iter(loaded)) if len(loaded) == 1 else None)
    if split not in loaded:
        raise RefusedError(f"{name} has the splits {', '.join(map(str, loaded))}. Choose one with split=.")
    return loaded[split]


@contextlib.contextmanager
def _private_folder(beside: Path) -> Iterator[Path]:
    """`datasets` builds here, where no other process writes, so it does not matter whether its locks work."""
    try:
        remove_temporaries(beside.glob(".*"))
        private = temporary_path(beside)
        private.mkdir()
    except OSError:
        private = Path(tempfile.mkdtemp(prefix="riffle-"))
    try:
        yield private
    finally:
        shutil.rmtree(private, ignore_errors=True)
