"""The linear estimators, against scikit-learn's and against exact solutions."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn import svm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sage_svm import ClassificationProblem, RegressionProblem, audit, blobs, estimators
from sage_svm.estimators import LinearSVC, LinearSVR

CASES = [
    ("LinearSVC", 2, {}),
    ("LinearSVC", 2, {"loss": "hinge", "class_weight": "balanced"}),
    ("LinearSVC", 4, {"C": 0.1}),
    ("LinearSVC", 3, {"class_weight": {0: 3, 2: 0.5}}),
    ("LinearSVR", 3, {"epsilon": 0.2}),
    ("LinearSVR", 3, {"loss": "squared_epsilon_insensitive"}),
]
parametrize_cases = pytest.mark.parametrize(("name", "class_count", "options"), CASES)


def generate_data(name, class_count, row_count=91):
    X, y = blobs(row_count, class_count)
    return np.array(X) + 1, y + X[:, 0] if name == "LinearSVR" else y


@parametrize_cases
@pytest.mark.parametrize("container", [np.array, csr_matrix])
def test_model_without_bias_matches_sklearn(name, class_count, options, container):
    X, y = generate_data(name, class_count)
    options = options | {"fit_intercept": False, "tol": 1e-9, "max_iter": 10**7}
    weights = 1.0 + np.arange(len(y)) % 3
    actual, expected = (
        getattr(module, name)(**options).fit(container(X), y, weights)
        for module in (estimators, svm)
    )
    assert actual.coef_.shape == expected.coef_.shape and actual.intercept_ == 0
    assert actual.coef_ == pytest.approx(expected.coef_, abs=1e-5)
    assert actual.predict(X) == pytest.approx(expected.predict(X), abs=1e-4)


@pytest.fixture(params=[(60, 0), (60, 1e9), (1200, 0), (1200, 1e9)], ids=str)
def translated_data(request):
    row_count, translation = request.param
    X, y = blobs(row_count, 3)
    return np.rint(np.array(X) * 10) + translation, y


def test_linear_svc_does_not_penalise_bias(translated_data):
    X, y = translated_data
    exact = ClassificationProblem(X, y, loss="squared_hinge", multiclass="ovr").solve(exact=True)
    fitted = pickle.loads(pickle.dumps(LinearSVC().fit(X, y)))
    assert fitted.predict(X).tolist() == exact.predict(X)
    expected = np.array(exact.decision_function(X), float)
    assert fitted.decision_function(X) == pytest.approx(expected, abs=0.01)


def test_linear_svr_does_not_penalise_bias(translated_data):
    X, y = translated_data
    expected = np.array(RegressionProblem(X, y, epsilon=0).solve(exact=True).predict(X), float)
    assert LinearSVR().fit(X, y).predict(X) == pytest.approx(expected, abs=0.01)


@parametrize_cases
@pytest.mark.parametrize("module", [estimators, svm])
def test_audit_uses_the_formulation_of_each_library(name, class_count, options, module):
    X, y = generate_data(name, class_count)
    options = options | {"tol": 1e-9, "max_iter": 10**7, "intercept_scaling": 0.3}
    pipeline = make_pipeline(StandardScaler(), getattr(module, name)(**options)).fit(X, y)
    certificate = audit(pipeline, X, y)
    assert certificate.relative_gap() < 1e-6
    assert ("penalises the bias" in repr(certificate)) is (module is svm)
    values = pipeline.predict(X) if name == "LinearSVR" else pipeline.decision_function(X)
    lower, upper = certificate.decision_bounds(X)
    assert ((lower < values + 1e-4) & (values - 1e-4 < upper) & (upper - lower < 0.1)).all()
    pipeline[-1].coef_ *= 2
    assert audit(pipeline, X, y).verdict().startswith("Refuted")


def test_predictions_use_modified_coefficients():
    X, y = blobs(40)
    fitted = LinearSVC().fit(pd.DataFrame(X, columns=["a", "b"]), np.array(["no", "yes"])[y])
    fitted.coef_[:], fitted.intercept_ = [1, 0], np.array([-5.0])
    assert fitted.predict(pd.DataFrame({"a": [4, 5, 6], "b": 9})).tolist() == ["no", "no", "yes"]


def test_zero_weight_class_is_never_predicted():
    X, y = blobs(60, 3)
    fitted = LinearSVC().fit(X, y, sample_weight=y != 1)
    assert set(fitted.predict(X)) == {0, 2} == set(fitted.classes_)


@pytest.mark.parametrize("option", [{"penalty": "l1"}, {"multi_class": "crammer_singer"}])
def test_unsupported_option_is_rejected_by_name(option):
    ((name, value),) = option.items()
    fitted = LinearSVC(**option)
    with pytest.raises(ValueError, match=f"{name}='{value}' is not offered"):
        fitted.fit(*blobs())
    assert not hasattr(fitted, "n_features_in_")
    with pytest.raises(ValueError, match=f"{name}='{value}' is not offered"):
        audit(svm.LinearSVC(**option).fit(*blobs()), *blobs())


@pytest.mark.parametrize("container", [np.array, csr_matrix])
@pytest.mark.parametrize("outlier_scale", [1, 1e4])
def test_squared_hinge_primal_is_stationary_on_tall_data(outlier_scale, container):
    """The Hessian is downdated as rows leave the margin, and one such row may dominate it."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 40))
    y = np.sign(X[:, 0] + rng.normal(size=3000))
    X[0, 0] = outlier_scale * y[0]
    model = LinearSVC(tol=1e-9).fit(container(X), y)
    dual_coefficients = 2 * y * np.maximum(0, 1 - y * model.decision_function(X))
    assert model.solver_ == "newton" and abs(dual_coefficients.sum()) < 1e-6
    assert model.coef_[0] == pytest.approx(dual_coefficients @ X, abs=1e-5)
