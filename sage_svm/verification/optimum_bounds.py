r"""
Lower and upper bounds on the optimal objective from a primal-dual point, in any arithmetic.

The lower bound is the dual objective at a nearby feasible point. The upper bound adds the duality
gap, and is the primal objective of the given function or of a multiple of it. Only the former
measures the quality of that function.

In the notation of :mod:`sage_svm.solvers.dual_qp`, let `z` be feasible, and let `w` and the
equality multipliers `\lambda` be any primal point. The negative gradient of variable `k` is
`v_k = -(s_k \langle w, \phi(x_k) \rangle + \lambda_g + c_k + r_k z_k)`. Then

.. MATH::

    \text{primal} - \text{dual} = \tfrac12 \|w - w(z)\|^2
    + \sum_k \max_{l_k \le z_k + \delta \le h_k} \bigl(\delta v_k - \tfrac12 r_k \delta^2\bigr).

The sum is the *slackness*. No term is negative, so there is no cancellation, and a variable on a
bound contributes 0 if its negative gradient points out of the box.

A Gram matrix may be semidefinite only after *defects* `e_i` are added to its diagonal. The dual is
then not concave, but a step `\delta` from `z` still gains at most the slackness at `w(z)`, with
each ridge `r_k` reduced by `e_i` times the number of variables of its row. We reduce it by twice
that amount, which also bounds the squared distance to the optimum.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sage_svm.io.scalars import is_infinite
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import Arithmetic
from sage_svm.verification.float_ball import FloatBall
from sage_svm.verification.kkt_evaluator import KKTEvaluator
from sage_svm.verification.primal_dual import DualPoint, FeatureVector

LOWER, UPPER = 1, -1
"""
The endpoints of an enclosure. Each equals the direction in which that endpoint of the gradient
bounds the negative gradient from above.
"""


@dataclass(frozen=True, eq=False)
class GradientBounds:
    r"""
    Bounds on the terms of the gradient at ``point``, in its field.

    ``outputs`` bounds `s \langle w, \phi(x) \rangle + \lambda`, and ``linear`` bounds `c`. Their
    keys are ``LOWER`` and ``UPPER``.
    """

    point: DualPoint
    outputs: dict[int, Array]
    linear: dict[int, Array]

    def _bound_descent_rate(self, direction: int, scale: Scalar = 1) -> Array:
        """Return an upper bound on ``direction`` times the negative gradient."""
        point, ridge = self.point, self.point.qp.ridge
        outputs = self.outputs[direction]
        if scale != 1:
            outputs = outputs * point.field.create_array([scale])
        gradient = outputs + self.linear[direction]
        return (gradient if ridge is None else gradient + ridge * point.z) * -direction

    def compute_slackness(
        self, scale: Scalar = 1, ridge: Array | None = None, skips_hard: bool = False
    ) -> Scalar:
        """
        Bound the slackness of ``scale`` times the primal point. ``ridge`` overrides the QP's.

        With ``skips_hard``, a violated hard constraint contributes 0 instead of infinity.
        """
        point, field = self.point, self.point.field
        total, ridge = field.lift(0), point.qp.ridge if ridge is None else ridge
        for direction, (is_bounded, distances) in point.bound_distances.items():
            if skips_hard:
                is_bounded = is_bounded | self._get_hard_mask(direction)
            rates = self._bound_descent_rate(direction, scale)
            gain = _sum_coordinate_gains(field, rates, is_bounded, distances, ridge)
            if is_infinite(gain):
                return math.inf
            total = total + gain
        return total

    def _get_hard_mask(self, direction: int) -> Array:
        """Return a mask of the variables with neither a bound in ``direction`` nor a ridge."""
        is_unbounded, ridge = ~self.point.bound_distances[direction][0], self.point.qp.ridge
        if ridge is None:
            return is_unbounded
        return is_unbounded & ~self.point.field.is_certainly_positive(ridge)

    def get_hard_violations(self) -> tuple[Array, Array]:
        """Return the violations of hard constraints that may be positive, and their multipliers."""
        violations, multipliers = [], []
        for direction in (1, -1):
            rates = self._bound_descent_rate(direction)
            is_positive = self.point.field.is_possibly_positive(rates)
            is_violated = self._get_hard_mask(direction) & is_positive
            violations.append(rates[is_violated])
            multipliers.append(self.point.z[is_violated] * direction)
        return np.concatenate(violations), np.concatenate(multipliers)

    def sum_hard_terms(self, sign: int) -> Scalar:
        """Bound the sum of ``|multiplier| * violation`` over the multipliers of ``sign``."""
        violations, multipliers = self.get_hard_violations()
        if not len(violations):
            return self.point.field.lift(0)
        zeros = self.point.field.create_zeros(len(violations))
        return np.maximum(multipliers * sign, zeros).dot(np.maximum(violations, zeros))

    def swap_bounds(self) -> GradientBounds:
        """Return a copy whose methods give lower bounds instead of upper bounds."""
        outputs, linear = (
            {endpoint: bounds[-endpoint] for endpoint in bounds}
            for bounds in (self.outputs, self.linear)
        )
        return GradientBounds(self.point, outputs, linear)

    def find_feasible_scale(self) -> Scalar | None:
        """
        Return the least scale that satisfies each constraint whose multiplier is below its bound.

        Rounding can violate these constraints; with ``C=inf`` the primal objective is then
        infinite.
        """
        point, field, margins, thresholds = self.point, self.point.field, [], []
        for direction, at_bound in ((1, point.at_high), (-1, point.at_low)):
            required = self.linear[direction] * -direction
            is_below_bound = (point.qp.orientation == direction) & ~at_bound
            mask = is_below_bound & field.is_certainly_positive(required)
            margins.append(self.outputs[direction][mask] * direction)
            thresholds.append(required[mask])
        margin, threshold = np.concatenate(margins), np.concatenate(thresholds)
        if not (len(margin) and field.is_certainly_positive(margin).all()):
            return None
        return field.bound_maximum(threshold / margin)


def _sum_coordinate_gains(
    field: Arithmetic, rates: Array, is_bounded: Array, distances: Array, ridge: Array | None
) -> Scalar:
    """Sum the maxima of ``step * rate - ridge * step^2 / 2`` over ``0 <= step <= distance``."""
    is_concave = np.zeros(len(rates), bool) if ridge is None else field.is_certainly_positive(ridge)
    if ridge is not None and (is_convex := ~is_concave & field.is_possibly_positive(-ridge)).any():
        if not is_bounded[is_convex].all():
            return math.inf
        # A convex term is largest at an endpoint, so its chord has the same maximum.
        curvature = np.maximum(-ridge[is_convex], field.create_zeros(int(is_convex.sum())))
        rates[is_convex] = rates[is_convex] + curvature * distances[is_convex] / 2
    is_improving = field.is_possibly_positive(rates)
    is_linear, concave = is_improving & ~is_concave, np.flatnonzero(is_improving & is_concave)
    if not is_bounded[is_linear].all():
        return math.inf
    total = distances[is_linear].dot(rates[is_linear])
    if ridge is not None and len(concave):
        v, r, step = rates[concave], ridge[concave], distances[concave]
        is_clipped = is_bounded[concave] & field.is_certainly_positive(v - r * step)
        total = total + np.where(is_clipped, step * (v - r * step / 2), v * v / (r * 2)).sum()
    return total


@dataclass(frozen=True, eq=False)
class DualityGap:
    """The slackness and the squared distance to w(z) of ``scale`` times a primal point."""

    scale: Scalar
    slackness_sum: Scalar
    squared_distance: Scalar

    def compute_total(self) -> Scalar:
        """Return the primal objective minus the dual objective."""
        if is_infinite(self.slackness_sum):
            return math.inf
        return self.slackness_sum + self.squared_distance / 2


@dataclass(frozen=True)
class ObjectiveEnclosure:
    """
    An enclosure of the primal objective of an unscaled function, without its hard constraints.

    The largest violation of those lies between ``min_violation`` and ``max_violation``.
    """

    lower: Scalar
    upper: Scalar
    min_violation: float = 0.0
    max_violation: float = 0.0


class OptimumBounds:
    """
    The dual objective and duality gap at a feasible ``point``: the evaluator's plus ``change``.

    The gap is that of the function with ``w`` and ``constant``. These are the primal point's or,
    with ``defects``, those that ``point`` implies.
    """

    def __init__(
        self, evaluator: KKTEvaluator, point: DualPoint, change: Array, defects: Array | None
    ) -> None:
        self.evaluator, self.point, self.defects = evaluator, point, defects
        self._is_moved = np.zeros(len(change), bool)
        self._is_moved[evaluator.field.find_support(change)] = True
        self._dual_w = evaluator.dual_w.add_expansion(evaluator.compute_row_coefficients(change))
        coefficients = evaluator.compute_row_coefficients(point.z)
        self._dual_constant = evaluator.compute_dual_constant(coefficients)
        self.w, self.constant = evaluator.w, evaluator.constant
        if defects is not None:
            self.w, self.constant = self._dual_w, self._dual_constant

    def _get_endpoints(self, values: Array) -> dict[int, Array]:
        """Return the ``LOWER`` and ``UPPER`` bounds of ``values``, in the evaluator's field."""
        field, arithmetic = self.evaluator.field, self.evaluator.arithmetic
        if arithmetic is field:
            return {LOWER: values, UPPER: values}
        return {
            LOWER: field.lift(arithmetic.bound_below(values)),
            UPPER: field.lift(arithmetic.bound_above(values)),
        }

    @cached_property
    def dual_objective(self) -> Scalar:
        """Return the dual objective at the point, in the evaluator's ``arithmetic``."""
        return compute_dual_objective(self.evaluator, self.point, self._dual_w, self._dual_constant)

    def bound_objective(self, gap: Scalar, endpoint: int) -> Scalar:
        """Return an ``endpoint`` of the dual objective plus ``gap``, in the problem's units."""
        if is_infinite(gap):
            return gap
        field, qp = self.evaluator.field, self.evaluator.qp
        dual_objective = self.evaluator.arithmetic.create_array([self.dual_objective])
        value = self._get_endpoints(dual_objective)[endpoint]
        if not isinstance(gap, int):
            value = value + field.create_array([gap])
        value = (value * field.create_array([qp.scale]) + field.create_array([qp.constant]))[0]
        return field.bound_below(value) if endpoint == LOWER else field.bound_above(value)

    def _bound_gradient(self, scale: Scalar) -> GradientBounds:
        """Bound the gradient at the variables that can contribute to the slackness."""
        evaluator, point = self.evaluator, self.point
        if self.defects is None:
            mask = evaluator.get_unscreened_mask(scale) | self._is_moved
            point = point.select_variables(np.flatnonzero(mask))
        outputs = evaluator.compute_outputs(point, self.w, self.constant)
        outputs = evaluator.add_equality_terms(point, outputs, evaluator.equality_multipliers)
        linear = evaluator.compute_linear_term(point)
        return GradientBounds(point, self._get_endpoints(outputs), self._get_endpoints(linear))

    def _bound_squared_distance(self, scale: Scalar, endpoint: int = UPPER) -> Scalar:
        """Bound ``|scale * w - w(z)|^2``, including the penalised bias."""
        evaluator, field = self.evaluator, self.evaluator.field
        square = evaluator.w.compute_squared_distance(scale, self._dual_w)
        square = self._get_endpoints(evaluator.arithmetic.create_array([square]))[endpoint][0]
        if evaluator.gram.shift:
            difference = field.lift(evaluator.constant) * field.lift(scale) - self._dual_constant
            square = square + difference * difference / evaluator.gram.shift
        return square

    @cached_property
    def _unscaled_gradient(self) -> GradientBounds:
        return self._bound_gradient(1)

    @cached_property
    def unscaled_gap(self) -> DualityGap:
        """Return the gap of the function as given."""
        slackness = self._unscaled_gradient.compute_slackness()
        return DualityGap(1, slackness, self._bound_squared_distance(1))

    def enclose_objective(self) -> ObjectiveEnclosure:
        r"""
        Enclose the primal objective of the function as given.

        Omitting a hard constraint that is violated by `v_k` makes its term `-z_k v_k`.
        """
        gradient, gap = self._unscaled_gradient, self.unscaled_gap
        is_enclosure = self.evaluator.arithmetic is self.evaluator.field  # it has both endpoints
        if is_enclosure and not is_infinite(gap.slackness_sum):
            total = gap.compute_total()
            return ObjectiveEnclosure(*(self.bound_objective(total, end) for end in (LOWER, UPPER)))
        gradients, objectives = {LOWER: gradient.swap_bounds(), UPPER: gradient}, {}
        for endpoint, bounds in gradients.items():
            hard_terms = bounds.sum_hard_terms(-1) - gradients[-endpoint].sum_hard_terms(1)
            slackness = bounds.compute_slackness(skips_hard=True)
            total = slackness + self._bound_squared_distance(1, endpoint) / 2 + hard_terms
            objectives[endpoint] = self.bound_objective(total, endpoint)
        min_violations, max_violations = (
            FloatBall.from_value(gradients[endpoint].get_hard_violations()[0])
            for endpoint in (LOWER, UPPER)
        )
        return ObjectiveEnclosure(
            objectives[LOWER],
            objectives[UPPER],
            float(min_violations.lower().max(initial=0)),
            float(max_violations.upper().max(initial=0)),
        )

    def compute_best_gap(self) -> DualityGap:
        """Return the smaller of the gaps of the function and of its least feasible multiple."""
        gradient = self._unscaled_gradient
        if self.defects is not None:
            return self._compute_nonconvex_gap(self.defects, gradient)
        gaps, scale = [self.unscaled_gap], gradient.find_feasible_scale()
        if scale is not None and scale != 1 and not is_infinite(scale):
            if self.evaluator.screening_evaluator is not None:
                gradient = self._bound_gradient(scale)
            slackness = gradient.compute_slackness(scale)
            gaps.append(DualityGap(scale, slackness, self._bound_squared_distance(scale)))
        finite_gaps = [gap for gap in gaps if not is_infinite(gap.slackness_sum)] or gaps[:1]
        if len(finite_gaps) == 1:
            return finite_gaps[0]
        bound_above = self.evaluator.field.bound_above
        return min(finite_gaps, key=lambda gap: bound_above(gap.compute_total()))

    def _compute_nonconvex_gap(self, defects: Array, gradient: GradientBounds) -> DualityGap:
        w, qp = self.evaluator.w, self.point.qp
        ridge_change = defects[qp.row] * (-2 * len(qp) // len(self.evaluator.gram))
        ridge = ridge_change if qp.ridge is None else qp.ridge + ridge_change
        slackness = gradient.compute_slackness(ridge=ridge)
        assert not (w.is_explicit or self._dual_w.is_explicit)
        difference = w.coordinates - self._dual_w.coordinates
        square = self._bound_squared_distance(1) + (difference * difference).dot(defects)
        return DualityGap(1, slackness, square)


def compute_dual_objective(
    evaluator: KKTEvaluator, point: DualPoint, w: FeatureVector, constant: Scalar
) -> Scalar:
    """Return the dual objective at ``point``, given its w(z) and penalised bias ``constant``."""
    lift = evaluator.arithmetic.lift
    support = point.select_variables(evaluator.field.find_support(point.z))
    square, z = w.compute_squared_norm(), lift(support.z)
    if evaluator.gram.shift:
        square = square + lift(constant * constant / evaluator.gram.shift)
    if support.qp.ridge is not None:
        square = square + lift(support.qp.ridge).dot(z * z)
    return -lift(square) / 2 - evaluator.compute_linear_term(support).dot(z)
