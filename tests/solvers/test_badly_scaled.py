"""Unscaled tables, unscaled polynomial kernels and zero functions need no extended pivoting."""

import pickle

import numpy as np
import pytest
import scipy.sparse

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    NoveltyProblem,
    PolynomialKernel,
    RegressionProblem,
    limits,
    load_model,
)
from sage_svm.estimators import SVC, LinearSVC, LinearSVR, OneClassSVM
from sage_svm.kernels.monomials import MonomialMap


def generate_table(kind, seed, row_count, feature_count):
    """Return badly scaled rows, and a noisy standardised target."""
    random, shape = np.random.default_rng(seed), (row_count, feature_count)
    if kind == "sparse lognormal":
        X = random.lognormal(0, 2, shape) * (random.random(shape) > 0.7)
        X[:, 0] = random.lognormal(4, 1.5, row_count)
    elif kind == "counts":
        X = np.floor(random.pareto(1.1, shape) * np.logspace(-1, 3, feature_count))
    else:
        X = (random.normal(size=shape) + 2) * np.logspace(-2, 4.5, feature_count)
    Z = np.log1p(np.abs(X))
    target = (Z - Z.mean(axis=0)) / Z.std(axis=0) @ random.normal(size=feature_count)
    return X, (target - np.median(target)) / target.std() + random.normal(size=row_count) / 2


def compute_relative_error(values, expected):
    values, expected = np.array(values, float), np.array(expected, float)
    return (np.abs(values - expected) / np.abs(expected).clip(np.median(np.abs(expected)))).max()


@pytest.fixture
def no_pivoting(monkeypatch):
    monkeypatch.setattr(limits.EXTENDED_WORK, "most", 1)


KINDS = ["sparse lognormal", "counts", "units"]


@pytest.mark.usefixtures("no_pivoting")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "estimator",
    [
        LinearSVC(C=1e3),
        LinearSVC(C=1e4, loss="hinge"),
        SVC(kernel="linear", C=1e4),
        LinearSVR(C=1e4, epsilon=0.1),
        LinearSVR(C=1e4, loss="squared_epsilon_insensitive"),
    ],
    ids=repr,
)
def test_newton_solves_a_badly_scaled_table(kind, seed, estimator):
    X, target = generate_table(kind, seed, 4000, 6 + 17 * seed)
    estimator.fit(X, target if isinstance(estimator, LinearSVR) else target > 0)
    assert estimator.solver_ == "newton"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("problem_class", "options"),
    [
        (ClassificationProblem, {}),
        (ClassificationProblem, {"loss": "squared_hinge"}),
        (RegressionProblem, {"epsilon": 0.1}),
    ],
)
def test_badly_scaled_table_has_the_exact_decision_values(kind, problem_class, options):
    row_count = 210 if "loss" in options else 900  # a squared loss has many free multipliers
    X, target = generate_table(kind, 1, row_count, 5)
    y = target.round(3) if problem_class is RegressionProblem else target > 0
    problem, test_rows = problem_class(X, y, C=10**4, **options), generate_table(kind, 2, 500, 5)[0]
    model, rows = problem.solve(), np.vstack([X, test_rows])
    expected = problem.solve(exact=True).decision_function(rows)
    assert "pivoting" not in model.solver()
    assert compute_relative_error(model.decision_function(rows), expected) < 1e-4


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("coef0", [0, 2.5])
@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix], ids=["dense", "sparse"])
def test_monomials_reproduce_the_polynomial_kernel(degree, coef0, convert):
    X = np.random.default_rng(0).normal(size=(6, 3))
    monomials = MonomialMap.from_kernel(PolynomialKernel(degree, 0.5, coef0), 3)
    values = monomials.evaluate_monomials(convert(X))
    gram = values * monomials.compute_coefficients(float) @ values.T
    assert gram == pytest.approx((0.5 * X @ X.T + coef0) ** degree)


def generate_unscaled_rows(row_count, seed=0):
    random = np.random.default_rng(seed)
    Z = random.normal(size=(row_count, 3))
    target = Z[:, 0] * Z[:, 1] + Z[:, 2] ** 2 - 1 + random.normal(size=row_count) / 2
    return ((Z + 2) * [0.1, 30, 200]).round(2), target.round(2)


@pytest.fixture(scope="module")
def polynomial_model():
    X, target = generate_unscaled_rows(1000)
    return ClassificationProblem(X, target > 0, kernel=PolynomialKernel()).solve()


def test_unscaled_polynomial_kernel_has_the_exact_decision_values(polynomial_model):
    (X, target), rows = generate_unscaled_rows(1000), generate_unscaled_rows(200, 1)[0]
    exact = ClassificationProblem(X, target > 0, kernel=PolynomialKernel()).solve(exact=True)
    values = polynomial_model.decision_function(rows)
    assert polynomial_model.solver() == "feature map"
    assert compute_relative_error(values, exact.decision_function(rows)) < 1e-5
    assert polynomial_model.objective() == pytest.approx(float(exact.objective()), rel=1e-6)


@pytest.mark.parametrize("data", [False, True])
def test_feature_map_model_is_saved_whole(tmp_path, polynomial_model, data):
    rows = generate_unscaled_rows(50, 1)[0]
    polynomial_model.save(tmp_path / "model", data=data)
    loaded = load_model(tmp_path / "model")
    assert loaded.decision_function(rows) == polynomial_model.decision_function(rows)


