"""The BLAS backend and the dense kernel matrix, compared with ``Kernel.block``."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from scipy.sparse import random as sparse_random
from sklearn import svm
from threadpoolctl import ThreadpoolController, threadpool_limits

from sage_svm import GaussianKernel, LaplacianKernel, LinearKernel, PolynomialKernel, SigmoidKernel
from sage_svm.estimators import SVC, SVR, OneClassSVM
from sage_svm.kernels import simd
from sage_svm.kernels.evaluation import KernelEvaluator, RowLayout
from sage_svm.kernels.gram import TrainingGram
from sage_svm.utils.threads import WorkerPool, get_thread_count

KERNELS = [
    LinearKernel(),
    PolynomialKernel(3, 0.01),
    GaussianKernel(0.01),
    SigmoidKernel(0.01, -1),
    LaplacianKernel(0.01),
]
for_each_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=repr)


@pytest.fixture(autouse=True, params=[False, True], ids=["BLAS", "compiled"])
def select_backend(request, monkeypatch):
    """Run each test with both backends, regardless of the host's CPU features."""
    monkeypatch.setattr(simd, "HAS_AVX512", request.param)


def make_rows(row_count, offset=0.0):
    return np.random.default_rng(0).normal(size=(row_count, 70)) + offset


@for_each_kernel
@pytest.mark.parametrize("offset", [0, 1e7])
def test_values_and_sums_of_wide_rows_match_block(kernel, offset):
    random, X = np.random.default_rng(1), make_rows(900, offset)
    row_indices, columns = random.permutation(900)[:401], np.arange(100, 900)
    expected, layout = kernel.block(X[columns], X[row_indices]), RowLayout(X)
    evaluator, out = KernelEvaluator(kernel, layout), np.empty((800, 410))
    error = 1e-13 * np.abs(expected).max()
    with WorkerPool() as pool:
        evaluator.fill_values(layout, row_indices, columns, out, pool)
        assert np.abs(out[:, :401] - expected).max() <= error
        for weights in (random.normal(size=800), sparse_random(800, 3, 0.3, "csr", random_state=0)):
            sums = evaluator.compute_sums(layout, row_indices, columns, weights, pool)
            assert sums == pytest.approx(np.atleast_2d(weights.T @ expected), abs=100 * error)


@for_each_kernel
@pytest.mark.parametrize("row_count", [50, 690])
@pytest.mark.parametrize("shifted_rows", ["none", "all", "one"])
@pytest.mark.parametrize("matrix_type", [np.array, csr_matrix])
def test_dense_matrix_matches_block(kernel, row_count, shifted_rows, matrix_type):
    X, all_rows = make_rows(row_count, 1e7 * (shifted_rows == "all")), np.arange(row_count)
    X[3] += 1e7 * (shifted_rows == "one")
    expected, weights = kernel.block(X, X), np.cos(all_rows)
    with WorkerPool() as pool:
        gram = TrainingGram(kernel, matrix_type(X), pool, cache_bytes=2**30, shift=0.5)
        assert gram.dense_matrix
        assert np.allclose(
            gram.compute_block(all_rows, all_rows), expected + 0.5, rtol=1e-9, atol=1e-12
        )
        for row_indices in (all_rows, all_rows[::7].copy()):
            sums = gram.compute_sums(row_indices, all_rows, weights)
            assert sums == pytest.approx(
                (expected[row_indices] + 0.5) @ weights, abs=1e-11 * np.abs(expected).max()
            )


@for_each_kernel
@pytest.mark.parametrize("row_count", [50, 690])
def test_dense_matrix_is_not_stored_above_byte_limit(kernel, row_count):
    max_bytes = 8 * row_count**2 - 1
    gram = TrainingGram(kernel, make_rows(row_count), WorkerPool(1), cache_bytes=max_bytes)
    assert gram.dense_matrix is None


