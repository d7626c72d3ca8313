"""The KKT conditions at a primal-dual point, in any arithmetic."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import Arithmetic
from sage_svm.verification.kkt_evaluator import KKTEvaluator

STATIONARITY, PRIMAL_FEASIBILITY, DUAL_FEASIBILITY, COMPLEMENTARY_SLACKNESS = KKT_CONDITIONS = (
    "stationarity",
    "primal feasibility",
    "dual feasibility",
    "complementary slackness",
)


class Violation(NamedTuple):
    """
    A KKT condition that fails, or that ball arithmetic cannot decide.

    ``row`` is ``None`` for a condition that couples all rows. ``amount`` is exact or a ball.
    """

    row: int | None
    condition: str
    amount: Scalar
    detail: str


@dataclass(frozen=True, eq=False)
class ConditionFailures:
    """
    The ``indices`` at which a condition is not proved, and the ``amounts`` of violation.

    They index rows of the data or, without ``by_row``, are substituted into ``detail``.
    """

    condition: str
    detail: str
    indices: Array
    amounts: Array
    arithmetic: Arithmetic
    by_row: bool = True

    def is_proved(self) -> Array:
        """Return a mask of the entries at which the condition is proved to fail."""
        return self.arithmetic.is_certainly_positive(self.amounts)

    def iter_largest_violations(self, count: int) -> Iterator[Violation]:
        """Yield the ``count`` violations with the largest amounts."""
        order = np.argsort(-self.arithmetic.get_sort_keys(self.amounts), kind="stable")[:count]
        largest = replace(self, indices=self.indices[order], amounts=self.amounts[order])
        return largest.iter_violations()

    def iter_violations(self) -> Iterator[Violation]:
        """Yield a :class:`Violation` for each entry."""
        entries = zip(self.indices.tolist(), self.amounts, self.is_proved(), strict=True)
        for index, amount, is_proved in entries:
            detail = self.detail.format(index) + ("" if is_proved else " (undecided)")
            row = index if self.by_row else None
            yield Violation(row, self.condition, self.arithmetic.to_sage(amount), detail)


def check_kkt_conditions(evaluator: KKTEvaluator) -> list[ConditionFailures]:
    """Return the conditions that are not proved to hold."""
    checks = (*_check_stationarity(evaluator), *_check_row_conditions(evaluator))
    return [failures for failures in checks if len(failures.indices)]


def _check_residuals(detail: str, residuals: Array, arithmetic: Arithmetic) -> ConditionFailures:
    """Return a stationarity failure at each of ``residuals`` that is not proved to be 0."""
    is_positive = arithmetic.is_possibly_positive(residuals)
    indices = np.flatnonzero(is_positive | arithmetic.is_possibly_positive(-residuals))
    amounts = residuals[indices] * np.where(is_positive[indices], 1, -1)
    return ConditionFailures(STATIONARITY, detail, indices, amounts, arithmetic, by_row=False)


def _check_stationarity(evaluator: KKTEvaluator) -> Iterator[ConditionFailures]:
    """Check the dual's equality constraints, and that w and the penalised bias are those of z."""
    qp, field, w, dual_w = evaluator.qp, evaluator.field, evaluator.w, evaluator.dual_w
    for in_group, total in zip(qp.get_group_masks(), qp.totals, strict=True):
        residual = field.create_array([evaluator.dual_point.z[in_group].sum() - total])
        if qp.unit is not None:
            residual = residual * qp.unit[in_group][:1]
        yield _check_residuals("the multipliers miss an equality of the dual", residual, field)
    if w.is_explicit and dual_w.is_explicit and w is not dual_w:
        residual = w.coordinates - dual_w.coordinates
        yield _check_residuals("w[{}] is not the sum over the rows", residual, field)
    elif w is not dual_w:
        residual = evaluator.arithmetic.create_array([w.compute_squared_distance(1, dual_w)])
        detail = "w is not the sum over the rows; this is their squared distance"
        yield _check_residuals(detail, residual, evaluator.arithmetic)
    if evaluator.gram.shift and evaluator.given_constant is not None:
        dual_constant = evaluator.compute_dual_constant(evaluator.coefficients)
        residual = field.create_array([evaluator.constant]) - field.create_array([dual_constant])
        yield _check_residuals("b is not the sum over the rows", residual, field)


def _check_row_conditions(evaluator: KKTEvaluator) -> Iterator[ConditionFailures]:
    """Check feasibility and complementary slackness for each row, in the units of the primal."""
    field, arithmetic, lift = evaluator.field, evaluator.arithmetic, evaluator.arithmetic.lift
    point = evaluator.dual_point.select_variables(np.flatnonzero(evaluator.get_unscreened_mask()))
    qp, rows = point.qp, evaluator.subproblem.rows[point.qp.row]

    def check_nonpositive(
        condition: str,
        detail: str,
        amounts: Array,
        mask: Array,
        arithmetic: Arithmetic = arithmetic,
    ) -> ConditionFailures:
        indices = np.flatnonzero(mask)
        indices = indices[arithmetic.is_possibly_positive(amounts[indices])]
        return ConditionFailures(condition, detail, rows[indices], amounts[indices], arithmetic)

    # A multiplier is its variable times its orientation; orientation -1 swaps the two bounds.
    is_forward, up, down = qp.orientation > 0, point.bound_distances[1], point.bound_distances[-1]
    has_lower, to_lower = (np.where(is_forward, a, b) for a, b in zip(down, up, strict=True))
    has_upper, to_upper = (np.where(is_forward, a, b) for a, b in zip(up, down, strict=True))
    gradient = evaluator.compute_gradient(point)
    gradient = evaluator.add_equality_terms(point, gradient, evaluator.equality_multipliers)
    surplus = gradient * qp.orientation
    if qp.unit is not None:
        to_lower, to_upper = to_lower * qp.unit, to_upper * qp.unit
        surplus = surplus * lift(field.create_array([qp.scale]) / qp.unit)
    is_nonnegative = np.ones(len(qp), bool)  # the multiplier's lower bound is 0
    is_nonnegative[field.find_support(qp.get_lower_bounds())] = False

    detail = "the row violates its constraint"
    yield check_nonpositive(PRIMAL_FEASIBILITY, detail, -surplus, ~has_upper)
    yield check_nonpositive(PRIMAL_FEASIBILITY, detail, surplus, ~has_lower)
    for detail, amounts, mask in (
        ("the multiplier is negative", -to_lower, is_nonnegative),
        ("the multiplier is below its lower bound", -to_lower, ~is_nonnegative),
        ("the multiplier is above its bound", -to_upper, has_upper),
    ):
        yield check_nonpositive(DUAL_FEASIBILITY, detail, amounts, mask, field)
    is_above_lower, products = field.is_possibly_positive(to_lower), lift(to_lower) * surplus
    for detail, mask in (
        ("the multiplier is positive, but the constraint is not tight", is_nonnegative),
        ("the row needs slack, but its multiplier is above its lower bound", ~is_nonnegative),
    ):
        yield check_nonpositive(COMPLEMENTARY_SLACKNESS, detail, products, is_above_lower & mask)
    is_below_upper, products = field.is_possibly_positive(to_upper), -lift(to_upper) * surplus
    detail = "the row needs slack, but its multiplier is below its bound"
    yield check_nonpositive(COMPLEMENTARY_SLACKNESS, detail, products, is_below_upper)
