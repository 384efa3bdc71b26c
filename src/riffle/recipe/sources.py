"""A recipe's sources: their files, bundled into units, and their rows in the shape that steps see."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from riffle.engine.loop import Loop
from riffle.engine.options import Options, ReadingKeywords
from riffle.formats.batch import Batch, Column, as_rows, columns_of, named
from riffle.formats.columns import fields
from riffle.formats.columns.chats import no_text, whole_chat
from riffle.formats.columns.names import loose_name, spellings
from riffle.formats.columns.schema import cast_leaves, is_json, is_string
from riffle.formats.files.discovery import Input, InputFile
from riffle.formats.files.opening import open_input
from riffle.formats.files.options import Reading, parse_reading
from riffle.formats.files.pieces import Piece, split
from riffle.formats.reader import View
from riffle.keys import Names, TextField
from riffle.storage.identity import hash_value

_BUNDLE_BYTES = 8 << 20
# Each may have a file of rejects open.
_MOST_FILES_IN_BUNDLE = 512


@dataclass(frozen=True, kw_only=True)
class Source(TextField):
    path: tuple[str, ...]
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    split: str | None = None
    encoding: str | None = None
    on_error: str | None = None
    header: Names | None = None
    quotes: str | None = None
    rows_key: str | None = None
    max_record: int | str | None = None
    lines: bool | None = None
    extract: bool | None = None
    rare_fields: tuple[str, ...] = ()

    def describe(self) -> dict[str, Any]:
        switches = {key: value for key in ("lines", "extract") if (value := getattr(self, key)) is not None}
        return {
            key: getattr(self, key) for key in ("text_field", "encoding", "header", "quotes", "rows_key")
        } | switches

    def reading(self, options: Options) -> Reading:
        """The command's flags hold where it has no key."""
        own: dict[str, Any] = {
            key: value for key in ReadingKeywords.__annotations__ if (value := getattr(self, key)) or value is False
        }
        return parse_reading(**{**options.reads(), **own})

    def open(self, folder: Path, options: Options) -> list[tuple[str, Input]]:
        """Each path's input, after the prefix that tells its files from those of the others."""
        # An empty path would be the recipe's own folder.
        inputs = [open_input(path and folder / os.path.expanduser(path), self.reading(options)) for path in self.path]
        roots = [os.path.abspath(own.root) for own in inputs]
        above = [os.path.relpath(root, os.path.commonpath(roots)) for root in roots]
        return [("" if place == "." else f"{place}/", own) for place, own in zip(above, inputs, strict=True)]


def joined_input(members: Sequence[tuple[str, Input]], folder: Path, options: Options) -> Input:
    """A file that two paths of one source reach counts once."""
    files = {(name := prefix + file.name): (file, name) for prefix, own in members for file in own.files}
    ignored = list(dict.fromkeys(prefix + name for prefix, own in members for name in own.ignored))
    renamed = [InputFile(**{**vars(file), "name": name}) for file, name in files.values()]
    return Input(folder, ("**",), renamed, ignored, options.reading, tuple(members))


def source_of(file: InputFile) -> str:
    return file.name.partition("/")[0]


@dataclass(frozen=True)
class Bundle:
    """What one unit of the first pass reads: a piece of a file, or small files of one source."""

    pieces: list[Piece]
    text_field: str
    added: list[str]
    takes_chats: bool

    @property
    def source(self) -> str:
        return source_of(self.pieces[0].file)

    @cached_property
    def identity(self) -> str:
        return hash_value([self.text_field, self.added, self.takes_chats, [piece.identity for piece in self.pieces]])

    @cached_property
    def paths(self) -> list[str]:
        return [str(piece.file.path) for piece in self.pieces]

    @property
    def label(self) -> str:
        return self.pieces[0].label + f" and {len(self.pieces) - 1:,} more" * (len(self.pieces) > 1)

    def batches(self, loop: Loop) -> Iterator[Batch]:
        names = [piece.file.name.partition("/")[2].encode(errors="replace").decode() for piece in self.pieces]
        view = View(self.text_field, whole_chat if self.takes_chats else no_text)
        return map(partial(self._adopted, pa.array(names, pa.large_string())), loop.read(self.pieces, view))

    def _adopted(self, names: pa.Array, batch: Batch) -> Batch:
        rows = cast_leaves(batch.rows, lambda kind: kind.value_type if pa.types.is_dictionary(kind) else kind)
        source = named("source", pa.repeat(pa.scalar(self.source, pa.large_string()), len(batch)))
        marks = [source, named("file", names.take(batch.places["file"])), named("url", _urls(batch))]
        columns = adopted(columns_of(rows), batch.texts, self.text_field, self.added)
        return Batch(as_rows([*columns, source]), batch.error, batch.places, marks=as_rows(marks))


def bundles(
    files: Sequence[InputFile], sources: Mapping[str, Source], added: list[str], takes_chats: bool
) -> list[Bundle]:
    found, size = list[Bundle](), 0
    for piece in split(files):
        name, last = source_of(piece.file), found[-1].pieces if found else []
        is_small = piece.size == piece.file.size and size + piece.size <= _BUNDLE_BYTES
        if last and is_small and not last[0].index and found[-1].source == name and len(last) < _MOST_FILES_IN_BUNDLE:
            last.append(piece)
            size += piece.size
        else:
            found.append(Bundle([piece], sources[name].text_field, added, takes_chats))
            size = piece.file.size
    return found


def adopted(columns: list[Column], texts: pa.Array, text_field: str, added: list[str]) -> list[Column]:
    """The text becomes `text`, and a field that riffle adds is kept as `input_NAME`."""
    others = _without_text(columns, text_field)
    left, taken = {field.name for field, _ in others}, set(map(loose_name, ["text", *added]))
    renamed = []
    for field, array in others:
        name = field.name
        while loose_name(name) in taken or (name != field.name and name in left):
            name = f"input_{name}"
        renamed.append((field.with_name(name), array))
    place = next((at for at, (field, _) in enumerate(columns) if field.name not in left), 0)
    return [*renamed[:place], named("text", texts), *renamed[place:]]


def _without_text(columns: list[Column], name: str) -> list[Column]:
    """A chat stays, since its text is only made from it."""
    own = {field.name: array for field, array in columns}
    is_exact = name in own and not own[name].null_count
    kept = []
    for field, array in columns:
        if loose_name(name).startswith(f"{loose_name(field.name)}.") and pa.types.is_struct(field.type):
            inner = _without_text(list(zip(field.type, array.flatten(), strict=True)), name[len(field.name) + 1 :])
            if inner:
                array = pa.StructArray.from_arrays(
                    [a for _, a in inner], fields=[f for f, _ in inner], mask=array.is_null()
                )
                kept.append(named(field.name, array))
        elif field.name not in ([name] if is_exact else spellings(name, own)) or _may_be_chat(field):
            kept.append((field, array))
    return kept


def _may_be_chat(field: pa.Field) -> bool:
    return is_json(field) or pa.types.is_nested(field.type)


def _urls(batch: Batch) -> pa.Array:
    found = (fields.column(batch, name) for name in fields.URL_FIELDS)
    urls = [array.cast(pa.large_string()) for field, array in found if is_string(field.type) and not is_json(field)]
    return pc.coalesce(*urls) if urls else pa.nulls(len(batch), pa.large_string())
