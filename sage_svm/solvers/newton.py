r"""
The proximal point method on explicit features, with each step solved by Newton's method.

ALGORITHM:

Adding `\|z - z_0\|^2 / 2\sigma` to the dual QP makes z a clipped affine function of the primal
unknowns `v = (w, \lambda)`, which then minimise a convex piecewise quadratic. A Newton step costs
one Cholesky factorisation of the dimension of v, and clipping sets the multipliers exactly to their
bounds. As `\sigma` grows, the method converges in a few iterations, whatever the rank. It is the
first solver for linear data with many more rows than features, and it polishes cvxopt's result.

REFERENCES:

- R. T. Rockafellar, Augmented Lagrangians and applications of the proximal point algorithm in
  convex programming, *Mathematics of Operations Research* 1 (1976).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from sage_svm import limits
from sage_svm.io.containers import compute_squared_norms, get_csr_arrays, is_sparse, to_dense
from sage_svm.solvers.base import (
    EPSILON,
    SUMMATION_ERROR,
    SolverDivergence,
    SolverFailure,
    SolverInput,
    SolverResult,
    estimate_typical_squared_norm,
)
from sage_svm.solvers.dual_qp import DualQP
from sage_svm.utils.typing import Array, Matrix

_SIGMA_GROWTH = 8
_MAX_PROXIMAL_STEPS = 70
_MAX_NEWTON_STEPS = 60
_MAX_UNSOLVED_STEPS = 6  # consecutive proximal steps in which Newton's method does not converge
_OUTLIER_RATIO = 1e4  # of an outlier's squared norm to the typical one
_MAX_FACTOR_ENTRIES = 40_000_000
_MAX_FACTOR_RANK = 1_500
_CHUNK_ENTRIES = 2**18
_MIN_UPDATE_COST = 2**18  # multiplications in a normal matrix from which updating it is faster
_MIN_SUBSPACE_FEATURES = 400  # from which solving in the span of the free variables is faster


class DesignMatrix:
    """
    The matrix B with one row per variable: its signed features, then its group's indicator.

    With v the concatenation of w and the equality multipliers, ``B @ v`` is the nonconstant part
    of the Lagrangian's gradient.
    """

    def __init__(self, features: Matrix, qp: DualQP) -> None:
        self.features, self.qp, self.group = features, qp, qp.group
        self.rank, self.group_count = features.shape[1], len(qp.totals)
        self._normal_cache: tuple[Array, Array, Array] | None = None

    @classmethod
    def from_input(cls, problem: SolverInput) -> DesignMatrix:
        """Use the rows themselves as features, or else a Cholesky factor of the Gram matrix."""
        qp = problem.qp
        if problem.has_explicit_features:
            features = problem.gram.get_feature_rows(qp.row)
        else:
            features = _factorize_gram(problem)
        if qp.sign is not None:
            signs = qp.sign[:, None]
            features = features.multiply(signs).tocsr() if is_sparse(features) else features * signs
        return cls(features, qp)

    def select_variables(self, variables: Array, qp: DualQP) -> DesignMatrix:
        """Return the design matrix of ``qp``, which is the restriction to ``variables``."""
        A = self.features
        return DesignMatrix(A[variables] if is_sparse(A) else A.take(variables, axis=0), qp)

    def multiply_vector(self, v: Array) -> Array:
        """Return ``B @ v``."""
        product = self.features @ v[: self.rank]
        if self.group_count:
            product += v[-1] if self.group_count == 1 else v[self.rank :][self.group]
        return product

    def multiply_transpose(self, z: Array) -> Array:
        """Return ``B.T @ z``."""
        group_count = self.group_count
        totals = [z.sum()] if group_count == 1 else np.bincount(self.group, z, 2)[:group_count]
        return np.concatenate([self._transpose @ z, totals])

    def get_dense_rows(self, variables: Array) -> Array:
        """Return the rows of B for ``variables``, as a dense array."""
        rows = np.empty((len(variables), self.rank + self.group_count))
        rows[:, : self.rank] = to_dense(self.features[variables])
        rows[:, self.rank :] = self.group[variables, None] == np.arange(self.group_count)
        return rows

    @cached_property
    def squared_row_norms(self) -> Array:
        """Return the squared norm of each variable's features."""
        return compute_squared_norms(self.features)

    @cached_property
    def typical_squared_norm(self) -> float:
        """Return the squared norm of a typical variable's features."""
        return estimate_typical_squared_norm(self.squared_row_norms)

    @cached_property
    def _transpose(self) -> Matrix:
        return self.features.T

    @cached_property
    def _csr(self) -> tuple[Array, Array, Array]:
        return get_csr_arrays(self.features)

    def _split_into_chunks(self, variables: Array) -> list[slice]:
        """Return slices of ``variables`` whose rows fit in the processor's cache."""
        size = max(4 * self.rank, _CHUNK_ENTRIES // (self.rank + 1))
        return [slice(start, start + size) for start in range(0, len(variables), size)]

    def _compute_normal_matrix(self, variables: Array, weights: Array) -> Array:
        """Return ``B.T @ diag(weights) @ B`` on ``variables``; only the lower triangle is valid."""
        rank = self.rank
        normal = np.zeros((rank + self.group_count,) * 2)
        if is_sparse(self.features):
            from sage_svm.solvers.compiled_smo import add_outer_products

            add_outer_products(*self._csr, variables, weights, normal)
            for group in range(self.group_count):
                column = np.zeros(len(self.group))
                column[variables] = weights * (self.group[variables] == group)
                normal[rank + group] = self.multiply_transpose(column)
            return normal
        roots = np.sqrt(weights)
        for chunk in self._split_into_chunks(variables):
            rows = self.features.take(variables[chunk], axis=0)
            rows *= roots[chunk, None]
            normal[:rank, :rank] += rows.T @ rows
            for group in range(self.group_count):
                column = roots[chunk] * (self.group[variables[chunk]] == group)
                normal[rank + group, :rank] += column @ rows
                normal[rank + group, rank + group] += column @ column
        return normal

    def _update_normal_matrix(self, variables: Array, weights: Array) -> Array:
        """
        Return the normal matrix, by updating the previous one if few weights have changed.

        It is recomputed if the downdate causes cancellation on its diagonal.
        """
        if len(variables) * self.rank**2 < _MIN_UPDATE_COST:
            return self._compute_normal_matrix(variables, weights)
        current = np.zeros(len(self.group))
        current[variables] = weights
        if self._normal_cache:
            previous, normal, max_diagonal = self._normal_cache
            added, removed = np.flatnonzero(current > previous), np.flatnonzero(current < previous)
            if len(added) + len(removed) < 0.7 * len(variables):
                normal += self._compute_normal_matrix(added, current[added] - previous[added])
                max_diagonal = np.maximum(max_diagonal, normal.diagonal())
                normal -= self._compute_normal_matrix(removed, previous[removed] - current[removed])
                if (16 * normal.diagonal() >= max_diagonal).all():
                    self._normal_cache = current, normal, max_diagonal
                    return normal.copy()
        normal = self._compute_normal_matrix(variables, weights)
        self._normal_cache = current, normal, normal.diagonal().copy()
        return normal.copy()

    def factorize_system(
        self, variables: Array, weights: Array, diagonal: Array
    ) -> Callable[[Array], Array]:
        """Factorise ``diag(diagonal) + B.T @ diag(weights) @ B``, and return its solve function."""
        from scipy.linalg import lapack

        is_wide = self.rank > _MIN_SUBSPACE_FEATURES and 0 < 2 * len(variables) < self.rank
        if is_wide and not is_sparse(self.features):
            return self._factorize_in_subspace(variables, weights, diagonal)
        R = self._compute_factor(variables, weights, diagonal)
        return lambda rhs: lapack.dpotrs(R, rhs)[0]

    def _compute_factor(self, variables: Array, weights: Array, diagonal: Array) -> Array:
        """Return an upper triangular R with ``R.T @ R`` the matrix of :meth:`factorize_system`."""
        from scipy.linalg import lapack

        matrix = self._update_normal_matrix(variables, weights)
        matrix.flat[:: len(matrix) + 1] += diagonal
        R, failed = lapack.dpotrf(matrix.T)
        if failed or not (R.diagonal() ** 2 > 1e-11 * matrix.diagonal()).all():
            R = np.diag(np.sqrt(diagonal))  # QR keeps the small singular values that B.T @ B lost
            for chunk in self._split_into_chunks(variables):
                rows = self.get_dense_rows(variables[chunk]) * np.sqrt(weights[chunk, None])
                R = np.linalg.qr(np.vstack([rows, R]), mode="r")
        return R

    def invert_factor(self, variables: Array, weights: Array, diagonal: Array) -> Array | None:
        """Return U with ``U @ U.T`` the inverse of that matrix, or ``None`` if it is singular."""
        from scipy.linalg import lapack

        inverse, is_singular = lapack.dtrtri(self._compute_factor(variables, weights, diagonal))
        return None if is_singular else inverse

    def compute_term_magnitudes(self, z: Array) -> Array:
        """Return ``abs(B).T @ abs(z)``."""
        magnitudes, support = np.zeros(self.rank + self.group_count), np.flatnonzero(z)
        for chunk in (support[start : start + 2**16] for start in range(0, len(support), 2**16)):
            absolute = DesignMatrix(abs(self.features[chunk]), self.qp.select_variables(chunk))
            magnitudes += absolute.multiply_transpose(np.abs(z[chunk]))
        return magnitudes

    def estimate_value_errors(self, z: Array, w: Array, max_errors: Array) -> Array:
        r"""
        Estimate how far rounding has moved the function at each row, if within ``max_errors``.

        ALGORITHM:

        The point is the optimum of a primal with the additional term `r \cdot v`, where
        `r = B^T z - (w, t)` is known column by column, to within its rounding error. A free
        variable at distance `m_k` from its bounds gives its loss a curvature of at least
        `\theta_k = \min(m_k / e_k, 1 / \text{ridge}_k)` while the function moves by at most `e_k`
        at its row. With `H = I_w + B^T \Theta B`, strong convexity bounds the change at row i by
        `\|b_i\|_{H^{-1}} \|r\|_{H^{-1}}`. The bound does not depend on the scale of a column that
        the free rows determine.
        """
        qp = self.qp
        residuals = np.abs(self.multiply_transpose(z) - np.concatenate([w, qp.totals]))
        residuals += SUMMATION_ERROR * self.compute_term_magnitudes(z)
        rows, errors = np.arange(len(max_errors)), np.full(len(max_errors), np.inf)
        distances = np.minimum(z - qp.low, qp.high - z)
        curvatures = distances / np.resize(max_errors, len(z))
        if qp.ridge is not None:
            curvatures = np.minimum(curvatures, 1 / qp.ridge)
        free = np.flatnonzero(np.isfinite(curvatures) & (curvatures > 0))
        identity = (np.arange(len(residuals)) < self.rank).astype(float)
        if (inverse := self.invert_factor(free, curvatures[free], identity)) is None:
            return errors
        for chunk in self._split_into_chunks(rows):
            errors[chunk] = np.linalg.norm(self.get_dense_rows(rows[chunk]) @ inverse, axis=1)
        return errors * (residuals @ np.linalg.norm(inverse, axis=1))

    def _factorize_in_subspace(
        self, variables: Array, weights: Array, diagonal: Array
    ) -> Callable[[Array], Array]:
        """
        Rotate the features so that those of ``variables`` span the leading coordinates.

        ``diagonal`` is 1 on every feature, so the system is the identity on the other coordinates.
        """
        from scipy.linalg import lapack

        size = len(variables)
        reflectors, factors, _ = lapack.dgeqrt(min(size, 32), self.features[variables].T)
        rotated = DesignMatrix(np.triu(reflectors[:size]).T, self.qp.select_variables(variables))
        solve = rotated.factorize_system(np.arange(size), weights, diagonal[self.rank - size :])

        def solve_full_system(rhs: Array) -> Array:
            w = lapack.dgemqrt(reflectors, factors, rhs[: self.rank, None], trans="T")[0]
            solution = solve(np.concatenate([w[:size, 0], rhs[self.rank :]]))
            w[:size, 0] = solution[:size]
            w = lapack.dgemqrt(reflectors, factors, w)[0]
            return np.concatenate([w[:, 0], solution[size:]])

        return solve_full_system


def _factorize_gram(problem: SolverInput) -> Array:
    """Return a factor of the Gram matrix, with one row per variable."""
    qp, rows = problem.qp, problem.rows
    max_rank = len(rows)
    if len(qp) > limits.CVXOPT_KERNEL.most:
        max_rank = min(_MAX_FACTOR_RANK, _MAX_FACTOR_ENTRIES // len(qp))
    factor = problem.gram.factor_low_rank(rows, max_rank)
    if factor is None:
        limits.CVXOPT_KERNEL.check(len(qp))
        raise SolverFailure("the Gram matrix could not be factored")
    if not factor.shape[1]:
        factor = np.zeros((len(rows), 1))
    return np.ascontiguousarray(factor[np.searchsorted(rows, qp.row)])


def estimate_multiplier_scales(problem: SolverInput, design: DesignMatrix, limit: float) -> Array:
    """Return each multiplier's likely magnitude: its bound, or ``limit`` over the kernel scale."""
    qp = problem.qp
    max_scale = limit * estimate_gradient_scale(problem, design) / design.typical_squared_norm
    if np.isinf(qp.magnitudes).any():
        if qp.totals.any() and not qp.can_be_unbounded():
            max_scale = min(max_scale, np.abs(qp.totals).sum())
        return np.minimum(qp.magnitudes, max_scale)
    return qp.magnitudes * min(1.0, max_scale / qp.magnitudes.mean())


def estimate_gradient_scale(problem: SolverInput, design: DesignMatrix) -> float:
    """Return the likely magnitude of the gradient."""
    if problem.linear_scale:
        return problem.linear_scale
    qp = problem.qp
    return design.typical_squared_norm * np.abs(qp.totals).sum() / math.sqrt(len(qp)) or 1.0


def solve_by_proximal_newton(problem: SolverInput) -> SolverResult:
    """Solve by proximal steps from ``problem.start``, or from 0."""
    design, qp = DesignMatrix.from_input(problem), problem.qp
    z = np.zeros(len(qp)) if problem.start is None else np.clip(problem.start, qp.low, qp.high)
    v = design.multiply_transpose(z * 0)
    scales = estimate_multiplier_scales(problem, design, 100)
    sigma = scales / estimate_gradient_scale(problem, design)
    if qp.ridge is not None and (sigma * qp.ridge > 0.1).all():
        sigma = sigma * 1e8  # the ridge replaces the proximal term, so one step suffices
    return run_proximal_steps(problem, design, z, v, sigma)


def run_proximal_steps(
    problem: SolverInput,
    design: DesignMatrix,
    z: Array,
    v: Array,
    sigma: Array,
    polish: bool = False,
) -> SolverResult:
    """
    Return the best point, with w only if that is consistent with its multipliers.

    With ``polish``, continue past the tolerance until rounding error stops the progress.
    """
    qp, rank = problem.qp, design.rank
    norms, typical_norm = design.squared_row_norms, design.typical_squared_norm
    steps, violation, has_decreased, unsolved_count = 0, math.inf, False, 0
    best: SolverResult | None = None
    build_result = partial(SolverResult, problem, estimate_errors=design.estimate_value_errors)
    can_diverge = qp.can_be_unbounded()
    outliers = np.flatnonzero(norms > _OUTLIER_RATIO * typical_norm)
    sigma = sigma.copy()
    sigma[outliers] *= _OUTLIER_RATIO * typical_norm / norms[outliers]  # like their multipliers
    reduced_costs = design.multiply_vector(v) + qp.linear
    for _ in range(_MAX_PROXIMAL_STEPS):
        threshold = 4 * violation if has_decreased else math.inf
        may_increase = (z < qp.high) & (reduced_costs < threshold)
        active = np.flatnonzero(may_increase | ((z > qp.low) & (reduced_costs > -threshold)))
        previous_point, z = (z, v, reduced_costs), z.copy()
        if 0 < len(active) < 0.6 * len(qp):
            inactive_z = z.copy()
            inactive_z[active] = 0
            active_design = design.select_variables(active, qp.select_variables(active))
            fixed_sums = design.multiply_transpose(inactive_z)
        else:
            active, active_design, fixed_sums = np.arange(len(qp)), design, np.zeros(len(v))
        allow_inexact = not polish and violation > 30 * problem.initial_tolerance
        state = z[active], v, sigma[active], reduced_costs[active]
        z[active], v, is_solved, newton_steps = _solve_proximal_step(
            problem, active_design, fixed_sums, *state, allow_inexact
        )
        steps += newton_steps

        reduced_costs = design.multiply_vector(v) + qp.linear
        gradient = qp.compute_gradient(z, np.zeros(problem.gram.size)) + design.features @ v[:rank]
        w = v[:rank] if problem.has_explicit_features else None
        result = build_result(z, gradient, w)
        if len(active) < len(qp) and result.violation > 100 * violation:
            # Shrinking fixed variables that the step needed, so repeat it with all of them.
            (z, v, reduced_costs), has_decreased, is_solved = previous_point, False, False
            continue
        previous_violation, violation = violation, result.violation
        if not np.isfinite(violation):
            break
        if can_diverge and (np.abs(z).sum() * typical_norm > 1e22 or not norms.any()):
            raise SolverDivergence(
                "the multipliers grew without bound: there may be no hard margin or tube"
            )
        has_decreased = violation < previous_violation < math.inf or has_decreased
        problem.report(violation)
        unsolved_count = 0 if is_solved else unsolved_count + 1
        if (best and not violation < best.violation / 4) or unsolved_count == _MAX_UNSOLVED_STEPS:
            break
        if is_solved and violation <= result.target_violation:
            snapped = _snap_if_consistent(design, z, v, result.value_tolerance)
            if snapped is not None:
                is_unchanged = np.array_equal(snapped, z)
                best = result if is_unchanged else build_result(snapped, gradient, w)
                if not polish:
                    break
        elif is_solved:
            sigma = sigma * _SIGMA_GROWTH
    if best is None:
        if not np.isfinite(z).all():
            raise SolverFailure("its iterates overflowed")
        if is_solved and _snap_if_consistent(design, z, v, problem.initial_tolerance) is not None:
            best = result
        else:
            z = qp.find_feasible_point(z)
    if best is None or best.weights is None:
        # The features may be only a factor of the Gram matrix, so check against the kernel itself.
        z = z if best is None else best.z
        best = SolverResult(problem, z, problem.compute_gradient(z))
    best.steps = steps
    return best


def _estimate_significant_multiplier(qp: DualQP, max_squared_norm: float) -> float:
    """Return the magnitude of a significant multiplier, for points where all are near 0."""
    curvature = max_squared_norm if qp.ridge is None else max_squared_norm + qp.ridge.max()
    return float(min(np.abs(qp.linear).max() / curvature, (qp.high - qp.low).min()))


def _snap_if_consistent(design: DesignMatrix, z: Array, v: Array, tol: float) -> Array | None:
    """
    Return ``z`` with each multiplier that is within rounding error of a bound set to it.

    Return None unless ``z`` gives the w in ``v`` and satisfies the equalities, to rounding error.
    """
    qp, rank = design.qp, design.rank
    expected = np.concatenate([v[:rank], qp.totals])
    magnitudes = np.abs(expected) + design.compute_term_magnitudes(z)
    max_norm = np.sqrt(design.squared_row_norms).max() or 1.0
    z_error = 64 * EPSILON * (np.abs(z).sum() + _estimate_significant_multiplier(qp, max_norm**2))
    errors = 64 * EPSILON * magnitudes
    errors[:rank] += min(z_error * max_norm, 1e-3 * tol / max_norm)  # too small to move a margin
    errors[rank:] += z_error
    if (np.abs(design.multiply_transpose(z) - expected) > 16 * errors).any():
        return None
    nearest_bounds = np.where(z - qp.low < qp.high - z, qp.low, qp.high)
    distances = np.abs(z - nearest_bounds)
    close = np.flatnonzero((distances > 0) & (distances <= z_error))
    changes = np.abs(design.get_dense_rows(close)) * distances[close, None]
    close = close[(changes <= errors).all(axis=1)]
    z = z.copy()
    z[close] = nearest_bounds[close]
    return z


def _solve_proximal_step(
    problem: SolverInput,
    design: DesignMatrix,
    fixed_sums: Array,
    z0: Array,
    v: Array,
    sigma: Array,
    reduced_costs: Array,
    allow_inexact: bool,
) -> tuple[Array, Array, bool, int]:
    """
    Take one proximal step from ``z0`` on the variables of ``design``; others add ``fixed_sums``.

    Return z, v, whether Newton's method converged (approximately if ``allow_inexact``), and its
    step count.
    """
    qp, rank = design.qp, design.rank
    constant = np.concatenate([np.zeros(rank), qp.totals]) - fixed_sums
    is_weight, total_errors = np.arange(len(v)) < rank, 8 * EPSILON * np.abs(constant[rank:])
    theta = sigma
    if qp.ridge is not None:
        theta = sigma / (1 + sigma * qp.ridge)
        reduced_costs = reduced_costs + qp.ridge * z0
    unclipped = z0 - theta * reduced_costs
    z = qp.clip_to_bounds(unclipped)
    for step in range(1, _MAX_NEWTON_STEPS + 1):
        problem.gram.pool.raise_if_cancelled()
        problem.report(math.inf)
        is_free = z == unclipped
        free = np.flatnonzero(is_free)
        gradient = v * is_weight + constant - design.multiply_transpose(z)
        diagonal = is_weight.astype(float)
        free_counts = np.bincount(qp.group[free], minlength=2)[: design.group_count]
        for g in np.flatnonzero(free_counts == 0):
            diagonal[rank + g] = theta.mean()
            if abs(gradient[rank + g]) <= total_errors[g] + 8 * EPSILON * np.abs(z).sum():
                gradient[rank + g] = 0
        direction = -design.factorize_system(free, theta[free], diagonal)(gradient)
        slope = float(direction @ gradient)
        if not slope < 0:
            return z, v, slope == 0, step
        if allow_inexact and -slope < 0.02 * float((z - z0) ** 2 @ (1 / sigma)):
            return z, v, True, step
        cost_change = design.multiply_vector(direction)
        change = -theta * cost_change
        curvature = float(direction[:rank] @ direction[:rank])
        length = _find_step_length(qp, unclipped, z, change, cost_change, slope, curvature)
        unclipped, v = unclipped + length * change, v + length * direction
        z = qp.clip_to_bounds(unclipped)
        # A full step that keeps the free set is exact; a long one is refined by another.
        max_change, max_z = np.abs(change[free]).max(initial=0), np.abs(z).max()
        is_short_full_step = length == 1 and max_change <= 1e-4 * max_z
        is_exact = is_short_full_step and ((z == unclipped) == is_free).all()
        if is_exact or (len(free) and max_change <= 4 * EPSILON * max_z):
            return z, v, True, step
    return z, v, False, _MAX_NEWTON_STEPS


def _find_step_length(
    qp: DualQP,
    unclipped: Array,
    z: Array,
    change: Array,
    cost_change: Array,
    initial_slope: float,
    curvature: float,
) -> float:
    """Find the root of the directional derivative, which is increasing and piecewise linear."""
    low, high = qp.low, qp.high
    left, right, length = 0.0, math.inf, 1.0
    for _ in range(60):
        candidate = unclipped + length * change
        clipped = np.minimum(np.maximum(candidate, low), high)
        slope = initial_slope + length * curvature - cost_change @ (clipped - z)
        if abs(slope) <= -0.01 * initial_slope:
            break
        second_derivative = curvature - cost_change @ (change * (clipped == candidate))
        if slope < 0:
            left = length
        else:
            if right == math.inf:  # only these variables change within the bracket
                moving = np.flatnonzero(clipped != z)
                unclipped, z, change, cost_change, low, high = (
                    array[moving] for array in (unclipped, z, change, cost_change, low, high)
                )
            right = length
        guess = length - slope / second_derivative if second_derivative > 0 else math.inf
        if not left < guess < min(right, 16 * length):
            guess = 16 * length if right == math.inf else max((left * right) ** 0.5, right / 16)
        length = guess
    return length
