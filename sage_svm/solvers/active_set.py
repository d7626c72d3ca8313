"""
A primal active-set method for the dual QP, which needs no tolerance and always terminates.

ALGORITHM:

The *basis* is a set of variables, at least one from each equality, whose KKT system is
nonsingular. The method moves to the optimum over the basis, removes any variable that reaches a
bound, and then adds one that violates its KKT condition. If that would make the system singular,
the objective is linear along a ray, which either reaches a bound or proves the QP unbounded.
After a degenerate step the variable of lowest index enters or leaves: Bland's anti-cycling rule.

The KKT matrix is the Hessian of the basic variables, bordered by the equalities. Its unknowns
are those variables, in the order in which they entered, and then the equality multipliers.

REFERENCES:

- J. Nocedal and S. J. Wright, *Numerical Optimization*, 2nd edition, Springer, 2006, section 16.5.
- R. G. Bland, New finite pivoting rules for the simplex method, *Mathematics of Operations
  Research* 2 (1977).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from sage_svm import limits
from sage_svm.io.scalars import is_infinite
from sage_svm.kernels.extended import MPFRArithmetic
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.solvers.gram_matrix import GramMatrix, build_kkt_matrix
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, Scalar

_MAX_SUPERBASIC_VARIABLES = 30  # each costs a pivot to remove, and the point is already optimal


class UnboundedQPError(Exception):
    """The objective decreases without bound along ``ray``."""

    def __init__(self, ray: Array) -> None:
        self.ray = ray


class ActiveSetSolver:
    """The active-set method from the feasible point ``z``, in the arithmetic of ``gram``."""

    def __init__(self, qp: DualQP, gram: GramMatrix, z: Array) -> None:
        self.qp, self.gram, self.arithmetic, self.z = qp, gram, gram.arithmetic, z.copy()
        self.gradient = gram.compute_gradient(qp, z)
        self.pivots, self._is_degenerate, self._start = 0, False, z
        self._is_mpfr = isinstance(self.arithmetic, MPFRArithmetic)
        if self._is_mpfr:  # the free variables enter the basis when they are needed
            self._kkt: KKTBasis = InverseKKTBasis(qp, gram, self._complete_basis([]))
        else:
            free = np.flatnonzero((z > qp.low) & (z < qp.high))
            if len(free):
                free = free[gram.find_independent_variables(qp.select_variables(free))]
            self._kkt = KKTBasis(qp, gram, self._complete_basis(free.tolist()))

    def _complete_basis(self, variables: list[int]) -> list[int]:
        """Append a variable from each equality that has none in ``variables``."""
        qp, z = self.qp, self.z
        for mask in qp.get_group_masks():
            if not mask[variables].any():
                below_upper = np.flatnonzero(mask & (z < qp.high))
                above_lower = np.flatnonzero(mask & (z > qp.low))
                if len(below_upper):
                    variables.append(int(below_upper[self.gradient[below_upper].argmin()]))
                else:
                    candidates = above_lower if len(above_lower) else np.flatnonzero(mask)
                    variables.append(int(candidates[self.gradient[candidates].argmax()]))
        return variables

    def run(self, to_vertex: bool = False) -> Array:
        """
        Return an optimal point.

        With ``to_vertex``, every nonbasic variable ends at a bound or at 0, so that no digits of
        the starting point remain, unless there are too many superbasic variables to remove.
        """
        qp = self.qp
        while True:
            progress.report_step()
            if not self.arithmetic.is_exact and self.pivots > 50 * len(qp) + 100:
                raise np.linalg.LinAlgError(
                    f"rounding error caused cycling: no optimum after {self.pivots} pivots"
                )
            basic = np.array(self._kkt.variables, int)
            if self.arithmetic.is_exact:
                limits.EXACT_FREE.check(len(basic))
            rhs = np.concatenate([-self.gradient[basic], qp.totals - qp.totals])
            solution = self._kkt.solve(rhs)
            step = self.arithmetic.remove_noise(solution[: len(basic)], self.z)
            blocking = self._take_step(basic, step, 1)
            if blocking is not None:
                self._kkt.remove_variable(blocking)
                continue
            reduced_costs = qp.add_equality_terms(self.gradient, solution[len(basic) :])
            reduced_costs = self.arithmetic.remove_noise(reduced_costs, self.bound_gradient_terms())
            reduced_costs[basic] = 0
            can_increase, can_decrease = self.z < qp.high, self.z > qp.low
            violators = np.flatnonzero(
                (can_increase & (reduced_costs < 0)) | (can_decrease & (reduced_costs > 0))
            )
            if len(violators):
                index = 0 if self._is_degenerate else np.abs(reduced_costs[violators]).argmax()
                entering = int(violators[index])
                self._pivot_in(entering, 1 if reduced_costs[entering] < 0 else -1)
                continue
            nonzero_free = np.flatnonzero(can_increase & can_decrease & (self.z != 0))
            superbasic = np.setdiff1d(nonzero_free, basic)
            if not (to_vertex and 0 < len(superbasic) <= _MAX_SUPERBASIC_VARIABLES):
                return self.z
            entering = int(superbasic[0])
            self._pivot_in(entering, -1 if self.z[entering] > 0 else 1, abs(self.z[entering]))

    def bound_gradient_terms(self) -> Array | None:
        """Return the magnitudes of the gradient's terms, or None in exact arithmetic."""
        if self.arithmetic.is_exact:
            return None
        sum_bound = (np.abs(self.z).sum() + np.abs(self._start).sum()) * self.gram.max_diagonal
        return np.append(self.qp.linear[self._kkt.variables], sum_bound)

    def _pivot_in(self, entering: int, sign: int, max_length: Scalar = math.inf) -> None:
        """Add ``entering`` to the basis or, without curvature, move it at most ``max_length``."""
        self.pivots += 1
        variables = np.array([*self._kkt.variables, entering])
        column, diagonal_entry = self._kkt.build_column(entering)
        response = self._kkt.solve(-column)
        schur_complement = diagonal_entry + np.array([column.dot(response)], column.dtype)
        terms = np.append(column * response, diagonal_entry)
        if self._is_mpfr:  # for a row at the origin, those terms are noise
            terms = np.append(terms, self.gram.max_diagonal)
        curvature = self.arithmetic.remove_noise(schur_complement, terms)[0]
        if curvature > 0:
            self._kkt.add_variable(entering)
            return
        one = self.arithmetic.lift(np.ones(1, object))
        direction = np.concatenate([response[: len(variables) - 1], one]) * sign
        blocking = self._take_step(variables, self.arithmetic.remove_noise(direction), max_length)
        if blocking is None or blocking == entering:
            return
        remaining = [k for k in self._kkt.variables if k != blocking]
        if curvature < 0 and all(mask[remaining].any() for mask in self.qp.get_group_masks()):
            # A rounded Gram matrix may be slightly indefinite. With `entering` in the basis, the
            # next step could ascend to a saddle point, and the pivots would cycle.
            self._kkt.remove_variable(blocking)
        else:
            self._kkt.replace_variable(blocking, entering)

    def _take_step(self, variables: Array, direction: Array, length: Scalar) -> int | None:
        """Move at most ``length`` along ``direction``; return the blocking variable, if any."""
        qp, blocking, blocking_bound = self.qp, None, None
        moving = np.flatnonzero(direction != 0)
        for index in moving[np.argsort(variables[moving])]:
            k = variables[index]
            bound = qp.high[k] if direction[index] > 0 else qp.low[k]
            if not is_infinite(bound):
                ratio = (bound - self.z[k]) / direction[index]
                if is_infinite(length) or ratio < length:
                    length, blocking, blocking_bound = ratio, int(k), bound
        change = qp.create_zeros()
        change[variables] = direction
        if is_infinite(length):
            raise UnboundedQPError(change)
        if len(moving):
            self._is_degenerate = length == 0
        if len(moving) and length != 0:
            change[variables] = direction * length
            self.z[variables] += change[variables]
            if blocking is not None:
                self.z[blocking] = blocking_bound
            self.gradient = self.gradient + (self.gram.compute_gradient(qp, change) - qp.linear)
        return blocking


