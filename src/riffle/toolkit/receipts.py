"""Which inputs of `annotate_v2` are finished.

Each file stands alone, as in the toolkit: runs with other globs or settings may share the folder, and an input may be
deleted once it is done. So there is no plan, only a receipt for each file that says what made it.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from riffle.engine.plan import BOOKKEEPING
from riffle.engine.records import Read, Record, Written, load_record
from riffle.errors import DataError
from riffle.formats.files.discovery import InputFile, changed_while_read
from riffle.formats.reader import peek_all
from riffle.storage.atomic import PendingFile, replace_file
from riffle.storage.identity import hash_value


def output_name(name: str) -> str:
    return str(PurePosixPath(name).with_suffix(".parquet"))


@dataclass(frozen=True)
class Target:
    """The Parquet file of one input."""

    output: Path
    source: InputFile

    @property
    def name(self) -> str:
        return output_name(self.source.name)

    @property
    def path(self) -> Path:
        return self.output / self.name

    @property
    def _receipt(self) -> Path:
        return self.output / BOOKKEEPING / "receipts" / f"{hash_value(self.name)}.json"

    def is_finished(self, columns: list[str]) -> bool:
        """Raises if its name is taken by a file that must not be replaced."""
        if not self.path.exists():
            return False
        record, size = load_record(self._receipt), self.path.stat().st_size
        if record and record.written[0].size == size:
            return self._is_current(record)
        peeks = peek_all([InputFile(self.name, self.path, size, 0)], skip_unreadable=True)
        schema = next((peeked.schema for _, peeked in peeks), None)
        if schema is not None and set(columns) <= set(schema.names):
            return True
        if record and schema is None:  # It is riffle's, and was cut since.
            return False
        raise self._in_the_way("is no whole, annotated Parquet file")

    def _is_current(self, record: Record) -> bool:
        (read,), source = record.read, self.source
        if read.is_untouched(source):
            return True
        if read.size == source.size and read.has_same_bytes(source):
            replace_file(self._receipt, dataclasses.replace(record, read=[read.with_times_of(source)]).encode())
            return True
        if record.result["source"] != str(source.path.resolve()):
            raise self._in_the_way(f"was made from another file, {record.result['source']}")
        return False

    def _in_the_way(self, problem: str) -> DataError:
        message = f"{self.source.path}: its output {self.path} {problem}. Move that away, then run again."
        return DataError(message, str(self.source.path))

    def publish(self, file: PendingFile, rows: int, settings: dict[str, Any]) -> None:
        source = self.source
        read = Read.of(source, [(0, source.size)])
        status = source.path.stat()
        if (status.st_size, status.st_mtime_ns) != (source.size, source.mtime_ns):
            raise changed_while_read(source)
        file.seal()
        written = Written(self.name, rows, file.size, file.checksum)
        record = Record([written], [read], {"source": str(source.path.resolve()), "settings": settings})
        # In this order, a kill cannot leave an old file with a new receipt, or a new file without one.
        if (old := load_record(self._receipt)) and old.read != record.read:
            self.path.unlink(missing_ok=True)
        replace_file(self._receipt, record.encode())
        file.replace()


def finished_files(output: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and settings of each, whichever run made it."""
    for record in filter(None, map(load_record, (output / BOOKKEEPING / "receipts").glob("*.json"))):
        if (output / record.written[0].name).exists():
            yield record.written[0].name, record.result["settings"]
