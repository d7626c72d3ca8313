r"""
Find the separating hyperplane with integer coefficients of least `\ell_1` norm.

The function `f(x) = w \cdot x + b` must be positive at the positive rows and nonpositive at the
others. If `D_i` is the common denominator of row `i`, then `f(x_i) > 0` is equivalent to
`f(x_i) \ge 1 / D_i`.

ALGORITHM:

Sage's MILP solver searches for `w` with constraint generation: it starts from a few rows, and each
round adds rows that its solution violates. It uses floating point, so each solution is checked
exactly, and the solver's optimality status is ignored.

Branch and bound proves optimality. Any multipliers `\lambda \ge 0` for the constraints
`A (w, b) \ge \delta` give a lower bound on `\|w\|_1` over a box: the minimum there of
`\|w\|_1 - \lambda \cdot (A (w, b) - \delta)`. A floating-point LP supplies the multipliers, and the
bound is then evaluated in rational arithmetic.

REFERENCES:

- A. Neumaier and O. Shcherbina, Safe bounds in linear and mixed-integer linear programming,
  *Mathematical Programming* 99 (2004).
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import numpy as np
import sage.all as sage
from gmpy2 import mpq
from sage.numerical.mip import MIPSolverException

from sage_svm.io.scalars import to_object_array
from sage_svm.utils import progress
from sage_svm.utils.typing import Array
from sage_svm.verification.arithmetic import compute_common_denominator, map_elements

_ROWS_PER_ROUND = 12  # of constraint generation
_MIN_MILP_MARGIN = 1e-5  # relative to the row norm; the MILP solver treats less as 0
_VIOLATION_PENALTY = 1e6  # the constraints are soft, so that every LP has multipliers
_MAX_MILP_SECONDS = 2_000_000  # GLPK counts milliseconds in 32 bits

type IntegerBox = tuple[Array, Array]


@dataclass(frozen=True)
class IntegerSeparator:
    """The weights ``w`` and bias ``b`` of a hyperplane, as Python integers."""

    w: Array
    b: int

    @property
    def size(self) -> int:
        """Return the objective: the 1-norm of ``w``."""
        return int(np.abs(self.w).sum())


class IntegerSeparatorSearch:
    """A search on rational rows ``X`` with a ``timeout`` in seconds. ``best`` is the incumbent."""

    def __init__(self, X: Array, is_positive: Array, timeout: float) -> None:
        self._deadline, self._is_positive = time.monotonic() + timeout, is_positive
        self._denominator = compute_common_denominator(X)
        self._numerators = map_elements(int, X * self._denominator)
        # An integer translation keeps b integral and removes the rows' common leading digits.
        translated = X - map_elements(int, X[np.abs(X).max(axis=1).argmin()])
        signs = np.where(is_positive, 1, -1)[:, None]
        constraints = np.hstack([translated, np.full((len(X), 1), mpq(1))]) * signs
        margins = to_object_array(
            mpq(int(p), compute_common_denominator(x)) for p, x in zip(is_positive, X, strict=True)
        )
        norms = np.maximum(np.abs(constraints).max(axis=1), 1)
        self._A, self._margins = constraints / norms[:, None], margins / norms
        self._float_A, order = self._A.astype(float), np.argsort(norms, kind="stable")
        self._working_rows = [int(order[is_positive[order] == side][0]) for side in (True, False)]
        self._initial_row_norm = norms[self._working_rows].max()
        self.best: IntegerSeparator | None = None

    def _get_remaining_seconds(self) -> float:
        progress.report_step()
        return self._deadline - time.monotonic()

    def _try_candidate(self, w: Array) -> bool:
        """Return whether the integer weights ``w`` separate the rows, and update the incumbent."""
        w = to_object_array(map(int, w))
        values = self._numerators.dot(w)
        min_bias = -values[self._is_positive].min() // self._denominator + 1
        max_bias = -values[~self._is_positive].max() // self._denominator
        if min_bias > max_bias:
            return False
        candidate = IntegerSeparator(w, int(min(max(0, min_bias), max_bias)))
        if self.best is None or candidate.size < self.best.size:
            self.best = candidate
        return True

    def initialize_incumbent(self, w: Array) -> None:
        """Round increasing multiples of strictly separating weights ``w`` until one separates."""
        max_weight, multiple = np.abs(w).max(), 1
        while not self._try_candidate(to_object_array(round(x * multiple / max_weight) for x in w)):
            multiple += 1 + multiple // 8

    def _add_violated_rows(self, point: Array, margins: Array) -> bool:
        """Add the rows that ``point = (w, b)`` violates most, and return whether there are any."""
        violations = margins - self._float_A @ point
        violations[self._working_rows] = 0
        worst = np.argsort(-violations)[:_ROWS_PER_ROUND]
        worst = worst[violations[worst] > 1e-9]
        self._working_rows += worst.tolist()
        return bool(len(worst))

    def run_milp_heuristic(self) -> None:
        """Improve the incumbent with the MILP solver, for up to a tenth of the remaining time."""
        margins = np.maximum(self._margins.astype(float), _MIN_MILP_MARGIN * self._is_positive)
        reserved_seconds = self._get_remaining_seconds() * 0.9
        while (timeout := self._get_remaining_seconds() - reserved_seconds) > 0:
            point = self._solve_milp(margins, timeout)
            if point is None or self._try_candidate(point[:-1]):
                return
            if not self._add_violated_rows(point, margins):
                return

    def _solve_milp(self, margins: Array, timeout: float) -> Array | None:
        assert self.best
        milp = sage.MixedIntegerLinearProgram(maximization=False, solver="GLPK")
        milp.solver_parameter("timelimit", min(max(timeout, 0.01), _MAX_MILP_SECONDS))
        v, magnitude = milp.new_variable(integer=True), milp.new_variable(nonnegative=True)
        variable_count = self._float_A.shape[1]
        for j in range(variable_count - 1):
            milp.add_constraint(magnitude[j] >= v[j])
            milp.add_constraint(magnitude[j] >= -v[j])
        for row in self._working_rows:
            terms = (float(a) * v[j] for j, a in enumerate(self._float_A[row]))
            milp.add_constraint(milp.sum(terms), min=float(margins[row]))
        norm = milp.sum(magnitude[j] for j in range(variable_count - 1))
        milp.add_constraint(norm, max=float(min(self.best.size, 10**6)))
        milp.set_objective(norm)
        try:
            milp.solve()
        except MIPSolverException:
            return None
        return np.rint([milp.get_values(v[j]) for j in range(variable_count)])

    def prove_smallest(self) -> bool:
        """Search all w of smaller norm, by iterative deepening. Return ``False`` on timeout."""
        assert self.best
        max_norm = 2
        while self._run_branch_and_bound(max_norm):
            if max_norm >= self.best.size - 1:
                return True
            max_norm *= 2
        return False

    def _run_branch_and_bound(self, max_norm: int) -> bool:
        """Update the incumbent over all w of norm up to ``max_norm``; ``False`` on timeout."""
        assert self.best
        half_widths = np.full(self._float_A.shape[1] - 1, max_norm, object)
        boxes: list[IntegerBox] = [(-half_widths, half_widths)]
        while boxes:
            if self._get_remaining_seconds() < 0:
                return False
            low, high = boxes.pop()
            cutoff = min(max_norm, self.best.size - 1)
            min_magnitudes = np.abs(np.clip(0, low, high))
            if min_magnitudes.sum() > cutoff:
                continue
            max_magnitudes = cutoff - min_magnitudes.sum() + min_magnitudes
            low, high = np.maximum(low, -max_magnitudes), np.minimum(high, max_magnitudes)
            lower_bound, w = self._solve_relaxation(low, high, cutoff)
            if lower_bound <= cutoff:
                self._try_candidate(np.rint(w))
                boxes += _split_box(low, high, w)
        return True

    def _solve_relaxation(self, low: Array, high: Array, cutoff: int) -> tuple[mpq, Array]:
        """Return a lower bound on the norm of a separator in a box, and a branching point."""
        from scipy.optimize import linprog

        weight_count, margins = len(low), self._margins.astype(float)
        max_bias = self._initial_row_norm * cutoff + 1  # f changes sign between the initial rows
        # The unknowns are the positive and negative parts of w, b, and the maximum violation.
        penalty = _VIOLATION_PENALTY * (1 + float(cutoff))
        costs = np.concatenate([np.ones(2 * weight_count), [0, penalty]])
        bounds = [
            *zip(low.clip(0), high.clip(0), strict=True),
            *zip((-high).clip(0), (-low).clip(0), strict=True),
            (-max_bias, max_bias),
            (0, math.inf),
        ]
        while True:
            rows = list(self._working_rows)
            A = self._float_A[rows]
            constraints = np.hstack([A[:, :-1], -A[:, :-1], A[:, -1:], np.ones((len(A), 1))])
            result = linprog(costs, -constraints, -margins[rows], bounds=np.array(bounds, float))
            if not result.success:
                return np.abs(np.clip(0, low, high)).sum(), np.clip(0, low, high).astype(float)
            w = result.x[:weight_count] - result.x[weight_count:-2]
            point = np.append(w, result.x[-2])
            if result.fun > cutoff + 0.5 or not self._add_violated_rows(point, margins):
                break
        multipliers = to_object_array(map(mpq, (-result.ineqlin.marginals).clip(0).tolist()))
        active_rows = np.array(rows)[multipliers != 0]
        multipliers = multipliers[multipliers != 0]
        slopes = (self._A[active_rows] * multipliers[:, None]).sum(axis=0)
        breakpoints = np.array([low, high, np.clip(0, low, high)])
        weight_term = (np.abs(breakpoints) - breakpoints * slopes[:-1]).min(axis=0).sum()
        margin_term = (multipliers * self._margins[active_rows]).sum()
        return weight_term - abs(slopes[-1]) * max_bias + margin_term, w


def _split_box(low: Array, high: Array, w: Array) -> list[IntegerBox]:
    """Branch on the most fractional entry of ``w``. The most promising child is last."""
    is_unfixed = low < high
    if not is_unfixed.any():
        return []
    j = int(np.where(is_unfixed, np.abs(w - np.rint(w)) + 1e-9 * np.abs(w), -1).argmax())
    nearest = min(max(round(w[j]), low[j]), high[j])
    children = []
    for lower, upper in ((low[j], nearest - 1), (nearest + 1, high[j]), (nearest, nearest)):
        if lower <= upper:
            child_low, child_high = low.copy(), high.copy()
            child_low[j], child_high[j] = lower, upper
            children.append((child_low, child_high))
    return children
