r"""
Enclosures, in float64 balls, of the verified decision function and of the optimal one.

Let `w` be the primal point's, `d = \|w - w(z)\|`, and `S` the slackness. The primal and the dual
are strongly convex in `w`, so `\|w - w^*\|^2 + \|w(z) - w^*\|^2 \le 2 S + d^2`, and by the
parallelogram law `\|w - w^*\| \le R = d / 2 + \sqrt{S + d^2 / 4}`. Hence `\langle w^*, \phi(x)
\rangle` is within `R \|\phi(x)\|` of `\langle w, \phi(x) \rangle`.

This encloses each variable's breakpoint `t_k`, the equality multiplier at which its gradient is 0.
At `w^*` and an equality multiplier `\lambda`, the best step of variable `k` from a feasible point
has the sign of its negative gradient `t_k - \lambda`. Its length is the distance to the bound, or
the negative gradient divided by the ridge if that is less. `\lambda` is optimal where these steps
can sum to 0. Their sum decreases with `\lambda` and increases with each `t_k`. So with every `t_k`
at its upper endpoint, a `\lambda` at which the sum is proved negative exceeds every optimal one,
and one at which it is proved nonpositive bounds the least optimal one from above. Bisection finds
such values, and lower bounds follow by symmetry. Without a ridge this is a weighted quantile.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from sage_svm.errors import SizeLimitError
from sage_svm.io.arrays import RealArray
from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.io.scalars import compute_median, to_exact
from sage_svm.kernels.base import Kernel
from sage_svm.utils.typing import Array, Matrix, Scalar
from sage_svm.verification.ball_gram import BallGram, enclose_kernel_diagonal
from sage_svm.verification.ball_linear_algebra import (
    compute_floored_norms,
    enclose_product,
    iter_row_blocks,
)
from sage_svm.verification.exact_function import ExactFunction
from sage_svm.verification.float_ball import (
    SAFETY_FACTOR,
    UNDERFLOW_BOUND,
    FloatBall,
    U,
    UndecidedInFloats,
    concatenate_balls,
    round_table,
    select_balls,
    widen_overflows,
)
from sage_svm.verification.kkt_evaluator import KKTEvaluator
from sage_svm.verification.optimum_bounds import DualityGap, OptimumBounds
from sage_svm.verification.primal_dual import FeatureVector
from sage_svm.verification.result import VerificationResult, compute_result, find_involved_rows

_MAX_RELATIVE_RADIUS = 1e-8  # relative to the median gradient; wider outputs are recomputed exactly


class PrimalFunctionEnclosure:
    """The function with *outputs* ``<w, phi(x)> + constant``, on the data of ``evaluator``."""

    def __init__(self, evaluator: KKTEvaluator, w: FeatureVector, constant: Scalar) -> None:
        self._evaluator, self._w, self._constant = evaluator, w, FloatBall.from_value(constant)
        self.kernel: Kernel = evaluator.gram.kernel
        self.formulation = evaluator.spec.formulation.convert_options(
            lambda value: FloatBall.from_value(to_exact(value))
        )

    @cached_property
    def float_rows(self) -> Matrix:
        """Return the problem's rows, rounded to the nearest float64."""
        gram = self._evaluator.gram
        if isinstance(gram, BallGram):
            return gram.evaluator.table
        return round_table(self._evaluator.spec.rows)

    @cached_property
    def training_diagonal(self) -> FloatBall:
        """Enclose K(x, x) at the subproblem's rows."""
        return enclose_kernel_diagonal(
            self.kernel, self.float_rows[self._evaluator.subproblem.rows]
        )

    def enclose_training_outputs(self) -> FloatBall:
        """Enclose the outputs at the subproblem's rows; an exact evaluator refines wide ones."""
        evaluator, rows = self._evaluator, np.arange(len(self._evaluator.gram))
        screen = evaluator.screening_evaluator
        if evaluator.is_float64 or screen is None:
            return FloatBall.from_value(self._w.get_products(rows)) + self._constant
        products = FloatBall.from_value(screen.w.get_products(rows))
        gradient = screen.enclose_reduced_gradient(evaluator.equality_multipliers)
        median_gradient = compute_median(np.abs(gradient.mid))
        wide_rows = np.flatnonzero(~(products.rad <= _MAX_RELATIVE_RADIUS * median_gradient))
        with contextlib.suppress(SizeLimitError):
            products[wide_rows] = FloatBall.from_value(self._w.get_products(wide_rows))
        return products + self._constant

    @cached_property
    def _exact_function(self) -> ExactFunction:
        evaluator, w = self._evaluator, self._w
        if w.is_explicit:
            vectors, coefficients = w.coordinates[None], evaluator.field.create_array([1])
        else:
            support = evaluator.field.find_support(w.coordinates)
            vectors = evaluator.exact_subproblem.gram.get_support_vectors(support)
            coefficients = w.coordinates[support]
        return ExactFunction(
            vectors, coefficients, 0, self.kernel, evaluator.arithmetic, 0, np.zeros(0, bool)
        )

    def enclose_outputs(self, rows: RealArray, tolerance: Array | float = 0.0) -> FloatBall:
        """Enclose the outputs at preprocessed ``rows``; radii below ``tolerance`` are accepted."""
        gram, w = self._evaluator.gram, self._w
        if not isinstance(gram, BallGram):
            return self._exact_function.enclose_values(rows, tolerance) + self._constant
        coordinates = FloatBall.from_value(w.coordinates)
        if not w.is_explicit:
            return gram.enclose_expansion(rows, coordinates) + self._constant
        products = enclose_product(round_table(rows), np.arange(len(rows)), coordinates)
        return products + self._constant

    def to_decision_values(
        self, outputs: FloatBall, equality_multipliers: list[FloatBall], X: Matrix | None
    ) -> FloatBall:
        """Add the bias and the K(x, x) term to ``outputs``; ``X=None`` means the training rows."""
        decision_values = outputs + self.formulation.compute_bias(equality_multipliers)
        if not self.formulation.diagonal:
            return decision_values
        diagonal = self.training_diagonal if X is None else enclose_kernel_diagonal(self.kernel, X)
        return decision_values + diagonal * self.formulation.diagonal


