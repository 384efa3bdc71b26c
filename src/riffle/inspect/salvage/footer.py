"""Say why a file's footer cannot be read."""

import os
from pathlib import Path

_MAGIC, _ENCRYPTED = b"PAR1", b"PARE"
_HOPELESS = (
    "Only the footer holds the schema and the place of each column, so no row can be recovered. "
    "Copy, download or write the file again."
)


def footer_problem(path: Path, cause: str) -> str:
    """`cause` is what the reader said."""
    with open(path, "rb") as file:
        head, size = file.read(4), file.seek(0, os.SEEK_END)
        file.seek(max(size - 4, 0))
        tail = file.read()
    if not size:
        return "It has no bytes, so no footer and no rows. Copy, download or write the file again."
    if tail == _ENCRYPTED:
        return "Its footer is encrypted. Decrypt the file first."
    if tail == _MAGIC and size > len(_MAGIC):
        return f"Its footer is damaged ({cause}). {_HOPELESS}"
    if head == _MAGIC:
        return f"It has no footer: it ends after {size:,} bytes, as when a writer or a copy is stopped. {_HOPELESS}"
    return "It has neither the start nor the footer of a Parquet file. Check that this is the file you mean."
