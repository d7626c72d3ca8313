"""The Sage interface: solving, exact proofs, regularisation paths, model selection and plots."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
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
from sklearn import svm
from sklearn.model_selection import GridSearchCV, LeaveOneOut, StratifiedKFold, cross_val_predict

from sage_svm import (
    ClassificationProblem,
    GaussianKernel,
    LinearKernel,
    NoveltyProblem,
    RegressionProblem,
    blobs,
    estimators,
    read_data,
    tune,
)

if TYPE_CHECKING:
    from sage_svm.problems.base import Problem
    from sage_svm.utils.typing import Array


def _solve_dense_qp(X: Array, y: Array) -> float:
    """Return the optimum of the linear SVM with C = 1, from cvxopt with dense P and G."""
    from cvxopt import matrix, solvers

    n, signed_rows = len(y), X * y[:, None]
    G, h = np.vstack([-np.eye(n), np.eye(n)]), np.repeat([0.0, 1.0], n)
    arrays = (signed_rows @ signed_rows.T, -np.ones(n), G, h, 1.0 * y[None], np.zeros(1))
    solution = solvers.qp(*map(matrix, arrays), options={"show_progress": False})
    return float(-solution["primal objective"])


def _solve_with_libsvm(X: Array, y: Array) -> float:
    """Return the optimum of the linear SVM with C = 1, from scikit-learn's SVC."""
    model = svm.SVC(kernel="linear", cache_size=CACHE_SIZE_MB).fit(X, y)
    return float(np.abs(model.dual_coef_).sum() - (model.coef_**2).sum() / 2)


def _iter_linear_solve_rows() -> Iterator[TableRow]:
    for row_count, feature_count, baseline_name, solve_baseline in (
        (2000, 10, "dense cvxopt", _solve_dense_qp),
        (20_000, 20, "scikit-learn SVC", _solve_with_libsvm),
    ):
        X, y = make_overlapping_blobs(row_count, feature_count)
        baseline_seconds, optimum = time_call(partial(solve_baseline, X, y))
        for solver in ("auto", "cvxopt"):
            seconds, model = time_call(
                lambda X=X, y=y, solver=solver: ClassificationProblem(X, y).solve(solver=solver)
            )
            assert abs(model.objective() / optimum - 1) < 1e-5
            title = f"n {row_count:,}, d {feature_count}, solver {solver}"
            yield [title, seconds, baseline_name, baseline_seconds, baseline_seconds / seconds]


def report_linear_solve() -> None:
    """Compare a linear ``solve()`` with dense cvxopt and with scikit-learn's SVC."""
    header = ["workload", "sage_svm", "baseline", "baseline time", "speedup"]
    print_table("Linear problems in Sage", header, _iter_linear_solve_rows())


def _measure_interfaces(data_name: str, estimator_name: str, options: Options) -> TableRow:
    """Time ``solve()`` and the estimator alternately, so that drift affects both equally."""
    X, y = load_public_data(data_name)
    estimator = getattr(estimators, estimator_name)(cache_size=CACHE_SIZE_MB, **options)

    def solve_problem() -> object:
        problem = build_problem(X, y, estimator_name, options)
        return problem.solve(tol=TOLERANCE, cache_size=CACHE_SIZE_MB)

    calls = solve_problem, partial(estimator.fit, X, y)
    rounds = [[time_call(call, budget_seconds=0.5)[0] for call in calls] for _ in range(5)]
    solve_seconds, fit_seconds = map(min, zip(*rounds, strict=True))
    return [data_name, solve_seconds, fit_seconds, solve_seconds / fit_seconds]


def report_interfaces() -> None:
    """Compare ``solve()`` with the estimators on the same problems."""
    header = ["workload", "constructor and solve()", "estimator", "ratio"]
    rows = (_measure_interfaces(*workload) for workload in GAUSSIAN_WORKLOADS)
    print_table("The two interfaces", header, rows)


def _solve_and_verify(problem: Problem) -> str:
    assert problem.solve(exact=True).verify().is_optimal()
    return "optimal"


def _describe_exact_support(problem: Problem) -> str:
    return f"{len(problem.solve(exact=True).support())} support vectors"


def _describe_path(X: Array, y: Array) -> str:
    return f"{len(ClassificationProblem(X, y).path().pieces())} pieces"


def _format_written_out_derivation(problem: Problem) -> str:
    """Derive on a copy of ``problem``, which has no cached derivation."""
    return repr(problem.with_options().derivation(written_out=True))


def _time_derivations(row_count: int) -> str:
    X, y = blobs(row_count)
    problems = [
        ClassificationProblem(X, y, kernel=GaussianKernel()),
        NoveltyProblem(X),
        ClassificationProblem(X, y, nu=0.5),
        RegressionProblem(X[::2], y[::2], nu=0.5, kernel=GaussianKernel()),
    ]
    times = [
        time_call(partial(_format_written_out_derivation, problem), max_runs=1)[0]
        for problem in problems
    ]
    return f"{max(times):.2f} s for the slowest"


