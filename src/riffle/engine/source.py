"""A table of a recipe that names data: where it is, and how to read it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from glob import has_magic
from itertools import count, takewhile
from typing import Any

from riffle.errors import RefusedError
from riffle.formats.files.discovery import Input, InputFile
from riffle.formats.files.layouts import require_pages_once
from riffle.formats.files.opening import open_input
from riffle.formats.files.options import STRICT, Reading, ReadingKeywords, parse_reading
from riffle.formats.files.pieces import Piece
from riffle.keys import Names, TextField, from_table
from riffle.storage.places import Place, absolute, below

_BUNDLE_BYTES = 8 << 20
# Each may have a file of rejects open.
_MOST_FILES_IN_BUNDLE = 512


@dataclass(frozen=True, kw_only=True)
class Source:
    text_field: Names = TextField.text_field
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

    def __post_init__(self) -> None:
        if self.text_field == ():
            raise RefusedError("`text_field` is an empty list. Name one or more fields.")

    def describe(self) -> dict[str, Any]:
        switches = {key: value for key in ("lines", "extract") if (value := getattr(self, key)) is not None}
        return {
            key: getattr(self, key) for key in ("text_field", "encoding", "header", "quotes", "rows_key")
        } | switches

    def open_at(self, path: str | Place, flags: Mapping[str, Any] | None = None, *, allow_empty: bool = False) -> Input:
        """The command's flags hold where it has no key."""
        own = {key: value for key in ReadingKeywords.__annotations__ if (value := getattr(self, key)) or value is False}
        return open_input(path, parse_reading(**{**(flags or {}), **own}), allow_empty=allow_empty)

    def open(self, folder: Place, flags: Mapping[str, Any]) -> list[tuple[str, Input]]:
        """Each path's input, after the prefix that tells its files from those of the others."""
        inputs = [self.open_at(_below(folder, path), flags) for path in self.path]
        roots = [absolute(own.root).parts for own in inputs]
        shared = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*roots, strict=False)))
        above = [root[shared:] for root in roots]
        # Paths in several stores have no folder in common.
        prefixes = ("".join(f"{part.replace('://', ':')}/" for part in parts if part != "/") for parts in above)
        members = list(zip(prefixes, inputs, strict=True))
        require_pages_once((prefix + f.name for prefix, own in members for f in own.files if f.size), "Of its paths")
        return members


def _below(folder: Place, path: str) -> str | Place:
    """An empty path would be the recipe's own folder."""
    return path and below(folder, path)


def listed_sources(against: Iterable[Any], folder: Place) -> list[tuple[Place, Source]]:
    """Of a list of paths, or of tables with a source's keys."""
    tables = (own if isinstance(own, Mapping) else {"path": own} for own in against)
    sources = [from_table(Source, table, "`against`") for table in tables]
    if not all(path for source in sources for path in source.path):
        raise RefusedError("`against` has an empty path. Give a file, a folder or a glob.")
    return [(below(folder, path), replace(own, split=own.split or "all")) for own in sources for path in own.path]


def titles_of(paths: Sequence[Place]) -> list[str]:
    """The last name of each before any wildcard, with as many above it as tell it from the others."""
    fixed = [list(takewhile(lambda part: not has_magic(part), absolute(own).parts)) for own in paths]
    titles = list[str]()
    for parts in fixed:
        size = next((n for n in range(1, len(parts)) if all(p == parts or p[-n:] != parts[-n:] for p in fixed)), 1)
        name = "/".join(parts[-size:])
        titles.append(next(own for n in count(1) if (own := f"{name} ({n})" if n > 1 else name) not in titles))
    return titles


def joined_input(members: Sequence[tuple[str, Input]], folder: Place, reading: Reading = STRICT) -> Input:
    """A file that two paths of one source reach counts once."""
    files = {(name := prefix + file.name): (file, name) for prefix, own in members for file in own.files}
    ignored = list(dict.fromkeys(prefix + name for prefix, own in members for name in own.ignored))
    renamed = [InputFile(**{**vars(file), "name": name}) for file, name in files.values()]
    return Input(folder, ("**",), renamed, ignored, reading, tuple(members))


def bundled(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    """What one unit reads: a piece of a file, or small files."""
    waiting, size = list[Piece](), 0
    for piece in pieces:
        is_small = piece.size == piece.file.size and size + piece.bytes_read <= _BUNDLE_BYTES
        if waiting and not (is_small and len(waiting) < _MOST_FILES_IN_BUNDLE):
            yield waiting
            waiting, size = [], 0
        waiting.append(piece)
        # Rows are numbered on from the piece before, so a piece of a file stays alone.
        size += piece.bytes_read if piece.size == piece.file.size else _BUNDLE_BYTES + 1
    if waiting:
        yield waiting
