"""Cross-validation and leave-one-out, compared with a separate fit of each fold."""

import numpy as np
import pandas as pd
import pytest
from sage.all import QQ, oo
from sklearn import metrics, svm
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import (
    GroupKFold,
    KFold,
    LeaveOneOut,
    ShuffleSplit,
    StratifiedKFold,
    cross_val_predict,
)
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from sage_svm import (
    ClassificationProblem,
    Dataset,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    PolynomialKernel,
    PrecomputedKernel,
    RegressionProblem,
    SizeLimitError,
    SpectrumKernel,
    blobs,
    moons,
    tune,
)

GAUSSIAN = GaussianKernel(0.7)
GROUPS = np.arange(40) // 5
CASES = {
    "linear": (2, {}),
    "bias in an interval": (2, {"C": 0.001}),
    "gaussian": (2, {"C": 10, "kernel": GAUSSIAN}),
    "no bias": (2, {"kernel": GAUSSIAN, "fit_bias": False}),
    "polynomial": (2, {"kernel": PolynomialKernel(2), "scale": "range"}),
    "gamma from the rows": (2, {"kernel": GaussianKernel(), "scale": "standard"}),
    "balanced": (2, {"class_weight": "balanced", "C": 0.05}),
    "squared hinge": (2, {"loss": "squared_hinge", "kernel": GAUSSIAN}),
    "least squares": (2, {"loss": "least_squares", "kernel": GAUSSIAN, "C": 30}),
    "least squares, no bias": (2, {"loss": "least_squares", "fit_bias": False}),
    "nu": (2, {"nu": 0.5, "kernel": GAUSSIAN}),
    "hard": (2, {"C": oo, "kernel": GaussianKernel(5)}),
    "pairs": (4, {"kernel": GAUSSIAN, "class_weight": {0: 2}}),
    "against the rest": (4, {"kernel": GAUSSIAN, "multiclass": "ovr"}),
    "tube": (0, {"kernel": GAUSSIAN, "C": 3}),
    "linear tube": (0, {"epsilon": 0.5}),
    "ridge": (0, {"loss": "squared", "epsilon": 0, "kernel": GAUSSIAN}),
    "huber": (0, {"loss": "huber", "kernel": GAUSSIAN}),
    "nu regression": (0, {"nu": 0.4}),
}


@pytest.mark.parametrize("name", CASES)
def test_leave_one_out_matches_refit_of_each_row(name):
    (classes, options), random = CASES[name], np.random.default_rng(len(name))
    X, weights = random.normal(size=(26, 2)).round(1), random.choice([0, 1, 1, 2], 26)
    y = X[:, 0] + random.normal(size=26) + 1e3
    y = np.argsort(np.argsort(y)) * classes // 26 if classes else y
    X[1], y[1] = X[0], y[0]
    problem_class = ClassificationProblem if classes else RegressionProblem
    result = problem_class(X, y, sample_weight=weights, **options).leave_one_out(tol=1e-8)
    for row, others in enumerate(~np.eye(26, dtype=bool)):
        model = problem_class(X[others], y[others], sample_weight=weights[others], **options).solve(
            tol=1e-9
        )
        expected = np.array(model.decision_function(X[row]), float)
        assert np.array(result.decision_values()[row]) == pytest.approx(expected, abs=1e-5)
        assert result.predictions()[row] == pytest.approx(model.predict(X[row]), abs=1e-5)


def test_leave_one_out_solves_only_for_support_vectors():
    X, y = moons(400)
    problem = ClassificationProblem(X + 1e5, y, 3, GaussianKernel(1))
    result = problem.leave_one_out()
    expected = cross_val_predict(svm.SVC(C=3, gamma=1, tol=1e-7), X, y, cv=LeaveOneOut())
    assert result.predictions() == expected.tolist() and result.score() == np.mean(expected == y)
    assert f"; {len(problem.solve().support())} needed a new solve" in repr(result)


def test_leave_one_out_resolves_exact_tie():
    result = ClassificationProblem([[0], [1], [3], [5]], list("aabb"), oo).leave_one_out()
    assert result.predictions() == list("aaab") and result.decision_values()[2] == 0


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_leave_one_out_never_predicts_singleton_class(multiclass):
    X = [[0], [1], [5], [6], [20]]
    problem = ClassificationProblem(X, list("aabbc"), 100, GAUSSIAN, multiclass=multiclass)
    predictions = problem.leave_one_out().predictions()
    assert predictions[:4] == list("aabb") and predictions[4] != "c"


def test_leave_one_out_rejects_single_row():
    with pytest.raises(ValueError, match="at least 2 rows; X has 1"):
        RegressionProblem([[0]], [1]).leave_one_out()


def test_leave_one_out_refits_encoder_without_singleton_category():
    frame = pd.DataFrame({"a": np.arange(9.0), "b": list("ppqqpqpqr")})
    data = Dataset(frame, np.sin(frame.a), missing="impute")
    problem = RegressionProblem(*data, kernel=GAUSSIAN)
    expected = problem.cross_validate(LeaveOneOut()).predictions().numpy()
    assert problem.leave_one_out().predictions().numpy() == pytest.approx(expected, abs=1e-5)


