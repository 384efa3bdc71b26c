"""For the commands whose result is one file, and that have no output folder."""

from typing import Any

from riffle.engine.call import Call
from riffle.engine.options import Options
from riffle.engine.output import require_finished, require_one_copy
from riffle.errors import RefusedError
from riffle.formats.files.discovery import Input
from riffle.formats.files.opening import open_input
from riffle.storage.atomic import replace_file
from riffle.storage.places import Named, Place, afresh, local_side, output_at


def call_for(function: str, parameters: dict[str, Any], file: Named) -> tuple[Call, Options]:
    options = Options.checked(**parameters["running"])
    target = afresh(output_at(file, options.scratch))
    return Call.of(function, parameters, target, local_side(target.parent) / f".riffle-{target.name}"), options


def open_finished(input: Named, options: Options) -> Input:
    """With the checks that a job makes of its input."""
    source = open_input(input, options.reading)
    require_finished(source)
    require_one_copy(source)
    return source


def preview(phase: str, units: int) -> dict[str, Any]:
    """For the summary of a dry run. No work is kept, so all of it is due."""
    due = {"next_phase": phase, "units_to_run": units, "not_yet_planned": [], "changes": []}
    return {"dry_run": True, "up_to_date": False, **due}


def require_place(target: Place, source: Input) -> None:
    if target.is_dir():
        raise RefusedError(f"{target} is a folder. Give the name of a file to write.")
    if source.would_read(target):
        raise RefusedError(f"{target} lies inside the input, where it would be read as data. Choose another place.")


def write_once(target: Place, data: bytes, *, replace: bool) -> None:
    if target.exists() and target.stat().st_size == len(data) and target.read_bytes() == data:
        return
    if target.exists() and not replace:
        raise RefusedError(f"{target} exists, with other content. Pass --update to replace it, or choose a new name.")
    replace_file(target, data)
