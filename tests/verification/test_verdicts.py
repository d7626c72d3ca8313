"""A verdict is about the function that was given, on the numbers that were given."""

import ctypes
import ctypes.util
import json
import platform
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
from forgery import update_checksum
from sage.all import AA, QQ, RBF, SR, ZZ, oo, sqrt
from scipy.sparse import csr_matrix
from sklearn import svm
from verdict_oracle import count_verdicts

from sage_svm import (
    ClassificationProblem,
    Dataset,
    EnclosingBallProblem,
    GaussianKernel,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SigmoidKernel,
    audit,
    blobs,
    checker,
    estimators,
    moons,
    read_data,
)
from sage_svm.symbolic import Primal, Sum, dot, family, i, phi

HALF_BY_CANCELLATION = 10**8 * (sqrt(ZZ(10) ** 16 + 1) - 10**8)  # float() makes this 0


@pytest.mark.parametrize("first_seed", [0, 2500])
def test_verdicts_agree_with_independent_objective(first_seed, request):
    count = 2500 if request.config.getoption("--long") else 200
    counts = count_verdicts(range(first_seed, first_seed + count))
    print(*sorted(counts.items(), key=str), sep="\n")
    kinds = [key[1] for key in counts.elements() if key]
    assert kinds.count("refuted") > count / 3
    assert kinds.count("proved to a relative gap") > count / 4
    assert kinds.count("not proved") < count / 50
    assert "not proved, though 10% off" not in kinds


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_audit_refutes_multiple_of_optimum():
    X, y = [[1], [2], [3], [4]], [1, 2, 3, 40]
    fitted = svm.LinearSVR(C=100.0, fit_intercept=False, max_iter=1, random_state=2).fit(X, y)
    certificate = audit(fitted, X, y)
    assert certificate.verdict().startswith("Refuted")
    assert [*map(float, certificate.bounds())] == pytest.approx([3600.5, 5450])
    assert "the optimum is at most 3600.5" in " ".join(repr(certificate).split())


@pytest.mark.parametrize("offset", [0, 10**6, 10**9])
def test_audit_refutes_wrong_labels_far_from_origin(offset):
    X = [[offset + k] for k in (0, 1, 4, 5)]
    model = ClassificationProblem(X, [0, 0, 1, 1], nu=0.5).solve()
    assert audit(model, X, [1, 1, 0, 0]).verdict().startswith("Refuted")
    assert audit(model, X, [0, 0, 1, 1]).verdict().startswith("Proved optimal")


def test_audit_refutes_one_wrong_function_among_many():
    X, y = blobs(200)
    X, y = np.vstack([X, [[99, 99], [98, 99]]]), np.append(y, [2, 2])
    fitted = estimators.SVC(kernel="linear", tol=1e-9).fit(X, y)
    fitted._weights[:, 2] *= 2  # the pair of classes 1 and 2, whose objective is tiny
    fitted.intercept_[2] *= 2
    certificate = audit(fitted, X, y)
    assert certificate.relative_gap() < 0.001 and certificate.verdict().startswith("Refuted")


def test_audit_proves_optimal_function_with_poor_multipliers():
    X, y = [[0.0, 0], [1, 1], [0, 1], [1, 0]], [0, 0, 1, 1]  # w = 0
    fitted = svm.SVC(kernel="linear").fit(X, y)
    fitted.dual_coef_, fitted._dual_coef_ = fitted.dual_coef_ / 2, fitted._dual_coef_ / 2
    assert audit(fitted, X, y).verdict().startswith("Proved optimal")


@pytest.mark.parametrize("C", [1e4, 1e9, 1e15, oo])
@pytest.mark.parametrize("row_count", [40, 1500])
def test_separating_model_satisfies_its_margins(C, row_count):
    X, y = moons(row_count)
    X = np.array(X) + np.outer(y, [0, -1.0])
    model = ClassificationProblem(X, y, C, GaussianKernel(1)).solve()
    certificate = model.verify()
    assert certificate.relative_gap() < 1e-4 and "violated" not in certificate.verdict()
    margins = model.decision_function(X).numpy() * (2 * y - 1)
    assert np.abs(margins[model.support()] - 1).max() < 1e-6


