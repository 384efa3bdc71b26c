"""`riffle cache`: list, explain, compact and prune. Each is safe while jobs use the cache."""

import contextlib
import os
import re
import secrets
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from riffle.dataset.cache.entry import (
    DESCRIPTION,
    KEY_SHOWN,
    KINDS,
    Parts,
    cache_root,
    entries_folder,
    read_description,
)
from riffle.dataset.cache.frames import ENTRY_BYTES, index_entry
from riffle.dataset.cache.store import StoredRows
from riffle.engine.summary import Summary
from riffle.errors import RefusedError
from riffle.storage.atomic import remove_temporaries, temporary_path
from riffle.storage.processes import HOST, has_died

_ENTRY_NAME = re.compile(rf"(?P<kind>{'|'.join(KINDS)})-(?P<key>[0-9a-f]{{32}})")
_LOG_NAME = re.compile(r"[0-9a-f]+-(?P<host>[0-9a-f]{8})-(?P<pid>\d+)-[0-9a-f]+\.index")
_PRUNED_PREFIX = ".pruned-"
# Nothing tells whether a process on another host lives. Taking its log too early costs it a few rows.
_QUIET_SECONDS = 600
_ROWS_AT_ONCE = 4096

_CacheDir = str | os.PathLike[str] | None


@dataclass(frozen=True)
class _Found:
    folder: Path
    kind: str
    key: str
    title: str
    parts: Parts
    rows: int | None
    last_used: float

    def describe(self) -> dict[str, Any]:
        files = _files(self.folder)
        return {
            "key": self.key[:KEY_SHOWN],
            "kind": self.kind,
            "title": self.title,
            "rows": self.rows,
            "rows_cached": None if self.rows is None else int(StoredRows(self.folder, self.rows).present().sum()),
            "files": len(files),
            "bytes": sum(status.st_size for status in files),
            "last_used": datetime.fromtimestamp(self.last_used).astimezone().isoformat(timespec="seconds"),
        }


def _files(folder: Path) -> list[os.stat_result]:
    statuses = []
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                statuses.append(os.lstat(os.path.join(parent, name)))
    return statuses


def _find(root: Path, keys: Sequence[str] = ()) -> list[_Found]:
    """The entries, or those whose keys begin with `keys`, with the last used first."""
    found = []
    for folder in entries_folder(root).glob("*"):
        name, description = _ENTRY_NAME.fullmatch(folder.name), read_description(folder) or {}
        with contextlib.suppress(OSError):
            used = (folder / DESCRIPTION if description else folder).stat().st_mtime
            rows = description.get("rows") if type(description.get("rows")) is int else None
            if name:
                title, parts = str(description.get("title", "(no description)")), description.get("parts", {})
                found.append(_Found(folder, name["kind"], name["key"], title, parts, rows, used))
    for key in keys:
        if (matches := sum(entry.key.startswith(key) for entry in found)) != 1:
            raise RefusedError(f"{matches or 'No'} entries in {root} match the key {key!r}. See `riffle cache list`.")
    chosen = [entry for entry in found if not keys or entry.key.startswith(tuple(keys))]
    return sorted(chosen, key=lambda entry: -entry.last_used)


def list_entries(*, cache_dir: _CacheDir = None) -> Summary:
    root = cache_root(cache_dir)
    return Summary(stage="cache list", cache_dir=str(root), entries=[entry.describe() for entry in _find(root)])


def why(keys: Sequence[str] = (), *, cache_dir: _CacheDir = None) -> Summary:
    """How an entry's key differs from another's: by default the last used, and the one most like it."""
    root = cache_root(cache_dir)
    if len(keys) > 2:
        raise RefusedError("Give at most two keys: the entry to explain, and the one to compare it with.")
    computed = [entry for entry in _find(root) if entry.kind != "source"]
    if not keys and not computed:
        raise RefusedError(f"The cache in {root} has no map or filter yet. Is --cache-dir the one that the job uses?")
    entry, *named = [_find(root, [key])[0] for key in keys] or computed[:1]
    others = named or [other for other in computed if other.kind == entry.kind and other.key != entry.key]
    other = min(others, key=lambda other: len(_differences(other.parts, entry.parts)), default=None)
    return Summary(
        stage="cache why",
        entry=entry.describe(),
        compared_with=other and other.describe(),
        differences=_differences(other.parts, entry.parts) if other else [],
    )


