r"""
Solvers that use the explicit features of a polynomial kernel, or of a linear one.

ALGORITHM:

*The feature map.* On unscaled rows the values of a polynomial kernel are so large that their sums
cancel in float64, and SMO needs millions of steps. Newton's method on the monomials has neither
difficulty. If float64 multipliers cannot represent its w, then w is projected onto the span of a
basis of the support vectors, with coefficients in extended precision.

*The zero function.* A one-class problem has the optimum w = 0 if its reduced convex hull
contains the origin. No tolerance relative to the function can confirm that. With B the features and
a column of ones, affine scaling looks for z inside the box with `r = B^T z - (0, t) = 0`. If M is
the diagonal matrix of its distances to the bounds and `\|r\|_{(B^T M^2 B)^{-1}} < 1`, then a
correction that stays in the box makes r exactly 0.

REFERENCES:

- I. I. Dikin, Iterative solution of problems of linear and quadratic programming, *Soviet
  Mathematics Doklady* 8 (1967).
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from gmpy2 import mpfr, mpq

from sage_svm.io.containers import append_constant_column, is_sparse, to_dense
from sage_svm.io.scalars import to_float, to_object_array
from sage_svm.kernels.extended import ExtendedFunction, MPFRArithmetic, MPFRKernelColumns
from sage_svm.kernels.gram import TrainingGram
from sage_svm.kernels.monomials import MonomialMap
from sage_svm.kernels.standard import LinearKernel
from sage_svm.solvers.base import SUMMATION_ERROR, SolverFailure, SolverInput, SolverResult
from sage_svm.solvers.extended_precision import select_precision
from sage_svm.solvers.newton import DesignMatrix, solve_by_proximal_newton
from sage_svm.utils.typing import Array, Matrix

_SAMPLE_SIZE = 256
_MAX_SCALING_STEPS = 20
_MIN_STEP_LENGTH = 0.02  # below this, affine scaling is converging to the boundary


def find_monomial_map(problem: SolverInput) -> MonomialMap | None:
    """Return the kernel's monomials, if they are fewer than the variables and fit in the cache."""
    monomials = MonomialMap.from_kernel(problem.gram.kernel, problem.gram.X.shape[1])
    max_count = min(len(problem.qp) - 1, problem.gram.cache_bytes // (8 * len(problem.qp)))
    return monomials if monomials and len(monomials) <= max_count else None


def _map_to_features(problem: SolverInput, monomials: MonomialMap) -> SolverInput:
    """Return the same QP with a linear kernel, whose rows are the features of ``problem.rows``."""
    gram = problem.gram
    features = monomials.evaluate_monomials(gram.X[problem.rows])
    features *= np.sqrt(monomials.compute_coefficients(to_float))
    if gram.shift:
        features = append_constant_column(features, gram.shift**0.5)
    qp = replace(problem.qp, row=np.searchsorted(problem.rows, problem.qp.row))
    # A warm start has no w, and that of its multipliers cancels, so Newton's method starts from 0.
    feature_gram = TrainingGram(LinearKernel(), features, gram.pool)
    return replace(problem, qp=qp, gram=feature_gram, start=None)


def solve_in_feature_space(problem: SolverInput) -> SolverResult:
    """Solve by Newton's method on the monomials of a polynomial kernel."""
    monomials = find_monomial_map(problem)
    assert monomials
    result = solve_by_proximal_newton(_map_to_features(problem, monomials))
    if not result.has_converged or result.weights is None:
        raise SolverFailure(result.describe_failure())
    expansion = SolverResult(problem, result.z, problem.compute_gradient(result.z))
    if expansion.has_converged:
        expansion.steps = result.steps
        return expansion
    result.function = _project_on_support_vectors(problem, monomials, result)
    return result


def _project_on_support_vectors(
    problem: SolverInput, monomials: MonomialMap, result: SolverResult
) -> ExtendedFunction:
    """Return the w of ``result`` as an expansion, with the penalised part of the bias."""
    from scipy.linalg import qr

    gram, features, w = problem.gram, result.problem.gram.X[:, : len(monomials)], result.weights
    assert w is not None
    scales = np.sqrt(monomials.compute_coefficients(to_float))
    support = np.flatnonzero(result.problem.qp.compute_coefficients(result.z, len(features)))
    candidates = features[support] / np.abs(features).max(axis=0).clip(1e-300)
    order = qr(candidates.T, mode="r", pivoting=True)[1] if len(support) else support
    rows = problem.rows[support[order[: len(monomials)]]]
    arithmetic = MPFRArithmetic(select_precision(gram.diagonal[problem.rows]))
    with arithmetic.context():
        X = to_dense(gram.X[rows])
        weights = arithmetic.lift(w[: len(monomials)] * scales)
        values = monomials.evaluate_monomials(arithmetic.lift(X)).dot(weights)
        basis, coefficients = _interpolate_values(problem, X, values, arithmetic)
    bias = mpq(w[-1] * gram.shift**0.5)
    function = ExtendedFunction(
        X[basis], coefficients, bias, mpq(0), arithmetic.bits, indices=rows[basis]
    )
    projected = monomials.collect_terms(function, arithmetic.bits) / scales
    changes = np.abs(features @ (projected - w[: len(monomials)]))
    if not (changes <= result.value_tolerance + result.rounding_errors).all():
        raise SolverFailure("w is not in the span of the support vectors, to within tol")
    return function


def _interpolate_values(
    problem: SolverInput, X: Array, values: Array, arithmetic: MPFRArithmetic
) -> tuple[list[int], Array]:
    """Return independent rows of ``X``, and the rational c with ``K @ c == values`` on them."""
    columns = MPFRKernelColumns(problem.gram.kernel, X, arithmetic)
    L, basis = np.zeros((len(X), len(X)), object), list[int]()
    for k in range(len(X)):  # Cholesky factorisation, which skips each dependent row
        problem.gram.pool.raise_if_cancelled()
        problem.report(np.inf)
        column, rank = columns.compute_column(X[k : k + 1])[k:], len(basis)
        residuals = column - L[k:, :rank].dot(L[k, :rank])
        if residuals[0] > arithmetic.noise * column[0]:
            L[k:, rank] = residuals / residuals[0] ** mpfr(0.5)
            basis.append(k)
    L, c = L[basis, : len(basis)], values[basis]
    for k in range(len(c)):
        c[k] = (c[k] - L[k, :k].dot(c[:k])) / L[k, k]
    for k in reversed(range(len(c))):
        c[k] = (c[k] - L[k + 1 :, k].dot(c[k + 1 :])) / L[k, k]
    return basis, to_object_array(map(mpq, c))


def find_zero_function(problem: SolverInput) -> SolverResult | None:
    """Return the optimum of a one-class problem with explicit features, if it is w = 0."""
    qp, gram = problem.qp, problem.gram
    is_homogeneous = not (problem.linear_scale or problem.base_multiplier or qp.ridge is not None)
    if not (is_homogeneous and len(qp.totals) == 1 and problem.diagonal_terms is None):
        return None
    if qp.sign is not None or qp.low.any() or not qp.has_finite_bounds:
        return None
    features = _get_spanning_features(problem)
    z = None if features is None else _find_interior_zero(DesignMatrix(features, qp))
    if z is None:
        return None
    weights = np.zeros(gram.X.shape[1]) if problem.is_linear else None
    result = SolverResult(problem, z, np.zeros(len(z)), weights)
    vectors, indices = None if problem.is_linear else gram.X[:0], np.arange(0)
    result.function = ExtendedFunction(
        vectors, np.empty(0, object), mpq(0), mpq(0), 53, indices=indices
    )
    return result


def _get_spanning_features(problem: SolverInput) -> Matrix | None:
    """Return columns that span the features; ``None`` if unavailable, or if w cannot be 0."""
    gram, monomials = problem.gram, find_monomial_map(problem)
    if problem.has_explicit_features:
        X = gram.get_feature_rows(problem.qp.row)
        return X if is_sparse(X) else _drop_repeated_columns(X)
    # An even power or a constant is a positive feature, which separates the origin.
    if not monomials or monomials.kernel.degree % 2 == 0 or monomials.kernel.coef0 or gram.shift:
        return None
    if len(problem.qp) > 4 * _SAMPLE_SIZE and _is_sample_separated(problem):
        return None
    X = _drop_repeated_columns(to_dense(gram.X[problem.qp.row]))
    return _drop_repeated_columns(MonomialMap(monomials.kernel, X.shape[1]).evaluate_monomials(X))


def _is_sample_separated(problem: SolverInput) -> bool:
    """Return whether one sample's mean separates another's hull from 0. It needs no features."""
    qp, step = problem.qp, len(problem.qp) // _SAMPLE_SIZE
    first, second = qp.row[::step].copy(), qp.row[1::step].copy()
    products, bounds = (
        problem.gram.compute_sums(second, first, qp.high[::step].copy()),
        qp.high[1::step],
    )
    return _is_hull_separated(products, bounds, qp.totals[0] * bounds.sum() / qp.high.sum())


def _is_hull_separated(products: Array, bounds: Array, total: float) -> bool:
    """Return whether ``products @ z`` is positive for all z in [0, ``bounds``] with this sum."""
    order = products.argsort()
    z = (total - bounds[order].cumsum() + bounds[order]).clip(0, bounds[order])
    return bool(products[order] @ z > 0)


def _drop_repeated_columns(X: Array) -> Array:
    """Return ``X`` without its zero and duplicate columns, unless all are 0."""
    keys = np.einsum("ij,i->j", X, np.random.default_rng(0).random(len(X)))
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    is_repeated = (keys == 0) | (first[inverse] != np.arange(len(keys)))
    for j in np.flatnonzero(is_repeated):
        is_repeated[j] = (X[:, j] == (X[:, first[inverse[j]]] if keys[j] else 0)).all()
    return X[:, ~is_repeated] if 0 < is_repeated.sum() < len(keys) else X


def _find_interior_zero(design: DesignMatrix) -> Array | None:
    """Return z inside the box, within rounding of a feasible point with w = 0, or ``None``."""
    qp, variables = design.qp, np.arange(len(design.qp))
    expected = np.append(np.zeros(design.rank), qp.totals)
    z = qp.high * (qp.totals[0] / qp.high.sum())
    residuals = direction = design.multiply_transpose(z) - expected
    for _ in range(_MAX_SCALING_STEPS):
        products = design.features @ direction[: design.rank]
        distances = np.minimum(z, qp.high - z)
        if _is_hull_separated(products, qp.high, qp.totals[0]) or not distances.min() > 0:
            return None
        inverse = design.invert_factor(variables, distances**2, np.zeros(len(expected)))
        if inverse is None:
            return None
        errors = SUMMATION_ERROR * design.compute_term_magnitudes(z)
        if (np.abs(residuals) <= errors).all():
            return z if 2 * errors @ np.linalg.norm(inverse, axis=1) < 0.5 else None
        direction = inverse @ (residuals @ inverse)
        step = -(distances**2) * design.multiply_vector(direction)
        max_ratio = np.maximum(-step / z, step / (qp.high - z)).max()
        length = min(1, 0.9 / max_ratio)
        if not length > _MIN_STEP_LENGTH:
            return None
        z = z + length * step
        residuals = design.multiply_transpose(z) - expected
    return None
