"""Run the benchmarks and print one table. Nothing else should be running on the machine."""

import argparse
import os
from importlib.metadata import distributions
from pathlib import Path

from benchmarks import lazy_datasets, stages
from benchmarks.corpus import Corpus

BENCHMARKS = (
    *(stages.fasttext_scoring, stages.annotate, stages.shuffle, stages.shuffle_memory),
    *(lazy_datasets.first_batch_and_reads, lazy_datasets.first_epoch, lazy_datasets.calls),
)


def main() -> None:
    benchmarks = {bench.__name__: bench for bench in BENCHMARKS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=list(benchmarks), default=list(benchmarks))
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds web/ and quality/")
    parser.add_argument("--work", type=Path, default=Path("work/bench"), help="needs 25 times --gigabytes, and 2 GB")
    parser.add_argument("--gigabytes", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not (arguments.data / "web").is_dir():
        parser.error(f"{arguments.data} does not hold the benchmark data; see docs/performance.md")
    corpus = Corpus(arguments.data, arguments.work.absolute(), arguments.gigabytes)
    libraries = ("pyarrow", "numba", "gigatoken", "tokenizers", "fasttext-numpy2", "duckdb", "polars", "datasets")
    installed = {package.name.replace("_", "-"): package.version for package in distributions()}
    print(f"{len(os.sched_getaffinity(0))} cores;", ", ".join(f"{name} {installed.get(name)}" for name in libraries))

    rows = []
    for name in arguments.only:
        print(name, flush=True)
        rows += benchmarks[name](corpus, arguments.rounds)
    print("\n| Work | riffle | Peer | Result | Met |\n|---|---|---|---|---|")
    for *cells, met in rows:
        print("|", " | ".join([*cells, "yes" if met else "NO"]), "|")


if __name__ == "__main__":
    main()
