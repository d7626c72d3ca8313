"""
Out-of-fold predictions, their report, and the calibration of probabilities from them.

``Classifier.calibrated`` calls this module, so it imports no model class.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import sage.all as sage

from sage_svm.formulations.calibration import Calibration
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import get_margin_scale
from sage_svm.formulations.targets import VotingRule
from sage_svm.io.arrays import EncodedLabels, RealArray
from sage_svm.model_selection.folds import (
    CrossValidator,
    Fold,
    Split,
    build_predictor,
    choose_fold_count,
    generate_splits,
)
from sage_svm.models.functions import SubproblemOptimum
from sage_svm.models.outcomes import compute_outcomes
from sage_svm.models.reports import (
    build_classification_section,
    build_regression_section,
    compute_confusion_matrix,
    compute_rmse,
)
from sage_svm.models.solving import solve_in_floats
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.utils.display import Displayable, Section
from sage_svm.utils.progress import report_step
from sage_svm.utils.typing import Array, Label, Scalar

if TYPE_CHECKING:
    from sage.plot.graphics import Graphics

    from sage_svm.utils.typing import FreeModuleElement, SageMatrix

_MAX_CVXOPT_VARIABLES = 100  # up to this size cvxopt, which is accurate to rounding, is fast


def fit_training_set(
    spec: ProblemSpec, tol: float, warm_starts: list[Array] | None = None
) -> list[SubproblemOptimum]:
    """Solve each subproblem of ``spec``, with the exact fallbacks that ``solve()`` has."""
    options = SolverOptions(tol=tol, progress=False, max_cvxopt_variables=_MAX_CVXOPT_VARIABLES)
    solutions = solve_in_floats(spec.validate_consistency(), options, warm_starts)
    return [SubproblemOptimum.from_solution(spec, s, k) for k, s in enumerate(solutions)]


class OutOfFoldPredictions:
    """
    Each row's outcome and decision values, from a model that was not trained on it.

    ``margins`` holds the functional margin of the function behind each value; dividing by it makes
    the values of different folds comparable. A value is NaN if the fold lacked one of that
    function's classes.
    """

    def __init__(self, spec: ProblemSpec) -> None:
        spec.require_numbers()
        self.spec = spec
        self.outcomes = np.zeros(len(spec), int if spec.rule.has_labels else float)
        self.values = np.full((len(spec), spec.rule.function_count), np.nan)
        self.margins = np.ones_like(self.values)

    def record_predictions(
        self, optima: Sequence[SubproblemOptimum], row_indices: Array, preprocessed_rows: RealArray
    ) -> None:
        """Store the predictions of ``optima`` for ``preprocessed_rows`` at ``row_indices``."""
        rule, fold_rule = self.spec.rule, optima[0].spec.rule
        predictor = build_predictor(optima[0].spec, [optimum.float_solution for optimum in optima])
        values = predictor.compute_values(preprocessed_rows.values)
        self.outcomes[row_indices] = compute_outcomes(optima, predictor, preprocessed_rows, values)
        self.values[row_indices] = np.nan
        if not (isinstance(rule, VotingRule) and isinstance(fold_rule, VotingRule)):
            self.values[row_indices] = values
        elif fold_rule.is_one_vs_rest == rule.is_one_vs_rest:
            index_by_pair = {pair: k for k, pair in enumerate(rule.pairs)}
            block = np.ix_(row_indices, np.array([index_by_pair[pair] for pair in fold_rule.pairs]))
            self.values[block] = values
            self.margins[block] = [get_margin_scale(float(optimum.margin)) for optimum in optima]

    def fit_fold(self, split: Split, tol: float, warm_starts: list[Array] | None = None) -> None:
        """Fit the training rows of ``split``, and record the predictions for its test rows."""
        fold = Fold(self.spec, split)
        optima = fit_training_set(fold.train, tol, warm_starts)
        test_rows = fold.train.metadata.preprocess_rows(fold.get_test_points())
        self.record_predictions(optima, fold.test_indices, test_rows)


def cross_validate_splits(
    spec: ProblemSpec, splits: list[Split], tol: float
) -> OutOfFoldPredictions:
    """Return the out-of-fold predictions. The test sets must partition the rows."""
    out_of_fold = OutOfFoldPredictions(spec)
    all_test_indices = np.concatenate([test_indices for _, test_indices in splits])
    if not np.array_equal(np.sort(all_test_indices), np.arange(len(spec))):
        raise ValueError("cv must test each row exactly once; tune() accepts any splitter")
    for k, split in enumerate(splits):
        report_step(k / len(splits))
        if len(np.intersect1d(*split)):
            raise ValueError(f"the training and test indices of fold {k} of cv overlap")
        out_of_fold.fit_fold(split, tol)
    return out_of_fold


def calibrate_out_of_fold(
    spec: ProblemSpec, rule: VotingRule, margins: dict[int, Scalar], cv: CrossValidator | None
) -> Calibration:
    """
    Fit a classifier's Platt sigmoids to the out-of-fold decision values of its training rows.

    ``margins`` maps the subproblem index of each function of ``rule`` to its functional margin.
    """
    splits = generate_splits(spec, choose_fold_count(spec, 5) if cv is None else cv, None)
    out_of_fold = cross_validate_splits(spec, splits, 1e-4)
    values = (out_of_fold.values / out_of_fold.margins)[:, list(margins)]
    values *= [get_margin_scale(float(margin)) for margin in margins.values()]
    labels = EncodedLabels(spec.rule.classes, spec.sample.target)
    true_classes = rule.encode_targets(labels, len(spec))
    return Calibration.fit(rule, values, true_classes, spec.sample_weight.values)


class Validation(Displayable):
    """
    The out-of-fold prediction for each row. It prints as a report.

    EXAMPLES::

        sage: from sage_svm import *
        sage: ClassificationProblem([[0], [1], [2], [7], [9]], list('aabbb')).leave_one_out()
        Soft-margin SVM (C = 1) with LinearKernel() on 5 rows of 1 feature
        Each row was left out in turn; ... needed a new solve.
        Cross-validated accuracy ...
    """

    def __init__(
        self, out_of_fold: OutOfFoldPredictions, test_sets: Iterable[Array], description: str
    ) -> None:
        self._out_of_fold, self._test_sets, self._description = out_of_fold, test_sets, description
        self._spec = spec = out_of_fold.spec
        self._rule, self._outcomes = spec.rule, out_of_fold.outcomes
        is_one_class = spec.targets.to_array() is None
        self._targets = np.ones(len(spec)) if is_one_class else spec.sample.target

    def _score_rows(self, rows: Array | slice) -> Scalar:
        weights = self._spec.sample_weight.values[rows]
        if not weights.any():
            return sage.RDF("nan")
        return sage.RDF(self._rule.score(self._outcomes[rows], self._targets[rows], weights))

    def _score_with_class_weights(self) -> float:
        return float(self._rule.score(self._outcomes, self._targets, self._spec.sample.weights))

    def score(self) -> Scalar:
        """
        Return the accuracy or `R^2` of all predictions; for one class, the fraction of inliers.

        Rows are weighted by their sample weights.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem(*blobs()).cross_validate().score() > 0.9
            True
        """
        return self._score_rows(slice(None))

    def fold_scores(self) -> list[Scalar]:
        """
        Return the score of each fold.

        EXAMPLES::

            sage: from sage_svm import *
            sage: len(ClassificationProblem(*blobs()).cross_validate(4).fold_scores())
            4
        """
        return [self._score_rows(rows) for rows in self._test_sets]

    def predictions(self) -> list[Label] | FreeModuleElement:
        """
        Return each row's predicted label, or a vector of the predicted numbers.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [7], [9]], list('aabbb'), C=oo)
            sage: P.leave_one_out().predictions()
            ['a', 'a', 'a', 'b', 'b']
        """
        predictions = self._rule.decode_outcomes(self._outcomes)
        return predictions.tolist() if self._rule.has_labels else sage.vector(sage.RDF, predictions)

    def decision_values(self) -> FreeModuleElement | SageMatrix:
        """
        Return each row's decision value; with several functions, a matrix with one per column.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [3], [5]], list('aabb'), C=oo)
            sage: P.leave_one_out().decision_values()  # abs tol 1e-6
            (-2.0, -0.333333333, 0.0, 3.0)
        """
        values = self._out_of_fold.values.copy()
        return sage.matrix(values) if values.shape[1] > 1 else sage.vector(values.ravel())

    def confusion_matrix(self) -> SageMatrix:
        """
        Return the counts by true class (matrix rows) and predicted class (matrix columns).

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [1], [2], [7], [9]], list('aabbb'), C=oo)
            sage: P.leave_one_out().confusion_matrix()
            [2 0]
            [1 2]
        """
        if not isinstance(self._rule, VotingRule):
            raise ValueError("confusion_matrix() needs a classification problem")
        counts = compute_confusion_matrix(self._rule, self._outcomes, self._targets)
        return sage.matrix(sage.ZZ, counts.tolist())

    def _require_regression(self, operation: str) -> None:
        if self._rule.has_labels:
            raise ValueError(f"{operation} needs a regression problem")

    def rmse(self) -> Scalar:
        """
        Return the root mean squared error of a regression, weighted by the sample weights.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = RegressionProblem([[0], [1], [2]], [0, 1, 2], C=oo, epsilon=0)
            sage: P.leave_one_out().rmse() < 1e-6
            True
        """
        self._require_regression("rmse()")
        weights = self._spec.sample_weight.values
        return sage.RDF(compute_rmse(self._outcomes - self._targets, weights))

    def plot(self, **options: object) -> Graphics:
        """
        Plot a regression's predictions against the actual targets.

        EXAMPLES::

            sage: from sage_svm import *
            sage: RegressionProblem([[0], [1], [2]], [0, 1, 2]).leave_one_out().plot()
            Graphics object consisting of 2 graphics primitives
        """
        from sage_svm.plotting.curves import plot_predicted_against_actual

        self._require_regression("plot()")
        return plot_predicted_against_actual(
            self._outcomes, self._targets, "Cross-validated", options
        )

    def _build_sections(self) -> list[Section]:
        metadata, rule, heading = self._spec.metadata, self._rule, "Cross-validated"
        outcomes, targets = self._outcomes, self._targets
        sections = [Section(metadata.description(), self._description)]
        if isinstance(rule, VotingRule):
            values = self._out_of_fold.values / self._out_of_fold.margins
            sections.append(build_classification_section(heading, rule, outcomes, targets, values))
        elif rule.has_labels:
            sections.append(Section(f"Held-out rows inside: {np.mean(outcomes > 0):.1%}"))
        else:
            sections.append(build_regression_section(heading, outcomes, targets))
        if metadata.has_sample_weights:
            score = f"{rule.score_name} {float(self.score()):{rule.score_style}}"
            error = "" if rule.has_labels else f", RMSE {float(self.rmse()):.7g}"
            sections.append(Section(f"By sample weight: {score}{error}"))
        return sections
