"""Any text format, read from its start through the reader that the stages use."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

import msgspec

from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece
from riffle.formats.jsonl.lines import Lines
from riffle.formats.jsonl.parse import decode_rows
from riffle.formats.reader import PieceReader
from riffle.inspect.party.records import SCAN_BUDGET, RecordFile, ShownRow
from riffle.storage.fetching import transfer_cost

# Small, so that the first record does not wait for many others.
_BATCH_BYTES = 1 << 18
# Decompressing, or parsing CSV or an array, beside passing over plain lines.
_SLOWDOWN = 8
_HEAD_BYTES = 32 << 20


def whole_reader(file: InputFile) -> PieceReader:
    return PieceReader(Piece.whole(file), glance=True)


def value_at(file: InputFile, offset: int) -> Any:
    """The line of plain JSONL that begins there, repaired as the stages repair it; or their error for it."""
    (lines,) = PieceReader(Piece(file, 0, offset, offset + 1)).lines()
    return decode_rows(lines)[0]


class StreamFile(RecordFile):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        self.scan_cost = max(file.size * _SLOWDOWN, transfer_cost(file.path, file.size))
        self._count: int | None = None

    def count(self) -> int:
        if self._count is None:
            self._count = sum(map(len, self._batches(needed=())))
        return self._count

    def count_within_budget(self) -> int:
        if self.scan_cost <= SCAN_BUDGET:
            return self.count()
        rows = size = 0
        for lines in self._batches():
            rows, size = rows + len(lines), size + len(lines.data)
            if max(size, transfer_cost(self.file.path, size)) >= _HEAD_BYTES:
                break
        return rows

    def read(self, numbers: Iterable[int]) -> Iterator[ShownRow]:
        wanted, passed = iter(numbers), 0
        number = next(wanted, None)
        needed = numbers if isinstance(numbers, range) else set(numbers) if isinstance(numbers, list) else None
        for lines in self._batches(needed):
            while number is not None and number < passed + len(lines):
                yield ShownRow(_decode(lines.part(number - passed, number - passed + 1)), self.file.path, number)
                number = next(wanted, None)
            if number is None:
                return
            passed += len(lines)
        self._count = passed

    def _batches(self, needed: Container[int] | None = None) -> Iterator[Lines]:
        return whole_reader(self.file).lines(_BATCH_BYTES, needed=needed)


def _decode(line: Lines) -> Any:
    """The stages take only objects, but any value can be looked at."""
    try:
        return msgspec.json.decode(line.data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return decode_rows(line)[0]
