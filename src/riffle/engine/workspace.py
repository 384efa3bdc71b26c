"""What a running unit writes through, and the steps that publish its files."""

import dataclasses
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from riffle.engine.ledger import records_folder
from riffle.engine.plan import plan_stands
from riffle.engine.records import Read, Record, Written, load_record
from riffle.engine.spills import require_spills_in_reach
from riffle.errors import DataError, RiffleError
from riffle.formats.discovery import InputFile
from riffle.storage.atomic import PendingFile, replace_file
from riffle.storage.identity import Span, hash_file, hash_spans

_REPORT_SECONDS = 0.2


class Workspace:
    def __init__(
        self, output: Path, memory: int, advance: Callable[[int], None], *, durable: bool, top: str = ""
    ) -> None:
        """`top` leads from `output` to the output that the user named."""
        self.output, self._top = output, top
        self.memory = memory
        """The bytes of data that the unit may hold."""
        self.advance = advance
        """Reports progress, in bytes of the unit's size."""
        self._durable = durable
        self.created: list[PendingFile] = []
        self.kept: list[tuple[PendingFile, Written]] = []
        self.reads: list[Read] = []

    def create(self, name: str) -> PendingFile:
        """A file for this name in the output. It is deleted when the unit ends, unless it is kept."""
        self.created.append(PendingFile(self.output / name, durable=self._durable))
        return self.created[-1]

    def create_aside(self, name: str) -> PendingFile:
        """As `create`, for a name in a folder of rows that are set aside."""
        return self.create(self._top + name)

    def keep(self, file: PendingFile, rows: int) -> None:
        """Have this finished file published along with the unit's record."""
        file.seal()
        name = file.target.relative_to(self.output).as_posix()
        self.kept.append((file, Written(name, rows, file.size, file.checksum)))

    def note_read(self, file: InputFile, spans: list[Span]) -> None:
        """Tie the unit's record to these bytes, so that a change to them outdates it."""
        self.reads.append(Read(file.name, file.size, file.mtime_ns, spans, hash_spans(file.path, spans)))


class _Seldom:
    """Each report wakes the leader, which takes a core from the workers."""

    def __init__(self, advance: Callable[[int], None]) -> None:
        self._advance, self._unreported, self._last = advance, 0, time.monotonic()

    def __call__(self, size: int) -> None:
        self._unreported += size
        if (now := time.monotonic()) - self._last >= _REPORT_SECONDS:
            self._advance(self._unreported)
            self._unreported, self._last = 0, now


@dataclass(frozen=True, kw_only=True)
class UnitTask:
    """Runs one unit and publishes it, wherever an executor puts it. Running it twice is harmless."""

    output: Path
    plan_id: str
    phase: str
    key: str
    work: Callable[[Workspace], dict[str, Any]]
    inputs: tuple[InputFile, ...]
    memory: int
    durable: bool
    top: str

    def __call__(self, advance: Callable[[int], None]) -> Record:
        workspace = Workspace(self.output, self.memory, _Seldom(advance), durable=self.durable, top=self.top)
        require_spills_in_reach(self.output)
        try:
            result = self.work(workspace)
            self._check_plan()
            return self._publish(workspace, result)
        finally:
            for file in workspace.created:
                file.discard()

    def _check_plan(self) -> None:
        for file in self.inputs:
            status = file.path.stat()
            if (status.st_size, status.st_mtime_ns) != (file.size, file.mtime_ns):
                message = f"{file.path}: changed while it was being read. Run again when it is complete."
                raise DataError(message, str(file.path))
        if not plan_stands(self.output, self.plan_id):
            raise RiffleError(f"Another run has taken over {self.output} with other settings or inputs.")

    def _publish(self, workspace: Workspace, result: dict[str, Any]) -> Record:
        folder = records_folder(self.output, self.phase)
        record = Record([written for _, written in workspace.kept], workspace.reads, result)
        # After a kill between a file and its record, the intent shows that the file is riffle's.
        intent = folder / f"{self.key}.{secrets.token_hex(6)}.intent"
        if record.written:
            replace_file(intent, record.encode(), durable=False)
        winners = [self._publish_file(file, written, intent) for file, written in workspace.kept]
        record = dataclasses.replace(record, written=winners)
        # A record that a power cut loses costs only its unit, so it is not synced.
        with PendingFile(folder / f"{self.key}.json", durable=False) as file:
            file.write(record.encode())
            file.publish()
        intent.unlink(missing_ok=True)
        return record

    def _publish_file(self, file: PendingFile, ours: Written, intent: Path) -> Written:
        if file.publish():
            return ours
        checksum = hash_file(file.target)
        if checksum == ours.checksum:
            return ours
        # Intents are read before the record: a writer drops its intent only once the record is there.
        paths = [*(set(intent.parent.glob(f"{self.key}.*.intent")) - {intent}), intent.with_name(f"{self.key}.json")]
        claims = [w for record in filter(None, map(load_record, paths)) for w in record.written if w.name == ours.name]
        if not claims:
            raise RiffleError(f"{file.target} is in the way, and riffle has no record of it. Move it, then run again.")
        winner = next((claim for claim in claims if claim.checksum == checksum), None)
        if winner is None:
            file.replace()  # It is riffle's, but was damaged since.
        return winner or ours
