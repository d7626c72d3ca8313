"""The estimators compared with the baselines: scikit-learn, scikit-learn-intelex and LIBLINEAR."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from accuracy import check_kkt_violation
from common import (
    CACHE_SIZE_MB,
    GAUSSIAN_WORKLOADS,
    TOLERANCE,
    Options,
    TableRow,
    compute_geometric_mean,
    load_public_data,
    make_overlapping_blobs,
    print_table,
    time_call,
)
from scipy.sparse import csr_matrix
from sklearn import svm

from sage_svm import ClassificationProblem, estimators
from sage_svm.io.containers import to_dense

if TYPE_CHECKING:
    from types import ModuleType

    from sklearn.base import BaseEstimator

    from sage_svm.utils.typing import Array, Matrix

_PREDICTED_ROW_COUNT = 10_000
_DTYPES = ("float32", "float64")
_VARIANT_WORKLOADS: list[tuple[str, str, Options]] = [
    ("magic z", "SVC", {"kernel": "poly", "degree": 3, "gamma": 0.1, "coef0": 1}),
    ("magic z", "NuSVC", {"nu": 0.4, "gamma": 0.1}),
    ("magic z", "NuSVR", {"nu": 0.5, "gamma": 0.1}),
    ("magic z", "OneClassSVM", {"nu": 0.1, "gamma": 0.1}),
]
_KERNEL_HEADER = [
    "workload",
    *("fit: sage_svm", "scikit-learn", "intelex", "speedup", "KKT violation"),
    *("predict: sage_svm", "scikit-learn", "intelex", "speedup"),
]


class Timing(NamedTuple):
    """The times of an estimator's ``fit`` and ``predict``, and the fitted estimator."""

    fit_seconds: float
    predict_seconds: float
    estimator: BaseEstimator


def _format_title(data_name: str, estimator_name: str, options: Options) -> str:
    settings = (
        value if isinstance(value, str) else f"{name} {value:.3g}"
        for name, value in options.items()
    )
    return f"{data_name}, {estimator_name}, {', '.join(settings)}"


def _time_estimator(
    module: ModuleType, estimator_name: str, options: Options, X: Array, y: Array
) -> Timing:
    estimator = getattr(module, estimator_name)(tol=TOLERANCE, cache_size=CACHE_SIZE_MB, **options)
    fit_seconds, _ = time_call(lambda: estimator.fit(X, y))
    predict_seconds, _ = time_call(lambda: estimator.predict(X[:_PREDICTED_ROW_COUNT]))
    return Timing(fit_seconds, predict_seconds, estimator)


def _iter_kernel_rows(workloads: Iterable[tuple[str, str, Options]]) -> Iterator[TableRow]:
    import sklearnex.svm

    fit_speedups, predict_speedups = [], []
    for data_name, estimator_name, options in workloads:
        X, y = load_public_data(data_name)
        timing = _time_estimator(estimators, estimator_name, options, X, y)
        baselines = [  # for each library, one timing for each dtype
            [
                _time_estimator(module, estimator_name, options, X.astype(dtype), y)
                for dtype in _DTYPES
            ]
            for module in (svm, sklearnex.svm)
            if hasattr(module, estimator_name)
        ]
        fit_times = [min(run.fit_seconds for run in runs) for runs in baselines]
        predict_times = [min(run.predict_seconds for run in runs) for runs in baselines]
        padding = ["not available"] * (2 - len(baselines))
        fastest = min(itertools.chain(*baselines), key=lambda run: run.fit_seconds)
        violation = check_kkt_violation(data_name, timing.estimator, fastest.estimator, X, y)
        fit_speedups.append(min(fit_times) / timing.fit_seconds)
        predict_speedups.append(min(predict_times) / timing.predict_seconds)
        yield [
            _format_title(data_name, estimator_name, options),
            *(timing.fit_seconds, *fit_times, *padding, fit_speedups[-1], violation),
            *(timing.predict_seconds, *predict_times, *padding, predict_speedups[-1]),
        ]
    fit_mean, predict_mean = map(compute_geometric_mean, (fit_speedups, predict_speedups))
    yield ["geometric mean", "", "", "", fit_mean, "", "", "", "", predict_mean]


def report_gaussian() -> None:
    """Compare SVC and SVR with a Gaussian kernel on six public data sets."""
    print_table("Gaussian kernel", _KERNEL_HEADER, _iter_kernel_rows(GAUSSIAN_WORKLOADS))


