"""Read benchmarks into an index in the cache, which all processes of a machine map."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from riffle.errors import RefusedError
from riffle.escaping import as_utf8
from riffle.formats.columns import fields
from riffle.formats.files.discovery import InputFile
from riffle.formats.files.estimate import estimate_volume
from riffle.formats.files.pieces import Piece
from riffle.formats.reader import PieceReader
from riffle.steps.decontaminate.row_text import strings_within
from riffle.storage.array_file import made_once
from riffle.storage.cache_folder import cache_folder
from riffle.storage.identity import hash_value
from riffle.storage.stamps import remembered_checksum

# Raised when the same files may give another index, or the same index other verdicts.
VERSION = 1
_MOST_BYTES = 1 << 30
_TASK_FIELD = re.compile("question|query|prompt|problem|instruction|input|sentence|(?<![a-z])text", re.IGNORECASE)
_ANSWER_FIELD = re.compile("answer|choice|option", re.IGNORECASE)


@dataclass(frozen=True)
class Benchmarks:
    files: tuple[InputFile, ...]
    checksums: tuple[str, ...]
    fields: tuple[str, ...]

    @classmethod
    def of(cls, files: list[InputFile], wanted: tuple[str, ...]) -> "Benchmarks":
        return cls(tuple(files), tuple(remembered_checksum(file.path) for file in files), wanted)

    def describe(self) -> dict[str, Any]:
        return {
            file.name: hash_value([checksum, file.reading.skip, Piece.whole(file).identity])
            for file, checksum in zip(self.files, self.checksums, strict=True)
        }

    def arrays(self) -> dict[str, NDArray[Any]]:
        return _mapped(self)

    @cached_property
    def facts(self) -> list[dict[str, Any]]:
        """Of each file: its `items`, those `too_short` or `bad`, and for each of its `fields` the values too short."""
        return json.loads(self.arrays()["facts"].tobytes())

    def name_of(self, item: int) -> str:
        from riffle.steps.decontaminate.passages import FIELD_BITS, IS_SHARED, ROW_BITS

        rest, row = divmod(item & ~IS_SHARED, 1 << ROW_BITS)
        file, field = divmod(rest, 1 << FIELD_BITS)
        name = as_utf8(self.files[file].name)
        return f"{name}, row {row}, {list(self.facts[file]['fields'])[field]}"


@lru_cache(maxsize=16)
def _mapped(benchmarks: Benchmarks) -> dict[str, NDArray[Any]]:
    name = hash_value([list(benchmarks.describe().values()), benchmarks.fields, unicodedata.unidata_version])
    return made_once(cache_folder("benchmarks") / f"{name}.v{VERSION}", lambda: _index(benchmarks))


def _index(benchmarks: Benchmarks) -> dict[str, NDArray[Any]]:
    from riffle.steps.decontaminate.passages import FIELD_BITS, IS_SHARED, ROW_BITS, marks_of  # Loads numba.

    if estimate_volume(benchmarks.files).bytes > _MOST_BYTES:
        raise RefusedError(
            f"`against` has over {_MOST_BYTES >> 30} GB. Leave out training splits with `split` or `exclude`, or give "
            "a corpus to the step `dedup`."
        )
    parts, facts = list[tuple[Any, ...]](), list[dict[str, Any]]()
    for number, file in enumerate(benchmarks.files):
        facts.append({"items": 0, "too_short": 0, "bad": 0, "fields": {}})
        own = _passages(file, benchmarks.fields, facts[-1])
        parts += ((anchors, keys, items | number << ROW_BITS + FIELD_BITS) for anchors, keys, items in own)
    if Benchmarks.of(list(benchmarks.files), benchmarks.fields) != benchmarks:
        raise RefusedError("A file of `against` has changed since the job was planned. Run again with --update.")
    if absent := [name for name in benchmarks.fields if not any(name in own["fields"] for own in facts)]:
        raise RefusedError(f"No file of `against` has a string in the field {absent[0]!r}. Mend `fields`.")
    anchors, keys, items = map(np.concatenate, zip(*parts, strict=True))
    del parts
    anchors, order = np.unique(anchors), np.argsort(keys, kind="stable")
    keys, items = keys[order], items[order]
    files = items >> ROW_BITS + FIELD_BITS
    is_again = np.append(False, (keys[1:] == keys[:-1]) & (files[1:] == files[:-1]))[: len(keys)]
    is_other_row = np.append(False, (items[1:] ^ items[:-1]) % (1 << ROW_BITS) > 0)[: len(keys)]
    first_of = np.cumsum(~is_again) - 1
    keys, items = keys[~is_again], items[~is_again]
    items[first_of[is_again & is_other_row]] |= IS_SHARED
    stored = np.frombuffer(json.dumps(facts).encode(), np.uint8)
    return {"marks": marks_of(anchors), "anchors": anchors, "keys": keys, "items": items, "facts": stored}


def _passages(file: InputFile, wanted: tuple[str, ...], facts: dict[str, Any]) -> Iterator[tuple[NDArray[Any], ...]]:
    from riffle.steps.decontaminate.passages import FIELD_BITS, ROW_BITS, passages
    from riffle.steps.plain_words import plain_words

    short, present = Counter[str](), dict[str, None]()
    reader = PieceReader(Piece.whole(file), reject=lambda error: facts.update(bad=facts["bad"] + error.rows))
    for batch in reader.batches():
        is_known = np.zeros(len(batch), np.bool_)
        present |= dict.fromkeys(batch.rows.schema.names)
        for name in wanted or batch.rows.schema.names:
            found = [
                (row, *own)
                for row, value in enumerate(fields.values(batch, name))
                for own in strings_within(name, value)
            ]
            if not found:
                continue
            rows, texts = np.array([own[0] for own in found]), [own[2] for own in found]
            is_task = np.array([_is_task(path, text, is_chosen=bool(wanted)) for _, path, text in found])
            anchors, keys, of_text = passages(plain_words(pa.array(texts, pa.large_string())), is_task)
            short[name] += len(np.setdiff1d(rows, rows[of_text]))
            if (field := list(short).index(name)) >> FIELD_BITS:
                raise RefusedError(f"{file.path} has over {1 << FIELD_BITS:,} fields. Choose some with `fields`.")
            is_known[rows[of_text]] = True
            yield anchors, keys, batch.places["record"][rows[of_text]].astype(np.int64) | field << ROW_BITS
        facts["items"], facts["too_short"] = facts["items"] + len(batch), facts["too_short"] + int((~is_known).sum())
    if not facts["items"]:
        raise RefusedError(f"{file.path} has no item. Download it again, or leave it out with --exclude.")
    if not short:
        lacks = f"no string in {fields.list_names(list(wanted))}" if wanted else "no string"
        raise RefusedError(
            f"{file.path} has {lacks}, so no page could be checked against it. Its fields are "
            f"{fields.list_names(list(present))}. Mend `fields`, or leave it out with --exclude."
        )
    facts["fields"] = dict(short)


def _is_task(field: str, text: str, *, is_chosen: bool) -> bool:
    """Otherwise it may be an answer such as "at the end of the 19th century", which any page may hold."""
    if _ANSWER_FIELD.search(field):
        return False
    return is_chosen or bool(_TASK_FIELD.search(field)) or text.rstrip().endswith(("?", "？", "؟"))
