"""Read a profile: a TOML file that lists annotators."""

import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from riffle.annotators.base import Annotator
from riffle.annotators.entries import KINDS, Entry, TokensEntry
from riffle.annotators.lite import model as lite_model
from riffle.annotators.thresholds import Thresholds, checked_thresholds
from riffle.errors import RefusedError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_BUILT_IN = Path(__file__).with_name("profiles")


def load_profile(profile: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None) -> tuple[Annotator, ...]:
    """The annotators of a built-in profile or a file, with every model found and checked."""
    return tuple(entry.prepare(folder) for entry, folder in read_profile(profile, tokenizer))


def read_profile(profile: str | os.PathLike[str], tokenizer: str | os.PathLike[str] | None) -> list[tuple[Entry, Path]]:
    """Each entry, with the folder that its paths start from."""
    path = _locate(os.fspath(profile))
    entries = [(entry, path.parent) for entry in _read_entries(path)]
    if tokenizer is not None:
        name = os.fspath(tokenizer)
        entries.append((TokensEntry(column=f"{_short_name(name)}_token_count", model=name), Path()))
    for column, times in Counter(entry.column for entry, _ in entries).items():
        if times > 1:
            sources = f"{path} and --tokenizer" if tokenizer and column == entries[-1][0].column else path
            raise RefusedError(f"Two annotators in {sources} write the column {column!r}. Give each its own.")
    return entries


def built_in_thresholds() -> dict[str, Thresholds]:
    """The cuts of the quality scores that riffle knows by name."""
    return {
        **{entry.column: entry.thresholds for entry in _read_entries(_locate("full")) if entry.thresholds},
        "lite_edu_score": lite_model.load_thresholds("lite-v1"),
    }


def _locate(profile: str) -> Path:
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    if profile not in built_in and not os.path.isfile(profile):
        raise RefusedError(f"There is no profile {profile!r}. Give {', '.join(built_in)} or the path of a TOML file.")
    return built_in.get(profile, Path(profile))


def _read_entries(path: Path) -> list[Entry]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise RefusedError(f"Cannot read the profile {path}: {error}. It must be TOML, in UTF-8.") from error
    tables = document.pop("annotator", None)
    if document or not tables or not isinstance(tables, list):
        found = f", but it has {next(iter(document))!r}" if document else ""
        raise RefusedError(f"The profile {path} must consist of one or more [[annotator]] tables{found}.")
    return [_entry(table, f"{path}, annotator {number}") for number, table in enumerate(tables, 1)]


def _entry(table: Any, where: str) -> Entry:
    kind = table.get("kind") if isinstance(table, dict) else None
    if not isinstance(kind, str) or kind not in KINDS:
        raise RefusedError(f"{where}: `kind` must be one of {', '.join(KINDS)}, not {kind!r}.")
    if "thresholds" in table:
        checked_thresholds(table["thresholds"], f"{where}: the thresholds")
    entry_type = KINDS[kind]
    try:
        entry = msgspec.convert(table, entry_type)
    except msgspec.ValidationError as error:
        keys = ", ".join(entry_type.__struct_fields__)
        raise RefusedError(f"{where}: {error}. The kind {kind!r} takes {keys}.") from error
    if not entry.column:
        raise RefusedError(f"{where}: `column` is empty. Give the name of the column to write.")
    return entry


def _short_name(tokenizer: str) -> str:
    """`openai-community/gpt2`, `gpt2/tokenizer.json` and `gpt2.json` all give `gpt2`."""
    path = Path(tokenizer)
    name = (path.parent.name if path.name == "tokenizer.json" else path.name.removesuffix(".json")) or "tokenizer"
    return re.sub(r"\W+", "_", name.lower()).strip("_")
