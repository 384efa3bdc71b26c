"""Tell a file's container by its first bytes, and stream through compression."""

import bz2
import codecs
import lzma
import sys
from typing import IO, Any, Literal, Protocol, cast

from zlib_ng import gzip_ng, zlib_ng

from riffle.storage.atomic import Bytes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Container = Literal["plain", "parquet", "gzip", "zstd", "bzip2", "xz"]

SUFFIXES = {"none": "", "gzip": ".gz", "zstd": ".zst"}
"""The compressions that riffle writes."""

HEAD_BYTES = 256
"""Enough of a file's start to tell what it is."""

DECOMPRESSION_ERRORS: tuple[Any, ...] = (EOFError, OSError, lzma.LZMAError, zlib_ng.error, zstd.ZstdError)

_MAGIC: dict[bytes, Container] = {
    b"PAR1": "parquet",
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"\xfd7zXZ\x00": "xz",
    # A zstd file may open with a skippable frame, as pzstd writes them.
    **{bytes([first]) + b"\x2a\x4d\x18": "zstd" for first in range(0x50, 0x60)},
}
_COMPRESSOR_BLOCK = 1 << 20


def opens_array(head: bytes) -> bool:
    """Whether text that begins so is one JSON array, rather than JSONL."""
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def container_of(head: bytes) -> Container:
    return next((container for magic, container in _MAGIC.items() if head.startswith(magic)), "plain")


def decompress(raw: IO[bytes], container: Container) -> IO[bytes]:
    """A stream of the content. Each of these readers raises EOFError on a cut file."""
    if container == "gzip":
        return cast(IO[bytes], gzip_ng.GzipNGFile(fileobj=raw))
    if container == "zstd":
        limit = zstd.DecompressionParameter.window_log_max
        return cast(IO[bytes], zstd.ZstdFile(raw, options={limit: limit.bounds()[1]}))
    return bz2.BZ2File(raw) if container == "bzip2" else lzma.LZMAFile(raw)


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
