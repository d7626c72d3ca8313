"""Soundness of certificates, witnesses and formatted values on edge-case input."""

import copy
import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from forgery import update_checksum
from gmpy2 import mpq
from sage.all import QQ, RBF, RR, SR, RealBallField, assuming, latex, oo
from sklearn import svm
from sklearn.datasets import dump_svmlight_file, load_wine
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    IndefiniteKernelError,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SymbolicKernel,
    audit,
    blobs,
    checker,
    estimators,
)
from sage_svm.utils.formatting import format_value
from sage_svm.verification.exact_solver import enclose_partition
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.primal_dual import PrimalDualPoint
from sage_svm.verification.result import verify_exactly, verify_in_floats

HALF, C = QQ(1) / 2, SR.var("C")
IMBALANCED_SAMPLES = [[k] for k in range(12)], [-1] * 5 + [1] * 7


def compute_relative_gap(certificate):
    return float(certificate.gap()) / abs(float(certificate.bounds()[0]))


def test_nu_one_ulp_above_maximum_is_rejected():
    with pytest.raises(ValueError, match="largest feasible nu is 5/6"):
        ClassificationProblem(*IMBALANCED_SAMPLES, nu=0.8333333333333334, kernel=GaussianKernel(1))


def test_maximum_feasible_nu_is_certified():
    for nu in (0.8333333333333333, QQ(5) / 6):
        problem = ClassificationProblem(*IMBALANCED_SAMPLES, nu=nu, kernel=GaussianKernel(1))
        certificate = problem.solve(exact=True).verify()
        assert certificate.is_optimal() and 0 <= certificate.gap() < 1e-30


def test_infeasible_dual_gives_no_lower_bound():
    spec = ClassificationProblem(*IMBALANCED_SAMPLES, nu=HALF, kernel=GaussianKernel(1))._spec
    infeasible_formulation = spec.formulation.replace_unchecked(nu=mpq("0.8333333333333334"))
    spec = replace(spec, formulation=infeasible_formulation)
    (subproblem,) = get_exact_subproblems(spec)
    qp = subproblem.qp
    point = PrimalDualPoint.from_variables(qp, qp.find_feasible_point())
    assert (
        verify_exactly(subproblem, point).lower == verify_in_floats(spec, 0, point).lower == -np.inf
    )
    assert len(enclose_partition(qp, subproblem.gram, qp.find_feasible_point()).undecided_variables)


def train_libsvm_model(libsvm, directory, options, X, y):
    dump_svmlight_file(np.array(X, float), y, str(directory / "train"), zero_based=False)
    libsvm(f"svm-train -e 1e-9 {options} train model")
    return directory / "model"


def test_audit_uses_rounded_support_vectors_of_file(libsvm, tmp_path):
    X, y = [[1700000001], [1700000003]], [-1, 1]
    certificate = audit(train_libsvm_model(libsvm, tmp_path, "-t 2 -g 1", X, y), X, y)
    assert not certificate.is_optimal() and certificate.gap() > 0.9  # the decision function is 0


def test_audit_of_rounded_libsvm_file_gives_valid_certificate(libsvm, tmp_path):
    X, y = np.random.default_rng(0).normal(size=(20, 2)), np.arange(20) % 2
    certificate = audit(train_libsvm_model(libsvm, tmp_path, "-t 0", X, y), X, y)
    assert 0 < compute_relative_gap(certificate) < 1e-5
    certificate.save(tmp_path / "proof.json")
    assert tuple(map(QQ, checker.check_file(tmp_path / "proof.json")[0])) == certificate.bounds()


def test_audit_rejects_negated_nu_model(tmp_path):
    X, y, file = [[-1], [1]], [-1, 1], tmp_path / "m"
    ClassificationProblem(X, y, nu=HALF).solve(exact=True).save(file, format="libsvm")
    assert audit(file, X, y, nu=HALF).is_optimal()
    header, vectors = file.read_text().split("SV\n")
    negated_lines = [f"{-float(c)} {v}\n" for c, v in map(str.split, vectors.splitlines())]
    file.write_text(f"{header}SV\n{''.join(negated_lines)}")
    assert not audit(file, X, y, nu=HALF).is_optimal()


def test_audit_rejects_zero_gamma():
    X, y = [[0.0], [1.0]], [-1, 1]
    with pytest.raises(ValueError, match="gamma must be greater than 0"):
        audit(svm.SVC(gamma=0.0).fit(X, y), X, y)


