"""The terms of one decision function, in any arithmetic."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np
from gmpy2 import mpq

from sage_svm.utils.typing import Array, Matrix, Scalar


@dataclass(frozen=True, eq=False)
class DecisionFunction:
    """
    The function f(x) = sum_i ``coefficients[i]`` K(``support_vectors[i]``, x) + ``bias``.

    ``indices`` are the training rows of the support vectors, if they are known. For a precomputed
    kernel, each support vector is that index. For a linear kernel ``support_vectors`` may be
    ``None``; ``coefficients`` are then the entries of w at ``indices``, or else all of w.

    Subclasses evaluate it in MPFR floats or exactly. ``KernelExpansion`` evaluates all the
    functions of a model together, in float64.
    """

    support_vectors: Matrix | None
    coefficients: Array
    bias: Scalar
    _: KW_ONLY
    indices: Array | None = None

    def compute_weights(self, feature_count: int) -> Array:
        """Return the vector w of a linear kernel."""
        if self.support_vectors is not None:
            return self.support_vectors.T.dot(self.coefficients)
        if self.indices is None:
            return self.coefficients
        return self.scatter_coefficients(feature_count)

    def scatter_coefficients(self, size: int) -> Array:
        """Return a vector of length ``size`` with ``coefficients`` at ``indices``, and else 0."""
        vector = np.zeros(size, self.coefficients.dtype)
        if vector.dtype == object:
            vector.fill(mpq(0))
        vector[self.indices] = self.coefficients
        return vector
