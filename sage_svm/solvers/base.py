r"""
The input and the result of a double-precision solver, and the stopping rule that all share.

A KKT violation has the units of the decision function, so it is measured against the problem's
*scale*: the magnitude of `f` at a typical row. That is a median, which no single row determines.
A point has *converged* if its violation is at most ``tol`` times the scale, and the rounding
error of `f` at every row is small relative to the scale or to the row's own value.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from sage_svm import limits
from sage_svm.io.scalars import compute_median
from sage_svm.kernels.extended import ExtendedFunction
from sage_svm.kernels.gram import TrainingGram
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.preprocessing import SolverOptions
from sage_svm.utils.typing import Array, Matrix, Scalar

EPSILON = float(np.finfo(float).eps)

MAX_SINGLE_BLOCK = 768
"""The number of variables up to which the decomposition uses one working set."""

MAX_CHEAP_PIVOTING = 200
"""
The number of variables up to which a badly scaled problem is left to extended precision.

Its multipliers then have the digits that a proof needs, which those of a float64 solver may lack.
"""

SUMMATION_ERROR = 16 * EPSILON
"""The rounding error of a sum of kernel values, relative to the magnitudes of its terms."""

MAX_RELATIVE_ERROR = 1e-3
"""The largest rounding error, relative to the scale, at which a point can have converged."""

TIGHT_TOLERANCE = 1e-5
"""A tolerance that is never tightened, however slowly a solver converges."""

_MAX_ROUNDING_VIOLATION = 1e-4  # the largest relative violation attributed to rounding error
_EXPECTED_STEPS_PER_VARIABLE = 10
_SUBSAMPLE_SIZE = 2048  # rows used for medians; they are in hash order, so a stride is random
_MAX_WEIGHT_ERROR = 1e-6  # the largest error, relative to the margin, assumed of an explicit w

type ViolationCallback = Callable[[float], None]


class SolverFailure(Exception):
    """A solver failed. Another solver may still succeed."""


class SolverDivergence(SolverFailure):
    """The multipliers of a hard margin diverge, so other solvers would fail too."""


class PrimalRecovery(Protocol):
    """The map from a solution of the dual QP to a decision function."""

    @property
    def diagonal(self) -> float:
        """Return the coefficient of K(x, x) in the decision function."""

    @property
    def origin(self) -> float:
        """Return the value from which the magnitude of the decision function is measured."""

    def compute_bias(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        """Return the constant term."""

    def compute_margin(self, equality_multipliers: Sequence[Scalar]) -> Scalar:
        """Return half the difference between the function's values on its two margins."""

    def compute_decision_scale(
        self, values: Array, equality_multipliers: Sequence[Scalar], is_free: Array
    ) -> float:
        """Return the function's magnitude at a typical row, given its ``values`` on a subsample."""


