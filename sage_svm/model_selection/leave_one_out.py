"""
Leave-one-out cross-validation that updates the optimum on all rows instead of refitting.

ALGORITHM:

Removing a row fixes its variables at 0, and leaves the rest of the dual unchanged or nearly so. SMO
starts from the previous optimum, on a working set of the variables nearest to their margins, whose
Hessian is computed once. The KKT conditions are then checked at every row, and the working set
grows if they are violated.

With a squared loss most variables are free. If R is the inverse of their KKT matrix, then setting
z_j to 0 moves them by -z_j R e_j / R_jj. That point is optimal unless it violates a bound, so SMO
starts there.

REFERENCES:

- M. M. S. Lee, S. S. Keerthi, C. J. Ong and D. DeCoste, An efficient method for computing
  leave-one-out error in support vector machines with Gaussian kernels, *IEEE Transactions on
  Neural Networks* 15 (2004).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from sage_svm import limits
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Subproblem
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_sparse
from sage_svm.kernels.compiled_loops import add_weighted_rows
from sage_svm.kernels.gram import TrainingGram
from sage_svm.kernels.simd import DOUBLES_PER_VECTOR
from sage_svm.model_selection.cross_validation import OutOfFoldPredictions, fit_training_set
from sage_svm.solvers.base import SUMMATION_ERROR
from sage_svm.solvers.compiled_smo import run_smo
from sage_svm.solvers.decomposition import minimize_on_face
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.preprocessing import estimate_column_medians
from sage_svm.utils.progress import report_step
from sage_svm.utils.threads import WorkerPool, limit_blas_threads
from sage_svm.utils.typing import Array

_INITIAL_BOUNDED_VARIABLES = 128  # in the first working set, besides the free variables
_MAX_WORKING_SET_SIZE = 5_000
_MAX_NEWTON_STEPS = 6
_GRAM_CACHE_BYTES = 2**29
_TIE_TOLERANCE_FACTOR = 1000  # multiplies the tolerance of a decision value


class RowRemovalSolver:
    """Re-optimises a floating-point subproblem without one row, from a nearly optimal ``z``."""

    def __init__(self, gram: TrainingGram, subproblem: Subproblem, z: Array, tol: float) -> None:
        self._gram, self._subproblem, qp = gram, subproblem, subproblem.qp
        formulation = subproblem.formulation
        self._base_multiplier = formulation.estimate_equality_multiplier(qp, subproblem.sample)
        variables = np.flatnonzero(qp.low < qp.high)
        qp = replace(qp, linear=qp.linear + self._base_multiplier).select_variables(variables)
        z = qp.find_feasible_point(z[variables])
        self._qp, self._z, self._is_free = qp, z, qp.get_free_mask(z)
        self._variable_rows = subproblem.rows[qp.row]  # each variable's row of ``gram``
        self._working_sets: dict[int, tuple[Array, Array]] = {}
        self._kernel_sums = self._compute_kernel_sums(z, subproblem.rows)
        self._gradient = gradient = qp.compute_gradient(z, self._kernel_sums)
        multiplier_bounds = qp.compute_multiplier_bounds(z, gradient)
        intervals = qp.compute_multiplier_intervals(z, gradient, multiplier_bounds)
        equality_multipliers = qp.compute_equality_multipliers(intervals)
        self._bias_endpoints = intervals[0] if equality_multipliers else ()
        reduced_costs = qp.add_equality_terms(gradient, equality_multipliers)
        self._margin_order = np.argsort(np.abs(reduced_costs) * ~self._is_free)

        unshifted = [multiplier + self._base_multiplier for multiplier in equality_multipliers]
        values = self._kernel_sums[qp.row] + subproblem.compute_bias(unshifted) - subproblem.origin
        self.tolerance = tol * subproblem.compute_decision_scale(values, unshifted, self._is_free)
        rounding_error = SUMMATION_ERROR * np.abs(z).sum() * gram.max_diagonal * gram.kernel.degree
        self._has_sufficient_precision = 10 * rounding_error < self.tolerance

        is_unbounded = np.isinf(qp.low).all() and np.isinf(qp.high).all()
        self._is_linear_system = (
            is_unbounded and len(qp) > 2 and 1e6 * rounding_error < self.tolerance / tol
        )

    def find_influential_rows(self) -> Array:
        """Return the support vectors, and the rows that define an endpoint of the bias interval."""
        is_influential = (self._z != 0) | (not self._has_sufficient_precision)
        for endpoint in self._bias_endpoints:
            is_influential |= np.abs(self._gradient + endpoint) <= 10 * self.tolerance
        return np.unique(self._variable_rows[is_influential])

    def _compute_kernel_sums(self, z: Array, rows: Array) -> Array:
        """Return the kernel matrix-vector product for ``z`` at ``rows``."""
        support = np.flatnonzero(z)
        if not len(support):
            return np.zeros(len(rows))
        coefficients = self._qp.apply_signs(z)[support]
        return self._gram.compute_sums(rows, self._variable_rows[support], coefficients)

    def _get_working_set(self, size: int) -> tuple[Array, Array]:
        """Return the ``size`` variables nearest to their margins, and their Hessian."""
        if size not in self._working_sets:
            working_set = np.sort(self._margin_order[:size])
            rows = self._variable_rows[working_set]
            block = self._gram.compute_block(rows, rows, float, DOUBLES_PER_VECTOR)
            Q = self._qp.select_variables(working_set).build_hessian(block)
            self._working_sets[size] = working_set, Q
        return self._working_sets[size]

    @cached_property
    def _free_kkt_inverse(self) -> Array:
        """The free variables' block of the inverse of their KKT matrix."""
        free = np.flatnonzero(self._is_free)
        free_qp, rows = self._qp.select_variables(free), self._variable_rows[free]
        R = np.linalg.inv(free_qp.build_hessian(self._gram.compute_block(rows, rows)))
        for mask in free_qp.get_group_masks():  # there is at most one equality
            column = R @ mask
            R -= np.outer(column, column / (column @ mask))
        return R

    def _estimate_optimum(self, row_variables: Array) -> Array:
        """Return a possibly infeasible estimate of the optimum with ``row_variables`` at 0."""
        z, free = self._z.copy(), np.flatnonzero(self._is_free)
        if self._qp.ridge is not None and len(free) > 2:
            for j in np.flatnonzero(np.isin(free, row_variables)):
                z[free] -= z[free[j]] * self._free_kkt_inverse[j] / self._free_kkt_inverse[j, j]
        return z

    def compute_value_without(self, row: int) -> float | None:
        """Return the decision value at ``row`` without it, or None if that needs a full fit."""
        row_variables = np.flatnonzero(self._variable_rows == row)
        low, high = self._qp.low.copy(), self._qp.high.copy()
        low[row_variables] = high[row_variables] = 0
        qp = replace(self._qp, low=low, high=high)
        size = int(self._is_free.sum()) + _INITIAL_BOUNDED_VARIABLES
        if not self._has_sufficient_precision or size > _MAX_WORKING_SET_SIZE:
            return None
        z = self._estimate_optimum(row_variables).clip(low, high)
        if self._is_linear_system and len(row_variables):
            equality_multipliers = self._compute_multipliers_at(z, 0 if row_variables[0] else 1)
            return self._compute_decision_value(z, row, equality_multipliers)
        while size <= _MAX_WORKING_SET_SIZE:
            z = self._optimise_working_set(qp, z, *self._get_working_set(size))
            gradient = self._compute_gradient(z)
            multiplier_bounds = qp.compute_multiplier_bounds(z, gradient)
            residuals = np.abs(qp.sum_by_group(z) - qp.totals)
            satisfies_equalities = (residuals <= 1e-11 * np.abs(z).sum()).all()
            if satisfies_equalities and qp.compute_violation(multiplier_bounds) <= self.tolerance:
                intervals = qp.compute_multiplier_intervals(z, gradient, multiplier_bounds)
                equality_multipliers = qp.compute_equality_multipliers(intervals)
                return self._compute_decision_value(z, row, equality_multipliers)
            size = 3 * size if size < len(qp) else _MAX_WORKING_SET_SIZE + 1
        return None

    def _compute_decision_value(
        self, z: Array, row: int, equality_multipliers: Sequence[float]
    ) -> float:
        unshifted = [multiplier + self._base_multiplier for multiplier in equality_multipliers]
        kernel_sum = self._compute_kernel_sums(z, np.array([row]))[0]
        return float(self._subproblem.compute_bias(unshifted) + kernel_sum)

    def _compute_multipliers_at(self, z: Array, free_index: int) -> list[float]:
        """Return the equality multipliers of an optimal ``z`` from one free variable's gradient."""
        variables = np.array([free_index])
        qp = replace(self._qp.select_variables(variables), row=np.arange(1))
        sums = self._compute_kernel_sums(z, self._variable_rows[variables])
        return [-qp.compute_gradient(z[variables], sums)[0]] * len(qp.totals)

    def _compute_gradient(self, z: Array) -> Array:
        """Return the gradient at ``z``, as an update of the kernel sums at the previous optimum."""
        change = self._compute_kernel_sums(z - self._z, self._subproblem.rows)
        return self._qp.compute_gradient(z, self._kernel_sums + change)

    def _optimise_working_set(self, qp: DualQP, z: Array, working_set: Array, Q: Array) -> Array:
        """Return ``z`` with ``working_set`` optimised by SMO, and by Newton steps if SMO stalls."""
        restricted_qp = qp.select_variables(working_set)
        totals = qp.totals - qp.sum_by_group(z) + restricted_qp.sum_by_group(z[working_set])
        restricted_qp = replace(restricted_qp, totals=totals)
        start, initial_gradient = z[working_set], self._compute_gradient(z)[working_set]
        iterate, all_indices = restricted_qp.find_feasible_point(start), np.arange(len(working_set))

        def compute_gradient() -> Array:
            gradient, changed = initial_gradient.copy(), np.flatnonzero(iterate != start)
            add_weighted_rows(Q, changed, (iterate - start)[changed], gradient)
            return gradient

        constraints = restricted_qp.low, restricted_qp.high, restricted_qp.group, len(totals)
        tolerance, max_iterations = 0.9 * self.tolerance, 1000 + 5 * len(working_set)
        for _ in range(_MAX_NEWTON_STEPS):
            iteration_count = run_smo(
                Q, all_indices, iterate, compute_gradient(), *constraints, tolerance, max_iterations
            )
            if iteration_count < max_iterations:
                break
            iterate = minimize_on_face(Q, restricted_qp, iterate, compute_gradient())
        z = z.copy()
        z[working_set] = iterate
        return z


