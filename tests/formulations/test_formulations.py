"""Each formulation compared with a direct solution of its primal, and run through the API."""

import pickle
from functools import cache
from unittest import mock

import numpy as np
import pytest
from primals import solve_primal_directly
from sage.all import QQ, oo, sqrt, vector
from sklearn.kernel_ridge import KernelRidge

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    audit,
    load_model,
    tune,
)
from sage_svm.checker import check_file
from sage_svm.formulations.base import FORMULATIONS
from sage_svm.solvers import conjugate_gradient

ONE_THIRD = QQ(1) / 3


def make_classification_builder(**options):
    return lambda X, y, **extra_options: ClassificationProblem(
        X, np.argsort(y).argsort() >= len(y) / 2, **options, **extra_options
    )


def make_regression_builder(**options):
    return lambda X, y, **extra_options: RegressionProblem(X, y, **options, **extra_options)


BUILD = {
    "hinge": make_classification_builder(C=2),
    "squared hinge": make_classification_builder(C=2, loss="squared_hinge"),
    "nu": make_classification_builder(nu=0.8),
    "least squares": make_classification_builder(C=3, loss="least_squares"),
    "least squares, no bias": make_classification_builder(
        C=3, loss="least_squares", fit_bias=False
    ),
    "epsilon, no bias": make_regression_builder(C=2, fit_bias=False),
    "nu regression": make_regression_builder(C=2, nu=0.45),
    "nu regression, no bias": make_regression_builder(C=2, nu=0.45, fit_bias=False),
    "squared": make_regression_builder(C=2, loss="squared", epsilon=0.5),
    "ridge": make_regression_builder(C=2, loss="squared", epsilon=0),
    "ridge, no bias": make_regression_builder(C=2, loss="squared", epsilon=0, fit_bias=False),
    "huber": make_regression_builder(C=2, loss="huber", delta=ONE_THIRD),
    "huber, no tube": make_regression_builder(C=2, loss="huber", delta=0.5, epsilon=0),
    "huber, no bias": make_regression_builder(C=2, loss="huber", epsilon=0, fit_bias=False),
    "one class": lambda X, y, **extra_options: NoveltyProblem(X, 0.45, **extra_options),
    "smallest ball": lambda X, y, **extra_options: EnclosingBallProblem(X, **extra_options),
    "ball": lambda X, y, **extra_options: EnclosingBallProblem(X, 0.45, **extra_options),
}
for_each_formulation = pytest.mark.parametrize("name", BUILD)


def generate_data(row_count, seed=0, digits=1):
    rng = np.random.default_rng(seed)
    X = np.round(rng.normal(size=(row_count, 2)) + 1, digits)
    return X, np.round(
        2 * X[:, 0] - X[:, 1] + rng.standard_t(3, row_count) + 1e-3 * np.arange(row_count), 3
    )


def test_every_selectable_formulation_is_covered():
    X, y = generate_data(8)
    covered = {type(build(X, y)._spec.formulation) for build in BUILD.values()}
    assert covered == {
        formulation_class
        for formulation_class in FORMULATIONS.values()
        if formulation_class.is_selectable
    }


@for_each_formulation
def test_optimum_matches_direct_primal_solution(name):
    for seed in range(3):
        X, y = generate_data(8, seed)
        X[1], y[1] = X[0], y[0]
        problem = BUILD[name](
            X,
            y,
            kernel=LinearKernel(),
            sample_weight=[1, 2, 0.5, 1, 1, 1, 3, 1] if seed and name != "nu" else None,
        )
        model, expected = problem.solve(exact=True), solve_primal_directly(problem)
        assert float(model.objective()) == pytest.approx(expected, rel=1e-5, abs=1e-6)
        assert float(problem.solve().objective()) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@for_each_formulation
