"""The peers, each as a command: python -m benchmarks.peers NAME INPUT OUTPUT [MODEL...]."""

import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

_BATCH_LINES = 256
_shared: dict[str, Any] = {}


def duckdb_shuffle(source: Path, output: Path) -> None:
    import duckdb

    rows = duckdb.read_parquet(str(source / "*.parquet"))  # noqa: F841 - the query finds it by name
    target = str(output / "shuffled.jsonl").replace("'", "''")
    duckdb.sql(f"COPY (FROM rows ORDER BY random()) TO '{target}' (FORMAT json)")


def polars_shuffle(source: Path, output: Path) -> None:
    import polars

    rows = polars.read_parquet(source / "*.parquet")
    rows.sample(fraction=1.0, shuffle=True, seed=0).write_ndjson(output / "shuffled.jsonl")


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


def _annotate_file(source: Path, target: Path) -> None:
    with open(source, "rb") as lines, open(target, "w") as out:
        while rows := [json.loads(line) for line in islice(lines, _BATCH_LINES)]:
            texts = [row["text"] for row in rows]
            columns = {f"score_{i}": library_scores(model, texts) for i, model in enumerate(_shared["models"])}
            columns["token_count"] = [len(encoding) for encoding in _shared["encode"](texts)]
            for index, row in enumerate(rows):
                out.write(json.dumps(row | {name: values[index] for name, values in columns.items()}) + "\n")


if __name__ == "__main__":
    globals()[sys.argv[1]](*map(Path, sys.argv[2:]))
