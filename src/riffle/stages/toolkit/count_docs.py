"""`annotate.count_docs`: `count`, of Parquet files in subfolders, written to a file."""

import dataclasses
import json
import os
from pathlib import Path

from riffle.engine.options import Options
from riffle.engine.output import require_finished
from riffle.engine.summary import Summary
from riffle.errors import RefusedError, explain_os_error
from riffle.stages.count import count_input
from riffle.stages.toolkit.inputs import find_parquet
from riffle.storage.atomic import replace_file


def count_docs(base: str | os.PathLike[str], *, workers: int | None = None, progress: bool = False) -> Summary:
    """Write the rows under each immediate subfolder to `base/document_counts.json`."""
    options = Options.checked(workers=workers, memory="64MB", progress=progress)
    if not os.path.isdir(base):
        raise RefusedError(f"{base} is not a folder. Give the one whose subfolders hold the Parquet files.")
    source = find_parquet(base, allow_empty=True)
    inner = dataclasses.replace(source, files=[file for file in source.files if "/" in file.name], ignored=[])
    notes = [f"Parquet files in {base} itself are not counted."] * (len(inner.files) < len(source.files))
    try:
        require_finished(inner)
    except RefusedError as problem:  # What is there can be counted all the same.
        notes.append(str(problem))
    summary, target = count_input(base, inner, options), Path(base, "document_counts.json")
    try:
        replace_file(target, json.dumps({key: summary[key] for key in ("per_subdir", "TOTAL")}, indent=2).encode())
    except OSError as error:
        raise explain_os_error(error, str(target)) from error
    return Summary(summary, output=str(target), notes=notes)
