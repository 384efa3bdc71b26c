"""From a document in a token file that riffle wrote to the row that has its text, by the output's records."""

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import starmap, zip_longest
from pathlib import Path
from typing import Any

from riffle.engine.ledger import records_folder
from riffle.engine.plan import has_plan
from riffle.engine.records import Read, load_record
from riffle.formats.files.discovery import describe_file
from riffle.formats.files.options import STRICT


@dataclass
class _Piece:
    shard: Path
    read: Read | None
    """None for a shard of the same output."""
    runs: list[tuple[int, int]]
    """A row of the shard, and how many rows follow each other from there."""

    @cached_property
    def is_as_tokenized(self) -> bool:
        if not self.shard.is_file():
            return False
        file = describe_file(self.shard.name, self.shard, STRICT)
        return self.read is None or self.read.is_untouched(file) or self.read.has_same_bytes(file)


class Shards:
    def __init__(self) -> None:
        self._by_output: dict[Path, dict[Path, list[_Piece]]] = {}

    def behind(self, file: Path, document: int) -> dict[str, Any]:
        """Empty where no record tells, or the shard has changed."""
        file = Path(os.path.abspath(file))
        if (output := next(filter(has_plan, file.parents), None)) is None:
            return {}
        if output not in self._by_output:
            self._by_output[output] = _pieces_by_prefix(output)
        for piece in self._by_output[output].get(file.with_suffix(""), ()):
            for first, count in piece.runs:
                if document < count:
                    return {"shard": str(piece.shard), "shard_row": first + document} if piece.is_as_tokenized else {}
                document -= count
        return {}


def _pieces_by_prefix(output: Path) -> dict[Path, list[_Piece]]:
    found = filter(None, map(load_record, records_folder(output, "tokenize").glob("*.json")))
    records = [record for record in found if "pieces" in record.result]
    sizes = defaultdict[str, dict[int, int]](dict)
    for piece in (piece for record in records for piece in record.result["pieces"]):
        sizes[piece["file"]][piece["index"]] = piece["records"]

    def placed(piece: dict[str, Any], read: Read | None) -> _Piece:
        before = sum(count for index, count in sizes[piece["file"]].items() if index < piece["index"])
        shard = Path(os.path.normpath(output.resolve() / piece["file"]))
        return _Piece(shard, read, [(before + first, count) for first, count in piece["runs"]])

    return {
        output / record.result["prefix"]: list(starmap(placed, zip_longest(record.result["pieces"], record.read)))
        for record in records
        if record.result["prefix"]
    }
