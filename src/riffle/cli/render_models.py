"""What `riffle models` prints."""

import shlex
from collections.abc import Mapping
from typing import Any

from riffle.cli.text import align, size

_Summary = Mapping[str, Any]


def _table(summary: _Summary) -> list[str]:
    if not summary["models"]:
        return ["This profile needs no model from outside riffle."]
    rows = [
        [
            model["model"],
            model["column"],
            model["path"] or (model["revision"] or "")[:12],
            "yes" if model["pinned"] else "no",
            size(model["bytes"]) if model["present"] else "missing",
        ]
        for model in summary["models"]
    ]
    return align([["Model", "Column", "Revision or path", "Pinned", "On disk"], *rows], "<<<<>")


def _pull(summary: _Summary) -> list[str]:
    use = f"export {summary['variable']}={shlex.quote(summary['lock_file'])}"
    return [*_table(summary), "", "To use these revisions, with no further download:", f"  {use}"]


def _list(summary: _Summary) -> list[str]:
    lock = summary["lock_file"] or f"none ({summary['variable']} is not set)"
    missing = not all(model["present"] for model in summary["models"])
    remedy = "`riffle models pull`, with the same options, fetches what is missing."
    return [*_table(summary), "", f"Lock file: {lock}.", *[remedy] * missing]


BY_COMMAND = {"models pull": _pull, "models list": _list}
