"""The corpora that `against` lists. An output gives its stored signatures, and anything else is read and signed."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from riffle.engine.loop import Loop
from riffle.engine.output import SHARD_FOLDERS, files_in, outputs_within, plan_and_manifest
from riffle.engine.plan import is_of_run, load_plan, stage_of
from riffle.engine.records import SPILLS, Record, Written
from riffle.engine.source import Source, bundled
from riffle.engine.stage import Unit
from riffle.engine.steps import Step, Upstream
from riffle.engine.workspace import Workspace
from riffle.errors import DataError, RefusedError
from riffle.formats.columns.names import holders
from riffle.formats.files.discovery import Input, is_passed_over
from riffle.formats.files.pieces import Piece, split
from riffle.formats.reader import View
from riffle.keys import Names, as_names
from riffle.steps.dedup.likeness import EARLIER, NUMBER_BITS, Likeness
from riffle.steps.dedup.matching import Hashed
from riffle.steps.dedup.rewritten import Rewrites, rewrites_of
from riffle.steps.dedup.signatures import EntryWriter, Sign, folder_of, read_stored
from riffle.storage.fetching import fetch_spans
from riffle.storage.folders import expanded
from riffle.storage.identity import hash_file, hash_value
from riffle.storage.places import Place, listed, name_from


@dataclass(frozen=True)
class Earlier:
    """An output, or some other data."""

    title: str
    path: Place
    source: Source
    stored: list[Written] | None = None
    """Its signatures, if it has some that serve."""
    may_be_empty: bool = False
    left_out: tuple[str, ...] = ()
    """The outputs within it."""
    rewritten: frozenset[str] = frozenset()
    """The kinds of step that had rewritten all that is compared."""

    def describe(self) -> Any:
        """The files that are read are inputs of the plan."""
        return self.source.describe() if self.stored is None else hash_value([file.checksum for file in self.stored])

    def inputs(self) -> list[tuple[str, Input]]:
        """Each after the prefix of its files' names. What was held out is among its rows."""
        if self.stored is not None:
            return []
        whole = self.source.open_at(self.path, allow_empty=self.may_be_empty)
        whole = replace(whole, files=[file for file in whole.files if not file.name.startswith(self.left_out)])
        above = sorted({str(folder) for file in whole.files if whole.pattern for folder in Path(file.name).parents})
        held = (name for folder in above if (whole.root / (name := os.path.normpath(f"{folder}/_holdout"))).is_dir())
        opened = [("", whole), *((f"{name}/", self.source.open_at(whole.root / name)) for name in held)]
        is_named_by_its_file = not whole.pattern and self.title == self.path.name
        return [("" if is_named_by_its_file else f"{self.title}: {name}", own) for name, own in opened if own.files]


def find_earlier(path: Place, source: Source, likeness: Likeness, upstream: Upstream) -> Iterator[Earlier]:
    """A folder or a glob may reach several outputs, and this build's own. Their titles are left empty."""
    output, is_masked = upstream.output, "mask" in rewrites_of(step.describe() for step in upstream.steps)
    if output and path.resolve() in (output.resolve(), output.resolve() / "data"):
        raise RefusedError(f"`against` lists the output {output} itself. Choose a new output folder.")
    matches = [listed(path)] if path.exists() else expanded(path)
    matches = [own.parent if own.name == "data" and stage_of(own.parent) == "build" else own for own in matches]
    if not any(map(outputs_within, matches)):
        yield Earlier("", path, source, rewritten=_rewritten_shards(matches, likeness))
        return
    for match in matches:
        outputs = [own for own in outputs_within(match) if own == match or not is_of_run(own)]
        others = (own for own in outputs if not output or own.resolve() != output.resolve())
        yield from (_of_output(own, source, likeness, is_masked) for own in others)
        if match not in outputs and not is_passed_over(match.name):
            left_out = tuple(f"{name_from(match, own)}/" for own in outputs)
            yield Earlier("", match, source, may_be_empty=True, left_out=left_out)


def _rewritten_shards(paths: list[Place], likeness: Likeness) -> frozenset[str]:
    """Of the builds among whose shards they lie."""
    roots = {own.parent for path in paths for own in (path, *path.parents) if own.name in SHARD_FOLDERS}
    plans = filter(None, map(load_plan, roots))
    return frozenset(kind for plan in plans for kind in Rewrites.of(plan, likeness).of_texts)


