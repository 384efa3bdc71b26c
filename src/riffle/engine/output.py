"""An output folder: whether it may be used, and whether it is finished."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from riffle._version import __version__
from riffle.engine.plan import BOOKKEEPING, Plan, has_plan, is_of_run, load_plan, stage_of
from riffle.engine.records import FORMAT
from riffle.engine.spills import SPILLS
from riffle.errors import RefusedError, RiffleError
from riffle.formats.files.discovery import Input, is_passed_over
from riffle.storage.atomic import remove_temporaries, replace_file
from riffle.storage.identity import hash_value
from riffle.storage.sealed import seal, unseal

_PART_NAME = re.compile(r"part-[-0-9a-f]+(-text)?\.(parquet|jsonl(\.gz|\.zst)?|bin|idx|ds(\.index|\.metadata)?)")


def nearest_existing(path: Path) -> Path:
    """The path itself, or the closest thing above it that is there."""
    return next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))


def open_output(output: Path, stage: str, *sources: Input) -> Plan | None:
    """The plan that the folder was made with, if any. Refuses a folder that `stage` must not write to."""
    for _, own in (member for source in sources for member in source.members or [("", source)]):
        if own.would_search(output):
            raise RefusedError(
                f"The output {output} lies inside the input {own.root}, so a rerun would read its own results. "
                "Choose a folder outside the input."
            )
        require_one_copy(own)
    nearest = nearest_existing(output)
    if not nearest.is_dir():
        raise RefusedError(f"Cannot write to {output}: {nearest} is not a folder. Choose another output.")
    stored = load_plan(output)
    if stored is None:
        foreign = next(part_files(output), None)
        if foreign and not has_plan(output):  # A twin of this job may have begun meanwhile.
            raise RefusedError(f"{output} holds parts from elsewhere, such as {foreign}. Use a new output folder.")
    elif stored.stage != stage:
        raise RefusedError(f"{output} holds the output of `riffle {stored.stage}`. Use a new output folder.")
    return stored


def require_finished(source: Input, *, within: Path | None = None) -> dict[str, str]:
    """Refuse input that lies in an output of riffle's which is unfinished, or has lost a file.

    `within` is the output of the run that is asking, and so is not finished yet. Gives the checksums that the
    manifests have of the input's files, by name.
    """
    if source.members:
        return {f"{prefix}{name}": own for prefix, one in source.members for name, own in require_finished(one).items()}
    root = Path(os.path.abspath(source.root))
    starts = {root, *(root / name for name in {file.name.rpartition("/")[0] for file in source.files})}
    sizes, checksums = dict[Path, int](), {}
    for folder in sorted({folder for start in starts for folder in (start, *start.parents)}):
        plan = load_plan(folder) if os.path.exists(folder / BOOKKEEPING) else None
        if plan is None or (within and folder == Path(os.path.abspath(within))):
            continue
        sizes = sizes or {root / file.name: file.size for file in source.files}
        # A user's own files may lie in a folder that is an output too.
        if sizes and not any(_PART_NAME.fullmatch(path.name) and path.is_relative_to(folder) for path in sizes):
            continue
        manifest = load_manifest(folder, plan)
        if manifest is None and within and folder.is_relative_to(os.path.abspath(within)) and is_of_run(folder):
            continue  # This run has just finished it, and a twin that is behind has yet to see that.
        if manifest is None:
            raise RefusedError(
                f"{folder} is an unfinished output of `riffle {plan.stage}`, so rows may be missing. "
                "Run that command again first."
            )
        for file in manifest.get("files", ()):
            path = Path(os.path.normpath(folder / file["name"]))
            if sizes.get(path) == file["size"]:
                checksums[path.relative_to(root).as_posix()] = file["checksum"]
            elif source.pattern == ("**",) and _is_searched(path, root, source):
                raise RefusedError(
                    f"{path} is missing or has another size than `riffle {plan.stage}` wrote. Run that command "
                    "again to restore it, or choose the files to read with a glob."
                )
    return checksums


def require_one_copy(source: Input) -> None:
    """Refuse the whole output of a run, whose folders hold the same rows."""
    folders = sorted({file.name.partition("/")[0] for file in source.files})
    stages = (
        [name for name in folders if outputs_within(source.root / name, 1)] if stage_of(source.root) == "run" else []
    )
    if len(stages) > 1:
        raise RefusedError(
            f"{source.root} is the output of `riffle run`, and holds its rows once in each of {', '.join(stages)}. "
            f"Give one of those folders, such as {source.root / stages[-1]}."
        )


def _is_searched(path: Path, root: Path, source: Input) -> bool:
    if not path.is_relative_to(root):
        return False
    name = path.relative_to(root)
    is_wanted = source.reading.wants(name.as_posix()) and source.reading.split in (None, "all")
    return is_wanted and not any(map(is_passed_over, name.parts)) and name.as_posix() not in source.ignored


def _manifest_path(output: Path) -> Path:
    return output / BOOKKEEPING / "manifest.json"


def load_manifest(output: Path, plan: Plan) -> dict[str, Any] | None:
    try:
        manifest = unseal(_manifest_path(output).read_bytes())
        return manifest if manifest["plan"] == plan.id else None
    except (FileNotFoundError, ValueError, KeyError):
        return None


def contents_of(output: Path) -> str | None:
    """A hash of all the files of a finished output."""
    manifest = (plan := load_plan(output)) and load_manifest(output, plan)
    return hash_value(manifest["files"]) if manifest else None


def is_finished(output: Path, plan: Plan) -> bool:
    return load_manifest(output, plan) is not None


def mark_unfinished(output: Path) -> None:
    _manifest_path(output).unlink(missing_ok=True)


def mark_finished(output: Path, plan: Plan, contents: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "plan": plan.id, "riffle": __version__, **contents}
    replace_file(_manifest_path(output), seal(manifest))


def sweep_temporaries(output: Path, *, even_if_live: bool = False) -> None:
    """Those of ranks and SLURM tasks that are talking to each other are left alone."""
    own = tuple(str(output / BOOKKEEPING / name) for name in ("ranks", "slurm"))
    files = (path for path in _files_below(output) if not str(path).startswith(own))
    scratch = _files_below(output / SPILLS) if (output / SPILLS).is_symlink() else ()
    remove_temporaries((*files, *scratch), even_if_live=even_if_live)


def part_files(folder: Path) -> Iterator[Path]:
    """The files below it that are named as riffle names its data."""
    return (path for path in _files_below(folder) if _PART_NAME.fullmatch(path.name))


def require_no_leftovers(output: Path, names: set[str]) -> None:
    """A part that no record lists would be read with the others."""
    for parent, folders, files in os.walk(output):
        folders[:] = [name for name in folders if name[0] != "." and not has_plan(Path(parent, name))]
        for path in (Path(parent, name) for name in files if _PART_NAME.fullmatch(name)):
            if path.relative_to(output).as_posix() not in names:
                raise RiffleError(f"{path} is in the way, and riffle has no record of it. Move it, then run again.")


def outputs_within(folder: Path, depth: int = 2) -> list[Path]:
    """The folder if it is an output, and the outputs of stages that it holds, as that of `run` does."""
    own = [folder] if has_plan(folder) else []
    if not depth or not folder.is_dir() or (own and stage_of(folder) != "run"):
        return own
    inner = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_place_in_a_run)
    return own + [output for path in inner for output in outputs_within(path, depth - 1)]


def _place_in_a_run(path: Path) -> tuple[bool, str]:
    return path.name != "deduped", path.name


def _files_below(folder: Path) -> Iterator[Path]:
    return (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
