"""
The optimum as a piecewise rational function of one symbolic parameter.

ALGORITHM:

The problem is solved exactly at a rational value t. With the same active set, the KKT system is
solved again over the rational functions of the symbol. The remaining KKT conditions are then sign
conditions on rational functions, so the formulas hold on a *critical region*: the interval between
the roots nearest to t. If the dual is unbounded at t, its ray is parametrised in the same way. If t
is itself a root, the range is split at t.

The rest of the range is covered likewise. There are finitely many active sets, and so finitely many
roots. Formulas that are finite at a root hold there by continuity; the bias does too, unless the
last free multiplier reaches a bound. At any other root the problem is solved separately, in
algebraic numbers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import sage.all as sage
from sage.structure.element import RingElement
from sage.symbolic.expression import Expression

from sage_svm import limits
from sage_svm.formulations.base import ZeroMarginError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.formulations.subproblem import Solution
from sage_svm.io.scalars import is_infinite, to_object_array
from sage_svm.solvers.active_set import ActiveSetSolver, UnboundedQPError
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.gram_matrix import build_kkt_matrix
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, Interval
from sage_svm.verification.arithmetic import AlgebraicArithmetic, RationalArithmetic
from sage_svm.verification.exact_subproblem import ExactSubproblem, build_exact_subproblems
from sage_svm.verification.parametric_fields import (
    ParameterRange,
    RationalFunctionField,
    list_problem_symbols,
    substitute_symbols,
)

NO_MARGIN, UNDEFINED = "no margin exists", "the problem is undefined"


@dataclass(frozen=True, eq=False)
class RegionOptimum:
    """
    The optimum as rational functions on an interval, or as numbers at a point.

    ``sums`` is <w, phi(x)> at each row, ``square`` is <w, w>, and ``margin_value`` is f on the
    margin. ``biases`` includes the endpoints of the interval of optimal biases.
    """

    z: Array
    multipliers: list[RingElement]
    weights: list[RingElement]
    sums: list[RingElement]
    biases: list[RingElement]
    square: RingElement
    bias: RingElement
    margin_value: RingElement
    objective: RingElement


@dataclass(frozen=True, eq=False)
class CriticalRegion:
    """
    An interval or a point, with its ``optimum`` or else with a ``failure_reason``.

    The formulas also hold at an endpoint if each list in ``guards`` has a polynomial that is
    nonzero there.
    """

    span: ParameterRange
    optimum: RegionOptimum | None
    failure_reason: str = NO_MARGIN
    guards: Sequence[Sequence[RingElement]] = ((),)


def _build_region_optimum(
    solution: Solution,
    subproblem: ExactSubproblem,
    qp: DualQP,
    convert: Callable[[RingElement], RingElement],
) -> RegionOptimum:
    z, gram, coefficients = solution.z, subproblem.gram, solution.coefficients
    sums = gram.multiply_rows(np.arange(len(gram)), coefficients)
    objective = qp.compute_objective(z, gram.compute_gradient(qp, z)) * qp.scale + qp.constant
    finite_endpoints = (
        [endpoint for endpoint in interval if not is_infinite(endpoint)]
        for interval in solution.intervals[: len(qp.totals)]
    )
    biases = map(subproblem.compute_bias, itertools.product(*finite_endpoints))
    return RegionOptimum(
        z,
        [*map(convert, subproblem.compute_multipliers(z))],
        [*map(convert, gram.compute_weights(coefficients))] if gram.kernel.is_linear else [],
        [*map(convert, sums)],
        [convert(bias + solution.penalised_bias) for bias in biases],
        *map(convert, (coefficients.dot(sums), solution.bias, solution.margin, objective)),
    )


class _SolvedInstance:
    """The problem at one parameter value, with an optimal ``vertex`` or an unbounded ``ray``."""

    def __init__(
        self, problem: ProblemSpec, value: RingElement, start: Array | None = None
    ) -> None:
        field = RationalArithmetic() if value.parent() is sage.QQ else AlgebraicArithmetic([])
        (self.subproblem,) = build_exact_subproblems(problem, field)
        gram = self.subproblem.gram
        self.qp = qp = self.subproblem.qp.eliminate_diagonal(gram.compute_diagonal)
        self.ray: Array | None = None
        solver = ActiveSetSolver(qp, gram, qp.find_feasible_point(start))
        try:
            self.vertex, self.gradient = solver.run(to_vertex=True), solver.gradient
        except UnboundedQPError as unbounded:
            self.ray = unbounded.ray

    def build_solution(self) -> Solution | None:
        """Return the solution, or ``None`` if the dual is unbounded or the margin is zero."""
        if self.ray is not None:
            return None
        intervals = self.qp.compute_multiplier_bounds(self.vertex, self.gradient)
        solution = Solution(self.subproblem, self.vertex, intervals, ())
        try:
            self.subproblem.formulation.check_optimum(solution)
        except ZeroMarginError:
            return None
        return solution


class _DegenerateParameterValue(Exception):
    """The active set at a parameter value is not valid on a neighbourhood of that value."""


class CriticalRegionSolver:
    """Computes the critical regions of a problem with one decision function and one symbol."""

    def __init__(self, problem: ProblemSpec, symbol: Expression) -> None:
        kernel = problem.kernel
        if not (kernel.is_rational and kernel.is_semidefinite()):
            raise ValueError(
                "formulas in a symbol need a linear or a polynomial kernel, or a combination of "
                "those; give the symbol a value with subs()"
            )
        self._problem, self._symbol, self._field = problem, symbol, RationalFunctionField(symbol)
        (self._subproblem,) = build_exact_subproblems(problem, self._field)
        self._gram = self._subproblem.gram
        self._qp = self._subproblem.qp.eliminate_diagonal(self._gram.compute_diagonal)
        self._warm_start: Array | None = None
        # Equality tests and minimal polynomials are slow in AA, so both are cached.
        self._roots_by_factor: dict[RingElement, list[RingElement]] = {}
        self._minpoly_by_root_id: dict[int, RingElement] = {}
        cells = map(self._to_fraction, problem.symbolic_cells)
        options = map(self._to_fraction, problem.formulation.get_symbolic_options().values())
        self._data_conditions = [*(self._to_fraction(c.denominator()) for c in cells), *options]

    def _to_fraction(self, value: RingElement) -> RingElement:
        return self._field.fractions(self._field.lift(value))

    def instantiate_problem(self, value: RingElement) -> ProblemSpec:
        """Return the problem with ``value`` substituted for the symbol, if that occurs in it."""
        if not list_problem_symbols(self._problem):
            return self._problem
        return substitute_symbols(self._problem, {str(self._symbol): value})

    def find_regions(self, span: ParameterRange) -> list[CriticalRegion]:
        """Return the regions that partition ``span``, in increasing order."""
        if span.is_point:
            return [self._solve_point(span.left)]
        regions: list[CriticalRegion] = []

        def close_last_region() -> None:
            regions[-1] = replace(regions[-1], span=replace(regions[-1].span, includes_right=True))

        for region in self._find_open_regions(ParameterRange(span.left, span.right)):
            t = region.span.left
            if regions and self._is_valid_at(regions[-1], t):
                close_last_region()
            elif t in span and self._is_valid_at(region, t):
                region = replace(region, span=replace(region.span, includes_left=True))
            elif t in span:
                regions.append(self._solve_point(t))
            regions.append(region)
        if span.includes_right and self._is_valid_at(regions[-1], span.right):
            close_last_region()
        elif span.includes_right:
            regions.append(self._solve_point(span.right))
        return regions

    def split_region(
        self, region: CriticalRegion, functions: Sequence[RingElement]
    ) -> list[CriticalRegion]:
        """Split ``region`` at the roots and poles of ``functions``."""
        span, parts = region.span, []
        cuts = sorted(root for root in self._find_roots(functions) if root in span)
        for left, right in itertools.pairwise([span.left, *cuts, span.right]):
            parts += [self._solve_point(left)] if left in cuts and left != right else []
            if left != right:
                are_included = (end in span and end not in cuts for end in (left, right))
                parts.append(replace(region, span=ParameterRange(left, right, *are_included)))
        return parts + ([self._solve_point(span.right)] if span.right in cuts else [])

    def _find_open_regions(self, span: ParameterRange) -> list[CriticalRegion]:
        """Return sorted open regions that cover the open ``span``, except for their endpoints."""
        regions: list[CriticalRegion] = []
        gaps = [span]
        while gaps:
            progress.report_step()
            limits.PATH_PIECES.check(len(regions) + len(gaps))
            gap = gaps.pop()
            left = right = t = gap.get_sample_point()
            try:
                regions.append(self._solve_neighbourhood(t, gap))
                left, right = regions[-1].span.left, regions[-1].span.right
            except _DegenerateParameterValue:
                self._warm_start = None
            gaps += [] if right is gap.right else [ParameterRange(right, gap.right)]
            gaps += [] if left is gap.left else [ParameterRange(gap.left, left)]
        return sorted(regions, key=lambda region: region.span.get_sample_point())

    def _is_valid_at(self, region: CriticalRegion, t: RingElement) -> bool:
        """Return whether the formulas of ``region`` hold at its endpoint ``t``."""
        minpoly = self._minpoly_by_root_id.get(id(t)) or self._field.polynomials(t.minpoly().list())
        return all(any(p % minpoly for p in polynomials) for polynomials in region.guards)

    def _solve_point(self, value: RingElement) -> CriticalRegion:
        span = ParameterRange.from_endpoints(value, value)
        try:
            problem = self.instantiate_problem(value)
        except ValueError:
            return CriticalRegion(span, None, UNDEFINED)
        instance = _SolvedInstance(problem, value)
        solution, subproblem = instance.build_solution(), instance.subproblem
        if not solution:
            return CriticalRegion(span, None)
        optimum = _build_region_optimum(solution, subproblem, instance.qp, subproblem.field.to_sage)
        return CriticalRegion(span, optimum)

    def _solve_neighbourhood(self, t: RingElement, gap: ParameterRange) -> CriticalRegion:
        """Return the open critical region within ``gap`` that contains ``t``."""
        gap = self._restrict_range(gap, t, self._data_conditions)
        instance = _SolvedInstance(self.instantiate_problem(t), t, self._warm_start)
        if instance.ray is not None:
            span = self._restrict_range(gap, t, self._derive_ray_conditions(instance.ray))
            return CriticalRegion(span, None)
        self._warm_start = instance.vertex
        z, distances = self._derive_vertex(instance)
        intervals, gradient_conditions = self._derive_multiplier_intervals(instance, z)
        solution = Solution(self._subproblem, z, intervals, ())
        optimum = _build_region_optimum(solution, self._subproblem, self._qp, self._to_fraction)
        margin_terms = [optimum.square, optimum.margin_value]
        conditions = [*itertools.chain(*distances.values()), *gradient_conditions, *margin_terms]
        span = self._restrict_range(gap, t, conditions)
        to_sage = instance.subproblem.field.to_sage
        if any(self._to_fraction(z[k])(t) != to_sage(instance.vertex[k]) for k in distances):
            raise _DegenerateParameterValue  # the KKT system was singular
        if instance.build_solution() is None:
            return CriticalRegion(span, None)
        guards = [[self._to_fraction(value).denominator()] for value in z]
        guards += [
            [f.numerator() * f.denominator()] for f in (*self._data_conditions, *margin_terms) if f
        ]
        for in_group in self._qp.get_group_masks():
            free = [
                sage.prod(f.numerator() for f in distances[k]) for k in distances if in_group[k]
            ]
            guards += [free] if free else []
        return CriticalRegion(span, optimum, guards=guards)

    def _restrict_range(
        self, gap: ParameterRange, t: RingElement, functions: Sequence[RingElement]
    ) -> ParameterRange:
        """Return the interval around ``t`` in which no nonzero function has a root or a pole."""
        roots = self._find_roots(functions)
        if t in roots:
            raise _DegenerateParameterValue
        left = max([gap.left, *(root for root in roots if root < t)])
        return ParameterRange(left, min([gap.right, *(root for root in roots if root > t)]))

    def _find_roots(self, functions: Sequence[RingElement]) -> list[RingElement]:
        """Return the distinct real roots and poles of the nonzero ``functions``."""
        products = {f.numerator() * f.denominator() for f in map(self._to_fraction, functions) if f}
        factors = {factor.monic() for product in products for factor, _ in product.factor()}
        for factor in factors - self._roots_by_factor.keys():
            roots = [-factor[0]] if factor.degree() == 1 else factor.roots(sage.AA, False)
            self._roots_by_factor[factor] = roots
            self._minpoly_by_root_id |= {id(root): factor for root in roots}
        return [root for factor in factors for root in self._roots_by_factor[factor]]

    def _solve_system(self, matrix: Array, rhs: Array) -> Array:
        try:
            return self._field.solve(matrix, rhs)
        except ValueError:
            raise _DegenerateParameterValue from None

    def _derive_vertex(
        self, instance: _SolvedInstance
    ) -> tuple[Array, dict[int, list[RingElement]]]:
        """Return z as functions, and each free variable's distances to 0 and its bounds."""
        qp, values = self._qp, instance.vertex
        at_low, at_high = values == instance.qp.low, values == instance.qp.high
        z = np.where(at_high, qp.high, np.where(at_low, qp.low, qp.create_zeros()))
        free = np.flatnonzero(~at_low & ~at_high & (values != 0))
        residuals = qp.totals - to_object_array(
            z[in_group].sum() for in_group in qp.get_group_masks()
        )
        if len(free):
            rhs = np.concatenate([-self._gram.compute_gradient(qp, z)[free], residuals])
            matrix = build_kkt_matrix(qp.select_variables(free), self._gram)
            z[free] = self._solve_system(matrix, rhs)[: len(free)]
        elif (residuals != 0).any():
            raise _DegenerateParameterValue
        distances = {}
        for k in free.tolist():
            bounds = (bound for bound in (0, qp.low[k], qp.high[k]) if not is_infinite(bound))
            distances[k] = [self._to_fraction(z[k] - bound) for bound in bounds]
        return z, distances

    def _derive_multiplier_intervals(
        self, instance: _SolvedInstance, z: Array
    ) -> tuple[list[Interval], list[RingElement]]:
        """Return the equality multipliers' intervals, and the differences whose signs fix them."""
        qp, gradient = self._qp, self._gram.compute_gradient(self._qp, z)
        can_increase = instance.vertex < instance.qp.high
        can_decrease = instance.vertex > instance.qp.low
        if not len(qp.totals):
            return [], [*gradient[can_increase | can_decrease]]
        intervals, differences = [], []
        for in_group in qp.get_group_masks():
            endpoints = []
            for is_movable, sign in ((can_increase, 1), (can_decrease, -1)):
                indices = np.flatnonzero(in_group & is_movable)
                if not len(indices):
                    endpoints.append(-sign * np.inf)
                    continue
                binding = gradient[indices[(instance.gradient[indices] * sign).argmin()]]
                endpoints.append(-binding)
                differences += [value - binding for value in gradient[indices]]
            lower, upper = endpoints
            intervals.append((lower, upper))
            differences += [] if any(map(is_infinite, endpoints)) else [upper - lower]
        return intervals, differences

    def _derive_ray_conditions(self, ray: Array) -> list[RingElement]:
        """Return the entries of ``ray`` as functions, and the objective's derivative along it."""
        support, lift = np.flatnonzero(ray != 0), self._field.lift
        qp = self._qp.select_variables(support)
        matrix, last = build_kkt_matrix(qp, self._gram)[:, : len(support)], lift(ray[support[-1:]])
        others = self._solve_system(matrix[:, :-1], -lift(matrix[:, -1]) * last)
        direction = np.concatenate([others, last])
        return [*direction, qp.linear.dot(direction)]