def enclose_primal_values(evaluator: KKTEvaluator, rows: RealArray | None = None) -> FloatBall:
    """Enclose the primal point's decision values at ``rows``, or at the subproblem's rows."""
    function = PrimalFunctionEnclosure(evaluator, evaluator.w, evaluator.constant)
    multipliers = [*map(FloatBall.from_value, evaluator.equality_multipliers)]
    if rows is None:
        return function.to_decision_values(function.enclose_training_outputs(), multipliers, None)
    outputs = function.enclose_outputs(rows)
    return function.to_decision_values(outputs, multipliers, round_table(rows))


class OptimumEnclosure:
    """The optimal function. Raises ``UndecidedInFloats`` unless ``result`` bounds its distance."""

    def __init__(self, result: VerificationResult) -> None:
        evaluator = result.evaluator
        if not (evaluator.is_float64 or evaluator.gram.kernel.is_semidefinite()):
            # Bounding the function at new rows needs the float64 Cholesky factorisation.
            subproblem = evaluator.exact_subproblem.to_float_balls()
            point = evaluator.get_completed_point()
            result = compute_result(KKTEvaluator(evaluator.spec, subproblem, point))
        bounds, gap = result.bounds, result.gap
        if bounds is None or gap is None:
            raise UndecidedInFloats
        self._bounds, self._evaluator, self._scale = bounds, result.evaluator, gap.scale
        self._function = PrimalFunctionEnclosure(result.evaluator, bounds.w, bounds.constant)
        self._radius = _bound_distance_to_optimum(bounds, gap)
        outputs = self._function.enclose_training_outputs()
        self._outputs = self._widen_outputs(outputs, self._bound_training_norms())
        self._breakpoints = self._enclose_breakpoints()
        self._equality_multipliers = self._enclose_equality_multipliers()

    def _widen_outputs(self, outputs: FloatBall, norms: Array) -> FloatBall:
        """Enclose the optimal outputs, given the primal ``outputs`` and bounds on ``|phi(x)|``."""
        shift = FloatBall.from_value(self._evaluator.gram.shift)
        if shift:
            norms = np.sqrt(norms * norms + shift.upper())
        outputs = outputs * self._scale
        radii = (outputs.rad + self._radius * norms + UNDERFLOW_BOUND) * SAFETY_FACTOR
        return FloatBall(outputs.mid, radii)

    @cached_property
    def _origin(self) -> Array | None:
        """
        Return a central point from which to measure norms, if the problem permits translation.

        The error of w at that point shifts all outputs equally, and the optimal bias cancels it.
        """
        spec, X = self._evaluator.spec, self._evaluator.spec.rows.values
        is_invariant = spec.formulation.is_translation_invariant and self._evaluator.qp.sign is None
        if is_sparse(X) or not (spec.kernel.is_linear and is_invariant):
            return None
        rows = self._evaluator.subproblem.rows
        return np.median(X[rows[:: 1 + len(rows) // 256]], axis=0)

    def _bound_feature_norms(self, X: Matrix, rows: Array) -> Array:
        """Bound ``|phi(x)|`` at ``X[rows]``, for a kernel that is known to be semidefinite."""
        norms, origin = np.empty(len(rows)), self._origin
        for indices, block in iter_row_blocks(X, rows):
            if origin is None:
                diagonal = enclose_kernel_diagonal(self._function.kernel, block)
                norms[indices] = diagonal.sqrt().upper()
            else:
                input_error = compute_floored_norms(block) * U
                norms[indices] = compute_floored_norms(to_dense(block) - origin) + input_error
        return norms

    @cached_property
    def _involved_gram(self) -> tuple[Array, BallGram]:
        """Return the rows with a nonzero weight or coefficient, and their Gram matrix."""
        rows = find_involved_rows(self._evaluator)
        assert isinstance(self._evaluator.gram, BallGram)
        return rows, self._evaluator.gram.select_rows(rows)

    def _bound_factored_norms(self, X: Matrix | None, rows: Array) -> Array:
        """Bound the change in f at ``X[rows]`` per unit change in w, from the Cholesky factor."""
        gram, norms = self._involved_gram[1], np.empty(len(rows))
        for start in range(0, len(rows), 256):
            K = gram.evaluator.enclose_block(X, rows[start : start + 256], gram.rows)
            norms[start : start + 256] = gram.factorisation.bound_dual_norms(K)
        return norms

    def _bound_training_norms(self) -> Array:
        rows = self._evaluator.subproblem.rows
        if self._function.kernel.is_semidefinite():
            return self._bound_feature_norms(self._function.float_rows, rows)
        (involved, gram), norms = self._involved_gram, np.empty(len(rows))
        others = np.setdiff1d(np.arange(len(rows)), involved)
        norms[involved] = gram.factorisation.bound_column_norms(gram.compute_diagonal())
        norms[others] = self._bound_factored_norms(None, rows[others])
        return norms

    def _enclose_breakpoints(self) -> FloatBall:
        """Enclose each variable's breakpoint, without the ridge term of its gradient."""
        qp = self._evaluator.qp
        outputs = FloatBall.from_value(qp.apply_signs(self._outputs.as_array()[qp.row]))
        breakpoints = -outputs - qp.linear
        if qp.diagonal is None:
            return breakpoints
        return breakpoints - self._function.training_diagonal[qp.row] * qp.diagonal

    def _enclose_equality_multipliers(self) -> list[FloatBall]:
        point, qp, breakpoints = self._bounds.point, self._evaluator.qp, self._breakpoints
        up, down = (
            select_balls(is_bounded, distances, math.inf)
            for is_bounded, distances in point.bound_distances.values()
        )
        ridge = None if qp.ridge is None else FloatBall.from_value(qp.ridge)
        if ridge is not None:
            breakpoints = breakpoints - ridge * FloatBall.from_value(point.z)
        enclosures, estimates = [], self._evaluator.equality_multipliers
        for mask, estimate in zip(qp.get_group_masks(), estimates, strict=True):
            ridges, start = None if ridge is None else ridge[mask], float(estimate * self._scale)
            lower, upper = _enclose_optimal_multiplier(
                breakpoints[mask], up[mask], down[mask], ridges, start
            )
            ball = FloatBall.from_bounds(np.array([lower]), np.array([upper]))
            enclosures.append(widen_overflows(ball.mid, ball.rad))  # infinite if an endpoint is
        return enclosures

    def enclose_values(self, rows: RealArray | None) -> FloatBall:
        """Enclose the optimal decision values at preprocessed ``rows``, or at the subproblem's."""
        if rows is None:
            return self._function.to_decision_values(
                self._outputs, self._equality_multipliers, None
            )
        X, indices = round_table(rows), np.arange(len(rows))
        if self._function.kernel.is_semidefinite():
            norms = self._bound_feature_norms(X, indices)
        else:
            prepared = self._involved_gram[1].evaluator.round_rows(rows)
            norms = self._bound_factored_norms(prepared, indices)
        outputs = self._function.enclose_outputs(rows, self._radius * norms)
        outputs = self._widen_outputs(outputs, norms)
        return self._function.to_decision_values(outputs, self._equality_multipliers, X)

    def get_support_masks(self) -> tuple[Array, Array]:
        """Return masks of the rows whose coefficient is nonzero, and is 0, at every optimum."""
        qp, row_count = self._evaluator.qp, len(self._evaluator.gram)
        descent = self._breakpoints
        if self._equality_multipliers:
            descent = descent - concatenate_balls(self._equality_multipliers)[qp.group]
        # An optimal variable has the sign of its negative gradient at 0, if its box allows that.
        certain, possible = [], []
        high, low = FloatBall.from_value(qp.high), FloatBall.from_value(qp.low)
        for sign, bound in ((1, high), (-1, -low)):
            certain.append((descent * sign).is_positive() & bound.is_positive())
            possible.append(~(descent * sign).is_negative() & ~bound.is_zero())
        keeps_sign = np.ones(len(qp), bool) if qp.sign is None else qp.sign > 0
        masks = [np.where(keeps_sign, pair, pair[::-1]) for pair in (certain, possible)]
        adds, subtracts, may_add, may_subtract = np.reshape(masks, (4, -1, row_count)).max(axis=1)
        return (adds & ~may_subtract) | (subtracts & ~may_add), ~(may_add | may_subtract)


def _bound_distance_to_optimum(bounds: OptimumBounds, gap: DualityGap) -> float:
    """Return R. With defects the function is w(z) itself, so d is 0."""
    slackness = FloatBall.from_value(gap.slackness_sum)
    square = FloatBall.from_value(gap.squared_distance if bounds.defects is None else 0)
    return float((square.sqrt() / 2 + (slackness + square / 4).sqrt()).upper())


@dataclass(frozen=True, eq=False)
class _DirectedSteps:
    """Bounds on the breakpoints, distances to a bound and ridges of variables in one direction."""

    breakpoints: Array
    distances: Array
    ridge: Array | None

    def select_variables(self, mask: Array) -> _DirectedSteps:
        ridge = None if self.ridge is None else self.ridge[mask]
        return _DirectedSteps(self.breakpoints[mask], self.distances[mask], ridge)

    def sum_steps(self, multiplier: float, mask: Array, underflow: float) -> float:
        steps = self.distances[mask]
        if self.ridge is not None:
            rates, ridge = np.abs(self.breakpoints[mask] - multiplier), self.ridge[mask]
            unclipped_steps = np.maximum(rates / ridge + underflow, 0)
            steps = np.where(ridge > 0, np.minimum(steps, unclipped_steps), steps)
        return float(steps.sum())


def _bound_sign_changes(
    breakpoints: Array,
    up: FloatBall,
    down: FloatBall,
    ridge: FloatBall | None,
    start: float,
    step: float,
) -> tuple[float, float]:
    """Bound from above the least multipliers at which the steps sum to <= 0, and to < 0."""
    max_up, min_down = up.upper(), down.lower()
    min_ridge, max_ridge = (None, None) if ridge is None else (ridge.lower(), ridge.upper())
    all_up = _DirectedSteps(breakpoints, max_up, min_ridge).select_variables(max_up > 0)
    all_down = _DirectedSteps(breakpoints, min_down, max_ridge).select_variables(min_down > 0)
    rounding_factor = 1 + 4 * (len(breakpoints) + 4) * U

    def find_sign_change(strict: bool) -> float:
        up, down = all_up, all_down

        def is_nonpositive(multiplier: float) -> bool:
            gain = up.sum_steps(multiplier, up.breakpoints >= multiplier, UNDERFLOW_BOUND)
            gain *= rounding_factor
            loss = down.sum_steps(multiplier, down.breakpoints < multiplier, -UNDERFLOW_BOUND)
            return gain < loss if strict else gain <= loss and gain < math.inf

        if not is_nonpositive(math.inf):
            return math.inf
        direction = -1 if is_nonpositive(start) else 1
        near, far, stride = start, start + direction * step, step
        while abs(far) < 1e300 and is_nonpositive(far) == (direction < 0):
            stride *= 4
            near, far = far, start + direction * stride
        if not abs(far) < 1e300:
            return near if direction < 0 else math.inf
        low, high = sorted([near, far])
        up = up.select_variables(up.breakpoints >= low)
        down = down.select_variables(down.breakpoints < high)
        while high - low > step / 32 and low < (middle := low / 2 + high / 2) < high:
            low, high = (low, middle) if is_nonpositive(middle) else (middle, high)
        return high

    return find_sign_change(False) if len(all_up.breakpoints) else -math.inf, find_sign_change(True)


def _enclose_optimal_multiplier(
    breakpoints: FloatBall, up: FloatBall, down: FloatBall, ridge: FloatBall | None, start: float
) -> tuple[float, float]:
    """
    Enclose the midpoint of the interval of optimal multipliers, or its only finite endpoint.

    ``up`` and ``down`` are the distances from a feasible point to the bounds, and ``start`` is an
    initial estimate.
    """
    sampled_radii = breakpoints.rad[:: 1 + len(breakpoints) // 64]
    step = float(np.median(sampled_radii)) + abs(start) * U + 1e-200
    if not step < math.inf:
        return -math.inf, math.inf
    above = _bound_sign_changes(breakpoints.upper(), up, down, ridge, start, step)
    below = _bound_sign_changes(-breakpoints.lower(), down, up, ridge, -start, step)
    least, greatest = (-below[1], above[0]), (-below[0], above[1])
    if least[1] == -math.inf:
        return (0.0, 0.0) if greatest[0] == math.inf else greatest
    if greatest[0] == math.inf:
        return least
    # If one endpoint may be infinite, the multiplier may be the other endpoint.
    lower, upper = (
        (FloatBall.from_value(a) + b) * 0.5 for a, b in zip(least, greatest, strict=True)
    )
    return (
        least[0] if greatest[1] == math.inf else float(lower.lower()),
        greatest[1] if least[0] == -math.inf else float(upper.upper()),
    )
