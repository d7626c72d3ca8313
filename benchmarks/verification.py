"""The cost of ``verify()`` on floating-point models, relative to the fit and to the baselines."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from common import (
    CACHE_SIZE_MB,
    DATA_DIRECTORY,
    GAUSSIAN_WORKLOADS,
    TOLERANCE,
    Options,
    TableRow,
    build_problem,
    load_public_data,
    make_overlapping_blobs,
    print_table,
    time_call,
)
from processes import measure_peak_memory
from sklearn import svm

from sage_svm import ClassificationProblem, GaussianKernel, read_data

if TYPE_CHECKING:
    from sage_svm.problems.base import Problem
    from sage_svm.utils.typing import Array
    from sage_svm.verification.certificate import Certificate

_DEFAULT_TOLERANCE = 1e-6  # that of solve()


def _iter_workloads() -> Iterator[tuple[str, tuple[Array, Array], str, Options]]:
    """Yield a title, the data, an estimator name and the estimator's parameters."""
    for data_name, estimator_name, options in GAUSSIAN_WORKLOADS:
        yield data_name, load_public_data(data_name), estimator_name, options
    options = {"C": 1, "gamma": 0.05}
    yield "Gaussian, 300,000 x 20", make_overlapping_blobs(300_000, 20), "SVC", options
    yield "linear, 1,000,000 x 20", make_overlapping_blobs(1_000_000, 20), "SVC", {"C": 1}


def _time_solve_and_verify(
    create_problem: Callable[[], Problem], tol: float
) -> tuple[float, float, Certificate]:
    """
    Return the minimum times of ``solve`` and ``verify`` in up to five runs, and the certificate.

    Each run creates a new problem, so that no result is cached.
    """
    solve_times: list[float] = []
    verify_times: list[float] = []
    while len(solve_times) < 5 and sum(solve_times) + sum(verify_times) < 5:
        problem = create_problem()
        start = time.perf_counter()
        model = problem.solve(tol=tol, cache_size=CACHE_SIZE_MB)
        solve_end = time.perf_counter()
        certificate = model.verify()
        verify_times.append(time.perf_counter() - solve_end)
        solve_times.append(solve_end - start)
    return min(solve_times), min(verify_times), certificate


def _measure_memory(data: tuple[Array, Array], estimator_name: str, options: Options) -> list[int]:
    """Return the peak MB above the imports in a new process, after ``solve`` and ``verify``."""
    directory = str(Path(__file__).parent)
    imports = f"sys.path.insert(0, {directory!r}); from {__name__} import build_problem"
    statement = (
        f"model = build_problem(X, y, {estimator_name!r}, {options}).solve(); "
        "print(get_peak_mb()); model.verify()"
    )
    solve_mb, import_mb, verify_mb = measure_peak_memory(imports, statement, data)
    return [round(solve_mb - import_mb), round(verify_mb - import_mb)]


def _iter_verification_rows() -> Iterator[TableRow]:
    for title, data, estimator_name, options in _iter_workloads():
        create_problem = partial(build_problem, *data, estimator_name, options)
        solve_seconds, verify_seconds, certificate = _time_solve_and_verify(
            create_problem, _DEFAULT_TOLERANCE
        )
        repr_seconds, _ = time_call(certificate.__repr__, max_runs=1)
        yield [
            title,
            *(solve_seconds, verify_seconds, verify_seconds / solve_seconds, repr_seconds),
            float(certificate.relative_gap()),
            *_measure_memory(data, estimator_name, options),
        ]


def report_verification() -> None:
    """Compare the time and memory of ``verify`` with those of ``solve``."""
    header = ["workload", "solve()", "verify()", "ratio", "repr()", "relative gap"]
    header += ["MB, solve()", "MB, with verify()"]
    print_table("Cost of verification", header, _iter_verification_rows())


def _iter_verified_fit_rows() -> Iterator[TableRow]:
    import sklearnex.svm

    baselines = (svm, "float64"), (sklearnex.svm, "float32"), (sklearnex.svm, "float64")
    for data_name, estimator_name, options in GAUSSIAN_WORKLOADS:
        X, y = load_public_data(data_name)
        create_problem = partial(build_problem, X, y, estimator_name, options)
        times = [
            sum(_time_solve_and_verify(create_problem, tol)[:2])
            for tol in (TOLERANCE, _DEFAULT_TOLERANCE)
        ]
        baseline_times = []
        for module, dtype in baselines:
            estimator_class = getattr(module, estimator_name)
            estimator = estimator_class(tol=TOLERANCE, cache_size=CACHE_SIZE_MB, **options)
            baseline_times.append(time_call(partial(estimator.fit, X.astype(dtype), y))[0])
        sklearn_seconds, *intelex_times = baseline_times
        speedups = [min(baseline_times) / seconds for seconds in times]
        yield [data_name, *times, sklearn_seconds, min(intelex_times), *speedups]


def report_verified_fits() -> None:
    """Compare ``solve`` plus ``verify`` with the baselines' fits, which have no proof."""
    header = ["workload", "sage_svm, tol 1e-3", "sage_svm, tol 1e-6", "scikit-learn", "intelex"]
    header += ["speedup, 1e-3", "speedup, 1e-6"]
    print_table("Verified fits against the baselines", header, _iter_verified_fit_rows())


def _iter_proved_label_rows() -> Iterator[TableRow]:
    for data_name, C, gamma, scale in (
        ("a9a", 1, 0.05, None),
        ("svmguide1", 2, 2, "range"),
        ("letter_scale", 16, 4, None),
    ):
        train = read_data(DATA_DIRECTORY / f"{data_name}.svm.xz")
        test = read_data(DATA_DIRECTORY / f"{data_name}.t.svm.xz")
        model = ClassificationProblem(*train, C, GaussianKernel(gamma), scale=scale).solve()
        seconds, is_proved = time_call(partial(model.verify().label_is_proved, test.X), max_runs=1)
        title = f"{data_name}, C {C}, gamma {gamma}"
        yield [title, f"{len(test):,}", f"{np.mean(is_proved):.2%}", seconds]


def report_proved_labels() -> None:
    """Measure the fraction of test labels that are proved equal to those of the optimum."""
    header = ["workload", "test rows", "proved", "seconds"]
    print_table("Proved labels", header, _iter_proved_label_rows())
