"""Build HTML. Every string is escaped, unless it was made here."""

import html
import re
from collections.abc import Iterable, Sequence

from riffle.escaping import without_controls

_COMMAND = re.compile("`(riffle [a-z]+)`")


class Html(str):
    """Markup. What string operations make of it is a plain `str` again, and so gets escaped."""


Fragment = str | int | None | Iterable["Fragment"]


def escape(text: str) -> str:
    return html.escape(without_controls(text))


def join(*parts: Fragment) -> Html:
    """Whole numbers get thousands separators, and None gives nothing."""
    return Html("".join(map(_render, parts)))


def _render(part: Fragment) -> str:
    if isinstance(part, str):
        return part if isinstance(part, Html) else escape(part)
    if isinstance(part, int):
        return f"{part:,}"
    return "" if part is None else join(*part)


def tag(name: str, /, *children: Fragment, **attributes: str | int | None) -> Html:
    """`class_` gives `class`, and `aria_label` gives `aria-label`."""
    return Html(f"{start_tag(name, **attributes)}{join(*children)}</{name}>")


def start_tag(name: str, /, **attributes: str | int | None) -> Html:
    pairs = ((key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items() if value is not None)
    listed = "".join(f' {key}="{escape(str(value))}"' for key, value in pairs)
    return Html(f"<{name}{listed}>")


def with_commands(text: str) -> Html:
    """Sets the commands that a message quotes in backticks as code."""
    return join(tag("code", part) if index % 2 else part for index, part in enumerate(_COMMAND.split(text)))


def section(key: str, title: str, *children: Fragment) -> Html:
    return join(tag("section", tag("h2", title), *children, id=key), "\n")


def note(*children: Fragment) -> Html:
    return tag("p", *children, class_="note")


def table(columns: Sequence[tuple[Fragment, str]], rows: Iterable[Sequence[Fragment]], *, total: bool = False) -> Html:
    """Each column is its heading and its classes. With `total`, the last row is one."""

    def line(cell: str, cells: Iterable[Fragment]) -> Html:
        pairs = zip(cells, columns, strict=True)
        return join(tag("tr", (tag(cell, content, class_=kind) for content, (_, kind) in pairs)), "\n")

    head = tag("thead", line("th", (heading for heading, _ in columns)))
    body = tag("tbody", (line("td", row) for row in rows))
    return tag("div", tag("table", head, body, class_="totalled" if total else None), class_="scrolls")