def _differences(old: Parts, new: Parts) -> list[dict[str, str | None]]:
    names = (name for name in {**new, **old} if old.get(name) != new.get(name))
    return [{"part": name, "was": old.get(name), "now": new.get(name)} for name in names]


def compact(keys: Sequence[str] = (), *, cache_dir: _CacheDir = None) -> Summary:
    """Merge each map's logs into one file. Those of live processes are left alone."""
    root, merged, entries = cache_root(cache_dir), 0, []
    for entry in _find(root, keys):
        remove_temporaries(entry.folder.glob(".*"))
        with contextlib.suppress(FileNotFoundError):  # Pruned meanwhile.
            if entry.rows and (files := _compact(entry.folder, entry.rows)):
                merged += files
                entries.append(entry.describe())
    return Summary(stage="cache compact", cache_dir=str(root), files_merged=merged, entries=entries)


def _compact(folder: Path, rows: int) -> int:
    logs, packs = list(filter(_is_closed, folder.glob("*.index"))), list(folder.glob("*.pack"))
    if not logs and len(packs) < 2:
        return 0
    stored = StoredRows(folder, rows)
    stored.refresh()
    temporary = temporary_path(folder)
    try:
        _write_pack(temporary, stored)
        os.rename(temporary, folder / f"{secrets.token_hex(8)}.pack")
    finally:
        temporary.unlink(missing_ok=True)
    old = [*packs, *logs, *(log.with_suffix(".data") for log in logs)]
    for path in old:
        path.unlink(missing_ok=True)
    return len(old)


def _write_pack(path: Path, stored: StoredRows) -> None:
    present = stored.present().nonzero()[0]
    with open(path, "xb") as file:
        end = file.truncate(stored.rows * ENTRY_BYTES)
        for first in range(0, len(present), _ROWS_AT_ONCE):
            frames = {
                row: frame for row in present[first : first + _ROWS_AT_ONCE].tolist() if (frame := stored.get(row))
            }
            file.seek(end)
            file.write(b"".join(frames.values()))
            previous = -2
            for row, frame in frames.items():
                if row != previous + 1:  # The blank entries between stay a hole in the file.
                    file.seek(row * ENTRY_BYTES)
                file.write(index_entry(row, end, frame, stored.salt))
                previous, end = row, end + len(frame)
        file.flush()
        os.fsync(file.fileno())


def _is_closed(log: Path) -> bool:
    name = _LOG_NAME.fullmatch(log.name)
    if name and name["host"] == HOST:
        return has_died(HOST, int(name["pid"]))
    return time.time() - log.stat().st_mtime > _QUIET_SECONDS


def prune(
    keys: Sequence[str] = (),
    *,
    older_than: float | None = None,
    all: bool = False,
    dry_run: bool = False,
    cache_dir: _CacheDir = None,
) -> Summary:
    """Delete the named entries, or all, or else those unused for `older_than` days (30)."""
    root = cache_root(cache_dir)
    days = older_than if older_than is not None else 0 if keys or all else 30
    removed = []
    for entry in _find(root, keys):
        # A job that is still writing counts as using it.
        used = max([entry.last_used, *(status.st_mtime for status in _files(entry.folder))])
        if days == 0 or time.time() - used > days * 86_400:
            removed.append(entry.describe())
            if not dry_run:
                # In one step, so that a running job sees the entry whole or not at all.
                with contextlib.suppress(FileNotFoundError):
                    entry.folder.rename(entry.folder.with_name(_PRUNED_PREFIX + secrets.token_hex(8)))
    for folder in () if dry_run else entries_folder(root).glob(f"{_PRUNED_PREFIX}*"):
        shutil.rmtree(folder, ignore_errors=True)
    return Summary(stage="cache prune", cache_dir=str(root), dry_run=dry_run, entries=removed)
