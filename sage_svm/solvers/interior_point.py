"""
cvxopt's interior-point method, with a KKT solver that exploits the structure of the dual QP.

ALGORITHM:

The only inequalities are bounds, so each Newton system is the Hessian plus a diagonal, bordered by
the equalities. If the Hessian has low rank, the Woodbury identity reduces the system to one of
that dimension. Proximal Newton steps then set the multipliers exactly to their bounds.

REFERENCES:

- S. Fine and K. Scheinberg, Efficient SVM training using low-rank kernel representations,
  *Journal of Machine Learning Research* 2 (2001).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from sage_svm.solvers.base import SolverFailure, SolverInput, SolverResult
from sage_svm.solvers.newton import (
    DesignMatrix,
    estimate_gradient_scale,
    estimate_multiplier_scales,
    run_proximal_steps,
)
from sage_svm.utils.typing import Array

if TYPE_CHECKING:
    from cvxopt import matrix as Vector

type KKTSolve = Callable[[Array, Array], tuple[Array, Array]]


def solve_by_interior_point(problem: SolverInput) -> SolverResult:
    """Solve approximately with cvxopt, and polish the result with proximal Newton steps."""
    design = DesignMatrix.from_input(problem)
    z_scales = estimate_multiplier_scales(problem, design, 1e6)
    gradient_scale = estimate_gradient_scale(problem, design)
    z, equality_multipliers, iterations = _run_cvxopt(problem, design, z_scales, gradient_scale)
    v = np.concatenate([design.multiply_transpose(z)[: design.rank], equality_multipliers])
    if not problem.linear_scale:
        w = v[: design.rank]
        rho_estimate = (w * w).sum() / np.abs(z).sum()
        gradient_scale = float(np.clip(rho_estimate, 1e-9 * gradient_scale, gradient_scale))
    sigma = np.minimum(z_scales, 10 * np.abs(z).max() or z_scales) * 1e3 / gradient_scale
    result = run_proximal_steps(problem, design, z, v, sigma, polish=True)
    result.steps = iterations
    return result


def _as_array(x: Vector) -> Array:
    """Return a flat NumPy view of a cvxopt vector."""
    return np.asarray(x).reshape(-1)


def _update_vector(y: Vector, product: Array, alpha: float, beta: float) -> None:
    """Set ``y = alpha * product + beta * y``."""
    _as_array(y)[:] = alpha * product + beta * _as_array(y) if beta else alpha * product


def _run_cvxopt(
    problem: SolverInput, design: DesignMatrix, z_scales: Array, gradient_scale: float
) -> tuple[Array, Array, int]:
    """
    Return an approximate optimum, its equality multipliers and the number of iterations.

    cvxopt's variables and gradient are scaled to order 1. Bounds beyond ``z_scales`` are clipped,
    and the polishing steps restore them. With ``verbose`` the objective keeps the user's units
    instead, so that the log shows the values of the dual.
    """
    from cvxopt import matrix, solvers

    qp, size = problem.qp, len(problem.qp)
    ridge = np.zeros(size) if qp.ridge is None else qp.ridge
    z_scale = float(z_scales.mean())
    radius = z_scales * (1 if qp.ridge is None else 100 * gradient_scale)
    if qp.totals.any():  # clipping must keep the equalities feasible
        radius = np.where(np.isinf(qp.high - qp.low), radius + 2 * np.abs(qp.totals).sum(), np.inf)
    low, high = np.maximum(qp.low, -radius), np.minimum(qp.high, radius)
    abstol = 1e-9 if problem.linear_scale else 1e-14  # with nu, the optimum may be tiny
    base_multiplier, verbose = 0.0, problem.options.verbose
    if verbose:
        abstol = abstol * z_scale * gradient_scale * qp.scale
        base_multiplier = problem.base_multiplier
        gradient_scale = 1 / (z_scale * qp.scale)
    is_low_rank = 3 * design.rank < size
    factorize = _build_woodbury_solver(design) if is_low_rank else _build_cholesky_solver(design)

    def apply_hessian(x: Vector, y: Vector, alpha: float = 1.0, beta: float = 0.0) -> None:
        product = design.features @ (design.features.T @ _as_array(x)) + ridge * _as_array(x)
        _update_vector(y, product, alpha * z_scale / gradient_scale, beta)

    def apply_inequalities(
        x: Vector, y: Vector, alpha: float = 1.0, beta: float = 0.0, trans: str = "N"
    ) -> None:
        u = _as_array(x)
        product = np.concatenate([-u, u]) if trans == "N" else u[size:] - u[:size]
        _update_vector(y, product, alpha, beta)

    def factorize_kkt(W: dict[str, Vector]) -> Callable[[Vector, Vector, Vector], None]:
        problem.report(np.inf)  # cvxopt does not expose its residuals
        problem.gram.pool.raise_if_cancelled()
        inverse_scaling = _as_array(W["di"]).copy()
        barrier = inverse_scaling**2
        ratio = gradient_scale / z_scale
        solve_reduced = factorize(ridge + (barrier[:size] + barrier[size:]) * ratio)

        def solve_kkt(x: Vector, y: Vector, s: Vector) -> None:
            weighted = barrier * _as_array(s)
            rhs = (_as_array(x) + weighted[size:] - weighted[:size]) * ratio
            u, multipliers = solve_reduced(rhs, _as_array(y))
            _as_array(x)[:], _as_array(y)[:] = u, multipliers * (z_scale / gradient_scale)
            _as_array(s)[:] = inverse_scaling * (np.concatenate([-u, u]) - _as_array(s))

        return solve_kkt

    if design.group_count:
        A, b = matrix(np.array(qp.get_group_masks(), float)), matrix(qp.totals / z_scale)
    else:
        A, b = matrix(0.0, (0, size)), matrix(0.0, (0, 1))
    h = matrix(np.concatenate([-low, high]) / z_scale)
    q = matrix((qp.linear - base_multiplier) / gradient_scale)
    options = {"show_progress": verbose, "maxiters": 60, "reltol": 1e-6, "abstol": abstol}
    try:
        program = (apply_hessian, q, apply_inequalities, h, None, A, b)
        result = solvers.coneqp(*program, kktsolver=factorize_kkt, options=options)
    except (ArithmeticError, ValueError) as error:
        raise SolverFailure(f"its KKT system could not be solved ({error})") from None
    z = _as_array(result["x"]) * z_scale
    equality_multipliers = _as_array(result["y"]) * gradient_scale - base_multiplier
    if not (np.isfinite(z).all() and np.isfinite(equality_multipliers).all()):
        raise SolverFailure("its iterates overflowed")
    return np.clip(z, qp.low, qp.high), equality_multipliers, int(result["iterations"])


def _build_woodbury_solver(design: DesignMatrix) -> Callable[[Array], KKTSolve]:
    """Return a KKT factorisation whose dimension is the number of features."""
    variables, rank = np.arange(len(design.group)), design.rank
    identity = (np.arange(rank + design.group_count) < rank).astype(float)

    def factorize_kkt(diagonal: Array) -> KKTSolve:
        solve = design.factorize_system(variables, 1 / diagonal, identity)

        def solve_kkt(rhs: Array, totals: Array) -> tuple[Array, Array]:
            padded_totals = np.concatenate([np.zeros(rank), totals])
            v = solve(design.multiply_transpose(rhs / diagonal) - padded_totals)
            return (rhs - design.multiply_vector(v)) / diagonal, v[rank:]

        return solve_kkt

    return factorize_kkt


def _build_cholesky_solver(design: DesignMatrix) -> Callable[[Array], KKTSolve]:
    """Return a KKT factorisation whose dimension is the number of variables."""
    from scipy.linalg import lapack

    rows = design.get_dense_rows(np.arange(len(design.group)))
    features, E = rows[:, : design.rank], rows[:, design.rank :]
    Q = features @ features.T

    def factorize_kkt(diagonal: Array) -> KKTSolve:
        regularised = Q.copy()
        regularised.flat[:: len(Q) + 1] += diagonal + 1e-14 * Q.diagonal()
        R, failed = lapack.dpotrf(regularised.T, overwrite_a=True, clean=False)
        if failed:
            raise ArithmeticError("singular matrix")
        solved_border = lapack.dpotrs(R, E)[0] if design.group_count else E
        schur_inverse = np.linalg.pinv(E.T @ solved_border)

        def solve_kkt(rhs: Array, totals: Array) -> tuple[Array, Array]:
            u = lapack.dpotrs(R, rhs)[0]
            multipliers = schur_inverse @ (E.T @ u - totals)
            return u - solved_border @ multipliers, multipliers

        return solve_kkt

    return factorize_kkt
