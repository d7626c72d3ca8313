"""The terms of a decision function agree in every form, and predictions do not depend on chunks."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from gmpy2 import mpq
from sklearn import svm

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    LinearKernel,
    PolynomialKernel,
    audit,
    load_model,
)
from sage_svm.estimators import SVC
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.kernels.extended import ExtendedFunction

X = np.array([[0.0, 0], [1, 2], [3, 1], [4, 4], [7, 0], [8, 2]])
LABELS = [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "function",
    [
        DecisionFunction(None, np.array([2.0, 0, -1]), 0),
        DecisionFunction(None, np.array([-1.0, 2]), 0, indices=np.array([2, 0])),
        DecisionFunction(np.array([[1.0, 1, 0], [0, 2, 1]]), np.array([2.0, -1]), 0),
        DecisionFunction(scipy.sparse.csr_matrix([[1.0, 1, 0], [0, 2, 1]]), np.array([2.0, -1]), 0),
    ],
    ids=["dense weights", "sparse weights", "dense expansion", "sparse expansion"],
)
def test_every_form_of_a_linear_function_has_the_same_weights(function):
    assert function.compute_weights(3).tolist() == [2, 0, -1]


def test_extended_function_pickles_with_the_released_keys():
    coefficients = np.array([mpq(1, 3)], object)
    function = ExtendedFunction(None, coefficients, mpq(2), mpq(1), 320, indices=np.array([1]))
    keys = {"places", "centres", "coefficients", "bias", "margin", "bits"}
    assert function.__getstate__().keys() == keys
    assert pickle.loads(pickle.dumps(function)).compute_weights(2).tolist() == [0, mpq(1, 3)]


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("data", [False, True])
def test_expression_of_each_loaded_pair_equals_its_decision_function(tmp_path, exact, data):
    model = ClassificationProblem(X, LABELS, kernel=PolynomialKernel(2, 1, 1)).solve(exact)
    model.save(tmp_path / "model", data=data)
    for labels, pair in load_model(tmp_path / "model").pairs().items():
        value = pair.expression().subs(dict(zip(pair.variables(), [2, 5], strict=True)))
        expected = model.pairs()[labels].decision_function([2, 5])
        assert float(value) == pytest.approx(float(expected), abs=1e-9)


@pytest.fixture(scope="module")
def many_class_estimator():
    """4,950 pairs, so that a prediction takes 1,024 rows at a time."""
    return SVC(kernel="poly", degree=3, gamma=1e-4, coef0=1, C=1e6).fit(
        np.arange(100.0)[:, None], np.arange(100)
    )


def test_prediction_in_chunks_equals_prediction_of_each_chunk(many_class_estimator):
    rows = np.random.default_rng(0).uniform(0, 99, (2500, 1))
    expected = np.concatenate([many_class_estimator.predict(part) for part in np.split(rows, 5)])
    assert many_class_estimator.predict(rows).tolist() == expected.tolist()


@pytest.mark.parametrize("row", [3, 2100])
def test_overflow_error_names_the_row_in_any_chunk(many_class_estimator, row):
    rows = np.ones((2500, 1))
    rows[row] = 1e200
    with pytest.raises(ValueError, match=f"overflows or is undefined at row {row} of X"):
        many_class_estimator.predict(rows)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_matrix], ids=["dense", "sparse"])
def test_audit_accepts_support_vectors_rounded_to_eight_digits(tmp_path, convert):
    rows, path = X + np.pi / 7, tmp_path / "model"
    problem = ClassificationProblem(rows, LABELS, kernel=GaussianKernel(0.1))
    model = problem.solve()
    model.save(path, format="libsvm")
    text = path.read_text()
    for value in np.unique(rows).tolist():
        text = text.replace(f":{value!r}", f":{value:.8g}")
    assert text != path.read_text()
    path.write_text(text)
    lower, upper = audit(path, convert(rows), LABELS, C=1).bounds()
    expected = sum(pair.objective() for pair in model.pairs().values())
    assert lower - 1e-9 <= expected <= upper + 1e-9 and upper - lower < 1e-4


def test_automatic_gamma_matches_scikit_learn():
    options = {"gamma": "auto", "tol": 1e-9, "decision_function_shape": "ovo"}
    expected = svm.SVC(**options).fit(X, LABELS).decision_function(X)
    assert SVC(**options).fit(X, LABELS).decision_function(X) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("start", "C", "kernel"),
    [
        (2000, 10, PolynomialKernel(3, 1, 1)),
        (0, 1e16, PolynomialKernel(2, 1, 1)),
        (0, 1e18, GaussianKernel(1e-4)),
        (10**15, 1, LinearKernel()),
    ],
    ids=repr,
)
def test_expression_in_extended_precision_equals_the_decision_function(start, C, kernel):
    rows = [[start + k] for k in range(6)]
    model = ClassificationProblem(rows, [0, 1, 0, 1, 1, 0], C, kernel).solve()
    assert model.predictor().expansion.extended
    values = [float(model.expression()(x1=x)) for (x,) in rows]
    assert values == pytest.approx(list(model.decision_function(rows)), abs=1e-6)


def test_audit_of_a_kernel_function_names_the_missing_formula():
    with pytest.raises(ValueError, match="has values but no formula"):
        audit(svm.SVC(kernel=lambda A, B: A @ B.T).fit(X, LABELS), X, LABELS)
