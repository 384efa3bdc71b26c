"""Choose input files as the toolkit's commands do."""

import dataclasses
import glob
import os
from pathlib import Path, PurePath

from riffle.engine.plan import has_plan, refusal, was_made_from
from riffle.errors import RefusedError
from riffle.formats.files.discovery import Input, describe_file, find_input


def find_parquet(input: str | os.PathLike[str], *, allow_empty: bool = False) -> Input:
    found = find_input(input, allow_empty=True)
    files = [file for file in found.files if file.name.lower().endswith(".parquet")]
    others = sorted({*found.ignored, *(file.name for file in found.files)} - {file.name for file in files})
    if not files and not allow_empty:
        example = f", only others such as {others[0]}" if others else ""
        raise RefusedError(f"Found no Parquet file in {input}{example}. Give the folder that the step before wrote.")
    return dataclasses.replace(found, files=files, ignored=others)


def find_matches(folder: Path, pattern: str) -> tuple[Input, list[Path]]:
    """The files that match, whatever their suffix, and the links that match but lead nowhere."""
    if not folder.is_dir():
        raise RefusedError(f"--input-dir {folder} is not a folder. Give the folder that holds the JSONL files.")
    if PurePath(pattern).is_absolute() or ".." in PurePath(pattern).parts:
        raise RefusedError(f"--glob {pattern!r} leads out of --input-dir. Give one such as '**/*.jsonl'.")
    names = map(PurePath, glob.glob(pattern, root_dir=folder, recursive=True))
    # `**` follows links, so it can reach one folder by several paths.
    distinct: dict[tuple[str, str], str] = {}
    for name in sorted(names, key=lambda name: (len(name.parts), name)):
        distinct.setdefault((os.path.realpath(folder / name.parent), name.name), name.as_posix())
    paths = {name: folder / name for name in sorted(distinct.values())}
    files = [describe_file(name, path) for name, path in paths.items() if path.is_file()]
    broken = [path for path in paths.values() if not path.exists()]
    if not files and not broken:
        raise RefusedError(f"No file in {folder} matches --glob {pattern!r}. For gzip files, give '**/*.jsonl.gz'.")
    return Input(folder, ("**",), files, []), broken


def require_same_corpus(source: Input, output: Path, changes: list[str]) -> None:
    """Scripts have no --update, so these commands update by themselves. That must not delete another input's rows."""
    kinds = (" is gone",) if has_plan(output) and was_made_from(output, source.root) else (" is gone", " changed")
    if lost := [change for change in changes if change.startswith("input file") and change.endswith(kinds)]:
        raise refusal(output, lost)
