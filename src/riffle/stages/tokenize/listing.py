"""The last phase: the small files that name the tokenizer or the output's place.

Neither changes an id, so they are written apart from the parts. When one has moved, a rerun redoes only these.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from riffle.engine.stage import Unit
from riffle.engine.workspace import Workspace
from riffle.formats.token_write import datatrove_metadata, megatron_data_path
from riffle.stages.tokenize.settings import TokenizeSettings

DATA_PATH = "data_path.txt"


def listing_units(tokens: dict[str, int], settings: TokenizeSettings, output: Path) -> list[Unit]:
    """`tokens` has the count of each prefix that has files. `output` is absolute."""
    if not tokens:
        return []
    # The name goes into the manifest too, which is written again only after a unit has run.
    identity = [settings.format, settings.name, settings.width, tokens, str(output) * (settings.format == "megatron")]
    work = partial(_write_listing, tokens, settings, output)
    return [Unit(label=f"the list of token files in {output}", identity=identity, work=work, size=1)]


def _write_listing(
    tokens: dict[str, int], settings: TokenizeSettings, output: Path, workspace: Workspace
) -> dict[str, Any]:
    for name, content in _files(tokens, settings, output):
        file = workspace.create(name)
        file.write(content)
        workspace.keep(file, 0)
    return {}


def _files(tokens: dict[str, int], settings: TokenizeSettings, output: Path) -> Iterator[tuple[str, bytes]]:
    if settings.format == "megatron":
        yield DATA_PATH, megatron_data_path((output / prefix, count) for prefix, count in tokens.items())
        return
    for prefix, count in tokens.items():
        yield f"{prefix}.ds.metadata", datatrove_metadata(settings.name, settings.width, count)