def test_verdict_states_violation_of_hard_constraint():
    X, y = [[0.0], [3.0]], [0, 1]
    fitted = svm.SVC(kernel="linear", C=np.inf).fit(X, y)
    fitted.intercept_ = fitted.intercept_ + 1e-6
    fitted._intercept_ = -fitted.intercept_
    verdict = audit(fitted, X, y).verdict()
    assert "with constraints violated by at most" in verdict
    assert 1e-6 <= float(verdict.split()[-1]) < 1.2e-6


def save_single_precision(directory, suffix, X):
    if suffix == "frame":
        frame = pd.DataFrame(X, columns=["a", "b"]).assign(c="k").astype({"c": "category"})
        return Dataset(frame, [0, 1]).X
    if suffix == "imputed":
        return Dataset(X, [0, 1], missing="impute").X
    np.save(directory / "X.npy", X)
    return read_data(directory / "X.npy", label=False).X


@pytest.mark.parametrize("source", ["npy", "frame", "imputed"])
def test_float32_rows_mean_their_decimals_in_bounds(source, tmp_path):
    X = save_single_precision(tmp_path, source, np.float32([[1000.1, 0], [1000.3, 0]]))
    problem = ClassificationProblem(X, [0, 1], 1000)
    lower, upper = problem.solve().verify().bounds()
    assert lower <= problem.solve(exact=True).objective() == 50 <= upper


def test_float32_targets_in_file_mean_their_decimals_in_bounds(tmp_path):
    np.savez(tmp_path / "d.npz", X=[[0.0], [1.0]], y=np.float32([1000.1, 1000.3]))
    problem = RegressionProblem(*read_data(tmp_path / "d.npz"), C=1000, epsilon=0)
    lower, upper = problem.solve().verify().bounds()
    assert lower <= problem.solve(exact=True).objective() == QQ(1) / 50 <= upper


def test_polynomial_kernel_encloses_cancelling_coef0():
    kernel = PolynomialKernel(2, 1, HALF_BY_CANCELLATION)
    certificate = (
        ClassificationProblem([[1], [2]] * 251, [0, 1] * 251, 100, kernel).solve().verify()
    )
    lower, upper = certificate.bounds()
    assert 0.1999 < lower <= 2 / (9 + 2 * AA(HALF_BY_CANCELLATION)) <= upper < 0.2001


def test_sigmoid_kernel_encloses_cancelling_coef0():
    X, y = [[1, 0], [0, 1]] * 251, [0, 1] * 251
    bounds = [
        ClassificationProblem(X, y, 100, SigmoidKernel(1, coef0)).solve().verify().bounds()
        for coef0 in (HALF_BY_CANCELLATION, 0.5)
    ]
    assert [*map(float, bounds[0])] == pytest.approx([*map(float, bounds[1])], rel=1e-4)


def test_cancelling_formulas_are_converted_accurately():
    half = HALF_BY_CANCELLATION
    model = ClassificationProblem(
        [[0], [half]], [0, 1], C=half, kernel=GaussianKernel(half)
    ).solve()
    expected = ClassificationProblem([[0], [0.5]], [0, 1], 0.5, GaussianKernel(0.5)).solve()
    assert model.decision_function([half]) == expected.decision_function([0.5])


def test_decision_bounds_of_sparse_row_count_every_column():
    X = np.repeat([[1.1], [50.0]], 251, axis=0) * np.ones(40_000)
    kernel = GaussianKernel(QQ(1) / 48400)
    problem = ClassificationProblem(X, [1] * 251 + [0] * 251, QQ(1) / 1000, kernel, fit_bias=False)
    lower, upper = problem.solve().verify().decision_bounds(csr_matrix((1, 40_000)))
    assert RBF(lower[0]) < RBF(QQ(251) / 1000) * RBF(-1).exp() < RBF(upper[0])


