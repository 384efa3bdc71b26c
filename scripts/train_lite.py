"""Train the lite scorer.

    python scripts/train_lite.py DATA OUTPUT.npz

DATA holds `quality/` and `web/dclm-pool.jsonl.zst`; `docs/annotators.md` credits them. A new result
needs a new model name, because outputs on users' disks know `lite-v1` by name alone.
"""

import argparse
import dataclasses
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import scipy.sparse
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from riffle.annotators.base import text_buffers
from riffle.annotators.lite import features
from riffle.annotators.lite.model import LiteModel
from riffle.annotators.thresholds import CUTS

FOLDS = 5
# Pages with the classifier's own score count for more than those with a noisy whole-number label.
SCORED_WEIGHT = 3.5
PENALTY = 1.4
PAIR_SCALE = 0.7
STATISTIC_SCALE = 0.1
FEWEST_PAGES = 2

Page = tuple[str, float]


def read_pages(path: Path) -> list[Page]:
    with gzip.open(path) as lines:
        return [(row["text"], row["score"]) for row in map(json.loads, lines)]


def extract(texts: list[str]) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Each page's counts of terms, and its statistics."""
    statistics = np.zeros((len(texts), features.STATISTICS))
    terms = np.zeros((2, features.ROOM), np.int64)
    found = [
        terms[:, : features.extract(np.frombuffer(text.encode(), np.uint8), terms, row)].flatten()
        for text, row in zip(texts, statistics, strict=True)
    ]
    pages = np.repeat(np.arange(len(texts)), [len(page) for page in found])
    shape = len(texts), features.WORD_BUCKETS + features.PAIR_BUCKETS
    return scipy.sparse.csr_array((np.ones(len(pages)), (pages, np.concatenate(found))), shape), statistics


def train(labelled: list[Page], scored: list[Page]) -> LiteModel:
    texts, targets = zip(*labelled, *scored, strict=True)
    counts, statistics = extract(list(texts))
    pages = np.bincount(counts.indices, minlength=counts.shape[1])
    idf = ((1 + np.log((1 + len(texts)) / (1 + pages))) * (pages >= FEWEST_PAGES)).astype(np.float16)
    counts.data = (1 + np.log(counts.data)) * idf[counts.indices]
    words, pairs = (normalize(counts[:, : features.WORD_BUCKETS]), normalize(counts[:, features.WORD_BUCKETS :]))

    lowest, highest = np.percentile(statistics, [0.5, 99.5], axis=0)
    statistics = np.clip(statistics, lowest, highest)
    mean, scale = statistics.mean(axis=0), STATISTIC_SCALE / statistics.std(axis=0)

    design = scipy.sparse.hstack([words, PAIR_SCALE * pairs, (statistics - mean) * scale], format="csr")
    importance = [1.0] * len(labelled) + [SCORED_WEIGHT] * len(scored)
    ridge = Ridge(alpha=PENALTY, solver="sparse_cg", tol=1e-7).fit(design, targets, importance)

    term_weights, statistic_weights = ridge.coef_[: len(idf)].copy(), ridge.coef_[len(idf) :] * scale
    term_weights[features.WORD_BUCKETS :] *= PAIR_SCALE
    return LiteModel(
        terms=np.column_stack([term_weights.astype(np.float16), idf]).astype(np.float32),
        statistics=np.column_stack([statistic_weights, lowest, highest]),
        bias=np.array(ridge.intercept_ - statistic_weights @ mean),
        thresholds=np.zeros(CUTS),
    )


def predict(model: LiteModel, texts: list[str]) -> np.ndarray:
    return features.score(model, *text_buffers(pa.array(texts, pa.large_string())))


def cross_validate(labelled: list[Page], scored: list[Page]) -> float:
    """Spearman correlation with the FineWeb-Edu score, each page scored by a model that never saw it."""
    predictions = np.zeros(len(scored))
    for fold in range(FOLDS):
        model = train(labelled, [page for index, page in enumerate(scored) if index % FOLDS != fold])
        predictions[fold::FOLDS] = predict(model, [text for text, _ in scored[fold::FOLDS]])
    return float(spearmanr(predictions, [score for _, score in scored]).statistic)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    labelled = read_pages(arguments.data / "quality/fineweb-edu-llama3.jsonl.gz")
    scored = read_pages(arguments.data / "quality/fineweb-edu-scored.jsonl.gz")
    print(f"Spearman correlation, {FOLDS}-fold: {cross_validate(labelled, scored):.3f}")

    model = train(labelled, scored)
    with pa.input_stream(arguments.data / "web/dclm-pool.jsonl.zst") as stream:
        ordinary = [json.loads(line)["text"] for line in stream.read().splitlines()]
    cuts = np.quantile(predict(model, ordinary), np.arange(1, CUTS + 1) / (CUTS + 1), method="inverted_cdf")
    dataclasses.replace(model, thresholds=cuts.astype(np.float64)).save(arguments.output)
    print(f"Wrote {arguments.output}: {arguments.output.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
