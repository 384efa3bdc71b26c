"""Read a bounded sample that is spread over an input's folders and files, and find its texts."""

import json
import random
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, islice, zip_longest
from typing import Any

from riffle.errors import DataError
from riffle.escaping import as_utf8
from riffle.formats.bad_input import BadInputError, ReadFailedError
from riffle.formats.columns.chats import BESIDE_MESSAGES, USUAL_COLUMNS, is_chat, whole_chat
from riffle.formats.columns.fields import URL_FIELDS, no_text_field
from riffle.formats.columns.names import loose_name
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.pieces import Piece, split
from riffle.formats.reader import PieceReader, as_lines
from riffle.keys import Names

_MOST_FILES, _MOST_ROWS, _SAMPLE_BYTES = 256, 8000, 16 << 20
_FILES_BY_SIZE, _PLACES_IN_FILE = 64, 8
# A book, or a batch of Parquet, is read whole, whatever its file's share of the sample.
_MOST_BYTES_READ = 1 << 30
_LONGEST_START = 1 << 17
_USUAL_NAMES = ("text", "messages", "conversations", "content", "raw_content", "body", "code", "document", "article")
_LEAST_WORDS = 3
# The fields of Alpaca's layout, of prompts and completions, of preferences, and of questions and answers.
_ASKING = ("instruction", "prompt", "question", "query", "problem", "input", "chosen")
_ANSWERING = ("output", "completion", "response", "answer", "answers", "solution", "rejected")
_OF_EXAMPLES = (*BESIDE_MESSAGES, *USUAL_COLUMNS, *_ASKING, *_ANSWERING, "history", "context", "choices", "options")


@dataclass(frozen=True)
class FileSample:
    """Of one file."""

    file: InputFile
    problem: str | None = None
    """Why it gives no text."""
    text_field: Names = ""
    texts: list[str] = field(default_factory=list)
    """Only the start of a very long one."""
    is_chat: bool = False
    has_urls: bool = False
    other_texts: tuple[str, ...] = ()
    """The fields of an example that are not in its text, as an answer is beside a question."""
    bad_record: str | None = None


def take_samples(files: Sequence[InputFile], text_field: str | None) -> list[FileSample]:
    files = [file for file in files if file.size]
    distinct = {file.name: file for file in chain(_by_size(files), islice(_spread(files, 0), _MOST_FILES))}
    chosen = list(distinct.values())[:_MOST_FILES]
    samples, read = [], 0
    for file in chosen:
        errors = list[BadInputError]()
        try:
            rows, size = _read(file, len(chosen), errors)
        except ReadFailedError:
            raise
        except DataError as error:
            samples.append(FileSample(file, str(error)))
            continue
        if rows:
            samples.append(_with_texts(file, rows, text_field, str(errors[0]) if errors else None))
        elif errors:
            samples.append(FileSample(file, str(errors[0])))
        if (read := read + size) > _MOST_BYTES_READ:
            break
    return sorted(samples, key=lambda sample: sample.file.name)


def _by_size(files: Sequence[InputFile]) -> list[InputFile]:
    """Those at even steps through the input's bytes, so that no large part goes unseen among many small ones."""
    ends = list(accumulate(file.size for file in files))
    steps = random.Random(0).sample(range(_FILES_BY_SIZE), _FILES_BY_SIZE) if files else []
    return [files[bisect(ends, ends[-1] * (step + 0.5) / _FILES_BY_SIZE)] for step in steps]


def _spread(files: Sequence[InputFile], depth: int) -> Iterator[InputFile]:
    """Each folder gives a file in turn, and so do the files beside them, so a small folder is seen too."""
    folders = defaultdict(list)
    for file in files:
        parts = file.name.split("/")
        folders[parts[depth] if len(parts) > depth + 1 else ""].append(file)
    shuffled = random.Random(0).sample
    loose = folders.pop("", [])
    turns = [_spread(own, depth + 1) for own in shuffled(list(folders.values()), len(folders))]
    yield from filter(None, chain.from_iterable(zip_longest(shuffled(loose, len(loose)), *turns)))