def _iter_exact_rows() -> Iterator[TableRow]:
    heart, magic, svmguide = map(load_public_data, ("heart_scale", "magic", "svmguide1"))
    cs229 = read_data(DATA_DIRECTORY / "cs229_q1.csv").split(0.7, shuffle=False)[0]
    model = ClassificationProblem(*blobs(10_000), kernel=GaussianKernel(1)).solve()
    calls = {
        "exact solve and proof, linear, heart_scale": lambda: _solve_and_verify(
            ClassificationProblem(*heart)
        ),
        "exact solve and proof, linear, unscaled magic": lambda: _solve_and_verify(
            ClassificationProblem(*magic)
        ),
        "solve and proof in balls, Gaussian, heart_scale": lambda: _solve_and_verify(
            ClassificationProblem(*heart, 1, GaussianKernel(1 / 13))
        ),
        "exact solve, Gaussian, scaled svmguide1": lambda: _describe_exact_support(
            ClassificationProblem(*svmguide, 2, GaussianKernel(2), scale="range")
        ),
        "the same, and its proof": lambda: _solve_and_verify(
            ClassificationProblem(*svmguide, 2, GaussianKernel(2), scale="range")
        ),
        "derivation, nu-regression": lambda: (
            f"{len(repr(RegressionProblem(*cs229, nu=0.5).derivation()).splitlines())} lines"
        ),
        "four derivations written out at the size limit": lambda: _time_derivations(100),
        "exact path, 69 rows of cs229_q1": lambda: _describe_path(*cs229),
        "exact path, linear heart_scale": lambda: _describe_path(*heart),
        "plot of a decision boundary": lambda: (
            f"{len(model.support()):,} support vectors, {len(model.plot())} primitives"
        ),
    }
    for title, call in calls.items():
        yield [title, *time_call(call)]


def report_exact_computations() -> None:
    """Time exact solves and their proofs, derivations, regularisation paths and a plot."""
    header = ["workload", "seconds", "result"]
    print_table("Exact solves, derivations, paths and plots", header, _iter_exact_rows())


def _load_scaled_svmguide() -> tuple[Array, Array]:
    """Return svmguide1 with each feature scaled to [-1, 1]."""
    X, y = load_public_data("svmguide1")
    return 2 * (X - X.min(axis=0)) / np.ptp(X, axis=0) - 1, y


def report_grid_search() -> None:
    """Compare ``tune`` with ``GridSearchCV`` on the same grid and folds."""
    X, y = _load_scaled_svmguide()
    grid = {"C": [0.1, 1, 10, 100, 1000], "gamma": [0.125, 0.5, 2, 8, 32]}
    cv = StratifiedKFold(5, shuffle=True, random_state=0)
    problem = ClassificationProblem(X, y, kernel=GaussianKernel())
    seconds, result = time_call(lambda: tune(problem, cv=cv, scale=None, **grid))
    baseline_seconds, search = time_call(
        lambda: GridSearchCV(svm.SVC(), grid, cv=cv, n_jobs=2).fit(X, y), budget_seconds=10
    )
    differences = result.scores().mean(axis=-1).ravel() - search.cv_results_["mean_test_score"]
    max_difference = round(np.abs(differences).max() * len(y))
    header = ["workload", "tune", "GridSearchCV", "speedup", "largest score difference, in rows"]
    title = "5 x 5 grid, 5 folds, scaled svmguide1"
    row = [title, seconds, baseline_seconds, baseline_seconds / seconds, max_difference]
    print_table("Model selection", header, [row])


def _measure_leave_one_out(gamma: float | str) -> TableRow:
    X, y = _load_scaled_svmguide()
    seconds, result = time_call(ClassificationProblem(X, y, 2, GaussianKernel(gamma)).leave_one_out)
    baseline_seconds, baseline_labels = time_call(
        lambda: cross_val_predict(svm.SVC(C=2, gamma=gamma), X, y, cv=LeaveOneOut(), n_jobs=2)
    )
    mismatch_count = int(np.sum(baseline_labels != result.predictions()))
    title = f"scaled svmguide1, C 2, gamma {gamma}"
    return [title, seconds, baseline_seconds, baseline_seconds / seconds, mismatch_count]


def _iter_default_tuning_rows() -> Iterator[TableRow]:
    X, y = load_public_data("cadata")
    subsets = {"first": np.arange(len(y)), "random": np.random.default_rng(1).permutation(len(y))}
    for subset_name, order in subsets.items():
        indices = order[:2000]
        for kernel in (LinearKernel(), GaussianKernel()):
            problem = RegressionProblem(X[indices], y[indices], kernel=kernel)
            seconds, result = time_call(partial(tune, problem))
            skipped_count = int(np.isnan(result.scores()[..., 0]).sum())
            title = f"{subset_name} 2,000 rows of cadata, {kernel.name}"
            yield [title, seconds, skipped_count, result.best_score()]


def report_evaluation() -> None:
    """Compare ``leave_one_out`` with one fit per row, and time ``tune`` on its default grid."""
    header = ["workload", "leave_one_out", "scikit-learn", "speedup", "predictions that differ"]
    print_table("Leave-one-out", header, map(_measure_leave_one_out, (2, "scale")))
    header = ["workload", "tune", "settings skipped", "best R^2"]
    print_table("Default tuning", header, _iter_default_tuning_rows())
