"""Proved decision values, labels and support vectors, compared with the exact model."""

import contextlib
import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from mutation import mutate_source
from rounding_oracle import to_binary_values
from sage.all import QQ, SR, exp, log, oo
from scipy.sparse import csr_matrix
from sklearn import svm
from sklearn.datasets import dump_svmlight_file, load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sage_svm import (
    ClassificationProblem,
    ConvergenceError,
    EnclosingBallProblem,
    GaussianKernel,
    IndefiniteKernelError,
    LaplacianKernel,
    LinearKernel,
    MaternKernel,
    NotSeparableError,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SymbolicKernel,
    UndecidedTieError,
    audit,
    blobs,
    estimators,
    moons,
)
from sage_svm.formulations.base import ZeroMarginError
from sage_svm.formulations.targets import VotingRule
from sage_svm.models import build_model
from sage_svm.verification import ball_gram, exact_subproblem, optimum_bounds, optimum_enclosure
from sage_svm.verification.optimum_bounds import OptimumBounds
from sage_svm.verification.optimum_enclosure import OptimumEnclosure

PROBLEM_TYPES = [
    (ClassificationProblem, 2, {}),
    (ClassificationProblem, 2, {"class_weight": "balanced"}),
    (ClassificationProblem, 2, {"C": oo}),
    (ClassificationProblem, 2, {"loss": "squared_hinge", "fit_bias": False}),
    (ClassificationProblem, 2, {"loss": "least_squares"}),
    (ClassificationProblem, 2, {"nu": 0.4}),
    (ClassificationProblem, 2, {"nu": 0.7, "fit_bias": False}),
    (ClassificationProblem, 3, {}),
    (ClassificationProblem, 3, {"multiclass": "ovr"}),
    (RegressionProblem, None, {}),
    (RegressionProblem, None, {"nu": 0.3}),
    (RegressionProblem, None, {"loss": "huber", "delta": 0.5}),
    (NoveltyProblem, 0, {"nu": 0.45}),
    (EnclosingBallProblem, 0, {"nu": 0.45}),
]
EXPECTED_ERRORS = (
    NotSeparableError,
    ZeroMarginError,
    UndecidedTieError,
    ConvergenceError,
    IndefiniteKernelError,
)


def draw_problem(seed):
    """Return a small problem, and rows to predict."""
    random = np.random.default_rng(seed)
    kind, classes, options = PROBLEM_TYPES[seed % len(PROBLEM_TYPES)]
    n, d = int(random.integers(6, 10)), int(random.integers(1, 4))
    X = random.normal(size=(n + 3, d)).round(int(random.choice([0, 2, 17])))
    y = np.arange(n) % classes if classes else (X[:n, 0] + random.normal(size=n)).round(2)
    X[:n, 0] += y * random.choice([0, 2]) * bool(classes)
    style = random.choice(["plain", "plain", "offset", "subnormal", "far", "small"])
    X = {"offset": X + 10.0 ** random.integers(3, 9), "small": X * 1e-4}.get(style, X)
    X[1, 0] = {"subnormal": 3e-320, "far": 1e6}.get(style, X[1, 0])
    gamma = ["scale", 1e-6, 0.1, 1, 1e4][random.integers(5)]
    kernels = [LinearKernel()] * 3 + [PolynomialKernel(2, gamma), PrecomputedKernel()]
    kernels += [GaussianKernel(gamma), LaplacianKernel(gamma), MaternKernel(gamma)]
    kernel = kernels[random.integers(len(kernels))]
    if not kernel.has_coordinates:
        if kind is EnclosingBallProblem:
            kernel = LinearKernel()
        else:
            integer_rows = np.rint(random.normal(size=(n + 3, int(random.choice([2, 12])))) * 3)
            X = integer_rows @ integer_rows[:n].T
    if kind in (ClassificationProblem, RegressionProblem) and not (classes and "nu" in options):
        options = {"C": 10.0 ** random.integers(-3, 5)} | options
    weights = random.choice([0, 0.1, 1, 3], n) + (np.arange(n) < 4) if seed % 3 == 0 else None
    data = [csr_matrix(X[:n]) if seed % 5 == 0 else X[:n], y][: 1 + (classes != 0)]
    return lambda: kind(*data, kernel=kernel, sample_weight=weights, **options), X