@pytest.mark.parametrize(
    "caller", ["dense matrix", "column cache", "composite block", "composite sums"]
)
def test_blas_stays_single_threaded_while_workers_run(caller, monkeypatch):
    """A limit that only a worker holds would end while the other workers still multiply."""
    monkeypatch.setattr(simd, "HAS_AVX512", False)
    X, all_rows = np.random.default_rng(0).normal(size=(700, 150)), np.arange(700)
    kernel = GaussianKernel(0.01)
    if caller.startswith("composite"):
        kernel = kernel * LinearKernel()
    pool, limited_at_dispatch = WorkerPool(2), []
    gram = TrainingGram(
        kernel,
        X,
        pool,
        segments=np.array([0, 350, 700]),
        cache_bytes={"dense matrix": 2**30, "column cache": 3 * 10**6}.get(caller, 0),
    )
    libraries, original_map = ThreadpoolController().select(user_api="blas"), pool.map

    def record_limit_and_map(function, items):
        counts = [library["num_threads"] for library in libraries.info()]
        limited_at_dispatch.append(counts != original_counts)
        return original_map(function, items)

    original_counts = [library["num_threads"] for library in libraries.info()]
    if get_thread_count() == 1:
        pytest.skip("BLAS is already limited to one thread")
    monkeypatch.setattr(pool, "map", record_limit_and_map)
    with pool:
        if caller == "column cache":
            gram.cache.compute_sums(all_rows, all_rows, np.ones(700))
        elif caller == "composite sums":
            gram.compute_sums(all_rows, all_rows, np.ones(700))
        else:
            gram.compute_block(all_rows, all_rows)
    assert limited_at_dispatch and all(limited_at_dispatch)


@pytest.mark.parametrize("row_count", [400, 800])
@pytest.mark.parametrize("estimator_class", [SVC, SVR])
def test_wide_fit_matches_scikit_learn_for_any_thread_count(estimator_class, row_count):
    X = make_rows(row_count)
    y = (X[:, 0] > 0) + (X[:, 1] > 1) * 1
    estimator = estimator_class(tol=1e-7).fit(X, y)
    reference = getattr(svm, estimator_class.__name__)(tol=1e-7).fit(X, y)
    method = "predict" if estimator_class is SVR else "decision_function"
    assert getattr(estimator, method)(X + 0.1) == pytest.approx(
        getattr(reference, method)(X + 0.1), abs=1e-4
    )
    with threadpool_limits(1):
        assert np.array_equal(estimator_class(tol=1e-7).fit(X, y).dual_coef_, estimator.dual_coef_)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_precomputed_matrix_is_not_copied(dtype):
    X = make_rows(2400)
    K, y = GaussianKernel(0.01).block(X, X).astype(dtype), X[:, 0] > 0
    reference = svm.SVC(kernel="precomputed", tol=1e-6).fit(K, y)
    SVC(kernel="precomputed").fit(K[:900, :900], y[:900])  # loads the compiled loops
    tracemalloc.start()
    estimator = SVC(kernel="precomputed", tol=1e-6).fit(K, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < K.nbytes / 2
    assert estimator.decision_function(K) == pytest.approx(reference.decision_function(K), abs=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_large_asymmetric_matrix_is_rejected(dtype):
    X = make_rows(2400)
    K, y = GaussianKernel(0.01).block(X, X).astype(dtype), X[:, 0] > 0
    K[2300, 7] += 0.01
    with pytest.raises(ValueError, match=r"entries \(7, 2300\)"):
        SVC(kernel="precomputed").fit(K, y)


@pytest.mark.parametrize("cache_size", [1, 200])
def test_fit_ending_on_one_large_working_set_is_optimal(cache_size):
    """With the smaller cache, a linear kernel's sums go through w."""
    random = np.random.default_rng(0)
    X = random.normal(size=(1500, 200))
    y = np.sign(X[:, 0] + random.normal(size=1500))
    estimator = SVC(kernel="linear", C=0.05, tol=1e-4, cache_size=cache_size).fit(X, y)
    w = estimator.dual_coef_[0] @ X[estimator.support_]
    primal = w @ w / 2 + 0.05 * np.maximum(0, 1 - y * estimator.decision_function(X)).sum()
    assert estimator.solver_ == "decomposition"
    assert primal == pytest.approx(np.abs(estimator.dual_coef_).sum() - w @ w / 2, rel=1e-5)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_large_non_finite_matrix_is_rejected(non_finite):
    K = np.eye(1500)
    K[1499, 3] = K[3, 1499] = non_finite
    with pytest.raises(ValueError, match=r"NaN|infinity"):
        SVC(kernel="precomputed").fit(K, np.arange(1500) % 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("seed", range(4))
def test_one_class_matches_scikit_learn_on_precomputed_duplicate_row(seed, dtype):
    X = np.random.default_rng(seed).normal(size=(40, 500))
    X[0] = X[1]
    K = GaussianKernel(1 / 500).block(X, X).astype(dtype)
    estimator, reference = (
        m(kernel="precomputed", tol=1e-7) for m in (OneClassSVM, svm.OneClassSVM)
    )
    assert estimator.fit(K).decision_function(K / 2) == pytest.approx(
        reference.fit(K).decision_function(K / 2), abs=1e-4
    )
