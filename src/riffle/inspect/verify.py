"""Read an output again, and compare it with its records."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

from riffle.engine.executors.base import Advance, Task, Work, in_lots
from riffle.engine.executors.local import LocalExecutor
from riffle.engine.options import Options
from riffle.engine.output import SHARD_FOLDERS, files_in, mark_unfinished, part_files, strays_among
from riffle.engine.receipts import DAMAGED, mark
from riffle.engine.records import SPILLS, Written
from riffle.engine.summary import Summary
from riffle.errors import StoreError, explaining_os_errors
from riffle.formats.files.discovery import is_passed_over
from riffle.formats.tokens.write import listed_prefixes
from riffle.inspect.annotated import AnnotatedFolder, find_annotated
from riffle.inspect.outputs import (
    CHANGED_SINCE_RUN,
    StageOutput,
    find_parts,
    lacks_categories,
    not_an_output,
    with_records,
)
from riffle.storage.fetching import each
from riffle.storage.folders import files_below
from riffle.storage.identity import hash_file
from riffle.storage.places import Named, Place, absolute, lies_in, normalized

_Check = tuple[Place, Written]
_BYTES_OF_A_TASK, _FILES_OF_A_TASK = 16 << 20, 64


@explaining_os_errors()
def verify(output: Named, *, workers: int | None = None, progress: bool = False) -> Summary:
    """Name each file that is missing, cut or changed, and flag it, so that the next run makes it again.

    `ok` is true only for a finished output with no `problems`.
    """
    started, root = time.monotonic(), with_records(output)
    parts, annotated = find_parts(root), find_annotated(root)
    if not parts and not annotated:
        raise not_an_output(root)
    files = [(part, file) for part in parts for file in _expected(part)]
    alone = [(own, receipt.written[0]) for own in annotated for receipt in own.receipts.values()]
    checks = [(part.folder, file) for part, file in files] + [(own.folder, file) for own, file in alone]
    tasks = list(_tasks([(file.path_in(folder), file) for folder, file in checks]))
    with LocalExecutor(Options.checked(workers=workers, memory="16MB", progress=progress)) as executor:
        whys = [why for some in executor.map(Work("verify", tasks)) for why in some]
    found = [(*pair, why) for pair, why in zip(files, whys[: len(files)], strict=True) if why]
    problems = [
        {"file": str(normalized(folder / file.name)), "problem": why}
        for (folder, file), why in zip(checks, whys, strict=True)
        if why
    ]
    problems += [{"file": str(lost), "problem": "missing"} for part in parts for lost in part.lost_parts()]
    problems += [{"file": str(one), "problem": CHANGED_SINCE_RUN} for part in parts for one in part.changed_parts()]
    known = {normalized(part.folder / file.name) for part, file in files}
    finished = all(part.manifest for part in parts) and not lacks_categories(root)
    others = chain(part_files(root), *map(_among_shards, parts))
    strays = sorted(set(map(normalized, others)) - known, key=str) if finished and not problems else []
    # A file of `annotate_v2` is named after its input, which may be a part.
    strays = [path for path in strays if not any(lies_in(absolute(path), absolute(own.folder)) for own in annotated)]
    flagged = False
    with contextlib.suppress(OSError):  # It may be read-only.
        for part in parts:
            if names := {file.name for owner, file, _ in found if owner is part}:
                for around in (other for other in parts if lies_in(part.folder, other.folder)):
                    mark_unfinished(around.folder)
                part.ledger.flag(names, (part.manifest or {}).get("units"))
        for (own, file), why in zip(alone, whys[len(files) :], strict=True):
            _flag_receipt(own, file, why)
        flagged = bool(problems)
    finished = finished and all(AnnotatedFolder.read(own.folder).is_complete for own in annotated)
    problems += [{"file": str(path), "problem": "not riffle's"} for path in strays]
    problems += [problem for part in parts if not found for problem in _lists_another_folder(part)]
    return Summary(
        stage="verify",
        output=str(root),
        ok=finished and not problems,
        finished=finished,
        flagged=flagged,
        files=len(checks),
        files_unchecked=sum(len(own.done - own.receipts.keys()) for own in annotated),
        bytes=sum(file.size for _, file in checks),
        problems=problems,
        seconds=round(time.monotonic() - started, 3),
    )


def _among_shards(part: StageOutput) -> Iterator[Place]:
    for folder in (part.folder / name for name in SHARD_FOLDERS):
        files = files_below(folder, lambda own: not is_passed_over(own.name)) if folder.is_dir() else ()
        read = (path for path in files if not is_passed_over(path.name))
        yield from strays_among(read, part.folder, part.plan, part.manifest or {})


def _flag_receipt(own: AnnotatedFolder, file: Written, why: str | None) -> None:
    """With the size that it has, so that a run spares another file that the user puts in its place."""
    if why != "missing":
        mark(own.folder, own.receipts[file.name], DAMAGED, file.path_in(own.folder).stat().st_size if why else None)


def _lists_another_folder(part: StageOutput) -> Iterator[dict[str, str]]:
    """As in a copy, from which training would read the original's files, whatever has become of those."""
    names = (file["name"] for file in (part.manifest or {}).get("files", ()))
    for listing in (part.folder / name for name in names if os.path.basename(name) == "data_path.txt"):
        folders = {prefix.parent for prefix in listed_prefixes(listing.read_bytes())}
        if others := [f for f in folders if not lies_in(f.resolve(), part.folder.resolve()) and _is_there(f)]:
            yield {"file": str(listing), "problem": f"lists the files in {min(others)}; run the command again here"}


def _is_there(folder: Place) -> bool:
    try:
        return folder.is_dir()
    except StoreError:  # The original may lie where these credentials do not reach.
        return False


def _expected(part: StageOutput) -> Iterator[Written]:
    if part.manifest:
        return iter(files_in(part.manifest))
    return (file for file in part.ledger.recorded_files() if not file.name.startswith(SPILLS))


def _tasks(checks: list[_Check]) -> Iterator[Task[list[str | None]]]:
    for lot in in_lots(checks, (file.size for _, file in checks), _BYTES_OF_A_TASK, _FILES_OF_A_TASK):
        yield Task(str(lot[0][0]), sum(file.size for _, file in lot), partial(_problems, lot))


def _problems(checks: Sequence[_Check], advance: Advance) -> list[str | None]:
    return each(checks[0][0], lambda check: _problem(*check), checks)


def _problem(path: Place, file: Written) -> str | None:
    try:
        size = path.stat().st_size
        if size != file.size:
            return "cut" if size < file.size else "changed"
        return None if hash_file(path) == file.checksum else "changed"
    except (FileNotFoundError, NotADirectoryError):
        return "missing"
    except StoreError:  # It says nothing of the file, which must not be flagged.
        raise
    except OSError as error:
        return f"unreadable ({error.strerror})"