def add_model_noise(model, random):
    """Return ``model`` with relative noise in its multipliers, weights and bias."""
    size, solutions = 10.0 ** random.integers(-6, 0), []

    def add_noise(values):
        return values * (1 + size * random.normal(size=np.shape(values)))

    for solution in (part.solution for part in model._get_optima()):
        weights = None if solution.weights is None else add_noise(solution.weights)
        intervals = [tuple(add_noise(np.array(pair))) for pair in solution.intervals]
        z = np.where(random.random(len(solution.z)) < 0.5, add_noise(solution.z), solution.z)
        solutions.append(
            replace(solution, z=z, weights=weights, intervals=intervals, extended=None)
        )
    return build_model(model._get_spec(), solutions)


def is_between(lower, value, upper):
    lower, upper = (
        endpoint
        if abs(endpoint) == oo
        else QQ(to_binary_values(endpoint)[()] if isinstance(endpoint, float) else endpoint)
        for endpoint in (lower, upper)
    )
    return not ((lower != -oo and value < lower) or (upper != oo and value > upper))


@functools.cache
def solve_problem(seed):
    build, rows = draw_problem(seed)
    try:
        problem = build()
        exact = problem.solve(exact=True, precision=200)
        return problem.solve(), exact, rows, exact.decision_function(rows).list()
    except EXPECTED_ERRORS:
        return None
    except ValueError as error:
        assert "largest feasible nu" in str(error)
        return None


def find_unsound_results(seed):
    """Return the names of the certificate's false results, and its fraction of narrow bounds."""
    model, exact, rows, values = solve_problem(seed)
    model = add_model_noise(model, np.random.default_rng(seed)) if seed % 4 > 1 else model
    with contextlib.ExitStack() as patches:
        if seed % 2:  # force the code paths of a large problem
            patches.enter_context(
                mock.patch.object(exact_subproblem, "MAX_UNSCREENED_OPERATIONS", 0)
            )
            patches.enter_context(mock.patch.object(ball_gram, "_MAX_NUMPY_ROWS", 0))
        certificate = model.verify()
        lower, upper = (
            endpoints.ravel().tolist() for endpoints in certificate.decision_bounds(rows)
        )
        support, nonsupport = map(set, certificate.proved_support())
        parts = exact.pairs().values() if hasattr(exact, "pairs") else [exact]
        checks = {
            "objective": is_between(
                *np.insert(
                    np.array(certificate.bounds(), object), 1, sum(p.objective() for p in parts)
                )
            ),
            "values": all(map(is_between, lower, values, upper)),
            "support": support <= set(exact.support()) and not nonsupport & set(exact.support()),
        }
        if model.predictor().rule.has_labels:
            differs = np.array(model.predict(rows)) != np.array(exact.predict(rows))
            checks["labels"] = not (certificate.label_is_proved(rows) & differs).any()
            proved, count = certificate._predictions.training_label_counts
            checks["count"] = proved <= count - differs[:count].sum()
    narrow = np.subtract(upper, lower) < 0.01 * np.abs(np.array(values, float)).max()
    return [name for name, holds in checks.items() if not holds], narrow.mean()


@pytest.mark.parametrize("start", range(0, 2200, 550))
def test_proved_results_hold_for_exact_model(start):
    narrow_fractions = []
    for seed in filter(solve_problem, range(start, start + 550)):
        unsound_results, narrow_fraction = find_unsound_results(seed)
        assert not unsound_results, seed
        narrow_fractions += [narrow_fraction] * (seed % 4 < 2)
    assert len(narrow_fractions) > 225 and np.mean(narrow_fractions) > 0.8


