"""Verification of a fitted model from any library against given data."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from sage_svm.io.containers import compute_squared_norms
from sage_svm.io.scalars import compute_median, to_exact, to_float
from sage_svm.kernels.compiled_forms import MANHATTAN, SQUARED
from sage_svm.models.base import Model
from sage_svm.models.libsvm_format import LibsvmModel
from sage_svm.models.loading import load_model
from sage_svm.models.reference import add_references
from sage_svm.problems.audit_adapters import (
    AuditedModel,
    adapt_estimator,
    adapt_libsvm_model,
    adapt_sage_model,
)
from sage_svm.solvers.base import SUMMATION_ERROR
from sage_svm.utils.files import PathLike
from sage_svm.utils.progress import report_step, track_progress
from sage_svm.utils.typing import Array, Column, Rows
from sage_svm.verification.arithmetic import RationalArithmetic
from sage_svm.verification.certificate import Certificate
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.float_ball import FloatBall
from sage_svm.verification.kkt_conditions import STATIONARITY, ConditionFailures
from sage_svm.verification.kkt_evaluator import KKTEvaluator
from sage_svm.verification.optimum_enclosure import enclose_primal_values
from sage_svm.verification.result import VerificationResult, verify_exactly, verify_in_floats

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# Relative differences between a model's decision values and those of the verified function.
_ROUNDING_TOLERANCE = 1e-9  # up to this, they are the same function
_MISMATCH_TOLERANCE = 1e-3  # beyond this, the upper bounds are withdrawn


@track_progress("auditing")
def audit(
    fitted_model: BaseEstimator | Model | LibsvmModel | PathLike,
    X: Rows,
    y: Column | None = None,
    *,
    sample_weight: Column | None = None,
    **parameters: object,
) -> Certificate:
    """
    Check another library's model against the KKT conditions, and bound its suboptimality.

    The proof is about the function that the model predicts with, on the data given. The model
    is asked for its own decision values, and is not called optimal if they are another function's.

    INPUT:

    - ``fitted_model`` -- a scikit-learn SVM or one of ours, alone or at the end of a
      pipeline or a search; a model of ours; or a model file
    - ``X``, ``y``, ``sample_weight`` -- what it was fitted on
    - ``C``, ``nu``, ``epsilon``, ``class_weight`` -- for a LIBSVM file, which records none
      of them. Without ``C``, the least one that the multipliers allow is taken, as no
      larger one is more favourable.
    - other keywords -- for a primal of your own, the columns that it has besides X and y

    EXAMPLES::

        sage: from sage_svm import *
        sage: from sklearn.svm import SVC
        sage: X, y = [[10000.0r], [10001.0r]], [-1r, 1r]
        sage: certificate = audit(SVC(kernel='linear', C=10.0r).fit(X, y), X, y)
        sage: certificate.is_optimal(), certificate.gap() > 1
        (False, True)
    """
    if isinstance(fitted_model, (str, os.PathLike)):
        fitted_model = load_model(fitted_model)
    if isinstance(fitted_model, LibsvmModel):
        return certify_model(adapt_libsvm_model(fitted_model, X, y, sample_weight, parameters))
    if isinstance(fitted_model, Model):
        audited = adapt_sage_model(fitted_model, X, y, sample_weight, parameters)
        return fitted_model.verify() if audited is None else certify_model(audited)
    if parameters:
        raise TypeError(f"the model records its own parameters; omit {', '.join(parameters)}")
    return certify_model(adapt_estimator(fitted_model, X, y, sample_weight))


def certify_model(audited: AuditedModel) -> Certificate:
    """Verify each function, and compare it with the decision values that the model returned."""
    results = []
    for index in range(audited.function_count):
        report_step(index / audited.function_count)
        spec, subproblem_index, point, decision_values = audited.get_function(index)
        if point is None:
            assert audited.optima
            result = audited.optima[index].verify_solution()
        elif decision_values is None:
            result = verify_exactly(get_exact_subproblems(spec)[subproblem_index], point)
        else:
            result = verify_in_floats(spec, subproblem_index, point)
            result = _compare_decision_values(result, decision_values)
        results.append(result)
    if audited.is_rounded:
        results = add_references(results, audited.optima)
    return Certificate(results, audited.model, audited.notes, audited.is_rounded)


def _estimate_evaluation_error(evaluator: KKTEvaluator) -> Array:
    """Estimate the float64 rounding error of the kernel expansion at each row."""
    spec, kernel = evaluator.spec, evaluator.spec.fitted_kernel
    norms = np.sqrt(np.abs(evaluator.get_float_diagonal()))
    z = np.abs(evaluator.point.z.astype(float))
    terms = norms * (z @ norms[evaluator.qp.row]) * kernel.degree
    if kernel.metric in (SQUARED, MANHATTAN):  # rounding the rows perturbs their distances
        row_norms = np.sqrt(compute_squared_norms(spec.rows.values))[evaluator.subproblem.rows]
        terms *= 1 + row_norms * max(to_float(kernel.gamma), to_float(kernel.gamma) ** 0.5)
    return SUMMATION_ERROR * (
        terms + sum(abs(float(value)) for value in evaluator.equality_multipliers)
    )


def _compare_decision_values(result: VerificationResult, model_values: Array) -> VerificationResult:
    """Weaken ``result`` if ``model_values`` are not those of the verified function."""
    evaluator, row_count = result.evaluator, len(model_values)
    with np.errstate(all="ignore"):
        values = enclose_primal_values(evaluator)[:row_count]
    max_linear_term = np.abs(FloatBall.from_value(evaluator.qp.linear).mid).max()
    unit = float(max_linear_term or max(map(abs, evaluator.equality_multipliers or [0])))
    scales = np.abs(values.mid).clip(max(compute_median(np.abs(values.mid)), 1e-6 * unit, 1e-300))
    errors = np.nan_to_num(np.abs(model_values - values.mid), nan=np.inf) - values.rad
    evaluation_errors = _estimate_evaluation_error(evaluator)[:row_count]
    errors -= np.minimum(evaluation_errors, _MISMATCH_TOLERANCE * scales)
    row = int((errors / scales).argmax())
    if errors[row] <= _ROUNDING_TOLERANCE * scales[row]:
        return result
    detail = "the model's own decision value is not that of its coefficients"
    rows, amounts = evaluator.subproblem.rows[[row]], np.array([to_exact(min(errors[row], 1e300))])
    mismatch = ConditionFailures(STATIONARITY, detail, rows, amounts, RationalArithmetic())
    result = replace(result, known_failures=[mismatch, *result.failures], has_other_values=True)
    if errors[row] > _MISMATCH_TOLERANCE * scales[row]:
        return replace(result, upper=math.inf, optimum_upper=math.inf, gap=None)
    note = "They are for its coefficients; the model's own decision values differ a little."
    return replace(result, notes=[note])
