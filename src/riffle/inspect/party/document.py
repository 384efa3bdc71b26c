"""A file that is one JSON object over many lines, as an agent's trajectory is."""

import codecs
import json
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any

import msgspec

from riffle.formats.discovery import InputFile
from riffle.inspect.party.records import SCAN_BUDGET, Record, RecordFile


def is_one_object(file: InputFile) -> bool:
    if file.path.suffix.lower() not in (".json", ".traj") or file.size > SCAN_BUDGET:
        return False
    try:
        with open(file.path, "rb") as stream:
            opens_object = stream.peek(8).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
        return opens_object and isinstance(_decode(file), dict)
    except (OSError, ValueError, RecursionError):
        return False


def _decode(file: InputFile) -> Any:
    data = file.path.read_bytes().removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        json.loads(data.decode())  # Raises, unless the only fault is one that the shared reader repairs, such as NaN.
        from riffle.formats.json_parse import decode_line

        return decode_line(data)


class DocumentFile(RecordFile):
    def __init__(self, file: InputFile) -> None:
        super().__init__(file)
        self.scan_cost = file.size

    def count(self) -> int:
        return 1

    def read(self, numbers: Iterable[int]) -> Iterator[Record]:
        return (Record(_decode(self.file), self.file.path, 0) for _ in takewhile(lambda number: number == 0, numbers))
