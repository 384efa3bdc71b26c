"""The peers, each as a command: python -m benchmarks.peers NAME INPUT OUTPUT [MODEL...]."""

import json
import multiprocessing
import os
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

_BATCH_LINES = 256
_CATEGORIES, _FIRST_BUCKETS = ("Low", "Medium-Low", "Medium", "Medium-High", "High"), (7, 12, 18, 19)
_shared: dict[str, Any] = {}


def _quoted(path: Path) -> str:
    return "'" + str(path).replace("'", "''") + "'"


def duckdb_shuffle(source: Path, output: Path) -> None:
    import duckdb

    rows = f"FROM {_quoted(source / '*.parquet')} ORDER BY random()"
    duckdb.sql(f"COPY ({rows}) TO {_quoted(output / 'shuffled.jsonl')} (FORMAT json)")


def duckdb_convert(source: Path, output: Path) -> None:
    import duckdb

    duckdb.sql("SET preserve_insertion_order = false")
    duckdb.sql(f"COPY (FROM {_quoted(source / '*.parquet')}) TO {_quoted(output / 'rows.jsonl')} (FORMAT json)")


def polars_convert(source: Path, output: Path) -> None:
    import polars

    polars.scan_parquet(source / "*.parquet").sink_ndjson(output / "rows.jsonl", maintain_order=False)


def polars_shuffle(source: Path, output: Path) -> None:
    import polars

    rows = polars.read_parquet(source / "*.parquet")
    rows.sample(fraction=1.0, shuffle=True, seed=0).write_ndjson(output / "shuffled.jsonl")


def datatrove_job(source: Path, output: Path, tokenizer: Path, thresholds: Path, *models: Path) -> None:
    """Score, count and split five ways in one pass, with a process a core; then shuffle each category in DuckDB."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import duckdb
    import fasttext
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    _shared.update(
        models=[fasttext.load_model(str(model)) for model in models],
        encode=_batch_encoder(tokenizer),
        cuts=json.loads(thresholds.read_text()),
    )
    # Its own fastText filter and token counter work a document at a time, or keep offsets. This step is faster.
    writer = JsonlWriter(str(output / "quality"), "${category}/${rank}.jsonl", compression=None)
    pipeline = [JsonlReader(str(source), add_file_path=False), score_documents, writer]
    cores, logs = len(os.sched_getaffinity(0)), str(output / "logs")
    LocalPipelineExecutor(pipeline, tasks=cores, workers=cores, start_method="fork", logging_dir=logs).run()
    for folder in (output / "quality").iterdir():
        rows = f"FROM read_ndjson_objects({_quoted(folder / '*.jsonl')}) ORDER BY random()"
        as_lines = "FORMAT csv, HEADER false, QUOTE '', ESCAPE ''"
        duckdb.sql(f"COPY ({rows}) TO {_quoted(output / f'{folder.name}.jsonl')} ({as_lines})")


def score_documents(data: Iterator[Any], rank: int = 0, world_size: int = 1) -> Iterator[Any]:
    while documents := list(islice(data, _BATCH_LINES)):
        columns = _columns([document.text for document in documents])
        for index, document in enumerate(documents):
            values = {name: column[index] for name, column in columns.items()}
            bucket = max(bisect_left(cuts, values[name]) for name, cuts in _shared["cuts"].items())
            document.metadata |= values | {"category": _CATEGORIES[bisect_right(_FIRST_BUCKETS, bucket)]}
            yield document


def annotate_loop(source: Path, output: Path, tokenizer: Path, *models: Path) -> None:
    """One process a core. The models are loaded once, before the fork, and everything goes in batches."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import fasttext

    _shared.update(models=[fasttext.load_model(str(model)) for model in models], encode=_batch_encoder(tokenizer))
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        pool.starmap(_annotate_file, [(file, output / file.name) for file in sorted(source.iterdir())], chunksize=1)


def _batch_encoder(path: Path) -> Callable[[list[str]], list[Any]]:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    if not hasattr(tokenizer, "compile"):
        return tokenizer.encode_batch_fast
    tokenizers.set_max_threads(1)
    return tokenizer.compile().encode_batch


def library_scores(model: Any, texts: list[str]) -> list[float]:
    """With two labels the top one is enough, and the list form is the library's fastest."""
    labels, probabilities = model.predict([text.replace("\n", " ") for text in texts])
    top = zip(labels, probabilities, strict=True)
    return [float(p[0]) if label[0] == "__label__1" else 1.00002 - float(p[0]) for label, p in top]


def _columns(texts: list[str]) -> dict[str, list[Any]]:
    scores = {f"score_{i}": library_scores(model, texts) for i, model in enumerate(_shared["models"])}
    return scores | {"token_count": [len(encoding) for encoding in _shared["encode"](texts)]}


def _annotate_file(source: Path, target: Path) -> None:
    with open(source, "rb") as lines, open(target, "w") as out:
        while rows := [json.loads(line) for line in islice(lines, _BATCH_LINES)]:
            columns = _columns([row["text"] for row in rows])
            for index, row in enumerate(rows):
                out.write(json.dumps(row | {name: values[index] for name, values in columns.items()}) + "\n")


if __name__ == "__main__":
    # Under its own name, so that datatrove pickles its functions by reference, without the models.
    getattr(import_module("benchmarks.peers"), sys.argv[1])(*map(Path, sys.argv[2:]))
