"""`riffle sql`: ask DuckDB about the rows that a build read, and about its shards."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa

from riffle.engine.output import load_manifest
from riffle.engine.plan import BOOKKEEPING, load_plan
from riffle.engine.sql import NO_EXTENSIONS, connect, problem_of, quoted_name
from riffle.errors import RefusedError, RiffleError

ROWS = f"{BOOKKEEPING}/rows"
ROWS_VERSION = 1

_MEMORY = "1GB"


def sql(output: str | os.PathLike[str], query: str) -> pa.Table:
    """The result of one query. The table `rows` has a line for every row that was read, and `data` is the shards."""
    import duckdb

    root = Path(output)
    if (plan := load_plan(root)) is None or plan.stage != "build":
        raise RefusedError(f"{root} is not an output of `riffle build`. Give that command's OUTPUT folder.")
    if (manifest := load_manifest(root, plan)) is None:
        raise RefusedError(f"{root} is unfinished, so rows may be missing. Run its `riffle build` again first.")
    tables = {name: _paths(root, manifest, folder) for name, folder in (("rows", ROWS), ("data", "data"))}
    with (
        tempfile.TemporaryDirectory() as spills,
        connect(memory_limit=_MEMORY, temp_directory=spills, **NO_EXTENSIONS) as db,
    ):
        try:
            if [own.type for own in db.extract_statements(query)] != [duckdb.StatementType.SELECT]:
                raise RefusedError("Give one query that only reads, such as: select count(*) from rows")
            for name, paths in tables.items():
                if name in query.lower():
                    _relation(db, paths, manifest["summary"]["columns"] if name == "data" else {}).create_view(name)
            allowed = [own for paths in tables.values() for path in paths for own in (path, _as_pattern(path))]
            db.execute("SET allowed_paths = ?", [allowed]).fetchall()
            db.sql("SET enable_external_access = false; SET lock_configuration = true")
            return pa.table(db.sql(query))
        except (duckdb.ProgrammingError, duckdb.PermissionException) as error:
            raise RefusedError(f"The query cannot run: {problem_of(error)}. The tables are rows and data.") from None
        except (duckdb.Error, OSError) as error:
            raise RiffleError(f"The query failed: {problem_of(error)}.") from None


def _paths(root: Path, manifest: dict[str, Any], folder: str) -> list[str]:
    files = {root / file["name"]: file["size"] for file in manifest["files"] if file["name"].startswith(f"{folder}/")}
    if lost := [path for path, size in files.items() if not path.is_file() or path.stat().st_size != size]:
        raise RefusedError(f"{lost[0]} is missing or has another size than riffle wrote. Run its `riffle build` again.")
    return list(map(os.path.abspath, files))


def _relation(db: Any, paths: list[str], columns: dict[str, str]) -> Any:
    if not paths:
        nulls = (f"NULL::{kind} AS {quoted_name(name)}" for name, kind in (columns or {"source": "VARCHAR"}).items())
        return db.sql(f"SELECT {', '.join(nulls)} WHERE false")
    patterns = list(map(_as_pattern, paths))
    if paths[0].endswith(".parquet"):
        return db.read_parquet(patterns, hive_partitioning=False)
    # To DuckDB, names that differ in case are one. That in lower case wins.
    own = {name.lower(): name for name in sorted(columns)}.values()
    columns = {name: kind for name, kind in columns.items() if name in own}
    return db.read_json(patterns, columns=columns, format="newline_delimited", hive_partitioning=False)


def _as_pattern(path: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", path)
