"""What other tools say through a folder's layout: Hive's columns, a crawl's twins, and `save_to_disk`'s files."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from urllib.parse import unquote

from riffle.errors import DataError, RefusedError
from riffle.storage.places import Place

Partition = tuple[tuple[str, str | int | None], ...]
"""Columns that have one value in all rows of a file."""

_KEY_AND_VALUE = re.compile(r"(?:^|(?<=/))([^\W\d][^/=]*)=([^/]*)(?=/)")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_CRAWL_FILE = re.compile(r"(.*?)([^/]+?)\.(warc|(?:warc\.)?wet)(?:\.(?:gz|gzip|zst|zstd|bz2|xz))?", re.IGNORECASE)
_KIND_OF_CRAWL = re.compile(r"(?<![a-z])(warc|wet)s?(?![a-z])/?", re.IGNORECASE)
_NULL = "__HIVE_DEFAULT_PARTITION__"


def hive_partitions(names: Sequence[str]) -> list[Partition]:
    """A column holds integers if all its values are plainly such, so `month=01` stays a string."""
    found = [{unquote(key): unquote(value) for key, value in _KEY_AND_VALUE.findall(name)} for name in names]
    of_text = {key for one in found for key, value in one.items() if value != _NULL and not _INTEGER.fullmatch(value)}
    return [
        tuple((key, None if value == _NULL else value if key in of_text else int(value)) for key, value in one.items())
        for one in found
    ]


def require_pages_once(names: Iterable[str], where: object) -> None:
    """A WET file holds the pages of its WARC file with other texts, so neither is the one to read.

    A crawl keeps them in two folders. Whoever puts them side by side may want both texts.
    """
    seen, side_by_side = dict[str, re.Match[str]](), ""
    for own in filter(None, (_CRAWL_FILE.fullmatch(name) for name in names if ".w" in name.lower())):
        # Common Crawl's names are unique, wherever they were put.
        folder = "" if own[2].startswith("CC-") else _KIND_OF_CRAWL.sub("", own[1])
        first = seen.setdefault(folder + own[2], own)
        if (first[3].lower() == "warc") != (own[3].lower() == "warc"):
            problem = (
                f"{where}: {first[0]} and {own[0]} hold the same pages, so each comes twice. Pass "
                "--include '*.wet*' for the crawl's own text, or --exclude '*.wet*' to extract it from the HTML."
            )
            if first[1] != own[1]:
                raise RefusedError(problem)
            side_by_side = side_by_side or problem
    if side_by_side:
        warnings.warn(side_by_side, stacklevel=2)


def is_saved_dataset(names: Sequence[str]) -> bool:
    return "state.json" in names and "dataset_info.json" in names


def saved_files(folder: Place) -> list[Place]:
    """Its other Arrow files are caches of maps."""
    return read_json(folder / "state.json", lambda state: [folder / f["filename"] for f in state["_data_files"]])


def read_json(path: Place, take: Callable[[Any], Any]) -> Any:
    try:
        return take(json.loads(path.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{path}: is not as `datasets` writes it ({error!r}). Save it again.", str(path)) from error
