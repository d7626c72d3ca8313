"""Grid search, compared with scikit-learn's GridSearchCV."""

import threading
import time

import joblib
import numpy as np
import pytest
from conftest import skip_missing_dependency
from sage.all import QQ, ZZ, vector
from sklearn import svm
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from sage_svm import (
    ClassificationProblem,
    ConvergenceError,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    PrecomputedKernel,
    RegressionProblem,
    blobs,
    moons,
    tune,
)
from sage_svm.kernels.gram import DenseKernelMatrix
from sage_svm.utils import threads

GRID = {"C": [0.1, 1, 30], "gamma": [0.1, 2]}


def compute_reference_scores(estimator, X, y, groups=None, **options):
    name = type(estimator).__name__.lower()
    grid = {f"{name}__{key}": values for key, values in GRID.items()}
    search = GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, **options)
    return search.fit(X, y, groups=groups).cv_results_["mean_test_score"].reshape(3, 2)


@pytest.mark.parametrize("scoring", [None, "roc_auc", "f1"])
def test_scores_match_with_scaling_inside_each_fold(scoring):
    X, y = moons(150)
    X = X * [1, 1000]
    X[0, 0] = 40  # changes the scale of the folds that train on it, and only of those
    options = {"cv": GroupKFold(3), "groups": np.arange(150) // 10, "scoring": scoring}
    result = tune(ClassificationProblem(X, y, kernel=GaussianKernel()), tol=1e-8, **GRID, **options)
    assert result.scores().mean(axis=-1) == pytest.approx(
        compute_reference_scores(svm.SVC(tol=1e-8), X, y, **options), abs=1e-3
    )
    refitted = make_pipeline(StandardScaler(), svm.SVC(**result.best())).fit(X, y)
    assert result.model().predict(X) == refitted.predict(X).tolist()


def test_regression_scores_match_grid_search_cv():
    X, _ = moons(90)
    y, cv = np.sin(3 * X[:, 0]), KFold(3)
    result = tune(RegressionProblem(X, y, kernel=GaussianKernel()), cv=cv, tol=1e-8, **GRID)
    assert result.scores().mean(axis=-1) == pytest.approx(
        compute_reference_scores(svm.SVR(tol=1e-8), X, y, cv=cv), abs=1e-4
    )


def test_default_grids_select_accurate_model():
    X, y = blobs(150, 3)
    table, heat_map, model = tune(ClassificationProblem(X * 1e4, y, kernel=GaussianKernel()))
    assert len(str(table).splitlines()) == 27 and len(heat_map) > 25
    assert model.score(X * 1e4, y) > 0.85


def test_precomputed_kernel_is_sliced_by_rows_and_columns():
    X, y = blobs(60)
    gram = ClassificationProblem(X @ X.T, y, kernel=PrecomputedKernel())
    linear = ClassificationProblem(X, y)
    assert np.array_equal(
        tune(gram, C=[0.1, 9], tol=1e-8).scores(),
        tune(linear, C=[0.1, 9], scale=None, tol=1e-8).scores(),
    )


def test_failed_setting_is_reported():
    X, y = blobs(90, 3)
    result = tune(ClassificationProblem(X, y > 0, nu=0.5), nu=[0.5, 0.9])
    assert result.best() == {"nu": 0.5} and "largest feasible nu" in repr(result)


def test_tune_rejects_parameter_that_kernel_lacks():
    X, y = blobs(90, 3)
    with pytest.raises(TypeError, match="gamma cannot be tuned"):
        tune(ClassificationProblem(X, y), gamma=[1])


@pytest.mark.parametrize("name", ["C", "kernel"])
def test_tune_rejects_empty_list(name):
    with pytest.raises(ValueError, match=f"{name} is an empty list"):
        tune(ClassificationProblem(*blobs(10)), **{name: []})


def test_tune_rejects_one_class_problem_with_precomputed_kernel():
    with pytest.raises(ValueError, match="kernel cannot be precomputed"):
        tune(NoveltyProblem(np.eye(6), kernel=PrecomputedKernel()))


def test_tune_reports_fold_with_one_class():
    problem = ClassificationProblem([[0], [1], [5], [6]], list("aabb"))
    with pytest.raises(ConvergenceError, match="fold have only one class"):
        tune(problem, C=[1], cv=KFold(2))


@pytest.mark.parametrize("last_test_size", [10, 11])
def test_blas_limit_lasts_until_last_parallel_fold_ends(last_test_size):
    barrier, thread_counts = threading.Barrier(2, timeout=30), set()
    libraries = threads._get_blas_libraries().process_wide

    def record_thread_counts(estimator, X, y):
        barrier.wait()
        if len(y) == last_test_size:
            time.sleep(0.1)  # the other fold ends first
            thread_counts.update(library.num_threads for library in libraries)
        return 0.0

    with threadpool_limits(2, "blas"):
        tune(ClassificationProblem(*blobs(21)), C=[1], cv=2, n_jobs=2, scoring=record_thread_counts)
    assert thread_counts == ({1} if libraries else set())


def test_dask_workers_give_same_scores_without_sage():
    try:
        from distributed import Client
    except ImportError:
        skip_missing_dependency("dask.distributed is not installed")
    X, y = moons(120)
    problem = ClassificationProblem(X, [ZZ(v) for v in y], kernel=GaussianKernel())
    grid = {"C": [QQ(1) / 2, ZZ(8)], "gamma": [QQ(1) / 3, 1]}
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    with Client(n_workers=2, threads_per_worker=1, **local) as client:
        with joblib.parallel_config("dask"):
            remote = tune(problem, **grid)
        loaded = client.run(lambda: {"sage", "sage_svm"} & __import__("sys").modules.keys())
    assert np.array_equal(remote.scores(), tune(problem, **grid).scores())
    assert set().union(*loaded.values()) == {"sage_svm"}


def test_grid_accepts_sage_vector():
    problem = ClassificationProblem(*moons(40))
    assert np.array_equal(
        tune(problem, C=vector([1, 10]), cv=2).scores(), tune(problem, C=[1, 10], cv=2).scores()
    )


@pytest.mark.parametrize("scale", [None, "standard"])
@pytest.mark.parametrize("kernel", [GaussianKernel(0.01), LinearKernel()], ids=repr)
def test_gram_matrix_of_wide_rows_is_computed_once(kernel, scale, monkeypatch):
    random, calls = np.random.default_rng(0), []
    X = random.normal(size=(120, 80))
    y, cv = X[:, :4].sum(axis=1), KFold(3)
    from_evaluator = DenseKernelMatrix.from_evaluator
    monkeypatch.setattr(
        DenseKernelMatrix, "from_evaluator", lambda *a: calls.append(1) or from_evaluator(*a)
    )
    grid = {"C": [0.1, 3]} | ({} if kernel.is_linear else {"gamma": [0.01]})
    result = tune(
        RegressionProblem(X + 1e6, y, kernel=kernel), cv=cv, scale=scale, tol=1e-8, **grid
    )
    assert len(calls) == (3 if scale else 1)
    reference = svm.SVR(kernel="linear" if kernel.is_linear else "rbf", gamma=0.01, tol=1e-8)
    steps = make_pipeline(StandardScaler() if scale else "passthrough", reference)
    expected = GridSearchCV(steps, {"svr__C": grid["C"]}, cv=cv).fit(X, y).cv_results_
    assert result.scores().mean(axis=-1).ravel() == pytest.approx(
        expected["mean_test_score"], abs=1e-4
    )
