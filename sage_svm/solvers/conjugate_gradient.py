r"""
Newton's method on the primal, for squared losses with a kernel, where SMO converges slowly.

ALGORITHM:

If every variable has a ridge, the primal is smooth and piecewise quadratic. Its Newton step fixes
the variables that the current function clips to a bound, and solves a linear system for the others;
a line search follows. With no bounds, as in ridge regression, one step is exact.

The system is solved by conjugate gradients, projected on the equalities. The preconditioner is its
own Cholesky factor if it is small, in single precision where that suffices, and otherwise a
Nystrom approximation of the kernel.

REFERENCES:

- O. Chapelle, Training a support vector machine in the primal, *Neural Computation* 19 (2007).
- J. Nocedal and S. J. Wright, *Numerical Optimization*, 2nd edition, Springer, 2006, section 16.3.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from sage_svm.solvers.base import SolverFailure, SolverInput, SolverResult
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.utils.typing import Array

_MAX_CHOLESKY_VARIABLES = 8_000  # up to which a full factorisation is the faster preconditioner
_MAX_NYSTROM_RANK = 2_000
_MAX_NEWTON_STEPS = 60
_MAX_CG_STEPS = 1_000

type Preconditioner = Callable[[Array], Array]


def has_smooth_primal(qp: DualQP) -> bool:
    """Return whether every variable has a ridge."""
    return qp.ridge is not None and bool(qp.ridge.all())


def solve_by_conjugate_gradient(problem: SolverInput) -> SolverResult:
    """Solve, or return the last point if rounding error or the step limit stops the method."""
    qp, ridge = problem.qp, problem.qp.ridge
    if ridge is None or not has_smooth_primal(qp):
        raise ValueError("solver='conjugate' needs a loss that is squared, at least near 0")
    z = qp.create_zeros() if problem.start is None else problem.start.clip(qp.low, qp.high)
    gradient = problem.compute_gradient(z)
    sums = gradient - qp.linear - ridge * z
    supports = [mask & (z != 0) for mask in qp.get_group_masks()]
    multipliers = np.array([-np.median(gradient[mask]) if mask.any() else 0.0 for mask in supports])
    tolerance, steps, system = problem.initial_tolerance / 4, 0, None
    for _ in range(_MAX_NEWTON_STEPS):
        unclipped = -qp.add_equality_terms(sums + qp.linear, multipliers) / ridge
        candidate = unclipped.clip(qp.low, qp.high)
        free = _select_free_variables(qp, np.abs(unclipped - candidate) * ridge)
        is_same_system = system is not None and np.array_equal(free, system.free)
        if system is None or not is_same_system:
            system = None  # release the old factor before computing the new one
            system = _ProjectedCGSystem(problem, free)
        candidate[free] = z[free]
        new_multipliers, cg_steps = system.solve(candidate, tolerance)
        steps += cg_steps
        gradient = problem.compute_gradient(candidate)
        if ((qp.low <= candidate) & (candidate <= qp.high)).all():
            result = SolverResult(problem, candidate, gradient)
            problem.report(result.violation)
            is_stalled = is_same_system and result.violation > 10 * tolerance
            if not result.violation > result.target_violation or is_stalled:
                result.steps = steps
                return result
            tolerance = min(tolerance, result.target_violation / 4)
        dz, dmultipliers = candidate - z, new_multipliers - multipliers
        dsums = gradient - qp.linear - ridge * candidate - sums
        length = _find_step_length(qp, unclipped, sums, dz, dsums, dmultipliers)
        z, sums = z + length * dz, sums + length * dsums
        multipliers = multipliers + length * dmultipliers
    z = qp.find_feasible_point(z)
    return SolverResult(problem, z, problem.compute_gradient(z))


def _select_free_variables(qp: DualQP, bound_violations: Array) -> Array:
    """Return the variables that are not clipped, and at least one from each group."""
    is_free = bound_violations == 0
    for mask in qp.get_group_masks() or [np.ones(len(qp), bool)]:
        is_free[np.where(mask, bound_violations, np.inf).argmin()] = True
    return np.flatnonzero(is_free)


def _find_step_length(
    qp: DualQP, unclipped: Array, sums: Array, dz: Array, dsums: Array, dmultipliers: Array
) -> float:
    """Return the step length, at most 1, that minimises the primal, by bisection."""
    assert qp.ridge is not None
    output_change = qp.add_equality_terms(dsums, dmultipliers)
    rates = output_change / qp.ridge
    intercept = (dz * sums).sum() + (qp.totals * dmultipliers).sum()
    curvature = (dz * dsums).sum()

    def compute_slope(length: float) -> float:
        z = (unclipped - length * rates).clip(qp.low, qp.high)
        return float(intercept + length * curvature - (z * output_change).sum())

    left, right = 0.0, 1.0
    if compute_slope(right) <= 0 or compute_slope(left) >= 0:
        return right
    for _ in range(30):
        midpoint = (left + right) / 2
        left, right = (midpoint, right) if compute_slope(midpoint) < 0 else (left, midpoint)
    return right


class _ProjectedCGSystem:
    """The stationarity conditions of the ``free`` variables, with the equality constraints."""

    def __init__(self, problem: SolverInput, free: Array) -> None:
        self.problem, self.free, self.free_qp = problem, free, problem.qp.select_variables(free)
        fits_in_cache = len(free) ** 2 <= problem.options.cache_size * 2**17
        if len(free) <= _MAX_CHOLESKY_VARIABLES and fits_in_cache:
            self._precondition = _build_cholesky_preconditioner(problem, self.free_qp)
        else:
            self._precondition = _build_nystrom_preconditioner(problem, self.free_qp)
        self._border = np.array(self.free_qp.get_group_masks(), float).reshape(-1, len(free))
        solved_border = np.array([*map(self._precondition, self._border)])
        self._solved_border = solved_border.reshape(-1, len(free))
        self._schur_inverse = np.linalg.inv(self._border @ self._solved_border.T)

    def _apply_hessian(self, v: Array) -> Array:
        qp = self.free_qp
        sums = self.problem.gram.compute_sums(qp.row, qp.row, qp.apply_signs(v))
        return qp.apply_signs(sums) + qp.ridge * v

    def solve(self, z: Array, tolerance: float) -> tuple[Array, int]:
        """Optimise ``z[free]`` in place; return the equality multipliers and the step count."""
        problem, qp, free = self.problem, self.problem.qp, self.free
        z[free] += self._schur_inverse @ (qp.totals - qp.sum_by_group(z)) @ self._solved_border
        residual = -problem.compute_gradient(z)[free]
        equality_multipliers = np.zeros(len(qp.totals))
        direction, previous_product = np.zeros(len(free)), 1.0
        for step in range(_MAX_CG_STEPS):
            problem.gram.pool.raise_if_cancelled()
            preconditioned = self._precondition(residual)
            multiplier_change = self._schur_inverse @ (self._border @ preconditioned)
            preconditioned = preconditioned - multiplier_change @ self._solved_border
            residual = residual - multiplier_change @ self._border
            equality_multipliers += multiplier_change
            max_residual = float(np.abs(residual).max())
            problem.report(max_residual)
            product = float((residual * preconditioned).sum())
            if not (max_residual > tolerance and product > 0):
                return equality_multipliers, step
            direction = preconditioned + product / previous_product * direction
            previous_product, image = product, self._apply_hessian(direction)
            length = product / (direction * image).sum()
            z[free] += length * direction
            residual = residual - length * image
        raise SolverFailure("conjugate gradients did not converge")


def _build_cholesky_preconditioner(problem: SolverInput, qp: DualQP) -> Preconditioner:
    """Return the inverse of the Hessian of ``qp``."""
    from scipy.linalg import get_lapack_funcs

    assert qp.ridge is not None
    dtype = np.float32 if problem.gram.float32_error * len(qp) < qp.ridge.min() else float
    hessian = qp.build_hessian(problem.gram.compute_block(qp.row, qp.row, dtype))
    factorize, solve = get_lapack_funcs(("potrf", "potrs"), (hessian,))
    R, failed = factorize(hessian.T, overwrite_a=True, clean=False)
    if failed:
        raise SolverFailure("the Hessian could not be factored")

    def apply_inverse(v: Array) -> Array:
        norm = np.abs(v).max() or 1.0
        return solve(R, (v / norm).astype(R.dtype))[0].astype(float) * norm

    return apply_inverse


def _build_nystrom_preconditioner(problem: SolverInput, qp: DualQP) -> Preconditioner:
    """Return the inverse of the ridge plus a Nystrom approximation, by the Woodbury identity."""
    from scipy.linalg import blas, cho_factor, cho_solve, lapack

    assert qp.ridge is not None
    cached_columns = int(problem.options.cache_size * 2**17) // len(qp)
    max_rank = max(1, min(_MAX_NYSTROM_RANK, len(qp) // 4, cached_columns))
    landmarks = np.unique(qp.row[:: len(qp) // max_rank])  # the rows are in hash order
    W = problem.gram.compute_block(landmarks, landmarks)
    L, order, rank, _ = lapack.dpstrf(W.T, tol=1e-10 * W.diagonal().max(), lower=True)
    if not rank:
        return lambda v: v / qp.ridge
    columns = problem.gram.compute_block(qp.row, landmarks[order[:rank] - 1]).T
    root = np.sqrt(qp.ridge)
    U = blas.dtrsm(1.0, L[:rank, :rank], columns, side=1, lower=1, trans_a=1, overwrite_b=1)
    U *= qp.apply_signs(1 / root)[:, None]
    inner = cho_factor(np.eye(rank) + U.T @ U, check_finite=False)
    return lambda v: (v / root - U @ cho_solve(inner, U.T @ (v / root), check_finite=False)) / root