def test_leave_one_out_rejects_fold_with_one_class():
    X = [[0], [1], [5], [6], [20]]
    with pytest.raises(ValueError, match="fold have only one class"):
        ClassificationProblem(X, list("aaaab")).leave_one_out()


def test_cross_validation_with_precomputed_kernel():
    X, y = blobs(40, 3)
    expected = ClassificationProblem(X, y).leave_one_out().predictions()
    gram = ClassificationProblem(X @ X.T, y, kernel=PrecomputedKernel())
    assert gram.leave_one_out().predictions() == expected
    assert gram.cross_validate(LeaveOneOut()).predictions() == expected


def test_cross_validation_with_object_kernel():
    strings = ["aab", "aaab", "abaa", "bba", "bbba", "babb"]
    problem = ClassificationProblem(strings, [0, 0, 0, 1, 1, 1], kernel=SpectrumKernel(1))
    assert problem.leave_one_out().score() == problem.cross_validate(3).score() == 1


def test_leave_one_out_of_one_class_matches_refits():
    X, _ = blobs(40, 3)
    expected = [NoveltyProblem(np.delete(X, k, 0), 0.3).solve().predict(X[k]) for k in range(40)]
    assert NoveltyProblem(X, 0.3).leave_one_out().predictions() == expected


@pytest.fixture(scope="module")
def incomplete_table():
    """Return a regression problem with missing cells and a rare category, and its data."""
    random = np.random.default_rng(1)
    frame = pd.DataFrame({"a": random.normal(size=60) ** 3, "b": random.choice(list("pppqr"), 60)})
    y = frame.a.clip(-1, 1) + (frame.b == "q")
    frame.loc[::4, "a"], frame.loc[1::9, "b"], frame.loc[2, "b"] = np.nan, np.nan, "only once"
    frame["b"] = frame.b.astype(object)
    data = Dataset(frame, y, missing="impute")
    return RegressionProblem(*data, kernel=GAUSSIAN, scale="standard"), frame, y


@pytest.mark.parametrize("cv", [KFold(4), LeaveOneOut()], ids=["k-fold", "leave-one-out"])
def test_each_fold_fits_its_own_imputer_encoder_and_scaler(incomplete_table, cv):
    problem, frame, y = incomplete_table
    categorical = make_pipeline(
        SimpleImputer(strategy="most_frequent"),
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    encoder = make_column_transformer((SimpleImputer(), ["a"]), (categorical, ["b"]))
    reference = make_pipeline(encoder, StandardScaler(), svm.SVR(gamma=0.7, tol=1e-9))
    result = problem.cross_validate(cv) if isinstance(cv, KFold) else problem.leave_one_out()
    expected = cross_val_predict(reference, frame, y, cv=cv)
    assert np.array(result.predictions()) == pytest.approx(expected, abs=1e-4)
    assert result.score() == pytest.approx(metrics.r2_score(y, expected), abs=1e-4)
    assert result.rmse() == pytest.approx(metrics.root_mean_squared_error(y, expected), abs=1e-4)


def test_tune_preprocesses_each_fold_as_cross_validate_does(incomplete_table):
    problem, _, _ = incomplete_table
    scores = tune(problem, cv=KFold(4), C=[1], gamma=[0.7], tol=1e-8).scores().ravel()
    assert scores == pytest.approx(problem.cross_validate(KFold(4)).fold_scores(), abs=1e-5)


def test_report_matches_sklearn_metrics():
    X, y = moons(120)
    cv = StratifiedKFold(5, shuffle=True, random_state=0)
    result = ClassificationProblem(X, y).cross_validate()
    reference = svm.SVC(kernel="linear", tol=1e-8)
    labels = cross_val_predict(reference, X, y, cv=cv)
    values = cross_val_predict(reference, X, y, cv=cv, method="decision_function")
    expected = metrics.confusion_matrix(y, labels)
    assert result.confusion_matrix().numpy().tolist() == expected.tolist()
    assert f"ROC curve {metrics.roc_auc_score(y, values):.4f}, with 1 as" in repr(result)


def test_regression_report_has_weighted_score():
    X, weights = np.arange(8.0)[:, None], np.arange(8) % 3
    result = RegressionProblem(X, X[:, 0] ** 2, sample_weight=weights).cross_validate(2)
    score = metrics.r2_score(X[:, 0] ** 2, result.predictions().numpy(), sample_weight=weights)
    assert f"By sample weight: R^2 {score:.4f}, RMSE" in repr(result)


def test_one_class_report_has_inlier_fraction():
    result = NoveltyProblem(blobs(20).X, 0.3).cross_validate(2)
    assert f"Held-out rows inside: {float(result.score()):.1%}" in repr(result)


def test_fold_without_weighted_test_row_has_nan_score():
    problem = RegressionProblem([[0], [1], [2], [3]], [0, 1, 2, 3], sample_weight=[0, 1, 1, 1])
    is_nan = np.isnan(np.array(problem.leave_one_out().fold_scores(), float))
    assert is_nan.tolist() == [True, False, False, False]


@pytest.mark.parametrize(
    ("problem_class", "method", "task"),
    [
        (RegressionProblem, "confusion_matrix", "classification"),
        (ClassificationProblem, "rmse", "regression"),
        (ClassificationProblem, "plot", "regression"),
    ],
)
def test_validation_rejects_method_of_other_task(problem_class, method, task):
    result = problem_class([[0], [1], [2], [3]], [0, 0, 1, 1]).cross_validate(2)
    with pytest.raises(ValueError, match=rf"{method}\(\) needs a {task} problem"):
        getattr(result, method)()


def test_cross_validate_passes_groups_to_splitter():
    result = ClassificationProblem(*blobs(40)).cross_validate(GroupKFold(4), groups=GROUPS)
    assert len(result.fold_scores()) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": ShuffleSplit(3)}, "exactly once"),
        ({"cv": [(np.arange(40), np.arange(40))]}, "fold 0 of cv overlap"),
        ({"groups": GROUPS}, "GroupKFold"),
    ],
)
def test_cross_validate_rejects_invalid_splits(options, message):
    with pytest.raises(ValueError, match=message):
        ClassificationProblem(*blobs(40)).cross_validate(**options)