def test_audit_compares_decision_values_with_zero_sample_weight():
    rows = np.array([[9.0], [0.0], [2.0]])
    gram, labels, weights = rows @ rows.T, [1, -1, 1], [0, 1, 1]
    sklearn_estimator, sage_estimator = (
        m.SVC(kernel="precomputed").fit(gram, labels, weights) for m in (svm, estimators)
    )
    matches_optimum = np.allclose(sklearn_estimator.decision_function(gram), [8, -1, 1])
    assert (
        audit(sklearn_estimator, gram, labels, sample_weight=weights).is_optimal()
        == matches_optimum
    )
    assert audit(sage_estimator, gram, labels, sample_weight=weights).is_optimal()


def test_audit_detects_kernel_changed_after_fit():
    X, y = [[-0.25], [0.25]], [-1, 1]
    fitted = estimators.SVC(gamma=1).fit(X, y)
    expected_values = fitted.decision_function(X)
    certificate = audit(fitted.set_params(kernel="linear"), X, y)
    assert not certificate.is_optimal() and certificate.gap() == oo
    assert "own decision value" in repr(certificate)
    assert fitted.to_sage(X, y).decision_function(X).numpy() == pytest.approx(expected_values)


def test_audit_detects_overridden_decision_function():
    X, y = [[-0.25], [0.25]], [-1, 1]

    class ShiftedSVC(svm.SVC):
        def decision_function(self, X):
            return super().decision_function(X) + 1e-6

    assert audit(svm.SVC(kernel="linear").fit(X, y), X, y).is_optimal()
    assert not audit(ShiftedSVC(kernel="linear").fit(X, y), X, y).is_optimal()


@pytest.mark.parametrize("scale", [None, "standard"])
def test_audit_of_model_file_uses_given_data(scale, tmp_path):
    X, y, file = np.array([[0.0], [2], [3], [7]]), np.array([0, 1, 1, 2]), tmp_path / "m"
    ClassificationProblem(X, y, 100, scale=scale).solve(exact=True).save(file)
    assert audit(file, X, y).is_optimal()
    assert compute_relative_gap(audit(file, X[::-1], y[::-1])) < 1e-9
    assert audit(file, [*X, [1.9]], [*y, 0]).gap() > 1
    assert not audit(file, X, y, sample_weight=[1e-3] * 4).is_optimal()
    assert audit(file, X + 1, y).gap() > 1 and audit(file, X, y[::-1]).gap() > 1
    with pytest.raises(ValueError, match="not the model's data"):
        audit(file, X, y + 1)


@pytest.mark.parametrize("scale", [None, "standard"])
def test_audit_of_regression_model_uses_given_targets(scale):
    X, y = np.array([[0.0], [2], [3], [7]]), np.array([0, 1, 1, 2])
    model = RegressionProblem(X, y, scale=scale).solve(exact=True)
    assert audit(model, X, y).is_optimal() and audit(model, X, -y).gap() > 1


@pytest.mark.parametrize("module", [svm, estimators], ids=["sklearn", "sage_svm"])
def test_audit_rejects_mismatched_labels(module):
    X = [[0.0], [2.0]]
    with pytest.raises(ValueError, match="not the model's data"):
        audit(module.SVC(kernel="linear").fit(X, [0, 1]), X, [-1, 0])


def test_audit_rejects_overridden_predict():
    X = [[0.0], [2.0]]

    class InvertedSVC(svm.SVC):
        def predict(self, X):
            return 1 - super().predict(X)

    with pytest.raises(ValueError, match="labels are not those"):
        audit(InvertedSVC(kernel="linear").fit(X, [0, 1]), X, [0, 1])


def test_audit_gap_is_small_for_float32_rows():
    X, y = blobs(60)
    X = np.array(X + 1e4, np.float32)
    for module in (svm, estimators):
        assert compute_relative_gap(audit(module.SVC(tol=1e-6).fit(X, y), X, y)) < 1e-5


@pytest.fixture
def imbalanced_data():
    X, y = blobs(60)
    return np.array(X[:-11]), y[:-11]


def test_audit_gap_is_small_with_class_and_sample_weights(imbalanced_data):
    X, y = imbalanced_data
    weights = 1.0 + 3 * y
    fitted = svm.SVC(class_weight="balanced", tol=1e-9).fit(X, y, weights)
    assert compute_relative_gap(audit(fitted, X, y, sample_weight=weights)) < 1e-5