def report_variants() -> None:
    """Compare the polynomial kernel, the nu formulations and the one-class SVM."""
    rows = _iter_kernel_rows(_VARIANT_WORKLOADS)
    print_table("Other kernels and formulations", _KERNEL_HEADER, rows)


def _compute_hinge_objective(X: Matrix, y: Array, C: float, w: Array, b: float) -> float:
    margins = np.where(y == y.max(), 1, -1) * (X @ w + b)
    return float(w @ w / 2 + C * np.maximum(0, 1 - margins).sum())


def _time_liblinear(
    X: Matrix, y: Array, C: float, compute_suboptimality: Callable[[BaseEstimator], float]
) -> tuple[float, float]:
    """
    Return LIBLINEAR's fit time and relative suboptimality.

    Its ``tol`` is lowered until the suboptimality is at most 1e-4, or a fit reaches ``max_iter``.
    """
    for tol in (1e-1, 1e-2, 1e-4):
        estimator = svm.LinearSVC(loss="hinge", C=C, tol=tol, random_state=0)
        seconds, _ = time_call(partial(estimator.fit, X, y))
        suboptimality = compute_suboptimality(estimator)
        if suboptimality <= 1e-4 or estimator.n_iter_ >= estimator.max_iter:
            break
    return seconds, suboptimality


def _measure_binary_hinge(X: Matrix, y: Array, C: float) -> list[float]:
    """Return both fit times, the speedup, and both relative suboptimalities."""
    reference = estimators.SVC(kernel="linear", C=C, tol=1e-9).fit(X, y)
    # The dual objective is a lower bound on the optimum.
    optimum = abs(reference.dual_coef_).sum() - (to_dense(reference.coef_) ** 2).sum() / 2

    def compute_suboptimality(estimator: BaseEstimator) -> float:
        w, b = to_dense(estimator.coef_)[0], estimator.intercept_[0]
        return _compute_hinge_objective(X, y, C, w, b) / optimum - 1

    seconds, model = time_call(lambda: estimators.SVC(kernel="linear", C=C).fit(X, y))
    suboptimality = compute_suboptimality(model)
    assert suboptimality <= 1e-4
    baseline_seconds, baseline_suboptimality = min(
        _time_liblinear(X.astype(dtype), y, C, compute_suboptimality) for dtype in _DTYPES
    )
    speedup = baseline_seconds / seconds
    return [seconds, baseline_seconds, speedup, suboptimality, baseline_suboptimality]


def _measure_one_vs_rest_hinge(X: Matrix, y: Array) -> list[float]:
    """Return both fit times, the speedup, and both suboptimalities of the summed objectives."""
    seconds, model = time_call(
        lambda: ClassificationProblem(X, y, multiclass="ovr").solve(tol=TOLERANCE / 5)
    )
    baseline = svm.LinearSVC(loss="hinge", tol=TOLERANCE, random_state=0)
    baseline_seconds = min(
        time_call(lambda dtype=dtype: baseline.fit(X.astype(dtype), y))[0] for dtype in _DTYPES
    )
    binary_models = model.pairs().values()
    optimum = float(sum(binary.objective() for binary in binary_models))

    def compute_suboptimality(hyperplanes: Iterable[tuple[Array, float]]) -> float:
        objective = sum(
            _compute_hinge_objective(X, y == label, 1, w, b)
            for label, (w, b) in zip(baseline.classes_, hyperplanes, strict=True)
        )
        return objective / optimum - 1

    hyperplanes = [(binary.weights().numpy(), float(binary.bias())) for binary in binary_models]
    return [
        seconds,
        baseline_seconds,
        baseline_seconds / seconds,
        compute_suboptimality(hyperplanes),
        compute_suboptimality(zip(baseline.coef_, baseline.intercept_, strict=True)),
    ]


def _iter_linear_rows() -> Iterator[TableRow]:
    speedups = []
    for data_name in ("magic z", "a9a", "skin_nonskin z"):
        X, y = load_public_data(data_name)
        X = csr_matrix(X) if data_name == "a9a" else X
        for C in (1, 100):
            seconds, baseline_seconds, speedup, *suboptimalities = _measure_binary_hinge(X, y, C)
            speedups.append(speedup)
            yield [f"{data_name}, C {C}", seconds, baseline_seconds, speedup, *suboptimalities]
    yield ["geometric mean", "", "", compute_geometric_mean(speedups), "", ""]
    X, y = load_public_data("sector_scale")
    yield ["sector_scale, one-vs-rest", *_measure_one_vs_rest_hinge(X, y)]


