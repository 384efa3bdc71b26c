"""Match the name of a field as people type it."""

from collections.abc import Iterable


def loose_name(name: str) -> str:
    return name.strip(" \t\xa0\ufeff").casefold()


def holders(*names: str) -> list[str]:
    """The columns that may hold each field, the nearest first: `a.b.c` is a column, or lies within `a.b` or `a`."""
    return [name.rsplit(".", cuts)[0] for name in names for cuts in range(name.count(".") + 1)]


def spellings(name: str, present: Iterable[str]) -> list[str]:
    """Those of `present` that differ from `name` at most in case and in the space around them."""
    wanted = loose_name(name)
    return [one for one in present if loose_name(one) == wanted]
