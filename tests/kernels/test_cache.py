"""The kernel column cache, compared with the dense matrix."""

import numpy as np
import pytest

from sage_svm.kernels.gram import CACHE_BATCH_COLUMNS, KernelColumnCache, compute_cache_capacity
from sage_svm.utils.threads import WorkerPool

K = np.random.default_rng(0).normal(size=(700, 700))
BOUNDS = np.array([0, 200, 450, 700])


class CountingFill:
    """A fill function that reads from K and counts the values it reads."""

    count = 0

    def __call__(self, columns, rows, out):
        out[:] = K[np.ix_(rows, columns)]
        self.count += out.size


@pytest.mark.parametrize("capacity", [CACHE_BATCH_COLUMNS, 700])
def test_sums_match_dense_matrix_after_evictions_and_shrinking(capacity):
    random = np.random.default_rng(1)
    cache = KernelColumnCache(capacity, BOUNDS, float, CountingFill(), WorkerPool(1))
    for _ in range(60):
        rows = random.choice(700, random.choice([3, 60, 700]), replace=False)
        columns = random.choice(700, random.integers(1, 600))
        weights = random.normal(size=len(columns))
        expected = K[np.ix_(rows, columns)] @ weights
        assert cache.compute_sums(rows, columns, weights) == pytest.approx(expected)


def test_class_pairs_share_cached_segments():
    fill, columns = CountingFill(), np.arange(10)
    cache = KernelColumnCache(CACHE_BATCH_COLUMNS, BOUNDS, float, fill, WorkerPool(1))
    cache.compute_sums(np.arange(450), columns, np.ones(10))
    assert fill.count == 450 * 10
    cache.compute_sums(np.r_[:200, 450:700], columns, np.ones(10))
    assert fill.count == 700 * 10


def test_least_recently_used_column_is_evicted_first():
    fill, rows = CountingFill(), np.arange(200)
    cache = KernelColumnCache(CACHE_BATCH_COLUMNS, BOUNDS, float, fill, WorkerPool(1))
    for columns in (
        np.arange(CACHE_BATCH_COLUMNS),
        np.array([0]),
        np.arange(300, 300 + CACHE_BATCH_COLUMNS - 1),
    ):
        cache.compute_sums(rows, columns, np.ones(len(columns)))
    previous_count = fill.count
    cache.compute_sums(rows, np.array([0, 1]), np.ones(2))
    assert fill.count - previous_count == 200


def test_capacity_is_zero_if_one_batch_does_not_fit():
    assert compute_cache_capacity(10**6, BOUNDS, float) == 0


def test_cache_respects_byte_limit():
    capacity = compute_cache_capacity(4 * 10**6, BOUNDS, float)
    cache = KernelColumnCache(capacity, BOUNDS, float, CountingFill(), WorkerPool(1))
    byte_count = sum(segment.lines.nbytes for segment in cache.segments)
    assert 8 * 700 * CACHE_BATCH_COLUMNS <= byte_count < 4 * 10**6
