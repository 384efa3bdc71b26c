"""The `python` kind: a user's function from a list of texts to a list of values."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
from typing_extensions import Self

from riffle.annotators.base import Annotator, Starter
from riffle.errors import RiffleError
from riffle.formats.batch import Batch, Column
from riffle.formats.columns import fields
from riffle.formats.columns.chats import as_alone
from riffle.formats.columns.schema import column_from_values
from riffle.formats.streams.compression import zstd
from riffle.functions.planned import Observed, PlannedFunction
from riffle.keys import Names, as_names, found

# Nothing is known of its speed. This suits a function that takes a few milliseconds a page.
_UNIT_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class PythonAnnotator(Annotator):
    """Its values are stored as JSON. Those with a new text are stored as their difference from the old."""

    needs_new_interpreter = True

    column: Names  # type: ignore[assignment]
    function: str
    reads: Names = ()
    depends: Names = ()
    gpu: bool = False
    """Each worker gets a GPU of its own. Like the number of workers, that does not outdate values."""
    planned: PlannedFunction = found()

    def prepared(self, folder: Path) -> Self:
        paths = (str(folder.absolute() / os.path.expanduser(path)) for path in as_names(self.depends))
        return replace(self, planned=PlannedFunction.of(self.function, (str(folder.absolute()), os.getcwd()), paths))

    def describe(self) -> dict[str, Any]:
        rare = {"reads": self.fields, "gives a dict": not isinstance(self.column, str), "rewrites": self._rewrites}
        code = {f"the code of {self.function}": dict(self.planned.parts)}
        return {"kind": "python", **code, **{key: value for key, value in rare.items() if value}}

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {name: pa.large_string() if name == "text" else pa.null() for name in as_names(self.column)}

    @property
    def fields(self) -> list[str]:
        return as_names(self.reads)

    def read(self, batch: Batch) -> dict[str, list[Any]]:
        files = batch.mark("file")
        return {
            name: as_alone(fields.values(batch, name)) if files is None or name != "file" else files.to_pylist()
            for name in self.fields
        }

    @property
    def unit_bytes(self) -> float:
        return _UNIT_BYTES

    @property
    def _rewrites(self) -> bool:
        return "text" in self.types

    def observed(self) -> Observed:
        return _loaded(self.planned).observed()

    def columns(self, values: pa.Array, texts: pa.Array) -> list[Column]:
        stored = values.to_pylist()
        if self._rewrites:
            stored = [zstd.decompress(own, _against(old)) for own, old in zip(stored, texts.to_pylist(), strict=True)]
        rows = msgspec.json.decode(b"[%b]" % b",".join(stored))
        by_name = (
            {self.column: rows} if isinstance(self.column, str) else {n: self._member(rows, n) for n in self.column}
        )
        if wrong := [type(text).__name__ for text in by_name.get("text", ()) if not isinstance(text, str)]:
            raise RiffleError(f"{self.function} returned a {wrong[0]} as a text. Return a string; `keep` drops rows.")
        return [column_from_values(name, own, exact=True) for name, own in by_name.items()]

    def _member(self, rows: list[Any], name: str) -> list[Any]:
        if not all(row is None or (isinstance(row, dict) and name in row) for row in rows):
            raise RiffleError(f"{self.function} returned no {name!r} for a text. Return a dict with each `column`.")
        return [row and row[name] for row in rows]

    @classmethod
    def load_starter(cls, annotators: Sequence["PythonAnnotator"]) -> Starter:
        def start(texts: pa.Array, others: Mapping[str, list[Any]]) -> Callable[[], list[pa.Array]]:
            return [annotator._stored(texts.to_pylist(), others) for annotator in annotators].copy

        return start

    def _stored(self, texts: list[str], others: Mapping[str, list[Any]]) -> pa.Array:
        rows = list(zip(texts, *(others[name] for name in self.fields), strict=True))
        stored = _loaded(self.planned)(self._as_json, rows)
        if self._rewrites:
            stored = [zstd.compress(own, zstd_dict=_against(old)) for own, old in zip(stored, texts, strict=True)]
        return pa.array(stored, pa.large_binary())

    def _as_json(self, function: Callable[..., Any], rows: Sequence[tuple[Any, ...]]) -> list[bytes]:
        """As the shards will hold them: tuples become lists, and NaN becomes null."""
        texts, *others = map(list, zip(*rows, strict=True))
        try:
            returned = function(texts, **{n.replace(".", "_"): own for n, own in zip(self.fields, others, strict=True)})
        except MemoryError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise RiffleError(f"{self.function} raised {problem}. Pass --debug for the traceback.") from error
        try:
            values = msgspec.json.decode(msgspec.json.encode(returned, enc_hook=_plain))
        except (TypeError, ValueError) as error:
            raise RiffleError(f"{self.function} returned a value that JSON cannot hold: {error}.") from error
        is_by_column = isinstance(values, dict) and not isinstance(self.column, str)
        for own in values.values() if is_by_column else [values]:
            if not isinstance(own, list) or len(own) != len(rows):
                got = f"{len(own):,} values" if isinstance(own, list) else f"a {type(own).__name__}"
                raise RiffleError(
                    f"{self.function} returned {got} for {len(rows):,} texts. Return a list with one each."
                )
        if is_by_column:
            values = [{name: own[row] for name, own in values.items()} for row in range(len(rows))]
        return list(map(msgspec.json.encode, values))


_loaded = cache(PlannedFunction.load)


def _against(text: str) -> Any:
    # zstd takes no dictionary of under eight bytes.
    return zstd.ZstdDict(msgspec.json.encode(text).ljust(8), is_raw=True).as_prefix


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars."""
    for method in ("tolist", "to_pylist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it is a {type(value).__name__}")
