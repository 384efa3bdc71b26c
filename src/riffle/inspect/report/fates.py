"""What a build's table `rows` says about the rows that were dropped, and about domains and languages."""

import re
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from riffle.engine.sql import NO_EXTENSIONS, connect, problem_of, quoted_name
from riffle.errors import RiffleError
from riffle.formats.files.discovery import InputFile
from riffle.inspect.report.sketch import Sketch
from riffle.storage.duckdb_files import DuckDBFiles

_SAMPLES_OF_REASON = 3
_MOST_RANKED = 15
# DuckDB spills what does not fit, such as the counts of many millions of domains. Each thread needs its part.
_MEMORY, _MOST_THREADS = "512MB", 4
_REPEATS = ("repeat", "near repeat")
_ADDRESS = re.compile(r"([^/]*)/(.*), row (\d+)", re.DOTALL)
_PAGE = "((source, file, row), dropped_by, reason, detail, bytes, excerpt, url)"
_BEFORE_DOMAIN = r"^\s*(?:[a-z][a-z0-9+.-]*://|//)?(?:[^/?#]*@)?(?:www\.)?"
# One pattern with a group takes three times as long.
_DOMAIN = rf"regexp_extract(regexp_replace(lower(url), '{_BEFORE_DOMAIN}', ''), '^[^/?#:\s]*')"

Address = tuple[str, str, int]
"""A row's source, file and number."""
Reason = tuple[str, str]
"""A step's name, and why it dropped a row."""


@dataclass(frozen=True)
class RowFate:
    address: Address
    dropped_by: str | None
    reason: str | None
    detail: str | None
    bytes: int
    excerpt: str
    url: str | None

    @property
    def repeats(self) -> Address | None:
        """None also for a row of an earlier corpus, which this table lacks."""
        found = _ADDRESS.fullmatch(self.detail or "") if self.reason in _REPEATS else None
        return (found[1], found[2], int(found[3])) if found else None


@dataclass(frozen=True)
class Commonest:
    """The commonest values of a column, each with its rows that were read and kept."""

    read: list[tuple[str, int, int]]
    kept: list[tuple[str, int, int]]
    totals: tuple[int, int]
    """Of the rows that have a value."""


@dataclass(frozen=True)
class Fates:
    spreads: dict[Reason, Sketch] = field(default_factory=dict)
    samples: dict[Reason, list[RowFate]] = field(default_factory=dict)
    originals: dict[Address, RowFate] = field(default_factory=dict)
    """The pages that the samples repeat."""
    domains: Commonest | None = None
    languages: Commonest | None = None


def read_fates(files: Sequence[InputFile], language_columns: Sequence[str], threads: int) -> Fates:
    """The first of `language_columns` that the table has counts."""
    import duckdb

    if not files:
        return Fates()
    settings = {"memory_limit": _MEMORY, "threads": min(threads, _MOST_THREADS), **NO_EXTENSIONS}
    with tempfile.TemporaryDirectory() as spills, connect(temp_directory=spills, **settings) as db:
        stored = DuckDBFiles(db)
        try:
            db.sql("SET enable_progress_bar = false; SET preserve_insertion_order = false")
            rows = db.read_parquet(stored.patterns([file.path for file in files]), hive_partitioning=False).create_view(
                "rows"
            )
            language = next((f"{quoted_name(own)}::VARCHAR" for own in language_columns if own in rows.columns), None)
            samples = _samples(db)
            repeated = [page.repeats for pages in samples.values() for page in pages if page.repeats]
            languages = _commonest(db, language) if language else None
            return Fates(_spreads(db), samples, _pages(db, repeated), _commonest(db, _DOMAIN), languages)
        except duckdb.Error as error:
            if stored.failures:
                raise stored.failures[0] from None
            problem = f"The report cannot read the table `rows`: {problem_of(error)}"
            raise RiffleError(f"{problem}. Check the disk, then run again.") from None


def _samples(db: Any) -> dict[Reason, list[RowFate]]:
    """Drawn by a hash of the address, so that two builds of one input show the same pages where they can."""
    lot = "hash(hash(source, file, row))"
    drawn = f"SELECT dropped_by, reason, min_by({_PAGE}, {lot}, {_SAMPLES_OF_REASON}) FROM rows"
    found = db.sql(f"{drawn} WHERE dropped_by IS NOT NULL GROUP BY ALL").fetchall()
    return {(step, reason): [RowFate(*page) for page in pages] for step, reason, pages in found}


def _pages(db: Any, addresses: list[Address]) -> dict[Address, RowFate]:
    if not addresses:
        return {}
    db.register("wanted", pa.table(list(zip(*addresses, strict=True)), names=["source", "file", "row"]))
    found = db.sql(f"SELECT {_PAGE} FROM rows SEMI JOIN wanted USING (source, file, row)").fetchall()
    return {page[0]: RowFate(*page) for (page,) in found}


def _spreads(db: Any) -> dict[Reason, Sketch]:
    numbers = "SELECT dropped_by, reason, try_cast(detail AS DOUBLE) AS value FROM rows WHERE isfinite(value)"
    spreads = defaultdict[Reason, Sketch](Sketch)
    for batch in pa.RecordBatchReader.from_stream(db.sql(numbers)):
        grouped = pa.table(batch).group_by(["dropped_by", "reason"], use_threads=False).aggregate([("value", "list")])
        for step, reason, values in zip(grouped["dropped_by"], grouped["reason"], grouped["value_list"], strict=True):
            spreads[step.as_py(), reason.as_py()] += Sketch.of(np.asarray(values.values))
    return dict(spreads)


def _commonest(db: Any, value: str) -> Commonest | None:
    counted = f"SELECT {value} AS name, count(*) AS met, count(*) - count(dropped_by) AS kept FROM rows GROUP BY 1"
    ranked = ", ".join(f"min_by((name, met, kept), (-{key}, name), {_MOST_RANKED})" for key in ("met", "kept"))
    # A condition on the name alone would be moved before the grouping, and compute each name twice.
    query = f"SELECT {ranked}, sum(met), sum(kept) FROM ({counted} HAVING met * length(name) > 0)"
    ((read, kept, *totals),) = db.sql(query).fetchall()
    return Commonest(read, [own for own in kept if own[2]], tuple(totals)) if read else None
