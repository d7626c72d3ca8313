"""Selection of the double-precision solvers for a dual QP, and the fallback between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from sage_svm import limits
from sage_svm.errors import SizeLimitError
from sage_svm.io.containers import is_sparse
from sage_svm.kernels.monomials import MonomialMap
from sage_svm.solvers.base import (
    MAX_CHEAP_PIVOTING,
    MAX_SINGLE_BLOCK,
    SolverDivergence,
    SolverFailure,
    SolverInput,
    SolverResult,
)
from sage_svm.solvers.conjugate_gradient import has_smooth_primal, solve_by_conjugate_gradient
from sage_svm.solvers.feature_space import (
    find_monomial_map,
    find_zero_function,
    solve_in_feature_space,
)
from sage_svm.solvers.interior_point import solve_by_interior_point
from sage_svm.solvers.newton import solve_by_proximal_newton
from sage_svm.utils.typing import Array

_MAX_NEWTON_FEATURES = 1_000  # up to which a Cholesky factorisation per step is cheap
_MAX_FAST_SMO_CONDITION = 3e3
_MAX_FAST_CVXOPT_VARIABLES = 1_500  # up to which cvxopt takes about a second
_HAS_CVXOPT = find_spec("cvxopt") is not None  # it has no wheel for Python 3.15


class SolverNotConverged(Exception):
    """No double-precision solver converged. ``failures`` maps each solver to its reason."""

    def __init__(self, failures: dict[str, str], best_z: Array | None, diverged: bool) -> None:
        self.failures, self.best_z, self.diverged = failures, best_z, diverged


def solve_qp(problem: SolverInput) -> tuple[SolverResult, str]:
    """Return the first result that converged or reached ``max_steps``, and its solver's name."""
    failures: dict[str, str] = {}
    best: SolverResult | None = None
    max_steps = problem.options.max_steps
    if problem.options.solver == "auto" and problem.gram.is_compiled and not max_steps:
        with np.errstate(all="ignore"):
            if zero_function := find_zero_function(problem):
                return zero_function, "newton"
    for name in _select_solvers(problem):
        try:
            if best and name == "conjugate":  # it needs few steps only if the active set is known
                problem = replace(problem, start=best.z)
            with np.errstate(all="ignore"):
                result = _SOLVERS_BY_NAME[name](problem)
                is_at_limit = max_steps and result.steps >= max_steps
                if result.has_converged or (is_at_limit and np.isfinite(result.violation)):
                    return result, name
        except SolverDivergence as error:
            raise SolverNotConverged(failures | {name: str(error)}, None, True) from None
        except SolverFailure as error:
            failures[name] = str(error)
        except SizeLimitError:
            if not failures:
                raise
        else:
            failures[name] = result.describe_failure()
            if result.violation < (best.violation if best else np.inf):
                best = result
            has_features = problem.has_explicit_features or _select_monomials(problem)
            if result.is_limited_by_precision and not (result.weights is None and has_features):
                break
    raise SolverNotConverged(failures, best.z if best else None, False)


def _select_solvers(problem: SolverInput) -> list[str]:
    """Return the names of the solvers to try, the one expected to be fastest first."""
    if problem.options.solver != "auto":
        return [problem.options.solver]
    names = _rank_solvers(problem)
    if monomials := _select_monomials(problem):
        names.insert(0 if _is_feature_map_faster(problem, len(monomials)) else 1, "feature map")
    return [name for name in names if name != "cvxopt" or _HAS_CVXOPT]


def _select_monomials(problem: SolverInput) -> MonomialMap | None:
    """Return the kernel's monomials, if the feature map is among the solvers to try."""
    options = problem.options
    if options.solver != "auto" or options.max_steps or len(problem.qp) <= MAX_CHEAP_PIVOTING:
        return None
    return find_monomial_map(problem)


