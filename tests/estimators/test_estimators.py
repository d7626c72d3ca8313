"""The kernel estimators, compared with scikit-learn's."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from sage.all import QQ, ZZ, matrix, oo, vector
from scipy import sparse
from sklearn import svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sklearn.utils.estimator_checks import parametrize_with_checks

from sage_svm import (
    ConvergenceError,
    GaussianKernel,
    NotSeparableError,
    RegressionProblem,
    audit,
    blobs,
    estimators,
    moons,
)
from sage_svm.io.containers import to_dense

KERNEL_ESTIMATOR_NAMES = [name for name in estimators.__all__ if not name.startswith("Linear")]
WEIGHT_CHECKS = [f"check_sample_weight_equivalence_on_{kind}_data" for kind in ("dense", "sparse")]


def get_expected_failures(estimator):
    """Return the checks whose nu is infeasible. scikit-learn's NuSVC fails them too."""
    checks = ["check_class_weight_classifiers", *WEIGHT_CHECKS]
    return dict.fromkeys(checks * isinstance(estimator, estimators.NuSVC), "nu is infeasible")


@parametrize_with_checks(
    [getattr(estimators, name)() for name in estimators.__all__],
    expected_failed_checks=get_expected_failures,
)
def test_check_estimator(estimator, check):
    check(estimator)


@pytest.mark.parametrize("check", WEIGHT_CHECKS)
def test_weights_equal_repetition_at_a_feasible_nu(check):
    getattr(estimator_checks, check)("NuSVC", estimators.NuSVC(nu=0.3))


@pytest.mark.parametrize("name", estimators.__all__)
def test_parameters_match_sklearn(name):
    actual, expected = (getattr(module, name)().get_params() for module in (estimators, svm))
    assert actual.keys() == expected.keys()
    assert all(actual[key] == expected[key] for key in actual.keys() - {"probability"})


@pytest.mark.parametrize(
    "kernel", ["rbf", "linear", "poly", "precomputed", lambda A, B: (A @ B.T + 1) ** 2]
)
@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("name", KERNEL_ESTIMATOR_NAMES)
def test_fitted_attributes_match_sklearn(name, class_count, kernel):
    X, y = blobs(124, class_count)  # with nu = 1/2, every class then has a free multiplier
    X = X + 5 * (name == "OneClassSVM") + np.random.default_rng(0).normal(size=X.shape) / 10
    y = y + X[:, 0] if name.endswith("R") else np.array(list("dbca"))[y]
    rows = X @ X.T if kernel == "precomputed" else X
    actual, expected = (
        getattr(module, name)(kernel=kernel, coef0=1, tol=1e-8).fit(rows, y)
        for module in (estimators, svm)
    )
    for attribute in ("support_", "n_support_", "classes_", "shape_fit_", "class_weight_"):
        if hasattr(expected, attribute):
            assert np.array_equal(getattr(actual, attribute), getattr(expected, attribute))
    for attribute in ("dual_coef_", "intercept_", "coef_", "offset_"):
        assert hasattr(actual, attribute) == hasattr(expected, attribute)
        if hasattr(expected, attribute):
            assert getattr(actual, attribute) == pytest.approx(
                getattr(expected, attribute), rel=2e-3, abs=2e-3
            )
    method = "predict" if name.endswith("R") else "decision_function"
    assert getattr(actual, method)(rows) == pytest.approx(
        getattr(expected, method)(rows), rel=1e-3, abs=1e-3
    )
    if name.endswith("C"):
        assert np.array_equal(actual.predict(rows), expected.predict(rows))
        actual.decision_function_shape = expected.decision_function_shape = "ovo"
        assert actual.decision_function(rows) == pytest.approx(
            expected.decision_function(rows), rel=1e-3, abs=1e-3
        )


def count_shared_letters(A, B):
    return np.array([[len(set(a) & set(b)) for b in B] for a in A])


@pytest.mark.parametrize("container", [list, np.array, pd.Series])
def test_callable_kernel_receives_original_objects(container):
    words, y = container(["tea", "eat", "ate", "dog", "god", "toad", "good"]), [0, 0, 0, 1, 1, 0, 1]
    actual, expected = (
        module.SVC(kernel=count_shared_letters, tol=1e-9).fit(words, y)
        for module in (estimators, svm)
    )
    actual, new_words = pickle.loads(pickle.dumps(actual)), container(["teat", "go", "goat"])
    assert actual.decision_function(new_words) == pytest.approx(
        expected.decision_function(new_words), abs=1e-6
    )
    certificate = audit(actual, words, y)
    assert certificate.relative_gap() < 1e-6 and all(certificate.label_is_proved(new_words))


