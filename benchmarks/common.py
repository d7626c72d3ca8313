"""Settings, data sets, timing and table output that the benchmarks share."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.datasets import load_iris

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    LinearKernel,
    RegressionProblem,
    read_data,
)
from sage_svm.io.containers import to_dense

if TYPE_CHECKING:
    from sage_svm.problems.base import Problem
    from sage_svm.utils.typing import Array

type Options = dict[str, Any]
type TableRow = list[object]

DATA_DIRECTORY = (
    Path(os.environ.get("SAGE_SVM_SHARED", Path(__file__).parents[2] / "shared")) / "data"
)
TOLERANCE = 1e-3
CACHE_SIZE_MB = 2000

# Each workload is a data set name, an estimator name and the estimator's parameters.
GAUSSIAN_WORKLOADS: list[tuple[str, str, Options]] = [
    ("magic z", "SVC", {"C": 10, "gamma": 0.1}),
    ("a9a", "SVC", {"C": 1, "gamma": 0.05}),
    ("skin_nonskin z", "SVC", {"C": 1, "gamma": 1}),
    ("letter_scale", "SVC", {"C": 16, "gamma": 4}),
    ("fashion_mnist_20k z", "SVC", {"C": 10, "gamma": 1 / 784}),
    ("cadata z", "SVR", {"C": 1, "gamma": 0.5, "epsilon": 0.1}),
]


@functools.cache
def load_public_data(name: str) -> tuple[Array, Array]:
    """Return ``X, y`` of a public data set, standardised if ``name`` ends in " z"."""
    if name == "iris":
        return load_iris(return_X_y=True)
    if name == "fashion_mnist_20k, odd against even":
        X, y = load_public_data("fashion_mnist_20k")
        return X / 255, y % 2
    stem, _, suffix = name.partition(" ")
    X, y = read_data(DATA_DIRECTORY / f"{stem}.svm.xz")
    X = X if stem == "sector_scale" else np.array(to_dense(X))
    if suffix == "z":
        X = (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 0, X.std(axis=0), 1)
        y = (y - y.mean()) / y.std() if stem == "cadata" else y
    return X, np.array(y)


def make_overlapping_blobs(row_count: int, feature_count: int) -> tuple[Array, Array]:
    """Sample two unit-variance Gaussian classes, labelled -1 and 1, whose means are 2 apart."""
    y = np.arange(row_count) % 2 * 2 - 1
    X = np.random.default_rng(0).normal(size=(row_count, feature_count))
    X += y[:, None] / feature_count**0.5
    return X, y


def build_problem(X: Array, y: Array, estimator_name: str, options: Options) -> Problem:
    """Return the problem that SVC or SVR solves. The kernel is linear if there is no gamma."""
    problem_options = {name: value for name, value in options.items() if name != "gamma"}
    kernel = GaussianKernel(options["gamma"]) if "gamma" in options else LinearKernel()
    problem_class = RegressionProblem if estimator_name == "SVR" else ClassificationProblem
    return problem_class(X, y, kernel=kernel, **problem_options)


def time_call[T](
    function: Callable[[], T], budget_seconds: float = 3, max_runs: int = 7
) -> tuple[float, T]:
    """
    Return the minimum run time of ``function`` in seconds, and its last result.

    It runs at least once, and then until ``budget_seconds`` or ``max_runs`` is reached.
    """
    times: list[float] = []
    time.sleep(0.12)  # wait for the previous library's threads to stop busy-waiting
    while not times or (len(times) < max_runs and sum(times) < budget_seconds):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table with floats to three digits, flushing after each row."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|", flush=True)
    for row in rows:
        cells = (
            f"{float(f'{cell:.3g}'):g}" if isinstance(cell, float) else str(cell) for cell in row
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def compute_geometric_mean(ratios: Sequence[float]) -> float:
    """Return the geometric mean of ``ratios``."""
    return float(np.exp(np.mean(np.log(ratios))))
