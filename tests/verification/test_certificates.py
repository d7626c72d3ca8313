"""Certificates refute incorrect points, and the checker rejects modified files."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from forgery import alter_field, iter_leaves, update_checksum
from sage.all import QQ, SR, assuming, oo, vector
from sklearn import svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    IndefiniteKernelError,
    NotSeparableError,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SigmoidKernel,
    SymbolicKernel,
    UndecidedTieError,
    audit,
    blobs,
    checker,
    moons,
)

LINE = [[0], [1], [2], [4]], [-1, 1, -1, 1]
HALF, C = QQ(1) / 2, SR.var("C")


def list_violations(certificate):
    return [tuple(violation[:3]) for violation in certificate.violations()]


HARD_MARGIN_PROBLEM = ClassificationProblem([[0], [2], [3]], [-1, 1, 1], C=oo)


@pytest.mark.parametrize(
    ("alpha", "bias", "expected"),
    [
        ([HALF, HALF, 0], None, []),
        ([HALF / 2, HALF / 2, 0], 0, [(0, "primal feasibility", 1)]),
        ([1, 1, 0], -1, [(1, "complementary slackness", 2)]),
    ],
)
def test_violations_are_listed_exactly(alpha, bias, expected):
    assert list_violations(HARD_MARGIN_PROBLEM.verify(alpha, bias)) == expected


@pytest.mark.parametrize(
    ("alpha", "expected"),
    [([1, HALF, 0], (None, "stationarity", HALF)), ([1, 2, -1], (2, "dual feasibility", 1))],
)
def test_violations_identify_infeasible_multipliers(alpha, expected):
    assert expected in list_violations(HARD_MARGIN_PROBLEM.verify(alpha, -1))


def test_error_below_float64_precision_is_not_optimal():
    alpha = HALF + QQ(1) / 10**40
    assert not HARD_MARGIN_PROBLEM.verify([alpha, alpha, 0]).is_optimal()


def test_bounds_hold_for_any_point():
    random = np.random.default_rng(0)
    X, y = blobs(12)
    for problem in (
        ClassificationProblem(X, y, 2),
        ClassificationProblem(X, y, nu=HALF, kernel=PolynomialKernel(2)),
        ClassificationProblem(X, y, loss="squared_hinge"),
        RegressionProblem(X, X[:, 0] ** 2, nu=HALF),
        NoveltyProblem(X),
    ):
        optimum = problem.solve(exact=True).objective()
        for _ in range(10):
            certificate = problem.verify(random.normal(size=12).round(1), round(random.normal(), 1))
            lower, upper = certificate.bounds()
            assert lower < optimum < upper and not certificate.is_optimal()


def test_optimality_with_symbolic_C_depends_on_domain():
    problem = ClassificationProblem([[0], [2]], [-1, 1], C)
    assert not problem.verify([C, C]).is_optimal()
    with assuming(C < HALF):
        assert problem.verify([C, C]).bounds()[0] == 2 * C - 2 * C**2
        assert not problem.verify([HALF, HALF]).is_optimal()
    with assuming(HALF + QQ(1) / 10**9 > C):
        assert not problem.verify([C, C], -2 * C).is_optimal()
    squared = problem.with_options(loss="squared_hinge")
    assert squared.verify([2 * C / (4 * C + 1)] * 2).is_optimal()
    assert not squared.verify([2 * C / (4 * C + 2)] * 2).is_optimal()


def test_undecided_tie_reports_its_row():
    # By symmetry the middle row is fitted exactly with a multiplier of exactly 0.
    problem = RegressionProblem([[-1], [0], [1]], [-1, 0, 1], 10, GaussianKernel(1), epsilon=0)
    with pytest.raises(UndecidedTieError, match=r"rows \[1\]") as error_info:
        problem.solve(exact=True)
    assert error_info.value.witness == [1]


@pytest.mark.parametrize("rows", [60, 900])
def test_inseparable_witness_lies_in_both_hulls(rows):
    X, y = blobs(rows)
    with pytest.raises(NotSeparableError) as error_info:
        ClassificationProblem(X, y, oo).solve()
    weights, points = (
        error_info.value.combination,
        [vector(QQ, [QQ(round(v * 100)) / 100 for v in r]) for r in X],
    )
    for label in (0, 1):
        members = np.flatnonzero(y == label)
        assert sum(weights[k] for k in members) == 1 and min(weights) >= 0
        assert sum(weights[k] * points[k] for k in members) == error_info.value.witness


@pytest.mark.parametrize("exact", [False, True])
def test_indefinite_kernel_error_has_witness(exact):
    for problem in (
        ClassificationProblem([[1, 2], [2, 1]], [0, 1], kernel=PrecomputedKernel()),
        ClassificationProblem([[0, 1], [1, 0]], [0, 1], kernel=PrecomputedKernel()),
        ClassificationProblem(*LINE, kernel=PolynomialKernel(2, 1, -1)),
        ClassificationProblem(*moons(40), kernel=SigmoidKernel(1, -1)),
    ):
        with pytest.raises(IndefiniteKernelError) as error_info:
            problem.solve(exact)
        assert error_info.value.witness * problem.gram_matrix() * error_info.value.witness < 0
        model = problem.solve(allow_indefinite=True)
        assert "stationary point" in repr(model) and not model.verify().is_optimal()


def test_large_indefinite_problem_is_rejected():
    X, y = moons(5000)
    with pytest.raises(IndefiniteKernelError) as error_info:
        ClassificationProblem(X, y, kernel=SigmoidKernel(1, -1)).solve()
    v = np.array(error_info.value.witness, float)
    support_rows = X[v != 0]
    assert v[v != 0] @ np.tanh(support_rows @ support_rows.T - 1) @ v[v != 0] < -1e-3


def test_indefiniteness_below_float64_precision_is_detected():
    near = 1 + QQ(1) / 10**30
    problem = ClassificationProblem([[1, near], [near, 1]], [0, 1], kernel=PrecomputedKernel())
    assert not problem.verify([1, 1]).violations() and not problem.verify([1, 1]).is_optimal()
    with pytest.raises(IndefiniteKernelError):
        problem.solve(exact=True)


def test_a_rounded_gram_matrix_has_a_proved_gap():
    X, y = blobs(30)
    model = ClassificationProblem(X @ X.T / 3, y, kernel=PrecomputedKernel()).solve()
    assert 0 < model.verify().gap() < 1e-8


@pytest.mark.parametrize(
    "estimator",
    [
        svm.SVC(C=3, tol=1e-9, class_weight="balanced"),
        svm.SVC(kernel="poly", coef0=1, gamma="auto", tol=1e-9),
        svm.NuSVC(nu=0.4, tol=1e-9),
        svm.SVR(tol=1e-9),
        svm.NuSVR(C=2, tol=1e-9),
        svm.OneClassSVM(tol=1e-9),
        make_pipeline(StandardScaler(), svm.SVC(kernel="linear", tol=1e-9)),
    ],
    ids=repr,
)
@pytest.mark.parametrize("classes", [2, 3])
def test_audit_bounds_a_good_model_tightly(estimator, classes):
    X, y = blobs(45, classes)
    lower, upper = audit(estimator.fit(X, y), X, y).bounds()
    assert 0 <= upper - lower < 1e-3 * abs(lower)
    with pytest.raises(ValueError, match="not the model's data"):
        audit(estimator, X + 1, y)


def test_audit_detects_inaccurate_fit_far_from_origin():
    X, y = [[10000.0], [10001.0]], [-1, 1]
    certificate = audit(svm.SVC(kernel="linear", C=10).fit(X, y), X, y)
    lower, upper = certificate.bounds()
    assert lower < 2 < upper and upper - lower > 1 and certificate.violations()


def test_audit_with_a_row_of_weight_zero():
    X, y, weights = [[9.0], [0.0], [2.0]], [1, -1, 1], [0, 1, 1]
    fitted = svm.SVC(kernel="linear").fit(X, y, weights)
    assert audit(fitted, X, y, sample_weight=weights).is_optimal()


PROBLEMS = {
    "hinge": lambda: ClassificationProblem([[1], [2], [3], [5]], LINE[1]),
    "squared": lambda: ClassificationProblem(
        [[1], [2]], [0, 1], kernel=PolynomialKernel(2), loss="squared_hinge"
    ),
    "nu": lambda: RegressionProblem([[1], [2], [4]], [0, 3, 1], nu=QQ(9) / 10),
    "symbolic": lambda: NoveltyProblem(
        [[1], [2]], QQ(3) / 4, SymbolicKernel(lambda u, v: 1 / (1 + (u[0] + v[0])), 1)
    ),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_altering_any_field_is_refused(name, tmp_path):
    file = tmp_path / "proof.json"
    PROBLEMS[name]().solve(exact=True).verify().save(file)
    ((lower, upper),) = checker.check_file(file)
    assert lower == upper
    document = json.loads(file.read_text())
    for path, value in iter_leaves(document):
        forged = alter_field(document, path, value)
        # With a valid checksum, the bounds check must reject it. Some fields are no part of
        # the proof, and some changes of a loss leave another problem with the same optimum.
        is_unconstrained = path[-1] in ("sha256", "features", "description")
        if "constraints" in path:
            is_unconstrained = (
                path[-1] in ("least", "most") or document["parts"][0]["multipliers"][path[4]] == "0"
            )
        for version in [forged] if is_unconstrained else [forged, update_checksum(forged)]:
            file.write_text(json.dumps(version))
            with pytest.raises(checker.Refused):
                checker.check_file(file)
                print("accepted", path)


def test_the_checker_refuses_an_indefinite_kernel(tmp_path):
    file = tmp_path / "proof.json"
    problem = ClassificationProblem(
        [[1, 0, 0], [0, 1, 0], [0, 0, 9]], [0, 1, 1], kernel=PrecomputedKernel()
    )
    problem.verify([1, 1, 0]).save(file)
    document = json.loads(file.read_text())
    document["parts"][0]["problem"]["X"][2][2] = "-9"
    file.write_text(json.dumps(update_checksum(document)))
    with pytest.raises(checker.Refused, match="semidefinite"):
        checker.check_file(file)


def test_checker_names_unimplemented_rational_kernel(tmp_path):
    class UnlistedKernel(PolynomialKernel):
        pass

    UnlistedKernel.name, file = "unlisted", tmp_path / "proof.json"
    kernel = UnlistedKernel(2)
    ClassificationProblem(*LINE, kernel=kernel).solve(exact=True).verify().save(file)
    assert kernel.is_rational
    with pytest.raises(checker.Refused, match="does not implement kernels of kind 'unlisted'"):
        checker.check_file(file)


def test_checker_needs_only_standard_library(tmp_path):
    source = Path(checker.__file__).read_text()
    imports = [
        n for n in ast.walk(ast.parse(source)) if isinstance(n, (ast.Import, ast.ImportFrom))
    ]
    modules = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert {name.partition(".")[0] for name in modules} <= sys.stdlib_module_names
    (tmp_path / "check.py").write_text(source)
    ClassificationProblem(*blobs(15, 3)).solve(exact=True).verify().save(tmp_path / "proof.json")
    command = [sys.executable, "-I", "-S", "check.py", "proof.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.count("optimal, with value") == 3
