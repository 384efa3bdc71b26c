"""From a document in a token file that riffle wrote to the row that has its text, by the output's records."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from riffle.engine.ledger import records_folder
from riffle.engine.plan import has_plan
from riffle.engine.records import load_record

_Run = tuple[str, int, int]
"""A shard, a row in it, and how many rows follow each other from there."""


class Shards:
    def __init__(self) -> None:
        self._by_output: dict[Path, dict[Path, list[_Run]]] = {}

    def behind(self, file: Path, document: int) -> dict[str, Any]:
        """Empty where no record tells."""
        file = Path(os.path.abspath(file))
        if (output := next(filter(has_plan, file.parents), None)) is None:
            return {}
        if output not in self._by_output:
            self._by_output[output] = _runs_by_file(output)
        for shard, first, count in self._by_output[output].get(file.with_suffix(""), ()):
            if document < count:
                return {"shard": shard, "shard_row": first + document}
            document -= count
        return {}


def _runs_by_file(output: Path) -> dict[Path, list[_Run]]:
    records = filter(None, map(load_record, records_folder(output, "tokenize").glob("*.json")))
    results = [record.result for record in records if "pieces" in record.result]
    sizes = defaultdict[str, dict[int, int]](dict)
    for piece in (piece for result in results for piece in result["pieces"]):
        sizes[piece["file"]][piece["index"]] = piece["records"]

    def runs_of(piece: dict[str, Any]) -> list[_Run]:
        before = sum(records for index, records in sizes[piece["file"]].items() if index < piece["index"])
        shard = os.path.normpath(output.resolve() / piece["file"])
        return [(shard, before + first, count) for first, count in piece["runs"]]

    return {
        output / result["prefix"]: [run for piece in result["pieces"] for run in runs_of(piece)]
        for result in results
        if result["prefix"]
    }
