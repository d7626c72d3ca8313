r"""
Matrix-vector products and a Cholesky factorisation in float64, with rigorous error bounds.

ALGORITHM:

*Products.* Each entry of a data matrix is the float nearest to the exact value, which counts as one
rounding. The error of a sum of `k` products, in any order and with or without fused multiply-add,
is at most `k u \sum |x_i| |w_i|` to first order, plus the underflow error.

*Lower bound on the least eigenvalue.* Scale the matrix by powers of 2 to `A`, whose diagonal is
near 1. LAPACK factors `A + \sigma I` approximately as `L L^T`, first for a small negative `\sigma`,
then for increasing positive ones. Nothing is assumed about its accuracy: the residual
`A + \sigma I - L L^T` is computed with a rounding error bound, and its norm `\epsilon` is at most
its largest absolute row sum. Then `A \succeq L L^T - (\sigma + \epsilon) I`.

REFERENCES:

- N. J. Higham, *Accuracy and Stability of Numerical Algorithms*, 2nd edition, SIAM, 2002, section
  3.1.
- S. M. Rump, Verification of positive definiteness, *BIT* 46 (2006).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from sage_svm.io.containers import compute_squared_norms, is_full_range, is_sparse
from sage_svm.utils import progress
from sage_svm.utils.typing import Array, Matrix
from sage_svm.verification.float_ball import (
    SAFETY_FACTOR,
    UNDERFLOW_BOUND,
    FloatBall,
    U,
    UndecidedInFloats,
    widen_overflows,
)

NORM_FLOOR = 2.0**-460
"""Added to each row norm, so that an error bound proportional to the norm also covers underflow."""

_BLOCK_ENTRIES = 2**16  # a block of this size fits in the CPU cache
_RESIDUAL_BLOCK_ROWS = 256
_SHIFT_GROWTH, _MAX_SHIFT_ATTEMPTS = 30, 14


def iter_row_blocks(X: Matrix, rows: Array, min_rows: int = 1) -> Iterator[tuple[slice, Matrix]]:
    """Yield ``(batch, X[rows[batch]])`` for consecutive slices ``batch``."""
    row_entries = X.nnz // max(X.shape[0], 1) // 16 if is_sparse(X) else X.shape[1]
    step = max(min_rows, _BLOCK_ENTRIES // max(row_entries, 1))
    is_all_rows = is_full_range(rows, X.shape[0])
    for start in range(0, len(rows), step):
        progress.report_step()
        batch = slice(start, start + step)
        yield batch, X[batch] if is_all_rows else X[rows[batch]]


def count_row_terms(X: Matrix) -> int:
    """Return the maximum number of stored entries in a row of ``X``."""
    return int(np.diff(X.indptr).max(initial=0) if is_sparse(X) else X.shape[1])


def compute_floored_norms(X: Matrix, is_manhattan: bool = False) -> Array:
    """Return the norm of each row, up to a few roundings, plus ``NORM_FLOOR``."""
    if not is_manhattan:
        return np.sqrt(compute_squared_norms(X)) + NORM_FLOOR
    norms, ones = np.empty(X.shape[0]), np.ones(X.shape[1])
    for batch, block in iter_row_blocks(X, np.arange(X.shape[0])):
        norms[batch] = abs(block) @ ones
    return norms + NORM_FLOOR


def _bound_product_errors(vector: FloatBall, term_count: int) -> tuple[Array, float]:
    """Return ``(errors, underflow)``: ``abs(X) @ errors + underflow`` bounds a product's error."""
    summation = term_count * U
    input_rounding = U
    underflow = UNDERFLOW_BOUND * (1 + vector.bound_magnitudes().sum())
    is_nonzero = ~vector.is_zero()
    rounding = np.abs(vector.mid) * (summation + input_rounding)
    return rounding + vector.rad + UNDERFLOW_BOUND * is_nonzero, underflow


def enclose_product(X: Matrix, rows: Array, w: FloatBall) -> FloatBall:
    """Enclose ``X[rows] @ w``."""
    mid, rad = np.empty((2, len(rows)))
    errors, underflow = _bound_product_errors(w, count_row_terms(X))
    for batch, block in iter_row_blocks(X, rows):
        mid[batch], rad[batch] = block @ w.mid, abs(block) @ errors
    return widen_overflows(mid, (rad + underflow) * SAFETY_FACTOR)


def enclose_transposed_product(X: Matrix, rows: Array, coefficients: FloatBall) -> FloatBall:
    """Enclose ``X[rows].T @ coefficients`` by blocked summation."""
    mid, rad = np.zeros((2, X.shape[1]))
    max_block_count = math.isqrt(len(rows)) + 1
    for batch, block in iter_row_blocks(X, rows, max_block_count):
        vector = coefficients[batch]
        errors, underflow = _bound_product_errors(vector, len(vector) + max_block_count)
        mid += block.T @ vector.mid
        rad += abs(block).T @ errors + underflow
    return widen_overflows(mid, rad * SAFETY_FACTOR)