@pytest.mark.parametrize(
    ("owner", "name", "old", "new"),
    [
        (
            optimum_enclosure,
            "_bound_distance_to_optimum",
            "square.sqrt() / 2 + (slackness + square / 4)",
            "(slackness + 0)",
        ),
        (optimum_enclosure, "_bound_distance_to_optimum", "slackness + square / 4", "square / 4"),
        (OptimumEnclosure, "_widen_outputs", "outputs * self._scale", "outputs"),
        (
            OptimumEnclosure,
            "_enclose_equality_multipliers",
            " - ridge * FloatBall.from_value(point.z)",
            "",
        ),
        (OptimumEnclosure, "_bound_factored_norms", "gram.factorisation.bound_dual_norms(K)", "0"),
        (
            optimum_enclosure,
            "_enclose_optimal_multiplier",
            "breakpoints.upper()",
            "breakpoints.mid",
        ),
        (
            optimum_enclosure,
            "_enclose_optimal_multiplier",
            "breakpoints.lower()",
            "breakpoints.mid",
        ),
        (
            optimum_bounds,
            "_sum_coordinate_gains",
            "distances[is_linear].dot(rates[is_linear])",
            "field.lift(0)",
        ),
        (optimum_bounds, "_sum_coordinate_gains", "v * v / (r * 2)", "v * 0"),
        (OptimumBounds, "_bound_gradient", " | self._is_moved", " & ~self._is_moved"),
    ],
)
def test_mutated_bound_is_unsound(owner, name, old, new, monkeypatch):
    mutate_source(monkeypatch, owner, name, old, new)
    assert any(find_unsound_results(seed)[0] for seed in filter(solve_problem, range(2200)))


@pytest.mark.parametrize("is_one_vs_rest", [False, True])
def test_vote_is_certain_only_if_constant_within_bounds(is_one_vs_rest):
    random = np.random.default_rng(0)
    vote = VotingRule.from_classes(np.arange(5), [0, 1, 3, 4], is_one_vs_rest)
    lower = random.integers(-2, 3, (3000, vote.function_count))
    upper = lower + (random.random(lower.shape) < 0.3) * random.integers(1, 3, lower.shape)
    outcomes = vote.compute_outcomes(lower)
    corners = (np.where(mask, lower, upper) for mask in np.ndindex((2,) * vote.function_count))
    is_constant = np.all([vote.compute_outcomes(corner) == outcomes for corner in corners], axis=0)
    is_certain = vote.mark_certain_outcomes(outcomes, lower, upper)
    assert not (is_certain & ~is_constant).any() and is_certain.sum() > 0.95 * is_constant.sum()
    assert not vote.mark_certain_outcomes(np.full(3000, 2), lower, upper).any()


def test_nonunique_bias_is_interval_midpoint():
    X, y = load_iris(return_X_y=True)
    problem = ClassificationProblem(X[50:, :2], y[50:], 0.001)
    exact, certificate = problem.solve(exact=True), problem.solve().verify()
    least, greatest = exact.bias_interval()
    lower, upper = certificate.decision_bounds((0, 0))
    assert (
        is_between(float(lower), exact.bias(), float(upper))
        and upper - lower < 1e-6 < greatest - least
    )
    assert "100 of 100 proved" in repr(certificate)


def test_labels_are_proved_far_from_origin():
    X, y = blobs(600)
    for kernel in (LinearKernel(), GaussianKernel(1)):
        certificate = ClassificationProblem(X + 1e6, y, kernel=kernel).solve().verify()
        assert (
            certificate.relative_gap() < 1e-6 and certificate.label_is_proved(X + 1e6).mean() > 0.99
        )


def test_incorrect_point_proves_no_incorrect_label():
    problem = ClassificationProblem([[0], [2]], [-1, 1], C=oo)
    rows = [[-9], [0.9], [1.1], [9]]
    assert problem.verify([0.5, 0.5], -1).label_is_proved(rows).all()
    assert not problem.verify([0.5, 0.5], 100).label_is_proved(rows)[:2].any()
    lower, upper = problem.verify([0.5, 0.5], -0.999).decision_bounds([3])
    assert lower < 2 < upper < lower + 1


def test_exact_model_bounds_its_own_values():
    X, y = moons(200)
    model = ClassificationProblem(X, y, kernel=GaussianKernel(1)).solve(exact=True)
    lower, upper = model.verify().decision_bounds(X)
    assert all(map(is_between, lower.tolist(), model.decision_function(X), upper.tolist()))
    assert (upper - lower).max() < 1e-11 and model.verify().label_is_proved(X).all()


