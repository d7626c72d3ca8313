"""A model as a fitted scikit-learn estimator. Pickles refer to this module and its classes."""

from __future__ import annotations

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, OutlierMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from sage_svm.formulations.problem_spec import ProblemSpec, validate_rows
from sage_svm.formulations.targets import VotingRule
from sage_svm.io.arrays import to_native_labels, validate_sample_weight
from sage_svm.model_selection.grid_search import PredictorAdapter
from sage_svm.models import build_model
from sage_svm.models.base import Model
from sage_svm.models.solving import solve_to_feasibility
from sage_svm.models.tasks import Classifier
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.utils.typing import Array, Column, Matrix, NewRows, Rows


class ModelEstimator(BaseEstimator):
    """
    Preprocesses and predicts as ``model_`` does.

    ``model_`` is ``model`` until :meth:`fit` solves the same problem on other data.
    """

    def __init__(self, model: Model) -> None:
        self.model = model

    def __sklearn_tags__(self) -> Tags:
        tags, metadata = super().__sklearn_tags__(), self.model._metadata
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = metadata.table_encoder.get_schema().imputes
        tags.input_tags.pairwise = not (metadata.kernel.has_coordinates or metadata.object_encoder)
        return tags

    def _set_fitted_model(self, model: Model) -> Self:
        self.model_, schema = model, model._metadata.table_encoder.get_schema()
        self.n_features_in_ = len(schema.fields)
        if schema.names:
            self.feature_names_in_ = np.array(schema.names, object)
        return self

    def fit(self, X: Rows, y: Column | None = None, sample_weight: Column | None = None) -> Self:
        """Solve the model's problem on other data, in floating point."""
        model, metadata = self.model, self.model._metadata
        if metadata.formulation.columns or len(model._functions) < metadata.rule.function_count:
            raise ValueError(
                "fit() cannot refit one pair of classes, or a primal with extra columns"
            )
        kernel = (metadata.object_encoder or metadata).kernel
        schema = metadata.table_encoder.get_schema()
        if schema.imputes or schema.has_categories:
            X = metadata.table_encoder.encode_training_rows(X)
        rows = validate_rows(kernel, X)
        targets = metadata.targets.from_new_classes(y, len(rows))
        scale = metadata.scaling.method if metadata.scaling else None
        weights = validate_sample_weight(sample_weight, len(rows))
        spec = ProblemSpec.from_validated(
            metadata.formulation, rows, targets, kernel, weights, scale, {}
        )
        refitted_model = build_model(spec, solve_to_feasibility(spec, SolverOptions(), None))
        return self._set_fitted_model(
            refitted_model.calibrated() if model.is_calibrated() else refitted_model
        )

    def _get_adapter(self) -> PredictorAdapter:
        check_is_fitted(self)
        return PredictorAdapter(self.model_.predictor())

    def _preprocess_rows(self, X: NewRows) -> Matrix:
        return self.model_._prepare_input(X).values

    def predict(self, X: NewRows) -> Array:
        """Return the model's predictions as an array."""
        adapter = self._get_adapter()
        rule = adapter.predictor.rule
        if not rule.has_labels:
            return adapter.predict(self._preprocess_rows(X))
        return to_native_labels(rule.decode_outcomes(self.model_._predict_outcomes(X)))


class ModelClassifier(ClassifierMixin, ModelEstimator):
    """The estimator of a classification model."""

    @property
    def classes_(self) -> Array:
        """Return the labels in increasing order."""
        return to_native_labels(self.model_.predictor().rule.classes)

    def decision_function(self, X: NewRows) -> Array:
        """Return one value per row for two classes, and otherwise one per row and class."""
        return self._get_adapter().decision_function(self._preprocess_rows(X))

    @available_if(lambda self: self.model.is_calibrated())
    def predict_proba(self, X: NewRows) -> Array:
        """Return the probabilities of a calibrated model."""
        check_is_fitted(self)
        assert isinstance(self.model_, Classifier)
        return self.model_._compute_probabilities(X)


class ModelRegressor(RegressorMixin, ModelEstimator):
    """The estimator of a regression model."""


class ModelOutlierDetector(OutlierMixin, ModelEstimator):
    """The estimator of a one-class model."""

    def decision_function(self, X: NewRows) -> Array:
        """Return values that are negative at novel rows."""
        return self._get_adapter().decision_function(self._preprocess_rows(X))


def create_estimator(model: Model) -> ModelEstimator:
    """See :meth:`sage_svm.models.base.Model.estimator`."""
    rule = model.predictor().rule
    if isinstance(rule, VotingRule):
        return ModelClassifier(model)._set_fitted_model(model)
    estimator_class = ModelOutlierDetector if rule.has_labels else ModelRegressor
    return estimator_class(model)._set_fitted_model(model)
