"""Bad records that a unit skips, kept in `_rejected/`."""

import base64
from collections import Counter
from typing import Any

import msgspec

from riffle.engine.workspace import Workspace
from riffle.formats.discovery import InputFile
from riffle.formats.faults import BadInputError, fail
from riffle.storage.atomic import PendingFile


class Rejects:
    """Takes the bad records of one unit. Unless they are to be skipped, it raises the first."""

    def __init__(self, workspace: Workspace, file: InputFile, part: int, suffix: str = "") -> None:
        self._workspace, self._input = workspace, file
        self._name = f"_rejected/{file.folder}/part-{part:06}{suffix}.jsonl"
        self._file: PendingFile | None = None
        self._reasons: Counter[str] = Counter()
        self._is_cut = self._is_whole_file = False

    def __call__(self, error: BadInputError) -> None:
        if not self._input.reading.skip:
            fail(error)
        self._file = self._file or self._workspace.create_aside(self._name)
        original = error.original.decode(errors="replace")
        entry: dict[str, Any] = {
            "file": self._input.name.encode(errors="replace").decode(),
            "place": error.place or "the whole file",
            "reason": error.reason,
            "message": error.problem,
            "rows": error.rows,
            "original": original,
        }
        if original.encode() != error.original:
            entry["original_base64"] = base64.b64encode(error.original).decode()
        self._file.write(msgspec.json.encode(entry) + b"\n")
        self._reasons[error.reason] += error.rows
        self._is_cut |= error.is_cut
        self._is_whole_file |= error.is_whole_file

    @property
    def rows(self) -> int:
        return self._reasons.total()

    def finish(self) -> dict[str, Any]:
        """What to add to the unit's result."""
        if self._file is None:
            return {}
        self._workspace.keep(self._file, self.rows)
        name = [self._input.name]
        return {
            "rejected": dict(self._reasons),
            "files_cut": name * self._is_cut,
            "files_rejected": name * self._is_whole_file,
        }