def _get_coupled_row_mask(spec: ProblemSpec) -> Array:
    """Return a mask of the rows whose removal changes the problem data of the other rows."""
    is_weighted = spec.sample_weight.values > 0
    X, schema = spec.points.values, spec.table_encoder.schema
    if (
        not spec.formulation.has_independent_rows
        or not spec.targets.has_independent_rows
        or spec.kernel.needs_data()
        or spec.has_encoded_gamma
        or spec.scale == "standard"
        or (schema and schema.imputes and np.isnan(X).any())
    ):
        return is_weighted
    rows, is_coupled = np.flatnonzero(is_weighted), np.zeros(len(spec), bool)
    if spec.scale:  # a column's range depends only on its minimum and maximum
        is_coupled[rows[np.ravel([X[rows].argmin(axis=0), X[rows].argmax(axis=0)])]] = True
    if schema and schema.has_categories:
        is_category = np.repeat(schema.is_text, np.diff(schema.starts))
        is_coupled |= X[:, is_category & (X[rows].sum(axis=0) == 1)].any(axis=1)
    return is_coupled


def _get_singleton_class_mask(spec: ProblemSpec) -> Array:
    """Return a mask of the rows that are the only weighted row of their class."""
    strata, is_weighted = spec.targets.get_strata(), spec.sample.weights > 0
    if strata is None:
        return np.zeros(len(spec), bool)
    return is_weighted & (np.bincount(strata, is_weighted)[strata] == 1)


