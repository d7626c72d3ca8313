"""
Conversion of a fitted estimator, or of a linear one's parameters, to problems and solutions.

The functions accept both this package's estimators and scikit-learn's.
"""

from __future__ import annotations

import copy

import numpy as np
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from sage_svm.estimators.base import (
    build_spec,
    get_parameter_names,
    has_objects,
    read_libsvm_layout,
    widen_float,
)
from sage_svm.formulations.base import select_formulation
from sage_svm.formulations.nu_classification import NuClassification
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import (
    Solution,
    get_margin_scale,
    get_pair_indices,
)
from sage_svm.formulations.targets import DATA_MISMATCH_MESSAGE, ClassificationTargets
from sage_svm.io.arrays import RealArray, validate_matrix
from sage_svm.io.scalars import validate_choice
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.kernels.standard import LinearKernel
from sage_svm.solvers.dual_qp import compute_midpoint
from sage_svm.utils.typing import Array, Column, Rows

_LINEAR_CLASSIFICATION_LOSSES = ("hinge", "squared_hinge")
_LINEAR_REGRESSION_LOSSES = {
    "epsilon_insensitive": "epsilon_insensitive",
    "squared_epsilon_insensitive": "squared",
}


def unwrap_final_step(fitted: BaseEstimator, X: Rows) -> tuple[BaseEstimator, Rows, bool]:
    """Return the SVM inside a search or a pipeline, its input, and whether that was transformed."""
    fitted = getattr(fitted, "best_estimator_", fitted)
    if isinstance(fitted, Pipeline):
        has_transformers = len(fitted) > 1
        X = fitted[:-1].transform(X) if has_transformers else X
        estimator, X, is_transformed = unwrap_final_step(fitted[-1], X)
        return estimator, X, has_transformers or is_transformed
    is_kernel_estimator = hasattr(fitted, "kernel") and hasattr(fitted, "shrinking")
    if not (is_kernel_estimator or is_linear_estimator(fitted)):
        raise TypeError(f"{type(fitted).__name__} is not an SVM, so it has no problem to check")
    return fitted, X, False


def is_linear_estimator(estimator: BaseEstimator) -> bool:
    """Return whether ``estimator`` is a ``LinearSVC`` or a ``LinearSVR``."""
    return hasattr(estimator, "intercept_scaling") and hasattr(estimator, "loss")


def resolve_class_weights(estimator: BaseEstimator) -> tuple[BaseEstimator, list[str]]:
    """Return the estimator with its effective class weights, and any notes for the certificate."""
    class_weight = getattr(estimator, "class_weight", None)
    if class_weight is None or hasattr(estimator, "to_sage"):
        return estimator, []
    estimator = copy.copy(estimator)
    if "nu" in get_parameter_names(estimator.__class__):
        estimator.class_weight = None
        return estimator, ["scikit-learn's NuSVC ignores class_weight, and so does this proof."]
    if isinstance(class_weight, str):  # scikit-learn's 'balanced' ignores sample_weight
        estimator.class_weight = dict(zip(estimator.classes_, estimator.class_weight_, strict=True))
    return estimator, []


def _find_support_indices(
    estimator: BaseEstimator, spec: ProblemSpec, is_transformed: bool
) -> Array:
    """Return the index in the training data of each support vector."""
    layout, rows = read_libsvm_layout(estimator), spec.points.values
    support_vectors, weights = estimator.support_vectors_, spec.sample_weight.values
    # A transformer's fit_transform and transform may round differently.
    tolerance = 1e-4 * abs(rows).max() if is_transformed else 0
    # scikit-learn indexes its support vectors after dropping the rows of weight zero.
    for row_indices in (np.arange(len(spec)), np.flatnonzero(weights)):
        support = row_indices[layout.support.clip(max=len(row_indices) - 1)]
        is_match = (
            not support_vectors.shape[0] or abs(rows[support] - support_vectors).max() <= tolerance
        )
        if is_match and is_classifier(estimator):
            codes = np.repeat(range(len(layout.counts)), layout.counts)
            is_match = np.array_equal(spec.sample.target[support], codes)
        if is_match and weights[support].all():
            return support
    raise ValueError(DATA_MISMATCH_MESSAGE)


