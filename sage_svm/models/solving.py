"""Solving a problem in floating point or exactly, with exact proofs of infeasibility."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sage.all as sage

from sage_svm import limits
from sage_svm.errors import ConvergenceError, IndefiniteKernelError
from sage_svm.formulations.base import ZeroMarginError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Solution
from sage_svm.formulations.training import fit
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_sparse
from sage_svm.io.scalars import to_exact_array
from sage_svm.solvers.base import EPSILON
from sage_svm.solvers.dual_qp import WeightedSample
from sage_svm.solvers.preprocessing import RowMerge, SolverOptions, build_indefinite_kernel_error
from sage_svm.utils.progress import Progress
from sage_svm.utils.typing import Array, Matrix
from sage_svm.verification import exact_solver as exact
from sage_svm.verification import semidefiniteness
from sage_svm.verification.exact_subproblem import get_exact_subproblems
from sage_svm.verification.semidefiniteness import round_witness

_MAX_EXACT_FALLBACK_ROWS = 200  # for exact pivoting where floating point fails
_MAX_COLD_START_ROWS = 2_000  # for exact pivoting without a floating-point solution
_NEGLIGIBLE_PENALTY = 1e-6  # relative to the objective
_MAX_MARGIN_ROUNDING = 1e-5
_SUMMATION_DEPTH = 512  # the compiled sums round each term at most about this many times


def _find_precision_loss_column(rows: RealArray) -> int | None:
    """Return the index of a column whose variation is lost by rounding to float64, or None."""
    X = rows.values
    if rows.lazy_source is None or is_sparse(X) or X.size > limits.EXACT_ENTRIES.most:
        return None
    narrow_columns = np.flatnonzero(1e-9 * np.abs(X[0]) > np.ptp(X, axis=0))
    for j in narrow_columns if len(narrow_columns) and rows.source is not None else ():
        column = rows.select_columns([int(j)])
        exact_values, rounded_values = column.to_exact_array(), to_exact_array(column.values)
        if len(set(exact_values.flat)) > 1 and (exact_values != rounded_values).any():
            return int(j)
    return None


def _count_distinct_rows(X: Matrix, sample: WeightedSample) -> int:
    """Return the number of distinct pairs of a row of ``X`` and its target."""
    return len(RowMerge.from_float_rows(X, sample).representatives) if len(sample) else 0


def _has_low_rank(spec: ProblemSpec) -> bool:
    """Return whether the Gram matrix's rank is low, so that pivoting finds a ray in few steps."""
    return spec.kernel.is_linear or spec.kernel.dimension(spec.feature_count) <= 100


def _fit_with_exact_checks(
    spec: ProblemSpec, options: SolverOptions, warm_starts: list[Array] | None
) -> list[Solution]:
    """Fit in floating point. Check conflicting duplicates and indefiniteness exactly."""
    if spec.float_formulation.is_hard and not spec.kernel.is_rational:
        X, sample = spec.rows.values, spec.sample
        if _count_distinct_rows(X, sample.drop_targets()) < _count_distinct_rows(X, sample):
            for subproblem in get_exact_subproblems(spec):
                exact.require_consistent_duplicates(subproblem)
    try:
        return fit(spec, options, warm_starts)
    except IndefiniteKernelError as error:
        rows = np.flatnonzero(error.witness)
        witness = np.zeros(len(spec), object)
        exact_gram = get_exact_subproblems(spec)[0].full_gram.select_rows(rows)
        exact_witness = round_witness(exact_gram, error.witness[rows])
        if exact_witness is None:
            raise ConvergenceError(
                "rounding makes the kernel look indefinite; scale the features"
            ) from None
        witness[rows] = exact_witness
        raise build_indefinite_kernel_error(sage.vector(sage.QQ, list(witness))) from None


def solve_in_floats(
    spec: ProblemSpec, options: SolverOptions, warm_starts: list[Array] | None
) -> list[Solution]:
    """Solve in floating point. If a hard margin fails, solve it or refute it exactly."""
    is_small = len(spec) <= _MAX_EXACT_FALLBACK_ROWS
    column = _find_precision_loss_column(spec.rows)
    if column is not None:
        if not is_small or options.solver != "auto" or options.allow_indefinite:
            raise ConvergenceError(
                f"the values in column {column} differ only beyond float64 precision; "
                "subtract their common part, or use solve(exact=True)"
            )
        return _pivot_subproblems(spec, None, options, 53)
    try:
        return _fit_with_exact_checks(spec, options, warm_starts)
    except ConvergenceError:
        is_decidable = spec.kernel.is_rational and (is_small or _has_low_rank(spec))
        if options.allow_indefinite or not (spec.formulation.is_hard and is_decidable):
            raise
    return _pivot_subproblems(spec, None, options, 53)


