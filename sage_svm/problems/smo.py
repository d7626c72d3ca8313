"""
SMO one step at a time, in rational arithmetic, with the quantities of Platt's paper.

ALGORITHM:

Two multipliers move along the line on which their signed sum is constant, to the minimum of the
objective on it, and are clipped to the box constraints.

REFERENCES:

- J. C. Platt, Sequential minimal optimization: a fast algorithm for training support vector
  machines, Microsoft Research technical report MSR-TR-98-14, 1998.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import sage.all  # noqa: F401  (it must precede any other module of Sage)
from sage.modules.free_module_element import FreeModuleElement

from sage_svm.io.scalars import is_infinite, to_object_array, validate_integer
from sage_svm.solvers.active_set import ActiveSetSolver, UnboundedQPError
from sage_svm.utils.display import Displayable, Section
from sage_svm.utils.formatting import MAX_DISPLAYED_ROWS, Formula, Prose, format_value
from sage_svm.utils.typing import Array, Interval, Scalar
from sage_svm.verification import semidefiniteness
from sage_svm.verification.exact_subproblem import ExactSubproblem

_EXACT_SOLVE_HINT = "solve(exact=True) gives the optimum."
_MIN_ZIGZAG_STEPS = 3
_MAX_DIAGNOSIS_ROWS = 100  # up to this size, the optimum is computed to diagnose convergence


@dataclass(eq=False, repr=False)
class SMOStep(Displayable):
    """
    The quantities of one SMO step.

    Its attributes are the ``pair`` (i, j), their ``errors`` f(x) - y, the curvature
    ``eta``, the ``bounds`` (L, H) on alpha_j, its ``unclipped`` value, the two
    ``candidates`` for the bias, and the new ``multipliers`` and ``bias``. That is Platt's
    choice, ``platt_bias``, unless the multipliers are now optimal and his choice is not.
    ``before`` has the pair's old multipliers.
    """

    pair: tuple[int, int]
    errors: tuple[Scalar, ...]
    eta: Scalar
    bounds: tuple[Scalar, ...]
    unclipped: Scalar
    candidates: tuple[Scalar, ...]
    multipliers: FreeModuleElement
    bias: Scalar
    platt_bias: Scalar
    before: tuple[Scalar, ...]
    remark: str = ""

    def _tabulate_changes(self) -> list[list[object]]:
        table_rows: list[list[object]] = []
        for row, previous in zip(self.pair, self.before, strict=True):
            old, new = format_value(previous), format_value(self.multipliers[row])
            change: str | Formula = Prose(old, ", unchanged")
            if previous != self.multipliers[row]:
                change = Formula(f"{old.text} -> {new.text}", rf"{old.latex} \to {new.latex}")
            table_rows.append([f"multiplier of row {row}", change])
        return table_rows

    def _build_sections(self) -> list[Section]:
        i, j = self.pair
        rows: list[list[object]] = [
            [Formula("E_i, E_j", "E_i, E_j"), self.errors],
            [Formula("eta", r"\eta = K_{ii} + K_{jj} - 2K_{ij}"), self.eta],
            [Formula("L, H", "L, H"), self.bounds],
            [Formula("alpha_j unclipped", r"\alpha_j + y_j (E_i - E_j) / \eta"), self.unclipped],
            *self._tabulate_changes(),
            [Formula("b1, b2", "b_1, b_2"), self.candidates],
            [Formula("b", "b"), self.platt_bias],
        ]
        if self.bias != self.platt_bias:
            rows.append(["b, moved to where the other rows allow", self.bias])
        return [Section(f"SMO step on rows i = {i} and j = {j}", rows=rows, note=self.remark)]


class SMO(Displayable):
    """
    The state of sequential minimal optimisation, for checking work done by hand.

    EXAMPLES::

        sage: from sage_svm import *
        sage: smo = ClassificationProblem([(1, 1), (2, 0), (2, 3)], [-1, -1, 1]).smo()
        sage: smo.step(0, 2)
        SMO step on rows i = 0 and j = 2
          E_i, E_j             (1, -1)
          eta                  5
          L, H                 (0, 1)
          alpha_j unclipped    2/5
          multiplier of row 0  0 -> 2/5
          multiplier of row 2  0 -> 2/5
          b1, b2               (-11/5, -11/5)
          b                    -11/5
        sage: smo.is_optimal()
        True
    """

    def __init__(self, subproblem: ExactSubproblem, alpha: Array, bias: Scalar | None) -> None:
        self._subproblem, self._gram, self._field = subproblem, subproblem.gram, subproblem.field
        self._y = subproblem.sample.target
        self._qp, self._z, self._bias = subproblem.qp, alpha * self._y, bias
        if (self._qp.find_feasible_point(self._z) != self._z).any():
            raise ValueError("SMO must start from multipliers in their box with sum(alpha * y) = 0")
        if bias is None:
            self._bias = self._clip_bias(self._field.lift(0))
        self._last_step: SMOStep | None = None
        self._zigzag_count = 0  # steps since the active set last changed

    def multipliers(self) -> FreeModuleElement:
        """
        Return the current multipliers.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.smo([1/4, 1/4]).multipliers()
            (1/4, 1/4)
        """
        return self._field.to_sage_vector(self._z * self._y)

    def bias(self) -> Scalar:
        """
        Return the current bias.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.smo(bias=1/2).bias()
            1/2
        """
        return self._field.to_sage(self._bias)

    def _compute_gradient(self, z: Array) -> Array:
        return self._qp.compute_gradient(z, self._gram.multiply_vector(z))

    def _compute_bias_bounds(self) -> Interval:
        """Return the KKT bounds on b. The lower exceeds the upper until the point is stationary."""
        return self._qp.compute_multiplier_bounds(self._z, self._compute_gradient(self._z))[0]

    def _is_stationary(self) -> bool:
        lower, upper = self._compute_bias_bounds()
        return bool(lower <= upper)

    def _clip_bias(self, bias: Scalar) -> Scalar:
        """Clip ``bias`` to its KKT bounds if they are consistent; otherwise return it unchanged."""
        lower, upper = self._compute_bias_bounds()
        return min(max(bias, lower), upper) if lower <= upper else bias

    @cached_property
    def _is_convex(self) -> bool:
        weighted_rows = np.flatnonzero(self._qp.low != self._qp.high)
        return not semidefiniteness.bound_indefiniteness(self._subproblem, weighted_rows)[0]

    def is_optimal(self) -> bool:
        """
        Return whether the multipliers and b are optimal.

        With a kernel that is not positive semidefinite this is always false: a point that no pair
        can improve may be a saddle point.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.smo().is_optimal(), P.smo([1/2, 1/2]).is_optimal()
            (False, True)
            sage: P.smo([1/2, 1/2], bias=0)
            SMO, with optimal multipliers, but b is not yet optimal
              multipliers  (1/2, 1/2)
              b            0
              optimal b    -1
        """
        satisfies_kkt = self._is_stationary() and bool(self._clip_bias(self._bias) == self._bias)
        return satisfies_kkt and self._is_convex

    def step(self, i: int | None = None, j: int | None = None) -> SMOStep:
        """
        Optimise over rows i and j, counted from 0; by default the maximal violating pair.

        EXAMPLES::

            sage: from sage_svm import *
            sage: P = ClassificationProblem([[0], [2]], [-1, 1])
            sage: P.smo().step(0, 1).multipliers
            (1/2, 1/2)
        """
        qp, z, gradient = self._qp, self._z, self._compute_gradient(self._z)
        if i is None and j is None:
            if self._is_stationary():
                raise ValueError("no pair violates the KKT conditions; pass i and j to select one")
            can_increase, can_decrease = np.flatnonzero(z < qp.high), np.flatnonzero(z > qp.low)
            i = can_decrease[gradient[can_decrease].argmax()]
            j = can_increase[gradient[can_increase].argmin()]
        i, j = validate_integer("i", i, 0), validate_integer("j", j, 0)
        if i == j or max(i, j) >= len(z):
            raise ValueError(f"i={i} and j={j} must be two different rows from 0 to {len(z) - 1}")
        pair, y = np.array([i, j]), int(self._y[j])
        K = self._gram.compute_shifted_block(pair, pair)
        errors = gradient[pair] + to_object_array([self._bias])
        eta, total = K[0, 0] + K[1, 1] - 2 * K[0, 1], z[i] + z[j]
        lower = qp.low[j] if is_infinite(qp.high[i]) else max(qp.low[j], total - qp.high[i])
        upper = qp.high[j] if is_infinite(qp.low[i]) else min(qp.high[j], total - qp.low[i])
        error_difference = errors[0] - errors[1]
        if eta > 0 or error_difference == 0:
            unclipped = z[j] + (error_difference / eta if eta > 0 else 0)
        else:  # the objective is not strictly convex on the line, so an endpoint is optimal
            unclipped = np.inf if error_difference > 0 else -np.inf
        clipped = min(max(unclipped, lower), upper)
        if is_infinite(clipped):
            raise ValueError(f"the dual is unbounded along rows {i} and {j}: no hard margin exists")
        change = to_object_array([z[j] - clipped, clipped - z[j]])
        before, active_bounds = z[pair] * self._y[pair], self._get_active_bounds()
        z[pair] += change
        if change[0] != 0:
            is_same_face = (self._get_active_bounds() == active_bounds).all()
            self._zigzag_count = self._zigzag_count + 1 if is_same_face else 0
        candidates = -(errors + K.dot(change)) + to_object_array([self._bias])
        free_candidates = [
            b for b, k in zip(candidates, pair, strict=True) if qp.low[k] < z[k] < qp.high[k]
        ]
        platt_bias = free_candidates[0] if free_candidates else candidates.sum() / 2
        self._bias = self._clip_bias(platt_bias)

        def to_sage_tuple(values: Array | list[Scalar]) -> tuple[Scalar, ...]:
            return tuple(map(self._field.to_sage, values))

        self._last_step = SMOStep(
            (i, j),
            errors=to_sage_tuple(errors),
            eta=self._field.to_sage(eta),
            bounds=to_sage_tuple(sorted([lower * y, upper * y])),
            unclipped=self._field.to_sage(unclipped * y),
            candidates=to_sage_tuple(candidates),
            multipliers=self.multipliers(),
            bias=self.bias(),
            platt_bias=self._field.to_sage(platt_bias),
            before=to_sage_tuple(before),
            remark=self._describe_convergence(),
        )
        return self._last_step

    def _get_active_bounds(self) -> Array:
        return np.array([self._z == self._qp.low, self._z == self._qp.high])

    @cached_property
    def _optimum(self) -> Array | None:
        """An optimum of the convex dual, by the active-set method, or None if it is unbounded."""
        try:
            return ActiveSetSolver(self._qp, self._gram, self._qp.create_zeros()).run()
        except UnboundedQPError:
            return None

    def _is_zigzagging(self) -> bool:
        return self._zigzag_count >= _MIN_ZIGZAG_STEPS and not self._is_stationary()

    def _can_compute_optimum(self) -> bool:
        return len(self._z) <= _MAX_DIAGNOSIS_ROWS and self._is_convex

    def is_converging(self) -> bool:
        """
        Return whether SMO converges only asymptotically: three steps left the active set unchanged.

        Three or more free multipliers, updated two at a time, generally reach their limit only
        after infinitely many steps. Up to 100 rows, the gradient at the optimum must also show that
        none of them has yet to reach a bound.

        EXAMPLES::

            sage: from sage_svm import *
            sage: smo = ClassificationProblem([(0, 0), (3, 1), (1, 2)], [-1, 1, 1], C=oo).smo()
            sage: steps = [smo.step() for _ in range(8)]
            sage: smo.is_converging(), smo.is_optimal()
            (True, False)
        """
        if not (self._is_zigzagging() and self._can_compute_optimum()):
            return self._is_zigzagging()
        if self._optimum is None:
            return False
        gradient = self._compute_gradient(self._optimum)
        ((lower, upper),) = self._qp.compute_multiplier_bounds(self._z, gradient)
        return bool(lower <= upper)

    def _describe_convergence(self) -> str:
        if not self._is_zigzagging():
            return ""
        steps = f"no multiplier has reached or left a bound in {self._zigzag_count} steps"
        if self.is_converging():
            return f"SMO is only converging, and may never end: {steps}. {_EXACT_SOLVE_HINT}"
        if self._optimum is None:
            return "SMO will never end: no hard margin exists, so the multipliers grow for ever."
        return f"SMO is creeping: {steps}, though some have yet to. {_EXACT_SOLVE_HINT}"

    def _tabulate_optimality_gap(self) -> list[list[object]]:
        """Return table rows for the optimal multipliers and the gap in the dual objective."""
        if not (self._is_zigzagging() and self._can_compute_optimum()) or self._optimum is None:
            return []
        value, optimal_value = (
            self._qp.compute_objective(z, self._compute_gradient(z))
            for z in (self._z, self._optimum)
        )
        return [
            ["optimal multipliers", self._field.to_sage_vector(self._optimum * self._y)],
            ["the dual falls short by", self._field.to_sage(optimal_value - value)],
        ]

    def _build_sections(self) -> list[Section]:
        remark = ["multipliers() has them all"] if len(self._z) > MAX_DISPLAYED_ROWS else []
        rows = [["multipliers", self.multipliers(), *remark], ["b", self.bias()]]
        rows += self._last_step._tabulate_changes() if self._last_step else []
        if not self._is_stationary():
            rows += self._tabulate_optimality_gap()
            note = self._describe_convergence()
            return [Section("SMO, not yet at the optimum", rows=rows, note=note)]
        if not self._is_convex:
            explanation = "The kernel is not positive semidefinite, so this may be a saddle point."
            return [Section("SMO, at a stationary point", explanation, rows)]
        if self.is_optimal():
            return [Section("SMO, at the optimum", rows=rows)]
        lower, upper = map(self._field.to_sage, self._compute_bias_bounds())
        rows.append(["optimal b", lower if lower == upper else (lower, upper)])
        return [Section("SMO, with optimal multipliers, but b is not yet optimal", rows=rows)]
