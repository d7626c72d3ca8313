"""
Trace the optimum of a binary hinge-loss problem as C increases.

ALGORITHM:

The optimum is piecewise linear in C. At each breakpoint its derivative is itself the optimum of a
QP over the cone of directions that the tied rows allow, so any number of events can coincide. The
bias is the midpoint of its optimal interval, whose endpoints are the upper and lower envelopes of
affine functions of C.

REFERENCES:

- T. Hastie, S. Rosset, R. Tibshirani and J. Zhu, The entire regularization path for the support
  vector machine, *Journal of Machine Learning Research* 5 (2004), which takes one event at a time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sage_svm.io.scalars import compute_median, is_infinite
from sage_svm.kernels.gram import TrainingGram
from sage_svm.solvers.active_set import ActiveSetSolver
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.gram_matrix import GramMatrix
from sage_svm.utils.typing import Array, Interval, Scalar
from sage_svm.verification.arithmetic import Float64Arithmetic

_MAX_FLOAT_VIOLATION = 1e-6  # a floating-point path ends at a larger KKT violation


@dataclass(frozen=True, eq=False)
class PathSegment:
    """
    The optimum for C from ``left`` to ``right``.

    ``side`` is 1 or -1 for a variable at its upper or lower bound, and 0 for the free variables,
    which equal ``intercept + C * slope``. ``equality_multiplier`` is given by its intercept and
    slope too.
    """

    left: Scalar
    right: Scalar
    side: Array
    intercept: Array
    slope: Array
    equality_multiplier: Interval

    def get_affine_coefficients(self, qp: DualQP) -> tuple[Array, Array]:
        """Return the intercept and slope of every variable, given the QP for C = 1."""
        intercept, slope = qp.create_zeros(), np.where(self.side > 0, qp.high, qp.low)
        intercept[self.side == 0], slope[self.side == 0] = self.intercept, self.slope
        return intercept, slope


class DenseFloatGram(GramMatrix):
    """A compiled Gram matrix, evaluated in full for the active-set method."""

    shift = 0

    def __init__(self, gram: TrainingGram) -> None:
        self.arithmetic = Float64Arithmetic()
        self.kernel = gram.kernel
        self.max_diagonal = gram.max_diagonal
        self.feature_norms = np.sqrt(np.abs(gram.diagonal))
        self.median_diagonal = compute_median(self.feature_norms) ** 2 or gram.max_diagonal or 1.0
        rows = np.arange(gram.size)
        self._matrix = gram.compute_block(rows, rows)
        self._X = gram.X

    def __len__(self) -> int:
        return len(self._matrix)

    def _get_points(self, rows: Array) -> Array:
        return self._X[rows]

    def compute_block(self, rows: Array, columns: Array) -> Array:
        return self._matrix[np.ix_(rows, columns)]

    def multiply_vector(self, coefficients: Array) -> Array:
        if self.kernel.is_linear:
            return self._X @ (self._X.T @ coefficients)
        support = np.flatnonzero(coefficients)
        if 4 * len(support) > len(self):
            return self._matrix @ coefficients
        return coefficients[support] @ self._matrix[support]


def scale_box(qp: DualQP, C: Scalar) -> DualQP:
    """Return the QP for ``C``, given the QP for C = 1."""
    return replace(qp, low=qp.low * C, high=qp.high * C)


def trace_path(
    qp: DualQP, gram: GramMatrix, C: Scalar, z: Array, stop: Scalar
) -> Iterator[PathSegment]:
    """
    Yield the segments from the optimum ``z`` at ``C`` up to ``stop``. ``qp`` is the QP for C = 1.

    In floating point, the path ends early if rounding errors violate the KKT conditions.
    """
    arithmetic, zero = gram.arithmetic, qp.create_zeros()
    direction = zero if C == 0 else z / C
    max_violation = 0 if arithmetic.is_exact else _MAX_FLOAT_VIOLATION

    def remove_noise(gradient: Array, point: Array) -> Array:
        if arithmetic.is_exact:
            return gradient
        magnitude = np.abs(point).sum() * gram.max_diagonal + (point is z)
        return arithmetic.remove_noise(gradient, 0.01 * magnitude)

    while True:
        # Find the equality multiplier and the strictly active variables at C.
        current = scale_box(qp, C)
        at_low = arithmetic.remove_noise(z - current.low, z) <= 0
        at_high = arithmetic.remove_noise(current.high - z, z) <= 0
        z = np.where(at_low, current.low, np.where(at_high, current.high, z))
        gradient = qp.compute_gradient(z, gram.multiply_vector(z))
        if C == 0:  # the larger class lies on its margin, and the smaller class is at its bounds
            imbalance = (qp.high + qp.low).sum(keepdims=True)
            (imbalance,) = arithmetic.remove_noise(imbalance, qp.high.sum(keepdims=True))
            majority_label = int(imbalance > 0) - int(imbalance < 0)
            equality_multipliers = [arithmetic.lift(majority_label)] * len(qp.totals)
        else:
            intervals = current.compute_multiplier_bounds(z, gradient)
            if not qp.compute_violation(intervals) <= max_violation:
                return
            equality_multipliers = qp.compute_equality_multipliers(intervals)
        slack = remove_noise(qp.add_equality_terms(gradient, equality_multipliers), z)
        is_strictly_active = (at_low & (slack > 0)) | (at_high & (slack < 0))
        slack = np.where(is_strictly_active, slack, zero)

        # Solve for the direction dz/dC.
        bound_slope = np.where(slack > 0, qp.low, qp.high)
        low = np.where(is_strictly_active, bound_slope, np.where(at_low, qp.low, -math.inf))
        high = np.where(is_strictly_active, bound_slope, np.where(at_high, qp.high, math.inf))
        cone = replace(qp, linear=zero, low=low, high=high)
        try:
            solver = ActiveSetSolver(cone, gram, cone.find_feasible_point(direction))
            direction = solver.run()
        except np.linalg.LinAlgError:
            return
        for bound in (qp.low, qp.high):
            is_at_bound = arithmetic.remove_noise(direction - bound, qp.get_upper_bounds()) == 0
            direction = np.where(is_at_bound, bound, direction)
        can_increase = ~at_high | (direction < qp.high)
        can_decrease = ~at_low | (direction > qp.low)

        # Ratio tests: a reduced gradient reaches 0, the bias interval closes, or a free variable
        # reaches a bound.
        gradient_rate = solver.gradient if arithmetic.is_exact else gram.multiply_vector(direction)
        steps: list[Scalar] = []
        midpoint = midpoint_rate = arithmetic.lift(0)
        envelopes = []
        for is_movable, sign in ((can_increase, 1), (can_decrease, -1)):
            gaps, rates = slack[is_movable] * sign, gradient_rate[is_movable] * sign
            if len(qp.totals):
                min_gap = gaps.min()
                gaps = remove_noise(gaps - min_gap, z)
                min_rate = rates[gaps == 0].min()
                rates = rates - min_rate
                envelopes.append((min_gap, min_rate))
                midpoint = midpoint - min_gap * sign / 2
                midpoint_rate = midpoint_rate - min_rate * sign / 2
            steps += _run_ratio_test(gaps, remove_noise(rates, direction))
        if envelopes:
            width, width_rate = (np.array([a + b]) for a, b in zip(*envelopes, strict=True))
            steps += _run_ratio_test(remove_noise(width, z), remove_noise(width_rate, direction))
        free = can_increase & can_decrease
        steps += _run_ratio_test((z - current.low)[free], (direction - qp.low)[free])
        steps += _run_ratio_test((current.high - z)[free], (qp.high - direction)[free])

        step = min(steps, default=math.inf)
        right = stop if is_infinite(step) or not C + step < stop else C + step
        side = np.where(free, 0, np.where(can_increase, -1, 1)).astype(np.int8)
        multiplier = (sum(equality_multipliers) + midpoint - midpoint_rate * C, midpoint_rate)
        intercept = (z - direction * C)[free]
        segment = PathSegment(C, right, side, intercept, direction[free], multiplier)
        if right != C:
            if isinstance(gram, DenseFloatGram) and not _is_segment_optimal(segment, qp, gram):
                return
            yield segment
        if right is stop or right == C:
            return
        z = np.where(free, z + direction * step, np.where(can_increase, qp.low, qp.high) * right)
        C = right


def _is_segment_optimal(segment: PathSegment, qp: DualQP, gram: DenseFloatGram) -> bool:
    """
    Check the KKT conditions at the right endpoint of a float ``segment``, without noise removal.

    They are linear in C, so they then hold on the whole segment. An unbounded segment is checked at
    1000 times the larger of its left endpoint and the C at which the quadratic term is significant.
    """
    C = segment.right
    if is_infinite(C):
        curvature = len(qp) * gram.median_diagonal * compute_median(qp.get_upper_bounds())
        C = 1000 * max(segment.left, 1 / curvature)
    intercept, slope = segment.get_affine_coefficients(qp)
    z, current = intercept + slope * C, scale_box(qp, C)
    multiplier_intercept, multiplier_slope = segment.equality_multiplier
    equality_multipliers = [multiplier_intercept + multiplier_slope * C] * len(qp.totals)
    gradient = qp.compute_gradient(z, gram.multiply_vector(z))
    slack = qp.add_equality_terms(gradient, equality_multipliers)
    violation = np.where(segment.side == 0, np.abs(slack), slack * segment.side).max()
    box_violations = np.maximum(current.low - z, z - current.high)
    box_violation = (box_violations * gram.feature_norms * gram.median_diagonal**0.5).max()
    scale = min(1, compute_median(np.abs(slack - qp.linear)))
    return bool(max(violation, box_violation) <= _MAX_FLOAT_VIOLATION * (1e-6 + scale) * 10)


def _run_ratio_test(gaps: Array, rates: Array) -> list[Scalar]:
    """Return ``[step]`` for the least step that closes a positive gap, or ``[]`` if none does."""
    closing = np.flatnonzero((gaps > 0) & (rates < 0))
    return [(gaps[closing] / -rates[closing]).min()] if len(closing) else []