def test_feature_map_model_stores_only_support_vectors(polynomial_model):
    indices = polynomial_model._get_optimum("a test").solution.extended.indices
    assert set(indices) <= set(polynomial_model.support())


@pytest.mark.usefixtures("no_pivoting")
@pytest.mark.parametrize(
    ("problem_class", "options", "has_binary_column"),
    [
        (ClassificationProblem, {}, False),
        (ClassificationProblem, {}, True),
        (ClassificationProblem, {"loss": "squared_hinge"}, False),
        (ClassificationProblem, {"fit_bias": False}, False),
        (RegressionProblem, {}, False),
    ],
)
def test_feature_map_solution_is_proved_near_optimal(problem_class, options, has_binary_column):
    X, target = generate_unscaled_rows(800)
    if has_binary_column:  # then x^2 = x, so the monomials are dependent
        X[:, 0] = X[:, 0] > 0.2
    y = target if problem_class is RegressionProblem else target > 0
    model = problem_class(X, y, kernel=PolynomialKernel(), **options).solve()
    lower, upper = model.verify().bounds()
    assert model.solver() == "feature map"
    assert lower > 0 and upper - lower < 1e-5 * lower


@pytest.mark.usefixtures("no_pivoting")
def test_estimator_solves_each_class_pair_through_the_feature_map():
    X, target = generate_unscaled_rows(1500)
    y, options = np.digitize(target, [-0.7, 0.3]), {"degree": 3, "gamma": 1, "coef0": 1}
    estimator = pickle.loads(pickle.dumps(SVC(kernel="poly", tol=1e-6, **options).fit(X, y)))
    model = ClassificationProblem(X, y, kernel=PolynomialKernel(**options)).solve()
    assert estimator.predict(X).tolist() == model.predict(X)
    assert estimator.score(X, y) > 0.7


@pytest.mark.usefixtures("no_pivoting")
@pytest.mark.parametrize("kernel", ["linear", "poly"])
@pytest.mark.parametrize("nu", [0.1, 0.5])
def test_one_class_function_is_zero_if_the_hull_contains_the_origin(kernel, nu):
    X = np.random.default_rng(0).normal(size=(3000, 6))
    estimator = OneClassSVM(kernel=kernel, nu=nu).fit(X)
    assert not estimator.decision_function(X * 3).any()
    assert (estimator.predict(X) == 1).all()
    assert estimator.dual_coef_.sum() == pytest.approx(nu * len(X))


@pytest.mark.parametrize("shift", [0, 0.3, 0.6, 0.9, 2])
@pytest.mark.parametrize("degree", [1, 3])
def test_one_class_function_is_zero_only_if_the_exact_one_is(shift, degree):
    X = (np.random.default_rng(0).normal(size=(60, 2)) + shift).round(2)
    estimator = OneClassSVM(kernel="poly", degree=degree, gamma=1, nu=0.5, tol=1e-8).fit(X)
    exact = NoveltyProblem(X, nu=0.5, kernel=PolynomialKernel(degree, 1, 0)).solve(exact=True)
    expected = np.array(exact.decision_function(X), float)
    assert estimator.decision_function(X).any() == expected.any()
    assert estimator.decision_function(X) == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_enclosing_ball_of_rows_on_a_sphere_is_not_the_zero_function():
    X = np.array([[3, 4], [-3, 4], [0, -5], [5, 0], [-4, -3]])
    model = EnclosingBallProblem(X, nu=0.5).solve(solver="auto", allow_indefinite=True)
    assert model.radius() == pytest.approx(5)
    assert model.predict([[0, 0], [6, 0], *X.tolist()]) == [1, -1, 1, 1, 1, 1, 1]


def test_small_unscaled_polynomial_problem_keeps_the_digits_for_a_proof():
    random = np.random.default_rng(2)
    X = random.normal(size=(30, 2)).round(2)
    y = X[:, 0] + random.normal(size=30) > 0
    X[:, 1] *= [3e6] + [1e4] * 29
    assert (
        ClassificationProblem(X, y, 1e8, PolynomialKernel(2)).solve().verify().relative_gap() < 1e-9
    )


def test_feature_map_accepts_a_warm_start():
    X, target = generate_unscaled_rows(800)
    problem = RegressionProblem(X, target, kernel=PolynomialKernel())
    model = problem.solve()
    assert problem.solve(warm_start=model).objective() == pytest.approx(model.objective())


@pytest.mark.parametrize("row_count", [30, 3000])
@pytest.mark.parametrize("factor", [0, 1], ids=["zero column", "duplicate column"])
def test_zero_function_with_dependent_columns_has_no_outliers(row_count, factor):
    X = np.random.default_rng(0).normal(size=(row_count, 2)).round(2)
    X = np.column_stack([X, X[:, 0] * factor])
    assert not OneClassSVM(kernel="poly").fit(X).decision_function(X).any()


def test_polynomial_classifier_of_conflicting_rows_is_the_zero_function():
    X = np.random.default_rng(0).normal(size=(15, 2)).round(2)
    problem = ClassificationProblem(
        np.vstack([X, X]), [0] * 15 + [1] * 15, kernel=PolynomialKernel()
    )
    assert problem.solve().predict(X + 1) == problem.solve(exact=True).predict(X + 1)
