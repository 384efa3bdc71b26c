"""What `riffle init` prints, and the funnel of a build: the rows and text that each step leaves."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from riffle.cli.text import align, size
from riffle.escaping import printable
from riffle.phrases import many, some_of

_Summary = Mapping[str, Any]
_WIDTH, _BAR = 100, 12
_LONGEST_LABEL, _LONGEST_NAME = 38, 24
_MOST_SOURCES = _MOST_FIELDS = 12
_READ = "(read)"


def describe_init(summary: _Summary) -> Iterator[str]:
    from riffle.recipe.init.steps import listed_shares  # Loads Arrow.

    files = many(summary["files_in"], "file")
    yield f"Looked at {many(summary['rows_sampled'], 'row')} in {summary['files_sampled']:,} of {files}."
    rows = [
        [name, own["kind"], printable(own["text_field"]), size(own["bytes"]), listed_shares(own["languages"], 4)]
        for name, own in summary["sources"].items()
    ]
    yield from (f"  {line}" for line in align([["Source", "Holds", "Text", "Size", "Languages"], *rows], "<<<><"))
    yield from summary["notes"]
    steps = f"the steps {', '.join(summary['steps'])}" if summary["steps"] else "no steps"
    yield f"Wrote {summary['recipe']}, with {steps}. Read it, then run:"
    yield from (f"  {command}" for command in summary["next"])


def describe_funnel(summary: _Summary) -> list[str]:
    steps, funnel = summary["steps"], summary["funnel"]
    notes = [f"{name}: {note}" for name, step in steps.items() for note in step.get("notes", ())]
    notes += (f"{'Warning: ' * own['is_warning']}{own['step']} {own['text']}" for own in funnel["remarks"])
    notes += _type_notes(summary["fields_retyped"], summary["fields_mixed"])
    wrapped = [line for note in notes for line in textwrap.wrap(printable(note), _WIDTH, subsequent_indent="  ")]
    blocks = [_total(steps, funnel["total"]), *_by_source(funnel["sources"]), wrapped]
    return [line for block in blocks if block for line in ("", *block)]


def _type_notes(retyped: list[str], mixed: list[str]) -> Iterator[str]:
    if retyped:
        yield f"Some values of {_listed(retyped)} changed type in the shards: to text, or from integer to double."
    if kept := [name for name in mixed if name not in retyped]:
        yield f"Types or keys vary in {_listed(kept)}. The shards keep them; `riffle sql` sees one type."


def _listed(names: list[str]) -> str:
    return some_of(list(map(repr, names)), _MOST_FIELDS)


def _total(steps: _Summary, funnel: _Summary) -> list[str]:
    def left(own: _Summary) -> list[str]:
        share = own["rows"] / (funnel["rows"] or 1)
        return [f"{own['rows']:,}", size(own["bytes"]), f"{share:.1%}", "#" * round(_BAR * share)]

    table = [["Step", "Dropped", "Rows left", "Text left", "Of rows", ""], [_READ, "", *left(funnel)]]
    for name, step in steps.items():
        dropped = f"{step['rows_in'] - step['rows_out']:,}" if step["dropped"] else ""
        table.append([_cut(name, _LONGEST_LABEL), dropped, *left(funnel["steps"][name])])
        table += ([_cut(f"  {why}", _LONGEST_LABEL), f"{n:,}", "", "", "", ""] for why, n in step["dropped"].items())
    return align(table, "<>>>><")


def _by_source(sources: _Summary) -> Iterator[list[str]]:
    """Side by side, in as many tables as it takes."""
    if len(sources) < 2:
        return
    largest = sorted(sources, key=lambda name: -sources[name]["bytes"])[:_MOST_SOURCES]
    beside: dict[str, _Summary] = {}
    for name in (name for name in sources if name in largest):
        if beside and max(map(len, _side_by_side(beside | {name: sources[name]}))) > _WIDTH:
            yield _side_by_side(beside)
            beside = {}
        beside[name] = sources[name]
    yield _side_by_side(beside)
    if others := len(sources) - len(largest):
        yield [f"The report also has {many(others, 'smaller source')}."]


def _side_by_side(sources: _Summary) -> list[str]:
    """Without the steps that change nothing in them."""
    funnels = list(sources.values())
    lines = [(_READ, funnels), *((name, [own["steps"][name] for own in funnels]) for name in funnels[0]["steps"])]
    table, before = [["Left of", *(cell for name in sources for cell in (_cut(name, _LONGEST_NAME), ""))]], None
    for name, left in lines:
        if (amounts := [(own["rows"], own["bytes"]) for own in left]) != before:
            table.append([_cut(name, _LONGEST_NAME), *(cell for n, b in amounts for cell in (f"{n:,}", size(b)))])
        before = amounts
    return align(table, "<" + ">>" * len(sources))


def _cut(name: str, longest: int) -> str:
    return shown if len(shown := printable(name)) <= longest else f"{shown[: longest - 3]}..."
