"""The files that PATH names, in sorted order, each opened only when it is needed."""

import os
from pathlib import Path

from riffle.errors import RefusedError
from riffle.formats.bad_input import unreadable
from riffle.formats.files.discovery import InputFile, find_input
from riffle.formats.files.identify import identify
from riffle.formats.files.options import Reading
from riffle.formats.tokens.read import is_token_file, token_file_for
from riffle.inspect.party.jsonl import JsonlFile, is_plain_jsonl
from riffle.inspect.party.manifests import Manifests, is_build
from riffle.inspect.party.records import Note, RecordFile
from riffle.inspect.party.tokens import Tokenizers, TokenRecords

_UNFINISHED = "_tmp.jsonl.gz"


class Catalog:
    def __init__(self, source: str, reading: Reading, *, tokenizer: str | None, note: Note) -> None:
        self.source, self.note = source, note
        self.files = _find_files(source, reading)
        self.manifests = Manifests()
        self._tokenizers = Tokenizers(tokenizer, note)
        self._opened: dict[str, RecordFile] = {}

    def open(self, file: InputFile) -> RecordFile:
        if file.name not in self._opened:
            self._opened[file.name] = self._open(file)
        return self._opened[file.name]

    def _open(self, file: InputFile) -> RecordFile:
        if file.path.suffix in (".ds", ".bin"):
            return TokenRecords(file, self._tokenizers, self.note)
        if is_plain_jsonl(file):
            return JsonlFile(file)
        # These load Arrow.
        from riffle.inspect.party.parquet import ArrowFile, ParquetFile
        from riffle.inspect.party.streams import StreamFile

        return {"parquet": ParquetFile, "arrow": ArrowFile}.get(_layout(file), StreamFile)(file)


def _layout(file: InputFile) -> str:
    try:
        return identify(file).layout
    except OSError as error:
        raise unreadable(file.path, error) from error


def _find_files(source: str, reading: Reading) -> list[InputFile]:
    tokens = token_file_for(Path(source))
    source = os.path.join(source, "data") if is_build(source) else source  # Its token files hold the same rows.
    found = find_input(tokens or source, reading, allow_empty=True)
    if not found.pattern:
        return found.files
    files = [file for file in found.files if not file.name.endswith(_UNFINISHED)]
    for name in found.ignored:
        if is_token_file(found.root / name):
            (file,) = find_input(found.root / name).files
            files.append(InputFile(name, file.path, file.size, file.mtime_ns, reading))
    if not files:
        others = f" It has {len(found.ignored):,} of other types, such as {found.ignored[0]}." if found.ignored else ""
        raise RefusedError(
            f"Found no data files in {source}.{others} party reads JSONL, JSON, CSV, TSV, WARC and WET, plain or "
            "compressed; .parquet, .arrow, .traj, .ds, and .bin with its .idx."
        )
    return sorted(files, key=lambda file: file.name)
