"""The cuts that sort a quality score into twenty buckets."""

import math
from itertools import pairwise

from riffle.errors import RefusedError

CUTS = 19

Thresholds = tuple[float, ...]


def checked_thresholds(values: object, where: str) -> Thresholds:
    if not isinstance(values, list | tuple) or not all(type(v) in (int, float) and math.isfinite(v) for v in values):
        problem = "are not a list of finite numbers"
    elif len(values) != CUTS:
        problem = f"have {len(values)} numbers"
    elif fault := next((pair for pair in pairwise(values) if pair[0] >= pair[1]), None):
        problem = f"do not increase: {fault[1]} follows {fault[0]}"
    else:
        return tuple(map(float, values))
    raise RefusedError(f"{where} {problem}. Give {CUTS} increasing numbers, as `riffle calibrate` writes them.")