@dataclass(frozen=True, eq=False)
class VerifiedCholesky:
    """With ``S = diag(scales)``, ``S K S + (excess - min_eigenvalue) I >= L L^T``."""

    scales: Array
    L: Array
    excess: float
    min_eigenvalue: float

    @classmethod
    def from_blocks(
        cls, enclose_block: Callable[[Array, Array], FloatBall], diagonal: Array
    ) -> VerifiedCholesky:
        """Factor the matrix whose submatrices ``enclose_block(rows, columns)`` encloses."""
        from scipy.linalg import lapack

        n = len(diagonal)
        magnitudes = np.where(diagonal > 0, diagonal, np.abs(diagonal).max() or 1.0)
        scales = np.ldexp(1.0, -(np.frexp(magnitudes)[1] // 2).clip(-200, 200))
        A, radius_norm = _build_lower_triangle(enclose_block, scales)
        min_shift = 2 * ((n + 4) * U * np.abs(A.diagonal()).sum() + radius_norm) + UNDERFLOW_BOUND
        positive_shifts = (min_shift * _SHIFT_GROWTH**k / 4 for k in range(_MAX_SHIFT_ATTEMPTS))
        for shift in [-min_shift, *positive_shifts]:
            progress.report_step()
            L = A.copy()
            L[range(n), range(n)] += shift
            _, failed = lapack.dpotrf(L.T, lower=False, overwrite_a=True, clean=False)
            if not failed:
                error = (_bound_residual_norm(A, shift, L) + radius_norm) * SAFETY_FACTOR
                lower_bound = float((-FloatBall.from_value(shift) - error).lower())
                if not 0 < abs(lower_bound) < np.inf:
                    break
                excess = 0.0 if lower_bound > 0 else -2 * lower_bound
                return cls(scales, L, excess, abs(lower_bound))
        raise UndecidedInFloats

    def get_diagonal_correction(self) -> Array:
        """Return a diagonal correction that makes K positive definite; 0 if K is proved so."""
        return self.excess / self.scales**2

    def bound_column_norms(self, diagonal: FloatBall) -> Array:
        """Return :meth:`bound_dual_norms` for the columns of K, given its diagonal."""
        corrected = (diagonal + self.get_diagonal_correction()).sqrt().upper()
        return (corrected + self.excess / self.min_eigenvalue**0.5 / self.scales) * SAFETY_FACTOR

    def bound_dual_norms(self, K: FloatBall) -> Array:
        r"""
        Bound `|k \cdot c|` for each row k of ``K``, over the unit ball of the corrected matrix.

        If `S k = L a + r`, the Cauchy-Schwarz inequality gives the bound
        `\sqrt{|a|^2 + |r|^2 / \mu}`, where `\mu` is ``min_eigenvalue``. It holds for any k, so
        nothing is assumed about the kernel at a new row.
        """
        from scipy.linalg import solve_triangular

        k = K * self.scales
        a = solve_triangular(self.L, k.mid.T, lower=True, check_finite=False).T
        residual = k - a @ self.L.T
        solution_norm = np.linalg.norm(a, axis=1) + UNDERFLOW_BOUND**0.25
        rounding = len(self.L) * U * solution_norm * np.linalg.norm(self.L)
        residual_norm = np.linalg.norm(residual.bound_magnitudes(), axis=1) + rounding
        return np.sqrt(solution_norm**2 + residual_norm**2 / self.min_eigenvalue) * SAFETY_FACTOR


def _build_lower_triangle(
    enclose_block: Callable[[Array, Array], FloatBall], scales: Array
) -> tuple[Array, float]:
    """Return the scaled midpoints, and a bound on the norm of the symmetric matrix of radii."""
    n = len(scales)
    A, radius_sums, step = np.zeros((n, n)), np.zeros(n), max(8, _BLOCK_ENTRIES // n)
    for start in range(0, n, step):
        stop = min(start + step, n)
        K = enclose_block(np.arange(start, stop), np.arange(stop))
        factors = np.outer(scales[start:stop], scales[:stop])
        A[start:stop, :stop] = np.tril(K.mid * factors, start)
        _add_row_sums(radius_sums, K.rad * factors + UNDERFLOW_BOUND, start)
    return A, float(radius_sums.max())


def _bound_residual_norm(A: Array, shift: float, L: Array) -> float:
    """Bound the norm of ``A + shift I - L L^T``, given the lower triangles."""
    n, sums = len(A), np.zeros(len(A))
    for start in range(0, n, _RESIDUAL_BLOCK_ROWS):
        progress.report_step(start / n)
        stop = min(start + _RESIDUAL_BLOCK_ROWS, n)
        residual = A[start:stop, :stop].copy()
        for left in range(0, stop, _RESIDUAL_BLOCK_ROWS):
            right = min(left + _RESIDUAL_BLOCK_ROWS, stop)
            residual[:, left:right] -= L[start:stop, :right] @ L[left:right, :right].T
        residual[range(stop - start), range(start, stop)] += shift
        _add_row_sums(sums, np.abs(residual), start)
    products = n * U * np.linalg.norm(L) ** 2  # the norm of |L| |L|^T is at most its trace
    return float(sums.max() + products + abs(shift) * U + UNDERFLOW_BOUND)


def _add_row_sums(sums: Array, rows: Array, start: int) -> None:
    """Add lower-triangle ``rows``, from index ``start``, to the row sums of a symmetric matrix."""
    rows = np.tril(rows, start)
    sums[start : start + len(rows)] += rows.sum(axis=1)
    sums[: rows.shape[1]] += rows.sum(axis=0)
