"""Verification in float64 balls: fallback to exact arithmetic, reports and certificate files."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
from forgery import update_checksum
from sage.all import QQ, SR, cos, oo, pi, sqrt
from scipy.sparse import csr_matrix
from scipy.spatial.distance import cdist
from sklearn import svm

from sage_svm import (
    ClassificationProblem,
    EnclosingBallProblem,
    GaussianKernel,
    LaplacianKernel,
    LinearKernel,
    MaternKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SizeLimitError,
    SymbolicKernel,
    audit,
    blobs,
    checker,
    limits,
    moons,
)
from sage_svm.cli import main
from sage_svm.kernels.compiled_forms import EXPONENTIAL, SQUARED, CompiledForm
from sage_svm.verification import exact_subproblem
from sage_svm.verification.exact_gram import ExactTable

PROBLEM_BUILDERS = {
    "hinge": lambda X, y, **options: ClassificationProblem(
        X, y, class_weight="balanced", **options
    ),
    "squared hinge": lambda X, y, **options: ClassificationProblem(
        X, y, loss="squared_hinge", **options
    ),
    "least squares": lambda X, y, **options: ClassificationProblem(
        X, y, loss="least_squares", **options
    ),
    "nu": lambda X, y, **options: ClassificationProblem(X, y, nu=0.6, **options),
    "epsilon": lambda X, y, **options: RegressionProblem(X, y * 1.5, fit_bias=False, **options),
    "nu regression": lambda X, y, **options: RegressionProblem(
        X, y + np.arange(len(y)) % 7, nu=0.1, **options
    ),
    "huber": lambda X, y, **options: RegressionProblem(X, y * 1.5, loss="huber", **options),
    "one class": lambda X, y, **options: NoveltyProblem(X, 0.211, **options),
    "ball": lambda X, y, **options: EnclosingBallProblem(X, 0.211, **options),
}


@pytest.fixture
def exactly_converted_rows(monkeypatch):
    converted_rows, rows = set(), ExactTable.get_rows
    monkeypatch.setattr(
        ExactTable,
        "get_rows",
        lambda self, indices: converted_rows.update(indices.tolist()) or rows(self, indices),
    )
    return converted_rows


@pytest.mark.parametrize("container", [np.array, csr_matrix, np.float32])
@pytest.mark.parametrize(
    "kernel",
    [LinearKernel(), PolynomialKernel(2), GaussianKernel(), LaplacianKernel(0.3), MaternKernel()],
    ids=repr,
)
def test_every_formulation_is_proved_with_no_exact_row(kernel, container, exactly_converted_rows):
    X, y = blobs(600)
    for name, build in PROBLEM_BUILDERS.items():
        certificate = build(container(X + 2), y, kernel=kernel).solve().verify()
        assert certificate.relative_gap() < 1e-5 and not exactly_converted_rows, name
        assert repr(certificate).startswith("Proved optimal to a relative gap of")


def test_float_verification_ignores_exact_size_limits(monkeypatch):
    X, y = blobs(30_000)
    for limit in (limits.EXACT_KERNEL, limits.EXACT_ENTRIES):
        monkeypatch.setattr(limit, "most", 10)
    assert (
        ClassificationProblem(X, y, kernel=GaussianKernel()).solve().verify().relative_gap() < 1e-6
    )
    fitted = svm.SVC(tol=1e-6).fit(X[:3000], y[:3000])
    assert audit(fitted, X[:3000], y[:3000]).relative_gap() < 1e-5


def test_wide_bounds_are_recomputed_exactly_on_unscreened_rows(exactly_converted_rows):
    X, y = blobs(3000)
    X = ((np.array(X) + y[:, None]) * 100).round() + 1e14
    model = ClassificationProblem(X, y, 1e-4).solve()
    assert model.verify().relative_gap() < 1e-6
    assert set(model.support()) <= exactly_converted_rows and len(exactly_converted_rows) < 300


@pytest.mark.parametrize(
    "kernel", [LinearKernel(), GaussianKernel(0.5), PolynomialKernel(2)], ids=repr
)
def test_exact_solve_converts_only_unscreened_rows(kernel, exactly_converted_rows):
    X, y = blobs(3000)
    X = np.array(X) + y[:, None]
    model = ClassificationProblem(X, y, kernel=kernel).solve(exact=True)
    assert model.verify().is_optimal() and "accuracy" in repr(model)
    exactly_converted_rows -= set(model.support())
    assert len(exactly_converted_rows) < 200 and len(model.support()) < 200


@pytest.mark.parametrize("name", PROBLEM_BUILDERS)
@pytest.mark.parametrize("kernel", [LinearKernel(), GaussianKernel(0.5)], ids=repr)
def test_screening_preserves_exact_solution(name, kernel, monkeypatch):
    from sage_svm.models import build_model
    from sage_svm.verification.exact_solver import solve_exactly

    X, y = blobs(30, seed=3)
    problem, solutions = PROBLEM_BUILDERS[name](X + 2, y, kernel=kernel), []
    warm_start = problem.solve()._get_optima()[0].solution
    warm_start.z[::3] = 0  # an inaccurate start, which fixes variables that must move
    for max_operations in (0, 10**9):
        monkeypatch.setattr(exact_subproblem, "MAX_UNSCREENED_OPERATIONS", max_operations)
        (exact,) = exact_subproblem.get_exact_subproblems(problem._spec)
        model = build_model(problem._spec, [solve_exactly(exact, warm_start, 53)])
        assert model.verify().is_optimal()
        solutions.append([model.objective(), *model.bias_interval(), *model.decision_function(X)])
    assert all(a == b or (a - b).contains_zero() for a, b in zip(*solutions, strict=True))


def test_exactly_optimal_floats_are_proved_optimal():
    X, y = [[k] for k in range(-500, 501) if k], [k > 0 for k in range(-500, 501) if k]
    certificate = audit(svm.SVC(kernel="linear").fit(X, y), X, y)
    assert certificate.is_optimal() and certificate.bounds() == (QQ(1) / 2,) * 2


def test_kernel_without_float_enclosure_falls_back_to_arb():
    s, t = SR.var("s t")
    X, y = blobs(20)
    problem = ClassificationProblem(
        X[:, :1], y, kernel=SymbolicKernel(cos(s - t) + s * t, [s], [t])
    )
    assert problem.solve().verify().relative_gap() < 1e-6


def test_irrational_numbers_are_enclosed():
    X, y = [[k * pi, sqrt(k)] for k in range(8)], [0, 0, 1, 0, 1, 0, 1, 1]
    certificate = ClassificationProblem(X, y, sqrt(2), GaussianKernel(1 / pi)).solve().verify()
    assert certificate.relative_gap() < 1e-9 and certificate.label_is_proved(X).all()


def test_incorrect_compiled_kernel_is_detected():
    class IncorrectGaussianKernel(GaussianKernel):
        def compiled_form(self):
            return CompiledForm(SQUARED, EXPONENTIAL, 3 * float(self.gamma))

    model = ClassificationProblem(*moons(900), kernel=IncorrectGaussianKernel(1)).solve(
        solver="decomposition"
    )
    certificate = model.verify()
    assert certificate.relative_gap() > 0.1 and not certificate.verdict().startswith("Proved")


def test_large_definite_matrix_is_certified_up_to_cholesky_limit(monkeypatch):
    X = np.random.default_rng(0).normal(size=(1500, 12))
    y = X[:, 0] > 0
    X[:, 0] += 3 * y
    K = np.exp(-cdist(X, X[:1200], "sqeuclidean") / 30)
    problem = ClassificationProblem(K[:1200], y[:1200], 0.1, PrecomputedKernel())
    certificate = problem.solve().verify()
    assert certificate.relative_gap() < 1e-6 and "convexity" not in repr(certificate)
    assert certificate.label_is_proved(K[1200:]).mean() > 0.98
    exact = problem.solve(exact=True)
    lower, upper = certificate.decision_bounds(K[1200:1210])
    values = np.array(exact.decision_function(K[1200:1210]), float)
    assert exact.verify().is_optimal() and ((lower <= values) & (values <= upper)).all()
    monkeypatch.setattr(limits.CHOLESKY, "most", 1000)
    unproved = problem.with_options(C=0.2).solve().verify()
    assert unproved.gap() == oo and "Not proved" in repr(unproved) and "convexity" in repr(unproved)


@pytest.mark.parametrize("loss", ["hinge", "squared_hinge"])
def test_a_singular_matrix_has_bounds_that_allow_for_its_rounding(loss):
    X, y = blobs(500)
    X = np.rint(np.array(X) * 10)
    problem = ClassificationProblem(X @ X.T, y, 0.01, PrecomputedKernel(), loss=loss)
    exact, certificate = (
        ClassificationProblem(X, y, 0.01, loss=loss).solve(True),
        problem.solve().verify(),
    )
    lower, upper = certificate.bounds()
    assert lower <= exact.objective() <= upper < lower * (1 + 1e-6) and "eigenvalues" in repr(
        certificate
    )
    below, above = certificate.decision_bounds((X[:50] + 1) @ X.T)
    values = np.array(exact.decision_function(X[:50] + 1), float)
    assert ((below <= values) & (values <= above) & (above - below < 0.1)).all()
    with pytest.raises(SizeLimitError, match="singular Gram matrix"):
        problem.solve(exact=True)


def test_bounds_for_an_indefinite_matrix_hold_for_its_best_point():
    # The dual is 2a + a^2 on [0, 1]: convex, so the tangent at 0 alone would say at most 2.
    problem = ClassificationProblem([[1, 2], [2, 1]], [0, 1], kernel=PrecomputedKernel())
    lower, upper = problem.verify([0, 0]).bounds()
    assert lower == 0 and 3 <= upper < oo


def test_certificate_report_text():
    X, y = blobs(200)
    problem = ClassificationProblem(X, y, kernel=GaussianKernel(1))
    certificate, exact = problem.solve().verify(), problem.solve(exact=True)
    support, nonsupport = certificate.proved_support()
    assert support == exact.bounded_support() and sorted(nonsupport + exact.support()) == list(
        range(200)
    )
    typeset = re.sub(r"}[^{]*\\text{", "", certificate._latex_())  # its lines, joined again
    for text in (repr(certificate), certificate._repr_html_(), typeset):
        assert "200 of 200 proved to be the optimum" in text and "Violations" not in text
        assert f"{len(support)} rows proved to be, {len(nonsupport)} proved not to be" in text
    assert certificate.relative_gap() <= float(certificate.verdict().split()[-1]) < 1e-9
    assert repr(pickle.loads(pickle.dumps(certificate))) == repr(certificate)
    for incorrect in (problem.verify([0] * 200), audit(svm.SVC(tol=1.9).fit(X, y), X, y)):
        assert repr(incorrect).startswith("Refuted") and "Violations" in repr(incorrect)


def test_cli_prints_proved_label_count(capsys):
    assert main(["-C", "1", "--no-plot"]) == 0
    assert "; 30 of 30 test labels are proved to be the optimum's." in capsys.readouterr().out


@pytest.mark.parametrize("name", PROBLEM_BUILDERS)
@pytest.mark.parametrize(
    "kernel", [GaussianKernel(), LaplacianKernel(0.3), LinearKernel()], ids=repr
)
def test_checker_accepts_bounds_and_rejects_tighter_bounds(name, kernel, tmp_path):
    X, y = blobs(14, seed=1)
    problem, file = PROBLEM_BUILDERS[name](X + 2, y, kernel=kernel), tmp_path / "proof.json"
    for exact in (False, True):
        certificate = problem.solve(exact).verify()
        certificate.save(file)
        assert [tuple(map(QQ, pair)) for pair in checker.check_file(file)] == [certificate.bounds()]
        document, (lower, upper) = json.loads(file.read_text()), certificate.bounds()
        displacement = 2 * (upper - lower) + QQ(1) / 10**60
        for change in ({"lower": str(lower + displacement)}, {"upper": str(upper - displacement)}):
            file.write_text(
                json.dumps(update_checksum(document | {"parts": [document["parts"][0] | change]}))
            )
            with pytest.raises(checker.Refused, match="bound is"):
                checker.check_file(file)


def test_the_checker_counts_the_error_of_its_exponential():
    from fractions import Fraction

    from rounding_oracle import REFERENCE_BALLS

    rows = [[Fraction(k, 7)] for k in (0, 1, 5, 40, 10**30)]
    beta = [Fraction(c) for c in (3, -1, 0, 2, -4)]
    for kind, power in checker.DISTANCE_POWERS.items():
        values, errors = checker.multiply_gram({"kind": kind, "gamma": "2/3"}, rows, beta, 20)
        actual_errors = [
            abs(
                QQ(value)
                - sum(
                    QQ(c) * REFERENCE_BALLS(-(QQ(abs(x - z)) ** power) * 2 / 3).exp()
                    for c, (z,) in zip(beta, rows, strict=True)
                )
            )
            for value, (x,) in zip(values, rows, strict=True)
        ]
        assert all(
            actual_error < QQ(error) < 1e-17
            for actual_error, error in zip(actual_errors, errors, strict=True)
        )
        assert any(float(actual_error) > 1e-22 for actual_error in actual_errors)


def test_checker_accepts_version_1_gaussian_certificate():
    ((lower, upper),) = checker.check_file(Path(__file__).parents[1] / "stored" / "gaussian-1.json")
    model = ClassificationProblem([[0], [1], [3]], [0, 1, 0], 5, GaussianKernel(1)).solve(
        True, precision=400
    )
    assert QQ(lower) < model.objective() < QQ(upper) < QQ(lower) + QQ(1) / 10**30


def test_hard_tube_violated_by_rounding_is_not_refuted():
    from sage_svm.symbolic import Primal, dot, i, phi, y

    w, b = SR.var("w b")
    f = dot(w, phi(i)) + b
    tube = Primal(dot(w, w) / 2, [y(i) - f <= 0.1, f - y(i) <= 0.1], scalars=[b], vectors=[w])
    problem = tube.problem([[0], [1], [2]], [0, 1, 2.1], decision=f)
    assert not problem.solve().verify().verdict().startswith("Refuted")
    assert problem.solve(exact=True).verify().is_optimal()


@pytest.mark.parametrize("legacy", [False, "1.25", "1.13"])
def test_single_precision_is_read_the_same_under_any_print_options(legacy):
    rows = np.float32([[-1.5e15], [1.2345678], [-0.00012345678]])
    with np.printoptions(legacy=legacy):
        exact = ClassificationProblem([[0], [2]], [0, 1]).solve(exact=True)
        assert exact.decision_function(rows[:2]).list() == [-15 * 10**14 - 1, QQ(2345678) / 10**7]
        lower, upper = exact.verify().decision_bounds(rows)
    expected = np.array([-1.5e15, 1.2345678, -0.00012345678]) - 1
    assert (
        (lower <= expected)
        & (expected <= upper)
        & (upper - lower < 1e-14 * np.abs(expected) + 1e-14)
    ).all()


def test_the_verdict_does_not_depend_on_the_unit():
    X = np.arange(1.0, 21)[:, None]
    for unit in (1e-9, 1, 1e9):
        incorrect = RegressionProblem(X, -X[:, 0] * unit, C=1000 * unit, epsilon=0).solve()
        assert audit(incorrect, X, X[:, 0] * unit).verdict().startswith("Refuted")
        for zero_optimum_problem in (
            RegressionProblem(X, X[:, 0] * unit, epsilon=20 * unit),
            NoveltyProblem((X - 10.3) * unit, kernel=LinearKernel()),
        ):
            assert zero_optimum_problem.solve().verify().verdict().startswith("Proved optimal")


def test_extended_precision_model_has_small_gap():
    X, y = [[1e8 + k] for k in range(6)], [0, 0, 1, 0, 1, 1]
    assert (
        ClassificationProblem(X, y, 10, PolynomialKernel(3)).solve().verify().relative_gap() < 1e-9
    )


def test_the_largest_nu_is_proved_in_floats(exactly_converted_rows):
    X = np.random.default_rng(0).normal(size=(2000, 2))
    y = np.argsort(X[:, 0]).argsort() < 500
    for problem in (
        NoveltyProblem(X, 1),
        ClassificationProblem(X, y, nu=0.5, kernel=GaussianKernel()),
    ):
        certificate = problem.solve().verify()
        assert certificate.relative_gap() < 1e-6 and not exactly_converted_rows
        assert certificate.label_is_proved(X).mean() > 0.95


def test_bounds_enclose_midpoint_bias_without_free_multipliers(exactly_converted_rows):
    X, y = blobs(4000)
    model = ClassificationProblem(X, y, 1e-5, GaussianKernel(1)).solve()
    least, greatest = model.bias_interval()
    lower, upper = model.verify().decision_bounds([1e3, 1e3])
    assert greatest - least > 1 and upper - lower < 1e-5 and not exactly_converted_rows
    assert lower <= model.bias() <= upper


def test_gaussian_bounds_at_distant_row_enclose_bias():
    problem = ClassificationProblem([[0], [1], [2], [3]], [0, 1, 0, 1], 0.1, GaussianKernel(1))
    lower, upper = problem.solve().verify().decision_bounds([1e10])
    assert lower <= float(problem.solve(exact=True).bias()) <= upper < lower + 1e-6


def test_a_kernel_of_distances_is_proved_in_floats_far_from_the_origin(exactly_converted_rows):
    X, y = blobs(700)
    X = np.array(X) + 1e9
    problem = ClassificationProblem(X, y, kernel=GaussianKernel())
    certificate = problem.solve().verify()
    assert certificate.relative_gap() < 1e-5 and not exactly_converted_rows
    lower, upper = certificate.decision_bounds(X[:20] + 0.37)
    values = np.array(problem.solve(exact=True).decision_function(X[:20] + 0.37), float)
    assert ((lower < values) & (values < upper) & (upper - lower < 0.1)).all()


@pytest.mark.parametrize("name", ["hinge", "squared hinge", "nu regression", "one class"])
def test_the_checker_allows_for_a_rounded_gram_matrix(name, tmp_path):
    X, file = np.random.default_rng(0).normal(size=(12, 2)) + 1, tmp_path / "proof.json"
    certificate = (
        PROBLEM_BUILDERS[name](X @ X.T, (X[:, 0] > 1) * 1, kernel=PrecomputedKernel())
        .solve()
        .verify()
    )
    certificate.save(file)
    assert [tuple(map(QQ, pair)) for pair in checker.check_file(file)] == [certificate.bounds()]
    document = json.loads(file.read_text())
    (part,) = document["parts"]
    for change in (
        {"upper": part["lower"]},
        {"defects": ["1/" + "9" * 30] * 12},
        {"defects": ["99"] * 12},
    ):
        file.write_text(json.dumps(update_checksum(document | {"parts": [part | change]})))
        with pytest.raises(checker.Refused):
            checker.check_file(file)