def read_fitted_estimator(
    estimator: BaseEstimator,
    X: Rows,
    y: Column | None,
    sample_weight: Column | None,
    is_transformed: bool = False,
) -> tuple[ProblemSpec, list[DecisionFunction], list[DecisionFunction]]:
    """
    Return the estimator's problem on ``X`` and ``y``, and two functions for each subproblem.

    The first has the signed multipliers. The second is what the estimator predicts with: the
    first, or the weights of a linear kernel, or a function in extended precision.
    """
    X = estimator._validate_rows(X, reset=False) if has_objects(estimator) else X
    spec = build_spec(estimator, validate_matrix(X), y, sample_weight, estimator._gamma)
    spec = spec.as_doubles()  # as an estimator converts all its input
    if is_classifier(estimator):
        classes, rule = estimator.classes_, spec.rule
        if rule.encode_targets(classes, len(classes)).tolist() != list(
            range(rule.one_vs_one_class_count)
        ):
            raise ValueError(DATA_MISMATCH_MESSAGE)
    if spec.points.values.shape != tuple(estimator.shape_fit_):
        raise ValueError(
            f"X has shape {spec.points.values.shape}, "
            f"but the model was fitted on {estimator.shape_fit_}"
        )
    support = _find_support_indices(estimator, spec, is_transformed)
    vectors = estimator.support_vectors_ if estimator.support_vectors_.shape[0] else None
    expansions = read_libsvm_layout(estimator).list_functions(support, vectors)
    functions = expansions.copy()
    if spec.kernel.is_linear and getattr(estimator, "_weights", None) is not None:
        pairs = zip(estimator._weights.T, expansions, strict=True)
        functions = [DecisionFunction(None, w, expansion.bias) for w, expansion in pairs]
    for k, function in getattr(estimator, "_extended", {}).items():
        functions[k] = estimator._normalise_function(function)
    indices, _ = get_pair_indices(spec.rule)
    return spec, [expansions[k] for k in indices], [functions[k] for k in indices]


def query_decision_values(estimator: BaseEstimator, X: Rows, spec: ProblemSpec) -> Array:
    """Return the decision values that the estimator reports, with a column for each subproblem."""
    needs_original_input = hasattr(X, "iloc") or has_objects(estimator)
    X = X if needs_original_input else spec.points.values
    if is_regressor(estimator):
        return np.asarray(estimator.predict(X), float)[:, None]
    if is_classifier(estimator):
        estimator = copy.copy(estimator)
        estimator.decision_function_shape = "ovo"
    values = np.asarray(estimator.decision_function(X), float)
    rule = spec.rule
    values = values[:, None] if values.ndim == 1 else -values[:, get_pair_indices(rule)[0]]
    if is_classifier(estimator):
        estimator.break_ties = False
        is_consistent = estimator.classes_[rule.compute_outcomes(values)] == estimator.predict(X)
    else:
        is_consistent = rule.compute_outcomes(values) == estimator.predict(X)
    if not (is_consistent | (np.abs(values) <= 1e-9 * np.abs(values).max()).any(axis=1)).all():
        raise ValueError("the model's labels are not those that its own decision values give")
    return values