def test_hard_regression_matches_exact_solution():
    X, y = np.arange(8.0)[:, None], np.arange(8.0) ** 2
    fitted = estimators.SVR(C=np.inf, gamma=1, epsilon=0.5, tol=1e-8).fit(X, y)
    exact = RegressionProblem(X, y, oo, GaussianKernel(1), epsilon=0.5).solve(exact=True)
    assert np.abs(fitted.predict(X) - y).max() == pytest.approx(0.5) and exact.verify().is_optimal()
    assert fitted.predict(X + 0.5) == pytest.approx(np.array(exact.predict(X + 0.5), float))


def test_infeasible_hard_regression_raises():
    X, y = np.arange(8.0)[:, None], np.arange(8.0) ** 2
    with pytest.raises(ConvergenceError):
        estimators.SVR(C=np.inf, kernel="linear").fit(X, y)
    with pytest.raises(NotSeparableError):
        RegressionProblem(X, y, oo).solve()


def test_fit_rejects_variance_overflow():
    with pytest.raises(ConvergenceError, match="variance overflows"):
        estimators.SVC().fit([[1e308], [-1e308], [1e300]], [0, 1, 0])


def test_sparse_and_dense_input_give_same_model():
    X, y = blobs(90, 3)
    dense_model, sparse_model = (
        estimators.SVC(tol=1e-9).fit(rows, y) for rows in (X, sparse.csr_array(X))
    )
    assert sparse.issparse(sparse_model.support_vectors_)
    assert to_dense(sparse_model.dual_coef_) == pytest.approx(dense_model.dual_coef_, abs=1e-6)
    assert sparse_model.decision_function(X) == pytest.approx(
        dense_model.decision_function(sparse.csc_array(X))
    )


def test_estimator_works_in_pipeline_and_grid_search():
    X, y = moons(200)
    pipeline = make_pipeline(StandardScaler(), estimators.SVC(gamma=QQ(1) / 2))
    search = GridSearchCV(pipeline, {"svc__C": [QQ(1) / 1000, ZZ(10)]}).fit(X, y)
    assert search.best_params_ == {"svc__C": 10} and audit(search, X, y).gap() < 0.1


def test_estimator_works_in_calibrated_classifier():
    X, y = moons(200)
    probabilities = CalibratedClassifierCV(estimators.SVC()).fit(X, y).predict_proba(X)
    assert (probabilities.argmax(axis=1) == y).mean() > 0.9


def test_probability_option_is_rejected():
    X, y = moons(200)
    with pytest.raises(ValueError, match="CalibratedClassifierCV"):
        estimators.SVC(probability=True).fit(X, y)


def test_fit_accepts_sage_matrix_far_from_origin():
    fitted = estimators.SVC(kernel="linear", C=ZZ(10)).fit(
        matrix([[10000], [10001]]), vector([-1, 1])
    )
    assert (fitted.coef_[0, 0], fitted.intercept_[0]) == pytest.approx((2, -20001))


@pytest.mark.parametrize("name", KERNEL_ESTIMATOR_NAMES)
@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_to_sage_preserves_solution(name, kernel):
    X, y = blobs(50)
    X = X + 4
    fitted = pickle.loads(
        pickle.dumps(getattr(estimators, name)(kernel=kernel, tol=1e-8).fit(X, y))
    )
    model = fitted.to_sage(X, y)
    expected = fitted.predict(X) if name.endswith("R") else fitted.decision_function(X)
    normaliser = float(model.rho()) if name == "NuSVC" else 1
    assert model.decision_function(X).numpy() / normaliser == pytest.approx(expected, abs=1e-9)
    assert model.verify().gap() < 1e-5 and model.plot()


def test_sigmoid_kernel_reaches_libsvm_stationary_point():
    X, y = blobs()
    actual, expected = (
        module.SVC(kernel="sigmoid", gamma=0.05).fit(X, y) for module in (estimators, svm)
    )
    assert actual.decision_function(X) == pytest.approx(expected.decision_function(X), abs=0.02)
    assert "stationary" in repr(actual.to_sage(X, y))


@pytest.mark.parametrize(
    ("statement", "absent_modules"),
    [
        (
            "from sage_svm.estimators import SVC; SVC().fit([[0], [1]], [0, 1]).predict([[2]])",
            ["sage"],
        ),
        ("from sage_svm import *", ["numba", "sklearn", "pandas", "cvxopt", "matplotlib"]),
        (
            "from sage_svm import *; ClassificationProblem(*blobs()).solve().plot()",
            ["numba", "sklearn"],
        ),
    ],
)
def test_heavy_modules_are_imported_lazily(statement, absent_modules):
    script = f"import sys\n{statement}\nassert not sys.modules.keys() & {set(absent_modules)}"
    subprocess.run([sys.executable, "-c", script], check=True)
