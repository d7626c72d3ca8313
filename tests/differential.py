"""
Differential testing: seeded, numerically difficult problems, and every method of solving them.

A label is *wrong* if it differs from the reference's at a row where the reference's |f| exceeds
1% of its median. A regression prediction is wrong if its error exceeds 1% of both the targets'
median absolute deviation and the reference prediction's distance from the median target.
"""

import collections
import contextlib
import itertools
import pickle
import warnings
from unittest import mock

import numpy as np
from sage.all import oo
from sklearn import svm
from sklearn.exceptions import ConvergenceWarning

from sage_svm import (
    ClassificationProblem,
    ConvergenceError,
    GaussianKernel,
    LaplacianKernel,
    LinearKernel,
    NotSeparableError,
    NoveltyProblem,
    PolynomialKernel,
    RegressionProblem,
    SizeLimitError,
    estimators,
    load_model,
    tune,
)
from sage_svm.formulations.base import ZeroMarginError
from sage_svm.solvers import decomposition

FORMULATIONS = [
    "hinge",
    "hard",
    "squared",
    "no bias",
    "three classes",
    "nu",
    "nu, no bias",
    "epsilon regression",
    "nu regression",
    "one class",
]
ESTIMATOR_NAMES = {
    "hinge": "SVC",
    "hard": "SVC",
    "three classes": "SVC",
    "nu": "NuSVC",
    "epsilon regression": "SVR",
    "nu regression": "NuSVR",
    "one class": "OneClassSVM",
}
KERNELS = {
    "linear": lambda gamma, degree, coef0: LinearKernel(),
    "poly": lambda gamma, degree, coef0: PolynomialKernel(degree, gamma, coef0),
    "rbf": lambda gamma, degree, coef0: GaussianKernel(gamma),
    "laplacian": lambda gamma, degree, coef0: LaplacianKernel(gamma),
}
NO_MODEL_ERRORS = (NotSeparableError, ZeroMarginError)