def test_leave_one_out_limits_refit_count():
    with pytest.raises(SizeLimitError, match="cross_validate"):
        ClassificationProblem(*blobs(20_000), scale="standard").leave_one_out()


def test_tune_searches_kernels():
    problem = ClassificationProblem(*moons(120))
    kernels = [LinearKernel(), GaussianKernel(), PolynomialKernel(2)]
    result = tune(problem, kernel=kernels, C=[1, 10])
    assert len(result.grid()["kernel"]) == 7 and result.best()["kernel"].name == "gaussian"
    for k, kernel in enumerate(result.grid()["kernel"]):
        validation = problem.with_options(C=10, kernel=kernel, scale="standard").cross_validate(
            tol=1e-3
        )
        assert result.scores()[1, k] == pytest.approx(validation.fold_scores(), abs=0.05)
    assert result.model().kernel() == result.best()["kernel"]


def test_tune_searches_object_kernels():
    X, y = ["ab", "abab", "aba", "ba", "bba", "baa"] * 2, [0, 0, 0, 1, 1, 1] * 2
    problem = ClassificationProblem(X, y, kernel=SpectrumKernel(1))
    best = tune(problem, kernel=[SpectrumKernel(1), SpectrumKernel(2)], C=[10], cv=2).best()
    assert best["kernel"] == SpectrumKernel(2)


def test_only_default_grid_is_pruned():
    random = np.random.default_rng(0)
    X = random.normal(size=(520, 3))
    problem = RegressionProblem(X, X[:, 0] + random.normal(size=520), kernel=GaussianKernel())
    result = tune(problem, cv=2, gamma=[0.05, 3])
    full_search = tune(problem, cv=2, **result.grid())
    is_skipped = np.isnan(result.scores())
    assert is_skipped[-1, -1].all() and "skipped" in str(result.table())
    assert "were skipped" in repr(result)
    assert not np.isnan(full_search.scores()).any() and full_search.best() == result.best()
    assert result.scores()[~is_skipped] == pytest.approx(
        full_search.scores()[~is_skipped], abs=0.01
    )


def generate_sub_ulp_rows(increments):
    """Return distinct rational rows that all round to the same float64 value."""
    return [[1 + QQ(increment) / 10**30] for increment in increments]


@pytest.mark.parametrize("multiclass", ["ovo", "ovr"])
def test_exact_binary_folds_preserve_labels(multiclass):
    X, y = generate_sub_ulp_rows([0, 1, 2, 10, 11, 12, 20, 21, 22]), list("aaabbbccc")
    problem = ClassificationProblem(X, y, oo, class_weight={"a": 0}, multiclass=multiclass)
    assert problem.leave_one_out().predictions() == list("bbbbbbccc")
    assert problem.cross_validate(3).predictions() == list("bbbbbbccc")


def test_exact_fold_without_first_class_preserves_labels():
    X = generate_sub_ulp_rows([0, 10, 11, 20, 21])
    result = ClassificationProblem(X, list("abbcc"), oo).leave_one_out()
    assert result.predictions() == list("bbbcc")


def test_regression_folds_in_ball_arithmetic_predict_values():
    y, options = [10, 20, 35, 45, 50, 70], {"C": 100, "epsilon": 1}
    X = generate_sub_ulp_rows(range(6))
    result = RegressionProblem(X, y, kernel=GaussianKernel(10**59), **options).cross_validate(3)
    rescaled = RegressionProblem(np.arange(6)[:, None], y, kernel=GaussianKernel(0.1), **options)
    expected = rescaled.cross_validate(3).predictions().numpy()
    assert result.predictions().numpy() == pytest.approx(expected, abs=1e-4)
