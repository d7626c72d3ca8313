"""The floating-point solvers, each tested by a KKT check that shares no code with them."""

import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import cvxopt.solvers
import numpy as np
import pytest
from sage.all import parallel
from scipy import sparse
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from sage_svm import (
    ClassificationProblem,
    ConvergenceError,
    GaussianKernel,
    LaplacianKernel,
    LinearKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SigmoidKernel,
    blobs,
    limits,
    moons,
)
from sage_svm.kernels.evaluation import KernelEvaluator, RowLayout
from sage_svm.solvers import decomposition
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.utils import threads


def generate_data(n, d, classes=2, seed=0, density=1.0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, d)) * (random.random((n, d)) < density)
    scores = X @ random.normal(size=(d, classes)) + random.normal(size=(n, classes))
    return X, scores.argmax(axis=1)


def compute_kkt_violation(model, K, y, C):
    alpha, y = model.multipliers().numpy(), np.where(y == y.max(), 1, -1)
    assert alpha.min() >= 0 and alpha.max() <= C and abs(alpha @ y) < 1e-9 * alpha.sum()
    negative_gradient = y - K @ (alpha * y)
    can_increase = np.where(y > 0, alpha < C, alpha > 0)
    can_decrease = np.where(y > 0, alpha > 0, alpha < C)
    return negative_gradient[can_increase].max() - negative_gradient[can_decrease].min()


