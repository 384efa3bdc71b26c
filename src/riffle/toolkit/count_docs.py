"""`annotate.count_docs`: `count`, of Parquet files in subfolders, written to a file."""

import dataclasses
import json
import os
from pathlib import Path

from riffle.commands.count import count_input
from riffle.engine.options import Options
from riffle.engine.output import require_finished
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, explain_os_error
from riffle.storage.atomic import replace_file
from riffle.toolkit.inputs import find_parquet, hidden_notes

_ATTEMPTS = 5


def count_docs(base: str | os.PathLike[str], *, workers: int | None = None, progress: bool = False) -> Summary:
    """Write the rows under each immediate subfolder to `base/document_counts.json`."""
    options = Options.checked(workers=workers, memory="64MB", progress=progress)
    if not os.path.isdir(base):
        raise RefusedError(f"{base} is not a folder. Give the one whose subfolders hold the Parquet files.")
    source = find_parquet(base, allow_empty=True)
    inner = dataclasses.replace(source, files=[file for file in source.files if "/" in file.name], ignored=[])
    notes = [f"Parquet files in {base} itself are not counted."] * (len(inner.files) < len(source.files))
    notes += hidden_notes(inner)
    try:
        require_finished(inner)
    except RefusedError as problem:  # What is there can be counted all the same.
        notes.append(str(problem))
    summary, target = count_input(base, inner, options), Path(base, "document_counts.json")
    _write(target, json.dumps({key: summary[key] for key in ("per_subdir", "TOTAL")}, indent=2).encode() + b"\n")
    return Summary(summary, output=str(target), notes=notes)


def _write(target: Path, data: bytes) -> None:
    """A late rank that is still tidying up after `classify` can sweep away the temporary file."""
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            return replace_file(target, data)
        except OSError as error:
            if not attempts_left or not isinstance(error, FileNotFoundError):
                raise explain_os_error(error, str(target)) from error
