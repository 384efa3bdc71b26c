"""A recipe's sources: their files, bundled into units, and their rows in the shape that steps see."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby, takewhile
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from riffle.engine.loop import Loop
from riffle.engine.source import Source, bundled
from riffle.engine.steps import Step
from riffle.escaping import as_utf8
from riffle.formats.batch import Batch, Column, as_rows, columns_of, named
from riffle.formats.columns import fields
from riffle.formats.columns.chats import no_text, whole_chat
from riffle.formats.columns.names import holders, loose_name, spellings
from riffle.formats.columns.schema import cast_leaves, column_from_values, is_json, is_string
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece
from riffle.formats.reader import View
from riffle.keys import Names, as_names
from riffle.phrases import some_of
from riffle.storage.identity import hash_value


def source_of(file: InputFile) -> str:
    return file.name.partition("/")[0]


@dataclass(frozen=True)
class Bundle:
    """What one unit of the first pass reads: a piece of a file, or small files of one source."""

    pieces: list[Piece]
    text_field: Names
    added: list[str]
    takes_chats: bool
    fields: list[str] | None = None
    """Those that are used besides the text, unless all are."""

    @property
    def source(self) -> str:
        return source_of(self.pieces[0].file)

    @property
    def is_sample(self) -> bool:
        return any(piece.share < 1 for piece in self.pieces)

    @cached_property
    def identity(self) -> str:
        pieces = [piece.identity for piece in self.pieces]
        return hash_value([self.text_field, self.added, self.takes_chats, pieces, *filter(None, [self.fields])])

    @cached_property
    def paths(self) -> list[str]:
        return [str(piece.file.path) for piece in self.pieces]

    @property
    def label(self) -> str:
        return some_of([piece.label for piece in self.pieces], 1)

    def batches(self, loop: Loop) -> Iterator[Batch]:
        names = [as_utf8(piece.file.name.partition("/")[2]) for piece in self.pieces]
        columns = self.fields and holders(*as_names(self.text_field), *self.fields)
        view = View(self.text_field, whole_chat if self.takes_chats else no_text, columns, exact=True)
        return map(partial(self._adopted, pa.array(names, pa.large_string())), loop.read(self.pieces, view))

    def _adopted(self, names: pa.Array, batch: Batch) -> Batch:
        rows = cast_leaves(batch.rows, lambda kind: kind.value_type if pa.types.is_dictionary(kind) else kind)
        source = named("source", pa.repeat(pa.scalar(self.source, pa.large_string()), len(batch)))
        marks = [source, named("file", names.take(batch.places["file"])), named("url", _urls(batch))]
        columns = adopted(columns_of(rows), batch.texts, self.text_field, self.added)
        return Batch(as_rows([*columns, source]), batch.error, batch.places, marks=as_rows(marks))


def bundles(
    pieces: Sequence[Piece], sources: Mapping[str, Source], added: list[str], used: list[str] | None, takes_chats: bool
) -> list[Bundle]:
    by_source = ((sources[name].text_field, own) for name, own in groupby(pieces, lambda piece: source_of(piece.file)))
    return [Bundle(own, field, added, takes_chats, used) for field, whole in by_source for own in bundled(whole)]


def fields_read(steps: Sequence[Step]) -> list[str] | None:
    """Where a step chooses the columns, Parquet is spared the reading of those that nothing up to it uses."""
    names = set(fields.URL_FIELDS)
    for step in takewhile(lambda step: not step.reads_any, steps):
        names.update(step.needs, *(sql.fields for _, sql in step.expressions()))
        if step.replaces_all and not step.only:
            before_renaming = {name.lower().split("input_", n)[-1] for name in names for n in range(1, 4)}
            return sorted(names | before_renaming)
    return None


def adopted(columns: list[Column], texts: pa.Array, text_field: Names, added: list[str]) -> list[Column]:
    """The text becomes `text`, and a field that riffle adds is kept as `input_NAME`. Joined fields stay."""
    others = _without_text(columns, text_field) if isinstance(text_field, str) else columns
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
        is_holder = loose_name(name).startswith(f"{loose_name(field.name)}.")
        if is_holder and is_json(field):
            values = [text and msgspec.json.decode(text) for text in array.to_pylist()]
            left = [_without_member(value, name[len(field.name) + 1 :]) for value in values]
            if any(value is not None for value in left):
                kept.append(column_from_values(field.name, left, exact=True))
        elif is_holder and pa.types.is_struct(field.type):
            inner = _without_text(list(zip(field.type, array.flatten(), strict=True)), name[len(field.name) + 1 :])
            if inner:
                array = pa.StructArray.from_arrays(
                    [a for _, a in inner], fields=[f for f, _ in inner], mask=array.is_null()
                )
                kept.append(named(field.name, array))
        elif field.name not in ([name] if is_exact else spellings(name, own)) or _may_be_chat(field):
            kept.append((field, array))
    return kept


def _without_member(value: Any, name: str) -> Any:
    """As `_without_text`, of one value. None if nothing is left of it."""
    if not isinstance(value, dict) or not value:
        return value
    texts, kept = [name] if value.get(name) is not None else spellings(name, value), {}
    for key, item in value.items():
        if loose_name(name).startswith(f"{loose_name(key)}.") and isinstance(item, dict):
            if (inner := _without_member(item, name[len(key) + 1 :])) is not None:
                kept[key] = inner
        elif key not in texts or isinstance(item, list):
            kept[key] = item
    return kept or None


def _may_be_chat(field: pa.Field) -> bool:
    return is_json(field) or pa.types.is_nested(field.type)


def _urls(batch: Batch) -> pa.Array:
    found = (fields.column(batch, name) for name in fields.URL_FIELDS)
    urls = [array.cast(pa.large_string()) for field, array in found if is_string(field.type) and not is_json(field)]
    return pc.coalesce(*urls) if urls else pa.nulls(len(batch), pa.large_string())
