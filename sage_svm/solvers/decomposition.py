r"""
Decomposition methods: SMO on working sets, and dual coordinate descent for wide sparse rows.

ALGORITHM:

*Block decomposition.* Each iteration selects a few hundred variables: those that most violate the
KKT conditions, and the free ones of the previous working set. SMO optimises over them with their
block of the Hessian, and one kernel matrix-vector product updates the other gradients. Once
shrinking leaves few variables, one working set holds them all.

The products run in single precision, over the active variables. Whenever those appear optimal, the
whole gradient is updated in double precision, and only that gradient can end the solve. If it shows
that single precision has stalled, the remaining iterations run in double precision.

*Subspace minimisation.* Where SMO converges slowly, a Newton step moves the free variables. With
`H` their Hessian plus a small ridge, and `A` the columns of their equalities, the step is
`d = -H^{-1}(g + A \lambda)`, where `\lambda` makes `A^T d = 0`. A variable that reaches a bound is
fixed there by one more column of `A`, so that `H` is factorised only once.

*Coordinate descent*, for a linear kernel, updates one variable at a time. The equalities would
forbid that, so the method of multipliers enforces them. The bias is such a multiplier, and is not
penalised.

REFERENCES:

- T. Joachims, Making large-scale SVM learning practical, in *Advances in Kernel Methods*,
  MIT Press, 1999: working sets and shrinking.
- J. Nocedal and S. J. Wright, *Numerical Optimization*, 2nd edition, Springer, 2006, section 16.2.
- C.-J. Hsieh, K.-W. Chang, C.-J. Lin, S. S. Keerthi and S. Sundararajan, A dual coordinate
  descent method for large-scale linear SVM, *ICML* 2008.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import DTypeLike

from sage_svm.io.containers import get_csr_arrays, is_sparse, to_canonical_csr
from sage_svm.kernels.compiled_loops import add_weighted_rows
from sage_svm.kernels.simd import DOUBLES_PER_VECTOR
from sage_svm.solvers.base import (
    MAX_SINGLE_BLOCK,
    SolverFailure,
    SolverInput,
    SolverResult,
    estimate_typical_squared_norm,
)
from sage_svm.solvers.compiled_smo import run_coordinate_descent, run_smo, select_working_set
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.utils.threads import limit_blas_threads
from sage_svm.utils.typing import Array

_BLOCK_SIZE = 512
_SMALL_BLOCK_SIZE = 320
_MAX_FINAL_BLOCK_SIZE = 1280
_MAX_FREE_VARIABLES = 2_000  # in a Newton step
_MAX_NEWTON_STEPS = 12  # between two checks of the whole gradient
_MAX_BLOCKING_BOUNDS = 40  # in one Newton step
_SHRINKING_INTERVAL = 4
_GRADIENT_CHECK_INTERVAL = 1500
_MAX_STALLED_CHECKS = 8
_MAX_EPOCHS = 300  # of coordinate descent
_EPOCH_OVERHEAD = 200  # an epoch over fewer variables takes as long as one over this many


def select_initial_dtype(problem: SolverInput) -> type[np.floating]:
    """Return float32, unless its rounding error times a multiplier would dominate the steps."""
    mean_magnitude = problem.qp.magnitudes.sum() / len(problem.qp)
    return np.float32 if problem.gram.float32_error * mean_magnitude < 0.01 else np.float64


def solve_by_decomposition(problem: SolverInput, budget_factor: float = 1) -> SolverResult:
    """Solve by block SMO, in a number of steps at most proportional to ``budget_factor``."""
    qp, row_count = problem.qp, problem.gram.size
    z = qp.find_feasible_point(problem.start)
    max_steps = problem.options.max_steps or int(budget_factor * (200_000 + 1000 * len(qp)))
    dtype, solver = select_initial_dtype(problem), _BlockSolver(problem, max_steps)

    checked_z, kernel_sums = np.zeros(len(qp)), np.zeros(row_count)
    gradient = qp.compute_gradient(z, kernel_sums)
    if np.count_nonzero(z):
        coefficients = qp.compute_coefficients(z, row_count)
        support = np.flatnonzero(coefficients)
        active = _ActiveVariables(qp, z, gradient, problem)
        sums = solver.compute_kernel_sums(active, support, coefficients[support], dtype)
        gradient += qp.apply_signs(sums)
    best_violation, stalled_checks = math.inf, 0
    target_violation, accumulated_terms = problem.initial_tolerance, 0.0
    while True:
        is_optimal = solver.run_iterations(z, gradient, dtype, target_violation)
        if not qp.satisfies_equalities(z):  # far larger iterates have left their rounding error
            z = qp.find_feasible_point(z)
        change, is_first_check = z - checked_z, not accumulated_terms
        accumulated_terms += problem.compute_term_bound(change)
        if not is_first_check and accumulated_terms > 8 * problem.compute_term_bound(z):
            # Incremental updates retain the rounding error of earlier points, so recompute.
            change, kernel_sums = z, np.zeros(row_count)
            accumulated_terms = problem.compute_term_bound(z)
        kernel_sums += problem.compute_kernel_sums(change)
        checked_z, gradient = z.copy(), qp.compute_gradient(z, kernel_sums)
        result = SolverResult(problem, checked_z, gradient, steps=solver.steps)
        violation, target_violation = result.violation, result.target_violation
        is_stalled = dtype == np.float64 and is_optimal and violation > 0.9 * best_violation
        stalled_checks = stalled_checks + 1 if is_stalled else 0  # rounding error is the limit
        is_exhausted = stalled_checks >= _MAX_STALLED_CHECKS or solver.steps >= max_steps
        if not violation > target_violation or is_exhausted:
            return result
        if is_optimal:
            dtype = np.float64 if violation > best_violation / 2 else dtype
            best_violation = min(best_violation, violation)


class _ActiveVariables:
    """The variables that shrinking has not removed, in contiguous arrays."""

    def __init__(
        self,
        qp: DualQP,
        z: Array,
        gradient: Array,
        problem: SolverInput,
        indices: Array | None = None,
    ) -> None:
        self.qp, self.z, self.gradient = qp, z, gradient
        self.indices = np.arange(len(qp)) if indices is None else indices
        self.rows, self.row_indices = qp.row, None
        if len(problem.rows) < len(problem.qp):
            is_used = np.bincount(qp.row) > 0
            self.rows, self.row_indices = np.flatnonzero(is_used), (np.cumsum(is_used) - 1)[qp.row]
        self.constraints = (qp.low, qp.high, qp.group, len(qp.totals))

    def get_active_mask(self, multiplier_bounds: Array) -> Array:
        """Return a mask of the variables that can be part of a violating pair."""
        qp, has_two_groups = self.qp, len(multiplier_bounds) > 1
        lower, upper = multiplier_bounds[qp.group].T if has_two_groups else multiplier_bounds[0]
        if not len(qp.totals):
            lower, upper = max(lower, -upper), min(upper, -lower)
        may_increase = (self.z < qp.high) & (-self.gradient >= upper)
        return may_increase | ((self.z > qp.low) & (-self.gradient <= lower))


class _BlockSolver:
    """The working-set iterations of one solve, and their count of SMO steps."""

    def __init__(self, problem: SolverInput, max_steps: int) -> None:
        self.problem, self.max_steps = problem, max_steps
        self.steps = self._steps_at_last_newton = 0

    def compute_kernel_sums(
        self, active: _ActiveVariables, support: Array, coefficients: Array, dtype: DTypeLike
    ) -> Array:
        """Return the kernel matrix-vector product at the active variables."""
        cache = self.problem.gram.get_cache(dtype)
        if cache:
            sums = cache.compute_sums(active.rows, support, coefficients)
        else:
            sums = self.problem.gram.compute_sums(active.rows, support, coefficients, dtype)
        return sums if active.row_indices is None else sums[active.row_indices]

    def _run_smo(
        self, Q: Array, block: Array, active: _ActiveVariables, target: float, max_steps: int
    ) -> bool:
        """Optimise over ``block``, with Hessian ``Q``; return whether it reached ``target``."""
        max_steps = min(max_steps, self.max_steps - self.steps)
        steps = run_smo(Q, block, active.z, active.gradient, *active.constraints, target, max_steps)
        if steps < 0:
            raise SolverFailure("the multipliers grew without bound")
        # Unless the user set max_steps, charge each iteration a minimum for its overhead.
        self.steps += max(steps, 1 if self.problem.options.max_steps else len(block) // 8)
        return bool(steps < max_steps)

    def _update_gradient(
        self,
        active: _ActiveVariables,
        block: Array,
        block_qp: DualQP,
        previous: Array,
        dtype: DTypeLike,
    ) -> None:
        """Update the active gradient after ``block`` has changed from its ``previous`` values."""
        step = block_qp.apply_signs(active.z[block] - previous)
        changed = np.flatnonzero(step)
        sums = self.compute_kernel_sums(active, block_qp.row[changed], step[changed], dtype)
        active.gradient += active.qp.apply_signs(sums)
        if block_qp.ridge is not None:
            active.gradient[block] += block_qp.ridge * block_qp.apply_signs(step)

    def _try_newton_step(self, active: _ActiveVariables, dtype: DTypeLike) -> None:
        """Take a Newton step if SMO has run about as long as one takes since the last."""
        elapsed_steps = self.steps - self._steps_at_last_newton - 20_000
        if elapsed_steps < 0:
            return
        qp = active.qp
        free = np.flatnonzero(qp.get_free_mask(active.z))
        if 0 < len(free) <= _MAX_FREE_VARIABLES and 10 * elapsed_steps > len(free) ** 2:
            free_qp, previous = qp.select_variables(free), active.z[free]
            Q = free_qp.build_hessian(self.problem.gram.compute_block(free_qp.row, free_qp.row))
            active.z[free] = minimize_on_face(Q, free_qp, previous, active.gradient[free])
            self._update_gradient(active, free, free_qp, previous, dtype)
            self._steps_at_last_newton = self.steps

    def _solve_final_block(self, Q: Array, active: _ActiveVariables, target: float) -> bool:
        """Optimise over all active variables, alternating SMO with Newton steps."""
        block, start, start_gradient = np.arange(len(active.z)), active.z.copy(), active.gradient

        def update_gradient() -> None:
            active.gradient = start_gradient.copy()
            add_weighted_rows(Q, block, active.z - start, active.gradient)

        for _ in range(_MAX_NEWTON_STEPS):
            if self._run_smo(Q, block, active, target, 2000 + 15 * len(block)):
                return True
            if self.steps >= self.max_steps:
                break
            self.problem.gram.pool.raise_if_cancelled()
            update_gradient()
            active.z = minimize_on_face(Q, active.qp, active.z, active.gradient)
            update_gradient()
        return False

    def run_iterations(
        self, z: Array, gradient: Array, dtype: DTypeLike, target_violation: float
    ) -> bool:
        """Improve ``z`` in place; return whether the active variables then appear optimal."""
        problem, gram = self.problem, self.problem.gram
        if len(z) <= MAX_SINGLE_BLOCK:
            size = MAX_SINGLE_BLOCK
        elif gram.is_costly or len(z) < 16 * _BLOCK_SIZE:
            size = _SMALL_BLOCK_SIZE  # computing the block is a larger part of the cost
        else:
            size = _BLOCK_SIZE
        active = _ActiveVariables(problem.qp, z.copy(), gradient.copy(), problem)
        working_set, count = np.empty(size, np.int64), 0
        multiplier_bounds, target = np.empty((max(len(problem.qp.totals), 1), 2)), 0.0

        for iteration in range(_GRADIENT_CHECK_INTERVAL):
            gram.pool.raise_if_cancelled()
            qp, state = active.qp, (active.z, active.gradient, *active.constraints)
            count = select_working_set(*state, working_set, count, multiplier_bounds, size // 2)
            violation = qp.compute_violation(multiplier_bounds)
            if iteration and (violation <= target or self.steps >= self.max_steps):
                break
            problem.report(violation)
            block = working_set[:count]
            block_qp = qp if count == len(qp) else qp.select_variables(block)
            Q = gram.compute_block(block_qp.row, block_qp.row, dtype, DOUBLES_PER_VECTOR)
            Q = block_qp.build_hessian(Q)
            if not iteration:
                target = min(0.9 * target_violation, violation / 2)
            if count == len(qp):
                violation = target if self._solve_final_block(Q, active, target) else violation
                break
            previous = active.z[block]
            self._run_smo(Q, block, active, max(target, violation / 8), 8 * count)
            self._update_gradient(active, block, block_qp, previous, dtype)
            if iteration % _SHRINKING_INTERVAL == 1:
                self._try_newton_step(active, dtype)

            if iteration % _SHRINKING_INTERVAL == _SHRINKING_INTERVAL - 1:
                is_active = active.get_active_mask(multiplier_bounds)
                is_active[block] = True
                if np.count_nonzero(is_active) < 0.9 * len(is_active):
                    z[active.indices] = active.z
                    kept = np.flatnonzero(is_active)
                    working_set[:count] = np.searchsorted(kept, block)
                    point = active.z[kept], active.gradient[kept]
                    active = _ActiveVariables(
                        qp.select_variables(kept), *point, problem, active.indices[kept]
                    )
            # Use one block for all active variables once the earlier blocks have cost as much.
            active_count = len(active.qp)
            is_affordable = active_count**2 <= iteration * size**2
            if len(working_set) < active_count <= _MAX_FINAL_BLOCK_SIZE and is_affordable:
                working_set = np.resize(working_set, active_count)
        z[active.indices] = active.z
        return bool(violation <= target)


@limit_blas_threads()
def minimize_on_face(Q: Array, qp: DualQP, z: Array, gradient: Array) -> Array:
    """Return a feasible point with a lower objective than ``z``, or ``z``. Q is the Hessian."""
    from scipy.linalg import lapack

    free = np.flatnonzero(qp.get_free_mask(z))
    if len(free) <= 2 * len(qp.totals) + 1:
        return z
    H = Q[free][:, free].astype(float)
    ridge = (1e-9 if Q.dtype == float else 1e-6) * H.trace() / len(free)
    R, failed = lapack.dpotrf((H + ridge * np.eye(len(free))).T, overwrite_a=True, clean=False)
    if failed:
        return z
    try:
        candidate = _trace_newton_path(R, qp.select_variables(free), z[free], gradient[free])
    except np.linalg.LinAlgError:
        return z
    step = candidate - z[free]
    if not step @ (gradient[free] + H @ step / 2) < 0:
        return z
    z = z.copy()
    z[free] = candidate
    return z


def _trace_newton_path(R: Array, qp: DualQP, z: Array, gradient: Array) -> Array:
    """Follow the Newton step, fixing each blocking variable. R is the Cholesky factor of H."""
    from scipy.linalg import lapack

    group_masks = [mask for mask in qp.get_group_masks() if mask.any()]
    A = np.array(group_masks, float).reshape(-1, len(z))
    solutions = lapack.dpotrs(R, np.vstack([-gradient, A]).T)[0].T
    unconstrained, B = solutions[0], solutions[1:]
    is_free = np.ones(len(z), bool)
    for _ in range(_MAX_BLOCKING_BOUNDS):
        step = (unconstrained - np.linalg.solve(A @ B.T, A @ unconstrained) @ B) * is_free
        for mask in group_masks:  # rounding error must not change the totals
            step[mask & is_free] -= step[mask & is_free].mean()
        bounds = np.where(step > 0, qp.high, qp.low)
        ratios = np.divide(bounds - z, step, out=np.full(len(z), np.inf), where=step != 0)
        blocking = ratios.argmin()
        z = (z + min(ratios[blocking], 1) * step).clip(qp.low, qp.high)
        if not ratios[blocking] < 1:
            break
        z[blocking], is_free[blocking] = bounds[blocking], False
        if any(np.count_nonzero(mask & is_free) < 2 for mask in group_masks):
            break
        unconstrained = unconstrained - ratios[blocking] * step
        column = (np.arange(len(z)) == blocking).astype(float)
        A, B = np.vstack([A, column]), np.vstack([B, lapack.dpotrs(R, column)[0]])
    return z


def solve_by_coordinate_descent(problem: SolverInput) -> SolverResult:
    """Solve by dual coordinate descent. Ill-conditioned rows may exhaust the epoch limit."""
    if not problem.is_linear:
        raise ValueError("solver='coordinate' needs a linear kernel")
    qp, gram, size = problem.qp, problem.gram, len(problem.qp)
    X = gram.X if is_sparse(gram.X) else to_canonical_csr(gram.X)
    csr = get_csr_arrays(X)
    ridge = np.zeros(size) if qp.ridge is None else qp.ridge
    signs, squared_norms = qp.apply_signs(np.ones(size)), gram.diagonal[qp.row]
    variable_data = np.column_stack([qp.linear, qp.low, qp.high, ridge, signs, squared_norms])
    z = np.zeros(size) if problem.start is None else np.clip(problem.start, qp.low, qp.high)
    w = problem.compute_weights(z) if z.any() else np.zeros(X.shape[1])
    group_count = len(qp.totals)
    penalty = 0.1 * estimate_typical_squared_norm(squared_norms) if group_count else 0.0
    equality_multipliers, residuals, partials = np.zeros(2), np.zeros(2), np.zeros(size)
    residuals[:group_count] = np.bincount(qp.group, z, 2)[:group_count] - qp.totals
    state = qp.group, equality_multipliers, penalty, z, w, residuals, partials  # updated in place
    generator, active = np.random.default_rng(0), np.arange(size)
    target, update_count = problem.initial_tolerance / 2, 0

    def build_result() -> SolverResult:
        feasible_z = qp.find_feasible_point(z)
        result = SolverResult(problem, feasible_z, problem.compute_gradient(feasible_z))
        result.steps = update_count  # set afterwards, so that it does not tighten the tolerance
        return result

    # A solver that the user selected has no double-precision fallback, so it runs longer.
    max_epochs = _MAX_EPOCHS if problem.options.solver == "auto" else 30 * _MAX_EPOCHS
    while update_count < max_epochs * size:
        gram.pool.raise_if_cancelled()
        order, violation = generator.permutation(active), 0.0
        for start in range(0, len(order), 2**17):
            chunk = order[start : start + 2**17]
            chunk_violation = run_coordinate_descent(*csr, chunk, qp.row, variable_data, *state)
            violation = max(violation, chunk_violation)
        equality_multipliers += penalty * residuals
        update_count += max(len(active), 1 + size // 20, min(size, _EPOCH_OVERHEAD))
        max_residual = float(np.abs(residuals[:group_count]).max(initial=0))
        violation = max(violation, max_residual * 10 * penalty)
        problem.report(violation)
        if violation > target:
            may_increase = (z[active] < qp.high[active]) & (partials[active] < violation)
            may_decrease = (z[active] > qp.low[active]) & (partials[active] > -violation)
            active = active[may_increase | may_decrease]
            continue
        result = build_result()
        if not result.violation > result.target_violation:
            return result
        target = min(target, result.target_violation / 2) * 0.8
        reduced_costs = qp.add_equality_terms(result.gradient, equality_multipliers[:group_count])
        may_increase = (z < qp.high) & (reduced_costs < result.violation)
        may_decrease = (z > qp.low) & (reduced_costs > -result.violation)
        active = np.flatnonzero(may_increase | may_decrease)
    return build_result()
