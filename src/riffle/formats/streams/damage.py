"""Find how much of a compressed file can be trusted. A checksum comes last, so all of the file is read for this."""

import os
from typing import IO

from riffle.formats.streams.compression import DECOMPRESSION_ERRORS, Container, decompressed

_RECORD_ENDS = (b"\n", b"\r", b"}")
# Fewer may be part of a member's own checksum or length.
_FEWEST_ZEROS_UNWRITTEN = 16
_BLOCK_BYTES = 1 << 20


def find_damage(file: IO[bytes], container: Container, max_record: int) -> int | None:
    """The offset at which reading must stop, if that is before the file's end.

    A crash or an unfinished download leaves zeros in place of the rest. They can decode to rows that never existed.
    """
    try:
        damage, is_cut = _decode(file, container, None, max_record)
        if damage is None and not is_cut:
            return None
        size = file.seek(0, os.SEEK_END)
        written = _before_zeros(file, size)
        if size - written < (1 if is_cut else _FEWEST_ZEROS_UNWRITTEN):
            return damage
        damage, _ = _decode(file, container, written, max_record)
        return written if damage is None else damage
    finally:
        file.seek(0)


def _decode(file: IO[bytes], container: Container, end: int | None, max_record: int) -> tuple[int | None, bool]:
    """Where a damaged member or frame begins, and whether the data is cut."""
    file.seek(0)
    start = in_record = 0

    def member_ends(offset: int) -> None:
        nonlocal start
        start = offset

    try:
        for chunk in decompressed(file, container, end, member_ends):
            in_record = 0 if any(mark in chunk for mark in _RECORD_ENDS) else in_record + len(chunk)
            if in_record > 4 * max_record:  # Too long even as UTF-32, so the reader will stop here.
                break
    except EOFError:
        return None, True
    except DECOMPRESSION_ERRORS as error:
        if getattr(error, "errno", None):
            raise
        return start, False
    return None, False


def _before_zeros(file: IO[bytes], end: int) -> int:
    while end:
        start = file.seek(max(end - _BLOCK_BYTES, 0))
        if written := len(file.read(end - start).rstrip(b"\0")):
            return start + written
        end = start
    return 0
