"""Tell what kind of source was given, and open it."""

import os
import re
import sys
import warnings
from pathlib import Path
from typing import Any

from riffle.dataset.cache.entry import cache_root
from riffle.dataset.dataset import Dataset
from riffle.dataset.rows import Rows
from riffle.dataset.sources.files import file_parts
from riffle.dataset.sources.hub import folder_part, hub_part, is_saved_dataset
from riffle.dataset.sources.prepared import Part
from riffle.dataset.sources.source import DatasetsSource, ListSource, PreparedSource
from riffle.engine.output import require_finished
from riffle.engine.plan import has_plan, load_plan
from riffle.errors import RefusedError
from riffle.formats.discovery import find_input, is_data_name
from riffle.formats.strays import open_input

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def load(
    source: Any,
    *,
    split: str | None = None,
    subset: str | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Dataset:
    """Open a file, folder, glob, Hub id, list of dicts or `datasets.Dataset` for random access.

    The first load of a file reads it once, and ranks that start together divide that work.
    """
    root = cache_root(cache_dir)
    if isinstance(source, str | os.PathLike):
        return Dataset(PreparedSource(os.fspath(source), root, _parts(source, split, subset, revision, root)))
    return Dataset(_in_memory(source, split, subset or revision, root))


def _parts(
    source: str | os.PathLike[str], split: str | None, subset: str | None, revision: str | None, root: Path
) -> list[Part]:
    name = os.fspath(source)
    path = Path(name).expanduser()
    if not path.exists() and isinstance(source, str) and _HUB_ID.fullmatch(name) and not is_data_name(name):
        return [hub_part(name, subset, split, revision, root)]
    if revision is not None:
        raise RefusedError(f"revision= is for a dataset on the Hub, but {name} is a path. Leave it out.")
    if path.is_dir() and not has_plan(path) and (split or subset or is_saved_dataset(path)):
        return [folder_part(path, subset, split, root)]
    if subset is not None or split not in (None, "train"):
        raise RefusedError(f"{name} has no splits or subsets. Leave those out, and use select or holdout.")
    if path.is_dir() and (plan := load_plan(path)) and plan.stage == "run":
        # Its other folders hold the same rows again.
        require_finished(find_input(path, allow_empty=True))
        path /= "shuffled"
    found = open_input(path if name else name)
    require_finished(found)
    if found.ignored:
        others = f"{len(found.ignored):,} of a type that riffle does not read, such as {found.ignored[0]}"
        warnings.warn(f"Of the files in {name}, passed over {others}.", stacklevel=3)
    return file_parts(found.files, root)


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
