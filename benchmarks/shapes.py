"""
The estimators compared with the baselines over many data shapes.

The environment variables ``SEED`` and ``CELLS`` set the seed and the number of random shapes.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from accuracy import check_kkt_violation
from baselines import Timing
from common import (
    CACHE_SIZE_MB,
    DATA_DIRECTORY,
    TOLERANCE,
    Options,
    TableRow,
    compute_geometric_mean,
    load_public_data,
    print_table,
    time_call,
)
from scipy.sparse import csr_matrix
from sklearn import svm
from sklearn.datasets import load_wine, make_classification
from sklearn.metrics.pairwise import rbf_kernel

from sage_svm import estimators

if TYPE_CHECKING:
    from types import ModuleType

    from sage_svm.utils.typing import Array, Matrix

_SHAPE_COUNT = int(os.environ.get("CELLS", "40"))
_MAX_OPERATIONS = 3e10  # rows squared times features; bounds the slowest baseline's time
_PREDICTED_ROW_COUNT = 5_000
_REPEAT_BELOW_SECONDS = 2  # a faster fit is timed in two rounds, to reduce noise
_HEADER = ["workload", "fit", "speedup", "speedup over float64", "predict", "speedup"]


@dataclass(frozen=True)
class Shape:
    """The dimensions of a synthetic problem, and its options. Regression has ``class_count=0``."""

    row_count: int
    feature_count: int
    class_count: int = 2
    kernel: str = "rbf"
    C: float = 1.0
    is_sparse: bool = False
    dtype: str = "float64"
    seed: int = 0

    @classmethod
    def from_rng(cls, rng: np.random.Generator) -> Shape:
        """Sample the sizes log-uniformly and the other fields uniformly, within the cost limits."""
        while True:
            row_count, feature_count = (
                round(np.exp(rng.uniform(*np.log(bounds))))
                for bounds in ((40, 100_000), (2, 20_000))
            )
            kernel = str(rng.choice(["linear", "rbf", "rbf", "poly", "precomputed"]))
            class_count = int(rng.choice([0, 0, 2, 2, 2, 3, 10, 30, 100]))
            is_sparse = feature_count >= 100 and kernel != "precomputed" and rng.random() < 0.3
            if (
                row_count**2 * (feature_count + 12) <= _MAX_OPERATIONS
                and row_count >= 8 * class_count
                and (kernel != "precomputed" or row_count <= 8_000)
            ):
                C = float(rng.choice([0.1, 1, 30]))
                dtype = str(rng.choice(["float32", "float64"]))
                seed = int(rng.integers(2**31))
                return cls(row_count, feature_count, class_count, kernel, C, is_sparse, dtype, seed)

    def generate_data(self) -> tuple[Matrix, Array]:
        """Return rows of mean squared norm 1, and targets that depend on up to 50 features."""
        rng = np.random.default_rng(self.seed)
        informative_count, cluster_count = min(self.feature_count, 50), self.class_count or 2
        y = np.arange(self.row_count) % cluster_count
        X = rng.normal(size=(self.row_count, self.feature_count))
        means = rng.normal(size=(cluster_count, informative_count))
        X[:, :informative_count] += means[y] * 2.5 / informative_count**0.5
        if self.is_sparse:
            densities = np.where(np.arange(self.feature_count) < informative_count, 0.5, 0.02)
            X *= rng.random(X.shape) < densities
        X /= np.sqrt((X * X).sum(axis=1).mean())
        if not self.class_count:
            signal = X[:, :informative_count] @ rng.normal(size=informative_count)
            y = np.sin(signal / signal.std()) + rng.normal(size=self.row_count) / 5
        if self.kernel == "precomputed":
            X = rbf_kernel(X, gamma=1)
        return (csr_matrix(X, dtype=self.dtype) if self.is_sparse else X.astype(self.dtype)), y

    def __str__(self) -> str:
        size = f"{self.row_count:,} x {self.feature_count:,}"
        storage = f"sparse {self.dtype}" if self.is_sparse else self.dtype
        task = f"{self.class_count} classes" if self.class_count else "regression"
        return f"{size}, {storage}, {task}, {self.kernel}, C {self.C:g}"


@dataclass(frozen=True)
class Workload:
    """A data set, with the name and the parameters of the estimator to fit on it."""

    title: str
    X: Matrix
    y: Array
    estimator_name: str
    options: Options

    def time_estimator(self, module: ModuleType, dtype: str | None = None) -> Timing:
        """Time the estimator of ``module``, on ``X`` converted to ``dtype`` if that is given."""
        X = self.X if dtype is None else self.X.astype(dtype)
        estimator_class = getattr(module, self.estimator_name)
        estimator = estimator_class(tol=TOLERANCE, cache_size=CACHE_SIZE_MB, **self.options)
        fit_seconds, _ = time_call(lambda: estimator.fit(X, self.y), 0.3, max_runs=30)
        test_rows = X[:_PREDICTED_ROW_COUNT]
        predict_seconds, _ = time_call(lambda: estimator.predict(test_rows), 0.1, max_runs=30)
        return Timing(fit_seconds, predict_seconds, estimator)


def _iter_worst_case_workloads() -> Iterator[Workload]:
    """Yield the workloads on which the baselines are most competitive."""
    for shape in (
        Shape(200, 20_000, 2, "linear", 1),
        Shape(200, 20_000, 2, "rbf", 1),
        Shape(400, 4_096, 40, "linear", 1),
        Shape(5_000, 768, 2, "linear", 0.01),
        Shape(5_000, 768, 2, "rbf", 1),
        Shape(3_000, 128, 100, "rbf", 1),
        Shape(3_000, 20, 2, "precomputed", 1),
    ):
        X, y = make_classification(
            shape.row_count,
            shape.feature_count,
            n_informative=min(shape.feature_count - 2, 30),
            n_classes=shape.class_count,
            random_state=0,
        )
        if shape.kernel == "precomputed":
            X = rbf_kernel(X, gamma=1 / X.var() / shape.feature_count)
        yield Workload(str(shape), X, y, "SVC", {"kernel": shape.kernel, "C": shape.C})
    with np.load(DATA_DIRECTORY / "golub.npz") as golub:
        yield Workload("golub, linear", golub["X"], golub["y"], "SVC", {"kernel": "linear"})
    yield Workload("wine, rbf", *load_wine(return_X_y=True), "SVC", {})
    yield Workload("iris, rbf", *load_public_data("iris"), "SVC", {"gamma": 0.1})
    data_name = "fashion_mnist_20k, odd against even"
    yield Workload(data_name, *load_public_data(data_name), "SVC", {"C": 10, "gamma": 0.01})


def _iter_random_workloads() -> Iterator[Workload]:
    rng = np.random.default_rng(int(os.environ.get("SEED", "0")))
    for _ in range(_SHAPE_COUNT):
        shape = Shape.from_rng(rng)
        estimator_name = "SVC" if shape.class_count else "SVR"
        options = {"kernel": shape.kernel, "C": shape.C, "gamma": 1, "coef0": 1}
        yield Workload(str(shape), *shape.generate_data(), estimator_name, options)


def _time_libraries(workload: Workload) -> list[Timing]:
    """Time sage_svm, scikit-learn, intelex in float64 and intelex in float32, in that order."""
    import sklearnex.svm

    libraries = [
        (estimators, None),
        (svm, "float64"),
        (sklearnex.svm, "float64"),
        (sklearnex.svm, "float32"),
    ]
    timings = [workload.time_estimator(*library) for library in libraries]
    for index, first in enumerate(timings):
        if first.fit_seconds < _REPEAT_BELOW_SECONDS:
            second = workload.time_estimator(*libraries[index])
            timings[index] = Timing(
                min(first.fit_seconds, second.fit_seconds),
                min(first.predict_seconds, second.predict_seconds),
                second.estimator,
            )
    return timings


def _iter_result_rows(workloads: Iterator[Workload]) -> Iterator[TableRow]:
    # Load the compiled loops first, so that the timings exclude it.
    import sage_svm.kernels.compiled_loops
    import sage_svm.solvers.compiled_smo  # noqa: F401

    speedups = []
    for workload in workloads:
        (fit_seconds, predict_seconds, model), *baselines = _time_libraries(workload)
        fastest = min(baselines, key=lambda run: run.fit_seconds)
        check_kkt_violation(workload.title, model, fastest.estimator, workload.X, workload.y)
        fit_speedup = fastest.fit_seconds / fit_seconds
        float64_speedup = min(run.fit_seconds for run in baselines[:2]) / fit_seconds
        predict_speedup = min(run.predict_seconds for run in baselines) / predict_seconds
        speedups.append((fit_speedup, float64_speedup, predict_speedup))
        yield [
            workload.title,
            *(fit_seconds, fit_speedup, float64_speedup),
            *(predict_seconds, predict_speedup),
        ]
    for title, aggregate in (("geometric mean", compute_geometric_mean), ("worst", min)):
        fit_speedup, float64_speedup, predict_speedup = map(aggregate, zip(*speedups, strict=True))
        yield [title, "", fit_speedup, float64_speedup, "", predict_speedup]


def report_worst_case_shapes() -> None:
    """Compare on few rows of many features, on many classes, and on precomputed kernels."""
    with warnings.catch_warnings(action="ignore"):
        print_table("Worst-case shapes", _HEADER, _iter_result_rows(_iter_worst_case_workloads()))


def report_random_shapes() -> None:
    """Compare on randomly sampled shapes."""
    with warnings.catch_warnings(action="ignore"):
        print_table("Random shapes", _HEADER, _iter_result_rows(_iter_random_workloads()))
