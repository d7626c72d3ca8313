"""The model class of each task: binary and multiclass classification, regression and novelty."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np
import sage.all as sage
from sage.matrix.matrix0 import Matrix as SageMatrix
from sage.modules.free_module_element import FreeModuleElement

from sage_svm.formulations.calibration import Calibration
from sage_svm.formulations.enclosing_ball import EnclosingBall
from sage_svm.formulations.targets import VotingRule, mark_near_ties
from sage_svm.io.arrays import EncodedLabels, RealArray, validate_column
from sage_svm.io.scalars import compute_median
from sage_svm.models.base import Model
from sage_svm.models.reports import (
    build_classification_section,
    build_regression_section,
    compute_confusion_matrix,
    compute_rmse,
)
from sage_svm.models.single import SingleModel
from sage_svm.utils.display import Section, format_count
from sage_svm.utils.progress import track_progress
from sage_svm.utils.typing import Array, Column, Label, NewRows, Scalar

if TYPE_CHECKING:
    from sage.plot.graphics import Graphics

    from sage_svm.model_selection.folds import CrossValidator
    from sage_svm.plotting.view import FunctionPlotData


class Classifier(Model):
    """The base class of :class:`BinaryModel` and :class:`MulticlassModel`."""

    @property
    def _vote(self) -> VotingRule:
        assert isinstance(self._rule, VotingRule)
        return self._rule

    def classes(self) -> list[Label]:
        """
        Return the labels in increasing order. Of two, the second is the positive class.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [1]], ['spam', 'ham']).solve().classes()
            ['ham', 'spam']
        """
        return list(self._vote.classes.tolist())

    def predict(self, X: NewRows) -> list[Label] | Label:
        """
        Return a list with the label of each row, or the label of a single row.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [4]], ['cold', 'hot']).solve()
            sage: model.predict([[1], [5]]), model.predict([3])
            (['cold', 'hot'], 'hot')
        """
        labels = self._vote.decode_outcomes(self._predict_outcomes(X)).tolist()
        return labels[0] if self._metadata.is_single_row(X) else labels

    def score(self, X: NewRows, y: Column) -> Scalar:
        """
        Return the accuracy.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [4]], [0, 1]).solve().score([[1], [3]], [0, 0])
            0.5
        """
        outcomes = self._predict_outcomes(X)
        return self._compute_accuracy(outcomes, self._vote.encode_targets(y, len(outcomes)))

    @cached_property
    def _training_outcomes(self) -> tuple[Array, Array]:
        """The predicted and the true class of each training row, evaluating few rows again."""
        optima, vote = self._get_optima("the training accuracy"), self._vote
        rows, codes = optima[0].spec.rows, optima[0].spec.sample.target
        assert isinstance(self._metadata.rule, VotingRule)
        truth = vote.encode_targets(EncodedLabels(self._metadata.rule.classes, codes), len(rows))
        outcomes, is_undecided = truth.copy(), np.full(len(rows), self._is_exact)
        if not self._is_exact:
            values = [optimum.training_values for optimum in optima]
            covers_all_rows = len(optima) == 1 or vote.is_one_vs_rest
            if covers_all_rows:
                outcomes[optima[0].solution.rows] = vote.compute_outcomes(np.column_stack(values))
            for optimum, f in zip(optima, values, strict=True):
                # A row that is classified correctly in all its class's pairs wins the vote.
                subproblem = optimum.solution.subproblem
                margins = np.abs(f) if covers_all_rows else f * subproblem.sample.target
                is_undecided[subproblem.rows[margins <= 1e-6 * compute_median(np.abs(f))]] = True
            if vote.is_one_vs_rest:
                is_undecided |= mark_near_ties(np.column_stack(values)).any(axis=1)
            elif not covers_all_rows:
                is_undecided |= ~np.isin(truth, np.array(vote.pairs))
        is_undecided &= truth >= 0
        if is_undecided.any():
            outcomes[is_undecided] = self._compute_outcomes(
                rows if is_undecided.all() else rows.select_rows(is_undecided)
            )
        return outcomes[truth >= 0], truth[truth >= 0]

    def _index_by_label_pair(
        self, models: list[BinaryModel]
    ) -> dict[tuple[Label, Label], BinaryModel]:
        labels = self.classes()
        return {
            (None if a is None else labels[a], labels[b]): model
            for (a, b), model in zip(self._vote.pairs, models, strict=True)
        }

    def _compute_training_score(self) -> Scalar:
        return self._compute_accuracy(*self._training_outcomes)

    def _prepare_test_data(self, X: NewRows, y: Column | None) -> tuple[RealArray, Array]:
        """Return the preprocessed rows of ``X`` and the class indices of ``y``."""
        if y is None:
            raise ValueError("y is required when X is given")
        rows = self._prepare_input(X)
        truth = self._vote.encode_targets(y, len(rows))
        if (truth < 0).any():
            row = int((truth < 0).argmax())
            raise ValueError(f"row {row} of y has a label that is not among {self.classes()}")
        return rows, truth

    def confusion_matrix(self, X: NewRows | None = None, y: Column | None = None) -> SageMatrix:
        """
        Count rows by true class (down) and predicted class (across); by default the training rows.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [4]], [0, 1])
            sage: P.solve().confusion_matrix([[1], [3]], [0, 0])
            [1 1]
            [0 0]
        """
        if X is None:
            outcomes, truth = self._training_outcomes
        else:
            rows, truth = self._prepare_test_data(X, y)
            outcomes = self._compute_outcomes(rows)
        return sage.matrix(sage.ZZ, compute_confusion_matrix(self._vote, outcomes, truth).tolist())

    def _build_metrics_section(self, dataset_name: str, X: NewRows, y: Column) -> Section:
        rows, truth = self._prepare_test_data(X, y)
        values = self._predictor.compute_values(rows.values)
        outcomes = self._compute_outcomes(rows, values)
        return build_classification_section(dataset_name, self._vote, outcomes, truth, values)

    @track_progress("calibrating")
    def calibrated(
        self, X: NewRows | None = None, y: Column | None = None, *, cv: CrossValidator | None = None
    ) -> Self:
        """
        Return the same model with :meth:`probabilities`, which are saved with it.

        They are fitted on held-out rows: ``X`` and ``y``, or else the training rows,
        cross-validated in ``cv`` folds (default: 5). They are estimates, and carry no proof.
        :meth:`predict` is unchanged, so near the boundary its label need not be the most probable.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem(*blobs()).solve()
            sage: model.calibrated().predict([3, 3]) == model.predict([3, 3])
            True
        """
        if X is None and y is None:
            from sage_svm.model_selection.cross_validation import calibrate_out_of_fold

            spec = self._get_spec("calibrated() with no X and y")
            margins = {function.index: function.margin for function in self._functions}
            sigmoids = calibrate_out_of_fold(spec, self._vote, margins, cv)
        elif X is None or cv is not None:
            raise ValueError("give either X and y, or cv")
        else:
            rows, truth = self._prepare_test_data(X, y)
            values = self._predictor.compute_values(rows.values)
            sigmoids = Calibration.fit(self._vote, values, truth, np.ones(len(truth)))
        return type(self)(
            self._functions, self._stored_expansion, self._stored_support_count, sigmoids
        )

    def _compute_probabilities(self, X: NewRows) -> Array:
        if self._calibration is None:
            raise ValueError("only a calibrated model has probabilities; use model.calibrated()")
        values = self._predictor.compute_values(self._prepare_input(X).values)
        return self._calibration.compute_probabilities(self._vote, values)

    def probabilities(self, X: NewRows) -> SageMatrix | FreeModuleElement:
        """
        Return the probability of each of :meth:`classes`, with a row for each row of ``X``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: p = ClassificationProblem(*blobs()).solve().calibrated().probabilities([3, 3])
            sage: p[1] > 0.95, abs(sum(p) - 1) < 1e-12
            (True, True)
        """
        matrix = sage.matrix(sage.RDF, self._compute_probabilities(X))
        return matrix[0] if self._metadata.is_single_row(X) else matrix


class BinaryModel(Classifier, SingleModel):
    """A model of two classes, or one pair of a :class:`MulticlassModel`."""

    _task = "binary"

    def rho(self) -> Scalar:
        """
        Return the decision function's value on the margin: 1, unless ``nu`` was given.

        EXAMPLES::

            sage: from sage_svm import *
            sage: ClassificationProblem([[0], [4]], [0, 1], nu=1/2).solve(exact=True).rho()
            4
        """
        return self._get_margin_level()

    def pairs(self) -> dict[tuple[Label, Label], BinaryModel]:
        """
        Return ``{(negative, positive): self}``, like :meth:`MulticlassModel.pairs`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: list(ClassificationProblem([[0], [4]], ['no', 'yes']).solve().pairs())
            [('no', 'yes')]
        """
        return self._index_by_label_pair([self])

    def _get_function_plot_data(self) -> FunctionPlotData:
        from sage_svm.plotting.view import HullPlotData

        data = super()._get_function_plot_data()
        if not self.formulation().has_nearest_points:
            return data
        return replace(
            data, get_hulls=lambda: HullPlotData(self.row_weights(), bool(self.bounded_support()))
        )

    def _get_parameter_rows(self) -> list[list[object]]:
        support, *others = super()._get_parameter_rows()
        return [support, ["positive class", str(self.classes()[self._vote.pairs[0][1]])], *others]

    def _build_full_report(self) -> list[Section]:
        outcomes, truth = self._training_outcomes
        values = self._get_optimum("a report").training_values.astype(float)[:, None]
        auc_values = values if len(values) == len(truth) else None  # None if a class has weight 0
        accuracy = build_classification_section("Training", self._vote, outcomes, truth, auc_values)
        return [self._build_summary_section(self._get_full_report_rows()), accuracy]


class _BinaryOnlyMethod:
    """A method of ``BinaryModel``; on a multiclass model its lookup fails and names ``pairs()``."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, model: Model | None, owner: type) -> Self:
        if model is None:
            return self
        raise AttributeError(
            f"a model of more than two classes has no {self._name}; "
            "it belongs to each of the two-class models in pairs()"
        )


