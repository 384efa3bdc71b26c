"""Fill a row's fields into a format string."""

import reprlib
from collections.abc import Callable, Mapping
from string import Formatter
from typing import Any

import numpy as np

from riffle.errors import RefusedError, RiffleError

Text = str | Callable[[Any], str]
"""A format string over a row's columns, or a function of the row."""


def require_text(option: str, text: object) -> None:
    if callable(text):
        return
    if not isinstance(text, str):
        raise RefusedError(f"{option} must be a format string or a function of the row, not {text!r}.")
    try:
        fields = [field for _, field, _, _ in Formatter().parse(text) if field is not None]
    except ValueError as error:
        raise RefusedError(f"{option}={text!r} is no format string: {error}. Write a brace as {{{{ or }}}}.") from None
    if any(not field or field.isdecimal() for field in fields):
        raise RefusedError(f"Each field of {option}={text!r} must name a column, as in {{question}}.")


def _is_missing(value: Any) -> bool:
    """A table that came through pandas has NaN for an empty cell."""
    return value is None or (isinstance(value, float | np.floating) and bool(np.isnan(value)))


class _TextOnly(Formatter):
    def get_field(self, field_name: str, args: Any, kwargs: Mapping[str, Any]) -> tuple[Any, str]:
        try:
            value, column = super().get_field(field_name, args, kwargs)
        except (LookupError, TypeError, AttributeError):
            value = None
        if _is_missing(value):  # It would be written, and learned, as "None" or "nan".
            raise RiffleError(
                f"The row has no value for {{{field_name}}}; its columns are {list(kwargs)}. "
                "Mend the field's name, or filter such rows out."
            )
        return value, column

    def format_field(self, value: Any, format_spec: str) -> Any:
        if isinstance(value, list | tuple | Mapping | bytes | np.ndarray):  # It would be learned as Python prints it.
            raise RiffleError(
                f"A field holds {reprlib.repr(value)}, not text. Name a part of it, as in {{answers[0]}}, or pass a "
                "function of the row. For lists of messages, use riffle.sft.chat with messages=. If the function was "
                "mapped with batched=True, leave that out."
            )
        return super().format_field(value, format_spec)


def fill(text: Text, row: Mapping[str, Any]) -> str:
    if isinstance(text, str):
        return _TextOnly().vformat(text, (), row)
    filled = text(row)
    if not isinstance(filled, str):
        raise RiffleError(f"{getattr(text, '__name__', text)} must return a string, not a {type(filled).__name__}.")
    return filled
