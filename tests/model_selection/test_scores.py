"""The training data of a fold, and its scoring."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn import svm
from sklearn.datasets import load_iris
from sklearn.metrics import get_scorer
from sklearn.model_selection import LeaveOneOut, StratifiedKFold, cross_val_score

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    NoveltyProblem,
    PolynomialKernel,
    SizeLimitError,
    SpectrumKernel,
    blobs,
    limits,
    load_model,
    tune,
)
from sage_svm.cli import main

FOLDS = StratifiedKFold(5, shuffle=True, random_state=0)


@pytest.mark.parametrize("scoring", ["average_precision", "top_k_accuracy"])
def test_scorer_gets_one_score_for_each_class(scoring):
    X, y = load_iris(return_X_y=True)
    result = tune(ClassificationProblem(X, y), C=[1], scoring=scoring, scale=None, tol=1e-6)
    reference = svm.SVC(kernel="linear", tol=1e-6)
    expected = cross_val_score(reference, X, y, cv=FOLDS, scoring=get_scorer(scoring))
    assert result.scores()[0] == pytest.approx(expected, abs=1e-3)


def generate_rare_positives():
    random = np.random.default_rng(0)
    y = (np.arange(600) % 50 < 3).astype(int)
    return random.normal(size=(600, 3)) + 0.8 * y[:, None], y


@pytest.mark.parametrize("class_weight", ["balanced", {0: 3, 1: 47}])
def test_tune_counts_class_weights_in_its_score(class_weight):
    X, y = generate_rare_positives()
    problem = ClassificationProblem(X, y, kernel=GaussianKernel(), class_weight=class_weight)
    default, named = (tune(problem, C=[1e-3, 1], scoring=s) for s in (None, "balanced_accuracy"))
    assert default.scores() == pytest.approx(
        named.scores(), abs=1e-12 if class_weight == "balanced" else 0.04
    )
    assert ("balanced" if class_weight == "balanced" else "weighted") in repr(default)


@pytest.mark.parametrize("options", [["--tune"], ["--kernel", "gaussian"]])
def test_command_line_saves_model_that_finds_rare_class(options, tmp_path, capsys):
    (X, y), path = generate_rare_positives(), tmp_path / "data.csv"
    np.savetxt(path, np.c_[X, y], "%g", ",", header="a,b,c,label", comments="")
    common = [str(path), "--class-weight", "balanced", "--no-plot", "--save", str(tmp_path / "m")]
    assert main([*common, *options]) == 0
    assert "balanced accuracy" in capsys.readouterr().out
    assert np.mean(load_model(tmp_path / "m").predict(X[y == 1])) > 0.6


@pytest.mark.parametrize("solver", ["auto", "cvxopt", "decomposition"])
def test_report_identifies_constant_model(solver):
    X, y = generate_rare_positives()
    report = " ".join(str(ClassificationProblem(X, y).solve(solver=solver).report(X, y)).split())
    assert "ROC curve 0.5000" in report and "The model is constant: it predicts 0" in report


@pytest.fixture(scope="module")
def iris_holdout():
    """Return a model of the even rows, and the odd rows with their labels."""
    X, y = load_iris(return_X_y=True)
    labels = np.array(["a", "b", "c"])[y]
    return ClassificationProblem(X[::2], labels[::2]).solve(), X[1::2], labels[1::2]


def test_calibration_names_class_without_rows(iris_holdout):
    model, X, y = iris_holdout
    with pytest.raises(ValueError, match="class 'c' has no held-out row"):
        model.calibrated(X[:50], y[:50])


def test_calibration_on_held_out_rows(iris_holdout):
    model, X, y = iris_holdout
    assert model.calibrated(X, y).probabilities(X[-1])[2] > 0.5


def test_calibration_rejects_class_with_one_training_row():
    X, y = blobs(40)
    with pytest.raises(ValueError, match="class 2 has no held-out row"):
        ClassificationProblem([*X, [20, 0]], [*y, 2]).solve().calibrated()


def test_calibration_accepts_class_with_two_training_rows():
    X, y = blobs(40)
    model = ClassificationProblem([*X, [20, 0], [21, 0]], [*y, 2, 2]).solve().calibrated()
    assert np.argmax(model.probabilities([20, 0])) == 2


KERNELS = [
    GaussianKernel().on(SpectrumKernel(2)),
    PolynomialKernel(2, "scale").on(SpectrumKernel(2)),
    GaussianKernel().on(SpectrumKernel(2)) + SpectrumKernel(1) / 100,
]


def generate_strings():
    random = np.random.default_rng(0)
    strings = ["".join(random.choice(list("abc" if k % 2 else "bcd"), 6)) for k in range(14)]
    return np.array([*strings, "xyxyxyxyxyxyxyzzzzzzzzzz"], object), np.arange(15) % 2


def refit_decision_values(kernel, X, y, folds):
    values = np.zeros(len(y))
    for train, test in folds:
        model = ClassificationProblem(X[train], y[train], kernel=kernel).solve()
        values[test] = model.decision_function(list(X[test])).numpy()
    return values


@pytest.fixture(scope="module", params=KERNELS, ids=repr)
def kernel(request):
    return request.param


@pytest.fixture(scope="module")
def refitted_values(kernel):
    X, y = generate_strings()
    return refit_decision_values(kernel, X, y, FOLDS.split(X, y))


def test_cross_validate_fits_object_gamma_in_each_fold(kernel, refitted_values):
    result = ClassificationProblem(*generate_strings(), kernel=kernel).cross_validate()
    assert result.decision_values().numpy() == pytest.approx(refitted_values, abs=1e-5)


def test_tune_fits_object_gamma_in_each_fold(kernel, refitted_values):
    def score_mean_value(estimator, X, y):
        return estimator.decision_function(X).mean()

    X, y = generate_strings()
    problem = ClassificationProblem(X, y, kernel=kernel)
    grid = {"gamma": ["scale"]} if "gamma" in problem._spec.kernel.parameters() else {}
    result = tune(problem, C=[1], scoring=score_mean_value, tol=1e-6, **grid)
    expected = [refitted_values[test].mean() for _, test in FOLDS.split(X, y)]
    assert result.scores().ravel() == pytest.approx(expected, abs=1e-5)


def test_leave_one_out_fits_object_gamma_in_each_fold(kernel):
    X, y = generate_strings()
    expected = refit_decision_values(kernel, X, y, LeaveOneOut().split(X))
    result = ClassificationProblem(X, y, kernel=kernel).leave_one_out()
    assert result.decision_values().numpy() == pytest.approx(expected, abs=1e-4)


def test_one_class_tunes_on_wide_sparse_rows():
    X = sparse.random(200, 10**6, 5e-6, "csr", random_state=np.random.default_rng(0))
    tracemalloc.start()
    try:
        assert tune(NoveltyProblem(X), nu=[0.1], gamma=[0.01], n_jobs=1).best_score() > 0.7
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200e6  # the dense noise of one fold would take 320 MB


def test_noise_size_limit_applies_to_tune_but_not_cross_validate(monkeypatch):
    problem = NoveltyProblem(sparse.csr_matrix(blobs(100).X), 0.2)
    monkeypatch.setattr(limits.NOISE_ENTRIES, "most", 10)
    with pytest.raises(SizeLimitError, match="cross_validate"):
        tune(problem)
    assert problem.cross_validate().score() == pytest.approx(0.8, abs=0.1)
