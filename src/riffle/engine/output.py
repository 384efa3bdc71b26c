"""An output folder: whether it may be used, and whether it is finished."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from riffle._version import __version__
from riffle.engine.plan import Plan, has_plan, is_of_run, load_plan, stage_of
from riffle.engine.records import BOOKKEEPING, FORMAT, SPILLS, Written
from riffle.errors import RefusedError, RiffleError
from riffle.formats.files.discovery import Input, is_passed_over
from riffle.storage.atomic import remove_temporaries, replace_file
from riffle.storage.copies import remove_copies
from riffle.storage.fetching import each
from riffle.storage.folders import files_below, in_the_way_of, read_ahead
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, absolute, lies_in, list_again, local_side, name_from, unfinished_uploads
from riffle.storage.sealed import seal, unseal

SHARD_FOLDERS = ("data", "_holdout")
"""Of a build."""

_DENIED = (errno.EACCES, errno.EPERM)
_OF_RECORDS = (".json", ".intent")
_PART_NAME = re.compile(r"part-[-0-9a-f]+(-text)?\.(parquet|jsonl(\.gz|\.zst)?|bin|idx|ds(\.index|\.metadata)?)")
_UPLOADED = rf"(^|/)(({re.escape(BOOKKEEPING)}|_rejected|_dropped)/|{_PART_NAME.pattern}$)"


def list_output(output: Place) -> None:
    """Of one from `output_at`, as it is now."""
    list_again(output)
    fetch_records(output)


def fetch_records(output: Place) -> None:
    """Of an output that is `listed`: all at once, as each is read several times."""
    read_ahead(output, lambda path: BOOKKEEPING in path.parts and path.suffix in _OF_RECORDS)


def open_output(output: Place, stage: str, *sources: Input) -> Plan | None:
    """The plan that the folder was made with, if any. Refuses a folder that `stage` must not write to."""
    for _, own in (member for source in sources for member in source.members or [("", source)]):
        if own.would_search(output):
            raise RefusedError(
                f"The output {output} lies inside the input {own.root}, so a rerun would read its own results. "
                "Choose a folder outside the input."
            )
        require_one_copy(own)
    if file := in_the_way_of(output):
        raise RefusedError(f"Cannot write to {output}: {file} is not a folder. Choose another output.")
    stored = load_plan(output)
    if stored is None:
        foreign = next(part_files(output), None)
        if foreign and not has_plan(output):  # A twin of this job may have begun meanwhile.
            raise RefusedError(f"{output} holds parts from elsewhere, such as {foreign}. Use a new output folder.")
    elif stored.stage != stage:
        raise RefusedError(f"{output} holds the output of `riffle {stored.stage}`. Use a new output folder.")
    return stored


def require_finished(source: Input, *, within: Place | None = None) -> dict[str, str]:
    """Refuse input that lies in an output of riffle's which is unfinished, or has lost a file.

    `within` is the output of the run that is asking, and so is not finished yet. Gives the checksums that the
    manifests have of the input's files, by name.
    """
    if source.members:
        return {f"{prefix}{name}": own for prefix, one in source.members for name, own in require_finished(one).items()}
    root = absolute(source.root)
    starts = {root, *(root / name for name in {file.name.rpartition("/")[0] for file in source.files})}
    sizes, checksums, within = dict[Place, int](), {}, within and absolute(within)
    folders = sorted({folder for start in starts for folder in (start, *start.parents)}, key=lambda own: own.parts)
    for folder, plan in zip(folders, each(root, _plan_if_open, folders), strict=True):
        if plan is None or folder == within:
            continue
        sizes = sizes or {root / file.name: file.size for file in source.files}
        # A user's own files may lie in a folder that is an output too.
        if sizes and not any(_PART_NAME.fullmatch(path.name) and lies_in(path, folder) for path in sizes):
            continue
        manifest = load_manifest(folder, plan)
        if manifest is None and within and lies_in(folder, within) and is_of_run(folder):
            continue  # This run has just finished it, and a twin that is behind has yet to see that.
        if manifest is None:
            raise RefusedError(
                f"{folder} is an unfinished output of `riffle {plan.stage}`, so rows may be missing. "
                "Run that command again first."
            )
        if source.pattern and (strays := strays_among(sizes, folder, plan, manifest)):
            raise RefusedError(
                f"{strays[0]} lies among the shards of a build, but riffle did not write it. Move it elsewhere."
            )
        for file in files_in(manifest):
            path = absolute(folder / file.name)
            if sizes.get(path) == file.size:
                checksums[name_from(root, path)] = file.checksum
            elif source.pattern == ("**",) and _is_searched(path, root, source):
                raise RefusedError(
                    f"{path} is missing or has another size than `riffle {plan.stage}` wrote. Run that command "
                    "again to restore it, or choose the files to read with a glob."
                )
    return checksums


def strays_among(paths: Iterable[Place], output: Place, plan: Plan, manifest: dict[str, Any]) -> list[Place]:
    """Those that would pass for a build's shards, though none of its steps has seen them."""
    if plan.stage != "build":
        return []
    written = {file.name for file in files_in(manifest)}
    names = {path: name_from(output, path) for path in paths if lies_in(path, output)}
    return [path for path, name in names.items() if name.partition("/")[0] in SHARD_FOLDERS and name not in written]