def _of_output(path: Place, source: Source, likeness: Likeness, is_masked: bool) -> Earlier:
    if stage_of(path) == "run":  # Its other folders hold the same rows again.
        path /= "deduped" if (path / "deduped").is_dir() else "annotated"
    plan, manifest = plan_and_manifest(path)
    if plan is None or manifest is None:
        raise RefusedError(f"{path} is an unfinished output. Run its command again first.")
    own_field = plan.settings.get("--text-field", Source.text_field)
    source = replace(source, text_field=own_field) if source.text_field == Source.text_field else source
    folders = folder_of(likeness), folder_of(replace(likeness, threshold=1))
    stored = [file for file in files_in(manifest) if file.name.startswith(folders)]
    is_asked_for = source.text_field == own_field and not (source.include or source.exclude)
    rewrites = Rewrites.of(plan, likeness)
    # A text can still be masked, but not its signature.
    is_comparable = not is_masked or "mask" in rewrites.of_texts
    serve = stored and is_asked_for and is_comparable and all(file.path_in(path).is_file() for file in stored)
    return Earlier(
        "",
        path,
        source,
        stored if serve else None,
        may_be_empty=not manifest["summary"].get("rows_out"),
        rewritten=frozenset(rewrites.of_signatures if serve else rewrites.of_texts),
    )


def earlier_units(corpora: list[Earlier], read: list[Input], signing: Sign, masks: Sequence[Step]) -> Iterator[Unit]:
    """`read` has the files of each. `masks` are those that this build's rows have passed."""
    common = [signing.describe(), signing.likeness.bands, *(mask.describe() for mask in masks)]
    for corpus, files in zip(corpora, read, strict=True):
        for file in corpus.stored or ():
            name = f"{SPILLS}/{hash_value([common, corpus.title, file.name, file.checksum])}.keys"
            work = partial(_of_stored, corpus.title, corpus.path, file, signing, name)
            yield Unit(label=f"the signatures of {corpus.title}", identity=name, work=work, size=file.size)
        for pieces in bundled(split(files.files)):
            name = f"{SPILLS}/{hash_value([common, corpus.source.text_field, [own.identity for own in pieces]])}.keys"
            work = partial(_of_pieces, pieces, corpus.source.text_field, signing, masks, name)
            size, inputs = sum(piece.size for piece in pieces), tuple(piece.file for piece in pieces)
            yield Unit(label=pieces[0].label, identity=name, work=work, size=size, inputs=inputs)


def _of_stored(
    title: str, root: Place, stored: Written, signing: Sign, name: str, workspace: Workspace
) -> dict[str, Any]:
    fetch_spans(path := stored.path_in(root), [(0, stored.size)])
    if hash_file(path) != stored.checksum:
        remedy = f"Run `riffle verify {root}`, and then that output's command again"
        raise DataError(f"{path}: has changed since riffle wrote it. {remedy}.", str(path))
    writer, names = EntryWriter(file := workspace.create(name), signing, "record"), dict[str, int]()
    for files, rows, signatures in read_stored(path):
        coded = files.dictionary_encode()
        indices = np.array([names.setdefault(own, len(names)) for own in coded.dictionary.to_pylist()])
        writer.write(signatures, np.zeros(len(rows), np.uint64), indices[coded.indices] << NUMBER_BITS | rows)
    workspace.keep(file, entries := writer.finish())
    return {"keys": name, "noted": entries, "names": [f"{title}: {own}" for own in names], "records": 0}


def _of_pieces(
    pieces: list[Piece], text_field: Names, signing: Sign, masks: Sequence[Step], name: str, workspace: Workspace
) -> dict[str, Any]:
    loop, writer = Loop(workspace), EntryWriter(file := workspace.create(name), signing, "record")
    for batch in loop.read(pieces, View(text_field, columns=holders(*as_names(text_field)), as_stored=True)):
        writer.add(batch)
        masked = reduce(lambda texts, mask: mask.redacted(texts), masks, batch.texts)
        if masked is not batch.texts:
            changed = np.flatnonzero(pc.not_equal(masked, batch.texts).to_numpy(zero_copy_only=False))
            writer.add(replace(batch, found_texts=masked).take(changed))
    workspace.keep(file, entries := writer.finish())
    own = {"keys": name, "noted": entries, "names": [piece.file.name for piece in pieces]}
    return loop.result() | own | {"records": loop.reader.records_read, "goes_on": bool(pieces[0].index)}


def earlier_entries(records: list[Record]) -> tuple[list[Hashed], list[str]]:
    """With the names of the files that they count."""
    hashed, names, before = [], list[str](), 0
    for result in (record.result for record in records):
        before *= result.get("goes_on", False)
        hashed.append(Hashed(result["keys"], len(names), int(EARLIER), before))
        names += result["names"]
        before += result["records"]
    return hashed, names
