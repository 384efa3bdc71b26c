"""`riffle sql`: ask DuckDB about the rows that a build read, and about its shards."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from riffle.engine.output import files_in, plan_and_manifest
from riffle.engine.plan import Plan
from riffle.engine.records import BOOKKEEPING
from riffle.engine.sql import NO_EXTENSIONS, connect, problem_of, quoted_name
from riffle.errors import RefusedError, RiffleError, explain_os_error, explaining_os_errors
from riffle.formats.files.options import parse_size
from riffle.storage.duckdb_files import DuckDBFiles
from riffle.storage.places import Named, Place, listed, on_disk, place

ROWS = f"{BOOKKEEPING}/rows"
ROWS_VERSION = 1
MEMORY = "1GB"
ADDRESS_AND_FATE = {
    **dict.fromkeys(["source", "file", "dropped_by", "reason", "detail", "excerpt", "url"], "VARCHAR"),
    **dict.fromkeys(["row", "bytes", "copies"], "BIGINT"),
}
"""The columns of the table `rows` where no row was read."""

Folder = str | os.PathLike[str]

_SMALLEST_MEMORY = 128 * 10**6
# A thread's buffers cannot be spilled.
_MEMORY_OF_A_THREAD = 500 * 10**6
_BATCH_ROWS = 1024


@dataclass(frozen=True)
class Built:
    """A finished output of `riffle build`."""

    root: Place
    plan: Plan
    manifest: dict[str, Any]

    @classmethod
    @explaining_os_errors()
    def at(cls, output: Named) -> "Built":
        root = listed(place(output))
        plan, manifest = plan_and_manifest(root)
        if plan is None or plan.stage != "build":
            raise RefusedError(f"{root} is not an output of `riffle build`. Give that command's OUTPUT folder.")
        if manifest is None:
            raise RefusedError(f"{root} is unfinished, so rows may be missing. Run its `riffle build` again first.")
        return cls(root, plan, manifest)

    def paths(self, folder: str) -> list[Place]:
        files = {self.root / f.name: f.size for f in files_in(self.manifest) if f.name.startswith(f"{folder}/")}
        if lost := [path for path, size in files.items() if not path.is_file() or path.stat().st_size != size]:
            problem = "is missing or has another size than riffle wrote"
            raise RefusedError(f"{lost[0]} {problem}. Run its `riffle build` again.")
        return list(files)


@explaining_os_errors()
def sql(output: Named, query: str, *, memory: int | str = MEMORY, scratch: Folder | None = None) -> pa.Table:
    """The result of one query. The table `rows` has a line for every row that was read, and `data` is the shards.

    `memory` bounds the query's work, which spills into `scratch`. The result comes on top.
    """
    with streamed(output, query, memory=memory, scratch=scratch) as result:
        return result.read_all()


@contextlib.contextmanager
def streamed(
    output: Named, query: str, *, limit: int | None = None, memory: int | str = MEMORY, scratch: Folder | None = None
) -> Iterator[pa.RecordBatchReader]:
    """The result in small batches, each computed when it is asked for."""
    import duckdb

    built = Built.at(output)
    tables = {"rows": built.paths(ROWS), "data": built.paths("data")}
    with database(memory, scratch) as (db, files):
        try:
            if [own.type for own in db.extract_statements(query)] != [duckdb.StatementType.SELECT]:
                raise RefusedError("Give one query that only reads, such as: select count(*) from rows")
            for name, paths in tables.items():
                if name in query.lower():
                    columns = built.manifest["summary"]["columns"] if name == "data" else ADDRESS_AND_FATE
                    relation(db, files, paths, columns).create_view(name)
            db.execute("SET allowed_paths = ?", [files.names]).fetchall()
            db.sql("SET enable_external_access = false; SET lock_configuration = true")
            result = db.sql(query) if limit is None else db.sql(query).limit(limit)
            reader = result.to_arrow_reader(_BATCH_ROWS)
        except (duckdb.ProgrammingError, duckdb.PermissionException) as error:
            if files.failures:
                raise
            raise RefusedError(f"The query cannot run: {problem_of(error)}. The tables are rows and data.") from None
        with reader:
            yield pa.RecordBatchReader.from_batches(reader.schema, _batches(reader, files))


def _batches(reader: pa.RecordBatchReader, files: DuckDBFiles) -> Iterator[pa.RecordBatch]:
    try:
        yield from reader
    except (OSError, pa.ArrowException) as error:  # DuckDB's, as Arrow passes them on.
        raise _failure(error, files) from None


@contextlib.contextmanager
def database(memory: int | str, scratch: Folder | None) -> Iterator[tuple[Any, DuckDBFiles]]:
    """One that spills what does not fit `memory`."""
    import duckdb

    limit = parse_size("--memory", memory, _SMALLEST_MEMORY)
    threads = max(1, min(limit // _MEMORY_OF_A_THREAD, os.cpu_count() or 1))
    if scratch is not None:
        on_disk(scratch, "--scratch").mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix="riffle-", dir=scratch) as spills,
        connect(memory_limit=f"{limit}B", threads=threads, temp_directory=spills, **NO_EXTENSIONS) as db,
    ):
        files = DuckDBFiles(db)
        try:
            db.sql("SET enable_progress_bar = false")  # It would be drawn on stdout.
            # It counts only a string's pointer, so the default would hold texts far beyond the limit.
            db.sql("SET streaming_buffer_size = '32kB'")
            yield db, files
        except duckdb.Error as error:
            raise _failure(error, files) from None


def _failure(error: Exception, files: DuckDBFiles) -> RiffleError:
    if files.failures:
        return explain_os_error(files.failures[0])
    problem = problem_of(error)
    if "Out of Memory" in problem:
        problem = f"{problem.partition(' Possible solutions')[0].rstrip('.')}. Pass a larger --memory"
    return RiffleError(f"The query failed: {problem}.")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def relation(db: Any, files: DuckDBFiles, paths: list[Place], columns: dict[str, str]) -> Any:
    if not paths:
        nulls = (f"NULL::{kind} AS {quoted_name(name)}" for name, kind in (columns or {"source": "VARCHAR"}).items())
        return db.sql(f"SELECT {', '.join(nulls)} WHERE false")
    patterns = files.patterns(paths)
    if paths[0].suffix == ".parquet":
        stored = db.read_parquet(patterns, hive_partitioning=False)
        # DuckDB renames a column whose name differs from another only in case, so they go by position.
        wanted = dict(zip(stored.columns, columns.values(), strict=False))
        typed = [
            f"json_transform({quoted_name(name)}, {_literal(json.dumps(wanted[name]))}) AS {quoted_name(name)}"
            for name, kind in zip(stored.columns, stored.types, strict=True)
            if str(kind) == "JSON" and name in wanted
        ]
        return stored.select(f"* REPLACE ({', '.join(typed)})") if typed else stored
    # To DuckDB, names that differ in case are one. That in lower case wins.
    own = {name.lower(): name for name in sorted(columns)}.values()
    columns = {name: kind for name, kind in columns.items() if name in own}
    return db.read_json(patterns, columns=columns, format="newline_delimited", hive_partitioning=False)
