"""
Evaluation of a primal-dual point in one arithmetic: exact, Arb balls or float64 balls.

The *equality multipliers* belong to the dual's equality constraints; they determine the bias and,
with nu, rho or epsilon. A variable's *breakpoint* is the equality multiplier at which its gradient
is 0.
"""

from __future__ import annotations

import contextlib
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
from gmpy2 import mpq

from sage_svm.errors import SizeLimitError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.scalars import find_irrationals, is_ball, to_object_array
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.gram_matrix import GramMatrix
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification import exact_solver
from sage_svm.verification.arithmetic import (
    FLOAT_BALLS,
    Arithmetic,
    NotAlgebraicError,
    RationalArithmetic,
)
from sage_svm.verification.exact_subproblem import (
    BallSubproblem,
    ExactSubproblem,
    get_exact_subproblems,
)
from sage_svm.verification.float_ball import FloatBall, UndecidedInFloats, suppress_undecided
from sage_svm.verification.primal_dual import (
    DualPoint,
    FeatureVector,
    PrimalDualPoint,
    PrimalPoint,
)


class KKTEvaluator:
    """
    ``point``, converted to a ``dual_point``, ``w``, ``constant`` and ``equality_multipliers``.

    The box constraints are in ``field``, and values that depend on the kernel are in
    ``arithmetic``. The equality multipliers are exact, in ``scalars``.

    A ``BallSubproblem`` is evaluated at every row in float64 balls. An ``ExactSubproblem`` is
    evaluated exactly, with Arb balls for kernel values that are not exact; if it is large, a
    float64 evaluator first screens out the variables whose KKT conditions it can prove.
    """

    def __init__(
        self,
        spec: ProblemSpec,
        subproblem: ExactSubproblem | BallSubproblem,
        point: PrimalDualPoint,
    ) -> None:
        self.spec, self.subproblem, self.point = spec, subproblem, point
        self.qp, self.gram = subproblem.qp, subproblem.gram
        self.is_float64 = isinstance(subproblem, BallSubproblem)
        self.field: Arithmetic = FLOAT_BALLS
        self.arithmetic: Arithmetic = FLOAT_BALLS
        self.scalars: Arithmetic = RationalArithmetic()
        if isinstance(subproblem, ExactSubproblem):
            self.field = self.arithmetic = self.scalars = subproblem.field
            if not subproblem.gram.arithmetic.is_exact:
                self.arithmetic = subproblem.gram.arithmetic
        self.dual_point = DualPoint.from_point(self.qp, self.field, point)
        self.coefficients = self.compute_row_coefficients(self.dual_point.z)
        self._unscreened_masks: dict[Scalar, Array] = {}

    @property
    def exact_subproblem(self) -> ExactSubproblem:
        """Return the subproblem in exact arithmetic."""
        if isinstance(self.subproblem, ExactSubproblem):
            return self.subproblem
        return get_exact_subproblems(self.spec)[self.subproblem.index]

    def get_exact_qp(self) -> DualQP | None:
        """Return the dual QP in exact arithmetic, or ``None`` if it has no exact representation."""
        with contextlib.suppress(NotAlgebraicError, SizeLimitError):
            return self.exact_subproblem.qp
        return None

    def _to_exact_scalars(self, values: Array) -> Array:
        """Return exact approximations of ``values``, for choices that need no rigour."""
        if self.is_float64:
            midpoints = np.nan_to_num(self.field.get_sort_keys(values))
            return to_object_array(map(mpq, midpoints.tolist()))
        if self.arithmetic.is_exact or not len(values) or not is_ball(values[0]):
            return values
        return self.field.lift(self.arithmetic.get_sort_keys(values))

    def get_float_diagonal(self) -> Array:
        """Return K(x, x) at the subproblem's rows in float64, for non-rigorous estimates."""
        spec = self.spec
        return spec.fitted_kernel.diagonal(spec.rows.values)[self.subproblem.rows]

    # The primal point

    def compute_row_coefficients(self, z: Array) -> Array:
        """Return each row's coefficient in w(z)."""
        return self.qp.sum_by_row(self.qp.apply_signs(z), len(self.gram))

    def _create_vector(self, coordinates: Array, is_explicit: bool = False) -> FeatureVector:
        """Return a feature vector, converting an expansion to explicit weights where possible."""
        gram = cast(GramMatrix, self.gram)
        if not is_explicit and gram.kernel.is_linear and self.field.contains_data:
            coordinates, is_explicit = gram.compute_weights(coordinates), True
        return FeatureVector(gram, self.field, self.arithmetic, coordinates, is_explicit)

    @cached_property
    def w(self) -> FeatureVector:
        """Return the w of the primal point."""
        primal, read = self.point.primal_point, self.field.lift_decimals
        if primal.weights is not None:
            return self._create_vector(read(primal.weights), is_explicit=True)
        given = primal.coefficients
        return self._create_vector(self.coefficients if given is None else read(given))

    @cached_property
    def dual_w(self) -> FeatureVector:
        """Return w(z), which equals w if stationarity holds."""
        primal = self.point.primal_point
        if primal.weights is None and primal.coefficients is None:
            return self.w
        if self.w.is_explicit:
            return self._create_vector(self.coefficients)
        return self.w.add_expansion(self.coefficients - self.w.coordinates)

    def compute_dual_constant(self, coefficients: Array) -> Scalar:
        """Return the penalised bias that stationarity implies for the row ``coefficients``."""
        return coefficients.sum() * self.gram.shift if self.gram.shift else 0

    @cached_property
    def given_constant(self) -> Scalar | None:
        """Return the primal point's penalised bias: ``bias``, if nothing else contributes to it."""
        primal, scalars = self.point.primal_point, self.scalars
        if not self.gram.shift:
            return scalars.lift(0)
        if primal.bias is not None:
            intercept, factors = self._compute_bias_map()
            if not any(factors):
                return scalars.lift(primal.bias) - intercept
        if primal.constant is not None:
            return scalars.lift(primal.constant)
        if primal.bias is None:
            return None
        dual_constant = self.compute_dual_constant(self.coefficients)
        return self._to_exact_scalars(self.field.create_array([dual_constant]))[0]

    @cached_property
    def constant(self) -> Scalar:
        """Return the penalised bias, in ``field``."""
        given = self.given_constant
        return self.compute_dual_constant(self.coefficients) if given is None else given

    def _compute_bias_map(self) -> tuple[Scalar, list[Scalar]]:
        """Return the unpenalised bias as an intercept, and a factor per equality multiplier."""
        formulation = (self.spec if self.is_float64 else self.subproblem).formulation
        scalars, equality_count = self.scalars, len(self.qp.totals)
        unit_vectors = scalars.lift(np.eye(equality_count, dtype=int).astype(object))
        intercept = formulation.compute_bias([scalars.lift(0)] * equality_count)
        factors = [formulation.compute_bias(list(vector)) - intercept for vector in unit_vectors]
        if isinstance(scalars, RationalArithmetic) and find_irrationals(intercept, *factors):
            raise UndecidedInFloats
        return intercept, factors

    @cached_property
    def equality_multipliers(self) -> list[Scalar]:
        """Return the primal point's equality multipliers, or else those that minimise the gap."""
        primal, lift = self.point.primal_point, self.scalars.lift
        given = [*map(lift, primal.equality_multipliers or ())]
        if primal.equality_multipliers is not None and primal.bias is None:
            return given
        intercept, factors = self._compute_bias_map()
        if primal.bias is None:
            return self._optimize_equality_multipliers([0] * len(factors), 0)
        target = lift(primal.bias) - self.given_constant - intercept
        if primal.equality_multipliers is None:
            return self._optimize_equality_multipliers(factors, target)
        if not any(factors):
            return given
        # Project onto the multipliers that give exactly the bias, which a model stores rounded.
        pairs = list(zip(given, factors, strict=True))
        error = target - sum(multiplier * factor for multiplier, factor in pairs)
        step = error / sum(factor * factor for factor in factors)
        return [multiplier + step * factor for multiplier, factor in pairs]

    def _optimize_equality_multipliers(self, factors: list[Scalar], target: Scalar) -> list[Scalar]:
        """Minimise the slackness, subject to ``factors . multipliers = target``."""
        field, constrained = self.scalars, [g for g, factor in enumerate(factors) if factor != 0]
        if target != 0 and not constrained:
            raise ValueError("this problem has no bias, so bias must be 0 or omitted")
        if len(factors) == len(constrained) < 2:
            return [target / factor for factor in factors]
        groups, breakpoints, up, down = self._compute_breakpoints()
        if len(constrained) == 2:  # eliminate the second multiplier, which is affine in the first
            first, second = (to_object_array([factor]) for factor in factors)
            (ratio,) = field.get_sort_keys(first / second)
            mapped = (to_object_array([target]) - breakpoints * second) / first
            mapped_weights = np.array([down, up] if ratio > 0 else [up, down]) * abs(ratio)
            breakpoints = np.where(groups == 1, mapped, breakpoints)
            up, down = np.where(groups == 1, mapped_weights, [up, down])
            multiplier = _find_weighted_quantile(field, breakpoints, up, down)
            return [multiplier, (target - factors[0] * multiplier) / factors[1]]
        return [
            target / factor
            if group in constrained
            else _find_weighted_quantile(
                field, *(a[groups == group] for a in (breakpoints, up, down))
            )
            for group, factor in enumerate(factors)
        ]

    def _compute_breakpoints(self) -> tuple[Array, Array, Array, Array]:
        """Return the groups, breakpoints and distances to both bounds of unscreened variables."""
        screen, point, distances = self.screening_evaluator, self.dual_point, []
        if screen:  # keep the variables that can determine the equality multipliers
            gradient = screen.enclose_reduced_gradient([])
            mask = exact_solver.mask_working_set(screen.qp, point.at_low, point.at_high, gradient)
            point = point.select_variables(np.flatnonzero(mask))
        for direction in (1, -1):
            is_bounded, distance = point.bound_distances[direction]
            distance = np.where(is_bounded, distance, self.field.create_array([1]))
            distances.append(
                np.maximum(self.scalars.get_sort_keys(self._to_exact_scalars(distance)), 0)
            )
        breakpoints = self._to_exact_scalars(-self.compute_gradient(point))
        return point.qp.group, breakpoints, distances[0], distances[1]

    def get_completed_point(self) -> PrimalDualPoint:
        """Return the point with the constant and equality multipliers that were chosen here."""
        given = self.point.primal_point
        primal = PrimalPoint(
            given.weights, given.coefficients, self.given_constant, self.equality_multipliers
        )
        return replace(self.point, primal_point=primal)

    # The gradient

    def compute_linear_term(self, point: DualPoint) -> Array:
        """Return the QP's linear term at the variables of ``point``, with the term in K(x, x)."""
        qp, lift = point.qp, self.arithmetic.lift
        if qp.diagonal is None:
            return lift(qp.linear)
        kernel_diagonal = self.gram.select_rows(qp.row).compute_diagonal()
        return lift(qp.linear) + kernel_diagonal * lift(qp.diagonal)

    def compute_outputs(self, point: DualPoint, w: FeatureVector, constant: Scalar) -> Array:
        """Return ``sign * (<w, phi(x)> + constant)`` at the variables of ``point``."""
        values = w.get_products(point.qp.row)
        if self.gram.shift:
            values = values + self.arithmetic.create_array([constant])
        return point.qp.apply_signs(values)

    def _compute_separable_gradient(self, point: DualPoint) -> Array:
        """Return the linear and ridge terms of the gradient, which do not depend on w."""
        linear, ridge = self.compute_linear_term(point), point.qp.ridge
        return linear if ridge is None else linear + self.arithmetic.lift(ridge * point.z)

    def compute_gradient(self, point: DualPoint) -> Array:
        """Return the gradient at the variables of ``point``, with the primal w replacing w(z)."""
        outputs = self.compute_outputs(point, self.w, self.constant)
        return outputs + self._compute_separable_gradient(point)

    def add_equality_terms(
        self, point: DualPoint, values: Array, multipliers: list[Scalar]
    ) -> Array:
        """Return ``values`` plus the equality multiplier of each variable's group."""
        if not multipliers:
            return values
        terms = self.arithmetic.create_array(multipliers)
        return values + (terms[point.qp.group] if len(multipliers) > 1 else terms)

    # Screening in float64 balls

    @property
    def screening_evaluator(self) -> KKTEvaluator | None:
        """Return the float64 evaluator that screens out variables, or ``None`` to examine all."""
        if self.is_float64:
            return self
        return self.rounded_evaluator if self._is_large else None

    @cached_property
    def _is_large(self) -> bool:
        return self.exact_subproblem.is_large(self.coefficients)

    @cached_property
    def rounded_evaluator(self) -> KKTEvaluator | None:
        """Return an evaluator of this exact point in float64 balls, if they can enclose it."""
        primal = replace(self.point.primal_point, constant=self.given_constant, bias=None)
        with suppress_undecided():
            point = replace(self.point, primal_point=primal)
            evaluator = KKTEvaluator(self.spec, self.exact_subproblem.to_float_balls(), point)
            evaluator.enclose_reduced_gradient([])  # the kernel evaluation can still fail
            return evaluator
        return None

    @cached_property
    def _gradient_terms(self) -> tuple[Array, Array]:
        outputs = self.compute_outputs(self.dual_point, self.w, self.constant)
        return outputs, self._compute_separable_gradient(self.dual_point)

    def enclose_reduced_gradient(self, multipliers: list[Scalar], scale: Scalar = 1) -> FloatBall:
        """Enclose the gradient plus the equality terms, for ``scale`` times the primal point."""
        outputs, separable = self._gradient_terms
        values = FloatBall.from_value(
            self.add_equality_terms(self.dual_point, outputs, multipliers)
        )
        return (values if scale == 1 else values * scale) + separable

    def get_unscreened_mask(self, scale: Scalar = 1) -> Array:
        """
        Return a mask of the variables that screening retains, for ``scale`` times the primal.

        The others are on a bound, and their KKT conditions are proved to hold.
        """
        screen, point = self.screening_evaluator, self.dual_point
        if screen is None:
            return np.ones(len(self.qp), bool)
        if scale not in self._unscreened_masks:
            gradient = screen.enclose_reduced_gradient(self.equality_multipliers, scale)
            mask = exact_solver.mask_strictly_active(
                point.at_low, point.at_high, gradient, gradient
            )
            self._unscreened_masks[scale] = ~mask
        return self._unscreened_masks[scale]


def _find_weighted_quantile(field: Arithmetic, values: Array, up: Array, down: Array) -> Scalar:
    """Minimise over t the sum of ``up * max(values - t, 0) + down * max(t - values, 0)``."""
    weighted = np.flatnonzero(up + down > 0)
    if not len(weighted):
        return field.lift(0)
    order = weighted[np.argsort(field.get_sort_keys(values[weighted]), kind="stable")]
    slopes = np.cumsum((up + down)[order]) - up.sum()
    index = int(np.flatnonzero(slopes >= 0)[0])
    is_flat = slopes[index] == 0 and index + 1 < len(order)
    return (values[order[index]] + values[order[index + 1 if is_flat else index]]) / 2
