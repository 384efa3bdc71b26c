import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from riffle.permutation import Permutation

# Both sides of the size at which the method changes, and of powers of two.
SIZES = [*range(70), 1000, 65_535, 65_536, 65_537, 100_003, 131_072, 131_073, 1_000_000]
P_VALUE = 1e-4


def order(size, seed):
    return Permutation(size, seed).positions(np.arange(size))


@pytest.mark.parametrize("size", SIZES)
def test_it_is_a_bijection(size):
    for seed in (0, -1, 2**70):
        assert np.array_equal(np.sort(order(size, seed)), np.arange(size))


@given(st.integers(1, 2**63 - 1), st.integers())
def test_positions_of_any_size_are_distinct_and_in_range(size, seed):
    indices = np.arange(max(0, size - 500), size)
    positions = Permutation(size, seed).positions(indices)
    assert len(set(positions.tolist())) == len(indices)
    assert Permutation(size, seed).position_list(indices[:9].tolist()) == positions[:9].tolist()
    assert positions.min() >= 0 and positions.max() < size


@pytest.mark.parametrize(("size", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_every_order_of_a_few_rows_is_equally_likely(size, orders):
    _, counts = np.unique([order(size, seed) for seed in range(6000)], axis=0, return_counts=True)
    assert len(counts) == orders
    assert stats.chisquare(counts).pvalue > P_VALUE


@pytest.mark.parametrize("size", [7, 20, 1000, 65_540, 200_000, 10**12])
def test_over_seeds_a_row_lands_anywhere_and_its_neighbour_lands_independently(size):
    rows = np.array([0, 1, size // 2, size - 1])
    positions = np.array([Permutation(size, seed).positions(rows) for seed in range(3000)])
    bins = min(size, 20)
    for row in positions.T:
        assert stats.chisquare(np.bincount(row * bins // size, minlength=bins)).pvalue > P_VALUE
    # For a uniform pair, the way round from one to the other is uniform on 1 to size - 1.
    gaps, bins = (positions[:, 1] - positions[:, 0]) % size - 1, min(size - 1, 19)
    assert stats.chisquare(np.bincount(gaps * bins // (size - 1), minlength=bins)).pvalue > P_VALUE


@pytest.mark.parametrize("size", [5000, 65_537, 300_000])
@pytest.mark.parametrize("step", [1, 2, 256, 512])
def test_neighbours_are_no_closer_than_chance(size, step):
    positions = order(size, 42)
    gaps = (positions[step:] - positions[:-step]) % size / size
    assert stats.kstest(gaps, "uniform").pvalue > P_VALUE


def test_neighbouring_seeds_are_unrelated():
    assert stats.pearsonr(order(100_000, 1), order(100_000, 2)).pvalue > P_VALUE


def test_the_order_of_version_one_never_changes():
    assert order(10, 42).tolist() == [5, 9, 0, 6, 4, 8, 7, 3, 2, 1]
    assert Permutation(10**9, 42).positions(np.arange(3)).tolist() == [664660806, 592747707, 467530270]


def test_an_index_outside_is_refused():
    with pytest.raises(IndexError):
        Permutation(100_000, 0).positions(np.array([100_000]))
