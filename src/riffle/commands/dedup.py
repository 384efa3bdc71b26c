"""`riffle dedup`: hash each piece, match the hashes, then write first rows as parts and repeats to `_dropped/`."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from typing_extensions import Unpack

from riffle.commands.parts import LineParts, require_room_for_parts, write_parts
from riffle.commands.peeking import peek_for_text
from riffle.engine.call import Call, QueuedPhase
from riffle.engine.executors.base import Executor
from riffle.engine.job import Job
from riffle.engine.launch import launch
from riffle.engine.loop import Loop
from riffle.engine.options import Running
from riffle.engine.records import BOOKKEEPING, SPILLS, Record
from riffle.engine.regrouping import is_due
from riffle.engine.stage import Forecast, Phase, Records, Stage, Unit, piece_unit
from riffle.engine.summary import Summary, count_repairs, count_rows
from riffle.engine.workspace import Workspace
from riffle.errors import explaining_os_errors
from riffle.escaping import as_utf8
from riffle.formats.batch import Batch
from riffle.formats.columns.chats import describe_chats
from riffle.formats.columns.names import holders
from riffle.formats.files.discovery import Input
from riffle.formats.files.estimate import Volume
from riffle.formats.files.opening import open_input
from riffle.formats.files.pieces import Piece, largest_piece, split
from riffle.formats.parquet.write import PartWriter
from riffle.formats.reader import PieceReader, View, as_lines, warm_up_as_stored
from riffle.kernels.buffers import value_bytes
from riffle.keys import Comparing, TextField
from riffle.steps.dedup import runs
from riffle.steps.dedup.likeness import HASHED, MIN_HASHES, Likeness
from riffle.steps.dedup.matching import REPEAT, Hashed, placed_entry
from riffle.steps.dedup.signatures import EntryWriter, Sign
from riffle.steps.dedup.verdicts import DropRepeats, Matches, digits, partitions
from riffle.storage.atomic import PendingFile
from riffle.storage.identity import hash_value
from riffle.storage.places import Place, local_side

HASHES = f"{BOOKKEEPING}/hashes"
"""They outlast the job, so that --update need not parse the files that it has seen. Those of bands are too large."""

DEDUP_PHASES = [
    QueuedPhase("dedup", phase) for phase in ("hash", "regroup-hashes", "match", "regroup-repeats", "write")
]


@explaining_os_errors()
def dedup(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    text_field: str = TextField.text_field,
    normalize: bool = Comparing.normalize,
    near: bool = Comparing.near,
    threshold: float | None = None,
    **running: Unpack[Running],
) -> Summary:
    """Write the first row with each text, files taken in sorted order, to `output/NAME/part-NNNNNN.*`.

    The others go to `output/_dropped/`, each with the place of the row that it repeats. With `normalize`,
    texts that differ only in case, or in the kind and amount of their white space, count as one. With `near`, so do
    those whose shingles have a Jaccard similarity of `threshold` or more, 0.75 by default.
    """
    call, options = Call.writing("dedup", locals(), output)
    settings = DedupSettings(text_field, Likeness.of(Comparing(normalize=normalize, near=near, threshold=threshold)))

    def lead(executor: Executor) -> Summary:
        source = open_input(input, options.reading)
        require_room_for_parts(source, call.output)
        return Job(dedup_stage(source, settings, executor, call.output), call.output, executor).run()

    return launch(call, options, DEDUP_PHASES, lead)


@dataclass(frozen=True)
class DedupSettings:
    text_field: str
    likeness: Likeness

    def describe(self) -> dict[str, Any]:
        own = {"--text-field": self.text_field, "--normalize": self.likeness.normalize}
        near = {"--near": {"--threshold": self.likeness.threshold}} if self.likeness.is_near else {}
        return own | near | self.likeness.describe() | describe_chats(self.text_field)


def dedup_stage(source: Input, settings: DedupSettings, executor: Executor, output: Place) -> Stage:
    # Hashes spare an update the reading of its input. They are searched in many small reads, so they need a disk.
    folder = SPILLS if settings.likeness.is_near or local_side(output) != output else HASHES
    peek_for_text(source, settings.text_field, executor)
    pieces = split(source.files)

    def planned(name: str, units: Callable[[_Planner], Iterable[Unit]], *, spills: bool = True) -> Phase:
        return Phase(name=name, units=lambda done: list(units(_Planner(pieces, done["hash"], settings))), spills=spills)

    return Stage(
        name="dedup",
        input=source,
        settings=settings.describe(),
        phases=[
            Phase(
                name="hash",
                units=lambda _: [_hash_unit(piece, settings, folder) for piece in pieces],
                leaves_spills=folder == SPILLS,
            ),
            planned("regroup-hashes", lambda planner: planner.matches.regroup_hashes(planner.hashed)),
            planned("match", _Planner.match_units),
            planned("regroup-repeats", lambda planner: planner.matches.regroup_repeats()),
            planned("write", _Planner.write_units, spills=False),
        ],
        summarize=_summarize,
        warm_up=partial(_warm_up, settings.likeness),
        forecast=partial(_forecast, len(pieces), settings.likeness),
    )


def _forecast(pieces: int, likeness: Likeness, volume: Volume) -> Forecast:
    """Dropped rows are written too, so the size hardly depends on how many there are."""
    entries = volume.rows * (1 + likeness.bands[0])
    kept, spilled = (
        (MIN_HASHES + HASHED.itemsize, likeness.entry.itemsize) if likeness.is_near else (HASHED.itemsize, 0)
    )
    copies = 1 + is_due(pieces, partitions(entries))
    return Forecast(
        units=2 * pieces + partitions(entries) + 1,
        files=max(pieces, volume.bytes // largest_piece()),
        bytes=volume.bytes + kept * volume.rows,
        spill_bytes=copies * REPEAT.itemsize * volume.rows
        + (spilled + (copies - 1) * placed_entry(likeness).itemsize) * entries,
    )


def _hash_unit(piece: Piece, settings: DedupSettings, folder: str) -> Unit:
    identity = [settings.describe(), runs.VERSION]
    name = f"{folder}/{hash_value([identity, piece.identity])}.runs"
    # Those of a local output that was copied to a store lie in the wrong place.
    identity += [folder] * (folder == SPILLS and not settings.likeness.is_near)
    return piece_unit(piece, identity, partial(_hash_piece, piece, settings, name))


def _hash_piece(piece: Piece, settings: DedupSettings, name: str, workspace: Workspace) -> dict[str, Any]:
    loop, file = Loop(workspace), workspace.create(name)
    noter = EntryWriter(file, Sign(likeness=settings.likeness), "line")
    for batch in loop.read([piece], View(settings.text_field, columns=holders(settings.text_field), as_stored=True)):
        noter.add(batch)
    workspace.keep(file, noter.finish())
    return loop.result() | {
        "lines": loop.reader.lines_read,
        "is_parquet": loop.reader.is_columnar,
        "place": loop.reader.place,
        **({"records": loop.reader.records_read} if settings.likeness.is_near else {}),
    }


def _warm_up(likeness: Likeness) -> None:
    warm_up_as_stored()
    Sign(likeness=likeness).warm_up()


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
    records_before: int
    history: str
    """Stands for the texts and their places, in this piece and in all before it."""


class _Planner:
    """Plans the later phases from the records of the first."""

    def __init__(self, pieces: list[Piece], records: list[Record], settings: DedupSettings) -> None:
        self._settings = settings
        self._known: list[_Known] = []
        self._places: list[bytes] = []
        self._rows, entries, lines, records_before, history = 0, 0, 0, 0, ""
        for piece, record in zip(pieces, records, strict=True):
            result = record.result
            if not piece.index:
                place = result.get("place") or ("row" if result["is_parquet"] else "line")  # Older records lack it.
                self._places.append(_spell_place("kept_", piece.file.name, place))
                lines = records_before = 0
            if result["rows"]:
                (file,) = (file for file in record.written if not file.aside)
                history = hash_value([history, piece.file.name, result["is_parquet"], lines, file.checksum])
                hashed = Hashed(file.name, len(self._places) - 1, self._rows, lines)
                self._known.append(_Known(piece, record, hashed, records_before, history))
                entries += file.rows
            self._rows, lines = self._rows + result["rows"], lines + result["lines"]
            records_before += result.get("records", 0)
        names = [piece.file.name for piece in pieces]
        self._near = [settings.likeness.threshold] * settings.likeness.is_near
        prefix = (
            f"{SPILLS}/{hash_value([history, names, partitions(entries), runs.VERSION, *self._near, REPEAT.names])}"
        )
        self.hashed = [known.hashed for known in self._known]
        self.matches = Matches.of(
            prefix, entries, self._places, settings.likeness, pieces=len(self.hashed), rows=self._rows
        )

    def match_units(self) -> list[Unit]:
        return self.matches.units(self.hashed, self._places)

    def write_units(self) -> Iterator[Unit]:
        """What a piece drops depends on the pieces before it, and not on those after."""
        for known in self._known:
            result, first = known.record.result, known.hashed.rows_before
            write = _Write(
                piece=known.piece,
                rows=range(first, first + result["rows"]),
                lines_before=known.hashed.lines_before,
                records_before=known.records_before,
                is_parquet=result["is_parquet"],
                has_bad_rows="rejected" in result,
                text_field=self._settings.text_field,
                matches=self.matches,
            )
            yield piece_unit(known.piece, [known.history, known.record.read[0].checksum, *self._near], write)


def _spell_place(prefix: str, file: str, place: str) -> bytes:
    """The JSON of a file and a place, as `_rejected/` has them, up to the number that ends the place."""
    name = as_utf8(file)
    return msgspec.json.encode({f"{prefix}file": name, f"{prefix}place": f"{place} "})[1:-2]


@dataclass(frozen=True, kw_only=True)
class _Write:
    piece: Piece
    rows: range
    """Their indices in the whole input."""
    lines_before: int
    records_before: int
    is_parquet: bool
    has_bad_rows: bool
    text_field: str
    matches: Matches

    def __call__(self, workspace: Workspace) -> dict[str, Any]:
        dropped, piece = _Dropped(workspace, self), self.piece
        loop = Loop(workspace, [DropRepeats(matches=self.matches)], rows=self.rows, dropped=dropped.write)
        is_near = self.matches.likeness.is_near
        # The first phase has set bad rows aside, but only parsing finds them again.
        view = View(self.text_field if self.has_bad_rows or is_near else None, as_stored=True)
        batches = loop.through(loop.read_again(piece if self.has_bad_rows else _unchecked(piece), view, len(self.rows)))
        batches = self._signed(batches, workspace) if is_near else batches
        if self.is_parquet:
            notes = PieceReader(piece).peek().notes
            write_parts(batches, workspace, piece, "parquet", lambda create: PartWriter(create, notes))
        else:
            write_parts(batches, workspace, piece, "jsonl", LineParts)
        return dropped.finish()

    def _signed(self, batches: Iterable[Batch], workspace: Workspace) -> Iterator[Batch]:
        """For a later build's `against`."""
        keeper = Sign(likeness=self.matches.likeness).keeper(workspace, hash_value(self.piece.identity))
        name = pa.scalar(as_utf8(self.piece.file.name), pa.large_string())
        for batch in batches:
            keeper.add(batch, pa.repeat(name, len(batch)), batch.places["record"] + self.records_before)
            yield batch
        keeper.finish()