KERNEL_FORMULAS = {
    "linear": (LinearKernel(), lambda X: X @ X.T),
    "polynomial": (PolynomialKernel(3, 0.1, 2), lambda X: (0.1 * (X @ X.T) + 2) ** 3),
    "sigmoid": (SigmoidKernel(0.1, 1), lambda X: np.tanh(0.1 * (X @ X.T) + 1)),
    "gaussian": (GaussianKernel(0.1), lambda X: np.exp(-0.1 * cdist(X, X, "sqeuclidean"))),
    "underflow": (GaussianKernel(2000), lambda X: np.exp(-2000 * cdist(X, X, "sqeuclidean"))),
    "laplacian": (LaplacianKernel(0.1), lambda X: np.exp(-0.1 * cdist(X, X, "cityblock"))),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("storage", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize("name", KERNEL_FORMULAS)
def test_compiled_kernel_agrees_with_its_formula(name, dtype, storage):
    (kernel, formula), (X, _) = KERNEL_FORMULAS[name], generate_data(150, 9, density=0.5)
    rows, weights, expected = np.arange(150), X.sum(axis=1), formula(X)
    layout, pool = RowLayout(storage(X)), threads.WorkerPool(1)
    error = 50 * np.finfo(dtype).eps * np.abs(expected).max()
    for support_vectors in (X, sparse.csr_matrix(X)):
        evaluator = KernelEvaluator(kernel, RowLayout(support_vectors))
        out = np.empty((150, 150), dtype)
        evaluator.fill_values(layout, rows, rows, out, pool)
        assert np.abs(out - expected).max() < error
        sums = evaluator.compute_sums(layout, rows, rows, weights, pool, dtype)
        assert np.abs(sums[0] - expected @ weights).max() < 30 * error
        assert np.abs(kernel.block(storage(X), support_vectors) - expected).max() < 1e-12


@pytest.mark.parametrize(
    ("shift", "gamma", "C"),
    [(0, 0.3, 1), (1e9, 0.3, 10), (0, 300, 10), (0, 0.3, 1e5), (0, 1e-5, 1e4), (0, 0.3, 1e-6)],
)
@pytest.mark.parametrize("storage", [np.array, sparse.csr_array])
def test_single_precision_does_not_reduce_accuracy(shift, gamma, C, storage):
    X, y = generate_data(1600, 3)
    X[::2, 0] += shift  # two clusters, so that no centring helps
    X[:, 1] += shift
    model = ClassificationProblem(storage(X), y, C, GaussianKernel(gamma)).solve()
    K = np.exp(-gamma * cdist(X, X, "sqeuclidean"))
    assert compute_kkt_violation(model, K, y, C) <= 1.1e-6
    expected = K @ (model.multipliers().numpy() * (2 * y - 1)) + float(model.bias())
    assert model.decision_function(storage(X)).numpy() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("shape", "density", "solver"),
    [((3000, 8), 1, "newton"), ((3000, 60), 0.1, "newton"), ((900, 5000), 0.01, "coordinate")],
)
def test_linear_solvers_leave_the_bias_unpenalised(shape, density, solver):
    X, y = generate_data(*shape, density=density)
    y[X.sum(axis=1) > -1] = 1
    model = ClassificationProblem(X if density == 1 else sparse.csr_array(X), y).solve()
    assert model.solver() == solver and compute_kkt_violation(model, X @ X.T, y, 1) <= 1.1e-6


@pytest.mark.parametrize(
    "build",
    [
        lambda X, y, k: ClassificationProblem(X, y, 3, k, loss="squared_hinge"),
        lambda X, y, k: ClassificationProblem(X, y, 3, k, fit_bias=False, class_weight={0: 2}),
        lambda X, y, k: ClassificationProblem(X, y, kernel=k, nu=0.7),
        lambda X, y, k: ClassificationProblem(X, y, kernel=k, nu=0.7, fit_bias=False),
        lambda X, y, k: RegressionProblem(X, X[:, 0] + y, 2, k),
        lambda X, y, k: RegressionProblem(X, X[:, 0] + y, 2, k, nu=0.4),
        lambda X, y, k: NoveltyProblem(X + 2, 0.2, k),
    ],
)
@pytest.mark.parametrize("kernel", [LinearKernel(), GaussianKernel()], ids=repr)
def test_solvers_agree_on_every_formulation(build, kernel):
    problem = build(*generate_data(800, 30 if kernel.is_linear else 3), kernel)
    expected = problem.solve(solver="cvxopt")
    for solver in ["auto", "decomposition"]:
        model = problem.solve(solver=solver)
        assert model.objective() == pytest.approx(expected.objective(), rel=1e-7)
        assert model.duality_gap() < 1e-5 * abs(model.objective())


@pytest.mark.parametrize(
    "options", [{}, {"fit_bias": False}, {"nu": 0.5}, {"loss": "squared_hinge"}], ids=str
)
def test_coordinate_descent_agrees_with_cvxopt(options):
    X, y = generate_data(300, 2000, density=0.02)
    problem = ClassificationProblem(sparse.csr_array(X), y, **options)
    actual, expected = (problem.solve(solver=solver) for solver in ("coordinate", "cvxopt"))
    assert (actual.weights() - expected.weights()).norm() < 1e-4


@pytest.mark.parametrize("size", [1e-9, 1e9])
@pytest.mark.parametrize("rows", [60, 1200])
def test_regression_scales_with_its_targets(size, rows):
    X, _ = generate_data(rows, 2)
    y = np.sin(X[:, 0])
    unit, scaled = (
        RegressionProblem(X, y * s, s, GaussianKernel(1), epsilon=s / 10).solve().predict(X).numpy()
        / s
        for s in (1, size)
    )
    assert scaled == pytest.approx(unit, abs=1e-4)


@pytest.mark.parametrize("rows", [30, 900])
def test_regression_is_invariant_to_a_large_target_shift(rows):
    X, _ = generate_data(rows, 2)
    y = np.round(np.sin(X[:, 0]) * 1024) / 2**30  # so that adding the shift is exact
    expected, actual = (RegressionProblem(X, y + shift, nu=0.45).solve() for shift in (0, 2**20))
    assert (expected.weights() - actual.weights()).norm() < 1e-4 * expected.weights().norm()


def test_small_targets_with_a_large_C():
    X = generate_data(900, 2)[0].round(2)
    y = X.sum(axis=1) * 1e-6
    model = RegressionProblem(X * [1, 1e4], y, 1e8, nu=0.45).solve()
    assert model.predict(X * [1, 1e4]).numpy() == pytest.approx(y, abs=1e-10)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_tiny_features_with_a_tiny_C(loss):
    problem = ClassificationProblem(np.arange(5)[:, None] * 1e-5, [0, 1, 0, 1, 1], 1e-6, loss=loss)
    model, exact = problem.solve(solver="cvxopt"), problem.solve(exact=True)
    assert model.objective() == pytest.approx(float(exact.objective()), rel=1e-9)
    assert model.bias() == pytest.approx(float(exact.bias()))


def test_nu_predictions_are_exact_on_nearly_equal_rows():
    X = 1000 + np.array([[1.23], [2], [-0.89], [0.5], [0.11]]) * 1e-5
    problem = ClassificationProblem(X, [1, 1, 0, 1, 0], kernel=PolynomialKernel(2, 100), nu=0.68)
    for solver in ("auto", "cvxopt", "decomposition"):
        assert problem.solve(solver=solver).predict(X) == problem.solve(exact=True).predict(X)


@pytest.mark.parametrize("size", [1e-6, 1e6])
def test_nu_does_not_depend_on_the_features_unit(size):
    X, y = generate_data(900, 3)
    a, b = (ClassificationProblem(X * s, y, nu=0.8).solve() for s in (1, size))
    assert (a.weights() - b.weights() / size).norm() < 1e-5 * a.weights().norm()


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
@pytest.mark.parametrize("cache_size", [0.001, 3, 100])
def test_multiclass_with_a_shared_cache(multiclass, cache_size):
    X, y = generate_data(1000, 140, classes=3)
    problem = ClassificationProblem(X, y, 2, GaussianKernel(0.01), multiclass=multiclass)
    model, K = problem.solve(cache_size=cache_size), np.exp(-0.01 * cdist(X, X, "sqeuclidean"))
    for column, ((negative, positive), pair) in enumerate(model.pairs().items()):
        rows = np.flatnonzero((y == positive) | (y == negative) | (negative is None))
        baseline = ClassificationProblem(
            K[np.ix_(rows, rows)], y[rows] == positive, 2, PrecomputedKernel()
        )
        assert pair.objective() == pytest.approx(baseline.solve().objective(), rel=1e-8)
        assert (
            model.decision_function(X[:9]).column(column) - pair.decision_function(X[:9])
        ).norm() < 1e-12


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_multiclass_is_proved_pair_by_pair(multiclass):
    X, y = blobs(40, 4)
    problem = ClassificationProblem(X, y, multiclass=multiclass)
    exact = problem.solve(exact=True)
    assert exact.verify().is_optimal() and exact.predict(X) == problem.solve().predict(X)
    assert exact.verify().bounds()[0] == sum(pair.objective() for pair in exact.pairs().values())
    assert exact.score(X, y) > 0.8


def measure_peak_megabytes(call):
    call()  # exclude the memory of imports
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def test_cvxopt_builds_no_gram_matrix_of_tall_linear_data():
    problem = ClassificationProblem(*generate_data(20000, 5))
    assert measure_peak_megabytes(lambda: problem.solve(solver="cvxopt")) < 20


def test_cache_size_bounds_memory():
    problem = ClassificationProblem(*generate_data(4000, 130), kernel=GaussianKernel())
    assert measure_peak_megabytes(lambda: problem.solve(tol=1e-2, cache_size=16)) < 16 + 3 * 4


@pytest.mark.parametrize("kernel", [LinearKernel(), GaussianKernel(1)], ids=repr)
def test_wide_sparse_rows_are_not_densified(kernel):
    X = sparse.random_array((2000, 1_000_000), density=1e-5, rng=0, format="csr")
    problem = ClassificationProblem(X, np.arange(2000) % 2, kernel=kernel)
    assert measure_peak_megabytes(lambda: problem.solve().predict(X)) < 60


@pytest.mark.parametrize(
    ("solver", "message"), [("conjugate", "a loss that is squared"), ("coordinate", "a linear")]
)
def test_solver_rejects_unsupported_problem(solver, message):
    with pytest.raises(ValueError, match=f"solver='{solver}' needs {message}"):
        ClassificationProblem(*blobs(10), kernel=GaussianKernel()).solve(solver=solver)


def test_cvxopt_prints_only_if_verbose(capfd):
    problem = ClassificationProblem(*blobs())
    problem.solve()
    assert capfd.readouterr() == ("", "") and cvxopt.solvers.options == {}
    problem.solve(verbose=True)
    assert "pcost" in capfd.readouterr().out and cvxopt.solvers.options == {}


def test_unconverged_solver_falls_back_to_pivoting():
    problem = ClassificationProblem(*blobs(400), C=1e6)
    model = problem.solve(solver="coordinate")
    assert model.solver() == "coordinate, then pivoting"
    assert (model.weights() - problem.solve(exact=True).weights()).norm() < 1e-14


def test_unconverged_solver_raises_if_pivoting_exceeds_its_limit(monkeypatch):
    problem = ClassificationProblem(*blobs(400), C=1e6)
    monkeypatch.setattr(limits.EXTENDED_WORK, "most", 1000)
    with pytest.raises(ConvergenceError, match=r"coordinate: a KKT violation.*EXTENDED_WORK"):
        problem.solve(solver="coordinate")


def test_auto_falls_back_to_cvxopt():
    X, y = moons(700)
    model = ClassificationProblem(X * [1, 1e4], y, C=1e4).solve()
    assert model.solver() == "cvxopt" and model.verify().gap() < 1e-6 * model.objective()


def get_iterations(model):
    return model._functions[0].solution.iterations


def test_warm_start_reduces_iterations():
    problem = ClassificationProblem(*generate_data(3000, 4), kernel=GaussianKernel())
    previous, perturbed = problem.solve(), problem.with_options(C=1.01)
    cold, warm = perturbed.solve(), perturbed.solve(warm_start=previous)
    assert warm.objective() == pytest.approx(cold.objective(), rel=1e-9)
    assert get_iterations(warm) < get_iterations(cold)


def compute_multipliers(seed=0):
    X, y = generate_data(3000, 6)
    order = np.random.default_rng(seed).permutation(3000)
    model = ClassificationProblem(X[order], y[order], kernel=GaussianKernel(0.2)).solve(tol=1e-3)
    return model.multipliers().numpy()[np.argsort(order)].tobytes()


@pytest.fixture(scope="module")
def expected_multipliers():
    return compute_multipliers()


def test_model_does_not_depend_on_thread_count(expected_multipliers):
    with threadpool_limits(1):
        assert threads.get_thread_count() == 1 and compute_multipliers() == expected_multipliers


def test_concurrent_fits_of_permuted_rows_are_identical(expected_multipliers):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(compute_multipliers, range(4))) == {expected_multipliers}


