"""An output folder: whether it may be used, and whether it is finished."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from riffle._version import __version__
from riffle.engine.plan import BOOKKEEPING, Plan, has_plan, load_plan
from riffle.engine.records import FORMAT
from riffle.errors import RefusedError
from riffle.formats.discovery import Input
from riffle.storage.atomic import remove_temporaries, replace_file

_PART_NAME = re.compile(r"part-[-0-9a-f]+\.(parquet|jsonl(\.gz|\.zst)?)")


def open_output(output: Path, stage: str, source: Input) -> Plan | None:
    """The plan that the folder was made with, if any. Refuses a folder that `stage` must not write to."""
    if source.would_search(output):
        raise RefusedError(
            f"The output {output} lies inside the input {source.root}, so a rerun would read its own results. "
            "Choose a folder outside the input."
        )
    nearest = next(folder for folder in (output, *output.absolute().parents) if os.path.lexists(folder))
    if not nearest.is_dir():
        raise RefusedError(f"Cannot write to {output}: {nearest} is not a folder. Choose another output.")
    stored = load_plan(output)
    if stored is None:
        foreign = next((path for path in _files_below(output) if _PART_NAME.fullmatch(path.name)), None)
        if foreign and not has_plan(output):  # A twin of this job may have begun meanwhile.
            raise RefusedError(f"{output} holds parts from elsewhere, such as {foreign}. Use a new output folder.")
    elif stored.stage != stage:
        raise RefusedError(f"{output} holds the output of `riffle {stored.stage}`. Use a new output folder.")
    return stored


def require_finished(source: Input) -> None:
    """Refuse input that lies in an output which riffle has begun and not finished."""
    checked: set[Path] = set()
    for start in {source.root, *(file.path.parent for file in source.files)}:
        for folder in (start, *start.absolute().parents):
            if folder in checked:
                break
            checked.add(folder)
            if os.path.exists(folder / BOOKKEEPING) and (plan := load_plan(folder)):
                if not is_finished(folder, plan):
                    raise RefusedError(
                        f"{folder} is an unfinished output of `riffle {plan.stage}`, so rows may be missing. "
                        "Run that command again first."
                    )
                break


def _manifest_path(output: Path) -> Path:
    return output / BOOKKEEPING / "manifest.json"


def is_finished(output: Path, plan: Plan) -> bool:
    try:
        return json.loads(_manifest_path(output).read_bytes())["plan"] == plan.id
    except (FileNotFoundError, ValueError, KeyError):
        return False


def mark_unfinished(output: Path) -> None:
    _manifest_path(output).unlink(missing_ok=True)


def mark_finished(output: Path, plan: Plan, contents: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "plan": plan.id, "riffle": __version__, **contents}
    replace_file(_manifest_path(output), json.dumps(manifest).encode())


def sweep_temporaries(output: Path, *, even_if_live: bool = False) -> None:
    remove_temporaries(_files_below(output), even_if_live=even_if_live)


def _files_below(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
