"""
Solve a subproblem exactly from a floating-point warm start, and decide whether it has one optimum.

ALGORITHM:

The solver merges duplicate rows, proves convexity, and finds the optimal *partition* of the
variables into free ones and those at a bound. An unbounded dual proves the primal infeasible.

*Screening.* A variable is *strictly active* if it is at a bound and its reduced gradient is proved,
in float64 balls, to have the strict sign that the KKT conditions require there. An exact solve
fixes the variables that are strictly active at the initial point, and optimises the others, the
*working set*. If the fixed variables are strictly active at that solution too, it is optimal.
Otherwise those that are not join the working set, and the solve repeats.

*Enclosure*, for kernels whose values are not algebraic. Given the partition, the free variables
solve a linear system. If its solution in Arb balls lies strictly inside the box, and every other
variable is strictly active, then the true solution of that system is the optimum.

*Uniqueness.* Two dual optima differ by a feasible direction of zero curvature in the variables
whose reduced gradient is zero. Such a direction changes the coefficient of a given row if and only
if optimising that coefficient over the cone of feasible directions is an unbounded QP.

REFERENCES:

- F. Johansson, Arb: efficient arbitrary-precision midpoint-radius interval arithmetic, *IEEE
  Transactions on Computers* 66 (2017).
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np
import sage.all  # noqa: F401  (it must precede any other module of Sage)
from gmpy2 import mpq
from sage.modules.free_module_element import FreeModuleElement
from sage.rings.real_arb import RealBall

from sage_svm import limits
from sage_svm.errors import ConvergenceError, NotSeparableError, UndecidedTieError
from sage_svm.formulations.subproblem import Solution
from sage_svm.io.scalars import is_infinite, to_exact_array
from sage_svm.kernels.extended import MPFRArithmetic
from sage_svm.solvers.active_set import ActiveSetSolver, UnboundedQPError
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.extended_precision import (
    ExtendedGram,
    OperationBudget,
    copy_active_bounds,
    pivot_in_mpfr,
    snap_to_bounds,
)
from sage_svm.solvers.gram_matrix import build_kkt_matrix
from sage_svm.solvers.preprocessing import RowMerge, build_indefinite_kernel_error
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, Interval, Scalar
from sage_svm.verification.arithmetic import (
    FLOAT_BALLS,
    ArbArithmetic,
    Arithmetic,
    detect_arb_arithmetic,
    map_elements,
)
from sage_svm.verification.ball_gram import BallGram
from sage_svm.verification.exact_gram import ExactGram
from sage_svm.verification.exact_subproblem import ExactSubproblem
from sage_svm.verification.float_ball import FloatBall, suppress_undecided
from sage_svm.verification.semidefiniteness import bound_indefiniteness

_MAX_PRECISION_ATTEMPTS = 4  # each attempt doubles the working precision
_GUARD_BITS = 96


# Screening


def mask_strictly_active(
    at_low: Array, at_high: Array, min_gradient: FloatBall, max_gradient: FloatBall
) -> Array:
    """Return a mask of the variables that are strictly active for every gradient in the range."""
    is_active_at_low = at_low & (at_high | min_gradient.is_positive())
    return is_active_at_low | (at_high & max_gradient.is_negative())


def mask_working_set(qp: DualQP, at_low: Array, at_high: Array, gradient: FloatBall) -> Array:
    """
    Return a mask of the variables that can determine the equality multipliers.

    It is never empty, and includes at least one variable of each equality constraint.
    """
    if not len(qp.totals):
        mask = ~mask_strictly_active(at_low, at_high, gradient, gradient)
        mask[0] |= not mask.any()
        return mask
    multiplier_bounds = np.zeros((2, len(qp.totals)))
    for group, in_group in enumerate(qp.get_group_masks()):
        lower = -gradient.mid[in_group & ~at_high].min(initial=np.inf)
        upper = -gradient.mid[in_group & ~at_low].max(initial=-np.inf)
        finite = [bound for bound in (lower, upper) if np.isfinite(bound)] or [0.0]
        multiplier_bounds[:, group] = min(finite), max(finite)
    reduced_gradients = (gradient + bound[qp.group] for bound in multiplier_bounds)
    mask = ~mask_strictly_active(at_low, at_high, *reduced_gradients)
    for in_group in qp.get_group_masks():
        mask[in_group.argmax()] |= not mask[in_group].any()
    return mask


class VariableScreen:
    """Screens the variables of an exact QP, using its Gram matrix in float64 balls."""

    def __init__(self, qp: DualQP, gram: BallGram) -> None:
        self._exact_qp, self._gram = qp, gram
        ball_qp = qp.convert_arithmetic(FLOAT_BALLS.lift)
        self._ball_qp = ball_qp.eliminate_diagonal(gram.compute_diagonal)  # type: ignore[arg-type]

    def _enclose_gradient(self, exact_z: Array) -> FloatBall:
        gram, qp, z = self._gram, self._ball_qp, FloatBall.from_value(exact_z).as_array()
        coefficients = FloatBall.from_value(qp.sum_by_row(qp.apply_signs(z), len(gram)))
        sums = gram.multiply_vector(coefficients).as_array()
        return FloatBall.from_value(qp.compute_gradient(z, sums))

    def select_working_set(self, z: Array) -> Array:
        """Return a mask of the variables to optimise, starting from the exact point ``z``."""
        qp = self._exact_qp
        with suppress_undecided():
            return mask_working_set(qp, z == qp.low, z == qp.high, self._enclose_gradient(z))
        return np.ones(len(qp), bool)

    def mask_undecided(self, partition: Array, z: Array, intervals: list[Interval]) -> Array:
        """
        Return a mask of the variables that are not strictly active at the solution ``z``.

        The exact point ``partition`` determines which variables are at a bound, and ``intervals``
        contains the equality multipliers.
        """
        qp = self._exact_qp
        with suppress_undecided():
            lower = upper = gradient = self._enclose_gradient(z)
            if len(qp.totals):
                lower, upper = (
                    gradient + FloatBall.from_scalars(bounds)[qp.group]
                    for bounds in zip(*intervals, strict=True)
                )
            return ~mask_strictly_active(partition == qp.low, partition == qp.high, lower, upper)
        return np.ones(len(qp), bool)


def _create_screen(
    subproblem: ExactSubproblem, qp: DualQP, rows: Array, z: Array
) -> VariableScreen | None:
    """Return a screen of ``qp`` on ``rows``, unless it is small at ``z`` or has no ball form."""
    if subproblem.is_large(z):
        with suppress_undecided():
            return VariableScreen(qp, subproblem.to_float_balls().gram.select_rows(rows))
    return None


class WorkingSetQP:
    """The restriction of ``qp`` to ``variables``, with the others fixed at their values in z."""

    def __init__(self, qp: DualQP, gram: ExactGram, z: Array, variables: Array) -> None:
        restricted, fixed = qp.select_variables(variables), z.copy()
        fixed[variables] = 0
        self._rows, row = np.unique(restricted.row, return_inverse=True)
        totals = qp.totals.copy()
        for group, in_group in enumerate(qp.get_group_masks()):
            totals[group] -= fixed[in_group].sum()
        self.qp, self.start = replace(restricted, row=row, totals=totals), z[variables]
        self._full_gram, self._fixed_coefficients = gram, qp.compute_coefficients(fixed, len(gram))

    def build_terms(self, precision: int | None = None) -> tuple[ExactGram, Array]:
        """
        Return the working set's Gram matrix and the fixed variables' term in its gradient.

        With ``precision``, both are in Arb balls.
        """
        gram = self._full_gram if precision is None else self._full_gram.to_arb_balls(precision)
        sums = gram.multiply_shifted_rows(self._rows, self._fixed_coefficients)
        return gram.select_rows(self._rows), self.qp.apply_signs(sums[self.qp.row])

    def build_exact_qp(self) -> tuple[DualQP, ExactGram]:
        """Return the QP, with the fixed variables in its linear term, and its Gram matrix."""
        gram, fixed_gradient = self.build_terms()
        qp = replace(self.qp, linear=self.qp.linear + fixed_gradient)
        return qp.eliminate_diagonal(gram.compute_diagonal), gram


# Enclosure


def refine_partition(qp: DualQP, gram: ExactGram, field: Arithmetic, z: Array, bits: int) -> Array:
    """
    Run the active-set method from ``z`` in MPFR floats with ``1.5 * bits`` bits, as a heuristic.

    Return an exact point with the resulting partition.
    """
    arithmetic = MPFRArithmetic(3 * bits // 2)
    budget = OperationBudget(math.inf, progress.report_step)
    with arithmetic.context():
        shift = arithmetic.number(gram.shift)
        support_vectors = gram.get_support_vectors(np.arange(len(gram)))
        mpfr_gram = ExtendedGram(gram.kernel, gram.X, support_vectors, shift, arithmetic, budget)
        try:
            solver = pivot_in_mpfr(qp.convert_arithmetic(arithmetic.lift), mpfr_gram, qp, z)
        except (UnboundedQPError, np.linalg.LinAlgError):
            return z  # rounding caused it, so more bits may succeed
        point = snap_to_bounds(solver.qp, solver.z, arithmetic)
        return copy_active_bounds(point, solver.qp, qp, field.lift(map_elements(mpq, point)))


@dataclass(frozen=True, eq=False)
class PartitionEnclosure:
    """Arb balls around a candidate, which is the optimum if ``undecided_variables`` is empty."""

    z: Array
    intervals: list[Interval]
    undecided_variables: Array

    def count_accurate_bits(self) -> float:
        """Return the least accuracy: relative for ``z``, and of ``|b| + 1`` for a multiplier b."""
        multipliers = [end for pair in self.intervals for end in pair if isinstance(end, RealBall)]
        bits = [ball.accuracy() for ball in self.z]
        return float(min(bits + [(abs(multiplier) + 1).accuracy() for multiplier in multipliers]))


def enclose_partition(
    qp: DualQP, gram: ExactGram, guess: Array, fixed_gradient: Array | None = None
) -> PartitionEnclosure:
    """
    Test whether the optimum has the same partition as the exact point ``guess``.

    ``fixed_gradient`` is the contribution to the gradient of variables that ``qp`` omits.
    """
    arithmetic = gram.arithmetic
    free = np.flatnonzero((guess > qp.low) & (guess < qp.high))
    limits.EXACT_FREE.check(len(free))
    ball_qp = qp.convert_arithmetic(arithmetic.lift).eliminate_diagonal(gram.compute_diagonal)
    if fixed_gradient is not None:
        ball_qp = replace(ball_qp, linear=ball_qp.linear + fixed_gradient)

    # Solve the KKT system for the free variables and the multipliers of their equalities.
    bounded = guess.copy()
    bounded[free] = 0
    free_groups = np.unique(qp.group[free]) if len(qp.totals) else np.empty(0, int)
    free_qp = ball_qp.select_variables(free)
    bounded_gradient = free_qp.apply_signs(
        gram.multiply_shifted_rows(free_qp.row, qp.compute_coefficients(bounded, len(gram)))
    )
    residuals = np.array([qp.totals[g] - bounded[qp.group == g].sum() for g in free_groups], object)
    unknowns = np.concatenate([np.arange(len(free)), len(free) + free_groups])
    z = arithmetic.lift(bounded)
    for group, in_group in enumerate(qp.get_group_masks()):
        if group not in free_groups and bounded[in_group].sum() != qp.totals[group]:
            return PartitionEnclosure(z, [], np.flatnonzero(in_group))
    try:
        system = build_kkt_matrix(free_qp, gram)[np.ix_(unknowns, unknowns)]
        rhs = np.append(-bounded_gradient - free_qp.linear, arithmetic.lift(residuals))
        solution = arithmetic.solve(system, rhs)
    except ZeroDivisionError:
        return PartitionEnclosure(z, [], free)
    z[free] = solution[: len(free)]
    multipliers = dict(zip(free_groups.tolist(), solution[len(free) :], strict=True))
    gradient = ball_qp.compute_gradient(
        z, gram.multiply_shifted_rows(np.arange(len(gram)), qp.compute_coefficients(z, len(gram)))
    )

    # Check that the variables at a bound are strictly active.
    can_increase, can_decrease = guess < qp.high, guess > qp.low
    is_undecided = np.zeros(len(qp), bool)
    intervals = []
    for group, in_group in enumerate(qp.get_group_masks() or [np.ones(len(qp), bool)]):
        at_low = in_group & can_increase & ~can_decrease
        at_high = in_group & can_decrease & ~can_increase
        if group in multipliers or not len(qp.totals):
            lower = upper = multipliers.get(group, 0)
        else:
            lower = _enclose_maximum(-gradient[at_low])
            upper = -_enclose_maximum(gradient[at_high])
        intervals.append((lower, upper))
        if not isinstance(upper, float):
            is_undecided[at_low] = ~(gradient[at_low] + upper > 0)
        if not isinstance(lower, float):
            is_undecided[at_high] = ~(gradient[at_high] + lower < 0)
    # With epsilon = 0, a bounded variable can have the same gradient as the free one of its row.
    stationary_keys = {_get_gradient_key(qp, k) for k in free.tolist()}
    for k in np.flatnonzero(is_undecided).tolist():
        is_undecided[k] = _get_gradient_key(qp, k) not in stationary_keys

    # Check that the free variables are strictly inside the box.
    for k in free.tolist():
        is_undecided[k] = not all(
            isinstance(bound, float) or (z[k] - bound) * sign > 0
            for bound, sign in ((ball_qp.low[k], 1), (ball_qp.high[k], -1))
        )
    return PartitionEnclosure(z, intervals, np.flatnonzero(is_undecided))


def _get_gradient_key(qp: DualQP, k: int) -> tuple[Scalar, ...]:
    """Return everything that entry ``k`` of the gradient depends on: equal keys, equal entries."""
    terms = (qp.row, qp.group, qp.linear, qp.sign, qp.diagonal)
    ridge_index = k if qp.ridge is not None and qp.ridge[k] != 0 else -1
    return ridge_index, *(term[k] for term in terms if term is not None)


def _enclose_maximum(balls: Array) -> Scalar:
    return balls[0].max(*balls[1:]) if len(balls) else -math.inf


# The solver


class PresolvedExactSubproblem:
    """A subproblem with duplicate rows merged and rows of zero weight removed."""

    def __init__(self, subproblem: ExactSubproblem) -> None:
        self.subproblem, self.field = subproblem, subproblem.field
        representatives = subproblem.gram.find_representatives()
        self.merge = RowMerge.from_exact_rows(representatives[:, None], subproblem.sample)
        self.sample = self.merge.merge_sample(subproblem.sample)
        self.gram = subproblem.gram.select_rows(self.merge.representatives)
        self.rows = subproblem.rows[self.merge.representatives]
        self.qp = subproblem.formulation.build_dual(self.sample)

    def expand_solution(self, z: Array, intervals: list[Interval], pivot_count: int) -> Solution:
        """Distribute the optimum ``z`` over the original rows."""
        original, arithmetic = self.subproblem, detect_arb_arithmetic(z) or self.field
        shares = arithmetic.lift(self.merge.compute_weight_fractions(original.sample, self.sample))
        gram, shift, squared_norm = self.gram, self.gram.shift, None
        if gram.arithmetic.is_exact and (gram.kernel.is_linear or not original.is_large(z)):
            coefficients = self.qp.compute_coefficients(z, len(gram))
            squared_norm = self.field.lift(gram.compute_squared_norm(coefficients))
        return Solution(
            original,
            self.merge.expand_point(z, self.qp, lambda: original.qp, shares),
            intervals,
            ("exact",),
            pivot_count,
            constant=self.qp.apply_signs(z).sum() * arithmetic.lift(shift) if shift else 0,
            squared_norm=squared_norm,
        )

    def _scatter_to_rows(self, values: Array) -> FreeModuleElement:
        """Return ``values`` as a Sage vector with one entry for each row of the full problem."""
        scattered = np.zeros(len(self.subproblem.full_gram), object)
        scattered[self.rows] = values
        return self.field.to_sage_vector(scattered)

    def require_convex(self) -> None:
        """Raise unless the Gram matrix is proved positive semidefinite."""
        defect, witness = bound_indefiniteness(self.subproblem, self.merge.representatives)
        if witness is not None:
            raise build_indefinite_kernel_error(self._scatter_to_rows(witness))
        if defect:
            raise ConvergenceError(
                "ball arithmetic cannot prove the Gram matrix semidefinite: it is (nearly) singular"
            )

    def make_infeasibility_error(self, ray: Array) -> NotSeparableError:
        """Convert an unbounded ``ray`` of the dual to a point in the hulls of both classes."""
        y, has_bias = self.sample.target, len(self.qp.totals) or self.gram.shift
        coefficients = self.qp.compute_coefficients(ray, len(y))
        support = self.rows[np.unique(self.qp.row[ray != 0])].tolist()
        rows = ", ".join(map(str, support if len(support) <= 12 else [*support[:12], "..."]))
        weights = coefficients * y
        if y.dtype == object or (weights < 0).any() or not (weights > 0).any():
            message = f"no function meets the constraints of rows {rows}. Allow them some slack"
            return NotSeparableError(message, self._scatter_to_rows(coefficients))
        weights = weights / weights.sum() * (2 if has_bias else 1)
        combination = self._scatter_to_rows(weights)
        witness, location = combination, "a point in feature space"
        if self.gram.kernel.is_linear:
            point = self.gram.compute_weights(np.where(y > 0, weights, 0))
            witness = self.field.to_sage_vector(point)
            location = f"the point {witness}" if len(str(witness)) < 80 else "this error's witness"
        hulls = "convex hulls" if has_bias else "cones"
        error = NotSeparableError(
            f"no hard margin exists: {location} lies in the {hulls} of both classes "
            f"(rows {rows}). Use a finite C",
            witness,
        )
        error.combination = combination
        return error


def snap_to_exact(guess: Solution, subproblem: ExactSubproblem) -> Array:
    """Convert ``guess.z`` to exact values. A float or ball at a bound becomes the exact bound."""
    z, qp, lift = guess.z, subproblem.qp, subproblem.field.lift
    if z.dtype != object:
        float_qp = guess.subproblem.qp
        exact, at_high, at_low = lift(to_exact_array(z)), z == float_qp.high, z == float_qp.low
    elif balls := detect_arb_arithmetic(z):

        def mask_overlaps(bounds: Array) -> Array:
            pairs = zip(z, balls.lift(bounds), strict=True)
            return np.array(
                [not is_infinite(bound) and ball.overlaps(bound) for ball, bound in pairs]
            )

        exact = lift(balls.get_sort_keys(z))
        at_high, at_low = mask_overlaps(qp.high), mask_overlaps(qp.low)
    else:
        return lift(z)
    return np.where(at_high, qp.high, np.where(at_low, qp.low, exact))


def solve_exactly(subproblem: ExactSubproblem, guess: Solution | None, precision: int) -> Solution:
    """Return the optimum exactly, or in Arb balls with ``precision`` accurate bits."""
    presolved = PresolvedExactSubproblem(subproblem)
    presolved.require_convex()
    qp, pivot_count, screen = presolved.qp, 0, None
    if guess is None:
        z = qp.find_feasible_point()
    else:
        z = qp.find_feasible_point(presolved.merge.merge_point(snap_to_exact(guess, subproblem)))
        screen = _create_screen(subproblem, qp, presolved.merge.representatives, z)
    in_working_set = screen.select_working_set(z) if screen else np.ones(len(qp), bool)
    while True:
        variables = np.flatnonzero(in_working_set)
        working = WorkingSetQP(qp, presolved.gram, z, variables)
        if presolved.gram.arithmetic.is_exact:
            z[variables], intervals, pivots = _solve_by_pivoting(presolved, working, variables)
            optimum, pivot_count = z, pivot_count + pivots
        else:
            z[variables], enclosure = _solve_in_balls(presolved, working, variables, precision)
            balls = detect_arb_arithmetic(enclosure.z)
            assert balls
            optimum, intervals = balls.lift(z), enclosure.intervals
            optimum[variables] = enclosure.z
        if screen is None or in_working_set.all():
            break
        is_undecided = screen.mask_undecided(z, optimum, intervals)
        if in_working_set[is_undecided].all():
            break
        in_working_set |= is_undecided
    return presolved.expand_solution(optimum, intervals, pivot_count)


def _solve_by_pivoting(
    presolved: PresolvedExactSubproblem, working: WorkingSetQP, variables: Array
) -> tuple[Array, list[Interval], int]:
    """Return the optimum, the intervals of its equality multipliers, and the pivot count."""
    qp, gram = working.build_exact_qp()
    try:
        solver = ActiveSetSolver(qp, gram, working.start)
        z = solver.run(to_vertex=True)
    except UnboundedQPError as unbounded:
        ray = presolved.qp.create_zeros()
        ray[variables] = unbounded.ray
        raise presolved.make_infeasibility_error(ray) from None
    return z, qp.compute_multiplier_bounds(z, solver.gradient), solver.pivots


def _solve_in_balls(
    presolved: PresolvedExactSubproblem, working: WorkingSetQP, variables: Array, precision: int
) -> tuple[Array, PartitionEnclosure]:
    """Prove a partition optimal, refining it and doubling the precision after each failure."""
    qp, z, field, bits = working.qp, working.start, presolved.field, precision + _GUARD_BITS
    for _ in range(_MAX_PRECISION_ATTEMPTS):
        gram, fixed_gradient = working.build_terms(bits)
        enclosure = enclose_partition(qp, gram, z, fixed_gradient)
        if len(enclosure.undecided_variables):
            midpoints = ArbArithmetic(2 * bits).get_sort_keys(working.build_terms(2 * bits)[1])
            rounded_qp = replace(qp, linear=qp.linear + field.lift(midpoints))
            previous, z = z, refine_partition(rounded_qp, gram, field, z, bits)
            if any(((z == bound) != (previous == bound)).any() for bound in (qp.low, qp.high)):
                enclosure = enclose_partition(qp, gram, z, fixed_gradient)
        undecided = enclosure.undecided_variables
        if not len(undecided) and enclosure.count_accurate_bits() >= precision:
            return z, enclosure
        bits *= 2
    if not len(undecided):
        raise ConvergenceError(
            f"a working precision of {bits // 2} bits did not reach precision={precision}"
        )
    rows = sorted({int(row) for row in presolved.rows[presolved.qp.row[variables[undecided]]]})
    raise UndecidedTieError(
        f"a tie cannot be decided with {bits // 2} bits: rows {rows} are on the margin with a "
        "multiplier on its bound, or within rounding error of it. "
        "solve().verify() still proves a gap",
        rows,
    )


def require_consistent_duplicates(subproblem: ExactSubproblem) -> None:
    """Raise ``NotSeparableError`` if hard constraints at equal rows contradict each other."""
    presolved = PresolvedExactSubproblem(subproblem)
    qp = presolved.qp
    if qp.sign is not None or qp.diagonal is not None:
        return
    has_no_ridge = True if qp.ridge is None else qp.ridge == 0
    keys = list(zip(presolved.gram.find_representatives()[qp.row], qp.group, strict=True))
    unbounded_above = np.flatnonzero(has_no_ridge & (qp.high == np.inf))
    min_cost_variable = {keys[k]: k for k in sorted(unbounded_above, key=lambda k: -qp.linear[k])}
    for decreasing in np.flatnonzero(has_no_ridge & (qp.low == -np.inf)):
        increasing = min_cost_variable.get(keys[decreasing])
        if increasing is not None and qp.linear[increasing] < qp.linear[decreasing]:
            ray = qp.create_zeros()
            ray[[increasing, decreasing]] += np.array([1, -1], object)
            raise presolved.make_infeasibility_error(ray)


# Uniqueness


def has_unique_multipliers(subproblem: ExactSubproblem, solution: Solution) -> bool:
    """Return whether every optimum gives each row the same multiplier as ``solution``."""
    qp, z, gram = subproblem.qp, solution.z, subproblem.gram
    has_no_ridge = np.ones(len(qp), bool) if qp.ridge is None else qp.ridge == 0
    if not (has_no_ridge & (qp.low != qp.high)).any():
        return True
    if not gram.arithmetic.is_exact:  # the enclosure proved uniqueness on the merged rows
        z = snap_to_exact(solution, subproblem)
        free = np.unique(qp.row[has_no_ridge & (z > qp.low) & (z < qp.high)])
        if not len(free):
            return True
        representatives = gram.select_rows(free).find_representatives()[:, None]
        merge = RowMerge.from_exact_rows(representatives, subproblem.sample.select_rows(free))
        return len(merge.representatives) == len(free)
    variables = np.arange(len(z))
    if screen := _create_screen(subproblem, qp, np.arange(len(gram)), z):
        intervals = [(b, b) for b in solution.equality_multipliers]
        variables = variables[screen.mask_undecided(z, z, intervals)]
    working = WorkingSetQP(qp, gram, z, variables)
    (qp, gram), z = working.build_exact_qp(), working.start
    gradient = gram.compute_gradient(qp, z)
    reduced_costs = qp.add_equality_terms(gradient, solution.equality_multipliers)
    tied = np.flatnonzero((reduced_costs == 0) & (qp.low != qp.high))
    cone, z = qp.select_variables(tied), z[tied]
    tied_groups, group = np.unique(cone.group, return_inverse=True)
    cone = replace(cone, group=group, totals=(qp.totals - qp.totals)[: len(tied_groups)])
    if len(gram.find_independent_variables(cone)) == len(tied):
        return True
    zero = cone.create_zeros()
    low, high = np.where(z > cone.low, -np.inf, zero), np.where(z < cone.high, np.inf, zero)
    cone = replace(cone, low=low, high=high)
    objectives = (
        np.where(cone.row == row, zero + sign, zero)
        for row in np.unique(cone.row)
        for sign in (1, -1)
    )
    return not any(_is_unbounded(replace(cone, linear=linear), gram, zero) for linear in objectives)


def _is_unbounded(qp: DualQP, gram: ExactGram, start: Array) -> bool:
    try:
        ActiveSetSolver(qp, gram, start).run()
    except UnboundedQPError:
        return True
    return False