def test_forked_fits_of_permuted_rows_are_identical(expected_multipliers):
    results = parallel(2)(compute_multipliers)([1, 2])
    assert {result for _, result in results} == {expected_multipliers}


FORK_THEN_THREAD = """
import os, threading, time, sage.all
from sage_svm import ClassificationProblem, blobs
def fork():
    if not os.fork():
        os._exit(0)
    os.wait()
fork()
thread = threading.Thread(target=ClassificationProblem(*blobs()).solve)
thread.start()
thread.join()
time.sleep(0.5)  # the system ends the thread a little after Python does
fork()
print("alive")
"""


def test_threaded_fit_after_fork_does_not_crash_sage():
    environment = os.environ | {"CYSIGNALS_CRASH_NDEBUG": "1"}  # a debugger would hang on a crash
    output = subprocess.check_output(
        [sys.executable, "-c", FORK_THEN_THREAD], env=environment, timeout=120
    )
    assert output == b"alive\n"


def test_serial_blas_does_not_reduce_thread_count():
    script = "from sage_svm.utils.threads import get_thread_count; print(get_thread_count())"
    baseline, after = (
        subprocess.check_output([sys.executable, "-c", first + script])
        for first in ("", "import cvxopt.lapack; ")
    )
    assert baseline == after


def test_compiling_works_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    script = (
        "from sage_svm.kernels.compiled_loops import *; print(add_weighted_rows.stats.cache_path)"
    )
    environment = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "x"),
    }
    result = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.stdout == "None\n", result.stderr


