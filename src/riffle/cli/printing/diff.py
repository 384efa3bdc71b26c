"""What `riffle diff` prints."""

from collections.abc import Iterator, Mapping
from typing import Any

from riffle.cli.text import align, shortened, size, terminal_width
from riffle.escaping import printable
from riffle.phrases import many

_MOST_FILES, _MOST_REASONS = 10, 5
_LONGEST_EXCERPT = 200
_SAME_FATE = {
    "text": "kept, with another text",
    "copies": "kept, with another number of copies",
    "held_out": "kept, now held out",
    "no_longer_held_out": "kept, no longer held out",
    "reason": "dropped by {after} for another reason",
}


def describe_diff(summary: Mapping[str, Any]) -> Iterator[str]:
    yield "The recipes differ:" if summary["recipe"] else "The recipes are the same."
    yield from (f"  {change}" for change in summary["recipe"])
    files = summary["inputs"]
    yield "The input files differ:" if files else "The input files are the same."
    yield from (f"  {change}" for change in files[:_MOST_FILES])
    if len(files) > _MOST_FILES:
        yield f"  and {len(files) - _MOST_FILES:,} more, which --json lists"
    moved = sum(line["rows"] for line in summary["rows"])
    yield ""
    yield f"The fate of {many(moved, 'row')} changed, and that of {summary['rows_with_same_fate']:,} did not."
    if moved:
        table = [
            [printable(own["before"]), printable(own["after"]), f"{own['rows']:,}", size(own["bytes"])]
            for own in summary["rows"]
        ]
        yield from ("", *align([["Before", "After", "Rows", "Bytes"], *table], "<<>>"))
    for line in summary["rows"]:
        yield from _change(f"{line['before']} -> {line['after']}", line)
    for line in summary["same_fate"]:
        yield from _change(_SAME_FATE[line["change"]].format(**line), line)


def _change(title: str, line: Mapping[str, Any]) -> Iterator[str]:
    yield ""
    yield f"{title}: {many(line['rows'], 'row')}, {size(line['bytes'])}"
    reasons = line["reasons"]
    for own in reasons[:_MOST_REASONS]:
        yield f"  {' -> '.join(filter(None, (own['before'], own['after'])))}: {own['rows']:,}"
    if len(reasons) > _MOST_REASONS:
        yield f"  other reasons: {sum(own['rows'] for own in reasons[_MOST_REASONS:]):,}"
    for example in line["examples"]:
        yield from ("", *_example(example, line))


def _example(example: Mapping[str, Any], line: Mapping[str, Any]) -> Iterator[str]:
    sides = {side: example[side] for side in ("before", "after") if example[side]}
    yield "  " + " -> ".join(dict.fromkeys(f"{own['source']}/{own['file']} row {own['row']}" for own in sides.values()))
    # An address or a URL that is cut leads nowhere.
    yield from dict.fromkeys(f"    {own['url']}" for own in sides.values() if own["url"])
    for side, own in sides.items():
        yield f"    {side + ':':7} {_fate(own)}"
    width = min(terminal_width() - 6, _LONGEST_EXCERPT)
    excerpts = [shortened(" ".join(own["excerpt"].split()), width) for own in sides.values()]
    yield from (
        f"    | {excerpt}" for excerpt in dict.fromkeys(excerpts if line.get("change") == "text" else excerpts[:1])
    )


def _fate(row: Mapping[str, Any]) -> str:
    if row["dropped_by"] is None:
        copies = {0: ", held out", 1: ""}.get(row["copies"], f", {row['copies']} copies")
        return f"kept, {many(row['bytes'], 'byte')}{copies}"
    detail = "" if row["detail"] is None else f" ({shortened(row['detail'], _LONGEST_EXCERPT)})"
    return f"dropped by {row['dropped_by']}: {row['reason']}{detail}"
