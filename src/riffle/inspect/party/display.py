"""Lay a record out for reading: each leaf's dotted path, and its value below."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from riffle.escaping import safe_line, safe_text
from riffle.inspect.party.records import ShownRow, TokenIds
from riffle.inspect.party.selector import KeyPath, children, dotted
from riffle.phrases import many

MOST_LINES, MOST_CHARACTERS, MOST_ITEMS = 12, 4000, 6

Labels = Mapping[str, Sequence[str]]

_GREEN, _DIM, _SPEAKER = "32", "2", "1;36"
# For each layout of chats, the key that names the speaker, and the keys of which a turn has one.
_TURNS = {"role": ("content", "tool_calls", "function_call", "parts"), "from": ("value",)}


@dataclass(frozen=True, kw_only=True)
class Display:
    terminal: bool = False
    colour: bool = False
    markdown: bool = False
    truncate: bool = False

    def whole(self, record: ShownRow, labels: Labels) -> Iterator[str]:
        if isinstance(record.value, dict):
            fields = [((key,), value) for key, value in record.value.items() if key not in record.hidden]
        else:
            fields = [(("data",), record.value)]
        yield from self._fields(fields, labels)
        yield from self._origin(record)

    def selected(self, record: ShownRow, matches: Sequence[tuple[KeyPath, Any]], labels: Labels) -> Iterator[str]:
        yield from self._origin(record)
        yield from self._fields(matches, labels)

    def separator(self) -> str:
        return self._styled("=" * 40, _DIM)

    def _origin(self, record: ShownRow) -> Iterator[str]:
        number = f"not counted (at byte {record.offset})" if record.number is None else str(record.number)
        yield from (self._heading("filename"), safe_line(str(record.path)), self._heading("line_number"), number)

    def _fields(self, fields: Sequence[tuple[KeyPath, Any]], labels: Labels) -> Iterator[str]:
        # A stack, since JSON can nest deeper than Python's calls.
        waiting = list(reversed(fields))
        while waiting:
            place, value = waiting.pop()
            below = [] if isinstance(value, TokenIds) else children(value)
            if not below:
                name = dotted(place) or "data"
                yield self._heading(name + ".[...]" * isinstance(value, _Omitted))
                yield self._leaf(value, labels.get(name, ()))
                continue
            if place and isinstance(place[-1], int) and (speaker := _speaker_key(value)):
                yield self._styled(f"--- {safe_line(value[speaker])} ---", _SPEAKER)
                if self.terminal:  # A script may look for these leaves, but a reader has no use for them.
                    below = [(key, item) for key, item in below if key != speaker and item is not None]
            if self.truncate and isinstance(value, list) and len(value) > MOST_ITEMS:
                waiting.append((place, _Omitted(len(value))))
                below = below[:MOST_ITEMS]
            waiting += (((*place, key), item) for key, item in reversed(below))

    def _leaf(self, value: Any, names: Sequence[str]) -> str:
        if isinstance(value, _Omitted):
            return self._styled(f"... [truncated: {MOST_ITEMS} of {value.items:,} items shown]", _DIM)
        if isinstance(value, TokenIds):
            if self.truncate and len(value) > MOST_ITEMS:
                return " ".join([*map(str, value[:MOST_ITEMS]), self._leaf(_Omitted(len(value)), ())])
            return " ".join(map(str, value))
        if isinstance(value, str):
            # Names, addresses and JSON are not prose, and would lose their underscores and backslashes.
            is_prose = (" " in value or "\n" in value) and not value.startswith(("{", "[{"))
            return self._text(value, markdown=self.markdown and is_prose)
        if type(value) is int and 0 <= value < len(names):
            return f"{value} ({safe_line(names[value])})"
        return str(value)

    def _text(self, text: str, *, markdown: bool) -> str:
        kept = "\n".join(text[:MOST_CHARACTERS].split("\n")[:MOST_LINES]) if self.truncate else text
        is_cut = text not in (kept, kept + "\n")
        shown = safe_text(kept.removesuffix("\r") if is_cut else text)
        if markdown:
            from riffle.inspect.party.markdown import render_markdown  # rich is slow to load.

            shown = render_markdown(shown, colour=self.colour)
        if is_cut:
            lines = text.removesuffix("\n").count("\n") + 1
            size = f"{many(lines, 'line')}, {len(text):,} characters"
            shown += "\n" + self._styled(f"... [truncated: {size} in all]", _DIM)
        return shown

    def _heading(self, name: str) -> str:
        return self._styled(safe_line(name), _GREEN)

    def _styled(self, text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self.colour else text


@dataclass(frozen=True)
class _Omitted:
    """Stands for the end of a list that has so many items."""

    items: int


def _speaker_key(value: Any) -> str | None:
    for key, bodies in _TURNS.items():
        if isinstance(value, dict) and isinstance(value.get(key), str) and any(body in value for body in bodies):
            return key
    return None