def _is_feature_map_faster(problem: SolverInput, feature_count: int) -> bool:
    """
    Compare the cost per variable of Newton's method on explicit features with that of SMO.

    The first is proportional to the squared feature count. The second is proportional to the number
    of variables, and grows about as the square root of the condition, C times a typical K(x, x).
    Under a small condition SMO comes first: it is faster on separable classes.
    """
    size = len(problem.qp)
    if size <= MAX_SINGLE_BLOCK:
        return False
    if not problem.linear_scale:  # one class: the optimum may be w = 0, where SMO is slow
        return feature_count**2 < size
    mean_c = float(problem.qp.magnitudes.mean())
    condition = mean_c * problem.typical_norm**2 / problem.linear_scale
    return condition > _MAX_FAST_SMO_CONDITION and feature_count**2 < size * condition**0.5


def _rank_solvers(problem: SolverInput) -> list[str]:
    qp, options, size = problem.qp, problem.options, len(problem.qp)
    if options.max_steps:
        return ["decomposition"]
    if options.allow_indefinite:  # cvxopt's result is checked, so it is safe to try
        return ["decomposition", "cvxopt"]
    if not problem.gram.is_compiled:
        if problem.gram.kernel.is_rounded:  # then the Gram matrix may have no Cholesky factor
            return ["cvxopt", "decomposition"]
        return ["cvxopt", "newton"]
    if problem.is_linear and size > MAX_SINGLE_BLOCK:
        X = problem.gram.X
        max_features = size / 2 if is_sparse(X) else max(100, 2 * size**0.5)
        if has_smooth_primal(qp):  # then few Newton steps are needed
            max_features = max(max_features, size / 6)
        if X.shape[1] <= min(_MAX_NEWTON_FEATURES, max_features):
            return ["newton", "cvxopt"]
        if is_sparse(X):
            fallback = "newton" if problem.has_explicit_features else "decomposition"
            return ["coordinate", fallback, "cvxopt"]
    if has_smooth_primal(qp):
        if np.isinf(qp.low).all() and np.isinf(qp.high).all():  # a linear system
            return ["conjugate", "cvxopt"]
        return ["decomposition", "conjugate", "cvxopt"]
    if size > limits.CVXOPT_KERNEL.most or (problem.is_linear and size > MAX_SINGLE_BLOCK):
        return ["decomposition", "newton"]
    if size > _MAX_FAST_CVXOPT_VARIABLES:  # cvxopt ends with Newton steps, too slow to run twice
        return ["decomposition", "cvxopt"]
    return ["decomposition", "cvxopt", "newton"]


def _run_decomposition(problem: SolverInput) -> SolverResult:
    """Run block SMO, with a smaller step budget if a fast fallback solver exists."""
    from sage_svm.solvers.decomposition import solve_by_decomposition  # imports Numba

    options, size = problem.options, len(problem.qp)
    if options.solver != "auto":
        return solve_by_decomposition(problem, 1 if size <= MAX_SINGLE_BLOCK else 10)
    if options.allow_indefinite:
        return solve_by_decomposition(problem)
    if has_smooth_primal(problem.qp):
        return solve_by_decomposition(problem, 0.03)
    if (
        size <= _MAX_FAST_CVXOPT_VARIABLES
        or problem.has_explicit_features
        or _select_monomials(problem)
    ):
        return solve_by_decomposition(problem, 0.1 if problem.is_linear else 0.3)
    return solve_by_decomposition(problem)


def _run_coordinate_descent(problem: SolverInput) -> SolverResult:
    from sage_svm.solvers.decomposition import solve_by_coordinate_descent  # imports Numba

    return solve_by_coordinate_descent(problem)


_SOLVERS_BY_NAME: dict[str, Callable[[SolverInput], SolverResult]] = {
    "cvxopt": solve_by_interior_point,
    "newton": solve_by_proximal_newton,
    "feature map": solve_in_feature_space,
    "decomposition": _run_decomposition,
    "coordinate": _run_coordinate_descent,
    "conjugate": solve_by_conjugate_gradient,
}
