"""Rows for reports to describe."""

import numpy as np
from helpers import EXAMPLE_TEXTS

from riffle.annotators.profile import built_in_thresholds
from riffle.engine.executors.local import LocalExecutor

EDU, ELI5, PRESELECT = "fineweb_edu_classifier_score", "fasttext_eli5_score", "fasttext_preselect_score"


CUTS = built_in_thresholds()


def fitting_scores(name, count, rng):
    """Each bucket is equally likely, as on the web pages that the cuts come from."""
    cuts = CUTS[name]
    ends = (1e-5, 1.0) if name != EDU else (-0.3, 3.6)
    return np.interp(rng.random(count) * 20, range(21), [ends[0], *cuts, ends[1]]).tolist()


def toolkit_columns(count=2000):
    rng = np.random.default_rng(0)
    return {
        "text": [f"{row}: {EXAMPLE_TEXTS[row % len(EXAMPLE_TEXTS)]}" for row in range(count)],
        "TopicClassifier": np.minimum(rng.geometric(0.2, count) - 1, 23).tolist(),
        "FormatClassifier": rng.integers(0, 24, count).tolist(),
        **{name: fitting_scores(name, count, rng) for name in (EDU, ELI5, PRESELECT)},
        "jais_token_count": (rng.lognormal(6, 1, count).astype(int) + 1).tolist(),
    }


def run_tasks_here(patch):
    """Starting workers for each small report would take most of the time."""
    patch.setattr(LocalExecutor, "_run", lambda _, work, *__: enumerate(t.run(lambda size: None) for t in work.tasks))