def _insert_row_and_column(
    matrix: Array, index: int, column: Array, diagonal_entry: object
) -> Array:
    extended = np.empty((len(matrix) + 1,) * 2, matrix.dtype)
    others = np.arange(len(extended)) != index
    extended[np.ix_(others, others)] = matrix
    extended[index, others] = extended[others, index] = column
    extended[index, index] = diagonal_entry
    return extended


def _delete_row_and_column(matrix: Array, index: int) -> Array:
    others = np.arange(len(matrix)) != index
    return matrix[np.ix_(others, others)]


class KKTBasis:
    """A basis whose KKT system is factorised for each solve, for exact numbers and LAPACK."""

    def __init__(self, qp: DualQP, gram: GramMatrix, variables: Sequence[int]) -> None:
        self.qp, self.gram, self.variables = qp, gram, list(variables)
        self._matrix = build_kkt_matrix(qp.select_variables(np.array(variables, int)), gram)

    def solve(self, rhs: Array) -> Array:
        """Solve the KKT system for the right-hand side ``rhs``."""
        return self.gram.arithmetic.solve(self._matrix, rhs)

    def build_column(self, k: int) -> tuple[Array, Array]:
        """Return the column that variable ``k`` would add, and its diagonal entry in an array."""
        qp, variables = self.qp, np.array([*self.variables, k])
        column = self.gram.compute_shifted_block(qp.row[variables], qp.row[k : k + 1])[:, 0]
        if qp.sign is not None:
            column = column * (qp.sign[variables] * qp.sign[k])
        diagonal_entry = column[-1:] if qp.ridge is None else column[-1:] + qp.ridge[k : k + 1]
        border = np.array([int(qp.group[k] == g) for g in range(len(qp.totals))], column.dtype)
        return np.concatenate([column[:-1], border]), diagonal_entry

    def add_variable(self, k: int) -> None:
        """Append variable ``k`` to the basis."""
        column, (diagonal_entry,) = self.build_column(k)
        index = len(self.variables)
        self._matrix = _insert_row_and_column(self._matrix, index, column, diagonal_entry)
        self.variables.append(k)

    def remove_variable(self, k: int) -> None:
        """Remove variable ``k`` from the basis."""
        self._matrix = _delete_row_and_column(self._matrix, self.variables.index(k))
        self.variables.remove(k)

    def replace_variable(self, leaving: int, entering: int) -> None:
        """Remove ``leaving`` and append ``entering``."""
        self.remove_variable(leaving)
        self.add_variable(entering)