def solve_to_feasibility(
    spec: ProblemSpec, options: SolverOptions, warm_starts: list[Array] | None
) -> list[Solution]:
    """Solve in floating point, and rescale hard-margin solutions to be primal feasible."""
    solutions = solve_in_floats(spec, options, warm_starts)
    deficits = [_measure_margin_deficit(spec, solution) for solution in solutions]
    if any(deficit.violation > max(options.tol / 4, deficit.rounding) for deficit in deficits):
        # Scaling doubles the KKT violation, which must stay within tol.
        options, warm_starts = replace(options, tol=options.tol / 2), [s.z for s in solutions]
        solutions = solve_in_floats(spec, options, warm_starts)
        deficits = [_measure_margin_deficit(spec, solution) for solution in solutions]
    return list(map(_remove_margin_deficit, solutions, deficits))


class _MarginDeficit(NamedTuple):
    """The largest relative ``violation`` of a margin constraint, and its ``rounding`` error."""

    violation: float = 0.0
    rounding: float = 0.0


def _measure_margin_deficit(spec: ProblemSpec, solution: Solution) -> _MarginDeficit:
    """Return the deficit of a float solution, or zeros if scaling cannot or need not remove it."""
    if solution.values is None or solution.extended or solution.z.dtype == object:
        return _MarginDeficit()
    qp = solution.subproblem.qp
    if qp.ridge is not None or qp.diagonal is not None or qp.totals.any():
        return _MarginDeficit()
    active = np.flatnonzero(qp.high > qp.low)
    upper, multipliers = qp.get_upper_bounds()[active], (solution.z * qp.orientation)[active]
    required = -(qp.linear * qp.orientation)[active]
    if (multipliers * 1.01 >= upper).any() or qp.get_lower_bounds().any() or required.min() <= 0:
        return _MarginDeficit()

    sums = solution.values - solution.bias + solution.penalised_bias
    outputs = qp.add_equality_terms(qp.apply_signs(sums[qp.row]), solution.equality_multipliers)
    margins = (outputs * qp.orientation)[active]
    violation = max(float((1 - margins / required).max()), 0)
    if violation <= EPSILON and _has_short_decimals(np.append(multipliers, solution.bias)):
        return _MarginDeficit()  # it may be exactly optimal
    rounding = min(_estimate_rounding_error(spec, solution) / required.min(), _MAX_MARGIN_ROUNDING)
    is_violated = margins < required * (1 + rounding)
    penalty = upper[is_violated] @ (required * (1 + rounding) - margins)[is_violated]
    if not violation < 0.005 or penalty <= _NEGLIGIBLE_PENALTY * (multipliers @ required):
        return _MarginDeficit()
    return _MarginDeficit(violation, rounding)


def _has_short_decimals(values: Array) -> bool:
    return all(float(f"{value:.14g}") == value for value in values[values != 0])


def _estimate_rounding_error(spec: ProblemSpec, solution: Solution) -> float:
    """Estimate the radius with which a proof encloses the function at a training row."""
    kernel = spec.fitted_kernel
    row_norms = np.sqrt(np.abs(kernel.diagonal(spec.rows.values)[solution.rows]))
    operation_count = 8 + (spec.feature_count if kernel.has_coordinates else 0)
    if solution.weights is None:
        norm = np.abs(solution.coefficients) @ row_norms * kernel.degree
        operation_count += min(len(solution.support), _SUMMATION_DEPTH)
    else:
        norm = np.linalg.norm(solution.weights)
    return float(EPSILON * operation_count * (norm * row_norms.max() + abs(solution.bias)))


