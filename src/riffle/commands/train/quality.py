"""How well a model did on rows that it never saw, beside a guess that reads no text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from riffle.annotators.thresholds import CUTS, Thresholds


def of_score(labels: NDArray[Any], scores: NDArray[Any]) -> dict[str, Any]:
    error, guessed = (float(np.abs(own - labels).mean()) for own in (scores, np.median(labels)))
    correlation = _spearman(labels, scores)
    # Two labels cap the correlation, at 0.34 if one of them has a row in 25.
    is_binary = len(np.unique(labels)) == 2
    auc, chance = ({"auc": _auc(labels, scores)}, {"auc": 0.5}) if is_binary else ({}, {})
    return {
        "quality": {"spearman": correlation, "mean_error": error, **auc},
        "baseline": {"spearman": 0.0, "mean_error": guessed, **chance},
        "beats_baseline": bool(correlation > 2 / np.sqrt(len(labels))),
    }


def of_classes(labels: NDArray[Any], found: NDArray[Any], classes: Sequence[str]) -> dict[str, Any]:
    rows, given, right = (np.bincount(own, minlength=len(classes)) for own in (labels, found, found[found == labels]))
    accuracy, guessed = float(right.sum() / len(labels)), float(rows.max() / len(labels))
    # McNemar's test, as rows that both get right would drown those of a rare class.
    commonest = int(rows.argmax())
    won, lost = right.sum() - right[commonest], rows[commonest] - right[commonest]
    return {
        "quality": {"accuracy": accuracy},
        "baseline": {"accuracy": guessed, "class": classes[commonest]},
        "beats_baseline": bool(won - lost > 2 * np.sqrt(won + lost)),
        "classes": {
            name: {"rows": own, "recall": hits / own if own else None, "precision": hits / said if said else None}
            for name, own, said, hits in zip(classes, rows.tolist(), given.tolist(), right.tolist(), strict=True)
        },
    }


def thresholds_of(scores: NDArray[Any]) -> Thresholds:
    """They must increase, even where many scores are equal."""
    cuts = np.quantile(scores, np.arange(1, CUTS + 1) / (CUTS + 1), method="inverted_cdf").astype(np.float32)
    for index in range(1, CUTS):
        cuts[index] = max(cuts[index], np.nextafter(cuts[index - 1], np.float32(np.inf)))
    return tuple(cuts.tolist())


def _spearman(a: NDArray[Any], b: NDArray[Any]) -> float:
    x, y = _centred_ranks(a), _centred_ranks(b)
    return float(x @ y / (np.sqrt((x @ x) * (y @ y)) or 1))


def _auc(labels: NDArray[Any], scores: NDArray[Any]) -> float:
    """How often a row with the higher of two labels scores above one with the lower."""
    ranks, is_higher = _centred_ranks(scores), labels == labels.max()
    return float(0.5 + ranks[is_higher].mean() / (~is_higher).sum())


def _centred_ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Equal values share theirs."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - sizes / 2)[group] - len(values) / 2
