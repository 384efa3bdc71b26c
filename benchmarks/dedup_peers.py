"""The peers of `riffle dedup`, each as a command: python -m benchmarks.dedup_peers NAME INPUT OUTPUT.

Each keeps the first row with each text, and writes the kept rows as plain JSONL to OUTPUT/kept/. Neither has to
record the rows that it drops, or to sync its files.
"""

import os
import sys
from pathlib import Path
from typing import Any

_CORES = len(os.sched_getaffinity(0))


def duckdb_dedup(source: Path, output: Path) -> None:
    """Two scans that hold only hashes. Lines are copied, not encoded again."""
    import duckdb

    (output / "kept").mkdir()
    files, target = (str(path).replace("'", "''") for path in (source / "*.jsonl", output / "kept/rows.jsonl"))
    duckdb.sql(
        f"""
        CREATE TABLE repeats AS
        SELECT unnest(list_sort(list(id))[2:]) AS id
        FROM (SELECT id, hash(text) AS digest FROM read_ndjson('{files}', columns = {{id: 'BIGINT', text: 'VARCHAR'}}))
        GROUP BY digest HAVING count(*) > 1;

        COPY (FROM read_ndjson_objects('{files}') WHERE (json ->> 'id')::BIGINT NOT IN (FROM repeats))
        TO '{target}' (FORMAT csv, HEADER false, QUOTE '', ESCAPE '', DELIMITER '\x01');
        """
    )


def _text_bytes(document: Any) -> bytes:
    return document.text.encode()


def datatrove_dedup(source: Path, output: Path) -> None:
    """Its three steps, with one task a core, forked, and with its default 64-bit hash."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.dedup import exact_dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    config = exact_dedup.ExactDedupConfig(content_getter=_text_bytes)
    signatures, repeats, kept = (str(output / name) for name in ("signatures", "repeats", "kept"))
    reader = JsonlReader(str(source), compression=None, add_file_path=False)
    steps = [
        [reader, exact_dedup.ExactDedupSignature(signatures, config, finder_workers=_CORES)],
        [exact_dedup.ExactFindDedups(signatures, repeats, config)],
        [reader, exact_dedup.ExactDedupFilter(repeats, config), JsonlWriter(kept, compression=None)],
    ]
    for number, pipeline in enumerate(steps):
        logs = str(output / f"logs-{number}")
        LocalPipelineExecutor(pipeline, tasks=_CORES, logging_dir=logs, start_method="fork").run()


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
