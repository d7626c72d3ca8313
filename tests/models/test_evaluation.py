"""Reports, probabilities, and a model as an estimator, against scikit-learn and LIBSVM."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sage.all import ZZ
from sklearn import metrics, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import dump_svmlight_file
from sklearn.inspection import partial_dependence, permutation_importance
from sklearn.model_selection import StratifiedKFold, cross_val_score

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    NoveltyProblem,
    RegressionProblem,
    load_model,
)

GAUSSIAN = GaussianKernel(0.5)


def generate_clusters(row_count, class_count, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.choice(
        class_count,
        row_count,
        p=np.arange(2, class_count + 2) / np.arange(2, class_count + 2).sum(),
    )
    return rng.normal(size=(row_count, 2)) + 1.3 * np.column_stack(
        [np.cos(2 * y), np.sin(2 * y)]
    ), y


@pytest.mark.parametrize("class_count", [2, 3])
def test_report_matches_sklearn_precision_recall_and_auc(class_count):
    (X, y), (X_test, y_test) = (
        generate_clusters(90, class_count),
        generate_clusters(200, class_count, 1),
    )
    model = ClassificationProblem(X, y, multiclass="ovr").solve()
    X_test = X_test.round()  # so that values tie
    lines = repr(model.report(X_test, y_test)).splitlines()
    precisions, recalls, *_ = metrics.precision_recall_fscore_support(
        y_test, model.predict(X_test), average=None
    )
    for line, precision, recall in zip(lines[-class_count:], precisions, recalls, strict=True):
        assert line.split()[-2:] == [f"{precision:.1%}", f"{recall:.1%}"]
    values = np.array(model.decision_function(X_test)).reshape(len(y_test), -1)
    auc = np.mean(
        [
            metrics.roc_auc_score(y_test == class_count - 1 - index, column)
            for index, column in enumerate(values.T[::-1])
        ]
    )
    assert f"ROC curve {auc:.4f}" in lines[-class_count - 2]
    assert ("positive class   1" in repr(model)) == (class_count == 2)


@pytest.fixture(scope="module")
def regression_case():
    """Return a problem, its model, the training data and the test data."""
    (X, _), (X_test, _) = generate_clusters(60, 2), generate_clusters(30, 2, 1)
    train, test = (X, X[:, 0] ** 2), (X_test, X_test[:, 0] ** 2)
    problem = RegressionProblem(*train, kernel=GAUSSIAN)
    return problem, problem.solve(), train, test


def test_rmse_matches_sklearn(regression_case):
    problem, model, _, (X_test, y_test) = regression_case
    expected = metrics.root_mean_squared_error(y_test, np.array(model.predict(X_test)))
    assert model.rmse(X_test, y_test) == pytest.approx(expected)
    assert f"{expected:.4g}" in str(problem.compare([1], X_test, y_test))


def test_rmse_defaults_to_training_data(regression_case):
    _, model, train, _ = regression_case
    assert model.rmse() == pytest.approx(model.rmse(*train))


def test_regression_report_matches_sklearn_r2(regression_case):
    _, model, _, (X_test, y_test) = regression_case
    expected = metrics.r2_score(y_test, np.array(model.predict(X_test)))
    assert f"Test R^2 {expected:.4f}" in repr(model.report(X_test, y_test))


def test_plot_predictions_draws_predictions_against_targets(regression_case):
    _, model, _, (X_test, y_test) = regression_case
    markers = model.plot_predictions(X_test, y_test)[0]
    assert markers.xdata == pytest.approx(y_test)
    assert markers.ydata == pytest.approx(np.array(model.predict(X_test)))


def test_probabilities_match_cross_validated_platt_scaling():
    (X, y), cv = generate_clusters(150, 2), StratifiedKFold(4)
    model = ClassificationProblem(X, y, kernel=GAUSSIAN).solve().calibrated(cv=cv)
    reference = CalibratedClassifierCV(svm.SVC(gamma=0.5, tol=1e-7), cv=cv, ensemble=False).fit(
        X, y
    )
    assert model.probabilities(X).numpy() == pytest.approx(reference.predict_proba(X), abs=2e-3)


@pytest.mark.parametrize(
    "options", [{}, {"multiclass": "ovr"}, {"nu": 0.4}, {"class_weight": {0: 4}}], ids=str
)
def test_probabilities_approximate_true_posteriors(options):
    (X, y), (X_test, _) = generate_clusters(900, 3), generate_clusters(300, 3, 1)
    means = 1.3 * np.column_stack([np.cos([0, 2, 4]), np.sin([0, 2, 4])])
    densities = [2, 3, 4] * np.exp(-((X_test[:, None] - means) ** 2).sum(axis=2) / 2)
    model = ClassificationProblem(X, y, **options).solve().calibrated()
    probabilities = model.probabilities(X_test).numpy()
    assert probabilities.sum(axis=1) == pytest.approx(1) and probabilities.min() >= 0
    assert np.abs(probabilities - densities / densities.sum(axis=1, keepdims=True)).mean() < 0.06


@pytest.mark.parametrize("class_count", [2, 4])
def test_probabilities_match_libsvm(class_count, libsvm, tmp_path):
    X, y = generate_clusters(120, class_count)
    model = ClassificationProblem(X, y, kernel=GAUSSIAN, nu=0.3).solve().calibrated()
    model.save(tmp_path / "model", format="libsvm")
    dump_svmlight_file(X, y, str(tmp_path / "rows"), zero_based=False)
    libsvm("svm-predict -b 1 rows model probabilities")
    reference = np.loadtxt(tmp_path / "probabilities", skiprows=1)[:, 1:]
    assert model.probabilities(X).numpy() == pytest.approx(reference, abs=5e-3)


@pytest.fixture(scope="module")
def calibration_case():
    """Return the data, an exact multiclass model, and that model calibrated."""
    X, y = generate_clusters(60, 3)
    uncalibrated = ClassificationProblem(X.round(1), y).solve(exact=True)
    return X, y, uncalibrated, uncalibrated.calibrated()


@pytest.mark.parametrize("with_data", [True, False])
def test_model_file_preserves_calibration(with_data, calibration_case, tmp_path):
    X, _, uncalibrated, model = calibration_case
    model.save(tmp_path / "model", data=with_data)
    loaded = load_model(tmp_path / "model")
    assert loaded == model != uncalibrated and pickle.loads(pickle.dumps(loaded)) == model
    assert loaded.probabilities(X).numpy() == pytest.approx(model.probabilities(X).numpy())


def test_model_without_training_data_calibrates_only_on_given_rows(calibration_case, tmp_path):
    X, y, uncalibrated, model = calibration_case
    model.save(tmp_path / "model", data=False)
    loaded = load_model(tmp_path / "model")
    expected = uncalibrated.calibrated(X, y).probabilities(X).numpy()
    assert loaded.calibrated(X, y).probabilities(X).numpy() == pytest.approx(expected)
    with pytest.raises(ValueError, match="training rows"):
        loaded.calibrated()


def test_calibrated_pair_gives_two_probabilities(calibration_case):
    X, _, uncalibrated, _ = calibration_case
    assert uncalibrated.pairs()[0, 2].calibrated().probabilities(X[0]).degree() == 2


def test_probabilities_require_calibration(calibration_case):
    X, _, uncalibrated, _ = calibration_case
    with pytest.raises(ValueError, match="calibrated"):
        uncalibrated.probabilities(X)


def test_estimator_supports_sklearn_inspection_tools():
    X, y = generate_clusters(90, 3)
    frame = pd.DataFrame({"a": X[:, 0], "kind": np.where(X[:, 1] > 0, "up", "down"), "same": 1.0})
    model = ClassificationProblem(frame, [ZZ(k) for k in y], scale="standard").solve().calibrated()
    estimator = model.estimator()
    assert estimator.predict(frame).tolist() == model.predict(frame)
    assert estimator.predict_proba(frame) == pytest.approx(model.probabilities(frame).numpy())
    importance = permutation_importance(estimator, frame, y, n_repeats=2, random_state=0)
    assert (importance.importances_mean[:2] > 0.05).all() and importance.importances_mean[2] == 0
    curve = partial_dependence(estimator, frame, ["a"], grid_resolution=4)["average"][0]
    assert (np.diff(curve) > 0).all()
    cv = StratifiedKFold(3)
    expected = ClassificationProblem(frame, y, scale="standard").cross_validate(cv).fold_scores()
    assert cross_val_score(estimator, frame, y, cv=cv) == pytest.approx(expected)


def test_regression_estimator_scores_like_its_model():
    X, y = generate_clusters(50, 2)
    model = RegressionProblem(X, y, kernel=GAUSSIAN).solve()
    assert model.estimator().score(X, y) == pytest.approx(model.score(X, y))


def test_novelty_estimator_predicts_like_its_model():
    X, _ = generate_clusters(50, 2)
    model = NoveltyProblem(X).solve()
    assert model.estimator().predict(X).tolist() == model.predict(X)


def test_uncalibrated_estimator_has_no_predict_proba():
    X, y = generate_clusters(50, 2)
    assert not hasattr(ClassificationProblem(X, y).solve().estimator(), "predict_proba")