def test_audit_reports_that_nu_svc_ignores_class_weight(imbalanced_data):
    X, y = imbalanced_data
    certificate = audit(svm.NuSVC(class_weight={0: 3}, tol=1e-9).fit(X, y), X, y)
    assert compute_relative_gap(certificate) < 1e-5 and "ignores class_weight" in repr(certificate)


def test_audit_gap_is_small_with_large_feature_offset(imbalanced_data):
    X, y = imbalanced_data
    X = X + 1e6
    fitted = estimators.SVC(kernel="linear", C=1e4, tol=1e-8).fit(X, y)
    assert compute_relative_gap(audit(fitted, X, y)) < 1e-5


def test_audit_gap_is_small_for_pipeline():
    X, y = (array[::2] for array in load_wine(return_X_y=True))
    pipeline = make_pipeline(StandardScaler(), PCA(2), svm.SVC(tol=1e-9)).fit(X, y)
    assert compute_relative_gap(audit(pipeline, X, y)) < 1e-5


def test_audit_gap_is_small_for_libsvm_svr_with_duplicate_rows(libsvm, tmp_path):
    X, y = [[0], [0], [2], [2]], [1, 0, 3, 4]
    file = train_libsvm_model(libsvm, tmp_path, "-s 3 -t 0 -p 0.1", X, y)
    assert compute_relative_gap(audit(file, X, y, epsilon=0.1, C=1)) < 1e-6


def test_audit_gap_is_small_for_libsvm_nu_svr(libsvm, tmp_path):
    X, y = [[0], [1], [2]], [0, 1, 0]
    file = train_libsvm_model(libsvm, tmp_path, "-s 4 -t 0 -n 0.5 -c 100", X, y)
    assert compute_relative_gap(audit(file, X, y, nu=0.5)) < 1e-6


def test_smo_does_not_report_saddle_point_as_optimal():
    saddle = ClassificationProblem(
        [[1, 2, 0], [2, 1, 0], [0, 0, 1]], [1, 1, -1], 10, PrecomputedKernel()
    ).smo([QQ(2) / 5, QQ(2) / 5, QQ(4) / 5])
    assert not saddle.is_optimal() and "saddle" in repr(saddle) and "optimum" not in repr(saddle)


def test_smo_step_corrects_suboptimal_platt_bias():
    problem = ClassificationProblem([(0, 2), (0, 3), (0, 1), (4, 1)], [-1, -1, 1, 1])
    smo = problem.smo()
    step = smo.step(0, 2)
    assert (step.platt_bias, step.bias, smo.bias()) == (QQ(3) / 2, 2, 2) and "moved" in repr(step)
    assert smo.is_optimal() and problem.verify(smo.multipliers(), smo.bias()).is_optimal()
    assert not problem.smo(smo.multipliers(), QQ(3) / 2).is_optimal()


def write_forged_certificate(directory, problem, update_part):
    file = directory / "proof.json"
    problem.solve(exact=True).verify().save(file)
    document = json.loads(file.read_text())
    update_part(document["parts"][0])
    file.write_text(json.dumps(update_checksum(document)))
    return file


def test_checker_requires_convexity_for_lower_bound(tmp_path):
    def update_part(part):
        part["problem"]["X"] = [["-100", "0"], ["0", "-100"]]
        part.update(primal=None, upper=None, optimal=False, lower="102")

    problem = ClassificationProblem([[1, 0], [0, 1]], [0, 1], kernel=PrecomputedKernel())
    with pytest.raises(checker.Refused, match="semidefinite"):
        checker.check_file(write_forged_certificate(tmp_path, problem, update_part))


@pytest.mark.parametrize("degree", [1.9, 1.0, True, "19/10", " 1", 0, 999999999, "999999999"])
def test_checker_rejects_invalid_degree(degree, tmp_path):
    problem = ClassificationProblem([[2], [3]], [0, 1], kernel=PolynomialKernel(1))
    file = write_forged_certificate(
        tmp_path, problem, lambda part: part["problem"]["kernel"].update(degree=degree)
    )
    with pytest.raises(checker.Refused, match=r"degree must be|not a fraction"):
        checker.check_file(file)


