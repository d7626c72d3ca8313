"""Calls succeed within each size limit, and the alternative in each SizeLimitError works."""

import re

import numpy as np
import pytest
from scipy.stats import kendalltau

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    FunctionKernel,
    GaussianKernel,
    KendallKernel,
    RegressionProblem,
    SizeLimitError,
    blobs,
    limits,
)
from sage_svm.kernels.gram import TrainingGram
from sage_svm.utils.threads import WorkerPool


@pytest.mark.parametrize("kernel", [FunctionKernel(min), FunctionKernel(min) + 1], ids=repr)
def test_function_kernel_ignores_exact_entries_limit(kernel, monkeypatch):
    monkeypatch.setattr(limits.EXACT_ENTRIES, "most", 100)
    model = ClassificationProblem(range(1, 41), np.arange(40) >= 20, kernel=kernel).solve()
    assert model.predict([3, 39]) == [False, True]


def test_function_kernel_accepts_thousands_of_objects():
    X, y = range(1, 2238), np.arange(2237) > 1000
    assert ClassificationProblem(X, y, kernel=FunctionKernel(min)).solve().predict(2000)


def test_kendall_kernel_accepts_long_permutations():
    X = [np.random.default_rng(seed).permutation(1500).tolist() for seed in range(4)]
    model = ClassificationProblem(X, [0, 0, 1, 1], 100, KendallKernel()).solve()
    assert model.predict(X) == [0, 0, 1, 1]


def test_function_kernel_replaces_kendall_kernel_above_feature_limit(monkeypatch):
    X, y = [np.random.default_rng(seed).permutation(30).tolist() for seed in range(6)], [0, 1] * 3
    expected = ClassificationProblem(X, y, kernel=KendallKernel()).solve().decision_function(X)
    monkeypatch.setattr(limits.FEATURE_ENTRIES, "most", 100)
    with pytest.raises(SizeLimitError, match="kendalltau"):
        ClassificationProblem(X, y, kernel=KendallKernel())
    kernel = FunctionKernel(lambda a, b: kendalltau(a, b).statistic)
    values = ClassificationProblem(X, y, kernel=kernel).solve().decision_function(X)
    assert values.numpy() == pytest.approx(expected.numpy(), abs=1e-6)


def test_cvxopt_rejects_high_rank_kernel_from_row_sample(monkeypatch):
    X = np.random.default_rng(0).normal(size=(20_000, 10))
    block_sizes, compute_block = [], TrainingGram.compute_block

    def record_block_size(self, rows, columns, *args, **kwargs):
        block_sizes.append(len(rows) * len(columns))
        return compute_block(self, rows, columns, *args, **kwargs)

    monkeypatch.setattr(TrainingGram, "compute_block", record_block_size)
    with pytest.raises(SizeLimitError, match="solver='auto'"):
        ClassificationProblem(X, X[:, 0] > 0, kernel=GaussianKernel()).solve(solver="cvxopt")
    assert 0 < sum(block_sizes) < 4_000_000


def test_low_rank_factor_reproduces_gram_matrix():
    X = np.random.default_rng(0).normal(size=(1500, 2))
    gram, rows = TrainingGram(GaussianKernel(0.3), X, WorkerPool(1)), np.arange(len(X))
    factor = gram.factor_low_rank(rows, 600)
    assert np.abs(factor @ factor.T - gram.compute_block(rows, rows)).max() < 1e-11
    assert gram.factor_low_rank(rows, factor.shape[1] - 20) is None


def test_integer_rule_accepts_large_time_limit():
    problem = ClassificationProblem([(0, 0), (3, 1), (1, 4), (5, 5)], [0, 0, 1, 1])
    assert repr(problem.integer_rule(time_limit=3 * 10**7)) == repr(problem.integer_rule())


def solve_and_parse_final_cost(problem, capfd):
    model = problem.solve(solver="cvxopt", verbose=True)
    costs = re.findall(r"^ *\d+: +(\S+)", capfd.readouterr().out, re.MULTILINE)
    return float(costs[-1]), model


@pytest.mark.parametrize(("C", "expected"), [(0.1, -0.83051), (10, -35.788), (100, -343.90)])
def test_cvxopt_logged_cost_matches_blog_post(C, expected, post, capfd):
    assert solve_and_parse_final_cost(ClassificationProblem(*post[0], C), capfd)[0] == expected


def test_cvxopt_logged_cost_matches_dual_objective(capfd):
    X, _ = blobs(40)
    for problem in (RegressionProblem(X, 50 * X[:, 0] + 1000, 3), EnclosingBallProblem(X, 0.3)):
        cost, model = solve_and_parse_final_cost(problem, capfd)
        assert -cost == pytest.approx(float(problem.solve().objective()), rel=1e-4)
        assert model.verify().relative_gap() < 1e-8
