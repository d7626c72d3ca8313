"""Verification of a primal-dual point: in float64 balls first, exactly where they are too wide."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from sage_svm import limits
from sage_svm.errors import SizeLimitError
from sage_svm.formulations.problem_spec import ProblemSpec
from sage_svm.io.scalars import is_infinite
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification import semidefiniteness
from sage_svm.verification.arithmetic import NotAlgebraicError
from sage_svm.verification.ball_gram import BallGram
from sage_svm.verification.exact_function import ExactFunction
from sage_svm.verification.exact_subproblem import (
    ExactSubproblem,
    get_ball_subproblems,
    get_exact_subproblems,
)
from sage_svm.verification.float_ball import (
    SAFETY_FACTOR,
    FloatBall,
    UndecidedInFloats,
    has_ieee_rounding,
    suppress_undecided,
)
from sage_svm.verification.kkt_conditions import ConditionFailures, check_kkt_conditions
from sage_svm.verification.kkt_evaluator import KKTEvaluator
from sage_svm.verification.optimum_bounds import (
    LOWER,
    UPPER,
    DualityGap,
    ObjectiveEnclosure,
    OptimumBounds,
    compute_dual_objective,
)
from sage_svm.verification.primal_dual import PrimalDualPoint

# Costs and budgets are counted in exact kernel evaluations.
_MAX_RELATIVE_WIDTH = 1e-6  # wider bounds are recomputed exactly if rounding dominates them
_BUDGET_PER_RELATIVE_WIDTH = 1e12
_MULTIPLIER_BUDGET = 1_000_000  # for a user's multipliers; this takes a few seconds
_OPTIMALITY_BUDGET = 50_000  # for testing whether a float solution is exactly optimal
# The defect that rounding can explain, relative to K(x, x) * sqrt(row_count).
_FLOAT32_DEFECT, _FLOAT64_DEFECT = 1e-5, 1e-9


@dataclass(frozen=True, eq=False)
class VerificationResult:
    """
    What ``evaluator`` proved about one subproblem. The bounds are in its ``scalars``.

    ``lower`` is the dual objective at the feasible point of ``bounds``. ``gap`` is that of the best
    multiple of the function, and gives ``optimum_upper``. Unless the point allows rescaling,
    ``upper - lower`` also bounds the distance from the function's ``objective`` to the optimum.

    ``defect`` is 0 if the kernel is proved positive semidefinite, and otherwise the largest
    diagonal shift required; ``is_indefinite`` means that rounding does not explain it.
    ``has_other_values`` means that the model does not predict with the verified function.
    ``optimum`` is the verified function if that is the exact optimum, and ``reference`` is the
    result for a solution from our own solvers.
    """

    evaluator: KKTEvaluator
    lower: Scalar = -math.inf
    upper: Scalar = math.inf
    defect: Scalar = 0
    bounds: OptimumBounds | None = None
    gap: DualityGap | None = None
    optimum_upper: Scalar = math.inf
    objective: ObjectiveEnclosure | None = None
    is_indefinite: bool = False
    has_other_values: bool = False
    reference: VerificationResult | None = None
    optimum: ExactFunction | None = None
    notes: list[str] = field(default_factory=list)
    known_failures: list[ConditionFailures] | None = None

    def to_sage(self, bound: Scalar) -> Scalar:
        """Convert ``bound`` to a Sage number."""
        return self.evaluator.scalars.to_sage(bound)

    @property
    def upper_gap(self) -> DualityGap | None:
        """Return the gap of the feasible primal point whose objective is nearest to ``upper``."""
        if self.gap and self.bounds and self.objective and self.bounds.defects is None:
            return self.gap if self.objective.max_violation else self.bounds.unscaled_gap
        return self.gap

    @cached_property
    def failures(self) -> list[ConditionFailures]:
        """Return ``known_failures`` if set, or else the KKT conditions not proved to hold."""
        if self.known_failures is not None:
            return self.known_failures
        evaluator = self.evaluator
        if evaluator.is_float64 and not has_ieee_rounding():
            # The rounding mode changed after the evaluator was created.
            point = evaluator.get_completed_point()
            return verify_exactly(evaluator.exact_subproblem, point).failures
        with np.errstate(all="ignore"):
            return check_kkt_conditions(evaluator)

    @property
    def is_optimal(self) -> bool:
        """Return whether the given point is proved optimal."""
        return not (self.failures or self.defect)

    @property
    def is_refuted(self) -> bool:
        """Return whether a KKT condition is proved to fail."""
        return any(failures.is_proved().any() for failures in self.failures)


def verify_exactly(
    subproblem: ExactSubproblem, point: PrimalDualPoint, bits: int | None = None
) -> VerificationResult:
    """Verify ``point`` exactly or in Arb balls, skipping the rows that float64 screens out."""
    with np.errstate(all="ignore"):
        subproblem = subproblem.to_arb_balls(bits) if bits else subproblem
        result = compute_result(KKTEvaluator(subproblem.spec, subproblem, point))
    # Check the conditions eagerly, because that can be slow or exceed a size limit.
    return replace(result, known_failures=result.failures)


def verify_in_floats(
    spec: ProblemSpec, subproblem_index: int, point: PrimalDualPoint
) -> VerificationResult:
    """Verify ``point`` in float64 balls, and then exactly if the gain justifies the cost."""
    result = None
    with suppress_undecided():
        subproblem = get_ball_subproblems(spec)[subproblem_index]
        result = compute_result(KKTEvaluator(spec, subproblem, point))
    if result is None:
        return verify_exactly(get_exact_subproblems(spec)[subproblem_index], point)
    if _estimate_exact_cost(result.evaluator) <= _get_exact_budget(result):
        with contextlib.suppress(SizeLimitError, NotAlgebraicError):
            exact_result = verify_exactly(result.evaluator.exact_subproblem, point)
            if not is_infinite(exact_result.upper) or is_infinite(result.upper):
                return exact_result
    return result


def verify_multipliers(subproblem: ExactSubproblem, point: PrimalDualPoint) -> VerificationResult:
    """Verify multipliers supplied by a user: exactly, unless that exceeds the budget."""
    spec, support_count = subproblem.spec, int(np.count_nonzero(point.z))
    point = replace(point, allows_rescaling=True)
    cost = support_count * (spec.feature_count if spec.kernel.is_linear else support_count)
    if cost <= _MULTIPLIER_BUDGET or subproblem.field.describe_domain():
        return verify_exactly(subproblem, point)
    return verify_in_floats(spec, subproblem.index, point)


def compute_result(evaluator: KKTEvaluator) -> VerificationResult:
    """Check convexity, restore dual feasibility, and bound the optimum."""
    qp, field = evaluator.qp, evaluator.field
    try:
        defects = _compute_defects(evaluator)
        defect = 0 if defects is None else float(max(field.get_sort_keys(defects)))
    except (SizeLimitError, UndecidedInFloats):
        defects, defect = None, math.inf

    result = VerificationResult(evaluator, defect=defect)
    if field.describe_domain():
        value = compute_dual_objective(evaluator, evaluator.dual_point, evaluator.w, 0)
        value = value * qp.scale + qp.constant
        return replace(result, lower=value, upper=value) if result.is_optimal else result
    feasible = evaluator.dual_point.restore_feasibility(evaluator.get_exact_qp)
    if feasible is None:
        return result
    bounds = OptimumBounds(evaluator, *feasible, defects)
    result = replace(result, lower=bounds.bound_objective(0, LOWER), bounds=bounds)
    if is_infinite(defect):
        return result
    gap = bounds.compute_best_gap()
    upper = bounds.bound_objective(gap.compute_total(), UPPER)
    if not is_infinite(upper):
        result = replace(result, upper=upper, optimum_upper=upper, gap=gap)
    if evaluator.point.allows_rescaling:
        return result
    primal_bounds = bounds if defects is None else OptimumBounds(evaluator, *feasible, None)
    objective = primal_bounds.enclose_objective()
    return replace(
        result,
        upper=_widen_upper_bound(result, objective),
        objective=objective,
        is_indefinite=defects is not None and _is_indefinite_beyond_rounding(evaluator, defects),
    )


def find_involved_rows(evaluator: KKTEvaluator) -> Array:
    """Return the indices of the rows with a nonzero sample weight or coefficient."""
    field, is_involved = evaluator.field, np.zeros(len(evaluator.gram), bool)
    is_involved[field.find_support(evaluator.subproblem.sample.weights)] = True
    is_involved[field.find_support(evaluator.coefficients)] = True
    if (coefficients := evaluator.point.primal_point.coefficients) is not None:
        is_involved[coefficients != 0] = True
    return np.flatnonzero(is_involved)


def _compute_defects(evaluator: KKTEvaluator) -> Array | None:
    """Return diagonal shifts that make the Gram matrix semidefinite, or ``None`` if it is."""
    if evaluator.gram.kernel.is_semidefinite():
        return None
    rows, defects = find_involved_rows(evaluator), evaluator.field.create_zeros(len(evaluator.gram))
    if not evaluator.is_float64:
        with contextlib.suppress(SizeLimitError):
            defect, _ = semidefiniteness.bound_indefiniteness(evaluator.exact_subproblem, rows)
            if not is_infinite(defect):
                defects[rows] = evaluator.field.create_array([defect])
                return defects if defect else None
    rounded = evaluator if evaluator.is_float64 else evaluator.rounded_evaluator
    if rounded is None or not isinstance(rounded.gram, BallGram):
        raise UndecidedInFloats
    factorisation = rounded.gram.select_rows(rows).factorisation
    correction = factorisation.get_diagonal_correction() * SAFETY_FACTOR
    defects[rows] = evaluator.field.lift_decimals(correction)
    return defects if factorisation.excess else None


def _widen_upper_bound(result: VerificationResult, objective: ObjectiveEnclosure) -> Scalar:
    """Return an ``upper`` such that ``upper - lower`` bounds ``|objective - optimum|``."""
    endpoints = [result.optimum_upper, objective.upper]
    if objective.max_violation:  # the objective of an infeasible point may be below the optimum
        endpoints += [result.lower, objective.lower]
    if any(map(is_infinite, endpoints)):
        return math.inf
    if objective.max_violation:
        endpoints.append(result.lower + result.optimum_upper - objective.lower)
    return max(endpoints)


def _is_indefinite_beyond_rounding(evaluator: KKTEvaluator, defects: Array) -> bool:
    """Return whether ``defects`` exceed what rounding a semidefinite matrix could cause."""
    rows = find_involved_rows(evaluator)
    diagonal = evaluator.get_float_diagonal()[rows]
    diagonal = np.where(diagonal > 0, diagonal, np.abs(diagonal).max())
    relative_limit = _FLOAT32_DEFECT if evaluator.gram.kernel.is_rounded else _FLOAT64_DEFECT
    limit = relative_limit * math.sqrt(len(rows)) * diagonal
    return bool((evaluator.field.get_sort_keys(defects[rows]).astype(float) > limit).any())


def _estimate_exact_cost(evaluator: KKTEvaluator) -> int:
    """Estimate the number of kernel values or data entries that exact verification reads."""
    support_count = len(evaluator.field.find_support(evaluator.coefficients))
    row_count = support_count + np.count_nonzero(evaluator.get_unscreened_mask())
    row_cost = evaluator.spec.feature_count if evaluator.gram.kernel.is_linear else support_count
    return int(row_count * row_cost + 5 * len(evaluator.qp))


def _is_limited_by_rounding(result: VerificationResult) -> bool:
    """Return whether rounding error is a large part of a float64 result's ``upper - lower``."""
    if result.bounds is None or is_infinite(result.lower):
        return True
    scale = float(FloatBall.from_value(result.evaluator.qp.scale).mid)
    rounding_error = 2 * float(FloatBall.from_value(result.bounds.dual_objective).rad) * scale
    if (gap := result.upper_gap) is None:
        return not rounding_error <= _MAX_RELATIVE_WIDTH * abs(result.lower)
    rounding_error += float(FloatBall.from_value(gap.compute_total()).rad) * scale
    return not 8 * rounding_error <= result.upper - result.lower


def _get_exact_budget(result: VerificationResult) -> float:
    """Return the largest cost at which the float64 ``result`` is recomputed exactly."""
    lower, upper = result.lower, result.upper
    is_finite = not (is_infinite(lower) or is_infinite(upper))
    relative_width = (upper - lower) / abs(lower) if is_finite and lower else math.inf
    # A matrix with a defect may be merely singular, which exact elimination can prove.
    may_be_singular = result.defect and len(result.evaluator.gram) <= limits.CHOLESKY.most
    if relative_width > _MAX_RELATIVE_WIDTH and (
        _is_limited_by_rounding(result) or may_be_singular
    ):
        return _BUDGET_PER_RELATIVE_WIDTH * float(min(relative_width, 1))
    return _OPTIMALITY_BUDGET if _can_be_exact_optimum(result) else 0


def _can_be_exact_optimum(result: VerificationResult) -> bool:
    """Return whether exact verification might prove the float solution exactly optimal."""
    point = result.evaluator.point
    free_values = point.z[~(point.at_low | point.at_high)][:8].astype(float)
    if len(free_values) and not result.evaluator.gram.kernel.is_rational:
        return False
    return all(float(f"{value:.14g}") == value for value in free_values) and not result.is_refuted
