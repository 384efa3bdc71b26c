"""The `python` kind: a user's function from a list of texts to a list of values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec

from riffle.annotators.base import Annotator, Scorer
from riffle.errors import RiffleError
from riffle.formats.schema import column_from_values
from riffle.functions.planned import Observed, PlannedFunction

# Nothing is known of its speed. This suits a function that takes a few milliseconds a page.
_UNIT_BYTES = 8 << 20


@dataclass(frozen=True, kw_only=True)
class PythonAnnotator(Annotator):
    needs_new_interpreter = True

    function: PlannedFunction

    @property
    def unit_bytes(self) -> float:
        return _UNIT_BYTES

    def describe(self) -> dict[str, Any]:
        return {"kind": "python", f"the code of {self.function.name}": dict(self.function.parts)}

    def observed(self) -> Observed:
        return _loaded(self.function).observed()

    @classmethod
    def load(cls, annotators: Sequence["PythonAnnotator"]) -> Scorer:
        functions = [(annotator, _loaded(annotator.function)) for annotator in annotators]
        return lambda texts: [column_from_values(a.column, call(a._values, texts.to_pylist())) for a, call in functions]

    def _values(self, function: Callable[..., Any], texts: Sequence[str]) -> list[Any]:
        name = self.function.name
        try:
            returned = function(list(texts))
        except MemoryError:
            raise
        except Exception as error:
            raise RiffleError(
                f"{name} raised {type(error).__name__}: {error}. Pass --debug for the traceback."
            ) from error
        try:
            # Through JSON, as the shards will hold them: tuples become lists, and NaN becomes null.
            values = msgspec.json.decode(msgspec.json.encode(returned, enc_hook=_plain))
        except (TypeError, ValueError) as error:
            raise RiffleError(f"{name} returned a value that JSON cannot hold: {error}.") from error
        if not isinstance(values, list) or len(values) != len(texts):
            got = f"{len(values):,} values" if isinstance(values, list) else f"a {type(returned).__name__}"
            raise RiffleError(f"{name} returned {got} for {len(texts):,} texts. Return a list with one each.")
        return values


_loaded = cache(PlannedFunction.load)


def _plain(value: Any) -> Any:
    """Arrays, tensors and their scalars."""
    for method in ("tolist", "to_pylist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError(f"it is a {type(value).__name__}")
