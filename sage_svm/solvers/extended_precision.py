"""
The active-set method in floats of a few hundred bits, warm-started by a double-precision solver.

It solves problems that double precision cannot: a row with a billion times the norm of the
others, a margin of 1e-20, a function that is exactly 0. Each operation is a Python call, so the
number of operations is limited.

ALGORITHM:

The method of :mod:`sage_svm.solvers.active_set` runs in MPFR floats, on the simplest fractions
that round to the QP's doubles. Its result is checked with a recomputed gradient, and the precision
is doubled if rounding error could still change a label.

REFERENCES:

- L. Fousse, G. Hanrot, V. Lefevre, P. Pelissier and P. Zimmermann, MPFR: a multiple-precision
  binary floating-point library with correct rounding, *ACM Transactions on Mathematical
  Software* 33 (2007).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
from gmpy2 import mpfr, mpq

from sage_svm import limits
from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.io.scalars import is_infinite, to_exact, to_object_array
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.extended import (
    ExtendedFunction,
    MPFRArithmetic,
    MPFRKernelColumns,
    estimate_kernel_cost,
)
from sage_svm.solvers.active_set import ActiveSetSolver, UnboundedQPError
from sage_svm.solvers.base import (
    EPSILON,
    MAX_RELATIVE_ERROR,
    SUMMATION_ERROR,
    PrimalRecovery,
    SolverDivergence,
    SolverFailure,
)
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.gram_matrix import GramMatrix
from sage_svm.solvers.preprocessing import PreprocessedData
from sage_svm.utils.typing import Array, Interval, Matrix

_INITIAL_BITS = 320
_MAX_ATTEMPTS = 3  # each doubles the precision
_PIVOT_OPERATIONS = 30  # per variable and pivot, excluding kernel evaluations


class OperationBudget:
    """A limit on the operation count. Each charge calls ``check``, which may raise to cancel."""

    def __init__(self, max_operations: float, check: Callable[[], None]) -> None:
        self._remaining, self._check = max_operations, check

    def require_operations(self, operation_count: float) -> None:
        """Raise ``SolverFailure`` if ``operation_count`` exceeds the remaining budget."""
        if operation_count > self._remaining:
            raise SolverFailure(
                f"it needs more than the {limits.EXTENDED_WORK.most:,} operations that "
                "sage_svm.limits.EXTENDED_WORK allows"
            )

    def record_operations(self, operation_count: int) -> None:
        """Subtract ``operation_count`` from the budget."""
        self._check()
        self.require_operations(operation_count)
        self._remaining -= operation_count


class ExtendedGram(GramMatrix):
    """``K(X, support_vectors)`` in MPFR floats. Each operation is charged to ``budget``."""

    arithmetic: MPFRArithmetic

    def __init__(
        self,
        kernel: Kernel,
        X: Matrix,
        support_vectors: Matrix,
        shift: mpfr,
        arithmetic: MPFRArithmetic,
        budget: OperationBudget,
    ) -> None:
        self.kernel, self.shift, self.arithmetic = kernel, shift, arithmetic
        self._support_vectors, self._budget = support_vectors, budget
        self._entry_cost = estimate_kernel_cost(kernel, X)
        budget.record_operations(X.shape[0] * self._entry_cost * 3)
        self._evaluator = MPFRKernelColumns(kernel, X, arithmetic)
        if kernel.has_coordinates:
            self.diagonal = self._evaluator.compute_diagonal()
        else:
            entries = X[np.arange(len(self)), support_vectors[:, 0]]
            self.diagonal = arithmetic.lift(np.asarray(to_dense(entries)).ravel())
        self.max_diagonal = np.abs(self.diagonal).max() + shift

    def __len__(self) -> int:
        return int(self._support_vectors.shape[0])

    def _get_points(self, rows: Array) -> Array:
        return self._evaluator.coordinates[:, rows].T

    def _compute_columns(self, columns: Array) -> list[Array]:
        values = []
        for j in columns.tolist():
            self._budget.record_operations(len(self) * self._entry_cost)
            values.append(self._evaluator.compute_column(self._support_vectors[j : j + 1]))
        return values

    def compute_block(self, rows: Array, columns: Array) -> Array:
        self._budget.record_operations(6 * len(rows) ** 2)  # the basis update that follows
        if self.kernel.is_linear:
            return self._get_points(rows).dot(self._get_points(columns).T) + mpfr(0)
        values = [column[rows] for column in self._get_columns(columns)]
        return np.array(values, object).reshape(len(columns), len(rows)).T

    def multiply_vector(self, coefficients: Array) -> Array:
        row_cost = self._entry_cost
        if not self.kernel.is_linear:
            support = np.flatnonzero(coefficients != 0)
            missing_count = sum(j not in self._column_cache for j in support)
            self._budget.require_operations(len(self) * missing_count * self._entry_cost)
            row_cost = 2 * len(support)
        self._budget.record_operations(len(self) * (_PIVOT_OPERATIONS + row_cost))
        return super().multiply_vector(coefficients)

    def compute_denoised_weights(self, coefficients: Array) -> Array:
        """Return the weight vector w of a linear kernel, with rounding noise set to 0."""
        support, w = np.flatnonzero(coefficients != 0), self.compute_weights(coefficients)
        magnitudes = np.abs(self._get_points(support).T * coefficients[support]).sum(axis=1)
        return np.where(np.abs(w) > magnitudes * self.arithmetic.noise, w, mpfr(0))


def _round_to_simple_fractions(values: Array) -> Array:
    """
    Return a simple fraction that rounds to each float, such as 2/3, or else its decimal value.

    Bounds are products and sums of weights, and ties between them must survive that rounding.
    """

    def convert_value(value: float) -> object:
        if is_infinite(value) or not value:
            return value or mpfr(0)
        for digits in range(1, 9):
            fraction = Fraction(value).limit_denominator(10**digits)
            if abs(fraction - Fraction(value)) <= 4 * EPSILON * abs(value):
                return mpfr(mpq(fraction))
        return mpfr(to_exact(value))

    distinct, inverse = np.unique(values, return_inverse=True)
    return to_object_array(map(convert_value, distinct.tolist()))[inverse]


def select_precision(diagonal: Array) -> int:
    """Return a number of bits that grows with the range of the nonzero K(x, x), including 1."""
    magnitudes = np.append(np.abs(diagonal[diagonal != 0]), 1)
    return _INITIAL_BITS + 3 * math.ceil(np.ptp(np.log2(magnitudes)))


def copy_active_bounds(z: Array, source: DualQP, target: DualQP, converted: Array) -> Array:
    """Return ``converted``, at a bound of ``target`` wherever ``z`` is at that of ``source``."""
    return np.where(z == source.high, target.high, np.where(z == source.low, target.low, converted))


def snap_to_bounds(qp: DualQP, z: Array, arithmetic: MPFRArithmetic) -> Array:
    """Return ``z`` with each variable that is within rounding error of a bound set to it."""
    z = z.copy()
    for bounds in (qp.low, qp.high):
        finite = np.flatnonzero([not is_infinite(bound) for bound in bounds])
        close = finite[arithmetic.remove_noise(z[finite] - bounds[finite], z) == 0]
        z[close] = bounds[close]
    return z


def pivot_in_mpfr(qp: DualQP, gram: ExtendedGram, source: DualQP, z: Array) -> ActiveSetSolver:
    """Pivot to an optimal vertex of ``qp``, starting from the point ``z`` of the QP ``source``."""
    arithmetic, qp = gram.arithmetic, qp.eliminate_diagonal(gram.diagonal.copy)
    start = qp.find_feasible_point(copy_active_bounds(z, source, qp, arithmetic.lift(z)))
    solver = ActiveSetSolver(qp, gram, snap_to_bounds(qp, start, arithmetic))
    solver.run(to_vertex=True)
    return solver


@dataclass(frozen=True, eq=False)
class ExtendedPrecisionResult:
    """The optimum and the decision ``values`` in doubles, and ``function`` in full precision."""

    z: Array
    intervals: list[Interval]
    pivots: int
    values: Array
    squared_norm: mpq
    objective: mpq
    function: ExtendedFunction


class ExtendedPrecisionSolver:
    """The solver for ``qp`` on the ``merged_rows`` of ``data``, read without centring."""

    def __init__(
        self, qp: DualQP, data: PreprocessedData, merged_rows: Array, recovery: PrimalRecovery
    ) -> None:
        self.qp, self.recovery = qp, recovery
        self.X, self.kernel, self.kernel_shift = data.X, data.kernel, data.kernel_shift
        self.rows = data.merge.representatives[merged_rows]

    def solve(
        self, start: Array | None, check_interrupt: Callable[[], None]
    ) -> ExtendedPrecisionResult:
        """Return the optimum, doubling the precision until the result has converged."""
        kernel, budget = self.kernel, OperationBudget(limits.EXTENDED_WORK.most, check_interrupt)
        source_qp, z = self.qp, self.qp.find_feasible_point(start)
        X, support_vectors = self._select_gram_rows()
        entry_cost = estimate_kernel_cost(kernel, X)
        if kernel.is_linear:
            free_count = int(np.count_nonzero((z > self.qp.low) & (z < self.qp.high)))
            row_cost = (10 + min(free_count, X.shape[1])) * (_PIVOT_OPERATIONS + entry_cost)
        else:
            row_cost = int(np.count_nonzero(z)) * entry_cost
        budget.require_operations(len(self.qp) * row_cost)
        diagonal = (
            kernel.diagonal(X) if kernel.has_coordinates else kernel.diagonal(self.X)[self.rows]
        )
        bits, reason = select_precision(diagonal), ""
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            arithmetic = MPFRArithmetic(bits)
            with arithmetic.context():
                (shift,) = _round_to_simple_fractions(np.array([self.kernel_shift]))
                gram = ExtendedGram(kernel, X, support_vectors, shift, arithmetic, budget)
                qp = self.qp.convert_arithmetic(_round_to_simple_fractions)
                try:
                    solver = pivot_in_mpfr(qp, gram, source_qp, z)
                except UnboundedQPError:
                    reason = (
                        "the multipliers grew without bound: there may be no hard margin or tube"
                    )
                    if kernel.is_rational:
                        raise SolverDivergence(reason) from None
                except np.linalg.LinAlgError as error:
                    reason = str(error)
                else:
                    source_qp, z = solver.qp, solver.z
                    # A polynomial kernel has rational values, so noise at this precision is 0.
                    accept_zero = kernel.is_rational or attempt == _MAX_ATTEMPTS
                    if result := self._build_result(solver, gram, accept_zero):
                        return result
                    reason = f"rounding error at {bits} bits can still change a label"
            bits *= 2
        raise SolverFailure(reason)

    def _select_gram_rows(self) -> tuple[Matrix, Matrix]:
        """Return the two arguments of the kernel matrix, without any columns of zeros."""
        X = self.X[self.rows]
        if not self.kernel.has_coordinates:
            return X, self.kernel.centres(self.X, self.rows)
        if is_sparse(X) and X.nnz and self.kernel.metric is not None:
            X = X[:, np.unique(X.indices)]
        return X, X

    def _build_result(
        self, solver: ActiveSetSolver, gram: ExtendedGram, accept_zero: bool
    ) -> ExtendedPrecisionResult | None:
        """Return the result, or None if it has not converged. ``accept_zero`` allows scale 0."""
        qp, arithmetic, recovery = solver.qp, gram.arithmetic, self.recovery
        z = snap_to_bounds(qp, solver.z, arithmetic)
        coefficients = qp.compute_coefficients(z, len(gram))
        sums = gram.multiply_vector(coefficients)
        gradient = qp.compute_gradient(z, sums)
        multiplier_bounds = qp.compute_multiplier_bounds(z, gradient)
        terms = solver.bound_gradient_terms()
        assert terms is not None
        noise = arithmetic.noise * np.abs(terms).max()
        if not qp.compute_violation(multiplier_bounds) <= 4 * noise:
            return None
        intervals = qp.compute_multiplier_intervals(z, gradient, multiplier_bounds)
        equality_multipliers = qp.compute_equality_multipliers(intervals)

        def remove_noise(values: Array) -> Array:
            return np.where(np.abs(values) > 4 * noise, values, mpfr(0))

        penalised_bias = coefficients.sum() * gram.shift
        bias = recovery.compute_bias(equality_multipliers) + penalised_bias
        margin = recovery.compute_margin(equality_multipliers)
        bias, margin = remove_noise(to_object_array([bias, margin]))
        diagonal_terms = gram.diagonal * arithmetic.number(recovery.diagonal)
        values = remove_noise(sums - penalised_bias + diagonal_terms + bias).astype(float)
        rounded = copy_active_bounds(z, qp, self.qp, z.astype(float))
        # Set to 0 the multipliers that are due only to the rounding of C or gamma.
        magnitudes = np.abs(rounded)
        contributions = magnitudes * np.sqrt(np.abs(gram.diagonal[qp.row].astype(float)))
        is_negligible = contributions < SUMMATION_ERROR * contributions.sum()
        rounded[is_negligible & (magnitudes < SUMMATION_ERROR * magnitudes.sum())] = 0
        is_free = (rounded > self.qp.low) & (rounded < self.qp.high)
        scale = recovery.compute_decision_scale(
            values - recovery.origin, equality_multipliers, is_free[: len(values)]
        )
        # The function must be 0 relative to the QP's data, not to a starting point that diverged.
        data_scale = np.abs(qp.linear).max() or np.abs(qp.totals).sum() * gram.max_diagonal
        is_zero = accept_zero and scale <= 4 * noise and noise <= MAX_RELATIVE_ERROR**2 * data_scale
        if not (noise <= MAX_RELATIVE_ERROR**2 * scale or is_zero or not noise):
            return None
        indices, support_vectors, nonzero = self._extract_terms(gram, coefficients)
        rationals = to_object_array(map(mpq, nonzero))
        function = ExtendedFunction(
            support_vectors, rationals, mpq(bias), mpq(margin), arithmetic.bits, indices=indices
        )
        return ExtendedPrecisionResult(
            rounded,
            [(float(lower), float(upper)) for lower, upper in intervals],
            solver.pivots,
            values,
            mpq(coefficients.dot(sums - penalised_bias)),
            mpq(qp.compute_objective(z, gradient)),
            function,
        )

    def _extract_terms(
        self, gram: ExtendedGram, coefficients: Array
    ) -> tuple[Array, Matrix | None, Array]:
        """Return the indices, support vectors and coefficients of the function's nonzero terms."""
        X, rows = self.X, self.rows
        if not self.kernel.is_linear:
            support = np.flatnonzero(coefficients != 0)
            return rows[support], self.kernel.centres(X, rows[support]), coefficients[support]
        w = gram.compute_denoised_weights(coefficients)
        columns = np.arange(len(w)) if len(w) == X.shape[1] else np.unique(X[rows].nonzero()[1])
        return columns[w != 0], None, w[w != 0]
