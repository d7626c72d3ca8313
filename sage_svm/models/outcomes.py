"""The outcomes that a model's decision rule gives, in the arithmetic of its functions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from sage_svm.formulations.prediction import Predictor
from sage_svm.io.arrays import RealArray
from sage_svm.models.functions import ExactOptimum, FittedSubproblem
from sage_svm.utils.progress import Progress
from sage_svm.utils.typing import Array
from sage_svm.verification.arithmetic import map_elements
from sage_svm.verification.exact_subproblem import MAX_UNSCREENED_OPERATIONS

SIGN_PRECISIONS = (256, 1024, 4096)


def compute_outcomes(
    functions: Sequence[FittedSubproblem],
    predictor: Predictor,
    rows: RealArray,
    float_values: Array | None = None,
) -> Array:
    """
    Apply the rule of ``predictor`` to preprocessed ``rows``, reusing any ``float_values`` there.

    A large exact model is evaluated in float intervals first, and exactly only at the rows whose
    outcome the intervals leave undecided.
    """
    rule, exact = predictor.rule, [function.exact for function in functions if function.exact]
    if not exact:
        if float_values is None or rule.is_one_vs_rest:  # near ties may need extended precision
            return predictor.predict_outcomes(rows.values)
        return rule.compute_outcomes(float_values)

    def compute_exactly(subset: RealArray, row_indices: Array) -> Array:
        values = np.column_stack([function.compute_values(subset) for function in exact])
        if rule.has_labels and not exact[0].arithmetic.is_exact:
            values = _resolve_signs(functions, values, subset, row_indices, rule.is_one_vs_rest)
        return rule.compute_outcomes(values)

    with Progress("predicting"):
        operation_count = len(rows) * sum(function.support_vectors.size for function in exact)
        if not rule.has_labels or operation_count <= MAX_UNSCREENED_OPERATIONS:
            return compute_exactly(rows, np.arange(len(rows)))
        with np.errstate(all="ignore"):
            balls = [function.enclose_in_float64(rows) for function in exact]
            lower, upper = np.array([(b.lower(), b.upper()) for b in balls]).transpose(1, 2, 0)
        outcomes = rule.compute_outcomes(lower)
        undecided = np.flatnonzero(~rule.mark_certain_outcomes(outcomes, lower, upper))
        if len(undecided):
            outcomes[undecided] = compute_exactly(rows.select_rows(undecided), undecided)
        return outcomes


def _compute_differences(values: Array, is_one_vs_rest: bool) -> Array:
    """
    Return the quantities whose signs decide the label: ``values``, or each minus its row's maximum.
    """
    if not is_one_vs_rest:
        return values
    best = [max(range(len(row)), key=lambda k: row[k].mid()) for row in values]
    differences = values - values[range(len(values)), best][:, None]
    differences[range(len(values)), best] = values[0, 0].parent().zero()
    return differences


def _get_undecided_mask(differences: Array, is_one_vs_rest: bool) -> Array:
    """Return a mask of the values that need a higher precision."""
    mask = map_elements(
        lambda ball: ball.contains_zero() and not ball.is_zero(), differences
    ).astype(bool)
    if is_one_vs_rest:  # both operands of an undecided comparison
        return mask | (mask.any(axis=1)[:, None] & (differences == 0))
    return mask


def _resolve_signs(
    functions: Sequence[FittedSubproblem],
    values: Array,
    rows: RealArray,
    row_indices: Array,
    is_one_vs_rest: bool,
) -> Array:
    """
    Return -1, 0 or 1 for each row and function, with the same votes as the true values.

    A ball that contains 0 has no sign, so it is recomputed at each of ``SIGN_PRECISIONS``. Balls
    cannot prove that a value is exactly 0, so one that remains undecided counts as a tie.
    """
    values, first = values.copy(), functions[0].exact
    if first and first.on_boundary.any():
        values[first.is_known_zero(rows), 0] = first.arithmetic.lift(0)
    for precision in SIGN_PRECISIONS:
        mask = _get_undecided_mask(_compute_differences(values, is_one_vs_rest), is_one_vs_rest)
        for k in np.flatnonzero(mask.any(axis=0)).tolist():
            indices = np.flatnonzero(mask[:, k])
            if not isinstance(function := functions[k], ExactOptimum):
                raise ValueError(
                    f"row {row_indices[indices[0]]} is so near the boundary that its label needs "
                    "more bits, and finding those needs the training rows: save the model with "
                    "data=True, or with a higher precision"
                )
            refined = function.refine_function(precision)
            # By symmetry b is often 0; its radius would then hide a distant row's kernel terms.
            with_bias = precision < SIGN_PRECISIONS[-1] or bool(
                refined.bias > 0 or refined.bias < 0
            )
            values[indices, k] = refined.compute_values(rows.select_rows(indices), with_bias)
    differences = _compute_differences(values, is_one_vs_rest)
    return (differences > 0).astype(int) - (differences < 0).astype(int)
