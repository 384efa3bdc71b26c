"""Tell a file's container by its first bytes, stream through compression, and find how much of it can be trusted."""

import bz2
import lzma
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, Literal, Protocol

from zlib_ng import zlib_ng

from riffle.storage.atomic import Bytes

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

Container = Literal["plain", "parquet", "gzip", "zstd", "bzip2", "xz"]

SUFFIXES = {"none": "", "gzip": ".gz", "zstd": ".zst"}
"""The compressions that riffle writes."""

DECOMPRESSION_ERRORS: tuple[Any, ...] = (OSError, lzma.LZMAError, zlib_ng.error, zstd.ZstdError)

_MAGIC: dict[bytes, Container] = {
    b"PAR1": "parquet",
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"\xfd7zXZ\x00": "xz",
    # A zstd file may open with a skippable frame, as pzstd writes them.
    **{bytes([first]) + b"\x2a\x4d\x18": "zstd" for first in range(0x50, 0x60)},
}
# Tapes pad a file with zeros, and some scripts end it with a line break.
_PADDING = b"\0\r\n"
_COMPRESSOR_BLOCK = 1 << 20
_FIRST_READ_BYTES, _READ_BYTES = 1 << 13, 1 << 16
_CHUNK_BYTES = 1 << 18
_RECORD_ENDS = (b"\n", b"\r", b"}")
# Fewer may be part of a member's own checksum or length.
_FEWEST_ZEROS_UNWRITTEN = 16


def container_of(head: bytes) -> Container:
    return next((container for magic, container in _MAGIC.items() if head.startswith(magic)), "plain")


def decompressed(
    file: IO[bytes], container: Container, end: int | None, member_ends: Callable[[int], None]
) -> Iterator[bytes]:
    """The content, of all members or frames. A cut file raises EOFError, after all that precedes the cut.

    `end`, and what `member_ends` is told, are offsets in a compressed file.
    """
    if container == "plain":
        yield from iter(partial(file.read, _CHUNK_BYTES), b"")
        return

    offset = file.tell()  # Asking for it is a system call, and a crawl has a member for each record.
    size = _READ_BYTES  # It is small after a member's end, as all that follows one is copied.

    def read() -> bytes:
        nonlocal offset, size
        block, size = file.read(size if end is None else min(size, end - offset)), min(2 * size, _READ_BYTES)
        offset += len(block)
        return block

    data = read()
    while data:
        member = _DECOMPRESSORS[container]()
        while True:
            if chunk := member.decompress(data, _CHUNK_BYTES):
                yield chunk
            if member.eof:
                break
            data = getattr(member, "unconsumed_tail", b"")  # The others keep it themselves.
            if not chunk and not data and not (data := read()):
                raise EOFError
        member_ends(offset - len(member.unused_data))
        data, size = member.unused_data.lstrip(_PADDING), _FIRST_READ_BYTES
        while not data and (more := read()):
            data = more.lstrip(_PADDING)


def _zstd_decompressor() -> Any:
    limit = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={limit: limit.bounds()[1]})


_DECOMPRESSORS: dict[Container, Callable[[], Any]] = {
    "gzip": partial(zlib_ng.decompressobj, 31),
    "zstd": _zstd_decompressor,
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
}


class Sink(Protocol):
    def write(self, data: Bytes, /) -> object: ...


class CompressingWriter:
    """Compresses to the same bytes however the data is cut into writes."""

    def __init__(self, sink: Sink, compression: str) -> None:
        self._sink = sink
        self._waiting = bytearray()
        self._compressor: Any = None
        if compression == "gzip":
            self._compressor = zlib_ng.compressobj(4, wbits=31)
        elif compression == "zstd":
            self._compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.checksum_flag: 1})

    def write(self, data: Bytes) -> None:
        if self._compressor is None:
            self._sink.write(data)
            return
        # A compressor's choices depend on the sizes that it is fed, so those are fixed.
        self._waiting += data
        while len(self._waiting) >= _COMPRESSOR_BLOCK:
            self._sink.write(self._compressor.compress(self._waiting[:_COMPRESSOR_BLOCK]))
            del self._waiting[:_COMPRESSOR_BLOCK]

    def finish(self) -> None:
        if self._compressor is not None:
            self._sink.write(self._compressor.compress(self._waiting) + self._compressor.flush())


def find_damage(file: IO[bytes], container: Container, max_record: int) -> int | None:
    """The offset at which reading must stop, if that is before the file's end. A checksum comes last, so all is read.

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
        start = file.seek(max(end - _CHUNK_BYTES, 0))
        if written := len(file.read(end - start).rstrip(b"\0")):
            return start + written
        end = start
    return 0
