"""Keep the rows that pass a test. That takes one pass, which processes divide among them and cache."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from riffle.dataset.cache.codec import encode
from riffle.dataset.cache.entry import Entry, Parts, SharedTask, share
from riffle.dataset.mapped import matches_key
from riffle.dataset.orders import Order
from riffle.dataset.rows import Row, Rows, after
from riffle.dataset.step import CHECKED_HITS, Step, stale_error
from riffle.errors import DataError

_SMALLEST_CHUNK = 1024
_MOST_CHUNKS = 1024
_ROWS_AT_ONCE = 256
_CHECKSUM_BYTES = 16


class Pass:
    def __init__(self, rows: Rows, step: Step, title: str) -> None:
        self._rows, self._step, self.title = rows, step, title
        self._entry = Entry(rows.cache_root, "filter", f"{rows.title()}.{title}", self.parts()) if step.cache else None
        self._flags: NDArray[np.bool_] | None = None

    def parts(self) -> Parts:
        return after(self._rows, "filter", self._step.parts())

    def flags(self) -> NDArray[np.bool_]:
        if self._flags is None:
            size = len(self._rows)
            self._flags = self._share(self._entry, size) if self._entry else self._test(range(size))
        return self._flags

    def _test(self, indices: Sequence[int]) -> NDArray[np.bool_]:
        batches = (indices[start : start + _ROWS_AT_ONCE] for start in range(0, len(indices), _ROWS_AT_ONCE))
        flags = (flag for batch in batches for flag in self._step.test(batch, self._rows))
        return np.fromiter(flags, np.bool_, len(indices))

    def _share(self, entry: Entry, size: int) -> NDArray[np.bool_]:
        flags, step = np.zeros(size, np.bool_), max(_SMALLEST_CHUNK, -(-size // _MOST_CHUNKS))
        chunks = [range(start, min(start + step, size)) for start in range(0, size, step)]
        loaded: list[range] = []

        def sealed(chunk: range, bits: bytes) -> bytes:
            return bits + xxh3_128_digest(f"{entry.folder.name} {chunk}".encode() + bits)

        def load(chunk: range) -> bool:
            try:
                stored = (entry.folder / f"{chunk.start}.flags").read_bytes()
            except OSError:
                return False
            if stored != sealed(chunk, stored[:-_CHECKSUM_BYTES]):
                entry.warn_damaged()
                return False
            flags[chunk.start : chunk.stop] = np.unpackbits(np.frombuffer(stored, np.uint8), count=len(chunk))
            loaded.append(chunk)
            return True

        def build(chunk: range) -> None:
            flags[chunk.start : chunk.stop] = found = self._test(chunk)
            data = sealed(chunk, np.packbits(found).tobytes())
            if self._step.is_unchanged() and matches_key(self._rows):
                entry.store(f"{chunk.start}.flags", lambda file: file.write(data), replace=True)

        entry.note_use()
        share([SharedTask(entry, str(chunk.start), partial(load, chunk), partial(build, chunk)) for chunk in chunks])
        checked = min(loaded, key=lambda chunk: chunk.start, default=range(0))[:CHECKED_HITS]
        for index, again in zip(checked, self._test(checked), strict=True):
            if again != flags[index]:
                raise stale_error(self._step, self._rows.name_row(index), entry.short_key)
        return flags


class Filtered(Order):
    operation = "filter"

    def __init__(self, tested: Pass, keep: bool = True) -> None:
        self._pass, self._keep = tested, keep
        self._kept: NDArray[np.intp] | None = None

    def _indices(self) -> NDArray[np.intp]:
        if self._kept is None:
            self._kept = np.flatnonzero(self._pass.flags() == self._keep)
        return self._kept

    def __len__(self) -> int:
        return len(self._indices())

    def indices(self, positions: Sequence[int]) -> list[int]:
        return self._indices()[list(positions)].tolist()

    def parts(self) -> Parts:
        return {**self._pass.parts(), "keeps": str(self._keep)}

    def title(self) -> str:
        return self._pass.title + ("" if self._keep else "[0]")


def is_held_out(row: Row, key: str, fraction: float) -> bool:
    """By a hash of the value alone, so a larger fraction holds out the same values and more."""
    value: object = row
    for name in [key] if key in row else key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    if value is None:
        raise DataError(
            f"holdout needs the field {key!r} in every row, but this has {', '.join(row)}. Choose one with key="
        )
    data = value.encode(errors="surrogatepass") if isinstance(value, str) else encode(_sorted(value))
    return xxh3_64_intdigest(data) < fraction * 2**64


def _sorted(value: object) -> object:
    if isinstance(value, dict):
        return {key: _sorted(value[key]) for key in sorted(value, key=str)}
    return [_sorted(item) for item in value] if isinstance(value, list) else value