def test_audit_proves_predicted_labels(libsvm, tmp_path):
    X, y = blobs(150, 3)
    X = np.array(X) / 3
    names, new_rows = np.array(list("cab"))[y], np.random.default_rng(0).normal(size=(400, 2))
    scaled = StandardScaler().fit(X)
    exact = ClassificationProblem(scaled.transform(X), names, kernel=GaussianKernel(0.5)).solve(
        True
    )
    for module, tol, min_fraction in ((svm, 1e-8, 0.98), (estimators, 1e-8, 0.98), (svm, 1.0, 0)):
        fitted = make_pipeline(StandardScaler(), module.SVC(gamma=0.5, tol=tol)).fit(X, names)
        certificate = audit(fitted, X, names)
        is_proved, differs = (
            certificate.label_is_proved(new_rows),
            fitted.predict(new_rows) != exact.predict(scaled.transform(new_rows)),
        )
        assert is_proved.mean() >= min_fraction and not (is_proved & differs).any()
        assert certificate.label_is_proved(new_rows[0]) is bool(is_proved[0])
    assert differs.any() and certificate.verdict().startswith("Refuted")

    dump_svmlight_file(X, y, str(tmp_path / "train"), zero_based=False)
    libsvm("svm-train -e 1e-9 -g 0.5 train model")
    certificate = audit(tmp_path / "model", X, y)
    values = (
        ClassificationProblem(X, y, kernel=GaussianKernel(0.5))
        .solve(True)
        .decision_function(new_rows[:9])
    )
    lower, upper = (
        endpoints.ravel().tolist() for endpoints in certificate.decision_bounds(new_rows[:9])
    )
    assert all(map(is_between, lower, values.list(), upper))
    assert certificate.label_is_proved(new_rows).mean() > 0.9 and " of 150 proved" in repr(
        certificate
    )


def test_label_is_proved_rejects_regression():
    X, y = blobs(40)
    with pytest.raises(ValueError, match="regression has no labels"):
        RegressionProblem(X, y).solve().verify().label_is_proved(X)


def test_decision_bounds_reject_wrong_column_count():
    with pytest.raises(ValueError, match="fitted on 2"):
        ClassificationProblem(*blobs(40)).solve().verify().decision_bounds([[1, 2, 3]])


def test_decision_bounds_are_infinite_after_overflow():
    certificate = ClassificationProblem(*blobs(40)).solve().verify()
    assert certificate.decision_bounds([1.7e308, 1.7e308]) == (-np.inf, np.inf)


def test_decision_bounds_reject_symbolic_certificate():
    with pytest.raises(ValueError, match="with a symbol"):
        ClassificationProblem([[0], [2]], [-1, 1]).path().pieces()[0].verify().decision_bounds([1])


@pytest.fixture(scope="module")
def log_kernel_problem():
    s, t = SR.var("s t")
    kernel = SymbolicKernel(log(1 + s) * log(1 + t) + exp(-((s - t) ** 2)), [s], [t])
    return ClassificationProblem([[0], [1], [3], [4]], [0, 0, 1, 1], kernel=kernel)


def test_report_explains_unproved_labels_of_log_kernel(log_kernel_problem):
    report = " ".join(repr(log_kernel_problem.solve().verify()).split())
    assert "0 of 4 proved" in report and "cannot evaluate the kernel: it has no log" in report


@pytest.mark.parametrize("method", ["label_is_proved", "decision_bounds"])
def test_prediction_bounds_warn_about_log_kernel(log_kernel_problem, method):
    with pytest.warns(UserWarning, match="it has no log") as records:
        getattr(log_kernel_problem.solve().verify(), method)([[2]])
    assert records[0].filename == __file__


@pytest.mark.filterwarnings("error")
def test_exact_model_with_log_kernel_proves_its_predictions(log_kernel_problem):
    certificate = log_kernel_problem.solve(exact=True).verify()
    lower, upper = certificate.decision_bounds([[0.5], [5]])
    assert certificate.label_is_proved([[0.5], [5]]).all() and (upper - lower < 1e-9).all()