def recover_solutions(
    estimator: BaseEstimator, X: Rows, y: Column | None, sample_weight: Column | None
) -> tuple[ProblemSpec, list[Solution]]:
    """Return the problem that one of this package's estimators solved, and its solutions."""
    check_is_fitted(estimator)
    estimator = copy.copy(estimator).set_params(**estimator._kernel_parameters)
    spec, expansions, _ = read_fitted_estimator(estimator, X, y, sample_weight)
    if estimator.fit_status_:
        raise ValueError(
            "this fit reached max_iter before converging; audit() bounds its duality gap"
        )
    pair_indices, solutions = get_pair_indices(spec.rule)[0], []
    for k, subproblem in enumerate(spec.build_subproblems()):
        qp, weights = subproblem.qp, estimator._weights
        extended = getattr(estimator, "_extended", {}).get(pair_indices[k])
        intervals = [(lower, upper) for lower, upper in estimator._ends[k]]
        margin = subproblem.compute_margin([*map(compute_midpoint, intervals)])
        scale = 1.0
        if isinstance(spec.formulation, NuClassification):
            scale = get_margin_scale(extended.margin if extended else margin)
        coefficients = expansions[k].scatter_coefficients(len(spec))[subproblem.rows]
        z = subproblem.convert_coefficients(coefficients * scale)
        for bound in (qp.low, qp.high):  # undo the rounding of the normalisation by rho
            z = np.where(np.isclose(z, bound, 1e-15, 0), bound, z)
        solutions.append(
            Solution(
                subproblem,
                z,
                intervals,
                (estimator.solver_,),
                is_stationary=not spec.kernel.is_semidefinite(),
                weights=None if weights is None else weights[:, pair_indices[k]] * scale,
                extended=extended,
            )
        )
    return spec, solutions


def build_linear_specs(
    estimator: BaseEstimator,
    X: RealArray,
    y: Column | None,
    sample_weight: Column | None,
    fit_bias: bool | None = None,
) -> tuple[ProblemSpec, list[ProblemSpec]]:
    """
    Return a linear estimator's problem, and the problems whose decision functions it has, in order.

    Those differ from it only with class weights. ``fit_bias`` overrides ``fit_intercept``.
    """
    options = {
        "C": widen_float(estimator.C),
        "fit_bias": estimator.fit_intercept if fit_bias is None else fit_bias,
    }
    if not hasattr(estimator, "class_weight"):
        loss = validate_choice("loss", estimator.loss, _LINEAR_REGRESSION_LOSSES)
        options["epsilon"] = widen_float(estimator.epsilon)
        formulation = select_formulation("regression", _LINEAR_REGRESSION_LOSSES[loss], options)
        spec = ProblemSpec.from_arrays(formulation, X, y, LinearKernel(), sample_weight)
        return spec, [spec]

    if estimator.penalty == "l1":
        raise ValueError("penalty='l1' is not offered: its dual is not an SVM's. Use 'l2'")
    if estimator.multi_class == "crammer_singer":
        raise ValueError("multi_class='crammer_singer' is not offered. Use 'ovr'")
    validate_choice("penalty", estimator.penalty, ["l2"])
    validate_choice("multi_class", estimator.multi_class, ["ovr"])
    loss = validate_choice("loss", estimator.loss, _LINEAR_CLASSIFICATION_LOSSES)
    formulation = select_formulation("classification", loss, options)
    target_options = {"class_weight": estimator.class_weight, "multiclass": "ovr"}
    spec = ProblemSpec.from_arrays(
        formulation, X, y, LinearKernel(), sample_weight, None, **target_options
    )
    if estimator.class_weight is None or not spec.rule.is_one_vs_rest:
        return spec, [spec]
    return spec, [_build_one_vs_rest_spec(spec, code) for code in spec.metadata.present_classes]


def _build_one_vs_rest_spec(spec: ProblemSpec, class_index: int) -> ProblemSpec:
    """As in LIBLINEAR, apply a class's weight only in the subproblem where it is positive."""
    assert isinstance(spec.targets, ClassificationTargets)
    is_positive = spec.targets.labels.codes == class_index
    weights = np.where(is_positive, spec.sample.weights, spec.sample_weight.values)
    return ProblemSpec.from_arrays(spec.formulation, spec.points, is_positive, spec.kernel, weights)