def test_matrices_match_derived_dual(name):
    problem = BUILD[name](*generate_data(6), kernel=PolynomialKernel(2))
    P, q, G, h, A, b = problem.dual().matrices()
    dual = problem.dual(written_out=True)
    symbols = {str(symbol): symbol for symbol in dual.objective().variables()}
    alpha = vector(
        symbols[f"{stem}{index + 1}"]
        for stem in ("alpha", "alpha_star")[: len(q) // 6]
        for index in range(6)
    )
    assert (dual.objective() + alpha * P * alpha / 2 + q * alpha).expand().is_trivial_zero()
    rng = np.random.default_rng(0)
    for _ in range(20):
        point = vector(QQ, rng.integers(-2, 12, len(q))) / 8
        values = dict(zip(alpha, point, strict=True))
        violated_operators = [
            constraint.operator().__name__
            for constraint in dual.constraints()
            if not constraint.subs(values)
        ]
        assert len(violated_operators) - violated_operators.count("eq") == sum(
            residual > 0 for residual in G * point - h
        )
    equalities = [
        constraint for constraint in dual.constraints() if constraint.operator().__name__ == "eq"
    ]
    assert len(equalities) == A.nrows()
    for direction in [0 * q, *A.right_kernel().basis()]:
        values = dict(zip(alpha, A.solve_right(b) + direction, strict=True))
        assert all(constraint.subs(values) for constraint in equalities)


RATIONAL_KERNELS = {"linear": LinearKernel(), "polynomial": PolynomialKernel(2)}
KERNELS = RATIONAL_KERNELS | {"gaussian": GaussianKernel(1)}
SMALL_X, SMALL_Y = generate_data(14, 1)


@cache
def solve_small_problem(name, kernel_name):
    """Return a problem on ``SMALL_X``, its exact model and its floating-point model."""
    problem = BUILD[name](SMALL_X, SMALL_Y, kernel=KERNELS[kernel_name])
    return problem, problem.solve(exact=True), problem.solve()


@for_each_formulation
@pytest.mark.parametrize("kernel_name", KERNELS)
def test_float_and_exact_models_agree_and_verify(name, kernel_name):
    _, exact, model = solve_small_problem(name, kernel_name)
    expected = [float(value) for value in exact.decision_function(SMALL_X + 0.05)]
    assert list(model.decision_function(SMALL_X + 0.05)) == pytest.approx(expected, abs=1e-5)
    assert exact.verify().is_optimal() and "exactly" in repr(exact)
    assert model.verify().gap() < 1e-5 and model.duality_gap() < 1e-5


@for_each_formulation
@pytest.mark.parametrize("kernel_name", RATIONAL_KERNELS)
def test_problem_verifies_only_optimal_multipliers(name, kernel_name):
    problem, exact, _ = solve_small_problem(name, kernel_name)
    assert problem.verify(exact.multipliers(), exact.bias()).is_optimal()
    assert not problem.verify(exact.multipliers() * QQ(0.99)).is_optimal()


@for_each_formulation
@pytest.mark.parametrize("kernel_name", RATIONAL_KERNELS)
def test_certificate_file_bounds_optimum(name, kernel_name, tmp_path):
    _, exact, model = solve_small_problem(name, kernel_name)
    file = tmp_path / "certificate"
    exact.verify().save(file)
    assert [tuple(map(QQ, bounds)) for bounds in check_file(file)] == [(exact.objective(),) * 2]
    model.verify().save(file)
    lower, upper = check_file(file)[0]
    assert QQ(lower) <= exact.objective() <= QQ(upper)


@for_each_formulation
@pytest.mark.parametrize("kernel_name", KERNELS)
def test_problem_and_models_round_trip(name, kernel_name, tmp_path):
    problem, exact, model = solve_small_problem(name, kernel_name)
    assert pickle.loads(pickle.dumps(problem)) == problem
    file = tmp_path / "model"
    for saved in (exact, model):
        saved.save(file)
        loaded = load_model(file)
        assert loaded == saved and str(loaded.predict(SMALL_X)) == str(saved.predict(SMALL_X))
        certificate = audit(file, SMALL_X, saved.training_data().y)
        assert certificate.is_optimal() if saved is exact else certificate.gap() < 1e-5


@for_each_formulation
@pytest.mark.parametrize("kernel", [LinearKernel(), GaussianKernel(1)], ids=repr)
def test_every_solver_agrees(name, kernel):
    X, y = generate_data(420, 2, 2)
    problem = BUILD[name](X, y, kernel=kernel)
    if name == "nu" and kernel.is_linear:
        problem = problem.with_options(nu=0.9)
    expected = problem.solve(solver="cvxopt").decision_function(X)
    if problem.options().get("loss") in ("squared_hinge", "least_squares", "squared", "huber"):
        for limit in (3000, 0):  # each preconditioner
            with mock.patch.object(conjugate_gradient, "_MAX_CHOLESKY_VARIABLES", limit):
                actual = problem.solve(solver="conjugate")
            assert actual.solver() == "conjugate"
            assert (actual.decision_function(X) - expected).norm(oo) < 1e-4 * expected.norm(oo)
    for solver in (
        "auto",
        "decomposition",
        "newton",
        *(["coordinate"] if kernel.is_linear else []),
    ):
        actual = problem.solve(solver=solver).decision_function(X)
        assert (actual - expected).norm(oo) < 1e-4 * expected.norm(oo), solver


@for_each_formulation
def test_tune_selects_gamma_and_returns_plottable_model(name):
    problem = BUILD[name](*generate_data(40, 3), kernel=GaussianKernel())
    result = tune(problem, cv=3, gamma=[1e-1, 1e3], n_jobs=1)
    assert result.best()["gamma"] == 0.1 and result.best_score() > 0.3
    assert result.model().formulation().name == problem.solve().formulation().name
    assert len(result.model().plot([0], slack=True)) > 2


@pytest.mark.parametrize("name", [name for name in BUILD if "ball" not in name])
def test_precomputed_kernel_gives_same_exact_model(name, tmp_path):
    X, y = generate_data(10, 1, 0)
    expected = BUILD[name](X, y, kernel=LinearKernel()).solve(True).decision_function(X)
    model = BUILD[name](X @ X.T, y, kernel=PrecomputedKernel()).solve(True)
    model.save(tmp_path / "m")
    for actual in (model, load_model(tmp_path / "m")):
        assert actual.decision_function(X @ X.T) == expected and "exactly" in repr(actual)


def test_ridge_regression_matches_scikit_learn():
    X, y = generate_data(900, digits=3)
    model = RegressionProblem(
        X, y, 5, GaussianKernel(0.5), loss="squared", epsilon=0, fit_bias=False
    ).solve()
    expected = KernelRidge(alpha=1 / 10, kernel="rbf", gamma=0.5).fit(X, y).predict(X)
    assert list(model.predict(X)) == pytest.approx(expected, abs=1e-4)


BALL_POINTS = [(0, 0), (4, 0), (1, 3), (2, 2)]


def test_exact_enclosing_ball_matches_circumcircle():
    model = EnclosingBallProblem(BALL_POINTS).solve(exact=True)
    assert (model.centre(), model.radius()) == (vector([2, 1]), sqrt(QQ(5)))
    assert model.decision_function(BALL_POINTS) == vector([0, 0, 0, 4])
    assert model.predict(BALL_POINTS) == [1] * 4


def test_enclosing_ball_of_one_point_has_zero_radius():
    assert EnclosingBallProblem([[7, 7]]).solve().radius() < 1e-5


@pytest.mark.parametrize("translation", [0, 1e3, 1e6, 1e9])
def test_enclosing_ball_is_translation_invariant(translation):
    points = np.array(BALL_POINTS) + translation
    model = EnclosingBallProblem(points).solve()
    assert model.radius() == pytest.approx(5**0.5, 1e-6)
    assert model.predict([*points, points[0] - 0.01]) == [1, 1, 1, 1, -1]


def test_gaussian_ball_matches_one_class_svm():
    X, _ = generate_data(300, digits=3)
    ball, one_class = (
        problem_class(X, 0.2, GaussianKernel(1)).solve()
        for problem_class in (EnclosingBallProblem, NoveltyProblem)
    )
    assert (ball.decision_function(X) * 30 - one_class.decision_function(X)).norm(oo) < 1e-4


def test_with_options_applies_valid_options():
    X, y = [[0], [1], [2]], [5, 6, 7]
    regression = RegressionProblem(X, y, C=10)
    assert regression.with_options(fit_bias=False).solve(True).bias() == 0
    assert (
        regression.with_options(loss="squared", epsilon=0).solve(True).weights()[0] == QQ(40) / 41
    )


@pytest.mark.parametrize(
    ("problem_class", "initial_options", "invalid_options"),
    [
        (RegressionProblem, {"C": 10}, {"loss": "hinge"}),
        (RegressionProblem, {"C": 10}, {"multiclass": "ovr"}),
        (RegressionProblem, {"C": 10}, {"delta": 2}),
        (RegressionProblem, {"C": 10, "loss": "huber"}, {"nu": 0.5}),
        (RegressionProblem, {"C": 10, "nu": 0.5}, {"epsilon": 1}),
        (NoveltyProblem, {}, {"C": 3}),
        (NoveltyProblem, {}, {"fit_bias": False}),
        (NoveltyProblem, {}, {"loss": "squared"}),
        (EnclosingBallProblem, {}, {"epsilon": 1}),
        (ClassificationProblem, {}, {"epsilon": 1}),
        (ClassificationProblem, {}, {"colour": 1}),
        (ClassificationProblem, {"nu": 0.5}, {"C": 3}),
    ],
)
def test_with_options_rejects_invalid_options(problem_class, initial_options, invalid_options):
    X, y = [[0], [1], [2]], [5, 6, 7]
    data = (X, y) if problem_class in (RegressionProblem, ClassificationProblem) else (X,)
    problems = (
        problem_class(*data, **initial_options),
        problem_class(*data).with_options(**initial_options),
    )
    for problem in problems:
        with pytest.raises((ValueError, TypeError), match=next(iter(invalid_options))):
            problem.with_options(**invalid_options)


def test_least_squares_rejects_infinite_C():
    with pytest.raises(ValueError, match="finite"):
        ClassificationProblem([[0], [1], [2]], [5, 6, 7], oo, loss="least_squares")


def test_enclosing_ball_rejects_precomputed_kernel():
    with pytest.raises(ValueError, match=r"K\(x, x\)"):
        EnclosingBallProblem([[1]], kernel=PrecomputedKernel())


@pytest.mark.parametrize("feature_count", [2, 12], ids=["monomials", "entrywise power"])
@pytest.mark.parametrize("degree", [1, 3])
def test_polynomial_dual_matrix_has_the_kernel_values(feature_count, degree):
    X = np.random.default_rng(0).integers(-5, 6, (5, feature_count))
    y, kernel = np.array([1, -1, 1, 1, -1]), PolynomialKernel(degree, 2, 3)
    problem = ClassificationProblem(X, y, C=0.25, loss="squared_hinge", kernel=kernel)
    gram = (2 * X @ X.T + 3) ** degree
    assert problem.gram_matrix().list() == gram.ravel().tolist()
    hessian = gram * np.outer(y, y) + 2 * np.eye(5, dtype=int)
    assert problem.dual().matrices()[0].list() == hessian.ravel().tolist()