def test_checker_rejects_invalid_kernel_tree(tmp_path):
    problem = ClassificationProblem(
        [[2], [3]], [0, 1], kernel=SymbolicKernel(lambda x, y: x * y, 1)
    )
    nested_sum = nested_power = ["mul", ["x", 0], ["y", 0]]
    for _ in range(300):
        nested_sum = ["add", nested_sum]
    for _ in range(4):
        nested_power = ["pow", nested_power, "1000"]
    for tree, message in (
        (nested_sum, "nested more than 100"),
        (nested_power, "more than 1000"),
        (["x", -1], "no such"),
    ):
        file = write_forged_certificate(
            tmp_path,
            problem,
            lambda part, t=tree: part["problem"]["kernel"].update(tree=copy.deepcopy(t)),
        )
        with pytest.raises(checker.Refused, match=message):
            checker.check_file(file)


def test_checker_rejects_deeply_nested_json(tmp_path):
    file = tmp_path / "proof.json"
    file.write_text("[" * 100_000)
    with pytest.raises(checker.Refused, match="nested too deeply"):
        checker.check_file(file)


def test_symbolic_C_must_be_positive():
    t = SR.var("t")
    problem = ClassificationProblem([[0], [2]], [-1, 1], loss="squared_hinge")
    with assuming(t > 1):
        for penalty in (-t, t - 2, (t - 2) ** 2):
            with pytest.raises(ValueError, match="is not positive"):
                problem.with_options(C=penalty).verify([2 * penalty / (4 * penalty + 1)] * 2)
        penalty = t - HALF
        assert (
            problem.with_options(C=penalty)
            .verify([2 * penalty / (4 * penalty + 1)] * 2)
            .is_optimal()
        )


def test_float_in_symbolic_expression_is_parsed_as_decimal():
    problem = ClassificationProblem([[0], [2]], [-1, 1], C / 3)
    with assuming(C < 1):
        assert problem.verify([C / 3] * 2).is_optimal()
        assert not problem.verify([RR(0.3333333333333333) * C] * 2).is_optimal()
        assert problem.with_options(C=C / 10).verify([RR(0.1) * C] * 2).is_optimal()
    with assuming(RR(0.3333333333333333) <= C):
        assert not problem.with_options(C=3 * C / 2).verify([HALF] * 2).is_optimal()


def test_large_gram_entry_does_not_mask_asymmetry():
    with pytest.raises(ValueError, match=r"symmetric, but entries \(1, 2\)"):
        ClassificationProblem(
            [[10**9, 0, 0], [0, 1, 400], [0, -400, 1]], [0, 1, 0], 1, PrecomputedKernel()
        )


def test_large_gram_entry_does_not_mask_indefiniteness():
    problem = ClassificationProblem(
        [[10**9, 0, 0], [0, 1, 400], [0, 400, 1]], [0, 1, 0], 1, PrecomputedKernel()
    )
    with pytest.raises(IndefiniteKernelError) as error_info:
        problem.solve()
    assert error_info.value.witness * problem.gram_matrix() * error_info.value.witness < 0


def test_saved_optimality_flag_matches_certificate(tmp_path):
    problem, file = ClassificationProblem([[0], [2]], [-1, 1], C=oo), tmp_path / "proof.json"
    for alpha, optimal in (([3, HALF], False), ([HALF, HALF], True), ([1, 1], False)):
        certificate = problem.verify(alpha)
        certificate.save(file)
        assert (
            certificate.is_optimal()
            is json.loads(file.read_text())["parts"][0]["optimal"]
            is optimal
        )
        output = subprocess.check_output([sys.executable, checker.__file__, file], text=True)
        assert output.startswith("optimal") is optimal


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (RBF(-1.79811e-46, 3.7e-44), "[+/- 3.9e-44]"),
        (RBF(1.23456789, 1e-3), "~1.2"),
        (RBF(1.23456789, 1e-30), "~1.234568"),
        (RBF(5.0, 4.0), "[+/- 9.5]"),
        (RealBallField(99)(-1000).exp(), "~5.075959e-435"),
        (QQ(1) / 10**400, "~1e-400"),
        (RBF(0), "0"),
    ],
)
def test_format_value_prints_only_certified_digits(value, expected):
    assert format_value(value).text == expected


def test_bias_ball_containing_zero_is_formatted_without_sign():
    model = ClassificationProblem([[0], [3]], [-1, 1], oo, GaussianKernel(1)).solve(exact=True)
    assert "b                [+/- " in repr(model)
    assert r"[\pm " in latex(model) and r"[\pm " in model._repr_html_()
