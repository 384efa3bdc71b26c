"""The `python` kind: a user's function from a list of texts to a list of values."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa

from riffle.annotators.base import Annotator, Column, Scorer
from riffle.errors import RiffleError
from riffle.formats.schema import column_from_values
from riffle.functions.importing import import_function
from riffle.storage.identity import hash_file, hash_value

# Nothing is known of its speed. This suits a function that takes a few milliseconds a page.
_UNIT_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class PythonAnnotator(Annotator):
    needs_new_interpreter = True

    function: str
    folders: tuple[str, ...]
    """Searched for the module, before the usual places."""
    source: str

    @property
    def unit_bytes(self) -> float:
        return _UNIT_BYTES

    def describe(self) -> dict[str, Any]:
        return {"kind": "python", "function": self.function, "source of its module": self.source}

    @classmethod
    def load(cls, annotators: Sequence["PythonAnnotator"]) -> Scorer:
        functions = [(annotator, import_function(annotator.function, annotator.folders)[1]) for annotator in annotators]
        return lambda texts: [annotator._call(function, texts) for annotator, function in functions]

    def _call(self, function: Callable[..., Any], texts: pa.Array) -> Column:
        try:
            returned = function(texts.to_pylist())
        except MemoryError:
            raise
        except Exception as error:
            raise RiffleError(
                f"{self.function} raised {type(error).__name__}: {error}. Pass --debug for the traceback."
            ) from error
        try:
            # Through JSON, as the shards will hold them: tuples become lists, and NaN becomes null.
            values = msgspec.json.decode(msgspec.json.encode(returned, enc_hook=_plain))
        except (TypeError, ValueError) as error:
            raise RiffleError(f"{self.function} returned a value that JSON cannot hold: {error}.") from error
        if not isinstance(values, list) or len(values) != len(texts):
            got = f"{len(values):,} values" if isinstance(values, list) else f"a {type(returned).__name__}"
            raise RiffleError(f"{self.function} returned {got} for {len(texts):,} texts. Return a list with one each.")
        return column_from_values(self.column, values)


def describe_function(function: str, folders: tuple[str, ...]) -> str:
    """Check that the function can be imported, and give a checksum of its module's source."""
    module, target = import_function(function, folders)
    files = {getattr(found, "__file__", None) for found in (module, inspect.getmodule(target))}
    return f"checksum {hash_value(sorted(hash_file(Path(file)) for file in files if file))[:16]}"


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars."""
    for method in ("tolist", "to_pylist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it is a {type(value).__name__}")
