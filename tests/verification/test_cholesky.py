"""Check the matrix inequality of the verified Cholesky factorisation by exact elimination."""

import numpy as np
import pytest
from mutation import mutate_source
from rounding_oracle import to_binary_values, to_decimal_values
from sage.all import QQ, matrix

from sage_svm import PrecomputedKernel
from sage_svm.verification import ball_linear_algebra
from sage_svm.verification.ball_gram import BallGram, BallKernelEvaluator
from sage_svm.verification.ball_linear_algebra import VerifiedCholesky
from sage_svm.verification.float_ball import FloatBall


def draw_matrix(seed):
    random = np.random.default_rng(seed)
    n = int(random.integers(1, 8))
    X = random.normal(size=(n, int(random.integers(1, 9)))) * 10.0 ** random.choice(
        [0, 0, -8, 9], (n, 1)
    )
    K = X @ X.T
    K += np.diag(K.diagonal()) * random.choice([0, 0, 1e-15, -1e-15, 1e-13, -1e-7, -0.5])
    return K * (1 + random.choice([0, 1e-7]) * random.normal(size=K.shape))


def factor_matrix(K):
    return BallGram(BallKernelEvaluator(PrecomputedKernel(), K), np.arange(len(K))).factorisation


def is_inequality_valid(cholesky, exact_K):
    scales, L = to_binary_values(cholesky.scales), to_binary_values(cholesky.L)
    shift = to_binary_values(cholesky.excess) - to_binary_values(cholesky.min_eigenvalue)
    residual = exact_K * np.outer(scales, scales) + np.eye(len(L), dtype=int) * shift - L.dot(L.T)
    return matrix(QQ, residual.tolist()).is_positive_semidefinite()


def test_inequality_holds_exactly():
    definite_count = 0
    for seed in range(500):
        K = draw_matrix(seed)
        cholesky, exact_K = factor_matrix(K), (to_decimal_values(K) + to_decimal_values(K).T) / 2
        assert is_inequality_valid(cholesky, exact_K), seed
        definite_count += not cholesky.excess
        corrected = matrix(
            QQ, (exact_K + np.diag(to_binary_values(cholesky.get_diagonal_correction()))).tolist()
        )
        vectors = np.vstack(
            [exact_K, to_binary_values(np.random.default_rng(seed).normal(size=(1, len(K))))]
        )
        squares = [(k * corrected.solve_right(k)) for k in matrix(QQ, vectors.tolist())]
        dual_norms = cholesky.bound_dual_norms(FloatBall.from_value(vectors))
        column_norms = cholesky.bound_column_norms(FloatBall.from_value(exact_K.diagonal()))
        assert all(
            QQ(a) ** 2 >= b for a, b in zip(to_binary_values(dual_norms), squares, strict=True)
        ), seed
        assert all(
            QQ(a) ** 2 >= b for a, b in zip(to_binary_values(column_norms), squares, strict=False)
        ), seed
    assert 100 < definite_count < 400


def is_valid_for_wide_balls():
    K = np.eye(3) + 1
    cholesky = VerifiedCholesky.from_blocks(
        lambda r, c: FloatBall(K, K * 0 + 1e-3)[np.ix_(r, c)], K.diagonal()
    )
    return is_inequality_valid(cholesky, to_binary_values(K - 0.99e-3))


def factor_exact_entries(K):
    return VerifiedCholesky.from_blocks(
        lambda rows, columns: FloatBall.from_value(K[np.ix_(rows, columns)]), K.diagonal()
    )


def are_all_valid():
    return is_valid_for_wide_balls() and all(
        is_inequality_valid(factor_exact_entries(K), to_binary_values(K))
        for K in (np.tril(M) + np.tril(M, -1).T for M in map(draw_matrix, range(300)))
    )


def test_inequality_holds_for_exact_entries_and_wide_balls():
    assert are_all_valid()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("_bound_residual_norm", " + products", ""),
        ("_build_lower_triangle", "K.rad * factors", "0 * factors"),
    ],
)
def test_each_term_is_needed(name, old, new, monkeypatch):
    mutate_source(monkeypatch, ball_linear_algebra, name, old, new)
    assert not are_all_valid()


def test_residual_accounts_for_incorrect_lapack_factor(monkeypatch):
    from scipy.linalg import lapack

    def set_identity_factor(A, **options):
        A[:] = np.eye(len(A))
        return A, 0

    monkeypatch.setattr(lapack, "dpotrf", set_identity_factor)
    K = np.array([[1.0, 2], [2, 1]])
    assert factor_matrix(K).excess > 1 and is_inequality_valid(
        factor_matrix(K), to_binary_values(K)
    )
    mutate_source(monkeypatch, ball_linear_algebra, "_bound_residual_norm", "sums.max() + ", "")
    assert not is_inequality_valid(factor_matrix(K), to_binary_values(K))


@pytest.mark.parametrize(("feature_count", "is_definite"), [(20, True), (2, False)])
def test_a_matrix_of_several_blocks(feature_count, is_definite):
    X = np.random.default_rng(0).normal(size=(700, feature_count))
    K = np.exp(-((X[:, None] - X) ** 2).sum(axis=2) / feature_count)
    cholesky = factor_matrix(K)
    assert (cholesky.excess == 0) == is_definite and cholesky.get_diagonal_correction().max() < 1e-9
    K[650, 3] = K[3, 650] = 1.5
    assert factor_matrix(K).get_diagonal_correction().min() > -np.linalg.eigvalsh(K)[0] > 0.1