def _build_gram(spec: ProblemSpec, pool: WorkerPool) -> TrainingGram:
    X, kernel = spec.rows.values, spec.fitted_kernel
    if kernel.is_linear and spec.formulation.is_translation_invariant and not is_sparse(X):
        X = X - estimate_column_medians(X)
    columns = None if kernel.has_coordinates else np.arange(len(spec))
    return TrainingGram(kernel, X, pool, columns=columns, cache_bytes=_GRAM_CACHE_BYTES)


class LeaveOneOutRunner:
    """
    Fills ``out_of_fold``; ``is_solved`` is the mask of the rows that needed a new solve.

    Each row is first re-optimised from the optimum on all rows. It gets a full fit if that fails,
    or if its label is within the error bound of a tie.
    """

    def __init__(self, spec: ProblemSpec, tol: float) -> None:
        self.out_of_fold, self._spec, self._tol = OutOfFoldPredictions(spec), spec, tol
        if len(spec) < 2:
            raise ValueError(f"leave_one_out() needs at least 2 rows; X has {len(spec)}")
        is_weighted = spec.sample_weight.values > 0
        is_coupled = _get_coupled_row_mask(spec) & is_weighted
        limits.REFITS.check(int(is_coupled.sum()) * len(spec))
        optima = fit_training_set(spec, tol)
        support = np.unique(np.concatenate([o.solution.rows[o.solution.support] for o in optima]))
        limits.REFITS.check(len(support) * len(spec))
        self.out_of_fold.record_predictions(optima, np.arange(len(spec)), spec.rows)
        self._solutions = [optimum.float_solution for optimum in optima]
        self._error_bounds = np.zeros_like(self.out_of_fold.values)

        is_singleton = _get_singleton_class_mask(spec)
        self._needs_fit = is_singleton.copy()
        exceeds_float64 = any(optimum.exact or optimum.solution.extended for optimum in optima)
        if exceeds_float64 or spec.formulation.diagonal or not spec.formulation.is_selectable:
            self._needs_fit |= is_weighted
        with limit_blas_threads(), WorkerPool(1) as pool:
            if (is_weighted & ~is_coupled & ~self._needs_fit).any():
                self._solve_uncoupled_rows(~is_coupled, pool)
            self._solve_coupled_rows(np.flatnonzero(is_coupled & ~self._needs_fit), pool)
        self._update_outcomes()
        self._refit_without_rows(np.flatnonzero(self._needs_fit), is_singleton)
        self.is_solved = self._needs_fit | self._error_bounds.any(axis=1)

    def _record_value(self, solver: RowRemovalSolver, row: int, function_index: int) -> None:
        value = solver.compute_value_without(row)
        self._needs_fit[row] |= value is None
        self.out_of_fold.values[row, function_index] = value or 0
        self._error_bounds[row, function_index] = _TIE_TOLERANCE_FACTOR * solver.tolerance

    def _solve_uncoupled_rows(self, is_uncoupled: Array, pool: WorkerPool) -> None:
        """Re-optimise without each influential row in ``is_uncoupled``, on the unchanged dual."""
        gram = _build_gram(self._spec, pool)
        for k, solution in enumerate(self._solutions):
            solver = RowRemovalSolver(gram, solution.subproblem, solution.z, self._tol)
            rows = solver.find_influential_rows()
            for position, row in enumerate(rows[(is_uncoupled & ~self._needs_fit)[rows]].tolist()):
                report_step((k + position / len(rows)) / len(self._solutions))
                self._record_value(solver, row, k)

    def _solve_coupled_rows(self, rows: Array, pool: WorkerPool) -> None:
        """For each of ``rows``, rebuild the dual with that row's weight at 0, and re-optimise."""
        for position, row in enumerate(rows.tolist()):
            report_step(position / len(rows))
            weights = self._spec.sample_weight.values.copy()
            weights[row] = 0
            other_indices = np.delete(np.arange(len(weights)), row)
            spec = replace(self._spec.refit_gamma(other_indices), sample_weight=RealArray(weights))
            gram = _build_gram(spec, pool)
            for k, subproblem in enumerate(spec.build_subproblems()):
                solver = RowRemovalSolver(gram, subproblem, self._solutions[k].z, self._tol)
                self._record_value(solver, row, k)

    def _update_outcomes(self) -> None:
        """Convert the new decision values to outcomes, and flag possible ties for a full fit."""
        rows, rule = np.flatnonzero(self._error_bounds.any(axis=1)), self._spec.rule
        values, error_bounds = self.out_of_fold.values[rows], self._error_bounds[rows]
        self.out_of_fold.outcomes[rows] = outcomes = rule.compute_outcomes(values)
        if rule.has_labels:
            self._needs_fit[rows] |= ~rule.mark_certain_outcomes(
                outcomes, values - error_bounds, values + error_bounds
            )

    def _refit_without_rows(self, rows: Array, is_singleton: Array) -> None:
        """Fit without each of ``rows``; from a warm start unless that removes a class."""
        for position, row in enumerate(rows.tolist()):
            report_step(position / len(rows))
            split = np.delete(np.arange(len(self._spec)), row), np.array([row])
            starts = [
                s.z.reshape(-1, len(s.rows))[:, s.rows != row].ravel() for s in self._solutions
            ]
            self.out_of_fold.fit_fold(split, self._tol, None if is_singleton[row] else starts)
