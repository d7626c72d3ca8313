"""Merging of duplicate rows, compared with grouping in a dictionary."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from sage_svm.formulations.epsilon_regression import EpsilonRegression
from sage_svm.io.scalars import to_exact_array
from sage_svm.solvers import preprocessing
from sage_svm.solvers.dual_qp import WeightedSample
from sage_svm.solvers.preprocessing import RowMerge


def generate_data(seed, target_type=int):
    random = np.random.default_rng(seed)
    X, target = random.integers(-1, 2, (80, 2)) * 1.0, random.integers(0, 3, 80).astype(target_type)
    X[::2] *= -1  # so that some zeros are -0
    return X, WeightedSample(
        target, random.integers(0, 4, 80) / 10, {"cost": random.integers(1, 3, 80) * 1.0}
    )


def get_groups(merge):
    return {
        frozenset(np.flatnonzero(merge.merged_index == k))
        for k in range(len(merge.representatives))
    }


def compute_expected_groups(X, sample):
    rows_by_key = {}
    for row in np.flatnonzero(sample.weights):
        rows_by_key.setdefault(
            (*X[row], sample.target[row], sample.columns["cost"][row]), set()
        ).add(row)
    return set(map(frozenset, rows_by_key.values()))


@pytest.mark.parametrize("target_type", [int, float])
@pytest.mark.parametrize("seed", range(5))
def test_only_equal_rows_are_merged(seed, target_type):
    X, sample = generate_data(seed, target_type)
    merges = (
        RowMerge.from_float_rows(X, sample),
        RowMerge.from_float_rows(csr_matrix(X), sample),
        RowMerge.from_exact_rows(to_exact_array(X), sample),
    )
    for merge in merges:
        assert get_groups(merge) == compute_expected_groups(X, sample)
        assert ((merge.merged_index < 0) == (sample.weights == 0)).all()
        assert merge.merge_sample(sample).weights.sum() == pytest.approx(sample.weights.sum())


def test_merged_rows_do_not_depend_on_input_order():
    X, sample = generate_data(0)
    order = np.random.default_rng(0).permutation(80)
    merge = RowMerge.from_float_rows(X, sample)
    shuffled = RowMerge.from_float_rows(X[order], sample.select_rows(order))
    assert np.array_equal(X[merge.representatives], X[order][shuffled.representatives])


def test_merged_rows_are_sorted_by_class():
    X, sample = generate_data(0)
    assert (np.diff(RowMerge.from_float_rows(X, sample).merge_sample(sample).target) >= 0).all()


@pytest.mark.parametrize("storage", [np.array, csr_matrix])
def test_wide_rows_that_differ_in_few_columns(storage):
    narrow, sample = generate_data(3)
    X, order = np.zeros((80, 1000)), np.random.default_rng(0).permutation(80)
    X[:, [0, 501]] = narrow  # only the first of these columns is in the initial hash
    merge = RowMerge.from_float_rows(storage(X), sample)
    shuffled = RowMerge.from_float_rows(X[order], sample.select_rows(order))
    assert get_groups(merge) == compute_expected_groups(X, sample)
    assert np.array_equal(X[merge.representatives], X[order][shuffled.representatives])


def test_hash_collisions_do_not_merge_different_rows(monkeypatch):
    monkeypatch.setattr(
        preprocessing, "_hash_rows", lambda X, stride=1: np.zeros(len(X), np.uint64)
    )
    X, sample = generate_data(1)
    expected = compute_expected_groups(X, sample)
    assert all(
        any(group <= expected_group for expected_group in expected)
        for group in get_groups(RowMerge.from_float_rows(X, sample))
    )


@pytest.mark.parametrize("bound", ["low", "high"])
def test_expanded_point_keeps_active_bounds_exactly(bound):
    X, sample = generate_data(2, float)
    merge, formulation = RowMerge.from_float_rows(X, sample), EpsilonRegression(0.7, 0.1)
    merged = merge.merge_sample(sample)
    merged_qp, original_qp = formulation.build_dual(merged), formulation.build_dual(sample)
    z, fractions = getattr(merged_qp, bound), merge.compute_weight_fractions(sample, merged)
    expanded = merge.expand_point(z, merged_qp, lambda: original_qp, fractions)
    assert np.array_equal(expanded, getattr(original_qp, bound))
    assert merge.merge_point(expanded) == pytest.approx(z)