class MulticlassModel(Classifier):
    """A model of more than two classes, made of two-class models."""

    _task = "multiclass"

    bias = _BinaryOnlyMethod()
    bias_interval = _BinaryOnlyMethod()
    bounded_support = _BinaryOnlyMethod()
    duality_gap = _BinaryOnlyMethod()
    expression = _BinaryOnlyMethod()
    has_unique_bias = _BinaryOnlyMethod()
    has_unique_multipliers = _BinaryOnlyMethod()
    margin = _BinaryOnlyMethod()
    margin_levels = _BinaryOnlyMethod()
    multipliers = _BinaryOnlyMethod()
    objective = _BinaryOnlyMethod()
    rho = _BinaryOnlyMethod()
    slacks = _BinaryOnlyMethod()
    table = _BinaryOnlyMethod()
    unknowns = _BinaryOnlyMethod()
    variables = _BinaryOnlyMethod()
    weights = _BinaryOnlyMethod()

    def __dir__(self) -> list[str]:
        """Exclude the binary-only methods from tab completion."""
        members = vars(MulticlassModel)
        return [n for n in super().__dir__() if not isinstance(members.get(n), _BinaryOnlyMethod)]

    def pairs(self) -> dict[tuple[Label, Label], BinaryModel]:
        """
        Return the two-class models, by their negative and their positive label.

        Their multipliers and row numbers refer to the whole data. One against the rest
        has ``None`` for the negative label.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = ClassificationProblem([[0], [2], [6]], list('abc')).solve(exact=True)
            sage: {pair: part.bias() for pair, part in model.pairs().items()}
            {('a', 'b'): -1, ('a', 'c'): -1, ('b', 'c'): -2}
        """
        return self._index_by_label_pair([BinaryModel([function]) for function in self._functions])

    def _get_report_rows(self) -> list[list[object]]:
        scheme = "one against the rest" if self._vote.is_one_vs_rest else "one against one"
        description = (
            f"{len(self.classes())}, in {format_count(len(self._functions), 'model')} of {scheme}"
        )
        return [["classes", description], ["support vectors", self._format_support_count()]]

    def _build_full_report(self) -> list[Section]:
        accuracy = build_classification_section(
            "Training", self._vote, *self._training_outcomes, None
        )
        return [self._build_summary_section(self._get_report_rows()), accuracy]