@pytest.mark.parametrize("module", [svm, estimators])
@pytest.mark.parametrize("name", ["SVR", "LinearSVR"])
def test_audit_takes_float32_at_its_binary_value(module, name):
    X, y, weights = [[0.0], [1.0], [2.0]], np.float32([0.1, 1000.3, 0.7]), np.float32([0.1, 0.3, 1])
    options = {"kernel": "linear"} if name == "SVR" else {"fit_intercept": False}
    C = np.float32(0.7)
    fitted = getattr(module, name)(C=C, epsilon=0.0, tol=1e-10, **options).fit(X, y, weights)
    lower, upper = audit(fitted, X, y, sample_weight=weights).bounds()
    expected = RegressionProblem(
        X,
        y.astype(float),
        float(C),
        epsilon=0,
        sample_weight=weights.astype(float),
        fit_bias=name == "SVR",
    )
    assert lower <= expected.solve(exact=True).objective() <= upper < lower * (1 + 1e-9)


def test_model_with_other_decision_values_is_not_called_optimal():
    X, y = blobs(60)
    fitted = svm.SVC(tol=1e-9).fit(X, y)
    assert audit(fitted, X, y).verdict().startswith("Proved optimal")
    fitted._intercept_ = fitted._intercept_ + 5e-4
    assert audit(fitted, X, y).verdict().startswith("Not proved")


def test_stationary_point_of_indefinite_kernel_is_not_called_optimal():
    problem = ClassificationProblem([[2, 3], [3, 2]], [0, 1], kernel=PrecomputedKernel())
    assert problem.solve(allow_indefinite=True).verify().verdict().startswith("Not proved")


def test_checker_marks_violated_conditions_as_unchecked(tmp_path):
    path = tmp_path / "proof.json"
    ClassificationProblem([[0], [3]], [0, 1]).solve(exact=True).verify().save(path)
    document = json.loads(path.read_text())
    document["parts"][0] |= {"violated": ["dual feasibility"], "optimal": False}
    path.write_text(json.dumps(update_checksum(document)))
    output = subprocess.check_output([sys.executable, checker.__file__, path], text=True)
    assert "unchecked: the file says" in output


@contextmanager
def round_upward():
    modes = {"x86_64": 0x800, "aarch64": 0x400000, "arm64": 0x400000}
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    assert libm.fesetround(modes[platform.machine()]) == 0
    try:
        yield
    finally:
        libm.fesetround(0)


def test_prediction_bounds_are_refused_under_directed_rounding():
    X, y = blobs(30)
    certificate = ClassificationProblem(X, y).solve().verify()
    expected = certificate.decision_bounds(X)
    with round_upward():
        for call in (certificate.decision_bounds, certificate.label_is_proved):
            with pytest.raises(FloatingPointError, match="round to nearest"):
                call(X)
        assert "training labels" not in repr(certificate)
    assert np.array_equal(certificate.decision_bounds(X), expected)


@pytest.mark.parametrize("offset", [0, 1e3, 1e7])
def test_audit_refutes_violated_hard_constraints_far_from_origin(offset):
    X, y = np.arange(4.0)[:, None], np.arange(4.0) + offset
    assert audit(RegressionProblem(X, y, C=oo).solve(), X, y + 5).verdict().startswith("Refuted")
    rows = np.array(blobs(30).X) + offset
    assert audit(EnclosingBallProblem(rows).solve(), rows + 5).verdict().startswith("Refuted")


def test_constant_in_objective_does_not_change_verdict():
    w, b = SR.var("w b")
    xi, f = family("xi")(i), dot(w, phi(i)) + b
    constraints = [family("y")(i) * f >= 1 - xi, xi >= 0]
    primal = Primal(dot(w, w) / 2 + Sum(xi) + 10**6, constraints, [b, xi], [w])
    X, y = blobs(30)
    model = primal.problem(X, y, decision=f).solve()
    assert audit(model, X, 1 - y).verdict().startswith("Refuted")
    assert model.verify().verdict().startswith("Proved optimal")
