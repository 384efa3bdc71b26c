"""Bad records that a unit skips, kept in `_rejected/`."""

import base64
from collections import Counter
from dataclasses import dataclass
from itertools import compress
from typing import Any

import msgspec

from riffle.engine.workspace import Workspace
from riffle.escaping import as_utf8
from riffle.formats.bad_input import BadInputError, fail
from riffle.formats.files.discovery import InputFile
from riffle.storage.atomic import PendingFile


class RejectTally:
    def __init__(self) -> None:
        self.reasons: Counter[str] = Counter()
        self._files = {key: dict[str, None]() for key in ("rejected_in", "files_cut", "files_rejected")}

    def add(self, file: str, error: BadInputError) -> None:
        self.reasons[error.reason] += error.rows
        for names in compress(self._files.values(), (True, error.is_cut, error.is_whole_file)):
            names[file] = None

    def result(self) -> dict[str, Any]:
        """As `count_rows` takes it."""
        return {"rejected": dict(self.reasons), **{key: list(names) for key, names in self._files.items()}}


@dataclass
class _Kept:
    file: PendingFile
    rows: int = 0


class Rejects:
    """Takes the bad records of one unit. Unless they are to be skipped, it raises the first."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._parts: dict[str | None, tuple[InputFile, str]] = {}
        self._kept: dict[str, _Kept] = {}
        self._tally = RejectTally()

    def expect(self, file: InputFile, part: str) -> None:
        """From here on, the bad records of that file go to the part of this number."""
        self._parts[str(file.path)] = file, part

    def __call__(self, error: BadInputError) -> None:
        source, part = self._parts[error.path]
        if not source.reading.skip:
            fail(error)
        if (name := f"_rejected/{source.folder}/part-{part}.jsonl") not in self._kept:
            self._kept[name] = _Kept(self._workspace.create_aside(name))
        original = error.original.decode(errors="replace")
        entry: dict[str, Any] = {
            "file": as_utf8(source.name),
            "place": error.place or "the whole file",
            "reason": error.reason,
            "message": error.problem,
            "rows": error.rows,
            "original": original,
        }
        if original.encode() != error.original:
            entry["original_base64"] = base64.b64encode(error.original).decode()
        kept = self._kept[name]
        kept.file.write(msgspec.json.encode(entry) + b"\n")
        kept.rows += error.rows
        self._tally.add(source.name, error)

    @property
    def rows(self) -> int:
        return self._tally.reasons.total()

    def finish(self) -> dict[str, Any]:
        """What to add to the unit's result."""
        for kept in self._kept.values():
            self._workspace.keep(kept.file, kept.rows)
        return self._tally.result() if self._kept else {}
