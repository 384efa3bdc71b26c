"""Counts, lists and hints, as messages word them."""

from collections.abc import Iterable, Sequence


def many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Sequence[object], most: int = 5) -> str:
    others = len(names) - most
    return ", ".join(map(str, names[:most])) + (f" and {others:,} more" if others > 0 else "")


def suggestion(name: str, known: Iterable[str], least_likeness: float = 0.7) -> str:
    from difflib import get_close_matches

    return "".join(f" Did you mean {close!r}?" for close in get_close_matches(name, known, 1, least_likeness))