class InverseKKTBasis(KKTBasis):
    """
    A basis that maintains the inverse of its KKT matrix, for number types that LAPACK lacks.

    Adding or removing a variable is a rank-one update through the Schur complement, so the cost
    of a pivot is quadratic and not cubic in the size of the basis.
    """

    def __init__(self, qp: DualQP, gram: GramMatrix, variables: Sequence[int]) -> None:
        self.qp, self.gram = qp, gram
        self._rebuild_inverse(variables)

    def _rebuild_inverse(self, variables: Sequence[int]) -> None:
        """Start with one variable per equality: [[H, I], [I, 0]] has inverse [[0, I], [I, -H]]."""
        qp, size = self.qp, len(self.qp.totals)
        self.variables = [next(k for k in variables if qp.group[k] == g) for g in range(size)]
        matrix = build_kkt_matrix(qp.select_variables(np.array(self.variables, int)), self.gram)
        matrix[size:, size:], matrix[:size, :size] = -matrix[:size, :size], 0
        self._inverse = matrix
        for k in variables:
            if k not in self.variables:
                self.add_variable(k)

    def solve(self, rhs: Array) -> Array:
        return self._inverse.dot(rhs)

    def add_variable(self, k: int) -> None:
        column, (diagonal_entry,) = self.build_column(k)
        response = self.solve(column)
        curvature = diagonal_entry - column.dot(response)
        if curvature == 0:
            raise np.linalg.LinAlgError("the KKT matrix of the basis is singular")
        inverse = self._inverse + np.outer(response, response / curvature)
        self._inverse = _insert_row_and_column(
            inverse, len(self.variables), -response / curvature, 1 / curvature
        )
        self.variables.append(k)

    def remove_variable(self, k: int) -> None:
        index = self.variables.index(k)
        column = self._inverse[index]
        if column[index] == 0:
            raise np.linalg.LinAlgError("the KKT matrix of the basis is singular")
        inverse = self._inverse - np.outer(column, column / column[index])
        self._inverse = _delete_row_and_column(inverse, index)
        self.variables.remove(k)

    def replace_variable(self, leaving: int, entering: int) -> None:
        remaining = [k for k in self.variables if k != leaving]
        if len(self.qp.totals) and self.qp.group[leaving] not in self.qp.group[remaining]:
            # Removing `leaving` first would leave its equality with no basic variable.
            self._rebuild_inverse([*remaining, entering])
        else:
            super().replace_variable(leaving, entering)
