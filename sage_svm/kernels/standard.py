r"""
The standard kernels.

``gamma='scale'`` means `1 / (d \cdot \mathrm{Var}(X))`, the variance being that of all
entries of the training rows under their sample weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from sage_svm.io.containers import is_sparse, to_dense
from sage_svm.io.scalars import to_float, validate_integer, validate_number
from sage_svm.kernels.base import Convert, Kernel, Library, Operand, validate_gamma
from sage_svm.kernels.compiled_forms import (
    AFFINE,
    DOT,
    EXPONENTIAL,
    MANHATTAN,
    POWER,
    SQUARED,
    TANH,
    CompiledForm,
)
from sage_svm.utils.threads import WorkerPool
from sage_svm.utils.typing import Array, Matrix, Number

if TYPE_CHECKING:
    from sage.modules.free_module_element import FreeModuleElement


_MAX_UNCOMPILED_ROWS = 500  # with more rows, a solver loads Numba anyway
_SYMMETRY_TOLERANCE = 2e-6  # allows for float32 values, or values printed to seven digits


class LinearKernel(Kernel, name="linear"):
    r"""
    The dot product `x \cdot y`.

    EXAMPLES::

        sage: from sage_svm import *
        sage: LinearKernel()((1, 2), (3, 4))
        11
    """

    metric, is_linear, is_rational = DOT, True, True

    def compiled_form(self) -> CompiledForm:
        return CompiledForm(DOT, AFFINE)

    def dimension(self, feature_count: int) -> float:
        return feature_count

    def feature_map(self, x: Sequence[Number] | int) -> FreeModuleElement:
        """
        Return the row itself.

        EXAMPLES::

            sage: from sage_svm import *
            sage: LinearKernel().feature_map(2)
            (x1, x2)
        """
        from sage_svm.kernels.symbolic_ring import compute_feature_map

        return compute_feature_map(self, x)

    def is_semidefinite(self) -> bool:
        return True

    def profile(self, t: Operand, number: Convert, library: Library) -> Operand:
        return t


class PolynomialKernel(Kernel, name="polynomial", aliases=("poly",)):
    r"""
    The kernel `(\gamma\, x \cdot y + c_0)^{\mathrm{degree}}`.

    EXAMPLES::

        sage: from sage_svm import *
        sage: PolynomialKernel(2, gamma=1/2, coef0=1)((1, 2), (3, 4))
        169/4
    """

    metric, is_rational = DOT, True

    def __init__(self, degree: Number = 3, gamma: Number | str = 1, coef0: Number = 1) -> None:
        self.degree = validate_integer("degree", degree, 1)
        validate_number("degree", degree, high=1000)
        self.gamma, self.coef0 = validate_gamma(gamma), validate_number("coef0", coef0)

    def compiled_form(self) -> CompiledForm:
        gamma, coef0 = to_float(self.gamma), to_float(self.coef0)
        return CompiledForm(DOT, POWER, gamma, coef0, self.degree)

    def dimension(self, feature_count: int) -> float:
        return math.comb(feature_count + self.degree, self.degree)

    def is_semidefinite(self) -> bool:
        return bool(self.coef0 >= 0)

    def profile(self, t: Operand, number: Convert, library: Library) -> Operand:
        return (t * number(self.gamma) + number(self.coef0)) ** self.degree

    def feature_map(self, x: Sequence[Number] | int) -> FreeModuleElement:
        r"""
        Return the vector `\phi(x)` with `K(x, y) = \phi(x) \cdot \phi(y)`.

        INPUT:

        - ``x`` -- a row, or a number of features for a row of symbols

        EXAMPLES::

            sage: from sage_svm import *
            sage: K = PolynomialKernel(2)
            sage: K.feature_map(2)
            (x1^2, sqrt(2)*x1*x2, x2^2, sqrt(2)*x1, sqrt(2)*x2, 1)
            sage: K.feature_map((1, 2)) * K.feature_map((3, 4)) == K((1, 2), (3, 4))
            144 == 144
        """
        from sage_svm.kernels.symbolic_ring import compute_feature_map

        return compute_feature_map(self, x)


class _DistanceKernel(Kernel):
    def __init__(self, gamma: Number | str = "scale") -> None:
        self.gamma = validate_gamma(gamma)

    def profile(self, t: Operand, number: Convert, library: Library) -> Operand:
        return library.exp(t * -number(self.gamma))


class GaussianKernel(_DistanceKernel, name="gaussian", aliases=("rbf",)):
    r"""
    The kernel `\exp(-\gamma \|x - y\|^2)`, also known as RBF.

    EXAMPLES::

        sage: from sage_svm import *
        sage: GaussianKernel(1/2)((0, 0), (1, 2))
        e^(-5/2)
    """

    metric, is_strictly_definite = SQUARED, True

    def is_semidefinite(self) -> bool:
        return True

    def compiled_form(self) -> CompiledForm:
        return CompiledForm(SQUARED, EXPONENTIAL, to_float(self.gamma))


class LaplacianKernel(_DistanceKernel, name="laplacian"):
    r"""
    The kernel `\exp(-\gamma \|x - y\|_1)`, with the Manhattan distance.

    EXAMPLES::

        sage: from sage_svm import *
        sage: LaplacianKernel(1/2)((0, 0), (1, 2))
        e^(-3/2)
    """

    metric, is_strictly_definite = MANHATTAN, True

    def is_semidefinite(self) -> bool:
        return True

    def compiled_form(self) -> CompiledForm:
        return CompiledForm(MANHATTAN, EXPONENTIAL, to_float(self.gamma))


class SigmoidKernel(Kernel, name="sigmoid"):
    r"""
    The function `\tanh(\gamma\, x \cdot y + c_0)`, which is seldom positive semidefinite.

    EXAMPLES::

        sage: from sage_svm import *
        sage: SigmoidKernel(1, -1)((1, 2), (3, 4))
        tanh(10)
    """

    metric = DOT

    def __init__(self, gamma: Number | str = "scale", coef0: Number = 0) -> None:
        self.gamma, self.coef0 = validate_gamma(gamma), validate_number("coef0", coef0)

    def compiled_form(self) -> CompiledForm:
        return CompiledForm(DOT, TANH, to_float(self.gamma), to_float(self.coef0))

    def profile(self, t: Operand, number: Convert, library: Library) -> Operand:
        return library.tanh(t * number(self.gamma) + number(self.coef0))


def _is_symmetric_compiled(X: Matrix, norms: Array) -> bool:
    """Return ``True`` if ``X`` is large, dense and symmetric; ``False`` is inconclusive."""
    if X.shape[0] <= _MAX_UNCOMPILED_ROWS or is_sparse(X) or not X.flags.c_contiguous:
        return False
    from sage_svm.kernels.compiled_loops import SYMMETRY_BAND_ROWS, is_band_symmetric

    tolerances = norms * _SYMMETRY_TOLERANCE**0.5
    band_starts = range(0, len(X), SYMMETRY_BAND_ROWS)
    with WorkerPool.from_entry_count(X.size) as pool:
        return all(pool.map(lambda start: is_band_symmetric(X, start, tolerances), band_starts))


class PrecomputedKernel(Kernel, name="precomputed"):
    """
    Treat X as the Gram matrix. A row to predict holds its kernel values with the training rows.

    EXAMPLES::

        sage: from sage_svm import *
        sage: P = ClassificationProblem([[2, 1], [1, 2]], [0, 1], kernel=PrecomputedKernel())
        sage: P.solve(exact=True).decision_function([[0, 3]])
        (3)
    """

    has_coordinates, is_rational, is_rounded = False, True, True

    def centres(self, X: Matrix, rows: Array) -> Array:
        return rows[:, None]

    def block(self, A: Matrix, B: Matrix) -> Array:
        values = A[:, B[:, 0]].toarray() if is_sparse(A) else A.take(B[:, 0], axis=1)
        return values.astype(float) if values.dtype == np.float32 else values

    def diagonal(self, X: Matrix) -> Array:
        return np.array(X.diagonal(), float)

    def check_training_rows(self, X: Matrix) -> None:
        """Raise ``ValueError`` unless ``X`` is square and symmetric up to rounding error."""
        if X.shape[0] != X.shape[1]:
            raise ValueError(f"a precomputed Gram matrix must be square, not of shape {X.shape}")
        # The rounding error of entry (i, j) is proportional to sqrt(K[i, i] * K[j, j]).
        norms = np.sqrt(np.abs(self.diagonal(X)))
        if _is_symmetric_compiled(X, norms):
            return
        step = 1 + 2**18 // X.shape[0]
        for start in range(0, X.shape[0], step):
            band = slice(start, start + step)
            upper, lower = to_dense(X[band, start:]), to_dense(X[start:, band]).T
            if np.abs(upper - lower).max() <= _SYMMETRY_TOLERANCE * norms.min() ** 2:
                continue
            magnitudes = np.maximum(np.outer(norms[band], norms[start:]), np.abs(upper))
            differs = np.abs(upper - lower) > _SYMMETRY_TOLERANCE * magnitudes
            if differs.any():
                i, j = np.argwhere(differs)[0] + start
                raise ValueError(
                    f"a precomputed Gram matrix must be symmetric, but entries ({i}, {j}) "
                    f"and ({j}, {i}) differ"
                )