class RegressionModel(SingleModel):
    """A fitted ``RegressionProblem``."""

    _task = "regression"

    def predict(self, X: NewRows) -> FreeModuleElement | Scalar:
        """
        Return the predicted targets.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = RegressionProblem([[0], [2]], [0, 4], C=10, epsilon=1)
            sage: P.solve(exact=True).predict([[5]])
            (6)
        """
        return self.decision_function(X)

    def epsilon(self) -> Scalar:
        """
        Return half the width of the tube, as given or as found by ``nu``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: RegressionProblem([[0], [1], [2]], [0, 1, 0], nu=1/2).solve(exact=True).epsilon()
            1/2
        """
        return self._get_margin_level()

    def score(self, X: NewRows, y: Column) -> Scalar:
        """
        Return the coefficient of determination, `R^2`.

        EXAMPLES::

            sage: from sage_svm import *
            sage: X, y = [[0], [2]], [0, 4]
            sage: RegressionProblem(X, y, C=10, epsilon=1).solve(exact=True).score(X, y)
            3/4
        """
        values = self._compute_values(self._prepare_input(X))[:, 0]
        return self._compute_r_squared(values, validate_column(y, "y", len(values)))

    def _compute_training_score(self) -> Scalar:
        optimum = self._get_optimum("training_score()")
        return self._compute_r_squared(
            optimum.training_values, optimum.spec.targets.get_real_fields()["values"]
        )

    def _compute_r_squared(self, values: Array, targets: RealArray) -> Scalar:
        arithmetic = self._function.arithmetic.extend_to_contain(values)
        truth = arithmetic.lift(targets.to_exact_array()) if self._is_exact else targets.values
        return arithmetic.to_sage(self._rule.score(values, truth))

    def _get_predictions_and_targets(
        self, X: NewRows | None, y: Column | None
    ) -> tuple[Array, Array]:
        """Return the predicted and the true targets in floats, by default of the training rows."""
        if X is None and y is None:
            optimum = self._get_optimum("a default for X and y")
            return optimum.training_values.astype(float), optimum.spec.sample.target
        if X is None or y is None:
            raise ValueError("X and y must be given together")
        values = self._predictor.compute_values(self._prepare_input(X).values)[:, 0]
        return values, self._rule.encode_targets(y, len(values))

    def rmse(self, X: NewRows | None = None, y: Column | None = None) -> Scalar:
        """
        Return the root of the mean squared error, in floats; by default on the training rows.

        EXAMPLES::

            sage: from sage_svm import *
            sage: RegressionProblem([[0], [2]], [0, 4], C=10, epsilon=1).solve(exact=True).rmse()
            1.0
        """
        predicted, truth = self._get_predictions_and_targets(X, y)
        return sage.RDF(compute_rmse(predicted - truth))

    def plot_predictions(
        self, X: NewRows | None = None, y: Column | None = None, **options: object
    ) -> Graphics:
        """
        Draw the predicted targets against the actual ones; by default, the training rows'.

        EXAMPLES::

            sage: from sage_svm import *
            sage: RegressionProblem([[0], [1], [2]], [0, 1, 4]).solve().plot_predictions()
            Graphics object consisting of 2 graphics primitives
        """
        from sage_svm.plotting.curves import plot_predicted_against_actual

        return plot_predicted_against_actual(
            *self._get_predictions_and_targets(X, y), "Training" if X is None else "Test", options
        )

    def _build_metrics_section(self, dataset_name: str, X: NewRows, y: Column) -> Section:
        return build_regression_section(dataset_name, *self._get_predictions_and_targets(X, y))

    def _build_full_report(self) -> list[Section]:
        training = [["training R^2", self.training_score()], ["training RMSE", self.rmse()]]
        return [self._build_summary_section([*self._get_full_report_rows(), *training])]