def _plan_if_open(folder: Place) -> Plan | None:
    """A user may have rights to the input alone, and not to the folders above it."""
    try:
        return load_plan(folder)
    except OSError as error:
        if error.errno not in _DENIED or (isinstance(folder, Path) and os.path.exists(folder / BOOKKEEPING)):
            raise
        return None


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


def _is_searched(path: Place, root: Place, source: Input) -> bool:
    if not lies_in(path, root):
        return False
    name = Path(name_from(root, path))
    is_wanted = source.reading.wants(name.as_posix()) and source.reading.split in (None, "all")
    return is_wanted and not any(map(is_passed_over, name.parts)) and name.as_posix() not in source.ignored


def _manifest_path(output: Place) -> Place:
    return output / BOOKKEEPING / "manifest.json"


def load_manifest(output: Place, plan: Plan) -> dict[str, Any] | None:
    try:
        manifest = unseal(_manifest_path(output).read_bytes())
        return manifest if manifest["plan"] == plan.id else None
    except (FileNotFoundError, ValueError, KeyError):
        return None


def plan_and_manifest(output: Place) -> tuple[Plan | None, dict[str, Any] | None]:
    """A folder that is no output has neither, and one that is unfinished no manifest."""
    plan = load_plan(output)
    return plan, load_manifest(output, plan) if plan else None


def files_in(manifest: dict[str, Any] | None) -> list[Written]:
    return [Written(**file) for file in (manifest or {}).get("files", ())]


def has_repeated_rows(folder: Place) -> bool:
    """Whether it is an output that holds some rows several times."""
    manifest = load_manifest(folder, plan) if (plan := _plan_if_open(folder)) else None
    return bool(manifest and manifest["summary"].get("rows_repeated"))


def contents_of(output: Place) -> str | None:
    """A hash of all the files of a finished output."""
    _, manifest = plan_and_manifest(output)
    return hash_value(manifest["files"]) if manifest else None


def is_finished(output: Place, plan: Plan) -> bool:
    return load_manifest(output, plan) is not None


def mark_unfinished(output: Place) -> None:
    _manifest_path(output).unlink(missing_ok=True)


def mark_finished(output: Place, plan: Plan, contents: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "plan": plan.id, "riffle": __version__, **contents}
    replace_file(_manifest_path(output), seal(manifest))


def sweep_temporaries(output: Place, *, even_if_live: bool = False) -> None:
    """Those of ranks and SLURM tasks that are talking to each other are left alone."""
    output = local_side(output)
    own = tuple(str(output / BOOKKEEPING / name) for name in ("ranks", "slurm"))
    files = (path for path in files_below(output) if not str(path).startswith(own))
    scratch = files_below(output / SPILLS) if (output / SPILLS).is_symlink() else ()
    remove_temporaries((*files, *scratch), even_if_live=even_if_live)


def sweep_store(output: Place, *, had_work: bool) -> None:
    """Once an output in a store is finished: the local copies, and the uploads of workers that were killed."""
    for path, upload in unfinished_uploads(output) if had_work else ():
        # Another job may be at work in a folder below this one.
        above = (own for own in path.parents if own != output and lies_in(own, output))
        if re.search(_UPLOADED, path.key) and not any(stage_of(own) and not is_of_run(own) for own in above):
            path.cancel_upload(upload)
    remove_copies(output)


def part_files(folder: Place) -> Iterator[Place]:
    """The files below it that are named as riffle names its data."""
    return (path for path in files_below(folder) if _PART_NAME.fullmatch(path.name))


def require_no_leftovers(output: Place, names: set[str]) -> None:
    """A part that no record lists would be read with the others."""
    for path in files_below(output, lambda folder: folder.name[0] != "." and not has_plan(folder)):
        if _PART_NAME.fullmatch(path.name) and name_from(output, path) not in names:
            raise RiffleError(f"{path} is in the way, and riffle has no record of it. Move it, then run again.")


def outputs_within(folder: Place, depth: int = 2) -> list[Place]:
    """The folder if it is an output, and the outputs of stages that it holds, as that of `run` does."""
    own = [folder] if has_plan(folder) else []
    if not depth or not folder.is_dir() or (own and stage_of(folder) != "run"):
        return own
    inner = sorted((path for path in folder.iterdir() if not path.name.startswith(".")), key=_place_in_a_run)
    return own + [output for path in inner for output in outputs_within(path, depth - 1)]


def _place_in_a_run(path: Place) -> tuple[bool, str]:
    return path.name != "deduped", path.name