def _read(file: InputFile, files: int, errors: list[BadInputError]) -> tuple[list[dict[str, Any]], int]:
    """Its share of the sample, and the bytes that were decoded for it."""
    skipping = replace(file, reading=replace(file.reading, skip=True))
    pieces = split([skipping], max(_SAMPLE_BYTES // files, file.size // max(_PLACES_IN_FILE // files, 1) + 1))
    most_rows, most_bytes = (most // files // len(pieces) for most in (_MOST_ROWS, _SAMPLE_BYTES))
    rows, decoded = list[dict[str, Any]](), 0
    for piece in pieces:
        lines, size = _first_lines(piece, most_rows, most_bytes, errors)
        rows += (dict(_leaves(json.loads(line))) for line in lines)
        decoded += size
    return rows, decoded


def _first_lines(piece: Piece, rows: int, size: int, errors: list[BadInputError]) -> tuple[list[bytes], int]:
    reader = PieceReader(piece, reject=errors.append, glance=True)
    if reader.is_columnar:
        for batch in reader.batches():
            fitting = size * len(batch) // max(batch.rows.nbytes, 1) + 1
            return as_lines(batch.part(0, min(rows, fitting)), Counter()).to_pylist(), batch.rows.nbytes
    else:
        for lines in reader.lines(size):
            return lines.as_array()[:: -(-len(lines) // rows)].to_pylist(), len(lines.data)
    return [], 0


def _leaves(row: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in row.items():
        yield from _leaves(value, f"{above}{key}.") if isinstance(value, dict) else [(above + key, value)]


def _with_texts(file: InputFile, rows: list[dict[str, Any]], wanted: str | None, bad_record: str | None) -> FileSample:
    texts, chats = defaultdict[str, list[str]](list), set()
    spelled: dict[str, str] = {}
    for row in rows:
        for key, value in row.items():
            name = spelled.setdefault(loose_name(key), key)
            if is_chat(value):
                chats.add(name)
            if isinstance(text := whole_chat(value) if is_chat(value) else value, str):
                texts[name].append(as_utf8(text[:_LONGEST_START]))
    common = {name: own for name, own in texts.items() if 2 * len(own) >= len(rows)}
    prose = sorted(filter(lambda name: _is_prose(common[name]), common), key=lambda name: -sum(map(len, common[name])))
    usual = spelled.get(loose_name(wanted)) if wanted else _usual_field(list(common), prose)
    parts = _parts_of_example(rows, prose, chats, is_alone=bool(usual))
    if parts and not wanted and not (usual and loose_name(usual) == "text"):
        return FileSample(file, text_field=parts, texts=texts[prose[0]], bad_record=bad_record)
    found = usual or (prose[0] if prose and not wanted else None)
    if found is None or found not in texts:
        return FileSample(file, f"{file.path}: {no_text_field(wanted or 'text', list(spelled.values()))}.")
    if len(texts[found]) < len(rows):
        bad_record = bad_record or f"{file.path}: some rows have no text in {found!r}."
    return FileSample(
        file,
        text_field="text" if loose_name(found) == "text" else found,
        texts=texts[found],
        is_chat=found in chats,
        has_urls=any(name in spelled for name in URL_FIELDS),
        other_texts=tuple(name for name in parts if name != found),
        bad_record=bad_record,
    )


def _parts_of_example(
    rows: list[dict[str, Any]], prose: list[str], chats: set[str], *, is_alone: bool
) -> tuple[str, ...]:
    """The fields that are trained on together, if there are several. Only a known layout overrides `is_alone`."""
    given = dict.fromkeys(key for row in rows for key, value in row.items() if value is not None)
    kinds = {key: loose_name(key).partition(".")[0] for key in given}
    asks = any(loose_name(name) in _ASKING for name in prose)
    is_known = asks and any(kind in _ANSWERING for kind in kinds.values())
    # A chat that is stored as JSON text is a string like any other, so its text lacks the system prompt.
    is_known |= any(n in USUAL_COLUMNS and n not in chats for n in prose) and not given.keys().isdisjoint(
        BESIDE_MESSAGES
    )
    parts = tuple(key for key, kind in kinds.items() if key in prose or key in chats or kind in _OF_EXAMPLES)
    return parts if is_known or (len(prose) > 1 and not is_alone) else ()


def _usual_field(names: list[str], prose: list[str]) -> str | None:
    """`text` is riffle's default. Any other must be the longest, as `code` may be a status and `body` a teaser."""
    if exact := [name for name in names if loose_name(name) == "text"]:
        return exact[0]
    return next((name for name in prose[:1] if loose_name(name).rpartition(".")[2] in _USUAL_NAMES), None)


def _is_prose(texts: list[str]) -> bool:
    """Unlike ids, URLs and dates. Letters beyond ASCII count, for scripts without spaces."""
    starts = (text[:200] for text in texts)
    return 2 * sum(len(own.split()) >= _LEAST_WORDS or (len(own) > 8 and not own.isascii()) for own in starts) >= len(
        texts
    )
