"""
Prove that a Gram matrix is positive semidefinite, or find a vector of negative curvature.

ALGORITHM:

A verified Cholesky factorisation in float64 proves a positive definite matrix so. A small matrix on
which it fails gets symmetric elimination with diagonal pivoting, in Arb balls and then exactly.
Back substitution from a negative pivot gives a candidate witness, which is checked on the original
matrix.

REFERENCES:

- G. H. Golub and C. F. Van Loan, *Matrix Computations*, 4th edition, 2013, section 4.2.
"""

from __future__ import annotations

import math

import numpy as np
from gmpy2 import mpq

from sage_svm import limits
from sage_svm.io.scalars import to_exact_array
from sage_svm.utils.typing import Array, Scalar
from sage_svm.verification.arithmetic import Arithmetic
from sage_svm.verification.exact_gram import ExactGram
from sage_svm.verification.exact_subproblem import ExactSubproblem
from sage_svm.verification.float_ball import suppress_undecided

_MAX_DIRECT_ELIMINATION_ROWS = 12  # up to this size, elimination is faster than Cholesky


def bound_indefiniteness(subproblem: ExactSubproblem, rows: Array) -> tuple[Scalar, Array | None]:
    """
    Return ``(d, witness)`` such that ``K + d*I`` is proved positive semidefinite on ``rows``.

    ``witness`` is a vector of negative curvature, or ``None``. A positive ``d`` without a witness
    means that ball arithmetic was inconclusive.
    """
    if subproblem.spec.kernel.is_semidefinite():
        return 0, None
    gram = subproblem.gram.select_rows(rows)
    distinct, multiplicities = np.unique(gram.find_representatives(), return_counts=True)
    if _try_cholesky(subproblem, rows[distinct]):
        return 0, None
    defect, distinct_witness = _bound_by_elimination(gram.select_rows(distinct))
    witness = np.zeros(len(gram), object)
    witness[distinct] = distinct_witness
    return defect * int(multiplicities.max()), None if distinct_witness is None else witness


def check_semidefiniteness_limits(subproblem: ExactSubproblem) -> None:
    """Raise, before solving, any size limit error that :func:`bound_indefiniteness` would raise."""
    rows = np.flatnonzero(subproblem.sample.weights != 0)
    if len(rows) > min(limits.CONVEXITY.most, limits.CHOLESKY.most):
        distinct = np.unique(subproblem.gram.select_rows(rows).find_representatives())
        _try_cholesky(subproblem, rows[distinct])


def round_witness(gram: ExactGram, vector: Array) -> Array | None:
    """Round ``vector`` to the fewest digits that prove negative curvature; ``None`` if none do."""
    floats = vector.astype(float)
    for digits in (1, 3, 8, 17):
        rounded = to_exact_array(np.round(floats / np.abs(floats).max(), digits))
        if _has_negative_curvature(gram, rounded):
            return rounded
    return vector if vector.dtype == object and _has_negative_curvature(gram, vector) else None


def _has_negative_curvature(gram: ExactGram, vector: Array) -> bool:
    """Return whether ``vector @ K @ vector < 0`` is proved."""
    support = np.flatnonzero(vector != 0)
    if not len(support):
        return False
    return bool(gram.select_rows(support).compute_squared_norm(vector[support]) < 0)


def _try_cholesky(subproblem: ExactSubproblem, rows: Array) -> bool:
    """Return whether Cholesky proves definiteness. If not, check the size limit of elimination."""
    limits.CHOLESKY.check(len(rows))
    if len(rows) > _MAX_DIRECT_ELIMINATION_ROWS:
        with suppress_undecided():
            if not subproblem.to_float_balls().gram.select_rows(rows).factorisation.excess:
                return True
    limits.CONVEXITY.check(len(rows))
    return False


def _bound_by_elimination(gram: ExactGram) -> tuple[Scalar, Array | None]:
    """Eliminate in balls first, since only a singular matrix requires exact arithmetic."""
    rows, witness = np.arange(len(gram)), None
    coarse, fine = (gram.to_arb_balls(128 + bits * len(gram)) for bits in (1, 8))
    most_precise = gram if gram.arithmetic.is_exact else fine
    for matrix in dict.fromkeys([coarse, fine, most_precise]):
        candidate = _eliminate_symmetric(matrix.compute_block(rows, rows), matrix.arithmetic)
        if candidate is None:
            return 0, None
        witness = round_witness(most_precise, candidate)
        if witness is not None:
            break
    K = coarse.compute_block(rows, rows)
    spectrum = np.linalg.eigvalsh(coarse.arithmetic.get_sort_keys(K).astype(float))
    shift = mpq(2 * max(-spectrum[0], 0) + 1e-14 * np.abs(spectrum).max())
    K[rows, rows] += coarse.arithmetic.lift(shift)
    return (shift if _eliminate_symmetric(K, coarse.arithmetic) is None else math.inf), witness


def _eliminate_symmetric(K: Array, arithmetic: Arithmetic) -> Array | None:
    """Return ``None`` if elimination proves ``K`` semidefinite, else a candidate witness."""
    remaining, steps = np.arange(len(K)), []
    candidate = np.zeros(len(K), object)
    while len(remaining):
        diagonal = arithmetic.get_sort_keys(K.diagonal())
        smallest, pivot = diagonal.argmin(), diagonal.argmax()
        if K[smallest, smallest] < 0:
            candidate[remaining[smallest]] = 1
            break
        if not K[pivot, pivot] > 0:
            if (K == 0).all():
                return None
            entries = arithmetic.get_sort_keys(K)
            i, j = np.unravel_index(np.abs(entries - np.diag(diagonal)).argmax(), K.shape)
            candidate[remaining[i]], candidate[remaining[j]] = 1, -1 if entries[i, j] > 0 else 1
            break
        others = np.arange(len(remaining)) != pivot
        ratios = K[pivot, others] / K[pivot, pivot]
        steps.append((remaining[pivot], remaining[others], arithmetic.get_sort_keys(ratios)))
        K = K[np.ix_(others, others)] - np.outer(K[others, pivot], ratios)
        remaining = remaining[others]
    else:
        return None
    for row, others, ratios in reversed(steps):
        candidate[row] = -ratios.dot(candidate[others])
    return candidate