def _unchecked(piece: Piece) -> Piece:
    """Lines are parsed on reading only where bad ones are to be skipped."""
    return replace(piece, file=replace(piece.file, reading=replace(piece.file.reading, skip=False)))


class _Dropped:
    def __init__(self, workspace: Workspace, unit: _Write) -> None:
        self._workspace, self._unit = workspace, unit
        self._opening = b"{" + _spell_place("", unit.piece.file.name, PieceReader(unit.piece).place)
        self._file: PendingFile | None = None
        self._rows = 0
        self._repairs: Counter[str] = Counter()

    def write(self, batch: Batch, steps: pa.Array, reasons: pa.Array, kept_places: Any) -> None:
        piece = self._unit.piece
        name = f"_dropped/{piece.file.folder}/part-{piece.index:06}.jsonl"
        self._file = self._file or self._workspace.create_aside(name)
        cells = [
            *(self._opening, digits(batch.places["line"] + self._unit.lines_before), b'",'),
            *(kept_places.view(pa.large_binary()), b'","row":'),
            *(pc.binary_slice(as_lines(batch, self._repairs), 0, -1), b"}\n"),
        ]
        typed = (pa.scalar(cell, pa.large_binary()) if isinstance(cell, bytes) else cell for cell in (*cells, b""))
        self._file.write(value_bytes(pc.binary_join_element_wise(*typed))[0].data)
        self._rows += len(batch)

    def finish(self) -> dict[str, Any]:
        if self._file:
            self._workspace.keep(self._file, self._rows)
        return {"dropped": self._rows, "repairs": dict(self._repairs)}
