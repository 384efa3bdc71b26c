"""Plan the three phases of a deduplication."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import Unpack

from riffle.engine.call import Call, Step
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.options import Options, Running
from riffle.engine.records import Record
from riffle.engine.spills import SPILLS
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit, piece_unit
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.formats.chats import describe_chats
from riffle.formats.discovery import Input
from riffle.formats.estimate import Volume
from riffle.formats.pieces import Piece, largest_piece, split
from riffle.formats.strays import open_input
from riffle.stages.dedup import runs
from riffle.stages.dedup.hashing import HASHED, HASHES, hash_piece, warm_up
from riffle.stages.dedup.matching import ALL_HASHES, REPEAT, Hashed, Match, divide
from riffle.stages.dedup.places import Places, spell_place
from riffle.stages.dedup.writing import Matches, Write
from riffle.stages.part_folders import require_room_for_parts
from riffle.stages.peeking import peek_for_text
from riffle.storage.identity import hash_value

DEDUP_STEPS = [Step("dedup", phase) for phase in ("hash", "match", "write")]

# Small partitions keep all workers busy. But each reads from every piece, so they grow with the corpus.
_PARTITIONS_BEFORE_GROWING = 64
_SMALLEST_PARTITION_ROWS = 1 << 17
_LARGEST_PARTITION_ROWS = 1 << 23


def dedup(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    text_field: str = "text",
    normalize: bool = False,
    **running: Unpack[Running],
) -> Summary:
    """Write the first row with each text, files taken in sorted order, to `output/NAME/part-NNNNNN.*`.

    The others go to `output/_dropped/`, each with the place of the row that it repeats. With `normalize`,
    texts that differ only in case, or in the kind and amount of their white space, count as one.
    """
    call, options = Call.of("dedup", locals(), Path(output)), Options.checked(**running)
    settings = DedupSettings(text_field, normalize)

    def lead(executor: Executor) -> Summary:
        source = open_input(input, options.reading)
        require_room_for_parts(source, call.output)
        return Job(dedup_stage(source, settings, executor), call.output, executor).run()

    return launch(call, options, DEDUP_STEPS, lead)


@dataclass(frozen=True)
class DedupSettings:
    text_field: str
    normalize: bool

    def describe(self) -> dict[str, Any]:
        # Each version of Unicode gives a few more letters a case.
        unicode = {"Unicode version": unicodedata.unidata_version} if self.normalize else {}
        chats = describe_chats(self.text_field)
        return {"--text-field": self.text_field, "--normalize": self.normalize, **unicode, **chats}


def dedup_stage(source: Input, settings: DedupSettings, executor: Executor) -> Stage:
    peek_for_text(source, settings.text_field, executor)
    pieces = split(source.files)
    return Stage(
        name="dedup",
        input=source,
        settings=settings.describe(),
        phases=[
            Phase(name="hash", units=lambda _: [_hash_unit(piece, settings) for piece in pieces]),
            Phase(name="match", units=lambda done: _Planner(pieces, done["hash"], settings).match_units(), spills=True),
            Phase(name="write", units=lambda done: list(_Planner(pieces, done["hash"], settings).write_units())),
        ],
        summarize=_summarize,
        warm_up=partial(warm_up, settings.normalize),
        forecast=partial(forecast_dedup, len(pieces)),
    )


def forecast_dedup(pieces: int, volume: Volume) -> Forecast:
    """Dropped rows are written too, so the size hardly depends on how many there are."""
    return Forecast(
        units=2 * pieces + _partitions(volume.rows) + 1,
        files=max(pieces, volume.bytes // largest_piece()),
        bytes=volume.bytes + HASHED.itemsize * volume.rows,
        spill_bytes=REPEAT.itemsize * volume.rows,
    )


def _hash_unit(piece: Piece, settings: DedupSettings) -> Unit:
    identity = [settings.describe(), runs.VERSION]
    name = f"{HASHES}/{hash_value([identity, piece.identity])}.runs"
    return piece_unit(piece, identity, partial(hash_piece, piece, settings.text_field, settings.normalize, name))


def _partitions(rows: int) -> int:
    return -(-rows // min(max(rows // _PARTITIONS_BEFORE_GROWING, _SMALLEST_PARTITION_ROWS), _LARGEST_PARTITION_ROWS))


def _summarize(records: Records) -> dict[str, Any]:
    return {
        **count_rows(records["hash"], records["write"]),
        "rows_dropped": sum(record.result["dropped"] for record in records["write"]),
        "repairs": count_repairs([*records["hash"], *records["write"]]),
    }


@dataclass(frozen=True)
class _Known:
    """A piece that has rows, once they are hashed."""

    piece: Piece
    record: Record
    hashed: Hashed
    history: str
    """Stands for the texts and their places, in this piece and in all before it."""


class _Planner:
    """Plans the later phases from the records of the first."""

    def __init__(self, pieces: list[Piece], records: list[Record], settings: DedupSettings) -> None:
        self._settings = settings
        self._known: list[_Known] = []
        self._places: list[bytes] = []
        self._rows, lines, history = 0, 0, ""
        for piece, record in zip(pieces, records, strict=True):
            result = record.result
            if not piece.index:
                self._places.append(spell_place("kept_", piece.file.name, result["is_parquet"]))
                lines = 0
            if result["rows"]:
                (file,) = (file for file in record.written if not file.aside)
                history = hash_value([history, piece.file.name, result["is_parquet"], lines, file.checksum])
                hashed = Hashed(file.name, len(self._places) - 1, self._rows, lines)
                self._known.append(_Known(piece, record, hashed, history))
            self._rows, lines = self._rows + result["rows"], lines + result["lines"]
        partitions, names = _partitions(self._rows), [piece.file.name for piece in pieces]
        prefix = f"{SPILLS}/{hash_value([history, names, partitions, runs.VERSION])}"
        places = Places(f"{prefix}-places.runs", max(map(len, self._places), default=0))
        self._matches = Matches(prefix, partitions, places)

    def match_units(self) -> list[Unit]:
        if not self._rows:
            return []
        matches, pieces = self._matches, [known.hashed for known in self._known]
        rows = -(-self._rows // matches.partitions)
        units = [
            Unit(
                label=f"partition {number + 1} of the hashes",
                identity=matches.spill(number),
                work=Match(pieces=pieces, hashes=hashes, rows=rows, spill=matches.spill(number)),
                size=rows * HASHED.itemsize,
            )
            for number, hashes in enumerate(divide(ALL_HASHES, matches.partitions))
        ]
        list_files = partial(matches.places.write, self._places)
        return [*units, Unit(label="the list of input files", identity=matches.places.spill, work=list_files, size=0)]

    def write_units(self) -> Iterator[Unit]:
        """What a piece drops depends on the pieces before it, and not on those after."""
        for known in self._known:
            result, first = known.record.result, known.hashed.rows_before
            write = Write(
                piece=known.piece,
                rows=range(first, first + result["rows"]),
                lines_before=known.hashed.lines_before,
                has_bad_rows="rejected" in result,
                text_field=self._settings.text_field,
                matches=self._matches,
            )
            yield piece_unit(known.piece, [known.history, known.record.read[0].checksum], write)
