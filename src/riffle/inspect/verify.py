"""Read an output again, and compare it with its records."""

import contextlib
import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from riffle.engine.executors.base import Advance, Task, Work
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.options import Options
from riffle.engine.output import mark_unfinished, part_files
from riffle.engine.records import Written
from riffle.engine.spills import SPILLS
from riffle.engine.summary import Summary
from riffle.formats.tokens.write import listed_prefixes
from riffle.inspect.outputs import CHANGED_SINCE_RUN, StageOutput, find_parts, lacks_categories, not_an_output
from riffle.storage.identity import hash_file


def verify(output: str | os.PathLike[str], *, workers: int | None = None, progress: bool = False) -> Summary:
    """Name each file that is missing, cut or changed, and flag it, so that the next run makes it again.

    `ok` is true only for a finished output with no `problems`.
    """
    started, root = time.monotonic(), Path(output)
    if not (parts := find_parts(root)):
        raise not_an_output(root)
    files = [(part, file) for part in parts for file in _expected(part)]
    tasks = [Task(str(p.folder / f.name), f.size, partial(_problem, f.path_in(p.folder), f)) for p, f in files]
    with LocalExecutor(Options.checked(workers=workers, memory="16MB", progress=progress)) as executor:
        found = [(*pair, why) for pair, why in zip(files, executor.map(Work("verify", tasks)), strict=True) if why]
    problems = [{"file": os.path.normpath(part.folder / file.name), "problem": why} for part, file, why in found]
    problems += [{"file": str(lost), "problem": "missing"} for part in parts for lost in part.lost_parts()]
    problems += [{"file": str(one), "problem": CHANGED_SINCE_RUN} for part in parts for one in part.changed_parts()]
    known = {os.path.normpath(part.folder / file.name) for part, file in files}
    finished = all(part.manifest for part in parts) and not lacks_categories(root)
    strays = sorted(set(map(os.path.normpath, part_files(root))) - known) if finished and not problems else []
    flagged = False
    with contextlib.suppress(OSError):  # It may be read-only.
        for part in parts:
            if names := {file.name for owner, file, _ in found if owner is part}:
                for around in (other for other in parts if part.folder.is_relative_to(other.folder)):
                    mark_unfinished(around.folder)
                part.ledger.flag(names, (part.manifest or {}).get("units"))
        flagged = bool(problems)
    problems += [{"file": str(path), "problem": "not riffle's"} for path in strays]
    problems += [problem for part in parts if not found for problem in _lists_another_folder(part)]
    return Summary(
        stage="verify",
        output=str(root),
        ok=finished and not problems,
        finished=finished,
        flagged=flagged,
        files=len(files),
        bytes=sum(file.size for _, file in files),
        problems=problems,
        seconds=round(time.monotonic() - started, 3),
    )


def _lists_another_folder(part: StageOutput) -> Iterator[dict[str, str]]:
    """As in a copy, from which training would read the original's files, whatever has become of those."""
    names = (file["name"] for file in (part.manifest or {}).get("files", ()))
    for listing in (part.folder / name for name in names if os.path.basename(name) == "data_path.txt"):
        folders = {prefix.parent for prefix in listed_prefixes(listing.read_bytes())}
        if others := [f for f in folders if f.is_dir() and not f.resolve().is_relative_to(part.folder.resolve())]:
            yield {"file": str(listing), "problem": f"lists the files in {min(others)}; run the command again here"}


def _expected(part: StageOutput) -> Iterator[Written]:
    if part.manifest:
        return (Written(**file) for file in part.manifest.get("files", ()))
    return (file for file in part.ledger.recorded_files() if not file.name.startswith(SPILLS))


def _problem(path: Path, file: Written, advance: Advance) -> str | None:
    try:
        size = path.stat().st_size
        if size != file.size:
            return "cut" if size < file.size else "changed"
        return None if hash_file(path) == file.checksum else "changed"
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    except OSError as error:
        return f"unreadable ({error.strerror})"
