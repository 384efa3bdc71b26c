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


def require_finished(source: Input, *, within: Path | None = None) -> None:
    """Refuse input that lies in an output of riffle's which is unfinished, or has lost a file.

    `within` is the output of the run that is asking, and so is not finished yet.
    """
    root = Path(os.path.abspath(source.root))
    starts = {root, *(root / name for name in {file.name.rpartition("/")[0] for file in source.files})}
    sizes = {root / file.name: file.size for file in source.files}
    for folder in sorted({folder for start in starts for folder in (start, *start.parents)}):
        plan = load_plan(folder) if os.path.exists(folder / BOOKKEEPING) else None
        if plan is None or (within and folder == Path(os.path.abspath(within))):
            continue
        # A user's own files may lie in a folder that is an output too.
        if sizes and not any(_PART_NAME.fullmatch(path.name) and path.is_relative_to(folder) for path in sizes):
            continue
        manifest = _load_manifest(folder, plan)
        if manifest is None:
            raise RefusedError(
                f"{folder} is an unfinished output of `riffle {plan.stage}`, so rows may be missing. "
                "Run that command again first."
            )
        for file in manifest.get("files", ()) if source.pattern == ("**",) else ():
            path = folder / file["name"]
            if path.is_relative_to(root) and sizes.get(path) != file["size"]:
                raise RefusedError(
                    f"{path} is missing or has another size than `riffle {plan.stage}` wrote. Run that command "
                    "again to restore it, or choose the files to read with a glob."
                )


def _manifest_path(output: Path) -> Path:
    return output / BOOKKEEPING / "manifest.json"


def _load_manifest(output: Path, plan: Plan) -> dict[str, Any] | None:
    try:
        manifest = json.loads(_manifest_path(output).read_bytes())
        return manifest if manifest["plan"] == plan.id else None
    except (FileNotFoundError, ValueError, KeyError):
        return None


def is_finished(output: Path, plan: Plan) -> bool:
    return _load_manifest(output, plan) is not None


def mark_unfinished(output: Path) -> None:
    _manifest_path(output).unlink(missing_ok=True)


def mark_finished(output: Path, plan: Plan, contents: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "plan": plan.id, "riffle": __version__, **contents}
    replace_file(_manifest_path(output), json.dumps(manifest).encode())


def sweep_temporaries(output: Path, *, even_if_live: bool = False) -> None:
    remove_temporaries(_files_below(output), even_if_live=even_if_live)


def _files_below(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