@pytest.mark.parametrize("groups", [0, 1, 2])
@pytest.mark.parametrize("rank", [5, 60])
def test_a_newton_step_on_the_face_stays_feasible_and_descends(rank, groups):
    random = np.random.default_rng(rank + groups)
    features, z, group = random.normal(size=(40, rank)), random.random(40), np.arange(40) % 2
    group, z[:5] = group * (groups == 2), 0
    Q, linear, totals = features @ features.T, -np.ones(40), np.bincount(group, z)[:groups]
    qp = DualQP(np.arange(40), np.ones(40), linear, np.zeros(40), np.ones(40), group, totals)
    result_z = decomposition.minimize_on_face(Q, qp, z, Q @ z + linear)
    assert result_z.min() >= 0 and result_z.max() <= 1 and not result_z[:5].any()
    assert np.bincount(group, result_z)[:groups] == pytest.approx(totals, rel=1e-13)
    assert result_z @ (Q @ result_z / 2 + linear) < z @ (Q @ z / 2 + linear)
    gradient, is_free = Q @ result_z + linear, (result_z > 0) & (result_z < 1)
    for g in np.unique(group[is_free]):
        on_face = gradient[is_free & (group == g)]
        assert on_face == pytest.approx(on_face[0] if groups else 0, abs=1e-5)
