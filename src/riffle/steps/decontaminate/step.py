"""The step `decontaminate`."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyarrow as pa

from riffle.engine.source import joined_input, listed_sources, titles_of
from riffle.engine.steps import Change, Context, RowFunction, RowStep, Step, Upstream
from riffle.errors import RefusedError
from riffle.formats.batch import Batch
from riffle.keys import found
from riffle.steps.decontaminate.items import VERSION, Benchmarks
from riffle.steps.decontaminate.row_text import whole_rows

_COUNTS = "pages with an item: {hits:,}; items: {items:,}; too short to look for: {too_short:,}."


@dataclass(frozen=True, kw_only=True)
class Decontaminate(RowStep):
    reads_any: ClassVar[bool] = True

    against: tuple[Any, ...]
    fields: tuple[str, ...] = ()
    benchmarks: Benchmarks = found()

    def prepared(self, upstream: Upstream) -> Step:
        if not (listed := listed_sources(self.against, upstream.folder)):
            raise RefusedError("`against` is empty. Give the files of one or more benchmarks.")
        # Plain text has an item on each line, unless the recipe says otherwise.
        opened = (source.open_at(path, {"lines": True}) for path, source in listed)
        titled = zip(titles_of([path for path, _ in listed]), opened, strict=True)
        members = [
            (f"{title}/" if own.pattern else title.removesuffix(own.files[0].name), own) for title, own in titled
        ]
        benchmarks = Benchmarks.of(joined_input(members, upstream.folder).files, self.fields)
        benchmarks.arrays()  # Refuses what cannot be looked for.
        return replace(self, benchmarks=benchmarks)

    def describe(self) -> dict[str, Any]:
        versions = {"version": VERSION, "Unicode version": unicodedata.unidata_version}
        return super().describe() | versions | {"against": self.benchmarks.describe()}

    def warm_up(self) -> None:
        self._search(pa.array(["warm up"], pa.large_string()))

    def reported(self, counts: Counter[str]) -> dict[str, Any]:
        named = zip((file.name for file in self.benchmarks.files), self.benchmarks.facts, strict=True)
        files = {
            name: {
                "hits": counts[name],
                "items": own["items"],
                "too_short": own["too_short"],
                "too_short_by_field": own["fields"],
            }
            for name, own in named
        }
        notes = [f"{name}: {_COUNTS.format(**own)}" for name, own in files.items()]
        bad = sum(own["bad"] for own in self.benchmarks.facts)
        notes += [f"bad records of `against` that were skipped, and not looked for: {bad:,}."] if bad else []
        return {
            "files": files,
            "skipped": bad,
            "too_short": sum(own["too_short"] for own in files.values()),
            "notes": notes,
        }

    def load(self, context: Context) -> RowFunction:
        return self._judge

    def _judge(self, batch: Batch) -> Change:
        items, hits = self._search(whole_rows(batch))
        details = [None if item < 0 else self.benchmarks.name_of(item) for item in items.tolist()]
        counts = {file.name: pages for file, pages in zip(self.benchmarks.files, hits.tolist(), strict=True)}
        return replace(Change.dropping({"benchmark item": items >= 0}, details), counts=counts)

    def _search(self, texts: pa.Array) -> tuple[Any, Any]:
        from riffle.steps.decontaminate.passages import Index, search  # Loads numba.
        from riffle.steps.plain_words import plain_words

        arrays = self.benchmarks.arrays()
        return search(plain_words(texts), Index(*map(arrays.__getitem__, Index._fields)), len(self.benchmarks.files))
