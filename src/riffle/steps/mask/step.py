from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from riffle.engine.steps import Change, Context, RowFunction, RowStep, Step, Upstream
from riffle.errors import RefusedError
from riffle.formats.batch import Batch, columns_of, named
from riffle.formats.columns.chats import BESIDE_MESSAGES
from riffle.formats.columns.names import loose_name
from riffle.kernels.buffers import as_texts, joined, padded, views
from riffle.keys import found
from riffle.steps.mask import emails, ips
from riffle.steps.mask.chats import with_chats_rewritten

_Find = Callable[[str], Iterator[tuple[int, int, str]]]
# E-mail addresses come first, since one may hold an IP address.
_KINDS: dict[str, _Find] = {"email": emails.find_emails, "ip": ips.find_ips}
_MOST_ROUNDS = 8


@dataclass(frozen=True, kw_only=True)
class Mask(RowStep):
    rewrites_any: ClassVar[bool] = True
    drops: ClassVar[bool] = False
    redacts: ClassVar[bool] = True

    what: tuple[str, ...] = tuple(_KINDS)
    fields: tuple[str, ...] = ()
    of_texts: tuple[str, ...] = found(())
    """The columns that the sources' texts are made of."""

    def prepared(self, upstream: Upstream) -> Step:
        given = {kind.strip().lower() for kind in self.what}
        if not given or not given <= _KINDS.keys():
            raise RefusedError(f'`what` must be "email", "ip" or a list of both, not {list(self.what)}.')
        if inner := [name for name in self.fields if "." in name]:
            raise RefusedError(f"`fields` takes whole columns, not {inner[0]!r}. Name {inner[0].partition('.')[0]!r}.")
        tops = (prefix + name.partition(".")[0] for name in upstream.joined_fields for prefix in ("", "input_"))
        return replace(self, what=tuple(kind for kind in _KINDS if kind in given), of_texts=tuple(sorted({*tops})))

    @property
    def adds(self) -> dict[str, pa.DataType]:
        return {"text": pa.large_string()}

    @property
    def needs(self) -> list[str]:
        return ["text", *self.fields]

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"fields": [*self.fields, *self.of_texts]}

    def reported(self, counts: Counter[str]) -> dict[str, Any]:
        masked = {kind: counts[kind] for kind in self.what}
        return {"masked": masked, "notes": [f"masked {', '.join(f'{kind}: {n:,}' for kind, n in masked.items())}."]}

    def redacted(self, texts: pa.Array) -> pa.Array:
        return self.masked(texts, Counter())

    def warm_up(self) -> None:
        self.redacted(pa.array([""], pa.large_string()))

    def load(self, context: Context) -> RowFunction:
        return self._mask

    def _mask(self, batch: Batch) -> Change:
        counts, old = Counter[str](), batch.texts
        columns = [] if (new := self.masked(old, counts)) is old else [named("text", new)]
        whole = {*map(loose_name, (*self.fields, *self.of_texts, *BESIDE_MESSAGES))}
        for field, old in (own for own in columns_of(batch.rows) if own[0].name != "text"):
            if (new := with_chats_rewritten(field, old, self.redacted, loose_name(field.name) in whole)) is not old:
                columns.append((field, new))
        return Change(columns, passed_on=[field.name for field, _ in columns], counts=counts)

    def masked(self, texts: pa.Array, counts: Counter[str]) -> pa.Array:
        """The same array if nothing changes."""
        from riffle.steps.mask.signs import find_signs  # Loads numba.

        has_sign, changed = dict(zip(_KINDS, find_signs(*padded(texts)), strict=True)), dict[int, bytes]()
        for row in np.flatnonzero(np.any([has_sign[kind] for kind in self.what], axis=0)).tolist():
            old = texts[row].as_py() or ""
            if (new := _masked(old, [kind for kind in self.what if has_sign[kind][row]], counts)) != old:
                changed[row] = new.encode()
        if not changed:
            return texts
        made = as_texts(*joined([changed.get(row, own) for row, own in enumerate(views(texts))]))
        return pc.if_else(texts.is_valid(), made, None) if texts.null_count else made


def _masked(text: str, kinds: list[str], counts: Counter[str]) -> str:
    """A placeholder and the text that touches it may read as another address, so it looks again until none is left."""
    for _ in range(_MOST_ROUNDS):
        before = text
        for kind in kinds:
            text, count = _replaced(text, _KINDS[kind])
            counts[kind] += count
        if text == before:
            break
        counts = Counter()
    return text


def _replaced(text: str, find: _Find) -> tuple[str, int]:
    parts, done = list[str](), 0
    for start, end, placeholder in find(text):
        if text[start:end] != placeholder:
            parts += text[done:start], placeholder
            done = end
    return "".join([*parts, text[done:]]), len(parts) // 2