def estimate_typical_squared_norm(squared_norms: Array) -> float:
    """Return the mean of ``squared_norms``, with outliers clipped to 100 times the median."""
    subsample = squared_norms[:: 1 + len(squared_norms) // _SUBSAMPLE_SIZE]
    subsample = subsample[subsample > 0]
    if not len(subsample):
        return 1.0
    return float(np.minimum(squared_norms, 100 * compute_median(subsample)).mean())


@dataclass(frozen=True, eq=False)
class SolverInput:
    """
    A dual QP whose rows index ``gram``. No variable has equal bounds.

    ``centre`` was subtracted from the rows of a linear kernel, and ``base_multiplier`` from every
    equality multiplier, to avoid cancellation. ``diagonal_terms`` is the decision function's term
    in K(x, x) at each row, if it has one. ``report`` is called with the current KKT violation.
    """

    qp: DualQP
    gram: TrainingGram
    recovery: PrimalRecovery
    options: SolverOptions
    start: Array | None
    report: ViolationCallback
    centre: Array | None = None
    base_multiplier: float = 0.0
    diagonal_terms: Array | None = None

    @cached_property
    def rows(self) -> Array:
        """Return the distinct rows of the variables, sorted."""
        return np.bincount(self.qp.row).nonzero()[0]

    @cached_property
    def is_linear(self) -> bool:
        """Return whether the kernel is linear."""
        return self.gram.kernel.is_linear

    @cached_property
    def has_explicit_features(self) -> bool:
        """Return whether the kernel is linear, with few enough features for Newton's method."""
        max_features = min(len(self.qp), limits.NEWTON_FEATURES.most)
        return self.is_linear and self.gram.X.shape[1] <= max_features

    @cached_property
    def linear_scale(self) -> float:
        """Return the typical magnitude of the linear term, which is 0 for a homogeneous QP."""
        magnitudes = np.abs(self.qp.linear[:: 1 + len(self.qp) // _SUBSAMPLE_SIZE])
        return compute_median(magnitudes) or float(np.abs(self.qp.linear).mean())

    @cached_property
    def row_norms(self) -> Array:
        """Return the feature-space norm of each variable's row."""
        return np.sqrt(np.abs(self.gram.diagonal[self.qp.row]))

    @cached_property
    def typical_norm(self) -> float:
        """Return the feature-space norm of a typical row."""
        subsample = self.row_norms[:: 1 + len(self.qp) // _SUBSAMPLE_SIZE]
        return compute_median(subsample) or float(self.row_norms.mean())

    @cached_property
    def outlier_rows(self) -> Array:
        """Return the indices of rows of far larger norm. A small QP can afford to check more."""
        ratio = 10 if len(self.qp) <= MAX_SINGLE_BLOCK else 100
        return (self.row_norms[: len(self.rows)] > ratio * self.typical_norm).nonzero()[0]

    @cached_property
    def typical_curvature(self) -> float:
        """Return an eigenvalue near the median for the Gram matrix of a subsample of rows."""
        rows = self.rows[:: 1 + len(self.rows) // 16].copy()
        eigenvalues = np.linalg.eigvalsh(self.gram.compute_block(rows, rows))[::-1]
        index = max(len(rows) // 2 - 2, 2)  # the mean row and an outlier can set the largest two
        return max(float(eigenvalues[min(index, len(rows) - 1)]), 0)

    @cached_property
    def initial_tolerance(self) -> float:
        """Return the target violation before the scale is known: lower for small targets."""
        return self.options.tol * min(1, self.linear_scale or 1)

    def compute_term_bound(self, z: Array) -> float:
        r"""Return `\sum_j |z_j| \|\phi_j\|`. Times `\|\phi_i\|`, it bounds the terms at row i."""
        return float((np.abs(z) * self.row_norms).sum())  # a dot product would start BLAS threads

    def compute_gradient(self, z: Array) -> Array:
        """Compute the gradient at ``z`` from the kernel, in double precision."""
        return self.qp.compute_gradient(z, self.compute_kernel_sums(z))

    def compute_kernel_sums(self, z: Array) -> Array:
        """Return the kernel matrix-vector product of ``z`` at ``rows``, indexed like ``gram``."""
        coefficients = self.qp.compute_coefficients(z, self.gram.size)
        sums, support = np.zeros(self.gram.size), coefficients.nonzero()[0]
        if self.is_linear and not (self.gram.is_compiled and len(self.rows) < 256):
            sums[self.rows] = self._feature_matrix @ self.compute_weights(z)
            return sums
        cache = self.gram.get_cache(np.float64) if self.gram.is_compiled else None
        source = cache or self.gram
        sums[self.rows] = source.compute_sums(self.rows, support, coefficients[support])
        return sums

    def compute_weights(self, z: Array) -> Array:
        """Return w at ``z``, for a linear kernel."""
        return self._feature_matrix.T @ self.qp.compute_coefficients(z, self.gram.size)[self.rows]

    @cached_property
    def _feature_matrix(self) -> Matrix:
        return self.gram.get_feature_rows(self.rows)


class SolverResult:
    """
    A feasible point ``z``, its double-precision gradient, and w if the solver maintains it.

    ``estimate_errors`` maps z, w and the largest acceptable error at each row to the rounding error
    that w causes there.
    """

    function: ExtendedFunction | None = None
    """If ``z`` cannot represent w: w and the penalised bias, on rows of the Gram matrix."""

    def __init__(
        self,
        problem: SolverInput,
        z: Array,
        gradient: Array,
        weights: Array | None = None,
        steps: int = 0,
        estimate_errors: Callable[[Array, Array, Array], Array] | None = None,
    ) -> None:
        self._estimate_errors = estimate_errors
        self.problem, self.z, self.gradient, self.weights = problem, z, gradient, weights
        self._multiplier_bounds = problem.qp.compute_multiplier_bounds(z, gradient)
        self.violation = float(problem.qp.compute_violation(self._multiplier_bounds))
        self.steps = steps
        # Many steps per variable indicate an ill-conditioned QP, where a point with a small
        # violation may be far from the optimum. The tolerance is tightened in proportion.
        tightening = max(1, steps / (_EXPECTED_STEPS_PER_VARIABLE * len(z)))
        tol = problem.options.tol
        self._tol = max(tol / tightening, min(tol, TIGHT_TOLERANCE))

    @cached_property
    def intervals(self) -> list[tuple[float, float]]:
        """Return the interval of optimal multipliers of each equality."""
        qp = self.problem.qp
        return qp.compute_multiplier_intervals(self.z, self.gradient, self._multiplier_bounds)

    @cached_property
    def equality_multipliers(self) -> list[float]:
        """Return the midpoint of each interval."""
        return self.problem.qp.compute_equality_multipliers(self.intervals)

    @cached_property
    def values(self) -> Array:
        """Return the decision function at each row, measured from its origin."""
        problem, qp = self.problem, self.problem.qp
        sums = self.gradient - qp.linear  # invert compute_gradient
        sums = qp.apply_signs(sums if qp.ridge is None else sums - qp.ridge * self.z)
        sums = sums[: len(problem.rows)]
        unshifted = [value + problem.base_multiplier for value in self.equality_multipliers]
        constant = problem.recovery.compute_bias(unshifted) - problem.recovery.origin
        if problem.diagonal_terms is None:
            return sums + constant
        return sums + problem.diagonal_terms + constant

    @cached_property
    def _subsample(self) -> slice:
        return slice(0, len(self.problem.rows), 1 + len(self.problem.rows) // _SUBSAMPLE_SIZE)

    @cached_property
    def scale(self) -> float:
        """Return the magnitude of the decision function at a typical row."""
        problem, subsample = self.problem, self._subsample
        z, values = self.z[subsample], self.values[subsample]
        is_free = (z > problem.qp.low[subsample]) & (z < problem.qp.high[subsample])

        def compute_scale(equality_multipliers: Sequence[float]) -> float:
            unshifted = [value + problem.base_multiplier for value in equality_multipliers]
            return problem.recovery.compute_decision_scale(values, unshifted, is_free)

        if problem.linear_scale and problem.diagonal_terms is None:
            return compute_scale(self.equality_multipliers)
        # The margin or the radius is a variable, so use its smallest optimal value.
        endpoints = [list(filter(math.isfinite, interval)) or [0.0] for interval in self.intervals]
        corners = itertools.product(*endpoints[: len(self.equality_multipliers)])
        scale = min(map(compute_scale, corners))
        # Rows that are equal in double precision may all be free, and hide how little f varies.
        free = np.abs(z[is_free])
        if 2 * len(free) > len(z):
            return min(scale, free.mean() * problem.typical_curvature)
        return scale

    @cached_property
    def _term_bound(self) -> float:
        return self.problem.compute_term_bound(self.z)

    @cached_property
    def _constant_bound(self) -> float:
        """Return the magnitude of what is added to the kernel sums: a margin or target, and b."""
        problem = self.problem
        bound = problem.linear_scale + max(map(abs, self.equality_multipliers), default=0)
        return bound if problem.diagonal_terms is None else bound + abs(problem.base_multiplier)

    @cached_property
    def rounding_errors(self) -> Array:
        """Return an estimate of the rounding error of the decision function at each row."""
        problem, w = self.problem, self.weights
        norms = problem.row_norms[: len(problem.rows)]
        terms = norms * (self._term_bound * problem.gram.kernel.degree)
        if not problem.linear_scale:
            terms = terms + norms * self._bound_equality_terms()
        if w is not None:
            # With a large C the terms far exceed w, but w was not computed as their sum: the rows
            # on the margin determine it. This holds while f has the magnitude of the margin.
            if problem.linear_scale:
                max_term = _MAX_WEIGHT_ERROR * problem.linear_scale / SUMMATION_ERROR
                clipped = np.minimum(terms, max_term)
                clipped[self._unconstrained_outliers] = terms[self._unconstrained_outliers]
                terms = clipped
            terms = self._refine_term_bounds(terms, w)
            products = norms * math.sqrt((w * w).sum())
            max_error = _MAX_ROUNDING_VIOLATION * self.scale
            large = np.flatnonzero(SUMMATION_ERROR * products > max_error)
            if len(large):
                products[large] = abs(problem.gram.X[problem.rows[large]]) @ np.abs(w)
            terms = terms + products
        if problem.centre is not None:  # the model is evaluated on uncentred rows
            w = problem.compute_weights(self.z) if w is None else w
            terms = terms + 2 * np.abs(problem.centre) @ np.abs(w)
        return SUMMATION_ERROR * (terms + self._constant_bound)

    def _refine_term_bounds(self, terms: Array, w: Array) -> Array:
        """Replace bounds from norms, if too large, by the solver's own bounds by column."""
        is_too_large = SUMMATION_ERROR * terms.max() > 0.1 * MAX_RELATIVE_ERROR * self.scale > 0
        if not (is_too_large and self._estimate_errors and len(self.z) > MAX_CHEAP_PIVOTING):
            return terms
        max_errors = MAX_RELATIVE_ERROR * np.abs(self.values).clip(self.scale)
        errors = self._estimate_errors(self.z, w, max_errors)
        return (
            np.minimum(terms, errors / SUMMATION_ERROR) if (errors <= max_errors).all() else terms
        )

    def _bound_equality_terms(self) -> float:
        """Bound the terms of a group's only free variable, which is its total minus the others."""
        qp, bound = self.problem.qp, 0.0
        is_free = qp.get_free_mask(self.z)
        for mask in qp.get_group_masks():
            free = np.flatnonzero(is_free & mask)
            if len(free) == 1:
                bound += np.abs(self.z[mask]).sum() * self.problem.row_norms[free[0]]
        return bound

    @cached_property
    def _max_rounding_error(self) -> float:
        return float(self.rounding_errors.max())

    @cached_property
    def _unconstrained_outliers(self) -> Array:
        """Return the outlier rows at which no free multiplier of their own fixes f."""
        problem, qp, outliers = self.problem, self.problem.qp, self.problem.outlier_rows
        if not len(outliers):
            return outliers
        if problem.is_linear and len(qp) > len(problem.rows):
            # A tube has two edges. If more constraints are active than w needs, differences below
            # the tolerance decide which edge the outlier is on. A small QP is cheap to solve
            # accurately, so it is always treated as degenerate.
            slack = np.abs(qp.add_equality_terms(self.gradient, self.equality_multipliers))
            active_rows = np.unique(qp.row[slack <= max(2 * self.violation, 1e-6 * self.scale)])
            unknown_count = problem.gram.X.shape[1] + len(qp.totals)
            if len(qp) <= MAX_SINGLE_BLOCK or len(active_rows) > unknown_count:
                return outliers
        # A multiplier that contributes little more than w's rounding error may be due to it.
        contributions = np.abs(self.z) * problem.row_norms
        is_significant = contributions > 1e4 * SUMMATION_ERROR * self._term_bound
        free = np.flatnonzero(qp.get_free_mask(self.z) & is_significant)
        return np.setdiff1d(outliers, free % len(problem.rows))

    @cached_property
    def _leverage(self) -> float:
        """Return the factor by which an unconstrained outlier amplifies an error in w."""
        problem, outliers = self.problem, self._unconstrained_outliers
        if not len(outliers):
            return 1.0
        magnitudes = np.abs(self.values[outliers]).clip(max(self.scale, 1e-300))
        relative_norms = problem.row_norms[outliers] / problem.typical_norm
        return float((relative_norms * self.scale / magnitudes).max(initial=1))

    @cached_property
    def target_violation(self) -> float:
        """
        Return the violation at which a solver should stop.

        It is ``tol``, reduced in proportion if the scale is below 1, or if the range of most
        decision values is smaller still, so that their order is correct too. It is never below
        the rounding error at a typical row.
        """
        problem, tol = self.problem, self._tol
        noise = SUMMATION_ERROR * (self._term_bound * problem.typical_norm + problem.linear_scale)
        if not self.violation <= 100 * max(problem.options.tol, noise):  # the scale is unknown
            return tol if problem.linear_scale else max(tol, noise)
        sorted_values = self.values[self._subsample].copy()
        sorted_values.sort()
        tail = (len(sorted_values) + 16) // 20
        value_range = float(sorted_values[-1 - tail] - sorted_values[tail])
        ranking_tolerance = max(max(tol, MAX_RELATIVE_ERROR) * value_range, 1e-12 * self.scale)
        target = min(tol, self._compute_max_violation(tol, 0), ranking_tolerance)
        max_error = math.inf
        if self.weights is not None and problem.linear_scale:
            noise = min(noise, tol * problem.linear_scale)
            if len(self.z) > MAX_CHEAP_PIVOTING:  # then the error of w is bounded by column
                max_error = _MAX_WEIGHT_ERROR * problem.linear_scale
        if min(noise, max_error) > self.scale / self._leverage:  # no target can give convergence
            return noise
        return max(target, min(noise, self._compute_max_violation(tol, noise)))

    @property
    def value_tolerance(self) -> float:
        """Return a change in the decision function that is within the tolerance."""
        max_violation = self._compute_max_violation(self._tol, 0)
        return max(self.target_violation, min(self._tol, max_violation))

    def _compute_max_violation(self, tol: float, rounding_error: float) -> float:
        """Return the largest violation that ``tol`` allows or ``rounding_error`` explains."""
        limit = max(tol, _MAX_ROUNDING_VIOLATION) * self.scale / self._leverage
        explained = min(rounding_error, _MAX_ROUNDING_VIOLATION * self.scale)
        return min(max(tol * self.scale, explained), limit)

    @cached_property
    def _has_sufficient_precision(self) -> bool:
        """Return whether rounding error changes no row's label or leading digits."""
        # The radius of an enclosing ball is reported to more digits than its labels need.
        is_ball = self.problem.diagonal_terms is not None
        max_error = MAX_RELATIVE_ERROR / 1000 if is_ball else MAX_RELATIVE_ERROR
        if self._max_rounding_error <= max_error * self.scale:
            return True
        magnitudes = np.abs(self.values).clip(self.scale)
        return bool(self.scale > 0 and (self.rounding_errors <= max_error * magnitudes).all())

    @property
    def has_converged(self) -> bool:
        """Return whether the point is accurate enough for a model."""
        if not math.isfinite(self.violation):
            return False
        # A small QP has fallback solvers, so it must meet the tightened tolerance.
        tol = self._tol if len(self.z) <= MAX_SINGLE_BLOCK else self.problem.options.tol
        max_violation = self._compute_max_violation(tol, self._max_rounding_error)
        return self.violation <= max_violation and self._has_sufficient_precision

    @property
    def is_limited_by_precision(self) -> bool:
        """Return whether only rounding error prevents convergence, so no solver can improve it."""
        is_optimal = math.isfinite(self.violation) and self.violation <= self.target_violation
        return is_optimal and not self._has_sufficient_precision

    @property
    def margin_error(self) -> float:
        """Return the possible error of f at a typical row on the margin."""
        return self.violation + compute_median(self.rounding_errors[self._subsample])

    def describe_failure(self) -> str:
        """Return the reason why the point has not converged."""
        if not math.isfinite(self.violation):
            return "its iterates overflowed"
        context = f"at a decision scale of {max(self.scale, 0):.2g}"
        if self.is_limited_by_precision:
            return f"the rounding error may reach {self._max_rounding_error:.2g}, {context}"
        reason = f"a KKT violation of {self.violation:.2g} remains, {context}"
        if self._leverage > 10:
            return f"{reason}, and an outlier row amplifies it by a factor of {self._leverage:.0e}"
        return reason
