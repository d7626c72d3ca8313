r"""
The polynomial kernel as a weighted sum over monomials, in floats or in MPFR floats.

By the multinomial theorem, `(\gamma\, x \cdot z + c_0)^p = \sum_m a_m x^m z^m` over the exponent
vectors m with `|m| \le p`, where `a_m = \binom{p}{m,\, p - |m|} \gamma^{|m|} c_0^{p - |m|}`.
"""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Callable

import numpy as np

from sage_svm.io.containers import to_dense
from sage_svm.kernels.base import Kernel
from sage_svm.kernels.decision_function import DecisionFunction
from sage_svm.kernels.extended import MPFRArithmetic
from sage_svm.kernels.standard import PolynomialKernel
from sage_svm.utils.typing import Array, Matrix, Scalar

_MAX_MONOMIALS = 1_000  # up to which a Cholesky factorisation per Newton step is cheap


class MonomialMap:
    """The monomials with `a_m > 0` of a semidefinite polynomial ``kernel``."""

    def __init__(self, kernel: PolynomialKernel, feature_count: int) -> None:
        self.kernel, self._feature_count = kernel, feature_count
        # A monomial is a multiset of columns. The index feature_count is the constant 1.
        columns = range(feature_count + bool(kernel.coef0))
        self._factors = np.array([*itertools.combinations_with_replacement(columns, kernel.degree)])

    @classmethod
    def from_kernel(cls, kernel: Kernel, feature_count: int) -> MonomialMap | None:
        """Return the map, or ``None`` for another kernel or too many monomials."""
        if type(kernel) is not PolynomialKernel or not kernel.is_semidefinite():
            return None
        column_count = feature_count + bool(kernel.coef0)
        monomial_count = math.comb(column_count + kernel.degree - 1, kernel.degree)
        return cls(kernel, feature_count) if monomial_count <= _MAX_MONOMIALS else None

    def __len__(self) -> int:
        return len(self._factors)

    def evaluate_monomials(self, X: Matrix) -> Array:
        """Return `x^m`, with a row for each row of ``X`` and a column for each monomial."""
        X = np.hstack([to_dense(X), np.ones((X.shape[0], 1), X.dtype)])
        values = X.take(self._factors[:, 0], axis=1)
        for columns in self._factors.T[1:]:
            values *= X.take(columns, axis=1)
        return values

    def compute_coefficients(self, convert: Callable[[Scalar], Scalar]) -> Array:
        """Return each `a_m`, with the kernel's parameters converted by ``convert``."""
        degree, coefficients = self.kernel.degree, []
        gamma, coef0 = convert(self.kernel.gamma), convert(self.kernel.coef0)
        for factors in self._factors.tolist():
            exponents = collections.Counter(factors)
            count = math.factorial(degree) // math.prod(map(math.factorial, exponents.values()))
            constants = exponents[self._feature_count]
            coefficients.append(count * gamma ** (degree - constants) * coef0**constants)
        return np.array(coefficients)

    def collect_terms(self, function: DecisionFunction, bits: int) -> Array:
        """Return each monomial's weight in ``function``, summed with ``bits``; 0 if it is noise."""
        arithmetic = MPFRArithmetic(bits)
        with arithmetic.context():
            monomials = self.evaluate_monomials(arithmetic.lift(to_dense(function.support_vectors)))
            terms = monomials * arithmetic.lift(function.coefficients)[:, None]
            sums = terms.sum(axis=0)
            sums = np.where(np.abs(sums) > arithmetic.noise * np.abs(terms).sum(axis=0), sums, 0)
            return (sums * self.compute_coefficients(arithmetic.number)).astype(float)