def _remove_margin_deficit(solution: Solution, deficit: _MarginDeficit) -> Solution:
    r"""
    Return the multiple of ``solution`` that satisfies its margin constraints.

    A solver leaves `y_i f(x_i) \ge 1` violated by up to its tolerance. The primal objective adds
    `C` times that, so with a large `C` it is far above the optimum, and with an infinite one the
    function is infeasible. If no multiplier is at its upper bound, multiplying the solution by the
    least `t` that satisfies every constraint raises the objective only by a factor `t^2`.
    """
    if not any(deficit) or solution.values is None:
        return solution
    factor = (1 + deficit.rounding) / (1 - deficit.violation)
    scaled = replace(
        solution,
        z=solution.z * factor,
        intervals=[(lower * factor, upper * factor) for lower, upper in solution.intervals],
        weights=None if solution.weights is None else solution.weights * factor,
        constant=None if solution.constant is None else solution.constant * factor,
    )
    return replace(scaled, values=(solution.values - solution.bias) * factor + scaled.bias)


def _check_exact_size_limits(spec: ProblemSpec, float_solutions: Sequence[Solution] | None) -> None:
    """Check the exact solver's size limits early. Some depend on ``float_solutions``."""
    kernel, X = spec.kernel, spec.rows.values
    if kernel.needs_data() and kernel.has_exact_scale:
        limits.EXACT_ENTRIES.check(len(spec) * spec.feature_count)
    if not (float_solutions or kernel.is_semidefinite()):
        for subproblem in get_exact_subproblems(spec):
            semidefiniteness.check_semidefiniteness_limits(subproblem)

    def count_distinct_rows(rows: Array) -> int:
        return _count_distinct_rows(X[rows], WeightedSample.create_unweighted(len(rows)))

    for solution in float_solutions or ():
        qp, z, rows = solution.subproblem.qp, solution.z, solution.rows
        support_count = count_distinct_rows(rows[solution.support])
        if kernel.has_coordinates:
            limits.EXACT_ENTRIES.check(support_count * spec.feature_count)
        if not kernel.is_linear:
            limits.EXACT_FREE.check(count_distinct_rows(rows[qp.row[(z > qp.low) & (z < qp.high)]]))
            limits.EXACT_KERNEL.check(support_count**2)


def solve_exactly(
    spec: ProblemSpec, options: SolverOptions, warm_starts: list[Array] | None, precision: int
) -> list[Solution]:
    """Pivot exactly from the floating-point solution, or from a cold start if that fit fails."""
    if options.allow_indefinite:
        raise ValueError(
            "an indefinite kernel has no exact optimum; drop exact or allow_indefinite"
        )
    limits.PRECISION.check(precision)
    _check_exact_size_limits(spec, None)
    float_solutions, zero_margin_error = None, None
    with Progress("solving exactly", options.progress):
        try:
            if _find_precision_loss_column(spec.rows) is None:
                float_solutions = _fit_with_exact_checks(
                    spec, replace(options, tol=min(options.tol, 1e-9)), warm_starts
                )
        except ZeroMarginError as error:
            if not spec.kernel.is_rational or len(spec) > _MAX_COLD_START_ROWS:
                raise
            zero_margin_error = error
        except ConvergenceError:
            can_find_ray = spec.formulation.is_hard and _has_low_rank(spec)
            if not can_find_ray and len(spec) > _MAX_COLD_START_ROWS:
                raise
        _check_exact_size_limits(spec, float_solutions)
        try:
            return _pivot_subproblems(spec, float_solutions, options, precision, zero_margin_error)
        except IndefiniteKernelError as error:
            encoder = spec.object_encoder
            if not encoder or spec.kernel.has_coordinates or encoder.kernel.is_rational:
                raise
            raise IndefiniteKernelError(
                "the table of this kernel's values is rounded to doubles, and so rounded it is not "
                "positive semidefinite. Use solve(), or FeatureKernels, whose values stay exact",
                error.witness,
            ) from None


def _pivot_subproblems(
    spec: ProblemSpec,
    float_solutions: Sequence[Solution] | None,
    options: SolverOptions,
    precision: int,
    zero_margin_error: ZeroMarginError | None = None,
) -> list[Solution]:
    """
    Solve each subproblem exactly.

    ``zero_margin_error`` comes from the floating-point fit, and is raised if pivoting confirms it.
    """
    subproblems, solutions = get_exact_subproblems(spec), []
    with Progress("pivoting", options.progress) as progress:
        for k, subproblem in enumerate(subproblems):
            progress.completed_fraction = k / len(subproblems)
            start = float_solutions[k] if float_solutions else None
            solutions.append(exact.solve_exactly(subproblem, start, precision))
            try:
                subproblem.formulation.check_optimum(solutions[-1])
            except ZeroMarginError as error:
                raise zero_margin_error or error from None
    return solutions