class NoveltyModel(SingleModel):
    """A fitted one-class problem: a ``NoveltyProblem`` or an ``EnclosingBallProblem``."""

    _task = "novelty"

    def predict(self, X: NewRows) -> list[int] | int:
        """
        Return 1 for each inlier and -1 for each novel row.

        EXAMPLES::

            sage: from sage_svm import *
            sage: model = NoveltyProblem([[0], [1], [2]], kernel=GaussianKernel(1/9)).solve()
            sage: model.predict([[1], [9]])
            [1, -1]
        """
        signs = self._predict_outcomes(X).tolist()
        return signs[0] if self._metadata.is_single_row(X) else signs

    def score(self, X: NewRows, y: Column | None = None) -> Scalar:
        """
        Return the accuracy against ``y``, or the fraction of inliers if ``y`` is ``None``.

        EXAMPLES::

            sage: from sage_svm import *
            sage: NoveltyProblem([[0], [1], [2]]).solve().score([[1], [9]], [1, -1])
            1.0
        """
        signs = self._predict_outcomes(X)
        truth = np.ones(len(signs)) if y is None else self._rule.encode_targets(y, len(signs))
        return self._compute_accuracy(signs, truth)

    def radius(self) -> Scalar:
        """
        Return the radius of an ``EnclosingBallProblem``'s ball, in feature space.

        EXAMPLES::

            sage: from sage_svm import *
            sage: EnclosingBallProblem([(0, 0), (4, 0), (1, 3)]).solve(exact=True).radius()
            sqrt(5)
        """
        self._require_formulation(EnclosingBall, "radius", "EnclosingBallProblem")
        function = self._function  # b = R^2 - |c|^2 and w = 2c
        return function.arithmetic.compute_sqrt(function.bias + function.squared_norm / 4)

    def centre(self) -> FreeModuleElement:
        """
        Return the centre of an ``EnclosingBallProblem``'s ball, for a linear kernel.

        With ``scale=``, it is in scaled coordinates.

        EXAMPLES::

            sage: from sage_svm import *
            sage: EnclosingBallProblem([(0, 0), (4, 0), (1, 3)]).solve(exact=True).centre()
            (2, 1)
        """
        self._require_formulation(EnclosingBall, "centre", "EnclosingBallProblem")
        return self._function.arithmetic.to_sage_vector(self._function.weights() / 2)

    def _compute_training_score(self) -> Scalar:
        optimum = self._get_optimum("training_score()")
        if self._is_exact:
            signs = self._compute_outcomes(optimum.spec.rows)
        else:
            signs = self._rule.compute_outcomes(optimum.training_values[:, None])
        return self._compute_accuracy(signs, np.ones(len(signs)))

    def _build_metrics_section(self, dataset_name: str, X: NewRows, y: Column) -> Section:
        return Section(f"Score {float(self.score(X, y)):.4f}")

    def _build_full_report(self) -> list[Section]:
        inside = f"{float(self._compute_training_score()):.1%}"
        rows = self._get_full_report_rows()
        rows.append(["training rows inside", inside])
        return [self._build_summary_section(rows)]
