"""For stages that write each input file's parts into a folder of that file's name."""

from pathlib import Path

from riffle.errors import RefusedError
from riffle.formats.discovery import Input


def require_room_for_parts(source: Input, output: Path) -> None:
    if taken := next((output / file.name for file in source.files if (output / file.name).is_file()), None):
        raise RefusedError(f"{taken} is a file, but its parts need that name. Choose another output.")