def report_linear() -> None:
    """Compare the linear kernel with LIBLINEAR, under the hinge loss."""
    header = ["workload", "sage_svm", "LIBLINEAR", "speedup"]
    header += ["suboptimality: sage_svm", "LIBLINEAR"]
    with warnings.catch_warnings(action="ignore"):
        print_table("Linear kernel", header, _iter_linear_rows())


def _make_embeddings(row_count: int, feature_count: int, class_count: int) -> tuple[Array, Array]:
    """Sample unit vectors with a nonzero mean and a power-law spectrum, like text embeddings."""
    rng, y = np.random.default_rng(row_count), np.arange(row_count) % class_count
    X = rng.normal(size=(row_count, feature_count))
    X += rng.normal(size=(class_count, feature_count))[y] * 0.15
    X = (X + 0.5) / np.arange(1, feature_count + 1) ** 0.4
    X = X @ np.linalg.qr(rng.normal(size=(feature_count, feature_count)))[0]
    return X / np.linalg.norm(X, axis=1, keepdims=True), y


def _time_linear_svc(module: ModuleType, X: Matrix, y: Array) -> tuple[float, float]:
    """Return the fit time of ``module.LinearSVC()``, and its squared hinge objective."""
    seconds, model = time_call(lambda: module.LinearSVC(random_state=0).fit(X, y), budget_seconds=1)
    positive_classes = model.classes_[-len(model.coef_) :]
    signs = np.where(y[:, None] == positive_classes, 1, -1)
    margins = signs * (X @ model.coef_.T + model.intercept_)
    return seconds, float((model.coef_**2).sum() / 2 + (np.maximum(0, 1 - margins) ** 2).sum())


def _iter_linear_svc_rows() -> Iterator[TableRow]:
    public_names = ("magic z", "skin_nonskin z", "letter_scale", "a9a")
    data_sets = {name: load_public_data(name) for name in public_names} | {
        "overlapping blobs, 200,000 x 50": make_overlapping_blobs(200_000, 50),
        "embeddings, 1,000 x 1,024, 5 classes": _make_embeddings(1_000, 1_024, 5),
        "embeddings, 5,000 x 768, 2 classes": _make_embeddings(5_000, 768, 2),
        "embeddings, 20,000 x 384, 10 classes": _make_embeddings(20_000, 384, 10),
        "sector_scale": load_public_data("sector_scale"),
    }
    speedups = []
    for title, (X, y) in data_sets.items():
        seconds, objective = _time_linear_svc(estimators, X, y)
        baseline_seconds, baseline_objective = _time_linear_svc(svm, X, y)
        ratio = objective / baseline_objective
        if ratio > 1 + 1e-6:
            raise AssertionError(f"{title}: the objective is {ratio} times the baseline's")
        speedups.append(baseline_seconds / seconds)
        yield [title, seconds, baseline_seconds, speedups[-1], ratio - 1]
    yield ["geometric mean", "", "", compute_geometric_mean(speedups), ""]


def report_linear_defaults() -> None:
    """Compare ``LinearSVC()`` with scikit-learn's."""
    header = ["workload", "sage_svm", "scikit-learn", "speedup", "relative objective difference"]
    with warnings.catch_warnings(action="ignore"):
        print_table("LinearSVC with its defaults", header, _iter_linear_svc_rows())


def _iter_overhead_rows() -> Iterator[TableRow]:
    X, y = load_public_data("heart_scale")
    operations = {
        "fit": lambda model: model.fit(X, y),
        "predict one row": lambda model: model.predict(X[:1]),
    }
    for kernel in ("rbf", "linear"):
        models = [module.SVC(kernel=kernel) for module in (estimators, svm)]
        for operation_name, operation in operations.items():
            milliseconds, baseline_milliseconds = (
                1e3 * time_call(partial(operation, model), max_runs=500)[0] for model in models
            )
            title = f"heart_scale, {kernel}, {operation_name}"
            yield [title, milliseconds, baseline_milliseconds, baseline_milliseconds / milliseconds]


def report_overhead() -> None:
    """Compare the fixed cost of a call, on a small problem."""
    header = ["workload", "sage_svm", "scikit-learn", "speedup"]
    print_table("A small problem (milliseconds)", header, _iter_overhead_rows())
