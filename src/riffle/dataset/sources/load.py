"""Tell what kind of source was given, and open it."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from riffle.dataset.cache.entry import cache_root
from riffle.dataset.dataset import Dataset
from riffle.dataset.rows import Rows
from riffle.dataset.sources.files import file_parts
from riffle.dataset.sources.hub import folder_part, hub_part, is_saved_dataset
from riffle.dataset.sources.source import DatasetsSource, ListSource, PreparedSource
from riffle.dataset.sources.tokens import TokenSource, find_token_files
from riffle.engine.output import require_finished
from riffle.engine.plan import has_plan, load_plan
from riffle.errors import RefusedError
from riffle.formats.discovery import find_input, is_data_name
from riffle.formats.reading import STRICT, Reading, parse_reading
from riffle.formats.strays import open_input
from riffle.formats.token_files import is_token_file, token_file_for

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load(
    source: Any,
    *,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    encoding: str | None = None,
    max_record: int | str | None = None,
) -> Dataset:
    """Open a file, folder, glob, Hub id, list of dicts or `datasets.Dataset` for random access.

    The first load of a file reads it once, and ranks that start together divide that work. Token files are
    read in place, as rows of `input_ids`. The last four options are the stages' own, for JSON, CSV and Parquet files.
    """
    root = cache_root(cache_dir)
    reading = parse_reading(include=include, exclude=exclude, encoding=encoding, max_record=max_record)
    if isinstance(source, str | os.PathLike):
        return Dataset(_on_disk(source, split, subset, revision, reading, root))
    _refuse_reading(reading, f"a {type(source).__name__}")
    return Dataset(_in_memory(source, split, subset or revision, root))


def _on_disk(
    source: str | os.PathLike[str],
    split: str | None,
    subset: str | None,
    revision: str | None,
    reading: Reading,
    root: Path,
) -> Rows:
    name = os.fspath(source)
    path = Path(name).expanduser()
    tokens = _named_token_file(path)
    if not (path.exists() or tokens) and isinstance(source, str) and _HUB_ID.fullmatch(name) and not is_data_name(name):
        _refuse_reading(reading, "a dataset on the Hub")
        return PreparedSource(name, root, [hub_part(name, subset, split, revision, root)])
    if revision is not None:
        raise RefusedError(f"revision= is for a dataset on the Hub, but {name} is a path. Leave it out.")
    if path.is_dir() and not has_plan(path) and (split or subset or is_saved_dataset(path)):
        _refuse_reading(reading, "a folder that `datasets` reads")
        return PreparedSource(name, root, [folder_part(path, subset, split, root)])
    if subset is not None or split not in (None, "train"):
        raise RefusedError(f"{name} has no splits or subsets. Leave those out, and use select or holdout.")
    stage = plan.stage if path.is_dir() and (plan := load_plan(path)) else None
    if tokens or stage == "tokenize":
        _refuse_reading(reading, "token files")
        return TokenSource(name, root, find_token_files(tokens or path))
    if stage == "run":
        # Its other folders hold the same rows again.
        require_finished(find_input(path, allow_empty=True))
        path /= "shuffled"
    found = open_input(path if name else name, reading, allow_empty=True)
    if not found.files and any(is_token_file(found.root / other) for other in found.ignored):
        _refuse_reading(reading, "token files")
        return TokenSource(name, root, find_token_files(path))
    found = found if found.files else open_input(path, reading)  # This one refuses, and says what riffle reads.
    require_finished(found)
    if found.ignored:
        others = f"{len(found.ignored):,} of a type that riffle does not read, such as {found.ignored[0]}"
        warnings.warn(f"Of the files in {name}, passed over {others}.", stacklevel=3)
    return PreparedSource(name, root, file_parts(found.files, root))


def _refuse_reading(reading: Reading, source: str) -> None:
    if reading != STRICT:
        raise RefusedError(f"include, exclude, encoding and max_record do not apply to {source}. Leave them out.")


def _named_token_file(path: Path) -> Path | None:
    """`path` may be a file of ids, its index, or Megatron's prefix."""
    ids = None if path.is_dir() else token_file_for(path)
    return ids if ids and (path.exists() or ids.exists()) else None


def _in_memory(source: Any, split: str | None, other_option: str | None, root: Path) -> Rows:
    datasets = sys.modules.get("datasets")
    if datasets and isinstance(source, datasets.DatasetDict):
        if split not in source:
            raise RefusedError(f"This has the splits {', '.join(map(str, source))}. Choose one with split=.")
        source, split = source[split], None
    if split or other_option:
        raise RefusedError(f"split, subset and revision do not apply to a {type(source).__name__}. Leave them out.")
    if isinstance(source, list | tuple):
        return ListSource(source, root)
    if datasets and isinstance(source, datasets.Dataset):
        return DatasetsSource(source, root)
    raise RefusedError(
        f"Cannot load a {type(source).__name__}. Give a path, a glob, a Hub id, a list of dicts or a datasets.Dataset."
    )