class RandomCase:
    """The data, kernel and options of one problem, determined by ``seed``."""

    def __init__(
        self,
        seed,
        row_count_range=(6, 40),
        outlier_values=(999, 1e6, 1e9),
        log10_C_range=(-4, 6),
        formulations=FORMULATIONS,
    ):
        self.seed, self.rng = seed, np.random.default_rng(seed)
        self.formulation = formulations[seed % len(formulations)]
        self._sample_data(int(self.rng.integers(*row_count_range)), outlier_values)
        self._sample_options(log10_C_range)

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def _sample_data(self, row_count, outlier_values):
        rng, feature_count = self.rng, self.choose_option(1, 2, 2, 3, 5)
        class_count = 3 if self.formulation == "three classes" else 2
        if rng.random() < 0.6:
            y = np.arange(row_count - row_count % class_count) % class_count
        else:
            is_minority = rng.random(row_count - class_count) < 0.3
            y = np.append(range(class_count), is_minority * (class_count - 1))
        separation = 6 if self.formulation == "hard" else self.choose_option(0, 1, 1, 3)
        X = rng.normal(size=(len(y) + 12, feature_count))
        means = rng.normal(size=(class_count, feature_count))
        X[: len(y)] += separation * means[y] / feature_count**0.5
        X = np.round(X * self.choose_option(1, 2, 5)) if rng.random() < 0.6 else np.round(X, 2)
        X, self.new_rows = X[: len(y)] + self.choose_option(0, 0, 5), X[len(y) :]
        if rng.random() < 0.4:  # duplicate rows within each class
            for row in rng.choice(len(y), len(y) // 2):
                X[row] = X[rng.choice(np.flatnonzero(y == y[row]))]
        self.is_regression = "regression" in self.formulation
        if self.is_regression:
            y = np.round(X[:, 0] + y + rng.normal(size=len(y)), self.choose_option(0, 1))
        if outlier_values and rng.random() < 0.4:
            X[rng.integers(len(X)), rng.integers(feature_count)] = self.choose_option(
                *outlier_values
            )
        self.X, self.y = X, None if self.formulation == "one class" else y
        self.weights = self.choose_option(
            None, None, rng.integers(1, 4, len(y)), rng.integers(1, 30, len(y)) / 10
        )

    def _sample_options(self, log10_C_range):
        self.kernel = self.choose_option("linear", "linear", "poly", "rbf", "rbf", "laplacian")
        self.kernel_parameters = {
            "gamma": self.choose_option("scale", "scale", 0.1, 1),
            "degree": self.choose_option(2, 3),
            "coef0": self.choose_option(0, 1),
        }
        C = float(f"1e{self.rng.integers(log10_C_range[0], log10_C_range[1] + 1)}")
        nu, max_nu = self.choose_option(0.05, 0.1, 0.25, 0.5, 0.5, 0.75, 0.9), 1
        if self.formulation == "nu":
            weights = np.ones(len(self.y)) if self.weights is None else self.weights
            max_nu = 2 * np.bincount(self.y, weights).min() / weights.sum()
        class_weight = self.choose_option(None, None, "balanced", {0: 2})
        self.options = {
            "hinge": {"C": C, "class_weight": class_weight},
            "hard": {"C": oo},
            "squared": {"C": C, "loss": "squared_hinge"},
            "no bias": {"C": C, "fit_bias": False},
            "three classes": {"C": C, "class_weight": class_weight},
            "nu": {"nu": nu if nu < max_nu else round(0.9 * max_nu, 3)},
            "nu, no bias": {"nu": nu, "fit_bias": False},
            "epsilon regression": {"C": C, "epsilon": self.choose_option(0, 0.1, 0.5)},
            "nu regression": {"C": C, "nu": nu},
            "one class": {"nu": nu},
        }[self.formulation]

    def __repr__(self):
        parameters = "" if self.kernel == "linear" else self.kernel_parameters
        return (
            f"seed {self.seed}: {self.formulation}, {self.options}, {self.kernel} {parameters}, "
            f"{self.X.shape}, largest value {self.X.max():g}"
        )

    @property
    def evaluation_rows(self):
        """The rows on which predictions are compared: the training rows, then ``new_rows``."""
        return np.vstack([self.X, self.new_rows])

    def build_problem(self, holdout_count=0):
        """Return the problem, with ``holdout_count`` extra rows of weight 0 for ``tune``."""
        indices = np.append(range(len(self.X)), range(holdout_count)).astype(int)
        weights = self.weights
        if holdout_count:
            weights = np.ones(len(self.X)) if weights is None else weights
            weights = np.append(weights, [0] * holdout_count)
        kernel = KERNELS[self.kernel](**self.kernel_parameters)
        options = {"kernel": kernel, "sample_weight": weights, **self.options}
        if self.y is None:
            return NoveltyProblem(self.X[indices], **options)
        problem_class = RegressionProblem if self.is_regression else ClassificationProblem
        return problem_class(self.X[indices], self.y[indices], **options)

    def fit_estimator(self):
        estimator_class = getattr(estimators, ESTIMATOR_NAMES[self.formulation])
        estimator = estimator_class(kernel=self.kernel, **self.options, **self.kernel_parameters)
        return estimator.fit(self.X, self.y, self.weights)


class Reference:
    """The expected predictions on a case's rows, and a mask of those far from the boundary."""

    def __init__(self, case, predictions, decision_values):
        self.case, self.predictions = case, np.array(predictions, float)
        magnitudes = np.abs(np.array(decision_values, float)).reshape(len(self.predictions), -1)
        median_magnitudes = np.median(magnitudes[: len(case.X)], axis=0)
        self.is_decisive = (magnitudes > median_magnitudes / 100).all(axis=1)

    @classmethod
    def from_exact_solution(cls, case):
        model = case.build_problem().solve(exact=True)
        decision_values = model.decision_function(case.evaluation_rows)
        entries = decision_values.list()
        if hasattr(entries[0], "rad"):  # treat a ball that contains 0 as 0
            entries = [0 if ball.contains_zero() else ball for ball in entries]
        entries = [float(entry) for entry in entries]
        predictions = entries if case.is_regression else model.predict(case.evaluation_rows)
        return cls(case, predictions, entries)

    @classmethod
    def from_scikit_learn(cls, case):
        """Fit scikit-learn with the problem's gamma and weights; None if it does not converge."""
        problem = case.build_problem()
        options = case.options | case.kernel_parameters
        options.pop("class_weight", None)
        options |= {"gamma": float(problem.kernel().gamma), "tol": 1e-7, "max_iter": 2_000_000}
        estimator = getattr(svm, ESTIMATOR_NAMES[case.formulation])(kernel=case.kernel, **options)
        try:
            with warnings.catch_warnings(action="error", category=ConvergenceWarning):
                estimator.fit(case.X, case.y, problem._spec.sample.weights)
        except (ConvergenceWarning, ValueError):  # ValueError: the solution is not finite
            return None
        predictions = estimator.predict(case.evaluation_rows)
        if case.is_regression:
            return cls(case, predictions, predictions)
        estimator.decision_function_shape = "ovo"
        decision_values = estimator.decision_function(case.evaluation_rows)
        has_reliable_sign = np.abs(decision_values) > 10 * options["tol"]
        return cls(case, predictions, np.where(has_reliable_sign, decision_values, 0))

    def find_wrong_rows(self, predictions):
        predictions = np.array(list(predictions), float)
        if not self.case.is_regression:
            return np.flatnonzero(self.is_decisive & (predictions != self.predictions))
        median_target = np.median(self.case.y)
        deviations = np.abs(self.case.y - median_target)
        median_deviation = np.median(deviations[deviations > 0]) if deviations.any() else 1
        tolerances = np.maximum(median_deviation, np.abs(self.predictions - median_target)) / 100
        return np.flatnonzero(np.abs(predictions - self.predictions) > tolerances)


@contextlib.contextmanager
def patch_initial_dtype(dtype):
    with mock.patch.object(decomposition, "select_initial_dtype", lambda problem: dtype):
        yield


def build_methods(case, output_directory):
    """Return, by name, each method of predicting the case's rows."""
    problem, rows = case.build_problem(), case.evaluation_rows

    def build_solver_method(solver):
        return lambda: problem.solve(solver=solver).predict(rows)

    def build_dtype_method(dtype):
        def predict_rows():
            with patch_initial_dtype(dtype):
                return problem.solve(solver="decomposition", tol=1e-3).predict(rows)

        return predict_rows

    def predict_after_reload():
        problem.solve().save(output_directory / "model")
        return load_model(output_directory / "model").predict(rows)

    def predict_in_tune():
        predictions, row_count = [], len(case.X)

        def record_predictions(estimator, X, y, sample_weight=None):
            predictions.append(estimator.predict(rows))
            return 0.0

        grid = {name: [case.options[name]] for name in ("C", "nu") if name in case.options}
        if case.kernel != "linear":
            grid["gamma"] = [case.kernel_parameters["gamma"]]
        with mock.patch("sage_svm.model_selection.tuning.Tuning"):  # skip the final refit
            split = [(np.arange(row_count), np.arange(row_count, row_count + 2))]
            tune(
                case.build_problem(2),
                cv=split,
                scoring=record_predictions,
                scale=None,
                n_jobs=1,
                **grid,
            )
        return predictions[0]

    def predict_after_unpickling():
        return pickle.loads(pickle.dumps(case.fit_estimator())).predict(rows)

    methods = {"solve(), saved and reloaded": predict_after_reload}
    if case.kernel == "linear" or len(case.X) <= 1000:  # these two factor the Gram matrix
        methods |= {
            "cvxopt": build_solver_method("cvxopt"),
            "newton": build_solver_method("newton"),
        }
    methods["decomposition in float64"] = build_dtype_method(np.float64)
    methods["decomposition in float32"] = build_dtype_method(np.float32)
    if case.kernel == "linear":
        methods["coordinate"] = build_solver_method("coordinate")
    if case.formulation in ESTIMATOR_NAMES:
        methods["estimator"] = predict_after_unpickling
    if case.y is not None:
        methods["tune"] = predict_in_tune
    return methods


def cache_outcome(method):
    """Return a function that replays the predictions or the error of ``method``."""
    try:
        predictions = method()
    except (ConvergenceError, *NO_MODEL_ERRORS) as error:
        return mock.Mock(side_effect=error)
    return lambda: predictions


class OutcomeCounter:
    """Counts of outcomes by method, with a report of each mismatch and unexpected error."""

    def __init__(self):
        self.counts, self.mismatch_reports, self.error_reports = collections.Counter(), [], []

    def compare_methods(self, case, reference, methods):
        """If ``reference`` is None the problem has no model, so an error is expected."""
        self.counts["problems"] += 1
        for name, method in methods.items():
            try:
                actual = method()
            except (ConvergenceError, *NO_MODEL_ERRORS) as error:
                outcome = "correct" if reference is None else "error"
                if reference is not None:
                    self.error_reports.append(f"{case}: {name}: {error}")
            else:
                wrong_rows = "all" if reference is None else reference.find_wrong_rows(actual)
                outcome = "wrong" if len(wrong_rows) else "correct"
                if len(wrong_rows):
                    self.mismatch_reports.append(f"{case}: {name}: rows {wrong_rows}")
            self.counts[name, outcome] += 1

    def compare_with_exact(self, case, output_directory):
        try:
            reference = Reference.from_exact_solution(case)
        except NO_MODEL_ERRORS:
            reference = None
            self.counts["problems with no model"] += 1
        except ConvergenceError:
            self.counts["problems that balls cannot decide"] += 1
            return
        self.compare_methods(case, reference, build_methods(case, output_directory))

    def compare_with_scikit_learn(self, case, output_directory):
        """If any method differs from scikit-learn, use the exact solution as the reference."""
        if case.kernel == "laplacian":
            case.kernel = "rbf"
        reference = Reference.from_scikit_learn(case)
        if reference is None:
            self.counts["problems on which scikit-learn does not converge"] += 1
            return
        methods = {
            name: cache_outcome(method)
            for name, method in build_methods(case, output_directory).items()
        }
        first_pass = OutcomeCounter()
        first_pass.compare_methods(case, reference, methods)
        if first_pass.mismatch_reports or first_pass.error_reports:
            try:
                exact = Reference.from_exact_solution(case)
            except NO_MODEL_ERRORS:
                self.counts["problems with no model, for which scikit-learn gives one"] += 1
                reference = None
            except (ConvergenceError, SizeLimitError):
                pass
            else:
                if len(exact.find_wrong_rows(reference.predictions)):
                    self.counts["problems on which scikit-learn is wrong"] += 1
                reference = exact
        self.compare_methods(case, reference, methods)

    def count_outcomes(self, *outcomes):
        return sum(count for key, count in self.counts.items() if key[-1] in outcomes)

    def __str__(self):
        outcomes = ("correct", "wrong", "error")
        names = sorted({key[0] for key in self.counts if isinstance(key, tuple)})
        lines = [f"{key}: {count:,}" for key, count in self.counts.items() if isinstance(key, str)]
        lines += [
            f"{name}: "
            + ", ".join(f"{self.counts[name, outcome]:,} {outcome}" for outcome in outcomes)
            for name in names
        ]
        return "\n".join(itertools.chain(lines, self.mismatch_reports, self.error_reports))
