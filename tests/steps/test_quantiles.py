from fractions import Fraction

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from riffle.steps.bucket import search_for_cuts
from riffle.steps.quantiles import Histogram, Search, are_within, as_floats, sortable

NEAR_ONE = st.integers(0, 40).map(lambda steps: 1 + steps * 2.0**-52)
WORD = st.integers(0, 3) | st.integers(2**64 - 3, 2**64 - 1) | st.integers(0, 2**64 - 1)


def finished(search, groups, keys, weights):
    while not search.is_done:
        halves = (search.observe(groups[at::2], keys[:, at::2], weights[at::2]) for at in (0, 1))
        search = search.narrow(sum(halves, Histogram.empty()))
    return search


@given(st.lists(st.tuples(st.floats(allow_nan=False, allow_infinity=False) | NEAR_ONE, st.integers(1, 9)), min_size=1))
def test_quantiles_are_exact(pairs):
    values, weights = np.array(pairs).T.copy()
    search = finished(search_for_cuts(1), np.zeros(len(pairs), np.int64), sortable(values)[None], weights)
    repeated = sorted(value for value, weight in pairs for _ in range(weight))
    assert as_floats(search.cuts[0]).tolist() == [repeated[-(-len(repeated) * k // 20) - 1] for k in range(1, 20)]


@given(st.lists(st.tuples(st.integers(0, 2), WORD, WORD, st.integers(1, 9)), min_size=1), st.integers(0, 10))
def test_each_group_keeps_the_first_rows_that_come_nearest_to_its_share(rows, tenths):
    groups, weights = np.array([row[0] for row in rows]), np.array([row[3] for row in rows], float)
    keys = np.array([[first, second, index] for index, (_, first, second, _) in enumerate(rows)], np.uint64).T
    search = finished(Search.start(3, range(4), [tenths] * 4, [10] * 4), groups, keys, weights)
    expected = set()
    for group in range(3):
        own = sorted((row[1], row[2], index, row[3]) for index, row in enumerate(rows) if row[0] == group)
        left = Fraction(tenths, 10) * sum(weight for *_, weight in own)
        for *_, index, weight in own:
            expected |= {index} if 2 * left >= weight else set()
            left -= weight
    kept = are_within(keys, search.cuts[:, groups], search.is_nearer_above[groups])
    assert set(np.flatnonzero(kept)) == expected and not search.is_found[3]
